import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import optimize, special

import polars_calib as calib

CLASSES = ["white", "black", "other"]
SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}
both_forms = pytest.mark.parametrize("keep", ["black", True])


def flips(raked, names, by=None):
    return raked.calib.rank_flips(names, [f"{name}_new" for name in names], by=by)["flipped"].sum()


def shifted_by_search(p, weight, share):
    def shifted(shift):
        return special.expit(special.logit(p) + shift)

    return shifted(optimize.brentq(lambda shift: np.average(shifted(shift), weights=weight) - share, -30, 30))


def test_one_class_is_a_logit_shift_and_then_another(call, dirichlet):
    weight = np.random.default_rng(0).lognormal(size=dirichlet.height)
    white, _, other = dirichlet[CLASSES].to_numpy().T
    black = shifted_by_search(dirichlet["black"].to_numpy(), weight, 0.2)
    white = (1 - black) * shifted_by_search(white / (white + other), weight * (1 - black), 0.5)
    found = call(dirichlet.with_columns(w=weight), "rake", SHARES, weight="w", keep_order="black")
    assert found[CLASSES].to_numpy() == approx(np.column_stack([white, black, 1 - white - black]), abs=1e-8)


def test_all_classes_take_the_steepest_line_that_a_linear_programme_allows(call, voters):
    m, target = voters[CLASSES].to_numpy(), np.array([0.5, 0.3, 0.2])
    centred = m - m.mean(axis=0)
    limits = np.broadcast_to(target, m.shape).ravel()
    slope = optimize.linprog([-1], A_ub=-centred.reshape(-1, 1), b_ub=limits, bounds=(0, 1)).x[0]
    found = call(voters, "rake", dict(zip(CLASSES, target, strict=True)), keep_order=True)
    assert 0 < slope < 1
    assert found[CLASSES].to_numpy() == approx(target + slope * centred, abs=1e-9)


@given(
    seed=st.integers(0, 10**6),
    classes=st.integers(2, 6),
    sharpness=st.sampled_from([0.05, 1, 20]),
    keep=st.sampled_from(["c0", "c1", True]),
    targeted=st.integers(1, 6),
    lazy=st.booleans(),
)
def test_targets_are_met_and_rows_sum_to_one_and_no_rank_flips(seed, classes, sharpness, keep, targeted, lazy):
    rng, names = np.random.default_rng(seed), [f"c{place}" for place in range(classes)]
    m = rng.dirichlet(np.full(classes, sharpness), 120).clip(1e-12)
    rows = pl.DataFrame(m / m.sum(axis=1, keepdims=True), schema=names, orient="row")
    rows = rows.with_columns(g=np.arange(120) % 3, w=rng.integers(0, 4, 120))
    targets = pl.DataFrame(rng.dirichlet(np.full(classes, 3), 3), schema=names, orient="row")[names[:targeted]]
    options = {"by": "g", "weight": "w", "classes": names, "keep_order": keep, "suffix": "_new"}
    raked = (rows.lazy() if lazy else rows).calib.rake(targets.with_row_index("g"), **options).lazy().collect()

    results = raked.select("^.*_new$").to_numpy()
    assert results.sum(axis=1) == approx(1, abs=1e-12)
    assert ((results >= 0) & (results <= 1)).all()
    means = raked.group_by("g").agg(pl.col("^.*_new$").dot("w") / pl.sum("w")).sort("g").drop("g").to_numpy()
    assert means[:, : targets.width] == approx(targets.to_numpy(), rel=1e-9)
    assert flips(raked, names if keep is True else [keep], by="g") == 0


@both_forms
@pytest.mark.parametrize("rounded", [pl.col(CLASSES).round(2), pl.col(CLASSES).cast(pl.Float32)])
def test_rows_that_miss_one_by_rounding_keep_their_order(call, dirichlet, keep, rounded):
    raked = call(dirichlet.with_columns(rounded), "rake", SHARES, keep_order=keep, suffix="_new")
    assert flips(raked, CLASSES if keep is True else [keep]) == 0
    assert raked.select("^.*_new$").mean().row(0) == approx(list(SHARES.values()))


