"""Seeded simulations: each group is one experiment, and all groups together stand for the population."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import stats
from scipy.special import expit, logit

import polars_calib as calib

EXPERIMENTS = 1500


def experiments(rows, bias=0.0, slope=1.0, weighted=False, centre=-0.3):
    rng, size = np.random.default_rng(7), EXPERIMENTS * rows
    x = rng.normal(centre, 1.2, size)
    weight = rng.lognormal(0, 0.6, size) if weighted else np.ones(size)
    return pl.DataFrame(
        {"g": np.arange(size) // rows, "p": expit(x), "y": rng.random(size) < expit(bias + slope * x), "w": weight}
    )


def coverage(found, name, truth):
    return ((found[f"{name}_lower"] <= truth) & (truth <= found[f"{name}_upper"])).fill_null(False).mean()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("bias", [0, 0.4])
@pytest.mark.parametrize(
    "rule, score, scheme",
    [
        ("brier", "brier", calib.Nearest()),
        ("brier", "brier", calib.Quantile(10)),
        ("log", "log_loss", calib.Uniform(10)),
    ],
)
def test_intervals_cover_the_truth(rule, score, scheme, bias, weighted):
    frame, options = (
        experiments(1000, bias, weighted=weighted),
        {"buckets": scheme, "rule": rule, "weight": "w", "confidence": 0.95},
    )
    found, truth = (
        frame.calib.score("p", "y", by="g", **options),
        frame.calib.score("p", "y", **options).row(0, named=True),
    )
    truth["calibration"] = truth["calibration_debiased"] if bias else 0
    for name in [score, "calibration", "classification", "resolution", "uncertainty", "skill", "within_bucket"]:
        assert 0.92 <= coverage(found, name, truth[name]) <= 0.99, name
    assert found["calibration_debiased"].mean() == approx(
        truth["calibration"], abs=0.15 * (found["calibration"].mean() - truth["calibration"])
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_false_alarm_rate(weighted):
    found = experiments(300, weighted=weighted).calib.score("p", "y", by="g", weight="w", confidence=0.95)
    assert (found["calibration_p_value"] < 0.05).mean() == approx(0.05, abs=0.015)


def test_rare_events_raise_no_more_false_alarms():
    p_values = experiments(200, centre=-6.5).calib.score("p", "y", by="g", confidence=0.95)["calibration_p_value"]
    assert (p_values < 0.05).mean() <= 0.05 and (p_values < 0.001).mean() <= 0.002


@pytest.mark.parametrize("fault", [{"bias": 0.4}, {"slope": 0.6, "centre": 0}])
def test_the_test_sees_bias_and_overconfidence(fault):
    found = experiments(600, **fault).calib.score("p", "y", by="g", confidence=0.95)
    assert (found["calibration_p_value"] < 0.05).mean() > 0.95


def test_formulas_against_direct_computation(call, games):
    found = call(games, "score", "p", "y", confidence=0.9).row(0, named=True)
    p, y = games["p"].to_numpy(), games["y"].to_numpy()
    assert found["brier_upper"] - found["brier"] == approx(stats.norm.ppf(0.95) * stats.sem((p - y) ** 2), rel=1e-3)
    n, observed = pl.col("n"), pl.col("observed")
    noise = pl.when(n > 1).then(n / (n - 1) * observed * (1 - observed)).otherwise("calibration_index")
    bias = games.calib.buckets("p", "y").select(noise.sum()).item() / games.height
    assert found["calibration_debiased"] == approx(found["calibration"] - bias)
    design = np.column_stack([np.ones(len(p)), logit(p)])
    score, information = design.T @ (y - p), (design.T * p * (1 - p)) @ design
    assert found["calibration_p_value"] == approx(
        stats.chi2.sf(score @ np.linalg.solve(information, score), 2), rel=1e-6, abs=0
    )


def test_rescaling_the_weights_changes_no_interval(call, games):
    found, scaled = (
        call(games.with_columns(pl.col("w") * k), "score", "p", "y", weight="w", confidence=0.95) for k in (1, 1e-6)
    )
    assert_frame_equal(found.drop("^.*_index$"), scaled.drop("^.*_index$"), rel_tol=1e-8, abs_tol=0)


@pytest.mark.parametrize("scheme", [calib.Isotonic(), calib.Exact()], ids=repr)
def test_no_valid_formula_gives_null(call, games, scheme):
    found = call(games, "score", "p", "y", buckets=scheme, confidence=0.95).row(0, named=True)
    assert found["calibration_lower"] is found["resolution_upper"] is found["calibration_debiased"] is None
    assert found["brier_lower"] < found["brier"] < found["brier_upper"] and found["calibration_p_value"] < 0.01


def test_multiclass_interval(call, voters):
    names = ["white", "black", "other"]
    found = call(voters, "score", dict(zip(names, names, strict=True)), "race", confidence=0.95).row(0, named=True)
    losses = sum((voters[name] - (voters["race"] == name).cast(float)) ** 2 for name in names)
    z, imagined = stats.norm.ppf(0.975), ((np.eye(3) - voters[names].mean().to_numpy()) ** 2).sum(axis=1)
    variance = stats.sem(losses) ** 2 + z * z / 2 * ((imagined - losses.mean()) ** 2).sum() / voters.height**2
    assert found["brier_upper"] - found["brier"] == approx(z * variance**0.5)


@pytest.mark.parametrize("events", [0, 3, 10])
def test_bucket_intervals_are_wilsons(call, events):
    found = call({"p": [0.3] * 10, "y": np.arange(10) < events}, "buckets", "p", "y", confidence=0.95)
    assert found["observed_lower", "observed_upper"].row(0) == approx(
        tuple(stats.binomtest(events, 10).proportion_ci(method="wilson"))
    )


def test_compare_is_a_paired_t_test_on_shared_rows(call, games):
    games = games.with_columns(pl.when(pl.col("w") > 0).then("q"))
    for row in call(games, "compare", ["p", "q"], "y", baseline="p", by="g").to_dicts():
        own = games.filter(g=row["g"]).drop_nulls().cast({"y": float})
        expected = stats.ttest_rel((own["q"] - own["y"]) ** 2, (own["p"] - own["y"]) ** 2)
        assert (row["forecast"], row["n"], row["p_value"]) == ("q", own.height, approx(expected.pvalue))
        assert (row["lower"], row["upper"]) == approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("rule", ["brier", "log"])
def test_clusters_undo_repeated_rows(call, games, rule):
    games = games.with_row_index("game")
    alone = call(games, "compare", "q", "y", baseline="p", rule=rule, weight="w")
    repeated = call(pl.concat([games] * 5), "compare", "q", "y", baseline="p", rule=rule, weight="w", cluster="game")
    assert_frame_equal(repeated.drop("n"), alone.drop("n"))


def test_compare_with_nothing_to_go_on(call):
    frame = pl.DataFrame({"p": [0.2, 0.6], "q": [0.2, 0.6], "y": [0, 1]})
    assert call(frame, "compare", "q", "y", baseline="p")["difference", "p_value"].row(0) == (0, 1)
    assert call(frame[0], "compare", "q", "y", baseline="p")["lower", "p_value"].row(0) == (None, None)
    assert call(frame.clear(), "compare", "q", "y", baseline="p")["n", "difference"].row(0) == (0, None)


def test_a_sample_without_events_claims_no_certainty(call):
    frame = {"a": [0.9] * 20, "b": [0.1] * 20, "seen": ["a"] * 20, "y": [1] * 20, "w": [1e200] * 20}
    binary, joint = (
        call(frame, "score", "a", "y", confidence=0.95),
        call(frame, "score", {"a": "a", "b": "b"}, "seen", confidence=0.95),
    )
    assert (
        joint["brier_upper"].item() == approx(2 * binary["brier_upper"].item()) and binary["brier_upper"].item() > 0.1
    )
    assert call(frame, "compare", "a", "y", baseline="b")["lower", "p_value"].row(0) == (None, None)
    assert call(frame, "score", "a", "y", weight="w", confidence=0.95)["brier", "calibration_p_value"].row(0) == (
        approx(0.01),
        None,
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_weighted_rows_changes_no_interval(voters, seed):
    options = {"by": ["county", "age"], "weight": "black", "confidence": 0.9}
    shuffled = voters.sample(fraction=1, shuffle=True, seed=seed)
    found, expected = (rows.calib.score(["turnout", "white"], "voted", **options) for rows in (shuffled, voters))
    assert_frame_equal(found, expected, rel_tol=1e-8)
