"""Minibatches of sparse rows, with their entries end to end, so that no row is padded to the longest."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, pytree, static, xp
from jaxlogreg.matrix.base import gather


class Entries(NamedTuple):
    """Each part is (..., capacity). An unused entry lies outside the batch, so products leave it out."""

    values: Array
    rows: Array  # within the batch
    columns: Array


def row_lengths(X: Any, indices: Array) -> Array:
    """Return the number of entries in each of some rows of a `Csr` or a `Sparse`."""
    return gather(X.starts, indices + 1) - gather(X.starts, indices)


def pack(X: Any, indices: Array, capacity: int) -> Entries:
    """Return the entries of batches of rows, whose `indices` are (..., size). No batch may exceed the `capacity`."""
    leading, size = indices.shape[:-1], indices.shape[-1]
    lengths, firsts = row_lengths(X, indices).reshape(-1, size), gather(X.starts, indices).reshape(-1, size)
    # One more row in each batch takes its unused entries.
    lengths = xp.concatenate([lengths, capacity - lengths.sum(1, keepdims=True, dtype=lengths.dtype)], axis=1).ravel()
    firsts = xp.concatenate([firsts, xp.zeros_like(firsts[:, :1])], axis=1).ravel()
    n_entries, library = len(lengths) // (size + 1) * capacity, jnp if in_jax(lengths) else np

    def for_each_entry(by_row: Array) -> Array:
        known_length = {"total_repeat_length": n_entries} if library is jnp else {}
        return library.repeat(by_row, lengths, **known_length).reshape(*leading, capacity)

    rows = for_each_entry(library.arange(len(lengths), dtype=np.int32) % (size + 1))
    shifts = firsts - (lengths.cumsum(dtype=firsts.dtype) - lengths)
    at = library.arange(n_entries, dtype=firsts.dtype).reshape(rows.shape) + for_each_entry(shifts)
    values, columns = (xp.take(part, at, mode="clip") for part in (X.values, X.columns))
    return Entries(values, rows, xp.where(rows == size, X.n_columns, columns).astype(np.int32))


def distinct_columns(entries: Entries, n_columns: int) -> tuple[Entries, Array]:
    """Return the entries with each batch's columns numbered from 0, and those columns, followed by `n_columns`."""
    values, rows, columns = _by_column(entries)
    is_first = xp.concatenate([xp.ones_like(columns[..., :1], bool), columns[..., 1:] != columns[..., :-1]], axis=-1)
    numbers = xp.cumsum(is_first, axis=-1, dtype=np.int32) - 1
    distinct = xp.sort(xp.where(is_first, columns, n_columns), axis=-1)
    return Entries(values, rows, xp.where(columns == n_columns, n_columns, numbers)), distinct[..., :n_columns]


def _by_column(entries: Entries) -> Entries:
    """Return each batch's entries in the order of their columns."""
    if in_jax(entries):
        columns, values, rows = jax.lax.sort(list(map(jnp.asarray, (entries.columns, entries.values, entries.rows))))
        return Entries(values, rows, columns)
    # NumPy sorts numbers several times faster than it finds their order, so each carries its place in its low half.
    keys = np.empty((*entries.columns.shape, 2), "<i4")
    keys[..., 0], keys[..., 1] = (
        np.arange(entries.columns.size, dtype=np.int32).reshape(keys.shape[:-1]),
        entries.columns,
    )
    keys.view("<i8")[..., 0].sort(axis=-1)
    order = keys[..., 0].astype(np.intp)
    return Entries(entries.values.take(order), entries.rows.take(order), keys[..., 1])


@pytree
class Packed:
    """One batch on a device. It has the part of `Matrix` that a training step needs."""

    entries: Entries
    shape: tuple[int, int] = static()

    layout: ClassVar[str] = "sparse"

    @property
    def width(self) -> int:
        return -(-len(self.entries.values) // self.shape[0])

    def block_rows(self, wanted: int) -> int:
        return self.shape[0]

    def block(self, start: Array, size: int) -> "Packed":
        return self

    def centred(self, centre: None, dtype: Any) -> "Packed":
        return Packed(self.entries._replace(values=self.entries.values.astype(dtype)), self.shape)

    def times(self, coef: Array) -> Array:
        return self._product(coef, self.entries.columns, self.entries.rows, self.shape[0])

    def transposed_times(self, by_row: Array) -> Array:
        return self._product(by_row, self.entries.rows, self.entries.columns, self.shape[1])

    def _product(self, vectors: Array, sources: Array, targets: Array, size: int) -> Array:
        """Return (K, size). The K numbers of an entry are moved together, as they lie in a run's kernel."""
        gathered = jnp.asarray(vectors).T.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.ops.segment_sum(self.entries.values[:, None] * gathered, targets, size, mode="drop").T
