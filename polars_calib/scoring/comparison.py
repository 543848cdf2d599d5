"""Paired differences between forecasters and a baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.special import stdtr

from polars_calib.arrays import every_pair, times
from polars_calib.errors import InputError
from polars_calib.frames import Schema, collect, floats, indicator, select
from polars_calib.inputs.columns import Column, IntoColumn, find_column, find_columns, names_of
from polars_calib.inputs.forecasts import Forecast, Forecasts
from polars_calib.inputs.models import Models, find_models
from polars_calib.inputs.options import require_confidence
from polars_calib.intervals import LARGEST_POWER, t_quantile
from polars_calib.keys import distinct
from polars_calib.scoring.binary import BinaryColumns, BinaryForecasts
from polars_calib.scoring.clusters import cluster_keys
from polars_calib.scoring.losses import Loss, zero_unless
from polars_calib.scoring.positive import require_known_positive
from polars_calib.scoring.scores import forecaster_name, result_schema
from polars_calib.scoring.terms import Observations
from polars_calib.streaming.passes import GROUP, Grouped, with_keys
from polars_calib.streaming.sources import Source
from polars_calib.streaming.summing import BUCKET, Contribution, Summing

NO_VARIANCE = 1e-7  # a standard deviation this small, relative to the difference, is the rounding of the sums
LEAST_TESTED_WEIGHT = LARGEST_POWER**-0.5  # the squares of smaller weights lose their digits


def baseline_first(
    schema: Schema, forecasts: Forecast, baseline: Forecast, outcome: IntoColumn
) -> Models | list[Column]:
    """The baseline and then its challengers. The list may name the baseline too, as a selector would."""
    outcomes = find_column(schema, outcome, "outcome")
    first = find_models(schema, [baseline], outcomes)
    listed = find_models(schema, forecasts, outcomes)
    if first is None and listed is None:
        single = find_column(schema, baseline, "baseline")  # type: ignore[arg-type]
        named = find_columns(schema, forecasts, "forecasts")  # type: ignore[arg-type]
        return [single, *_require_some([column for column in named if not column.same_as(single)])]
    if first is None or listed is None or set(first.labels) != set(listed.labels):
        raise InputError(
            "`compare` needs a list of forecast columns, or multiclass forecasts with the baseline's labels."
        )
    own = dict(zip(first.labels, first.columns, strict=True))
    columns = [own[label] for label in listed.labels]
    challengers = [column for column in listed.columns if column.name not in names_of(columns)]
    if len(challengers) % len(columns):
        raise InputError("Two multiclass forecasts that are compared must share no column.")
    return Models(listed.labels, [*columns, *_require_some(challengers)])


def _require_some(challengers: list[Column]) -> list[Column]:
    if not challengers:
        raise InputError("`compare` needs a list of forecast columns, with one or more besides the baseline.")
    return challengers


@dataclass(frozen=True, kw_only=True)
class Comparison:
    forecasts: Forecasts  # the baseline is the first
    by: list[Column]
    cluster: list[Column]
    loss: Loss
    confidence: float

    def __post_init__(self) -> None:
        require_confidence(self.confidence)

    @property
    def _columns(self) -> list[str]:
        scores = [self.loss.column, f"baseline_{self.loss.column}"]
        return ["forecast", "n", "n_missing", *scores, "difference", "lower", "upper", "p_value"]

    def run(self, source: Source) -> Any:
        clusters = cluster_keys(self.cluster)
        binary_forecasts = BinaryForecasts.of(self.forecasts, [*self.by, *clusters], all_class_loss=self.loss)
        baseline, *challengers = binary_forecasts.binaries[:: len(self.forecasts.models[0])]
        contributions = [
            self.contribution(binary_forecasts, baseline, binary, place) for place, binary in enumerate(challengers)
        ]
        summing = Summing(contributions=contributions, buckets=2 * len(contributions), event_parts={"n": "events"})
        schema = result_schema(self.by, self._columns)
        return source.summary(summing.as_pass(binary_forecasts.selection), self._finish, schema)

    def contribution(
        self, binary_forecasts: BinaryForecasts, of_baseline: BinaryColumns, of_challenger: BinaryColumns, place: int
    ) -> Contribution:
        """Each challenger has a bucket for the rows that it shares with the baseline, and one for the others."""
        baseline = binary_forecasts.expressions(of_baseline)
        challenger = binary_forecasts.expressions(of_challenger)
        weight, total_weight = baseline.weight, baseline.total_weight
        ours = self.loss_of(challenger)
        theirs = self.loss_of(baseline)
        difference = times(ours - theirs, total_weight)
        terms = {
            "n": baseline.trials,
            "loss": times(ours, total_weight),
            "baseline_loss": times(theirs, total_weight),
            "difference": difference,
        }
        if weight is not None:
            terms["weight"] = total_weight
        if not self.cluster:
            terms["difference_squared"] = times(difference * (ours - theirs), weight)
            if weight is not None:
                terms["units"] = times(indicator(weight > 0), baseline.trials)
                terms["weight_squared"] = weight * total_weight
                terms["weight_difference"] = weight * difference
        shared = challenger.forecast.is_not_null() & challenger.outcome.is_not_null() & baseline.forecast.is_not_null()
        event = pl.when(shared).then(pl.col(of_baseline.event).cast(pl.Int32))
        return Contribution(event.fill_null(2) + 4 * place, terms)

    def loss_of(self, rows: Observations) -> pl.Expr:
        loss = self.loss.of(rows.forecast, rows.outcome) if rows.all_class_loss is None else rows.all_class_loss
        if rows.total_weight is None or self.loss.bounded:
            return loss
        return zero_unless(rows.total_weight > 0, loss)

    def _finish(self, source: Source, summed: Grouped[pl.DataFrame]) -> pl.DataFrame:
        if not summed.result["events"].sum():
            require_known_positive(source, self.forecasts)
        keys, group = distinct(select(summed.keys, names_of(self.by)))
        units = summed.result.with_columns(pl.Series(GROUP, group[summed.result[GROUP].to_numpy()]))
        return with_keys(keys, self.tested(units, keys.height))

    def tested(self, units: pl.DataFrame, groups: int) -> pl.DataFrame:
        """The result with group numbers for keys, from the sums of the contributions in each cluster."""
        differences = collect(self._differences(units.lazy(), groups), units.height)
        return self._tested(differences).select(GROUP, *self._columns)

    def _differences(self, sums: pl.LazyFrame, groups: int) -> pl.LazyFrame:
        """Each challenger's mean difference and its standard error. A cluster counts as one observation."""
        challengers = self.forecasts.model_names[1:]
        group, place = every_pair(groups, len(challengers))
        everyone = pl.LazyFrame({GROUP: group, BUCKET: 2 * place + 1})
        shared = pl.col(BUCKET) % 2 == 0
        buckets = pl.concat([sums, everyone], how="diagonal").select(
            GROUP,
            pl.when(shared).then(pl.exclude(GROUP, BUCKET)).otherwise(0.0),
            forecaster=pl.col(BUCKET) // 2,
            n_missing=pl.when(~shared).then("n"),
        )
        totals = self._with_squares(buckets).group_by(GROUP, "forecaster").sum().sort(GROUP, "forecaster")
        weight = pl.when(pl.col("weight") > 0).then("weight")
        units = pl.col("units")
        mean = pl.col("difference") / weight
        has_variance = (units > 1) & (weight > LEAST_TESTED_WEIGHT)
        return totals.select(
            GROUP,
            forecaster_name(challengers),
            pl.col("n", "n_missing").cast(pl.Int64),
            (pl.col("loss") / weight).alias(self.loss.column),
            (pl.col("baseline_loss") / weight).alias(f"baseline_{self.loss.column}"),
            units,
            difference=mean.fill_nan(None),
            error=pl.when(has_variance).then((self._squares(mean) * units / (units - 1)).sqrt() / weight),
        )

    def _with_squares(self, buckets: pl.LazyFrame) -> pl.LazyFrame:
        """The buckets with all that `_squares` needs."""
        if self.forecasts.weight is None:
            buckets = buckets.with_columns(weight="n")
        weight, difference = pl.col("weight"), pl.col("difference")
        if self.cluster:
            mean = (difference.sum() / weight.sum()).over(GROUP, "forecaster")
            return buckets.with_columns(units=indicator(weight > 0), squares=(difference - mean * weight) ** 2)
        if self.forecasts.weight is None:
            return buckets.with_columns(units="n", weight_squared="n", weight_difference=difference)
        return buckets

    def _squares(self, mean: pl.Expr) -> pl.Expr:
        """The sum over the observations of (weighted difference - mean * weight)^2."""
        if self.cluster:
            return pl.col("squares")
        cross = 2 * mean * pl.col("weight_difference")
        return (pl.col("difference_squared") - cross + mean**2 * pl.col("weight_squared")).clip(0)

    @np.errstate(all="ignore")
    def _tested(self, differences: pl.DataFrame) -> pl.DataFrame:
        """Add the paired t test. Polars has no t distribution."""
        difference, error, units = (floats(differences[name]) for name in ("difference", "error", "units"))
        # Rows that all differ by the same amount show no variance, but are no proof that there is none.
        varies = error > NO_VARIANCE * np.abs(difference) / np.sqrt(units)
        overflowed = np.isinf(error)  # as the squares of huge weights do
        error = np.where((varies | (difference == 0)) & ~overflowed, error, np.nan)
        half = t_quantile(self.confidence, units - 1) * error
        statistic = np.where((difference == 0) & (error == 0), 0, np.abs(difference) / error)
        results = {"lower": difference - half, "upper": difference + half, "p_value": 2 * stdtr(units - 1, -statistic)}
        return differences.hstack([pl.Series(name, values, nan_to_null=True) for name, values in results.items()])
