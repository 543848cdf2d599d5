"""The methods of raking, as `raking` applies them. All shifts are added to logarithms, so none is too large."""

from collections.abc import Sequence

import numpy as np

from polars_calib.arrays import Array
from polars_calib.frames import floats, select
from polars_calib.raking.all_orders import ROUNDING, SLOPE
from polars_calib.solver.kernels import minus_max
from polars_calib.sql.arithmetic import Softmax, clip, finite, log, softmax, times
from polars_calib.sql.groups import Group, Groups
from polars_calib.sql.reading import Results, read_probabilities
from polars_calib.sql.spelling import joined, number
from polars_calib.sql.steps import Steps
from polars_calib.storage.fits import FitRecord, margin_table


def rake(steps: Steps, groups: Groups, fit: FitRecord) -> Results:
    given, _, valid = read_probabilities(steps, fit)
    keep_order = fit.options.get("keep_order", False) if len(fit.margins) == 1 else False
    kept = fit.columns.index(keep_order) if isinstance(keep_order, str) and len(given) > 1 else None
    margins = []
    for place, keys in enumerate(fit.margins):
        table = margin_table(fit, place)
        values = np.stack([floats(table.get_column(name)) for name in fit.columns])
        values = np.vstack([values, floats(table[SLOPE])]) if keep_order is True else _stored_shifts(values, kept)
        margins.append(groups.find(select(table, keys), finite(values)))

    if keep_order is True:
        moved = _all_orders(steps, given, margins[0].parameters)
    elif kept is not None:
        moved = _one_order(steps, given, margins[0].parameters, kept, fit.floor)
    elif len(given) == 1:
        moved = _binary(steps, given[0], _summed(steps, margins), fit.floor)
    else:
        moved = _shifted(steps, _floored(steps, given, fit.floor), _summed(steps, margins))

    idle = steps.let("idle", joined("AND", [f"{margin.parameters[0]} IS NULL" for margin in margins]))
    pairs = zip(given, moved.shares, strict=True)
    results = [f"CASE WHEN {idle} THEN {before} ELSE {after} END" for before, after in pairs]
    return Results(results, [valid, *(margin.found for margin in margins), f"({idle} OR {moved.possible})"])


def _stored_shifts(shifts: Array, kept: int | None) -> Array:
    """A class that is shifted against the rest has two shifts, and they come first."""
    if len(shifts) == 1:
        return _against_rest(shifts[0])
    if kept is None:
        return minus_max(shifts)
    return np.vstack([_against_rest(shifts[kept]), minus_max(np.delete(shifts, kept, axis=0))])


def _against_rest(shift: Array) -> Array:
    """An infinite shift rules the rest out instead, so that two margins' infinities cannot cancel."""
    certain = shift == np.inf
    return np.stack([np.where(certain, 0, shift), np.where(certain, -np.inf, 0)])


def _summed(steps: Steps, margins: Sequence[Group]) -> list[str]:
    by_class = zip(*(margin.parameters for margin in margins), strict=True)
    return [steps.let("shift", joined("+", [f"COALESCE({shift}, 0)" for shift in shifts])) for shifts in by_class]


def _floored(steps: Steps, given: list[str], floor: float) -> list[str]:
    return [steps.let("floored", clip(p, floor, None)) for p in given] if floor else given


def _shifted(steps: Steps, probabilities: Sequence[str], shifts: Sequence[str]) -> Softmax:
    pairs = zip(probabilities, shifts, strict=True)
    return softmax(steps, [steps.let("log", f"{log(p)} + {shift}") for p, shift in pairs])


def _binary(steps: Steps, p: str, shifts: Sequence[str], floor: float) -> Softmax:
    if floor:
        p = steps.let("floored", clip(p, floor, 1 - floor))
    both = _shifted(steps, [p, f"(1 - {p})"], shifts)
    return Softmax(both.shares[:1], both.possible)


def _one_order(steps: Steps, given: list[str], shifts: list[str], kept: int, floor: float) -> Softmax:
    (q,), kept_possible = _binary(steps, given[kept], shifts[:2], floor)
    others = _floored(steps, [*given[:kept], *given[kept + 1 :]], floor)
    no_other = steps.let("no_other", f"{joined('+', others)} = 0")
    starts = [steps.let("start", f"CASE WHEN {no_other} THEN 1 ELSE {p} END") for p in others]
    within = _shifted(steps, starts, shifts[2:])
    shares = [steps.let("share", times(share, f"(1 - {q})")) for share in within.shares]
    shares.insert(kept, q)
    return Softmax(shares, f"({kept_possible} AND ({within.possible} OR {q} = 1))")


def _all_orders(steps: Steps, given: list[str], parameters: list[str]) -> Softmax:
    *intercepts, slope = parameters
    pairs = zip(given, intercepts, strict=True)
    lines = [steps.let("line", f"{times(p, slope)} + {intercept}") for p, intercept in pairs]
    if len(lines) > 1:
        is_beyond = joined("OR", [f"{q} < {number(-2 * ROUNDING)}" for q in lines])
        positive = joined("+", [clip(q, 0, None) for q in lines])
        rescale = f"CASE WHEN {is_beyond} THEN {joined('+', lines)} / NULLIF({positive}, 0) ELSE 1 END"
        factor = steps.let("rescale", rescale)
        lines = [steps.let("rescaled", times(q, factor)) for q in lines]
    return Softmax([clip(q, 0, 1) for q in lines], "TRUE")
