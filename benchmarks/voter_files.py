"""The rakes that keep order, and the exact posterior, beside the plain rake of the same rows."""

from functools import partial

import numpy as np
import polars as pl

import polars_calib  # noqa: F401
from benchmarks.timing import best, header, ms, row, same


def keeping_order(keep, rows, classes, groups):
    rng, names = np.random.default_rng(7), [f"c{place}" for place in range(classes)]
    frame = pl.DataFrame(rng.dirichlet(rng.uniform(1, 10, classes), rows), schema=names, orient="row")
    targets = dict(zip(names, rng.dirichlet(np.full(classes, 8)), strict=True))
    options = {"targets": targets, "by": "g" if groups > 1 else None}
    frame = frame.with_columns(g=rng.integers(0, groups, rows))
    return frame, lambda calib: calib.rake(**options, keep_order=keep), lambda calib: calib.rake(**options)


def posterior(rows, groups):
    rng = np.random.default_rng(8)
    p = rng.beta(2, 2, rows)
    frame = pl.DataFrame({"c0": p, "y": rng.random(rows) < p, "g": rng.integers(0, groups, rows)})
    events = frame.group_by("g").agg(c0=pl.sum("y"))
    return (
        frame,
        lambda calib: calib.exact_posterior(events, by="g"),
        lambda calib: calib.rake(events, by="g", kind="totals"),
    )


SHAPES = {
    "1,000 rows, 3 classes": (1000, 3, 1),
    "5M rows, 3 classes": (5_000_000, 3, 1),
    "5M rows, 3 classes, 5,000 groups": (5_000_000, 3, 5000),
    "1M rows, 20 classes": (1_000_000, 20, 1),
}
CASES = {
    **{f"keep_order=True, {name}": partial(keeping_order, True, *shape) for name, shape in SHAPES.items()},
    **{f"keep_order of one class, {name}": partial(keeping_order, "c0", *shape) for name, shape in SHAPES.items()},
    "exact posterior, 1,000 rows, 100 blocks": partial(posterior, 1000, 100),
    "exact posterior, 1M rows, 100,000 blocks": partial(posterior, 1_000_000, 100_000),
    "exact posterior, 1M rows, one block": partial(posterior, 1_000_000, 1),
}


def collected(call, frame):
    return call(frame.calib).lazy().collect()


def run(folder, only):
    header("work", "DataFrame, ms", "÷ plain rake", "LazyFrame, ms", "÷ plain rake")
    for name in (name for name in CASES if only in name):
        frame, ours, plain = CASES[name]()
        frame.write_parquet(folder / "rows.parquet")
        cells = []
        for rows in (frame, pl.scan_parquet(folder / "rows.parquet")):
            (seconds, result), (of_plain, raked) = (
                best(partial(collected, call, rows), budget=1) for call in (ours, plain)
            )
            same(result["c0"].mean(), raked["c0"].mean(), 1e-8)
            cells += [ms(seconds), f"{seconds / of_plain:.2f}"]
        row(name, *cells)
