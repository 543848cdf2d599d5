"""The `score` and `buckets` tables."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, run_starts
from polars_calib.execution.groups import sort_order, table
from polars_calib.inputs.columns import Names, Schema, key_names, require_between
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.scoring.counting import Counted, Counting
from polars_calib.scoring.decomposition import Decomposition, score_columns, scores
from polars_calib.scoring.losses import Loss, loss_named
from polars_calib.scoring.schemes import OrderedScheme, Scheme, require_scheme
from polars_calib.scoring.terms import Terms
from polars_calib.scoring.uncertainty import effective_size, intervals, normal_quantile, uncertainty_columns, wilson

FORMAT = 1
COUNTS = ("n", "n_missing", "events", "group_n")
RATES = ["lower", "upper", "n", "events", "mean_forecast", "observed", "calibration_index", "classification_index"]
STORED_SUMS = {"weight": "w", "event_weight": "wy", "forecast_sum": "wp"}
LOSS_SUMS = {"brier": "brier_sum", "log": "log_loss_sum"}  # named by rule, so that a lazy rollup knows its columns


@dataclass(frozen=True)
class Layout:
    """How a bucket table was made. Each of its rows carries this, so that it survives any file format."""

    buckets: str
    rule: str
    weighted: bool
    classes: Sequence[str] | None  # the columns of a multiclass forecast that is scored as one
    format: int = FORMAT


def result_schema(keys: Schema, columns: Sequence[str]) -> dict[str, pl.DataType]:
    text = ("forecast", "layout", "column")
    return {**keys, **{n: pl.Int64() if n in COUNTS else pl.String() if n in text else pl.Float64() for n in columns}}


def by_forecaster(keys: pl.DataFrame, results: dict[str, Sums], columns: Sequence[str], label: str) -> pl.DataFrame:
    """One row for each group and name, sorted by the keys and then in the order of the names."""
    order, found = sort_order(keys), list(results.values())
    names = pl.Series(list(results), dtype=pl.String).gather(np.tile(np.arange(len(found)), len(order)))
    values = {name: np.column_stack([result[name][order] for result in found]).ravel() for name in columns}
    return table(keys, np.repeat(order, len(found)), {label: names, **values})


def score_table(
    keys: pl.DataFrame,
    parts: dict[str, Decomposition],
    joint: bool,
    confidence: float | None = None,
    present: list[Array] | None = None,
) -> pl.DataFrame:
    """`present` says, for each forecaster, which groups get a row; by default all do."""
    forecasters = {"+".join(parts): list(parts.values())} if joint else {name: [part] for name, part in parts.items()}
    results = {name: scores(classes) for name, classes in forecasters.items()}
    first = next(iter(parts.values()))
    if confidence is not None:
        for name, classes in forecasters.items():
            results[name] |= intervals(classes, results[name], confidence, fitted=first.recalibrates)
    found = by_forecaster(keys, results, _score_names(first.loss, confidence), "forecast")
    return found if present is None else found.filter(np.column_stack(present)[sort_order(keys)].ravel())


def _score_names(loss: Loss, confidence: float | None) -> list[str]:
    return score_columns(loss) + ([] if confidence is None else uncertainty_columns(loss))


class Scoring:
    """A checked request for scores or bucket tables."""

    def __init__(
        self,
        schema: Schema,
        forecasts: Forecasts,
        by: Names | None,
        buckets: Scheme,
        rule: str,
        per_class: bool,
        confidence: float | None,
    ) -> None:
        require_scheme(buckets)
        if confidence is not None:
            require_between(confidence, "confidence", 0.01, 1 - 1e-12)
        joint = forecasts.labels is not None and not per_class
        self.confidence, self.loss = confidence, loss_named(rule, joint=joint)
        self.layout = Layout(repr(buckets), rule, forecasts.weight is not None, forecasts.columns if joint else None)
        self._stored = STORED_SUMS | {LOSS_SUMS[rule]: "wl"}
        terms = Terms(self.loss, confidence is not None)
        self.counting = Counting(schema, forecasts.check(schema), key_names(schema, by), buckets, terms, joint)

    def score_schema(self) -> Schema:
        return self._schema(["forecast", *_score_names(self.loss, self.confidence)])

    def bucket_schema(self) -> Schema:
        ends = [] if self.confidence is None else ["observed_lower", "observed_upper"]
        return self._schema(["forecast", *RATES, *ends, *self._stored, "n_missing", "group_n", "layout"])

    def _schema(self, columns: list[str]) -> Schema:
        schema = self.counting.schema
        return result_schema({name: schema[name] for name in key_names(schema, self.counting.by, columns)}, columns)

    def parts(self, counted: Counted) -> dict[str, Decomposition]:
        scheme = self.counting.scheme
        recalibrates = isinstance(scheme, OrderedScheme) and scheme.recalibrates
        found = zip(self.counting.forecasts.columns, counted.cells, counted.missing, strict=True)
        return {name: Decomposition(cells, missing, self.loss, recalibrates) for name, cells, missing in found}

    def scores(self, counted: Counted) -> pl.DataFrame:
        return score_table(counted.keys, self.parts(counted), self.counting.joint, self.confidence)

    def buckets(self, counted: Counted) -> pl.DataFrame:
        parts = self.parts(counted)
        found = [self._bucket_rows(part, self.counting.schema[name]) for name, part in parts.items()]
        columns: dict[str, Any] = {name: np.concatenate([rows[name] for rows in found]) for name in found[0]}
        forecaster = np.repeat(np.arange(len(found)), [len(rows["n"]) for rows in found])
        order = np.argsort(np.argsort(sort_order(counted.keys))[columns["group"]], kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
        columns |= {name: columns[name].astype(np.int64) for name in COUNTS}
        columns["forecast"] = pl.Series(list(parts)).gather(forecaster[order])
        columns["layout"] = pl.repeat(json.dumps(asdict(self.layout)), len(order), eager=True)
        names = [name for name in self.bucket_schema() if name not in self.counting.by]
        return table(counted.keys, columns["group"], {name: columns[name] for name in names})

    def _bucket_rows(self, part: Decomposition, dtype: pl.DataType) -> Sums:
        cells, sums = part.cells, part.cells.sums
        rows = {
            "group": cells.group,
            "lower": cells.lower,
            "upper": cells.upper,
            "n": sums["n"],
            "events": sums["events"],
        }
        rows |= part.buckets | {name: sums[term] for name, term in self._stored.items()}
        rows |= {name: np.where(sums["w"] > 0, rows[name], np.nan) for name in ("mean_forecast", "observed")}
        if isinstance(self.counting.scheme, OrderedScheme) and dtype in (pl.Float32, pl.Float16):
            for end in ("lower", "upper"):  # as they were written, not as widened
                rows[end] = pl.Series(rows[end]).cast(dtype).cast(pl.String).cast(pl.Float64).to_numpy()
        if self.confidence is not None:
            size = effective_size(sums["w"], sums["ww"])
            rows["observed_lower"], rows["observed_upper"] = wilson(
                rows["observed"], size, normal_quantile(self.confidence)
            )
        group_n = part.total(sums["n"])
        rows["group_n"], rows["n_missing"] = group_n[cells.group], np.zeros(len(cells.group))
        first = run_starts(cells.group)
        rows["n_missing"][first] = part.missing[cells.group[first]]
        return _with_unscored(rows, np.flatnonzero((group_n == 0) & (part.missing > 0)), part.missing)


def _with_unscored(rows: Sums, groups: Array, missing: Array) -> Sums:
    """Add a row without a bucket for each group whose rows were all left out, so that `rollup` counts them."""
    if not len(groups):
        return rows
    zeros = [*COUNTS, *STORED_SUMS, *LOSS_SUMS.values(), "calibration_index", "classification_index"]
    extra = {name: np.full(len(groups), 0 if name in zeros else np.nan) for name in rows}
    extra |= {"group": groups, "n_missing": missing[groups]}
    return {name: np.concatenate([values, extra[name]]) for name, values in rows.items()}
