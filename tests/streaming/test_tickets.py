"""A join by ticket must give what a join of the rows themselves would."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_calib.streaming.tickets import join_by_ticket

ROWS = pl.DataFrame({"n": np.arange(5000)}).with_columns(
    text=pl.format("row {}", "n"),
    nested=pl.struct(odd=pl.when(pl.col("n") % 2 == 1).then(pl.concat_list("n"))),
)
ONE_ROW = pl.LazyFrame({"same": ["for all"], "double": [0]})
every_engine = pytest.mark.parametrize("engine", ["streaming", "in-memory"])


def with_doubles(rows):
    return join_by_ticket(rows, ONE_ROW, lambda batch: (2 * batch["n"]).to_frame("double"), reads=["n"])


@every_engine
@pytest.mark.parametrize("kept", [pl.lit(True), pl.col("n") % 2000 == 7, pl.col("n") < 0], ids=["all", "few", "none"])
@pytest.mark.parametrize("shown", [pl.all(), "double", "same", ["nested", "text"], pl.len()])
def test_the_result_is_that_of_plain_expressions(engine, kept, shown, tiny_memory):
    rows = ROWS.lazy().filter(kept)
    expected = rows.with_columns(same=pl.lit("for all"), double=2 * pl.col("n")).select(shown).collect()
    assert_frame_equal(with_doubles(rows).select(shown).collect(engine=engine), expected)


@every_engine
def test_one_plan_can_run_twice_in_a_query(engine, tiny_memory):
    joined = with_doubles(ROWS.lazy())
    both = pl.concat([joined.filter(pl.col("n") < 2).select("double"), joined.select(double=pl.len().cast(pl.Int64))])
    assert both.collect(engine=engine)["double"].to_list() == [0, 2, 5000]


def test_columns_that_no_later_step_uses_are_not_read(tmp_path):
    ROWS.write_parquet(tmp_path / "rows.parquet")
    plan = with_doubles(pl.scan_parquet(tmp_path / "rows.parquet")).select("double").explain()
    assert "PROJECT 1/3 COLUMNS" in plan
