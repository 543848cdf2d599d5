import io
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib


@pytest.mark.parametrize("scheme", [calib.Nearest(), calib.LogOdds(), calib.Exact()], ids=repr)
@pytest.mark.parametrize("options", [{}, {"rule": "log", "weight": "w"}])
def test_stored_days_roll_up_to_the_score_of_their_rows(call, games, scheme, options):
    games = games.with_row_index().with_columns(pl.when(pl.col("index") % 7 > 0, pl.col("index") >= 500).then("p"))
    days = pl.concat(
        day.calib.buckets(["p", "q"], "y", by="g", buckets=scheme, **options) for day in games.iter_slices(500)
    )
    stored = pl.read_csv(io.StringIO(days.write_csv()), infer_schema_length=None)
    for by in ("g", None):
        assert_frame_equal(
            call(stored, "rollup", by=by), games.calib.score(["p", "q"], "y", by=by, buckets=scheme, **options)
        )


@pytest.mark.parametrize("options", [{}, {"per_class": True}, {"rule": "log"}])
def test_multiclass_tables(call, voters, options):
    classes = {name: name for name in ["white", "black", "other"]}
    stored = voters.calib.buckets(classes, "race", by="county", **options)
    expected = voters.calib.score(classes, "race", **options)
    if not options.get("per_class"):  # the tables lack the top label
        expected = expected.with_columns(ece=pl.lit(None, pl.Float64))
    assert_frame_equal(call(stored, "rollup"), expected)


@pytest.mark.parametrize("other", [{"buckets": calib.Uniform(10)}, {"weight": "w"}, {"rule": "log"}])
def test_tables_that_do_not_line_up_are_refused(call, games, other):
    mixed = pl.concat([games.calib.buckets("p", "y"), games.calib.buckets("p", "y", **other)], how="diagonal")
    with pytest.raises(calib.InputError, match="do not line up"):
        call(mixed, "rollup")


@pytest.mark.parametrize("scheme", [calib.Quantile(5), calib.Isotonic()], ids=repr)
def test_buckets_cut_from_the_data_cannot_be_pooled(call, games, scheme):
    stored = games.calib.buckets("p", "y", by="g", buckets=scheme)
    assert_frame_equal(call(stored, "rollup", by="g"), games.calib.score("p", "y", by="g", buckets=scheme))
    for table, by in [(stored, None), (pl.concat([stored, stored]), "g")]:
        with pytest.raises(calib.InputError, match="do not line up"):
            call(table, "rollup", by=by)


@pytest.mark.parametrize(
    "change, message",
    [
        (pl.col("layout").str.replace('"format": 1', '"format": 2'), "format 2"),
        (pl.col("layout").str.slice(3), "damaged"),
        (pl.col("weight").shift(1), "damaged"),
    ],
)
def test_newer_and_damaged_tables_are_refused(call, games, change, message):
    with pytest.raises(calib.InputError, match=message):
        call(games.calib.buckets("p", "y").with_columns(change), "rollup")


@pytest.mark.parametrize("order", [1, -1])
def test_graded_tables_pool_with_coarser_ones_in_the_groups_that_have_both(call, games, order):
    games = games.with_columns(pl.col("q") ** 2)
    old = games.head(1000).filter(g="a")
    new = pl.concat([games.head(1000).filter(pl.col("g") != "a"), games.tail(2000)])
    tables = [old.calib.buckets("q", "y", by="g", buckets=calib.Nearest(0.01)), new.calib.buckets("q", "y", by="g")]
    coarse, fine = (games.calib.score("q", "y", by="g", buckets=each) for each in (calib.Nearest(0.01), calib.Graded()))
    assert_frame_equal(call(pl.concat(tables[::order]), "rollup", by="g"), pl.concat([coarse[0], fine[1:]]))
    with pytest.raises(calib.InputError, match="do not line up"):
        call(pl.concat([tables[1], old.calib.buckets("q", "y", by="g", buckets=calib.Nearest(0.1))]), "rollup")


def through_csv(table):
    return pl.read_csv(io.StringIO(table.write_csv()), infer_schema_length=None)


