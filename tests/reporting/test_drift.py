"""The change test and the intervals by period, in seeded simulations."""

import numpy as np
import polars as pl
import pytest

from polars_calib.reporting.drift import Drift

PERIODS, START = 30, 18
LOGS = ["plain", "heavy weights", "sampled", "users", "days", "days, not named"]


def experiment(rng, log, factor):
    """Forecasts that are 10% too high throughout. From `START` on, the events' rate is multiplied by `factor`."""
    rows = 20_000
    period = rng.integers(0, PERIODS, rows)
    p = rng.uniform(0.02, 0.2, rows) * (0.7 + 0.6 * period / PERIODS)
    rate = p / 1.1 * np.where(period >= START, factor, 1)
    weight, cluster = np.ones(rows), np.zeros(rows, int)
    if log == "users":  # each is active for a few days, and keener or less keen than forecast
        cluster = (period + rng.integers(0, 4, rows)) * 15 + rng.integers(0, 15, rows)
        rate *= rng.uniform(0.3, 1.7, cluster.max() + 1)[cluster]
    if log.startswith("days"):
        cluster = period
        rate *= rng.uniform(0.8, 1.2, PERIODS)[period]
    y = rng.random(rows) < rate
    if log == "heavy weights":
        weight = rng.lognormal(0, 1, rows)
    if log == "sampled":
        weight = np.where(y, 1.0, 10.0 * (rng.random(rows) < 0.1))
    w2, loss = weight**2, (p - y) ** 2
    terms = {"n": weight > 0, "weight": weight, "observed": weight * y, "expected": weight * p, "loss": weight * loss}
    terms |= {"w2": w2, "w2_forecast": w2 * p, "w2_forecast_squared": w2 * p * p}
    terms |= {
        "event_w2": w2 * y,
        "event_w2_forecast": w2 * y * p,
        "w2_loss": w2 * loss,
        "w2_loss_squared": w2 * loss**2,
    }
    sums = pl.DataFrame({"period": period, "cluster": cluster, **terms}).group_by("period", "cluster").sum()
    return Drift(sums, clustered=log in ("users", "days"))


@pytest.mark.parametrize("log", LOGS)
def test_false_alarms_and_coverage(log, runs=300):
    rng = np.random.default_rng(0)
    drifts = [experiment(rng, log, 1) for _ in range(runs)]
    alarms = np.mean([drift.change().p_value < 0.05 for drift in drifts])
    tables = pl.concat(drift.table(0.95) for drift in drifts[:100])
    coverage = tables.select(pl.lit(1 / 1.1).is_between("ratio_lower", "ratio_upper").mean()).item()
    print(log, alarms, coverage)
    assert alarms <= 0.075
    if log == "days":
        assert coverage is None
    elif log != "days, not named":  # each day's interval is then for that day's own ratio
        assert 0.93 <= coverage <= 0.99


@pytest.mark.parametrize("log", LOGS)
def test_a_change_is_found_and_placed(log, runs=100):
    rng = np.random.default_rng(1)
    changes = [experiment(rng, log, 0.7).change() for _ in range(runs)]
    found = [change for change in changes if change.p_value < 0.05]
    near = np.mean([abs(change.period - START) <= 1 for change in found])
    covered = np.mean([change.earliest <= START <= change.latest for change in found])
    print(log, len(found) / runs, near, covered)
    assert len(found) >= 0.85 * runs and near >= 0.6 and covered >= 0.9


def p_value_of_a_large_log(rng, rows, ratios):
    """Each period has this many forecasts of 10%, and its own true ratio."""
    rows = np.broadcast_to(rows, len(ratios))
    events = rng.binomial(rows, 0.1 * ratios)
    sums = {"n": rows, "weight": rows, "observed": events, "expected": 0.1 * rows, "w2": rows}
    sums |= {"w2_forecast": 0.1 * rows, "w2_forecast_squared": 0.01 * rows}
    sums |= {"event_w2": events, "event_w2_forecast": 0.1 * events}
    return Drift(pl.DataFrame(sums).with_columns(period=pl.int_range(pl.len())), clustered=False).change().p_value


@pytest.mark.parametrize("rows", [[100_000] * 10, [100_000] * 30, [100_000] * 5 + [10_000] * 25])
def test_each_days_own_error_is_no_change(rows):
    rng = np.random.default_rng(2)
    p_values = [p_value_of_a_large_log(rng, rows, rng.normal(1, 0.05, len(rows))) for _ in range(200)]
    assert np.mean(np.array(p_values) < 0.05) < 0.075


@pytest.mark.parametrize(
    "ratios",
    [[1] * 5 + [0] + [1] * 12 + [0.8] * 12, [1] * 10 + [0.5] * 10 + [1] * 10, np.linspace(1, 0.5, 10)],
    ids=["after an outage", "that ends again", "that is gradual"],
)
def test_a_change_that_is_no_single_step_is_no_scatter(ratios):
    rng = np.random.default_rng(3)
    assert all(p_value_of_a_large_log(rng, 100_000, np.array(ratios)) < 0.05 for _ in range(20))


@pytest.mark.parametrize("periods", [6, 8, 10, 12])
def test_a_change_in_the_middle_of_a_period_is_found(periods):
    rng = np.random.default_rng(4)
    ratios = np.array([1] * (periods // 2) + [0.85] + [0.7] * (periods // 2 - 1))
    assert np.mean([p_value_of_a_large_log(rng, 10_000, ratios) < 0.05 for _ in range(50)]) > 0.95
