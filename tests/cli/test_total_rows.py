import re
from pathlib import Path

import polars as pl
import pytest

SCORE = "score data.csv --forecast p --outcome y -o s.parquet"
ROWS = "1,0.2,0\n,0.3,0\n3,0.4,1\n"


def rows_scored(shell, line):
    shell(line)
    return pl.read_parquet("s.parquet")["n"].item()


@pytest.mark.parametrize(
    "column, label",
    [("id", "Total"), ("", "TOTALS"), ("my $id", " Grand total "), ("null", "sum"), ("Group", "Total:"), ("7", "Sum")],
)
@pytest.mark.parametrize("end", ["first", "last"])
def test_the_message_names_the_row_and_both_ways_out_work(shell, refused, column, label, end):
    total = f"{label},0.9,1\n"
    body = total + ROWS if end == "first" else ROWS + total
    Path("data.csv").write_text(f"{column},p,y\n{body},,\n\n")
    message = refused(SCORE, 1)
    assert f"The {end} row of data.csv has {label.strip()!r}" in message
    dropping, keeping = re.findall(r"""--where .*?["'](?=\.)""", message)
    assert rows_scored(shell, f"{SCORE} {dropping}") == 3
    assert rows_scored(shell, f"{SCORE} {keeping}") == 4


@pytest.mark.parametrize("condition", ["p > 0.2", "id != '3'", "id != 'total'"])
def test_a_condition_does_not_keep_the_row_by_oversight(refused, condition):
    Path("data.csv").write_text(f"id,p,y\n{ROWS}Total,0.9,1\n")
    assert "row of totals" in refused(f'{SCORE} --where "{condition}"', 1)


def test_any_condition_may_leave_the_row_out(shell):
    Path("data.csv").write_text(f"id,p,y\n{ROWS}Total,0.9,1\n")
    assert rows_scored(shell, f"{SCORE} --where 'p < 0.5'") == 3


@pytest.mark.parametrize("labels", [["spread", "TOTAL", "total"], ["a", "Sum", "b"], ["a", "Totally"], ["Total"]])
def test_a_label_that_is_an_ordinary_value_is_data(shell, labels):
    pl.DataFrame({"bet": labels, "p": 0.5, "y": 1}).write_csv("data.csv")
    assert rows_scored(shell, SCORE) == len(labels)


def test_each_file_may_have_its_own_total_far_down(refused):
    for day in "12":
        Path(f"day{day}.csv").write_text(f"id,p,y\n{ROWS * 100_000}Total,0.9,1\n")
    assert "last row of day1.csv" in refused("rake 'day*.csv' out.csv --target p=0.5", 1)


def test_a_total_among_the_targets_never_becomes_a_groups_target(shell, refused):
    Path("data.csv").write_text("g,p\na,0.2\n,0.3\n")
    rake = "rake data.csv out.csv --targets t.csv --by g"
    weights = "weights data.csv out.csv --margins t.csv"
    Path("t.csv").write_text("g,p\na,0.4\n,0.6\nTotal,0.5\n")
    shell(rake)
    assert pl.read_csv("out.csv")["p"].to_list() == pytest.approx([0.4, 0.6])
    Path("t.csv").write_text("g,total\na,4\n,6\nTotal,10\n")
    assert "'Total'" in refused(weights, 1)
    Path("t.csv").write_text("G,name,p\na,Adams,0.4\n,Total,0.4\n")
    assert "row of totals" in refused(rake, 1)
    Path("t.csv").write_text("g,name,total\na,Adams,4\n,Total,4\n")
    assert "row of totals" in refused(weights, 1)
