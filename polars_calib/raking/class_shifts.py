"""Finds the shifts that bring class probabilities to their totals."""

from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, divide, sum_by
from polars_calib.errors import InfeasibleError
from polars_calib.key_text import describe, of_the_first
from polars_calib.solver import kernels, newton
from polars_calib.solver.balancing import QUICK_PASSES, Balancing, Curvature, OutOfReach, ShiftsAndSums
from polars_calib.solver.kernels import Factors
from polars_calib.solver.layout import Levels, MarginLayout
from polars_calib.solver.rows import SAMPLE_PASSES, SAMPLE_TOLERANCE, Rows

MOST_DENSE_CLASSES = 24  # past this, products with the Hessian cost less than forming it
MOST_DENSE_ENTRIES = 10_000_000
FEW_CLASSES = 4  # whose Hessians are formed for any number of cells
MANY_GROUPS = 20_000
FEW_LEFT = 1 / 4  # of them
LEAST_YIELD = 0.25  # so that the start is at most four of IPF's steps
MOST_EXTRA = 3.0  # and at most this much longer than one, since far out all rows yield fully
LIFT_ZEROS = "A probability of 0 stays 0: lift such values with `floor=`, or change the targets."


class ClassShifts(Balancing):
    """Minimises sum_i w_i log sum_k m_ik exp(s_k) - sum_j T_j s_j, whose gradient is the sums minus the totals."""

    def __init__(self, rows: Rows, layout: MarginLayout, totals: Array, labels: list[str], tol: float) -> None:
        super().__init__(layout, totals)
        self._rows = rows
        self._labels = labels
        self._tol = tol
        self._may_aim = layout.single and not np.isnan(totals).any()
        self._hessians_fit = len(totals) ** 2 * layout.cells.height <= MOST_DENSE_ENTRIES
        self.exact_curvature = len(totals) <= FEW_CLASSES or (len(totals) <= MOST_DENSE_CLASSES and self._hessians_fit)

    def run(self, steps: int | None) -> ShiftsAndSums:
        columns = self._rows.sums["reached"]
        absent = self.free & (self.layout.sum_by_level(columns) == 0)
        if absent.any():
            self._check_sets(absent * 1.0, np.ones(self.n_problems, bool))
        if steps is not None:
            return self._iterate(steps, columns)
        start = self._sampled_start()
        if start is None:
            start = self.start(columns)
        return self.solve(start, self._tol)

    def quick_passes(self, start: Array, goal: float) -> newton.Solution:
        """The solver's own arithmetic covers all groups in each pass.

        So of many groups, the last few are solved to the end as a problem of their own, which raises if they cannot be.
        """
        if not self.layout.single or self.n_problems < MANY_GROUPS:
            return super().quick_passes(start, goal)
        few = int(self.n_problems * FEW_LEFT)
        solution = newton.solve(self, start, goal, QUICK_PASSES, may_leave=few)
        left = np.flatnonzero(~(solution.gap <= goal))
        if 0 < len(left) <= few:
            solution.x[:, left], solution.sums["reached"][:, left] = self._solve_alone(left, solution.x[:, left])
            solution.gap[left] = goal  # at most
        return solution

    def _solve_alone(self, groups: Array, start: Array) -> ShiftsAndSums:
        rows = self._rows.of_cells(groups)
        layout = MarginLayout(rows.keys, [rows.keys.columns])
        problem = ClassShifts(rows, layout, self.totals[:, groups], self._labels, self._tol)
        try:
            return problem.solve(start, self._tol)
        except OutOfReach as error:
            raise OutOfReach(str(error), groups[error.levels]) from None

    def start(self, by_cell: Array) -> Array:
        """Sharp rows yield less to a shift than rows that all equal their mean, as IPF's step assumes they do."""
        step = super().start(by_cell)
        if "sharpness" not in self._rows.sums:
            return step
        weight = self.layout.sum_by_level(self._rows.sums["weight"])
        of_rows = divide(self.layout.sum_by_level(self._rows.sums["sharpness"]), weight, 0)
        of_mean = (divide(self.layout.sum_by_level(by_cell), weight, 0) ** 2).sum(axis=0)
        extra = 1 / divide(1 - of_rows, 1 - of_mean, 1).clip(LEAST_YIELD, 1) - 1
        longest = np.abs(np.where(self.free, step, 0)).max(axis=0)
        return step * (1 + np.minimum(extra, divide(np.full_like(longest, MOST_EXTRA), longest, 0)))

    def quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        """Steps aim at the logarithms of the totals, which follow the shifts more nearly in a line."""
        quadratic = super().quadratic(x, sums)
        if quadratic.leap is None or not self._may_aim:
            return quadratic
        reached = self.layout.sum_by_level(sums["reached"])
        in_logs = reached * quadratic.leap  # IPF's step is the gap in logarithms
        excess = in_logs.sum(axis=0) - quadratic.residual.sum(axis=0)  # which no shift can bring about
        return quadratic._replace(aim=in_logs - reached * divide(excess, reached.sum(axis=0), 0))

    def _sampled_start(self) -> Array | None:
        """The shifts that a sample needs, which are about three digits of the answer."""
        if not self.layout.single:
            return None
        sample = self._rows.sample(kernels.add_for_start)
        if sample is None or not sample.sums["reached"][self.free].all():
            return None
        problem = ClassShifts(sample, self.layout, self._totals_for(sample), self._labels, SAMPLE_TOLERANCE)
        try:
            solution = newton.solve(problem, problem.start(sample.sums["reached"]), SAMPLE_TOLERANCE, SAMPLE_PASSES)
        except InfeasibleError:  # the rows that make it possible may not be in the sample
            return None
        if not (solution.gap <= SAMPLE_TOLERANCE).all():
            return None
        return solution.x

    def _totals_for(self, sample: Rows) -> Array:
        """A sample that has too much of a class is asked for as much more of it, which cancels most of its error."""
        weight = sample.sums["weight"]
        asked = self.totals * divide(sample.sums["reached"], self._rows.sums["reached"], 0)
        adjusted = asked * divide(weight, asked.sum(axis=0))  # NaN in a group where a class has no target
        plain = self.totals * divide(weight, self._rows.sums["weight"])
        return np.where(np.isnan(adjusted), plain, adjusted)

    def centre_later_margins(self, shifts: Array, weight: Array) -> Array:
        """Make later margins average 0. Where all levels have targets, an amount can move between margins freely."""
        first, *later = self.layout.margins
        for margin in later:
            problem_of_level, own = self.problem_of_level[margin.span], shifts[:, margin.span]
            mass = self.free[:, margin.span] * weight[margin.span]
            moment = sum_by(problem_of_level, np.where(mass > 0, own, 0) * mass, self.n_problems)
            pinned = sum_by(self.problem_of_level, np.isnan(self.totals) & (weight > 0), self.n_problems) > 0
            mean = np.where(pinned, 0, divide(moment, sum_by(problem_of_level, mass, self.n_problems), 0))
            own -= mean[:, problem_of_level]
            shifts[:, first.span] += mean[:, self.problem_of_level[first.span]]
        return shifts

    def _iterate(self, steps: int, sums: Array) -> ShiftsAndSums:
        x = np.zeros_like(self.totals)
        everything = np.ones(self.n_problems, bool)
        for margin in self.layout.margins * steps:
            step = np.where(self.totals == 0, -np.inf, self.ipf_step(self.layout.sum_by_level(sums)))
            x[:, margin.span] += step[:, margin.span]
            sums = self.measure(x, everything, curvature=False)["reached"]
        return ShiftsAndSums(x, sums)

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        kind = None
        if curvature:
            kind = "pairs" if self.exact_curvature else "squares"
        kernel = partial(kernels.add_shifted, Factors.of(self.layout.sum_by_cell(x)), kind)
        sums = self._rows.sum(kernel, active[self.problem_of_cell])
        ruled_out = sums.pop("ruled_out", np.zeros(0))
        if ruled_out.any():
            raise self._ruled_out(x, ruled_out)
        if kind == "pairs":
            sums["pairs"] = np.concatenate([sums.pop(f"pairs{j}") for j in range(len(x) - 1)])
        return sums

    def _ruled_out(self, x: Array, weight: Array) -> OutOfReach:
        cells = np.flatnonzero(weight)
        zero = np.flatnonzero(self.layout.sum_by_cell(x)[:, cells[0]] == -np.inf)
        to_blame = (self.layout.sum_by_level(weight) > 0) & (self.totals == 0).any(axis=0)
        return OutOfReach(
            f"In {describe(self.layout.cells, cells)}, the target of {self._name(zero)} is 0, but rows of weight "
            f"{weight[cells[0]]:.6g}{of_the_first(cells)} allow no other class. {LIFT_ZEROS}",
            np.flatnonzero(to_blame),
        )

    def curvature(self, x: Array, sums: Sums) -> Curvature:
        if not self.exact_curvature:
            factors = Factors.of(self.layout.sum_by_cell(x))

            def product(direction: Array, active: Array) -> Array:
                kernel = partial(kernels.add_product, factors, direction)
                return sums["reached"] * direction - self._rows.sum(kernel, active)["product"]

            return Curvature(self.layout.sum_by_level(sums["reached"] - sums["squares"]), product)
        # The diagonal is the sum of the other entries. As sum(w q) - sum(w q^2) it would cancel where q is near 1.
        count = len(x)
        first, second = np.triu_indices(count, 1)
        blocks = np.zeros((count, count, self.layout.n_levels))
        blocks[first, second] = blocks[second, first] = -self.layout.sum_by_level(sums["pairs"])
        blocks[range(count), range(count)] = -blocks.sum(axis=0)
        if self.layout.single:
            return Curvature(blocks)
        return Curvature.of_contrasts(blocks, np.eye(count)[first] - np.eye(count)[second], sums["pairs"])

    def extrapolate(self, sums: Sums, step: Array) -> Sums | None:
        """Along a step of length r, no probability's second derivative exceeds r^2 times that probability."""
        if not self.exact_curvature:
            return None
        by_cell = self.layout.sum_by_cell(step)
        moved = sums["reached"].copy()
        for first, second, pair in zip(*np.triu_indices(len(step), 1), sums["pairs"], strict=True):
            flow = pair * (by_cell[first] - by_cell[second])
            moved[first] += flow
            moved[second] -= flow
        return {"reached": moved}

    def use_exact_steps(self) -> None:
        super().use_exact_steps()
        self.exact_curvature |= self._hessians_fit

    def step_length(self, step: Array) -> Array:
        return self.by_problem(np.ptp(self.layout.sum_by_cell(step), axis=0))

    def most_possible(self, direction: Array, active: Array) -> Array:
        return self._rows.sum(partial(kernels.add_best, direction), active[self.problem_of_cell])["best"]

    def advice(self, direction: Array, involved: Array) -> str:
        """Zeros are to blame if they hold the rows back, and the totals ask for no more than rows without any give."""
        by_cell = self.direction_by_cell(direction)
        weight = self._rows.sums["weight"]
        without_zeros = sum_by(
            self.problem_of_cell, np.where(weight > 0, by_cell.max(axis=0), 0) * weight, self.n_problems
        )
        with_zeros = sum_by(self.problem_of_cell, self.most_possible(by_cell, involved), self.n_problems)
        noise = 1e-11 * self.total(np.abs(self.scale * direction))
        to_blame = (with_zeros < without_zeros - noise) & (self.total(self.scale * direction) < without_zeros + noise)
        if to_blame[involved].all():
            return LIFT_ZEROS
        return "Change the targets, or merge levels."

    def check(self, x: Array, step: Array, active: Array) -> None:
        self._check_sets(x, active)
        if not self.layout.single:
            super().check(x, step, active)

    def _check_sets(self, x: Array, active: Array) -> None:
        """No set of classes may ask for more than the weight of the rows that allow one of them (Hall's condition).

        If one does, its shifts outgrow the others, so only the sets of the largest shifts need a look.
        """
        for margin in self.layout.margins:
            order = np.argsort(-x[:, margin.span], axis=0)
            rank = np.argsort(order, axis=0).take(margin.of_cell, axis=1)
            first = self._rows.sum(partial(kernels.add_first_allowed, rank), active[self.problem_of_cell])["first"]
            asked = np.take_along_axis(self.totals[:, margin.span], order, axis=0)
            given = sum_by(margin.of_cell, first, margin.keys.height)
            short = np.cumsum(asked, axis=0) > np.cumsum(given, axis=0) * (1 + self._tol)
            # The same gap seen from the other classes, which may be so small that only they can show it.
            rest_given, rest_asked = (np.cumsum(each[::-1], axis=0)[::-1] for each in (given, asked))
            short[:-1] |= rest_given[1:] > rest_asked[1:] * (1 + self._tol)
            short[-1] = False
            short &= active[self.problem_of_level[margin.span]]
            if short.any():
                raise self._shortfall(margin, short, order, asked, given)

    def _shortfall(self, margin: Levels, short: Array, order: Array, asked: Array, given: Array) -> OutOfReach:
        levels = np.flatnonzero(short.any(axis=0))
        level = levels[0]
        top = slice(np.argmax(short[:, level]) + 1)
        weight = given[:, level].sum()
        share = asked[top, level].sum() / weight
        if np.isnan(share):  # classes without a target must take what the others leave
            share = 1 - asked[top.stop :, level].sum() / weight
        others = f" The same holds for {describe(margin.keys, levels[1:])}." if len(levels) > 1 else ""
        return OutOfReach(
            f"In {describe(margin.keys, levels[:1])}, the targets ask for "
            f"{share:.10g} of the "
            f"weight in {self._name(order[top, level])}, but the rows that allow that hold only "
            f"{given[top, level].sum() / weight:.10g}.{others} {LIFT_ZEROS}",
            margin.span.start + levels,
        )

    def _name(self, classes: Array) -> str:
        more = f" and {len(classes) - 8:,} more" if len(classes) > 8 else ""
        return ", ".join(self._labels[j] for j in np.sort(classes)[:8]) + more
