import datetime
import math
from decimal import Decimal

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from polars_calib.streaming.numbering import KeyNumbers

VALUES = [
    (pl.Int64, [0, 1, -1, 700, 2**63 - 1, -(2**63)]),
    (pl.UInt64, [0, 5, 2**63, 2**64 - 1]),
    (pl.Float64, [0.0, -0.0, 0.1, math.nan, math.inf]),
    (pl.String, ["", ",", "1", "1,", "a text that is too long to be stored inline"]),
    (pl.Categorical, ["b", "a"]),
    (pl.Binary, [b"", b"\xff"]),
    (pl.Boolean, [True, False]),
    (pl.Decimal(38, 1), [Decimal("0.1"), Decimal(2**64)]),
    (pl.Datetime("ns"), [datetime.datetime(1960, 1, 1), datetime.datetime(2024, 1, 1)]),
]


@st.composite
def batches(draw):
    """Batches of keys, whose rows come singly or in long runs."""
    kinds = draw(st.lists(st.sampled_from(VALUES), min_size=1, max_size=3))
    schema = {f"key {place}": dtype for place, (dtype, _) in enumerate(kinds)}
    row = st.tuples(*(st.sampled_from([*values, None]) for _, values in kinds))
    runs = st.lists(st.tuples(row, st.sampled_from([1, 2, 400])), max_size=6)
    return [
        pl.DataFrame([keys for keys, length in batch for _ in range(length)], schema=schema, orient="row")
        for batch in draw(st.lists(runs, min_size=1, max_size=4))
    ]


@settings(max_examples=150)
@given(batches())
def test_rows_share_a_number_exactly_if_they_share_their_keys(batches):
    numbers = KeyNumbers(batches[0].schema)
    found = [numbers.number_table(batch) for batch in batches]
    assert numbers.count == numbers.keys.height == pl.concat(batches).n_unique()
    for batch, groups in zip(batches, found, strict=True):
        assert_frame_equal(numbers.keys[groups], batch, check_exact=True)


@st.composite
def nearly_consecutive(draw):
    """Shuffled ranges of one integer key, which overlap, adjoin or leave gaps, and may have a null."""
    found = []
    for _ in range(draw(st.integers(1, 5))):
        start = draw(st.integers(-2, 12))
        keys = [*range(start, start + draw(st.integers(1, 12)))] * 2
        keys += draw(st.lists(st.sampled_from([None, 0, 20]), max_size=1))
        found.append(pl.DataFrame({"key": draw(st.permutations(keys))}))
    return found


@settings(max_examples=300)
@given(nearly_consecutive())
def test_consecutive_keys_keep_their_numbers_when_others_follow(batches):
    batches = [batch for batch in batches for _ in range(2)]  # the second time, all its keys are known
    numbers = KeyNumbers(batches[0].schema)
    found = [numbers.number_table(batch) for batch in batches]
    assert numbers.count == pl.concat(batches).n_unique()
    for batch, groups in zip(batches, found, strict=True):
        assert_frame_equal(numbers.keys[groups], batch)
