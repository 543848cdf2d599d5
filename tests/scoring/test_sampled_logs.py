"""Seeded simulations of logs that were sampled and weighted back. Each group is one experiment.

The truth comes from integrating over the forecasts, with no sampling and none of the package's formulas.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit, softmax, xlogy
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


@pytest.mark.parametrize(
    "log, scheme", [*((log, calib.Graded()) for log in LOGS.values()), (LOGS["1 non-event in 50"], calib.Exact())]
)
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


@pytest.mark.parametrize("log", [Log(-1, 200, events_kept=1 / 3), Log(-1, 1000, events_kept=0.1)])
@pytest.mark.parametrize("shift", [0, 0.6])
@pytest.mark.parametrize("rule", ["brier", "log"])
def test_the_correction_fits_buckets_of_a_few_rows(log, shift, rule):
    found, true = scores(log, shift, rule=rule), truth(log, shift, rule)["calibration"]
    assert abs(found["calibration_debiased"].mean() - true) < 0.08 * (found["calibration"].mean() - true)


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


def true_forecasts(centre, spread=1.0, groups=300, rows=2000):
    rng = np.random.default_rng(5)
    p = expit(rng.normal(centre, spread, groups * rows))
    return pl.DataFrame({"g": np.arange(len(p)) // rows, "p": p, "y": rng.random(len(p)) < p, "u": rng.random(len(p))})


def kept(rows, chance):
    return rows.with_columns(w=1 / chance).filter(pl.col("u") < chance)


def assert_few_alarms(rows, forecast="p", **options):
    found = rows.calib.score(forecast, "y", by="g", weight="w", confidence=0.95, **options)
    assert (found["calibration_p_value"] < 0.05).mean() < 0.085
    assert (found["calibration_lower"] > 0).mean() < 0.06


def test_sampling_whose_direction_turns_with_the_forecast():
    as_expected = (pl.col("p") > 0.5) == pl.col("y")
    assert_few_alarms(kept(true_forecasts(0, 1.5), pl.when(as_expected).then(1.0).otherwise(0.1)))
    assert_few_alarms(kept(true_forecasts(0, 1.5), (pl.col("y") - pl.col("p")).abs()))


@pytest.mark.parametrize("scheme", [calib.Graded(), calib.Quantile(10)], ids=repr)
def test_rows_of_trials_that_are_kept_if_they_have_an_event(scheme):
    rows, rng = true_forecasts(-5), np.random.default_rng(6)
    trials = rng.integers(1, 60, rows.height)
    rows = rows.with_columns(trials=trials, y=rng.binomial(trials, rows["p"]))
    assert_few_alarms(kept(rows, pl.when(pl.col("y") > 0).then(1.0).otherwise(0.05)), trials="trials", buckets=scheme)


def test_counting_a_sampled_log_changes_nothing():
    rows = kept(true_forecasts(-3, groups=3), pl.when("y").then(1.0).otherwise(0.1)).with_columns(pl.col("p").round(2))
    counted = rows.group_by("g", "p", "w").agg(pl.sum("y"), trials=pl.len())
    options = {"by": "g", "weight": "w", "confidence": 0.95}
    assert_frame_equal(counted.calib.score("p", "y", trials="trials", **options), rows.calib.score("p", "y", **options))


@pytest.mark.parametrize("option", ["top_label", "per_class"])
def test_one_class_of_three_sampled(option):
    rows, rng = true_forecasts(0, groups=150), np.random.default_rng(7)
    shares = softmax(rng.normal([2, 0, 0], 1.2, (rows.height, 3)), axis=1)
    happened = (rng.random((rows.height, 1)) > shares.cumsum(axis=1)).sum(axis=1)
    rows = rows.with_columns(a=shares[:, 0], b=shares[:, 1], c=shares[:, 2], y=happened)
    assert_few_alarms(kept(rows, pl.when(y=0).then(0.05).otherwise(1.0)), dict(enumerate("abc")), **{option: True})


def test_a_weight_of_0_is_a_dropped_row():
    rows = true_forecasts(-3, groups=3).with_columns(w=pl.when("y").then(1.0).otherwise(10.0 * (pl.col("u") < 0.1)))
    options = {"by": "g", "weight": "w", "confidence": 0.95}
    found, expected = (each.calib.score("p", "y", **options) for each in (rows, rows.filter(pl.col("w") > 0)))
    assert_frame_equal(found.drop("n"), expected.drop("n"))


@pytest.mark.parametrize("log", [Log(-3, 300, events_kept=0.1), Log(-3, 60, others_kept=0.02)])
def test_a_group_of_one_outcome_learns_of_the_sampling_from_the_others(log):
    found = scores(log, 0)
    assert found["base_rate"].is_in([0.0, 1.0]).mean() > 0.1
    assert (found["calibration_p_value"] < 0.05).mean() < 0.075
    assert (found["calibration_lower"] > 0).mean() < 0.06


def test_a_group_of_events_alone_gets_the_exact_chance_and_keeps_its_intervals(call):
    good = pl.DataFrame({"g": "good", "p": 0.05, "y": [1] * 500 + [0] * 190, "w": [1] * 500 + [50] * 190})
    rows = pl.concat([good, good.head(40).with_columns(g=pl.lit("bad"))]).rename({"g": "^g.*$"})
    found = call(rows, "score", "p", "y", by="^g.*$", weight="w", confidence=0.99).row(0, named=True)
    assert found["^g.*$"] == "bad" and found["brier_lower"] is not None and found["calibration_lower"] > 0
    assert found["calibration_p_value"] == pytest.approx(2 * (0.05 / (0.05 + 0.95 / 50)) ** 40)


def test_a_group_that_lacks_a_sampled_class_raises_no_alarm_on_the_others():
    rng = np.random.default_rng(8)
    rows = pl.DataFrame({"y": rng.choice(list("abc"), 60_000, p=[0.03, 0.02, 0.95]), "u": rng.random(60_000)})
    rows = rows.with_columns(g=pl.int_range(pl.len()) // 100, a=0.03, b=0.02, c=0.95)
    log = kept(rows, pl.when(y="c").then(0.02).otherwise(1.0))
    found = log.calib.score({name: name for name in "abc"}, "y", by="g", weight="w", confidence=0.95)
    assert (found["calibration_p_value"] < 0.05).mean() < 0.05


def small_groups_of_classes(rows, kept_of_c, groups=600, bias_of_a=0):
    """The whole log, and the log that keeps only a share of the class c."""
    rng = np.random.default_rng(9)
    shares = rng.dirichlet([8, 8, 4], groups * rows)
    chances = softmax(np.log(shares) + np.array([bias_of_a, 0, 0]), axis=1)
    happened = (rng.random((len(shares), 1)) > chances.cumsum(axis=1)).sum(axis=1)
    place = np.arange(len(shares))
    whole = pl.DataFrame(shares, schema=list("abc"))
    whole = whole.with_columns(y=happened, g=place // rows, user=place // 3, u=rng.random(len(shares)))
    return whole, kept(whole, pl.when(y=2).then(kept_of_c).otherwise(1.0))


@pytest.mark.parametrize(("rows", "kept_of_c"), [(60, 0.1), (200, 0.02)])
@pytest.mark.parametrize("option", ["top_label", "per_class"])
@pytest.mark.parametrize("cluster", [None, "user"])
def test_groups_that_kept_few_rows_of_a_sampled_class_or_none(rows, kept_of_c, option, cluster):
    whole, log = small_groups_of_classes(rows, kept_of_c)
    classes, options = dict(enumerate("abc")), {option: True}
    found = log.calib.score(classes, "y", by="g", weight="w", cluster=cluster, confidence=0.95, **options)
    for name, true in whole.calib.score(classes, "y", **options).select("forecast", "brier").rows():
        own = found.filter(forecast=name)
        assert (own["calibration_p_value"] < 0.05).mean() < 0.05
        assert coverage(own["brier_lower"], own["brier_upper"], true) > 0.92


def test_a_fault_is_still_found_in_groups_that_lack_a_sampled_class():
    _, log = small_groups_of_classes(60, 0.1, bias_of_a=2)
    found = log.calib.score(dict(enumerate("abc")), "y", by="g", weight="w", per_class=True, confidence=0.95)
    assert (found.filter(forecast="a")["calibration_p_value"] < 0.05).mean() > 0.85


def test_a_large_group_that_was_not_sampled_borrows_nothing():
    _, log = small_groups_of_classes(200, 0.02)
    unsampled, _ = small_groups_of_classes(5000, 1.0, groups=1)
    unsampled = unsampled.with_columns(g=pl.lit(-1, pl.Int64), w=1.0)
    options = {"by": "g", "weight": "w", "per_class": True, "confidence": 0.95}
    together = pl.concat([unsampled, log]).calib.score(dict(enumerate("abc")), "y", **options)
    assert_frame_equal(together.filter(g=-1), unsampled.calib.score(dict(enumerate("abc")), "y", **options))


def test_one_large_group_shows_the_sampling_to_many_small_ones():
    _, large = small_groups_of_classes(100_000, 0.002, groups=1)
    _, small = small_groups_of_classes(200, 0.002)
    log = pl.concat([large.with_columns(pl.col("g") - 1), small])
    found = log.calib.score(dict(enumerate("abc")), "y", by="g", weight="w", per_class=True, confidence=0.95)
    assert (found.filter(forecast="a")["calibration_p_value"] < 0.05).mean() < 0.05


@pytest.mark.parametrize("odd_weights", ["all uneven", "one huge"])
def test_odd_weights_in_one_group_leave_the_others_alone(odd_weights):
    rows = kept(true_forecasts(-1, groups=3), pl.when(pl.col("y") | (pl.col("g") == 0)).then(1.0).otherwise(0.5))
    factor = pl.Series(np.random.default_rng(0).lognormal(0, 2, rows.height))
    if odd_weights == "one huge":
        factor = pl.when(pl.int_range(pl.len()) == (~pl.col("y")).arg_true().last()).then(1e4).otherwise(1)
    rows = rows.with_columns(w=pl.col("w") * pl.when(g=2).then(factor).otherwise(1))
    options = {"by": "g", "weight": "w", "confidence": 0.95}
    found = rows.calib.score("p", "y", **options)
    assert_frame_equal(found.head(2), rows.filter(pl.col("g") < 2).calib.score("p", "y", **options))


def test_one_heavy_event_beside_a_light_row_proves_no_fault():
    rows = true_forecasts(-5, spread=1.2, groups=3000, rows=100)
    rows = rows.with_columns(w=np.random.default_rng(0).lognormal(0, 1.5, rows.height))
    found = rows.calib.score("p", "y", by="g", weight="w", confidence=0.9996)
    assert (found["calibration_lower"] > 0).sum() <= 2


def test_one_heavy_event_among_a_few_rows_raises_no_alarm():
    rows = kept(true_forecasts(0, groups=1, rows=20_000), pl.when("y").then(1 / 30).otherwise(1.0))
    parts = rows.with_columns(g=pl.int_range(pl.len()) // 50).partition_by("g")
    options = {"weight": "w", "confidence": 0.95}
    p_values = [part.calib.score("p", "y", **options)["calibration_p_value"][0] for part in parts if part["y"].any()]
    assert len(p_values) > 100
    assert np.mean(np.array(p_values) < 0.05) < 0.05


def test_an_outage_in_one_group_of_a_sampled_log_is_still_found():
    rows = kept(true_forecasts(-2, groups=5), pl.when("y").then(0.1).otherwise(1.0)).filter(
        (pl.col("g") > 0) | ~pl.col("y")
    )
    assert rows.calib.score("p", "y", by="g", weight="w", confidence=0.95)["calibration_p_value"][0] < 1e-3


@pytest.mark.parametrize("stored", [False, True])
def test_a_later_filter_does_not_hide_the_other_groups(stored):
    rows = sampled(Log(-3, 300, events_kept=0.1), 0)
    options = {"by": "g", "weight": "w", "confidence": 0.95}
    expected = rows.calib.score("p", "y", **options).filter(base_rate=0).head(1)
    found = rows.lazy().calib.score("p", "y", **options)
    if stored:
        found = rows.calib.buckets("p", "y", **options).lazy().calib.rollup(by="g", confidence=0.95)
    assert_frame_equal(found.filter(g=expected["g"].item()).collect(), expected)


def test_the_unit_of_the_weights_changes_nothing():
    rows = sampled(Log(-1, 1000, events_kept=0.1), 0).with_columns(tenth=pl.col("w") / 10)
    found = [rows.calib.score("p", "y", by="g", weight=name, confidence=0.95) for name in ("w", "tenth")]
    assert_frame_equal(*(each.select("calibration_debiased", "calibration_p_value") for each in found), abs_tol=1e-10)


def test_a_weight_that_is_lost_in_rounding_does_not_narrow_an_interval(call):
    events = pl.DataFrame({"p": [0.9] * 5000, "y": 1, "w": 1.0})
    rows = pl.concat([events, events.head(1).with_columns(pl.col("y") * 0, w=1e-6)])
    with_it, without = (call(each, "buckets", "p", "y", weight="w", confidence=0.95) for each in (rows, events))
    assert with_it["observed_lower"].item() == pytest.approx(without["observed_lower"].item(), abs=1e-6)
    assert with_it["observed_lower"].item() < 0.9995
