"""Intervals and the calibration test, from sums alone. docs/scoring.md gives the formulas and their sources."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide
from polars_calib.scoring.decomposition import Decomposition
from polars_calib.scoring.losses import Loss

Interval = tuple[Array, Array]
PARTS = ["calibration", "classification", "within_bucket", "uncertainty", "resolution", "skill"]


def uncertainty_columns(loss: Loss) -> list[str]:
    ends = [f"{name}_{end}" for name in [loss.column, *PARTS] for end in ("lower", "upper")]
    return [*ends, "calibration_debiased", "calibration_p_value"]


def normal_quantile(confidence: float) -> float:
    from statistics import NormalDist

    return NormalDist().inv_cdf((1 + confidence) / 2)


def wilson(rate: Array, n: Array, z: float) -> Interval:
    """Wilson's interval for a proportion, which keeps its width at 0 and at n events."""
    with np.errstate(all="ignore"):
        middle = (n * rate + z * z / 2) / (n + z * z)
        half = z * np.sqrt(n * rate * (1 - rate) + z * z / 4) / (n + z * z)
    return np.where(rate == 0, 0, middle - half), np.where(rate == 1, 1, middle + half)


def effective_size(weight: Array, squares: Array) -> Array:
    """How many equally weighted rows would tell as much (Kish)."""
    # The test needs the weights' fourth powers, which a float cannot hold outside this range.
    return np.where((squares > 1e-140) & (squares < 1e140), weight * divide(weight, squares), np.nan)


class _Influence(NamedTuple):
    """How one row moves an estimate: `constant + p * forecast + y * outcome + l * loss`, by bucket."""

    constant: Array | float = 0
    p: Array | float = 0
    y: Array | float = 0
    loss: Array | float = 0

    def __sub__(self, other: "_Influence") -> "_Influence":
        return _Influence(*(ours - theirs for ours, theirs in zip(self, other, strict=True)))


class _Spread:
    """The sampling noise of one forecaster's decomposition."""

    def __init__(self, part: Decomposition) -> None:
        self.part, self.sums, self.loss = part, part.cells.sums, part.loss
        self.size = effective_size(part.weight, part.total(self.sums["ww"]))
        self.forecast, self.observed = part.buckets["mean_forecast"], part.buckets["observed"]
        self.share = divide(self.sums["w"], part.weight[part.cells.group], 0)
        self.bucket_size = np.nan_to_num(effective_size(self.sums["w"], self.sums["ww"]), nan=1)
        self.single = self.bucket_size < 1 + 1e-9
        # NaN for the groups whose buckets mostly hold one row, which cannot tell noise from miscalibration; else 0.
        self.too_sparse = np.where(part.total(self.share * self.single) > 0.5, np.nan, 0)

    def variance(self, influence: _Influence) -> Array:
        """The delta-method variance of an estimate that is the weighted mean of this influence."""
        s, (_, p, y, loss) = self.sums, influence
        mean = self.part.total(influence.constant * s["w"] + p * s["wp"] + y * s["wy"] + loss * s["wl"])
        c = influence.constant - (mean / self.part.weight)[self.part.cells.group]
        squares = c * c * s["ww"] + p * p * s["wwpp"] + y * y * s["wwy"]
        squares += 2 * (c * p * s["wwp"] + c * y * s["wwy"] + p * y * s["wwpy"])
        if np.any(loss):
            squares += loss * (loss * s["wwll"] + 2 * (c * s["wwl"] + p * s["wwpl"] + y * s["wwly"]))
        return np.maximum(self.part.total(squares), 0) / self.part.weight**2 * self.size / (self.size - 1)

    def entropy(self, rate: Array) -> _Influence:
        stake = np.nan_to_num(self.loss.stake(rate), posinf=0, neginf=0)
        return _Influence(self.loss.entropy(rate) - stake * rate, y=stake)

    def divergence(self) -> _Influence:
        forecast, observed = self.forecast, self.observed
        by_forecast = np.nan_to_num(self.loss.curvature(forecast) * (forecast - observed))
        by_outcome = np.nan_to_num(self.loss.stake(forecast), posinf=0, neginf=0) - self.entropy(observed).y
        constant = self.loss.divergence(forecast, observed) - by_forecast * forecast - by_outcome * observed
        return _Influence(constant, by_forecast, by_outcome)

    def bias(self) -> Array:
        """What noise in its observed rate is expected to add to each bucket's divergence."""
        size, observed = self.bucket_size, self.observed
        if self.loss.most < np.inf:
            return np.where(self.single, 0, observed * (1 - observed) / (size - 1))  # Ferro and Fricker
        # 1 / 2n, a little more in small buckets, and by the Poisson series where under a third of an event is due.
        small = np.minimum((1 / (self.forecast * (1 - self.forecast)) - 1) / (6 * size), 0.15)
        expected = size * np.minimum(self.forecast, 1 - self.forecast)
        rare = np.where(expected < 0.35, np.nan_to_num(-expected * np.log(expected) + np.log(2) * expected**2), np.inf)
        return np.where(self.single, 0, np.minimum((1 + small) / 2, rare) / size)

    def second_order(self) -> Array:
        """The variance that remains in a sum of divergences when their true value is 0."""
        rate = np.where(np.abs(self.forecast - 0.5) < np.abs(self.observed - 0.5), self.forecast, self.observed)
        noise = np.nan_to_num(self.loss.curvature(rate) * rate * (1 - rate)) / self.bucket_size
        return self.part.total((self.share * noise) ** 2 / 2)


