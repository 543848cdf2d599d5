import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import optimize, special

import polars_calib as calib


def classifier(seed, rows, groups=1):
    rng = np.random.default_rng(seed)
    z = rng.normal(0, 1.5, (rows, 3))
    p = special.softmax(z * [2, 1.5, 2] + [1, 0, 0], axis=1)
    columns = {"p": p, "y": (z + rng.gumbel(size=z.shape)).argmax(axis=1), "w": rng.integers(1, 4, rows)}
    return pl.DataFrame(columns | {"g": rng.integers(0, groups, rows)})


def test_vector_scaling_is_the_maximum_of_the_likelihood(call, tiny_memory):
    rows = classifier(0, 2000, groups=2)
    found = call(rows, "apply", rows.calib.fit_recalibration("p", "y", method="vector", by="g", weight="w"))
    for group in (0, 1):
        own = rows.filter(g=group)
        logs, y, w = np.log(own["p"].to_numpy()), own["y"].to_numpy(), own["w"].to_numpy()

        def curve(x, logs=logs):
            return special.log_softmax(logs * x[:3] + x[3:], axis=1)

        best = optimize.minimize(
            lambda x, y=y, w=w: -w @ curve(x)[np.arange(len(y)), y] / w.sum(), np.ones(6), tol=1e-8
        )
        assert found.filter(g=group)["p"].to_numpy() == approx(np.exp(curve(best.x)), abs=1e-4)


@pytest.mark.parametrize("outcome", [pl.col("p").arr.arg_max(), pl.col("y").clip(0, 1)])
def test_separable_and_absent_classes_are_smoothed(outcome):
    rows = classifier(1, 60).with_columns(y=outcome)
    fit = rows.calib.fit_recalibration("p", "y", method="vector")
    assert fit.diagnostics["smoothed"].item()
    assert np.median(rows.calib.apply(fit)["p"].arr.min()) > 1e-6


@pytest.mark.parametrize("method", ["isotonic", "logistic", "beta"])
@pytest.mark.parametrize("weight", [None, "w"])
def test_counts_fit_as_their_rows_do(forecasters, method, weight):
    rows = forecasters.with_columns(w=pl.col("season") - 2020.5, won=pl.col("won") | (pl.col("season") == 2024))
    counts = rows.group_by("season", "w", "calibrated").agg(pl.sum("won"), n=pl.len())
    counts = pl.concat([counts, counts[0].with_columns(pl.col("won", "n") * 0)])
    options = {"method": method, "by": "season", "weight": weight}
    found = counts.calib.fit_recalibration("calibrated", "won", trials="n", **options)
    expected = rows.calib.fit_recalibration("calibrated", "won", **options)
    assert_frame_equal(rows.calib.apply(found), rows.calib.apply(expected))
    assert_frame_equal(found.diagnostics, expected.diagnostics)


def test_a_floor_keeps_the_log_loss_finite(call, tmp_path):
    rows = pl.DataFrame({"p": [0.1, 0.4, 0.6, 0.9, None], "y": [0, 1, 0, 1, 1]})
    rows.calib.fit_recalibration("p", "y", method="isotonic", floor=0.01).write_parquet(tmp_path / "fit.parquet")
    assert call(rows, "apply", calib.read_fit(tmp_path / "fit.parquet"))["p"].to_list() == [0.01, 0.5, 0.5, 0.99, None]


def test_a_floor_for_several_classes_changes_only_the_rows_below_it(call):
    rows = classifier(2, 500)
    plain, floored = (
        call(rows, "apply", rows.calib.fit_recalibration("p", "y", method="temperature", floor=floor))["p"].to_numpy()
        for floor in (0, 0.05)
    )
    above = plain.min(axis=1) >= 0.05
    assert floored.min() == 0.05 and floored.sum(axis=1) == approx(1)
    assert above.any() and floored[above] == approx(plain[above])


def segments(seed, sizes, shifts):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(sizes)), sizes)
    z = rng.normal(0, 1.5, len(group))
    truth = special.expit(z + np.asarray(shifts)[group])
    return pl.DataFrame({"g": group, "p": special.expit(2 * z + 1), "truth": truth, "y": rng.random(len(z)) < truth})


def error(rows, fit):
    return rows.calib.apply(fit).select(((pl.col("p") - pl.col("truth")) ** 2).mean()).item()


@pytest.mark.parametrize("method", ["logistic", "beta"])
@pytest.mark.parametrize("spread", [0, 0.5, 2])
def test_pooling_learns_how_much_the_groups_differ(method, spread):
    rows = segments(0, [30] * 300, np.random.default_rng(1).normal(0, spread, 300))
    alone, pooled, overall = (
        error(rows, rows.calib.fit_recalibration("p", "y", method=method, **options))
        for options in ({"by": "g"}, {"by": "g", "pool": True}, {})
    )
    assert pooled < (0.9 * min(alone, overall) if spread else alone / 20)


