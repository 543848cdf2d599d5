import re
from concurrent.futures import ThreadPoolExecutor

import duckdb
import polars as pl
import pytest

import polars_calib as calib

ROWS = pl.DataFrame({"p": [0.5]})
TABLES = {
    "pl.from_pandas(df)": lambda: pytest.importorskip("pandas").DataFrame({"p": [0.5]}),
    "pl.from_arrow(table)": ROWS.to_arrow,
    "relation.pl()": lambda: duckdb.sql("SELECT 0.5 AS p"),
}
USES = [
    calib.Calib,
    calib.Margin,
    ROWS.calib.rake,
    ROWS.calib.exact_posterior,
    ROWS.calib.rake_weights,
    lambda table: ROWS.calib.rake([table]),
    lambda table: ROWS.calib.rake_weights([table]),
    lambda table: ROWS.calib.poststratify(table, by="p"),
    lambda table: ROWS.calib.estimate("p", margins=table),
    lambda table: calib.Partitions(table, executor=ThreadPoolExecutor()),
    lambda table: calib.Partitions([table], executor=ThreadPoolExecutor()),
]


@pytest.mark.parametrize("conversion", TABLES)
@pytest.mark.parametrize("use", USES)
def test_the_message_shows_the_conversion(use, conversion):
    with pytest.raises(calib.InputError, match=re.escape(conversion)):
        use(TABLES[conversion]())
