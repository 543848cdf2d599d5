"""The clock and the table."""

import time

import numpy as np


def best(work, budget=2.0, most=30):
    """The best of several runs after a warm-up, and the result. Work slower than the budget runs twice."""
    result, times = work(), []
    while not times or (sum(times) < budget and len(times) < most):
        del result
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def same(ours, theirs, atol):
    np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), rtol=0, atol=atol)


def ms(seconds):
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 1}f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))
