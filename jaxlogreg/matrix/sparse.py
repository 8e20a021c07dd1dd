"""Sparse X: its entries in row order, as in SciPy's CSR format."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, on_host, pytree, static, xp
from jaxlogreg.matrix.base import rows_at
from jaxlogreg.matrix.indexing import gather, scatter_sum

_LEAST_BLOCK_ROWS = 2048


@pytree
class Sparse:
    values: Array  # (E,); padding has the value 0
    rows: Array  # (E,)
    columns: Array  # (E,)
    starts: Array  # (N + 1,): where each row's entries begin
    n_columns: int = static()
    longest_row: int = static()
    rows_in_block: int = static()
    entries_in_block: int = static()  # the most in any block: XLA needs one shape for all

    is_dense = False

    @classmethod
    def of(cls, X: Any, device: Any, least_entries: int = 1) -> "Sparse":
        """From a CSR array, padded to `least_entries`."""
        n_rows, n_columns = X.shape
        lengths = np.diff(X.indptr)
        n_entries = max(int(X.nnz), least_entries, 1)
        # Each block adds into a (D,) sum, so it should hold a few times D entries.
        size = min(n_rows, max(_LEAST_BLOCK_ROWS, 4 * n_columns * n_rows // n_entries))
        first = np.minimum(np.arange(0, n_rows, size), n_rows - size)
        most = int((X.indptr[first + size] - X.indptr[first]).max(initial=1))
        entries = (
            X.data[: X.nnz],
            np.repeat(np.arange(n_rows, dtype=np.int32), lengths),
            X.indices[: X.nnz].astype(np.int32, copy=False),
        )
        padded = [np.pad(part, (0, n_entries - X.nnz)) if n_entries > X.nnz else part for part in entries]
        values, rows, columns, starts = jax.device_put((*padded, X.indptr.astype(np.int32)), device)
        return cls(values, rows, columns, starts, n_columns, int(lengths.max(initial=1)), size, most)

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts.shape[0] - 1, self.n_columns

    def block_rows(self, wanted: int) -> int:
        return self.rows_in_block

    def block(self, start: Array, size: int) -> "Sparse":
        values, rows, columns = (
            rows_at(part, self.starts[start], self.entries_in_block) for part in (self.values, self.rows, self.columns)
        )
        inside = (rows >= start) & (rows < start + size)
        return replace(
            self,
            values=jnp.where(inside, values, 0),
            rows=jnp.where(inside, rows - start, 0),
            columns=columns,
            starts=rows_at(self.starts, start, size + 1),
        )

    def take(self, indices: Array) -> "Sparse":
        size, width = len(indices), self.longest_row
        first, last = (xp.take(on_host(self.starts), at, mode="clip")[:, None] for at in (indices, indices + 1))
        at = first + np.arange(width, dtype=np.int32)
        values, columns = (xp.take(on_host(part), at, mode="clip") for part in (self.values, self.columns))
        in_block = min(size, self.rows_in_block)
        return replace(
            self,
            values=xp.where(at < last, values, 0).ravel(),
            rows=jnp.arange(size * width, dtype=np.int32) // width,
            columns=columns.ravel(),
            starts=width * np.arange(size + 1, dtype=np.int32),
            rows_in_block=in_block,
            entries_in_block=in_block * width,
        )

    def centred(self, centre: Array | None, dtype: Any) -> "Sparse":
        return replace(self, values=self.values.astype(dtype))

    def typical_row(self) -> Array:
        return np.zeros(self.n_columns, np.float32)

    def times(self, coef: Array) -> Array:
        return scatter_sum(gather(coef, self.columns) * self.values, self.rows, self.shape[0])

    def transposed_times(self, by_row: Array) -> Array:
        return scatter_sum(gather(by_row, self.rows) * self.values, self.columns, self.n_columns)

    def squared(self) -> "Sparse":
        return replace(self, values=self.values**2)

    def to_array(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)
