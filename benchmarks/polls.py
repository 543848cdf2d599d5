"""Weighting polls and estimating from them, beside the survey libraries."""

from functools import partial

import numpy as np
import polars as pl

import polars_calib  # noqa: F401
from benchmarks import references
from benchmarks.timing import best, header, ms, row, same

USUAL = {"sex": 2, "age": 4, "education": 4, "race": 4, "region": 4}
WITH_STATES = {"sex": 2, "age": 6, "education": 5, "race": 5, "state": 50}
TRIM = (0.3, 3)


def poll(rows, waves, sizes):
    rng, columns, shares = np.random.default_rng(9), {}, {}
    for name, levels in sizes.items():
        labels = pl.Series([f"{name} {level}" for level in range(levels)])
        target = rng.dirichlet(np.full(levels, 20))
        reached = target * rng.lognormal(0, 0.25, levels)
        columns[name] = labels.gather(rng.choice(levels, rows, p=reached / reached.sum()))
        shares[name] = dict(zip(labels, target, strict=True))
    return pl.DataFrame(columns).with_columns(wave=np.arange(rows) * waves // rows), shares


def weights(rows, waves, sizes, trim):
    frame, shares = poll(rows, waves, sizes)
    parts = frame.partition_by("wave", include_key=False)  # the peers get them ready
    in_pandas = [part.to_pandas() for part in parts]
    peers = {
        "leafblower": lambda: [references.leafblower_trimmed(part, shares, trim) for part in in_pandas],
        "weightipy": lambda: [references.weightipy_weights(part, shares, trim) for part in in_pandas],
        "svy": lambda: [references.svy_trimmed(part, shares, trim) for part in parts],
    }

    def check(ours, theirs):
        """The libraries trim in different ways, so only their weighted shares are alike."""
        is_first = (frame["age"] == "age 0").to_numpy()
        same(*(np.average(is_first, weights=w) for w in (ours["calibrated_weight"], np.concatenate(theirs))), 0.01)

    by = "wave" if waves > 1 else None
    return frame, lambda calib: calib.rake_weights(shares, by=by, kind="shares", trim=trim), peers, check


def estimate(rows, clusters):
    rng = np.random.default_rng(10)
    cluster = rng.integers(0, clusters or 100, rows)
    columns = {"y": rng.normal(size=rows), "w": rng.lognormal(size=rows), "domain": rng.integers(0, 50, rows)}
    frame = pl.DataFrame(columns | {"stratum": cluster % 20, "cluster": cluster})
    options = {"by": "domain", "weight": "w", "strata": "stratum", "cluster": "cluster" if clusters else None}
    peers = {"svy": partial(references.svy_means, frame, options["cluster"])}
    return frame, lambda calib: calib.estimate("y", **options), peers, lambda a, b: same(a["mean", "se"], b, 1e-9)


CASES = {
    "weights, 1,000 rows, 2 margins": partial(weights, 1000, 1, {"sex": 2, "age": 4}, None),
    "weights, 1,000 rows, 5 margins": partial(weights, 1000, 1, USUAL, None),
    "weights, 1,000 rows, 5 margins, trimmed": partial(weights, 1000, 1, USUAL, TRIM),
    "weights, 2M rows, 200 waves, 5 margins, trimmed": partial(weights, 2_000_000, 200, USUAL, TRIM),
    "the same, with 50 states as a margin": partial(weights, 2_000_000, 200, WITH_STATES, TRIM),
    "estimate, 1,000 rows, 50 domains": partial(estimate, 1000, None),
    "estimate, 2M rows, 50 domains, strata": partial(estimate, 2_000_000, None),
    "estimate, 2M rows, 50 domains, 2,000 clusters": partial(estimate, 2_000_000, 2000),
}


def run(folder, only):
    header("work", "DataFrame, ms", "LazyFrame, ms", "peers, ms", "DataFrame is faster than the best by")
    for name in (name for name in CASES if only in name):
        frame, ours, peers, check = CASES[name]()
        frame.write_parquet(folder / "rows.parquet")
        seconds, result = best(partial(ours, frame.calib), budget=1)
        lazy, _ = best(ours(pl.scan_parquet(folder / "rows.parquet").calib).collect, budget=1)
        times = {}
        for peer, work in peers.items():
            times[peer], expected = best(work, budget=1)
            check(result, expected)
        listed = ", ".join(f"{peer} {ms(theirs)}" for peer, theirs in times.items())
        row(name, ms(seconds), ms(lazy), listed, f"{min(times.values()) / seconds:.1f}x")
