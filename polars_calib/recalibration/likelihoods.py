"""The likelihoods of the parametric curves, as problems for the solver."""

from abc import abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.errors import ConvergenceError, InputError
from polars_calib.keys import describe
from polars_calib.solver import newton
from polars_calib.solver.blocks import Block, Kernel
from polars_calib.solver.rows import SAMPLE_PASSES, SAMPLE_TOLERANCE, Rows
from polars_calib.streaming.running_sums import RunningSums

TOL = 1e-9
NO_RANGE = 1e-9  # a feature that varies less than this gets no slope of its own
CLOSE = 1  # in log odds; a slope that rests on so narrow a range of forecasts may be far too steep beyond it
STEEP = 3
FIRST_PASSES = 100  # enough to see a slope run off below 0
NUDGE = 1e-5  # a change of log odds that stands for an infinitely small one
OFFSET = 1000  # makes any feature positive, for running maxima that start at 0


class Curves(NamedTuple):
    """All by group."""

    parameters: Array
    smoothed: Array
    limits: Array  # the least and the most that a result may be; 0 and 1 unless the curve is steep


class Prior(NamedTuple):
    mean: Array  # unknowns by levels
    precision: Array  # unknowns by unknowns by levels

    def pull(self, departure: Array) -> Array:
        return np.asarray(np.einsum("ijl,jl->il", self.precision, departure))


class Likelihood(newton.Problem):
    """The log loss of a curve in each group. Groups where it has no minimum get smoothed outcomes."""

    slopes: slice  # the unknowns that may not be negative
    start: Array
    prior: Prior | None = None
    _shared_smoothing: Array | None = None
    _ever_free: Array | bool = False  # with the slopes that were later fixed at 0

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.sums = rows.sums
        self.size = rows.keys.height
        self.problem_of_level = self.problem_of_cell = np.arange(self.size)
        self.smoothed = np.zeros(self.size, bool)

    @staticmethod
    @abstractmethod
    def add_first_sums(block: Block, running: RunningSums, size: int) -> None: ...

    @staticmethod
    @abstractmethod
    def outcomes(block: Block) -> Array:
        """Outcomes by rows: 1 for the one that happened or, with trials, each one's share."""

    def telling_chances(self, x: Array) -> list[Array]:
        """For one group, the outcomes' chances in the kinds of rows that decide the curve."""
        weights = self.sums["outcome_weight"]
        return [weights / weights.sum()]

    @abstractmethod
    def kernel(self, x: Array, curvature: bool) -> Kernel: ...

    @abstractmethod
    def plain_model(self, x: Array, sums: Sums) -> newton.Model:
        """Without the prior. Its curvature is unknowns by unknowns by levels."""

    @abstractmethod
    def parameters(self, x: Array) -> Array:
        """The unknowns as the fit's table has them, by group."""

    def model(self, x: Array, sums: Sums) -> newton.Model:
        plain, prior = self.plain_model(x, sums), self.prior
        if prior is None:
            return plain
        product = plain.product
        return plain._replace(
            residual=plain.residual - prior.pull(x - prior.mean),
            scale=plain.scale + 1e-3 * np.einsum("iil->il", prior.precision),  # whose rounding shows in the residual
            curvature=plain.curvature + prior.precision,
            product=product and (lambda direction, active: product(direction, active) + prior.pull(direction)),
        )

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        return self.rows.sum(self.kernel(x, curvature), active)

    def curves(self, x: Array, classes: int) -> Curves:
        """A steep curve through close forecasts would give 0 or 1 just outside them, so its results get limits."""
        parameters = self.parameters(x)
        is_steep, least, most = self._steepness(x, classes)
        return Curves(parameters, self.smoothed, np.where(is_steep, [least, most], [[0.0], [1.0]]))

    @abstractmethod
    def _steepness(self, x: Array, classes: int) -> tuple[Array, Array, Array]:
        """By group: whether the curve is `STEEP` over `CLOSE` forecasts, and the limits that it then gets."""

    @property
    def rows_in_weight(self) -> Array:
        """By group, how many rows a unit of weight counts as in smoothing.

        Weights are read as counts, but rescaled if they average under 1, or if even the lightest of all is over 1.
        """
        in_lightest = self.sums.get("max_inverse_weight", np.ones(1)).max()
        return np.maximum(divide(self.sums["trials"], self.sums["weight"], 1), min(in_lightest, 1))

    @property
    def least_share(self) -> Array:
        """By group, the share of each outcome that smoothing spreads over the classes."""
        return 1 / (self.sums["weight"] * self.rows_in_weight + 2)

    @property
    def evidence(self) -> Array:
        """By level, how many trials a unit of weight is worth. Weights do not say how many rows there are."""
        squares = self.sums["squared_weight"]
        if not (np.isfinite(squares) & (squares > 0)).all():
            raise InputError("The weights are too large or too small to be squared. Rescale them.")
        return (self.sums["weight"] / squares)[self.problem_of_level]

    @property
    def smoothing(self) -> Array:
        """By group, what the kernel needs to smooth the outcomes."""
        return self._own_smoothing() if self._shared_smoothing is None else self._shared_smoothing

    @abstractmethod
    def _own_smoothing(self) -> Array: ...

    def for_groups(self, rows: Rows) -> Likelihood:
        """For the groups of the rows that this took as one. All get its units and its smoothing."""
        size = rows.keys.height
        extremes = {name: np.repeat(sums, size, axis=-1) for name, sums in self.sums.items() if name.startswith("max_")}
        groups = type(self)(rows.with_sums(extremes))
        groups.free = np.repeat(self.free | self._ever_free, size, axis=1)
        groups.smoothed = np.repeat(self.smoothed, size)
        groups._shared_smoothing = np.repeat(self.smoothing, size, axis=-1)
        return groups

    def solve(self, guess: Array | None = None) -> Array:
        solution = self._constrained(self._first_guess() if guess is None else guess, FIRST_PASSES)
        if not (solution.gap <= TOL).all():
            solution = self._constrained(solution.x, newton.MOST_PASSES)
        failed = np.flatnonzero(~(solution.gap <= TOL))
        if len(failed):
            where = describe(self.rows.keys, failed)
            raise ConvergenceError(f"The recalibration of {where} did not converge. Try another `method`.")
        return solution.x

    def _first_guess(self) -> Array:
        return self.start.copy()

    def _constrained(self, x: Array, most_passes: int) -> newton.Solution:
        """Solve, then fix each group's most negative slope at 0 and solve it again, until none is negative."""
        solution = newton.solve(self, x, TOL, most_passes)
        while (solution.x[self.slopes] < 0).any():
            slopes = solution.x[self.slopes]
            again = (slopes < 0).any(axis=0)
            most_negative = again & (slopes == slopes.min(axis=0))
            self._ever_free = self._ever_free | self.free
            self.free[self.slopes] &= ~most_negative
            x = np.where(again, self.start, solution.x)
            x[self.slopes] *= self.free[self.slopes] | ~again
            solution = newton.solve(self, x, TOL, most_passes)
        return solution


