"""Where the squares of the weights leave the range of a float, a result is null or right."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

import polars_calib as calib

RANDOM = np.random.default_rng(0)
P = RANDOM.uniform(0.05, 0.95, 2000)
ROWS = pl.DataFrame({"p": P, "q": P**2, "y": RANDOM.random(2000) < P**1.5, "w": RANDOM.uniform(0.5, 1, 2000)})
ROWS = ROWS.with_columns(g=pl.int_range(pl.len()) % 50)
SCALES = [1e-162, 1e-161, 1e-145, 1e-100, 1e-72, 1e72, 1e100, 1e152, 1e153, 1e155, 1e269]


def require_null_or_unchanged(result_at):
    found = [result_at(pl.col("w") * scale) for scale in SCALES]
    known = [value for value in found if value is not None]
    assert len(known) >= 2
    assert known == approx([result_at("w")] * len(known), rel=1e-6)


@pytest.mark.parametrize("cluster", [[], "g"])
def test_a_comparisons_p_value(call, cluster):
    def p_value(weight):
        return call(ROWS, "compare", "q", "y", baseline="p", weight=weight, cluster=cluster)["p_value"].item()

    require_null_or_unchanged(p_value)


@pytest.mark.filterwarnings("error")
def test_the_effective_size_of_new_weights():
    def effective_n(weight):
        fit = ROWS.calib.fit_weights({"g": dict.fromkeys(range(50), 20)}, weight=weight)
        return fit.diagnostics["effective_n"][0]

    require_null_or_unchanged(effective_n)


def null_if_refused(result_at):
    def result(weight):
        try:
            return result_at(weight)
        except calib.InputError as error:
            assert "Rescale them" in str(error)
            return None

    return result


def test_the_interval_of_a_unanimous_share(call):
    def lower(weight):
        return call(ROWS.head(20).with_columns(y=True), "estimate", "y", weight=weight)["lower"].item()

    require_null_or_unchanged(null_if_refused(lower))


def test_a_segments_p_value(call):
    def p_value(weight):
        return call(ROWS, "segments", "p", "y", "g", weight=weight)["p_value"].log()[0]

    require_null_or_unchanged(null_if_refused(p_value))
