"""The segment search beside sliceline, and its memory on a large log."""

import warnings
from functools import partial

import numpy as np
import polars as pl

import polars_calib  # noqa: F401
from benchmarks import scale
from benchmarks.timing import best, header, ms, row

SIZES = [2, 3, 4, 5, 6, 8, 10, 12]
FEATURES = [f"f{place}" for place in range(len(SIZES))]


def clicks(rows, seed=14):
    """The fault is where the second and fourth features are 1."""
    rng = np.random.default_rng(seed)
    codes, p = [rng.integers(0, size, rows) for size in SIZES], rng.beta(2, 30, rows)
    y = rng.random(rows) < p * np.where((codes[1] == 1) & (codes[3] == 1), 1.6, 1)
    labels = pl.Series([f"value {code}" for code in range(max(SIZES))])
    texts = {name: labels.gather(column) for name, column in zip(FEATURES, codes, strict=True)}
    return pl.DataFrame(texts | {"p": p, "y": y}), np.column_stack(codes)


def sliceline(codes, errors):
    from sliceline.slicefinder import Slicefinder

    with warnings.catch_warnings(action="ignore"):  # about its optional Numba, and small inputs
        return Slicefinder(max_l=2, k=1).fit(codes, errors).top_slices_


def run(folder, only):
    header("work", "DataFrame, ms", "LazyFrame, ms", "sliceline, ms", "DataFrame is faster by")
    for rows in (1000, 1_000_000):
        frame, codes = clicks(rows)
        frame.write_parquet(folder / "log.parquet")
        seconds, found = best(partial(frame.calib.segments, "p", "y", FEATURES))
        lazy, _ = best(pl.scan_parquet(folder / "log.parquet").calib.segments("p", "y", FEATURES).collect)
        errors = ((frame["y"] - frame["p"]) ** 2).to_numpy()
        assert rows == 1000 or found["f1", "f3"].rows() == [("value 1", "value 1")]
        theirs, _ = best(partial(sliceline, codes, errors))
        row(f"{rows:,} rows, 8 features", ms(seconds), ms(lazy), ms(theirs), f"{theirs / seconds:.1f}x")
    if only == "100M":
        (folder / "rows").mkdir()
        for number in range(20):
            clicks(5_000_000, seed=number)[0].write_parquet(folder / "rows" / f"{number}.parquet")
        pl.DataFrame({"g": [0]}).write_parquet(folder / "targets.parquet")
        seconds, peak = scale.measure(folder, f'assert scan.calib.segments("p", "y", {FEATURES}).collect().height == 1')
        print(f"\nOn 100M rows of Parquet it takes {seconds:.0f} s and {peak:,.0f} MB.")
