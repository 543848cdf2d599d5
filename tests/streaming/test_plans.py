"""A lazy result is the user's own plan with more steps: Polars can prune it, share it and protect its files."""

import pickle

import polars as pl
import pytest
from pandera.errors import SchemaError, SchemaErrors
from polars.testing import assert_frame_equal

import polars_calib as calib

ROWS = pl.DataFrame({"season": [2021, 2021], "calibrated": [0.2, 0.6], "won": [False, True]})
RAKE_FIT = ROWS.calib.fit_rake({"calibrated": 0.5})
CURVE_FIT = ROWS.calib.fit_recalibration("calibrated", "won", method="isotonic")
BY_SEASON = {
    "score": lambda rows: rows.calib.score("calibrated", "won", by="season"),
    "ordered buckets": lambda rows: rows.calib.buckets("calibrated", "won", by="season", buckets=calib.Quantile(3)),
    "compare": lambda rows: rows.calib.compare("calibrated", "won", baseline="uninformed", by="season"),
    "rank flips": lambda rows: rows.calib.rank_flips("calibrated", "overconfident", by="season"),
    "apply a rake": lambda rows: rows.calib.apply(RAKE_FIT),
    "apply a curve": lambda rows: rows.calib.apply(CURVE_FIT),
}
CALLS = {
    **BY_SEASON,
    "ungrouped score": lambda rows: rows.calib.score("calibrated", "won"),
    "rake": lambda rows: rows.calib.rake({"calibrated": 0.4}, by="season"),
    "weights": lambda rows: rows.calib.poststratify({"won": {True: 1, False: 2}}, weight="calibrated"),
}
each_prunable_call = pytest.mark.parametrize("method", BY_SEASON.values(), ids=list(BY_SEASON))
each_call = pytest.mark.parametrize("method", CALLS.values(), ids=list(CALLS))
each_engine = pytest.mark.parametrize("engine", ["streaming", "in-memory"])

SEASON = pl.col("season")
LATER_STEPS = [
    lambda result: result.head(1),
    lambda result: result.tail(2),
    lambda result: result.slice(1, 2),
    lambda result: result.filter(SEASON > 2021).head(1),
    lambda result: result.filter(SEASON.is_null()),
    lambda result: result.filter(SEASON.is_in([2022, 2024])),
    lambda result: result.filter(SEASON.cast(pl.String).cast(pl.Int16) == 2023),
    lambda result: result.filter(SEASON.map_batches(lambda keys: keys == 2023, pl.Boolean, is_elementwise=True)),
    lambda result: result.filter(SEASON.max() == SEASON),
    lambda result: result.filter(pl.len().over("season") == 1),
    lambda result: result.filter(SEASON > 2022, pl.nth(-1).is_not_null()),
    lambda result: result.filter((SEASON > 2022) | pl.nth(-1).is_null()),
    lambda result: result.join(pl.LazyFrame({"season": [2022]}), on="season", how="semi", maintain_order="left"),
    lambda result: result.select(pl.len()),
]


@each_prunable_call
@each_engine
def test_later_steps_mean_what_they_would_on_the_result(forecasters, method, engine):
    result = method(forecasters)
    for step in LATER_STEPS:
        assert_frame_equal(step(method(forecasters.lazy())).collect(engine=engine), step(result.lazy()).collect())


@each_prunable_call
def test_a_later_filter_on_a_key_prunes_files(forecasters, method, tmp_path):
    forecasters.write_parquet(tmp_path / "lake", partition_by="season")
    for file in (tmp_path / "lake" / "season=2024").iterdir():
        file.write_bytes(b"never read")
    found = method(pl.scan_parquet(tmp_path / "lake")).filter(season=2022).collect()
    assert_frame_equal(found, method(forecasters.filter(season=2022)), check_column_order=False)


@each_call
@each_engine
def test_a_cached_result_serves_two_filters(forecasters, method, engine):
    first = pl.nth(0).cast(pl.String)

    def both(result):
        return pl.concat([result.filter(first == "2022"), result.filter(first != "2022")])

    found = both(method(forecasters.lazy()).cache()).collect(engine=engine)
    assert_frame_equal(found, both(method(forecasters)))


def test_a_selection_after_apply_reaches_the_scan(fixtures):
    plan = pl.scan_parquet(fixtures / "forecasters.parquet").calib.apply(RAKE_FIT).select("calibrated")
    assert "PROJECT 1/5 COLUMNS" in plan.explain()


