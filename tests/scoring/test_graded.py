import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy.special import expit, logit

import polars_calib as calib

EVERYWHERE = pl.DataFrame({"p": expit(np.linspace(-20, 20, 400_001)), "y": 0})


def test_the_buckets_tile_the_interval_and_are_narrow_in_log_odds(call):
    buckets = call(EVERYWHERE, "buckets", "p", "y")
    lower, upper = buckets["lower"].to_numpy(), buckets["upper"].to_numpy()
    assert (lower[0], upper[-1]) == (0, 1) and (lower[1:] == upper[:-1]).all()
    assert upper[0] <= 1e-7 and lower[-1] >= 1 - 1e-7
    assert (logit(upper[1:-1]) - logit(lower[1:-1])).max() < 0.25
    assert set(call(EVERYWHERE, "buckets", "p", "y", buckets=calib.Nearest(0.01))["lower"]) <= set(lower)
    assert buckets["n"].to_list() == np.histogram(EVERYWHERE["p"], [*lower, 1])[0].tolist()


@given(st.floats(0, 1) | st.sampled_from([-0.0, 5e-324, 0.03125, 0.96875, 0.005, 0.995, 1 - 2**-53]))
def test_a_forecast_lies_within_its_bucket(p):
    lower, upper = pl.DataFrame({"p": [p], "y": [1]}).calib.buckets("p", "y")["lower", "upper"].row(0)
    assert lower <= p * (1 + 2e-12) and (p < upper or upper == 1)


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_on_the_grid_it_equals_nearest(call, forecasters, dtype):
    rows = forecasters.cast({"overconfident": dtype})
    found, nearest = (call(rows, "score", "overconfident", "won", **o) for o in ({}, {"buckets": calib.Nearest(0.01)}))
    assert_frame_equal(found, nearest, rel_tol=1e-12)


@pytest.mark.parametrize("side", [1, -1])
def test_the_default_tells_a_rare_forecast_from_its_shuffle(call, side):
    rng = np.random.default_rng(0)
    p = expit(side * np.linspace(-12, -5.5, 500))
    counts = pl.DataFrame({"true": p, "shuffled": rng.permutation(p), "x": rng.binomial(10**7, p), "count": 10**7})
    true, shuffled = call(counts, "score", ["true", "shuffled"], "x", trials="count").to_dicts()
    assert shuffled["ece"] > 100 * true["ece"] and shuffled["calibration"] > 1000 * true["calibration"]
