"""Rows spread over devices. Each device adds up its own, and a pass exchanges only the sums."""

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
from jaxlogreg.data.variant import Variant
from jaxlogreg.members import count_members, for_each_member, take_members
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch, in_xla

T = TypeVar("T")
_AXIS = "rows"
_SPLIT, _SAME = PartitionSpec(_AXIS), PartitionSpec()


class Shard(NamedTuple):
    """One device's rows, inside `Sharded.on_each`."""

    rows: Rows

    @staticmethod
    def place() -> Array:
        """Return the place of this device among them all."""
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
    parts: Rows  # each leaf is the devices' leaves, end to end
    origin: Array | None  # these four are as in `Rows`, with the devices' rows end to end along a table's last axis
    centre: Array | None
    mesh: Mesh = static()
    n_rows: int = static()  # without padding
    variant: Variant | None = None
    choice: Choice | None = None  # whose indices count each device's own rows

    in_memory = True

    @classmethod
    def of(cls, parts: Sequence[Rows], devices: Sequence[Any], n_rows: int) -> "Sharded":
        """Return `parts` as one. They have one structure, and lie on this process's share of `devices`, in order."""
        mesh = Mesh(np.array(devices), (_AXIS,))  # whatever the axes of the caller's mesh, and their types

        def join(*leaves: jax.Array) -> Array:
            shape = (len(devices) * len(leaves[0]), *leaves[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _SPLIT), list(leaves))

        first = parts[0]
        bare = (replace(part, placement=first.placement, origin=None, centre=None) for part in parts)
        return cls(jax.tree.map(join, *bare), first.origin, first.centre, mesh, n_rows)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows if self.choice is None else self.choice.indices.shape[-1], self.parts.shape[1]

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
        return self._for_all_members(_total, (term, gram), args)

    def per_row(self, term: Term, *args: Any) -> Any:
        """Return `term(block, *args)`, which is (M, ..., n), for the rows of all the devices, with any padding."""
        return self._for_all_members(_per_row, (term,), args)

    def typical_row(self) -> Array:
        row = fetch(in_xla(_on_each, (_typical_row, ()), self.pooled(), ()))
        return row if self.origin is None else row + self.origin

    def about(self, centre: Array) -> "Sharded":
        return replace(self, centre=centre if self.origin is None else centre - self.origin)

    def centred(self, centre: Array) -> "Sharded":
        return self.about(centre)

    def preview(self, size: int) -> Sample:
        of_one = choose_evenly(len(self.parts.y) // self.mesh.size, -(-size // self.mesh.size))
        return Choice(*(np.tile(part, self.mesh.size) for part in of_one))

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        return self._for_all_members(_draw, (-(-size // self.mesh.size), importance), args)

    def sampled(self, sample: Sample) -> "Sharded":
        return replace(self, choice=sample)

    def pooled(self) -> "Sharded":
        return self if self.variant is None else replace(self, variant=self.variant.pooled())

    def with_variant(self, variant: Variant) -> "Sharded":
        def send(table: np.ndarray) -> Array:
            """Each process has a table for its own rows."""
            n_own = len(self.parts.y) // self.mesh.size * len(self.mesh.local_devices)
            table = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, n_own - table.shape[-1])])
            sharding = NamedSharding(self.mesh, _along_rows(table))
            return jax.make_array_from_process_local_data(sharding, in_dtype(table, self.placement.dtype))

        return replace(self, variant=variant.with_tables(send))

    def widened(self) -> "Sharded":
        return replace(self, parts=self.parts.widened())

    def beside(self, tree: T) -> T:
        def send(leaf: np.ndarray) -> Array:
            return jax.make_array_from_callback(leaf.shape, NamedSharding(self.mesh, _SAME), lambda _: leaf)

        return jax.tree.map(send, tree)

    def on_each(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(a device's rows, *args)`, which must be the same on every device. Call it under `jit`."""

        def run(rows: Rows, centre: Array, variant: Variant | None, choice: Choice | None, args: Any) -> T:
            return function(replace(rows, variant=variant, choice=choice).about(centre), *args)

        of_variant = self.variant and replace(self.variant.with_tables(_along_rows), index=_SAME, factors=_SAME)
        layouts = _SPLIT, _SAME, of_variant, PartitionSpec(None, None, _AXIS), _SAME
        # Without the check, autodiff inside a block gives that device's own gradient, as the analytic one does.
        sharded = jax.shard_map(run, mesh=self.mesh, in_specs=layouts, out_specs=_SAME, check_vma=False)
        return sharded(self.parts, self.centre, self.variant, self.choice, args)

    def _for_all_members(self, function: Callable[..., Any], fixed: tuple[Any, ...], args: Any) -> Any:
        """Return `on_each`'s result in NumPy. Members are made up to a power of two, since each number compiles."""
        given = in_dtype((self.choice, args), self.placement.dtype)
        data, args = replace(self, choice=given[0]), given[1]
        if is_traced(data, args) or (count := count_members(data, args)) == 1:
            return fetch(in_xla(_on_each, (function, fixed), data, args))
        places = np.arange(1 << (count - 1).bit_length()) % count
        found = fetch(in_xla(_on_each, (function, fixed), *take_members((data, args), places)))
        return jax.tree.map(lambda part: for_each_member(part, len(places))[:count], found)


def _along_rows(table: Array) -> PartitionSpec:
    return PartitionSpec(*[None] * (table.ndim - 1), _AXIS)


def _on_each(function: Callable[..., Any], fixed: tuple[Any, ...], data: Sharded, args: Any) -> Any:
    return data.on_each(lambda rows, args: function(rows, args, *fixed), args)


def _end_to_end(tree: T) -> T:
    return jax.tree.map(lambda own: jax.lax.all_gather(own, _AXIS, axis=own.ndim - 1, tiled=True), tree)


def _total(rows: Rows, args: Any, term: Term, gram: int) -> Any:
    return Shard(rows).total(term, *args, gram=gram)


def _per_row(rows: Rows, args: Any, term: Term) -> Any:
    return _end_to_end(rows.per_row(term, *args))


def _typical_row(rows: Rows, _: Any) -> Array:
    candidates = jax.lax.all_gather(rows.typical_row(), _AXIS)
    return jnp.sort(candidates, axis=0)[len(candidates) // 2]


def _draw(rows: Rows, args: Any, size: int, importance: Term) -> Choice:
    return _end_to_end(rows.choose(size, importance, *args))
