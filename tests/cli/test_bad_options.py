"""Options that cannot be meant are refused, and no file changes."""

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
        (f"{RAKE} --target turnout=half", "--target"),
        (f"{RAKE} --target turnout=nan", "--target"),
        (f"{RAKE} --target turnout=0.4 --columns white", "how to read --targets"),
        (f"{RAKE} --target turnout=0.4 --logits", "need --classes"),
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
