import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import polars_calib as calib

METHODS = ["isotonic", "logistic", "beta"]
GRID = np.linspace(0.001, 0.999, 200)
FEATURES = {"logistic": lambda p: logit(p)[:, None], "beta": lambda p: np.column_stack([np.log(p), -np.log1p(-p)])}


def peer(method, rows):
    p, y, w = (rows[name].to_numpy() for name in "pyw")
    if method == "isotonic":
        return IsotonicRegression(out_of_bounds="clip").fit(p, y, w).predict(GRID)
    model = LogisticRegression(alpha=0, tol=1e-12, solver="newton-cholesky").fit(FEATURES[method](p), y, w)
    return model.predict_proba(FEATURES[method](GRID))[:, 1]


@pytest.mark.parametrize("method", METHODS)
def test_curves_agree_with_scikit_learn(call, games, method, tiny_memory):
    fit = games.lazy().calib.fit_recalibration("p", "y", method=method, by="g", weight="w")
    for group in "abc":
        found = call({"g": [group] * len(GRID), "p": GRID}, "apply", fit, suffix="_new")["p_new"]
        assert found.to_numpy() == approx(peer(method, games.filter(g=group)), abs=1e-7)
    assert not fit.diagnostics["smoothed"].any()


def test_temperature_minimises_the_log_loss(call):
    rng = np.random.default_rng(1)
    logs = rng.normal(0, 2, (2000, 3))
    seen = (logs + rng.gumbel(size=logs.shape)).argmax(axis=1)
    frame = pl.DataFrame(softmax(2.5 * logs, axis=1), schema=["a", "b", "c"], orient="row").with_columns(seen=seen)
    fit = frame.calib.fit_recalibration({2: "c", 0: "a", 1: "b"}, "seen", method="temperature")
    best = minimize_scalar(
        lambda t: -log_softmax(2.5 * logs / t, axis=1)[np.arange(2000), seen].sum(), bracket=(2, 3)
    ).x
    assert fit.table["temperature"].item() == approx(best, rel=1e-6)
    assert call(frame, "apply", fit).drop("seen").to_numpy() == approx(softmax(2.5 * logs / best, axis=1), abs=1e-6)


AWKWARD = {
    "certain": ([0, 1, 0, 1, 0.4, 0.6], [0, 1, 1, 0, 0, 1]),
    "separable": ([0.1, 0.2, 0.7, 0.8], [0, 0, 1, 1]),
    "touching": ([0.1, 0.5, 0.5, 0.8], [0, 0, 1, 1]),
    "backwards": ([0.1, 0.2, 0.7, 0.8], [1, 1, 0, 0]),
    "humped": ([0.1, 0.4, 0.5, 0.9], [0, 1, 1, 0]),
    "one outcome": ([0.1, 0.5, 0.9], [0, 0, 0]),
    "one forecast": ([0.3] * 4, [0, 1, 1, 1]),
    "one row": ([0.3], [1]),
    "perfect": ([0, 1], [0, 1]),
}


@pytest.mark.parametrize("method", [*METHODS, "temperature"])
def test_awkward_groups_get_defined_results(call, method):
    rows = [(name, float(p), y) for name, pairs in AWKWARD.items() for p, y in zip(*pairs, strict=True)]
    frame = pl.DataFrame(rows, schema=["g", "p", "y"], orient="row").with_columns(q=1 - pl.col("p"))
    fit = frame.calib.fit_recalibration(
        {1: "p", 0: "q"} if method == "temperature" else "p", "y", method=method, by="g"
    )
    grid = frame.select("g").unique().join(pl.DataFrame({"p": [0, 1e-300, 0.3, 0.9, 1]}, strict=False), how="cross")
    found = call(grid.with_columns(q=1 - pl.col("p")), "apply", fit, suffix="_new")
    assert found["p_new"].is_between(0, 1).all() and found["p_new"].null_count() == 0
    smoothed = set(fit.diagnostics.filter("smoothed")["g"])
    assert ("separable" in smoothed) == (method != "isotonic")
    if method != "temperature":
        assert found.filter(g="one forecast", p=0.3)["p_new"].item() == approx(0.75)
    if method in ("logistic", "beta"):
        assert "touching" in smoothed and "certain" not in smoothed
        assert found.filter(g="one outcome", p=0.3)["p_new"].item() == approx(1 / 5)
    if method != "logistic":
        assert (found.sort("g", "p").select(pl.col("p_new").diff().over("g")).min().item()) >= 0


