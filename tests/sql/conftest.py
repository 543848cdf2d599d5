"""Functions that run a query on a table named `rows`, one for each database."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import date, time
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import psycopg
import pytest
from psycopg import sql

POSTGRES_TYPES = {
    pl.Boolean: "BOOLEAN",
    pl.Int64: "BIGINT",
    pl.UInt32: "BIGINT",
    pl.Float32: "REAL",
    pl.Float64: "DOUBLE PRECISION",
    pl.Decimal: "NUMERIC",
    pl.Date: "DATE",
    pl.Time: "TIME",
    pl.String: "TEXT",
    pl.Categorical: "TEXT",
    pl.Enum: "TEXT",
}


@pytest.fixture(params=["in_duckdb", "in_sqlite", "in_postgres"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def in_duckdb():
    def run(rows, query):
        with duckdb.connect() as database:
            database.register("rows", rows)
            return database.sql(query).pl()

    return run


@pytest.fixture
def in_sqlite():
    def stored(value):
        return str(value) if isinstance(value, date | time) else float(value) if isinstance(value, Decimal) else value

    def run(rows, query):
        names = ", ".join('"' + name.replace('"', '""') + '"' for name in rows.columns)
        values = [list(map(stored, row)) for row in rows.iter_rows()]
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"CREATE TABLE rows ({names})")
            database.executemany(f"INSERT INTO rows VALUES ({', '.join('?' * rows.width)})", values)
            return frame_from(database.execute(query))

    return run


def frame_from(cursor):
    """Of several columns with one name, the first counts."""
    found = cursor.fetchall()
    columns = {}
    for place, (name, *_) in enumerate(cursor.description):
        columns.setdefault(name, [row[place] for row in found])
    return pl.DataFrame(columns, strict=False)


def type_in_postgres(dtype):
    if dtype == pl.Datetime:
        return "TIMESTAMPTZ" if dtype.time_zone else "TIMESTAMP"
    if dtype in (pl.List, pl.Array):
        return type_in_postgres(dtype.inner) + "[]"
    return POSTGRES_TYPES[dtype.base_type()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="session")
def postgres():
    pg_ctl = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    if pg_ctl is None:
        pytest.skip("needs PostgreSQL's server")
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            subprocess.run([pg_ctl, "--pgdata", "data", *arguments], cwd=folder, user=user, check=True)

        control("init", "--options", "--username tests --auth trust --encoding UTF8 --no-locale --no-sync")
        control("start", "--log", "log", "--options", f"-h 127.0.0.1 -p {port} -k ''")
        try:
            with psycopg.connect(host="127.0.0.1", port=port, user="tests", dbname="postgres") as connection:
                yield connection
        finally:
            control("stop", "--mode", "immediate")


@pytest.fixture
def in_postgres(postgres):
    def run(rows, query):
        columns = [
            sql.SQL("{} {}").format(sql.Identifier(name), sql.SQL(type_in_postgres(dtype)))
            for name, dtype in rows.schema.items()
        ]
        with postgres.transaction(force_rollback=True), postgres.cursor() as cursor:
            cursor.execute(sql.SQL("CREATE TABLE rows ({})").format(sql.SQL(", ").join(columns)))
            with cursor.copy("COPY rows FROM STDIN") as copy:
                for row in rows.iter_rows():
                    copy.write_row(row)
            return frame_from(cursor.execute(query))

    return run
