"""Scores at the ends of what a type, a scheme or a table can hold."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from pytest import approx
from sklearn.metrics import brier_score_loss

import polars_calib as calib


def test_half_floats_fall_in_the_buckets_of_their_decimals(call):
    tenths = np.arange(10) / 10
    frame = {"p": pl.Series(tenths).cast(pl.Float16), "y": [True] * 10}
    found = call(frame, "buckets", "p", "y", buckets=calib.Uniform(10))
    assert found["lower"].to_numpy() == approx(tenths)


@pytest.mark.parametrize("dtype, step", [(pl.Float16, 0.0005), (pl.Float32, 0.40000001)])
def test_the_nudge_lifts_no_forecast_beyond_the_last_bucket(call, dtype, step):
    frame = {"g": ["a", "b"], "p": pl.Series([1, 0], dtype=dtype), "y": [True, False]}
    found = call(frame, "buckets", "p", "y", by="g", buckets=calib.Nearest(step))
    assert found["g", "n", "events"].rows() == [("a", 1, 1), ("b", 1, 0)]
    assert found["upper"][0] == approx(1)


def test_isotonic_buckets_of_rows_without_weight(call):
    frame = {"g": [0, 0, 0, 1], "p": [0.1, 0.5, 0.9, 0.3], "y": [0, 1, 1, 0], "w": [0] * 4}
    found = call(frame, "buckets", "p", "y", by="g", weight="w", buckets=calib.Isotonic())
    assert found["g", "lower", "upper", "n", "observed"].rows() == [(0, 0.1, 0.9, 3, None), (1, 0.3, 0.3, 1, None)]


def test_an_empty_bucket_table_rolls_up_to_no_rows(call, games):
    table = games.calib.buckets("p", "y", by="g")
    found = call(table.clear(), "rollup", by="g")
    assert found.is_empty()
    assert found.schema == games.calib.score("p", "y", by="g").schema


def test_a_selector_of_several_list_columns(call):
    rng = np.random.default_rng(0)
    first, second = rng.dirichlet([1, 1, 1], (2, 50))
    y = rng.integers(0, 3, 50)
    found = call({"m1": first.tolist(), "m2": second.tolist(), "y": y}, "score", cs.starts_with("m"), "y")
    assert found["brier"].to_list() == approx([brier_score_loss(y, first), brier_score_loss(y, second)])


@pytest.mark.parametrize("step", [0.1, 0.01, 0.25, 0.004])
def test_every_half_step_rounds_up_and_the_number_before_it_down(call, step):
    halves = ((np.arange(round(1 / step)) + 0.5) * step).round(10)
    frame = {"p": np.concatenate([halves, halves - 1e-9]), "y": True}
    found = call(frame, "buckets", "p", "y", buckets=calib.Nearest(step))
    assert found["n"].to_list() == [1, *[2] * (len(halves) - 1), 1]


def test_forecasts_just_outside_the_range_count_as_its_ends(call):
    frame = {"p": [-0.0, -1e-7, -5e-324, 1 + 1e-7, None], "y": [1, 1, 1, 0, 0]}
    found = call(frame, "score", "p", "y")
    assert found["n", "n_missing", "brier", "mean_forecast"].row(0) == (4, 1, 1, 0.25)


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_a_long_batch_keeps_its_digits(engine):
    rows = pl.LazyFrame({"y": np.arange(4_000_000) % 10 == 0}).with_columns(p=0.1, w=0.1)
    found = rows.calib.score("p", "y", weight="w").collect(engine=engine)
    assert found["brier"].item() == approx(0.09, abs=5e-13)


@pytest.mark.parametrize("by", [None, "g"])
def test_infinite_losses_on_both_sides_raise_no_warning(call, by):
    frame = {"a": [0.0, 0.5, 0.3], "b": [0.5, 0.0, 0.4], "even": 0.5, "y": [1, 1, 0], "g": 1}
    found = call(frame, "compare", ["a", "even"], "y", baseline="b", rule="log", by=by)
    assert found["log_loss"].to_list() == [np.inf, approx(np.log(2))]


@pytest.mark.parametrize("options", [{}, {"rule": "log"}, {"cluster": "id"}])
def test_forecasting_the_base_rate_shows_no_sure_skill(call, options):
    events, row = np.divmod(np.arange(1000, 20_000), 1000)
    frame = {"events": events, "id": row % 53, "p": events / 20, "y": row % 20 < events}
    found = call(frame, "score", "p", "y", by="events", confidence=0.95, **options)
    assert found["skill_lower"].max() < -1e-3 and found["skill_upper"].min() > 1e-3
