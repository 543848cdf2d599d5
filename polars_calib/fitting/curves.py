"""Recalibration curves: their form, and how a fitted one is applied."""

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts
from polars_calib.execution.groups import Groups
from polars_calib.execution.totals import Totals
from polars_calib.execution.transforms import Transform
from polars_calib.fitting.fit import Fit
from polars_calib.fitting.matching import Matcher
from polars_calib.inputs import guards, rules
from polars_calib.inputs.columns import Schema, output_names, require_numbers, select

EDGE = 1e-15  # how far inside (0, 1) a certain forecast is taken to be, so that its logarithm is finite
PARAMETERS = {
    "isotonic": ["forecast", "calibrated"],
    "logistic": ["intercept", "slope"],
    "beta": ["intercept", "a", "b"],
    "temperature": ["temperature"],
}


def features(method: str, p: Array) -> Array:
    """What the curve is linear in, for forecasts of columns by rows."""
    if method == "temperature":
        with np.errstate(divide="ignore"):
            return np.log(p / p.max(axis=0))
    yes, no = np.maximum(p, EDGE), np.maximum(1 - p, EDGE)
    return np.log(yes / no) if method == "logistic" else np.concatenate([np.log(yes), -np.log(no)])


def logistic(coefficients: Array, x: Array) -> Array:
    """The probability whose log odds are the first coefficient plus the others times the features."""
    z = -coefficients[0] - coefficients[1] * x[0]
    for coefficient, feature in zip(coefficients[2:], x[1:], strict=True):
        z -= coefficient * feature
    np.exp(np.minimum(z, 700, out=z), out=z)
    z += 1
    return np.reciprocal(z, out=z)


def softmax(power: Array, logs: Array) -> Array:
    """Probabilities raised to a power and rescaled. A 0 stays 0, whatever the power."""
    with np.errstate(invalid="ignore"):
        q = power * logs
    if (power <= 0).any():
        q[logs == -np.inf] = -np.inf
        q -= q.max(axis=0)
    np.exp(q, out=q)
    return np.divide(q, q.sum(axis=0), out=q)


class Recalibrating(Transform):
    nullable = True

    def __init__(self, fit: Fit, schema: Schema, suffix: str, unmatched: str) -> None:
        require_numbers(schema, fit.columns, "forecast")
        self.inputs, self.outputs = [*fit.by, *fit.columns], output_names(schema, fit.columns, suffix)
        self._method, self._rule = fit.method, rules.probabilities(fit.columns, nullable=True)
        self._values = np.stack([guards.floats(fit.table[name]) for name in PARAMETERS[fit.method]])
        self._starts = run_starts(Groups(fit.table.schema, fit.by).add_all(fit.table))
        self._last = np.append(self._starts[1:], fit.table.height) - 1
        self._match = Matcher(select(fit.table, fit.by)[self._starts], schema, unmatched)

    def fill(self, batch: pl.DataFrame, out: Array, written: Totals | None) -> None:
        p = guards.read(batch, self._rule)
        if self._method == "temperature":
            guards.check(batch, rules.sum_to_one(self._rule.columns, nullable=True), p)
        matched = self._match(batch)
        groups = np.zeros(1, np.int64) if matched is None else matched
        if self._method == "isotonic":
            out[0] = self._interpolate(p[0], groups)
        elif self._method == "temperature":
            out[:] = softmax(1 / self._values.take(groups, axis=1), features(self._method, p))
        else:
            out[0] = logistic(self._values.take(groups, axis=1), features(self._method, p))
        if groups.min(initial=0) < 0:
            out[:, groups < 0] = p[:, groups < 0]

    def _interpolate(self, p: Array, groups: Array) -> Array:
        """Straight lines between the group's knots, and level beyond them."""
        knots, values = self._values
        first, last = self._starts.take(groups), self._last.take(groups)
        left = np.broadcast_to(first, p.shape).copy()
        # Bisect all rows at once, each within its own group's knots.
        for bit in reversed(range(int((self._last - self._starts).max()).bit_length())):
            probe = np.minimum(left + (1 << bit), last)
            left += (probe - left) * (knots.take(probe) <= p)
        right = np.minimum(left + 1, last)
        start, low, high = knots.take(left), values.take(left), values.take(right)
        along = np.clip((p - start) / np.maximum(knots.take(right) - start, 1e-300), 0, 1)
        return np.minimum(low + along * (high - low), high)
