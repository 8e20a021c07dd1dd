"""X before it is placed on a device: a NumPy or JAX array, a CSR array, or `Codes`. Each takes `X[rows]`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.sparse

from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.coded import Coded
from jaxlogreg.matrix.dense import place_dense
from jaxlogreg.matrix.sparse import Sparse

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

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        with_reference = np.concatenate([coef, np.zeros_like(coef[:1])])
        return np.asarray(
            self.numbers @ coef[self.number_columns] + sum(with_reference[column] for column in self.codes.T)
        )


def place(X: HostMatrix, device: Any = None, precision: Any = None, borrow: bool = True) -> Matrix:
    """X on a device. See `place_dense`."""
    if scipy.sparse.issparse(X):
        return Sparse.of(X, device, borrow)
    if isinstance(X, Codes):
        columns, codes = jax.device_put((X.number_columns, X.codes), device)
        return Coded(place_dense(X.numbers, device, precision, borrow), columns, codes, X.n_columns)
    return place_dense(X, device, precision, borrow)


def place_alike(
    parts: Sequence[HostMatrix], devices: Sequence[Any], precision: Any, bound: Callable[[int], int]
) -> list[Matrix]:
    """Parts with as many rows each, placed with one structure, so that one compiled pass serves them all.

    `bound` raises a size to one that suits the parts that are placed elsewhere, or later.
    """
    borrow = devices[0] is None  # a borrowed buffer cannot be a shard
    if not scipy.sparse.issparse(parts[0]):
        return [place(part, device, precision, borrow) for part, device in zip(parts, devices, strict=True)]
    n_entries = bound(max(int(part.nnz) for part in parts))
    placed = [Sparse.of(part, device, borrow, n_entries) for part, device in zip(parts, devices, strict=True)]
    longest_row = bound(max(part.longest_row for part in placed))
    in_block = min(bound(max(part.entries_in_block for part in placed)), max(n_entries, 1))
    return [replace(part, longest_row=longest_row, entries_in_block=in_block) for part in placed]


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


def slices(X: HostMatrix) -> Iterator[tuple[int, HostMatrix]]:
    """(first row, rows) in host memory, small enough to convert to float64."""
    size = max(1, _CELLS_IN_SLICE // stored_width(X))
    for start in range(0, max(X.shape[0], 1), size):
        rows = X[start : start + size]
        yield start, np.asarray(rows) if isinstance(rows, jax.Array) else rows


def first_non_finite(X: HostMatrix) -> tuple[int, int, float] | None:
    """(row, column, value) of the first NaN or infinity."""
    for start, part in slices(X):
        if scipy.sparse.issparse(part):
            entries = part.tocoo()
            for at in np.flatnonzero(~np.isfinite(entries.data))[:1]:
                return start + int(entries.row[at]), int(entries.col[at]), float(entries.data[at])
            continue
        numbers, columns = (part.numbers, part.number_columns) if isinstance(part, Codes) else (part, range(X.shape[1]))
        if not (finite := np.isfinite(numbers)).all():
            row, column = np.argwhere(~finite)[0]
            return start + int(row), int(columns[column]), float(numbers[row, column])
    return None
