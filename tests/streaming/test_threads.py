from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from threadpoolctl import ThreadpoolController

from polars_calib.streaming.threads import one_blas_thread


@pytest.fixture
def blas_threads():
    """Tells how many threads NumPy uses, starting from 2."""
    blas = ThreadpoolController().select(user_api="blas")
    of_numpy = blas.select(filepath=[each["filepath"] for each in blas.info() if "numpy" in each["filepath"]])
    if not of_numpy.info():
        pytest.skip("NumPy brings no BLAS library of its own here")
    with ThreadPoolExecutor(1) as pool:  # while the thread that set a limit lives, no other can change it
        limit = pool.submit(of_numpy.limit, limits=2).result()
    yield lambda: of_numpy.info()[0]["num_threads"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


def test_numpy_gets_its_threads_back(blas_threads):
    with one_blas_thread():
        assert blas_threads() == 1
    assert blas_threads() == 2


def test_numpy_gets_its_threads_back_after_an_error(blas_threads):
    with pytest.raises(KeyboardInterrupt), one_blas_thread():
        raise KeyboardInterrupt
    assert blas_threads() == 2
    with one_blas_thread():
        assert blas_threads() == 1


@pytest.mark.parametrize("leaving", [(0, 1), (1, 0)], ids=["first in, first out", "first in, last out"])
def test_numpy_gets_its_threads_back_from_threads_that_overlap(blas_threads, leaving):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads, holds = [first, second], [one_blas_thread(), one_blas_thread()]
        for thread, hold in zip(threads, holds, strict=True):
            thread.submit(hold.__enter__).result()
        assert blas_threads() == 1
        for place in leaving:
            threads[place].submit(holds[place].__exit__, None, None, None).result()
        assert blas_threads() == 2


def test_a_rake_of_many_classes_leaves_numpy_its_threads(blas_threads, call):
    rows = pl.DataFrame(np.random.default_rng(0).dirichlet(np.ones(150), 40_000))
    call(rows, "rake", dict.fromkeys(rows.columns, 1 / 150))
    assert blas_threads() == 2


@pytest.mark.parametrize("method, targets", [("rake", {"p": 0.5}), ("rake_weights", {"sex": {"f": 0.5, "m": 0.5}})])
def test_on_fit_runs_with_all_of_numpys_threads(blas_threads, call, method, targets):
    seen = []
    rows = {"p": [0.2, 0.4, 0.6], "sex": ["f", "f", "m"]}
    call(rows, method, targets, on_fit=lambda _: seen.append(blas_threads()))
    assert seen == [2]
