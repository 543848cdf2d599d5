"""`Fit`: what users can do with a fitted rake or recalibration."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import floats, select
from polars_calib.inputs.options import require_between
from polars_calib.keys import labels
from polars_calib.renaming import renamed_fit
from polars_calib.reporting.fit_charts import balance_chart, curve_chart, rake_chart
from polars_calib.sql.query import fit_as_sql
from polars_calib.storage.fits import FitRecord, PathOrFile, read_record, status_name, write_record
from polars_calib.weights.balance import balance

if TYPE_CHECKING:
    import altair as alt


class Fit(FitRecord):
    """A fitted rake, weighting or recalibration. `frame.calib.apply(fit)` applies it to any frame."""

    @classmethod
    def of(cls, record: FitRecord) -> "Fit":
        return cls(**vars(record))

    def shares(self, margin: int | None = None, *, pooled: bool = False) -> pl.DataFrame:
        """The shares before and after beside the targets, by group or `pooled`.

        `margin` is the place of one margin. By default a rake gives its first, and weights give all.
        """
        if margin is not None:
            require_between(margin, "margin", 0, len(self.margins) - 1, whole=True)
        if self.method == "weights":
            margins = range(len(self.margins)) if margin is None else [margin]
            return pl.concat(balance(self, place, pooled=pooled) for place in margins)
        if self.method != "rake":
            raise InputError(f"Only rakes and weights have shares, and this fit is {self.method}.")
        return self._class_shares(margin or 0, pooled=pooled)

    def _class_shares(self, margin: int, *, pooled: bool) -> pl.DataFrame:
        groups = self.of_margin(self.diagnostics, margin)
        status = groups.get_column(status_name(self.by), default=None)  # format 1 has none
        if status is not None:
            groups = groups.filter(status.is_in(["raked", "no weight"]))
        classes = [name for name in self.columns if f"{name}_target" in groups.schema]
        stages = {
            stage: np.stack([floats(groups[f"{name}_{stage}"]) for name in classes])
            for stage in ("before", "after", "target")
        }
        captions = labels(select(groups, self.margins[margin]))
        if pooled:
            weight = floats(groups["weight"])
            used = weight > 0
            captions = ["all groups"]
            stages["target"] = np.where(np.isnan(stages["target"]), stages["after"], stages["target"])
            stages = {stage: shares[:, used] @ (weight[used] / weight.sum()) for stage, shares in stages.items()}
        names = {"group": [caption for caption in captions for _ in classes], "class": classes * len(captions)}
        return pl.DataFrame(names | {stage: shares.T.ravel() for stage, shares in stages.items()}, nan_to_null=True)

    def rename(self, mapping: Mapping[str, str]) -> "Fit":
        """The same fit for data whose columns have other names. `mapping` leads from the old names to the new."""
        return Fit.of(renamed_fit(self, mapping))

    def to_sql(self, table: str | Sequence[str], *, suffix: str = "", columns: Iterable[str] | None = None) -> str:
        """One SELECT that applies the fit in DuckDB, PostgreSQL or SQLite. A row that `apply` refuses gets nulls.

        Parameters
        ----------
        table
            The name of a table or view, or a tuple such as `(schema, name)`.
        suffix
            Write the results beside their columns instead of over them.
        columns
            The table's columns to keep. Listing them saves a second scan and a join. By default all are kept, so
            without a `suffix` the results come first, and the old values follow under the same names.
        """
        return fit_as_sql(self, table, suffix=suffix, columns=columns)

    def write_parquet(self, path: PathOrFile) -> None:
        """Store the fit at a path, where it appears whole or not at all, or in a binary file object."""
        write_record(self, path)

    def plot(self) -> "alt.TopLevelMixin":
        """A chart of the shares and shifts, or of the recalibration curve. Needs the `plot` extra."""
        if self.method == "rake":
            return rake_chart(self, self.shares(pooled=True))
        if self.method == "weights":
            return balance_chart(self.shares(pooled=True))
        return curve_chart(self)


def read_fit(path: PathOrFile) -> Fit:
    """Read a fit that `Fit.write_parquet` stored, from a path or a binary file object."""
    return Fit.of(read_record(path))
