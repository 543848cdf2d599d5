"""The report's second pass: sums by period and cluster, which serve both the timeline and the paired comparison."""

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from polars_calib.arrays import times
from polars_calib.errors import InputError
from polars_calib.frames import hidden, select
from polars_calib.inputs.columns import names_of
from polars_calib.keys import distinct
from polars_calib.reporting.classes import has_classes
from polars_calib.reporting.periods import Calendar, Periods
from polars_calib.scoring.binary import BinaryColumns, BinaryForecasts
from polars_calib.scoring.comparison import Comparison
from polars_calib.scoring.losses import Loss, loss_named
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.passes import GROUP, Grouped
from polars_calib.streaming.sources import Source
from polars_calib.streaming.summing import BUCKET, Contribution, Summing
from polars_calib.text import without_polars_context

_EVENT_PARTS = {"weight": "observed", "w2": "event_w2", "w2_forecast": "event_w2_forecast"}


@dataclass(frozen=True, kw_only=True)
class PeriodPass:
    """A *model* is a forecast column, or a whole multiclass forecast, whose rates are those of its top label.

    Each challenger has the comparison's two buckets. After those, each model has two: for its rows that were scored,
    and for those that were not.
    """

    source: Source
    scoring: Scoring
    calendar: Calendar | None
    baseline: int  # the model that the others are compared with

    @property
    def _models(self) -> int:
        return len(self.scoring.forecasts.models)

    @property
    def _has_classes(self) -> bool:
        return has_classes(self.scoring)

    @property
    def _loss(self) -> Loss:
        return loss_named(self.scoring.rule, sums_classes=self._has_classes)

    @property
    def _challengers(self) -> list[int]:
        return [model for model in range(self._models) if model != self.baseline]

    @cached_property
    def _comparison(self) -> Comparison:
        forecasts, confidence = self.scoring.forecasts, self.scoring.confidence
        assert confidence is not None
        columns = [column for model in [self.baseline, *self._challengers] for column in forecasts.models[model]]
        # Clusters are known by their place, so that their names can be any.
        cluster = [replace(key, name=hidden(f"cluster {place}")) for place, key in enumerate(self.scoring.cluster)]
        return Comparison(
            forecasts=replace(forecasts, columns=columns),
            by=[],
            cluster=cluster,
            loss=self._loss,
            confidence=confidence,
        )

    @cached_property
    def _binary_forecasts(self) -> BinaryForecasts:
        period = [] if self.calendar is None else [self.calendar.key]
        return BinaryForecasts.of(
            self.scoring.forecasts,
            [*period, *self._comparison.cluster],
            all_class_loss=self._loss if self._has_classes else None,
            also_top_label=self._has_classes and self.calendar is not None,
        )

    def _scored_columns(self, model: int) -> list[BinaryColumns]:
        """The first class of a multiclass forecast carries the loss of all."""
        forecaster = model * len(self.scoring.forecasts.models[0]) if self._has_classes else model
        return [binary for binary in self._binary_forecasts.binaries if binary.forecaster == forecaster]

    def _paired_contributions(self) -> list[Contribution]:
        return [
            self._comparison.contribution(self._binary_forecasts, theirs, ours, place)
            for place, model in enumerate(self._challengers)
            for theirs, ours in zip(self._scored_columns(self.baseline), self._scored_columns(model), strict=True)
        ]

    def _own_contribution(self, model: int, scored: BinaryColumns) -> Contribution:
        rated = scored
        if self._has_classes:
            rated = self._binary_forecasts.binaries[len(self.scoring.forecasts.columns) + model]
        rows = self._binary_forecasts.expressions(rated)
        loss = self._comparison.loss_of(self._binary_forecasts.expressions(scored))
        total_weight = rows.total_weight
        w2 = total_weight if rows.weight is None else rows.weight * total_weight
        terms = {
            "n": rows.trials,
            "weight": total_weight,
            "expected": times(rows.forecast, total_weight),
            "loss": times(loss, total_weight),
            "w2": w2,
            "w2_forecast": times(rows.forecast, w2),
            "w2_forecast_squared": times(rows.forecast**2, w2),
            "w2_loss": times(loss, w2),
            "w2_loss_squared": times(loss**2, w2),
        }
        event = pl.when(rows.forecast.is_not_null()).then(pl.col(rated.event).cast(pl.Int32))
        return Contribution(event.fill_null(2) + 2 * self._own_bucket(model), terms)

    def _own_bucket(self, model: int) -> int:
        return 2 * (len(self._challengers) + model)

    @cached_property
    def _summed(self) -> Grouped[pl.DataFrame]:
        contributions = self._paired_contributions()
        event_parts = {}
        if self.calendar is not None:
            models = range(self._models)
            contributions += [
                self._own_contribution(model, binary) for model in models for binary in self._scored_columns(model)
            ]
            event_parts = _EVENT_PARTS
        # The contributions of one pass must have the same terms.
        unused = {name: pl.lit(0.0, pl.Float64) for contribution in contributions for name in contribution.terms}
        alike = [
            Contribution(contribution.bin_number, unused | dict(contribution.terms)) for contribution in contributions
        ]
        summing = Summing(contributions=alike, buckets=self._own_bucket(self._models), event_parts=event_parts)
        try:
            return self.source.run_pass(summing.as_pass(self._binary_forecasts.selection))
        except InputError as error:
            message = without_polars_context(str(error))  # of a bad time
            if message == str(error):
                raise
            raise InputError(message) from None

    @cached_property
    def _with_clusters(self) -> pl.DataFrame:
        keys, sums = self._summed
        _, cluster = distinct(select(keys, names_of(self._comparison.cluster)))
        return sums.with_columns(cluster=cluster[sums[GROUP].to_numpy()])

    def differences(self) -> pl.DataFrame:
        """What `compare` gives, with each challenger's number as `model`."""
        paired = self._with_clusters.filter(pl.col(BUCKET) < self._own_bucket(0))
        units = paired.group_by("cluster", BUCKET).sum().drop("cluster").with_columns(pl.col(GROUP) * 0)
        return self._comparison.tested(units, groups=1).with_columns(model=pl.Series(self._challengers))

    @cached_property
    def periods(self) -> Periods:
        assert self.calendar is not None
        return self.calendar.periods(self._summed.keys.to_series())

    def by_period(self, model: int) -> pl.DataFrame:
        """A model's sums for each `period` and `cluster`. Rows without a time have the period -1."""
        own = self._with_clusters.filter(pl.col(BUCKET) == self._own_bucket(model), pl.col("weight") > 0)
        dated = own.with_columns(period=self.periods.of_group[own[GROUP].to_numpy()]).drop(GROUP, BUCKET)
        return dated.group_by("period", "cluster").sum().sort("period", "cluster")
