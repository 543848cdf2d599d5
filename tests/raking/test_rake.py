from decimal import Decimal

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}
CLASSES = list(SHARES)


def ipf(m, shares, weight=None, steps=3000):
    for _ in range(steps):
        m = m * shares / np.average(m, axis=0, weights=weight)
        m = m / m.sum(axis=1, keepdims=True)
    return m


@st.composite
def problems(draw):
    rng, classes = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(2, 5))
    frame = pl.DataFrame(rng.dirichlet(np.full(classes, 2), draw(st.integers(1, 40))), orient="row")
    targets = dict(zip(frame.columns, rng.dirichlet(np.full(classes, 2)), strict=True))
    return frame.with_columns(w=rng.uniform(0.1, 5, frame.height)), targets


@given(problem=problems())
def test_rows_sum_to_one_meet_the_targets_and_agree_with_ipf(call, problem):
    frame, targets = problem
    q, shares = call(frame, "rake", targets, weight="w").drop("w").to_numpy(), list(targets.values())
    assert q.sum(axis=1) == approx(1, abs=1e-14)
    assert np.average(q, axis=0, weights=frame["w"]) == approx(shares, rel=1e-9)
    assert q == approx(ipf(frame.drop("w").to_numpy(), shares, frame["w"].to_numpy(), 500), abs=1e-8)


@given(problem=problems())
def test_raking_twice_or_in_another_order_changes_nothing(call, problem):
    frame, targets = problem
    once = call(frame, "rake", targets, weight="w")
    assert_frame_equal(call(once, "rake", targets, weight="w"), once, rel_tol=1e-7)
    chunked = pl.concat(frame.reverse().iter_slices(3), rechunk=False)
    assert_frame_equal(call(chunked, "rake", dict(reversed(targets.items())), weight="w").reverse(), once, rel_tol=1e-7)


@given(p=st.lists(st.floats(1e-300, 0.999), min_size=1, max_size=30), target=st.floats(1e-6, 0.999))
def test_a_binary_shift_keeps_rank_order(p, target):
    p = np.sort(np.concatenate([p, np.nextafter(p, 1)]))
    q = pl.DataFrame({"p": p}).calib.rake({"p": target})["p"].to_numpy()
    assert (np.diff(q) >= 0).all() and q.mean() == approx(target, rel=1e-9)


@pytest.mark.parametrize("steps", [1, 3])
def test_steps_are_plain_ipf(call, dirichlet, steps):
    assert call(dirichlet, "rake", SHARES, steps=steps).to_numpy() == approx(
        ipf(dirichlet.to_numpy(), list(SHARES.values()), steps=steps), abs=1e-13
    )


@pytest.mark.parametrize("kind", ["ratios", "totals"])
def test_counties_meet_their_counts_and_nothing_else_changes(call, voters, county_totals, kind, tiny_memory):
    original = voters.clone()
    raked = call(
        voters,
        "rake",
        county_totals.reverse().select(reversed(county_totals.columns)),
        by="county",
        kind=kind,
        suffix="_r",
    )
    sums = raked.group_by("county").agg(pl.col(f"{name}_r").sum().alias(name) for name in CLASSES).sort("county")
    assert_frame_equal(sums, county_totals.cast({cs.integer(): pl.Float64}), rel_tol=1e-9)
    assert_frame_equal(raked[voters.columns], original, check_exact=True)
    assert_frame_equal(voters, original, check_exact=True)


def test_large_inputs_start_from_a_sample_and_still_meet_the_targets(call):
    p = np.random.default_rng(0).beta(1, 5, 300_000)
    assert call({"p": p}, "rake", {"p": 0.6})["p"].mean() == approx(0.6, rel=1e-9)
    # The only rows that make the target reachable are too few to be sampled.
    frame = {"p": np.where(np.arange(len(p)) == 5, 0.5, 0), "w": np.where(np.arange(len(p)) == 5, 1e6, 1)}
    assert np.average(call(frame, "rake", {"p": 0.6}, weight="w")["p"], weights=frame["w"]) == approx(0.6, rel=1e-9)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("classes", [20, 300])