def intervals(parts: list[Decomposition], found: Sums, confidence: float, *, fitted: bool) -> Sums:
    """The `confidence=` columns. `fitted` says that the buckets were chosen by looking at the outcomes."""
    z, loss = normal_quantile(confidence), parts[0].loss
    nothing = np.full(len(found["n"]), np.nan)
    with np.errstate(all="ignore"):
        spreads = [_Spread(part) for part in parts]
        if len(parts) > 1:
            ends = {loss.column: _joint_score(spreads, found[loss.column], z)}
        else:
            ends = _whole_scores(spreads[0], found, z) | ({} if fitted else _bucket_parts(spreads[0], found, z))
        # A multiclass log score has no part that belongs to one class alone, so nothing to correct by class.
        unknown = fitted or (len(parts) > 1 and loss.most == np.inf)
        bias = nothing if unknown else sum(s.part.total(s.share * s.bias()) + s.too_sparse for s in spreads)
        p_value = np.minimum(np.min([cox_test(part).p_value for part in parts], axis=0) * len(parts), 1)
        columns = {"calibration_debiased": found["calibration"] - bias, "calibration_p_value": p_value}
    for name in [loss.column, *PARTS]:
        lower, upper = ends.get(name, (nothing, nothing))
        valid = (spreads[0].size > 1 + 1e-9) & np.isfinite(found[name]) & np.isfinite(lower + upper)
        columns[f"{name}_lower"] = np.where(valid, np.minimum(lower, found[name]), np.nan)
        columns[f"{name}_upper"] = np.where(valid, np.maximum(upper, found[name]), np.nan)
    return columns


def _wald(estimate: Array, variance: Array, z: float, least: float = 0, most: float = np.inf) -> Interval:
    half = z * np.sqrt(variance)
    return np.maximum(estimate - half, least), np.minimum(estimate + half, most)


def _unseen(losses: Iterable[Array], score: Array, size: Array, z: float) -> Array:
    """Variance from z^2 / 2 imagined rows with each of these losses, so a sample without events admits its doubt."""
    return z * z / 2 * np.sum([np.nan_to_num(loss - score, posinf=0) ** 2 for loss in losses], axis=0) / size**2


def _unseen_outcomes(spread: _Spread, found: Sums, z: float) -> Array:
    losses = (spread.loss.of(found["mean_forecast"], np.full(len(spread.size), y)) for y in (False, True))
    return _unseen(losses, found[spread.loss.column], spread.size, z)


def _whole_scores(spread: _Spread, found: Sums, z: float) -> dict[str, Interval]:
    """The intervals that do not depend on the buckets."""
    loss, group, unseen = spread.loss, spread.part.cells.group, _unseen_outcomes(spread, found, z)
    score, uncertainty, base_rate = found[loss.column], found["uncertainty"], found["base_rate"]
    low, high = wilson(base_rate, spread.size, z)
    ratio = (score / uncertainty)[group]
    climate = spread.entropy(base_rate[group])
    skill = spread.variance(_Influence(climate.constant * ratio, y=climate.y * ratio, loss=-1.0)) / uncertainty**2
    return {
        loss.column: _wald(score, spread.variance(_Influence(loss=1.0)) + unseen, z, most=loss.most),
        "uncertainty": (np.minimum(loss.entropy(low), loss.entropy(high)), loss.entropy(np.clip(0.5, low, high))),
        "skill": _wald(found["skill"], skill, z, least=-np.inf, most=1),
    }


