import shutil
from pathlib import Path

import polars as pl
import pytest

from polars_calib.storage import datasets

SCORE = "score in --forecast p --outcome y -o out.parquet"


@pytest.fixture
def listed(shell, games, monkeypatch):
    """Each path that is listed. The folder `in` has two files at first, and gains one after each of its listings."""
    Path("in").mkdir()
    games.head(1500).write_parquet("in/a.parquet")
    games.tail(1500).write_parquet("in/b.parquet")
    sources = []
    find_files = datasets.find_files

    def find_and_add(source, access):
        found = find_files(source, access)
        sources.append(str(source))
        shutil.copy("in/a.parquet", f"in/late{len(sources)}.parquet")
        return found

    monkeypatch.setattr(datasets, "find_files", find_and_add)
    return sources


@pytest.mark.parametrize(
    "command",
    [
        "rake in out.parquet --target p=0.4",
        "rake in/*.parquet out.parquet --target p=0.4 --by g",
        "rake in out/ --target p=0.4",
    ],
)
def test_a_transform_writes_the_files_that_it_first_saw(shell, listed, games, command):
    _, source, output, *_ = command.split()
    shell(command)
    assert listed == [source]
    assert pl.read_parquet(output).height == games.height


def test_a_summary_counts_the_files_that_it_first_saw(shell, listed, games):
    shell(SCORE)
    assert listed == ["in"]
    assert pl.read_parquet("out.parquet")["n"].item() == games.height


def test_the_next_command_lists_afresh(shell, listed, games):
    shell(SCORE)
    shell(SCORE)
    assert listed == ["in", "in"]
    assert pl.read_parquet("out.parquet")["n"].item() == games.height + 1500
