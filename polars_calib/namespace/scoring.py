"""The methods that judge forecasts against outcomes. The work is done in `polars_calib.scoring`."""

from typing import Any

import polars as pl

from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_keys
from polars_calib.inputs.forecasts import Forecast, Forecasts, Multiclass
from polars_calib.inputs.models import Models
from polars_calib.namespace.base import Namespace, find_forecasts
from polars_calib.scoring.schemes import Scheme
from polars_calib.scoring.schemes.fixed import Graded
from polars_calib.streaming.lengths import lists_as_vectors
lazy from polars_calib.scoring.bucket_table import bucket_table
lazy from polars_calib.scoring.comparison import Comparison, baseline_first
lazy from polars_calib.scoring.losses import loss_named
lazy from polars_calib.scoring.rollup import rollup
lazy from polars_calib.scoring.scores import Scoring
lazy from polars_calib.scoring.segments import Search


class ScoringMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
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
        """Measure how good probability forecasts are, and split the score into calibration and classification.

        Forecasts are calibrated if the events that they give 20% happen 20% of the time. They classify well if they
        tell events from non-events. To measure both, similar forecasts are put together in buckets. For a bucket of n
        forecasts with mean p, of which x came true, `calibration_index` adds (p n - x)^2 / n and
        `classification_index` adds x (n - x) / n. Lower is better for both. The rows are read once.

        Parameters
        ----------
        forecast
            A column of probabilities. For several classes, a `Vector` or a mapping from outcome label to column.
            Pass a list of either kind to score several forecasters.
        outcome
            The column that says what happened: Boolean, 0 and 1, or the label of a class. Rows with a null forecast
            or outcome are left out, and counted in `n_missing`.
        by
            The columns whose groups are each scored on their own.
        weight
            A column of weights from 0 to 1e270.
        cluster
            The columns that tie dependent rows together, such as the game that several updates belong to. It changes
            only the results that `confidence` adds.
        trials
            A column of counts, if a row stands for several trials. `outcome` is then the number of events among them.
        positive
            The label that counts as the event, such as "won", if the outcome is not Boolean or 0 and 1.
        buckets
            How to form the buckets: `Graded`, `Nearest`, `Uniform`, `Edges`, `LogOdds`, `Quantile`, `Exact` or
            `Isotonic`.
        rule
            "brier" for the mean squared error, or "log" for the log loss, which punishes confident mistakes harder.
        per_class
            With several classes, score each against the rest instead of summing over them.
        top_label
            With several classes, score only the largest probability, against whether its class happened.
        confidence
            A level such as 0.95. It adds intervals, a calibration term that is corrected for noise, and a p-value for
            the hypothesis that the forecasts are calibrated.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each group and forecaster. It has the score (`brier` or `log_loss`), the two indices, the same
            per unit of weight (`calibration` and `classification`), and further measures such as `skill` and `ece`.

        Raises
        ------
        InputError
            At the call, for a missing column, a wrong type or an invalid option. When the rows are read (for a
            LazyFrame, at `collect`), for an invalid value, such as a probability above 1 or a negative weight.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> scores = games.calib.score("p", "won")
        >>> scores.select("n", pl.col("brier", "calibration_index", "classification_index").round(2))
        shape: (1, 4)
        ┌─────┬───────┬───────────────────┬──────────────────────┐
        │ n   ┆ brier ┆ calibration_index ┆ classification_index │
        │ --- ┆ ---   ┆ ---               ┆ ---                  │
        │ i64 ┆ f64   ┆ f64               ┆ f64                  │
        ╞═════╪═══════╪═══════════════════╪══════════════════════╡
        │ 9   ┆ 0.25  ┆ 0.29              ┆ 1.95                 │
        └─────┴───────┴───────────────────┴──────────────────────┘
        """
        source = self._source
        scoring = Scoring(
            forecasts=find_forecasts(
                source, forecast, outcome, weight=weight, trials=trials, positive=positive, top_label=top_label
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
        """List the buckets behind `score`, to compare the mean forecast in each with how often the event happened.

        Parameters
        ----------
        forecast, outcome, by, weight, trials, positive, buckets, rule, per_class, top_label
            As for `score`.
        confidence
            A level such as 0.95. It adds an interval for `observed`, and the sums that `rollup` needs for intervals.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each group, forecaster and bucket that is not empty. Keep all the columns if you store the
            table for `rollup`.

        Raises
        ------
        InputError
            As for `score`.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> table = games.calib.buckets("p", "won", buckets=calib.Uniform(2))
        >>> table.select("lower", "upper", "n", pl.col("mean_forecast", "observed").round(2))
        shape: (2, 5)
        ┌───────┬───────┬─────┬───────────────┬──────────┐
        │ lower ┆ upper ┆ n   ┆ mean_forecast ┆ observed │
        │ ---   ┆ ---   ┆ --- ┆ ---           ┆ ---      │
        │ f64   ┆ f64   ┆ i64 ┆ f64           ┆ f64      │
        ╞═══════╪═══════╪═════╪═══════════════╪══════════╡
        │ 0.0   ┆ 0.5   ┆ 5   ┆ 0.2           ┆ 0.4      │
        │ 0.5   ┆ 1.0   ┆ 4   ┆ 0.9           ┆ 0.75     │
        └───────┴───────┴─────┴───────────────┴──────────┘
        """
        source = self._source
        scoring = Scoring(
            forecasts=find_forecasts(
                source, forecast, outcome, weight=weight, trials=trials, positive=positive, top_label=top_label
            ),
            by=find_keys(source.schema, by),
            scheme=buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        return bucket_table(scoring, source)

    def rollup(self, *, by: IntoColumns | None = None, confidence: float | None = None) -> FrameT:
        """Turn stored `buckets` tables into scores, without reading the forecasts again.

        Call it on the tables after `pl.concat`. A daily job can thus keep a small table, from which a year is scored.

        Parameters
        ----------
        by
            The tables' key columns to keep apart. The groups of any other key are added together.
        confidence
            As for `score`. The tables must have been made with `confidence` too, at any level.

        Returns
        -------
        DataFrame or LazyFrame
            What `score` would give for the rows behind the tables.

        Raises
        ------
        InputError
            At the call, if a column of `buckets` is missing. When the rows are read (for a LazyFrame, at `collect`),
            if the tables cannot be added up, because their buckets or rules differ.

        Examples
        --------
        >>> monday = pl.DataFrame({"p": [0.2, 0.9], "won": [0, 1]}).calib.buckets("p", "won")
        >>> tuesday = pl.DataFrame({"p": [0.6, 0.7], "won": [0, 1]}).calib.buckets("p", "won")
        >>> pl.concat([monday, tuesday]).calib.rollup().select("n", pl.col("brier").round(3))
        shape: (1, 2)
        ┌─────┬───────┐
        │ n   ┆ brier │
        │ --- ┆ ---   │
        │ i64 ┆ f64   │
        ╞═════╪═══════╡
        │ 4   ┆ 0.125 │
        └─────┴───────┘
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
        """Test whether forecasters score better than a baseline, by a paired t test on the rows that both have.

        Parameters
        ----------
        forecasts
            One or more forecasters, as for `forecast` in `score`.
        outcome, by, weight, positive, rule
            As for `score`.
        baseline
            The forecaster to compare them with.
        cluster
            The columns that tie dependent rows together, such as the game that several updates belong to. Each
            cluster then counts as one observation.
        confidence
            The level of the interval.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each group and forecaster. `difference` is its score minus the baseline's, so a negative one
            beats the baseline. `lower` and `upper` are its interval, and `p_value` tests whether it is 0.

        Raises
        ------
        InputError
            As for `score`.

        Examples
        --------
        >>> games = pl.DataFrame({"new": [0.2, 0.9, 0.4, 0.7], "old": 0.5, "won": [0, 1, 0, 1]})
        >>> result = games.calib.compare("new", "won", baseline="old")
        >>> result.select("forecast", pl.col("difference", "lower", "upper", "p_value").round(3))
        shape: (1, 5)
        ┌──────────┬────────────┬────────┬────────┬─────────┐
        │ forecast ┆ difference ┆ lower  ┆ upper  ┆ p_value │
        │ ---      ┆ ---        ┆ ---    ┆ ---    ┆ ---     │
        │ str      ┆ f64        ┆ f64    ┆ f64    ┆ f64     │
        ╞══════════╪════════════╪════════╪════════╪═════════╡
        │ new      ┆ -0.175     ┆ -0.279 ┆ -0.071 ┆ 0.013   │
        └──────────┴────────────┴────────┴────────┴─────────┘
        """
        source = self._source
        forecasts = lists_as_vectors(source, forecasts, "forecasts")
        baseline = lists_as_vectors(source, baseline, "baseline")
        found = baseline_first(source.schema, forecasts, baseline, outcome)
        labels, columns = found if isinstance(found, Models) else (None, found)
        comparison = Comparison(
            forecasts=Forecasts.of_columns(
                source.schema, columns, outcome, labels=labels, weight=weight, positive=positive
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            loss=loss_named(rule, sums_classes=labels is not None),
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
        """Find the parts of the data in which the forecasts are too high or too low.

        A segment is the rows with one value of a feature, or of each of two features, such as Android users in Brazil.
        A bias that all rows share is one finding, and a segment that another finding explains is left out.

        Parameters
        ----------
        forecast, outcome, weight, trials, positive
            As for `score`. A forecast of several classes is judged by its largest probability.
        features
            The columns to search. Numbers and dates with many values are cut into ranges.
        cluster
            The columns that tie dependent rows together, such as the user that several clicks belong to.
        depth
            1 to search single features only, or 2 to search their pairs too.
        confidence
            The chance that a calibrated forecaster has no finding in the whole search. It is also the level of the
            intervals.
        limit
            The largest number of findings for each forecaster.
        off_by
            A ratio such as 1.2. List instead the segments whose ratio is surely above it or below its inverse, even
            where several smaller faults add up to that. These segments may overlap.

        Returns
        -------
        DataFrame or LazyFrame
            One row for each finding, the surest first within each forecaster. Each feature's column has the segment's
            value, or null for any value. `ratio` is observed over expected events: above 1, the forecasts are too low.

        Raises
        ------
        InputError
            As for `score`. Also, when the rows are read, for a text feature with so many values that it must be an id.

        Examples
        --------
        >>> log = pl.DataFrame({"device": ["ios", "web"] * 200, "p": 0.5, "click": [1, 0, 1, 1] * 100})
        >>> log.calib.segments("p", "click", "device").select("device", "n", "mean_forecast", "base_rate", "ratio")
        shape: (1, 5)
        ┌────────┬─────┬───────────────┬───────────┬───────┐
        │ device ┆ n   ┆ mean_forecast ┆ base_rate ┆ ratio │
        │ ---    ┆ --- ┆ ---           ┆ ---       ┆ ---   │
        │ str    ┆ i64 ┆ f64           ┆ f64       ┆ f64   │
        ╞════════╪═════╪═══════════════╪═══════════╪═══════╡
        │ ios    ┆ 200 ┆ 0.5           ┆ 1.0       ┆ 2.0   │
        └────────┴─────┴───────────────┴───────────┴───────┘
        """
        source = self._source
        search = Search(
            forecasts=find_forecasts(source, forecast, outcome, weight=weight, trials=trials, positive=positive),
            features=find_keys(source.schema, features, role="features"),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            depth=depth,
            confidence=confidence,
            limit=limit,
            off_by=off_by,
        )
        return search.run(source)
