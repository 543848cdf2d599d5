"""Each experiment is one group, so that a single call runs them all."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr

import polars_calib as calib
from polars_calib.inputs.columns import find_keys
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.reporting.evidence import Evidence, buckets_of
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.sources import Eager

EXPERIMENTS = 500
LEVELS = np.array([0.05, 0.2, 0.4, 0.6, 0.9])


def equal(rng, clusters):
    return np.full(clusters, 8)


def unequal(rng, clusters):
    return np.ceil(rng.lognormal(1.5, 1, clusters)).astype(int)


def repeated(rng, sizes):
    """All rows of a cluster are one forecast of one event."""
    p, chance = (np.repeat(each, sizes) for each in (rng.choice(LEVELS, len(sizes)), rng.random(len(sizes))))
    return p, chance


def shared_shock(rng, sizes):
    shock = np.repeat(rng.normal(size=len(sizes)), sizes)
    return rng.choice(LEVELS, len(shock)), ndtr(0.4**0.5 * shock + 0.6**0.5 * rng.normal(size=len(shock)))


def independent(rng, sizes):
    return rng.choice(LEVELS, sizes.sum()), rng.random(sizes.sum())


def serial(rng, sizes):
    """A shock that fades by a fifth a row, and runs on from block to block."""
    shock = lfilter([0.6], [1, -0.8], rng.normal(size=sizes.sum()))
    return rng.choice(LEVELS, len(shock)), ndtr(0.8**0.5 * shock + 0.2**0.5 * rng.normal(size=len(shock)))


def blocks(rng, clusters):
    return np.full(clusters, 80)


DESIGNS = [
    (repeated, equal, 10),
    (repeated, equal, 100),
    (repeated, unequal, 100),
    (shared_shock, equal, 5),
    (shared_shock, equal, 100),
    (shared_shock, blocks, 10),
    (shared_shock, blocks, 25),
    (shared_shock, unequal, 15),
    (shared_shock, unequal, 100),
    (independent, equal, 100),
    (serial, blocks, 25),
]


def bucket_coverage(rows, rate):
    """Of the intervals that charts draw, in some of the experiments."""
    scoring = Scoring(
        forecasts=Forecasts.find(rows.schema, "p", "y", weight="w"),
        by=find_keys(rows.schema, "run"),
        cluster=find_keys(rows.schema, "c"),
        scheme=calib.Graded(),
        rule="brier",
        per_class=False,
        confidence=0.95,
    )
    evidence = Evidence(Eager(rows), scoring, merge_buckets=False)
    points = pl.concat(evidence.points(buckets_of(evidence.groups, run, 0)) for run in range(100)).drop_nulls()
    truth = rate[np.searchsorted(LEVELS, points["forecast"].to_numpy() - 0.01)]
    return np.mean((points["low"].to_numpy() <= truth) & (truth <= points["high"].to_numpy()))


def simulate(draw, sized, clusters, shift, kept=1):
    """The share of experiments that raise an alarm, with and without clusters, and that cover each truth."""
    rng = np.random.default_rng(clusters)
    sizes = sized(rng, EXPERIMENTS * clusters)
    p, chance = draw(rng, sizes)
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    rows = pl.DataFrame({"run": cluster // clusters, "c": cluster, "p": p, "y": chance < expit(logit(p) + shift)})
    rows = rows.filter(pl.col("y") | pl.Series(rng.random(len(p)) < kept))
    rows = rows.with_columns(w=pl.when("y").then(1.0).otherwise(1 / kept))
    scores = rows.calib.score("p", "y", by="run", weight="w", cluster="c", confidence=0.95)
    naive = rows.calib.score("p", "y", by="run", weight="w", confidence=0.95)

    rate = expit(logit(LEVELS) + shift)
    calibration = np.mean((LEVELS - rate) ** 2)
    brier = calibration + np.mean(rate * (1 - rate))
    uncertainty = rate.mean() * (1 - rate.mean())
    truths = {"brier": brier, "calibration": calibration, "uncertainty": uncertainty, "skill": 1 - brier / uncertainty}
    found = {
        name: ((scores[f"{name}_lower"] <= t) & (scores[f"{name}_upper"] >= t)).mean() for name, t in truths.items()
    }
    found["buckets"] = bucket_coverage(rows.filter(pl.col("run") < 100), rate)
    found["alarms"] = (scores["calibration_p_value"] < 0.05).mean()
    found["naive_alarms"] = (naive["calibration_p_value"] < 0.05).mean()
    found["bias"] = scores["calibration_debiased"].mean() - calibration
    found["bias_error"] = scores["calibration_debiased"].std() / EXPERIMENTS**0.5
    return found


@pytest.mark.parametrize("draw, sized, clusters", DESIGNS)
@pytest.mark.parametrize("shift", [0, 0.8])
def test_size_power_and_coverage(draw, sized, clusters, shift):
    found = simulate(draw, sized, clusters, shift)
    print(
        draw.__name__, sized.__name__, clusters, shift, {name: round(float(value), 3) for name, value in found.items()}
    )
    assert min(found["brier"], found["calibration"], found["uncertainty"], found["buckets"]) >= 0.92
    assert found["skill"] >= 0.88
    if clusters >= 25:
        assert abs(found["bias"]) < 4 * found["bias_error"]
    if shift == 0:
        assert found["alarms"] <= 0.07
        assert draw is independent or found["naive_alarms"] > 0.12
    elif clusters >= 25:
        # A hundred unequal races tell about as much as forty equal ones.
        assert found["alarms"] > (0.2 if (draw, sized) == (repeated, unequal) else 0.7)


@pytest.mark.parametrize("shift", [0, 0.8])
def test_a_log_that_keeps_one_non_event_in_five(shift):
    found = simulate(shared_shock, blocks, 25, shift, kept=0.2)
    print(shift, {name: round(float(value), 3) for name, value in found.items()})
    assert min(found[name] for name in ("brier", "calibration", "uncertainty", "skill", "buckets")) >= 0.92
    assert found["alarms"] > 0.7 if shift else found["alarms"] <= 0.07


@pytest.mark.parametrize("odds, stuck", [(1, 0), (2, 0), (1, 0.02)])
def test_a_log_whose_buckets_lose_all_their_non_events(odds, stuck):
    """Some forecasts may be stuck at one half, where they tell nothing of the bucket's true rate."""
    rng = np.random.default_rng(5)
    logs, errors = [], []
    for experiment in range(200):
        p = rng.beta(1, 60, 50_000)
        rate = expit(logit(p) + np.log(odds))
        y = rng.random(len(p)) < rate
        p[rng.random(len(p)) < stuck] = 0.5
        rows = pl.DataFrame({"p": p, "y": y, "w": np.where(y, 1, 100), "user": rng.integers(0, 5000, len(p))})
        logs.append(rows.filter(y | (rng.random(len(p)) < 0.01)).with_columns(experiment=experiment))
        errors.append(np.mean((rate - p) ** 2))
    truth = np.mean(errors)
    scores = pl.concat(logs).calib.score("p", "y", by="experiment", weight="w", cluster="user", confidence=0.95)
    assert (scores["calibration_lower"] > truth).mean() <= 0.025
    assert (scores["calibration_upper"] < truth).mean() <= 0.025
    noise = scores["calibration"].mean() - truth
    assert scores["calibration_debiased"].mean() == pytest.approx(truth, rel=0.05, abs=noise / 5)
