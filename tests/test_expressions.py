import math
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.special import expit, logit

import polars_calib as calib

NAMES = ["brier", "calibration_index", "classification_index"]


def measures(**options):
    return {name: getattr(pl.col("p").calib, name)("y", **options) for name in NAMES}


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_expressions_agree_with_score_in_every_context(games, weight, engine):
    games = games.with_row_index().with_columns(
        pl.when(pl.col("index") % 11 > 0).then("p"),
        pl.when(pl.col("index") % 13 > 0).then("y"),
        day=pl.lit(date(2024, 1, 1)) + pl.duration(days=pl.col("index") // 1000),
    )
    lazy, expected = games.lazy(), games.calib.score("p", "y", by="day", weight=weight)["day", *NAMES]
    for plan in [
        lazy.group_by("day").agg(**measures(weight=weight)),
        lazy.group_by_dynamic("day", every="1d").agg(**measures(weight=weight)),
        lazy.select("day", **{name: value.over("day") for name, value in measures(weight=weight).items()}).unique(
            "day"
        ),
    ]:
        assert_frame_equal(plan.collect(engine=engine).sort("day"), expected)
    assert_frame_equal(
        lazy.select(**measures(weight=weight)).collect(engine=engine), games.calib.score("p", "y", weight=weight)[NAMES]
    )


@pytest.mark.parametrize(
    "p, y, w", [(70, 1, 1), (math.nan, 1, 1), (-0.1, 0, 1), (0.5, 0.5, 1), (0.5, 1, -1), (0.5, 1, None), (70, 1, 0)]
)
def test_invalid_rows_give_nan(p, y, w):
    frame = pl.DataFrame({"p": [0.5, p], "y": [1.0, y], "w": [1.0, w]}, strict=False)
    assert np.isnan(frame.select(**measures(weight="w")).to_numpy()).all()
    assert w != 1 or np.isnan(frame.select(**measures()).to_numpy()).all()


def test_logit_shift():
    frame = pl.DataFrame({"p": [0, 1e-300, 0.2, 1, 1 + 1e-9, None, 2]}, strict=False)
    found = frame.select(pl.col("p").calib.logit_shift(0.3))["p"].to_list()
    assert found[:6] == [
        0,
        approx(1e-300 * math.exp(0.3), rel=1e-12, abs=0),
        approx(expit(logit(0.2) + 0.3)),
        1,
        1,
        None,
    ]
    assert math.isnan(found[6])


def test_logit_shift_applies_a_fitted_table(voters):
    options = {"targets": {"turnout": 0.5}, "by": "county"}
    shifts = voters.calib.fit_rake(**options).table.rename({"turnout": "shift"})
    found = voters.join(shifts, on="county", maintain_order="left").select(
        pl.col("turnout").calib.logit_shift(pl.col("shift"))
    )
    assert_frame_equal(found, voters.calib.rake(**options).select("turnout"))


def test_a_constant_weight_counts_for_each_row(games):
    assert_frame_equal(games.select(**measures(weight=pl.lit(1.0))), games.select(**measures()))


def test_a_constant_outcome_and_weight_count_for_each_row():
    frame = pl.DataFrame({"p": [0.2] * 4})
    measured = frame.select(getattr(pl.col("p").calib, name)(pl.lit(1), weight=pl.lit(2)).alias(name) for name in NAMES)
    assert measured.row(0) == approx((0.64, 8 * 0.64, 0))


def test_weights_whose_sum_overflows_give_nan():
    frame = pl.DataFrame({"p": [0.2] * 4, "y": [1, 0, 0, 0], "w": 1e308})
    assert np.isnan(frame.select(**measures(weight="w")).to_numpy()).all()


def test_an_index_refuses_an_expression_that_buckets_would_cut_up(games):
    for forecast in (pl.col("p").shift(), pl.sql_expr("p / MAX(p)"), 1 / pl.col("g").str.len_chars().cum_sum()):
        with pytest.raises(calib.InputError, match="looks at other rows"):
            games.select(forecast.calib.calibration_index("y"))
    with pytest.raises(calib.InputError, match="looks at other rows"):
        games.select(pl.col("p").calib.classification_index("y", weight=pl.col("w").rank()))


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("name", NAMES)
def test_a_measure_is_named_after_its_forecast(games, name, weight):
    both = getattr(pl.col("p", "q").calib, name)("y", weight=weight)
    games = games.with_columns(q=1 - pl.col("p"))
    assert games.select(both).columns == ["p", "q"]
    assert games.group_by("g").agg(both).columns == ["g", "p", "q"]


def test_a_bucket_without_weight_adds_nothing():
    frame = pl.DataFrame({"p": [0.2, 0.2, 0.9], "y": [1, 0, 0], "w": [1.0, 3.0, 0.0]})
    assert frame.select(**measures(weight="w")).row(0) == approx((0.19, 0.01, 0.75))


def test_the_typed_namespace_takes_only_an_expression():
    with pytest.raises(calib.InputError, match="takes an expression"):
        calib.CalibExpr("p")
