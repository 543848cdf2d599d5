import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal, assert_series_equal
from pytest import approx
from scipy.optimize import minimize

import polars_calib as calib

SHARES = {"age": {"18-34": 30, "35-64": 50, "65+": 20}, "education": {"degree": 0.35, "no degree": 0.65}}
SEX = {"sex": {"f": 51, "m": 49}}
W = pl.col("calibrated_weight")


def shares(frame, key, weight=W):
    return dict(frame.group_by(key).agg(weight.sum()).with_columns(weight / weight.sum()).rows())


@pytest.mark.parametrize("weight", [None, "design_weight"])
@pytest.mark.parametrize("trim", [None, (0.4, 3.2)])
def test_each_wave_is_weighted_on_its_own(call, poll, weight, trim, tiny_memory):
    options = {"weight": weight, "kind": "shares", "trim": trim, "missing": "ignore"}
    found = call(poll, "rake_weights", SHARES | SEX, by="wave", **options)
    for wave in found.partition_by("wave"):
        assert_frame_equal(wave, wave.drop("calibrated_weight").calib.rake_weights(SHARES | SEX, **options))
        assert wave["calibrated_weight"].mean() == approx(wave[weight].mean() if weight else 1)
        assert shares(wave, "age") == approx({"18-34": 0.3, "35-64": 0.5, "65+": 0.2})


def test_a_margin_may_differ_by_group_and_set_its_size(call, poll):
    education = pl.DataFrame({"wave": [1, 2, 3, 4] * 2, "education": ["degree"] * 4 + ["no degree"] * 4})
    education = education.with_columns(total=pl.Series([10, 20, 30, 40, 90, 80, 170, 60]))
    found = call(poll, "rake_weights", [calib.Margin(SHARES["age"], by="age", kind="shares"), education], by="wave")
    assert dict(found.group_by("wave").agg(W.sum()).rows()) == approx({1: 100, 2: 100, 3: 200})
    assert shares(found.filter(wave=3), "education")["degree"] == approx(0.15)
    assert shares(found.filter(wave=3), "age")["65+"] == approx(0.2)


def test_trimmed_weights_are_the_closest_within_the_limits(call, poll):
    rows = poll.head(70)
    old = rows["design_weight"].to_numpy()
    members = np.array([(rows[key] == level).to_numpy() for key in SHARES for level in SHARES[key]])[1:]
    totals = np.array([0.5, 0.2, 0.35, 0.65]) * old.sum()
    closest = minimize(
        lambda w: w @ (np.log(w / old) - 1),
        old,
        jac=lambda w: np.log(w / old),
        bounds=[(0.3 * old.mean(), 4 * old.mean())] * 70,
        constraints={"type": "eq", "fun": lambda w: members @ w - totals},
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 999},
    )
    found = call(rows, "rake_weights", SHARES, weight="design_weight", kind="shares", trim=(0.3, 4))
    assert found.select(least=W.min() / W.mean(), most=W.max() / W.mean()).row(0) == approx((0.3, 4))
    assert found["calibrated_weight"].to_numpy() == approx(closest.x, abs=1e-4)


@given(seed=st.integers(0, 10**6), weighted=st.booleans(), option=st.sampled_from(["trim", "bounds"]))
def test_limits_hold_or_the_message_gives_some_that_do(seed, weighted, option):
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame({"g": np.arange(240) % 2, "a": rng.integers(0, 3, 240), "b": rng.integers(0, 3, 240)})
    rows = rows.with_columns(d=rng.lognormal(0, 0.5, 240) * (rng.random(240) < 0.9) if weighted else 1.0)
    margins = {key: dict(enumerate(rng.dirichlet([5] * 3))) for key in "ab"}
    limits = (rng.uniform(0.1, 0.8), rng.uniform(1.3, 4))
    options = {"by": "g", "weight": "d", "kind": "shares"}
    try:
        found = rows.calib.rake_weights(margins, **options, **{option: limits})
    except calib.InfeasibleError as error:
        limits = tuple(map(float, re.search(rf"`{option}=\((.*), (.*)\)` would work", str(error)).groups()))
        found = rows.calib.rake_weights(margins, **options, **{option: limits})
    assert found.filter(d=0)["calibrated_weight"].sum() == 0
    for group in found.filter(pl.col("d") > 0).partition_by("g"):
        relative = group.select(W / (W.mean() if option == "trim" else pl.col("d"))).to_series()
        assert limits[0] - 1e-8 <= relative.min() and relative.max() <= limits[1] + 1e-8
        assert all(shares(group, key) == approx(margins[key]) for key in "ab")


