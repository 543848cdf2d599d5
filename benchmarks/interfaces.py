"""Every feature through every interface, small and large, on inputs unlike those of the peer suite.

A feature without a peer stands beside the cost of reading its columns from Parquet and, for a transform, writing them.
"""

import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from model_diagnostics.scoring import SquaredError, decompose
from scipy.special import logit
from scipy.stats import kendalltau, ttest_rel
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import polars_calib as calib
from benchmarks import references
from benchmarks.timing import best, header, ms, row

SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}
TARGETS = "--target a=0.5 --target b=0.3 --target c=0.2"
SCORE = "score {} --forecast p --outcome y"


def table(rows):
    rng = np.random.default_rng(11)
    m, p = rng.dirichlet([0.8, 0.5, 0.3], rows).clip(1e-9), rng.beta(0.7, 1.5, rows).clip(1e-6, 1 - 1e-6)
    columns = {
        "p": p,
        "q": p**0.9,
        "y": rng.random(rows) < p**1.1,
        "w": rng.lognormal(size=rows),
        **dict(zip("abc", m.T, strict=True)),
    }
    skewed = (min(2000, rows // 50) * rng.random(rows) ** 4).astype(int)
    keys = {"g": rng.integers(0, rows // 100, rows), "region": skewed, "age": rng.integers(0, 6, rows)}
    return pl.DataFrame(columns | keys).with_columns(pl.format("region no. {}", "region").alias("region"))


@dataclass
class Case:
    name: str
    call: Callable  # takes the namespace
    command: str | None
    columns: str
    peer: str = "read"
    work: Callable | None = None  # takes the frame
    expression: Callable | None = None
    shape: Callable = lambda frame: frame


def arrays(frame, names):
    return [frame[name].to_numpy() for name in names]


def sklearn(frame):
    return references.sklearn_score(*arrays(frame, "py"))


def duckdb(by, weight="1"):
    return lambda frame: references.duckdb_score(frame.to_arrow(), by, weight)


def indices(*by, **options):
    measures = {
        name: getattr(pl.col("p").calib, name)("y", **options)
        for name in ["brier", "calibration_index", "classification_index"]
    }
    return lambda frame: frame.group_by(by).agg(**measures) if by else frame.select(**measures)


def ipf(key=None, weight=None):
    def work(frame):
        m, w = frame[list("abc")].cast(pl.Float64).to_numpy(), weight and frame[weight].cast(pl.Float64).to_numpy()
        if key is None:
            return references.numpy_ipf(m, np.array(list(SHARES.values())), w)
        group = frame[key].cast(pl.Categorical).to_physical().to_numpy() if key == "region" else frame[key].to_numpy()
        return references.numpy_ipf_by_group(m, group, np.tile(list(SHARES.values()), (group.max() + 1, 1)), w)

    return work


def margins(frame):
    return {name: dict(frame.group_by(name).agg(pl.col("w").sum()).rows()) for name in ("region", "age")}


def recalibrated(method):
    return lambda c: c.apply(c.fit_recalibration("p", "y", method=method))


def logistic(frame):
    x = logit(frame["p"].to_numpy())[:, None]
    return LogisticRegression(C=np.inf).fit(x, frame["y"].to_numpy()).predict_proba(x)


def cases(frame):
    totals, fit = margins(frame), frame.calib.fit_rake(SHARES, by="region")
    score, rake = (lambda c, **o: c.score("p", "y", **o)), (lambda c, **o: c.rake(SHARES, **o))
    two = [calib.Margin({"p": 0.4}, by="region"), calib.Margin({"p": 0.4}, by="age")]
    shift = pl.col("a").calib.logit_shift(0.3)
    return (
        fit,
        totals,
        [
            Case("score", score, SCORE, "p y", "scikit-learn", sklearn, indices()),
            Case(
                "score, Float32",
                score,
                SCORE,
                "p y",
                "DuckDB",
                duckdb([]),
                indices(),
                lambda f: f.cast({pl.Float64: pl.Float32}),
            ),
            Case(
                "score, 1,000 chunks",
                score,
                None,
                "p y",
                "DuckDB",
                duckdb([]),
                indices(),
                lambda f: pl.concat(f.iter_slices(f.height // 1000), rechunk=False),
            ),
            Case(
                "score, 200 other columns",
                score,
                SCORE,
                "p y",
                "scikit-learn",
                sklearn,
                indices(),
                lambda f: f.with_columns(**{f"x{k}": pl.col("y") for k in range(200)}),
            ),
            Case(
                "score, weights, skewed text and integer keys",
                partial(score, by=["region", "age"], weight="w"),
                f"{SCORE} --by region --by age --weight w",
                "p y w region age",
                "DuckDB",
                duckdb(["region", "age"], "w"),
                indices("region", "age", weight="w"),
            ),
            Case(
                "score, groups of 100 rows",
                partial(score, by="g"),
                f"{SCORE} --by g",
                "p y g",
                "DuckDB",
                duckdb(["g"]),
                indices("g"),
            ),
            Case(
                "buckets, rare events, LogOdds",
                lambda c: c.buckets("p", "y", buckets=calib.LogOdds()),
                f"buckets{SCORE[5:]} --buckets logodds",
                "p y",
                "scikit-learn",
                sklearn,
                None,
                lambda f: f.with_columns(pl.col("p") / 300, y=pl.col("y") & (pl.int_range(pl.len()) % 300 == 0)),
            ),
            Case("score, intervals", partial(score, confidence=0.95), f"{SCORE} --confidence 0.95", "p y"),
            Case(
                "score, Quantile, text keys",
                partial(score, by="region", buckets=calib.Quantile()),
                f"{SCORE} --by region --buckets quantile",
                "p y region",
            ),
            Case(
                "score, Isotonic, weights",
                partial(score, weight="w", buckets=calib.Isotonic()),
                f"{SCORE} --weight w --buckets isotonic",
                "p y w",
                "model-diagnostics",
                lambda f: decompose(f["y"].to_numpy() * 1.0, *arrays(f, "pw"), scoring_function=SquaredError()),
            ),
            Case(
                "compare",
                lambda c: c.compare("q", "y", baseline="p"),
                "compare {} --forecast q --baseline p --outcome y",
                "p q y",
                "SciPy",
                lambda f: ttest_rel(*((p - f["y"].to_numpy()) ** 2 for p in arrays(f, "qp"))),
            ),
            Case(
                "fit and apply isotonic",
                recalibrated("isotonic"),
                "recalibrate {} out.parquet --forecast p --outcome y --method isotonic",
                "p y",
                "scikit-learn",
                lambda f: IsotonicRegression().fit_transform(*arrays(f, "py")),
            ),
            Case(
                "fit and apply logistic",
                recalibrated("logistic"),
                "recalibrate {} out.parquet --forecast p --outcome y --method logistic",
                "p y",
                "scikit-learn",
                logistic,
            ),
            Case("rake", rake, f"rake {{}} out.parquet {TARGETS}", "a b c", "NumPy IPF", ipf()),
            Case(
                "rake, Float32, weights, skewed text keys",
                partial(rake, by="region", weight="w"),
                f"rake {{}} out.parquet {TARGETS} --by region --weight w",
                "a b c w region",
                "NumPy IPF",
                ipf("region", "w"),
                None,
                lambda f: f.cast({pl.Float64: pl.Float32}),
            ),
            Case(
                "rake, groups of 100 rows",
                partial(rake, by="g"),
                f"rake {{}} out.parquet {TARGETS} --by g",
                "a b c g",
                "NumPy IPF",
                ipf("g"),
            ),
            Case("rake, binary, two margins", lambda c: c.rake(two), None, "p region age", "copy"),
            Case(
                "apply a rake",
                lambda c: c.apply(fit),
                "apply {} out.parquet --fit fit.parquet",
                "a b c region",
                "copy",
                None,
                lambda f: f.select(shift),
            ),
            Case(
                "weights, text and integer margins",
                lambda c: c.rake_weights(totals),
                "weights {} out.parquet --margins region.csv --margins age.csv",
                "region age",
                "svy",
                lambda f: references.svy_weights(f.with_columns(one=1.0), totals),
            ),
            Case(
                "rank flips",
                lambda c: c.rank_flips("p", "a"),
                "rank-flips {} --before p --after a",
                "p a",
                "SciPy",
                lambda f: kendalltau(*arrays(f, "pa")),
            ),
        ],
    )


def command(folder, line):
    return partial(
        subprocess.run,
        [sys.executable, "-m", "polars_calib", *shlex.split(line)],
        cwd=folder,
        check=True,
        stdout=subprocess.DEVNULL,
    )


def prepared(folder, case, frame, interface):
    """The case's work through one interface, or None if it has no such form."""
    frame, path = case.shape(frame[case.columns.split()]), folder / "in.parquet"
    if interface == "DataFrame":
        return partial(case.call, frame.calib)
    if interface == "expression":
        return case.expression and partial(case.expression, frame)
    frame.write_parquet(path)
    if interface == "command":
        return case.command and command(folder, case.command.format(path))
    scan = pl.scan_parquet(path)
    return lambda: case.call(scan.calib).collect()


def time_case(folder, case, frame):
    interfaces = [prepared(folder, case, frame, name) for name in ("DataFrame", "LazyFrame", "expression", "command")]
    frame, scan = case.shape(frame[case.columns.split()]), pl.scan_parquet(folder / "in.parquet")
    plain = scan.collect if case.peer == "read" else partial(scan.sink_parquet, folder / "out.parquet")
    times = [work and best(work, budget=0.5)[0] for work in interfaces]
    theirs = best(partial(case.work, frame) if case.work else plain, budget=0.5)[0]
    row(
        case.name,
        *(ms(seconds) if seconds else "" for seconds in times),
        f"{case.peer} {ms(theirs)}",
        f"{float(f'{theirs / times[0]:.2g}'):g}x",
    )


def run(folder, only):
    for rows in (1000, 10_000_000):
        print(f"\n{rows:,} rows, in ms\n")
        header("work", "DataFrame", "LazyFrame", "expression", "command", "beside", "DataFrame is faster by")
        fit, totals, found = cases(frame := table(rows))
        fit.write_parquet(folder / "fit.parquet")
        for name, levels in totals.items():
            pl.DataFrame({name: list(levels), "total": list(levels.values())}).write_csv(folder / f"{name}.csv")
        for case in (case for case in found if only in case.name):
            time_case(folder, case, frame)
    if only in "report":
        pl.concat([frame["p", "y", "region"]] * 2).write_parquet(folder / "in.parquet")
        options = "in.parquet --forecast p --outcome y --by region --confidence 0.95"
        print()
        header("command", "ms")
        for name, line in {
            "--help": "--help",
            "score, 20M rows": f"score {options} -o s.csv",
            "report, 20M rows": f"report {options} -o r.html",
        }.items():
            row(name, ms(best(command(folder, line))[0]))
        print(f"\nThe report takes {(folder / 'r.html').stat().st_size / 1e6:.2f} MB.")
