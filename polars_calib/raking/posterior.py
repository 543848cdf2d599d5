"""The exact posterior: each row's probability, given that its group has exactly T events.

A logit shift of all rows changes no such probability, so the group is first shifted until its q sum to T. The number
of events S then has the generating function G(z), the product of 1 - q + q z over the rows. For the M-th roots of
unity z, P(S = T) is the mean of G(z) / z^T, provided that S is never M away from T. Leaving one row out divides G by
its factor, so that row's posterior is

    q mean(G(z) z / z^T / (1 - q + q z)) / mean(G(z) / z^T).

G is negligible except near z = 1, so two dozen roots serve for a group of any size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import InputError
from polars_calib.frames import Schema, hidden
from polars_calib.inputs.margins import TargetTable
from polars_calib.key_text import describe, of_the_first
from polars_calib.raking.methods import RakeSolution, SolverInput
from polars_calib.raking.shifting import LogitShift
from polars_calib.solver import kernels
from polars_calib.solver.balancing import OutOfReach
from polars_calib.solver.blocks import Block
from polars_calib.solver.kernels import Factors
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.transforms import result_name
from polars_calib.text import listing

NEGLIGIBLE = 32  # what is left out has a probability below exp(-32), which is 1e-14
MOST_ROOTS = 24  # which that needs, at a variance near 16
_TERMS, _ROOTS, _CONSTANT, _VARIANCE = hidden("terms"), hidden("roots"), hidden("constant"), hidden("variance")


@dataclass(frozen=True)
class Posterior(LogitShift):
    """The posterior is q (c + the sum over the roots of (a + b q) / (1 - d q (1 - q))).

    The parameters are the shift, c, and then a, b and d for each root, or NaN where a group needs no more.
    """

    counts_events = True

    def check(self, targets: Sequence[TargetTable]) -> None:
        if len(targets) > 1 or targets[0].kind != "totals":
            raise InputError('The exact posterior takes one margin, whose kind is "totals".')
        if not self.classes.binary:
            raise InputError(f"The exact posterior takes one probability column, not {listing(targets[0].columns)}.")

    def add_first_sums(self, block: Block, running: RunningSums, n_cells: int) -> None:
        super().add_first_sums(block, running, n_cells)
        block.add(running, "certain", (block.values == 0)[::-1] * 1.0, n_cells)

    def solve(self, inputs: SolverInput) -> RakeSolution:
        counts = np.round(inputs.totals)  # of events and of non-events
        open_counts = counts - inputs.rows.sums["certain"]
        self._require_possible(inputs, counts, open_counts)
        is_open = (open_counts > 0).all(axis=0)
        shifts = super().solve(replace(inputs, totals=np.where(is_open, counts, np.nan))).parameters
        shifts[0, open_counts[0] == 0] = -np.inf
        shifts[0, open_counts[1] == 0] = np.inf

        factors = Factors.of(np.where(is_open, shifts, 0) * [[1], [0]])
        variance = inputs.rows.sum(partial(kernels.add_shifted, factors, "pairs"))["pairs0"][0]
        angle, roots = _choose_roots(variance, open_counts.max(axis=0))
        roots = np.where(is_open, roots, 0).astype(np.intp)
        sums = inputs.rows.sum(partial(_add_logarithms, factors, angle, roots))
        logarithms = [sums[f"root {root}"] for root in range(1, roots.max(initial=0) + 1)]
        terms = _terms(logarithms, angle, roots, events=counts[0])
        return RakeSolution(
            np.vstack([shifts, *terms]), after=np.where(np.isnan(counts), inputs.rows.sums["reached"], counts)
        )

    def _require_possible(self, inputs: SolverInput, counts: Array, open_counts: Array) -> None:
        levels = np.flatnonzero((open_counts < 0).any(axis=0))
        if len(levels):
            first = levels[0]
            ones, zeros = inputs.rows.sums["certain"][:, first]
            raise OutOfReach(
                f"In {describe(inputs.layout.cells, levels)}, the number of events is impossible. It is "
                f"{counts[0, first]:,.0f}, but the probabilities of 0 and 1 allow only {ones:,.0f} to "
                f"{inputs.weight[first] - zeros:,.0f}{of_the_first(levels)}. "
                "Fix the targets, or clip those probabilities.",
                levels,
            )

    @property
    def schema(self) -> Schema:
        return {**super().schema, _CONSTANT: pl.Float64(), _ROOTS: pl.Int64(), _TERMS: pl.List(pl.Float64)}

    def table(self, parameters: Array) -> list[pl.Series]:
        parameters = np.pad(parameters, [(0, max(5 - len(parameters), 0)), (0, 0)], constant_values=np.nan)
        terms = np.ascontiguousarray(parameters[2:].T)
        lengths = pl.Series(np.count_nonzero(~np.isnan(terms), axis=1), dtype=pl.Int64)
        return [
            *super().table(parameters[:1]),
            pl.Series(_CONSTANT, parameters[1]),
            (lengths // 3).alias(_ROOTS),
            pl.Series(_TERMS, terms).arr.to_list().list.head(pl.lit(lengths)),
        ]

    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        q = pl.col(result_name(0))
        rows = super().results(rows).with_columns((q * (1 - q)).alias(_VARIANCE))
        ratio = pl.sum_horizontal(_CONSTANT, *(_term(q, place) for place in range(MOST_ROOTS)))
        is_open = (pl.col(_ROOTS) > 0) & (q < 1)
        return rows.with_columns(pl.when(is_open).then((q * ratio).clip(0, 1)).otherwise(q).alias(result_name(0)))


def _term(q: pl.Expr, place: int) -> pl.Expr:
    a, b, d = (pl.col(_TERMS).list.get(3 * place + part, null_on_oob=True) for part in range(3))
    return pl.when(pl.col(_ROOTS) > place).then((a + b * q) / (1 - d * pl.col(_VARIANCE)))


def _choose_roots(variance: Array, farthest: Array) -> tuple[Array, Array]:
    """The angle between each group's roots, and how many above the real axis count. Those below are their conjugates.

    S cannot be more than `farthest` from T, and Bernstein's inequality says how far it goes in practice. M is odd,
    since z = -1 would divide by 0 for q = 1/2.
    """
    unlikely = NEGLIGIBLE / 3 + np.sqrt(NEGLIGIBLE**2 / 9 + 2 * NEGLIGIBLE * variance)
    half = np.ceil(np.fmin(farthest, unlikely) / 2)
    angle = 2 * np.pi / (2 * half + 1)
    # |G| is at most exp(-variance (1 - cos)), where leaving out a row takes up to 1/4 from the variance.
    widest = np.arccos(1 - NEGLIGIBLE / np.maximum(variance - 0.25, NEGLIGIBLE / 2))
    return angle, np.minimum(half, np.floor(widest / angle))


def _add_logarithms(
    factors: Factors, angle: Array, roots: Array, block: Block, running: RunningSums, n_cells: int
) -> None:
    """The logarithm of G at each root: that of its squared length, and its angle."""
    both, total = kernels.unnormalised(block, factors)
    shifted = block._replace(values=both / total, weight=None)
    for root in range(1, roots.max(initial=0) + 1):
        if shifted.cells is not None and roots.min() < root:
            shifted = shifted.take(np.flatnonzero(shifted.per_row(roots) >= root))
        q, against = shifted.values
        real = against + q * shifted.per_row(np.cos(root * angle))
        imaginary = q * shifted.per_row(np.sin(root * angle))
        parts = np.stack([np.log(real * real + imaginary * imaginary), np.arctan2(imaginary, real)])
        running.add(f"root {root}", shifted.cells, parts, n_cells)


def _terms(logarithms: list[Array], angle: Array, roots: Array, *, events: Array) -> list[Array]:
    """c, and then a, b and d for each root. 1 / (1 - q + q z) is (1 - q + q / z) / (1 - d q (1 - q))."""
    values = []  # of G(z) / z^T, doubled to stand for its conjugate too
    for root, (squared_length, phase) in enumerate(logarithms, 1):
        value = 2 * np.exp(squared_length / 2 + 1j * (phase - root * angle * events))
        values.append(np.where(root <= roots, value, 0))
    constant = divide(np.ones(len(roots)), 1 + np.sum(np.real(values), axis=0))
    terms = [constant]
    for root, value in enumerate(values, 1):
        z = np.exp(1j * root * angle)
        a = constant * np.real(value * z)
        b = constant * np.real(value * (1 - z))
        d = 4 * np.sin(root * angle / 2) ** 2
        terms += [np.where(root <= roots, part, np.nan) for part in (a, b, d)]
    return terms
