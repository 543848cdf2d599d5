import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import special

import polars_calib as calib
from polars_calib.raking import posterior


def by_convolution(p, events):
    """Each row's leave-one-out distribution, from those of the rows before and after it, in logarithms.

    Those reach -10,000, where ordinary floats would leave only eleven digits.
    """
    p = p.astype(np.longdouble)

    def running(values):
        logs = np.full((len(values) + 1, events + 1), -np.inf, np.longdouble)
        logs[0, 0] = 0
        for row, value in enumerate(values):
            logs[row + 1] = logs[row] + np.log1p(-value)
            logs[row + 1, 1:] = np.logaddexp(logs[row + 1, 1:], logs[row, :-1] + np.log(value))
        return logs

    if events == 0:
        return np.zeros(len(p))
    with np.errstate(divide="ignore"):
        before, after = running(p), running(p[::-1])[::-1]
        others = special.logsumexp(before[:-1, :events] + after[1:, events - 1 :: -1], axis=1)
        return np.exp(np.log(p) + others - before[-1, events]).astype(float)


@given(
    seed=st.integers(0, 10**6),
    sizes=st.lists(st.sampled_from([1, 2, 3, 5, 10, 33, 60, 200, 900]), min_size=1, max_size=5),
    shape=st.sampled_from([(1, 1), (0.05, 0.05), (1, 40), (40, 1), (500, 500)]),
    certain=st.sampled_from([0, 0.3]),
    lazy=st.booleans(),
)
def test_it_agrees_with_convolution(seed, sizes, shape, certain, lazy):
    rng = np.random.default_rng(seed)
    groups = [np.where(rng.random(n) < certain, rng.integers(0, 2, n), rng.beta(*shape, n)) for n in sizes]
    anywhere = [rng.integers((p == 1).sum(), (p > 0).sum() + 1) for p in groups]
    totals = anywhere if seed % 2 else [(rng.random(len(p)) < p).sum() for p in groups]
    rows = pl.DataFrame({"g": np.repeat(np.arange(len(sizes)), sizes), "p": np.concatenate(groups)})
    targets = pl.DataFrame({"g": np.arange(len(sizes)), "p": np.array(totals)})
    found = (rows.lazy() if lazy else rows).calib.exact_posterior(targets, by="g").lazy().collect()
    expected = np.concatenate(list(map(by_convolution, groups, totals, strict=True)))
    assert found["p"].to_numpy() == approx(expected, abs=1e-11)


@pytest.mark.parametrize("events", [1, 3, 6, 12, 16, 17, 25, 40])
def test_rare_events_whose_transform_fades_slowly(call, events):
    p = np.random.default_rng(events).beta(1, 200, 1500)
    assert call({"p": p}, "exact_posterior", {"p": events})["p"].to_numpy() == approx(
        by_convolution(p, events), abs=1e-12
    )


def test_a_million_rows_of_two_kinds(call):
    counts, events = (600_000, 400_000), 350_000
    possible = np.arange(events)  # events of the first kind, which follow Fisher's noncentral hypergeometric law
    steps = (counts[0] - possible) * (events - possible) / (possible + 1) / (counts[1] - events + possible + 1) / 6
    logs = np.cumsum(np.log(steps), dtype=np.longdouble)
    weights = special.softmax((logs - logs.max()).astype(float))
    mean = np.dot(weights, possible + 1)
    found = call({"p": np.repeat([0.2, 0.6], counts)}, "exact_posterior", {"p": events})["p"]
    assert (found[0], found[-1]) == approx((mean / counts[0], (events - mean) / counts[1]), abs=1e-11)


def test_no_variance_needs_more_roots_than_the_plan_has():
    variance = np.concatenate([np.linspace(0, 200, 20_001), np.geomspace(200, 1e12, 1000)])
    assert posterior._choose_roots(variance, np.inf)[1].max() <= posterior.MOST_ROOTS


@pytest.mark.parametrize(
    "p, events, expected",
    [
        ([0.3], 0, [0]),
        ([0.3], 1, [1]),
        ([0.0, 1.0, 0.2, 0.7], 1, [0, 1, 0, 0]),
        ([0.0, 1.0, 0.2, 0.7], 3, [0, 1, 1, 1]),
        ([0.5, 0.5], 1, [0.5, 0.5]),
        ([1e-300, 3e-300], 1, [0.25, 0.75]),
    ],
)
def test_edges(call, p, events, expected):
    assert call({"p": p}, "exact_posterior", {"p": events})["p"].to_list() == approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("p, events", [([0.5, 0.5], 3), ([1.0, 0.5], 0), ([0.0, 0.5], 2)])
def test_an_impossible_total(call, p, events):
    rows = pl.DataFrame({"g": [1, 1, 2, 2], "p": [0.5, 0.5, *p]})
    targets = pl.DataFrame({"g": [1, 2], "p": [2, events]})
    with pytest.raises(calib.InfeasibleError, match="g=2"):
        call(rows, "exact_posterior", targets, by="g")
    assert call(rows, "exact_posterior", targets, by="g", unreachable="keep")["p"].to_list() == [1, 1, *p]


def test_gaps_and_published_tables(call, tiny_memory):
    rows = pl.DataFrame({"g": ["a", "a", "a", "b"], "p": [0.8, None, 0.5, 0.4]})
    margin = calib.Margin(pl.DataFrame({"g": ["a"], "votes": 1, "name": "A"}), by="g", columns={"p": "votes"})
    with pytest.raises(calib.InputError, match="unmatched"):
        call(rows, "exact_posterior", margin, missing="keep")
    found = call(rows, "exact_posterior", margin, missing="keep", unmatched="keep", suffix="_new")
    assert found["p_new"].to_list() == [approx(0.8), None, approx(0.2), 0.4]


@pytest.mark.parametrize(
    "targets, cause",
    [
        ({"p": 0.5}, "whole numbers"),
        ({"p": 1, "q": 1}, "one probability"),
        (calib.Margin({"p": 1}, kind="shares"), "totals"),
    ],
)
def test_bad_targets(call, targets, cause):
    with pytest.raises(calib.InputError, match=cause):
        call({"p": [0.5, 0.5], "q": 0.5}, "exact_posterior", targets)
