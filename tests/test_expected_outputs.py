"""The package against answers that `fixtures/answers.py` worked out without it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from pandera.errors import SchemaError
from polars.testing import assert_frame_equal

import polars_calib as calib

FIXTURES = Path(__file__).parent.parent / "fixtures"
SCORES = pl.read_parquet(FIXTURES / "expected_scores.parquet")
BAD_ROWS = pl.read_parquet(FIXTURES / "bad_rows.parquet").partition_by("case")
FORECASTERS = ["uninformed", "overconfident", "calibrated"]
FIXED = [calib.Nearest(0.01), calib.Uniform(10), calib.Edges([0, 0.05, 0.5, 1])]

each_scheme = pytest.mark.parametrize("scheme", [*FIXED, calib.Exact()], ids=repr)
each_fixed_scheme = pytest.mark.parametrize("scheme", FIXED, ids=repr)
each_grouping = pytest.mark.parametrize("by", [None, "season"])
each_bad_case = pytest.mark.parametrize("rows", BAD_ROWS, ids=lambda rows: rows["case"][0])


def expected(scheme, by):
    table = SCORES.filter(scheme=repr(scheme)).drop("scheme")
    if by is None:
        return table.filter(pl.col("season").is_null()).drop("season")
    return table.drop_nulls("season")


def assert_scores(found, scheme, by):
    answers = expected(scheme, by)
    assert_frame_equal(found.select(answers.columns), answers, rel_tol=1e-10, abs_tol=1e-12)


@each_scheme
@each_grouping
def test_score(call, forecasters, scheme, by):
    assert_scores(call(forecasters, "score", FORECASTERS, "won", by=by, buckets=scheme), scheme, by)


@each_scheme
@each_grouping
def test_score_out_of_core(tiny_memory, scheme, by):
    scan = pl.scan_parquet(FIXTURES / "forecasters.parquet")
    assert_scores(scan.calib.score(FORECASTERS, "won", by=by, buckets=scheme).collect(), scheme, by)


@each_scheme
@each_grouping
def test_score_on_partitions(forecasters, scheme, by):
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions(forecasters.iter_slices(1700), executor=executor)
        assert_scores(parts.calib.score(FORECASTERS, "won", by=by, buckets=scheme), scheme, by)


@each_scheme
@each_grouping
def test_rollup(call, forecasters, scheme, by):
    days = [day.calib.buckets(FORECASTERS, "won", by="season", buckets=scheme) for day in forecasters.iter_slices(700)]
    assert_scores(call(pl.concat(days), "rollup", by=by), scheme, by)


@each_scheme
def test_counted_rows(call, forecasters, scheme):
    counted = forecasters.group_by("season", *FORECASTERS).agg(pl.sum("won"), games=pl.len())
    found = call(counted, "score", FORECASTERS, "won", trials="games", by="season", buckets=scheme)
    assert_scores(found, scheme, "season")


@each_fixed_scheme
def test_expressions(forecasters, scheme):
    forecast = pl.col("overconfident").calib
    found = forecasters.group_by("season", maintain_order=True).agg(
        brier=forecast.brier("won"),
        calibration_index=forecast.calibration_index("won", buckets=scheme),
        classification_index=forecast.classification_index("won", buckets=scheme),
    )
    answers = expected(scheme, "season").filter(forecast="overconfident")
    assert_frame_equal(found, answers.select(found.columns), rel_tol=1e-10)


def test_compare(call, forecasters):
    brier = expected(calib.Exact(), None)["brier"]
    found = call(forecasters, "compare", FORECASTERS, "won", baseline="uninformed")
    assert found["difference"].to_list() == pytest.approx(list(brier[1:] - brier[0]), rel=1e-10)


def test_rake_and_apply(call, voters, county_totals):
    answers = pl.read_parquet(FIXTURES / "expected_raked.parquet")
    options = {"by": "county", "kind": "totals"}
    raked = call(voters, "rake", county_totals, **options)
    applied = call(voters, "apply", voters.calib.fit_rake(county_totals, **options))
    for found in (raked, applied):
        assert_frame_equal(found.select(answers.columns).head(answers.height), answers, rel_tol=1e-7)


def naming_the_fault(rows):
    return pytest.raises(calib.InputError, match=f"Column '{rows['column'][0]}' must .* but {rows['count'][0]} row")


@each_bad_case
@pytest.mark.parametrize(
    "method, options",
    [("score", {}), ("score", {"by": "case"}), ("buckets", {"buckets": calib.Isotonic()})],
    ids=str,
)
def test_summaries_refuse_bad_rows(call, rows, method, options):
    with naming_the_fault(rows) as refusal:
        call(rows, method, "p", "y", weight="w", **options)
    assert isinstance(refusal.value.__cause__, SchemaError)


@each_bad_case
def test_fits_and_schemas_refuse_bad_rows(rows):
    with naming_the_fault(rows):
        rows.lazy().calib.fit_recalibration("p", "y", method="logistic", weight="w")
    with pytest.raises(SchemaError, match=f"'{rows['column'][0]}' must"):
        calib.schemas.forecasts("p", "y", weight="w").validate(rows.lazy()).collect()


@pytest.mark.parametrize("rows", [rows for rows in BAD_ROWS if rows["column"][0] != "y"])
def test_rake_refuses_bad_rows(call, rows):
    with naming_the_fault(rows):
        call(rows, "rake", {"p": 0.4}, weight="w")
