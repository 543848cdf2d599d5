"""The method that writes a result. The work is done in `polars_calib.storage`."""

from pathlib import Path

import polars as pl

from polars_calib.inputs.columns import IntoColumns
from polars_calib.namespace.base import Namespace
from polars_calib.storage.sinks import sink_parquet
lazy from polars_calib.partitions.partitions import Partitions


class WritingMethods[FrameT: (pl.DataFrame, pl.LazyFrame)](Namespace[FrameT]):
    def sink_parquet(self, path: str | Path, *, partition_by: IntoColumns = (), overwrite: bool = False) -> None:
        """Write the rows now, as a Parquet file or folder that appears whole or not at all.

        If the job fails, an old output stays as it was, whereas Polars' own sink destroys it.

        Parameters
        ----------
        path
            The file, which may be the plan's own input. A path without an extension, or with `partition_by`, is a
            folder. A folder in an object store must be empty, and its files appear one by one.
        partition_by
            Key columns. Each of their values gets a subfolder, such as `county=01001`.
        overwrite
            Replace a folder that this package did not write, or one to which the job writes only some Hive folders.
            All that is in it is lost.

        Raises
        ------
        InputError
            If the parent folder does not exist, or the folder holds other files and `overwrite` is false. A LazyFrame
            runs here, so the errors of its earlier steps are raised here too.

        Examples
        --------
        >>> pl.LazyFrame({"p": [0.2, 0.5]}).calib.rake({"p": 0.65}).calib.sink_parquet("raked.parquet")
        >>> pl.read_parquet("raked.parquet").select(pl.col("p").round(2))
        shape: (2, 1)
        ┌─────┐
        │ p   │
        │ --- │
        │ f64 │
        ╞═════╡
        │ 0.5 │
        │ 0.8 │
        └─────┘
        """
        if isinstance(self._frame, Partitions):
            self._frame.sink_parquet(path, partition_by=partition_by, overwrite=overwrite)
        else:
            sink_parquet(self._frame.lazy(), path, partition_by=partition_by, overwrite=overwrite)
