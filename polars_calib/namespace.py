"""The `.calib` namespace of frames."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import polars as pl

from polars_calib.errors import InputError
from polars_calib.fit import Fit
from polars_calib.inputs.columns import (
    IntoColumn,
    IntoColumns,
    find_columns,
    find_keys,
    find_numbers,
    find_optional_number,
)
from polars_calib.inputs.forecasts import Forecast, Forecasts, Multiclass
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.margins import Margin, Targets
from polars_calib.inputs.models import Models
from polars_calib.inputs.options import Gaps, require_choice
from polars_calib.inputs.vectors import Vector
from polars_calib.inputs.weight_margins import WeightTargets, weight_targets
from polars_calib.partitions.partitions import Partitions
from polars_calib.raking.applying import applying_rake
from polars_calib.raking.flips import rank_flips
from polars_calib.raking.options import RakeOptions
from polars_calib.raking.posterior import Posterior
from polars_calib.raking.rake import Rake
from polars_calib.raking.unknown_shares import UnknownShares, prior_as_targets
from polars_calib.recalibration.curves import applying_curves
from polars_calib.recalibration.learning import fit_recalibration
from polars_calib.reporting.document import Report
from polars_calib.reporting.evidence import Evidence
from polars_calib.reporting.periods import Calendar, Every
from polars_calib.reporting.reliability import reliability_chart
from polars_calib.reporting.report import build_report
from polars_calib.scoring.bucket_table import bucket_table
from polars_calib.scoring.comparison import Comparison, baseline_first
from polars_calib.scoring.losses import loss_named
from polars_calib.scoring.rollup import rollup
from polars_calib.scoring.schemes import Graded, Scheme
from polars_calib.scoring.scores import Scoring
from polars_calib.scoring.segments import Search
from polars_calib.storage.fits import FitRecord
from polars_calib.storage.sinks import sink_parquet
from polars_calib.streaming.lengths import with_lengths
from polars_calib.streaming.skips import count_skips, logging_skips
from polars_calib.streaming.sources import Eager, Lazy, Source
from polars_calib.streaming.transforms import Transform
from polars_calib.weights.applying import applying_weights
from polars_calib.weights.estimate import Estimation
from polars_calib.weights.options import Bounds, Limits, WeightOptions
from polars_calib.weights.weighting import Weighting

if TYPE_CHECKING:
    import altair as alt

FrameT = TypeVar("FrameT", pl.DataFrame, pl.LazyFrame)


class Calib(Generic[FrameT]):
    """What `frame.calib` gives. Type checkers follow `Calib(frame)` and `frame.pipe(Calib)`.

    A DataFrame gives a DataFrame and a LazyFrame a LazyFrame. Names, types and arguments are checked at the call, and
    values when the rows are read. Transforms keep the rows, their order and the other columns. Summaries are sorted by
    their keys. An argument that names a column also takes an expression, and one that names several takes selectors.
    """

    def __init__(self, frame: FrameT) -> None:
        if not isinstance(frame, pl.DataFrame | pl.LazyFrame | Partitions):
            refuse_foreign(frame, "`Calib`")
            raise InputError(f"`Calib` takes a Polars DataFrame or LazyFrame, not {type(frame).__name__}.")
        self._frame: FrameT = frame

    @property
    def _source(self) -> Source:
        if isinstance(self._frame, Partitions):
            return self._frame
        if isinstance(self._frame, pl.DataFrame):
            return Eager(self._frame)
        return Lazy(self._frame)

    def score(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        cluster: IntoColumns | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        buckets: Scheme = Graded(),
        rule: str = "brier",
        per_class: bool = False,
        top_label: bool = False,
        confidence: float | None = None,
    ) -> FrameT:
        """Score forecasts, and split the score into calibration and classification, in one scan.

        For buckets of n forecasts with x events and mean forecast p, `calibration_index` is the sum of
        (p n - x)^2 / n and `classification_index` the sum of x (n - x) / n. Lower is better for both.

        Parameters
        ----------
        forecast
            A column of probabilities or, for several classes, a `Vector` or a mapping from outcome label to column.
            A list of either kind gives a row each.
        outcome
            Boolean, or 0 and 1. Rows with a null forecast or outcome are left out and counted in `n_missing`.
        by, weight
            Group keys, and a column of finite weights of 0 or more.
        cluster
            The columns that tie dependent rows together, such as the updates of one game. Only the intervals and
            the test change.
        trials
            A column of counts. The outcome is then the number of events among them.
        positive
            The label of the event, if the outcome holds other labels.
        buckets
            `Graded`, `Nearest`, `Uniform`, `Edges`, `LogOdds`, `Quantile`, `Exact` or `Isotonic`.
        rule
            "brier" or "log".
        per_class
            For a mapping, score each class against the rest instead of summing them.
        top_label
            For a mapping, score the largest probability against whether its class happened.
        confidence
            A level such as 0.95, which adds intervals, a bias-corrected calibration term and a test.

        Examples
        --------
        >>> frame = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "y": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> scores = Calib(frame).score("p", "y")
        >>> [round(value, 2) for value in scores["calibration_index", "classification_index"].row(0)]
        [0.29, 1.95]
        """
        source = self._source
        scoring = Scoring(
            forecasts=Forecasts.find(
                source.schema,
                with_lengths(source, forecast, "forecast"),
                outcome,
                weight=weight,
                trials=trials,
                positive=positive,
                top_label=top_label,
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            scheme=buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        return scoring.run(source)

    def buckets(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        buckets: Scheme = Graded(),
        rule: str = "brier",
        per_class: bool = False,
        top_label: bool = False,
        confidence: float | None = None,
    ) -> FrameT:
        """One row for each non-empty bucket, with the sums that `rollup` needs. The arguments are as in `score`."""
        source = self._source
        scoring = Scoring(
            forecasts=Forecasts.find(
                source.schema,
                with_lengths(source, forecast, "forecast"),
                outcome,
                weight=weight,
                trials=trials,
                positive=positive,
                top_label=top_label,
            ),
            by=find_keys(source.schema, by),
            scheme=buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        return bucket_table(scoring, source)

    def rollup(self, *, by: IntoColumns | None = None, confidence: float | None = None) -> FrameT:
        """From concatenated `buckets` tables, the `score` of their rows. Tables that don't line up are an error.

        `confidence` adds `score`'s intervals and test. The tables must have been made with it, at any level.
        """
        source = self._source
        return rollup(source, find_keys(source.schema, by), confidence)

    def compare(
        self,
        forecasts: Forecast,
        outcome: IntoColumn,
        *,
        baseline: IntoColumn | Multiclass,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        cluster: IntoColumns | None = None,
        positive: Any = None,
        rule: str = "brier",
        confidence: float = 0.95,
    ) -> FrameT:
        """Each forecaster's score minus the baseline's on the rows that both have, with a paired t test.

        A negative `difference` beats the baseline. `cluster` names the columns that tie dependent rows together,
        such as the updates of one game.
        """
        source = self._source
        forecasts, baseline = with_lengths(source, forecasts, "forecasts"), with_lengths(source, baseline, "baseline")
        found = baseline_first(source.schema, forecasts, baseline, outcome)
        labels, columns = found if isinstance(found, Models) else (None, found)
        comparison = Comparison(
            forecasts=Forecasts.of_columns(
                source.schema, columns, outcome, labels=labels, weight=weight, positive=positive
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            loss=loss_named(rule, joint=labels is not None),
            confidence=confidence,
        )
        return comparison.run(source)

    def segments(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        features: IntoColumns,
        *,
        weight: IntoColumn | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        cluster: IntoColumns | None = None,
        depth: int = 2,
        confidence: float = 0.95,
        limit: int = 30,
        off_by: float | None = None,
    ) -> FrameT:
        """Search the features' values, and their pairs, for forecasts that are too high or too low, in one scan.

        Each finding is a row, worst first within each forecaster, and its `ratio` is observed over expected. A bias
        that all rows share is one finding, and a segment that another explains is left out.

        Parameters
        ----------
        features
            The columns to search. Numbers and dates with many values are cut into ranges.
        cluster
            The columns that tie dependent rows together, as for `compare`.
        depth
            1 for single features alone, or 2 for their pairs too.
        confidence
            The chance that a calibrated forecaster has no finding in the whole search, and the intervals' level.
        limit
            The most findings for each forecaster.
        off_by
            List instead the segments whose ratio is surely above this or below its inverse, even where several
            smaller faults add up to that. They may overlap.

        Examples
        --------
        >>> log = pl.DataFrame({"device": ["ios", "web"] * 200, "p": 0.5, "y": [1, 0, 1, 1] * 100})
        >>> Calib(log).segments("p", "y", "device")["device", "ratio"].rows()
        [('ios', 2.0)]
        """
        source = self._source
        forecast = with_lengths(source, forecast, "forecast")
        search = Search(
            forecasts=Forecasts.find(source.schema, forecast, outcome, weight=weight, trials=trials, positive=positive),
            features=find_keys(source.schema, features, role="features"),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            depth=depth,
            confidence=confidence,
            limit=limit,
            off_by=off_by,
        )
        return search.run(source)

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
        """Shift class probabilities until their weighted means meet the targets, or raise.

        Row i becomes q_ij = m_ij exp(s_j) / sum_k m_ik exp(s_k), with one shift vector s for each group.

        Parameters
        ----------
        targets
            A mapping from class column to number, a frame of keys and class columns, or a list of `Margin`.
            One class column is the binary logit shift.
        by, weight
            Group keys, and a column of finite weights of 0 or more. A key that the targets lack reuses them.
        classes
            Names or a selector of all class columns, if only some have a target. Or a `Vector`, whose labels then
            key the targets.
        kind
            "shares" of 1, "totals" of the weight, or "ratios" of which only the proportions matter.
        suffix
            Write the results beside the class columns instead of over them.
        keep_order
            A class column, to keep the rows' order on it within each group, or True, to keep it on every class.
        unmatched
            "raise" for a group without a target, or "keep" to leave it unchanged.
        missing
            "raise" for nulls, or "keep" to leave rows without a prediction unchanged and take a null target for none.
        unreachable
            "raise" for a group whose targets cannot be met, or "keep" to leave it unchanged.
        floor
            Lift probabilities to this value first. Otherwise a 0 stays 0.
        steps
            Run exactly this many plain IPF steps, and ask for no convergence.
        tol
            The largest gap between a share and its target, relative to the target.
        reconcile
            Shift later margins' targets until they agree with the first.
        on_fit
            Called with the `Fit` once it is found, before any row is written. For a LazyFrame that is at collect.

        Examples
        --------
        >>> raked = Calib(pl.DataFrame({"p": [0.2, 0.5]})).rake({"p": 0.65})
        >>> raked["p"].round(6).to_list()
        [0.5, 0.8]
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
        return Rake(self._source, targets, options).transform(_with_fit(on_fit))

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
        """Find the shifts of `rake` now, to inspect, store or `apply`. A fit keeps no `suffix`: give it to `apply`."""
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
        return Fit.of(Rake(self._source, targets, options).fit())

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
        """Each row's probability, given that its group has exactly this many events. `rake` approximates that.

        The targets are whole numbers for one probability column, and the rows count as independent. A number that
        the rows cannot have is an `InfeasibleError`. The options are those of `rake`.

        Examples
        --------
        >>> posterior = Calib(pl.DataFrame({"p": [0.9, 0.5, 0.1]})).exact_posterior({"p": 1})
        >>> posterior["p"].round(3).to_list()
        [0.89, 0.099, 0.011]
        """
        options = RakeOptions(
            by=by, kind="totals", suffix=suffix, unmatched=unmatched, missing=missing, unreachable=unreachable
        )
        return Rake(self._source, targets, options, form=Posterior).transform()

    def fit_shares(
        self,
        classes: IntoColumns | Vector,
        *,
        prior: Targets | Sequence[float],
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        missing: str = "raise",
    ) -> Fit:
        """Estimate the classes' shares among these rows, and give a `Fit` that moves the probabilities to them.

        It is a rake whose targets are unknown, as after a change in class balance. The probabilities must have been
        calibrated for the training data, whose shares `prior` maps each class to. The fit's `shares()` has the
        maximum-likelihood shares as `after`. The other arguments are those of `rake`.

        Examples
        --------
        >>> rows = pl.DataFrame({"p": [0.75] * 7 + [0.25] * 3})
        >>> Calib(rows).fit_shares("p", prior={"p": 0.5}).shares()["after"].round(6).item()
        0.9
        """
        source = self._source
        classes = with_lengths(source, classes, "class")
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
        return Fit.of(Rake(source, targets, options, form=UnknownShares).fit())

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
        """Learn from outcomes a curve that corrects the forecast, for `apply`. Other arguments are as for `score`.

        Parameters
        ----------
        method
            "isotonic", "logistic" or "beta" for one column; "temperature" or "vector" for a multiclass forecast.
        floor
            Keep the results this far from 0 and 1.
        pool
            Pull each group's curve toward the overall one, as far as its evidence is weak. A group that the fit never
            saw then gets the overall curve.
        """
        source = self._source
        forecast = with_lengths(source, forecast, "forecast")
        forecasts = Forecasts.find(source.schema, forecast, outcome, weight=weight, trials=trials, positive=positive)
        keys = find_keys(source.schema, by)
        return Fit.of(fit_recalibration(source, forecasts, keys, method=method, floor=floor, pool=pool))

    def apply(
        self,
        fit: Fit,
        *,
        suffix: str = "",
        unmatched: str = "raise",
        missing: str = "raise",
        unreachable: str = "raise",
    ) -> FrameT:
        """Apply any `Fit`, in one streaming pass.

        Parameters
        ----------
        suffix
            Write the results beside their columns instead of over them.
        unmatched
            "raise" for a group that the fit lacks, or "keep" to leave its rows unchanged.
        missing
            The same for a row with null probabilities. Under a recalibration, nulls always stay null.
        unreachable
            The same for a row that allows only classes whose target was 0.
        """
        source = self._source
        gaps = Gaps(unmatched=unmatched, missing=missing, unreachable=unreachable)
        return source.transform(logging_skips(_applying(fit, source, suffix, gaps)))

    def count_skipped(
        self, fit: Fit, *, unmatched: str = "raise", missing: str = "raise", unreachable: str = "raise"
    ) -> dict[str, int]:
        """Count now, by reason, the rows that `apply` would leave unchanged with these options."""
        source = self._source
        gaps = Gaps(unmatched=unmatched, missing=missing, unreachable=unreachable)
        return count_skips(source, _applying(fit, source, "", gaps))

    def rank_flips(
        self, before: IntoColumns, after: IntoColumns, *, by: IntoColumns | None = None, top: int | None = None
    ) -> FrameT:
        """Count exactly the pairs of rows that `before` and `after` put in opposite order. Holds them in memory.

        With `top`, `replaced` says how many of that many highest rows before are not among as many highest after.
        """
        source = self._source
        return rank_flips(
            source,
            before=find_numbers(source.schema, before, "before"),
            after=find_numbers(source.schema, after, "after", repeats=True),
            by=find_keys(source.schema, by),
            top=top,
        )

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
        """Add weights that meet one margin. The arguments are those of `rake_weights`."""
        options = WeightOptions(
            by=by, weight=weight, kind=kind, trim=Limits.of(trim, "trim"), missing=missing, alias=alias
        )
        weighting = Weighting(self._source, targets, options)
        if len(weighting.targets) > 1:
            raise InputError(
                "`poststratify` takes one margin. Use `rake_weights` for several, or a frame of joint totals."
            )
        return weighting.transform()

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
        """Add the weights that meet all margins and are nearest to the old ones, or raise.

        Parameters
        ----------
        margins
            Each is a frame of keys and `total`, {column: {level: total}}, or a `Margin`.
        by
            Groups, such as waves, that are each weighted on their own. A margin without that key serves them all.
        weight
            The design weights to start from. Without them each row starts at 1.
        kind
            "totals" of the weight, "shares" of 1 or 100, or "ratios" of which only the proportions matter. Under the
            last two, each group keeps its total weight.
        bounds
            The lowest and the highest new weight / old weight. Either may be None.
        trim
            The lowest and the highest weight / mean weight of its group. Either may be None.
        missing
            "raise" for rows whose key is null, or "ignore" to keep their share of the starting weight in that margin.
        alias
            The name of the new column.
        tol
            The largest gap between a level's weight and its target, relative to the target.
        on_fit
            Called with the `Fit` once it is found, as in `rake`.

        Examples
        --------
        >>> poll = pl.DataFrame({"sex": ["m", "m", "m", "f"]})
        >>> weighted = Calib(poll).rake_weights({"sex": {"m": 48, "f": 52}}, kind="shares")
        >>> weighted["calibrated_weight"].round(2).to_list()
        [0.64, 0.64, 0.64, 2.08]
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
        return Weighting(self._source, margins, options).transform(_with_fit(on_fit))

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
        """Find the weights of `rake_weights` now, to see their balance and design effect, or to store or `apply`."""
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
        return Fit.of(Weighting(self._source, margins, options).fit())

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
        """Weighted means and shares, with linearised standard errors as in R's survey, in one scan.

        Parameters
        ----------
        values
            Numbers give a mean, Booleans a share, and text a share for each answer. Nulls are left out of the mean,
            but their rows stay in the design.
        by
            Domains: parts of the one sample, each with its own estimate.
        weight
            The weights or, with `margins`, the design weights.
        strata, cluster
            How the sample was drawn. Clusters nest in strata, and a stratum needs two or more.
        margins, rake_by, kind, missing
            As for `rake_weights`, where `rake_by` is `by`. The sample is raked first, and the errors allow for that.
        confidence
            The level of `lower` and `upper`.

        Examples
        --------
        >>> Calib(pl.DataFrame({"y": [1, 2, 3, 6]})).estimate("y").select(pl.col("mean", "se").round(2)).row(0)
        (3.0, 1.08)
        """
        source = self._source
        require_choice(missing, "missing", ["raise", "ignore"])
        groups = find_keys(source.schema, rake_by, role="rake_by")
        if groups and margins is None:
            raise InputError("`rake_by` names groups to rake on their own, so it needs `margins`.")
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

    def plot(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        cluster: IntoColumns | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        buckets: Scheme | None = None,
        rule: str = "brier",
        per_class: bool = False,
        top_label: bool = False,
        confidence: float | None = 0.95,
        log_odds: bool | None = None,
    ) -> "alt.TopLevelMixin":
        """A reliability diagram, as an Altair chart. By default, points and axes suit the forecasts."""
        source = self._source
        scoring = Scoring(
            forecasts=Forecasts.find(
                source.schema,
                with_lengths(source, forecast, "forecast"),
                outcome,
                weight=weight,
                trials=trials,
                positive=positive,
                top_label=top_label,
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            scheme=Graded() if buckets is None else buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        return reliability_chart(Evidence(source, scoring, merge_buckets=buckets is None, with_overall=False), log_odds)

    def report(
        self,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        path: str | Path | None = None,
        by: IntoColumns | None = None,
        weight: IntoColumn | None = None,
        cluster: IntoColumns | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        buckets: Scheme | None = None,
        rule: str = "brier",
        per_class: bool = False,
        top_label: bool = False,
        confidence: float = 0.95,
        time: IntoColumn | None = None,
        every: Every | None = None,
        features: IntoColumns | None = None,
        title: str = "Calibration report",
    ) -> Report | None:
        """One HTML page that opens offline, with the scores, the faults and the calls that would fix them.

        Parameters
        ----------
        path
            The file to write. Without one, the report is returned, and a notebook displays it.
        time
            Dates, datetimes or integer periods, to show each period and find where a change began.
        every
            The length of a period, such as "1d", "1w" or 7. By default there are up to 60 periods.
        features
            Columns to search for segments whose forecasts are off, as `segments` does.
        """
        source = self._source
        scoring = Scoring(
            forecasts=Forecasts.find(
                source.schema,
                with_lengths(source, forecast, "forecast"),
                outcome,
                weight=weight,
                trials=trials,
                positive=positive,
                top_label=top_label,
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            scheme=Graded() if buckets is None else buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        calendar = Calendar.find(source.schema, time, every)
        searched = find_keys(source.schema, features, role="features")
        report = build_report(source, scoring, calendar, searched, merge_buckets=buckets is None, title=title)
        if path is None:
            return report
        report.save(path)
        return None

    def sink_parquet(self, path: str | Path, *, partition_by: IntoColumns = (), overwrite: bool = False) -> None:
        """Write a Parquet file or folder that appears whole or not at all. If the job fails, an old one stays.

        Parameters
        ----------
        path
            A file, which may be the plan's own input. Without an extension, or with `partition_by`, a folder.
        partition_by
            The keys of Hive folders.
        overwrite
            Replace a folder that this package did not write, and lose all that is in it.
        """
        if isinstance(self._frame, Partitions):
            self._frame.sink_parquet(path, partition_by=partition_by, overwrite=overwrite)
        else:
            sink_parquet(self._frame.lazy(), path, partition_by=partition_by, overwrite=overwrite)


def _with_fit(on_fit: Callable[[Fit], object] | None) -> Callable[[FitRecord], object] | None:
    if on_fit is None:
        return None
    return lambda record: on_fit(Fit.of(record))


def _applying(fit: Fit, source: Source, suffix: str, gaps: Gaps) -> Transform:
    if not isinstance(fit, Fit):
        raise InputError(f"`apply` takes a Fit, not {type(fit).__name__}. Load a stored one with `calib.read_fit`.")
    if fit.method == "rake":
        return applying_rake(fit, source.schema, suffix=suffix, gaps=gaps)
    if fit.method == "weights":
        return applying_weights(fit, source.schema, suffix=suffix, unmatched=gaps.unmatched)
    return applying_curves(fit, source.schema, suffix=suffix, unmatched=gaps.unmatched)
