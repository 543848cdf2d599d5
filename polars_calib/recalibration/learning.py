"""Learns recalibration curves from outcomes."""

from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, times
from polars_calib.errors import InputError
from polars_calib.frames import hidden, hidden_names, indicator
from polars_calib.inputs.columns import Column, formulas_of, names_of, require_room
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.inputs.options import require_between, require_choice
from polars_calib.recalibration.curves import (
    LIMITS,
    MULTICLASS,
    NOTHING_TO_FIT,
    PARAMETERS,
    features,
    parameter_names,
)
from polars_calib.recalibration.isotonic import fit_isotonic
from polars_calib.recalibration.likelihoods import Curves, Likelihood
from polars_calib.recalibration.logistic import Logistic
from polars_calib.recalibration.pooling import add_weights_by_outcome, fit_pooled
from polars_calib.recalibration.temperature import Temperature
from polars_calib.recalibration.vector_scaling import VectorScaling
from polars_calib.scoring.positive import require_known_positive
from polars_calib.solver.blocks import Block
from polars_calib.solver.holding import hold
from polars_calib.solver.reading import WEIGHT, Reading
from polars_calib.storage.fits import FitRecord, vector_option
from polars_calib.streaming.passes import GROUP, Selection, with_keys
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.sources import Source

_OCCURRED, _TOP, _OF_OCCURRED = hidden("occurred"), hidden("top"), hidden("log of occurred")
_LIKELIHOODS: dict[str, type[Likelihood]] = {
    "logistic": Logistic,
    "beta": Logistic,
    "temperature": Temperature,
    "vector": VectorScaling,
}


def fit_recalibration(
    source: Source, forecasts: Forecasts, by: list[Column], *, method: str, floor: float, pool: bool
) -> FitRecord:
    require_choice(method, "method", PARAMETERS)
    _require_suitable(method, forecasts)
    require_between(floor, "floor", 0, 1 / max(len(forecasts.columns), 2))
    if pool and method == "isotonic":
        raise InputError('`pool=True` needs a curve with parameters, which "isotonic" is not. Try "beta".')
    names = parameter_names(method, forecasts.names)
    require_room(by, [*names, *forecasts.names, "rows", "weight", "smoothed", *LIMITS])
    options = vector_option(forecasts.columns)
    if method == "isotonic":
        table, diagnostics = fit_isotonic(source, forecasts, by)
    else:
        table, diagnostics, overall = _parametric(source, forecasts, by, method, pool=pool)
        if overall is not None:
            options["overall"] = overall
    formulas = formulas_of([*forecasts.columns, *by])
    return FitRecord(method, forecasts.names, [names_of(by)], table, diagnostics, floor, options, formulas)


def _require_suitable(method: str, forecasts: Forecasts) -> None:
    if len(forecasts.models) > 1:
        raise InputError(f"A fit takes one forecast, but there are {len(forecasts.models)}. Fit each on its own.")
    if method in MULTICLASS and forecasts.labels is None:
        raise InputError(
            f'"{method}" takes a multiclass forecast: a Vector, or a mapping from outcome label to column. '
            'For one column of probabilities, use "logistic", "beta" or "isotonic".'
        )
    if method not in MULTICLASS and forecasts.labels is not None:
        raise InputError(
            f'"{method}" takes one column of probabilities. For a multiclass forecast, use "temperature" or "vector". '
            'For two classes, you can also pass the second alone, as in `pl.col("proba").arr.get(1)`.'
        )