def _unit(extent: Array) -> Array:
    return np.where(extent > NO_RANGE, np.minimum(extent, 1), 1)


class Logistic(Likelihood):
    """Logistic regression on one feature (logistic) or two (beta).

    Features are moved to touch 0 and, if their range is narrow, stretched. Close forecasts need a very steep curve.
    """

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        event_low, event_high = self._range("events")
        other_low, other_high = self._range("others")
        low, high = np.minimum(event_low, other_low), np.maximum(event_high, other_high)
        count = len(low)
        # One distinct forecast says nothing about the slope.
        varied = (high - low > NO_RANGE).any(axis=0)
        self.centre = np.clip(0, low, high)
        self.unit = _unit(high - low)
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
    def add_first_sums(block: Block, running: RunningSums, size: int) -> None:
        x, y = block.values[:-1], block.values[-1]
        extents = np.concatenate([OFFSET - x, OFFSET + x])
        for name, happened in (("events", y), ("others", 1 - y)):
            block.add(running, name, times(happened, block.weight), size)
            running.raise_to(f"max_{name}", block.cells, extents * (happened > 0), size)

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
        return self.plain_model(x, self.measure(x, np.ones(1, bool), curvature=True)).curvature[..., 0]

    def _range(self, outcome: str) -> tuple[Array, Array]:
        """The lowest and highest features of the rows with this outcome."""
        below, above = np.split(self.sums[f"max_{outcome}"], 2)
        return OFFSET - below, above - OFFSET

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
        frame = np.stack([self.centre, self.unit]) if moved else None
        return partial(_logistic_sums, x, frame, self.smoothing if self.smoothed.any() else None, curvature)

    def _own_smoothing(self) -> Array:
        """Platt's targets: what a non-event counts as, and how much more an event does."""
        low = 1 / (self.sums["others"] * self.rows_in_weight + 2)
        high = 1 - 1 / (self.sums["events"] * self.rows_in_weight + 2)
        return np.where(self.smoothed, np.stack([low, high - low]), [[0], [1]])

    def _steepness(self, x: Array, classes: int) -> tuple[Array, Array, Array]:
        """The curve stays level beyond the forecasts that it saw."""
        low, high = self.ends
        width = ((high - low) * self.unit).sum(axis=0)  # beta's two features add up to the log odds
        rise = np.abs((x[1:] * (high - low)).sum(axis=0))
        least, most = np.sort([_logistic(x, low), _logistic(x, high)], axis=0)
        return (width < CLOSE) & (width > NO_RANGE) & (rise > STEEP * width), least, most

    def plain_model(self, x: Array, sums: Sums) -> newton.Model:
        count = len(x)
        curvature = np.array([[sums[f"{min(i, j)},{max(i, j)}"] for j in range(count)] for i in range(count)])
        rarer = np.minimum(self.sums["events"], self.sums["others"]) + 1e-4 * self.sums["weight"]
        scale = rarer * np.concatenate([np.ones((1, self.size)), np.abs(self.ends).max(axis=0)])
        return newton.Model(np.array([sums[str(i)] for i in range(count)]), scale, curvature)

    def reach(self, step: Array) -> Array:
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
    x: Array, frame: Array | None, targets: Array | None, curvature: bool, block: Block, running: RunningSums, size: int
) -> None:
    features, y = block.values[:-1], block.values[-1]
    if frame is not None:
        centre, unit = block.per_row(frame)
        features = (features - centre) / unit
    columns = [None, *features]
    q = _logistic(block.per_row(x), features)
    if targets is not None:
        low, span = block.per_row(targets)
        y = low + span * y
    error = times(y - q, block.weight)
    variance = times(q * (1 - q), block.weight) if curvature else q
    for i, column in enumerate(columns):
        block.add(running, str(i), times(error, column), size)
        if curvature:
            weighted = times(variance, column)
            for j in range(i, len(columns)):
                block.add(running, f"{i},{j}", times(weighted, columns[j]), size)


