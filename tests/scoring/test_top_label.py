import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib

CLASSES = {name: name for name in ["white", "black", "other"]}


@pytest.fixture
def with_top(voters):
    matrix = voters[list(CLASSES)].to_numpy()
    right = np.array(list(CLASSES))[matrix.argmax(axis=1)] == voters["race"].to_numpy()
    return voters.with_columns(top_label=matrix.max(axis=1), right=right)


@pytest.mark.parametrize("method", ["score", "buckets"])
@pytest.mark.parametrize("scheme", [calib.Graded(), calib.Quantile(5)], ids=repr)
def test_it_is_the_binary_forecast_of_the_likeliest_class(call, with_top, method, scheme):
    options = {"by": "age", "weight": "turnout", "buckets": scheme, "rule": "log", "confidence": 0.9}
    found = call(with_top, method, CLASSES, "race", top_label=True, **options)
    assert_frame_equal(found, call(with_top, method, "top_label", "right", **options))


@pytest.mark.parametrize("options", [{}, {"by": "age", "confidence": 0.9}, {"buckets": calib.Quantile(5)}], ids=str)
def test_a_multiclass_ece_is_the_top_labels(call, with_top, options):
    found = call(with_top, "score", CLASSES, "race", **options)
    assert found["ece"].to_list() == pytest.approx(
        list(call(with_top, "score", "top_label", "right", **options)["ece"])
    )


def test_the_ece_against_its_textbook_form(call, with_top):
    bins = with_top.group_by((pl.col("top_label") * 15).floor().alias("bin"))
    gaps = bins.agg(gap=pl.len() * (pl.mean("top_label") - pl.mean("right")).abs())
    found = call(with_top, "score", CLASSES, "race", buckets=calib.Uniform(15))
    assert found["ece"].item() == pytest.approx(gaps["gap"].sum() / with_top.height)


def test_ties_go_to_the_first_class_and_incomplete_rows_are_left_out(call):
    rows = {"a": [0.5, 0.5, None], "b": [0.5, 0.5, 0.9], "y": ["a", None, "b"]}
    found = call(rows, "score", {"a": "a", "b": "b"}, "y", top_label=True)
    assert found["n", "n_missing", "base_rate"].row(0) == (1, 2, 1)


@pytest.mark.parametrize(
    "forecast, outcome, options", [("turnout", "voted", {}), (CLASSES, "race", {"per_class": True})]
)
def test_it_needs_classes_that_are_not_scored_apart(voters, forecast, outcome, options):
    with pytest.raises(calib.InputError, match="top_label=True"):
        voters.calib.score(forecast, outcome, top_label=True, **options)
