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
