import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kendalltau

import polars_calib as calib


@given(
    rows=st.lists(
        st.tuples(st.sampled_from([None, 1]), st.integers(0, 4), st.sampled_from([-0.0, 0.0, 0.5, np.inf])), max_size=40
    )
)
def test_against_brute_force(call, rows):
    frame = pl.DataFrame(rows, schema={"g": pl.Int8, "a": pl.Int64, "b": pl.Float64}, orient="row")
    found = call(frame, "rank_flips", "a", "b", by="g")
    assert found.height == frame["g"].n_unique()
    for group, pairs, flipped in found["g", "pairs", "flipped"].rows():
        own = list(itertools.combinations(sorted(row[1:] for row in rows if row[0] == group), 2))
        assert (pairs, flipped) == (len(own), sum(a < c and b > d for (a, b), (c, d) in own))


def test_counts_past_32_bits_agree_with_kendalls_tau(call):
    a, b = np.random.default_rng(0).random((2, 200_001))
    found = call({"a": a, "b": b}, "rank_flips", "a", "b")
    assert found["flipped"].item() == round((1 - kendalltau(a, b).statistic) / 2 * found["pairs"].item()) > 2**32


@pytest.mark.parametrize("bad", [None, np.nan])
def test_values_without_a_rank_are_refused(call, bad):
    with pytest.raises(calib.InputError, match="'b'"):
        call({"a": [1, 2], "b": [0.5, bad]}, "rank_flips", "a", "b")


@pytest.mark.parametrize("top", [1, 7, 30, 1000])
def test_replaced_is_the_difference_of_two_sets(call, games, top):
    rows = games.head(200).with_row_index("id")
    expected = [
        len(set(group.top_k(top, by="p")["id"]) - set(group.top_k(top, by="after")["id"]))
        for group in rows.with_columns(after=pl.col("p") + pl.col("w")).sort("g").partition_by("g")
    ]
    found = call(rows, "rank_flips", "p", pl.col("p") + pl.col("w"), by="g", top=top)
    assert found["replaced"].to_list() == expected


def test_ties_replace_nobody(call):
    found = call({"a": [1, 2, 3, 4], "b": [0, 0, 0, 0]}, "rank_flips", ["a", "b"], ["b", "a"], top=2)
    assert found["replaced"].to_list() == [0, 0]
