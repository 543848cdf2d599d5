"""Means and shares of a survey sample, with their standard errors, from one pass of sums.

A *record* is the rows that share all their keys: domain, stratum, cluster, margins and text answers. Its sums are named
as products, of the design weight d and the value y: "ddy" is the sum of d * d * y.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide, times
from polars_calib.errors import InputError
from polars_calib.frames import TEXT, floats, frame_of, hidden, indicator, one_or_zero
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, holds_numbers, names_of, require_room, schema_of
from polars_calib.inputs.margins import TargetTable, all_keys
from polars_calib.inputs.options import require_confidence
from polars_calib.intervals import effective_size, powers_fit, t_quantile, wilson
from polars_calib.key_text import labels
from polars_calib.keys import numbered_rows
from polars_calib.streaming.passes import GROUP, Grouped, Pass, Selection, with_keys
from polars_calib.streaming.sources import Source
from polars_calib.streaming.summing import Summing
from polars_calib.weights.population import Population
from polars_calib.weights.ratios import ratio_of
from polars_calib.weights.solving import OldWeights, WeightSolver
from polars_calib.weights.variance import Deviations, Numbering, SampleDesign

RESULTS = {"column": pl.String(), "n": pl.Int64(), **dict.fromkeys(["mean", "se", "lower", "upper"], pl.Float64())}
MOST_ANSWERS = 1000
FEW_ANSWERS = 10  # on the rarer side of a share, counted as independent rows
LEAST_SPREAD = 1e-3  # values that vary by less, relative to their mean, are summed again around that mean
_UNWEIGHTED = {"sampled": "rows", "d": "rows", "dd": "rows", "ddy": "dy"}


class _Moments(NamedTuple):
    """By record, over the rows that have a value."""

    rows: Array
    sampled: Array  # those with a weight above 0
    d: Array
    dy: Array
    dd: Array
    ddy: Array
    ddyy: Array


@dataclass(frozen=True, kw_only=True)
class Estimation:
    """A checked request."""

    values: list[Column]
    by: list[Column]
    weight: Column | None
    strata: list[Column]
    cluster: list[Column]
    targets: list[TargetTable]
    rake_by: list[Column]
    ignore_nulls: bool
    confidence: float
    origins: Mapping[str, float] = field(default_factory=dict)  # what is taken from each value before it is summed

    def __post_init__(self) -> None:
        require_confidence(self.confidence)
        require_room(self.by, RESULTS)
        if not self.values:
            raise InputError("`estimate` needs a column of values.")
        for column in self.values:
            if not (holds_numbers(column.dtype) or isinstance(column.dtype, (pl.Boolean, *TEXT))):
                raise InputError(f"The column {column.name!r} must hold numbers, Booleans or text, not {column.dtype}.")

    def run(self, source: Source) -> Any:
        return source.summary(self._pass, self._finish, schema_of(self.by) | RESULTS)

    @property
    def _answers(self) -> list[Column]:
        return [column for column in self.values if isinstance(column.dtype, TEXT)]

    @property
    def _numbers(self) -> list[Column]:
        return [column for column in self.values if not isinstance(column.dtype, TEXT)]

    @property
    def _keys(self) -> list[Column]:
        """Under hidden names, since a later filter on a domain must not take its rows out of the design."""
        keys = [*self.by, *self.strata, *self.cluster, *all_keys(self.targets), *self._answers]
        return list({key.source: replace(key, name=hidden(key.source)) for key in keys}.values())

    @property
    def _pass(self) -> Pass:
        d = None if self.weight is None else self.weight.floats
        terms: dict[str, pl.Expr | None] = {"rows": None}
        if d is not None:
            terms |= {"sampled": indicator(d > 0), "d": d, "dd": d * d}
        for column in self._numbers:
            terms |= {f"{name} of {column.name}": term for name, term in self._terms(column, d).items()}
        inputs = [*self._numbers, *([] if self.weight is None else [self.weight])]
        checks = [rules.finite(column) for column in self._numbers if column.dtype.is_float()]
        checks += [rules.known(key) for key in [*self.strata, *self.cluster]]
        if self.weight is not None:
            checks.append(rules.weights(self.weight))
        columns = {column.source: column.values for column in inputs}
        selection = Selection(by=self._keys, inputs=inputs, rules=checks, columns=columns)
        return Summing.by_group(terms).as_pass(selection)

    def _terms(self, column: Column, d: pl.Expr | None) -> dict[str, pl.Expr]:
        y = indicator(column.values) if column.dtype == pl.Boolean else column.floats
        y = (y - self.origins.get(column.name, 0.0)).fill_null(0.0)
        known = indicator(column.values.is_not_null())
        dy = times(y, d)
        terms = {"rows": known, "dy": dy, "ddyy": dy * dy}
        if holds_numbers(column.dtype):
            terms["not 0 or 1"] = one_or_zero((column.floats != 0) & (column.floats != 1))
        if d is not None:
            terms |= {"sampled": indicator(column.values.is_not_null() & (d > 0)), "d": known * d}
            terms |= {"dd": known * d * d, "ddy": dy * d}
        return terms

    def _finish(self, source: Source, summed: Grouped[pl.DataFrame]) -> pl.DataFrame:
        records = _Records(summed)
        if not records.height:
            return pl.DataFrame(schema=schema_of(self.by) | RESULTS)
        squares = records.sums("dd")[records.sums("d") > 0]
        if not powers_fit(squares, power=2).all():
            raise InputError("The weights are too large or too small to be squared. Rescale them.")
        origins = self._far_origins(records)
        if origins and not self.origins:
            centred = replace(self, origins=origins)
            return centred._finish(source, source.run_pass(centred._pass))

        domains, domain_of_record = numbered_rows(records.keys(self.by))
        design = self._design(records, Numbering(domain_of_record, domains.height))
        parts = []
        for column in self.values:
            for name, moments in self._moments(records, column):
                is_share = self._holds_shares(records, column)
                results = self._results(design, moments, is_share=is_share)
                for end in ("mean", "lower", "upper"):
                    results[end] += self.origins.get(column.name, 0.0)
                    if is_share:
                        results[end] = results[end].clip(0, 1)
                columns = {GROUP: np.arange(domains.height), "column": [name] * domains.height, **results}
                parts.append(pl.DataFrame(columns, nan_to_null=True))
        return with_keys(domains, pl.concat(parts))

    def _holds_shares(self, records: _Records, column: Column) -> bool:
        return not holds_numbers(column.dtype) or not records.sums("not 0 or 1", column).any()

    def _far_origins(self, records: _Records) -> dict[str, float]:
        """Sums of squares would lose the spread of values such as timestamps to rounding."""
        origins = {}
        for column in self._numbers:
            dd, ddy, ddyy = (records.sums(name, column).sum() for name in ("dd", "ddy", "ddyy"))
            if not np.isfinite(ddyy):
                raise InputError(f"The squares of {column.name!r} add up to more than a float can hold. Rescale it.")
            if dd > 0 and ddyy - ddy / dd * ddy < LEAST_SPREAD**2 * ddyy and not self._holds_shares(records, column):
                origins[column.name] = float(ddy / dd)
        return origins

    def _moments(self, records: _Records, column: Column) -> Iterator[tuple[str, _Moments]]:
        """A number has one mean, and a text a share for each of its answers."""
        if not isinstance(column.dtype, TEXT):
            yield column.name, _Moments(*(records.sums(name, column) for name in _Moments._fields))
            return
        answers, answer_of_record = numbered_rows(records.keys([column]))
        if answers.height > MOST_ANSWERS:
            raise InputError(
                f"The column {column.name!r} has {answers.height:,} answers, and the limit is {MOST_ANSWERS:,}."
            )
        texts = answers.to_series().to_list()
        known = np.array([text is not None for text in texts])[answer_of_record]
        rows, sampled, d, dd = (records.sums(name) * known for name in ("rows", "sampled", "d", "dd"))
        for place, text in enumerate(texts):
            y = answer_of_record == place
            if text is not None:
                yield f"{column.name} = {text}", _Moments(rows, sampled, d=d, dy=d * y, dd=dd, ddy=dd * y, ddyy=dd * y)
        if not known.any():
            yield column.name, _Moments(rows, sampled, d=d, dy=d, dd=dd, ddy=dd, ddyy=dd)

    def _design(self, records: _Records, domains: Numbering) -> SampleDesign:
        strata, stratum_of_record = numbered_rows(records.keys(self.strata))
        clusters = None
        if self.cluster:
            nested = [replace(key, name=key.source) for key in [*self.strata, *self.cluster]]
            keys, cluster_of_record = numbered_rows(records.keys(nested))
            clusters = Numbering(cluster_of_record, keys.height)
        ratio, levels = self._raked(records)
        design = SampleDesign(
            domains=domains,
            strata=Numbering(stratum_of_record, strata.height),
            clusters=clusters,
            rows=records.sums("rows"),
            weight=records.sums("d"),
            squared_weight=records.sums("dd"),
            ratio=ratio,
            levels=levels,
        )
        lonely = np.flatnonzero(design.units < 2)
        if len(lonely):
            unit = "cluster" if self.cluster else "row"
            where = f"The stratum {labels(strata[lonely[:1]])[0]}" if self.strata else "The sample"
            advice = f" Merge each such stratum ({len(lonely):,} in all) with a similar one." if self.strata else ""
            raise InputError(f"{where} has only one {unit}, which shows no variance.{advice}")
        return design

    def _raked(self, records: _Records) -> tuple[Array, list[Array]]:
        """Each record's ratio of raked weight to design weight, and its level in each margin."""
        if not self.targets:
            return np.ones(records.height), []
        cells, cell_of_record = numbered_rows(records.keys(all_keys(self.targets)))
        weight, count = (Numbering(cell_of_record, cells.height).sum(records.sums(name)) for name in ("d", "sampled"))
        margins = [(target, target.collect()) for target in self.targets]
        population = Population.of(cells, weight, margins, by=names_of(self.rake_by), ignore_nulls=self.ignore_nulls)
        shifts = WeightSolver(old_weights=OldWeights(weight=weight, count=count), population=population).solve()
        layout = population.layout
        levels = [margin.span.start + margin.of_cell[cell_of_record] for margin in layout.margins]
        return ratio_of(layout.sum_by_cell(shifts))[cell_of_record], levels

    def _results(self, design: SampleDesign, moments: _Moments, *, is_share: bool) -> dict[str, Array]:
        domains = design.domains
        rows, sampled, d, dy, dd, ddy, ddyy = moments
        weight = domains.sum(design.ratio * d)
        mean = divide(domains.sum(design.ratio * dy), weight)
        centre = np.nan_to_num(mean)[domains.of_record]
        scale = divide(np.ones(len(weight)), weight, 0)[domains.of_record]
        cross = ddy - centre * dd
        second = np.maximum(ddyy - centre * ddy - centre * cross, 0)
        u = Deviations(first=(dy - centre * d) * scale, cross=cross * scale, second=second * scale * scale)
        freedom = design.degrees_of_freedom(sampled * (design.ratio > 0))
        se = np.where(freedom > 0, np.sqrt(design.variance(u)), np.nan)
        t = t_quantile(self.confidence, np.maximum(freedom, 1))
        lower, upper = mean - t * se, mean + t * se
        if is_share:
            size = effective_size(weight, domains.sum(design.ratio**2 * dd))
            least, most = _with_few_answers(mean.clip(0, 1), se, t, rows=size, clusters=freedom + 1)
            lower, upper = np.minimum(lower, least), np.maximum(upper, most)
        n = domains.sum(rows).astype(np.int64)
        return {"n": n, "mean": mean, "se": se, "lower": lower, "upper": upper}


