"""A rake's last step is foreseen and not measured, so only its output shows whether that was right."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy.special import softmax

import polars_calib as calib
from polars_calib.raking.class_shifts import ClassShifts

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}


def means(frame, key):
    weighted = pl.exclude("g", "h", "w").dot("w") / pl.sum("w")
    return frame.group_by(key).agg(weighted).sort(key)


@st.composite
def problems(draw):
    """Rows, and other probabilities for the same rows, whose means can therefore be reached."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows = draw(st.sampled_from([3, 20, 200]))
    classes = draw(st.sampled_from([2, 3, 6]))
    logs = rng.normal(0, draw(st.sampled_from([0.3, 2, 8])), (rows, classes))
    shifts = rng.normal(0, draw(st.sampled_from([1e-4, 1e-2, 1, 6])), (3, classes))
    others = {"g": rng.integers(0, 3, rows), "h": rng.integers(0, 2, rows), "w": 10 ** rng.uniform(-2, 2, rows)}
    frame = pl.DataFrame(softmax(logs, axis=1), orient="row").with_columns(**others)
    witness = pl.DataFrame(softmax(logs + shifts[others["g"]], axis=1), orient="row").with_columns(**others)
    return frame, witness


@settings(max_examples=60)
@given(problem=problems(), keys=st.sampled_from(["g", "gh"]), tol=st.sampled_from([1e-3, 1e-5, 1e-7, 1e-9, 1e-11]))
def test_the_raked_rows_really_meet_the_tolerance(problem, keys, tol):
    frame, witness = problem
    margins = [calib.Margin(means(witness, key), by=key) for key in keys]
    raked = frame.calib.rake(margins, weight="w", tol=tol)
    for key in keys:
        np.testing.assert_allclose(means(raked, key), means(witness, key), rtol=tol, atol=0)


@pytest.fixture
def passes(monkeypatch):
    """The shifts at which each pass measured."""
    found = []
    measure = ClassShifts.measure

    def note(problem, x, active, **options):
        found.append(x)
        return measure(problem, x, active, **options)

    monkeypatch.setattr(ClassShifts, "measure", note)
    return found


@pytest.mark.parametrize("targets", [{"turnout": 0.3}, SHARES], ids=["binary", "classes"])
def test_the_last_pass_is_saved(call, voters, passes, monkeypatch, targets):
    foreseen = call(voters, "rake", targets)
    fewer = len(passes)
    passes.clear()
    monkeypatch.setattr(ClassShifts, "extrapolate", lambda *_: None)
    measured = call(voters, "rake", targets)
    assert len(passes) == fewer + 1
    assert_frame_equal(foreseen, measured, rel_tol=1e-9, abs_tol=0)
