"""Keeps a source's rows at hand for a solver: on this machine, on the workers, or by reading them again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from polars_calib.solver.local_blocks import LocalBlocks
from polars_calib.solver.on_workers import OnWorkers
from polars_calib.solver.reading import FirstPass, Reading
from polars_calib.solver.rows import Rows
from polars_calib.streaming.sources import Local, Source
from polars_calib.streaming.threads import one_blas_thread


@contextmanager
def hold(source: Source, reading: Reading, *, again: bool = True) -> Iterator[Rows]:
    """Make the first pass, and keep the rows if they will be needed `again`."""
    if not isinstance(source, Local):
        with closing(OnWorkers(source, reading)) as workers:
            yield Rows(workers.first_pass(again=again), workers.sum)
        return
    # The limit lasts between passes too, since one call wakes NumPy's threads, which then spin through the next pass.
    with closing(LocalBlocks(source.memory)) as kept, one_blas_thread():
        first_pass = source.feed(reading.selection, partial(FirstPass, reading, kept.append if again else None))
        yield Rows(first_pass, partial(kept.sum, first_pass.keys.height), kept)
