import math
from collections import defaultdict
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_diagnostics.scoring import LogLoss, SquaredError, decompose
from polars.testing import assert_frame_equal
from pytest import approx
from sklearn.metrics import brier_score_loss, log_loss

import polars_calib as calib

SCHEMES = [
    calib.Nearest(0.05),
    calib.Uniform(7),
    calib.Edges([0, 0.1, 0.5, 1]),
    calib.LogOdds(0.5),
    calib.Quantile(6),
    calib.Exact(),
    calib.Isotonic(),
]
RACES = {name: name for name in ["white", "black", "other"]}
on_the_grid = st.lists(st.tuples(st.integers(0, 100), st.booleans()), min_size=1, max_size=60)


@given(rows=on_the_grid)
def test_indices_match_their_definition_and_add_up_on_the_grid(call, rows):
    buckets = defaultdict(list)
    for percent, outcome in rows:
        buckets[percent / 100].append(outcome)
    found = call({"p": [k / 100 for k, _ in rows], "y": [y for _, y in rows]}, "score", "p", "y").row(0, named=True)
    assert found["calibration_index"] == approx(
        sum((p * len(y) - sum(y)) ** 2 / len(y) for p, y in buckets.items()), abs=1e-12
    )
    assert found["classification_index"] == approx(sum(sum(y) * (len(y) - sum(y)) / len(y) for y in buckets.values()))
    assert found["calibration_index"] + found["classification_index"] == approx(
        sum((k / 100 - y) ** 2 for k, y in rows)
    )
    assert found["ece"] == approx(sum(abs(p * len(y) - sum(y)) for p, y in buckets.items()) / len(rows), abs=1e-12)
    assert found["within_bucket"] == 0


@given(rows=on_the_grid, seed=st.integers(0, 99), scheme=st.sampled_from(SCHEMES))
def test_row_order_and_chunking_do_not_matter(rows, seed, scheme):
    frame = pl.DataFrame({"p": [k / 100 for k, _ in rows], "y": [y for _, y in rows]})
    chunked = pl.concat(frame.sample(fraction=1, shuffle=True, seed=seed).iter_slices(3), rechunk=False)
    assert_frame_equal(chunked.calib.score("p", "y", buckets=scheme), frame.calib.score("p", "y", buckets=scheme))


def test_the_three_forecasters_differ_where_they_should(call, forecasters):
    found = call(forecasters, "score", ["uninformed", "overconfident", "calibrated"], "won")
    uninformed, overconfident, calibrated = found.iter_rows(named=True)
    assert (uninformed["brier"], uninformed["resolution"]) == (0.25, 0)
    assert overconfident["calibration"] > 4 * max(calibrated["calibration"], uninformed["calibration"])
    assert overconfident["classification"] == approx(calibrated["classification"], rel=0.02)


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize("rule, column, peer", [("brier", "brier", brier_score_loss), ("log", "log_loss", log_loss)])
def test_scores_agree_with_scikit_learn_by_group(call, games, scheme, rule, column, peer):
    found = call(games, "score", ["p", "q"], "y", by="g", weight="w", buckets=scheme, rule=rule)
    assert found["g", "forecast"].rows() == [(group, name) for group in "abc" for name in "pq"]
    for row in found.iter_rows(named=True):
        own = games.filter(g=row["g"])
        assert row[column] == approx(peer(own["y"], own[row["forecast"]], sample_weight=own["w"]))
        assert row["uncertainty"] == approx(peer(own["y"], [row["base_rate"]] * own.height, sample_weight=own["w"]))
        assert row[column] == approx(row["calibration"] + row["classification"] + row["within_bucket"])
        assert row["n"] == own.height


@pytest.mark.parametrize("digits", [2, 15])
@pytest.mark.parametrize("rule, peer", [("brier", SquaredError()), ("log", LogLoss())])
def test_isotonic_agrees_with_model_diagnostics(call, games, rule, peer, digits):
    games = games.with_columns(pl.col("p").round(digits).clip(0.01, 0.99), pl.col("w") + 0.5)
    for row in call(games, "score", "p", "y", by="g", weight="w", buckets=calib.Isotonic(), rule=rule).to_dicts():
        own = games.filter(g=row["g"])
        expected = decompose(own["y"].to_numpy() * 1.0, own["p"].to_numpy(), own["w"].to_numpy(), scoring_function=peer)
        assert (row["calibration"], row["resolution"]) == approx(expected["miscalibration", "discrimination"].row(0))
        assert row["within_bucket"] == 0


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_weights_and_trials_are_like_repeated_rows(call, games, scheme):
    games = games.with_columns(pl.col("p").round(2))
    repeated = games[np.repeat(np.arange(games.height), games["w"])]
    expected = call(repeated, "score", "p", "y", by="g", buckets=scheme, confidence=0.9)
    weighted = call(games, "score", "p", "y", by="g", buckets=scheme, weight="w").drop("n")
    assert_frame_equal(weighted, expected[weighted.columns], rel_tol=1e-9)
    counted = repeated.group_by("g", "p").agg(pl.col("y").sum(), count=pl.len())
    assert_frame_equal(
        call(counted, "score", "p", "y", by="g", buckets=scheme, trials="count", confidence=0.9), expected, rel_tol=1e-8
    )


