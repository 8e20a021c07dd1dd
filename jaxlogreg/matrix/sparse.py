"""Sparse X on a device: its entries in row order, as in SciPy's CSR format."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, weighted_gram
from jaxlogreg.matrix.base import gather, places_among, rows_at, scatter_sum
from jaxlogreg.matrix.csr import Csr

_LEAST_BLOCK_ROWS = 64


@pytree
class Sparse:
    """Repeated entries add up."""

    values: Array  # padding has the value 0
    rows: Array
    columns: Array
    starts: Array  # (N + 1,): where each row's entries begin
    n_columns: int = static()
    longest_row: int = static()
    in_blocks: tuple[int, ...] = static()  # the most entries in a block of 64, 128, ... rows: XLA needs one shape

    layout: ClassVar[str] = "sparse"

    @staticmethod
    def sizes(X: Csr) -> list[int]:
        """What decides the shapes on a device: the longest row, then `in_blocks`, which ends with all the entries."""
        n_rows = X.shape[0]
        sizes, size = [X.longest_row], _LEAST_BLOCK_ROWS
        while size < n_rows:
            first = np.minimum(np.arange(0, n_rows, size), n_rows - size)
            sizes.append(int((X.starts[first + size] - X.starts[first]).max(initial=1)))
            size *= 2
        return [*sizes, max(len(X.values), 1)]

    @classmethod
    def of(cls, X: Csr, device: Any, sizes: list[int]) -> "Sparse":
        """`sizes` may be above X's own, so that other rows can share its programs."""
        spare = sizes[-1] - len(X.values)
        parts = X.values, X.columns.astype(np.int32, copy=False)
        values, columns = jax.device_put([np.pad(part, (0, spare)) if spare else part for part in parts], device)
        starts = jax.device_put(X.starts.astype(np.int32, copy=False), device)
        return cls(values, _row_of_each(starts, columns), columns, starts, X.n_columns, sizes[0], tuple(sizes[1:]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts.shape[0] - 1, self.n_columns

    @property
    def width(self) -> int:
        return -(-len(self.values) // self.shape[0])

    def block_rows(self, wanted: int) -> int:
        wanted = max(wanted, self.n_columns // self.width, _LEAST_BLOCK_ROWS)  # each block adds into a (D,) sum
        return wanted if wanted >= self.shape[0] else 1 << (wanted.bit_length() - 1)

    def block(self, start: Array, size: int) -> "Sparse":
        """It begins at a multiple of `size`, or ends at the last row."""
        if size == self.shape[0]:
            return self
        count = self.in_blocks[(size // _LEAST_BLOCK_ROWS).bit_length() - 1]
        first = jnp.minimum(self.starts[start], len(self.values) - count)
        values, rows, columns = (rows_at(part, first, count) for part in (self.values, self.rows, self.columns))
        rows = rows - jnp.asarray(start, np.int32)
        inside = (rows >= 0) & (rows < size)
        values, rows = jnp.where(inside, values, 0), jnp.where(inside, rows, 0)
        starts = rows_at(self.starts, start, size + 1) - first
        return replace(self, values=values, rows=rows, columns=columns, starts=starts)

    def take(self, indices: Array) -> "Sparse":
        """Each row is padded to the longest."""
        size, width = len(indices), self.longest_row
        at = gather(self.starts, indices)[:, None] + jnp.arange(width, dtype=np.int32)
        inside = at < gather(self.starts, indices + 1)[:, None]
        values, columns = (gather(part, jnp.where(inside, at, 0).ravel()) for part in (self.values, self.columns))
        rows, starts = jnp.arange(size * width, dtype=np.int32) // width, width * jnp.arange(size + 1, dtype=np.int32)
        in_blocks = tuple(width * _LEAST_BLOCK_ROWS << doubling for doubling in range(size.bit_length()))
        return Sparse(jnp.where(inside.ravel(), values, 0), rows, columns, starts, self.n_columns, width, in_blocks)

    def take_columns(self, indices: Array) -> "Sparse":
        """The other entries stay, as zeros: a pass is no cheaper, but a Hessian is."""
        columns = gather(places_among(indices, self.n_columns), self.columns)
        kept = columns < len(indices)
        values, columns = jnp.where(kept, self.values, 0), jnp.where(kept, columns, self.columns % len(indices))
        return replace(self, values=values, columns=columns, n_columns=len(indices))

    def centred(self, centre: Array | None, dtype: Any) -> "Sparse":
        return replace(self, values=self.values.astype(dtype))

    def typical_row(self) -> Array:
        return np.zeros(self.n_columns, np.float32)

    def times(self, coef: Array) -> Array:
        return scatter_sum(gather(coef, self.columns) * self.values, self.rows, self.shape[0])

    def transposed_times(self, by_row: Array) -> Array:
        return scatter_sum(gather(by_row, self.rows) * self.values, self.columns, self.n_columns)

    def gram(self, h: Array) -> Array:
        return weighted_gram(self.to_array(), h)

    def squared(self) -> "Sparse":
        return replace(self, values=self.values**2)

    def to_array(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)


@jax.jit
def _row_of_each(starts: Array, entries: Array) -> Array:
    return jnp.zeros_like(entries).at[starts[1:-1]].add(1, mode="drop").cumsum(dtype=np.int32)
