"""The `.calib` namespace of frames."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import polars as pl

from polars_calib.errors import InputError
from polars_calib.execution.partitions import Partitions
from polars_calib.execution.sources import Local, Source, now
from polars_calib.fitting.curves import Recalibrating
from polars_calib.fitting.fit import Fit
from polars_calib.fitting.matching import require_unmatched
from polars_calib.fitting.recalibration import fit_recalibration
from polars_calib.inputs.columns import Names
from polars_calib.inputs.forecasts import Forecast, Forecasts
from polars_calib.raking.flips import RankFlips
from polars_calib.raking.margins import Margin, Targets, WeightTargets
from polars_calib.raking.rake import Rake
from polars_calib.raking.shifting import Shifting
from polars_calib.raking.weights import Bounds, Weighting
from polars_calib.scoring.comparison import Comparison
from polars_calib.scoring.rollup import Rollup
from polars_calib.scoring.schemes import Nearest, Scheme
from polars_calib.scoring.tables import Scoring

if TYPE_CHECKING:
    import altair as alt

FrameT = TypeVar("FrameT", pl.DataFrame, pl.LazyFrame)


class Calib(Generic[FrameT]):
    """What `frame.calib` gives. Type checkers follow `Calib(frame)` and `frame.pipe(Calib)`.

    A DataFrame gives a DataFrame and a LazyFrame a LazyFrame. Names, types and arguments are checked at the call, and
    values when the rows are read. Transforms keep the rows, their order and the other columns. Summaries are sorted by
    their keys.
    """

    def __init__(self, frame: FrameT) -> None:
        if not isinstance(frame, pl.DataFrame | pl.LazyFrame | Partitions):
            raise InputError(f"`Calib` takes a Polars DataFrame or LazyFrame, not {type(frame).__name__}.")
        self._frame: FrameT = frame

    @property
    def _source(self) -> Source:
        # A clone, so that a lazy result is not affected by later changes to the frame.
        return self._frame if isinstance(self._frame, Partitions) else Local(self._frame.clone())

    def score(
        self,
        forecast: Forecast,
        outcome: str,
        *,
        by: Names | None = None,
        weight: str | None = None,
        trials: str | None = None,
        positive: Any = None,
        buckets: Scheme = Nearest(0.01),
        rule: str = "brier",
        per_class: bool = False,
        confidence: float | None = None,
    ) -> FrameT:
        """Score forecasts, and split the score into calibration and classification, in one scan.

        For buckets of n forecasts with x events and mean forecast p, `calibration_index` is the sum of
        (p n - x)^2 / n and `classification_index` the sum of x (n - x) / n. Lower is better for both.

        Parameters
        ----------
        forecast
            A column, a list of columns (one row each), or a mapping from outcome label to column (multiclass).
        outcome
            Boolean, or 0 and 1. Rows with a null forecast or outcome are left out and counted in `n_missing`.
        by, weight
            Group keys, and a column of finite weights of 0 or more.
        trials
            A column of counts. The outcome is then the number of events among them.
        positive
            The label of the event, if the outcome holds other labels.
        buckets
            `Nearest`, `Uniform`, `Edges`, `LogOdds`, `Quantile`, `Exact` or `Isotonic`.
        rule
            "brier" or "log".
        per_class
            For a mapping, score each class against the rest instead of summing them.
        confidence
            A level such as 0.95, which adds intervals, a bias-corrected calibration term and a test.

        Examples
        --------
        >>> frame = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "y": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> scores = Calib(frame).score("p", "y")
        >>> [round(value, 2) for value in scores["calibration_index", "classification_index"].row(0)]
        [0.29, 1.95]
        """
        source, forecasts = self._source, Forecasts.named(forecast, outcome, weight, trials, positive)
        scoring = Scoring(source.schema, forecasts, by, buckets, rule, per_class, confidence)
        return source.summary(lambda: scoring.scores(scoring.counting.run(source)), scoring.score_schema())

    def buckets(
        self,
        forecast: Forecast,
        outcome: str,
        *,
        by: Names | None = None,
        weight: str | None = None,
        trials: str | None = None,
        positive: Any = None,
        buckets: Scheme = Nearest(0.01),
        rule: str = "brier",
        per_class: bool = False,
        confidence: float | None = None,
    ) -> FrameT:
        """One row for each non-empty bucket, with the sums that `rollup` needs. Takes the arguments of `score`."""
        source, forecasts = self._source, Forecasts.named(forecast, outcome, weight, trials, positive)
        scoring = Scoring(source.schema, forecasts, by, buckets, rule, per_class, confidence)
        return source.summary(lambda: scoring.buckets(scoring.counting.run(source)), scoring.bucket_schema())

    def rollup(self, *, by: Names | None = None) -> FrameT:
        """From concatenated `buckets` tables, the `score` of their rows. Tables that don't line up are an error."""
        source = self._source
        rollup = Rollup(source.schema, by)
        return source.summary(partial(rollup.run, source), rollup.schema)

    def compare(
        self,
        forecasts: Names,
        outcome: str,
        *,
        baseline: str,
        by: Names | None = None,
        weight: str | None = None,
        cluster: Names | None = None,
        positive: Any = None,
        rule: str = "brier",
        confidence: float = 0.95,
    ) -> FrameT:
        """Each forecaster's score minus the baseline's on the rows that both have, with a paired t test.

        A negative `difference` beats the baseline. `cluster` names the columns that tie dependent rows together,
        such as the updates of one game.
        """
        source = self._source
        comparison = Comparison.checked(
            source.schema, forecasts, outcome, baseline, by, weight, cluster, positive, rule, confidence
        )
        return source.summary(partial(comparison.run, source), comparison.schema)

    def rake(
        self,
        targets: Targets | Margin | Sequence[Margin],
        *,
        by: Names | None = None,
        weight: str | None = None,
        classes: Names | pl.Expr | None = None,
        kind: str = "shares",
        suffix: str = "",
        unmatched: str = "raise",
        floor: float = 0.0,
        steps: int | None = None,
        tol: float = 1e-9,
        reconcile: bool = False,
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
            Names or a selector of all class columns, if only some have a target.
        kind
            "shares" of 1, "totals" of the weight, or "ratios" of which only the proportions matter.
        suffix
            Write the results beside the class columns instead of over them.
        unmatched
            "raise" for a group without a target, or "keep" to leave it unchanged.
        floor
            Lift probabilities to this value first. Otherwise a 0 stays 0.
        steps
            Run exactly this many plain IPF steps, and ask for no convergence.
        tol
            The largest gap between a share and its target, relative to the target.
        reconcile
            Shift later margins' targets until they agree with the first.

        Examples
        --------
        >>> raked = Calib(pl.DataFrame({"p": [0.2, 0.5]})).rake({"p": 0.65})
        >>> raked["p"].round(6).to_list()
        [0.5, 0.8]
        """
        source = self._source
        rake = Rake(source.schema, targets, by, weight, classes, kind, suffix, unmatched, floor, steps, tol, reconcile)
        return source.transform(partial(rake.transform, source), rake.outputs)

    def fit_rake(
        self,
        targets: Targets | Margin | Sequence[Margin],
        *,
        by: Names | None = None,
        weight: str | None = None,
        classes: Names | pl.Expr | None = None,
        kind: str = "shares",
        suffix: str = "",
        unmatched: str = "raise",
        floor: float = 0.0,
        steps: int | None = None,
        tol: float = 1e-9,
        reconcile: bool = False,
    ) -> Fit:
        """Find the shifts of `rake` now, to inspect, store or `apply`. A fit keeps no `suffix`: give it to `apply`."""
        source = self._source
        rake = Rake(source.schema, targets, by, weight, classes, kind, suffix, unmatched, floor, steps, tol, reconcile)
        return now(partial(rake.fit, source))[0]

    def fit_recalibration(
        self,
        forecast: Forecast,
        outcome: str,
        *,
        method: str,
        by: Names | None = None,
        weight: str | None = None,
        positive: Any = None,
    ) -> Fit:
        """Learn a curve from outcomes: "isotonic", "logistic", "beta" or, for a multiclass mapping, "temperature"."""
        return now(
            partial(
                fit_recalibration, self._source, Forecasts.named(forecast, outcome, weight, None, positive), method, by
            )
        )

    def apply(self, fit: Fit, *, suffix: str = "", unmatched: str = "raise") -> FrameT:
        """Apply any `Fit`, in one streaming pass. A group that it lacks is an error unless `unmatched="keep"`."""
        if not isinstance(fit, Fit):
            raise InputError(f"`apply` takes a Fit, not {type(fit).__name__}. Load a stored one with `calib.read_fit`.")
        require_unmatched(unmatched)
        source = self._source
        transform = (Shifting.of if fit.method == "rake" else Recalibrating)(fit, source.schema, suffix, unmatched)
        return source.transform(lambda: transform, transform.outputs)

    def rank_flips(self, before: Names, after: Names, *, by: Names | None = None) -> FrameT:
        """Count exactly the pairs of rows that `before` and `after` put in opposite order. Holds them in memory."""
        source = self._source
        flips = RankFlips(source.schema, before, after, by)
        return source.summary(partial(flips.run, source), flips.schema)

    def poststratify(
        self, targets: WeightTargets, *, weight: str | None = None, alias: str = "calibrated_weight"
    ) -> FrameT:
        """Add weights that meet one margin: a frame of keys and `total`, or {column: {level: total}}."""
        source = self._source
        weighting = Weighting(source.schema, targets, weight, None, alias, 1e-9)
        if len(weighting.targets) > 1:
            raise InputError(
                "`poststratify` takes one margin. Use `rake_weights` for several, or a frame of joint totals."
            )
        return source.transform(partial(weighting.transform, source), [alias])

    def rake_weights(
        self,
        margins: WeightTargets | Sequence[WeightTargets],
        *,
        weight: str | None = None,
        bounds: Bounds | None = None,
        alias: str = "calibrated_weight",
        tol: float = 1e-9,
    ) -> FrameT:
        """Add weights that sum to the totals of several margins. `bounds` limits new weight / old weight."""
        source = self._source
        return source.transform(
            partial(Weighting(source.schema, margins, weight, bounds, alias, tol).transform, source), [alias]
        )

    def plot(
        self,
        forecast: Forecast,
        outcome: str,
        *,
        by: Names | None = None,
        weight: str | None = None,
        trials: str | None = None,
        positive: Any = None,
        buckets: Scheme | None = None,
        rule: str = "brier",
        per_class: bool = False,
        confidence: float | None = 0.95,
        log_odds: bool | None = None,
    ) -> "alt.TopLevelMixin":
        """A reliability diagram, as an Altair chart. By default, buckets and axes are chosen to suit the forecasts."""
        from polars_calib.reporting.evidence import Evidence
        from polars_calib.reporting.reliability import reliability_chart

        forecasts = Forecasts.named(forecast, outcome, weight, trials, positive)
        return reliability_chart(Evidence(self._source, forecasts, by, buckets, rule, per_class, confidence), log_odds)

    def report(
        self,
        forecast: Forecast,
        outcome: str,
        *,
        path: str | Path,
        by: Names | None = None,
        weight: str | None = None,
        trials: str | None = None,
        positive: Any = None,
        buckets: Scheme | None = None,
        rule: str = "brier",
        per_class: bool = False,
        confidence: float = 0.95,
        title: str = "Calibration report",
    ) -> None:
        """Write one HTML file that opens offline, with scores, diagrams and the worst segments."""
        from polars_calib.reporting.evidence import Evidence
        from polars_calib.reporting.report import write_report

        forecasts = Forecasts.named(forecast, outcome, weight, trials, positive)
        write_report(Evidence(self._source, forecasts, by, buckets, rule, per_class, confidence), path, title)
