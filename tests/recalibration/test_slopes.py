"""No curve may fall, so a fit is the best one whose slopes are 0 or more."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

import polars_calib as calib
from polars_calib.recalibration import likelihoods
from polars_calib.solver import newton

# The beta curves that make the outcomes: an intercept and two slopes.
TRUTHS = {"rising": (0, 1, 1), "humped": (2, 1, -1), "dipped": (-2, -1, 1), "falling": (0, -1, -1)}
CLASSES = {0: "a", 1: "b", 2: "c"}
PRECISELY = {"method": "SLSQP", "tol": 1e-15}


@pytest.fixture(params=["first solve", "last solve"])
def either_solve(request, monkeypatch):
    """If the first solve has no passes, a slope turns negative only in the last."""
    if request.param == "last solve":
        monkeypatch.setattr(likelihoods, "FIRST_PASSES", 0)


def beta_log_odds(curve, p):
    intercept, a, b = curve
    return intercept + a * np.log(p) - b * np.log1p(-p)


def best_beta(p, y):
    def loss(curve):
        log_odds = beta_log_odds(curve, p)
        return np.mean(np.logaddexp(0, log_odds) - y * log_odds)

    return minimize(loss, [0, 1, 1], bounds=[(None, None), (0, None), (0, None)], **PRECISELY).x


def three_classes(powers):
    rng = np.random.default_rng(0)
    logs = log_softmax(rng.normal(0, 1, (600, 3)), axis=1)
    seen = (logs * powers + rng.gumbel(size=logs.shape)).argmax(axis=1)
    return pl.DataFrame(np.exp(logs), schema=["a", "b", "c"], orient="row").with_columns(seen=seen)


def test_beta_curves_are_the_best_that_do_not_fall(either_solve):
    rng = np.random.default_rng(0)
    p = rng.uniform(0.01, 0.99, 500)
    outcomes = {name: rng.random(500) < expit(beta_log_odds(truth, p)) for name, truth in TRUTHS.items()}
    frame = pl.concat(pl.DataFrame({"g": name, "p": p, "y": y}) for name, y in outcomes.items())
    table = frame.calib.fit_recalibration("p", "y", method="beta", by="g").table
    for name, *curve in table.iter_rows():
        assert curve == approx(best_beta(p, outcomes[name]), abs=1e-5)
    assert table.filter(a=0)["g"].to_list() == ["dipped", "falling"]
    assert table.filter(b=0)["g"].to_list() == ["falling", "humped"]


def test_a_backwards_classifier_gets_an_infinite_temperature(call, either_solve):
    frame = three_classes([-1, -1, -1])
    fit = frame.calib.fit_recalibration(CLASSES, "seen", method="temperature")
    assert fit.table["temperature"].item() == np.inf
    assert call(frame, "apply", fit).drop("seen").to_numpy() == approx(1 / 3)


@pytest.mark.parametrize("powers", [[2, 1, -1], [2, -1, -0.5], [-1, -1, -1]], ids=str)
def test_vector_scaling_is_the_best_with_no_negative_power(either_solve, powers):
    frame = three_classes(powers)
    logs = np.log(frame.drop("seen").to_numpy())

    def loss(x):
        return -log_softmax(x[:3] * logs + x[3:], axis=1)[np.arange(len(logs)), frame["seen"]].mean()

    best = minimize(loss, [1, 1, 1, 0, 0, 0], bounds=[(0, None)] * 3 + [(None, None)] * 3, **PRECISELY).x
    fit = frame.calib.fit_recalibration(CLASSES, "seen", method="vector")
    assert fit.table["c_temperature"].item() == np.inf
    found = frame.calib.apply(fit).drop("seen").to_numpy()
    assert found == approx(softmax(best[:3] * logs + best[3:], axis=1), abs=1e-5)


def test_a_curve_that_does_not_converge_is_refused(games, monkeypatch):
    monkeypatch.setattr(likelihoods, "FIRST_PASSES", 0)
    monkeypatch.setattr(newton, "MOST_PASSES", 1)
    with pytest.raises(calib.ConvergenceError, match=r"g='[abc]'.*did not converge"):
        games.calib.fit_recalibration("p", "y", method="beta", by="g")
