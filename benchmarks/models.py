"""A classifier's output in one column, beside the same classes as columns and beside the usual tools."""

from functools import partial

import numpy as np
import polars as pl
from scipy.special import softmax
from sklearn.calibration import _TemperatureScaling

import polars_calib as calib
from benchmarks.timing import best, header, ms, row, same


def model(rows, classes):
    """Probabilities that are too sharp, and the outcomes."""
    rng = np.random.default_rng(12)
    logits = rng.normal(0, 1.5, (rows, classes))
    return softmax(1.5 * logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def beside_columns(job, rows, classes):
    p, y = model(rows, classes)
    names = [str(place) for place in range(classes)]
    columns = pl.DataFrame(p, schema=names, orient="row").with_columns(y=y)
    targets = dict.fromkeys(names, 1 / classes)
    jobs = {
        "score": lambda calib, forecast, _: calib.score(forecast, "y").lazy().collect()["brier"],
        "rake": lambda calib, _, classes: calib.rake(targets, classes=classes).lazy().collect().drop("y"),
        "temperature": lambda calib, forecast, _: calib.fit_recalibration(forecast, "y", method="temperature").table,
    }
    theirs = partial(jobs[job], columns.calib, dict(enumerate(names)), None)
    return pl.DataFrame({"p": p, "y": y}), lambda calib: jobs[job](calib, "p", "p"), "as columns", theirs


def shares(rows):
    rng, prior = np.random.default_rng(13), np.array([0.3, 0.25, 0.2, 0.15, 0.1])
    x = rng.normal(1.5 * rng.choice(5, rows, p=prior[::-1]))
    p = softmax(np.log(prior) - (x[:, None] - 1.5 * np.arange(5)) ** 2 / 2, axis=1)

    def em():
        """Two matrix-vector products a step, until no share changes by more than 1e-9 of itself."""
        found = prior
        while True:
            change = (1 / (p @ (found / prior))) @ p / prior / rows
            found = found * change
            if np.abs(change - 1).max() <= 1e-9:
                return found

    frame = pl.DataFrame(p, schema=list("abcde"), orient="row")
    priors = dict(zip(frame.columns, prior, strict=True))
    return frame, lambda calib: calib.fit_shares(frame.columns, prior=priors).shares()["after"], "EM in NumPy", em


def temperature(rows):
    p, y = model(rows, 10)

    def ours(calib):
        return calib.fit_recalibration("p", "y", method="temperature").table["temperature"]

    return pl.DataFrame({"p": p, "y": y}), ours, "scikit-learn", lambda: 1 / _TemperatureScaling().fit(p, y).beta_


def top_label(rows):
    p, y = model(rows, 1000)

    def numpy():
        top, right = p.max(axis=1), p.argmax(axis=1) == y
        return np.abs(np.bincount(np.minimum(top * 15, 14).astype(int), top - right)).sum() / rows

    def ours(namespace):
        return namespace.score("p", "y", top_label=True, buckets=calib.Uniform(15)).lazy().collect()["ece"]

    return pl.DataFrame({"p": p, "y": y}), ours, "NumPy", numpy


CASES = {
    "score 1,000 rows, Array of 10": partial(beside_columns, "score", 1000, 10),
    "score 5M rows, Array of 3": partial(beside_columns, "score", 5_000_000, 3),
    "score 1M rows, Array of 10": partial(beside_columns, "score", 1_000_000, 10),
    "rake 5M rows, Array of 3": partial(beside_columns, "rake", 5_000_000, 3),
    "rake 1M rows, Array of 10": partial(beside_columns, "rake", 1_000_000, 10),
    "temperature, 1M rows, Array of 10": partial(beside_columns, "temperature", 1_000_000, 10),
    "temperature, 1,000 rows, 10 classes": partial(temperature, 1000),
    "temperature, 1M rows, 10 classes": partial(temperature, 1_000_000),
    "shares, 1,000 rows, 5 classes": partial(shares, 1000),
    "shares, 2M rows, 5 classes": partial(shares, 2_000_000),
    "top-label ECE, 50,000 rows, 1,000 classes": partial(top_label, 50_000),
}


def numbers(result):
    """Arrays and plain columns alike."""
    if isinstance(result, pl.DataFrame) and result.width == 1:
        return result.to_series().to_numpy().ravel()
    return np.asarray(result).ravel()


def run(folder, only):
    header("work", "DataFrame, ms", "LazyFrame, ms", "beside", "its ms", "DataFrame is faster by")
    for name in (name for name in CASES if only in name):
        frame, ours, peer, theirs = CASES[name]()
        frame.write_parquet(folder / "rows.parquet")
        seconds, result = best(partial(ours, frame.calib), budget=0.7)
        lazy, _ = best(partial(ours, pl.scan_parquet(folder / "rows.parquet").calib), budget=0.5)
        of_peer, expected = best(theirs, budget=0.7)
        same(numbers(result), numbers(expected), 1e-4)
        row(name, ms(seconds), ms(lazy), peer, ms(of_peer), f"{of_peer / seconds:.2f}x")
