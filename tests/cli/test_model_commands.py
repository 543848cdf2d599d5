import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib

CLASSES = ["white", "black", "other"]
VECTOR = calib.Vector("z", CLASSES, logits=True)
LOGITS = "--label white --label black --label other --logits"


@pytest.fixture
def rows(shell, voters):
    rows = voters.select("race", "county", z=pl.concat_list(pl.col(CLASSES).log()), p=pl.struct(CLASSES))
    rows.with_columns(sharp=pl.col("z") * 2).write_parquet("model.parquet")
    return pl.read_parquet("model.parquet")


def test_summaries(shell, rows):
    shell(f"score model.parquet --forecast z --forecast sharp {LOGITS} --outcome race -o out.parquet")
    assert_frame_equal(
        pl.read_parquet("out.parquet")[0].drop("forecast"), rows.calib.score("p", "race").drop("forecast")
    )
    assert "sharp" in shell(f"compare model.parquet --forecast sharp --baseline z {LOGITS} --outcome race")


def test_recalibration(shell, rows):
    options = "--method vector --by county --pool --floor 0.001 --save-fit fit.parquet"
    shell(f"recalibrate model.parquet --forecast z {LOGITS} --outcome race {options}")
    shell("apply model.parquet out.parquet --fit fit.parquet")
    fit = rows.calib.fit_recalibration(VECTOR, "race", method="vector", by="county", pool=True, floor=0.001)
    assert_frame_equal(pl.read_parquet("out.parquet"), rows.calib.apply(fit))


@pytest.mark.parametrize("option, classes", [(f"z {LOGITS}", VECTOR), ("p", "p")])
def test_rake(shell, rows, county_totals, option, classes):
    county_totals.write_csv("totals.csv")
    shell(f"rake model.parquet out.parquet --targets totals.csv --by county --kind ratios --classes {option}")
    expected = rows.calib.rake(county_totals, by="county", kind="ratios", classes=classes)
    assert_frame_equal(pl.read_parquet("out.parquet"), expected)


def test_shares(shell, rows, voters):
    prior = "--prior white=0.6 --prior black=20% --prior other=0.2"
    fit = voters.calib.fit_shares(CLASSES, prior={"white": 0.6, "black": 0.2, "other": 0.2})
    share = f"{fit.shares()['after'][0]:.6g}"
    assert share in shell(f"shares model.parquet --classes p {prior}")
    assert share in shell(f"shares voters.parquet out.parquet {prior}")
    assert_frame_equal(pl.read_parquet("out.parquet"), voters.calib.apply(fit))
