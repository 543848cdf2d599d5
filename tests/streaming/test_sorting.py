"""Each way of sorting rows gives the buckets that a plain sort does."""

from contextlib import closing

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn.isotonic import IsotonicRegression

import polars_calib as calib
from polars_calib.streaming import sorting
from polars_calib.streaming.spool import Spool

# Rows and groups.
SHAPES = {
    "one odd half": (3001, 1),
    "long spans on threads": (6000, 3),
    "short spans": (6000, 30),
    "many small groups": (3000, 700),
}


@pytest.fixture(autouse=True)
def few_rows_are_many(monkeypatch):
    monkeypatch.setattr(sorting, "MANY_ROWS", 100)


def forecasts(rows, groups):
    """Rounded, so that some of them tie."""
    rng = np.random.default_rng(rows + groups)
    p = rng.random(rows).round(3)
    g = rng.permutation(rows) % groups
    return pl.DataFrame({"g": g, "p": p, "y": rng.random(rows) < p**2, "w": rng.uniform(0.5, 2, rows)})


def check_exact_buckets(call, frame, weight):
    by = ["g"] if frame["g"].n_unique() > 1 else []
    found = call(frame, "buckets", "p", "y", by=by, weight=weight, buckets=calib.Exact())
    sums = {"n": pl.len(), "events": pl.sum("y"), "event_weight": (pl.col("w") * pl.col("y")).sum()}
    expected = frame.group_by(*by, lower="p").agg(**sums).sort(*by, "lower")
    for name in [*by, "lower", "n", "events"]:
        np.testing.assert_array_equal(found[name], expected[name])
    if weight:
        np.testing.assert_allclose(found["event_weight"], expected["event_weight"], rtol=1e-12)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("shape", SHAPES)
def test_exact_buckets_are_those_of_a_group_by(call, shape, weight):
    check_exact_buckets(call, forecasts(*SHAPES[shape]), weight)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_buckets_are_the_same_when_runs_are_merged(call, shape, tiny_memory):
    check_exact_buckets(call, forecasts(*SHAPES[shape]), None)


def test_more_than_65536_groups(call):
    check_exact_buckets(call, forecasts(140_000, 70_000), "w")


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("shape", ["one odd half", "long spans on threads"])
def test_isotonic_curves_are_scikit_learns(shape, weight):
    rows, groups = SHAPES[shape]
    frame = forecasts(rows, groups)
    fit = frame.calib.fit_recalibration("p", "y", method="isotonic", by="g" if groups > 1 else None, weight=weight)
    for group in frame.calib.apply(fit, suffix="_new").partition_by("g"):
        expected = IsotonicRegression().fit_transform(group["p"], group["y"], sample_weight=weight and group[weight])
        assert group["p_new"].to_numpy() == approx(expected, abs=1e-10)


def test_an_empty_batch_after_the_last_full_run():
    with closing(Spool(0)) as spool:
        sorter = sorting.Sorter(spool, run_rows=2)
        for keys in ([5, 1], [4, 2], []):
            sorter.add(sorting.KeyedRows(np.array(keys, np.int64), None, []))
        assert [key for run in sorter.runs() for key in run.keys] == [1, 2, 4, 5]
