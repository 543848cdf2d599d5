"""Every feature through every interface, small and large. All the answers must agree."""

import shlex
import subprocess
import sys
from functools import partial

import polars as pl
from polars.testing import assert_frame_equal

from benchmarks import features
from benchmarks.timing import best, header, ms, row, same

INTERFACES = ("DataFrame", "LazyFrame", "expression", "command")
SIZES = {"1,000": 1000, "10M": 10_000_000}


def run_command(folder, line):
    arguments = [sys.executable, "-m", "polars_calib", *shlex.split(line)]
    subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
    return folder / "out.parquet" if "out.parquet" in line else None


def input_of(case, frame):
    frame = frame[case.columns.split()]
    return case.shape(frame) if case.shape else frame


def collected(result):
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def prepared(folder, case, frame, interface):
    """The case's work through one interface, or None if it has no such form."""
    if interface == "DataFrame":
        return partial(case.call, frame.calib)
    if interface == "expression":
        return case.expression and partial(case.expression, frame)
    frame.write_parquet(folder / "in.parquet")
    if interface == "command":
        return case.command and partial(run_command, folder, case.command)
    scan = pl.scan_parquet(folder / "in.parquet")
    return lambda: collected(case.call(scan.calib))


def require_agreement(found, expected):
    """Charts and reports are no tables, and are left out. A command leaves its table in a file."""
    if not isinstance(expected, pl.DataFrame):
        return
    if not isinstance(found, pl.DataFrame):
        found = pl.read_parquet(found)
    assert_frame_equal(found, expected.select(found.columns), rel_tol=1e-5)


def time_peer(folder, case, frame, ours):
    scan = pl.scan_parquet(folder / "in.parquet")
    if case.peer == "read":
        return "read", best(scan.collect, budget=0.3)[0]
    if case.peer == "copy":
        return "copy", best(partial(scan.sink_parquet, folder / "copy.parquet"), budget=0.3)[0]
    seconds, answer = best(partial(case.peer.work, frame), budget=0.3)
    same(case.peer.ours(ours), answer, case.peer.tolerance)
    return case.peer.name, seconds


def time_case(folder, case, frame):
    """The cells of one row of the table."""
    times, expected = [], None
    for interface in INTERFACES:
        work = prepared(folder, case, frame, interface)
        if not work:
            times.append(None)
            continue
        seconds, result = best(work, budget=0.3)
        times.append(seconds)
        if expected is None:
            expected = result
        require_agreement(result, expected)
    peer, theirs = time_peer(folder, case, frame, expected)
    ratio = f"{float(f'{theirs / times[0]:.2g}'):g}x" if isinstance(case.peer, features.Peer) else ""
    return [*(ms(seconds) if seconds else "" for seconds in times), f"{peer} {ms(theirs)}", ratio]


def run(folder, only):
    header("work", "rows", *INTERFACES, "beside", "DataFrame is faster by")
    frames = {size: features.table(rows) for size, rows in SIZES.items()}
    cases = {}
    for size, frame in frames.items():
        (folder / size).mkdir()
        cases[size] = features.cases(frame, folder / size)
    for alike in zip(*cases.values(), strict=True):
        for size, case in zip(SIZES, alike, strict=True):
            if only in f"{case.name}, {size} rows":
                row(case.name, size, *time_case(folder / size, case, input_of(case, frames[size])))
