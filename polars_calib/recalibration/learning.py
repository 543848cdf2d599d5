"""Learns recalibration curves from outcomes."""

import numpy as np
import polars as pl

from polars_calib.arrays import divide
from polars_calib.errors import InputError
from polars_calib.frames import collect, hidden, indicator
from polars_calib.inputs.columns import Column, formulas_of, names_of, require_room
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.inputs.options import require_choice
from polars_calib.recalibration.curves import PARAMETERS, class_features, features
from polars_calib.recalibration.likelihoods import Logistic, Temperature
from polars_calib.scoring.counting import Counting, check_positive
from polars_calib.scoring.decomposition import rate
from polars_calib.scoring.losses import Brier
from polars_calib.scoring.schemes import Isotonic
from polars_calib.scoring.terms import Terms
from polars_calib.solver.rows import WEIGHT, Reading, hold
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.passes import GROUP, Selection, with_keys
from polars_calib.streaming.sources import Source

_NOTHING_TO_FIT = "There is nothing to fit: no row has a forecast, an outcome and a weight above 0."
_OCCURRED, _TOP, _CHANCE = hidden("occurred"), hidden("top"), hidden("chance")


def fit_recalibration(source: Source, forecasts: Forecasts, method: str, by: list[Column]) -> FitRecord:
    require_choice(method, "method", PARAMETERS)
    multiclass = forecasts.labels is not None
    if (method == "temperature") != multiclass or (not multiclass and len(forecasts.columns) > 1):
        raise InputError(
            '"temperature" takes a mapping from outcome label to column; the other methods take one column.'
        )
    require_room(by, [*PARAMETERS[method], *forecasts.names, "rows", "weight", "smoothed"])
    if method == "isotonic":
        table, diagnostics = _isotonic(source, forecasts, by)
    else:
        table, diagnostics = _parametric(source, forecasts, by, method)
    formulas = formulas_of([*forecasts.columns, *by])
    return FitRecord(method, forecasts.names, [names_of(by)], table, diagnostics, formulas=formulas)


def _has_weight(forecasts: Forecasts) -> pl.Expr | None:
    if forecasts.weight is None:
        return None
    return forecasts.weight.floats > 0


def _isotonic(source: Source, forecasts: Forecasts, by: list[Column]) -> tuple[pl.DataFrame, pl.DataFrame]:
    terms = Terms(loss=Brier(), weighted=forecasts.weight is not None)
    counting = Counting(forecasts=forecasts, by=by, scheme=Isotonic(), terms=terms, where=_has_weight(forecasts))
    counted = source.gather(counting.as_pass(source))
    blocks = counting.finish(source, counted).filter(pl.col("n") > 0)
    calibrated = rate(pl.col("event_weight"), pl.col("weight"))
    starts = blocks.select(GROUP, forecast="lower", calibrated=calibrated)
    ends = blocks.filter(pl.col("upper") > pl.col("lower")).select(GROUP, forecast="upper", calibrated=calibrated)
    knots = collect(pl.concat([starts, ends]).sort(GROUP, "forecast"), counted.result.height)
    if knots.is_empty():
        raise InputError(_NOTHING_TO_FIT)
    sizes = blocks.group_by(GROUP).agg(rows=pl.col("n").sum().cast(pl.Int64), weight=pl.col("weight").sum())
    diagnostics = collect(sizes.with_columns(smoothed=False), counted.result.height)
    return with_keys(counted.keys, knots), with_keys(counted.keys, diagnostics)


def _parametric(
    source: Source, forecasts: Forecasts, by: list[Column], method: str
) -> tuple[pl.DataFrame, pl.DataFrame]:
    likelihood = Temperature if method == "temperature" else Logistic
    with hold(source, Reading(selection=_selection(forecasts, by, method), survey=likelihood.survey)) as rows:
        if method != "temperature" and not rows.sums["events"].any():
            check_positive(source, forecasts)
        if not rows.sums["rows"].any():
            raise InputError(_NOTHING_TO_FIT)
        values, smoothed = likelihood(rows).fit()
    if method == "temperature":
        values = divide(np.ones_like(values), values, np.inf)
    groups = {GROUP: np.arange(rows.keys.height)}
    table = pl.DataFrame(groups | dict(zip(PARAMETERS[method], values, strict=True)))
    sizes = {"rows": rows.sums["rows"].astype(np.int64), "weight": rows.sums["weight"], "smoothed": smoothed}
    return with_keys(rows.keys, table), with_keys(rows.keys, pl.DataFrame(groups | sizes))


def _selection(forecasts: Forecasts, by: list[Column], method: str) -> Selection:
    """The features, and after them the outcome or, for several classes, the feature of the class that occurred."""
    probabilities = forecasts.probabilities
    usable = forecasts.complete
    steps = []
    if method == "temperature":
        of_occurred = [p * (pl.col(_OCCURRED) == place) for place, p in enumerate(probabilities)]
        steps.append({_OCCURRED: forecasts.occurred, _TOP: pl.max_horizontal(probabilities)})
        steps.append({_CHANCE: pl.sum_horizontal(of_occurred)})
        variables = class_features([*probabilities, pl.col(_CHANCE)], pl.col(_TOP))
        usable &= pl.col(_CHANCE) > 0  # no temperature lifts a 0, so such a row says nothing about it
    else:
        variables = [*features(method, probabilities[0]), indicator(forecasts.event)]
    columns = {hidden(f"variable {place}"): values for place, values in enumerate(variables)}
    if forecasts.weight is not None:
        usable &= forecasts.weight.floats > 0
        columns[WEIGHT] = forecasts.weight.floats
    return Selection(by=by, inputs=forecasts.inputs, rules=forecasts.rules, steps=steps, where=usable, columns=columns)
