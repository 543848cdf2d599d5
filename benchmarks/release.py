"""This checkout beside an earlier commit, on the cases of the other suites and a few more.

Each version runs in a process of its own, and they take turns case by case, so that both meet the same machine.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import interfaces, peers
from benchmarks.timing import best, header, ms, row

ROOT = Path(__file__).parent.parent
RELEASE = "406f529"
TURNS = 2


def keyed(folder, key, *, parquet):
    frame = peers.forecasts(20_000_000).with_columns(g=key)
    if not parquet:
        return partial(frame.calib.score, "p", "y", by="g")
    frame.write_parquet(folder / "keyed.parquet")
    return pl.scan_parquet(folder / "keyed.parquet").calib.score("p", "y", by="g").collect


def many_forecasters(count):
    rng = np.random.default_rng(6)
    frame = pl.DataFrame(rng.random((20_000, count)), orient="row")
    return partial(frame.with_columns(y=rng.random(20_000) < 0.5).calib.score, frame.columns, "y")


def cases(folder):
    """Names, each with a function that prepares the work."""
    for name, prepare in peers.CASES.items():
        yield name, lambda prepare=prepare: prepare(folder)[0]
    long_text = pl.format("campaign/2026/autumn/segment number {}", "g")
    for name, key in {"clustered keys": pl.col("g").sort(), "long text keys": long_text}.items():
        yield f"score 20M rows in memory, {name}", partial(keyed, folder, key, parquet=False)
        yield f"score 20M rows of Parquet, {name}", partial(keyed, folder, key, parquet=True)
    for count in (200, 800):
        yield f"score {count} forecasters, 20,000 rows", partial(many_forecasters, count)
    for rows in (1000, 10_000_000):
        frame = interfaces.table(rows)
        for case in interfaces.cases(frame)[2]:
            for interface in ["DataFrame", "LazyFrame", *(["expression"] if case.expression else [])]:
                name = f"{case.name}: {rows:,} rows, {interface}"
                yield name, partial(interfaces.prepared, folder, case, frame, interface)


def serve(folder):
    """Time each case whose name comes in on standard input."""
    known = dict(cases(Path(folder)))
    print(json.dumps(list(known)), flush=True)
    work, prepared = None, None
    for line in sys.stdin:
        if line != prepared:
            work = None  # frees the last case's data first
            work, prepared = known[line.strip()](), line
        print(best(work, budget=0.4)[0], flush=True)


def start(package, folder):
    folder.mkdir()
    program = f"import sys; sys.path[:0] = sys.argv[1:3]; import {__name__} as suite; suite.serve(sys.argv[3])"
    command = [sys.executable, "-c", program, package, ROOT, folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def run(folder, only):
    commit = os.environ.get("BESIDE_COMMIT", RELEASE)
    archive = subprocess.check_output(["git", "archive", commit, "polars_calib"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "earlier", filter="data")
    with start(ROOT, folder / "ours") as ours, start(folder / "earlier", folder / "theirs") as theirs:
        names, _ = (json.loads(process.stdout.readline()) for process in (ours, theirs))
        header("work", "now, ms", f"{commit}, ms", "now is faster by")
        for name in (name for name in names if any(part in name for part in only.split("|"))):
            turns = [(seconds(ours, name), seconds(theirs, name)) for _ in range(TURNS)]
            now, before = np.min(turns, axis=0)
            row(name, ms(now), ms(before), f"{before / now:.2f}x")
