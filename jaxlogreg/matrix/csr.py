"""Sparse X in host memory, where SciPy's products are faster than XLA's."""

import copy
import functools
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from jaxlogreg.arrays import Array, as_dtype, pytree, static, weighted_gram
from jaxlogreg.members import each_member
from jaxlogreg.runtime import costs


@pytree
class Csr:
    """SciPy's three arrays, of which a block is a view. SciPy's own slice would be a copy."""

    values: Array
    columns: Array
    starts: Array  # (N + 1,): where each row's entries begin
    n_columns: int = static()
    rows: Array | None = None  # of each entry, where rows are so short that a loop over entries is the faster

    layout: ClassVar[str] = "sparse"

    @classmethod
    def of(cls, X: Any) -> "Csr":
        return cls(X.data[: X.nnz], X.indices[: X.nnz], X.indptr, int(X.shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.n_columns

    @property
    def width(self) -> int:
        return -(-len(self.values) // max(self.shape[0], 1))

    @property
    def longest_row(self) -> int:
        return int(np.diff(self.starts).max(initial=1))

    def block_rows(self, wanted: int) -> int:
        return max(wanted, 32 * self.n_columns // max(self.width, 1))  # each block transposes theta, and adds into one

    def block(self, start: Array, size: int) -> "Csr":
        starts = self.starts[start : start + size + 1]
        entries = slice(starts[0], starts[-1])
        rows = None if self.rows is None else self.rows[entries] - start
        return Csr(self.values[entries], self.columns[entries], starts - starts[0], self.n_columns, rows)

    def take(self, indices: Array) -> "Csr":
        return Csr.of(self._in_scipy()[indices])

    def take_columns(self, indices: Array) -> "Csr":
        part = Csr.of(self._in_scipy()[:, indices])
        if part.width > costs.SHORT_SPARSE_ROW_ENTRIES:
            return part
        return replace(part, rows=np.arange(self.shape[0], dtype=part.columns.dtype).repeat(np.diff(part.starts)))

    def centred(self, centre: Array | None, dtype: Any) -> "Csr":
        return replace(self, values=as_dtype(self.values, dtype))

    def typical_row(self) -> Array:
        return np.zeros(self.n_columns, np.float32)

    def times(self, coef: Array) -> Array:
        return _along_the_last_axis(self._for_products(), coef)

    def transposed_times(self, by_row: Array) -> Array:
        return _along_the_last_axis(self._for_products(transposed=True), by_row)

    def gram(self, h: Array) -> Array:
        if self.width > costs.DENSITY_FOR_A_DENSE_GRAM * self.n_columns:
            return weighted_gram(self.to_array(), h)
        return each_member(self._sparse_gram, h)

    def squared(self) -> "Csr":
        return replace(self, values=self.values**2)

    def to_array(self) -> Array:
        return self._in_scipy().toarray()

    def _sparse_gram(self, h: Array) -> Array:
        scaled = replace(self, values=self.values * np.repeat(np.sqrt(h), np.diff(self.starts)))
        return (scaled._in_scipy(transposed=True).tocsr() @ scaled._in_scipy()).toarray()[None]

    def _for_products(self, transposed: bool = False) -> Any:
        if self.rows is None:
            return self._in_scipy(transposed)
        order = slice(None, None, -1 if transposed else 1)
        matrix = copy.copy(_empty(scipy.sparse.coo_array, self.shape[order]))
        matrix.data, matrix.coords = self.values, (self.rows, self.columns)[order]
        return matrix

    def _in_scipy(self, transposed: bool = False) -> Any:
        """Filled in by hand, since the constructor copies a view that is under half of its array."""
        kind, shape = (scipy.sparse.csc_array, self.shape[::-1]) if transposed else (scipy.sparse.csr_array, self.shape)
        matrix = copy.copy(_empty(kind, shape))
        matrix.data, matrix.indices, matrix.indptr = self.values, self.columns, self.starts
        return matrix


@functools.lru_cache(16)
def _empty(kind: Any, shape: tuple[int, int]) -> Any:
    return kind(shape)


def _along_the_last_axis(matrix: Any, vectors: Array) -> Array:
    if vectors.size == vectors.shape[-1]:
        return (matrix @ vectors.ravel()).reshape(*vectors.shape[:-1], -1)
    product = matrix @ _transposed(vectors.reshape(-1, vectors.shape[-1]))
    return _transposed(product).reshape(*vectors.shape[:-1], -1)


def _transposed(array: np.ndarray) -> np.ndarray:
    """A copy in row order, made in strips that stay in cache."""
    if len(array) <= array.shape[1]:
        return np.ascontiguousarray(array.T)
    result = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), 1024):
        result[:, start : start + 1024] = array[start : start + 1024].T
    return result
