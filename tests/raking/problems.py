"""Seeded random raking problems, with reachability decided by a linear programme."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse
from scipy.optimize import linprog

import polars_calib as calib


@dataclass
class Problem:
    m: np.ndarray
    weight: np.ndarray
    levels: list  # for each margin, each row's level
    shares: list  # for each margin, levels by classes
    reachable: bool | None  # None if it is too close for the linear programme to call

    def rake(self):
        names = [f"c{j}" for j in range(self.m.shape[1])]
        keys = {f"k{place}": level for place, level in enumerate(self.levels)}
        frame = pl.DataFrame(self.m, schema=names, orient="row").with_columns(w=self.weight, **keys)
        tables = [pl.DataFrame(shares, schema=names, orient="row") for shares in self.shares]
        margins = [calib.Margin(table.with_row_index(key), by=key) for key, table in zip(keys, tables, strict=True)]
        return frame.calib.rake(margins, weight="w")[names].to_numpy()

    def check(self):
        """Raise AssertionError unless a reachable problem is solved and an unreachable one refused."""
        try:
            q = self.rake()
        except calib.CalibError as error:
            assert not self.reachable, error
            assert self.reachable is None or isinstance(error, calib.InfeasibleError), error
            return
        assert self.reachable is not False
        assert (q[self.m == 0] == 0).all()
        for level, shares in zip(self.levels, self.shares, strict=True):
            np.testing.assert_allclose(means(q, self.weight, level), shares, rtol=1e-9, atol=0)


def means(q, weight, level):
    return (
        np.column_stack([np.bincount(level, column * weight) for column in q.T]) / np.bincount(level, weight)[:, None]
    )


def random_problem(seed):
    rng = np.random.default_rng(seed)
    rows, classes = rng.choice([1, 2, 5, 20, 100]), rng.choice([2, 3, 4, 8, 30], p=[0.3, 0.3, 0.15, 0.15, 0.1])
    m = softmax(rng.normal(0, rng.choice([1, 5, 30, 150]), (rows, classes)).clip(-340, 340))
    m *= (rng.random(m.shape) > rng.choice([0, 0.3, 0.7])) | (m == m.max(axis=1, keepdims=True))
    m /= m.sum(axis=1, keepdims=True)
    weight = 10 ** rng.uniform(-1, 1, rows) if rng.random() < 0.5 else 10 ** rng.uniform(-6, 6, rows)
    sizes = rng.choice([1, 3, 10], rng.choice([1, 1, 1, 2, 3]))
    levels = [np.unique(rng.integers(0, size, rows), return_inverse=True)[1] for size in sizes]
    # Targets are the means of a matrix that keeps the zeros, and so is a witness, or of one that may not.
    witness = rng.random() < 0.6
    logs = rng.normal(0, rng.choice([1, 4, 10]), (rows, classes)) + rng.normal(0, rng.choice([0, 8]), classes)
    q = softmax(np.where((m > 0) | (not witness), logs, -np.inf))
    if witness and rng.random() < 0.2:  # on the edge: reachable only in the limit, or with targets of 0
        q = (q == q.max(axis=1, keepdims=True)) * 1.0
    shares = [means(q, weight, level) for level in levels]
    return Problem(
        m, weight, levels, shares, True if witness or m.all() else by_linear_programme(m, weight, levels, shares)
    )


def softmax(logs):
    q = np.exp(logs - logs.max(axis=1, keepdims=True))
    return q / q.sum(axis=1, keepdims=True)


def by_linear_programme(m, weight, levels, shares):
    """False if no matrix with m's zeros comes within 1e-5 of the shares, and None if one does."""
    rows, classes = m.shape
    to_means = [sparse.csr_array((weight / np.bincount(k, weight)[k], (k, np.arange(rows)))) for k in levels]
    sums = sparse.kron(sparse.vstack(to_means), sparse.eye(classes))
    goal, miss = np.concatenate(shares).ravel(), -np.ones((sums.shape[0], 1))
    result = linprog(
        np.append(np.zeros(m.size), 1),
        A_ub=sparse.vstack([sparse.hstack([sums, miss]), sparse.hstack([-sums, miss])]),
        b_ub=np.concatenate([goal, -goal]),
        A_eq=sparse.hstack([sparse.kron(sparse.eye(rows), np.ones((1, classes))), np.zeros((rows, 1))]),
        b_eq=np.ones(rows),
        bounds=[(0, int(value > 0)) for value in m.ravel()] + [(0, None)],
    )
    return False if result.success and result.fun > 1e-5 else None
