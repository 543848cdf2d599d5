"""Whether each forecaster in each group is miscalibrated, and how."""

from typing import Any

import numpy as np
import polars as pl
lazy from scipy.stats import false_discovery_control

from polars_calib.arrays import Array
from polars_calib.keys import sort_ranks
from polars_calib.reporting.evidence import Evidence, GroupedSums
from polars_calib.reporting.wording import short_name
from polars_calib.streaming.passes import GROUP

STRICTNESS = 10  # the far tail of the calibration term is heavier than its interval assumes


def verdicts(evidence: Evidence, counted: GroupedSums, alpha: float) -> pl.DataFrame:
    """The scores with group and forecaster numbers, and each row's verdict."""
    scoring = evidence.scoring
    keys = counted.keys
    scores = evidence.scores(counted)
    forecasters = len(scoring.forecasts.models) if scoring.sums_classes else len(scoring.forecasts.names)
    faults: Any = "miscalibrated"
    if not scoring.sums_classes:
        test = evidence.test(counted)
        by_level = np.where(test.level > 0, "too low", "too high")
        by_slope = np.where(test.slope < 0, "overconfident", "underconfident")
        faults = np.where(np.abs(test.slope) >= np.abs(test.level), by_slope, by_level)
    adjusted = _adjusted(scores["calibration_p_value"].to_numpy())
    renamed = scores.rename({scoring.loss.column + end: "score" + end for end in ("", "_lower", "_upper")})
    judged = renamed.with_columns(
        forecast=pl.Series([short_name(name) for name in scores["forecast"]], dtype=pl.String),
        forecaster=pl.int_range(pl.len()) % forecasters,
        adjusted=pl.Series(adjusted, nan_to_null=True),
        by_test=adjusted < alpha,
        evident=(adjusted < alpha) | _miscalibrated_in_any_shape(evidence, counted, alpha),
        fault=np.where(adjusted < alpha, faults, "miscalibrated"),
    )
    return _with_calibration_split(judged)[np.argsort(sort_ranks(keys)[scores[GROUP].to_numpy()], kind="stable")]


def _with_calibration_split(judged: pl.DataFrame) -> pl.DataFrame:
    """Split the calibration term into what recalibration can remove, noise, and what cannot be told apart."""
    calibration, debiased = pl.col("calibration"), pl.col("calibration_debiased")
    split = judged.with_columns(
        removable=pl.when("evident").then(debiased.clip(0)).fill_null(0.0),
        unsplit=pl.when(pl.col("evident") & debiased.is_null()).then(calibration).otherwise(0.0),
    )
    return split.with_columns(noise=calibration - pl.col("removable") - pl.col("unsplit"))


def _miscalibrated_in_any_shape(evidence: Evidence, counted: GroupedSums, alpha: float) -> Array:
    """The test sees only a bias or a wrong slope. This sees any fault, if it stands out among so many rows."""
    tests = counted.keys.height * len(evidence.scoring.forecasts.names)
    scores = evidence.scores(counted, confidence=1 - alpha / STRICTNESS / max(tests, 1))
    return scores["calibration_lower"].to_numpy() > 0


def _adjusted(p_values: Array) -> Array:
    """P-values that hold the expected share of false alarms, among all alarms, to the level."""
    adjusted = p_values.copy()
    tested = np.isfinite(p_values)
    adjusted[tested] = false_discovery_control(p_values[tested])
    return adjusted
