"""Rows spread over devices. Each device adds up its own, and a pass exchanges only the sums."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogreg.arrays import Array, in_dtype, pytree, static
from jaxlogreg.data.block import Sample, Term, choose_evenly
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.shuffle import Turn
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch, in_xla

_AXIS = "rows"
_SPLIT, _SAME = PartitionSpec(_AXIS), PartitionSpec()


@pytree
class Sharded:
    parts: Rows  # each leaf is the devices' leaves, end to end
    origin: Array | None  # these two are as in `Rows`
    centre: Array | None
    mesh: Mesh = static()
    n_rows: int = static()  # without padding
    turn: Turn | None = None  # only this minibatch counts,
    share: int = static(default=0)  # of which each device has so many rows

    in_memory = True

    @classmethod
    def of(cls, parts: Sequence[Rows], devices: Sequence[Any], n_rows: int) -> "Sharded":
        """`parts` have one structure, and lie on this process's share of `devices`, in order. None is copied."""
        mesh = Mesh(np.array(devices), (_AXIS,))  # whatever the axes of the caller's mesh, and their types

        def join(*leaves: jax.Array) -> Array:
            shape = (len(devices) * len(leaves[0]), *leaves[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _SPLIT), list(leaves))

        first = parts[0]
        bare = (replace(part, placement=first.placement, origin=None, centre=None) for part in parts)
        return cls(jax.tree.map(join, *bare), first.origin, first.centre, mesh, n_rows)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.parts.shape[1]

    @property
    def placement(self) -> Placement:
        return self.parts.placement

    @property
    def intercept(self) -> bool:
        return self.parts.intercept

    @property
    def is_dense(self) -> bool:
        return self.parts.is_dense

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        return fetch(in_xla(_on_each, (_total, (term, gram), _SAME), self, in_dtype(args, self.placement.dtype)))

    def typical_row(self) -> Array:
        row = fetch(in_xla(_on_each, (_typical_row, (), _SAME), self, ()))
        return row if self.origin is None else row + self.origin

    def centred(self, centre: Array) -> "Sharded":
        return replace(self, centre=centre if self.origin is None else centre - self.origin)

    def minibatch(self, size: int, turn: Turn) -> "Sharded":
        """Each device shuffles its own rows. All give equal shares, so it does no harm if the rows are sorted."""
        if size % self.mesh.size:
            raise ValueError(f"batch_size must be a multiple of the {self.mesh.size} devices, but is {size}")
        return replace(self, turn=turn, share=size // self.mesh.size)

    def preview(self, size: int) -> "Sharded":
        return self._sample(size, None, ())

    def draw(self, size: int, importance: Term, *args: Any) -> "Sharded":
        return self._sample(size, importance, in_dtype(args, self.placement.dtype))

    def sampled(self, sample: Sample) -> "Sharded":
        return sample

    def pooled(self) -> "Sharded":
        return self

    def _sample(self, size: int, importance: Term | None, args: Any) -> "Sharded":
        """Each device draws from its own rows, and keeps what it draws."""
        each = -(-size // self.mesh.size)
        parts = in_xla(_on_each, (_draw, (each, importance), _SPLIT), self, args)
        return replace(self, parts=parts, n_rows=each * self.mesh.size)


def _on_each(
    function: Callable[..., Any], fixed: tuple[Any, ...], layout: PartitionSpec, data: Sharded, args: Any
) -> Any:
    def run(rows: Rows, centre: Array, turn: Turn | None, args: Any) -> Any:
        if turn is not None:
            own_epoch = turn.epoch * data.mesh.size + jax.lax.axis_index(_AXIS)  # so that each has its own order
            rows = rows.minibatch(data.share, turn._replace(epoch=own_epoch))
        return function(rows.about(centre), args, *fixed)

    # Without the check, autodiff inside a block gives that device's own gradient, as the analytic one does.
    sharded = jax.shard_map(
        run, mesh=data.mesh, in_specs=(_SPLIT, _SAME, _SAME, _SAME), out_specs=layout, check_vma=False
    )
    return sharded(data.parts, data.centre, data.turn, args)


def _total(rows: Rows, args: Any, term: Term, gram: int) -> Any:
    return jax.lax.psum(rows.total(term, *args, gram=gram), _AXIS)


def _typical_row(rows: Rows, _: Any) -> Array:
    candidates = jax.lax.all_gather(rows.typical_row(), _AXIS)
    return jnp.sort(candidates, axis=0)[len(candidates) // 2]


def _draw(rows: Rows, args: Any, size: int, importance: Term | None) -> Rows:
    choice = rows.choose(size, importance, *args) if importance else choose_evenly(rows.shape[0], size)
    return rows.take(choice).gathered().about(None)
