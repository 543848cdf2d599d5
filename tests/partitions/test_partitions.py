import os
import pickle
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.cli.commands import run
from polars_calib.partitions import tasks
from polars_calib.storage.sinks import partition_keys, publishing_parts

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}


@pytest.fixture
def folder(voters, tmp_path):
    """Every group spans the partitions, and one partition is empty."""
    (path := tmp_path / "in").mkdir()
    for number, part in enumerate([*voters.iter_slices(5000), voters.clear()]):
        part.write_parquet(path / f"{number}.parquet")
    return path


@pytest.fixture
def parts(folder, client):
    return calib.Partitions.scan_parquet(folder / "*.parquet", executor=client.get_executor(), partition_rows=3000)


@pytest.mark.parametrize(
    "summary",
    [
        lambda c: c.score(["turnout", "white"], "voted", by=["county", "age"], weight="black", confidence=0.9),
        lambda c: c.score({name: name for name in SHARES}, "race", buckets=calib.Quantile(5), confidence=0.9),
        lambda c: c.buckets("turnout", "race", positive="black", by="age", buckets=calib.Isotonic()),
        lambda c: c.compare("turnout", "voted", baseline="white", cluster="county"),
        lambda c: c.score("turnout", "voted", by="age", cluster="county", confidence=0.9),
        lambda c: c.score("turnout", "voted", cluster="county", buckets=calib.Exact(), confidence=0.9),
        lambda c: c.rank_flips("turnout", "white", by="age"),
        lambda c: c.fit_rake(SHARES, by="county").table,
        lambda c: c.fit_recalibration("turnout", "voted", method="beta", by="age").table,
        lambda c: c.rake({"turnout": 0.5}).calib.score("turnout", "voted"),
    ],
)
def test_summaries_equal_those_of_one_process(parts, voters, summary):
    assert_frame_equal(summary(parts.calib), summary(voters.calib), rel_tol=1e-7)


def test_chained_transforms_write_the_same_rows(parts, voters, county_totals, tmp_path):
    def chain(frame):
        return frame.calib.rake(county_totals, by="county", kind="ratios").calib.poststratify(
            {"voted": {True: 3, False: 4}}
        )

    chain(parts).sink_parquet(tmp_path / "out")
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), chain(voters))


def test_bad_rows_are_counted_across_partitions(parts):
    with pytest.raises(calib.InputError, match="11,998 rows"):
        parts.calib.score("voter", "voted")


def test_a_changed_source_leaves_no_output(parts, folder, tmp_path):
    raked = parts.calib.rake(SHARES)
    pl.read_parquet(folder / "1.parquet").write_parquet(folder / "0.parquet")
    with pytest.raises(calib.InputError, match="changed"):
        raked.sink_parquet(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]
    with pytest.raises(calib.InputError, match="changed"):
        raked.calib.score("white", "voted")


def test_a_plan_that_keeps_changing_is_named_as_the_cause(voters):
    plan = voters.lazy().filter(pl.int_range(pl.len()).shuffle() < 100)
    with ThreadPoolExecutor(1) as executor, pytest.raises(calib.InputError, match="not deterministic"):
        calib.Partitions([plan], executor=executor).calib.fit_rake(SHARES)


def test_rows_outside_a_fit_are_counted_across_partitions(parts, voters, tmp_path):
    fit = voters.filter(pl.col("age") != "65+").calib.fit_rake(SHARES, by="age")
    with pytest.raises(calib.InputError, match=f"but {voters.filter(age='65+').height:,} rows"):
        parts.calib.apply(fit).sink_parquet(tmp_path / "out")


def test_counts_past_32_bits(client):
    plan = pl.LazyFrame({"p": [0.25], "x": [2**30], "count": [2**32 - 1]}).cast({"x": pl.UInt32, "count": pl.UInt32})
    found = calib.Partitions([plan] * 3, executor=client.get_executor()).calib.score("p", "x", trials="count")
    assert found["n"].item() == 3 * (2**32 - 1)


