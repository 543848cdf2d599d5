"""A long table's values are found without a join. They must be the ones that a join would find."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.streaming.row_finder import RowFinder

LOWEST, HIGHEST = -(2**63), 2**63 - 1
CODES = [
    st.integers(-3, 3),
    st.integers(LOWEST, LOWEST + 3),
    st.integers(HIGHEST - 3, HIGHEST),
    st.sampled_from([LOWEST, -1, 0, 2**40, HIGHEST]),
]
KEYS = {
    "close integers": pl.Series([-100, 0, 1, 100], dtype=pl.Int8),
    "far integers": pl.Series([LOWEST, 0, 10**12, HIGHEST]),
    "unsigned": pl.Series([0, 1, 2**63, 2**64 - 1], dtype=pl.UInt64),
    "wide integers": pl.Series([0, 1, 2**64, 2**64 + 1], dtype=pl.Int128),
    "texts": pl.Series(["", "01", "1", "null"]),
    "categories": pl.Series(["d", "c", "b", "a"], dtype=pl.Categorical),
    "floats": pl.Series([0.0, 0.1, float("nan"), float("inf")]),
    "decimals": pl.Series([Decimal("0.10"), Decimal("1.00"), Decimal("1.01"), Decimal("-1.00")]),
    "dates": pl.Series([dt.date(1900 + 50 * step, 1, 1) for step in range(4)]),
    "instants": pl.Series([dt.datetime(2020, month, 1, tzinfo=dt.UTC) for month in range(1, 5)]),
    "bytes": pl.Series([b"", b"\x00", b"\xff", b"a"]),
}


@given(st.data(), st.lists(st.sampled_from(CODES), min_size=1, max_size=3))
def test_rows_are_found_as_in_a_dictionary(data, kinds):
    known = data.draw(st.lists(st.tuples(*(st.none() | kind for kind in kinds)), unique=True, max_size=20))
    others = data.draw(st.lists(st.tuples(*(st.one_of(st.none(), kind, *CODES) for kind in kinds)), max_size=20))
    schema = {str(place): pl.Int64 for place in range(len(kinds))}
    wanted = [*others, *reversed(known)]
    finder = RowFinder(pl.DataFrame(known, schema, orient="row"))
    rows = {key: row for row, key in enumerate(known)}
    assert finder.find(pl.DataFrame(wanted, schema, orient="row")).to_list() == [rows.get(key) for key in wanted]


def _rows(keys, size=600):
    """Rows in the four groups of these keys, and in one whose key is null."""
    rng = np.random.default_rng(0)
    key = keys.extend_constant(None, 1).gather(rng.integers(0, 5, size))
    return pl.DataFrame({"key": key, "age": rng.integers(0, 3, size), "p": rng.random(size)})


@pytest.mark.parametrize("by", [["key"], ["age", "key"]])
@pytest.mark.parametrize("kind", KEYS)
def test_a_lazy_rake_finds_the_groups_of_any_key(kind, by, tiny_memory):
    rows = _rows(KEYS[kind])
    raked = rows.lazy().calib.rake({"p": 0.3}, by=by).collect()
    assert_frame_equal(raked.drop("p"), rows.drop("p"))
    np.testing.assert_allclose(raked.group_by(by).agg(pl.col("p").mean())["p"], 0.3, rtol=1e-8)


@pytest.mark.parametrize("by", [["key"], ["age", "key"]])
@pytest.mark.parametrize("kind", ["close integers", "far integers", "unsigned", "texts"])
def test_a_long_fit_changes_only_its_own_groups(call, kind, by, tiny_memory):
    rows = _rows(KEYS[kind])
    is_new = pl.col("key").eq_missing(pl.lit(KEYS[kind][1], KEYS[kind].dtype))
    fit = rows.filter(~is_new).calib.fit_rake({"p": 0.3}, by=by)
    applied = call(rows, "apply", fit, unmatched="keep")
    assert_frame_equal(applied.filter(is_new), rows.filter(is_new))
    np.testing.assert_allclose(applied.filter(~is_new).group_by(by).agg(pl.col("p").mean())["p"], 0.3, rtol=1e-8)
    with pytest.raises(calib.InputError, match="must be in the fit"):
        call(rows, "apply", fit)


def test_a_filter_on_the_key_of_a_long_fit_reaches_the_scan(tmp_path, tiny_memory):
    rows = _rows(KEYS["far integers"])
    rows.write_parquet(tmp_path / "rows.parquet")
    applied = pl.scan_parquet(tmp_path / "rows.parquet").calib.apply(rows.calib.fit_rake({"p": 0.3}, by="key"))
    assert 'SELECTION: col("key") == 0' in applied.filter(key=0).explain()


@pytest.mark.parametrize("rows_at_first", [0, 600])
@pytest.mark.parametrize("kind", ["close integers", "texts"])
def test_a_group_that_appears_after_a_lazy_fit_is_noticed(kind, rows_at_first):
    rows = _rows(KEYS[kind])
    fitted = []

    def without_null_keys_until_fitted(batch):
        return batch if fitted else batch.drop_nulls("key").head(rows_at_first)

    raked = (
        rows.lazy().map_batches(without_null_keys_until_fitted).calib.rake({"p": 0.3}, by="key", on_fit=fitted.append)
    )
    with pytest.raises(calib.InputError, match="changed"):
        raked.collect()
