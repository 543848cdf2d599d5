"""How much a row of each outcome typically weighs. In a sampled log, the outcomes differ widely."""

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.solver.blocks import Block
from polars_calib.streaming.running_sums import RunningSums


def add_weights_by_outcome(
    outcomes: Array, squared_weight: Array, block: Block, running: RunningSums, size: int
) -> None:
    """The sums for `typical_weights`."""
    block.add(running, "outcome_weight", times(outcomes, block.weight), size)
    with np.errstate(invalid="ignore"):
        block.add(running, "outcome_squared_weight", outcomes * squared_weight, size)


def typical_weights(sums: Sums) -> Array:
    """Outcomes by groups, with 0 for an outcome that no group has.

    Where a group lacks an outcome, that gets its weight in all groups, or more if this group's other rows are heavier.
    """
    weights, squares = sums["outcome_weight"], sums["outcome_squared_weight"]
    in_all_groups = divide(squares.sum(axis=1, keepdims=True), weights.sum(axis=1, keepdims=True), 0)
    heavier = divide(squares.sum(axis=0), (weights * in_all_groups).sum(axis=0), 1)
    return np.where(weights > 0, divide(squares, weights, 0), in_all_groups * np.maximum(heavier, 1))