@pytest.mark.parametrize("method", METHODS)
def test_nulls_new_groups_and_bad_values(call, games, method):
    fit = games.with_columns(pl.when(pl.col("g") != "c").then("y")).calib.fit_recalibration(
        "p", "y", method=method, by="g"
    )
    frame = {"g": ["a", "c"], "p": [None, 0.25]}
    assert call(frame, "apply", fit, unmatched="keep")["p"].to_list() == [None, 0.25]
    with pytest.raises(calib.InputError, match=r"'g' must be in the fit.*'c'"):
        call(frame, "apply", fit)
    with pytest.raises(calib.InputError, match="percentages"):
        call({"g": ["a"], "p": [55]}, "apply", fit)
    for by in (None, "g"):
        with pytest.raises(calib.InputError, match="nothing to fit"):
            games.clear().calib.fit_recalibration("p", "y", method=method, by=by)


@pytest.mark.parametrize("method", METHODS)
def test_weights_repeat_rows(games, method):
    repeated = games[np.repeat(np.arange(games.height), games["w"])]
    weighted = games.calib.fit_recalibration("p", "y", method=method, weight="w")
    assert_frame_equal(weighted.table, repeated.calib.fit_recalibration("p", "y", method=method).table)


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize("centre, spread", [(-6, 0.1), (0, 0.004)])
def test_a_narrow_range_is_not_mistaken_for_separable_data(method, centre, spread):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(centre, spread, 100_000))
    frame = pl.DataFrame({"g": np.arange(len(p)) % 20, "p": p, "y": rng.random(len(p)) < p})
    fit = frame.calib.fit_recalibration("p", "y", method=method, by="g")
    assert not fit.diagnostics["smoothed"].any()
    assert frame.calib.apply(fit)["p"].mean() == approx(frame["y"].mean(), rel=1e-6)


def test_small_weights_do_not_smooth_more():
    frame = pl.DataFrame({"p": np.linspace(0.1, 0.2, 98), "y": False, "w": 1 / 98})
    fit = frame.calib.fit_recalibration("p", "y", method="logistic", weight="w")
    assert frame.calib.apply(fit)["p"].to_numpy() == approx(0.01)


@pytest.mark.parametrize("p", [pl.Series([0.9999998, 0.9999999], dtype=pl.Float32), pl.Series([1 - 1e-15, 1])])
def test_an_isotonic_fit_passes_through_its_own_points(p):
    frame = pl.DataFrame({"p": p, "y": [0, 1]})
    assert frame.calib.apply(frame.calib.fit_recalibration("p", "y", method="isotonic"))["p"].to_list() == [0, 1]


@pytest.mark.parametrize("method", FEATURES)
def test_pooling_a_single_group_changes_nothing(games, method):
    one = games.filter(g="a")
    fit = one.calib.fit_recalibration("p", "y", method=method, by="g", weight="w", pool=True)
    found = pl.DataFrame({"g": "a", "p": GRID}).calib.apply(fit)
    assert found["p"].to_numpy() == approx(peer(method, one), abs=1e-7)


@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_pooling_refuses_weights_that_cannot_be_squared(games, weight):
    with pytest.raises(calib.InputError, match="to be squared"):
        games.with_columns(w=weight).calib.fit_recalibration("p", "y", method="logistic", by="g", weight="w", pool=True)