def test_bounds_and_trim_together(call, poll):
    options = {"weight": "design_weight", "kind": "shares", "trim": (None, 3)}
    found = call(poll, "rake_weights", SHARES, bounds=(0.4, None), **options)
    assert found.select(most=W.max() / W.mean(), least=(W / pl.col("design_weight")).min()).row(0) == approx((3, 0.4))
    with pytest.raises(calib.InfeasibleError, match="both"):
        call(poll, "rake_weights", SHARES, bounds=(0.95, None), **options | {"trim": (None, 1.5)})


def test_a_total_of_zero_is_exempt_from_trimming(call, poll):
    margins, options = SHARES | {"age": {"18-34": 0, "35-64": 70, "65+": 30}}, {"kind": "shares", "trim": (0.5, 2)}
    found = call(poll, "rake_weights", margins, **options)
    assert found.filter(age="18-34")["calibrated_weight"].max() == 0
    assert found.filter(W > 0).select(W.min() / W.mean()).item() == approx(0.5)
    assert_frame_equal(call(poll, "apply", poll.calib.fit_weights(margins, **options)), found)


def test_the_least_limit_that_works_is_named(call):
    with pytest.raises(calib.InfeasibleError, match=r"`trim=\(0, 6\)` would work. No upper limit below 6 can"):
        call({"g": ["a"] + ["b"] * 9}, "poststratify", {"g": {"a": 60, "b": 40}}, trim=(None, 3))


@pytest.mark.parametrize("unit, kind", [(1, "totals"), (100, "totals"), (100, "shares")])
@pytest.mark.parametrize("bounds", [(None, 3), (0.3, None), (0.2, 5)])
def test_bounds_that_are_meant_as_multiples_of_the_mean(call, poll, unit, kind, bounds):
    margin = {"education": {"degree": 0.35 * unit, "no degree": 0.65 * unit}}
    with pytest.raises(calib.InputError, match="`trim`"):
        call(poll, "rake_weights", margin, kind=kind, bounds=bounds)


@pytest.mark.parametrize("rows, bounds", [(10, (5, 20)), (10, (None, 15)), (100, (0.5, 2))])
def test_bounds_keep_their_meaning_in_a_population_of_100(call, rows, bounds):
    found = call({"g": np.arange(rows) % 2}, "rake_weights", {"g": {0: 60, 1: 40}}, bounds=bounds)
    assert found["calibrated_weight"][0] == approx(120 / rows)


@pytest.mark.parametrize("kind", ["totals", "shares"])
def test_a_missing_answer_keeps_its_share_of_the_starting_weight(call, poll, kind):
    margins = SEX | {"age": SHARES["age"]}
    with pytest.raises(calib.InputError, match='missing="ignore"'):
        call(poll, "rake_weights", margins, kind=kind)
    found = call(poll, "rake_weights", margins, weight="design_weight", kind=kind, missing="ignore")
    gap = shares(poll, "sex", pl.col("design_weight"))[None]
    assert shares(found, "sex") == approx({None: gap, "f": 0.51 * (1 - gap), "m": 0.49 * (1 - gap)})
    assert found["calibrated_weight"].sum() == approx(100 if kind == "totals" else poll["design_weight"].sum())


def test_a_wave_that_was_not_asked_is_not_weighted_on_that_margin(call, poll):
    rows = poll.with_columns(pl.when(pl.col("wave") > 1).then("sex"))
    found = call(rows, "rake_weights", SEX | SHARES, by="wave", kind="shares", missing="ignore").filter(wave=1)
    assert_frame_equal(found, rows.filter(wave=1).calib.rake_weights(SHARES, kind="shares"))


