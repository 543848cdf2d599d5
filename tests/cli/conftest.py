import shlex
import shutil
from pathlib import Path

import pytest

from polars_calib.cli.commands import run


@pytest.fixture
def shell(tmp_path, fixtures, monkeypatch, capsys):
    """Runs a command among copies of the fixtures, checks its exit code, and returns what it printed."""
    for path in fixtures.glob("*.parquet"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def command(line, code=0):
        found, printed = run(shlex.split(line)), capsys.readouterr()
        assert found == code, printed.err
        assert bool(printed.err) == bool(code)
        return printed.err if code else printed.out

    return command


@pytest.fixture
def refused(shell):
    """Runs a command that must fail and change no file, and returns its message."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def command(line, code=2):
        before = contents()
        message = shell(line, code)
        assert contents() == before
        return message

    return command
