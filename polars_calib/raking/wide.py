"""The logit shift of many classes. Polars would take longer to plan their expressions than to work them out."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.frames import Schema, frame_of, hidden
from polars_calib.inputs.columns import each_as_floats
from polars_calib.raking.methods import HAS_RESULT
from polars_calib.raking.shifting import LogitShift
from polars_calib.solver import kernels
from polars_calib.solver.blocks import Block
from polars_calib.streaming.threads import one_blas_thread

MOST_PLANNED_CLASSES = 128
_LEVEL, _SHIFTS, _PACKED = hidden("level"), hidden("shifts"), hidden("packed")


@dataclass(frozen=True)
class WideShift(LogitShift):
    """One step of the plan hands each batch to the solver's own arithmetic."""

    @property
    def schema(self) -> Schema:
        return {_LEVEL: pl.Int64(), _SHIFTS: pl.Binary()}

    def table(self, parameters: Array) -> list[pl.Series]:
        """Rows that are joined to the same bytes share them, whereas numbers would be copied for each row."""
        shifts = [None if np.isnan(level).all() else level.tobytes() for level in parameters.T]
        return [pl.Series(_LEVEL, np.arange(len(shifts))), pl.Series(_SHIFTS, shifts, pl.Binary)]

    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        results = pl.Struct({**dict.fromkeys(self.classes.names("result"), pl.Float64), HAS_RESULT: pl.Boolean})
        packed = pl.struct(each_as_floats(self.classes.columns), _LEVEL, _SHIFTS)
        shifted = packed.map_batches(self._shifted, return_dtype=results, is_elementwise=True)
        return rows.with_columns(shifted.alias(_PACKED)).unnest(_PACKED)

    @np.errstate(all="ignore")  # the guard that follows refuses bad rows
    def _shifted(self, packed: pl.Series) -> pl.Series:
        batch = packed.struct.unnest()
        given = frame_of(batch.get_columns()[: len(self.classes.columns)])  # `drop` would plan a query
        matrix = np.stack([column.to_numpy() for column in given])  # NumPy gets fresh memory faster than Polars does
        values = self.classes.floored_matrix(matrix)
        shifts, cells = self._distinct_shifts(batch)
        with one_blas_thread():
            results, total = kernels.normalised(Block(values, None, cells), kernels.Factors.of(shifts))
        stays = np.flatnonzero(~(total > 0))
        if len(stays):
            results[:, stays] = given[stays].to_numpy().T.clip(0, 1)
        names = self.classes.names("result")
        columns = [pl.Series(name, row, nan_to_null=len(stays) > 0) for name, row in zip(names, results, strict=True)]
        has_result = pl.Series(HAS_RESULT, total, nan_to_null=True) > 0
        return frame_of([*columns, has_result]).to_struct()

    def _distinct_shifts(self, batch: pl.DataFrame) -> tuple[Array, Array | None]:
        """The shifts of the levels in a batch, and each row's place among them if there are several."""
        _, first, cells = np.unique(batch[_LEVEL].fill_null(-1).to_numpy(), return_index=True, return_inverse=True)
        shifts = np.full((len(self.classes.columns), len(first)), np.nan)
        for place, packed in enumerate(batch[_SHIFTS].gather(first)):
            if packed is not None:
                shifts[:, place] = np.frombuffer(packed)
        return shifts, None if len(first) == 1 else cells
