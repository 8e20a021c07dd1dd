"""Sparse X: its entries in row order, as in SciPy's CSR format."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, on_host, pytree, static, xp
from jaxlogreg.matrix.base import rows_at
from jaxlogreg.matrix.dense import Dense, place_dense
from jaxlogreg.matrix.indexing import gather, scatter_sum

_LEAST_BLOCK_ROWS = 512


@pytree
class Sparse:
    """Each of the first three is one column, (E, 1), so that it is read where SciPy left it. Repeats add up."""

    values: Dense  # padding has the value 0
    rows: Dense
    columns: Dense
    starts: Array  # (N + 1,): where each row's entries begin
    n_columns: int = static()
    longest_row: int = static()
    rows_in_block: int = static()
    entries_in_block: int = static()  # the most in any block: XLA needs one shape for all

    is_dense = False

    @classmethod
    def of(cls, X: Any, device: Any, borrow: bool, least_entries: int = 1) -> "Sparse":
        """From a CSR array, padded to `least_entries`."""
        n_rows, n_columns = X.shape
        lengths, n_entries = np.diff(X.indptr), max(int(X.nnz), least_entries, 1)
        # Each block adds into a (D,) sum, so it should hold at least D entries.
        size = min(n_rows, max(_LEAST_BLOCK_ROWS, n_columns * n_rows // n_entries))
        first = np.minimum(np.arange(0, n_rows, size), n_rows - size)
        most = int((X.indptr[first + size] - X.indptr[first]).max(initial=1))
        entries = X.data, np.repeat(np.arange(n_rows, dtype=np.int32), lengths), X.indices.astype(np.int32, copy=False)
        padded = (
            np.pad(part[: X.nnz], (0, n_entries - X.nnz)) if n_entries > X.nnz else part[: X.nnz] for part in entries
        )
        values, rows, columns = (place_dense(part[:, None], device, None, borrow) for part in padded)
        starts = jax.device_put(X.indptr.astype(np.int32), device)
        return cls(values, rows, columns, starts, n_columns, int(lengths.max(initial=1)), size, most)

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts.shape[0] - 1, self.n_columns

    def block_rows(self, wanted: int) -> int:
        return self.rows_in_block

    def block(self, start: Array, size: int) -> "Sparse":
        first = jnp.minimum(self.starts[start], self.values.shape[0] - self.entries_in_block)
        values, rows, columns = (
            part.block(first, self.entries_in_block).values for part in (self.values, self.rows, self.columns)
        )
        rows = rows - jnp.asarray(start, np.int32)
        inside = (rows >= 0) & (rows < size)
        parts = jnp.where(inside, values, 0), jnp.where(inside, rows, 0), columns
        return self._of_entries(*parts, starts=rows_at(self.starts, start, size + 1))

    def take(self, indices: Array) -> "Sparse":
        size, width = len(indices), self.longest_row
        first, last = (xp.take(on_host(self.starts), at, mode="clip")[:, None] for at in (indices, indices + 1))
        at = first + np.arange(width, dtype=np.int32)
        values, columns = (part.take(xp.where(at < last, at, 0).ravel()).values for part in (self.values, self.columns))
        rows = jnp.arange(size * width, dtype=np.int32)[:, None] // width
        taken = self._of_entries(
            values * (at < last).reshape(-1, 1), rows, columns, width * np.arange(size + 1, dtype=np.int32)
        )
        in_block = min(size, self.rows_in_block)
        return replace(taken, rows_in_block=in_block, entries_in_block=in_block * width)

    def centred(self, centre: Array | None, dtype: Any) -> "Sparse":
        return replace(self, values=self.values.centred(None, dtype))

    def typical_row(self) -> Array:
        return np.zeros(self.n_columns, np.float32)

    def times(self, coef: Array) -> Array:
        values, rows, columns = self._entries()
        return scatter_sum(gather(coef, columns) * values, rows, self.shape[0])

    def transposed_times(self, by_row: Array) -> Array:
        values, rows, columns = self._entries()
        return scatter_sum(gather(by_row, rows) * values, columns, self.n_columns)

    def squared(self) -> "Sparse":
        return replace(self, values=self.values.squared())

    def to_array(self) -> Array:
        values, rows, columns = self._entries()
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].add(values)

    def _entries(self) -> list[Array]:
        return [part.values[:, 0] for part in (self.values, self.rows, self.columns)]

    def _of_entries(self, values: Array, rows: Array, columns: Array, starts: Array) -> "Sparse":
        return replace(self, values=Dense(values), rows=Dense(rows), columns=Dense(columns), starts=starts)
