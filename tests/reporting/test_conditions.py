from datetime import time

import polars as pl
import pytest

from polars_calib.inputs.columns import find_column
from polars_calib.reporting.conditions import condition_code

TIMES = [time(6), time(12, 30, 1), time(12, 30, 1, 500), time(23)]


@pytest.mark.parametrize(
    "values, label, rows",
    [
        ([1, 5, 9], ">= 5", [1, 2]),
        ([0.1, 0.25, 0.3], ">= 0.25", [1, 2]),
        ([b"\x00\xff", b"ab"], "00ff", [0]),
        (TIMES, "12:30:01", [1]),
        (TIMES, ">= 12:30:01.000500", [2, 3]),
        (TIMES, "[06:00:00, 23:00:00)", [0, 1, 2]),
    ],
)
def test_a_condition_selects_the_rows_of_its_label(values, label, rows):
    frame = pl.DataFrame({"x": values}).with_row_index()
    code = condition_code(find_column(frame.schema, "x", "feature"), label)
    assert frame.filter(eval(code))["index"].to_list() == rows
