from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import stats

import polars_calib as calib
from polars_calib.weights import variance

AGE = {"age": {"18-34": 1500, "35-64": 2500, "65+": 1000}}
MARGINS = {"none": None, "age": AGE, "two": AGE | {"education": {"degree": 1750, "no degree": 3250}}}
WEIGHTED = {"weight": "design_weight"}
DESIGNS = {
    "simple": {},
    "weighted": WEIGHTED,
    "stratified": WEIGHTED | {"strata": "region"},
    "clustered": WEIGHTED | {"cluster": "area"},
    "both": WEIGHTED | {"strata": "region", "cluster": "area"},
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("margins", MARGINS)
@pytest.mark.parametrize("by", [None, "wave"])
def test_it_agrees_with_r(call, poll, fixtures, design, margins, by, monkeypatch):
    monkeypatch.setattr(variance, "MOST_COEFFICIENTS", 10)
    expected = pl.read_csv(fixtures / "expected_estimates.csv").filter(design=design, margins=margins)
    expected = expected.filter(pl.col("wave").is_null() == (by is None)).select("column", "mean", "se")
    found = call(poll, "estimate", ["vote", "income"], by=by, margins=MARGINS[margins], **DESIGNS[design])
    assert_frame_equal(found[expected.columns], expected, rel_tol=1e-8, abs_tol=0)


def test_a_simple_sample_gets_the_t_interval(call, poll):
    income = poll["income"].drop_nulls()
    found = call(poll.drop_nulls("income"), "estimate", "income", confidence=0.9)
    assert found["lower", "upper"].row(0) == approx(tuple(stats.ttest_1samp(income, 0).confidence_interval(0.9)))
    assert call(poll, "estimate", "income")["n"].item() == len(income)


def test_a_boolean_is_the_share_of_one_answer(call, poll):
    found = call(poll, "estimate", ["vote", (pl.col("vote") == "Blue").alias("blue")], **DESIGNS["both"]).drop("column")
    assert_frame_equal(found[0], found[-1])


def test_a_later_filter_keeps_the_other_domains_in_the_design(poll):
    options = {"by": "wave", "margins": MARGINS["two"], **DESIGNS["both"]}
    found = poll.lazy().calib.estimate("income", **options).filter(wave=2).collect()
    assert_frame_equal(found, poll.calib.estimate("income", **options).filter(wave=2))


def test_streams_and_partitions_give_the_same(poll, tiny_memory):
    options = {"by": "sex", "margins": MARGINS["two"], **DESIGNS["both"]}
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions(poll.iter_slices(400), executor=executor)
        found = parts.calib.estimate(["income", "vote"], **options)
    assert_frame_equal(found, poll.lazy().calib.estimate(["income", "vote"], **options).collect())


@pytest.mark.parametrize("design", ["weighted", "both"])
def test_values_far_from_zero_keep_their_error(call, poll, design):
    near, far = call(poll, "estimate", ["income", (pl.col("income") + 1e12).alias("far")], **DESIGNS[design]).rows(
        named=True
    )
    assert (far["mean"] - 1e12, far["se"]) == (approx(near["mean"], abs=1e-3), approx(near["se"], rel=1e-9))


def test_waves_are_raked_on_their_own(call, poll):
    options = {"margins": {"sex": {"f": 51, "m": 49}}, "kind": "shares", "missing": "ignore", **WEIGHTED}
    found = call(poll, "estimate", "income", by="wave", rake_by="wave", strata="wave", **options)
    alone = [wave.calib.estimate("income", by="wave", **options) for wave in poll.partition_by("wave")]
    assert_frame_equal(found, pl.concat(alone))


def test_a_stratum_may_be_named_like_a_cluster(call, poll):
    def estimate(stratum):
        return call(poll, "estimate", "income", strata=stratum, cluster=["area", "wave"])

    assert_frame_equal(estimate(pl.col("area") > 4), estimate((pl.col("area") > 4).alias("large")))


def test_a_margin_itself_has_no_error(call, poll):
    found = call(poll, "estimate", "age", margins=MARGINS["two"], **DESIGNS["both"])
    assert found["mean"].to_list() == approx([0.3, 0.5, 0.2])
    assert found["se"].max() == 0


def test_domains_that_show_no_variance_get_no_error(call):
    rows = {"g": [1, 1, 2, 3, 3, 4], "c": [1, 2, 1, 2, 2, 1], "y": [1, 3, 5, 1, 2, None]}
    found = call(rows, "estimate", "y", by="g", cluster="c")
    assert found["n", "mean"].rows() == [(2, 2), (1, 5), (2, 1.5), (0, None)]
    assert found["se"].to_list() == [approx(1), None, None, None]
    assert call(pl.DataFrame(rows).clear(), "estimate", "y", by="g").is_empty()


@pytest.mark.parametrize(
    "values, options, cause",
    [
        ("y", {"strata": "s", "cluster": "c"}, "s = b has only one cluster"),
        ("y", {"strata": "c"}, "c = 1 has only one row"),
        ("y", {"cluster": pl.lit(1)}, "The sample has only one cluster"),
        ("y", {"cluster": pl.when(pl.col("y") > 1).then("c")}, "a value in each row"),
        ("y", {"weight": pl.lit(1e-170)}, "too small"),
        (pl.col("y") / 0, {}, "finite"),
        (pl.col("y") * 1e200, {}, "Rescale"),
        (pl.col("y").cast(pl.Date), {}, "numbers, Booleans or text"),
        ("y", {"weight": -pl.col("y")}, "weights of 0 or more"),
        ("y", {"by": pl.col("s").alias("mean")}, "named like a result"),
    ],
)
def test_bad_designs(call, values, options, cause):
    with pytest.raises(calib.InputError, match=cause):
        call({"s": list("aabb"), "c": [1, 2, 2, 2], "y": [1, 2, 3, 4]}, "estimate", values, **options)


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("raked", [False, True])
def test_intervals_cover_the_truth(clustered, raked):
    """Half of the population is old, and the old answer twice as often. The true means are 1 and, for g, 3."""
    rng, covered = np.random.default_rng(0), []
    cluster = np.arange(400) // (10 if clustered else 1)
    for _ in range(400):
        old, g = rng.random(400) < 2 / 3, rng.random(400) < 0.5
        y = 2 * old + 2 * g + rng.normal(0, 0.7, 400)[cluster] + rng.normal(size=400)
        rows = pl.DataFrame({"y": y, "old": old, "g": g, "w": 2 - old, "c": cluster, "s": np.arange(400) // 100})
        options = {"margins": {"old": {False: 0.5, True: 0.5}}} if raked else {"weight": "w"}
        found = rows.calib.estimate("y", by="g", strata="s", cluster="c" if clustered else None, **options)
        covered += [
            low < truth < high for truth, (low, high) in zip([1, 3], found["lower", "upper"].rows(), strict=True)
        ]
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_question_that_nobody_answered_keeps_its_row(call):
    found = call({"vote": pl.Series([None] * 4, dtype=pl.String)}, "estimate", "vote")
    assert found["column", "n", "mean", "se"].rows() == [("vote", 0, None, None)]


@pytest.mark.parametrize("dtype", [pl.Boolean, pl.Int8, pl.Float64])
@pytest.mark.parametrize("share", [0.02, 0.1, 0.98])
def test_intervals_cover_a_share_of_few_answers(call, dtype, share):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"poll": np.arange(40_000) // 40, "yes": rng.random(40_000) < share})
    rows = rows.with_columns(pl.col("yes").cast(dtype), w=rng.uniform(1, 3, rows.height))
    found = call(rows, "estimate", "yes", by="poll", weight="w")
    assert found.select(pl.lit(share).is_between("lower", "upper").mean()).item() > 0.95
    assert found["lower"].min() >= 0 and found["upper"].max() <= 1


@pytest.mark.parametrize("answer", [True, 1, 1.0])
def test_a_unanimous_sample_gets_wilsons_interval(call, answer):
    found = call({"yes": [answer] * 5000}, "estimate", "yes")
    expected = stats.binomtest(5000, 5000).proportion_ci(method="wilson")
    assert found["se", "lower", "upper"].row(0) == approx((0, expected.low, 1), abs=1e-6)