@pytest.mark.parametrize("rule, column, peer", [("brier", "brier", brier_score_loss), ("log", "log_loss", log_loss)])
def test_multiclass_agrees_with_scikit_learn(call, voters, rule, column, peer):
    joint = call(voters, "score", RACES, "race", rule=rule).row(0, named=True)
    assert joint[column] == approx(peer(voters["race"], voters[sorted(RACES)].to_numpy()))
    assert joint["n"] == voters.height
    assert 0 < joint["calibration"] < joint[column] and abs(joint["within_bucket"]) < 0.01
    each = call(voters, "score", RACES, "race", rule=rule, per_class=True)
    assert each[column].to_list() == approx([peer(voters["race"] == name, voters[name]) for name in RACES])


def test_log_loss_is_not_clipped(call):
    assert call({"p": [0.0, 1.0], "y": [0, 1]}, "score", "p", "y", rule="log")["log_loss"].item() == 0
    failed = call({"p": [0.0, 0.5], "y": [1, 0], "w": [0, 1]}, "score", "p", "y", rule="log", confidence=0.9)
    assert failed["log_loss", "calibration", "within_bucket", "log_loss_upper"].row(0) == (math.inf, math.inf, 0, None)
    unweighted = call({"p": [0.0, 0.5], "y": [1, 0], "w": [0, 1]}, "score", "p", "y", rule="log", weight="w")
    assert unweighted["log_loss"].item() == approx(math.log(2))
    nearly = call({"p": [1 - 2**-53], "y": [0]}, "score", "p", "y", rule="log", buckets=calib.Isotonic())
    assert nearly["log_loss"].item() == approx(53 * math.log(2))


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_missing_rows_null_keys_and_empty_frames(call, scheme):
    frame = pl.DataFrame({"g": [None, None, "a", "b"], "p": [0.2, None, 0.6, 0.7], "y": [1, 0, 0, None]})
    found = call(frame, "score", "p", "y", by="g", buckets=scheme, confidence=0.95)
    assert found["g", "n", "n_missing", "skill"].rows() == [(None, 1, 1, None), ("a", 1, 0, None), ("b", 0, 1, None)]
    assert found["brier"].to_list() == [approx(0.64), approx(0.36), None]
    assert call(frame.clear(), "score", "p", "y", by="g", buckets=scheme, confidence=0.95).is_empty()
    assert call(frame.clear(), "buckets", "p", "y", buckets=scheme, confidence=0.95).is_empty()
    assert call(frame.clear(), "score", "p", "y", buckets=scheme, confidence=0.95)["n", "brier"].rows() == [(0, None)]


def test_other_number_types_and_labels(call):
    frame = {
        "p": [Decimal("0.25"), Decimal("0.50")],
        "sure": [1, 0],
        "y": pl.Series([1, 0], dtype=pl.UInt8),
        "t": ["rain", "dry"],
    }
    assert call(frame, "score", ["p", "sure"], "y")["brier"].to_list() == [0.40625, 0]
    assert call(frame, "score", "p", "t", positive="rain")["brier"].item() == 0.40625
    assert call(frame, "score", "p", "y", positive=0)["brier"].item() == 0.15625


def test_counts_pass_32_bits(call):
    frame = pl.DataFrame({"p": [0.5] * 3, "x": [2**31] * 3, "count": [2**32 - 1] * 3}).cast(
        {"x": pl.UInt32, "count": pl.UInt32}
    )
    assert call(frame, "score", "p", "x", trials="count")["n"].item() == 3 * (2**32 - 1)


def test_a_mean_that_rounds_to_one_is_no_certain_forecast(call):
    found = call({"p": [1.0] * 100 + [1 - 1e-15], "y": [1] * 100 + [0]}, "score", "p", "y", rule="log").row(
        0, named=True
    )
    assert found["calibration"] + found["classification"] + found["within_bucket"] == approx(found["log_loss"])


def test_keys_from_an_iterator_and_counts_from_a_left_join(call):
    frame = {"g": [1, 2], "p": [0.2, 0.3], "x": [1, None], "count": [3, None]}
    assert call(frame, "score", "p", "x", trials="count", by=iter(["g"]))["n", "n_missing"].rows() == [(3, 0), (0, 1)]
