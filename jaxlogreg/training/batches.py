"""The minibatches of a stretch of steps. Their rows are chosen, and any sparse entries packed, before its scan."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.block import Choice, Term
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Shard
from jaxlogreg.data.shuffle import shuffled
from jaxlogreg.data.variant import Variant
from jaxlogreg.matrix.packed import Entries, Packed, distinct_columns, pack
from jaxlogreg.training.recipe import Run


class Batch(Protocol):
    def total(self, term: Term, *args: Any) -> Any:
        """Return the sum of `term(block, *args)`, scaled so that it estimates the sum over all the rows."""


class Sampling(NamedTuple):
    """How a run's batches are drawn."""

    size: int | None  # of the batch on one device; None is all the rows
    epoch: int  # steps between shuffles
    lazy: bool = False
    entries: int = 0  # that a batch of sparse rows has room for
    n_shards: int = 0  # over which the rows are spread, if they are


class Drawn(NamedTuple):
    """One batch, or the batches of many steps along leading axes."""

    indices: Array | None = None  # (size,) rows
    entries: Entries | None = None  # theirs, if X is sparse
    columns: Array | None = None  # for lazy updates: those that the entries are in, which then number them from 0


def row_numbers(sampling: Sampling, n_rows: int, seed: Array, counts: Array) -> Array:
    """Return the rows of the steps numbered `counts`, (..., size). Each epoch shuffles afresh, on each device."""
    assert sampling.size is not None
    epoch, place = xp.divmod(counts[..., None], np.int32(sampling.epoch))
    if sampling.n_shards:
        epoch = epoch * sampling.n_shards + Shard.place()
    return shuffled(place * sampling.size + np.arange(sampling.size, dtype=np.int32), n_rows, seed, epoch)


def with_entries(sampling: Sampling, X: Any, indices: Array) -> Drawn:
    """Return the batches of the rows at `indices`, in NumPy or in JAX as those are."""
    if not sampling.entries:
        return Drawn(indices)
    entries = pack(X, indices, sampling.entries)
    return Drawn(indices, *distinct_columns(entries, X.n_columns)) if sampling.lazy else Drawn(indices, entries)


@pytree
class Feed:
    """Rows on a device, and the batches that a stretch takes of them."""

    rows: Rows
    drawn: Drawn
    sampling: Sampling = static()
    n_features: int = static()  # `rows` may have been sent without X, whose entries are all in `drawn`

    @property
    def member_axes(self) -> Any:
        """The `in_axes` of a sweep, whose members have batches of their own only where their seeds differ."""
        own_batches = self.drawn.indices is not None and self.drawn.indices.ndim == 3
        return replace(self, rows=None, drawn=0 if own_batches else None)  # type: ignore[arg-type]

    def batch(self, variant: Variant | None, drawn: Drawn) -> Batch:
        """Return the rows of one step, as the member with that `variant` sees them."""
        rows = self.rows
        if variant and rows.variant:
            rows = replace(rows, variant=replace(rows.variant, index=variant.index, factors=variant.factors))
        if drawn.indices is not None:
            size = len(drawn.indices)
            choice = Choice(drawn.indices[None, None], jnp.full((1, 1, size), len(rows.y) / size, rows.dtype))
            if drawn.entries is None:
                rows = rows.take(choice)
            else:
                width = self.n_features if drawn.columns is None else len(drawn.columns)
                packed: Any = Packed(drawn.entries, (size, width))
                rows = replace(rows.without_columns().take(choice).gathered(), X=packed)
        return Shard(rows) if self.sampling.n_shards else rows

    def seen_by(self, drawn: Drawn, run: Run) -> Run:
        """Return the part of the run that a step updates: all of it, or if it is lazy, the batch's columns."""
        if drawn.columns is None:
            return run

        def part_of(leaf: jax.Array) -> Array:
            return (
                leaf.at[drawn.columns].get(mode="fill", fill_value=0) if leaf.shape == run.params.coef.shape else leaf
            )

        return jax.tree.map(part_of, run)

    def put_back(self, drawn: Drawn, seen: Run, run: Run) -> Run:
        """Return the run with the part that `seen_by` took replaced."""
        if drawn.columns is None:
            return seen

        def put(whole: jax.Array, part: Array) -> Array:
            return whole.at[drawn.columns].set(part, mode="drop") if whole.shape == run.params.coef.shape else part

        # Without the barrier XLA would read old values while it scatters, and so copy the whole state at each step.
        return jax.tree.map(put, run, jax.lax.optimization_barrier(seen))
