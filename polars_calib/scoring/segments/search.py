"""The request for `segments`, from the rows to the table of findings."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, times
from polars_calib.errors import InputError
from polars_calib.frames import Schema, floats, hidden_names, indicator, select
from polars_calib.inputs.columns import Column, names_of, require_room, schema_of
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.inputs.options import require_between, require_confidence
from polars_calib.intervals import powers_fit
from polars_calib.keys import numbered_rows
from polars_calib.scoring.binary import BinaryColumns, BinaryForecasts
from polars_calib.scoring.positive import require_known_positive
from polars_calib.scoring.segments.features import FeatureLevels, coded
from polars_calib.scoring.segments.selection import Finding, Selector
from polars_calib.scoring.segments.tables import Records, Table, cell_numbers
from polars_calib.scoring.segments.tallying import ROWS, Axes, Plan, Tallies, Tallying
from polars_calib.streaming.passes import Selection
from polars_calib.streaming.sources import Source
from polars_calib.text import listing

MOST_FEATURES = 100
MOST_FINDINGS = 1000
MOST_SEGMENTS = 20_000_000
NEVER = 1e-13  # stands for a forecast of 0
_RESULTS = {
    "n": pl.Int64(),
    **dict.fromkeys(["mean_forecast", "base_rate", "ratio", "ratio_lower", "ratio_upper", "p_value"], pl.Float64()),
}


@dataclass(frozen=True, kw_only=True)
class Search:
    """A checked request. A multiclass forecast is searched by its top label."""

    forecasts: Forecasts
    features: list[Column]
    cluster: list[Column]
    depth: int = 2
    confidence: float = 0.95
    limit: int = 30
    off_by: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= len(self.features) <= MOST_FEATURES:
            raise InputError(f"`features` must name 1 to {MOST_FEATURES} columns, not {len(self.features):,}.")
        require_between(self.depth, "depth", 1, 2, whole=True)
        require_between(self.limit, "limit", 1, MOST_FINDINGS, whole=True)
        require_confidence(self.confidence)
        if self.off_by is not None:
            require_between(self.off_by, "off_by", 1, 1e9)
        require_room(self.features, ["forecast", *_RESULTS], role="feature")
        if any(feature.same_as(self.forecasts.outcome) for feature in self.features):
            raise InputError(
                f"The outcome {self.forecasts.outcome.name!r} cannot be a feature: it would explain itself."
            )

    @property
    def schema(self) -> Schema:
        return {"forecast": pl.String(), **dict.fromkeys(names_of(self.features), pl.String()), **_RESULTS}

    def run(self, source: Source) -> Any:
        return source.summary_of_parts(self._selection, self._collector, partial(self._finish, source), self.schema)

    def run_now(self, source: Source) -> pl.DataFrame:
        return self._finish(source, source.add_up(self._selection, self._collector))

    @cached_property
    def _scored(self) -> Forecasts:
        return replace(self.forecasts, top_label=self.forecasts.labels is not None)

    @cached_property
    def _binary_forecasts(self) -> BinaryForecasts:
        return BinaryForecasts.of(self._scored, [])

    @cached_property
    def _terms(self) -> dict[tuple[int, str], pl.Expr]:
        """By forecaster and name. A forecaster of counts has two streams, which add up."""
        terms: dict[tuple[int, str], pl.Expr] = {}
        for binary in self._binary_forecasts.binaries:
            for name, term in self._terms_of(binary).items():
                key = binary.forecaster, name
                terms[key] = terms[key] + term if key in terms else term
        return terms

    def _terms_of(self, binary: BinaryColumns) -> dict[str, pl.Expr]:
        rows = self._binary_forecasts.expressions(binary)
        n = times(indicator(rows.forecast.is_not_null() & rows.outcome.is_not_null()), rows.trials)
        # No factor could move a certain forecast, so its failure would never be explained.
        p = pl.when(rows.forecast == 0).then(NEVER).when(rows.forecast == 1).then(1 - 1e-9).otherwise(rows.forecast)
        p, y, weight = p.fill_null(0.0), rows.outcome.fill_null(0.0), times(n, rows.weight)
        terms = {"n": n, "observed": weight * y, "expected": weight * p, "expected_squared": weight * p * p}
        if rows.weight is not None:
            w2, w3 = weight * rows.weight, weight * rows.weight**2
            terms |= {"weight": weight, "w2": w2, "event_w2": w2 * y, "w3": w3, "event_w3": w3 * y}
        return terms

    @cached_property
    def _plan(self) -> Plan:
        terms = [_term_name(*key) for key in self._terms]
        clusters = hidden_names("cluster", len(self.cluster))
        return Plan(features=self.features, clusters=clusters, terms=terms, depth=int(self.depth))

    @cached_property
    def _keys(self) -> dict[str, pl.Expr]:
        codes = dict(zip(self._plan.codes, map(coded, self.features), strict=True))
        return codes | {name: key.values for name, key in zip(self._plan.clusters, self.cluster, strict=True)}

    @property
    def _selection(self) -> Selection:
        observed = self._binary_forecasts.selection
        return replace(
            observed,
            inputs=[*observed.inputs, *self.features, *self.cluster],
            steps=[*observed.steps, observed.columns],
            columns=self._keys | dict(zip(self._plan.terms, self._terms.values(), strict=True)),
        )

    @property
    def _collector(self) -> Any:
        sources = schema_of(replace(key, name=key.source) for key in [*self.features, *self.cluster])
        keys = pl.LazyFrame(schema=sources).select(**self._keys).collect_schema()
        return partial(Tallying, self._plan, pl.Schema({**keys, **dict.fromkeys(self._plan.terms, pl.Float64())}))

    def _finish(self, source: Source, tallies: Tallies) -> pl.DataFrame:
        rows = []
        if tallies.rows:
            self._require_sound(source, tallies.tables[0,])
            levels = {depth: self._levels(tallies, alone=depth == 1) for depth in (1, 2)}
            _require_few_segments(tallies, levels)
            of_records = [
                own.of_rows(tallies.records[code]) for own, code in zip(levels[1], self._plan.codes, strict=True)
            ]
            clusters = self._clusters(tallies.records)
            for forecaster, name in enumerate(self._scored.names):
                records = Records(of_records, self._sums(tallies.records, forecaster), clusters, tallies.sampled_share)
                tables = self._tables(tallies, levels, records, forecaster)
                selector = Selector(tables=tables, confidence=self.confidence, limit=int(self.limit))
                findings = selector.findings() if self.off_by is None else selector.beyond(self.off_by)
                rows += [(name, *self._row(finding)) for finding in findings]
        return pl.DataFrame(rows, schema=dict(self.schema), orient="row")

    @np.errstate(over="ignore")
    def _require_sound(self, source: Source, sums: pl.DataFrame) -> None:
        for forecaster in range(len(self._scored.names)):
            totals = {name: values.sum() for name, values in self._sums(sums, forecaster).items()}
            if "w2" in totals and totals["weight"] > 0 and not powers_fit(totals["w2"], power=3):
                raise InputError("The weights are too small or too large to be cubed. Rescale them.")
        if not sums[_term_name(0, "observed")].sum():
            require_known_positive(source, self.forecasts)

    def _levels(self, tallies: Tallies, *, alone: bool) -> list[FeatureLevels]:
        counts = [tallies.tables[place,][code, ROWS] for place, code in enumerate(self._plan.codes)]
        described = zip(self.features, counts, tallies.dropped_bits, strict=True)
        return [FeatureLevels.of(*feature, alone=alone) for feature in described]

    def _clusters(self, records: pl.DataFrame) -> Array | None:
        if not self.cluster:
            return None
        keys, clusters = numbered_rows(select(records, self._plan.clusters))
        if keys.height < 2:
            raise InputError(
                f"All rows are in one cluster of {listing(names_of(self.cluster))}, so nothing can be tested."
            )
        return clusters

    def _sums(self, table: pl.DataFrame, forecaster: int) -> dict[str, Array]:
        sums = {name: floats(table[_term_name(own, name)]) for own, name in self._terms if own == forecaster}
        return {"weight": sums["n"]} | sums

    def _tables(
        self, tallies: Tallies, levels: dict[int, list[FeatureLevels]], records: Records, forecaster: int
    ) -> list[Table]:
        """All rows, single features and pairs each get an equal share of the allowed false findings."""
        all_axes: list[Axes] = [(), *tallies.tables]
        of_depth = Counter(map(len, all_axes))
        tables = []
        for axes in all_axes:
            summed, own = tallies.tables[axes or (0,)], [levels[len(axes)][axis] for axis in axes]
            of_rows = [each.of_rows(summed[self._plan.codes[axis]]) for axis, each in zip(axes, own, strict=True)]
            cells = cell_numbers(own, of_rows, summed.height)
            size = math.prod(each.count for each in own)
            sums = {name: np.bincount(cells, values, size) for name, values in self._sums(summed, forecaster).items()}
            share = 1 / len(self._scored.names) / len(of_depth) / of_depth[len(axes)]
            tables.append(Table(axes=axes, levels=own, records=records, cell_sums=sums, share=share))
        return tables

    def _row(self, finding: Finding) -> tuple[Any, ...]:
        segment, table = finding.segment, finding.segment.table
        labels: list[str | None] = [None] * len(self.features)
        for axis, levels, span in zip(table.axes, table.levels, table.spans(segment.place), strict=True):
            labels[axis] = levels.labels[span]
        expected, observed = (segment.sum(name) / segment.sum("weight") for name in ("expected", "observed"))
        ratios = [observed / expected, finding.lower, finding.upper]
        if expected < 1.001 * NEVER:
            expected, ratios = 0, [math.inf] * 3
        n = round(segment.sum("n"))
        return (*labels, n, expected, observed, *ratios, math.exp(finding.log_p))


def _require_few_segments(tallies: Tallies, levels: dict[int, list[FeatureLevels]]) -> None:
    segments = sum(math.prod(len(levels[len(axes)][axis].spans) for axis in axes) for axes in tallies.tables)
    if segments > MOST_SEGMENTS:
        raise InputError(
            f"These features make {segments:,} segments, and the limit is {MOST_SEGMENTS:,}. "
            "Search fewer at a time, or pass `depth=1`."
        )


def _term_name(forecaster: int, name: str) -> str:
    return f"{name} of {forecaster}"
