"""Seeded simulations of logs that were sampled and weighted back. Each group is one experiment.

The truth comes from integrating over the forecasts, with no sampling and none of the package's formulas.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, xlogy
from scipy.stats import norm

import polars_calib as calib

EXPERIMENTS = 600
ODDS_OFF_BY_35_PERCENT = 0.3
EDGES = pl.DataFrame({"p": expit(np.linspace(-20, 20, 10**5)), "y": 0}).calib.buckets("p", "y")["lower"].to_numpy()


class Log(NamedTuple):
    centre: float  # of the forecasts' log odds, whose standard deviation is 1
    rows: int  # before sampling
    events_kept: float = 1
    others_kept: float = 1
    low_forecasts_thinned: bool = False
    spread: float = 0  # of a random factor on each weight, in logarithms


LOGS = {
    "1 event in 10": Log(-3, 30_000, events_kept=0.1),
    "1 non-event in 50": Log(-4.5, 50_000, others_kept=0.02),
    "by forecast and outcome": Log(-3, 20_000, others_kept=0.1, low_forecasts_thinned=True),
    "heavy weights": Log(-0.5, 3000, spread=1),
}
each_log = pytest.mark.parametrize("log", LOGS.values(), ids=list(LOGS))


@cache
def sampled(log, shift):
    """Draws how many rows of each outcome are kept at each of many forecasts, which spares drawing the others."""
    rng = np.random.default_rng(3)
    z = log.centre + norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    by_forecast = np.exp(z - log.centre - 1).clip(max=1) if log.low_forecasts_thinned else np.ones(len(z))
    chance = expit(z + shift)
    parts = []
    for happened, share, kept in [(True, chance, log.events_kept), (False, 1 - chance, log.others_kept)]:
        counts = rng.poisson(log.rows * EXPERIMENTS / len(z) * share * kept * by_forecast)
        columns = {"p": np.repeat(expit(z), counts), "w": np.repeat(1 / kept / by_forecast, counts), "y": happened}
        parts.append(pl.DataFrame(columns))
    rows = pl.concat(parts)
    factors = rng.lognormal(0, log.spread, rows.height)
    return rows.with_columns(pl.col("w") * factors, g=rng.integers(0, EXPERIMENTS, rows.height), q=pl.col("p") * 0.7)


def population(log, shift):
    z = log.centre + norm.ppf((np.arange(400_000) + 0.5) / 400_000)
    return expit(z), expit(z + shift)


def expected_loss(rule, forecast, chance):
    if rule == "brier":
        return chance * (1 - forecast) ** 2 + (1 - chance) * forecast**2
    return -xlogy(chance, forecast) - xlogy(1 - chance, 1 - forecast)


def truth(log, shift, rule):
    forecast, chance = population(log, shift)
    bucket = np.unique(np.digitize(forecast, EDGES), return_inverse=True)[1]
    mean_forecast, rate = (np.bincount(bucket, each) / np.bincount(bucket) for each in (forecast, chance))
    score = expected_loss(rule, forecast, chance).mean()
    classification = expected_loss(rule, rate, rate)[bucket].mean()
    uncertainty = expected_loss(rule, chance.mean(), chance.mean())
    return {
        "brier" if rule == "brier" else "log_loss": score,
        "calibration": expected_loss(rule, mean_forecast, rate)[bucket].mean() - classification,
        "classification": classification,
        "uncertainty": uncertainty,
        "resolution": uncertainty - classification,
        "skill": 1 - score / uncertainty,
    }


def coverage(lower, upper, true):
    return ((lower <= float(true) + 1e-15) & (upper >= float(true))).fill_null(False).mean()


def scores(log, shift, **options):
    return sampled(log, shift).calib.score("p", "y", by="g", weight="w", confidence=0.95, **options)


@each_log
@pytest.mark.parametrize("scheme", [calib.Graded(), calib.Exact()], ids=repr)
def test_size_and_power(log, scheme):
    assert 0.025 < (scores(log, 0, buckets=scheme)["calibration_p_value"] < 0.05).mean() < 0.08
    assert (scores(log, ODDS_OFF_BY_35_PERCENT, buckets=scheme)["calibration_p_value"] < 0.05).mean() > 0.95


@each_log
@pytest.mark.parametrize("shift", [0, ODDS_OFF_BY_35_PERCENT])
@pytest.mark.parametrize("rule", ["brier", "log"])
def test_intervals_cover_and_the_correction_removes_the_noise(log, shift, rule):
    found, true = scores(log, shift, rule=rule), truth(log, shift, rule)
    for name, value in true.items():
        assert coverage(found[f"{name}_lower"], found[f"{name}_upper"], value) > 0.91, name
    noise = found["calibration"].mean() - true["calibration"]
    assert abs(found["calibration_debiased"].mean() - true["calibration"]) < 0.3 * noise


@each_log
def test_bucket_intervals_cover(log):
    forecast, chance = population(log, 0)
    low, high = expit(log.centre), expit(log.centre + 1)
    options = {"by": "g", "weight": "w", "buckets": calib.Edges([0, low, high, 1]), "confidence": 0.95}
    found = sampled(log, 0).calib.buckets("p", "y", **options).filter(lower=low)
    true = chance[(low <= forecast) & (forecast < high)].mean()
    assert 0.92 < coverage(found["observed_lower"], found["observed_upper"], true) < 0.99


@each_log
def test_comparisons_cover(log):
    forecast, chance = population(log, 0)
    true = (expected_loss("brier", 0.7 * forecast, chance) - expected_loss("brier", forecast, chance)).mean()
    found = sampled(log, 0).calib.compare("q", "y", baseline="p", by="g", weight="w")
    assert 0.91 < coverage(found["lower"], found["upper"], true) < 0.98


@pytest.mark.parametrize("rows", [10, 30, 200, 2000])
def test_a_small_true_forecaster_passes_a_gate_on_the_lower_end(rows):
    found = scores(Log(0, rows), 0).filter(pl.col("n") > 1)
    assert not found["calibration_lower"].has_nulls()
    assert (found["calibration_lower"] > 0).mean() < 0.05
    assert abs(found["calibration_debiased"].mean() or 0) < 0.1 * found["calibration"].mean()
