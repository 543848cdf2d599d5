from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

SHARES = {"age": {"18-34": 30, "35-64": 50, "65+": 20}, "sex": {"f": 51, "m": 49}}
MARGINS = "--margins age.csv --margins sex.csv --columns total=Percent --key sex=gender --kind shares --missing ignore"


@pytest.fixture(autouse=True)
def files(shell, poll):
    Path("age.csv").write_text("Age,percent,error\n18-34,30%,0.2\n35-64,50%,0.3\n65+,20%,0.1\n")
    Path("sex.csv").write_text("gender,total\nf,51\nm,49\n")
    poll.write_csv("poll.csv")


@pytest.mark.parametrize("source", ["poll.csv", "poll.parquet"])
def test_weights_print_their_balance_and_can_be_applied(shell, poll, source):
    options = "--by wave --weight design_weight --trim 0.3 3 --save-fit fit.parquet"
    printed = shell(f"weights {source} out.parquet {MARGINS} {options}")
    assert all(text in printed for text in ["before", "target", "65+", "design_effect", "effective_n"])
    shell(f"apply {source} applied.parquet --fit fit.parquet")
    expected = poll.calib.rake_weights(
        SHARES, by="wave", weight="design_weight", kind="shares", missing="ignore", trim=(0.3, 3)
    )
    for path in ("out.parquet", "applied.parquet"):
        assert_frame_equal(pl.read_parquet(path)[:, -1:], expected[:, -1:])


def test_advice_is_in_the_commands_spelling(shell):
    assert "`--trim 0.1 " in shell(f"weights poll.csv out.csv {MARGINS} --trim 0.1 1.2", 1)
    assert "`--trim`" in shell(f"weights poll.csv out.csv {MARGINS} --bounds 0 3", 1)
    assert "--columns" in shell("weights poll.csv out.csv --margins age.csv", 1)
    assert "--margins" in shell("weights poll.csv out.csv", 2)


@pytest.mark.parametrize("source", ["poll.csv", "poll.parquet"])
def test_estimate(shell, poll, source):
    design = "--by wave --weight design_weight --strata region --cluster area"
    shell(f"estimate {source} --value vote --value income {design} {MARGINS} -o out.parquet")
    options = {"by": "wave", "weight": "design_weight", "strata": "region", "cluster": "area"}
    expected = poll.calib.estimate(["vote", "income"], margins=SHARES, kind="shares", missing="ignore", **options)
    assert_frame_equal(pl.read_parquet("out.parquet"), expected)
    assert "vote = Blue" in shell(f"estimate {source} --value vote")


def test_a_share_of_true_and_false_is_that_of_booleans(shell):
    Path("flags.csv").write_text("id,Voted\n1,TRUE\n2,false\n3,FALSE\n4,NA\n5, False\n6,FALSE\n")
    shell("estimate flags.csv --value voted -o out.parquet")
    found = pl.read_parquet("out.parquet")
    assert_frame_equal(found, pl.DataFrame({"voted": [True, False, False, None, False, False]}).calib.estimate("voted"))
    assert found["lower"].item() == 0


def test_true_and_false_match_a_margin_of_ones_and_zeros(shell):
    Path("flags.csv").write_text("voted\nTRUE\nFALSE\nFALSE\n")
    pl.DataFrame({"voted": [0, 1], "total": [70, 30]}).write_parquet("voted.parquet")
    shell("estimate flags.csv --value voted --margins voted.parquet -o out.parquet")
    assert pl.read_parquet("out.parquet")["mean"].item() == pytest.approx(0.3)


@pytest.mark.parametrize("design", [MARGINS, "--strata region", "--cluster area"])
def test_a_subgroup_is_not_estimated_as_if_it_were_the_sample(refused, design):
    message = refused(f"""estimate poll.csv --value vote --where "sex = 'f'" {design} -o out.parquet""")
    assert design.split()[0] in message and "--by" in message and "--whole-sample" in message


def test_rows_that_are_left_can_be_the_whole_sample(shell, poll):
    shell(f"estimate poll.csv --value vote --where 'design_weight > 1' --whole-sample {MARGINS} -o out.parquet")
    left = poll.filter(pl.col("design_weight") > 1)
    expected = left.calib.estimate("vote", margins=SHARES, kind="shares", missing="ignore")
    assert left.height < poll.height
    assert_frame_equal(pl.read_parquet("out.parquet"), expected)
    assert "vote = Blue" in shell("estimate poll.csv --value vote --where 'design_weight > 1'")


def test_weights_that_are_left_unused_are_pointed_out(shell):
    shell(f"weights poll.csv weighted.csv {MARGINS}")
    assert "unweighted" in shell("estimate weighted.csv --value vote")
    assert "unweighted" not in shell("estimate weighted.csv --value vote --weight calibrated_weight")


@pytest.mark.parametrize("option", ["--kind shares", "--missing ignore"])
def test_options_for_margins_need_them(shell, option):
    assert "need `--margins`" in shell(f"estimate poll.csv --value vote {option}", 1)
