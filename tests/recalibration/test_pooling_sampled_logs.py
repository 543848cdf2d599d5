"""Pooling on a click log that keeps every click and one in twenty of the other rows."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy.special import expit

import polars_calib  # noqa: F401

KEPT = 1 / 20


def sampled_log(ratios, rows=400_000):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-5, 1, rows))
    group = rng.integers(0, len(ratios), rows)
    clicked = rng.random(rows) < p * np.array(ratios)[group]
    log = pl.DataFrame({"p": p, "y": clicked, "g": group, "w": np.where(clicked, 1, 1 / KEPT)})
    return log.filter(clicked | (rng.random(rows) < KEPT))


def fitted_ratios(log, method, *, pool):
    """Each group's corrected forecasts over its raw ones."""
    fit = log.calib.fit_recalibration("p", "y", method=method, by="g", weight="w", pool=pool)
    corrected = log.calib.apply(fit, suffix="_new")
    ratio = pl.col("p_new").dot("w") / pl.col("p").dot("w")
    return corrected.group_by("g").agg(ratio=ratio).sort("g")["ratio"].to_numpy()


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize("fault", [1.8, 0.0])
def test_a_group_that_really_differs_keeps_its_curve(method, fault):
    found = fitted_ratios(sampled_log([fault, *[1] * 14], rows=1_200_000), method, pool=True)
    assert found[0] == approx(fault, abs=0.2)


def test_groups_that_differ_by_noise_alone_are_pulled_together():
    log = sampled_log([1] * 100)
    assert fitted_ratios(log, "logistic", pool=True).std() < fitted_ratios(log, "logistic", pool=False).std() / 3


@pytest.mark.parametrize("method", ["logistic", "beta", "temperature", "vector"])
def test_small_groups_without_events_beside_large_sampled_ones(method):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(40), [20_000] * 10 + [100] * 30)
    p = expit(rng.normal(-5, 1, len(group)))
    clicked = rng.random(len(group)) < p
    weight = np.where((group < 10) & ~clicked, 100.0, 1.0)
    rows = pl.DataFrame({"g": group, "p": p, "not_p": 1 - p, "y": clicked * 1, "w": weight})
    log = rows.filter(rng.random(len(group)) < 1 / weight)

    forecast = "p" if method in ("logistic", "beta") else {0: "not_p", 1: "p"}
    fit = log.calib.fit_recalibration(forecast, "y", method=method, by="g", weight="w", pool=True)
    without_events = rows.calib.apply(fit, suffix="_new").filter(pl.col("y").sum().over("g") == 0)
    assert without_events["p_new"].sum() / without_events["p"].sum() == approx(1, abs=0.25)
