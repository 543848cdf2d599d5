"""Scoring rules. A forecast p of events that happen at rate y loses `entropy(y) + divergence(p, y)` on average.

The formulas take Polars expressions. They take NumPy arrays too, for sorted rows and for the intervals.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import polars as pl

from polars_calib.inputs.options import require_choice

type Values = Any  # an expression or an array


def log(x: Values) -> Values:
    if isinstance(x, pl.Expr):
        return x.log()
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(x)


def x_log_y(x: Values, y: Values) -> Values:
    """x log y, which is 0 where x is."""
    if isinstance(x, pl.Expr):
        return x.x_log_y(y)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(x == 0, 0.0, x * np.log(y))


def zero_unless(condition: Values, values: Values) -> Values:
    if isinstance(condition, pl.Expr):
        return pl.when(condition).then(values).otherwise(0.0)
    return np.where(condition, values, 0.0)


class Loss(ABC):
    rule: str
    column: str
    most: float  # the largest possible loss

    @property
    def bounded(self) -> bool:
        return self.most < math.inf

    @abstractmethod
    def of(self, p: Values, y: Values) -> Values:
        """The loss of each row, given outcomes of 0 and 1."""

    def exactly(self, p: Values, y: Values, log_p: Values | None) -> Values:
        """The same, where the logarithm of p may be known more exactly than p itself."""
        return self.of(p, y)

    @abstractmethod
    def entropy(self, y: Values) -> Values: ...

    @abstractmethod
    def divergence(self, p: Values, y: Values) -> Values: ...

    @abstractmethod
    def curvature(self, p: Values) -> Values:
        """Minus the second derivative of the entropy. The divergence rises with p at `curvature(p) * (p - y)`."""

    def stake(self, p: Values) -> Values:
        """What an event costs more than a non-event, which is also the derivative of the entropy."""
        return self.of(p, 1.0) - self.of(p, 0.0)


class Brier(Loss):
    rule = "brier"
    column = "brier"
    most = 1.0

    def of(self, p: Values, y: Values) -> Values:
        return (p - y) ** 2

    def entropy(self, y: Values) -> Values:
        return y * (1 - y)

    def divergence(self, p: Values, y: Values) -> Values:
        return self.of(p, y)

    def curvature(self, p: Values) -> Values:
        return 2.0


class Log(Loss):
    """`0.0 - x` stands where `-x` might, so that no result is minus zero."""

    rule = "log"
    column = "log_loss"
    most = math.inf

    def of(self, p: Values, y: Values) -> Values:
        return 0.0 - log(abs(1 - y - p))

    def entropy(self, y: Values) -> Values:
        return 0.0 - x_log_y(y, y) - x_log_y(1 - y, 1 - y)

    def divergence(self, p: Values, y: Values) -> Values:
        events = x_log_y(y, y) - x_log_y(y, p)
        others = x_log_y(1 - y, 1 - y) - x_log_y(1 - y, 1 - p)
        return (events + others).clip(0)

    def curvature(self, p: Values) -> Values:
        return 1 / (p * (1 - p))


class ClassLog(Log):
    """One class's part of the multiclass log loss: only the class that occurred is charged."""

    def of(self, p: Values, y: Values) -> Values:
        return 0.0 - x_log_y(y, p)

    def exactly(self, p: Values, y: Values, log_p: Values | None) -> Values:
        if log_p is None:
            return self.of(p, y)
        return 0.0 - y * zero_unless(y > 0, log_p)

    def entropy(self, y: Values) -> Values:
        return 0.0 - x_log_y(y, y)

    def divergence(self, p: Values, y: Values) -> Values:
        return x_log_y(y, y) - x_log_y(y, p)


def loss_named(rule: str, *, sums_classes: bool = False) -> Loss:
    """`sums_classes` says that the losses of a multiclass forecast's classes will be added up."""
    require_choice(rule, "rule", ["brier", "log"])
    if rule == "brier":
        return Brier()
    if sums_classes:
        return ClassLog()
    return Log()
