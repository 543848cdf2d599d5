import os
import subprocess
import sys

import polars as pl

import polars_calib  # noqa: F401


def score(folder, forecast):
    pl.DataFrame({"p": [0.2, forecast], "y": [0, 1]}).write_parquet(folder / "rows.parquet")
    command = [sys.executable, "-m", "polars_calib", "score", "rows.parquet", "--forecast", "p", "--outcome", "y"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_command_on_good_rows_does_not_import_pandas(tmp_path):
    (tmp_path / "pandas.py").write_text("raise SystemExit('pandas was imported')")
    done = score(tmp_path, 0.5)
    assert (done.returncode, done.stderr) == (0, "")


def test_pandera_still_explains_bad_rows(tmp_path):
    done = score(tmp_path, 7.0)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Column 'p' must hold probabilities")


def test_a_command_that_reads_no_rows_does_not_import_pandera(tmp_path):
    (tmp_path / "pandera.py").write_text("raise SystemExit('Pandera was imported')")
    pl.DataFrame({"p": [0.2, 0.4]}).calib.fit_rake({"p": 0.5}).write_parquet(tmp_path / "fit.parquet")
    command = [sys.executable, "-m", "polars_calib", "sql", "fit.parquet", "--table", "scores"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
