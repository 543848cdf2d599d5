"""Inputs of awkward shapes: many small files, and many small groups."""

import time
from functools import partial

import polars as pl

from benchmarks import features, interfaces, references
from benchmarks.timing import best, header, ms, row, same

ROWS, FILES = 10_000_000, 10_000
ROWS_PER_GROUP = 10


def small_files(folder):
    frame = features.table(ROWS)["p", "y", "a", "b", "c", "day"]
    (folder / "small").mkdir()
    for number, part in enumerate(frame.iter_slices(ROWS // FILES)):
        part.write_parquet(folder / "small" / f"{number}.parquet")
    scan = pl.scan_parquet(folder / "small")

    header(f"{FILES:,} files of {ROWS // FILES:,} rows", "LazyFrame", "command", "beside")
    for by in ([], ["day"]):
        seconds, ours = best(features.score(scan.calib, by=by).collect)
        theirs, expected = best(partial(references.duckdb_score, str(folder / "small/*.parquet"), by))
        same(ours["brier"], expected["brier"], 1e-12)
        line = features.SCORE.replace("in.parquet", "small") + "".join(f" --by {key}" for key in by)
        command, _ = best(partial(interfaces.run_command, folder, line))
        row("score, 30 groups" if by else "score", ms(seconds), ms(command), f"DuckDB {ms(theirs)}")
    seconds, _ = best(partial(features.rake(scan.calib, by="day").sink_parquet, folder / "out.parquet"))
    command, _ = best(
        partial(interfaces.run_command, folder, features.RAKE.replace("in.parquet", "small") + " --by day")
    )
    copy, _ = best(partial(scan.sink_parquet, folder / "out.parquet"))
    row("rake, 30 groups", ms(seconds), ms(command), f"copy {ms(copy)}")


def processor_seconds(work):
    times = []
    for _ in range(2):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def small_groups():
    header(f"groups of {ROWS_PER_GROUP} rows, processor time", "200,000 groups", "2M groups", "growth")
    frames = []
    for groups in (200_000, 2_000_000):
        frame = features.table(groups * ROWS_PER_GROUP)["p", "y", "a", "b", "c"]
        frames.append(frame.with_columns(g=pl.int_range(pl.len()).shuffle(seed=0) % groups))
    for name, call in {"score": features.score, "rake": features.rake}.items():
        few, many = (processor_seconds(partial(call, frame.calib, by="g")) for frame in frames)
        row(name, ms(few), ms(many), f"{many / few:.0f}x")


def run(folder, only):
    if only in "files":
        small_files(folder)
        print()
    if only in "groups":
        small_groups()