def _parametric(
    source: Source, forecasts: Forecasts, by: list[Column], method: str, *, pool: bool
) -> tuple[pl.DataFrame, pl.DataFrame, dict[str, float] | None]:
    """The table, the diagnostics and, if the groups are pooled, the overall curve."""
    likelihood_class = _LIKELIHOODS[method]
    classes = max(len(forecasts.columns), 2)
    has_trials = forecasts.trials is not None
    reading = Reading(
        selection=_selection(forecasts, by, method),
        add_first_sums=partial(_add_first_sums, likelihood_class, has_trials, pool),
    )
    with hold(source, reading) as rows:
        if not rows.sums["events" if likelihood_class is Logistic else "rows"].any():
            require_known_positive(source, forecasts)
        if not rows.sums["rows"].any():
            raise InputError(NOTHING_TO_FIT)
        if has_trials:
            rows = rows.part(slice(1, None))
        rows = rows.with_sums({"trials": rows.sums["rows"], "squared_weight": rows.sums["rows"]} | rows.sums)
        overall = None
        if pool:
            curves, overall = fit_pooled(likelihood_class, rows, classes)
        else:
            likelihood = likelihood_class(rows)
            curves = likelihood.curves(likelihood.solve(), classes)
    names = parameter_names(method, forecasts.names)
    all_curves = [curves] if overall is None else [curves, overall]
    if any((each.limits != [[0], [1]]).any() for each in all_curves):
        names = [*names, *LIMITS]
    groups = {GROUP: np.arange(rows.keys.height)}
    sizes = {"rows": rows.sums["trials"].astype(np.int64), "weight": rows.sums["weight"], "smoothed": curves.smoothed}
    table = with_keys(rows.keys, pl.DataFrame(groups | _columns(curves, names)))
    diagnostics = with_keys(rows.keys, pl.DataFrame(groups | sizes))
    if overall is None:
        return table, diagnostics, None
    return table, diagnostics, {name: values.item() for name, values in _columns(overall, names).items()}


def _columns(curves: Curves, names: list[str]) -> dict[str, Array]:
    """The limits are left out unless they are among the names."""
    return dict(zip(names, [*curves.parameters, *curves.limits], strict=False))


def _add_first_sums(
    likelihood_class: type[Likelihood], has_trials: bool, pool: bool, block: Block, running: RunningSums, n_cells: int
) -> None:
    """Adds `trials` and the `squared_weight` of each trial, where they differ from the number of rows."""
    trials: Array | int = 1
    if has_trials:
        trials, block = block.values[0], block._replace(values=block.values[1:])
        block.add(running, "trials", trials, n_cells)
    if block.weight is not None:
        with np.errstate(over="ignore"):
            squared = block.weight**2 / trials
        weight = block.weight / trials
        running.add_extreme("min_weight", block.cells, weight, n_cells)
        block.add(running, "fractional_weights", (weight != np.floor(weight)) * 1.0, n_cells)
        block.add(running, "squared_weight", squared, n_cells)
        if pool:
            add_weights_by_outcome(likelihood_class.outcomes(block), squared, block, running, n_cells)
    likelihood_class.add_first_sums(block, running, n_cells)


def _selection(forecasts: Forecasts, by: list[Column], method: str) -> Selection:
    """The number of trials if there is one, the features, and then what happened."""
    usable = forecasts.complete(forecasts.columns)
    weight = None if forecasts.weight is None else forecasts.weight.floats
    steps: list[dict[str, pl.Expr]] = []
    if method in MULTICLASS:
        steps, variables = _class_variables(forecasts, method)
        usable &= pl.col(_OF_OCCURRED) > -np.inf  # no curve lifts a 0, so such a row says nothing about it
    elif forecasts.trials is None:
        variables = [*features(method, forecasts.probabilities[0]), indicator(forecasts.event)]
    else:
        trials = forecasts.trials.floats
        variables = [trials, *features(method, forecasts.probabilities[0]), forecasts.outcome.floats / trials]
        weight = times(trials, weight)
    columns = {hidden(f"variable {place}"): values for place, values in enumerate(variables)}
    if weight is not None:
        usable &= weight > 0
        columns[WEIGHT] = weight
    return Selection(by=by, inputs=forecasts.inputs, rules=forecasts.rules, steps=steps, where=usable, columns=columns)


def _class_variables(forecasts: Forecasts, method: str) -> tuple[list[dict[str, pl.Expr]], list[pl.Expr]]:
    logs = hidden_names("log", len(forecasts.columns))
    of_occurred = [pl.when(pl.col(_OCCURRED) == place).then(name) for place, name in enumerate(logs)]
    steps = [
        {_OCCURRED: forecasts.occurred}
        | {name: column.log for name, column in zip(logs, forecasts.columns, strict=True)},
        {_OF_OCCURRED: pl.coalesce(of_occurred), _TOP: pl.max_horizontal(logs)},
    ]
    if method == "vector":
        return steps, [*map(pl.col, logs), pl.col(_OCCURRED).cast(pl.Float64)]
    return steps, [pl.col(name) - pl.col(_TOP) for name in [*logs, _OF_OCCURRED]]
