"""Each main job beside the fastest other way to do it. The answers must agree."""

from functools import partial

import numpy as np
import polars as pl
from model_diagnostics.scoring import SquaredError, decompose
from scipy.special import logit
from scipy.stats import kendalltau
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import polars_calib as calib
from benchmarks import references
from benchmarks.timing import best, header, ms, row, same

SCORES = ["brier", "calibration_index", "classification_index"]


def forecasts(rows):
    rng = np.random.default_rng(1)
    p = rng.beta(2, 3, rows)
    return pl.DataFrame({"p": p, "y": rng.random(rows) < p**1.2, "g": rng.integers(0, 1000, rows)})


def score_in_memory(_):
    frame = forecasts(20_000_000)
    peer = partial(references.sklearn_score, frame["p"].to_numpy(), frame["y"].to_numpy())
    return lambda: frame.calib.score("p", "y"), {"scikit-learn": peer}, lambda a, b: same(a["brier"], b, 1e-12)


def score_parquet(by, folder):
    forecasts(20_000_000).write_parquet(path := str(folder / "forecasts.parquet"))
    peers = {"DuckDB": partial(references.duckdb_score, path, by)}
    plan = pl.scan_parquet(path).calib.score("p", "y", by=by, buckets=calib.Nearest(0.01))  # as in the SQL
    return plan.collect, peers, lambda a, b: same(a[SCORES], b[SCORES], 1e-4)


def rake(rows, alpha, _):
    rng = np.random.default_rng(2)
    m, shares = rng.dirichlet(alpha, rows), rng.dirichlet(np.full(len(alpha), 8))
    frame = pl.DataFrame(m, schema=[f"c{j}" for j in range(len(alpha))], orient="row")
    peers = {
        "POT": partial(references.pot_sinkhorn, m, shares),
        "NumPy IPF": partial(references.numpy_ipf, np.asfortranarray(m), shares),  # its faster layout
    }
    targets = dict(zip(frame.columns, shares, strict=True))
    return lambda: frame.calib.rake(targets), peers, lambda a, b: same(a[:10_000], b[:10_000], 1e-7)


def rake_groups(_):
    rng = np.random.default_rng(3)
    m, group = rng.dirichlet([10, 2, 5], 5_000_000), rng.integers(0, 5000, 5_000_000)
    shares, names = rng.dirichlet([16, 8, 16], 5000), ["a", "b", "c"]
    frame = pl.DataFrame(m, schema=names, orient="row").with_columns(g=group)
    targets = pl.DataFrame(shares, schema=names, orient="row").with_row_index("g")
    peers = {"NumPy IPF": partial(references.numpy_ipf_by_group, m, group, shares)}
    return lambda: frame.calib.rake(targets, by="g"), peers, lambda a, b: same(a[names], b, 1e-7)


def isotonic_score(_):
    frame = forecasts(5_000_000)
    peer = partial(decompose, frame["y"].to_numpy() * 1.0, frame["p"].to_numpy(), scoring_function=SquaredError())
    ours = partial(frame.calib.score, "p", "y", buckets=calib.Isotonic())
    return ours, {"model-diagnostics": peer}, lambda a, b: same(a["calibration"], b["miscalibration"], 1e-10)


def recalibrate(method, _):
    frame = forecasts(5_000_000)
    p, y = frame["p"].to_numpy(), frame["y"].to_numpy()

    def peer():
        if method == "isotonic":
            return IsotonicRegression(out_of_bounds="clip").fit(p, y).predict(p)
        x = logit(p)[:, None]
        return LogisticRegression(alpha=0, tol=1e-8).fit(x, y).predict_proba(x)[:, 1]

    def ours():
        return frame.calib.apply(frame.calib.fit_recalibration("p", "y", method=method))

    return ours, {"scikit-learn": peer}, lambda a, b: same(a["p"], b, 1e-6)


def ten_forecasters(folder):
    names = [f"p{k}" for k in range(10)]
    frame = forecasts(5_000_000).with_columns((pl.col("p") ** (1 + k / 10)).alias(n) for k, n in enumerate(names))
    frame.with_columns(pl.format("segment {}", "g").alias("g")).write_parquet(folder / "ten.parquet")
    scan = pl.scan_parquet(folder / "ten.parquet")

    def separately():
        return pl.concat(scan.calib.score(name, "y", by="g").collect() for name in names).sort("g", "forecast")

    together = scan.calib.score(names, "y", by="g").collect
    return together, {"ten calls": separately}, lambda a, b: same(a[SCORES], b[SCORES], 1e-8)


def weights(_):
    rng, rows, columns, margins = np.random.default_rng(4), 2_000_000, {}, {}
    for name, levels in {"sex": 2, "age": 6, "education": 5, "race": 5, "state": 50}.items():
        labels = pl.Series([f"{name} {level}" for level in range(levels)])
        columns[name] = labels.gather(rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 20))))
        margins[name] = dict(zip(labels, rng.dirichlet(np.full(levels, 20)) * rows, strict=True))
    frame = pl.DataFrame(columns).with_columns(one=1.0)
    peers = {
        "leafblower": partial(references.leafblower_weights, frame.drop("one").to_pandas(), margins),
        "svy": partial(references.svy_weights, frame, margins),
    }
    return lambda: frame.calib.rake_weights(margins), peers, lambda a, b: same(a["calibrated_weight"], b, 1e-5)


def rank_flips(_):
    m = np.random.default_rng(5).dirichlet([10, 2, 5], 5_000_000)
    frame = pl.DataFrame(m, schema=["a", "b", "c"], orient="row").calib.rake({"a": 0.4, "b": 0.2, "c": 0.4}, suffix="2")
    peers = {"SciPy kendalltau": partial(kendalltau, frame["a"].to_numpy(), frame["a2"].to_numpy())}
    return lambda: frame.calib.rank_flips("a", "a2"), peers, lambda a, b: same(1 - 2 * a["flipped_share"], b[0], 1e-10)


CASES = {
    "score 20M rows in memory": score_in_memory,
    "score 20M rows of Parquet": partial(score_parquet, []),
    "score 20M rows of Parquet, 1,000 groups": partial(score_parquet, ["g"]),
    "score ten forecasters, 5M rows of Parquet, 1,000 groups": ten_forecasters,
    "isotonic decomposition, 5M rows": isotonic_score,
    "fit and apply isotonic, 5M rows": partial(recalibrate, "isotonic"),
    "fit and apply logistic, 5M rows": partial(recalibrate, "logistic"),
    "rake 5M rows, 3 classes": partial(rake, 5_000_000, [10, 2, 5]),
    "rake 5M rows, 6 sharp classes": partial(rake, 5_000_000, [0.07] * 6),  # about 60 steps of IPF
    "rake 5M rows, 3 classes, 5,000 groups": rake_groups,
    "rake 1M rows, 20 classes": partial(rake, 1_000_000, [0.1] * 20),
    "rake 200,000 rows, 100 classes": partial(rake, 200_000, [0.1] * 100),
    "rake 50,000 rows, 1,000 flat classes": partial(rake, 50_000, [1] * 1000),
    "weights, 2M rows, 5 margins": weights,
    "rank flips, 5M rows": rank_flips,
}


def run(folder, only):
    header("work", "ours, ms", "peer", "peer, ms", "we are faster by")
    for name in (name for name in CASES if only in name):
        ours, peers, check = CASES[name](folder)
        seconds, result = best(ours)
        for peer, work in peers.items():
            theirs, expected = best(work)
            check(result, expected)
            row(name, ms(seconds), peer, ms(theirs), f"{theirs / seconds:.1f}x")