def test_the_command_line_uses_a_scheduler(client, folder, voters, tmp_path):
    arguments = ["rake", str(folder), str(tmp_path / "out"), "--target", "turnout=0.5", "--partition-by", "county"]
    assert run([*arguments, "--scheduler", client.scheduler.address]) == 0
    assert_frame_equal(pl.read_parquet(tmp_path / "out").sort("voter"), voters.calib.rake({"turnout": 0.5}))


def test_a_worker_killed_mid_job(folder, client, voters, tmp_path):
    marker = tmp_path / "killed"

    def die_once(batch):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return batch

    plans = [pl.scan_parquet(path) for path in folder.iterdir()]
    plans[1] = plans[1].map_batches(die_once)
    found = calib.Partitions(plans, executor=client.get_executor()).calib.fit_rake(SHARES, by="county")
    assert marker.exists()
    assert_frame_equal(found.table, voters.calib.fit_rake(SHARES, by="county").table)


def test_workers_take_plain_pickles_and_send_back_only_sums(voters):
    sizes = []

    class Measuring(ThreadPoolExecutor):
        def submit(self, *call):
            future = super().submit(*pickle.loads(pickle.dumps(call)))
            sizes.append(len(pickle.dumps(future.result())))
            return future

    with Measuring(1) as executor:
        calibration = calib.Partitions([voters.lazy()], executor=executor).calib
        calibration.fit_rake(SHARES, by="county")
        calibration.score("turnout", "voted")
    assert 0 < max(sizes) < voters.height


@pytest.mark.parametrize("keys", [(), "county"])
def test_parts_that_never_arrive_leave_the_old_output(voters, tmp_path, keys):
    class OnAnotherDisk(ThreadPoolExecutor):
        """What the last worker writes is not where the client looks."""

        def submit(self, task):
            future = super().submit(task)
            future.result()
            for file in list(tmp_path.glob(".*.draft/**/part-00001*")):
                file.unlink()
            return future

    voters.head(1).calib.sink_parquet(tmp_path / "out")
    with OnAnotherDisk(1) as executor, pytest.raises(calib.InputError, match="did not arrive"):
        calib.Partitions([voters, voters], executor=executor).sink_parquet(tmp_path / "out", partition_by=keys)
    assert pl.read_parquet(tmp_path / "out").height == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("keys", [(), "county"])
def test_a_worker_without_the_draft_folder_does_not_make_one(voters, tmp_path, keys):
    with publishing_parts(tmp_path / "out", partition_keys(voters.schema, keys), overwrite=False) as writer:
        pass
    with pytest.raises(calib.InputError, match="shared disk"):
        writer.write(0, voters.lazy())
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_task_that_outlives_its_draft_does_not_bring_it_back(voters, tmp_path):
    def abandon(batch):
        shutil.rmtree(writer.folder)
        return batch

    draft = publishing_parts(tmp_path / "out", partition_keys(voters.schema, "county"), overwrite=False)
    with pytest.raises(FileNotFoundError), draft as writer:
        writer.write(0, voters.lazy().map_batches(abandon))
    assert not list(tmp_path.iterdir())


def test_a_failed_job_waits_for_tasks_that_claim_to_be_cancelled(voters, tmp_path, monkeypatch):
    """As with Dask, these futures never say that they run, so `cancel` always succeeds."""
    client_waits = threading.Event()
    futures = []

    def wait(pending, real_wait=tasks.wait):
        client_waits.set()
        real_wait(pending)

    class LikeDask(ThreadPoolExecutor):
        def submit(self, task):
            future = Future()
            futures.append(future)
            if len(futures) == 1:
                future.set_exception(OSError("The disk is full."))
            else:
                super().submit(lambda: client_waits.wait(60) and future.set_result(task()))
            return future

    monkeypatch.setattr(tasks, "wait", wait)
    with LikeDask(1) as executor:
        with pytest.raises(OSError, match="full"):
            calib.Partitions([voters] * 3, executor=executor).sink_parquet(tmp_path / "out", partition_by="county")
        assert all(future.done() and not future.cancelled() for future in futures)
    assert not list(tmp_path.iterdir())


