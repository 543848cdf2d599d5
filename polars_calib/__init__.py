"""Score, recalibrate and rake probabilities in Polars. Importing this package adds the `.calib` namespace."""

import polars as _pl

from polars_calib import schemas
from polars_calib.errors import CalibError, ConvergenceError, InfeasibleError, InputError
from polars_calib.expressions import CalibExpr
from polars_calib.fit import Fit, read_fit
from polars_calib.inputs.margins import Margin
from polars_calib.inputs.vectors import Vector
from polars_calib.namespace import Calib
from polars_calib.partitions.partitions import Partitions
from polars_calib.reporting.document import Report
from polars_calib.scoring.schemes.fixed import Edges, Graded, LogOdds, Nearest, Uniform
from polars_calib.scoring.schemes.ordered import Exact, Isotonic, Quantile

__version__ = "0.2.0"
__all__ = [
    "Calib",
    "CalibError",
    "CalibExpr",
    "ConvergenceError",
    "Edges",
    "Exact",
    "Fit",
    "Graded",
    "InfeasibleError",
    "InputError",
    "Isotonic",
    "LogOdds",
    "Margin",
    "Nearest",
    "Partitions",
    "Quantile",
    "Report",
    "Uniform",
    "Vector",
    "read_fit",
    "schemas",
]

_pl.api.register_expr_namespace("calib")(CalibExpr)
# Polars' own registration caches the namespace on the frame, a reference cycle that keeps large frames alive.
for _frame in (_pl.DataFrame, _pl.LazyFrame, Partitions):
    setattr(_frame, "calib", property(Calib))  # noqa: B010
