"""Logistic and beta curves, as a logistic regression."""

from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, times
from polars_calib.recalibration.likelihoods import (
    CLOSE,
    FIRST_PASSES,
    NO_RANGE,
    STEEP,
    TOL,
    Likelihood,
    unit_for,
)
from polars_calib.solver import newton
from polars_calib.solver.blocks import Block, Kernel
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums

NUDGE = 1e-5  # a change of log odds that stands for an infinitely small one


class Logistic(Likelihood):
    """Logistic regression on one feature (logistic) or two (beta).

    Features are moved to touch 0 and, if their range is narrow, stretched. Close forecasts need a very steep curve.
    """

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        event_low, event_high = self.sums["min_events"], self.sums["max_events"]
        other_low, other_high = self.sums["min_others"], self.sums["max_others"]
        low, high = np.minimum(event_low, other_low), np.maximum(event_high, other_high)
        count = len(low)
        # One distinct forecast says nothing about the slope.
        varied = (high - low > NO_RANGE).any(axis=0)
        self.centre = np.clip(0, low, high)
        self.unit = unit_for(high - low)
        self.ends = (np.stack([low, high]) - self.centre) / self.unit
        self.start = np.vstack([self.centre.sum(axis=0), self.unit])
        self.slopes = slice(1, None) if count == 2 else slice(0)
        self.free = np.vstack([self.sums["rows"] > 0, high - low > NO_RANGE])

        separable = (event_low >= other_high).all(axis=0)
        if count == 1:  # a beta curve cannot fall
            separable |= (event_high <= other_low)[0]
        one_outcome = (self.sums["events"] == 0) | (self.sums["others"] == 0)
        self.smoothed = one_outcome | (separable & varied)

    @staticmethod
    def add_first_sums(block: Block, running: RunningSums, n_cells: int) -> None:
        features, y = block.values[:-1], block.values[-1]
        for name, happened in (("events", y), ("others", 1 - y)):
            block.add(running, name, times(happened, block.weight), n_cells)
            with np.errstate(divide="ignore"):
                unless_happened = 1 / (happened > 0) - 1  # 0 or infinity, which is faster than `where`
            running.add_extreme(f"min_{name}", block.cells, features + unless_happened, n_cells)
            running.add_extreme(f"max_{name}", block.cells, features - unless_happened, n_cells)

    @staticmethod
    def outcomes(block: Block) -> Array:
        return np.stack([block.values[-1], 1 - block.values[-1]])

    def telling_chances(self, x: Array) -> list[Array]:
        """Each combination of the unknowns rests on its own rows. These are the least and the largest mean chance.

        As the intercept rises, a row's curvature q (1 - q) grows at the relative rate 1 - 2 q.
        """
        nudged = x.copy()
        nudged[0] += NUDGE
        before, after = (self._curvature_at(point) for point in (x, nudged))
        sizes, axes = np.linalg.eigh(before)
        known = sizes >= 1e-10 * sizes.max()
        whitening = axes[:, known] / np.sqrt(np.maximum(sizes[known], 1e-300))
        growth = np.linalg.eigvalsh(whitening.T @ (after - before) @ whitening) / NUDGE
        chances = np.clip((1 - growth[[0, -1]]) / 2, NUDGE, 1 - NUDGE)
        return [np.array([[chance], [1 - chance]]) for chance in chances]

    def _curvature_at(self, x: Array) -> Array:
        return self.plain_quadratic(x, self.measure(x, np.ones(1, bool), curvature=True)).curvature[..., 0]

    def _first_guess(self) -> Array:
        """Near 0 or 1, one of beta's features hardly varies. It gets a steep slope only if the other cannot do."""
        weak = self.unit < self.unit.max(axis=0) / 10
        if not weak.any():
            return super()._first_guess()
        free = self.free.copy()
        self.free[1:] &= ~weak
        guess = newton.solve(self, self.start.copy(), TOL, FIRST_PASSES).x
        self.free = free
        return guess

    def parameters(self, x: Array) -> Array:
        slopes = x[1:] / self.unit
        return np.vstack([x[0] - (slopes * self.centre).sum(axis=0), slopes])

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        moved = self.centre.any() or (self.unit < 1).any()
        centre_and_unit = np.stack([self.centre, self.unit]) if moved else None
        return partial(_logistic_sums, x, centre_and_unit, self.smoothing if self.smoothed.any() else None, curvature)

    def _own_smoothing(self) -> Array:
        """Platt's targets: what a non-event counts as, and how much more an event does."""
        low = 1 / (self.sums["others"] * self.rows_in_weight + 2)
        high = 1 - 1 / (self.sums["events"] * self.rows_in_weight + 2)
        return np.where(self.smoothed, np.stack([low, high - low]), [[0], [1]])

    def is_steep(self, x: Array) -> Array:
        low, high = self.ends
        width = ((high - low) * self.unit).sum(axis=0)  # beta's two features add up to the log odds
        rise = np.abs((x[1:] * (high - low)).sum(axis=0))
        is_steep = (width < CLOSE) & (width > NO_RANGE) & (rise > STEEP * width)
        return is_steep & self.is_unsure(rise, np.minimum(self.sums["events"], self.sums["others"]))

    def _limits(self, x: Array, classes: int) -> Array:
        """The curve stays level beyond the forecasts that it saw."""
        return np.sort([_logistic(x, end) for end in self.ends], axis=0)

    def plain_quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        count = len(x)
        curvature = np.array([[sums[f"hessian {min(i, j)},{max(i, j)}"] for j in range(count)] for i in range(count)])
        rarer = np.minimum(self.sums["events"], self.sums["others"]) + 1e-4 * self.sums["weight"]
        scale = rarer * np.concatenate([np.ones((1, self.n_problems)), np.abs(self.ends).max(axis=0)])
        return newton.Quadratic(np.array([sums[f"residual {i}"] for i in range(count)]), scale, curvature)

    def step_length(self, step: Array) -> Array:
        low, high = self.ends
        probes = [low, high]
        if len(low) == 2:  # both of beta's features rise with the forecast, so its change can peak near one half
            at_half = np.array([[-np.log(2)], [np.log(2)]])
            probes.append(np.clip((at_half - self.centre) / self.unit, low, high))
        return np.max([np.abs(step[0] + (step[1:] * probe).sum(axis=0)) for probe in probes], axis=0)


