"""Time and peak memory on Parquet larger than the memory allowed, each job in a process of its own."""

import os
import shutil
import subprocess
import sys

import numpy as np
import polars as pl

from benchmarks.timing import header, row, same

GROUPS, FILE_ROWS = 3000, 5_000_000
SIZES = {"50M": 5 * 10**7, "100M": 10**8, "billion": 10**9}
SETUP = """
import polars as pl, polars_calib as calib
scan, targets = pl.scan_parquet("rows"), pl.read_parquet("targets.parquet")
"""
JOBS = {
    "copy": 'scan.sink_parquet("out.parquet")',
    "rake": 'scan.calib.rake(targets, by="g").calib.sink_parquet("out.parquet")',
    "score": 'scan.calib.score("a", "y", by="g").collect()',
    "score, Isotonic": 'scan.calib.score("a", "y", by="g", buckets=calib.Isotonic()).collect()',
    'rake, keep_order="a"': 'scan.calib.rake(targets, by="g", keep_order="a").calib.sink_parquet("out.parquet")',
    "rake, keep_order=True": 'scan.calib.rake(targets, by="g", keep_order=True).calib.sink_parquet("out.parquet")',
    "exact posterior": 'scan.calib.exact_posterior({"a": 2000}, by="g").calib.sink_parquet("out.parquet")',
    "compare": 'scan.calib.compare("a", "y", baseline="b", by="g").collect()',
    "fit logistic": 'scan.calib.fit_recalibration("a", "y", method="logistic", by="g")',
    "poststratify": 'scan.calib.poststratify(targets.select("g", total="a")).sink_parquet("out.parquet")',
}


def write(folder, rows):
    shutil.rmtree(folder / "rows", ignore_errors=True)
    (folder / "rows").mkdir()
    rng = np.random.default_rng(0)
    for number in range(rows // FILE_ROWS):
        frame = pl.DataFrame(rng.dirichlet([10, 2, 5], FILE_ROWS), schema=list("abc"), orient="row")
        frame = frame.with_columns(
            g=rng.integers(0, GROUPS, FILE_ROWS), y=frame["a"] > pl.Series(rng.random(FILE_ROWS))
        )
        # Float32 is all that the disk has room for at a billion rows.
        frame.cast({pl.Float64: pl.Float32} if rows == SIZES["billion"] else {}).write_parquet(
            folder / "rows" / f"{number}.parquet"
        )
    targets = pl.DataFrame(rng.dirichlet([16, 8, 16], GROUPS), schema=list("abc"), orient="row").with_row_index("g")
    targets.write_parquet(folder / "targets.parquet")
    return targets


def measure(folder, job):
    """Seconds of work, without the imports, and the process's peak resident memory in MB (Linux)."""
    report = 'print(time.time() - start, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)'
    program = f"{SETUP}import time\nstart = time.time()\n{job}\n{report}"
    (folder / "out.parquet").unlink(missing_ok=True)
    os.sync()
    return map(float, subprocess.check_output([sys.executable, "-c", program], cwd=folder).split())


def run(folder, only):
    """`--only billion` needs about 60 GB of disk, so it is left out by default."""
    header("rows", "job", "seconds", "peak MB", "against the copy")
    for size in [only] if only else ["50M", "100M"]:
        targets, copy = write(folder, SIZES[size]), None
        for name, job in list(JOBS.items())[: None if size == "100M" else 3]:
            runs = 3 if name in ("copy", "rake") and size != "billion" else 1
            seconds, peak = min(tuple(measure(folder, job)) for _ in range(runs))
            copy = copy or seconds
            row(size, name, f"{seconds:.1f}", f"{peak:,.0f}", f"{seconds / copy:.2f}x")
            if name == "rake":
                means = (
                    pl.scan_parquet(folder / "out.parquet").group_by("g").agg(pl.col("a").mean()).sort("g").collect()
                )
                same(means["a"], targets["a"], 1e-9)
