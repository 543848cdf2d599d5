import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import rankdata

from polars_calib.arrays import compacted, linked, stable_order

# 1,000 places take 10 bits, so ids of up to 53 bits can share a word with them.
LARGEST_IDS = [0, 255, 256, 2**16 - 1, 2**16, 2**31 - 1, 2**32, 2**53 - 1, 2**53, 2**63 - 1]


@pytest.mark.parametrize("largest", LARGEST_IDS)
def test_equal_ids_keep_their_order_whatever_their_size(largest):
    rng = np.random.default_rng(0)
    distinct = [0, largest, *rng.integers(0, largest, 30, endpoint=True)]
    ids = rng.choice(distinct, 1000)
    expected = sorted(range(1000), key=ids.tolist().__getitem__)
    assert stable_order(ids).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_more_than_65536_ids_are_ordered_and_left_unchanged(dtype):
    ids = np.random.default_rng(0).integers(0, 100_000, 150_000).astype(dtype)
    original = ids.copy()
    assert np.array_equal(stable_order(ids), np.argsort(original, kind="stable"))
    assert np.array_equal(ids, original)


def test_no_ids_have_an_empty_order():
    assert stable_order(np.zeros(0, np.int64)).tolist() == []


@pytest.mark.parametrize("largest", [1, 300, 10**12])
def test_compacted_ids_are_dense_ranks(largest):
    rng = np.random.default_rng(0)
    ids = rng.choice(rng.integers(0, largest, 40), 200)
    assert np.array_equal(compacted(ids), rankdata(ids, "dense") - 1)


@pytest.mark.parametrize("size, pairs", [(1, 0), (50, 30), (500, 450), (60, 20_000)])
def test_linked_items_are_scipys_components(size, pairs):
    rng = np.random.default_rng(size)
    first = rng.integers(0, size, pairs)
    second = (first + 10 * rng.integers(0, size, pairs)) % size
    graph = coo_array((np.ones(pairs), (first, second)), shape=(size, size))
    _, component = connected_components(graph, directed=False)
    _, lowest = np.unique(component, return_index=True)
    assert np.array_equal(linked(size, first, second), lowest[component])
