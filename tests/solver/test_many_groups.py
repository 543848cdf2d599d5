"""Of many groups, the slowest are solved by themselves."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import softmax

import polars_calib as calib
from polars_calib.raking import class_shifts

CLASSES = list("abc")
GROUPS = 300


@pytest.fixture
def problem():
    """Rows, and the same rows after shifts that are far larger in a few groups."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(GROUPS * 10) % GROUPS)
    logs = rng.normal(0, 2, (len(group), 3))
    shifts = rng.normal(0, 1, (GROUPS, 3)) * rng.choice([0.1, 4], (GROUPS, 1), p=[0.85, 0.15])
    return [
        pl.DataFrame(softmax(each, axis=1), schema=CLASSES, orient="row").with_columns(g=group)
        for each in (logs, logs + shifts[group])
    ]


@pytest.fixture(autouse=True)
def solved_alone(monkeypatch):
    monkeypatch.setattr(class_shifts, "MANY_GROUPS", 10)
    counts = []
    solve_alone = class_shifts.ClassShifts._solve_alone

    def note(self, groups, *rest):
        counts.append(len(groups))
        return solve_alone(self, groups, *rest)

    monkeypatch.setattr(class_shifts.ClassShifts, "_solve_alone", note)
    yield
    assert len(counts) > 1


def test_the_known_shifts_are_found(call, problem):
    rows, shifted = problem
    assert_frame_equal(call(rows, "rake", shifted.group_by("g").mean(), by="g"), shifted, abs_tol=1e-7)


def test_also_on_workers(problem):
    rows, shifted = problem
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions([part.lazy() for part in rows.iter_slices(1000)], executor=executor)
        fit = parts.calib.fit_rake(shifted.group_by("g").mean(), by="g")
    assert_frame_equal(rows.calib.apply(fit), shifted, abs_tol=1e-7)
    assert fit.diagnostics["gap"].max() < 1e-9


def test_a_group_out_of_reach_is_named_and_can_be_kept(call, problem):
    rows, shifted = problem
    is_certain = (pl.col("g") == 217) & (pl.int_range(pl.len()).over("g") > 0)
    certain = {"a": 1.0, "b": 0.0, "c": 0.0}
    rows = rows.with_columns(pl.when(is_certain).then(p).otherwise(name).alias(name) for name, p in certain.items())
    targets = shifted.group_by("g").mean()
    with pytest.raises(calib.InfeasibleError, match="In group g=217,"):
        call(rows, "rake", targets, by="g")
    kept = call(rows, "rake", targets, by="g", unreachable="keep")
    assert_frame_equal(kept.filter(g=217), rows.filter(g=217))
    assert_frame_equal(kept.remove(g=217), shifted.remove(g=217), abs_tol=1e-7)
