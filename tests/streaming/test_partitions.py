import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.cli.commands import run

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def folder(voters, tmp_path):
    """Every group spans the partitions, and one partition is empty."""
    (path := tmp_path / "in").mkdir()
    for number, part in enumerate([*voters.iter_slices(5000), voters.clear()]):
        part.write_parquet(path / f"{number}.parquet")
    return path


@pytest.fixture
def parts(folder, client):
    return calib.Partitions.scan_parquet(folder / "*.parquet", executor=client.get_executor())


@pytest.mark.parametrize(
    "summary",
    [
        lambda c: c.score(["turnout", "white"], "voted", by=["county", "age"], weight="black", confidence=0.9),
        lambda c: c.score({name: name for name in SHARES}, "race", buckets=calib.Quantile(5), confidence=0.9),
        lambda c: c.buckets("turnout", "race", positive="black", by="age", buckets=calib.Isotonic()),
        lambda c: c.compare("turnout", "voted", baseline="white", cluster="county"),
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
