"""The method that learns to correct forecasts. The work is done in `polars_calib.recalibration`."""

from typing import Any

import polars as pl

from polars_calib.fit import Fit, as_fit
from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_keys
from polars_calib.inputs.forecasts import Forecast
from polars_calib.namespace.base import Namespace, find_forecasts
lazy from polars_calib.recalibration.learning import fit_recalibration


class RecalibrationMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
    def fit_recalibration(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        method: str,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        floor: float = 0.0,
        pool: bool = False,
    ) -> Fit:
        """Learn from past outcomes a curve that corrects the forecasts. Use `apply` to correct new ones with it.

        Parameters
        ----------
        forecast, outcome, weight, trials, positive
            As for `score`, but for one forecaster only.
        method
            The kind of curve. For one column of probabilities:

            - "logistic" is a straight line in log odds, log(p / (1 - p)). It needs the least data.
            - "beta" can also bend differently near 0 and near 1.
            - "isotonic" is any curve that never falls. It needs the most data.

            For several classes:

            - "temperature" makes all probabilities sharper or flatter by one number.
            - "vector" has a temperature and a bias for each class.
        by
            The columns whose groups each get a curve of their own.
        floor
            Keep the corrected probabilities at least this far from 0 and 1.
        pool
            Pull each group's curve toward the curve of all rows, the more so the less evidence the group has. A group
            that the fit never saw then gets that overall curve. It cannot be used with "isotonic".

        Returns
        -------
        Fit
            The curves, whose parameters are in its `table`. The rows are read at once, even from a LazyFrame.

        Raises
        ------
        InputError
            For an invalid column, value or option, a method that does not suit the forecast, or if no row is usable.
        ConvergenceError
            If the search for a curve's parameters does not settle.

        Examples
        --------
        Forecasts of 10% came true a quarter of the time, and forecasts of 90% three quarters of the time:

        >>> past = pl.DataFrame({"p": [0.1] * 4 + [0.9] * 4, "won": [0, 0, 0, 1, 0, 1, 1, 1]})
        >>> fit = past.calib.fit_recalibration("p", "won", method="logistic")
        >>> today = pl.DataFrame({"p": [0.1, 0.5, 0.8]})
        >>> today.calib.apply(fit, suffix="_fixed").select(pl.all().round(2))
        shape: (3, 2)
        ┌─────┬─────────┐
        │ p   ┆ p_fixed │
        │ --- ┆ ---     │
        │ f64 ┆ f64     │
        ╞═════╪═════════╡
        │ 0.1 ┆ 0.25    │
        │ 0.5 ┆ 0.5     │
        │ 0.8 ┆ 0.67    │
        └─────┴─────────┘
        """
        source = self._source
        forecasts = find_forecasts(source, forecast, outcome, weight=weight, trials=trials, positive=positive)
        keys = find_keys(source.schema, by)
        return as_fit(fit_recalibration(source, forecasts, keys, method=method, floor=floor, pool=pool))
