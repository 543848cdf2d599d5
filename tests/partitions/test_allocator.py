from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pytest import approx

import polars_calib as calib
from polars_calib.partitions import allocator
from polars_calib.partitions.parts import on_worker

TRIM, MMAP = -1, -3  # from malloc.h
AS_DASK_STARTS = {TRIM: 65536, MMAP: 128 << 10}
WHILE_A_TASK_RUNS = {TRIM: 64 << 20, MMAP: 32 << 20}


@pytest.fixture
def limits(monkeypatch):
    """What `mallopt` has been told, in a process like a Dask worker. The real allocator is left alone."""
    told = {}
    libc = SimpleNamespace(mallopt=told.__setitem__)
    monkeypatch.setattr(allocator, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    return told


def test_the_limits_are_raised_only_while_a_task_runs(limits):
    assert on_worker(limits.copy) == WHILE_A_TASK_RUNS
    assert limits == AS_DASK_STARTS


def test_the_limits_come_back_after_a_task_fails(limits):
    with pytest.raises(ZeroDivisionError):
        on_worker(lambda: 1 / 0)
    assert limits == AS_DASK_STARTS


def test_the_users_own_limits_come_back(limits, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "4096")
    on_worker(limits.copy)
    assert limits == {TRIM: 0, MMAP: 4096}


@pytest.mark.parametrize("value", [None, "", "-1", "64k"])
def test_nothing_changes_without_a_plain_trim_threshold(limits, monkeypatch, value):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_")
    if value is not None:
        monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", value)
    on_worker(limits.copy)
    assert limits == {}


def test_nothing_changes_without_glibc(limits, monkeypatch):
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("", ""))
    on_worker(limits.copy)
    assert limits == {}


def test_tasks_side_by_side_leave_the_limits_as_they_were(limits, games, tmp_path):
    for number, part in enumerate(games.iter_slices(500)):
        part.write_parquet(tmp_path / f"{number}.parquet")
    with ThreadPoolExecutor(3) as pool:
        parts = calib.Partitions.scan_parquet(tmp_path, executor=pool, partition_rows=500)
        found = parts.calib.score("p", "y")
    assert found["brier"].item() == approx(((games["p"] - games["y"]) ** 2).mean())
    assert limits == AS_DASK_STARTS
