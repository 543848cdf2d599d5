"""What stays on the workers, and what travels."""

import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.partitions import splitting
from polars_calib.partitions.parts import on_worker
from polars_calib.solver import on_workers

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}


class Measuring(ThreadPoolExecutor):
    """Sends tasks as plain pickles, and notes the size of each reply."""

    def __init__(self):
        super().__init__(1)
        self.sizes = []

    def submit(self, task):
        future = super().submit(pickle.loads(pickle.dumps(task)))
        if future.exception() is None:
            self.sizes.append(len(pickle.dumps(future.result())))
        return future


def counting_reads(frame, folder):
    """Three partitions that each leave a file whenever they are read."""

    def note(batch):
        (folder / os.urandom(8).hex()).touch()
        return batch

    return [part.lazy().map_batches(note) for part in frame.iter_slices(frame.height // 3)]


@pytest.mark.parametrize(
    "fit",
    [
        lambda c: c.fit_rake(SHARES, by="county"),
        lambda c: c.fit_rake(SHARES, keep_order="white", weight="turnout"),
        lambda c: c.fit_recalibration("turnout", "voted", method="logistic", by="age"),
    ],
)
def test_a_fit_on_dask_reads_each_partition_once(client, voters, tmp_path, fit):
    parts = calib.Partitions(counting_reads(voters, tmp_path), executor=client.get_executor())
    assert_frame_equal(fit(parts.calib).table, fit(voters.calib).table)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_partition_too_large_to_keep_is_read_again(client, voters, tmp_path):
    def limit(size):
        from polars_calib.solver import on_workers

        on_workers.MOST_KEPT_BYTES = size

    client.run(limit, 1000)
    try:
        parts = calib.Partitions(counting_reads(voters, tmp_path), executor=client.get_executor())
        assert_frame_equal(parts.calib.fit_rake(SHARES).table, voters.calib.fit_rake(SHARES).table)
    finally:
        client.run(limit, on_workers.MOST_KEPT_BYTES)
    assert len(list(tmp_path.iterdir())) > 3


def test_a_worker_killed_between_passes_reads_its_partitions_again(client, voters, tmp_path, monkeypatch):
    real_sum, killed = on_workers.OnWorkers.sum, []

    def sum_then_kill(self, kernel, active):
        sums = real_sum(self, kernel, active)
        if not killed:
            killed.extend(next(iter(client.who_has(self._kept.futures).values())))
            client.restart_workers(killed)
        return sums

    monkeypatch.setattr(on_workers.OnWorkers, "sum", sum_then_kill)
    # Each reading meets the counties in another order, and so numbers them differently.
    plans = [plan.sort(pl.int_range(pl.len()).shuffle()) for plan in counting_reads(voters, tmp_path)]
    found = calib.Partitions(plans, executor=client.get_executor()).calib.fit_rake(SHARES, by="county")
    assert_frame_equal(found.table, voters.calib.fit_rake(SHARES, by="county").table)
    assert killed and len(list(tmp_path.iterdir())) > 3


def test_bad_rows_in_a_fit_are_counted_across_partitions(client, voters):
    plans = [part.with_columns(turnout=2.0) for part in voters.iter_slices(5000)]
    with pytest.raises(calib.InputError, match="12,000 rows"):
        calib.Partitions(plans, executor=client.get_executor()).calib.fit_rake({"turnout": 0.5})


@pytest.fixture(scope="module")
def continuous():
    rng = np.random.default_rng(0)
    p = rng.random(60_000)
    return pl.DataFrame({"p": p, "y": rng.random(60_000) < p, "g": rng.choice(["a", "b", "c", "d", "e"], 60_000)})


@pytest.mark.parametrize("by", [None, "g", pl.col("g").cast(pl.Categorical)])
@pytest.mark.parametrize("buckets", [calib.Quantile(), calib.Isotonic(), calib.Exact()])
def test_ordered_buckets_send_back_no_rows(continuous, buckets, by):
    with Measuring() as executor:
        parts = calib.Partitions(continuous.iter_slices(7000), executor=executor)
        found = parts.calib.score("p", "y", by=by, buckets=buckets)
    assert_frame_equal(found, continuous.calib.score("p", "y", by=by, buckets=buckets))
    assert sum(executor.sizes) < continuous.height


def without_last_digits(text):
    """Those depend on the order in which threads add up."""
    return re.sub(r"\d+\.\d{7,}", lambda number: f"{float(number[0]):.6f}", text).replace(".000000", "")


@pytest.mark.parametrize("by", [[], ["g"]])
def test_charts_and_reports_of_exact_buckets_send_back_no_rows(by):
    rng = np.random.default_rng(0)
    p = rng.random(100_000)
    rows = pl.DataFrame({"p": p, "y": rng.random(len(p)) < p, "g": rng.integers(0, 2, len(p))})
    options = {"by": by, "buckets": calib.Exact()}
    with Measuring() as executor:
        parts = calib.Partitions([part.lazy() for part in rows.iter_slices(30_000)], executor=executor)
        chart = parts.calib.plot("p", "y", **options)
        report = parts.calib.report("p", "y", features="g", **options)
    assert sum(executor.sizes) < 4 * rows.height
    assert without_last_digits(chart.to_json()) == without_last_digits(rows.calib.plot("p", "y", **options).to_json())
    expected = rows.calib.report("p", "y", features="g", **options)
    assert without_last_digits(report.html) == without_last_digits(expected.html)


def test_a_chart_of_exact_buckets_counts_each_bad_row_once():
    parts = [pl.LazyFrame({"p": [0.5, 1.5, 2.5], "y": [0, 1, 0]})] * 3
    with Measuring() as executor, pytest.raises(calib.InputError, match="but 6 rows"):
        calib.Partitions(parts, executor=executor).calib.plot("p", "y", buckets=calib.Exact())


def test_an_error_leaves_its_worker_without_panderas_account():
    """Dask sends the errors behind an error too, and warns of that one."""
    rows = pl.DataFrame({"p": [1.5], "y": [0]})

    def fail_twice():
        try:
            rows.calib.score("p", "y")
        except calib.InputError:
            rows.calib.score("p", "y")

    with pytest.raises(calib.InputError) as caught:
        on_worker(fail_twice)
    assert caught.value.__cause__ is None
    assert caught.value.__context__ is None


def test_an_isotonic_fit_sends_back_no_rows(continuous):
    with Measuring() as executor:
        parts = calib.Partitions(continuous.iter_slices(7000), executor=executor)
        found = parts.calib.fit_recalibration("p", "y", by="g", method="isotonic")
    assert_frame_equal(found.table, continuous.calib.fit_recalibration("p", "y", by="g", method="isotonic").table)
    assert sum(executor.sizes) < continuous.height


def test_ordered_buckets_count_each_bad_row_once(continuous):
    spoilt = continuous.with_columns(p=pl.when(pl.int_range(pl.len()) % 3000 == 0).then(7.0).otherwise("p"))
    with Measuring() as executor, pytest.raises(calib.InputError, match="but 20 rows"):
        parts = calib.Partitions(spoilt.iter_slices(7000), executor=executor)
        parts.calib.score("p", "y", by="g", buckets=calib.Quantile())


def test_ordered_buckets_of_raked_partitions(client, continuous):
    def job(rows):
        return rows.calib.rake({"p": 0.4}, by="g").calib.score("p", "y", by="g", buckets=calib.Quantile())

    parts = calib.Partitions(continuous.iter_slices(7000), executor=client.get_executor())
    assert_frame_equal(job(parts), job(continuous))


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=20), st.integers(1, 300))
def test_pieces_hold_each_row_once_and_in_order(heights, wanted):
    rows = {str(file): [(file, row) for row in range(height)] for file, height in enumerate(heights)}
    found = []
    for files, offset, length in splitting.pieces_of({file: len(own) for file, own in rows.items()}, wanted):
        piece = [row for file in files for row in rows[file]][offset:][:length]
        assert len(piece) <= splitting.LEEWAY * wanted + 1
        found += piece
    assert found == [row for own in rows.values() for row in own]