def test_ungrouped_scores_are_ordinary_plans_that_share_their_scan(fixtures):
    scan = pl.scan_parquet(fixtures / "forecasters.parquet")
    plans = [scan.calib.score("calibrated", "won", rule=rule) for rule in ("brier", "log")]
    assert "forecasters.parquet" in plans[0].explain() and "AGGREGATE" in plans[0].explain()
    assert "CACHE" in pl.explain_all(plans)


@each_engine
@pytest.mark.parametrize("fit", [RAKE_FIT, CURVE_FIT], ids=lambda fit: fit.method)
def test_a_filter_on_a_probability_hides_no_bad_one(fit, engine):
    rows = pl.LazyFrame({"calibrated": [0.2, 70.0]})
    for suffix in ("", "_new"):
        with pytest.raises(calib.InputError):
            rows.calib.apply(fit, suffix=suffix).filter(pl.col("calibrated") < 0.5).collect(engine=engine)


def test_the_public_schemas_let_only_other_filters_through():
    rows = pl.LazyFrame({"day": [1, 2, 2], "p": [0.2, 70.0, 0.5], "y": [0, 1, 2]})
    schema = calib.schemas.forecasts("p", "y")
    assert schema.validate(rows).filter(day=1).collect().height == 1
    with pytest.raises(SchemaError):
        schema.validate(rows).filter(pl.col("p") < 0.3).collect()
    with pytest.raises(SchemaErrors) as report:
        schema.validate(rows, lazy=True).collect()
    assert len(report.value.schema_errors) == 2


@each_call
def test_polars_refuses_to_sink_over_the_input(forecasters, method, tmp_path):
    path = tmp_path / "rows.parquet"
    forecasters.write_parquet(path)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        method(pl.scan_parquet(path)).sink_parquet(path)
    assert_frame_equal(pl.read_parquet(path), forecasters)


@pytest.mark.parametrize("method", ["rake", "rake_weights"])
@pytest.mark.parametrize("summed", [False, True])
def test_polars_refuses_to_sink_over_lazy_targets(method, summed, tmp_path):
    path = tmp_path / "targets.parquet"
    stored = pl.DataFrame({"g": [1, 2], "total": [0.4, 0.6]})
    stored.write_parquet(path)
    targets = pl.scan_parquet(path)
    if summed:
        targets = targets.group_by("g").sum()
    rows = pl.LazyFrame({"g": [1, 2], "total": 0.5})
    plan = rows.calib.rake(targets, by="g", suffix="_new") if method == "rake" else rows.calib.rake_weights(targets)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        plan.sink_parquet(path)
    assert_frame_equal(pl.read_parquet(path), stored)
    assert plan.collect()[:, -1].to_list() == pytest.approx([0.4, 0.6])


@each_call
def test_a_damaged_page_is_not_the_end_of_the_data(damaged, method):
    with pytest.raises((pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)):
        method(pl.scan_parquet(damaged)).collect()


@each_call
def test_a_plan_can_be_sent_to_another_process(fixtures, forecasters, method):
    plan = method(pl.scan_parquet(fixtures / "forecasters.parquet"))
    assert_frame_equal(pickle.loads(pickle.dumps(plan)).collect(), method(forecasters))


def test_the_order_of_float32_sums_upstream_is_no_change_of_the_source(voters):
    def means(rows):
        shuffled = rows.sample(fraction=1, shuffle=True, seed=len(reads))
        reads.append(shuffled)
        return shuffled.group_by("county", "age").agg(p=pl.col("turnout").cast(pl.Float32).cum_sum().last() / 2000)

    reads = []
    plan = voters.lazy().map_batches(means, schema={"county": pl.String, "age": pl.String, "p": pl.Float32})
    assert plan.calib.rake({"p": 0.3}, by="age").collect()["p"].mean() == pytest.approx(0.3, rel=1e-5)
    assert len(reads) == 2


@pytest.mark.parametrize("method", ["rake", "logistic", "isotonic"])
@pytest.mark.parametrize("change", [{"calibrated": 20.0}, {"season": 1999}], ids=str)
def test_using_only_the_result_of_apply_keeps_its_checks(method, change):
    fit = ROWS.calib.fit_rake({"calibrated": 0.5}, by="season")
    if method != "rake":
        fit = ROWS.calib.fit_recalibration("calibrated", "won", method=method, by="season")
    with pytest.raises(calib.InputError):
        ROWS.lazy().with_columns(**change).calib.apply(fit, suffix="_new").select("calibrated_new").collect()
