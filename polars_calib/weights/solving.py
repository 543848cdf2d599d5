"""Solves for weights within `bounds` and `trim`, and says which limits would work if these do not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.errors import ConvergenceError, InfeasibleError, InputError
from polars_calib.key_text import describe
from polars_calib.solver.blocks import Block
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.weights.options import NO_LIMITS, Limits
from polars_calib.weights.population import Population, is_whole
from polars_calib.weights.ratios import Ratios, add_limits, new_weights, ratio_of

USE_TRIM = (
    "With margins that are shares or percentages, and no design weights, limit a weight over the mean weight with "
    "`trim`, not `bounds`. If you do mean to limit the weights themselves, pass a `weight` of 1."
)


@dataclass(frozen=True, kw_only=True)
class OldWeights:
    """The old weights, by cell. A row of weight 0 is no part of the sample."""

    weight: Array
    count: Array
    extremes: tuple[Array, Array] | None = None  # the least and the largest, if they differ
    squares: Array | None = None
    rows: Rows | None = None  # whose one variable is the weight, if each row needs limits of its own

    @classmethod
    def of(cls, rows: Rows, *, row_by_row: bool) -> OldWeights:
        sums = rows.sums
        if "old" not in sums:
            return cls(weight=sums["rows"], count=sums["rows"])
        weight, count, squares = sums["old"]
        extremes = np.where(count > 0, sums["min_old"], 0), np.where(count > 0, sums["max_old"], 0)
        return cls(weight=weight, count=count, squares=squares, extremes=extremes, rows=rows if row_by_row else None)


@np.errstate(over="ignore")
def add_old_weights(block: Block, running: RunningSums, n_cells: int) -> None:
    """The first sums for `OldWeights.of`."""
    for old in block.values:
        block.add(running, "old", np.stack([old, old > 0, old * old]), n_cells)
        running.add_extreme("max_old", block.cells, old, n_cells)
        running.add_extreme("min_old", block.cells, np.where(old > 0, old, np.inf), n_cells)


@dataclass(frozen=True, kw_only=True)
class WeightSolver:
    old_weights: OldWeights
    population: Population
    bounds: Limits = NO_LIMITS
    trim: Limits = NO_LIMITS
    tol: float = 1e-9

    @cached_property
    def count(self) -> Array:
        """By cell, the rows that get a weight above 0."""
        return np.where(self.population.layout.sum_by_cell(self.population.totals == 0), 0, self.old_weights.count)

    @cached_property
    def mean(self) -> Array:
        """The mean weight that each group will have."""
        return divide(self.population.group_weight, self.population.by_group(self.count), 0)

    @cached_property
    def trim_limits(self) -> Array:
        """The least and the largest weight, by group."""
        most = np.full(len(self.mean), np.inf) if self.trim.high == np.inf else self.trim.high * self.mean
        return np.stack([self.trim.low * self.mean, most])

    @property
    def _trim_by_cell(self) -> Array:
        least, most = self.trim_limits[:, self.population.groups.of_cell]
        return np.stack([np.where(self.count > 0, least, 0), most])

    @cached_property
    def _rows(self) -> Rows:
        cells, old_weights = self.population.layout.cells, self.old_weights
        with_limits = partial(_with_limits, self.bounds, self._trim_by_cell)
        if old_weights.rows is not None:
            return old_weights.rows.view(with_limits, add_limits)
        alike = Block(
            divide(old_weights.weight, old_weights.count, 0)[None], old_weights.count, np.arange(cells.height)
        )
        return Rows.of(with_limits(alike), cells, add_limits)

    def solve(self) -> Array:
        """The shifts, by level."""
        if not self.population.layout.cells.height:
            return np.zeros(0)
        self._require_both_can_hold()
        try:
            return Ratios(self.population.layout, self.population.totals, self._rows).run(self.tol)
        except (InfeasibleError, ConvergenceError) as error:
            if not (self.bounds.given or self.trim.given):
                raise
            kind = ConvergenceError if isinstance(error, ConvergenceError) else InfeasibleError
            raise kind(f"{error} {self._limits_that_work()}") from None

    @np.errstate(over="ignore", invalid="ignore")  # squares that overflow give no effective size
    def new_sums(self, shifts: Array) -> Sums:
        """By cell: the new weights' `reached`, `squares`, `least` and `largest`."""
        old_weights, ratio = self.old_weights, ratio_of(self.population.layout.sum_by_cell(shifts))
        sums = self._rows.sum(partial(_add_new_sums, ratio))
        mean = divide(sums["reached"], old_weights.count, 0)
        if old_weights.extremes is None or old_weights.squares is None:
            return sums | {"least": mean, "largest": mean}
        if old_weights.rows is None:
            sums["squares"] = old_weights.squares * divide(sums["reached"], old_weights.weight, 0) ** 2
        limits = self._trim_by_cell
        ends = [_with_limits(self.bounds, limits, Block(old[None], None, None)) for old in old_weights.extremes]
        return sums | {"least": new_weights(ratio, ends[0]), "largest": new_weights(ratio, ends[1])}

    def require_bounds_are_meant(self) -> None:
        """For rows without design weights, whose margins may be shares or percentages in all but name."""
        group_weight, count = self.population.group_weight, self.population.by_group(self.old_weights.count)
        levels = self.population.layout.margins[0].keys.height // max(len(group_weight), 1)
        meanings_differ = np.abs(self.mean - 1) > 0.01  # with a mean of 1, a ratio is a weight
        are_shares = is_whole(group_weight, levels) & meanings_differ
        are_multiples = self.bounds.low < 1 < self.bounds.high
        # No weight can be as many times the mean as there are rows, so among percentages such a cap is a weight.
        caps_a_weight = (group_weight > 2) & (count <= self.bounds.high) & (self.bounds.high < np.inf)
        if are_multiples and (are_shares & ~caps_a_weight).any():
            raise InputError(USE_TRIM)

    def _require_both_can_hold(self) -> None:
        cells = np.flatnonzero(self._rows.sums["contradictions"])
        if len(cells):
            where = describe(self.population.layout.cells, cells)
            raise InfeasibleError(f"In {where}, no weight can meet both `bounds` and `trim`. Widen one of them.")

    def _limits_that_work(self) -> str:
        """Those that the weights have without any. If that fails too, the limits were not the cause."""
        free = replace(self, bounds=NO_LIMITS, trim=NO_LIMITS)
        new_sums = free.new_sums(free.solve())
        used = self.count > 0
        layout, totals = self.population.layout, self.population.totals
        advice = []
        if self.bounds.given:
            ratios = divide(new_sums["reached"], self.old_weights.weight)[used]
            needed = divide(totals, layout.sum_by_level(self.old_weights.weight))
            advice.append(_advice("bounds", self.bounds, needed, ratios))
        if self.trim.given:
            multiples = divide(
                np.stack([new_sums["least"], new_sums["largest"]]), self.mean[self.population.groups.of_cell]
            )
            needed = divide(totals, layout.sum_by_level(self.count) * self.mean[self.population.group_of_level])
            advice.append(_advice("trim", self.trim, needed, multiples[:, used]))
        return " ".join([*advice, "Limits between yours and those may work too."])