def test_a_large_file_is_split_and_small_ones_are_combined(voters, tmp_path):
    (tmp_path / "in/k=01").mkdir(parents=True)
    voters.head(9000).write_parquet(tmp_path / "in/k=01/large.parquet", row_group_size=700)
    for number, part in enumerate(voters.tail(3000).iter_slices(100)):
        (tmp_path / f"in/k=1{number:02}").mkdir()
        part.write_parquet(tmp_path / f"in/k=1{number:02}/small.parquet")
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions.scan_parquet(tmp_path / "in", executor=executor, partition_rows=3000)
        parts.sink_parquet(tmp_path / "out")
        assert parts.filter(pl.col("k") == "01").calib.score("turnout", "voted")["n"].item() == 9000
    assert [pl.read_parquet(file).height for file in sorted((tmp_path / "out").iterdir())] == [3000] * 4
    assert_frame_equal(pl.read_parquet(tmp_path / "out").drop("k"), voters)


class Interrupting(ThreadPoolExecutor):
    """Calls `change` before the task of this number."""

    def __init__(self, number, change):
        super().__init__(1)
        self._numbers = iter(range(-number, 10**6))
        self._change = change

    def submit(self, task):
        if next(self._numbers) == 0:
            self._change()
        future = super().submit(task)
        future.exception()
        return future


def test_a_split_file_that_is_replaced_meanwhile_is_refused(continuous, tmp_path):
    def replace():
        continuous.sort("y", descending=True).write_parquet(tmp_path / "new.parquet")
        os.replace(tmp_path / "new.parquet", tmp_path / "rows.parquet")

    continuous.sort("y").write_parquet(tmp_path / "rows.parquet")
    with Interrupting(1, replace) as executor, pytest.raises(calib.InputError, match="changed since it was split"):
        parts = calib.Partitions.scan_parquet(tmp_path / "rows.parquet", executor=executor, partition_rows=30_000)
        parts.calib.score("p", "y")


CHANGES = {
    "outcomes": lambda rows: rows.with_columns(~pl.col("y")),
    "outcomes among the rows": lambda rows: rows.with_columns(pl.col("y").reverse()),
    "weights": lambda rows: rows.with_columns(pl.col("w") * 1.01),
    "keys among the rows": lambda rows: rows.with_columns(pl.col("g").reverse()),
    "a row less": lambda rows: rows.head(-1),
}


@pytest.mark.parametrize("tasks_before", [1, 2])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_fit_notices_any_change_between_its_passes(games, change, tasks_before):
    versions = [games.with_columns(pl.col("w") + 1.0)]
    plan = pl.defer(lambda: versions[-1], schema=versions[0].schema)
    executor = Interrupting(tasks_before, lambda: versions.append(change(versions[0])))
    with executor, pytest.raises(calib.InputError, match="changed between two reads"):
        parts = calib.Partitions([plan], executor=executor)
        parts.calib.fit_recalibration("p", "y", method="logistic", by="g", weight="w")


def test_ordered_buckets_keep_their_order_within_each_group(continuous):
    rows = continuous.with_columns(half=pl.int_range(pl.len()) % 3)
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions(rows.iter_slices(30_000), executor=executor)
        found = parts.calib.buckets("p", "y", by=["g", "half"], buckets=calib.Quantile())
    assert_frame_equal(found, rows.calib.buckets("p", "y", by=["g", "half"], buckets=calib.Quantile()))