@pytest.mark.parametrize("others", [[30] * 300, [3000] * 40])
def test_a_large_group_that_differs_keeps_its_curve(others):
    rows = segments(2, [8000, *others], [1] + [0] * len(others))
    alone, pooled = (
        rows.calib.fit_recalibration("p", "y", method="logistic", by="g", pool=pool) for pool in (False, True)
    )
    assert pooled.table.row(0) == approx(alone.table.row(0), abs=0.03)


@pytest.mark.parametrize("method", ["temperature", "vector"])
def test_a_new_group_gets_the_overall_curve(call, method, tmp_path):
    past, today = classifier(3, 3000, groups=100), classifier(4, 3000, groups=120)
    past.calib.fit_recalibration("p", "y", method=method, by="g", pool=True).write_parquet(tmp_path / "fit.parquet")
    pooled = call(today, "apply", calib.read_fit(tmp_path / "fit.parquet"))
    overall = today.calib.apply(past.calib.fit_recalibration("p", "y", method=method))
    is_new = pl.col("g") >= 100
    assert pooled.filter(is_new)["p"].to_numpy() == approx(overall.filter(is_new)["p"].to_numpy(), abs=1e-7)
    losses = [each.calib.score("p", "y", rule="log")["log_loss"].item() for each in (pooled, overall)]
    assert losses[0] < 1.01 * losses[1]


@pytest.mark.parametrize("key, warned", [(1, False), (999, True)])
def test_a_pooled_fit_says_when_it_meets_a_new_group(call, caplog, key, warned):
    rows = segments(5, [30] * 5, [0] * 5)
    fit = rows.calib.fit_recalibration("p", "y", method="logistic", by="g", pool=True)
    call({"g": [0, key], "p": [0.2, 0.4]}, "apply", fit)
    assert ("Given the overall curve" in caplog.text) == warned


def test_the_unit_of_the_weights_does_not_change_the_pooling():
    rows = segments(5, [30] * 50, np.linspace(-1, 1, 50))
    tables = [
        rows.calib.fit_recalibration("p", "y", method="logistic", by="g", pool=True, weight=weight).table
        for weight in (None, pl.lit(1000.0))
    ]
    assert_frame_equal(*tables, abs_tol=1e-5)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"method": "isotonic", "pool": True}, "isotonic"),
        ({"method": "beta", "floor": 0.6}, "floor"),
        ({"method": "vector"}, "multiclass"),
    ],
)
def test_bad_options(games, options, cause):
    with pytest.raises(calib.InputError, match=cause):
        games.calib.fit_recalibration("p", "y", **options)


def test_a_slope_that_all_rows_lack_is_free_for_a_group():
    rng = np.random.default_rng(0)
    p, calibrated = rng.uniform(0.02, 0.98, 25_000), np.arange(25_000) < 5000
    rows = pl.DataFrame({"p": p, "y": rng.random(25_000) < np.where(calibrated, p, 0.7 - 0.4 * p), "g": calibrated})
    table = rows.calib.fit_recalibration("p", "y", method="beta", by="g", pool=True).table
    assert table.filter("g")["a", "b"].row(0) == approx((1, 1), abs=0.2)


def test_groups_still_differ_if_a_class_never_happened():
    sharp, plain = classifier(5, 4000), classifier(6, 4000)
    logits = np.concatenate([3 * np.log(sharp["p"].to_numpy()), np.log(plain["p"].to_numpy())])
    rows = pl.DataFrame({"z": np.column_stack([logits, np.full(8000, -9)]), "y": pl.concat([sharp["y"], plain["y"]])})
    fit = rows.with_columns(g=np.arange(8000) // 4000).calib.fit_recalibration(
        calib.Vector("z", logits=True), "y", method="vector", by="g", pool=True
    )
    assert fit.table["z[0]_temperature"].to_list() == approx([6, 2], rel=0.15)


@pytest.mark.parametrize("size", [1e-4, 1e6])
def test_vector_scaling_of_logits_of_any_size(size):
    rows = classifier(7, 2000).with_columns(z=pl.col("p").arr.eval(pl.element().log() * size))
    fixed = rows.calib.apply(rows.calib.fit_recalibration(calib.Vector("z", logits=True), "y", method="vector"))
    by_temperature = rows.calib.apply(rows.calib.fit_recalibration("p", "y", method="temperature"))
    assert fixed.calib.score("z", "y")["brier"].item() < by_temperature.calib.score("p", "y")["brier"].item()


def test_many_classes_with_few_rows_do_no_harm():
    rng = np.random.default_rng(8)
    z = rng.normal(0, 1.5, (2300, 100))
    rows = pl.DataFrame({"p": special.softmax(1.5 * z, axis=1), "y": (z + rng.gumbel(size=z.shape)).argmax(axis=1)})
    fixed = rows[300:].calib.apply(rows[:300].calib.fit_recalibration("p", "y", method="vector"))
    losses = [each.calib.score("p", "y", rule="log")["log_loss"].item() for each in (fixed, rows[300:])]
    assert losses[0] < losses[1]
