from decimal import ROUND_FLOOR, ROUND_HALF_UP, Decimal

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn.calibration import calibration_curve

import polars_calib as calib

WRITTEN = [Decimal(k) / 1000 for k in range(1000)]


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Decimal(5, 3)])
@pytest.mark.parametrize(
    "scheme, rounding",
    [
        (calib.Nearest(0.01), ROUND_HALF_UP),
        (calib.Uniform(100), ROUND_FLOOR),
        (calib.Edges([k / 100 for k in range(101)]), ROUND_FLOOR),
    ],
)
def test_forecasts_land_where_their_decimals_would(dtype, scheme, rounding):
    found = pl.DataFrame({"p": map(str, WRITTEN)}).cast(dtype).select(pl.col("p").calib.bucket(scheme))
    assert found["p"].to_list() == [float(p.quantize(Decimal("0.01"), rounding)) for p in WRITTEN]


@pytest.mark.parametrize("scheme", [calib.Exact(), calib.Isotonic(), calib.Quantile(2), calib.Uniform(10)], ids=repr)
@pytest.mark.parametrize("pair", [[0.3, 0.1 + 0.2], [1 - 0.9, 0.1], [0.7 + 0.2 + 0.1, 1.0], [0.0, -0.0]])
def test_float_noise_does_not_split_ties(call, scheme, pair):
    assert call({"p": pair, "y": [0, 1]}, "buckets", "p", "y", buckets=scheme).height == 1


def test_exact_keeps_tiny_forecasts_apart_and_reports_float32_as_written(call):
    assert call({"p": [1e-20, 2e-20], "y": [0, 0]}, "buckets", "p", "y", buckets=calib.Exact()).height == 2
    single = {"p": pl.Series([0.7], dtype=pl.Float32), "y": [1]}
    assert call(single, "buckets", "p", "y", buckets=calib.Exact())["lower"].item() == 0.7


@pytest.mark.parametrize("scheme, strategy", [(calib.Uniform(10), "uniform"), (calib.Quantile(10), "quantile")])
def test_curves_agree_with_scikit_learn(call, games, scheme, strategy):
    observed, forecast = calibration_curve(games["y"], games["p"], n_bins=10, strategy=strategy)
    found = call(games, "buckets", "p", "y", buckets=scheme)
    assert found["observed"].to_numpy() == approx(observed)
    assert found["mean_forecast"].to_numpy() == approx(forecast)


def test_quantiles_are_cut_within_each_group_and_keep_ties(call):
    frame = {"g": [1] * 4 + [2] * 6, "p": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.6, 0.6, 0.6, 0.9], "y": [True] * 10}
    assert call(frame, "buckets", "p", "y", by="g", buckets=calib.Quantile(2))["n"].to_list() == [2, 2, 1, 5]


@pytest.mark.parametrize(
    "scheme", [calib.LogOdds(), calib.Nearest(0.3), calib.Nearest(1e-6), calib.Uniform(3)], ids=repr
)
def test_buckets_hold_their_forecasts(call, scheme):
    p = np.array([0, 5e-324, 1e-30, 1e-4, 0.5, 0.999, 1 - 1e-15, 1])
    found = call({"p": p, "y": p > 0.4}, "buckets", "p", "y", buckets=scheme)
    assert found["n"].sum() == len(p)
    assert found.select(pl.col("mean_forecast").is_between("lower", "upper").all()).item()


def test_log_odds_steps_are_equal(call):
    found = call({"p": [1e-5, 1e-3, 0.7], "y": [0, 0, 1]}, "buckets", "p", "y", buckets=calib.LogOdds(0.5))
    lower, upper = (np.log(found[end] / (1 - found[end])) for end in ("lower", "upper"))
    assert (upper - lower).to_list() == approx([0.5] * 3)


@pytest.mark.parametrize(
    "scheme, value",
    [
        (calib.Nearest, 0),
        (calib.Uniform, 2.5),
        (calib.Uniform, 10**12),
        (calib.Quantile, 0),
        (calib.LogOdds, "x"),
        (calib.Edges, [0.1, 1]),
        (calib.Edges, [0, 0.5, 0.5, 1]),
    ],
)
def test_bad_settings_are_refused(scheme, value):
    with pytest.raises(calib.InputError):
        scheme(value)
