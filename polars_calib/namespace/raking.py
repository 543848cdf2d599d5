"""The methods that move probabilities to known totals. The work is done in `polars_calib.raking`."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_calib.fit import Fit, as_fit
from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_keys, find_numbers
from polars_calib.inputs.vectors import Vector
from polars_calib.namespace.base import Namespace, as_record_callback
from polars_calib.streaming.lengths import lists_as_vectors
lazy from polars_calib.inputs.margins import Margin, Targets
lazy from polars_calib.raking.flips import rank_flips
lazy from polars_calib.raking.options import RakeOptions
lazy from polars_calib.raking.posterior import Posterior
lazy from polars_calib.raking.rake import Rake
lazy from polars_calib.raking.unknown_shares import UnknownShares, prior_as_targets


class RakingMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
    def rake(
        self,
        targets: Targets | Margin | Sequence[Margin],
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        classes: IntoColumns | Vector | None = None,
        kind: str = "shares",
        suffix: str = "",
        keep_order: bool | str = False,
        unmatched: str = "raise",
        missing: str = "raise",
        unreachable: str = "raise",
        floor: float = 0.0,
        steps: int | None = None,
        tol: float = 1e-9,
        reconcile: bool = False,
        on_fit: Callable[[Fit], object] | None = None,
    ) -> FrameT:
        """Adjust each row's probabilities so that together they match known shares or totals.

        Use it when a model gives each voter a chance of voting, say, and you know each county's turnout. Every class
        is multiplied by one factor for each group, and every row is then scaled to sum to 1 again. With the shifts s
        as the logarithms of the factors, row i's probabilities m become q_ij = m_ij exp(s_j) / sum_k m_ik exp(s_k).
        This is the result that iterative proportional fitting (IPF) approaches.

        Parameters
        ----------
        targets
            What the classes should add up to: a mapping from class column to number, a frame of keys and class
            columns, a `Margin`, or a list of `Margin` to meet together. A single class column is the probability of
            an event, which is shifted against its absence.
        by
            The columns whose groups are each raked on their own. If the targets lack one of these keys, they are
            reused for each of its values.
        weight
            A column of weights from 0 to 1e270.
        classes
            All the class columns, if only some have a target. Or a `Vector`, whose labels the targets then use.
        kind
            What the targets are: "shares" that sum to 1, "totals" of the weight (without weights, numbers of rows),
            or "ratios", of which only the proportions matter.
        suffix
            Write the results to new columns, whose names end in this, instead of over the class columns.
        keep_order
            With three or more classes, raking can change which of two rows ranks higher. Name a class column to keep
            the order on it within each group, or pass True to keep the order on every class.
        unmatched
            What to do with a group that has no target: "raise" an error, or "keep" its rows unchanged.
        missing
            What to do with nulls: "raise" an error, or "keep" a row with a null probability unchanged and read a null
            target as no target.
        unreachable
            What to do with a group whose targets cannot be met: "raise" an error, or "keep" its rows unchanged.
        floor
            Lift smaller probabilities to this value first. Without it, a probability of 0 stays 0.
        steps
            Run exactly this many plain IPF steps, whether or not the targets are met by then.
        tol
            The largest gap that may remain between a share and its target, relative to the target.
        reconcile
            If several margins disagree, adjust the later ones' targets until they agree with the earlier ones.
        on_fit
            A function to call with the `Fit`, before any row is written. For a LazyFrame, that is at `collect`.

        Returns
        -------
        DataFrame or LazyFrame
            The same rows, with the adjusted probabilities.

        Raises
        ------
        InputError
            At the call, for a missing column, a wrong type or an invalid option. When the rows are read (for a
            LazyFrame, at `collect`), for an invalid probability or weight, or a group without a target. Invalid
            targets are refused at the call if that can be told without the rows.
        InfeasibleError
            When the rows are read, if no shift can meet the targets, as when too many probabilities are 0.
        ConvergenceError
            When the rows are read, if the solver stops before it is within `tol`.

        Examples
        --------
        >>> voters = pl.DataFrame({"county": ["a", "a", "b", "b"], "p": [0.2, 0.5, 0.2, 0.5]})
        >>> turnout = pl.DataFrame({"county": ["a", "b"], "p": [0.65, 0.25]})
        >>> voters.calib.rake(turnout, by="county", suffix="_raked").with_columns(pl.col("p_raked").round(2))
        shape: (4, 3)
        ┌────────┬─────┬─────────┐
        │ county ┆ p   ┆ p_raked │
        │ ---    ┆ --- ┆ ---     │
        │ str    ┆ f64 ┆ f64     │
        ╞════════╪═════╪═════════╡
        │ a      ┆ 0.2 ┆ 0.5     │
        │ a      ┆ 0.5 ┆ 0.8     │
        │ b      ┆ 0.2 ┆ 0.13    │
        │ b      ┆ 0.5 ┆ 0.37    │
        └────────┴─────┴─────────┘
        """
        options = RakeOptions(
            by=by,
            weight=weight,
            classes=classes,
            kind=kind,
            suffix=suffix,
            keep_order=keep_order,
            unmatched=unmatched,
            missing=missing,
            unreachable=unreachable,
            floor=floor,
            steps=steps,
            tol=tol,
            reconcile=reconcile,
        )
        return Rake(self._source, targets, options).transform(as_record_callback(on_fit))

    def fit_rake(
        self,
        targets: Targets | Margin | Sequence[Margin],
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        classes: IntoColumns | Vector | None = None,
        kind: str = "shares",
        suffix: str = "",
        keep_order: bool | str = False,
        unmatched: str = "raise",
        missing: str = "raise",
        unreachable: str = "raise",
        floor: float = 0.0,
        steps: int | None = None,
        tol: float = 1e-9,
        reconcile: bool = False,
    ) -> Fit:
        """Find the shifts of `rake` without changing any row, so that you can inspect, store or `apply` them.

        Parameters
        ----------
        targets, by, weight, classes, kind, keep_order, unmatched, missing, unreachable, floor, steps, tol, reconcile
            As for `rake`.
        suffix
            Accepted so that `rake` and `fit_rake` can share their arguments. A fit does not keep it: give it to
            `apply`.

        Returns
        -------
        Fit
            Its `table` has each group's shifts. Its `diagnostics` have the shares before and after, and a `status`.

        Raises
        ------
        InputError, InfeasibleError, ConvergenceError
            As for `rake`, but always at the call, since the rows are read at once, even from a LazyFrame.

        Examples
        --------
        >>> voters = pl.DataFrame({"county": ["a", "a", "b", "b"], "p": [0.2, 0.5, 0.2, 0.5]})
        >>> turnout = pl.DataFrame({"county": ["a", "b"], "p": [0.65, 0.25]})
        >>> fit = voters.calib.fit_rake(turnout, by="county")
        >>> fit.diagnostics.select("county", pl.col("p_before", "p_after").round(2), "status")
        shape: (2, 4)
        ┌────────┬──────────┬─────────┬────────┐
        │ county ┆ p_before ┆ p_after ┆ status │
        │ ---    ┆ ---      ┆ ---     ┆ ---    │
        │ str    ┆ f64      ┆ f64     ┆ str    │
        ╞════════╪══════════╪═════════╪════════╡
        │ a      ┆ 0.35     ┆ 0.65    ┆ raked  │
        │ b      ┆ 0.35     ┆ 0.25    ┆ raked  │
        └────────┴──────────┴─────────┴────────┘
        """
        options = RakeOptions(
            by=by,
            weight=weight,
            classes=classes,
            kind=kind,
            suffix=suffix,
            keep_order=keep_order,
            unmatched=unmatched,
            missing=missing,
            unreachable=unreachable,
            floor=floor,
            steps=steps,
            tol=tol,
            reconcile=reconcile,
        )
        return as_fit(Rake(self._source, targets, options).fit())

    def exact_posterior(
        self,
        targets: Targets | Margin,
        *,
        by: IntoColumns | None = None,
        suffix: str = "",
        unmatched: str = "raise",
        missing: str = "raise",
        unreachable: str = "raise",
    ) -> FrameT:
        """Update each row's probability by Bayes' rule, given the exact number of events in its group.

        `rake` approximates this, well in large groups but not in groups of ten. The rows count as independent.

        Parameters
        ----------
        targets
            The whole number of events, for one column of probabilities. It takes the same forms as for `rake`, except
            a list of margins.
        by, suffix, unmatched, missing, unreachable
            As for `rake`.

        Returns
        -------
        DataFrame or LazyFrame
            The same rows, with the updated probabilities.

        Raises
        ------
        InputError
            As for `rake`, and if a target is not a whole number.
        InfeasibleError
            When the rows are read (for a LazyFrame, at `collect`), if a group cannot have that many events.

        Examples
        --------
        Exactly one of these three people voted:

        >>> block = pl.DataFrame({"p": [0.9, 0.5, 0.1]})
        >>> block.calib.exact_posterior({"p": 1}, suffix="_given_one").select(pl.all().round(3))
        shape: (3, 2)
        ┌─────┬─────────────┐
        │ p   ┆ p_given_one │
        │ --- ┆ ---         │
        │ f64 ┆ f64         │
        ╞═════╪═════════════╡
        │ 0.9 ┆ 0.89        │
        │ 0.5 ┆ 0.099       │
        │ 0.1 ┆ 0.011       │
        └─────┴─────────────┘
        """
        options = RakeOptions(
            by=by, kind="totals", suffix=suffix, unmatched=unmatched, missing=missing, unreachable=unreachable
        )
        return Rake(self._source, targets, options, method=Posterior).transform()

    def fit_shares(
        self,
        classes: IntoColumns | Vector,
        *,
        prior: Targets | Sequence[float],
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        missing: str = "raise",
    ) -> Fit:
        """Estimate how common each class is among these rows, from their probabilities alone.

        Use it when the balance of the classes has changed since the model was trained, and no totals are known. The
        probabilities must have been calibrated for the training data, and each class must still look as it did there.

        Parameters
        ----------
        classes
            The class columns, one column with the probability of an event, or a `Vector`.
        prior
            Each class's share in the training data, as a mapping, or as a list in the order of the classes.
        by, weight, missing
            As for `rake`.

        Returns
        -------
        Fit
            A rake to the most likely shares, which its `shares()` lists as `after`. `apply` moves the probabilities to
            them. The rows are read at once, even from a LazyFrame.

        Raises
        ------
        InputError
            For an invalid column, value or option, or a prior that does not give every class a share above 0.
        ConvergenceError
            If the search for the shares does not settle.

        Examples
        --------
        >>> rows = pl.DataFrame({"p": [0.75] * 7 + [0.25] * 3})
        >>> fit = rows.calib.fit_shares("p", prior={"p": 0.5})
        >>> fit.shares().select("class", pl.col("before", "after").round(2))
        shape: (1, 3)
        ┌───────┬────────┬───────┐
        │ class ┆ before ┆ after │
        │ ---   ┆ ---    ┆ ---   │
        │ str   ┆ f64    ┆ f64   │
        ╞═══════╪════════╪═══════╡
        │ p     ┆ 0.6    ┆ 0.9   │
        └───────┴────────┴───────┘
        """
        source = self._source
        classes = lists_as_vectors(source, classes, "class")
        options = RakeOptions(
            classes=classes,
            by=by,
            weight=weight,
            kind="shares",
            suffix="",
            unmatched="raise",
            missing=missing,
            unreachable="raise",
        )
        targets = prior_as_targets(source.schema, classes, prior)
        return as_fit(Rake(source, targets, options, method=UnknownShares).fit())

    def rank_flips(
        self, before: IntoColumns, after: IntoColumns, *, by: IntoColumns | None = None, top: int | None = None
    ) -> FrameT:
        """Count the pairs of rows that two columns put in opposite order, for example before and after a rake.

        The count is exact, and ties never count. The columns are held in memory, even from a LazyFrame.

        Parameters
        ----------
        before, after
            Two columns of numbers, or two equally long lists of columns, which are compared in pairs.
        by
            The columns within whose groups the rows are compared.
        top
            A number of rows. It adds `replaced`: how many of the `top` highest rows before are no longer among the
            `top` highest after.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each group and pair of columns, with the number of `pairs` of rows, how many of them `flipped`,
            and their `flipped_share`.

        Raises
        ------
        InputError
            At the call, for a missing column, a wrong type or lists of different lengths. When the rows are read (for
            a LazyFrame, at `collect`), for a null or NaN.

        Examples
        --------
        >>> rows = pl.DataFrame({"old": [0.1, 0.2, 0.3, 0.4], "new": [0.1, 0.2, 0.5, 0.4]})
        >>> rows.calib.rank_flips("old", "new", top=1).select("pairs", "flipped", "replaced")
        shape: (1, 3)
        ┌───────┬─────────┬──────────┐
        │ pairs ┆ flipped ┆ replaced │
        │ ---   ┆ ---     ┆ ---      │
        │ i64   ┆ i64     ┆ i64      │
        ╞═══════╪═════════╪══════════╡
        │ 6     ┆ 1       ┆ 1        │
        └───────┴─────────┴──────────┘
        """
        source = self._source
        return rank_flips(
            source,
            before=find_numbers(source.schema, before, "before"),
            after=find_numbers(source.schema, after, "after", repeats=True),
            by=find_keys(source.schema, by),
            top=top,
        )
