"""Rows that are spread over devices. Each device adds up its own rows, and a pass exchanges only the sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogreg.arrays import Array, in_dtype, is_traced, pytree, static
from jaxlogreg.data.block import Choice, Sample, Term, choose_evenly
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant, padded_table
from jaxlogreg.members import count_members, for_each_member, take_members
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.runtime.programs import fetch, in_xla

T = TypeVar("T")
_AXIS = "rows"
_BY_ROWS = PartitionSpec(_AXIS)
_REPLICATED = PartitionSpec()


class Shard(NamedTuple):
    """One device's rows, inside `Sharded.on_each`."""

    rows: Rows

    @staticmethod
    def device_index() -> Array:
        """Return the index of this device in the mesh."""
        return jax.lax.axis_index(_AXIS)

    @staticmethod
    def largest(own: Array) -> Array:
        """Return the largest of the devices' numbers."""
        return jax.lax.pmax(own, _AXIS)

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        """Return the sum over the rows of every device."""
        return jax.lax.psum(self.rows.total(term, *args, gram=gram), _AXIS)


@pytree
class Sharded:
    """Rows in equal shares on the devices of a mesh. `Data` documents the methods that it requires.

    The fields `origin`, `centre`, `variant` and `choice` mean what they do in `Rows`.
    """

    parts: Rows  # each leaf joins the devices' leaves along its first axis
    origin: Array | None
    centre: Array | None
    mesh: Mesh = static()
    n_rows: int = static()  # without padding
    variant: Variant | None = None  # each table joins the devices' tables along its last axis
    choice: Choice | None = None  # joined in the same way; each device's indices refer to that device's own rows

    in_memory = True

    @classmethod
    def of(cls, parts: Sequence[Rows], devices: Sequence[Any], n_rows: int) -> "Sharded":
        """Join `parts` that have the same structure, and that lie in order on this process's share of `devices`."""
        mesh = Mesh(np.array(devices), (_AXIS,))  # one axis, whatever the axes of the caller's mesh are

        def join(*leaves: jax.Array) -> Array:
            shape = (len(devices) * len(leaves[0]), *leaves[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _BY_ROWS), list(leaves))

        first = parts[0]
        bare = (replace(part, placement=first.placement, origin=None, centre=None) for part in parts)
        return cls(jax.tree.map(join, *bare), first.origin, first.centre, mesh, n_rows)

    @property
    def shape(self) -> tuple[int, int]:
        n_rows = self.n_rows if self.choice is None else self.choice.indices.shape[-1]
        return n_rows, self.parts.shape[1]

    @property
    def placement(self) -> Placement:
        return self.parts.placement

    @property
    def intercept(self) -> bool:
        return self.parts.intercept

    @property
    def is_dense(self) -> bool:
        return self.parts.is_dense

    @property
    def _rows_on_a_device(self) -> int:
        return len(self.parts.y) // self.mesh.size

    def budget(self) -> int:
        """It is that of the fullest device, so that all the processes divide their work alike."""
        own = min(self.placement.moved_to(device).budget() for device in self.mesh.local_devices)
        return min(processes_of(self.mesh).gather(own))

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        return self._for_all_members(_total, (term, gram), args)

    def per_row(self, term: Term, *args: Any) -> Any:
        """Return `term(block, *args)`, which is (M, ..., n), for the rows of all the devices, with any padding."""
        return self._for_all_members(_per_row, (term,), args)

    def typical_row(self) -> Array:
        row = fetch(in_xla(_on_each, (_typical_row, ()), self.pooled(), ()))
        return row if self.origin is None else row + self.origin

    def minus(self, centre: Array) -> "Sharded":
        return replace(self, centre=centre if self.origin is None else centre - self.origin)

    def centred(self, centre: Array) -> "Sharded":
        return self.minus(centre)

    def preview(self, size: int) -> Sample:
        on_a_device = choose_evenly(self._rows_on_a_device, math.ceil(size / self.mesh.size))
        return Choice(*(np.tile(part, self.mesh.size) for part in on_a_device))

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        return self._for_all_members(_draw, (math.ceil(size / self.mesh.size), importance), args)

    def sampled(self, sample: Sample) -> "Sharded":
        return replace(self, choice=sample)

    def pooled(self) -> "Sharded":
        return self if self.variant is None else replace(self, variant=self.variant.pooled())

    def with_variant(self, variant: Variant) -> "Sharded":
        def send(table: np.ndarray) -> Array:
            """Spread this process's table, which covers only its own rows, over its devices."""
            n_local_rows = self._rows_on_a_device * len(self.mesh.local_devices)
            table = padded_table(table, n_local_rows)
            sharding = NamedSharding(self.mesh, _along_rows(table))
            return jax.make_array_from_process_local_data(sharding, in_dtype(table, self.placement.dtype))

        return replace(self, variant=variant.with_tables(send))

    def widened(self) -> "Sharded":
        return replace(self, parts=self.parts.widened())

    def put_on_device(self, tree: T) -> T:
        def send(leaf: np.ndarray) -> Array:
            return jax.make_array_from_callback(leaf.shape, NamedSharding(self.mesh, _REPLICATED), lambda _: leaf)

        return jax.tree.map(send, tree)

    def on_each(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(a device's rows, *args)`, which must be the same on every device. Call it under `jit`."""

        def on_a_device(rows: Rows, centre: Array, variant: Variant | None, choice: Choice | None, args: Any) -> T:
            return function(replace(rows, variant=variant, choice=choice).minus(centre), *args)

        variant_specs = None
        if self.variant is not None:
            variant_specs = replace(self.variant.with_tables(_along_rows), index=_REPLICATED, factors=_REPLICATED)
        choice_spec = PartitionSpec(None, None, _AXIS)
        specs = (_BY_ROWS, _REPLICATED, variant_specs, choice_spec, _REPLICATED)
        # Without `check_vma`, autodiff inside a block gives that device's own gradient, as the analytic gradient does.
        sharded = jax.shard_map(on_a_device, mesh=self.mesh, in_specs=specs, out_specs=_REPLICATED, check_vma=False)
        return sharded(self.parts, self.centre, self.variant, self.choice, args)

    def _for_all_members(self, function: Callable[..., Any], fixed: tuple[Any, ...], args: Any) -> Any:
        """Return `function(a device's rows, args, *fixed)` in NumPy, or as a tracer if the call is traced."""
        choice, args = in_dtype((self.choice, args), self.placement.dtype)
        data = replace(self, choice=choice)
        count = count_members(data, args)
        if count == 1 or is_traced(data, args):
            return fetch(in_xla(_on_each, (function, fixed), data, args))

        # Each number of members compiles a program, so the members are repeated up to a power of two.
        padded_count = 1 << (count - 1).bit_length()
        data, args = take_members((data, args), np.arange(padded_count) % count)
        padded = fetch(in_xla(_on_each, (function, fixed), data, args))
        return jax.tree.map(lambda part: for_each_member(part, padded_count)[:count], padded)


def _along_rows(table: Array) -> PartitionSpec:
    """Return the spec that splits a table along its last axis, which is that of the rows."""
    return PartitionSpec(*[None] * (table.ndim - 1), _AXIS)


def _on_each(function: Callable[..., Any], fixed: tuple[Any, ...], data: Sharded, args: Any) -> Any:
    return data.on_each(lambda rows, args: function(rows, args, *fixed), args)


def _joined_across_devices(tree: T) -> T:
    """Return each array of the tree joined with those of the other devices, along its last axis."""
    return jax.tree.map(lambda own: jax.lax.all_gather(own, _AXIS, axis=own.ndim - 1, tiled=True), tree)


def _total(rows: Rows, args: Any, term: Term, gram: int) -> Any:
    return Shard(rows).total(term, *args, gram=gram)


def _per_row(rows: Rows, args: Any, term: Term) -> Any:
    return _joined_across_devices(rows.per_row(term, *args))


def _typical_row(rows: Rows, _: Any) -> Array:
    """Return the median, column by column, of the devices' typical rows."""
    candidates = jax.lax.all_gather(rows.typical_row(), _AXIS)
    return jnp.sort(candidates, axis=0)[len(candidates) // 2]


def _draw(rows: Rows, args: Any, size: int, importance: Term) -> Choice:
    return _joined_across_devices(rows.choose(size, importance, *args))
