"""`apply` is the specification: row by row, a database gives what it gives, or null where it raises."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import psycopg
import pytest

import polars_calib as calib
from polars_calib.storage.fits import changed_names

INF, NAN = float("inf"), float("nan")
CLASSES = ["a", "b", "c"]
BY_LABEL = {name: name for name in CLASSES}
SHARES = {"a": 0.5, "b": 0.2, "c": 0.3}
SOME = pl.DataFrame({"g": ["x", "y", None], "a": [0.7, 0.0, None], "b": [0.3, 0.5, None], "c": [0.0, 0.5, None]})
SIZES = [
    calib.Margin(pl.DataFrame({"g": ["x", "y", None], "total": [100, 200, 300]}), by="g"),
    calib.Margin(pl.DataFrame({"h": [0, 1], "total": [250, 350]}), by="h"),
]


@pytest.fixture(scope="module")
def past():
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([1, 1, 1], 600)
    label = (rng.random(600)[:, None] > shares.cumsum(axis=1)).sum(axis=1)
    others = {"g": ["x", "y", None] * 200, "h": [0, 1] * 300, "w": rng.uniform(0.5, 2, 600), "y": label == 0}
    return pl.DataFrame(dict(zip(CLASSES, shares.T, strict=True)) | others | {"label": np.array(CLASSES)[label]})


@pytest.fixture(scope="module")
def today(past):
    edges = [(1, 0, 0), (0, 0, 1), (0, 1, 0), (0.99, 0, 0), (5e-324, 1e-200, 1), (1 + 5e-7, -5e-7, 0), (0.3, 0.3, 0.39)]
    bad = [(1.1, -0.1, 0), (NAN, 0.5, 0.5), (None, 0.5, 0.5), (0.2, 0.2, 0.2), (1e308, 1e308, -INF)]
    odd = pl.DataFrame(edges + bad, dict.fromkeys(CLASSES, pl.Float64), orient="row")
    odd = odd.with_columns(
        h=pl.lit(1, pl.Int64), w=pl.Series([0, 1e-300, 1e270, 1e300, -1, NAN, INF, None] + [1.0] * 4, strict=False)
    )
    odd = odd.join(pl.DataFrame({"g": ["x", "y", None]}), how="cross")
    return pl.concat([past.head(30), past.head(2), past.head(1).with_columns(g=pl.lit("new")), odd], how="diagonal")


def applied(fit, rows, names):
    """Values for each row, with None for those that are refused."""
    try:
        results = rows.calib.apply(fit, suffix="_new")
    except calib.CalibError:
        if rows.height == 1:
            return [None]
        return [row for part in rows.iter_slices((rows.height + 1) // 2) for row in applied(fit, part, names)]
    return numbers(results, [name + "_new" for name in names])


def numbers(frame, names):
    columns = [frame.get_column(name).to_list() for name in names]
    rows = columns[0] if len(names) == 1 else zip(*columns, strict=True)
    rows = [list(row.values()) if isinstance(row, dict) else row for row in rows]
    return [None if row is None or set(np.atleast_1d(row)) == {None} else np.atleast_1d(row) for row in rows]


def check(run, fit, rows):
    rows = rows.with_row_index("row")
    names = [fit.options["alias"]] if fit.method == "weights" else changed_names(fit)
    expected = applied(fit, rows, names)
    assert any(row is not None for row in expected)
    for columns in (None, ["row"]):
        found = numbers(run(rows, fit.to_sql("rows", columns=columns)).sort("row"), names)
        assert [row is None for row in found] == [row is None for row in expected]
        found, wanted = ([row for row in each if row is not None] for each in (found, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12, equal_nan=False)


def margins(targets):
    return [calib.Margin(targets, by="g"), calib.Margin(targets, by="h")]


def with_shifts(fit, **shifts):
    return replace(fit, table=fit.table.with_columns(pl.Series(name, shifts[name], pl.Float64) for name in shifts))


FITS = {
    "binary": lambda c: c.fit_rake({"a": 0.5}),
    "binary floor": lambda c: c.fit_rake({"a": 0.5}, by=["g", "h"], floor=0.01),
    "binary infinite": lambda c: with_shifts(c.fit_rake(margins({"a": 0.5})), a=[None, INF, -INF, None, -INF]),
    "binary far": lambda c: with_shifts(c.fit_rake(margins({"a": 0.5})), a=[-1e5, 740, 460, 1, 1e5]),
    "classes": lambda c: c.fit_rake(SHARES, by="g", floor=0.01),
    "classes far": lambda c: with_shifts(c.fit_rake(SHARES, by="g"), a=[745, -1e6, 0], b=[460, 0, -INF]),
    "gaps": lambda c: c.fit_rake(SOME, by="g", missing="keep"),
    "margins": lambda c: c.fit_rake(margins({"b": 0.5}), classes=CLASSES),
    "one order": lambda c: c.fit_rake(SOME, by="g", missing="keep", keep_order="b"),
    "one order floor": lambda c: c.fit_rake(SHARES, keep_order="a", floor=0.01),
    "all orders": lambda c: c.fit_rake(SOME, by="g", missing="keep", keep_order=True),
    "all orders beyond": lambda c: c.fit_rake({"a": 0.9, "b": 0.05, "c": 0.05}, keep_order=True),
    "all orders binary": lambda c: c.fit_rake({"a": 0.9}, by="g", keep_order=True),
    "shares": lambda c: c.fit_shares(CLASSES, prior=SHARES, by="g"),
    "weights": lambda c: c.fit_weights(SIZES),
    "bounds": lambda c: c.fit_weights(SIZES, weight="w", bounds=(0.35, 1.3), alias="w"),
    "trim": lambda c: c.fit_weights(SIZES, weight="w", trim=(0.4, 2)),
    "isotonic": lambda c: c.fit_recalibration("a", "y", method="isotonic", by="g"),
    "isotonic floor": lambda c: c.fit_recalibration("a", "y", method="isotonic", floor=0.01),
    "logistic": lambda c: c.fit_recalibration("a", "y", method="logistic", by="g"),
    "beta": lambda c: c.fit_recalibration("a", "y", method="beta", by="g", pool=True),
    "temperature": lambda c: c.fit_recalibration(BY_LABEL, "label", method="temperature", by="g", floor=0.01),
    "vector": lambda c: c.fit_recalibration(BY_LABEL, "label", method="vector", by="g", pool=True),
}


@pytest.mark.parametrize("name", FITS)
def test_every_kind_of_fit(run, past, today, name):
    check(run, FITS[name](past.calib), today)


@pytest.mark.parametrize("name", ["rake", "isotonic"])
def test_format_1(run, voters, name):
    check(run, calib.read_fit(Path(__file__).parents[1] / f"stored/{name}_fit_format_1.parquet"), voters.head(200))


@pytest.mark.parametrize(
    "database, shape", [*product(["in_duckdb", "in_postgres"], ["list", "array", "logits"]), ("in_duckdb", "struct")]
)
@pytest.mark.parametrize("method", ["rake", "vector"])
def test_vectors(request, past, today, database, shape, method):
    packed = {
        "list": pl.concat_list(CLASSES),
        "array": pl.concat_arr(pl.col(CLASSES).cast(pl.Float32)),
        "struct": pl.struct(CLASSES),
        "logits": pl.concat_list(pl.col(CLASSES).log() + 3),
    }[shape]
    vector = calib.Vector("v", CLASSES, logits=shape == "logits")
    rows = past.with_columns(v=packed).calib
    if method == "rake":
        fit = rows.fit_rake({"c": 0.5}, classes=vector, by="g")
    else:
        fit = rows.fit_recalibration(vector, "label", method=method, by="g")
    today = today.select("g", v=packed)
    if shape in ("list", "logits"):
        odd = [None, [], [0.5, 0.5], [0.5, 0.5, 0, 0], [INF, INF, 0], [-INF] * 3, [1e308, -1e308, 0], [-900.0, 0, 1]]
        today = today.vstack(pl.DataFrame({"g": "x", "v": pl.Series(odd, dtype=pl.List(pl.Float64))}))
    check(request.getfixturevalue(database), fit, today)


MOMENTS = [datetime(2024, 1, 1), datetime(2024, 1, 1, 0, 0, 0, 500), datetime(2024, 7, 1, 12, 30)]
KEYS = {
    "text": pl.Series(["it's", '"', "\\", "a\\'b", "", "NULL", "é", "A", "a", "a ", "x_1 -- ?\n"]),
    "integer": pl.Series([0, -1, 2**63 - 1, 2**63 - 2]),
    "float": pl.Series([0.0, 0.1, 0.1 + 0.2, 0.3, 1e-30, INF, -INF]),
    "float32": pl.Series([0.1, 0.2], dtype=pl.Float32),
    "boolean": pl.Series([True, False]),
    "date": pl.Series([date(2024, 1, 1), date(2024, 1, 2)]),
    "datetime": pl.Series(MOMENTS),
    "instant": pl.Series([moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    "time": pl.Series([moment.time() for moment in MOMENTS]),
    "decimal": pl.Series([Decimal("1.10"), Decimal("-0.01")]),
    "categorical": pl.Series(["b", "a"], dtype=pl.Categorical),
    "enum": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])),
    "only null": pl.Series([], dtype=pl.Int64),
}


def check_keys(run, keys, name="k"):
    rows = pl.DataFrame({name: keys, "p": np.linspace(0.1, 0.9, len(keys))})
    for fitted in (rows, rows[1:], rows[:-1]):
        if fitted.height:
            check(run, fitted.calib.fit_rake({"p": 0.5}, by=name), rows)


@pytest.mark.parametrize("kind", KEYS)
def test_keys(run, kind):
    check_keys(run, KEYS[kind].extend_constant(None, 1), name='it\'s "a" \\ key_1')


@pytest.mark.parametrize("database", ["in_duckdb", "in_postgres"])
def test_keys_that_sqlite_lacks(request, database):
    run = request.getfixturevalue(database)
    check_keys(run, pl.Series([NAN, INF, 0.0, None]))
    check_keys(run, pl.Series(MOMENTS).dt.replace_time_zone("Asia/Kolkata"))


def test_keys_of_nanoseconds(in_duckdb):
    check_keys(in_duckdb, pl.Series([0, 1, 10, 10**9, 10**10 + 1000]).cast(pl.Datetime("ns")))


@pytest.mark.parametrize("database", ["in_duckdb", "in_sqlite"])
def test_keys_with_a_character_that_postgres_lacks(request, database):
    check_keys(request.getfixturevalue(database), pl.Series(["a\0b", "a\0c", "a", "", None]))


def test_many_groups_and_knots(run):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"g": np.arange(5000), "p": np.sort(rng.random(5000))})
    check(run, rows.calib.fit_rake({"p": 0.5}, by="g"), rows)
    fit = rows.calib.fit_recalibration("p", pl.col("p") > 0.5, method="isotonic")
    knots = pl.DataFrame({"forecast": rows["p"][::2], "calibrated": np.sort(rng.random(2500))})
    check(run, replace(fit, table=knots), rows)


@pytest.mark.parametrize("name", FITS)
def test_sqlite_indexes_every_join(past, name):
    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE rows ({', '.join(past.columns)})")
    plan = database.execute("EXPLAIN QUERY PLAN " + FITS[name](past.calib).to_sql("rows")).fetchall()
    database.close()
    assert not [step for *_, step in plan if step.startswith("SCAN") and "LEFT-JOIN" in step]


def test_many_classes(run):
    names = [f"c{place}" for place in range(150)]
    rows = pl.DataFrame(np.random.default_rng(0).dirichlet(np.ones(150), 20), names)
    check(run, rows.calib.fit_rake({"c3": 0.2}, classes=names), rows)


@pytest.mark.parametrize("method", ["logistic", "beta", "temperature", "vector"])
@pytest.mark.parametrize("pool, floor", [(False, 0), (False, 0.2), (True, 0)])
def test_the_limits_of_a_steep_curve(run, method, pool, floor):
    past = pl.DataFrame({"g": list("xxyy"), "a": [0.49, 0.51, 0.47 if pool else 0.1, 0.53], "y": [0, 1, 0, 1]})
    today = pl.DataFrame({"g": list("xxxyyz"), "a": [0.0, 0.501, 0.9, 0.01, 0.5, 0.7]})
    past, today = (rows.with_columns(b=1 - pl.col("a")) for rows in (past, today))
    forecast = "a" if method in ("logistic", "beta") else {1: "a", 0: "b"}
    fit = past.calib.fit_recalibration(forecast, "y", method=method, by="g", pool=pool, floor=floor)
    assert "least_result" in fit.table.columns
    check(run, fit, today)


def test_a_driver_that_keeps_the_last_column_of_a_name_gets_the_result():
    fit = pl.DataFrame({"p": [0.2, 0.5]}).calib.fit_rake({"p": 0.65})
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE voters AS SELECT 0.2 AS p")
        cursor = database.execute(fit.to_sql("voters"))
        row = dict(zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True))
    assert row == pytest.approx({"p": 0.5})


def test_the_columns_of_the_result(run, past):
    fit = past.calib.fit_rake({"b": 0.5})
    assert run(past, fit.to_sql("rows", suffix="_new")).columns == [*past.columns, "b_new"]
    assert run(past, fit.to_sql("rows", columns=past.columns)).columns == past.columns
    assert set(run(past, fit.to_sql("rows")).columns) >= set(past.columns)


@pytest.mark.parametrize("connect", [duckdb.connect, sqlite3.connect])
@pytest.mark.parametrize("name", ['my "rows".x', "calib_step0"])
def test_table_names_and_collations(connect, name):
    fit = pl.DataFrame({"g": ["a", "A"], "p": [0.2, 0.4]}).calib.fit_rake({"p": 0.5}, by="g")
    database = connect(":memory:")
    quoted = name.replace('"', '""')
    database.execute(f'CREATE TABLE "{quoted}" (g TEXT COLLATE NOCASE, p DOUBLE)')
    database.execute(f"""INSERT INTO "{quoted}" VALUES ('a', 0.2)""")
    expected = None if connect is duckdb.connect else pytest.approx(0.5)  # to DuckDB, the row is in both groups
    for table in (name, ("main", name)):
        assert database.execute(fit.to_sql(table, columns=[])).fetchall() == [(expected,)]
    database.close()


def test_text_in_sqlite_is_no_probability(in_sqlite, past):
    found = in_sqlite(pl.DataFrame({"a": ["", "n/a"]}), past.calib.fit_rake({"a": 0.5}).to_sql("rows"))
    assert found["a"].to_list() == [None, None]


def test_what_cannot_become_sql(in_duckdb, past):
    computed = past.calib.fit_rake({"a": 0.5}, by=(pl.col("w") > 1).alias("heavy"))
    with pytest.raises(calib.InputError, match="'heavy' from an expression"):
        computed.to_sql("rows")
    found = in_duckdb(past.with_columns(heavy=pl.col("w") > 1), computed.to_sql("rows", columns=["heavy"]))
    assert found["a"].mean() == pytest.approx(0.5)
    fit = past.calib.fit_rake({"a": 0.5}, by="g")
    for table in ("", "a\0", (), None):
        with pytest.raises(calib.InputError, match="name in SQL"):
            fit.to_sql(table)
    with pytest.raises(calib.InputError, match="already has"):
        fit.to_sql("rows", suffix="2", columns=["a2"])
    with pytest.raises(calib.InputError, match="case"):
        fit.rename({"g": "A"}).to_sql("rows")


@pytest.mark.parametrize("dtype", [pl.Duration, pl.Binary])
def test_a_key_of_a_type_that_databases_do_not_share_is_refused(dtype):
    rows = pl.DataFrame({"a": [0.2, 0.4], "k": pl.Series([1, 2]).cast(dtype)})
    fit = rows.calib.fit_rake({"a": 0.5}, by="k")
    with pytest.raises(calib.InputError, match=f"The key 'k' is {dtype}.*which databases do not share"):
        fit.to_sql("rows")


def test_a_new_name_that_the_table_has_already_is_refused(run, past):
    query = past.calib.fit_weights(SIZES).to_sql("rows")
    with pytest.raises((duckdb.Error, sqlite3.Error, psycopg.Error), match=r"(?i)ambiguous"):
        run(past.with_columns(calibrated_weight=9.0), query)


def test_a_new_name_may_equal_one_of_the_querys_own(run, past):
    fit = past.calib.fit_weights(SIZES, alias="place")
    assert run(past, fit.to_sql("rows"))["place"].sum() == pytest.approx(600)
