"""Textbook intervals, which scores and survey estimates share."""

from statistics import NormalDist

import numpy as np
lazy from scipy.special import stdtrit

from polars_calib.arrays import Array, divide

type Interval = tuple[Array, Array]

LARGEST_POWER = 1e280  # a float holds any power of a weight from the inverse of this up to it, with room for sums


def powers_fit(squares: Array, *, power: int) -> Array:
    """Whether weights with these sums of squares can be raised to this power without losing digits."""
    limit = LARGEST_POWER ** (2 / power)
    return np.asarray((squares > 1 / limit) & (squares < limit))


def effective_size(weight: Array, squares: Array, *, power: int = 2) -> Array:
    """How many equally weighted rows would tell as much (Kish). NaN unless the `power` that the caller needs fits."""
    return np.where(powers_fit(squares, power=power), weight * divide(weight, squares), np.nan)


def normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def t_quantile(confidence: float, freedom: Array | float) -> Array:
    return stdtrit(freedom, (1 + confidence) / 2)


def wald(estimate: Array, variance: Array, z: Array | float, least: float = 0, most: float = np.inf) -> Interval:
    """The estimate, give or take z standard errors."""
    half = z * np.sqrt(variance)
    return np.maximum(estimate - half, least), np.minimum(estimate + half, most)


@np.errstate(all="ignore")
def wilson(rate: Array, n: Array, z: Array | float) -> Interval:
    """Wilson's interval for a proportion, which keeps its width at 0 and at n events."""
    middle = (n * rate + z * z / 2) / (n + z * z)
    half = z * np.sqrt(n * rate * (1 - rate) + z * z / 4) / (n + z * z)
    return np.where(rate == 0, 0, middle - half), np.where(rate == 1, 1, middle + half)
