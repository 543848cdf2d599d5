import math
import os
import subprocess
import sys
from datetime import date

import pandera.errors
import pandera.polars as pa
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib

GOOD = {"p": 0.5, "y": 1.0, "w": 1.0}
BAD = [
    ("p", 55.0, "percentages"),
    ("p", 1.00001, "from 0 to 1"),
    ("p", math.nan, "null, not NaN"),
    ("p", -math.inf, "-inf"),
    ("y", 0.5, "ties"),
    ("y", 2.0, "positive="),
    ("y", math.nan, "0 or 1"),
    ("w", -1.0, "0 or more"),
    ("w", math.inf, "finite"),
    ("w", None, "None"),
]


@pytest.mark.parametrize("column, value, hint", BAD)
def test_a_message_counts_the_bad_rows_of_all_batches(call, tiny_memory, column, value, hint):
    frame = pl.DataFrame([GOOD | ({column: value} if row % 400 == 399 else {}) for row in range(1200)])
    with pytest.raises(calib.InputError, match=f"Column '{column}' must.*but 3 rows") as caught:
        call(frame, "score", "p", "y", weight="w")
    assert hint in str(caught.value)
    schema = calib.schemas.forecasts("p", "y", weight="w")
    for checked in (frame, frame.lazy()):
        with pytest.raises(pandera.errors.SchemaError, match=f"'{column}' must"):
            schema.validate(checked).lazy().collect()


def test_bad_rows_that_are_gone_when_they_are_counted_mean_that_the_data_changed():
    good = pl.DataFrame({"p": [0.5, 0.5]})
    fit = good.calib.fit_rake({"p": 0.4})
    first_read = iter([good.with_columns(p=7.0)])
    rows = pl.defer(lambda: next(first_read, good), schema=good.schema)
    with pytest.raises(calib.InputError, match="The data changed between two reads"):
        rows.calib.apply(fit).collect()


@pytest.fixture
def no_thread_to_count(monkeypatch):
    """As when other failing steps hold all of Polars' spare threads, which otherwise takes a race."""
    monkeypatch.setattr("polars_calib.polars_threads.thread_count", lambda: 0)


def test_uncounted_rows_are_blamed_on_the_rules_that_can_no_longer_be_checked(no_thread_to_count):
    fit = pl.DataFrame({"p": [0.5], "g": ["a"]}).calib.fit_rake({"p": 0.4}, by="g")
    rows = pl.LazyFrame({"p": [0.5, 0.5], "g": ["a", "unknown"]})
    with pytest.raises(calib.InputError, match="Some rows break one of these rules") as caught:
        rows.calib.apply(fit, suffix="_new").select("p").collect()
    message = str(caught.value)
    assert "Each 'g' must be in the fit" in message
    assert "must hold probabilities" not in message  # `p` is still there, and passes
    assert "the rows were not counted" in message


def test_pandera_explains_the_error():
    with pytest.raises(calib.InputError) as caught:
        pl.DataFrame({"p": [0.5, 7], "y": [0, 1]}, strict=False).calib.score("p", "y")
    assert caught.value.__cause__.failure_cases["p"].to_list() == [7]


def test_schemas_pass_good_data(voters, county_totals):
    classes = ["white", "black", "other"]
    for schema, frame in [
        (calib.schemas.forecasts("turnout", "voted"), voters),
        (calib.schemas.forecasts("^p.*$", "*"), pl.DataFrame({"^p.*$": [0.5], "*": [1], "p2": [7]})),
        (calib.schemas.forecasts(dict(zip(classes, classes, strict=True)), "race"), voters),
        (calib.schemas.class_probabilities(classes, weight="voter"), voters),
        (calib.schemas.targets(classes, by="county"), county_totals),
    ]:
        assert schema.validate(frame).equals(frame) and schema.validate(frame.lazy()).collect().equals(frame)


def test_schemas_refuse_bad_data(voters, county_totals):
    for schema, frame in [
        (calib.schemas.class_probabilities(["white", "black"]), voters),
        (calib.schemas.class_probabilities("absent"), voters),
        (calib.schemas.forecasts("turnout", "absent", positive="yes"), voters),
        (calib.schemas.forecasts("voted", "voted"), voters),
        (calib.schemas.class_probabilities("county"), voters),
        (calib.schemas.targets("white", by="county"), pl.concat([county_totals] * 2)),
    ]:
        with pytest.raises(pandera.errors.SchemaError):
            schema.validate(frame.lazy()).collect()


def test_a_check_of_ones_own_sees_all_rows_of_a_lazy_frame(tiny_memory):
    schema = calib.schemas.forecasts("p", "y").add_columns({"id": pa.Column(unique=True)})
    rows = pl.LazyFrame({"id": [*range(5000), 0], "p": 0.5, "y": True})
    assert schema.validate(rows.head(5000)).collect().height == 5000
    with pytest.raises(pandera.errors.SchemaError, match="not unique"):
        schema.validate(rows).collect()


def test_panderas_switches_do_not_turn_the_guards_off():
    program = """
import polars as pl, polars_calib as calib, pandera.errors, pytest
bad = pl.LazyFrame({"p": [7.0], "y": [1]})
pytest.raises(calib.InputError, bad.calib.score("p", "y").collect)
pytest.raises(pandera.errors.SchemaError, calib.schemas.forecasts("p", "y").validate(bad).collect)
"""
    switches = {"PANDERA_VALIDATION_ENABLED": "False", "PANDERA_VALIDATION_DEPTH": "SCHEMA_ONLY"}
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | switches).returncode == 0


