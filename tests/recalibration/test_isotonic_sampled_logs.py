"""Isotonic curves of synthetic logs that keep only a share of one outcome. Each group is one experiment."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from sklearn.isotonic import IsotonicRegression

import polars_calib  # noqa: F401


def sampled_log(kept, groups=100, rows=20_000):
    """True forecasts of up to 15%."""
    rng = np.random.default_rng(0)
    p = rng.uniform(0, 0.15, groups * rows)
    log = pl.DataFrame({"g": np.arange(len(p)) // rows, "p": p, "y": rng.random(len(p)) < p, "u": rng.random(len(p))})
    return log.filter(pl.col("y") | (pl.col("u") < kept)).with_columns(w=pl.when("y").then(1).otherwise(1 / kept))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_end_is_near_the_true_rate(lazy, mirrored):
    log = sampled_log(kept=0.02)
    if mirrored:
        log = log.with_columns(p=1 - pl.col("p"), y=~pl.col("y"))
    fit = (log.lazy() if lazy else log).calib.fit_recalibration("p", "y", method="isotonic", by="g", weight="w")
    rarer = 1 - pl.col("calibrated") if mirrored else pl.col("calibrated")
    ends = fit.table.group_by("g").agg(end=rarer.max())["end"]
    assert ends.max() < 0.6 and ends.median() == approx(0.15, abs=0.06)
    assert 0.7 < fit.diagnostics["smoothed"].mean() < 1
    assert fit.table.select((pl.col("calibrated").diff().over("g") >= 0).all()).item()


def test_it_is_the_plain_fit_of_the_log_with_the_dropped_rows_added():
    log = sampled_log(kept=0.1, groups=1).sort("p")
    log = log.head(log["y"].arg_true().last() + 1)
    fit = log.calib.fit_recalibration("p", "y", method="isotonic", weight="w")
    peer = IsotonicRegression().fit([*log["p"], log["p"].last()], [*log["y"], 0], [*log["w"], 9])
    assert log.calib.apply(fit)["p"].to_numpy() == approx(peer.predict(log["p"]))


def test_a_step_that_was_forecast_as_nearly_certain_stays_so():
    log = pl.DataFrame({"p": [0.01, 0.01, 0.99], "y": [1, 0, 1], "w": [1, 50, 1]})[np.arange(300) // 100]
    assert log.calib.fit_recalibration("p", "y", method="isotonic", weight="w").table["calibrated"].last() == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_table_of_counts_gives_the_fit_of_its_rows(seed):
    rng = np.random.default_rng(seed)
    p = rng.beta(1, 12, 5000).round(2)
    rows = pl.DataFrame({"p": p, "y": rng.random(len(p)) < p})
    counted = rows.group_by("p", "y").len("w").calib.fit_recalibration("p", "y", method="isotonic", weight="w")
    assert_frame_equal(counted.table, rows.calib.fit_recalibration("p", "y", method="isotonic").table)
