"""Partitions on an executor of plain threads, which keeps nothing between passes."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.partitions import tasks


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def test_tasks_are_submitted_only_a_little_ahead_and_come_back_in_order(pool, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS_AHEAD", 3)
    submitted = []

    def numbered_tasks():
        for number in range(10):
            submitted.append(number)
            yield lambda number=number: number

    results = tasks.run_tasks(pool, numbered_tasks())
    assert next(results) == 0
    assert submitted == [0, 1, 2]
    assert list(results) == list(range(1, 10))


def test_a_stored_fit_is_applied_to_each_partition(pool, games, tmp_path):
    fit = games.calib.fit_recalibration("p", "y", method="beta", by="g")
    parts = calib.Partitions(games.iter_slices(1000), executor=pool)
    parts.calib.apply(fit).sink_parquet(tmp_path / "out")
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), games.calib.apply(fit))


def test_different_faults_in_two_partitions_give_a_least_count(pool):
    bad_forecast = pl.DataFrame({"p": [1.5, 0.5], "y": [0, 1]})
    bad_outcome = pl.DataFrame({"p": [0.5, 0.5], "y": [0, 7]})
    parts = calib.Partitions([bad_forecast, bad_outcome], executor=pool)
    with pytest.raises(calib.InputError, match=r"at least 1 row breaks that rule: 1\.5"):
        parts.calib.score("p", "y")


def test_a_group_that_appears_between_passes_fails_the_fit(pool, games):
    versions = iter([games])
    later = games.with_columns(g=pl.lit("new"))
    plan = games.lazy().map_batches(lambda _: next(versions, later))
    with pytest.raises(calib.InputError, match="changed between two reads"):
        calib.Partitions([plan], executor=pool).calib.fit_rake({"p": 0.4}, by="g")


def test_clustered_segments_add_up_over_partitions(pool, games):
    rows = games.with_columns(pl.when(g="a").then(pl.col("p") / 3).otherwise("p"), user=pl.int_range(3000) % 200)
    expected = rows.calib.segments("p", "y", ["g"], cluster="user")
    found = calib.Partitions(rows.iter_slices(1100), executor=pool).calib.segments("p", "y", ["g"], cluster="user")
    assert "a" in expected["g"]
    assert_frame_equal(found, expected)


def test_bad_arguments(pool, games, fixtures):
    with pytest.raises(calib.InputError, match="one or more LazyFrames"):
        calib.Partitions([], executor=pool)
    with pytest.raises(calib.InputError, match="`executor` must be"):
        calib.Partitions([games], executor=None)
    with pytest.raises(calib.InputError, match="each file alone"):
        calib.Partitions.scan_parquet(fixtures / "voters.parquet", executor=pool, n_rows=5)
