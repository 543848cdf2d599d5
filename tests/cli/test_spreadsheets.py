from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

DATA = "zip,p,y,w\n00601,0.25,1,1500\n00601,0.5,0,2\n00602,0.75,1,3\n00602,0.125,,1\n"
TARGETS = "zip,p\n00601,0.25\n00602,0.5\n"
SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: text.replace("0.25", '"0,25"').replace("0.5", '"0,5"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n") + "," * text.split("\n")[0].count(",") + "\n  \n",
    "TRUE and FALSE": lambda text: text.replace("5,1,", "5,TRUE,").replace("5,0,", "5,false,"),
    "NA": lambda text: text.replace(",,", ",NA,"),
    "percent": lambda text: text.replace("0.25", "25%").replace("0.125", "12.5 %"),
    "spaces": lambda text: text.replace(",", " , "),
    "title": lambda text: "Forecasts 2024\n\n" + text,
    "padded title": lambda text: "Forecasts" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "capitals": str.upper,
    "remarks": lambda text: text.replace("\n", ",note\n"),
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
}


def results(shell, save):
    Path("data.csv").write_bytes(save(DATA).encode())
    Path("targets.csv").write_bytes(save(TARGETS).replace("note", "remark").encode())
    shell("score data.csv --forecast p --outcome y --weight w --by zip -o scores.parquet")
    shell("rake data.csv raked.parquet --targets targets.csv --by zip")
    return pl.read_parquet("scores.parquet"), pl.read_parquet("raked.parquet").rename(str.lower)["zip", "p"]


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_result_is_the_clean_files(shell, form):
    scores, raked = results(shell, SAVED_AS[form])
    assert scores["zip", "n_missing"].rows() == [("00601", 0), ("00602", 1)] and raked["p"][:2].mean() == approx(0.25)
    for found, clean in zip((scores, raked), results(shell, str), strict=True):
        assert_frame_equal(found, clean)


@pytest.mark.parametrize(
    "content, message",
    [
        (DATA.replace("1500", '"1,500"').encode(), "thousands separator"),
        (DATA.replace(",", ";").replace(".", ",").replace("1500", "1.500").encode(), "thousands separator"),
        (DATA.replace("1500", '"1,500,000"').encode(), "thousands separator"),
        (b"zip;p;y;w\n1;1;1;1.500\n", "ambiguous"),
        (DATA.encode("utf-16"), "UTF-8"),
        (DATA.replace("00602", "Añasco").encode("cp1252"), "UTF-8"),
        (DATA.replace(",p,", ",pr,").encode(), "Did you mean 'pr'"),
        (DATA.replace("0.75", "high").encode(), "'high'"),
        (DATA.replace("0.75", "0,75").encode(), "more cells"),
        (DATA.replace(",w", ",p").encode(), "more than once"),
        (b"", "empty"),
    ],
)
def test_doubtful_files_name_the_cause(shell, content, message):
    Path("data.csv").write_bytes(content)
    assert message in shell("score data.csv --forecast p --outcome y --weight w", 1)


def test_a_fraction_far_down_a_column_of_integers(shell):
    Path("data.csv").write_text("p,y,g\n" + "1,1,7\n" * 300_000 + "0.5,0.5,007\n")
    assert "ties" in shell("score data.csv --forecast p --outcome y", 1)
    shell("score data.csv --forecast p --outcome y --positive 1 --by g -o s.parquet")
    assert pl.read_parquet("s.parquet")["g", "brier"].rows() == [("007", 0.25), ("7", 0)]


def test_other_columns_pass_through_unchanged(shell):
    lines = ["zip,price,note,id,w,p", '00601,1.50,"a, b",12345678901234567890,3,0.2', "00602,1e3,NA,1,3,0.5"]
    Path("data.csv").write_text("\n".join(lines))
    shell("rake data.csv out.csv --target p=0.65 --weight w")
    assert [line.rpartition(",")[0] for line in Path("out.csv").read_text().splitlines()] == [
        line.rpartition(",")[0] for line in lines
    ]
    shell("rake data.csv out.parquet --target p=0.65")
    assert pl.read_parquet("out.parquet").row(0)[:5] == ("00601", "1.50", "a, b", "12345678901234567890", 3)


def test_an_unnamed_index_and_a_bystander_that_looks_like_thousands(shell):
    Path("data.csv").write_text(";p\n1.234;0,2\n2.345;0,5\n")
    shell("rake data.csv out.parquet --target p=0.65")
    assert pl.read_parquet("out.parquet").to_dict(as_series=False) == {"": [1.234, 2.345], "p": approx([0.5, 0.8])}
