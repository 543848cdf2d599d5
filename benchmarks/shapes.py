"""Inputs of awkward shapes: many small files, many small groups, many other columns, and CSV."""

import time
from functools import partial

import polars as pl

from benchmarks import features, interfaces, references
from benchmarks.timing import best, header, ms, row, same

ROWS, FILES = 10_000_000, 10_000
ROWS_PER_GROUP = 10
TEXT_LEVELS = (2, 10, 50, 500, 3000)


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
        row(f"{name}, DataFrame", ms(few), ms(many), f"{many / few:.0f}x")
        few, many = (processor_seconds(call(frame.lazy().calib, by="g").collect) for frame in frames)
        row(f"{name}, LazyFrame", ms(few), ms(many), f"{many / few:.0f}x")


def wide_file(folder):
    """Like a voter file, most of whose columns only pass through."""
    frame = features.table(ROWS)
    frame = frame.with_columns(
        pl.format("level {}", pl.col("g") % levels).alias(f"text {levels}") for levels in TEXT_LEVELS
    )
    frame.write_parquet(folder / "in.parquet")
    scan, out = pl.scan_parquet(folder / "in.parquet"), folder / "out.parquet"
    header(f"a Parquet file of 10M rows and {frame.width} columns", "LazyFrame", "command", "beside")
    copy, _ = best(partial(scan.sink_parquet, out))
    seconds, _ = best(partial(features.rake(scan.calib, by="region").sink_parquet, out))
    command, _ = best(partial(interfaces.run_command, folder, f"{features.RAKE} --by region"))
    row("rake, text keys", ms(seconds), ms(command), f"copy {ms(copy)}")


def csv_file(folder):
    features.table(ROWS)["p", "y", "a", "b", "c"].write_csv(folder / "in.csv")
    scan = pl.scan_csv(folder / "in.csv")
    header("a CSV file of 10M rows", "LazyFrame", "command", "beside")
    seconds, _ = best(features.score(scan.calib).collect)
    command, _ = best(partial(interfaces.run_command, folder, features.SCORE.replace("in.parquet", "in.csv")))
    read, _ = best(scan.select("p", "y").collect)
    row("score", ms(seconds), ms(command), f"read {ms(read)}")
    seconds, _ = best(partial(features.rake(scan.calib).sink_csv, folder / "out.csv"))
    command, _ = best(partial(interfaces.run_command, folder, features.RAKE.replace(".parquet", ".csv")))
    copy, _ = best(partial(scan.sink_csv, folder / "out.csv"))
    row("rake", ms(seconds), ms(command), f"copy {ms(copy)}")


def run(folder, only):
    if only in "files":
        small_files(folder)
        print()
    if only in "groups":
        small_groups()
        print()
    if only in "wide":
        wide_file(folder)
        print()
    if only in "csv":
        csv_file(folder)