def test_a_failed_job_on_a_cluster_has_ended_before_its_clean_up(client, voters, tmp_path):
    def record(batch):
        (tmp_path / "ran" / os.urandom(8).hex()).touch()
        return batch

    (tmp_path / "ran").mkdir()
    bad = voters.lazy().with_columns(turnout=pl.col("race").cast(pl.String).cast(pl.Float64))
    plans = [bad, *[voters.lazy().map_batches(record)] * 6]
    with pytest.raises(pl.exceptions.InvalidOperationError):
        calib.Partitions(plans, executor=client.get_executor()).sink_parquet(tmp_path / "out", partition_by="county")
    assert len(list((tmp_path / "ran").iterdir())) == 6
    assert list(tmp_path.iterdir()) == [tmp_path / "ran"]


@pytest.mark.parametrize("directory", ["plain", "voter=3/run=4"])
def test_relative_paths_are_the_clients(client, voters, tmp_path, monkeypatch, directory):
    (tmp_path / directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / directory)  # the workers stay where they started
    voters.lazy().sink_parquet(pl.PartitionBy("in", key="county", include_key=False), mkdir=True)
    voters.write_delta("table")
    for source in ("in", "table"):
        calib.Partitions.scan_parquet(source, executor=client.get_executor()).sink_parquet("out")
        found = pl.read_parquet("out", hive_partitioning=False)
        assert_frame_equal(found.sort("voter"), voters, check_column_order=False)


SCANS = {
    "folder": lambda root: pl.scan_parquet(root / "in"),
    "glob": lambda root: pl.scan_parquet(root / "in/*.parquet"),
    "last of many": lambda root: pl.scan_parquet([*[Path("in/0.parquet").absolute()] * 20, root / "in/1.parquet"]),
    "CSV with a long name": lambda root: pl.scan_csv(root / ("in/../" * 50) / "año.csv"),
    "side of a join": lambda root: pl.LazyFrame({"voter": [1, 2]}).join(pl.scan_parquet(root / "in"), on="voter"),
    "transformed": lambda root: pl.scan_parquet(root / "in").calib.rake({"turnout": 0.5}),
    "lazy targets": lambda root: pl.read_parquet("in").lazy().calib.rake(pl.scan_csv(root / "in/../target.csv")),
    "Delta, transformed": lambda root: pl.scan_delta(root / "año").calib.rake({"turnout": 0.5}),
    "Delta": lambda root: pl.scan_delta(root / "año"),
    "Delta with a long name": lambda root: pl.scan_delta(root / ("in/../" * 50) / "año"),
}


@pytest.mark.parametrize("scan", SCANS.values(), ids=SCANS)
def test_a_plans_relative_path_is_never_the_workers(client, voters, folder, tmp_path, monkeypatch, scan):
    def count(plan, executor):
        return calib.Partitions([plan], executor=executor).calib.score("turnout", "voted")["n"].item()

    monkeypatch.chdir(tmp_path)  # the workers stay where they started
    voters.write_csv("año.csv")
    voters.write_delta("año")
    Path("target.csv").write_text("turnout\n0.5\n")
    with pytest.raises(calib.InputError, match=r"relative path '(in|año)"):
        count(scan(Path()), client.get_executor())
    expected = scan(Path()).collect().height
    assert count(scan(tmp_path), client.get_executor()) == expected
    with ThreadPoolExecutor(1) as in_same_directory:
        assert count(scan(Path()), in_same_directory) == expected


def test_rows_in_memory_need_no_directory(client, voters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = calib.Partitions([voters, voters.lazy()], executor=client.get_executor())
    assert parts.calib.score("turnout", "voted")["n"].item() == 2 * voters.height


def test_a_filter_takes_a_boolean_column_or_expression():
    games = pl.LazyFrame({"p": [0.2, 0.9, 0.6], "won": [0, 1, 0], "^home$": [True, False, None]})
    with ThreadPoolExecutor(1) as executor:
        parts = calib.Partitions([games, games], executor=executor)
        assert parts.filter("^home$").calib.score("p", "won")["n"].item() == 2
        for condition in ("p", pl.col("p") * 2):
            with pytest.raises(calib.InputError, match="'p' must be Boolean, not Float64"):
                parts.filter(condition)
