"""New weights, as `weights.applying` works them out."""

import numpy as np

from polars_calib.frames import floats, select
from polars_calib.inputs.rules import LARGEST_WEIGHT
from polars_calib.sql.arithmetic import clip, exp, finite
from polars_calib.sql.groups import Groups
from polars_calib.sql.reading import Results, read_number
from polars_calib.sql.spelling import joined, number
from polars_calib.sql.steps import Steps
from polars_calib.storage.fits import FitRecord, margin_table
from polars_calib.weights.applying import is_trimmed
from polars_calib.weights.ratios import LARGEST_SHIFT


def weights(steps: Steps, groups: Groups, fit: FitRecord) -> Results:
    margins = []
    for place, keys in enumerate(fit.margins):
        table = margin_table(fit, place)
        names = ["shift", "lowest", "highest"] if is_trimmed(fit) and place == 0 else ["shift"]
        values = np.stack([floats(table[name]) for name in names])
        margins.append(groups.find(select(table, keys), finite(values)).parameters)

    shift = steps.let("shift", joined("+", [parameters[0] for parameters in margins]))
    conditions = [f"{shift} IS NOT NULL"]
    shift = steps.let("shift", clip(shift, None, LARGEST_SHIFT))
    ratio = steps.let("ratio", exp(shift))
    new = steps.let("ratio", clip(ratio, *fit.options["bounds"]))
    if fit.columns:
        old = read_number(steps, fit.columns[0])
        old = steps.let("old", f"CASE WHEN {old} BETWEEN 0 AND {number(LARGEST_WEIGHT)} THEN {old} END")
        conditions.append(f"{old} IS NOT NULL")
        new = steps.let("weight", _product(new, old))
    if is_trimmed(fit):
        _, lowest, highest = margins[0]
        new = f"CASE WHEN {new} = 0 THEN 0 ELSE COALESCE({clip(new, lowest, highest)}, {highest}) END"
    return Results([new], conditions)


def _product(ratio: str, old: str) -> str:
    """Of numbers of any size. It is null where it would overflow."""
    size = f"ln({ratio}) + ln({old})"
    return (
        f"CASE WHEN {ratio} = 0 OR {old} = 0 THEN 0 WHEN {size} < -744.5 THEN 0 "
        f"WHEN {size} < 709.78 THEN {ratio} * {old} END"
    )