def _advice(option: str, limits: Limits, needed: Array, unlimited: Array) -> str:
    """`needed` is the mean of each level, which no limit can exclude."""
    low = _rounded(min(limits.low, np.nanmin(unlimited)), math.floor)
    high = _rounded(max(limits.high, np.nanmax(unlimited)), math.ceil)
    advice = f"`{option}=({low:g}, {'None' if high == np.inf else format(high, 'g')})` would work."
    if np.nanmax(needed) > limits.high:
        advice += f" No upper limit below {np.nanmax(needed):.4g} can."
    if np.nanmin(needed) < limits.low:
        advice += f" No lower limit above {np.nanmin(needed):.4g} can."
    return advice


def _rounded(value: float, outward: Callable[[float], int]) -> float:
    """To three digits."""
    if value in (0, np.inf):
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return outward(round(value / unit, 9)) * unit


def _with_limits(bounds: Limits, trim_limits: Array, block: Block) -> Block:
    """From old weights to the solver's rows. `trim_limits` has each cell's least and largest weight."""
    old = block.values[0]
    least, most = block.per_row(trim_limits)
    if bounds.high < np.inf:
        most = np.minimum(most, old * bounds.high)
    limits = np.stack([np.maximum(least, old * bounds.low), most])
    return block._replace(values=np.vstack([old, np.where(old > 0, limits, 0)]))


@np.errstate(over="ignore")
def _add_new_sums(ratio: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    new = new_weights(ratio, block)
    block.add(running, "reached", times(new, block.weight), n_cells)
    block.add(running, "squares", times(new * new, block.weight), n_cells)
