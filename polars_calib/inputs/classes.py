"""Which columns hold class probabilities, and how a batch of them is read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.inputs import guards, rules


@dataclass(frozen=True)
class Classes:
    columns: list[str]
    weight: str | None = None
    floor: float = 0.0

    @property
    def inputs(self) -> list[str]:
        return self.columns if self.weight is None else [*self.columns, self.weight]

    @cached_property
    def rules(self) -> dict[str, rules.Rule]:
        found = {"classes": rules.probabilities(self.columns, nullable=False)}
        if len(self.columns) > 1:
            found["sum"] = rules.sum_to_one(self.columns, nullable=False)
        if self.weight is not None:
            found["weight"] = rules.weights(self.weight)
        return found

    def read(self, batch: pl.DataFrame) -> tuple[Array, Array | None]:
        """A checked matrix of classes by rows, and the weights. One column gives two classes: p and 1 - p."""
        if len(self.columns) == 1:
            p = guards.read(batch, self.rules["classes"])[0]
            values = np.stack([p, 1 - p])
        else:
            values = guards.read(batch, self.rules["classes"])
            guards.check(batch, self.rules["sum"], values)
        if self.floor:
            values = np.clip(values, self.floor, 1 - self.floor if len(self.columns) == 1 else 1)
        return values, None if self.weight is None else guards.read(batch, self.rules["weight"])[0]
