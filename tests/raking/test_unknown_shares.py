import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, special

import polars_calib as calib
from polars_calib.raking import unknown_shares

PRIOR = {"a": 0.5, "b": 0.3, "c": 0.2}
prior = np.array(list(PRIOR.values()))


def shifted(seed, shares, rows, distance=1.5):
    """Probabilities that are calibrated for the prior, of rows whose classes have other shares."""
    rng = np.random.default_rng(seed)
    x = rng.normal(distance * rng.choice(3, rows, p=shares))
    p = special.softmax(np.log(prior) - (x[:, None] - distance * np.arange(3)) ** 2 / 2, axis=1)
    return pl.DataFrame(p, schema=list(PRIOR), orient="row").with_columns(w=rng.integers(0, 3, rows))


def test_each_group_is_at_the_fixed_point_of_em(call, tiny_memory):
    parts = [shifted(0, [0.1, 0.3, 0.6], 1500), shifted(1, [0.6, 0.3, 0.1], 1500)]
    rows = pl.concat(part.with_columns(g=place) for place, part in enumerate(parts))
    fit = rows.lazy().calib.fit_shares(list(PRIOR), prior=PRIOR, by="g", weight="w")
    for place, part in enumerate(parts):
        p, shares = part[list(PRIOR)].to_numpy(), prior
        for _ in range(1000):
            q = p * shares / prior
            q /= q.sum(axis=1, keepdims=True)
            shares = np.average(q, axis=0, weights=part["w"])
        assert fit.shares().filter(group=f"g = {place}")["after"].to_list() == approx(shares, abs=1e-8)
        assert call(rows, "apply", fit).filter(g=place)[list(PRIOR)].to_numpy() == approx(q, abs=1e-7)


@given(seed=st.integers(0, 10**6), rows=st.sampled_from([1, 2, 20, 500]), distance=st.sampled_from([0, 0.05, 1, 30]))
def test_no_share_could_grow_to_a_higher_likelihood(seed, rows, distance):
    frame = shifted(seed, np.random.default_rng(seed).dirichlet([0.3] * 3), rows, distance)
    shares = frame.calib.fit_shares(list(PRIOR), prior=PRIOR).shares()["after"].to_numpy()
    ratios = frame[list(PRIOR)].to_numpy() / prior
    assert shares.sum() == approx(1) and shares.min() >= 0
    assert (ratios / (ratios @ shares)[:, None]).mean(axis=0).max() <= 1 + 1e-8


def test_a_class_that_has_vanished_gets_zero(call):
    """In any one sample, a few rows may look like that class by chance."""
    packed = pl.concat(shifted(g, [0.5, 0.5, 0], 2000, 4).select(g=g, v=pl.concat_arr(list(PRIOR))) for g in range(8))
    fit = packed.calib.fit_shares("v", prior=prior * 600, by="g")
    shares = fit.diagnostics["2_after"]
    assert shares.min() == 0 and shares.max() < 0.005
    assert call(packed, "apply", fit).filter(g=shares.arg_min())["v"].arr.get(2).max() == 0


@pytest.mark.parametrize(
    "given, cause",
    [
        ({"a": 0.5, "b": 0.3}, "but the classes are"),
        ({"a": 0.5, "b": 0.5, "c": 0}, "above 0"),
        ([0.5, 0.5], "has 2 shares"),
    ],
)
def test_bad_priors(given, cause):
    with pytest.raises(calib.InputError, match=cause):
        shifted(0, prior, 10).calib.fit_shares(list(PRIOR), prior=given)


@pytest.mark.parametrize("fast_pivots", [0, 10], ids=["one at a time", "in blocks"])
def test_either_way_of_pivoting_finds_the_shares_of_em(monkeypatch, fast_pivots):
    monkeypatch.setattr(unknown_shares, "FAST_PIVOTS", fast_pivots)
    p = np.random.default_rng(0).dirichlet([6, 5, 1, 1, 1, 4], 30)
    frame = pl.DataFrame(p, orient="row")
    found = frame.calib.fit_shares(frame.columns, prior=[1] * 6).shares()["after"]
    shares = np.full(6, 1 / 6)
    for _ in range(3000):
        shares *= (p / (p @ shares)[:, None]).mean(axis=0)
    assert found.to_numpy() == approx(shares, abs=1e-7)
    assert (found == 0).sum() >= 2


def test_one_column_takes_one_number_as_its_prior():
    p = shifted(0, [0.2, 0.4, 0.4], 500)["a"].to_numpy()
    fit = pl.DataFrame({"p": p}).calib.fit_shares("p", prior=0.5)
    best = optimize.brentq(lambda share: np.mean((2 * p - 1) / (share * p + (1 - share) * (1 - p))), 0.01, 0.99)
    assert fit.shares()["after"][0] == approx(best, abs=1e-8)


@pytest.mark.parametrize(
    "limit, error, cause",
    [
        ("MOST_PASSES", calib.ConvergenceError, "did not converge"),
        ("MOST_HESSIAN_ENTRIES", calib.InputError, "1 groups and 3 classes"),
    ],
)
def test_a_fit_beyond_a_limit_is_refused(monkeypatch, limit, error, cause):
    monkeypatch.setattr(unknown_shares, limit, 1)
    with pytest.raises(error, match=cause):
        shifted(0, [0.1, 0.3, 0.6], 100).calib.fit_shares(list(PRIOR), prior=PRIOR)
