import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.cli.commands import run
from polars_calib.storage.datasets import Dataset
from polars_calib.storage.listing import fixed_start, visible_files

TARGET = ["--target", "turnout=0.5", "--by", "county"]
COMMAND = [sys.executable, "-m", "polars_calib"]


@pytest.fixture
def expected(voters):
    return voters.calib.rake({"turnout": 0.5}, by="county")


@pytest.fixture
def hive(voters, tmp_path):
    """As Spark writes it: the key is only in the path, and markers lie around."""
    voters.lazy().sink_parquet(pl.PartitionBy(tmp_path / "in", key="county", include_key=False), mkdir=True)
    (tmp_path / "in" / "_SUCCESS").touch()
    return tmp_path / "in"


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*.parquet", "county=*"])
def test_hive_keys_keep_their_zeros(hive, expected, tmp_path, pattern):
    assert run(["rake", str(hive / pattern), str(tmp_path / "out"), *TARGET, "--partition-by", "county"]) == 0
    assert (tmp_path / "out" / "county=01001").is_dir()
    assert_frame_equal(pl.read_parquet(tmp_path / "out").sort("voter"), expected, check_column_order=False)


def test_partitions_take_keys_from_paths(hive, voters):
    with ThreadPoolExecutor(2) as executor:
        found = calib.Partitions.scan_parquet(hive, executor=executor).calib.score("turnout", "voted", by="county")
    assert_frame_equal(found, voters.calib.score("turnout", "voted", by="county"))


def test_a_folder_is_replaced_only_if_nothing_else_is_lost(hive, fixtures, expected, tmp_path, capsys):
    assert run(["rake", str(fixtures / "voters.parquet"), str(hive), *TARGET]) == 1
    assert "would be lost" in capsys.readouterr().err
    assert run(["rake", str(hive), str(hive), *TARGET, "--partition-by", "age"]) == 0
    assert_frame_equal(pl.read_parquet(hive).sort("voter"), expected, check_column_order=False)
    assert list(tmp_path.iterdir()) == [hive]


def test_delta_source(voters, expected, tmp_path):
    voters.write_delta(tmp_path)
    assert_frame_equal(
        pl.scan_delta(str(tmp_path)).calib.rake({"turnout": 0.5}, by="county").collect().sort("voter"), expected
    )


@pytest.mark.parametrize("fault, message", [("truncated", "truncated"), ("schema", "schemas differ in 'age'")])
def test_a_bad_file_is_named_and_nothing_is_written(voters, tmp_path, capsys, fault, message):
    voters.write_parquet(tmp_path / "a.parquet")
    (voters.drop("age") if fault == "schema" else voters).write_parquet(bad := tmp_path / "b.parquet")
    bad.write_bytes(bad.read_bytes()[: -100 if fault == "truncated" else None])
    assert run(["rake", str(tmp_path / "*.parquet"), str(tmp_path / "out.csv"), *TARGET]) == 1
    assert message in (error := capsys.readouterr().err) and "b.parquet" in error
    assert len(list(tmp_path.iterdir())) == 2


def test_a_full_disk_leaves_the_old_output(fixtures, tmp_path):
    (output := tmp_path / "out.parquet").write_text("old")
    result = subprocess.run(
        [*COMMAND, "rake", fixtures / "voters.parquet", output, *TARGET],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert result.returncode == 1 and "too large" in result.stderr and "Traceback" not in result.stderr
    assert output.read_text() == "old" and list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_the_old_output(voters, tmp_path, number):
    pl.concat([voters] * 200).write_parquet(source := tmp_path / "in.parquet")
    (output := tmp_path / "out.csv").write_text("old")
    with subprocess.Popen([*COMMAND, "rake", source, output, *TARGET], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(draft.stat().st_size for draft in tmp_path.glob(".*.draft")):
            time.sleep(0.002)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert output.read_text() == "old" and sorted(tmp_path.iterdir()) == [source, output]


@pytest.mark.parametrize(
    "source, other",
    [
        ("lake", "_archive/old.parquet"),
        ("lake/part-00000.parquet", "part-00001.parquet"),
        (None, "other/part-00000.parquet"),
    ],
)
def test_files_that_were_not_read_are_never_replaced(voters, fixtures, tmp_path, source, other):
    for name in ("part-00000.parquet", other):
        voters.write_parquet(tmp_path / "lake" / name, mkdir=True)
    source = tmp_path / source if source else fixtures / "voters.parquet"
    assert run(["rake", str(source), str(tmp_path / "lake"), *TARGET]) == 1
    assert pl.read_parquet(tmp_path / "lake" / other).equals(voters)


@pytest.mark.parametrize("folder", [r"..\data", r"C:\_work\.data", r".\data"])
def test_a_windows_glob_hides_only_what_its_wildcards_match(folder):
    files = [PureWindowsPath(folder, name) for name in ["a.parquet", "_b.parquet", r".draft\c.parquet", "Thumbs.db"]]
    start = fixed_start(PureWindowsPath(folder, "*.parquet"))
    assert visible_files(files, below=start) == files[:1]


def test_a_glob_may_start_in_the_folder_above(hive, monkeypatch):
    monkeypatch.chdir(hive)
    assert len(Dataset("../in/*/*.parquet").files) == len(Dataset(hive).files)