def _logistic(coefficients: Array, features: Array) -> Array:
    """The probability whose log odds are the first coefficient plus the others times the features."""
    against = -coefficients[0] - coefficients[1] * features[0]
    for coefficient, feature in zip(coefficients[2:], features[1:], strict=True):
        against -= coefficient * feature
    np.exp(np.minimum(against, 700, out=against), out=against)
    against += 1
    return np.reciprocal(against, out=against)


def _logistic_sums(
    coefficients: Array,
    centre_and_unit: Array | None,
    smoothing: Array | None,
    curvature: bool,
    block: Block,
    running: RunningSums,
    n_cells: int,
) -> None:
    features, y = block.values[:-1], block.values[-1]
    if centre_and_unit is not None:
        centre, unit = block.per_row(centre_and_unit)
        features = (features - centre) / unit
    columns = [None, *features]
    q = _logistic(block.per_row(coefficients), features)
    if smoothing is not None:
        low, span = block.per_row(smoothing)
        y = low + span * y
    error = times(y - q, block.weight)
    variance = times(q * (1 - q), block.weight) if curvature else q
    for i, column in enumerate(columns):
        block.add(running, f"residual {i}", times(error, column), n_cells)
        if curvature:
            weighted = times(variance, column)
            for j in range(i, len(columns)):
                block.add(running, f"hessian {i},{j}", times(weighted, columns[j]), n_cells)
