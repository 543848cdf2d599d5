"""The errors that the package raises."""

from typing import Any

CHANGED = (
    "The data changed between two reads, so the result would miss its targets. Either a file was rewritten, or the "
    "plan is not deterministic (an unseeded sample, say). Seed it, or collect or sink it first."
)


class CalibError(ValueError):
    """The base class of `InputError`, `InfeasibleError` and `ConvergenceError`. It is a `ValueError`.

    An error has the same class on a DataFrame, on a LazyFrame and on a cluster.

    Examples
    --------
    >>> try:
    ...     pl.DataFrame({"p": [0.2, 0.5]}).calib.rake({"p": -1})
    ... except calib.CalibError as error:
    ...     print(error)
    The targets must be finite numbers of 0 or more, but 'p' has -1.
    """

    fault: Any = None  # the bad rows, if they are the cause, so that partitions can add up their counts


class InputError(CalibError):
    """A column, a value or an argument is invalid. The message says which, and often how to fix it.

    Names, types and options are checked at the call. Values are checked when the rows are read, which for a LazyFrame
    is at `collect`.

    Examples
    --------
    >>> scores = pl.LazyFrame({"p": [70, 35], "won": [1, 0]}).calib.score("p", "won")
    >>> scores.collect()
    Traceback (most recent call last):
    polars_calib.errors.InputError: Column 'p' must hold probabilities from 0 to 1, but 2 rows break that rule: ...
    """


class InfeasibleError(CalibError):
    """The targets are valid, but no adjustment of these rows can meet them.

    Examples
    --------
    A probability of 0 stays 0, so the mean of these two cannot exceed 0.5:

    >>> pl.DataFrame({"p": [0.0, 0.5]}).calib.rake({"p": 0.8})
    Traceback (most recent call last):
    polars_calib.errors.InfeasibleError: In the data, the targets ask for 0.8 of the weight in 'p', but ...
    """


class ConvergenceError(CalibError):
    """The solver stopped before it reached an answer. This is rare, and no partial result is given.

    For a rake or for weights, a larger `tol` may help. For a recalibration, try another `method`.

    Examples
    --------
    >>> voters = pl.DataFrame({"p": [0.2, 0.5]})
    >>> try:
    ...     raked = voters.calib.rake({"p": 0.65})
    ... except calib.ConvergenceError:
    ...     raked = voters.calib.rake({"p": 0.65}, tol=1e-6)
    """
