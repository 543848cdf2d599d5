"""A fit's SQL in DuckDB, beside `apply`. Both read the same Parquet file, and their answers must agree."""

from functools import partial

import duckdb
import polars as pl
from polars.testing import assert_frame_equal

from benchmarks import features
from benchmarks.interfaces import SIZES
from benchmarks.timing import best, header, ms, row


def fits(frame):
    """Each fit, with the columns that it reads."""
    calib = frame.calib
    return {
        "rake, text keys": (calib.fit_rake(features.SHARES, by="region"), ["a", "b", "c", "region"]),
        "weights, two margins": (calib.fit_weights(features.margins(frame)), ["region", "age"]),
        "logistic curve": (calib.fit_recalibration("p", "y", method="logistic"), ["p"]),
        "isotonic curve": (calib.fit_recalibration("p", "y", method="isotonic"), ["p"]),
    }


def run_query(database, query):
    return database.sql(query).pl()


def time_fit(path, fit, rows):
    """The cells of one row of the table."""
    rows = rows.with_row_index()
    rows.write_parquet(path)
    writing, query = best(partial(fit.to_sql, "source", columns=rows.columns), budget=0.3)
    with duckdb.connect() as database:
        database.read_parquet(str(path)).create_view("source")
        running, found = best(partial(run_query, database, query), budget=0.3)
    applying, expected = best(pl.scan_parquet(path).calib.apply(fit).collect, budget=0.3)
    assert_frame_equal(found.sort("index"), expected, rel_tol=1e-9)
    return ms(writing), ms(running), ms(applying)


def run(folder, only):
    header("fit", "rows", "to_sql", "the query in DuckDB", "apply on a LazyFrame")
    for size, height in SIZES.items():
        frame = features.table(height)
        for name, (fit, columns) in fits(frame).items():
            if only in f"{name}, {size} rows":
                row(name, size, *time_fit(folder / "in.parquet", fit, frame[columns]))
