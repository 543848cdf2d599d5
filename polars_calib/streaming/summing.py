"""Adds up expressions by group and bucket.

This is a weighted histogram. Each bucket has two bins, one for its non-events and one for its events.

Batches are added into arrays, since with thousands of shuffled groups the memory of a streaming `group_by` grows with
the rows. Without groups, there are also two ordinary plans. One or two buckets are plain sums, which is faster. Up to a
few thousand are summed within each batch and then by a `group_by`, so that a lazy result can share its scan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.frames import hidden
from polars_calib.streaming.bin_sums import Binned, DenseSums, Halves, SparseSums, fits_in_array
from polars_calib.streaming.passes import BATCH_ROWS, GROUP, Pass, Selection
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.threads import in_threads

BUCKET = "bucket"
FEW_DENSE_VALUES = 4_000_000  # the largest array for buckets that are known to stay mostly empty
MOST_COUNTED_BINS = 16_384  # a batch within so few is summed on its own first, which is faster and more exact
MOST_PLANNED_COLUMNS = 64  # more would take too much memory at once, so the contributions then take turns
MOST_GROUPED_BUCKETS = 4096  # that a `group_by` adds up; with more, its memory grows with the rows
MOST_MASKED_BUCKETS = 2  # for so few, plain sums are twice as fast
BINS_PER_SLICE = 1000  # on average, so that cutting many parts costs little
FIRST_LOOK = 64  # rows
_BIN = "bin"


@dataclass(frozen=True)
class Contribution:
    """Which bin a row adds to, and what it adds. Each forecaster has one."""

    bin_number: pl.Expr  # 2 * bucket, plus 1 for an event, which gives the events' part of every sum at no cost
    terms: Mapping[str, pl.Expr | None]  # None counts the rows; the first term is 0 only in an empty bucket
    first_bucket: int = 0  # of those that it adds to


@dataclass(frozen=True, kw_only=True)
class Summing:
    """Gives a table of `group`, `bucket`, each term's sum, and the sums over events alone that are asked for."""

    contributions: Sequence[Contribution]  # all with the same terms
    buckets: int  # in each group
    event_parts: Mapping[str, str]  # from a term to the name of its sum over events
    planned: bool = True  # False if the batches come from no plan that could work out the contributions
    sparse: bool = False  # whether most buckets of a group stay empty, so that only those that occur should take memory
    total_only: str | None = None  # a term that matters only as each contribution's total, which is cheaper to add up

    @classmethod
    def by_group(cls, terms: Mapping[str, pl.Expr | None]) -> Summing:
        """One bucket for each group. The selection needs a key or a term that is not constant, to have any rows."""
        return cls(contributions=[Contribution(pl.lit(0), terms)], buckets=1, event_parts={})

    @cached_property
    def terms(self) -> list[str]:
        return list(self.contributions[0].terms)

    @cached_property
    def terms_by_bin(self) -> list[str]:
        return [name for name in self.terms if name != self.total_only]

    @cached_property
    def _in_plan(self) -> bool:
        few = len(self.contributions) == 1 or len(self.contributions) * (len(self.terms) + 1) <= MOST_PLANNED_COLUMNS
        return self.planned and few

    @property
    def _is_masked(self) -> bool:
        return len(self.contributions) == 1 and self.buckets <= MOST_MASKED_BUCKETS

    @cached_property
    def _first_buckets(self) -> Array:
        return np.array([each.first_bucket for each in self.contributions])

    @cached_property
    def _sums(self) -> list[str]:
        """The names of the table's sums."""
        return [*self.terms, *self.event_parts.values()]

    def _columns(self, place: int) -> dict[str, pl.Expr]:
        contribution = self.contributions[place]
        columns = {_BIN: contribution.bin_number, **contribution.terms}
        return {_column_name(name, place): values for name, values in columns.items() if values is not None}

    def select(self, selection: Selection) -> Selection:
        """The selection for `collector`."""
        if not self._in_plan:
            return selection
        columns: dict[str, pl.Expr] = {}
        for place in range(len(self.contributions)):
            columns |= self._columns(place)
        return replace(selection, steps=[*selection.steps, selection.columns], columns=columns)

    def rows_of(self, batch: pl.DataFrame, place: int, offsets: Array | None = None) -> tuple[Binned, Array | None]:
        """One contribution's bins, moved by `offsets`, with their terms. The term that is `total_only` comes apart."""
        if not self._in_plan:
            batch = batch.select(**self._columns(place))
        bins = batch.get_column(_column_name(_BIN, place)).to_numpy()
        bins = bins.astype(np.intp) if offsets is None else bins + offsets
        columns = [batch.get_column(_column_name(name, place), default=None) for name in self.terms]
        terms = [None if column is None else column.to_numpy() for column in columns]
        total_only = terms.pop(self.terms.index(self.total_only)) if self.total_only else None
        return Binned(bins, terms), total_only

    @np.errstate(all="ignore")  # a log loss may be infinite, and so may the difference of two
    def sums_of(self, halves: Halves, totals: Array) -> dict[str, Array]:
        """The table's sums. `totals` is the `total_only` term, as contributions by groups."""
        sums = {}
        for name, (non_events, events) in zip(self.terms_by_bin, halves.terms, strict=True):
            sums[name] = non_events + events
            if name in self.event_parts:
                sums[self.event_parts[name]] = events
        if self.total_only:
            sums[self.total_only] = self._placed(totals, halves.buckets)
        return {name: sums[name] for name in self._sums}

    def _placed(self, totals: Array, buckets: Array) -> Array:
        """Each total goes to its contribution's first bucket that has rows."""
        contribution, group = totals.nonzero()
        places = buckets.searchsorted(group * self.buckets + self._first_buckets[contribution])
        return sum_by(places, totals[contribution, group], len(buckets))

    def collector(self) -> BucketCollector:
        return BucketCollector(self)

    def as_pass(self, selection: Selection) -> Pass:
        """The contributions may use the selection's columns."""
        summed = self.select(selection)
        terms = {name: pl.col(name) for name in self._sums}
        merging = replace(
            self,
            contributions=[Contribution(pl.col(BUCKET) * 2, terms)],
            event_parts={},
            planned=False,
            total_only=None,
        )
        native = not selection.by and self.buckets <= MOST_GROUPED_BUCKETS
        return Pass(
            selection=summed,
            collector=self.collector,
            merger=merging.collector,
            aggregate=partial(self._aggregate, selection) if native else None,
            aggregate_is_faster=self._is_masked,
        )

    def _aggregate(self, selection: Selection, rows: pl.LazyFrame) -> pl.LazyFrame:
        if self._is_masked:
            return self._masked_sums(selection.plan(rows))
        schema = {BUCKET: pl.Int64, **dict.fromkeys(self._sums, pl.Float64)}
        by_batch = self.select(selection).plan(rows).map_batches(self._by_bucket, streamable=True, schema=schema)
        return by_batch.group_by(BUCKET).sum().with_columns(pl.lit(0, pl.Int64).alias(GROUP))

    def _by_bucket(self, batch: pl.DataFrame) -> pl.DataFrame:
        """One batch's sums, for the buckets that occur."""
        if batch.height > BATCH_ROWS:  # a long running sum loses digits
            return pl.concat(map(self._by_bucket, batch.iter_slices(BATCH_ROWS)))
        sums = np.zeros((len(self.terms_by_bin), 2 * self.buckets))
        totals = np.zeros((len(self.contributions), 1))
        for place in range(len(self.contributions)):
            rows, total_only = self.rows_of(batch, place)
            rows.add_to(sums)
            if total_only is not None:
                totals[place] = total_only.sum()
        halves = Halves.used_in(sums)
        return pl.DataFrame({BUCKET: halves.buckets, **self.sums_of(halves, totals)})

    def _masked_sums(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        (contribution,) = self.contributions
        one = pl.lit(1.0, pl.Float64)  # `pl.len()` wraps at 32 bits
        terms = {name: one if term is None else term for name, term in contribution.terms.items()}
        rows = rows.select(contribution.bin_number.alias(_BIN), **terms)
        bin_number = pl.col(_BIN)
        buckets = []
        for bucket in range(self.buckets):
            is_in_bucket, is_event = bin_number.is_between(2 * bucket, 2 * bucket + 1), bin_number == 2 * bucket + 1
            sums = {name: pl.when(is_in_bucket).then(name).sum() for name in self.terms}
            parts = {part: pl.when(is_event).then(name).sum() for name, part in self.event_parts.items()}
            place = {BUCKET: pl.lit(bucket, pl.Int64), GROUP: pl.lit(0, pl.Int64)}
            buckets.append(pl.struct(values.alias(name) for name, values in (sums | parts | place).items()))
        table = rows.select(sums=pl.concat_list(buckets)).explode("sums").unnest("sums")
        return table.filter(pl.col(self.terms[0]) != 0)


class BucketCollector:
    """Threads may share one."""

    def __init__(self, summing: Summing) -> None:
        self._summing = summing
        self._dense = DenseSums(len(summing.terms_by_bin))
        self._sparse = SparseSums()
        self._totals = RunningSums()  # under each contribution's place

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        width = 2 * self._summing.buckets
        values = n_groups * width * len(self._summing.terms_by_bin)
        dense = values <= FEW_DENSE_VALUES if self._summing.sparse else fits_in_array(values)
        nearby = _range_of(groups, most=MOST_COUNTED_BINS // width) if dense else None
        offsets = None
        if groups is not None:
            offsets = groups * width
            if nearby and nearby.start:
                offsets -= nearby.start * width
        for place in range(len(self._summing.contributions)):
            rows, total_only = self._summing.rows_of(batch, place, offsets)
            if total_only is not None:
                self._totals.add(str(place), groups, total_only, n_groups)
            if nearby:
                self._dense.add_nearby(rows, nearby.start * width, nearby.stop * width)
            elif dense:
                self._dense.add_scattered(rows, n_groups * width, kind=place)
            else:
                self._sparse.add(rows)

    def result(self, n_groups: int) -> pl.DataFrame:
        """A few groups at a time, so that the work fits the processor's cache and threads can share it."""
        self._dense.flush()
        totals = np.zeros((len(self._summing.contributions), n_groups))
        for place, by_group in self._totals.result(n_groups).items():
            totals[int(place)] = by_group
        parts = self._sparse.parts
        bins = self._dense.size + sum(len(part.bins) for part in parts)
        pieces = 1 + bins // max(4 * BATCH_ROWS, BINS_PER_SLICE * len(parts))
        step = 1 + n_groups // pieces
        groups = [slice(first, first + step) for first in range(0, max(n_groups, 1), step)]
        return pl.concat(map(pl.DataFrame, in_threads(partial(self._columns, totals), groups)))

    def _columns(self, totals: Array, groups: slice) -> dict[str, Array]:
        """The table of these groups."""
        width = 2 * self._summing.buckets
        start, stop = groups.start * width, groups.stop * width
        halves = self._dense.between(start, stop)
        if self._sparse.parts:
            parts = [part.between(start, stop) for part in self._sparse.parts]
            halves = Halves.of(Binned.sum_of([halves.by_bin(), *parts]))
        group = halves.buckets // self._summing.buckets
        bucket = halves.buckets - group * self._summing.buckets  # several times as fast as `divmod`
        return {BUCKET: bucket, **self._summing.sums_of(halves, totals[:, groups]), GROUP: group + groups.start}


def _column_name(term: str, place: int) -> str:
    return hidden(f"{term} of contribution {place}")


def _range_of(groups: Array | None, *, most: int) -> range | None:
    """From the first group to the last, unless those are more than `most`. A few rows usually show that they are."""
    if groups is None:
        return range(1) if most else None
    if np.ptp(groups[:FIRST_LOOK]) >= most:
        return None
    found = range(groups.min(), groups.max() + 1)
    return found if len(found) <= most else None
