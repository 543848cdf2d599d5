"""The methods that weight a survey and estimate from it. The work is done in `polars_calib.weights`."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_calib.errors import InputError
from polars_calib.fit import Fit, as_fit
from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_columns, find_keys, find_optional_number
from polars_calib.inputs.options import require_choice
from polars_calib.logs import logger
from polars_calib.namespace.base import Namespace, as_record_callback
lazy from polars_calib.inputs.weight_margins import WeightTargets, weight_targets
lazy from polars_calib.weights.estimate import Estimation
lazy from polars_calib.weights.options import Bounds, Limits, WeightOptions
lazy from polars_calib.weights.weighting import Weighting


class WeightMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
    def rake_weights(
        self,
        margins: WeightTargets | Sequence[WeightTargets],
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        kind: str = "totals",
        bounds: Bounds | None = None,
        trim: Bounds | None = None,
        missing: str = "raise",
        alias: str = "calibrated_weight",
        tol: float = 1e-9,
        on_fit: Callable[[Fit], object] | None = None,
    ) -> FrameT:
        """Add a column of weights that make a sample match what is known about the population.

        A margin gives the population's total for each level of a column, such as the numbers of women and of men. Of
        all the weights that meet every margin, these are the nearest to the starting weights.

        Parameters
        ----------
        margins
            A mapping {column: {level: total}}, in which each entry is one margin. Or a frame of keys and a column
            `total`, or a `Margin`, or a list of any of these.
        by
            The columns whose groups, such as the waves of a poll, are each weighted on their own. A margin without
            such a key serves all its groups.
        weight
            The column of weights to start from (the design weights). Without it, each row starts at 1.
        kind
            What the margins hold: "totals" of the weight, "shares" that sum to 1 or 100, or "ratios", of which only
            the proportions matter. Under the last two, each group keeps its total weight.
        bounds
            The lowest and the highest ratio of a row's new weight to its old weight. Either may be None.
        trim
            The lowest and the highest ratio of a weight to its group's mean weight. Either may be None. The margins
            are still met.
        missing
            What to do with rows whose level is null: "raise" an error, or "ignore" them in that margin, so that they
            keep their share of the starting weight.
        alias
            The name of the new column.
        tol
            The largest gap that may remain between a level's weight and its target, relative to the target.
        on_fit
            A function to call with the `Fit`, before any row is written. For a LazyFrame, that is at `collect`.

        Returns
        -------
        DataFrame or LazyFrame
            The same rows, with the column of new weights.

        Raises
        ------
        InputError
            At the call, for a missing column, a wrong type or an invalid option. When the rows are read (for a
            LazyFrame, at `collect`), for an invalid weight, a level without a total, or margins whose sums disagree.
        InfeasibleError
            When the rows are read, if a level with a total above 0 has no rows, or no weights can meet all the margins
            and limits.
        ConvergenceError
            When the rows are read, if the solver stops before it is within `tol`.

        Examples
        --------
        >>> poll = pl.DataFrame({"sex": ["f", "m", "m", "m"], "age": ["old", "old", "old", "young"]})
        >>> census = {"sex": {"f": 50, "m": 50}, "age": {"old": 70, "young": 30}}
        >>> poll.calib.rake_weights(census, kind="shares").with_columns(pl.col("calibrated_weight").round(2))
        shape: (4, 3)
        ┌─────┬───────┬───────────────────┐
        │ sex ┆ age   ┆ calibrated_weight │
        │ --- ┆ ---   ┆ ---               │
        │ str ┆ str   ┆ f64               │
        ╞═════╪═══════╪═══════════════════╡
        │ f   ┆ old   ┆ 2.0               │
        │ m   ┆ old   ┆ 0.4               │
        │ m   ┆ old   ┆ 0.4               │
        │ m   ┆ young ┆ 1.2               │
        └─────┴───────┴───────────────────┘
        """
        options = WeightOptions(
            by=by,
            weight=weight,
            kind=kind,
            bounds=Limits.of(bounds, "bounds"),
            trim=Limits.of(trim, "trim"),
            missing=missing,
            alias=alias,
            tol=tol,
        )
        return Weighting(self._source, margins, options).transform(as_record_callback(on_fit))

    def poststratify(
        self,
        targets: WeightTargets,
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        kind: str = "totals",
        trim: Bounds | None = None,
        missing: str = "raise",
        alias: str = "calibrated_weight",
    ) -> FrameT:
        """Add a column of weights that make a sample match the population on one margin.

        The weights of each level are scaled to that level's total. For several margins, use `rake_weights`.

        Parameters
        ----------
        targets
            One margin, in any form that `rake_weights` takes. A frame with several keys gives a total for each
            combination of them.
        by, weight, kind, trim, missing, alias
            As for `rake_weights`.

        Returns
        -------
        DataFrame or LazyFrame
            The same rows, with the column of new weights.

        Raises
        ------
        InputError, InfeasibleError, ConvergenceError
            As for `rake_weights`. More than one margin is an `InputError` at the call.

        Examples
        --------
        >>> poll = pl.DataFrame({"sex": ["f", "m", "m", "m"]})
        >>> poll.calib.poststratify({"sex": {"f": 520, "m": 480}}).with_columns(pl.col("calibrated_weight").round())
        shape: (4, 2)
        ┌─────┬───────────────────┐
        │ sex ┆ calibrated_weight │
        │ --- ┆ ---               │
        │ str ┆ f64               │
        ╞═════╪═══════════════════╡
        │ f   ┆ 520.0             │
        │ m   ┆ 160.0             │
        │ m   ┆ 160.0             │
        │ m   ┆ 160.0             │
        └─────┴───────────────────┘
        """
        options = WeightOptions(
            by=by, weight=weight, kind=kind, trim=Limits.of(trim, "trim"), missing=missing, alias=alias
        )
        weighting = Weighting(self._source, targets, options)
        if len(weighting.targets) > 1:
            raise InputError(
                "`poststratify` takes one margin. Use `rake_weights` for several, or a frame of joint totals."
            )
        return weighting.transform()

    def fit_weights(
        self,
        margins: WeightTargets | Sequence[WeightTargets],
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        kind: str = "totals",
        bounds: Bounds | None = None,
        trim: Bounds | None = None,
        missing: str = "raise",
        alias: str = "calibrated_weight",
        tol: float = 1e-9,
    ) -> Fit:
        """Find the weights of `rake_weights` without adding them, so that you can inspect, store or `apply` them.

        Parameters
        ----------
        margins, by, weight, kind, bounds, trim, missing, alias, tol
            As for `rake_weights`.

        Returns
        -------
        Fit
            Its `shares()` compares each level with its target. Its `diagnostics` show what the weighting costs:
            `effective_n` is the size of an unweighted sample that would be as precise, and `design_effect` is `n`
            divided by that.

        Raises
        ------
        InputError, InfeasibleError, ConvergenceError
            As for `rake_weights`, but always at the call, since the rows are read at once, even from a LazyFrame.

        Examples
        --------
        >>> poll = pl.DataFrame({"sex": ["f", "m", "m", "m"]})
        >>> fit = poll.calib.fit_weights({"sex": {"f": 50, "m": 50}}, kind="shares")
        >>> fit.diagnostics.select("n", pl.col("effective_n", "design_effect", "max_weight").round(2))
        shape: (1, 4)
        ┌─────┬─────────────┬───────────────┬────────────┐
        │ n   ┆ effective_n ┆ design_effect ┆ max_weight │
        │ --- ┆ ---         ┆ ---           ┆ ---        │
        │ i64 ┆ f64         ┆ f64           ┆ f64        │
        ╞═════╪═════════════╪═══════════════╪════════════╡
        │ 4   ┆ 3.0         ┆ 1.33          ┆ 2.0        │
        └─────┴─────────────┴───────────────┴────────────┘
        """
        options = WeightOptions(
            by=by,
            weight=weight,
            kind=kind,
            bounds=Limits.of(bounds, "bounds"),
            trim=Limits.of(trim, "trim"),
            missing=missing,
            alias=alias,
            tol=tol,
        )
        return as_fit(Weighting(self._source, margins, options).fit())

    def estimate(
        self,
        values: IntoColumns,
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        strata: IntoColumns | None = None,
        cluster: IntoColumns | None = None,
        margins: WeightTargets | Sequence[WeightTargets] | None = None,
        rake_by: IntoColumns | None = None,
        kind: str = "totals",
        missing: str = "raise",
        confidence: float = 0.95,
    ) -> FrameT:
        """Estimate the population's means and shares from a sample, with standard errors.

        The errors allow for the weights and for how the sample was drawn. They are linearised, as in R's survey.

        Parameters
        ----------
        values
            The columns to estimate. Numbers give a mean, Booleans the share of true, and text a share for each answer.
            A null is left out of the mean, but its row still counts as part of the sample.
        by
            The columns whose subgroups (domains) each get an estimate. Use this rather than filtering first, which
            would change the errors.
        weight
            The column of weights. With `margins`, these are the weights to start from.
        strata
            The columns that name the parts of the population, such as regions, that were each sampled separately.
        cluster
            The columns that name the units, such as households, whose rows were drawn together. A cluster lies within
            one stratum. Without it, each row is a cluster.
        margins, kind, missing
            As for `rake_weights`. With `margins`, the sample is weighted first, and the errors allow for that.
        rake_by
            As `by` is for `rake_weights`: the groups that are each weighted on their own.
        confidence
            The level of the interval.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each subgroup and column or answer, with `n`, the `mean`, its standard error `se`, and an
            interval from `lower` to `upper`.

        Raises
        ------
        InputError
            At the call, for a missing column, a wrong type or an invalid option. When the rows are read (for a
            LazyFrame, at `collect`), for an invalid value, a null stratum or cluster, or a stratum with one cluster.
        InfeasibleError, ConvergenceError
            With `margins`, as for `rake_weights`.

        Examples
        --------
        >>> poll = pl.DataFrame({"vote": ["blue", "red", "red", "red"] * 25, "w": [2, 1, 1, 1] * 25})
        >>> poll.calib.estimate("vote", weight="w").select("column", "n", pl.col("mean", "se").round(3))
        shape: (2, 4)
        ┌─────────────┬─────┬──────┬───────┐
        │ column      ┆ n   ┆ mean ┆ se    │
        │ ---         ┆ --- ┆ ---  ┆ ---   │
        │ str         ┆ i64 ┆ f64  ┆ f64   │
        ╞═════════════╪═════╪══════╪═══════╡
        │ vote = blue ┆ 100 ┆ 0.4  ┆ 0.056 │
        │ vote = red  ┆ 100 ┆ 0.6  ┆ 0.056 │
        └─────────────┴─────┴──────┴───────┘
        """
        source = self._source
        require_choice(missing, "missing", ["raise", "ignore"])
        groups = find_keys(source.schema, rake_by, role="rake_by")
        if groups and margins is None:
            raise InputError("`rake_by` names groups to rake on their own, so it needs `margins`.")
        if margins is None and (kind, missing) != ("totals", "raise"):
            raise InputError("`kind` and `missing` say how to weight the sample, so they need `margins`.")
        if margins is None and weight is None and "calibrated_weight" in source.schema:
            logger.warning(
                "These estimates are unweighted. To use the column 'calibrated_weight', name it as the weight."
            )
        estimation = Estimation(
            values=find_columns(source.schema, values, "values"),
            by=find_keys(source.schema, by),
            weight=find_optional_number(source.schema, weight, "weight"),
            strata=find_keys(source.schema, strata, role="strata"),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            targets=[] if margins is None else weight_targets(source.schema, margins, groups, kind),
            rake_by=groups,
            ignore_nulls=missing == "ignore",
            confidence=confidence,
        )
        return estimation.run(source)
