"""Every feature as a call, a command and an expression, with the peer that does the same work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from model_diagnostics.scoring import SquaredError, decompose
from scipy.special import logit
from scipy.stats import kendalltau, ttest_rel
from sklearn.calibration import _TemperatureScaling
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import polars_calib as calib
from benchmarks import references

SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}
CLASSES = dict(enumerate(SHARES))
INDICES = ["brier", "calibration_index", "classification_index"]

# Commands read in.parquet and write out.parquet.
FORECASTS = "in.parquet --forecast p --outcome y"
MULTICLASS = "in.parquet --class 0=a --class 1=b --class 2=c --outcome label"
SCORE = f"score {FORECASTS} -o out.parquet"
RAKE = "rake in.parquet out.parquet --target a=0.5 --target b=0.3 --target c=0.2"
TWO_MARGINS = "rake in.parquet out.parquet --targets region_p.csv --targets age_p.csv --by region --by age"
WEIGHTS = "weights in.parquet out.parquet --margins region.csv --margins age.csv"


def table(rows):
    """Unlike the inputs of the peer suite: sharper forecasts, skewed text keys, and groups of about 100 rows."""
    rng = np.random.default_rng(11)
    m = rng.dirichlet([0.8, 0.5, 0.3], rows).clip(1e-9)
    p = rng.beta(0.7, 1.5, rows).clip(1e-6, 1 - 1e-6)
    columns = {
        "p": p,
        "q": p**0.9,
        "y": rng.random(rows) < p**1.1,
        "w": rng.lognormal(size=rows),
        **dict(zip(SHARES, m.T, strict=True)),
        "label": (0.8 * np.log(m) + rng.gumbel(size=m.shape)).argmax(axis=1),
        "g": rng.integers(0, rows // 100, rows),
        "region": (min(2000, rows // 50) * rng.random(rows) ** 4).astype(int),
        "age": rng.integers(0, 6, rows),
        "day": rng.integers(0, 30, rows),
    }
    return pl.DataFrame(columns).with_columns(region=pl.format("region no. {}", "region"))


def margins(frame):
    return {name: dict(frame.group_by(name).agg(pl.col("w").sum()).rows()) for name in ("region", "age")}


class Peer(NamedTuple):
    name: str
    work: Callable  # from the frame to its answer
    ours: Callable  # from our result to the same answer
    tolerance: float = 1e-6


@dataclass(frozen=True)
class Case:
    name: str
    columns: str
    call: Callable  # takes the namespace
    command: str | None = None
    peer: Peer | str = "read"  # or "copy": what it stands beside if it has no peer
    expression: Callable | None = None  # takes the frame
    shape: Callable | None = None  # changes the frame first


def arrays(frame, names):
    return [frame[name].to_numpy() for name in names]


def column(*names):
    return lambda result: result.select(names).to_numpy().squeeze()


SKLEARN = Peer("scikit-learn", lambda frame: references.sklearn_score(*arrays(frame, "py")), column("brier"))


def duckdb(*by, weight="1"):
    def work(frame):
        return references.duckdb_score(frame.to_arrow(), by, weight)["brier"].to_numpy().squeeze()

    return Peer("DuckDB", work, column("brier"))


def indices(*by, weight=None, **buckets):
    forecast = pl.col("p").calib
    measures = {
        "brier": forecast.brier("y", weight=weight),
        "calibration_index": forecast.calibration_index("y", weight=weight, **buckets),
        "classification_index": forecast.classification_index("y", weight=weight, **buckets),
    }
    return lambda frame: frame.group_by(by).agg(**measures).sort(by) if by else frame.select(**measures)


def ipf(key=None, weight=None):
    def work(frame):
        m = frame[list(SHARES)].cast(pl.Float64).to_numpy()
        w = weight and frame[weight].cast(pl.Float64).to_numpy()
        shares = np.array(list(SHARES.values()))
        if key is None:
            return references.numpy_ipf(m, shares, w)
        group = (frame[key].cast(pl.Categorical) if key == "region" else frame[key]).to_physical().to_numpy()
        return references.numpy_ipf_by_group(m, group, np.tile(shares, (group.max() + 1, 1)), w)

    return Peer("NumPy IPF", work, column(*SHARES))


def logistic(features):
    def work(frame):
        x = features(frame["p"].to_numpy()[:, None])
        return LogisticRegression(alpha=0).fit(x, frame["y"].to_numpy()).predict_proba(x)[:, 1]

    return Peer("scikit-learn", work, column("p"), tolerance=5e-3)  # at its default tolerance


def isotonic(frame):
    return IsotonicRegression().fit_transform(*arrays(frame, "py"))


def temperature(frame):
    m = frame[list(SHARES)].to_numpy()
    return _TemperatureScaling().fit(m, frame["label"].to_numpy()).predict(m)


def miscalibration(frame):
    outcome = frame["y"].to_numpy() * 1.0
    return decompose(outcome, *arrays(frame, "pw"), scoring_function=SquaredError())["miscalibration"][0]


def paired_test(frame):
    return ttest_rel(*((p - frame["y"].to_numpy()) ** 2 for p in arrays(frame, "qp"))).pvalue


def score(namespace, **options):
    return namespace.score("p", "y", **options)


def rake(namespace, **options):
    return namespace.rake(SHARES, **options)


def recalibrated(namespace, forecast="p", outcome="y", **options):
    return namespace.apply(namespace.fit_recalibration(forecast, outcome, **options))


def in_float32(frame):
    return frame.cast({pl.Float64: pl.Float32})


def as_array(frame):
    return frame.with_columns(proba=pl.concat_arr(list(SHARES))).drop(SHARES)


def scoring():
    nearest = calib.Nearest(0.01)  # as in DuckDB's SQL
    like_sql = partial(score, buckets=nearest)
    sql_command = f"{SCORE} --buckets nearest:0.01"
    return [
        Case("score", "p y", score, SCORE, SKLEARN, indices()),
        Case("score, Float32", "p y", like_sql, sql_command, duckdb(), indices(buckets=nearest), in_float32),
        Case(
            "score, weights, text and integer keys",
            "p y w region age",
            partial(like_sql, by=["region", "age"], weight="w"),
            f"{sql_command} --by region --by age --weight w",
            duckdb("region", "age", weight="w"),
            indices("region", "age", weight="w", buckets=nearest),
        ),
        Case(
            "score, groups of 100 rows",
            "p y g",
            partial(like_sql, by="g"),
            f"{sql_command} --by g",
            duckdb("g"),
            indices("g", buckets=nearest),
        ),
        Case(
            "Quantile, groups of 100 rows",
            "p y g",
            partial(score, by="g", buckets=calib.Quantile()),
            f"{SCORE} --by g --buckets quantile",
        ),
        Case(
            "Isotonic, weights",
            "p y w",
            partial(score, weight="w", buckets=calib.Isotonic()),
            f"{SCORE} --weight w --buckets isotonic",
            Peer("model-diagnostics", miscalibration, column("calibration")),
        ),
        Case("Exact", "p y", partial(score, buckets=calib.Exact()), f"{SCORE} --buckets exact"),
        Case("log loss", "p y", partial(score, rule="log"), f"{SCORE} --rule log"),
        Case(
            "several trials a row",
            "p y age",
            partial(score, trials="age"),
            f"{SCORE} --trials age",
            shape=lambda frame: frame.with_columns(pl.col("age") + 1, pl.col("y") * pl.col("age")),
        ),
        Case("intervals", "p y", partial(score, confidence=0.95), f"{SCORE} --confidence 0.95"),
        Case(
            "intervals, 30 clusters",
            "p y day",
            partial(score, confidence=0.95, cluster="day"),
            f"{SCORE} --confidence 0.95 --cluster day",
        ),
        Case(
            "multiclass score of an Array",
            "a b c label",
            lambda c: c.score("proba", "label"),
            "score in.parquet --forecast proba --outcome label -o out.parquet",
            shape=as_array,
        ),
        Case(
            "top label",
            "a b c label",
            lambda c: c.score(CLASSES, "label", top_label=True),
            f"score {MULTICLASS} --top-label -o out.parquet",
        ),
        Case("buckets", "p y", lambda c: c.buckets("p", "y"), f"buckets {FORECASTS} -o out.parquet"),
        Case(
            "rollup of the buckets of groups of 100 rows",
            "p y g",
            lambda c: c.rollup(),
            "rollup in.parquet -o out.parquet",
            shape=lambda frame: frame.calib.buckets("p", "y", by="g"),
        ),
        Case(
            "the same rollup, with intervals",
            "p y g",
            lambda c: c.rollup(confidence=0.95),
            "rollup in.parquet --confidence 0.95 -o out.parquet",
            shape=lambda frame: frame.calib.buckets("p", "y", by="g", confidence=0.95),
        ),
        Case(
            "compare",
            "p q y",
            lambda c: c.compare("q", "y", baseline="p"),
            "compare in.parquet --forecast q --baseline p --outcome y -o out.parquet",
            Peer("SciPy", paired_test, column("p_value"), tolerance=1e-3),
        ),
        Case(
            "segments, 3 features",
            "p y w age day",
            lambda c: c.segments("p", "y", ["w", "age", "day"]),
            f"segments {FORECASTS} --feature w --feature age --feature day -o out.parquet",
        ),
        Case("plot", "p y", lambda c: c.plot("p", "y")),
        Case(
            "report with time and features",
            "p y w age day",
            lambda c: c.report("p", "y", time="day", features=["w", "age"]),
            f"report {FORECASTS} --time day --feature w --feature age -o out.html",
        ),
    ]


def recalibration():
    binary = f"recalibrate {FORECASTS} out.parquet --method"
    multiclass = f"recalibrate {MULTICLASS} out.parquet --method"
    of_classes = partial(recalibrated, forecast=CLASSES, outcome="label")
    return [
        Case(
            "isotonic recalibration",
            "p y",
            partial(recalibrated, method="isotonic"),
            f"{binary} isotonic",
            Peer("scikit-learn", isotonic, column("p")),
        ),
        Case(
            "logistic recalibration",
            "p y",
            partial(recalibrated, method="logistic"),
            f"{binary} logistic",
            logistic(logit),
        ),
        Case(
            "beta recalibration",
            "p y",
            partial(recalibrated, method="beta"),
            f"{binary} beta",
            logistic(lambda p: np.hstack([np.log(p), -np.log1p(-p)])),
        ),
        Case(
            "pooled logistic curves, text keys",
            "p y region",
            partial(recalibrated, method="logistic", by="region", pool=True),
            f"{binary} logistic --by region --pool",
            "copy",
        ),
        Case(
            "temperature scaling",
            "a b c label",
            partial(of_classes, method="temperature"),
            f"{multiclass} temperature",
            Peer("scikit-learn", temperature, column(*SHARES), tolerance=1e-4),
        ),
        Case("vector scaling", "a b c label", partial(of_classes, method="vector"), f"{multiclass} vector", "copy"),
    ]


def raking(fit, shift):
    shifted = pl.col("p").calib.logit_shift(shift.table["p"].item())
    two_margins = [calib.Margin({"p": 0.4}, by="region"), calib.Margin({"p": 0.4}, by="age")]
    return [
        Case("rake", "a b c", rake, RAKE, ipf()),
        Case(
            "rake, Float32, weights, text keys",
            "a b c w region",
            partial(rake, by="region", weight="w"),
            f"{RAKE} --by region --weight w",
            ipf("region", "w"),
            shape=in_float32,
        ),
        Case("rake, groups of 100 rows", "a b c g", partial(rake, by="g"), f"{RAKE} --by g", ipf("g")),
        Case("rake, two margins", "p region age", lambda c: c.rake(two_margins), TWO_MARGINS, "copy"),
        Case('keep_order="a"', "a b c", partial(rake, keep_order="a"), f"{RAKE} --keep-order a", "copy"),
        Case("keep_order=True", "a b c", partial(rake, keep_order=True), f"{RAKE} --keep-order", "copy"),
        Case(
            "exact posterior, groups of 100 rows",
            "p g",
            lambda c: c.exact_posterior({"p": 30}, by="g"),
            "exact-posterior in.parquet out.parquet --target p=30 --by g",
            "copy",
        ),
        Case(
            "unknown shares",
            "a b c",
            lambda c: c.apply(c.fit_shares(list(SHARES), prior=SHARES)),
            "shares in.parquet out.parquet --prior a=0.5 --prior b=0.3 --prior c=0.2",
            "copy",
        ),
        Case(
            "apply a rake",
            "a b c region",
            lambda c: c.apply(fit),
            "apply in.parquet out.parquet --fit fit.parquet",
            "copy",
        ),
        Case(
            "apply a rake, one probability",
            "p",
            lambda c: c.apply(shift),
            "apply in.parquet out.parquet --fit shift.parquet",
            "copy",
            lambda frame: frame.select(shifted),
        ),
        Case("count_skipped", "a b c region", lambda c: c.count_skipped(fit, unmatched="keep")),
        Case(
            "rank flips",
            "p a",
            lambda c: c.rank_flips("p", "a"),
            "rank-flips in.parquet --before p --after a -o out.parquet",
            Peer("SciPy", lambda f: (1 - kendalltau(*arrays(f, "pa")).statistic) / 2, column("flipped_share"), 1e-4),
        ),
    ]


def weighting(totals):
    def svy(frame):
        return references.svy_weights(frame.with_columns(one=1.0), totals)

    return [
        Case(
            "weights, two margins",
            "region age",
            lambda c: c.rake_weights(totals),
            WEIGHTS,
            Peer("svy", svy, column("calibrated_weight"), tolerance=1e-5),
        ),
        Case(
            "poststratify",
            "region",
            lambda c: c.poststratify(pl.DataFrame(list(totals["region"].items()), ["region", "total"], orient="row")),
            "weights in.parquet out.parquet --margins region.csv",
            "copy",
        ),
        Case(
            "trimmed weights",
            "region age w",
            lambda c: c.rake_weights(totals, weight="w", trim=(0.2, 5)),
            f"{WEIGHTS} --weight w --trim 0.2 5",
            "copy",
        ),
        Case(
            "estimate, 30 clusters",
            "p w age day",
            lambda c: c.estimate("p", by="age", weight="w", cluster="day"),
            "estimate in.parquet --value p --by age --weight w --cluster day -o out.parquet",
        ),
    ]


def cases(frame, folder):
    """All of them. The files that their commands need go into the folder."""
    totals = margins(frame)
    for name, levels in totals.items():
        pl.DataFrame({name: list(levels), "total": list(levels.values())}).write_csv(folder / f"{name}.csv")
        pl.DataFrame({name: list(levels), "p": 0.4}).write_csv(folder / f"{name}_p.csv")
    fit = frame.calib.fit_rake(SHARES, by="region")
    fit.write_parquet(folder / "fit.parquet")
    shift = frame.calib.fit_rake({"p": 0.4})
    shift.write_parquet(folder / "shift.parquet")
    return [*scoring(), *recalibration(), *raking(fit, shift), *weighting(totals)]
