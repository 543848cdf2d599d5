from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

CLASSES = ["white", "black", "other"]
RAKE = "rake voters.parquet out.parquet --kind ratios"


@pytest.fixture
def long(county_totals):
    return county_totals.unpivot(index="county", variable_name="Race", value_name="count")


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_published_tables(shell, voters, county_totals, long, extension):
    wide = county_totals.rename({"county": "GEOID", **{name: f"pop_{name}" for name in CLASSES}})
    renamed = " ".join(f"--columns {name}=pop_{name}" for name in CLASSES)
    capitals = long.with_columns(pl.col("Race").str.to_titlecase())
    with_sums = pl.concat([long, long.head(3).with_columns(Race=pl.lit("everyone"))])
    layouts = {
        f"--key county=GEOID {renamed}": wide.with_columns(name=pl.lit("A county"), pop=1, change=pl.lit("-3 to 4")),
        "--by county --long Race count": capitals.with_columns(year=2020),
        "--by county --long Race count --columns white --columns black --columns other": with_sums,
    }
    for options, table in layouts.items():
        getattr(table, f"write_{extension}")(f"published.{extension}")
        shell(f"{RAKE} --targets published.{extension} {options}")
        assert_frame_equal(pl.read_parquet("out.parquet"), voters.calib.rake(county_totals, by="county", kind="ratios"))


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_messages_show_the_way_out(shell, county_totals, long, extension):
    command = f"{RAKE} --by county --targets published.{extension}"
    getattr(long, f"write_{extension}")(f"published.{extension}")
    assert "`--long race count`" in shell(command, 1).lower()
    getattr(county_totals.with_columns(total=1), f"write_{extension}")(f"published.{extension}")
    assert "--columns" in shell(command, 1)
    assert "Did you mean 'white'" in shell(f"{command} --columns white=whit", 1)
    getattr(county_totals.head(1).rename({"county": "GEOID"}), f"write_{extension}")(f"published.{extension}")
    assert "--key county=NAME" in shell(f"{command} --columns white --columns black --columns other", 1)


@pytest.mark.parametrize("option, keep", [("--keep-order", True), ("--keep-order black", "black")])
def test_keep_order(shell, voters, county_totals, option, keep):
    shell(f"{RAKE} --targets county_totals.parquet {option} --by county --save-fit fit.parquet")
    shell("apply voters.parquet applied.parquet --fit fit.parquet")
    expected = voters.calib.rake(county_totals, by="county", kind="ratios", keep_order=keep)
    assert_frame_equal(pl.read_parquet("out.parquet"), expected)
    assert_frame_equal(pl.read_parquet("applied.parquet"), expected)


def test_the_summaries_count_every_gap(shell):
    Path("in.csv").write_text("g,p\na,0.8\na,0.5\na,\nb,0.5\nc,0.5\nc,0.1\nd,0.2\n")
    Path("votes.csv").write_text("g,p\na,1\nb,NA\nc,3\n")
    files, keep = "in.csv out.csv --targets votes.csv --by g", "--missing keep --unmatched keep --unreachable keep"
    assert "`--missing keep`" in shell(f"rake {files} --kind totals", 1)
    summary = (
        "Left unchanged: 2 groups with 2 rows for want of a target; 1 group with 2 rows as out of reach; "
        "1 row without a prediction."
    )
    assert summary in shell(f"rake {files} --kind totals {keep} --save-fit fit.parquet")
    printed = shell(f"apply in.csv out.csv --fit fit.parquet {keep}")
    assert printed == "Left unchanged: 1 row without a prediction; 4 rows in groups that the fit did not rake.\n"
    assert summary in shell(f"exact-posterior {files} {keep}")
    assert pl.read_csv("out.csv")["p"].to_list() == [approx(0.8), approx(0.2), None, 0.5, 0.5, 0.1, 0.2]


def test_top(shell):
    Path("in.csv").write_text("a,b\n4,4\n3,1\n2,3\n1,2\n")
    shell("rank-flips in.csv --before a --after b --top 2 -o out.csv")
    assert pl.read_csv("out.csv")["replaced"].item() == 1


@pytest.mark.parametrize(
    "line",
    [
        "apply people.csv out.csv --fit fit.parquet --unmatched keep",
        "rake people.csv out.csv --targets totals.parquet --by fips --unmatched keep",
    ],
)
def test_keys_that_lost_their_zeros_are_not_left_unraked(shell, refused, line):
    people = pl.DataFrame({"fips": ["01001", "01001", "48001", "48001"], "p": [0.2, 0.4, 0.5, 0.7]})
    totals = pl.DataFrame({"fips": ["01001", "48001"], "p": [0.5, 0.5]})
    totals.write_parquet("totals.parquet")
    people.calib.fit_rake(totals, by="fips").write_parquet("fit.parquet")

    people.cast({"fips": pl.Int64}).write_csv("people.csv")
    assert "lost its leading zeros" in refused(line, 1)
    people.cast({"fips": pl.Float64}).write_csv("people.csv")
    assert "'1001.0' in the data" in refused(line, 1)
    people.write_csv("people.csv")
    shell(line)
    assert pl.read_csv("out.csv")["p"].mean() == pytest.approx(0.5)


def test_targets_that_lost_their_zeros(shell, refused):
    line = "rake people.parquet out.csv --targets totals.csv --by fips --unmatched keep"
    pl.DataFrame({"fips": [1001, 48001], "p": [0.5, 0.5]}).write_csv("totals.csv")
    pl.DataFrame({"fips": ["01001", "48001"], "p": [0.2, 0.4]}).write_parquet("people.parquet")
    assert "'01001' in the data, but '1001'" in refused(line, 1)

    pl.DataFrame({"fips": ["01001", "1001", "48001"], "p": [0.2, 0.3, 0.4]}).write_parquet("people.parquet")
    shell(line)
    assert pl.read_csv("out.csv")["p"].to_list() == pytest.approx([0.2, 0.5, 0.5])
