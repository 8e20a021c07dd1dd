"""Seeded problems, and the float64 objective by which every contender is judged."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import logsumexp


def labels_for(X: Any, classes: int, random: np.random.Generator) -> np.ndarray:
    z = np.asarray(X @ random.standard_normal((X.shape[1], classes)).astype(X.dtype))
    return (1.5 * (z - z.mean(0)) / z.std(0) + random.gumbel(size=z.shape) - np.linspace(0, 1, classes)).argmax(1)


def dense(
    rows: int, columns: int, classes: int = 2, dtype: str = "float32", unscaled: bool = False, seed: int = 0
) -> tuple[Any, Any]:
    """An autoregression along each row, so that neighbouring columns correlate at 0.9."""
    random = np.random.default_rng(seed)
    X = np.empty((rows, columns), dtype)
    for strip in np.array_split(X, max(1, X.size >> 20)):
        values = random.standard_normal(strip.shape[::-1], np.float32)
        for column in range(1, columns):
            values[column] = 0.9 * values[column - 1] + np.sqrt(1 - 0.9**2) * values[column]
        strip[:] = values.T
    y = labels_for(X, classes, random)
    if unscaled:
        X += 3
        X *= np.geomspace(0.1, 100, columns, dtype=dtype)
    return X, y


def words(rows: int, columns: int, per_row: int) -> tuple[Any, Any]:
    """Sparse rows of unit length, whose columns fall off in frequency as words do."""
    random = np.random.default_rng(0)
    ranks = (10 * (1 + columns / 10) ** random.random(rows * per_row) - 10).astype(np.int32)
    X = scipy.sparse.csr_matrix(
        (np.full(len(ranks), per_row**-0.5), ranks, np.arange(rows + 1) * per_row), (rows, columns)
    )
    X.sum_duplicates()
    return X, labels_for(X, 2, random)


def synthetic(**description: Any) -> tuple[Any, Any]:
    return (words if "per_row" in description else dense)(**description)


def objective(X: Any, y: np.ndarray, coef: Any, intercept: Any, l2: float = 1.0, l1: float = 0.0) -> float:
    coef, total = np.atleast_2d(np.asarray(coef, float)), 0.0
    for start in range(0, len(y), 1 << 15):
        rows = slice(start, start + (1 << 15))
        z = X[rows].astype(float) @ coef.T + np.asarray(intercept, float)
        own = np.take_along_axis(z, y[rows, None], 1)[:, 0] if len(coef) > 1 else y[rows] * z[:, 0]
        total += ((logsumexp(z, axis=1) if len(coef) > 1 else np.logaddexp(0, z[:, 0])) - own).sum()
    return float(total + (l2 * coef**2 / 2 + l1 * abs(coef)).sum())
