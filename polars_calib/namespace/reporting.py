"""The methods that draw charts and write the report. The work is done in `polars_calib.reporting`."""

from pathlib import Path
from typing import Any

import polars as pl
lazy import altair as alt

from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_keys
from polars_calib.inputs.forecasts import Forecast
from polars_calib.namespace.base import Namespace, find_forecasts
from polars_calib.scoring.schemes import Scheme
from polars_calib.scoring.schemes.fixed import Graded
lazy from polars_calib.reporting.document import Report
lazy from polars_calib.reporting.periods import Calendar, Every
lazy from polars_calib.reporting.reliability import reliability_chart
lazy from polars_calib.reporting.report import build_report
lazy from polars_calib.scoring.scores import Scoring


class ReportingMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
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
    ) -> "alt.TopLevelMixin":  # noqa: UP037  # `inspect` must work without Altair
        """Draw a reliability diagram, which shows how often events happened against how likely they were forecast.

        The points of a calibrated forecaster lie on the diagonal. The rows are read at once, even from a LazyFrame.

        Parameters
        ----------
        forecast, outcome, weight, cluster, trials, positive, rule, per_class, top_label
            As for `score`.
        by
            The columns whose groups each get a panel. The 24 largest groups are drawn.
        buckets
            As for `score`. Each bucket is a point. By default, small buckets are merged until each point can be read.
        confidence
            The level of the points' intervals, or None for no intervals.
        log_odds
            Whether to stretch the axes near 0 and 1. By default that is done if most forecasts lie near one end.

        Returns
        -------
        altair.TopLevelMixin
            An Altair chart. A notebook displays it, and its `save` writes an image or a page.

        Raises
        ------
        InputError
            For an invalid column, value or option.
        ImportError
            If the `plot` extra is not installed.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> games.calib.plot("p", "won").save("reliability.svg")
        """
        source = self._source
        scoring = Scoring(
            forecasts=find_forecasts(
                source, forecast, outcome, weight=weight, trials=trials, positive=positive, top_label=top_label
            ),
            by=find_keys(source.schema, by),
            cluster=find_keys(source.schema, cluster, role="cluster"),
            scheme=Graded() if buckets is None else buckets,
            rule=rule,
            per_class=per_class,
            confidence=confidence,
        )
        return reliability_chart(source, scoring, merge_buckets=buckets is None, log_odds=log_odds)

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
        """Write up the scores, the faults and the calls that would fix them, as one HTML page that opens offline.

        The rows are read at once, even from a LazyFrame.

        Parameters
        ----------
        forecast, outcome, by, weight, cluster, trials, positive, rule, per_class, top_label
            As for `score`.
        path
            The file to write. Without it, the report is returned.
        buckets
            As for `plot`.
        confidence
            The level of the intervals and tests.
        time
            A column of dates, datetimes or whole numbers. The report then shows each period, and looks for the one in
            which a change began.
        every
            The length of a period, such as "1d", "1w" or 7. By default it is chosen to give up to 60 periods.
        features
            Columns to search for segments in which the forecasts are off, as `segments` does.
        title
            The page's heading.

        Returns
        -------
        Report or None
            The page, which a notebook displays, or None if it was written to `path`.

        Raises
        ------
        InputError
            For an invalid column, value or option, or if the folder of `path` does not exist.
        ImportError
            If the `plot` extra is not installed.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> games.calib.report("p", "won", path="report.html", title="Last season")
        """
        source = self._source
        scoring = Scoring(
            forecasts=find_forecasts(
                source, forecast, outcome, weight=weight, trials=trials, positive=positive, top_label=top_label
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
