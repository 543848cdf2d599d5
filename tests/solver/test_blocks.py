"""A fit is the same whether or not its blocks are summed by runs of one group."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import polars_calib as calib  # noqa: F401
from polars_calib.solver import blocks
from polars_calib.solver.local_blocks import LocalBlocks
from polars_calib.streaming.running_sums import RunningSums

ROWS = 4800
LAYOUTS = {
    "clustered": np.arange(ROWS) // 600,
    "clustered, and each group comes back": np.arange(ROWS) // 40 % 4,
    "few groups, shuffled": np.random.default_rng(0).integers(0, 4, ROWS),
}
CLASSES = {0: "a", 1: "b", 2: "c"}
FITS = {
    "rake": lambda c: c.fit_rake({"a": 0.5, "b": 0.3, "c": 0.2}, by="g"),
    "weighted rake": lambda c: c.fit_rake({"p": 0.7}, by="g", weight="w"),
    "beta": lambda c: c.fit_recalibration("p", "y", method="beta", by="g", weight="w"),
    "pooled": lambda c: c.fit_recalibration("p", "y", method="logistic", by="g", pool=True),
    "temperature": lambda c: c.fit_recalibration(CLASSES, "seen", method="temperature", by="g"),
    "vector": lambda c: c.fit_recalibration(CLASSES, "seen", method="vector", by="g", weight="w"),
}


@pytest.fixture(params=LAYOUTS)
def frame(request):
    """Group 0 is far from the others, so the last passes skip their rows."""
    rng = np.random.default_rng(1)
    g = LAYOUTS[request.param]
    p = expit(rng.normal(0, np.where(g == 0, 8, 1)))
    m = rng.dirichlet([2, 2, 2], ROWS)
    seen = (np.log(m) + rng.gumbel(size=m.shape)).argmax(axis=1)
    columns = {"g": g, "p": p, "y": rng.random(ROWS) < p**1.5, "w": rng.uniform(0.1, 3, ROWS), "seen": seen}
    return pl.DataFrame(columns | dict(zip("abc", m.T, strict=True)))


@pytest.fixture
def had_runs(monkeypatch):
    """For each block that a fit has kept, whether it had runs."""
    found = []
    append = LocalBlocks.append

    def note(kept, block):
        found.append(block.runs is not None)
        append(kept, block)

    monkeypatch.setattr(LocalBlocks, "append", note)
    return found


@pytest.mark.parametrize("name", FITS)
def test_runs_change_no_fit(frame, had_runs, monkeypatch, name):
    with_runs = FITS[name](frame.calib)
    assert set(had_runs) == {True}
    had_runs.clear()
    monkeypatch.setattr(blocks, "FEWEST_SORTED", ROWS + 1)
    without_runs = FITS[name](frame.calib)
    assert set(had_runs) == {False}
    assert_frame_equal(with_runs.table, without_runs.table, rel_tol=1e-7)
    assert_frame_equal(with_runs.diagnostics, without_runs.diagnostics, rel_tol=1e-7)


def shifted(p, weight, target):
    shift = brentq(lambda s: np.average(expit(logit(p) + s), weights=weight) - target, -50, 50, xtol=1e-13)
    return expit(logit(p) + shift)


def test_a_rake_by_runs_finds_scipys_shifts(call, frame, had_runs):
    raked = call(frame, "rake", {"p": 0.7}, by="g", weight="w", suffix="_new")
    assert set(had_runs) == {True}
    for group in raked.partition_by("g"):
        expected = shifted(group["p"].to_numpy(), group["w"].to_numpy(), 0.7)
        np.testing.assert_allclose(group["p_new"], expected, atol=1e-8)


def test_curves_by_spooled_runs_are_scikit_learns(frame, had_runs, tiny_memory):
    fit = frame.lazy().calib.fit_recalibration("p", "y", method="logistic", by="g", weight="w")
    assert any(had_runs)
    for g, intercept, slope in fit.table.iter_rows():
        p, y, w = frame.filter(g=g)["p", "y", "w"].to_numpy().T
        peer = LogisticRegression(alpha=0, tol=1e-12, solver="newton-cholesky").fit(logit(p)[:, None], y, w)
        assert (intercept, slope) == approx((peer.intercept_[0], peer.coef_[0, 0]), abs=1e-6)


def test_many_shuffled_groups_are_not_sorted(call, had_runs):
    rng = np.random.default_rng(2)
    frame = {"g": rng.integers(0, 300, ROWS), "p": rng.random(ROWS)}
    raked = call(frame, "rake", {"p": 0.7}, by="g")
    assert set(had_runs) == {False}
    assert raked.group_by("g").mean()["p"].to_numpy() == approx(0.7, rel=1e-9)


@pytest.mark.parametrize("groups", [255, 256, 257])
def test_runs_of_as_many_groups_as_a_byte_can_number(call, had_runs, groups):
    frame = {"g": np.repeat(np.arange(groups), 30), "p": np.random.default_rng(3).random(30 * groups)}
    targets = pl.DataFrame({"g": np.arange(groups), "p": np.linspace(0.1, 0.9, groups)})
    raked = call(frame, "rake", targets, by="g")
    assert set(had_runs) == {True}
    assert_frame_equal(raked.group_by("g").mean().sort("g"), targets, rel_tol=1e-9, abs_tol=0)


def test_runs_follow_a_partitions_cells_to_their_shared_numbers(frame):
    """The shared numbers are too large for the byte that held the partition's own."""
    numbers = np.array([700, 3, 256, 0, 9, 512, 8, 1])
    cells, p = frame["g"].to_numpy(), frame["p"].to_numpy()
    block = blocks.Block(p[None], None, cells).sorted(len(numbers)).renumbered(numbers)
    running = RunningSums()
    block.add(running, "p", block.values[0], 701)
    assert block.runs is not None
    assert np.array_equal(block.per_row(np.arange(701)), block.cells)
    np.testing.assert_allclose(running.result(701)["p"], np.bincount(numbers[cells], p, 701), rtol=1e-12)
