"""X as it was given: a NumPy or JAX array, a CSR array, or `Codes`. Each takes `X[rows]`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.coded import Coded
from jaxlogreg.matrix.csr import Csr
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.programs import fetch, in_xla

HostMatrix: TypeAlias = Any
_CELLS_IN_SLICE = 1 << 20


@dataclass(frozen=True)
class Codes:
    """The host's side of `Coded`."""

    numbers: np.ndarray
    number_columns: np.ndarray
    codes: np.ndarray
    n_columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.n_columns

    @property
    def dtype(self) -> np.dtype:
        return self.numbers.dtype

    def __getitem__(self, rows: Any) -> "Codes":
        return replace(self, numbers=self.numbers[rows], codes=self.codes[rows])

    def with_level(self, category: int, code: int) -> "Codes":
        """With every row at one level of one category."""
        codes = self.codes.copy()
        codes[:, category] = code
        return replace(self, codes=codes)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        with_reference = np.concatenate([coef, np.zeros_like(coef[:1])])
        return np.asarray(
            self.numbers @ coef[self.number_columns] + sum(with_reference[column] for column in self.codes.T)
        )


def as_matrix(X: HostMatrix, precision: Any = None) -> Matrix:
    """In the layout that computes with it. Nothing is copied, or sent to a device."""
    if scipy.sparse.issparse(X):
        return Csr.of(X)
    if isinstance(X, Codes):
        return Coded(Dense(X.numbers, precision), X.number_columns, X.codes, X.n_columns)
    return Dense(X, precision)


def work_of(X: HostMatrix) -> Work:
    """Of one fit of two classes."""
    matrix = as_matrix(X)
    return Work(X.shape[0], matrix.width, layout=matrix.layout)


def concatenate(parts: Sequence[HostMatrix]) -> HostMatrix:
    """The rows of all the parts, in new memory."""
    if scipy.sparse.issparse(parts[0]):
        return scipy.sparse.vstack(parts, format="csr")
    if isinstance(parts[0], Codes):
        return replace(
            parts[0], numbers=concatenate([p.numbers for p in parts]), codes=concatenate([p.codes for p in parts])
        )
    return np.concatenate(parts)


def stored_width(X: HostMatrix) -> int:
    """The numbers stored for an average row."""
    if scipy.sparse.issparse(X):
        return max(1, int(2 * X.nnz // max(X.shape[0], 1)))
    return max(1, X.numbers.shape[1] + X.codes.shape[1] if isinstance(X, Codes) else int(X.shape[1]))


def slices(X: HostMatrix, cells: int = _CELLS_IN_SLICE, beside: int = 0) -> Iterator[tuple[int, HostMatrix]]:
    """(first row, rows) in host memory, small enough to convert to float64 with `beside` more numbers a row."""
    size = max(1, cells // (stored_width(X) + beside))
    for start in range(0, max(X.shape[0], 1), size):
        rows = X[start : start + size]
        yield start, np.asarray(rows) if isinstance(rows, jax.Array) else rows


def first_non_finite(X: HostMatrix) -> tuple[int, int, float] | None:
    """(row, column, value) of the first NaN or infinity."""
    if isinstance(X, jax.Array):
        with jax.enable_x64(X.dtype.itemsize == 8):
            row, column, value = fetch(in_xla(_first_on_device, (), X))
        return None if np.isfinite(value) else (int(row), int(column), float(value))
    if scipy.sparse.issparse(X):
        for at in np.flatnonzero(~np.isfinite(X.data[: X.nnz]))[:1]:
            return int(np.searchsorted(X.indptr, at, "right")) - 1, int(X.indices[at]), float(X.data[at])
        return None
    for start, part in slices(X):
        numbers, columns = (part.numbers, part.number_columns) if isinstance(part, Codes) else (part, range(X.shape[1]))
        if not (finite := np.isfinite(numbers)).all():
            row, column = np.argwhere(~finite)[0]
            return start + int(row), int(columns[column]), float(numbers[row, column])
    return None


def _first_on_device(X: Any) -> tuple[Any, Any, Any]:
    """The value is 0 if all are finite. A sum tells that soonest, though it may also have overflowed."""

    def search() -> tuple[Any, Any, Any]:
        row = jnp.argmin(jnp.isfinite(X).all(1))
        values = jnp.where((jnp.arange(len(X)) == row)[:, None], X, 0).sum(0)  # a sharded X cannot be indexed
        return row, jnp.argmin(jnp.isfinite(values)), values.sum(where=~jnp.isfinite(values))

    return jax.lax.cond(jnp.isfinite(X.sum()), lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(search)), search)
