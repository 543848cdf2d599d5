"""A join copies every column of its rows. So a batch waits aside, and a ticket of one row is joined in its place."""

import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import polars as pl

from polars_calib.frames import each, hidden

TICKET = hidden("ticket")
type LookUp = Callable[[pl.DataFrame], pl.DataFrame]


class HeldBatches:
    """Threads may share one."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._batches: dict[int, pl.DataFrame] = {}

    def hold(self, batch: pl.DataFrame) -> pl.Series:
        """Keep a batch, and give its `TICKET`."""
        ticket = next(self._numbers)
        self._batches[ticket] = batch
        return pl.Series(TICKET, [ticket], pl.Int64)

    def release(self, ticket: int) -> pl.DataFrame:
        return self._batches.pop(ticket)


def join_by_ticket(
    rows: pl.LazyFrame, one_row: pl.LazyFrame, look_up: LookUp | None = None, *, reads: Collection[str] = ()
) -> pl.LazyFrame:
    """Each row with the columns of a table of one row. No row gets by until that table has been made.

    `look_up` gives each batch its own values for some of those columns. It `reads` these columns of the rows.
    """
    held = HeldBatches()
    options: dict[str, Any] = {"streamable": True, "projection_pushdown": True}
    with_room = rows.with_columns(pl.lit(0, pl.Int64).alias(TICKET))
    tickets = with_room.map_batches(partial(_ticket_for, held), **options)
    # Without `maintain_order`, Polars may read ahead to learn which side is smaller.
    joined = tickets.join(one_row, how="cross", maintain_order="left")
    released = joined.map_batches(partial(_released, held, look_up), **options)
    # All rows pass this filter, which keeps Polars from pruning its columns.
    return released.filter(pl.any_horizontal(each([TICKET, *reads]).is_not_null())).drop(TICKET)


def _ticket_for(held: HeldBatches, batch: pl.DataFrame) -> pl.DataFrame:
    """The batch's first row, since Polars prunes unused columns only through a step that keeps its schema."""
    if batch.is_empty():
        return batch
    return batch.head(1).replace_column(batch.get_column_index(TICKET), held.hold(batch))


def _released(held: HeldBatches, look_up: LookUp | None, tickets: pl.DataFrame) -> pl.DataFrame:
    """The batch's own columns stay untouched. Making a Series of a text column slows its writing by a third."""
    batches = []
    for place, ticket in enumerate(tickets.get_column(TICKET).to_list()):
        batch = held.release(ticket)
        if look_up is not None:
            batch = batch.hstack(look_up(batch))
        present = set(batch.columns)
        lacking = [tickets.get_column(name) for name in tickets.columns if name not in present]
        batch = batch.hstack([column.new_from_index(place, batch.height) for column in lacking])
        batches.append(batch[:, tickets.columns])
    return pl.concat(batches or [tickets])
