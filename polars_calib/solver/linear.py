"""Solves the linear systems of Newton steps, for many problems side by side."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from polars_calib.arrays import Array, divide

MOST_PRODUCTS = 500


class Problems(Protocol):
    problem_of_level: Array

    def total(self, values: Array) -> Array: ...

    def largest(self, values: Array) -> Array: ...


def block_inverse(curvature: Array, damping: Array, free: Array) -> Callable[[Array], Array]:
    """Solves with each level's own damped curvature."""
    if curvature.ndim == 2:
        diagonal = np.where(free, np.maximum(curvature, 0), 0) + damping
        return lambda values: values / diagonal
    # Elimination in whole-array steps: LAPACK would take longer to visit each small matrix than to solve it.
    matrix = np.where(free[:, None] & free, curvature, 0)
    count = len(matrix)
    matrix[range(count), range(count)] += damping
    for pivot in range(count):
        rest = slice(pivot + 1, None)
        matrix[pivot, pivot] = np.maximum(matrix[pivot, pivot], damping[pivot])
        matrix[rest, pivot] /= matrix[pivot, pivot]
        matrix[rest, rest] -= matrix[rest, pivot, None] * matrix[pivot, rest]

    def substitute(values: Array) -> Array:
        values = values.copy()
        for pivot in range(count):
            values[pivot + 1 :] -= matrix[pivot + 1 :, pivot] * values[pivot]
        for pivot in reversed(range(count)):
            values[pivot] /= matrix[pivot, pivot]
            values[:pivot] -= matrix[:pivot, pivot] * values[pivot]
        return values

    return substitute


def conjugate_gradients(
    problems: Problems,
    product: Callable[[Array, Array], Array],
    precondition: Callable[[Array], Array],
    residual: Array,
    *,
    scale: Array,
    accuracy: Array,
) -> Array:
    """Solve without forming the Hessian, until each problem's gap would shrink by its `accuracy`."""

    def gap(residual: Array) -> Array:
        return problems.largest(divide(np.abs(residual), scale, 0))

    step = np.zeros_like(residual)
    direction = precondition(residual)
    squared_norm = problems.total(residual * direction)
    small_norm = 4 * accuracy**2 * squared_norm
    small_gap = accuracy * gap(residual)
    active = squared_norm > 0
    for _ in range(MOST_PRODUCTS):
        if not active.any():
            break
        bent = product(direction, active)
        curvature = problems.total(direction * bent)
        active &= curvature > 0
        length = np.where(active, divide(squared_norm, curvature, 0), 0)[problems.problem_of_level]
        step = step + length * direction
        residual = residual - length * bent

        scaled = precondition(residual)
        norm_before = squared_norm
        squared_norm = problems.total(residual * scaled)
        active &= (squared_norm > small_norm) | (gap(residual) > small_gap)
        carried = divide(squared_norm, norm_before, 0)[problems.problem_of_level] * direction
        direction = np.where(active[problems.problem_of_level], scaled + carried, 0)
    return step