class Temperature(Likelihood):
    """One power for all classes: the inverse of the temperature."""

    slopes = slice(None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        varied = self.sums["max_range"] > NO_RANGE
        self.unit = _unit(self.sums["max_range"])  # the unknown is the power times this
        self.start = self.unit[None]
        self.free = varied[None].copy()
        self.smoothed = varied & (self.sums["surprises"] == 0)

    @staticmethod
    def outcomes(block: Block) -> Array:
        """The last variable repeats that of the class that happened. Classes that tie with it share the row."""
        same = block.values[:-1] == block.values[-1]
        return same / same.sum(axis=0)

    @staticmethod
    def add_first_sums(block: Block, running: RunningSums, size: int) -> None:
        lowest = block.values.min(axis=0, where=block.values > -np.inf, initial=0)
        running.raise_to("max_range", block.cells, -lowest, size)
        block.add(running, "surprises", (block.values[-1] < 0) * 1.0, size)  # another class was more likely

    def _first_guess(self) -> Array:
        """A sample's answer saves half of the passes over many rows."""
        sample = self.rows.sample(self.add_first_sums)
        if sample is None:
            return super()._first_guess()
        rough = Temperature(sample.with_sums({"trials": sample.sums["rows"]}))
        solution = newton.solve(rough, rough.start.copy(), SAMPLE_TOLERANCE, SAMPLE_PASSES)
        is_useful = (solution.gap <= SAMPLE_TOLERANCE) & (solution.x > 0) & rough.free & ~rough.smoothed
        return np.where(is_useful, solution.x / rough.unit * self.unit, self.start)

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        return partial(_temperature_sums, x / self.unit, self.smoothing)

    def _own_smoothing(self) -> Array:
        """The share of each outcome that is spread over the classes."""
        return self.smoothed * self.least_share

    def is_steep(self, x: Array) -> Array:
        return np.asarray((self.sums["max_range"] < CLOSE) & (x[0] > STEEP * self.unit))

    def _steepness(self, x: Array, classes: int) -> tuple[Array, Array, Array]:
        return self.is_steep(x), self.least_share / classes, np.ones(self.size)

    def plain_model(self, x: Array, sums: Sums) -> newton.Model:
        error, variance = sums["error"] / self.unit, sums["variance"] / self.unit**2
        return newton.Model(error[None], self.sums["weight"][None], variance[None, None])

    def parameters(self, x: Array) -> Array:
        return divide(self.unit[None], x, np.inf)

    def reach(self, step: Array) -> Array:
        return np.abs(step[0]) * self.sums["max_range"] / self.unit


def _softmax(power: Array, logs: Array) -> Array:
    """Probabilities raised to a power and rescaled. A 0 stays 0, whatever the power."""
    with np.errstate(invalid="ignore"):
        q = power * logs
    if (power <= 0).any():
        q[logs == -np.inf] = -np.inf
        q -= q.max(axis=0)
    np.exp(q, out=q)
    return np.divide(q, q.sum(axis=0), out=q)


def _temperature_sums(x: Array, smoothing: Array, block: Block, running: RunningSums, size: int) -> None:
    logs, occurred = block.values[:-1], block.values[-1]
    weighted = _softmax(block.per_row(x), logs)
    possible = logs > -np.inf
    if not possible.all():
        logs = np.where(possible, logs, 0)
    if smoothing.any():
        occurred = occurred + block.per_row(smoothing) * (logs.sum(axis=0) / possible.sum(axis=0) - occurred)
    weighted *= logs
    expected = weighted.sum(axis=0)
    block.add(running, "error", times(occurred - expected, block.weight), size)
    block.add(running, "variance", times(np.einsum("jn,jn->n", weighted, logs) - expected**2, block.weight), size)
