import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy.optimize import linprog, minimize

import polars_calib as calib

MARGINS = {"sex": {"f": 520, "m": 480}, "age": {1: 200, 2: 300, 3: 500}}


@pytest.fixture
def poll():
    rng = np.random.default_rng(5)
    return pl.DataFrame(
        {"sex": rng.choice(["f", "m"], 60, p=[0.4, 0.6]), "age": rng.integers(1, 4, 60), "w": rng.uniform(10, 24, 60)}
    )


def totals(frame, key):
    return dict(frame.group_by(key).agg(pl.col("calibrated_weight").sum()).rows())


def test_poststratification_scales_the_design_weights(call, poll):
    found = call(poll, "poststratify", {"sex": {"m": 480, "x": 0, "f": 520}}, weight="w")
    expected = pl.col("w") / pl.col("w").sum().over("sex") * pl.col("sex").replace_strict(MARGINS["sex"])
    assert_frame_equal(found, poll.with_columns(calibrated_weight=expected))


def test_raking_agrees_with_alternating_scaling(call, poll, tiny_memory):
    expected = poll.with_columns(calibrated_weight="w")
    for key, levels in [*MARGINS.items()] * 60:
        expected = expected.with_columns(
            pl.col("calibrated_weight")
            / pl.col("calibrated_weight").sum().over(key)
            * pl.col(key).replace_strict(levels)
        )
    assert_frame_equal(call(poll, "rake_weights", MARGINS, weight="w"), expected, rel_tol=1e-8)


def test_bounds_give_the_closest_weights_within_them(call, poll):
    free, found = (
        call(poll, "rake_weights", MARGINS, weight="w", bounds=bounds)["calibrated_weight"] / poll["w"]
        for bounds in (None, (0.5, 1.7))
    )
    assert free.max() > 1.7 and found.max() == approx(1.7)
    w = poll["w"].to_numpy()
    rows = [
        (poll[key] == level).to_numpy() * w / total
        for key, levels in MARGINS.items()
        for level, total in levels.items()
    ][1:]
    closest = minimize(
        lambda r: w @ (r * np.log(r) - r) / 1000,
        np.ones(60),
        jac=lambda r: w * np.log(r) / 1000,
        bounds=[(0.5, 1.7)] * 60,
        constraints={"type": "eq", "fun": lambda r: rows @ r - 1},
        method="SLSQP",
        options={"ftol": 1e-15, "maxiter": 999},
    )
    assert found.to_numpy() == approx(closest.x, abs=1e-4)


def test_joint_margins_null_levels_and_zero_totals(call):
    frame = {"a": ["x", "x", None, None], "b": [1, 2, 1, 2], "c": [True, False, False, True]}
    joint = pl.DataFrame({"b": [2, 1, 2, 1], "a": [None, None, "x", "x"], "total": [4, 0, 2, 1]})
    assert call(frame, "rake_weights", [joint, {"c": {True: 5, False: 2}}])["calibrated_weight"].to_list() == approx(
        [1, 2, 0, 4]
    )


def test_totals_that_differ_by_rounding_follow_the_first_margin(call, poll):
    found = call(poll, "rake_weights", MARGINS | {"age": {1: 200, 2: 300, 3: 501}})
    assert totals(found, "sex") == approx(MARGINS["sex"]) and totals(found, "age")[3] == approx(501 * 1000 / 1001)


@pytest.mark.parametrize(
    "margins, options, error, message",
    [
        ({"age": {1: 200, 2: 300, 3: 600}}, {}, calib.InputError, "1000.*1100"),
        ({"age": {1: 200, 2: 300, 3: 510}}, {}, calib.InputError, "1000.*1010"),
        ({"age": {1: 500, 2: 500}}, {}, calib.InputError, "no total for group age=3"),
        ({"age": {1: 200, 2: 300, 3: 400, 4: 100}}, {}, calib.InfeasibleError, "age=4"),
        ({"age": {"1": 200, "2": 300, "3": 500}}, {}, calib.InputError, "leading zeros"),
        ({"age": {1: np.nan, 2: 300, 3: 500}}, {}, calib.InputError, "finite"),
        ({}, {"weight": "w", "bounds": (0.95, 1.05)}, calib.InfeasibleError, "bounds"),
        ({}, {"bounds": (2, 1)}, calib.InputError, "bounds"),
        ({}, {"alias": "w"}, calib.InputError, "already has"),
    ],
)
def test_bad_margins(call, poll, margins, options, error, message):
    with pytest.raises(error, match=message):
        call(poll, "rake_weights", MARGINS | margins, **options)


def test_one_nan_weight_does_not_spread(call, poll):
    with pytest.raises(calib.InputError, match=r"'w'.*1 row"):
        call(poll.with_columns(poll["w"].scatter(3, np.nan)), "rake_weights", MARGINS, weight="w")


def test_empty_frames(call, poll):
    assert call(poll.clear(), "poststratify", {"sex": {"f": 0}}).is_empty()
    with pytest.raises(calib.InfeasibleError, match="No row"):
        call(poll.clear(), "rake_weights", MARGINS)


def test_random_problems_converge_or_raise(request):
    outcomes = set()
    for seed in range(request.config.getoption("--problems")):
        rng = np.random.default_rng(seed)
        rows, bounds = rng.choice([3, 10, 80]), [None, (0.3, 3)][rng.integers(2)]
        w = 10 ** rng.uniform(-(span := rng.choice([0.5, 6])), span, rows)
        keys = {name: np.unique(rng.integers(0, rng.choice([2, 6]), rows), return_inverse=True)[1] for name in "abc"}
        witness = rng.random() < 0.6
        ratio = np.exp(rng.normal(0, rng.choice([0.3, 3]), rows)).clip(*(bounds or (0, None)))
        sums = {
            name: np.bincount(key, w * ratio * (1 if witness else rng.lognormal(0, 0.3, rows)))
            for name, key in keys.items()
        }
        sums = {name: values / values.sum() * (w @ ratio) for name, values in sums.items()}
        shares = np.concatenate([np.eye(key.max() + 1)[key].T * w / sums[name][:, None] for name, key in keys.items()])
        within = {"A_ub": np.concatenate([shares, -shares]), "b_ub": np.repeat([1 + 1e-5, -1 + 1e-5], len(shares))}
        unreachable = (
            not witness and span < 1 and linprog(np.zeros(rows), **within, bounds=bounds or (0, None)).status == 2
        )
        try:
            margins = {name: dict(enumerate(values)) for name, values in sums.items()}
            found = pl.DataFrame(keys | {"w": w}).calib.rake_weights(margins, weight="w", bounds=bounds)
        except calib.CalibError as error:
            assert not witness and (unreachable or span > 1), (seed, error)
            outcomes.add("raised")
        else:
            assert not unreachable, seed
            # Margins that differ by rounding follow the first, so only a witness pins all of them.
            for name in "abc" if witness else "a":
                assert np.bincount(keys[name], found["calibrated_weight"]) == approx(sums[name], rel=1e-9), seed
            outcomes.add("met")
    assert outcomes == {"raised", "met"}
