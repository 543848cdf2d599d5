"""The methods that apply a `Fit`. The work is done in the package that made the fit."""

import polars as pl

from polars_calib.errors import InputError
from polars_calib.fit import Fit
from polars_calib.inputs.options import SkipOptions
from polars_calib.namespace.base import Namespace
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Transform
lazy from polars_calib.raking.applying import applying_rake
lazy from polars_calib.recalibration.curves import applying_curves
lazy from polars_calib.streaming.skips import count_skips, logging_skips
lazy from polars_calib.weights.applying import applying_weights


class ApplyingMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
    def apply(
        self,
        fit: Fit,
        *,
        suffix: str = "",
        unmatched: str = "raise",
        missing: str = "raise",
        unreachable: str = "raise",
    ) -> FrameT:
        """Apply a fitted rake, weighting or recalibration to these rows, in one streaming pass.

        Nothing is fitted again, so rows other than the fitted ones need not meet the targets.

        Parameters
        ----------
        fit
            A `Fit`, from one of the `fit_` methods or from `read_fit`.
        suffix
            Write the results to new columns, whose names end in this, instead of over the old ones.
        unmatched
            What to do with a group that the fit does not have: "raise" an error, or "keep" its rows unchanged.
        missing
            The same choice for a row with a null probability, under a rake. Under a recalibration, a null always
            stays null.
        unreachable
            The same choice for a row whose probability lies wholly in classes whose target was 0.

        Returns
        -------
        DataFrame or LazyFrame
            The same rows, with the new probabilities or weights.

        Raises
        ------
        InputError
            At the call, if `fit` is not a `Fit`, or a column that it needs is missing or has a wrong type. When the
            rows are read (for a LazyFrame, at `collect`), for an invalid value or a group that the fit does not have.
        InfeasibleError
            When the rows are read, for a row whose probability lies wholly in classes whose target was 0.

        Examples
        --------
        >>> fit = pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65})
        >>> today = pl.DataFrame({"p": [0.1, 0.5, 0.9]})
        >>> today.calib.apply(fit, suffix="_raked").select(pl.all().round(2))
        shape: (3, 2)
        ┌─────┬─────────┐
        │ p   ┆ p_raked │
        │ --- ┆ ---     │
        │ f64 ┆ f64     │
        ╞═════╪═════════╡
        │ 0.1 ┆ 0.31    │
        │ 0.5 ┆ 0.8     │
        │ 0.9 ┆ 0.97    │
        └─────┴─────────┘
        """
        source = self._source
        skipping = SkipOptions(unmatched=unmatched, missing=missing, unreachable=unreachable)
        return source.transform(logging_skips(_applying(fit, source, suffix, skipping)))

    def count_skipped(
        self, fit: Fit, *, unmatched: str = "raise", missing: str = "raise", unreachable: str = "raise"
    ) -> dict[str, int]:
        """Count the rows that `apply` would leave unchanged. It runs at once, even on a LazyFrame.

        Parameters
        ----------
        fit, unmatched, missing, unreachable
            As for `apply`. Set an option to "keep" to count its rows.

        Returns
        -------
        dict
            The number of rows for each reason for which these options can leave a row unchanged.

        Raises
        ------
        InputError, InfeasibleError
            As for `apply`, but at the call. Values are checked only if there is something to count.

        Examples
        --------
        >>> fit = pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65})
        >>> pl.DataFrame({"p": [0.1, None, None]}).calib.count_skipped(fit, missing="keep")
        {'without a prediction': 2}
        """
        source = self._source
        skipping = SkipOptions(unmatched=unmatched, missing=missing, unreachable=unreachable)
        return count_skips(source, _applying(fit, source, "", skipping))


def _applying(fit: Fit, source: Source, suffix: str, skipping: SkipOptions) -> Transform:
    if not isinstance(fit, Fit):
        raise InputError(f"`apply` takes a Fit, not {type(fit).__name__}. Load a stored one with `calib.read_fit`.")
    if fit.method == "rake":
        return applying_rake(fit, source.schema, suffix=suffix, skipping=skipping)
    if fit.method == "weights":
        return applying_weights(fit, source.schema, suffix=suffix, unmatched=skipping.unmatched)
    return applying_curves(fit, source.schema, suffix=suffix, unmatched=skipping.unmatched)
