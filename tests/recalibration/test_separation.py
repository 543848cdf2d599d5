import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import polars_calib as calib  # noqa: F401


def fitted(rows, method, forecast="p"):
    fit = rows.calib.fit_recalibration(forecast, "y", method=method)
    return fit.diagnostics["smoothed"].item(), rows.calib.apply(fit)


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize("low", [1e-9, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_separable_forecasts_get_platts_targets_however_close(method, low, gap):
    smoothed, rows = fitted(pl.DataFrame({"p": [low, low + gap * min(low, 1 - low)], "y": [0, 1]}), method)
    assert smoothed and rows["p"].to_list() == approx([1 / 3, 2 / 3], abs=1e-5)


@pytest.mark.parametrize("top", [0.5000001, 0.5001, 0.6, 0.999])
def test_a_classifier_that_is_always_right(top):
    rows = pl.DataFrame({"a": [top, 1 - top], "b": [1 - top, top], "y": ["a", "b"]})
    smoothed, found = fitted(rows, "temperature", {"a": "a", "b": "b"})
    assert smoothed and found["a"].to_list() == approx([7 / 8, 1 / 8], abs=1e-6)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=7),
    st.sampled_from([(0.05, 0.18), (0.1, 0.001), (0.9, 1e-5), (1e-7, 1e-8)]),
    st.sampled_from(["logistic", "beta"]),
)
def test_exactly_the_separable_groups_are_smoothed(pairs, grid, method):
    steps, outcomes = map(np.array, zip(*pairs, strict=True))
    rising = any((outcomes == (steps > cut))[steps != cut].all() for cut in range(6))
    falling = any((outcomes == (steps < cut))[steps != cut].all() for cut in range(6))
    separable = len(set(steps)) > 1 and (rising or (falling and method == "logistic"))
    smoothed, rows = fitted(pl.DataFrame({"p": grid[0] + steps * grid[1], "y": outcomes}), method)
    assert smoothed == (separable or len(set(outcomes)) == 1)
    assert rows["p"].is_between(1e-4, 1 - 1e-4).all()
    assert smoothed or rows["p"].mean() == approx(outcomes.mean(), abs=1e-6)


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize("pool", [False, True])
def test_a_steep_smoothed_curve_is_no_surer_beyond_its_forecasts(call, method, pool):
    rows = pl.DataFrame({"g": "close", "p": [0.1, 0.101], "y": [0, 1]})
    fit = rows.calib.fit_recalibration("p", "y", method=method, by="g", pool=pool).rename({"p": "q"})
    found = call({"g": ["close", "close", "new"], "q": [0.05, 0.2, 0.9]}, "apply", fit, unmatched="keep")
    assert found["q"].to_list() == approx([1 / 3, 2 / 3, 2 / 3 if pool else 0.9])


def test_only_the_group_with_close_forecasts_gets_limits(call):
    rows = pl.DataFrame({"g": ["close"] * 2 + ["apart"] * 2, "p": [0.1, 0.101, 0.2, 0.8], "y": [0, 1] * 2})
    fit = rows.calib.fit_recalibration("p", "y", method="logistic", by="g", floor=0.01)
    found = call({"g": ["close", "apart", "apart"], "p": [1e-9, 1 / 17, 1e-9]}, "apply", fit)
    assert found["p"].to_list() == approx([1 / 3, 1 / 5, 0.01])


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize(
    "p, y", [([0.1] * 200 + [0.101], [0] * 200 + [1]), ([0.1, 0.1005, 0.101, 0.1015], [0, 1, 0, 1])]
)
def test_any_steep_curve_through_close_forecasts_stays_level_beyond_them(call, method, p, y):
    fit = pl.DataFrame({"p": p, "y": y}).calib.fit_recalibration("p", "y", method=method)
    far_below, lowest, highest, far_above = call({"p": [0.05, p[0], p[-1], 0.2]}, "apply", fit)["p"]
    assert (far_below, far_above) == approx((lowest, highest)) and 0.001 < lowest < highest < 0.9


@pytest.mark.parametrize("method", ["temperature", "vector"])
def test_a_barely_sure_classifier_is_held_back_and_keeps_its_zeros(call, method):
    rows = pl.DataFrame({"a": [0.5001, 0.4999], "b": [0.4999, 0.5001], "c": 0.0, "y": ["a", "b"]})
    fit = rows.calib.fit_recalibration({name: name for name in "abc"}, "y", method=method)
    assert call({"a": [0.6], "b": [0.4], "c": [0.0]}, "apply", fit).row(0) == approx((11 / 12, 1 / 12, 0))


@pytest.mark.parametrize("method", ["logistic", "beta", "temperature", "vector"])
@pytest.mark.parametrize("weight", [2e6 + 0.5, 50.25, 1e-3])
def test_the_unit_of_fractional_weights_does_not_change_the_smoothing(method, weight):
    rows = pl.DataFrame({"p": [0.2, 0.3, 0.7, 0.8], "y": [0, 0, 1, 1], "w": weight}).with_columns(q=1 - pl.col("p"))
    forecast = "p" if method in ("logistic", "beta") else {1: "p", 0: "q"}
    weighted, plain = (rows.calib.fit_recalibration(forecast, "y", method=method, weight=name) for name in ("w", None))
    assert weighted.diagnostics["smoothed"].item()
    assert rows.calib.apply(weighted)["p"].to_list() == approx(rows.calib.apply(plain)["p"].to_list(), abs=1e-6)


def test_weights_that_start_at_1_are_counts():
    rows = pl.DataFrame({"g": [0, 0, 0, 1, 1], "p": 0.01, "y": [1, 0, 0, 0, 0], "w": [1.0, *[1 / 0.03] * 4]})
    fit = rows.calib.fit_recalibration("p", "y", method="logistic", by="g", weight="w")
    assert rows.calib.apply(fit)["p"].last() == approx(1 / (2 / 0.03 + 2))


@pytest.mark.parametrize("counts", [{"trials": "n"}, {"weight": "n"}])
def test_trials_and_whole_weights_are_counts_whatever_their_size(counts):
    rows = pl.DataFrame({"p": [0.2, 0.8], "y": [0, 1000 if "trials" in counts else 1], "n": 1000})
    fit = rows.calib.fit_recalibration("p", "y", method="logistic", **counts)
    assert rows.calib.apply(fit)["p"].to_list() == approx([1 / 1002, 1001 / 1002])


def test_a_steep_slope_that_many_rows_support_gets_no_limits():
    rows = pl.DataFrame({"p": [0.45, 0.55], "y": [3000, 7000], "n": 10_000})
    fit = rows.calib.fit_recalibration("p", "y", method="logistic", trials="n")
    assert fit.table.columns == ["intercept", "slope"] and fit.table["slope"].item() > 4
