import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.raking import wide

NAMES = [f"c{place}" for place in range(wide.MOST_PLANNED_CLASSES + 2)]


@pytest.fixture
def rows():
    m = np.random.default_rng(0).dirichlet(np.ones(len(NAMES)), 600)
    return pl.DataFrame(m, schema=NAMES, orient="row").with_columns(g=np.arange(600) % 3)


@pytest.mark.parametrize(
    "options",
    [{}, {"by": "g", "suffix": "_new"}, {"floor": 0.001}, {"classes": NAMES}, {"by": "g", "unmatched": "keep"}],
)
def test_the_kernel_agrees_with_the_expressions(call, rows, options, monkeypatch):
    shares = np.random.default_rng(1).dirichlet(np.full(len(NAMES), 8))
    targets = pl.DataFrame(shares[None], schema=NAMES, orient="row")[NAMES[:5] if "classes" in options else NAMES]
    if "unmatched" in options:
        targets = targets.with_columns(g=1)
    found = call(rows, "rake", targets, **options)
    monkeypatch.setattr(wide, "MOST_PLANNED_CLASSES", 10_000)
    assert_frame_equal(found, call(rows, "rake", targets, **options), rel_tol=1e-9)


def test_a_filter_reaches_the_scan_but_hides_no_bad_row(rows, tmp_path):
    fit = rows.calib.fit_rake(dict.fromkeys(NAMES, 1 / len(NAMES)))
    rows.with_columns(c7=pl.when(pl.col("g") == 2).then(float("nan")).otherwise("c7")).write_parquet(tmp_path / "f")
    applied = pl.scan_parquet(tmp_path / "f").calib.apply(fit, suffix="_new")
    assert applied.filter(g=1).collect().height == 200
    with pytest.raises(calib.InputError, match="'c7' must hold probabilities from 0 to 1, but 200 rows"):
        applied.filter(pl.col("c7") < 1).collect()
