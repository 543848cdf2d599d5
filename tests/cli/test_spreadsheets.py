from pathlib import Path

import numpy as np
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


@pytest.mark.parametrize("keys", [["1", "1.0", "2"], ["1.5", "2"], ["0.0", "-0.0"], ["1.1", "1.10"], ["01", "1"]])
def test_keys_stay_apart_and_keep_their_text(shell, keys):
    pl.DataFrame({"g": keys, "other": keys, "p": np.linspace(0.2, 0.9, len(keys))}).write_csv("data.csv")
    shell("rake data.csv out.csv --target p=0.5 --by g")
    shell("rake data.csv out.parquet --target p=0.5 --by g")
    for found in (pl.read_csv("out.csv", infer_schema=False), pl.read_parquet("out.parquet")):
        assert found["g"].to_list() == found["other"].to_list() == keys
        assert found["p"].cast(pl.Float64).to_list() == approx([0.5] * len(keys))


@pytest.mark.parametrize(
    "line",
    [
        "rake data.csv out.csv --target p=0.5 --weight w --suffix _new",
        "recalibrate data.csv out.csv --forecast p --outcome y --weight w --method isotonic --suffix _new",
        "weights data.csv out.csv --margins totals.parquet --weight w",
    ],
)
def test_columns_that_are_only_read_keep_their_text(shell, line):
    lines = ["zip,p,y,w", "01001,0.20,TRUE,2", "01001,50%,FALSE,1.50"]
    Path("data.csv").write_text("\n".join(lines))
    pl.DataFrame({"zip": [1001], "total": [7]}).write_parquet("totals.parquet")
    shell(line)
    assert [row.rpartition(",")[0] for row in Path("out.csv").read_text().splitlines()] == lines


def test_a_fit_with_integer_keys_neither_changes_nor_merges_codes(shell):
    pl.DataFrame({"zip": [1001], "p": [0.2]}).calib.fit_rake({"p": 0.5}, by="zip").write_parquet("fit.parquet")
    Path("data.csv").write_text("zip,p\n01001,0.2\n")
    shell("apply data.csv out.csv --fit fit.parquet")
    shell("apply data.csv out.parquet --fit fit.parquet")
    for found in (pl.read_csv("out.csv", schema_overrides={"zip": pl.String}), pl.read_parquet("out.parquet")):
        assert found.rows() == [("01001", approx(0.5))]
    Path("data.csv").write_text("zip,p\n1001,0.2\n1001.0,0.3\n")
    assert "'1001', '1001.0'" in shell("apply data.csv out.csv --fit fit.parquet", 1)


@pytest.mark.parametrize("above", [0, 3, 200_000])
@pytest.mark.parametrize(
    "row, message",
    [
        ("0.4,1", "fewer cells"),
        ('"a,b",0.4', "fewer cells"),
        ('"a\nb,c,d\ne",0.4', "fewer cells"),
        ("a,0.4,1,", "more cells"),
        ('5" pipe,0.4,1', "stray quote"),
        ('"5" pipe",0.4,1', "stray quote"),
        ('"pipe,0.4,1', "never closed"),
        ("a,0.4,1\rb,0.4,1", "lone CR"),
    ],
)
def test_a_misshapen_row_is_refused_with_its_line(shell, above, row, message):
    good = "a,0.5,1\n"
    Path("data.csv").write_bytes(f'Title\n\ng,p,y\n"two\nlines",0.5,1\n\n{good * above}{row}\n{good * 3}'.encode())
    complaint = shell("score data.csv --forecast p --outcome y", 1)
    assert message in complaint and f"line {above + 7} of data.csv" in complaint


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["a\rb", "a\nb", "a\r\nb"])
def test_quoted_cells_and_blank_rows_lose_no_row(shell, name, line_end):
    notes = ["x\n1,2\n\ny", 'say "hi", twice', "c\rd", '5" by 6"']
    rows = ['"x\n1,2\n\ny",0.5', ",,,,", '"say ""hi"", twice",0.5', " ", '"c\rd",0.5', '""," "', '5" by 6",0.5']
    Path("data.csv").write_bytes(line_end.join([f'"{name}",p', ",,,", *rows]).encode())
    shell("rake data.csv out.parquet --target p=0.4")
    assert pl.read_parquet("out.parquet")[name].to_list() == notes


@pytest.mark.parametrize("cell", [b"A\xf1asco", b"a\0b"])
def test_bytes_that_are_not_text_are_found_far_down(shell, cell):
    Path("data.csv").write_bytes(b"g,p,y\n" + b"a,0.5,1\n" * 200_000 + cell + b",0.5,1\n")
    assert "data.csv is not text in the UTF-8" in shell("score data.csv --forecast p --outcome y", 1)


def test_a_row_of_totals_is_not_taken_for_percentages(shell):
    Path("data.csv").write_text("g,p\na,0.7\nb,0.9\nAll,1.6\n")
    complaint = shell("rake data.csv out.csv --target p=0.5", 1)
    assert "row of totals" in complaint and "percentages" not in complaint
    Path("data.csv").write_text("g,p\na,70.5\nb,90.5\n")
    complaint = shell("rake data.csv out.csv --target p=0.5", 1)
    assert "percentages" in complaint and "totals" not in complaint


def test_one_files_decimal_mark_does_not_decide_anothers(shell):
    Path("data").mkdir()
    Path("data/1.csv").write_text("p;y;w\n0.5;1;1.5\n")
    Path("data/2.csv").write_text("p;y;w\n0,5;0;1.500\n")
    assert "ambiguous" in shell("score data --forecast p --outcome y --weight w", 1)


@pytest.mark.parametrize("below", ["", "\n", "\n\n", "\n,\n", "\n \n,,,"])
def test_a_header_alone_is_a_table_without_rows(shell, below):
    Path("data.csv").write_text(f"g,p,y{below}")
    shell("score data.csv --forecast p --outcome y --by g -o s.parquet")
    assert pl.read_parquet("s.parquet").is_empty()


def test_rows_that_span_lines_are_checked_in_order_across_batches(shell):
    Path("data.csv").write_text("g,p,y\n" + '"one\ntwo, too\nthree",0.5,1\n' * 60_000 + "a,0.5\n")
    assert "line 180002 " in shell("score data.csv --forecast p --outcome y", 1)


def test_a_long_column_of_few_words_is_read_to_its_end(shell):
    rows = ["0.8,TRUE", "0.4,false"] * 200 + ["0.5, True ", "0.5,", "0.5,NA", '"0.1",0']
    Path("games.csv").write_text("\n".join(["p,won", *rows]))
    shell("score games.csv --forecast p --outcome won -o out.parquet")
    n, n_missing, brier = pl.read_parquet("out.parquet").select("n", "n_missing", "brier").row(0)
    assert (n, n_missing) == (402, 2)
    assert brier == pytest.approx((200 * 0.04 + 200 * 0.16 + 0.25 + 0.01) / 402)
    Path("games.csv").write_text("\n".join(["p,won", *rows, "0.5,maybe"]))
    assert "but has 'maybe'" in shell("score games.csv --forecast p --outcome won", 1)