def _with_few_answers(share: Array, se: Array, t: Array, *, rows: Array, clusters: Array) -> tuple[Array, Array]:
    """The range that the interval must include. Where one side has few answers, the standard error is a poor guide."""
    rarer = np.minimum(share, 1 - share)
    is_unanimous = rarer < 1e-12
    size = np.minimum(np.where(is_unanimous, clusters, divide(share * (1 - share), se**2, np.inf)), rows)
    is_fixed = ~is_unanimous & (se < 1e-8)  # by the strata or the margins
    has_few = (rarer * size < FEW_ANSWERS) & ~is_fixed
    lower, upper = wilson(share, size, t)
    return np.where(has_few, lower, share), np.where(has_few, upper, share)


class _Records:
    """The result of the pass. Without weights, some sums equal others and were not added up."""

    def __init__(self, summed: Grouped[pl.DataFrame]) -> None:
        self._sums = summed.result
        self._keys = summed.keys[summed.result[GROUP].to_numpy()] if summed.keys.width else frame_of([], self.height)

    @property
    def height(self) -> int:
        return self._sums.height

    def keys(self, keys: Sequence[Column]) -> pl.DataFrame:
        return frame_of([self._keys[hidden(key.source)].alias(key.name) for key in keys], self.height)

    def sums(self, name: str, column: Column | None = None) -> Array:
        if "d" not in self._sums.columns:
            name = _UNWEIGHTED.get(name, name)
        return floats(self._sums[name if column is None else f"{name} of {column.name}"])
