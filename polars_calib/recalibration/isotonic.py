"""Learns an isotonic curve. Its steps are the `Isotonic` buckets of the scoring pass."""

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.errors import InputError
from polars_calib.frames import collect
from polars_calib.inputs.columns import Column
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.recalibration.curves import NOTHING_TO_FIT
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.bucket_pass import BucketPass
from polars_calib.scoring.decomposition import rate
from polars_calib.scoring.losses import Brier
from polars_calib.scoring.sampling import Sampling
from polars_calib.scoring.schemes.ordered import Isotonic, Ties
from polars_calib.scoring.terms import Terms
from polars_calib.streaming.passes import GROUP, with_keys
from polars_calib.streaming.sources import Source

EVEN = 0.95  # sampling gives an outcome's rows about one weight, whereas a table of counts gives them all sorts
LEAST_ADDED = 0.9  # rows; a step whose forecasts expect no whole row of the other outcome is left alone


def fit_isotonic(source: Source, forecasts: Forecasts, by: list[Column]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The fit's table and its diagnostics."""
    weighted = forecasts.weight is not None
    bucket_pass = BucketPass(
        forecasts=forecasts,
        by=by,
        scheme=Isotonic(),
        terms=Terms(loss=Brier(), weighted=weighted, squared_weights=weighted),
        where=None if forecasts.weight is None else forecasts.weight.floats > 0,
    )
    counted = source.run_pass(bucket_pass.as_pass(source))
    steps = collect(bucket_pass.finish(source, counted).filter(pl.col("n") > 0), counted.result.height)
    if steps.is_empty():
        raise InputError(NOTHING_TO_FIT)
    unseen_others, unseen_events = np.zeros((2, steps.height))
    if weighted:
        unseen_others, unseen_events = _unseen_weights(steps, counted.keys.height)
    smoothed = pl.Series(unseen_others + unseen_events > 0)
    diagnostics = (
        steps.with_columns(smoothed=smoothed)
        .group_by(GROUP)
        .agg(rows=pl.col("n").sum().cast(pl.Int64), weight=pl.col("weight").sum(), smoothed=pl.col("smoothed").any())
    )
    if smoothed.any():
        steps = _cut_again(steps, added_others=unseen_others, added_events=unseen_events)
    return with_keys(counted.keys, _corners(steps)), with_keys(counted.keys, diagnostics)


@np.errstate(all="ignore")
def _unseen_weights(steps: pl.DataFrame, groups: int) -> tuple[Array, Array]:
    """For each step, the weight of the non-events and of the events that sampling may have hidden from it.

    If a log keeps one non-event in 50, its highest forecasts are often all events, though 49 non-events may have been
    dropped among them. Such a step is given those 49, so as not to end at 100%. If its forecasts call an event
    likely, it gets at most as many as they expect.
    """
    sums = BucketArrays(steps.with_columns(kept="n", event_kept="events"), groups, forecasters=1)
    sampling = Sampling(sums)
    of_other, of_event = sampling.row_weights
    even_others, even_events = (evenness[sums.owner] > EVEN for evenness in sampling.evenness)
    odds, weight = sampling.likely_odds, sums["weight"]
    others = np.minimum(of_other - of_event, np.where(odds > 1, weight / odds, np.inf))
    events = np.minimum(of_event - of_other, np.where(odds < 1, weight * odds, np.inf))
    lacks_others = sampling.thinned & (sums["events"] == sums["n"]) & even_others & (others > LEAST_ADDED * of_event)
    lacks_events = sampling.thinned & (sums["events"] == 0) & even_events & (events > LEAST_ADDED * of_other)
    return np.where(lacks_others, others, 0), np.where(lacks_events, events, 0)


def _cut_again(steps: pl.DataFrame, *, added_others: Array, added_events: Array) -> pl.DataFrame:
    """With more weight at its ends, the curve could fall there, so those steps merge with their neighbours."""
    group = steps[GROUP].to_numpy()
    weight = steps["weight"].to_numpy() + added_others + added_events
    event_weight = steps["event_weight"].to_numpy() + added_events
    starts = Isotonic()._starts(Ties(group, weight, event_weight, 0, sum_by(group, weight, group.max() + 1)))
    lasts = np.append(starts[1:], steps.height) - 1
    return steps[starts].select(
        GROUP,
        "lower",
        upper=steps["upper"].gather(lasts),
        weight=np.add.reduceat(weight, starts),
        event_weight=np.add.reduceat(event_weight, starts),
    )


def _corners(steps: pl.DataFrame) -> pl.DataFrame:
    calibrated = rate(pl.col("event_weight"), pl.col("weight"))
    starts = steps.lazy().select(GROUP, forecast="lower", calibrated=calibrated)
    wide = steps.lazy().filter(pl.col("upper") > pl.col("lower"))
    ends = wide.select(GROUP, forecast="upper", calibrated=calibrated)
    return collect(pl.concat([starts, ends]).sort(GROUP, "forecast"), steps.height)
