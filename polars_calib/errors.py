"""The errors that the package raises."""


class CalibError(ValueError):
    """Base class of every error that polars-calib raises."""


class InputError(CalibError):
    """A column, a value or an argument breaks an input rule."""


class InfeasibleError(CalibError):
    """No shift can reach the targets."""


class ConvergenceError(CalibError):
    """The solver stopped before it met the tolerance."""
