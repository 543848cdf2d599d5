import polars as pl
from polars.testing import assert_frame_equal


def test_sql_and_apply_under_other_names(shell, refused, voters):
    fit = voters.calib.fit_rake({"turnout": 0.5}, by="county")
    fit.write_parquet("fit.parquet")
    names = {"turnout": "p=1", "county": "area"}
    renames = "--rename turnout=p=1 --rename county=area"
    expected = fit.rename(names).to_sql(("s", "t"), suffix="_new", columns=["id"])
    assert shell(f"sql fit.parquet --table t --schema s --suffix _new --column id {renames}") == expected + "\n"

    voters.rename(names).write_parquet("today.parquet")
    shell(f"apply today.parquet out.parquet --fit fit.parquet {renames}")
    assert_frame_equal(pl.read_parquet("out.parquet"), voters.calib.apply(fit).rename(names))

    assert "OLD=NEW" in refused("sql fit.parquet --table t --rename turnout")
    assert "twice" in refused("sql fit.parquet --table t --rename county=a --rename county=b")
    assert "'county'" in refused("sql fit.parquet --table t --rename conty=a", code=1)
