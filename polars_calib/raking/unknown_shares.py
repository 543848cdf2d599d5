"""A rake whose targets are the maximum-likelihood shares of the rows, given the shares in the training data.

With a = m / prior, the shares s maximise the mean of log(s . a), less their sum, over s >= 0. Saerens et al.'s EM
converges to the same point, but slowly. Here each pass sums the gradient and the Hessian, and a Newton step that
keeps s >= 0 is solved on those sums, so a class that has vanished gets exactly 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.errors import ConvergenceError, InputError
from polars_calib.frames import Frame, Schema
from polars_calib.inputs.class_margins import class_columns
from polars_calib.inputs.columns import names_of
from polars_calib.inputs.margins import Margin, TargetTable
from polars_calib.key_text import describe
from polars_calib.logs import logger
from polars_calib.raking.methods import RakeSolution, SolverInput
from polars_calib.raking.shifting import LogitShift
from polars_calib.solver import kernels
from polars_calib.solver.blocks import Block
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.text import listing

MOST_PASSES = 200
MOST_HESSIAN_ENTRIES = 50_000_000  # groups times classes squared
RIDGE = 1e-12  # for classes that the rows cannot tell apart
FAST_PIVOTS = 10
ROUNDING = 1e-13  # of the mean log likelihood


@dataclass(frozen=True)
class UnknownShares(LogitShift):
    """The totals come from the prior."""

    def check(self, targets: Sequence[TargetTable]) -> None:
        lacking = [name for name in names_of(self.classes.columns) if name not in targets[0].columns]
        if lacking or len(targets) > 1:
            raise InputError(
                f"`prior` must be one table with a share for every class, but it lacks {listing(lacking)}."
            )

    def add_first_sums(self, block: Block, running: RunningSums, n_cells: int) -> None:
        kernels.add_unshifted(block, running, n_cells)  # its own solver has no use for the rows' sharpness

    def solve(self, inputs: SolverInput) -> RakeSolution:
        weight = inputs.weight
        prior = np.where(weight > 0, divide(inputs.totals, weight), 1)
        self._require_usable(inputs, prior)
        shares = _most_likely(inputs, prior)
        with np.errstate(divide="ignore"):
            shifts = self._of_columns(np.log(np.where(weight > 0, shares, 1) / prior))
        return RakeSolution(shifts, after=shares * weight, totals=np.where(weight > 0, shares * weight, np.nan))

    def _require_usable(self, inputs: SolverInput, prior: Array) -> None:
        absent = np.flatnonzero(~(prior > 0).all(axis=1))
        if len(absent):
            raise InputError(
                f"The `prior` of {self.labels[absent[0]]} must be above 0. Drop a class that never occurred."
            )
        if len(prior) ** 2 * inputs.layout.n_levels > MOST_HESSIAN_ENTRIES:
            raise InputError(
                f"Groups times classes squared may be up to {MOST_HESSIAN_ENTRIES:,}, but there are "
                f"{inputs.layout.n_levels:,} groups and {len(prior):,} classes. Fit fewer groups at a time."
            )


def prior_as_targets(schema: Schema, classes: Any, prior: Any) -> Margin:
    """Shares, counts or percentages: by class, or in the order of the classes."""
    names = names_of(class_columns(schema, classes, []))
    if isinstance(prior, Real):
        prior = [prior]
    if isinstance(prior, Sequence | np.ndarray | pl.Series) and not isinstance(prior, str):
        if len(prior) != len(names):
            raise InputError(f"`prior` has {len(prior):,} shares, but the classes are {listing(names, 12)}.")
        prior = dict(zip(names, prior, strict=True))
    if not isinstance(prior, Mapping | Frame):
        raise InputError(f"`prior` must map each class to its share in the training data, not {prior!r}.")
    if isinstance(prior, Mapping) and set(map(str, prior)) != set(names):
        raise InputError(f"`prior` has shares for {listing(prior, 12)}, but the classes are {listing(names, 12)}.")
    return Margin(prior, kind="ratios" if len(names) > 1 else "shares")


def _most_likely(inputs: SolverInput, prior: Array) -> Array:
    rows, used = inputs.rows, inputs.weight > 0
    shares = divide(rows.sums["reached"], inputs.weight, 1 / len(prior))  # EM's first step
    means = _means_at(rows, shares, prior, used)
    length = np.ones(len(used))
    for passes in range(1, MOST_PASSES + 1):
        excess = means["gradient"] - 1
        gap = np.where(shares > 0, np.abs(excess), excess).max(axis=0)
        active = used & ~(gap <= inputs.tol / 2)
        logger.info("fitting: pass %d, gap %.1e", passes, gap[used].max())
        if not active.any():
            return shares / shares.sum(axis=0)
        trial = shares.copy()
        goal = _newton_goal(shares[:, active].T, excess[:, active].T, np.moveaxis(means["hessian"][..., active], -1, 0))
        trial[:, active] = (1 - length[active]) * shares[:, active] + length[active] * goal.T
        at_trial = _means_at(rows, trial, prior, active)
        better = active & (at_trial["likelihood"] >= means["likelihood"] - ROUNDING * (1 + np.abs(means["likelihood"])))
        shares = np.where(better, trial, shares)
        means = {name: np.where(better, at_trial[name], values) for name, values in means.items()}
        length = np.where(better, 1, length / 2)
    raise ConvergenceError(f"The shares of {describe(rows.keys, np.flatnonzero(active))} did not converge.")


def _means_at(rows: Rows, shares: Array, prior: Array, active: Array) -> Sums:
    sums = rows.sum(partial(_add_sums, shares / prior), active)
    classes, weight = len(prior), np.maximum(rows.sums["weight"], 1e-300)
    with np.errstate(all="ignore"):
        return {
            "likelihood": sums["logs"] / weight - shares.sum(axis=0),
            "gradient": sums["ratios"] / weight / prior,
            "hessian": sums["products"].reshape(classes, classes, -1) / weight / prior / prior[:, None],
        }


@np.errstate(all="ignore")  # a step that rules a row out has no likelihood, and is refused
def _add_sums(factors: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    if block.cells is None:
        total = np.dot(factors[:, 0], block.values)
    else:
        total = np.einsum("jn,jn->n", block.per_row(factors), block.values)
    if block.weight is not None:
        total[block.weight == 0] = 1
    ratios = block.values * (1 / total)
    weighted = times(ratios, block.weight)
    block.add(running, "logs", times(np.log(total), block.weight), n_cells)
    block.add(running, "ratios", weighted, n_cells)
    if block.cells is None:
        running.merge("products", np.dot(weighted, ratios.T).reshape(-1, 1))
    else:
        products = [np.bincount(block.cells, first * second, n_cells) for first in weighted for second in ratios]
        running.merge("products", np.array(products))


def _newton_goal(shares: Array, gradient: Array, hessian: Array) -> Array:
    """For each group, the top of the parabola among shares of 0 or more, by block principal pivoting."""
    identity = np.eye(shares.shape[1])
    hessian = hessian + identity * (RIDGE * hessian + 1e-100)
    free = (shares > 0) | (gradient > 0)
    for pivots in range(FAST_PIVOTS + 20 * len(identity)):
        to_zero = np.where(free, 0, -shares)
        matrix = np.where(free[:, :, None] & free[:, None, :], hessian, identity)
        pull = np.where(free, gradient - np.einsum("gij,gj->gi", hessian, to_zero), to_zero)
        step = np.where(free, np.linalg.solve(matrix, pull[..., None])[..., 0], to_zero)
        wrong = np.where(free, shares + step < 0, gradient - np.einsum("gij,gj->gi", hessian, step) > 1e-12)
        if not wrong.any():
            break
        if pivots >= FAST_PIVOTS:  # changing only the first cannot go round in circles
            wrong &= np.cumsum(wrong, axis=1) == 1
        free ^= wrong
    return np.maximum(shares + step, 0)