def test_a_row_rounded_to_no_other_class_still_sums_to_one(call):
    rows = {"a": [0.99, 1.0, 0.5, 0.2], "b": [0.0, 0.0, 0.2, 0.4], "c": [0.0, 0.0, 0.3, 0.4]}
    found = call(rows, "rake", {"a": 0.5, "b": 0.3, "c": 0.2}, keep_order="a")
    assert found.sum_horizontal().to_list() == approx([1] * 4)
    assert found.mean().row(0) == approx((0.5, 0.3, 0.2))
    assert found.row(1) == (1, 0, 0)


@both_forms
@pytest.mark.parametrize("shares", [(0.6, 0, 0.4), (0, 1, 0), (0, 0.3, 0.7), (1e-7, 1 - 3e-7, 2e-7)])
def test_targets_at_the_edge(call, dirichlet, keep, shares):
    found = call(dirichlet.head(300), "rake", dict(zip(CLASSES, shares, strict=True)), keep_order=keep)
    assert found[CLASSES].mean().row(0) == approx(shares, rel=1e-8, abs=1e-13)


def test_zeros_stay_under_one_class_but_not_under_all(call):
    rows, targets = {"a": [0.5, 0.6], "b": [0.0, 0.2], "c": [0.5, 0.2]}, {"a": 0.2, "b": 0.6, "c": 0.2}
    assert call(rows, "rake", targets, keep_order=True)["b"].to_list() == approx([0.5, 0.7])
    with pytest.raises(calib.InfeasibleError, match="floor"):
        call(rows, "rake", targets, keep_order="a")
    assert call(rows, "rake", targets, keep_order="a", floor=1e-4).mean().row(0) == approx((0.2, 0.6, 0.2))


def test_one_column(call):
    rows = {"p": [0.2, 0.5]}
    assert call(rows, "rake", {"p": 0.65}, keep_order="p")["p"].to_list() == approx([0.5, 0.8])
    assert call(rows, "rake", {"p": 0.9}, keep_order=True)["p"].to_list() == approx([0.8, 1])


@both_forms
def test_stored_and_streamed_rakes_agree(call, voters, county_totals, tmp_path, tiny_memory, keep):
    options = {"by": "county", "kind": "ratios", "keep_order": keep}
    voters.calib.fit_rake(county_totals, **options).write_parquet(tmp_path / "fit.parquet")
    applied = call(voters, "apply", calib.read_fit(tmp_path / "fit.parquet"))
    assert_frame_equal(applied, call(voters, "rake", county_totals, **options), rel_tol=1e-7)


def test_a_row_beyond_the_fitted_range_is_cut_off_and_rescaled(call):
    seen = pl.DataFrame({"a": [0.3, 0.5], "b": [0.4, 0.2], "c": [0.3, 0.3]})
    fit = seen.calib.fit_rake({"a": 0.1, "b": 0.6, "c": 0.3}, keep_order=True)
    assert fit.table.row(0) == approx((-0.3, 0.3, 0, 1))
    assert call({"a": [0.0], "b": [1.0], "c": [0.0]}, "apply", fit).row(0) == approx((0, 1, 0))
    assert call({"a": [0.1], "b": [0.3], "c": [0.6]}, "apply", fit).row(0) == approx((0, 0.5, 0.5))


@pytest.mark.parametrize(
    "targets, options, cause",
    [
        (SHARES, {"keep_order": "age"}, "one of the classes"),
        (SHARES, {"keep_order": ["white"]}, "name of one class"),
        (SHARES, {"keep_order": "white", "steps": 3}, "`steps`"),
        (SHARES, {"keep_order": True, "floor": 0.01}, "`floor`"),
        ([calib.Margin(SHARES, by="age"), calib.Margin(SHARES, by="county")], {"keep_order": True}, "several margins"),
    ],
)
def test_what_it_cannot_be_combined_with(call, voters, targets, options, cause):
    with pytest.raises(calib.InputError, match=cause):
        call(voters, "rake", targets, **options)