def test_many_classes(call, classes, groups):
    rng = np.random.default_rng(classes)
    frame = pl.DataFrame(m := rng.dirichlet(np.full(classes, 0.2), 600), orient="row")
    shares = rng.dirichlet(np.full(classes, 5))
    by = {"by": "g"} if groups > 1 else {}
    found = call(
        frame.with_columns(g=np.arange(600) % groups), "rake", dict(zip(frame.columns, shares, strict=True)), **by
    )
    assert np.abs(found.drop("g").to_numpy()[::groups] - ipf(m[::groups], shares, steps=300)).max() < 1e-8


@pytest.mark.parametrize("p", [[5e-324, 1e-320], [1e-250, 1e-100, 0.5], [1e-12] * 9 + [1 - 1e-12], [0, 0.3, 1, 1e-9]])
@pytest.mark.parametrize("target", [0.26, 0.74])
def test_shifts_of_any_size(call, p, target):
    assert call({"p": np.array(p)}, "rake", {"p": target})["p"].mean() == approx(target, rel=1e-9)
    assert call({"p": np.array(p), "q": 1 - np.array(p)}, "rake", {"p": target, "q": 1 - target})["p"].mean() == approx(
        target, rel=1e-9
    )


def test_zeros(call):
    frame = {"a": [0.5, 0.0, 0.2], "b": [0.3, 0.6, 0.4], "c": [0.2, 0.4, 0.4]}
    found = call(frame, "rake", {"a": 0.6, "b": 0.4, "c": 0})
    assert found["c"].to_list() == [0] * 3 and found.row(1) == (0, 1, 0) and found["a"].mean() == approx(0.6)
    assert [call({"p": [0.2, 0.9]}, "rake", {"p": end})["p"].to_list() for end in (0, 1)] == [[0, 0], [1, 1]]
    assert call(frame, "rake", {"a": 2 / 3, "b": 1 / 6, "c": 1 / 6})["a"].to_list() == approx([1, 0, 1], abs=1e-8)


@pytest.mark.parametrize(
    "targets",
    [{"a": 0.7, "b": 0.2, "c": 0.1}, {"a": 2 / 3 + 1e-7, "b": 1 / 3 - 1e-7, "c": 0}, {"a": 1, "b": 0, "c": 0}],
)
def test_unreachable_targets_name_the_group_and_class(call, targets):
    frame = {
        "g": ["fine", *["stuck"] * 3],
        "a": [0.3, 0.5, 0.0, 0.2],
        "b": [0.3, 0.3, 0.6, 0.4],
        "c": [0.4, 0.2, 0.4, 0.4],
    }
    with pytest.raises(calib.InfeasibleError, match=r"In group g='stuck'.*'[ab]'.*floor"):
        call(frame, "rake", targets, by="g")
    assert call(frame, "rake", targets, by="g", floor=1e-6)[1:]["a"].mean() == approx(targets["a"])


@pytest.mark.parametrize("classes", [CLASSES, cs.float()])
def test_classes_without_a_target_keep_their_proportions(call, dirichlet, classes):
    found = call(dirichlet, "rake", {"other": 0.1}, classes=classes)
    assert found["other"].mean() == approx(0.1) and found.sum_horizontal().to_numpy() == approx(1)
    assert (found["white"] / found["black"]).to_numpy() == approx((dirichlet["white"] / dirichlet["black"]).to_numpy())


def test_draws_reuse_the_targets(call, voters, county_totals):
    draws = voters.with_columns(draw=pl.col("voter") % 3)
    found = call(draws, "rake", county_totals, by=["draw", "county"], kind="ratios")
    assert_frame_equal(
        found.filter(draw=1), draws.filter(draw=1).calib.rake(county_totals.lazy(), by="county", kind="ratios")
    )


def test_unmatched_weightless_and_null_groups(call):
    frame = pl.DataFrame(
        {"g": [None, "new", "idle"], "a": [0.33, 0.33, 0.33], "b": [0.665, 0.665, 0.665], "w": [1, 1, 0]}
    )
    targets = pl.DataFrame({"g": ["idle", None, "no rows"], "a": [0.5, 0.1, np.nan], "b": [0.5, 0.9, 7]})
    with pytest.raises(calib.InputError, match="no target for group g='new'"):
        call(frame, "rake", targets, by="g", weight="w")
    found = call(frame, "rake", targets, by="g", weight="w", unmatched="keep")
    assert found["a", "b"].row(0) == approx((0.1, 0.9)) and found[1:].equals(frame[1:])
    for unrelated in (targets.clear(), targets.tail(1).with_columns(a=0.5, b=0.5)):
        with pytest.raises(calib.InputError, match="No group at all"):
            call(frame, "rake", unrelated, by="g", unmatched="keep")


