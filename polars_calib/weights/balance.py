"""What a weighting did: the balance of each level, and the design effect in each group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, max_by
from polars_calib.frames import floats, select
from polars_calib.inputs.columns import Column, formulas_of, names_of
from polars_calib.keys import keyed_table, labels, sort_order
from polars_calib.storage.fits import FitRecord, margin_table
from polars_calib.text import printable
from polars_calib.weights.limiting import Limiting

STAGES = ["before", "after", "target"]
LEVEL_COLUMNS = ["margin", "shift", "lowest", "highest", "group_weight", *STAGES]
DIAGNOSTICS = ["n", "effective_n", "design_effect", "min_weight", "max_weight"]


@dataclass(frozen=True, kw_only=True)
class SolvedWeights:
    limiting: Limiting
    shifts: Array  # by level
    rows: Array  # by cell
    keys: list[Column]
    old: list[Column]  # the design weight, if there is one
    alias: str

    @cached_property
    def outcome(self) -> Sums:
        return self.limiting.outcome(self.shifts)

    def record(self) -> FitRecord:
        population, (low, high) = self.limiting.population, self.limiting.bounds
        return FitRecord(
            method="weights",
            columns=names_of(self.old),
            margins=[levels.keys.columns for levels in population.layout.margins],
            table=population.layout.table(self._by_level()),
            diagnostics=keyed_table(population.groups.keys, *self._by_group()),
            options={
                "alias": self.alias,
                "by": population.groups.keys.columns,
                "bounds": [low, high if high < np.inf else None],
            },
            formulas=formulas_of([*self.old, *self.keys]),
        )

    def _by_level(self) -> dict[str, Array]:
        population, old = self.limiting.population, self.limiting.sample.weight
        group, sum_by_level = population.group_of_level, population.layout.sum_by_level
        size = population.size[group]
        columns = {"shift": self.shifts}
        if self.limiting.trim.given:
            columns["lowest"], columns["highest"] = self.limiting.trimmed[:, group]
        return columns | {
            "before": divide(sum_by_level(old), population.by_group(old)[group]),
            "after": divide(sum_by_level(self.outcome["sums"]), size),
            "target": divide(population.totals, size),
            "group_weight": size,
        }

    def _by_group(self) -> tuple[Array, dict[str, Array]]:
        population, count = self.limiting.population, self.limiting.count
        groups, used = population.groups, count > 0
        n = population.by_group(count)
        effective_n = divide(
            population.by_group(self.outcome["sums"]) ** 2, population.by_group(self.outcome["squares"])
        )
        least = -max_by(groups.of_cell[used], -self.outcome["least"][used], len(n))
        largest = max_by(groups.of_cell[used], self.outcome["largest"][used], len(n))
        values = [n.astype(np.int64), effective_n, n / effective_n, *np.where(n > 0, [least, largest], np.nan)]
        order = sort_order(groups.keys)
        return order, {name: column[order] for name, column in zip(DIAGNOSTICS, values, strict=True)}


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
