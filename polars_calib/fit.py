"""`Fit`: what users can do with a fitted rake, weighting or recalibration."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import polars as pl
lazy import altair as alt

from polars_calib.errors import InputError
from polars_calib.frames import floats, select
from polars_calib.inputs.options import require_between
from polars_calib.key_text import labels
from polars_calib.storage.fits import FitRecord, PathOrFile, raked_groups, read_record, targeted_classes, write_record
lazy from polars_calib.renaming import renamed_fit
lazy from polars_calib.reporting.fit_charts import balance_chart, curve_chart, rake_chart
lazy from polars_calib.sql.query import fit_as_sql
lazy from polars_calib.weights.shares import balance


class Fit(FitRecord):
    """What a rake, a weighting or a recalibration has learnt. `frame.calib.apply(fit)` applies it to any frame.

    You get one from `fit_rake`, `fit_shares`, `fit_weights`, `fit_recalibration` or `read_fit`.

    Attributes
    ----------
    method
        "rake", "weights", or the method of a recalibration, such as "logistic".
    columns
        The columns of probabilities that it changes or, for weights, the column of starting weights if there is one.
    by
        All the key columns.
    margins
        The key columns of each margin. A recalibration has one such list.
    table
        A DataFrame of the keys and the fitted values: shifts, or the parameters of curves.
    diagnostics
        A DataFrame that says how the fit went in each group.
    floor
        The `floor` that it was fitted with.
    options
        The further settings that `apply` needs.
    formulas
        The expressions behind any computed columns. They are not stored in a file.

    Examples
    --------
    This fit adds 1.39 to the log odds in county a, and subtracts 0.53 in county b:

    >>> voters = pl.DataFrame({"county": ["a", "a", "b", "b"], "p": [0.2, 0.5, 0.2, 0.5]})
    >>> fit = voters.calib.fit_rake(pl.DataFrame({"county": ["a", "b"], "p": [0.65, 0.25]}), by="county")
    >>> fit.table.with_columns(pl.col("p").round(2))
    shape: (2, 2)
    ┌────────┬───────┐
    │ county ┆ p     │
    │ ---    ┆ ---   │
    │ str    ┆ f64   │
    ╞════════╪═══════╡
    │ a      ┆ 1.39  │
    │ b      ┆ -0.53 │
    └────────┴───────┘
    """

    def shares(self, margin: int | None = None, *, pooled: bool = False) -> pl.DataFrame:
        """List the shares before and after a rake or a weighting, beside their targets.

        Parameters
        ----------
        margin
            The position of one margin, counted from 0. By default a rake lists its first, and weights list all.
        pooled
            Add the groups together, by their weight, instead of listing each.

        Returns
        -------
        DataFrame
            One row for each `group` and `class` or, for weights, each `group`, `margin` and `level`. The shares are in
            `before`, `after` and `target`.

        Raises
        ------
        InputError
            If the fit is a recalibration, or has no such margin.

        Examples
        --------
        >>> rows = pl.DataFrame({"yes": [0.2, 0.5], "no": [0.8, 0.5]})
        >>> fit = rows.calib.fit_rake({"yes": 0.6, "no": 0.4})
        >>> fit.shares().with_columns(pl.col("before", "after").round(2))
        shape: (2, 5)
        ┌──────────┬───────┬────────┬───────┬────────┐
        │ group    ┆ class ┆ before ┆ after ┆ target │
        │ ---      ┆ ---   ┆ ---    ┆ ---   ┆ ---    │
        │ str      ┆ str   ┆ f64    ┆ f64   ┆ f64    │
        ╞══════════╪═══════╪════════╪═══════╪════════╡
        │ all rows ┆ yes   ┆ 0.35   ┆ 0.6   ┆ 0.6    │
        │ all rows ┆ no    ┆ 0.65   ┆ 0.4   ┆ 0.4    │
        └──────────┴───────┴────────┴───────┴────────┘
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
        groups = raked_groups(self, margin)
        classes = targeted_classes(self)
        stages = {
            stage: np.stack([floats(groups[f"{name}_{stage}"]) for name in classes])
            for stage in ("before", "after", "target")
        }
        captions = ["all groups"] if pooled else labels(select(groups, self.margins[margin]))
        if pooled:
            weight = floats(groups["weight"])
            used = weight > 0
            stages["target"] = np.where(np.isnan(stages["target"]), stages["after"], stages["target"])
            stages = {stage: shares[:, used] @ (weight[used] / weight.sum()) for stage, shares in stages.items()}
        names = {"group": [caption for caption in captions for _ in classes], "class": classes * len(captions)}
        return pl.DataFrame(names | {stage: shares.T.ravel() for stage, shares in stages.items()}, nan_to_null=True)

    def rename(self, mapping: Mapping[str, str]) -> Fit:
        """Make the same fit for data whose columns have other names.

        Parameters
        ----------
        mapping
            From old column names to new ones. Names that it leaves out stay as they are.

        Returns
        -------
        Fit
            A new fit. This one is unchanged.

        Raises
        ------
        InputError
            If the fit has no such column, two columns would get one name, or an expression in the fit reads the column.

        Examples
        --------
        >>> fit = pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65})
        >>> today = pl.DataFrame({"turnout": [0.2, 0.5]})
        >>> today.calib.apply(fit.rename({"p": "turnout"})).select(pl.all().round(2))
        shape: (2, 1)
        ┌─────────┐
        │ turnout │
        │ ---     │
        │ f64     │
        ╞═════════╡
        │ 0.5     │
        │ 0.8     │
        └─────────┘
        """
        return as_fit(renamed_fit(self, mapping))

    def to_sql(self, table: str | Sequence[str], *, suffix: str = "", columns: Iterable[str] | None = None) -> str:
        """Write a query that applies the fit in DuckDB, PostgreSQL or SQLite.

        A row that `apply` would refuse gets nulls.

        Parameters
        ----------
        table
            The name of a table or view, or a tuple such as `(schema, name)`.
        suffix
            Write the results to new columns, whose names end in this.
        columns
            The table's columns to keep. Listing them saves a second scan and a join. By default all are kept, so
            without a `suffix` a name occurs three times: the result, the old value, and the result again.

        Returns
        -------
        str
            One SELECT statement that holds the whole fit.

        Raises
        ------
        InputError
            If a name is empty or is not text, or a key has a type that SQL cannot match, such as Duration.

        Examples
        --------
        >>> import duckdb
        >>> voters = pl.DataFrame({"p": [0.2, 0.5]})
        >>> query = voters.calib.fit_rake({"p": 0.65}).to_sql("voters", suffix="_raked")
        >>> duckdb.sql(query).pl().sort("p").select(pl.all().round(2))
        shape: (2, 2)
        ┌─────┬─────────┐
        │ p   ┆ p_raked │
        │ --- ┆ ---     │
        │ f64 ┆ f64     │
        ╞═════╪═════════╡
        │ 0.2 ┆ 0.5     │
        │ 0.5 ┆ 0.8     │
        └─────┴─────────┘
        """
        return fit_as_sql(self, table, suffix=suffix, columns=columns)

    def write_parquet(self, path: PathOrFile) -> None:
        """Store the fit as a Parquet file, for `read_fit`. Other Parquet readers see its `table`.

        Parameters
        ----------
        path
            A path, at which the file appears whole or not at all, or a file object that is open in binary mode.

        Raises
        ------
        InputError
            If the folder does not exist, or the file object is in text mode. Also if the fit was made from an
            expression that is named like a column of the data: give that expression an `alias`.

        Examples
        --------
        >>> pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65}).write_parquet("fit.parquet")
        >>> calib.read_fit("fit.parquet").table.select(pl.col("p").round(2))
        shape: (1, 1)
        ┌──────┐
        │ p    │
        │ ---  │
        │ f64  │
        ╞══════╡
        │ 1.39 │
        └──────┘
        """
        write_record(self, path)

    def plot(self) -> "alt.TopLevelMixin":  # noqa: UP037  # `inspect` must work without Altair
        """Draw the fit: a rake's shares and shifts, a weighting's shares, or a recalibration's curve.

        Returns
        -------
        altair.TopLevelMixin
            An Altair chart. A notebook displays it, and its `save` writes an image or a page.

        Raises
        ------
        ImportError
            If the `plot` extra is not installed.

        Examples
        --------
        >>> fit = pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65})
        >>> fit.plot().save("fit.svg")
        """
        if self.method == "rake":
            return rake_chart(self, self.shares(pooled=True))
        if self.method == "weights":
            return balance_chart(self.shares(pooled=True))
        return curve_chart(self)


def as_fit(record: FitRecord) -> Fit:
    return Fit(**vars(record))


def read_fit(path: PathOrFile) -> Fit:
    """Read a fit that `Fit.write_parquet` stored.

    Parameters
    ----------
    path
        A path, or a file object that is open in binary mode.

    Returns
    -------
    Fit
        The fit, ready for `apply`.

    Raises
    ------
    InputError
        If the file is not a fit, is damaged, or has a newer format than this version can read.
    FileNotFoundError
        If there is no such file.

    Examples
    --------
    >>> pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65}).write_parquet("fit.parquet")
    >>> today = pl.DataFrame({"p": [0.1, 0.9]})
    >>> today.calib.apply(calib.read_fit("fit.parquet")).select(pl.col("p").round(2))
    shape: (2, 1)
    ┌──────┐
    │ p    │
    │ ---  │
    │ f64  │
    ╞══════╡
    │ 0.31 │
    │ 0.97 │
    └──────┘
    """
    return as_fit(read_record(path))
