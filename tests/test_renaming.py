import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.storage.fits import changed_names

CLASSES = ["white", "black", "other"]
NAMES = {"white": "black", "black": "white", "county": "status", "age": "^a.*$", "voted": "w", "v": "proba"}


def by_label(name):
    return {label: name(label) for label in CLASSES}


FITS = {
    "rake": lambda rows, name: rows.calib.fit_rake(
        {name("white"): 0.5}, classes=list(map(name, CLASSES)), by=name("county"), keep_order=name("black")
    ),
    "margins": lambda rows, name: rows.calib.fit_rake(
        [calib.Margin({name("white"): 0.5}, by=name(key)) for key in ("county", "age")]
    ),
    "isotonic": lambda rows, name: rows.calib.fit_recalibration(
        name("white"), name("voted"), method="isotonic", by=name("age")
    ),
    "vector scaling": lambda rows, name: rows.calib.fit_recalibration(
        by_label(name), "race", method="vector", by=name("county"), pool=True
    ),
    "Vector": lambda rows, name: rows.calib.fit_recalibration(name("v"), "race", method="vector"),
    "Vector rake": lambda rows, name: rows.calib.fit_rake({"black": 0.3}, classes=name("v"), by=name("county")),
    "weights": lambda rows, name: rows.calib.fit_weights(
        calib.Margin({0: 0.5, 1: 0.5}, by=name("voted")),
        by=name("county"),
        kind="shares",
        weight=name("white"),
        alias=name("white"),
    ),
}


@pytest.mark.parametrize("kind", FITS)
def test_renaming_a_fit_is_fitting_renamed_rows(voters, kind):
    rows = voters.with_columns(pl.col("voted").cast(pl.Int64), v=pl.struct(CLASSES))
    fit = FITS[kind](rows, str)
    rows = rows.rename(NAMES)
    expected = FITS[kind](rows, lambda name: NAMES.get(name, name))
    stored = io.BytesIO()
    fit.rename({name: NAMES[name] for name in [*changed_names(fit), *fit.by] if name in NAMES}).write_parquet(stored)
    found = calib.read_fit(io.BytesIO(stored.getvalue()))
    assert (found.columns, found.margins, found.options) == (expected.columns, expected.margins, expected.options)
    assert_frame_equal(found.table, expected.table)
    assert_frame_equal(found.diagnostics, expected.diagnostics)
    assert_frame_equal(rows.calib.apply(found), rows.calib.apply(expected))
    assert found.plot().to_dict()
    if fit.method in ("rake", "weights"):
        assert_frame_equal(found.shares(), expected.shares())


@pytest.mark.parametrize(
    "mapping, message",
    [
        ({"whit": "a"}, "Did you mean 'white'"),
        ({"white": "county"}, "two columns"),
        ({"county": "white_before"}, "two columns"),
        ({"county": "rows"}, "two columns"),
        ({"county": 1}, "mapping"),
    ],
)
def test_bad_names(voters, mapping, message):
    with pytest.raises(calib.InputError, match=message):
        voters.calib.fit_rake({"white": 0.5}, by="county").rename(mapping)


def test_computed_columns(voters):
    fit = voters.calib.fit_rake({"white": 0.5}, by=(pl.col("white") > 0.5).alias("most"))
    assert_frame_equal(voters.calib.apply(fit.rename({"most": "majority"})), voters.calib.apply(fit))
    with pytest.raises(calib.InputError, match="expression"):
        fit.rename({"white": "w"})


def test_file_objects_must_be_binary_and_hold_a_fit(voters):
    with pytest.raises(calib.InputError, match="binary"):
        calib.read_fit(io.StringIO())
    with pytest.raises(calib.InputError, match="binary"):
        voters.calib.fit_rake({"white": 0.5}).write_parquet(io.StringIO())
    with pytest.raises(calib.InputError, match="file object is damaged"):
        calib.read_fit(io.BytesIO(b"no"))
