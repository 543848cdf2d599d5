"""Scoring rules. A forecast p of events that happen at rate y loses `entropy(y) + divergence(p, y)` on average."""

from abc import ABC, abstractmethod

import numpy as np

from polars_calib.arrays import Array
from polars_calib.inputs.columns import require_choice


class Loss(ABC):
    column: str
    most: float  # the largest possible loss

    @abstractmethod
    def of(self, p: Array, y: Array) -> Array:
        """The loss of each row, given Boolean outcomes."""

    @abstractmethod
    def entropy(self, y: Array) -> Array: ...

    @abstractmethod
    def divergence(self, p: Array, y: Array) -> Array: ...

    @abstractmethod
    def curvature(self, p: Array) -> Array:
        """Minus the second derivative of the entropy. The divergence rises with p at `curvature(p) * (p - y)`."""

    def stake(self, p: Array) -> Array:
        """What an event costs more than a non-event, which is also the derivative of the entropy."""
        return self.of(p, np.ones(len(p), bool)) - self.of(p, np.zeros(len(p), bool))


class Brier(Loss):
    column, most = "brier", 1.0

    def of(self, p: Array, y: Array) -> Array:
        error = p - y
        error *= error
        return error

    def entropy(self, y: Array) -> Array:
        return y * (1 - y)

    def divergence(self, p: Array, y: Array) -> Array:
        return self.of(p, y)

    def curvature(self, p: Array) -> Array:
        return np.full(len(p), 2.0)


class Log(Loss):
    column, most = "log_loss", np.inf

    def of(self, p: Array, y: Array) -> Array:
        with np.errstate(divide="ignore"):
            return 0.0 - np.log(np.abs(~y - p))

    def entropy(self, y: Array) -> Array:
        return 0.0 - _x_log_ratio(y, 1.0) - _x_log_ratio(1 - y, 1.0)

    def divergence(self, p: Array, y: Array) -> Array:
        return np.maximum(_x_log_ratio(y, p) + _x_log_ratio(1 - y, 1 - p), 0)

    def curvature(self, p: Array) -> Array:
        return 1 / (p * (1 - p))


class ClassLog(Log):
    """One class's part of the multiclass log loss: only the class that occurred is charged."""

    def of(self, p: Array, y: Array) -> Array:
        return super().of(p * y, y)

    def entropy(self, y: Array) -> Array:
        return 0.0 - _x_log_ratio(y, 1.0)

    def divergence(self, p: Array, y: Array) -> Array:
        return _x_log_ratio(y, p)


def _x_log_ratio(x: Array, q: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.where(x == 0, 0.0, x * (np.log(x) - np.log(q)))


def loss_named(rule: str, *, joint: bool = False) -> Loss:
    require_choice(rule, "rule", ["brier", "log"])
    return Brier() if rule == "brier" else ClassLog() if joint else Log()
