"""Recalibration curves, as `recalibration.curves` applies them."""

import numpy as np

from polars_calib.arrays import run_starts
from polars_calib.frames import floats, select
from polars_calib.keys import distinct
from polars_calib.recalibration.curves import EDGE, MULTICLASS, PARAMETERS, parameter_names, stored_parameters
from polars_calib.sql.arithmetic import LOG_OF_ZERO, clip, exp, finite, is_log_of_zero, softmax, times
from polars_calib.sql.groups import Group, Groups
from polars_calib.sql.reading import Results, read_probabilities
from polars_calib.sql.spelling import joined, number
from polars_calib.sql.steps import Steps
from polars_calib.storage.fits import FitRecord


def recalibration(steps: Steps, groups: Groups, fit: FitRecord) -> Results:
    given, logs, valid = read_probabilities(steps, fit)
    limits: list[str] = []
    if fit.method == "isotonic":
        values, conditions = _isotonic(steps, groups, fit, given[0])
    else:
        found, parameters = _parameters(steps, groups, fit)
        count = len(parameter_names(fit.method, fit.columns))
        group, limits = Group(found, parameters[:count]), parameters[count:]
        is_multiclass = fit.method in MULTICLASS
        values, conditions = (
            _scaled(steps, logs, group) if is_multiclass else _logistic(steps, fit.method, given[0], group)
        )
    if limits:
        values = _limited(steps, values, logs, *limits)
    if fit.floor:
        values = _floored(steps, values, fit.floor)
    return Results(values, [valid, *conditions])


def _parameters(steps: Steps, groups: Groups, fit: FitRecord) -> Group:
    """Temperatures come inverted, since they may be infinite."""
    names = stored_parameters(fit)
    overall = fit.options.get("overall")
    values = np.stack([floats(fit.table.get_column(name)) for name in names])
    if overall is not None:
        values = np.column_stack([values, [overall[name] for name in names]])
    temperatures = slice({"temperature": 1, "vector": len(fit.columns)}.get(fit.method, 0))
    with np.errstate(divide="ignore", over="ignore"):
        values[temperatures] = np.clip(1 / values[temperatures], -1e140, 1e140)
    values = finite(values)
    group = groups.find(select(fit.table, fit.by), values[:, : fit.table.height])
    if overall is None:
        return group
    pairs = zip(group.parameters, values[:, -1], strict=True)
    return Group("TRUE", [steps.let("pooled", f"COALESCE({own}, {number(other)})") for own, other in pairs])


def _logistic(steps: Steps, method: str, p: str, group: Group) -> Results:
    for_event = steps.let("for_event", clip(p, EDGE, None))
    against = steps.let("against", clip(f"1 - {p}", EDGE, None))
    formulas = [f"ln({for_event} / {against})"] if method == "logistic" else [f"ln({for_event})", f"-ln({against})"]
    intercept, *slopes = group.parameters
    terms = [times(slope, steps.let("feature", formula)) for slope, formula in zip(slopes, formulas, strict=True)]
    log_odds = steps.let("log_odds", joined("+", [intercept, *terms]))
    log_against = steps.let("log_against", clip(f"-{log_odds}", None, 700))
    return Results([steps.let("curve", f"1 / (1 + {exp(log_against)})")], [group.found])


def _scaled(steps: Steps, logs: list[str], group: Group) -> Results:
    """The softmax of log p / temperature + bias. A 0 stays 0."""
    classes = len(logs)
    parameters = group.parameters
    if len(parameters) == 1:
        parameters = parameters * classes + ["0"] * classes
    lines = []
    for log, inverse, bias in zip(logs, parameters[:classes], parameters[classes:], strict=True):
        line = f"CASE WHEN {is_log_of_zero(log)} THEN {LOG_OF_ZERO} ELSE {times(log, inverse)} + {bias} END"
        lines.append(steps.let("line", line))
    shares, possible = softmax(steps, lines)
    return Results(shares, [group.found, possible])


def _isotonic(steps: Steps, groups: Groups, fit: FitRecord, p: str) -> Results:
    """A binary search among the group's knots, with a join for each halving. A range join would try every pair."""
    keys, group_of_knot = distinct(select(fit.table, fit.by))
    firsts = run_starts(group_of_knot)
    lasts = np.append(firsts[1:], len(group_of_knot)) - 1
    group = groups.find(keys, np.stack([firsts, lasts]).astype(float))
    knots = steps.constants(np.stack([floats(fit.table[name]) for name in PARAMETERS["isotonic"]]))

    piece, last = (steps.let("knot", f"CAST({end} AS INTEGER)") for end in group.parameters)
    for power in reversed(range(int((lasts - firsts).max()).bit_length())):
        tried = steps.let("tried", clip(f"{piece} + {2**power}", None, last))
        (start,) = steps.look_up("start", knots, tried, knots.columns[:1])
        piece = steps.let("piece", f"CASE WHEN {start} <= {p} THEN {tried} ELSE {piece} END")

    start, low = steps.look_up("left", knots, piece)
    end, high = steps.look_up("right", knots, steps.let("following", clip(f"{piece} + 1", None, last)))
    along = steps.let("along", f"({p} - {start}) / {clip(f'{end} - {start}', 1e-300, None)}")
    along = steps.let("along", clip(along, 0, 1))
    line = steps.let("line", f"{low} + {times(along, f'({high} - {low})')}")
    return Results([steps.let("curve", clip(line, None, high))], [group.found])


def _limited(steps: Steps, results: list[str], logs: list[str], least: str, most: str) -> list[str]:
    if len(results) == 1:
        return [steps.let("limited", clip(results[0], least, most))]
    floors = [steps.let("floor", f"CASE WHEN {is_log_of_zero(log)} THEN 0 ELSE {least} END") for log in logs]
    return _lifted(steps, results, floors)


def _floored(steps: Steps, results: list[str], floor: float) -> list[str]:
    if len(results) == 1:
        return [clip(results[0], floor, 1 - floor)]
    return _lifted(steps, results, [number(floor)] * len(results))


def _lifted(steps: Steps, results: list[str], floors: list[str]) -> list[str]:
    above = [steps.let("above", clip(f"{q} - {floor}", 0, None)) for q, floor in zip(results, floors, strict=True)]
    kept = steps.let("kept", f"COALESCE((1 - ({joined('+', floors)})) / NULLIF({joined('+', above)}, 0), 0)")
    return [steps.let("lifted", f"{times(part, kept)} + {floor}") for part, floor in zip(above, floors, strict=True)]
