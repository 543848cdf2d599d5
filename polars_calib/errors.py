"""The errors that the package raises."""

from typing import Any

CHANGED = (
    "The data changed between two reads, so the result would miss its targets. Either a file was rewritten, or the "
    "plan is not deterministic (an unseeded sample, say). Seed it, or collect or sink it first."
)


class CalibError(ValueError):
    """Base class of every error that polars-calib raises."""

    fault: Any = None  # the bad rows, if they are the cause, so that partitions can add up their counts


class InputError(CalibError):
    """A column, a value or an argument breaks an input rule."""


class InfeasibleError(CalibError):
    """No shift can reach the targets."""


class ConvergenceError(CalibError):
    """The solver stopped before it met the tolerance."""
