"""A key in a CSV file takes the type that it has on the other side."""

from datetime import datetime, time
from pathlib import Path

import polars as pl
import pytest
from pytest import approx

TIMES = pl.Series([datetime(2024, 1, 2, 10), datetime(2024, 2, 1, 10)])
RAKE = "rake rows.parquet out.parquet --targets targets.csv --by key"


def write(keys, cells):
    pl.DataFrame({"key": keys, "p": 0.5}).write_parquet("rows.parquet")
    Path("targets.csv").write_text(f"key,p\n{cells[0]},0.2\n{cells[1]},0.8\n")


@pytest.mark.parametrize(
    ("keys", "cells"),
    [
        (TIMES, ["2024-01-02 10:00:00", "2024-02-01T10:00"]),
        (TIMES.dt.cast_time_unit("ms"), ["2024/01/02 10:00", "2024/02/01 10:00"]),
        (TIMES.dt.replace_time_zone("Europe/Athens"), ["2024-01-02 10:00", "2024-02-01 10:00"]),
        (TIMES.dt.replace_time_zone("Europe/Athens"), ["2024-01-02T08:00:00Z", "2024-02-01T10:00:00+02:00"]),
        (TIMES.dt.date(), ["2024-01-02", "2024-02-01"]),
        (pl.Series([time(9), time(21, 30)]), ["09:00:00", "21:30:00"]),
        (pl.Series([b"a", b"A"]), ["a", "A"]),
    ],
)
def test_each_key_finds_its_own_target(shell, keys, cells):
    write(keys, cells)
    shell(RAKE)
    assert pl.read_parquet("out.parquet")["p"].to_list() == approx([0.2, 0.8])


@pytest.mark.parametrize(
    "cells",
    [
        ["01/02/2024 10:00", "02/01/2024 10:00"],
        ["02.01.2024 10:00", "01.02.2024 10:00"],
        ["24-01-02 10:00", "24-02-01 10:00"],
        ["2024-01-02 10:00", "02/01/2024 10:00"],
    ],
)
def test_a_datetime_must_start_with_its_year(refused, cells):
    write(TIMES, cells)
    message = refused(RAKE, 1)
    assert repr(cells[1]) in message
    assert "Write dates as 2024-11-05 18:30:00." in message


@pytest.mark.parametrize(
    ("keys", "cell"), [(TIMES, "45293.4167"), (TIMES, "2024-13-45 10:00"), (pl.Series([time(9), time(21)]), "noon")]
)
def test_a_first_cell_of_no_known_form_is_named(refused, keys, cell):
    write(keys, [cell, keys[1]])
    assert f"Column 'key' of targets.csv must hold values of type {keys.dtype}, but has {cell!r}" in refused(RAKE, 1)


@pytest.mark.parametrize("hours", [2, 20])  # a column of few words is read in another way
def test_an_offset_does_not_match_a_key_without_a_time_zone(shell, refused, hours):
    rows = pl.DataFrame({"key": [datetime(2024, 1, 2, hour) for hour in range(24)], "p": 0.5})
    rows.calib.fit_rake({"p": 0.4}, by="key").write_parquet("fit.parquet")
    lines = [f"2024-01-02T{hour + 2:02}:00:00+02:00,0.5\n" for hour in range(hours)]
    Path("new.csv").write_text("key,p\n" + "".join(lines))
    message = refused("apply new.csv out.csv --fit fit.parquet", 1)
    assert "has '2024-01-02T02:00:00+02:00', but must match times that have no time zone" in message


def test_a_time_that_a_clock_change_repeats_needs_its_offset(shell, refused):
    in_utc = pl.Series([datetime(2024, 10, 27, 0, 30), datetime(2024, 10, 27, 1, 30)]).dt.replace_time_zone("UTC")
    keys = in_utc.dt.convert_time_zone("Europe/Athens")
    write(keys, ["2024-10-27 02:30", "2024-10-27 03:30"])
    assert "give each time its offset" in refused(RAKE, 1)
    write(keys, ["2024-10-27 03:30:00+03:00", "2024-10-27 03:30:00+02:00"])
    shell(RAKE)
    assert pl.read_parquet("out.parquet")["p"].to_list() == approx([0.2, 0.8])


def test_a_time_in_a_named_zone_is_quoted_in_the_refusal(refused):
    write(TIMES, ["2024-01-02 10:00:00 UTC", "2024-02-01 10:00:00 UTC"])
    assert "has '2024-01-02 10:00:00 UTC', but must match times that have no time zone" in refused(RAKE, 1)