def _bucket_parts(spread: _Spread, found: Sums, z: float) -> dict[str, Interval]:
    part, loss, base_rate = spread.part, spread.loss, found["base_rate"]
    # A bucket of one row cannot show its own noise, so it is given the noise that its forecast claims.
    bias = part.total(spread.share * np.where(spread.single, loss.entropy(spread.forecast), spread.bias()))
    bias += spread.too_sparse
    base_bias = np.nan_to_num(loss.curvature(base_rate) * base_rate * (1 - base_rate)) / (2 * spread.size)
    calibration, classification = spread.divergence(), spread.entropy(spread.observed)
    resolution = spread.entropy(base_rate[part.cells.group]) - classification
    hidden = _Influence(loss=1.0) - calibration - classification
    floor = spread.second_order()
    variance = spread.variance(classification) + floor + _unseen_outcomes(spread, found, z)
    return {
        "calibration": _near_zero(found["calibration"], bias, spread.variance(calibration), floor, z),
        "resolution": _near_zero(found["resolution"], bias - base_bias, spread.variance(resolution), floor, z),
        "classification": _wald(found["classification"] + bias, variance, z),
        "within_bucket": _wald(found["within_bucket"] + 0 * bias, spread.variance(hidden), z, least=-np.inf),
    }


def _near_zero(estimate: Array, bias: Array, variance: Array, floor: Array, z: float) -> Interval:
    """An interval for a sum of divergences, whose variance grows in step with its true value t.

    It holds each t for which (estimate - bias - t)^2 <= z^2 (floor + t * variance / estimate).
    """
    debiased, slope = np.maximum(estimate - bias, 0), z * z * divide(variance, estimate, 0)
    half = np.sqrt(slope * debiased + slope * slope / 4 + z * z * floor)
    return np.maximum(debiased + slope / 2 - half, 0), debiased + slope / 2 + half


def _joint_score(spreads: list[_Spread], score: Array, z: float) -> Interval:
    first = spreads[0]
    squares, cross = (sum(s.part.total(s.sums[name]) for s in spreads) for name in ("wwll", "wwl"))
    spread = np.maximum(squares - 2 * score * cross + score * score * first.part.total(first.sums["ww"]), 0)
    means = np.stack([s.part.additive["mean_forecast"] for s in spreads])
    missed, seen = (first.loss.of(means, np.full(means.shape, y)) for y in (False, True))
    unseen = _unseen(missed.sum(axis=0) - missed + seen, score, first.size, z)
    return _wald(
        score, spread / first.part.weight**2 * first.size / (first.size - 1) + unseen, z, most=2 * first.loss.most
    )


class CoxTest(NamedTuple):
    level: Array  # standard errors by which there were more events than forecast
    slope: Array  # the same for the slope on the log odds; negative if the forecasts were too extreme
    p_value: Array


@np.errstate(all="ignore")
def cox_test(part: Decomposition) -> CoxTest:
    """The score test that logistic recalibration would keep intercept 0 and slope 1."""
    from scipy.special import chdtrc

    names = ("wy", "wp", "wx_error", "wwv", "wwvx", "wwvxx", "cumulant4")
    events, expected, x_error, v, vx, vxx, cumulant = (part.total(part.cells.sums[name]) for name in names)
    surplus, x_spread = events - expected, vxx - vx * vx / v
    varied = x_spread > 1e-9 * (vxx + v)
    level, slope = surplus / np.sqrt(v), np.where(varied, (x_error - surplus * vx / v) / np.sqrt(x_spread), 0)
    tails = np.sqrt(np.maximum(cumulant, 0)) / v
    # The level's heavy tail is an excess of the rarer outcome. The slope hangs on the few outermost forecasts, so
    # both its tails are heavy; the factor comes from simulating rare events.
    statistic = _tempered(level * np.where(vx < 0, 1, -1), tails) + _tempered(np.abs(slope), tails * (0.5 + 3 * tails))
    # Certain forecasts have no variance: they pass if all came true, and fail outright if one did not.
    p_value = np.where(v > 0, chdtrc(1 + varied, statistic), part.total(part.cells.sums["wl"]) == 0)
    return CoxTest(
        level,
        np.where(v > 0, slope, -np.inf),
        np.where(effective_size(part.weight, part.total(part.cells.sums["ww"])) > 0, p_value, np.nan),
    )


def _tempered(z: Array, tails: Array) -> Array:
    """z^2, but growing like a Poisson deviance where few events are expected and the normal tail is too thin."""
    u = z * tails
    return np.where((np.abs(u) > 1e-4) & (u > -1), 2 * ((1 + u) * np.log1p(u) - u) / tails**2, z * z)
