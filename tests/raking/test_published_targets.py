import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib

CLASSES = ["white", "black", "other"]
LONG = ("race", "count")


@pytest.fixture
def expected(voters, county_totals):
    return voters.calib.rake(county_totals, by="county", kind="ratios")


@pytest.fixture
def long(county_totals):
    return county_totals.unpivot(index="county", variable_name="race", value_name="count").with_columns(year=2020)


@pytest.mark.parametrize("kind", [pl.DataFrame, pl.LazyFrame])
def test_each_layout_gives_the_same_result(call, voters, county_totals, long, expected, kind):
    extra = county_totals.with_columns(name=pl.lit("a county"), turnout=7, total=None)
    renamed = {name: f"pop_{name}" for name in CLASSES}
    codes = long.with_columns(pl.col("race").replace_strict(CLASSES, [1, 2, 3]))
    with_total = pl.concat([codes, codes.head(2).with_columns(race=pl.lit(0, pl.Int64))])
    layouts = [
        (extra, {"by": "county", "columns": CLASSES}),
        (extra.rename(renamed), {"by": "county", "columns": renamed}),
        (county_totals.rename({"county": "GEOID"}), {"by": {"county": "GEOID"}}),
        (long.reverse(), {"by": "county", "long": LONG}),
        (long.cast({"race": pl.Categorical}), {"by": "county", "long": LONG, "columns": CLASSES}),
        (with_total, {"by": "county", "long": LONG, "columns": {"white": 1, "black": 2, "other": 3}}),
    ]
    for table, options in layouts:
        margin = calib.Margin(table.lazy() if kind is pl.LazyFrame else table, kind="ratios", **options)
        assert_frame_equal(call(voters, "rake", margin), expected)


def test_an_absent_row_of_a_long_table_is_unknown(call, voters, long):
    margin = calib.Margin(long[1:], by="county", kind="ratios", long=LONG)
    with pytest.raises(calib.InputError, match=r'missing="keep".*a count of 0 needs a row'):
        call(voters, "rake", margin)
    assert voters.calib.fit_rake(margin, missing="keep").diagnostics["status"].to_list()[:2] == ["no target", "raked"]


def test_messages_show_the_way_out(call, voters, county_totals, long):
    def complaint(table, by="county", **options):
        with pytest.raises(calib.InputError) as refusal:
            call(voters, "rake", calib.Margin(table, by=by, kind="ratios", **options))
        return str(refusal.value)

    assert "`long=('race', 'count')`" in complaint(long.drop("year"))
    assert "`long=" in complaint(long)
    assert "`long=" in complaint(long.with_columns(pl.col("race").rank("dense")))
    assert "`columns=`" in complaint(county_totals.with_columns(name=pl.lit("a county")))
    assert "`columns=`" in complaint(county_totals.with_columns(total=1))
    assert "Did you mean 'white'" in complaint(county_totals, columns={"white": "whit"})
    assert "never holds 'White'" in complaint(long, long=LONG, columns={"white": "White"})
    assert "duplicate rows for group county='01001'" in complaint(pl.concat([long, long[0]]), long=LONG)
    assert "no key column" in complaint(long, by=None, long=LONG)
    assert "no key column 'fips'" in complaint(county_totals, by={"county": "fips"})
    assert "two columns" in complaint(long, long="race")
    assert "one name or label" in complaint(county_totals, columns=[["white"]])
    assert "from one place" in complaint(county_totals, columns={"white": "white", "black": "white"})
    one_county = county_totals.head(1).rename({"county": "GEOID"})
    assert "no key 'county', but they have 'GEOID'" in complaint(one_county, columns=CLASSES)
