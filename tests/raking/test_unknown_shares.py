import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import special

import polars_calib as calib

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
