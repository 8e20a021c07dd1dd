"""The minibatches of a range of steps. Their rows are chosen, and any sparse entries packed, before the scan."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Choice, Term
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Shard
from jaxlogreg.data.shuffle import shuffled
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.matrix.packed import Entries, Packed, distinct_columns, pack
from jaxlogreg.runtime.scopes import default_matmul_precision
from jaxlogreg.training.config import RunState, StepConfig


class Batch(Protocol):
    """The rows of one step."""

    def total(self, term: Term, *args: Any) -> Any:
        """Return the sum of `term(block, *args)`, scaled so that it estimates the sum over all the rows."""


class Sampling(NamedTuple):
    """How a run's batches are drawn."""

    size: int | None  # of the batch on one device; None means all the rows
    steps_in_an_epoch: int  # after which the rows are shuffled again
    lazy: bool = False
    capacity: int = 0  # the entries that a batch of sparse rows has room for; 0 if X is not sparse
    n_shards: int = 0  # the devices over which the rows are spread; 0 if they are on one


class BatchIndices(NamedTuple):
    """Which rows are in one batch, or in the batches of many steps along leading axes. For a full batch it is empty."""

    rows: Array | None = None  # (size,)
    entries: Entries | None = None  # of those rows, if X is sparse
    columns: Array | None = None  # for lazy updates, the columns that have entries; the entries number them from 0

    def part_to_update(self, state: RunState) -> RunState:
        """Return the part of the state that a step updates. A lazy step updates only the batch's columns."""
        if self.columns is None:
            return state

        def part_of(leaf: jax.Array) -> Array:
            has_a_row_for_each_column = leaf.shape == state.params.coef.shape
            return leaf.at[self.columns].get(mode="fill", fill_value=0) if has_a_row_for_each_column else leaf

        return jax.tree.map(part_of, state)

    def with_part_updated(self, state: RunState, updated: RunState) -> RunState:
        """Return the state with its `part_to_update` replaced."""
        if self.columns is None:
            return updated

        def put(whole: jax.Array, part: Array) -> Array:
            return whole.at[self.columns].set(part, mode="drop") if whole.shape == state.params.coef.shape else part

        # Without the barrier XLA would read old values while it scatters, and so copy the whole state at each step.
        return jax.tree.map(put, state, jax.lax.optimization_barrier(updated))


class BatchSource(NamedTuple):
    """The rows on a device, from which each step takes its batch."""

    rows: Rows  # they may have been sent without a sparse X, whose entries then come with the batches
    sampling: Sampling
    n_features: int

    def batch(self, config: StepConfig, indices: BatchIndices) -> Batch:
        """Return the rows of one step, with the weights and labels of a run's variant."""
        rows, variant = self.rows, config.variant
        if variant and rows.variant:
            rows = replace(rows, variant=replace(rows.variant, index=variant.index, factors=variant.factors))
        if indices.rows is not None:
            size = len(indices.rows)
            choice = Choice(indices.rows[None, None], jnp.full((1, 1, size), len(rows.y) / size, rows.dtype))
            if indices.entries is None:
                # An optimiser that corrects its batches by the full gradient has no noise to hide any rounding.
                is_noisy = "on_all_the_rows" not in config.rule.evaluates
                rows = replace(rows, X=_at_the_default_precision(rows.X) if is_noisy else rows.X).take(choice)
            else:
                width = self.n_features if indices.columns is None else len(indices.columns)
                packed: Any = Packed(indices.entries, (size, width))
                rows = replace(rows.without_columns().take(choice).gathered(), X=packed)
        return Shard(rows) if self.sampling.n_shards else rows


def _at_the_default_precision(X: Matrix) -> Matrix:
    """Return X with products like those of a plain loop, unless the user has stated their `precision`.

    At JAX's default a recent GPU multiplies float32 in TF32, whose rounding is far below a minibatch's own noise.
    """

    def of_part(part: Any) -> Any:
        if isinstance(part, Dense) and part.precision is None:
            return replace(part, precision=default_matmul_precision() or "default")
        return part

    return jax.tree.map(of_part, X, is_leaf=lambda part: isinstance(part, Dense))


def row_numbers(sampling: Sampling, n_rows: int, seed: Array, counts: Array) -> Array:
    """Return the rows of the steps numbered `counts`, (..., size). Each epoch shuffles afresh, on each device."""
    assert sampling.size is not None
    epoch, step_in_epoch = xp.divmod(counts[..., None], np.int32(sampling.steps_in_an_epoch))
    if sampling.n_shards:
        epoch = epoch * sampling.n_shards + Shard.device_index()
    return shuffled(step_in_epoch * sampling.size + np.arange(sampling.size, dtype=np.int32), n_rows, seed, epoch)


def with_entries(sampling: Sampling, X: Any, rows: Array) -> BatchIndices:
    """Return the batches of some row numbers, with their entries if X is sparse. It runs in NumPy or in JAX."""
    if not sampling.capacity:
        return BatchIndices(rows)
    entries = pack(X, rows, sampling.capacity)
    return BatchIndices(rows, *distinct_columns(entries, X.n_columns)) if sampling.lazy else BatchIndices(rows, entries)


def draw_batches(sampling: Sampling, rows: Rows, seed: Array, counts: Array) -> BatchIndices:
    """Return the batches of the steps numbered `counts`, inside a compiled program."""
    if sampling.size is None:
        return BatchIndices()
    return with_entries(sampling, rows.X, row_numbers(sampling, len(rows.y), seed, counts))