def through_parquet(table):
    file = io.BytesIO()
    table.write_parquet(file)
    return pl.read_parquet(file.getvalue())


@pytest.mark.parametrize("store", [through_csv, through_parquet])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"buckets": calib.Exact()},
        {"rule": "log", "weight": "w"},
        {"weight": "sampled"},
        {"trials": "trials"},
        {"trials": "trials", "weight": "sampled", "rule": "log"},
    ],
    ids=str,
)
def test_stored_days_keep_their_intervals(call, games, options, store):
    games = games.with_columns(pl.col("y").cast(pl.Int64), trials=1 + pl.int_range(pl.len()) % 3)
    games = games.with_columns(pl.when(pl.col("g") != "a").then("q"), sampled=10.0 - 9 * pl.col("y"))
    days = [day.calib.buckets(["p", "q"], "y", by="g", confidence=0.5, **options) for day in games.iter_slices(1000)]
    for by in ("g", None):
        expected = games.calib.score(["p", "q"], "y", by=by, confidence=0.9, **options)
        assert_frame_equal(call(store(pl.concat(days)), "rollup", by=by, confidence=0.9), expected)


@pytest.mark.parametrize(
    "options", [{}, {"per_class": True}, {"top_label": True}, {"rule": "log", "weight": "turnout"}]
)
def test_multiclass_tables_keep_their_intervals(call, voters, options):
    classes = {name: name for name in ["white", "black", "other"]}
    stored = through_csv(voters.calib.buckets(classes, "race", by="age", confidence=0.9, **options))
    expected = voters.calib.score(classes, "race", confidence=0.9, **options)
    assert_frame_equal(call(stored, "rollup", confidence=0.9).drop("ece"), expected.drop("ece"))


def test_a_forecaster_may_be_absent_from_a_group(call, games):
    parts = [(games.filter(g="a"), "p"), (games.filter(g="b"), ["p", "q"])]
    stored = pl.concat(rows.calib.buckets(names, "y", by="g", confidence=0.9) for rows, names in parts)
    expected = pl.concat(rows.calib.score(names, "y", by="g", confidence=0.9) for rows, names in parts)
    assert_frame_equal(call(stored, "rollup", by="g", confidence=0.9), expected)


def test_tables_without_the_further_sums_roll_up_but_give_no_intervals(call, games):
    new = games.calib.buckets("p", "y", confidence=0.9)
    plain = games.calib.buckets("p", "y")
    as_released = new.drop(pl.selectors.starts_with("moment_"))
    assert_frame_equal(plain, as_released.drop("observed_lower", "observed_upper"))
    for old in (plain, as_released):
        mixed = pl.concat([old, new], how="diagonal")
        assert_frame_equal(call(mixed, "rollup"), pl.concat([games, games]).calib.score("p", "y"))
        for table in (old, mixed):
            with pytest.raises(calib.InputError, match="lack the sums for intervals"):
                call(table, "rollup", confidence=0.9)


def test_the_release_gives_no_intervals(call):
    stored = pl.read_parquet(Path(__file__).parents[1] / "stored" / "buckets_format_1.parquet")
    assert call(stored, "rollup").height
    with pytest.raises(calib.InputError, match="lack the sums for intervals"):
        call(stored, "rollup", confidence=0.9)


def test_a_multiclass_table_that_lost_a_class_is_refused(voters):
    table = voters.calib.buckets({name: name for name in ("white", "black", "other")}, "race")
    with pytest.raises(calib.InputError, match="needs all its rows"):
        table.filter(pl.col("forecast") != "black").calib.rollup()


def test_weighted_tables_with_and_without_trials_give_no_intervals(voters):
    rows = voters.with_columns(pl.col("voted").cast(pl.Int8), w=2.0, one=1)
    tables = [rows.calib.buckets("turnout", "voted", weight="w", trials=name, confidence=0.9) for name in (None, "one")]
    with pytest.raises(calib.InputError, match="only some were made with `trials`"):
        pl.concat(tables, how="diagonal").calib.rollup(confidence=0.9)
    with pytest.raises(calib.InputError, match="have gaps"):
        tables[0].with_columns(pl.col("moment_w2").shift()).calib.rollup(confidence=0.9)
