"""The host's part in drawing batches: how they are sampled, and for rows in host memory the batches themselves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Shard, Sharded
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.matrix.packed import row_lengths
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import cpu_cores, map_in_threads
from jaxlogreg.training.batches import Drawn, Sampling, with_entries
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.program import Schedule
from jaxlogreg.training.training_set import TrainingSet

_ENTRIES_IN_CACHE = 1 << 16
_SPREADS = 6  # standard deviations of room to spare, so that a later batch hardly ever needs a larger program


def sampling_of(training: TrainingSet, options: RunOptions) -> Sampling:
    """Return how a run samples. On a mesh all devices give equal shares, so it does no harm if the rows are sorted."""
    data = training.data
    size, n_shards = options.minibatch(data.shape[0]), data.mesh.size if isinstance(data, Sharded) else 0
    if size is None:
        return Sampling(None, 1, n_shards=n_shards)
    if n_shards and options.lazy:
        raise ValueError("lazy=True needs all the rows on one device: leave out mesh")
    if n_shards and size % n_shards:
        raise ValueError(f"batch_size must be a multiple of the {n_shards} devices, but is {size}")
    n_rows = data.buckets.n_rows if isinstance(data, Streamed) and data.buckets else data.shape[0]
    return Sampling(size // (n_shards or 1), n_rows // size, options.lazy, n_shards=n_shards)


class Sampler:
    """It keeps the room that sparse batches have needed so far."""

    def __init__(self, sampling: Sampling, sparse: bool) -> None:
        self.sampling, self._sparse = sampling, sparse and sampling.size is not None
        self._entries = self._columns = 0
        self._measured: Any = None

    def on_the_host(self, rows: Rows, schedule: Schedule) -> Drawn:
        """Return the batches of a schedule, in NumPy."""
        if self.sampling.size is None:
            return Drawn()
        indices = schedule.rows(self.sampling, len(rows.y))
        if not self._sparse:
            return Drawn(indices)
        self._entries = _with_room(row_lengths(rows.X, indices).sum(-1), self._entries)
        drawn = self._in_pieces(rows, indices)
        if drawn.columns is not None:
            self._columns = _with_room((drawn.columns < rows.shape[1]).sum(-1), self._columns)
            columns = drawn.columns[..., : self._columns]
            spare = [(0, 0)] * (columns.ndim - 1) + [(0, self._columns - columns.shape[-1])]
            drawn = drawn._replace(columns=np.pad(columns, spare, constant_values=rows.shape[1]))
        return in_dtype(drawn, rows.dtype)

    def _in_pieces(self, rows: Rows, indices: np.ndarray) -> Drawn:
        """Return the batches with their entries, which are packed on all the cores in pieces that stay in cache."""
        batches = indices.reshape(-1, indices.shape[-1])
        pieces = np.array_split(batches, min(len(batches), -(-len(batches) * self._entries // _ENTRIES_IN_CACHE)))
        packing = functools.partial(with_entries, self.sampling._replace(entries=self._entries), rows.X)
        packed = map_in_threads(packing, pieces, cpu_cores())
        return jax.tree.map(lambda *parts: np.concatenate(parts).reshape(*indices.shape[:-1], -1), *packed)

    def on_a_device(self, data: Rows | Sharded) -> Sampling:
        """Return the sampling of a program that draws its own batches, with room for the longest rows together."""
        if self._sparse and data is not self._measured:
            longest = int(fetch(in_xla(_longest_batch, (self.sampling.size,), data)))
            self._entries, self._measured = max(self._entries, longest, 1), data
        return self.sampling._replace(entries=self._entries)


def _with_room(needed: np.ndarray, room: int) -> int:
    """Return the `room` that there is if it holds what each batch needs, and otherwise ample."""
    if 0 < needed.max(initial=1) <= room:
        return room
    ample = max(1.05 * needed.max(), needed.mean() + _SPREADS * max(needed.std(), needed.mean() ** 0.5))
    return int(ample // 64 + 1) * 64


def _longest_batch(size: int, data: Rows | Sharded) -> Array:
    def of_rows(rows: Rows) -> Array:
        return jax.lax.top_k(row_lengths(rows.X, jnp.arange(len(rows.y), dtype=np.int32)), size)[0].sum()

    return data.on_each(lambda rows: Shard.largest(of_rows(rows))) if isinstance(data, Sharded) else of_rows(data)
