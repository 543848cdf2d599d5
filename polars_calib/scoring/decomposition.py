"""Splits a score into calibration, classification and what bucketing hides, as expressions on the bucket sums."""

from dataclasses import dataclass

import polars as pl

from polars_calib.scoring.losses import Loss
from polars_calib.streaming.passes import GROUP

ROUNDING = 1e-12  # a remainder this small, relative to the score, is the rounding of the sums
PARTS = ["calibration", "classification", "within_bucket", "uncertainty", "resolution", "skill"]
INDICES = ["calibration_index", "classification_index"]
_MOST_FORECASTERS = 1 << 30


def score_columns(loss: Loss) -> list[str]:
    return ["n", "n_missing", "base_rate", "mean_forecast", loss.column, *INDICES, *PARTS, "ece"]


def rate(weighted_sum: pl.Expr, weight: pl.Expr) -> pl.Expr:
    """A weighted mean of probabilities, or 0 without weight."""
    return pl.when(weight > 0).then((weighted_sum / weight).clip(upper_bound=1)).otherwise(0.0)


def calibration_index(loss: Loss, weight: pl.Expr, forecast: pl.Expr, observed: pl.Expr) -> pl.Expr:
    """One bucket's part. For the Brier score it is (p n - x)^2 / n."""
    return weight * loss.divergence(forecast, observed)


def classification_index(loss: Loss, weight: pl.Expr, observed: pl.Expr) -> pl.Expr:
    """One bucket's part. For the Brier score it is x (n - x) / n."""
    return weight * loss.entropy(observed)


@dataclass(frozen=True, kw_only=True)
class Decomposition:
    loss: Loss
    recalibrates: bool  # whether calibration is the whole gain from forecasting each bucket's observed rate
    classes: int  # how many forecasters are the classes of one forecast, or 0; one after them is their top label

    @property
    def sums_classes(self) -> bool:
        return self.classes > 0

    def with_indices(self, bucket_sums: pl.LazyFrame) -> pl.LazyFrame:
        """The bucket sums with their rates and their parts of both indices."""
        weight, forecast, observed = pl.col("weight"), pl.col("mean_forecast"), pl.col("observed")
        classification = classification_index(self.loss, weight, observed)
        gain = pl.col("loss_sum") - classification
        calibration = calibration_index(self.loss, weight, forecast, observed)
        if self.recalibrates:
            calibration = gain
        elif not self.loss.bounded:
            # A mean that rounds to 1 can look like a certain forecast that failed, though no row was one.
            calibration = pl.when(calibration.is_infinite()).then(gain).otherwise(calibration)
        rates = bucket_sums.with_columns(
            mean_forecast=rate(pl.col("forecast_sum"), weight), observed=rate(pl.col("event_weight"), weight)
        )
        return rates.with_columns(calibration_index=calibration, classification_index=classification)

    def scores(self, buckets: pl.LazyFrame) -> pl.LazyFrame:
        """`group`, `forecaster` and the score columns, in that order of rows."""
        means = self._means(buckets)
        if self.sums_classes:
            means = self._sum_of_classes(means)
        score, uncertainty = pl.col(self.loss.column), pl.col("uncertainty")
        calibration, classification = pl.col("calibration"), pl.col("classification")
        remainder = score - calibration - classification
        negligible = calibration.is_infinite() | (remainder.abs() < ROUNDING * score) | (score == 0)
        parts = means.with_columns(
            pl.col("n", "n_missing").cast(pl.Int64),
            pl.col("calibration_index").clip(0),
            calibration=pl.col("calibration_index").clip(0) / pl.col("weight"),
            classification=pl.col("classification_index") / pl.col("weight"),
        )
        scores = parts.with_columns(
            within_bucket=pl.when(negligible).then(0.0).otherwise(remainder),
            resolution=(uncertainty - classification).clip(0),
            skill=pl.when(uncertainty > 0).then(1 - score / uncertainty),
        )
        return scores.select(GROUP, "forecaster", *score_columns(self.loss)).sort(GROUP, "forecaster")

    def _means(self, buckets: pl.LazyFrame) -> pl.LazyFrame:
        """For each forecaster in each group. Without weight, the means are null."""
        both = pl.col(GROUP).cast(pl.Int64) * _MOST_FORECASTERS + pl.col("forecaster")  # twice as fast as two keys
        sums = buckets.group_by(both=both).agg(
            pl.col("n", "n_missing", "weight", "event_weight", "forecast_sum", "loss_sum", *INDICES).sum(),
            gap=(pl.col("forecast_sum") - pl.col("event_weight")).abs().sum(),
        )
        sums = sums.with_columns(
            (pl.col("both") // _MOST_FORECASTERS).alias(GROUP), forecaster=pl.col("both") % _MOST_FORECASTERS
        )
        weight = pl.col("weight")
        base_rate = (pl.col("event_weight") / weight).clip(upper_bound=1)
        return sums.with_columns(pl.when(weight > 0).then(weight)).with_columns(
            (pl.col("loss_sum") / weight).alias(self.loss.column),
            base_rate=base_rate,
            mean_forecast=pl.col("forecast_sum") / weight,
            uncertainty=self.loss.entropy(base_rate),
            ece=pl.col("gap") / weight,
        )

    def _sum_of_classes(self, means: pl.LazyFrame) -> pl.LazyFrame:
        """The `ece` is the top label's, or null if that was not counted."""
        is_class = pl.col("forecaster") < self.classes
        summed_means = [self.loss.column, "uncertainty"]
        sums = means.group_by(GROUP).agg(
            pl.col("forecaster", "n", "n_missing", "weight").min(),
            pl.col(*INDICES, *summed_means).filter(is_class).sum(),
            pl.col("ece").filter(~is_class).first(),
        )
        return sums.with_columns(
            pl.when(pl.col("weight") > 0).then(pl.col(summed_means)),
            base_rate=pl.lit(None, pl.Float64),
            mean_forecast=pl.lit(None, pl.Float64),
        )
