"""A wrong argument is refused with a message that says what is wrong."""

import polars as pl
import pytest

import polars_calib as calib

FRAME = pl.DataFrame(
    {
        "a": [0.2, 0.6, 0.5, 0.1],
        "b": [0.8, 0.4, 0.5, 0.9],
        "c": [0.0] * 4,
        "y": [0, 1, 1, 0],
        "g": ["x", "x", "z", "z"],
        "w": [1, 1, 0, 0],
        "huge": [1e308] * 4,
    }
).with_columns(pair=pl.concat_arr("a", "b"), total="g")
LEVELS = {"x": 1, "z": 1}
SHARES = pl.DataFrame({"g": ["x", "z"], "a": [0.4, 0.5]})

REFUSALS = {
    "which cannot be a key": lambda c: c.score("a", "y", by="pair"),
    "two or more outcome labels": lambda c: c.score({0: "a"}, "y"),
    "each say what the outcome is": lambda c: c.score("a", "y", trials="w", positive=1),
    "besides the baseline": lambda c: c.compare([], "y", baseline="a"),
    "tables made by `buckets`": lambda c: c.rollup(),
    "a list of `calib.Margin`": lambda c: c.rake([SHARES]),
    "name no class column": lambda c: c.rake(SHARES.select("g"), by="g"),
    "takes one Vector": lambda c: c.rake({"a": 0.5}, classes=[calib.Vector("pair"), "a"]),
    "there is None for 'a'": lambda c: c.rake({"a": None}),
    "`suffix` must be text": lambda c: c.rake({"a": 0.5}, suffix=2),
    "also a key or the weight": lambda c: c.rake({"a": 0.5}, weight="a"),
    "equally long lists": lambda c: c.rank_flips(["a", "b"], ["a"]),
    "`apply` takes a Fit, not str": lambda c: c.apply("fit.parquet"),
    "`prior` must map each class": lambda c: c.fit_shares(["a", "b"], prior="even"),
    "`prior` must be one table.*lacks 'b'": lambda c: c.fit_shares(["a", "b", "c"], prior=FRAME[0]["a", "c"]),
    "no margins to calibrate to": lambda c: c.rake_weights([]),
    "levels of 'g' must be of one type": lambda c: c.rake_weights({"g": {"x": 1, 2: 1}}),
    "'total' is named like the column of totals": lambda c: c.rake_weights({"total": LEVELS}),
    "`alias` must be a column name": lambda c: c.rake_weights({"g": LEVELS}, alias=3),
    "`bounds`": lambda c: c.rake_weights({"g": LEVELS}, bounds=3),
    "`estimate` needs a column": lambda c: c.estimate([]),
    "so it needs `margins`": lambda c: c.estimate("a", rake_by="g"),
    "needs a `confidence` level": lambda c: c.report("a", "y", confidence=None),
    "Only rakes and weights have shares": lambda c: c.fit_recalibration("a", "y", method="isotonic").shares(),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize("frame", [FRAME, FRAME.lazy()], ids=["DataFrame", "LazyFrame"])
def test_methods(frame, message):
    with pytest.raises(calib.InputError, match=message):
        REFUSALS[message](frame.calib).lazy().collect()


def test_weights_whose_sum_overflows(call):
    with pytest.raises(calib.InputError, match="more than a float can hold"):
        call(FRAME, "rake", {"a": 0.5}, weight="huge")


def test_a_level_with_a_total_but_no_weight(call):
    with pytest.raises(calib.InfeasibleError, match="g='z'"):
        call(FRAME, "rake_weights", {"g": LEVELS, "y": {0: 1, 1: 1}}, weight="w")


@pytest.mark.parametrize(
    "labels, message",
    [
        ("ab", "must be a list"),
        ({"a", "b"}, "must be a list"),
        ([None, "b"], "texts or numbers"),
        ([1, "1"], "must all differ"),
        ([1, 1.0], "must all differ"),
    ],
)
def test_labels_of_a_vector(labels, message):
    with pytest.raises(calib.InputError, match=message):
        calib.Vector("pair", labels)


@pytest.mark.parametrize("edges", [3, ["low", "high"]])
def test_edges_that_are_no_numbers(edges):
    with pytest.raises(calib.InputError, match="edges"):
        calib.Edges(edges)


def test_the_namespace_takes_only_frames():
    with pytest.raises(calib.InputError, match="not dict"):
        calib.Calib({"a": [0.5]})
