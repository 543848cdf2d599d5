"""Splits a score into calibration, classification and what bucketing hides."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, Sums, divide, sum_by
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.terms import Cells


def score_columns(loss: Loss) -> list[str]:
    indices = ["calibration_index", "classification_index"]
    parts = ["calibration", "classification", "within_bucket", "uncertainty", "resolution", "skill", "ece"]
    return ["n", "n_missing", "base_rate", "mean_forecast", loss.column, *indices, *parts]


@dataclass(frozen=True)
class Decomposition:
    """One forecaster's buckets, and their totals in each group."""

    cells: Cells
    missing: Array
    loss: Loss
    recalibrates: bool

    def total(self, values: Array) -> Array:
        return sum_by(self.cells.group, values, len(self.missing))

    @cached_property
    def weight(self) -> Array:
        return self.total(self.cells.sums["w"])

    @cached_property
    def buckets(self) -> Sums:
        """Each bucket's rates and its part of both indices. All are 0 where it has no weight."""
        sums = self.cells.sums
        weight = sums["w"]
        forecast, observed = (np.minimum(divide(sums[name], weight, 0), 1) for name in ("wp", "wy"))
        classification = weight * self.loss.entropy(observed)
        calibration = sums["wl"] - classification
        if not self.recalibrates:
            divergence = weight * self.loss.divergence(forecast, observed)
            # A mean that rounds to 1 can look like a certain forecast that failed, though no row was one.
            calibration = (
                np.where(np.isinf(divergence), calibration, divergence) if np.isinf(divergence.sum()) else divergence
            )
        rates = {"mean_forecast": forecast, "observed": observed}
        return rates | {"calibration_index": calibration, "classification_index": classification}

    @cached_property
    def additive(self) -> Sums:
        """For each group, the columns that add up over the classes of a multiclass forecast."""
        sums, weight = self.cells.sums, self.weight
        indices = {name: self.total(self.buckets[name]) for name in ("calibration_index", "classification_index")}
        base_rate = np.minimum(divide(self.total(sums["wy"]), weight), 1)
        return indices | {
            "base_rate": base_rate,
            "mean_forecast": divide(self.total(sums["wp"]), weight),
            self.loss.column: divide(self.total(sums["wl"]), weight),
            "uncertainty": self.loss.entropy(base_rate),
            "ece": divide(self.total(np.abs(sums["wp"] - sums["wy"])), weight),
        }


def scores(parts: list[Decomposition]) -> Sums:
    """The score columns of one forecaster, or of one multiclass forecast given all its classes."""
    first = parts[0]
    found = {name: np.sum([part.additive[name] for part in parts], axis=0) for name in first.additive}
    if len(parts) > 1:
        found["base_rate"] = found["mean_forecast"] = np.full(len(first.weight), np.nan)
    found["calibration_index"] = np.maximum(found["calibration_index"], 0)
    score, uncertainty = found[first.loss.column], found["uncertainty"]
    calibration, classification = (
        divide(found[f"{name}_index"], first.weight) for name in ("calibration", "classification")
    )
    with np.errstate(invalid="ignore"):
        hidden = score - calibration - classification
        noise = np.isinf(calibration) | (np.abs(hidden) < 1e-12 * score) | (score == 0)
    return found | {
        "n": first.total(first.cells.sums["n"]).astype(np.int64),
        "n_missing": first.missing.astype(np.int64),
        "calibration": calibration,
        "classification": classification,
        "within_bucket": np.where(noise, 0.0, hidden),
        "resolution": np.maximum(uncertainty - classification, 0),
        "skill": 1 - divide(score, uncertainty),
    }
