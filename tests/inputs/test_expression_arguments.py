from concurrent.futures import ThreadPoolExecutor

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib

LATE = (pl.col("season") > 2022).alias("late")
DOUBLE = (pl.col("uninformed") + (pl.col("season") == 2021)).alias("double")
HALVED = (pl.col("calibrated") / 2).alias("halved")


@pytest.mark.parametrize("method", ["score", "buckets"])
def test_an_expression_means_the_column_that_it_would_add(call, forecasters, method):
    found = call(forecasters, method, [HALVED, cs.starts_with("over")], ~pl.col("won"), by=LATE, weight=DOUBLE)
    added = forecasters.with_columns(LATE, DOUBLE, HALVED, ~pl.col("won"))
    assert_frame_equal(found, call(added, method, ["halved", "overconfident"], "won", by="late", weight="double"))


def test_a_selector_may_include_the_baseline(call, forecasters):
    found = call(forecasters, "compare", cs.float(), "won", baseline="uninformed", cluster=pl.col("season") % 3)
    assert found["forecast"].to_list() == ["overconfident", "calibrated"]


def test_a_key_may_be_named_after_a_column_that_it_changes(call, forecasters):
    found = call(forecasters, "score", "calibrated", "won", by=pl.col("calibrated") > 0.5)
    assert found["calibrated"].to_list() == [False, True]
    assert found["mean_forecast"][0] < 0.5 < found["mean_forecast"][1] < 1


@pytest.mark.parametrize(
    "method, targets, by",
    [("rake", {"calibrated": 0.4}, True), ("poststratify", {"won": {True: 1, False: 2}}, False)],
)
def test_a_transform_adds_no_helper_column(call, forecasters, method, targets, by):
    found = call(forecasters, method, targets, weight=DOUBLE, **({"by": LATE} if by else {}))
    added = forecasters.with_columns(LATE, DOUBLE)
    expected = call(added, method, targets, weight="double", **({"by": "late"} if by else {}))
    assert_frame_equal(found, expected.drop("late", "double"))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"by": cs.temporal()}, "selects no column"),
        ({"by": pl.col("saeson") + 1}, "does not fit the data"),
        ({"by": ["season", pl.col("season") % 2]}, "its own `alias`"),
        ({"weight": cs.float()}, "must be one column"),
    ],
)
def test_mistakes_are_named_at_the_call(forecasters, options, message):
    with pytest.raises(calib.InputError, match=message):
        forecasters.lazy().calib.score("calibrated", "won", **options)


def test_partitions_refuse_an_expression_that_looks_at_other_rows(forecasters):
    with ThreadPoolExecutor(1) as executor, pytest.raises(calib.InputError, match=r"other rows.* literal\.$"):
        parts = calib.Partitions(forecasters.iter_slices(3000), executor=executor)
        parts.calib.score("calibrated", "won", by=pl.col("season") == pl.col("season").max())


def test_a_fit_computes_its_expressions_again(call, forecasters, tmp_path):
    options = {"targets": {"calibrated": 0.4}, "by": pl.col("season") // 2}
    fit = forecasters.calib.fit_rake(**options)
    assert_frame_equal(call(forecasters, "apply", fit), forecasters.calib.rake(**options))
    curve = forecasters.calib.fit_recalibration(pl.col("calibrated") / 2, "won", method="logistic", by=LATE)
    assert call(forecasters, "apply", curve)["calibrated"].mean() == pytest.approx(forecasters["won"].mean())
    for shadowing in (fit, curve):
        with pytest.raises(calib.InputError, match="alias"):
            shadowing.write_parquet(tmp_path / "fit.parquet")


def test_a_stored_fit_knows_a_computed_key_by_its_name(forecasters, tmp_path):
    fit = forecasters.calib.fit_rake({"calibrated": 0.4}, by=LATE)
    fit.write_parquet(tmp_path / "fit.parquet")
    stored = calib.read_fit(tmp_path / "fit.parquet")
    assert_frame_equal(forecasters.with_columns(LATE).calib.apply(stored).drop("late"), forecasters.calib.apply(fit))
    with pytest.raises(calib.InputError, match="no by column 'late'"):
        forecasters.calib.apply(stored)


def test_partitions_take_selectors_and_our_own_expressions(forecasters):
    shifted = cs.float().as_expr().calib.logit_shift(0.2)
    with ThreadPoolExecutor(1) as executor:
        found = calib.Partitions(forecasters.iter_slices(3000), executor=executor).calib.score(shifted, "won")
    assert_frame_equal(found, forecasters.calib.score(shifted, "won"))


@pytest.mark.parametrize("weight", [pl.mean_horizontal(pl.exclude("g", "p")), pl.nth(-1) + pl.nth(-2)])
def test_selectors_within_an_expression_see_no_hidden_column(call, weight, tiny_memory):
    rows = pl.DataFrame({"g": [1, 1, 2], "p": [0.2, 0.5, 0.4], "u": [1, 2, 3], "v": [3, 0, 1]})
    plain = rows.with_columns(w=weight)
    expected = plain.calib.rake({"p": 0.3}, by="g", weight="w").drop("w")
    assert_frame_equal(call(rows, "rake", {"p": 0.3}, by="g", weight=weight), expected)
    expected = plain.calib.rake_weights({"g": {1: 5, 2: 3}}, weight="w").drop("w")
    assert_frame_equal(call(rows, "rake_weights", {"g": {1: 5, 2: 3}}, weight=weight), expected)
