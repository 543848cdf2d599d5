import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib

STORED = Path(__file__).parent / "stored"
CLASSES = {name: name for name in ["white", "black", "other"]}
FITS = {
    "zero target": lambda c: c.fit_rake({"white": 0.7, "black": 0, "other": 0.3}, by="county", floor=0.01),
    "margins": lambda c: c.fit_rake(
        [calib.Margin({"turnout": 0.5}, by="county"), calib.Margin({"turnout": 0.5}, by=["age", "voted"])]
    ),
    "isotonic": lambda c: c.fit_recalibration("turnout", "voted", method="isotonic", by="age"),
    "beta": lambda c: c.fit_recalibration("turnout", "voted", method="beta"),
    "temperature": lambda c: c.fit_recalibration(CLASSES, "race", method="temperature", by="county"),
}


@pytest.mark.parametrize("name", FITS)
def test_a_stored_fit_is_whole(call, voters, tmp_path, name):
    fit = FITS[name](voters.cast({"age": pl.Categorical}).calib)
    fit.write_parquet(path := tmp_path / "fit.parquet")
    stored = calib.read_fit(path)
    assert_frame_equal(pl.read_parquet(path), fit.table)
    assert_frame_equal(stored.diagnostics, fit.diagnostics)
    assert_frame_equal(call(voters, "apply", stored), voters.calib.apply(fit), check_exact=True)


def test_applying_a_fit_is_raking(call, voters):
    margins = [calib.Margin({"white": 0.5}, by="county"), calib.Margin({"white": 0.5}, by="age")]
    fit = voters.calib.fit_rake(margins, classes=list(CLASSES))
    assert_frame_equal(call(voters, "apply", fit), voters.calib.rake(margins, classes=list(CLASSES)))
    new = voters.head(3).with_columns(county=pl.lit("new"), age=pl.lit("new"))
    assert call(new, "apply", fit, unmatched="keep").equals(new)


def test_rows_that_a_fit_rules_out_are_refused(call):
    with pytest.raises(calib.InfeasibleError, match="floor"):
        call({"p": [1.0]}, "apply", pl.DataFrame({"p": [0.5]}).calib.fit_rake({"p": 0}))


def test_damage_is_noticed_or_harmless(voters, tmp_path):
    fit = FITS["zero target"](voters.calib)
    fit.write_parquet(path := tmp_path / "fit.parquet")
    whole, rng, noticed = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(0, len(whole), 200):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            assert calib.read_fit(path).table.equals(fit.table)
        except calib.InputError:
            noticed += 1
    assert noticed > 50
    path.write_bytes(whole[:-20])
    with pytest.raises(calib.InputError, match="damaged"):
        calib.read_fit(path)


def test_newer_and_foreign_files_are_refused(voters, tmp_path):
    voters.write_parquet(path := tmp_path / "fit.parquet")
    with pytest.raises(calib.InputError, match="not a fit"):
        calib.read_fit(path)
    voters.write_parquet(path, metadata={"polars_calib": json.dumps({"format": 3})})
    with pytest.raises(calib.InputError, match="newer fit format 3"):
        calib.read_fit(path)


def test_the_footer_does_not_grow_with_the_groups(tmp_path):
    groups = 50_000
    rows = pl.DataFrame({"group": np.arange(groups), "p": np.random.default_rng(0).uniform(0.1, 0.9, groups)})
    fit = rows.calib.fit_rake({"p": 0.5}, by="group")
    path = tmp_path / "fit.parquet"
    fit.write_parquet(path)
    assert pq.read_metadata(path).serialized_size < 5000
    assert_frame_equal(pl.from_arrow(pq.read_table(path)), fit.table, check_exact=True)
    assert_frame_equal(calib.read_fit(path).diagnostics, fit.diagnostics, check_exact=True)


@pytest.mark.parametrize("method", ["rake", "isotonic"])
def test_the_samples_of_both_formats_hold_the_same_fit(voters, method):
    old = calib.read_fit(STORED / f"{method}_fit_format_1.parquet")
    new = calib.read_fit(STORED / f"{method}_fit_format_2.parquet")
    assert_frame_equal(new.table, old.table, check_exact=True)
    assert_frame_equal(new.diagnostics, old.diagnostics, check_exact=True)
    assert_frame_equal(voters.calib.apply(new), voters.calib.apply(old), check_exact=True)


def test_a_folder_is_no_fit(tmp_path):
    with pytest.raises(calib.InputError, match="is a folder"):
        calib.read_fit(tmp_path)
