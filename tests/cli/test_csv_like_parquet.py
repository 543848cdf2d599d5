"""Options that depend on a column's type give the same result for a CSV file as for Parquet."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

START = datetime(2024, 1, 1)


def write_both(rows):
    rows.write_csv("rows.csv", null_value="NA")
    rows.write_parquet("rows.parquet")


@pytest.mark.parametrize("dtype", [pl.Datetime, pl.Datetime(time_zone="UTC"), pl.Date])
def test_a_feature_of_dates_is_searched_in_ranges(shell, dtype):
    hours = np.arange(6000)
    times = pl.Series([START + timedelta(hours=int(hour)) for hour in hours]).cast(dtype)
    clicked = np.random.default_rng(0).random(6000) < np.where(hours < 3000, 0.3, 0.7)
    write_both(pl.DataFrame({"at": times, "p": 0.3, "y": clicked}))
    for kind in ("csv", "parquet"):
        shell(f"segments rows.{kind} --forecast p --outcome y --feature at -o from_{kind}.parquet")
    found = pl.read_parquet("from_csv.parquet")
    assert found["at"][0].startswith(">= 2024-05")
    assert_frame_equal(found, pl.read_parquet("from_parquet.parquet"))


@pytest.mark.parametrize(
    "day",
    ["01/02/2024", "1.2.2024 10:00", "2024/02/01", "1 Feb 2024", "Feb 1, 2024", "11/02/24", "02-Nov-24", "2024.11.02"],
)
def test_a_feature_of_dates_in_another_form_is_not_taken_for_text(refused, day):
    write_both(pl.DataFrame({"day": [day], "p": 0.3, "y": 1}))
    assert "Write dates as 2024-11-05" in refused("segments rows.csv --forecast p --outcome y --feature day", 1)


def write_with_a_fault_at_the_end(values):
    """360 values of ten rows each. The last 108 have more events than they were forecast to."""
    rows = np.arange(3600)
    clicked = rows % 20 < np.where(rows < 2520, 6, 10)
    pl.DataFrame({"f": np.repeat(values, 10), "p": 0.3, "y": clicked}).write_csv("rows.csv")


SEARCH = "segments rows.csv --forecast p --outcome y --feature f -o found.parquet"
DAYS = [str((START + timedelta(days=day)).date()) for day in range(360)]


@pytest.mark.parametrize(
    "values",
    [
        [f"{place / 4:g}" for place in range(360)],
        [f"{place / 4:.3f}" for place in range(360)],
        [f"{place / 4:.2f}".replace(".", ",") for place in range(360)],
        [f"{place / 4}%" for place in range(360)],
        ["NA", *map(str, range(1, 360))],
        ["1899-12-30", *DAYS[1:-1], "9999-12-31"],
    ],
    ids=["1 and 1.5", "padded", "comma", "percent", "NA", "far dates"],
)
def test_a_feature_is_searched_in_ranges_however_it_is_spelt(shell, values):
    write_with_a_fault_at_the_end(values)
    shell(SEARCH)
    found = pl.read_parquet("found.parquet")
    assert found["f"].item().startswith(">= ")
    assert found["n"].item() == pytest.approx(1080, abs=20)


@pytest.mark.parametrize("values", [DAYS, list(map(str, range(360)))], ids=["dates", "numbers"])
def test_one_stray_cell_does_not_turn_a_feature_into_text(refused, values):
    write_with_a_fault_at_the_end(["?", *values[1:]])
    assert "but has '?'" in refused(SEARCH, 1)


@pytest.mark.parametrize(
    "labels",
    [
        ["2024-10-01 to 2024-10-28", "2024-11-01 release"],
        ["01001", "02002"],
        ["9" * 20, "9" * 19 + "8"],
        ["FALSE", "TRUE"],
    ],
)
def test_labels_that_resemble_dates_or_numbers_stay_as_they_are(shell, labels):
    write_with_a_fault_at_the_end([labels[0]] * 252 + [labels[1]] * 108)
    shell(SEARCH)
    assert pl.read_parquet("found.parquet")["f"].to_list() == [labels[1]]


def test_two_values_of_a_feature_are_not_merged_into_one_number(refused):
    write_with_a_fault_at_the_end(["3.1"] * 252 + ["3.10"] * 108)
    assert "'3.1', '3.10', which are one number" in refused(SEARCH, 1)


def test_nan_is_no_coded_answer(refused):
    write_both(pl.DataFrame({"q": [1.0, 2.0, np.nan]}))
    assert "must be null, not NaN" in refused("estimate rows.parquet --value q --coded", 1)


def test_a_feature_of_versions_stays_text(shell):
    write_both(pl.DataFrame({"version": ["1.2.3", "10.11.12"] * 200, "p": [0.5, 0.1] * 200, "y": [0, 1, 1, 1] * 100}))
    shell("segments rows.csv --forecast p --outcome y --feature version -o found.parquet")
    assert pl.read_parquet("found.parquet")["version"].to_list() == ["10.11.12"]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_an_outcome_of_words_is_told_to_name_the_event(shell, refused, kind):
    write_both(pl.DataFrame({"p": [0.2, 0.7], "party": ["rep", "dem"]}))
    assert "--positive" in refused(f"score rows.{kind} --forecast p --outcome party", 1)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_coded_answers_get_shares(shell, kind):
    write_both(pl.DataFrame({"approve": [1, 1, 2, 4, None], "w": [1, 1, 1, 5, 1]}))
    shell(f"estimate rows.{kind} --value approve --coded --weight w -o shares.parquet")
    shares = pl.read_parquet("shares.parquet")
    assert shares["column"].to_list() == ["approve = 1", "approve = 2", "approve = 4"]
    assert shares["mean"].to_list() == pytest.approx([2 / 8, 1 / 8, 5 / 8])
