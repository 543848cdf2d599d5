"""Options that cannot be meant are refused, and no file changes."""

import json
from pathlib import Path

import polars as pl
import pytest
from pytest import approx

SCORE = "score voters.parquet --outcome voted"
RAKE = "rake voters.parquet out.parquet"


@pytest.mark.parametrize(
    "command, message",
    [
        (SCORE, "Name the probabilities"),
        (f"{SCORE} --class 1=turnout --class 0=white --logits", "--logits"),
        (f"{SCORE} --class 1=turnout --class 1.0=white", "one label twice"),
        (f"{SCORE} --class 1=turnout --class 1=white", "given twice"),
        (f"{RAKE} --target turnout=0.4 --target turnout=0.5", "given twice"),
        (f"{RAKE} --target turnout=0.4 --target 'turnout =0.5'", "given twice"),
        (f"{RAKE} --target turnout=half", "--target"),
        (f"{RAKE} --target turnout=nan", "--target"),
        (f"{RAKE} --target turnout=0.4 --columns white", "how to read --targets"),
        (f"{RAKE} --target turnout=0.4 --logits", "need --classes"),
        ("rake voters.parquet out.json --target turnout=0.4", "Cannot write rows"),
        ("estimate voters.parquet --value turnout --columns n", "how to read --margins"),
        ("recalibrate voters.parquet --forecast turnout --outcome voted --method beta", "Give an OUTPUT"),
        ("segments voters.parquet --forecast turnout --outcome voted --feature age --fail-off-by 0.5", "1 or more"),
    ],
)
def test_bad_usage(refused, command, message):
    assert message in refused(command)


@pytest.mark.parametrize("positive", ["false", "FALSE", "0", "0.0"])
def test_spellings_of_a_boolean_label(shell, voters, positive):
    shell(f"{SCORE} --forecast turnout --positive {positive} -o s.parquet")
    expected = ((voters["turnout"] - ~voters["voted"]) ** 2).mean()
    assert pl.read_parquet("s.parquet")["brier"].item() == approx(expected)


TARGETS = f"{RAKE} --targets t.csv"
WEIGHTS = "weights voters.parquet out.parquet --margins t.csv"


@pytest.mark.parametrize(
    "command, text, message",
    [
        (f"{TARGETS} --by age --columns age", "age,turnout\n65+,0.5\n", "also be a key"),
        (f"{TARGETS} --long race share", "race,share\nwhite,0.5\n,0.5\n", "a label in 'race'"),
        (f"{TARGETS} --long race share", "race,share\nwhite,0.5\nWhite,0.5\n", "one label for each class in 'race'"),
        (f"{TARGETS} --by age", "age\n65+\n", "no column of targets"),
        (f"{WEIGHTS} --columns n --columns m", "age,n,m\n65+,1,2\n", "one column of totals"),
        (WEIGHTS, "band,total\n65+,1\n", "'band'"),
        ("score t.csv --forecast p --outcome y", "p,y\n0.5,\x001\n", "NUL bytes"),
        ("score t.csv --forecast p --outcome y", "p,y\r0.5,1\n0.2,0\n0.3,0\n", "line endings"),
    ],
)
def test_bad_tables(shell, command, text, message):
    Path("t.csv").write_bytes(text.encode())
    assert message in shell(command, 1)
    assert not Path("out.parquet").exists()


@pytest.mark.parametrize("name", ["t.json", "t.xlsx", "t.csv.gz"])
def test_an_input_in_another_format_is_refused(refused, name):
    Path(name).write_text("p,y\n0.5,1\n")
    assert f"Cannot read {name}: inputs are Parquet or CSV." in refused(f"score {name} --forecast p --outcome y")


def test_a_scheduler_takes_no_csv_input(refused):
    Path("t.csv").write_text("p,y\n0.5,1\n")
    message = refused("score t.csv --forecast p --outcome y --scheduler tcp://127.0.0.1:0")
    assert "--scheduler needs Parquet input." in message


@pytest.mark.parametrize(
    ("key", "type_name"),
    [(pl.Series([[1], [2]]), "List(Int64)"), (pl.Series([1, 2], dtype=pl.Duration), "Duration(time_unit='us')")],
)
def test_csv_targets_cannot_hold_a_nested_key_or_a_duration(refused, key, type_name):
    pl.DataFrame({"k": key, "p": [0.2, 0.4]}).write_parquet("nested.parquet")
    Path("t.csv").write_text("k,p\n1,0.5\n2,0.5\n")
    message = refused("rake nested.parquet out.parquet --targets t.csv --by k", 1)
    assert f"The key column 'k' has type {type_name}, which a CSV file cannot hold." in message


def test_an_error_of_polars_is_cut_to_its_cause(refused):
    pl.DataFrame({"tags": [[1], [2]], "p": [0.2, 0.4]}).write_parquet("nested.parquet")
    message = refused("rake nested.parquet out.csv --target p=0.5", 1)
    assert message.startswith("Error: Cannot read or write the data: ")
    assert "CSV format does not support nested data" in message
    assert message.count("\n") == 1


def test_csv_files_with_other_columns_are_not_joined(shell):
    Path("day1.csv").write_text("p,y\n0.5,1\n")
    Path("day2.csv").write_text("p,won\n0.5,1\n")
    assert "differ in their columns" in shell("score 'day*.csv' --forecast p --outcome y", 1)


def test_an_infinite_score_stays_readable_in_json(shell):
    Path("t.csv").write_text("p,y\n0,1\n0.5,0\n")
    shell("score t.csv --forecast p --outcome y --rule log -o s.json")
    assert json.loads(Path("s.json").read_text())[0]["log_loss"] == "Infinity"


def test_long_tables_are_cut_or_pooled_on_the_screen(shell, voters):
    assert "of 12,000 rows. Use --output" in shell(f"{SCORE} --forecast turnout --by voter")
    assert "more rows" in shell(f"{SCORE} --forecast turnout --by voter --fail-above brier=0 -o s.parquet", 3)
    voters.with_columns(wave=pl.col("voter") % 100).write_parquet("waves.parquet")
    Path("t.csv").write_text("age,total\n18-34,1\n35-64,1\n65+,1\n")
    assert "Shares over 100 groups" in shell("weights waves.parquet out.parquet --margins t.csv --by wave")
