import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, settings

import polars_calib  # noqa: F401
from polars_calib import frames
from polars_calib.raking import class_shifts
from polars_calib.scoring import ordering
from polars_calib.solver import blocks
from polars_calib.streaming import bin_sums, joining, passes, sorting, spool, summing

FIXTURES = Path(__file__).parent.parent / "fixtures"

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=[pl.DataFrame, pl.LazyFrame])
def call(request):
    """Runs a method on a DataFrame or a LazyFrame, which must give its own kind and the schema that it announced."""

    def run(frame, method, *arguments, **options):
        frame = pl.DataFrame(frame)
        result = getattr((frame.lazy() if request.param is pl.LazyFrame else frame).calib, method)(
            *arguments, **options
        )
        assert isinstance(result, request.param)
        collected = result.lazy().collect()
        assert collected.schema == result.collect_schema()
        return collected

    return run


@pytest.fixture
def tiny_memory(monkeypatch):
    """Makes a few thousand rows take the paths of billions: many batches, spooling and merged sorts."""
    monkeypatch.setattr(passes, "BATCH_ROWS", 257)
    monkeypatch.setattr(ordering, "STRETCH_ROWS", 129)
    monkeypatch.setattr(blocks, "FEWEST_SORTED", 0)
    monkeypatch.setattr(blocks, "SHORTEST_SORTED_RUN", 5)
    monkeypatch.setattr(blocks, "MOST_CACHED_CELLS", 100)
    monkeypatch.setattr(summing, "BATCH_ROWS", 257)
    monkeypatch.setattr(summing, "BINS_PER_SLICE", 1)
    monkeypatch.setattr(joining, "MOST_JOINED_ROWS", 2)
    monkeypatch.setattr(class_shifts, "MANY_GROUPS", 4)
    monkeypatch.setattr(frames, "FEW_ROWS", 0)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 60_000)
    monkeypatch.setattr(sorting, "PAGE_ROWS", 64)
    monkeypatch.setattr(bin_sums, "MOST_DENSE_VALUES", 2000)
    monkeypatch.setattr(bin_sums, "MOST_WAITING_VALUES", 2000)
    with pl.Config(streaming_chunk_size=500):
        yield


def _stored(name):
    return pytest.fixture(name=name)(lambda: pl.read_parquet(FIXTURES / f"{name}.parquet"))


voters, county_totals, forecasters, dirichlet = map(_stored, ["voters", "county_totals", "forecasters", "dirichlet"])
poll = _stored("poll")


@pytest.fixture
def fixtures():
    return FIXTURES


@pytest.fixture
def script(tmp_path):
    """Runs Python in a process of its own, which must end well, and gives what it printed."""

    def run(code, **variables):
        program = "import numpy as np, polars as pl, polars_calib as calib\n" + textwrap.dedent(code)
        command = [sys.executable, "-c", program]
        # The limit only turns a deadlock into a failure.
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True, timeout=120)

    return run


@pytest.fixture
def damaged(tmp_path, forecasters):
    """A folder of three files. The last has a sound footer, but one of its later pages is not."""
    folder = tmp_path / "damaged"
    folder.mkdir()
    for name in "abc":
        forecasters.write_parquet(folder / f"{name}.parquet", row_group_size=1000)
    last_group = pq.read_metadata(folder / "c.parquet").row_group(5)
    with (folder / "c.parquet").open("r+b") as file:
        file.seek(last_group.column(forecasters.columns.index("calibrated")).data_page_offset + 30)
        file.write(b"\xff" * 200)
    return folder


@pytest.fixture
def games():
    """Two continuous forecasters, with groups and weights."""
    rng = np.random.default_rng(0)
    p = rng.beta(2, 2, 3000)
    columns = {"p": p, "q": p**2, "y": rng.random(3000) < p**1.3, "w": rng.integers(0, 4, 3000)}
    return pl.DataFrame(columns | {"g": rng.choice(["a", "b", "c"], 3000)})


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, default=200, help="how many random problems each solver test runs")