def test_published_margins(call, poll):
    table = pl.DataFrame({"AGEP": list(SHARES["age"]), "Freq": [30, 50, 20], "error": 0.1, "note": "estimate"})
    named = table.rename({"AGEP": "age"})
    expected = poll.calib.poststratify({"age": SHARES["age"]})
    for margin in [
        calib.Margin(table.lazy(), by={"age": "AGEP"}, columns={"total": "Freq"}),
        calib.Margin(table, by=pl.col("age").alias("AGEP"), columns="Freq"),
        calib.Margin(named, columns={"total": "Freq"}),
        calib.Margin(named, long=("age", "Freq")),
    ]:
        assert_frame_equal(call(poll, "poststratify", margin), expected)
    with pytest.raises(calib.InputError, match="`columns=`"):
        call(poll, "poststratify", named)
    with pytest.raises(calib.InputError, match="Name its keys"):
        call(poll, "poststratify", calib.Margin(table.head(1), columns="Freq"))


@pytest.mark.parametrize(
    "margins, options, error, cause",
    [
        ({"age": {"18-34": 30, "35-64": 50, "65+": 10}}, {}, calib.InputError, "sum to 1 or 100"),
        ({"age": {"18-34": 30, "35-64": 70}}, {"missing": "ignore"}, calib.InputError, "no total for"),
        ({"area": dict.fromkeys(range(20), 5)}, {"by": "wave"}, calib.InfeasibleError, "wave=1 is in groups area=14"),
        (pl.DataFrame({"wave": [1, 2], "total": 1}), {"by": "wave"}, calib.InputError, "no total for group wave=3"),
        (SHARES, {"trim": (2, 5)}, calib.InputError, "include 1"),
        (SHARES, {"missing": "keep"}, calib.InputError, "'ignore'"),
    ],
)
def test_bad_requests(call, poll, margins, options, error, cause):
    with pytest.raises(error, match=cause):
        call(poll, "rake_weights", margins, kind="shares", **options)


FITTED = [
    {},
    {"by": "wave", "trim": (0.4, 3.2)},
    {"by": "wave", "weight": "design_weight"},
    {"weight": "design_weight", "bounds": (0.45, 2.8), "alias": "design_weight"},
    {"by": "wave", "weight": "design_weight", "trim": (0.3, 3)},
]


@pytest.mark.parametrize("options", FITTED)
def test_a_fit_describes_and_repeats_the_weights(call, poll, options, tmp_path):
    poll = poll.with_columns(poll["design_weight"].scatter(0, 0))
    poll.calib.fit_weights(SHARES, kind="shares", **options).write_parquet(tmp_path / "fit.parquet")
    fit = calib.read_fit(tmp_path / "fit.parquet")
    weighted = poll.calib.rake_weights(SHARES, kind="shares", **options)
    assert_frame_equal(call(poll, "apply", fit), weighted)

    w = pl.col(options.get("alias", "calibrated_weight"))
    effective = w.sum() ** 2 / (w**2).sum()
    expected = (
        weighted.filter(w > 0)
        .group_by(key=options.get("by", 0 * pl.col("wave")))
        .agg(
            n=pl.len(),
            effective_n=effective,
            design_effect=pl.len() / effective,
            min_weight=w.min(),
            max_weight=w.max(),
        )
    )
    assert fit.diagnostics[:, -5:].to_numpy() == approx(expected.sort("key").drop("key").to_numpy())

    balance = fit.shares(pooled=True)
    before = shares(poll.with_columns(one=1), "age", pl.col(options.get("weight", "one")))
    assert dict(balance.filter(margin="age")["level", "before"].rows()) == approx(before)
    assert balance["target"].to_list() == approx([0.3, 0.5, 0.2, 0.35, 0.65])
    assert_series_equal(balance["after"], balance["target"], check_names=False)
    assert "education: degree" in fit.plot().to_json()


def test_a_stored_fit_serves_new_combinations_but_not_new_levels(call):
    seen = pl.DataFrame({"a": [0, 0, 1], "b": [0, 1, 0]})
    fit = seen.calib.fit_weights({"a": {0: 3, 1: 3}, "b": {0: 4, 1: 2}})
    new = pl.DataFrame({"a": [1, 2], "b": [1, 0]})
    assert call(new, "apply", fit, unmatched="keep")["calibrated_weight"].to_list() == approx([6, 1])
    with pytest.raises(calib.InputError, match="must be in the fit"):
        call(new, "apply", fit)


def test_partitions(poll, tmp_path):
    options = {"by": "wave", "weight": "design_weight", "kind": "shares", "trim": (0.3, 3)}
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions(poll.iter_slices(400), executor=executor)
        parts.calib.rake_weights(SHARES, **options).sink_parquet(tmp_path / "out")
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), poll.calib.rake_weights(SHARES, **options))
