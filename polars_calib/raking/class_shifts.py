"""Finds the shifts that bring class probabilities to their totals."""

from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, divide, sum_by
from polars_calib.errors import InfeasibleError
from polars_calib.execution.groups import describe
from polars_calib.execution.rows import Rows
from polars_calib.fitting import newton
from polars_calib.raking import kernels
from polars_calib.raking.balancing import Balanced, Balancing, Curvature
from polars_calib.raking.design import Design, Levels
from polars_calib.raking.kernels import Factors

MOST_DENSE_CLASSES = 24  # past this, products with the Hessian cost less than forming it
MOST_DENSE_ENTRIES = 10_000_000


class ClassShifts(Balancing):
    """Minimises sum_i w_i log sum_k m_ik exp(s_k) - sum_j T_j s_j, whose gradient is the sums minus the totals."""

    advice = "A probability of 0 stays 0: lift such values with `floor=`, or change the targets."

    def __init__(self, rows: Rows, design: Design, totals: Array, labels: list[str], tol: float) -> None:
        super().__init__(design, totals)
        self._rows, self._labels, self._tol = rows, labels, tol
        count = len(totals)
        self.exact_curvature = count <= 4 or (
            count <= MOST_DENSE_CLASSES and count**2 * design.cells.height <= MOST_DENSE_ENTRIES
        )

    def run(self, steps: int | None) -> Balanced:
        columns = self._rows.survey.sums["sums"]
        if (self.free & (self.design.gather(columns) == 0)).any():
            self._check_sets(np.where(self.free & (self.design.gather(columns) == 0), 1.0, 0), np.ones(self.size, bool))
        if steps is not None:
            return self._iterate(steps, columns)
        start = self._sampled_start()
        return self.solve(self.start(columns) if start is None else start, self._tol)

    def _sampled_start(self) -> Array | None:
        """The shifts that a sample needs, which are about three digits of the answer."""
        sample = self._rows.sample(kernels.add_columns, len(self.totals)) if self.design.single else None
        if sample is None or not (sums := sample.survey.sums)["sums"][self.free].all():
            return None
        totals = self.totals * divide(sums["weight"], self._rows.survey.sums["weight"])
        problem = ClassShifts(sample, self.design, totals, self._labels, 1e-4)
        try:
            solution = newton.solve(problem, problem.start(sums["sums"]), 1e-4, most_passes=12)
        except InfeasibleError:  # the rows that make it possible may not be in the sample
            return None
        return solution.x if (solution.gap <= 1e-4).all() else None

    def centred(self, shifts: Array, weight: Array) -> Array:
        """Make later margins average 0. Where all levels have targets, an amount can move between margins freely."""
        first, *later = self.design.margins
        for margin in later:
            owner, own = self.owner[margin.span], shifts[:, margin.span]
            mass = self.free[:, margin.span] * weight[margin.span]
            moment = sum_by(owner, np.where(mass > 0, own, 0) * mass, self.size)
            pinned = sum_by(self.owner, np.isnan(self.totals) & (weight > 0), self.size) > 0
            mean = np.where(pinned, 0, divide(moment, sum_by(owner, mass, self.size), 0))
            own -= mean[:, owner]
            shifts[:, first.span] += mean[:, self.owner[first.span]]
        return shifts

    def _iterate(self, steps: int, sums: Array) -> Balanced:
        x, everything = np.zeros_like(self.totals), np.ones(self.size, bool)
        for margin in self.design.margins * steps:
            step = np.where(self.totals == 0, -np.inf, self.scaling(self.design.gather(sums)))
            x[:, margin.span] += step[:, margin.span]
            sums = self.measure(x, everything, curvature=False)["sums"]
        return Balanced(x, sums)

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        kind = None if not curvature else "pairs" if self.exact_curvature else "squares"
        sums = self._rows.sum(
            partial(kernels.add_shifted, Factors.of(self.design.spread(x)), kind), active[self.cell_owner]
        )
        if (stranded := sums.pop("stranded", np.zeros(0))).any():
            cells = np.flatnonzero(stranded)
            zero = np.flatnonzero(self.design.spread(x)[:, cells[0]] == -np.inf)
            raise InfeasibleError(
                f"In {describe(self.design.cells, cells)}, the target of {self._name(zero)} is 0, but rows of weight "
                f"{stranded[cells[0]]:.6g} allow no other class. {self.advice}"
            )
        if kind == "pairs":
            sums["pairs"] = np.concatenate([sums.pop(f"pairs{j}") for j in range(len(x) - 1)])
        return sums

    def curvature(self, x: Array, sums: Sums) -> Curvature:
        if not self.exact_curvature:
            factors = Factors.of(self.design.spread(x))

            def product(direction: Array, active: Array) -> Array:
                kernel = partial(kernels.add_product, factors, direction)
                return sums["sums"] * direction - self._rows.sum(kernel, active)["product"]

            return Curvature(self.design.gather(sums["sums"] - sums["squares"]), product)
        # The diagonal is the sum of the other entries. As sum(w q) - sum(w q^2) it would cancel where q is near 1.
        count, (first, second) = len(x), np.triu_indices(len(x), 1)
        blocks = np.zeros((count, count, self.design.size))
        blocks[first, second] = blocks[second, first] = -self.design.gather(sums["pairs"])
        blocks[range(count), range(count)] = -blocks.sum(axis=0)
        if self.design.single:
            return Curvature(blocks)
        return Curvature.of_contrasts(blocks, np.eye(count)[first] - np.eye(count)[second], sums["pairs"])

    def persevere(self) -> None:
        super().persevere()
        self.exact_curvature |= len(self.totals) ** 2 * self.design.cells.height <= MOST_DENSE_ENTRIES

    def reach(self, step: Array) -> Array:
        return self.by_problem(np.ptp(self.design.spread(step), axis=0))

    def most(self, direction: Array, active: Array) -> Array:
        return self._rows.sum(partial(kernels.add_best, direction), active[self.cell_owner])["best"]

    def check(self, x: Array, step: Array, active: Array) -> None:
        self._check_sets(x, active)
        if not self.design.single:
            super().check(x, step, active)

    def _check_sets(self, x: Array, active: Array) -> None:
        """No set of classes may ask for more than the weight of the rows that allow one of them (Hall's condition).

        If one does, its shifts outgrow the others, so only the sets of the largest shifts need a look.
        """
        for margin in self.design.margins:
            order = np.argsort(-x[:, margin.span], axis=0)
            rank = np.argsort(order, axis=0)[:, margin.of_cell]
            first = self._rows.sum(partial(kernels.add_first_allowed, rank), active[self.cell_owner])["first"]
            asked = np.take_along_axis(self.totals[:, margin.span], order, axis=0)
            given = sum_by(margin.of_cell, first, margin.keys.height)
            short = np.cumsum(asked, axis=0) > np.cumsum(given, axis=0) * (1 + self._tol)
            # The same gap seen from the other classes, which may be so small that only they can show it.
            short[:-1] |= (np.cumsum(given[::-1], axis=0) > np.cumsum(asked[::-1], axis=0) * (1 + self._tol))[-2::-1]
            short[-1] = False
            if (short := short & active[self.owner[margin.span]]).any():
                raise self._shortfall(margin, short, order, asked, given)

    def _shortfall(self, margin: Levels, short: Array, order: Array, asked: Array, given: Array) -> InfeasibleError:
        levels = np.flatnonzero(short.any(axis=0))
        level = levels[0]
        top, weight = slice(np.argmax(short[:, level]) + 1), given[:, level].sum()
        others = f" The same holds for {describe(margin.keys, levels[1:])}." if len(levels) > 1 else ""
        return InfeasibleError(
            f"In {describe(margin.keys, levels[:1])}, the targets ask for "
            f"{asked[top, level].sum() / weight:.10g} of the "
            f"weight in {self._name(order[top, level])}, but the rows that allow that hold only "
            f"{given[top, level].sum() / weight:.10g}.{others} {self.advice}"
        )

    def _name(self, classes: Array) -> str:
        more = f" and {len(classes) - 8:,} more" if len(classes) > 8 else ""
        return ", ".join(self._labels[j] for j in np.sort(classes)[:8]) + more
