"""Paired differences between forecasters and a baseline."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, sum_by, times
from polars_calib.errors import InputError
from polars_calib.execution.groups import Groups
from polars_calib.execution.rows import Block, Reading
from polars_calib.execution.sources import Source
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import Names, Schema, key_names, names, require_between
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.scoring.losses import Loss, loss_named
from polars_calib.scoring.tables import by_forecaster, result_schema


@dataclass(frozen=True)
class Comparison:
    input: Schema
    forecasts: Forecasts  # the baseline is the first column
    by: list[str]
    cluster: list[str]
    loss: Loss
    confidence: float

    @classmethod
    def checked(
        cls,
        schema: Schema,
        forecasts: Names,
        outcome: str,
        baseline: str,
        by: Names | None,
        weight: str | None,
        cluster: Names | None,
        positive: Any,
        rule: str,
        confidence: float,
    ) -> "Comparison":
        require_between(confidence, "confidence", 0.01, 1 - 1e-12)
        others = [name for name in names(forecasts, "forecasts") if name != baseline]
        if not others or isinstance(forecasts, dict):
            raise InputError("`compare` needs a list of forecast columns, with one or more besides the baseline.")
        columns = Forecasts.named([baseline, *others], outcome, weight, None, positive).check(schema)
        loss = loss_named(rule)
        keys = key_names(schema, by, ["forecast", *_columns(loss)])
        return cls(schema, columns, keys, key_names(schema, cluster, role="cluster"), loss, confidence)

    @property
    def schema(self) -> Schema:
        return result_schema({name: self.input[name] for name in self.by}, ["forecast", *_columns(self.loss)])

    def run(self, source: Source) -> pl.DataFrame:
        keys = list(dict.fromkeys([*self.by, *self.cluster]))
        found = source.survey(
            Reading(self.input, keys, self.forecasts.inputs, self._read, self._add, len(self.forecasts.columns))
        )
        self.forecasts.check_labels(found.seen)
        groups = Groups(self.input, self.by)
        total = partial(sum_by, group := groups.add_all(found.keys), size=groups.size)
        results = {}
        for column, name in enumerate(self.forecasts.columns[1:], 1):
            sums = {term.split(":")[0]: values for term, values in found.sums.items() if term.endswith(f":{column}")}
            with np.errstate(all="ignore"):
                results[name] = self._test(sums, group, total)
            results[name]["n_missing"] = total(found.sums["rows"]).astype(np.int64) - results[name]["n"]
        return by_forecaster(groups.keys, results, _columns(self.loss), "forecast")

    def _read(self, frame: pl.DataFrame, cells: Array | None, seen: set[Any]) -> Block:
        batch = self.forecasts.read(frame, seen)
        losses = self.loss.of(batch.p, batch.y)
        for row, missing in zip(losses, batch.missing, strict=True):
            if batch.weight is not None and self.loss.most == np.inf:
                row[np.isinf(row) & (batch.weight == 0)] = 0
            if missing is not None:
                row[missing] = np.nan
        return Block(losses, batch.weight, cells)

    def _add(self, block: Block, totals: Totals, size: int) -> None:
        for column in range(1, len(block.values)):
            rows, both = block, block.values[0] + block.values[column]
            if np.isnan(both.sum()):
                rows = block.take(np.flatnonzero(~np.isnan(both)))
            with np.errstate(invalid="ignore", over="ignore"):
                weight, difference = rows.weight, rows.values[column] - rows.values[0]
                wd = times(difference, weight)
                terms = {
                    "n": np.ones(len(wd)),
                    "wd": wd,
                    "wl": times(rows.values[column], weight),
                    "wb": times(rows.values[0], weight),
                }
                if weight is not None:
                    terms |= {"w": weight, "used": (weight > 0) * 1.0, "ww": weight * weight, "wwd": wd * weight}
                for term, values in (terms | {"wwdd": wd * wd}).items():
                    totals.add(f"{term}:{column}", rows.cells, values, size)

    def _test(self, sums: Sums, group: Array, total: Any) -> Sums:
        """A paired t test, with each cluster as one observation if there are clusters."""
        from scipy.special import stdtr, stdtrit

        w, wd = sums.get("w", sums["n"]), sums["wd"]
        weight = total(w)
        difference = divide(total(wd), weight)
        if self.cluster:
            units, squares = total(w > 0), total((wd - difference[group] * w) ** 2)
        else:
            units, ww, wwd = sums.get("used", sums["n"]), sums.get("ww", w), sums.get("wwd", wd)
            squares = np.maximum(total(sums["wwdd"]) - 2 * difference * total(wwd) + difference**2 * total(ww), 0)
            units = total(units)
        error = np.where(units > 1, np.sqrt(squares * units / (units - 1)) / weight, np.nan)
        # Rows that all differ by the same amount show no variance, but are no proof that there is none.
        error[(difference != 0) & ~(error > 1e-7 * np.abs(difference) / np.sqrt(units))] = np.nan
        half = stdtrit(units - 1, (1 + self.confidence) / 2) * error
        statistic = np.where((difference == 0) & (error == 0), 0, np.abs(difference) / error)
        return {
            "n": total(sums["n"]).astype(np.int64),
            self.loss.column: divide(total(sums["wl"]), weight),
            f"baseline_{self.loss.column}": divide(total(sums["wb"]), weight),
            "difference": difference,
            "lower": difference - half,
            "upper": difference + half,
            "p_value": 2 * stdtr(units - 1, -statistic),
        }


def _columns(loss: Loss) -> list[str]:
    return ["n", "n_missing", loss.column, f"baseline_{loss.column}", "difference", "lower", "upper", "p_value"]
