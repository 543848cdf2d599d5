"""The columns of a fit of weights, and the table of each level's share."""

import polars as pl

from polars_calib.frames import floats, select
from polars_calib.key_text import labels
from polars_calib.storage.fits import FitRecord, margin_table
from polars_calib.text import printable

STAGES = ["before", "after", "target"]
LEVEL_COLUMNS = ["margin", "shift", "lowest", "highest", "group_weight", *STAGES]
DIAGNOSTICS = ["n", "effective_n", "design_effect", "min_weight", "max_weight"]


def balance(fit: FitRecord, margin: int, *, pooled: bool) -> pl.DataFrame:
    """Each level's share of its group's weight: before, after and as targeted."""
    table = margin_table(fit, margin)
    groups = fit.options["by"]
    own = [name for name in fit.margins[margin] if name not in groups]
    values = select(table, own).iter_rows() if own else [["all rows"]] * table.height
    shares = pl.DataFrame(
        {
            "group": labels(select(table, groups)),
            "margin": [printable(", ".join(own or groups))] * table.height,
            "level": [printable(", ".join("null" if key is None else str(key) for key in row)) for row in values],
            **{stage: table[stage] for stage in STAGES},
        },
        schema_overrides=dict.fromkeys(["group", "margin", "level"], pl.String),
    )
    if not (pooled and groups):
        return shares
    weights = shares.with_columns(weight=floats(table["group_weight"]))
    sums = weights.group_by("margin", "level", maintain_order=True).agg(pl.col(STAGES).dot("weight"))
    return sums.select(pl.lit("all groups").alias("group"), "margin", "level", pl.col(STAGES) / pl.col(STAGES).sum())
