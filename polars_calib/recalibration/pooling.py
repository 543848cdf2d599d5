"""Pulls each group's curve toward the overall one, as far as its own evidence is weak (empirical Bayes).

The groups' departures from the overall curve are taken to follow Student's t, whose spread is estimated from them.
Under a normal law, many groups that agree would force that spread to 0, and pull in a large group that truly differs.
"""

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.recalibration.likelihoods import Curves, Likelihood, Prior
from polars_calib.solver.blocks import Block
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums

TAIL = 4  # the degrees of freedom of the t
ROUNDS = 2  # each estimates the spread around the groups' latest curves, and then fits them again
STEPS = 100  # of EM in each round
MOST_STEPS_TIMES_LEVELS = 1_000_000
LEAST_STEPS = 30


def fit_pooled(likelihood_class: type[Likelihood], rows: Rows, classes: int) -> tuple[Curves, Curves]:
    """The groups' curves, and the overall one."""
    overall = likelihood_class(rows.as_one())
    centre = overall.solve()
    n_groups = rows.keys.height
    groups = overall.for_groups(rows)
    mean = x = np.repeat(centre, n_groups, axis=1)
    if n_groups > 1:
        evidence = _evidence(groups, overall, centre)
        for _ in range(ROUNDS):
            precision = _precision(*_evidence_at(groups, x, mean, evidence))
            groups.prior = Prior(mean, np.moveaxis(precision, 0, -1) / evidence)
            x = groups.solve(x)
    return groups.curves(x, classes), overall.curves(centre, classes)


def _evidence(groups: Likelihood, overall: Likelihood, centre: Array) -> Array:
    """By level, how many trials a unit of weight is worth, also where the weights depend on the outcome.

    An outcome of chance q adds q (1 - q)^2 times its weight to the variance of a row's error. So a log that keeps
    every rare event loses little by dropping most of the other rows. The rows that lose most set the figure.
    """
    of_any_row = groups.evidence
    if "outcome_weight" not in groups.sums or np.count_nonzero(overall.sums["outcome_weight"]) < 2:
        return of_any_row
    weights = _typical_weights(groups.sums)
    parts = [chances * (1 - chances) ** 2 for chances in overall.telling_chances(centre)]
    costs = [(part * weights).sum(axis=0) / part.sum() for part in parts]
    return (1 / np.max(costs, axis=0))[groups.problem_of_level]


def add_weights_by_outcome(
    outcomes: Array, squared_weight: Array, block: Block, running: RunningSums, n_cells: int
) -> None:
    """The sums for `_typical_weights`."""
    block.add(running, "outcome_weight", times(outcomes, block.weight), n_cells)
    with np.errstate(invalid="ignore"):
        block.add(running, "outcome_squared_weight", outcomes * squared_weight, n_cells)


def _typical_weights(sums: Sums) -> Array:
    """Outcomes by groups, with 0 for an outcome that no group has.

    Where a group lacks an outcome, that gets its weight in all groups, or more if this group's other rows are heavier.
    """
    weights, squares = sums["outcome_weight"], sums["outcome_squared_weight"]
    in_all_groups = divide(squares.sum(axis=1, keepdims=True), weights.sum(axis=1, keepdims=True), 0)
    heavier = divide(squares.sum(axis=0), (weights * in_all_groups).sum(axis=0), 1)
    return np.where(weights > 0, divide(squares, weights, 0), in_all_groups * np.maximum(heavier, 1))


def _evidence_at(groups: Likelihood, x: Array, mean: Array, evidence: Array) -> tuple[Array, Array, float]:
    """Each level's log likelihood near `x` as a parabola: its curvature, its slope at the mean; and a level's size."""
    quadratic = groups.plain_quadratic(x, groups.measure(x, np.ones(groups.n_problems, bool), curvature=True))
    free = groups.free
    information = np.moveaxis(quadratic.curvature * (free[:, None] & free) * evidence, -1, 0)
    score = (quadratic.residual * free * evidence).T + np.einsum("lij,jl->li", information, x - mean)
    rows = (groups.sums["weight"][groups.problem_of_level] * evidence).mean()
    return information, score, float(rows)


def _precision(information: Array, score: Array, rows: float) -> Array:
    """Each level's prior precision, by EM. It starts from a spread so wide that a few rows would outweigh it."""
    levels, unknowns = score.shape
    typical = information.mean(axis=0)
    typical += np.diag(np.where(np.diag(typical) > 0, 1e-10 * np.diag(typical), 1))
    inverse_spread, tightness = typical * min(4 / rows, 1), np.ones(levels)
    for _ in range(int(np.clip(MOST_STEPS_TIMES_LEVELS // levels, LEAST_STEPS, STEPS))):
        covariance = np.linalg.inv(information + tightness[:, None, None] * inverse_spread)
        departure = np.einsum("lij,lj->li", covariance, score)
        squares = covariance + departure[:, :, None] * departure[:, None, :]
        tightness = (TAIL + unknowns) / (TAIL + np.einsum("ij,lij->l", inverse_spread, squares))
        inverse_spread = np.linalg.inv(np.einsum("l,lij->ij", tightness, squares) / tightness.sum())
    return np.asarray(tightness[:, None, None] * inverse_spread)
