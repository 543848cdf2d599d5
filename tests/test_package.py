import ast
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib
from polars_calib.cli import options, summaries, transforms
from polars_calib.inputs.margins import KINDS
from polars_calib.recalibration.curves import PARAMETERS
from polars_calib.scoring.bucket_table import LOSS_SUMS, STORED_SUMS
from polars_calib.scoring.schemes import SCHEMES

ROOT = Path(__file__).parent.parent
STORED = Path(__file__).parent / "stored"
LAYERS = [
    ["errors", "arrays", "text", "frames", "intervals", "keys", "key_text", "logs", "once", "polars_threads"],
    ["inputs"],
    ["storage"],
    ["streaming"],
    ["solver", "partitions"],
    ["scoring"],
    ["raking", "weights", "recalibration"],
    ["reporting", "sql", "renaming"],
    ["fit", "schemas", "expressions"],
    ["namespace"],
    ["cli"],
]
HEAVY = {"scipy", "altair", "pandas", "dask", "pandera", "pyarrow"}


def test_imports_run_one_way():
    allowed = set()
    for layer in LAYERS:
        allowed.update(layer)
        for name in layer:
            files = [*ROOT.glob(f"polars_calib/{name}.py"), *ROOT.glob(f"polars_calib/{name}/*.py")]
            text = "".join(file.read_text() for file in files)
            assert files and set(re.findall(r"from polars_calib\.(\w+)", text)) <= allowed, name


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_command_line_uses_only_the_public_api_the_file_layer_and_small_helpers():
    imported = {name for file in ROOT.glob("polars_calib/cli/*.py") for name in imported_by(file)}
    ours = {name.removeprefix("polars_calib.") for name in imported if name.startswith("polars_calib")}
    others = {name for name in ours if not name.startswith(("cli.", "storage.", "text.", "frames."))}
    assert others - {*calib.__all__, "__version__"} == {"key_text.describe"}  # it words a group's keys


def test_the_command_line_offers_all_that_the_library_has():
    assert options.KINDS == KINDS
    assert list(PARAMETERS) == transforms.METHODS
    assert set(options.SCHEMES.values()) == set(SCHEMES.values())
    assert {*STORED_SUMS, *LOSS_SUMS.values()} <= set(summaries.SUMS_FOR_ROLLUP)


def loaded_by(program):
    report = "import sys; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", f"{program}\n{report}"], capture_output=True, text=True, check=True)
    return HEAVY & set(done.stderr.split())


def test_the_import_and_the_help_load_nothing_heavy():
    assert not loaded_by("from polars_calib.cli.commands import run; run(['score', '--help'])")


def test_the_main_jobs_load_only_pandera():
    job = "import polars as pl, polars_calib; pl.DataFrame({'p': [0.2, 0.6], 'y': [0, 1]}).calib.rake({'p': 0.5})"
    assert loaded_by(f"{job}.calib.score('p', 'y')") == loaded_by("import pandera.polars")


def test_the_fixtures_are_what_their_script_writes(fixtures, tmp_path):
    subprocess.run([sys.executable, fixtures / "generate.py", tmp_path], check=True)
    written = list(tmp_path.iterdir())
    assert {path.name for path in written} == {path.name for path in fixtures.glob("*.parquet")}
    for path in written:
        assert_frame_equal(pl.read_parquet(path), pl.read_parquet(fixtures / path.name), rel_tol=1e-12)


@pytest.mark.parametrize("name, column, mean", [("rake", "white", 0.5), ("isotonic", "turnout", None)])
def test_format_1_fits_still_open(voters, name, column, mean):
    fit = calib.read_fit(STORED / f"{name}_fit_format_1.parquet")
    assert voters.calib.apply(fit)[column].mean() == approx(mean or voters["voted"].mean())
    assert fit.diagnostics["rows"].sum() == voters.height
    assert name != "rake" or fit.shares(pooled=True)["after"][0] == approx(mean)


def test_format_1_bucket_tables_still_open(voters):
    expected = voters.calib.score("turnout", "voted", buckets=calib.Uniform(5))
    assert_frame_equal(pl.read_parquet(STORED / "buckets_format_1.parquet").calib.rollup(), expected)
