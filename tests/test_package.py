import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib

ROOT = Path(__file__).parent.parent
STORED = Path(__file__).parent / "stored"
LAYERS = [
    "errors",
    "arrays",
    "inputs",
    "execution",
    "scoring",
    "fitting",
    "raking",
    "reporting",
    "schemas",
    "expressions",
    "namespace",
    "cli",
]


def test_imports_run_one_way():
    for place, layer in enumerate(LAYERS):
        files = [*ROOT.glob(f"polars_calib/{layer}.py"), *ROOT.glob(f"polars_calib/{layer}/*.py")]
        imported = {name for file in files for name in re.findall(r"^from polars_calib\.(\w+)", file.read_text(), re.M)}
        assert files and imported <= set(LAYERS[: place + 1]), layer


def test_the_import_and_the_main_jobs_load_nothing_heavy():
    program = """
import sys, polars as pl, polars_calib.cli.commands
pl.DataFrame({"p": [0.2, 0.6], "y": [0, 1]}).calib.rake({"p": 0.5}).calib.score("p", "y")
print(sorted({"scipy", "altair", "pandas", "dask", "pandera", "pyarrow"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_the_fixtures_are_what_their_script_writes(fixtures, tmp_path):
    subprocess.run([sys.executable, fixtures / "generate.py", tmp_path], check=True)
    written = list(tmp_path.iterdir())
    assert len(written) == 4
    for path in written:
        assert_frame_equal(pl.read_parquet(path), pl.read_parquet(fixtures / path.name), rel_tol=1e-12)


@pytest.mark.parametrize("name, column, mean", [("rake", "white", 0.5), ("isotonic", "turnout", None)])
def test_format_1_fits_still_open(voters, name, column, mean):
    fit = calib.read_fit(STORED / f"{name}_fit_format_1.parquet")
    assert voters.calib.apply(fit)[column].mean() == approx(mean or voters["voted"].mean())
    assert fit.diagnostics["rows"].sum() == voters.height


def test_format_1_bucket_tables_still_open(voters):
    expected = voters.calib.score("turnout", "voted", buckets=calib.Uniform(5))
    assert_frame_equal(pl.read_parquet(STORED / "buckets_format_1.parquet").calib.rollup(), expected)