def test_near_misses_are_clipped(call):
    assert call({"p": [-1e-7, 1 + 1e-7], "y": [0, 1]}, "score", "p", "y")["brier"].item() == 0


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        (("Turnout", "voted"), {}, "Did you mean 'turnout'"),
        (("county", "voted"), {}, "must hold numbers"),
        (("turnout", "race"), {}, "positive="),
        (("turnout", "race"), {"positive": 1}, "cannot occur"),
        (("turnout", "voted"), {"by": "n"}, "named like a result"),
        (("turnout", "voted"), {"buckets": 10}, "scheme"),
        (("turnout", "voted"), {"confidence": 95}, "confidence"),
        ((3, "voted"), {}, "column name or an expression"),
    ],
)
def test_names_types_and_arguments_are_checked_at_the_call(voters, arguments, options, message):
    with pytest.raises(calib.InputError, match=message):
        voters.lazy().with_columns(n=1).calib.score(*arguments, **options)


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        (("turnout", "race"), {"positive": "White"}, "never occurs"),
        (({"white": "turnout", "black": "rest"}, "race"), {}, "one of the labels.*'other'"),
        (("turnout", "voter"), {"trials": "one"}, "no more events than trials"),
        (("turnout", "voted"), {"trials": "white"}, "whole numbers"),
    ],
)
def test_outcomes_that_do_not_fit(call, voters, arguments, options, message):
    with pytest.raises(calib.InputError, match=message):
        call(voters.with_columns(rest=1 - pl.col("turnout"), one=1), "score", *arguments, **options)


def test_a_positive_label_that_an_enum_lacks_is_refused_at_the_call():
    rows = pl.LazyFrame({"p": [0.5], "y": pl.Series(["won"], dtype=pl.Enum(["won", "lost"]))})
    with pytest.raises(calib.InputError, match="`positive='Won'` never occurs in 'y', which holds 'lost', 'won'"):
        rows.calib.score("p", "y", positive="Won")


@pytest.mark.parametrize(
    "names",
    [
        ("^p.*$", "*", "sch.wide", "cell"),
        ("0", "len", "^g.*$", "*"),
        ("*", "group", "before", ""),
        ("^1$", "^2$", "^3$", "^4$"),
    ],
)
def test_column_names_are_literal(call, games, names):
    p, y, g, w = names
    rename = dict(zip("pygw", names, strict=True))
    odd = pl.DataFrame({rename.get(column.name, "p2"): column for column in games})
    for method, arguments, options in [
        ("score", ("p", "y"), {"by": "g", "weight": "w", "buckets": calib.Isotonic()}),
        ("buckets", ("p", "y"), {"by": "g", "weight": "w"}),
        ("rank_flips", ("p", "w"), {"by": "g"}),
    ]:
        found = call(odd, method, *map(rename.get, arguments), **{k: rename.get(v, v) for k, v in options.items()})
        assert found.to_series(-2).equals(call(games, method, *arguments, **options).to_series(-2), check_names=False)
    assert call(odd, "rake", {p: 0.3}, by=g)[p].mean() == approx(0.3)
    assert call(odd, "poststratify", {g: dict.fromkeys("abc", 2)}, weight=w)["calibrated_weight"].sum() == approx(6)
    assert call(odd, "apply", odd.calib.fit_recalibration(p, y, by=g, method="logistic"))[p].mean() == approx(
        odd[y].mean()
    )
    with pytest.raises(calib.InputError, match="from 0 to 1"):
        call(odd, "score", w, y)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])), pl.Series(["z", "a", "b"])),
        (pl.Series(["b", None], dtype=pl.Enum(["b"])), pl.Series(["z", None, "b"], dtype=pl.Categorical)),
        (pl.Series(["b", "a"], dtype=pl.Categorical), pl.Series(["z", "a", "b"], dtype=pl.Enum(["z", "a", "b"]))),
        (pl.Series([1, None], dtype=pl.UInt8), pl.Series([257, None, 1])),
        (pl.Series([0.1, 0.7], dtype=pl.Float32), pl.Series([0.100000001, 0.7, 0.1])),
        (pl.Series([-5, 2**40]), pl.Series([-5.5, 2.0**40, -5.0])),
        (pl.Series([2**63 + 1, 2**63], dtype=pl.UInt64), pl.Series([-1, 2**63, 2**63 + 1], dtype=pl.Int128)),
        (pl.Series([date(2020, 1, 2), date(1960, 1, 1)]), pl.Series([None, date(1960, 1, 1), date(2020, 1, 2)])),
    ],
)
def test_keys_match_by_value(call, ours, theirs):
    frame = pl.DataFrame({"k": ours, "p": [0.5, 0.5]})
    found = call(frame, "rake", pl.DataFrame({"k": theirs, "p": [0.9, 0.2, 0.1]}), by="k")
    assert_frame_equal(found, frame.with_columns(p=pl.Series([0.1, 0.2])))


def test_text_against_numbers_mentions_leading_zeros(voters, county_totals):
    with pytest.raises(calib.InputError, match=r"'county'.*leading zeros"):
        voters.lazy().calib.rake(county_totals.cast({"county": pl.Int64}), by="county", kind="ratios")
