"""The host's part in drawing batches: how they are sampled, and for rows in host memory the batches themselves."""

import functools

import jax
import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Shard, Sharded
from jaxlogreg.matrix.packed import row_lengths
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import cpu_cores, map_in_threads
from jaxlogreg.training.batches import BatchIndices, Sampling, row_numbers, with_entries
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.program import StepRange
from jaxlogreg.training.training_set import TrainingSet


def sampling_of(training: TrainingSet, options: RunOptions) -> Sampling:
    """Return how a run samples. On a mesh all devices give equal shares, so it does no harm if the rows are sorted."""
    size = options.minibatch(training.n_rows)
    n_shards = training.n_shards
    if size is None:
        return Sampling(None, 1, n_shards=n_shards)
    if n_shards and options.lazy:
        raise ValueError("lazy=True needs all the rows on one device: leave out mesh")
    if n_shards and size % n_shards:
        raise ValueError(f"batch_size must be a multiple of the {n_shards} devices, but is {size}")
    n_rows = training.buckets.n_rows if training.buckets else training.n_rows
    return Sampling(size // (n_shards or 1), n_rows // size, options.lazy, n_shards=n_shards)


class Sampler:
    """Draws a group's batches. It remembers the room that sparse batches have needed, since a new size compiles."""

    def __init__(self, training: TrainingSet, options: RunOptions) -> None:
        self.sampling = sampling_of(training, options)
        self.packs_entries = training.is_sparse and self.sampling.size is not None
        self._capacity = self._n_columns = 0

    def draw_on_the_host(self, rows: Rows, steps: StepRange, seeds: np.ndarray) -> BatchIndices:
        """Return the batches of a segment for each seed, in NumPy, with the leading axes (seeds, parts, steps)."""
        if self.sampling.size is None:
            return BatchIndices()
        distinct, index = np.unique(seeds, return_inverse=True)
        counts = steps.counts[: steps.n_parts]
        numbers = row_numbers(self.sampling, len(rows.y), distinct[:, None, None, None], counts)[index]
        batches = self._with_packed_entries(rows, numbers) if self.packs_entries else BatchIndices(numbers)
        n_empty_parts = len(steps.stops) - int(steps.n_parts)
        if not n_empty_parts:
            return batches
        return jax.tree.map(lambda array: np.pad(array, [(0, 0), (0, n_empty_parts), (0, 0), (0, 0)]), batches)

    def sampling_on_a_device(self, data: Rows | Sharded, steps: StepRange, seed: np.ndarray) -> Sampling:
        """Return the sampling of a program that draws its own batches, with room for those of one seed's segment."""
        if self.packs_entries:
            needed = fetch(in_xla(_entries_in_batches, (self.sampling,), data, seed, steps.counts))
            self._capacity = _with_room(needed[: steps.n_parts], self._capacity)
        return self.sampling._replace(capacity=self._capacity)

    def _with_packed_entries(self, rows: Rows, numbers: np.ndarray) -> BatchIndices:
        """Return batches of sparse rows. Their entries are packed on all the cores, in pieces that stay in cache."""
        self._capacity = _with_room(row_lengths(rows.X, numbers).sum(-1), self._capacity)
        each_batch = numbers.reshape(-1, numbers.shape[-1])
        n_pieces = min(len(each_batch), -(-len(each_batch) * self._capacity // costs.ENTRIES_PACKED_AT_ONCE))
        pack = functools.partial(with_entries, self.sampling._replace(capacity=self._capacity), rows.X)
        pieces = map_in_threads(pack, np.array_split(each_batch, n_pieces), cpu_cores())
        batches = jax.tree.map(lambda *parts: np.concatenate(parts).reshape(*numbers.shape[:-1], -1), *pieces)
        if batches.columns is not None:
            batches = batches._replace(columns=self._trimmed(batches.columns, no_column=rows.shape[1]))
        return in_dtype(batches, rows.dtype)

    def _trimmed(self, columns: np.ndarray, no_column: int) -> np.ndarray:
        """Return the distinct columns of lazy batches, with only as much padding as keeps their shape the same."""
        self._n_columns = _with_room((columns < no_column).sum(-1), self._n_columns)
        columns = columns[..., : self._n_columns]
        padding = [(0, 0)] * (columns.ndim - 1) + [(0, self._n_columns - columns.shape[-1])]
        return np.pad(columns, padding, constant_values=no_column)


def _with_room(needed: np.ndarray, room: int) -> int:
    """Return `room` if it holds what each batch needs, and otherwise a size that later batches will hardly exceed."""
    if 0 < needed.max(initial=1) <= room:
        return room
    deviation = max(needed.std(), needed.mean() ** 0.5)
    ample = max(1.05 * needed.max(), needed.mean() + costs.DEVIATIONS_OF_EXTRA_ROOM * deviation)
    return int(ample // 64 + 1) * 64


def _entries_in_batches(sampling: Sampling, data: Rows | Sharded, seed: Array, counts: Array) -> Array:
    """Return the number of entries in the batch of each of the (parts, steps) `counts`, on its fullest device."""

    def of_rows(rows: Rows, seed: Array, counts: Array) -> Array:
        def of_part(own_counts: Array) -> Array:
            return row_lengths(rows.X, row_numbers(sampling, len(rows.y), seed, own_counts)).sum(-1)

        return jax.lax.map(of_part, counts)

    if isinstance(data, Sharded):
        return data.on_each(lambda *args: Shard.largest(of_rows(*args)), seed, counts)
    return of_rows(data, seed, counts)