def test_empty_frames_and_other_number_types(call, voters, county_totals):
    assert call(voters.clear(), "rake", county_totals, by="county", kind="ratios").is_empty()
    assert call(voters.clear(), "rake", SHARES).is_empty()
    assert call({"p": [Decimal("0.2"), Decimal("0.5")]}, "rake", {"p": Decimal("0.65")})["p"].to_list() == approx(
        [0.5, 0.8]
    )
    assert call({"p": [1, 0]}, "rake", {"p": 0.5})["p"].to_list() == [1, 0]
    assert call(voters.cast({cs.float(): pl.Float32}), "rake", SHARES)["black"].mean() == approx(0.2, rel=1e-9)


def test_rounded_shares_are_accepted(call, dirichlet):
    assert call(dirichlet.select(pl.all().round(2)), "rake", dict.fromkeys(CLASSES, 0.33)).mean().row(0) == approx(
        [1 / 3] * 3
    )


@pytest.mark.parametrize(
    "targets, options, message",
    [
        ({"white": 40, "black": 20, "other": 40}, {}, "ratios"),
        ({"white": 4000, "black": 2000, "other": 3900}, {"kind": "totals"}, "9900 against a weight of 10000"),
        ({"white": 0.5, "black": 0.5}, {}, "sum to 1 in each row.*classes="),
        ({"white": 1.2}, {}, "at most 1"),
        ({"white": 3}, {"kind": "ratios"}, "two or more"),
        ({"white": float("nan")}, {}, "finite"),
        ({"whtie": 0.5}, {}, "Did you mean 'white'"),
        (pl.DataFrame({"white": [0.1, 0.2]}), {}, "no key column"),
        (SHARES, {"classes": ["white", "black"]}, "does not list"),
        (SHARES, {"kind": "share"}, "one of"),
        (SHARES, {"tol": 0}, "tol"),
    ],
)
def test_bad_targets(call, dirichlet, targets, options, message):
    with pytest.raises(calib.InputError, match=message):
        call(dirichlet, "rake", targets, **options)


def test_duplicate_targets_and_taken_names(call, voters, county_totals):
    with pytest.raises(calib.InputError, match="duplicate rows for group county='01001'"):
        call(voters, "rake", pl.concat([county_totals, county_totals[0]]), by="county", kind="ratios")
    with pytest.raises(calib.InputError, match="already has 'white_2'"):
        call(voters.with_columns(white_2=1), "rake", SHARES, suffix="_2")


def test_many_classes_that_need_products_with_the_hessian(call):
    """Nearly certain rows couple the classes, so the diagonal alone gains too little."""
    rng = np.random.default_rng(0)
    m = rng.dirichlet(np.full(30, 0.02), 200) + 1e-9
    m /= m.sum(axis=1, keepdims=True)
    weight = rng.uniform(0.5, 2, 200)
    expected = m * np.exp(rng.normal(0, 3, 30))
    expected /= expected.sum(axis=1, keepdims=True)
    frame = pl.DataFrame(m, orient="row")
    targets = dict(zip(frame.columns, np.average(expected, axis=0, weights=weight), strict=True))
    found = call(frame.with_columns(w=weight), "rake", targets, weight="w")
    np.testing.assert_allclose(found.drop("w"), expected, atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"floor": 0.05}, {"keep_order": "white"}, {"keep_order": True}])
def test_a_matrix_that_the_frame_shares_is_left_alone(call, options):
    matrix = np.asfortranarray(np.random.default_rng(0).dirichlet([3, 1, 2], 200))
    before = matrix.copy()
    frame = pl.DataFrame(matrix, schema=CLASSES, orient="row")
    assert np.shares_memory(frame.to_numpy(), matrix)
    raked = call(frame, "rake", SHARES, **options)
    assert raked.mean().row(0) == approx(tuple(SHARES.values()))
    np.testing.assert_array_equal(matrix, before)
