"""Two Dask workers of one thread each, beside one process with both cores. The answers must agree."""

import threading
import time

import polars as pl
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import polars_calib as calib
from benchmarks import scale
from benchmarks.timing import best, header, row

ROWS = 100_000_000
LOCAL_ONLY = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


def jobs(targets):
    return {
        "score": lambda rows: rows.calib.score("a", "y").lazy().collect(),
        "score, 3,000 groups": lambda rows: rows.calib.score("a", "y", by="g").lazy().collect(),
        "score, Quantile, 3,000 groups": lambda rows: (
            rows.calib.score("a", "y", by="g", buckets=calib.Quantile()).lazy().collect()
        ),
        "fit a rake, 3,000 groups": lambda rows: rows.calib.fit_rake(targets, by="g").table,
    }


def with_a_worker_killed(client, work, *, after):
    killing = threading.Timer(after, client.restart_workers, [list(client.nthreads())[:1]])
    start = time.perf_counter()
    killing.start()
    result = work()
    seconds = time.perf_counter() - start
    killing.join()
    return seconds, result


def time_job(job, rows):
    """Each job gets a new cluster, since Dask does not always bring a killed worker back."""
    alone, expected = best(lambda: job(pl.scan_parquet(rows)))
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, env={"POLARS_MAX_THREADS": "1"}, **LOCAL_ONLY)
    with cluster, Client(cluster) as client:

        def on_workers():
            return job(calib.Partitions.scan_parquet(rows, executor=client.get_executor()))

        together, found = best(on_workers)
        assert len(client.nthreads()) == 2
        assert_frame_equal(found, expected)
        disturbed, found = with_a_worker_killed(client, on_workers, after=together / 2)
        assert_frame_equal(found, expected)
    return f"{alone:.1f}", f"{together:.1f}", f"{together / alone:.2f}", f"{disturbed:.1f}"


def run(folder, only):
    targets = scale.write(folder, ROWS)
    header("work", "one process, s", "two workers, s", "ratio", "with one killed halfway, s")
    for name, job in jobs(targets).items():
        if only in name:
            row(name, *time_job(job, folder / "rows"))
