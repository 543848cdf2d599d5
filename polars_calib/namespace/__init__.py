"""The `.calib` namespace of frames. Each job has a module here, which reads the arguments and hands over the work."""

import polars as pl

from polars_calib.namespace.applying import ApplyingMethods
from polars_calib.namespace.raking import RakingMethods
from polars_calib.namespace.recalibration import RecalibrationMethods
from polars_calib.namespace.reporting import ReportingMethods
from polars_calib.namespace.scoring import ScoringMethods
from polars_calib.namespace.weights import WeightMethods
from polars_calib.namespace.writing import WritingMethods


class Calib[FrameT: (pl.DataFrame, pl.LazyFrame)](
    ScoringMethods[FrameT],
    RecalibrationMethods[FrameT],
    RakingMethods[FrameT],
    WeightMethods[FrameT],
    ApplyingMethods[FrameT],
    ReportingMethods[FrameT],
    WritingMethods[FrameT],
):
    """The methods that `frame.calib` gives. Type checkers cannot see `.calib`, so typed code writes `Calib(frame)`.

    These rules hold for all methods:

    - A DataFrame gives a DataFrame, and a LazyFrame gives a LazyFrame.
    - Column names, types and options are checked at the call. Values are checked when the rows are read, which for a
      LazyFrame is at `collect`. Methods that give no frame, such as `fit_rake` and `plot`, read the rows at once.
    - A transform, such as `rake`, keeps the rows, their order and the other columns. A summary, such as `score`, is
      sorted by its keys.
    - An argument that names a column also takes an expression. One that names several also takes selectors.

    Parameters
    ----------
    frame
        A Polars DataFrame or LazyFrame, or `Partitions`.

    Raises
    ------
    InputError
        If `frame` is anything else, such as a pandas DataFrame.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
    >>> calib.Calib(games).score("p", "won").select("n", pl.col("brier").round(3))
    shape: (1, 2)
    ┌─────┬───────┐
    │ n   ┆ brier │
    │ --- ┆ ---   │
    │ i64 ┆ f64   │
    ╞═════╪═══════╡
    │ 4   ┆ 0.125 │
    └─────┴───────┘
    """
