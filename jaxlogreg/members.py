"""The member axis. A batch is M fits side by side, its members, and a single fit is a batch of one.

An array of three or more axes has the members along its first: theta is (M, K, P), and a number for each member is
(M, 1, 1), so that it broadcasts against everything. A first axis of length 1, or fewer than three axes, means that all
the members share the array, and whatever follows from it is worked out once.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, is_traced, xp
from jaxlogreg.runtime.threads import map_in_threads

T = TypeVar("T")


def total(array: Array) -> Array:
    """Return each member's sum, (M, 1, 1). Of flags it is a count."""
    return array.sum((-2, -1), keepdims=True)


def any_of(flags: Array) -> Array:
    """Return whether any of each member's flags holds, (M, 1, 1)."""
    return flags.any((-2, -1), keepdims=True)


def flat(array: Array) -> Array:
    """Return each member's entries as one row, (M, 1, Q)."""
    return array.reshape(len(array), 1, -1)


def dot(a: Array, b: Array) -> Array:
    """Return each member's Σ a b, (M, 1, 1). NumPy is faster with a dot product, and XLA far slower."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray or a.shape[1:] != b.shape[1:]:
        return total(a * b)
    return np.vecdot(a, b, keepdims=True) if a.shape[1] == 1 else np.vecdot(flat(a), flat(b), keepdims=True)  # type: ignore[call-overload]


def overwrite_row(table: Array, place: Array, row: Array, where: Array) -> Array:
    """Return the (M, L, Q) `table` with each member's `row` at its own `place`, for those `where` a flag holds.

    `table` is used up, as a donated array is: NumPy writes over it, since a copy could cost more than a pass.
    """
    if in_jax(table, place, row, where):
        place = jnp.broadcast_to(jnp.where(where, place, table.shape[1]), (len(table), 1, 1))[:, 0, 0]
        rows = jnp.asarray(table).at[np.arange(len(table)), place]
        return rows.set(row[:, 0].astype(table.dtype), mode="drop", unique_indices=True)
    members = np.flatnonzero(for_each_member(where, len(table)))
    table[members, place[members % len(place), 0, 0]] = row[members % len(row), 0]
    return table


def count_members(*trees: Any) -> int:
    """Return M, the length of the longest member axis."""
    return max([len(leaf) for leaf in jax.tree.leaves(trees) if getattr(leaf, "ndim", 0) >= 3], default=1)


def for_each_member(array: Array, count: int) -> Array:
    """Return `array` with a row for each of `count` members, though they may share it."""
    if getattr(array, "ndim", 0) < 3:
        return xp.broadcast_to(array, (count, 1, 1))
    return array if len(array) == count else xp.broadcast_to(array, (count, *array.shape[1:]))


def stack_members(trees: Sequence[T], places: np.ndarray) -> T:
    """Return one tree for members that each have the tree at one of `places`. Leaves that are all equal are shared."""

    if len(trees) == 1:
        return trees[0]
    stacked = shared_if_equal(jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees))
    return cast(T, take_members(stacked, places))


def shared_if_equal(tree: T) -> T:
    """Return `tree` with a single row for each NumPy array on which all the members agree."""

    def share(leaf: Array) -> Array:
        return leaf[:1] if type(leaf) is np.ndarray and _differs(leaf) and (leaf == leaf[0]).all() else leaf

    return cast(T, jax.tree.map(share, tree))


def take_members(tree: T, places: Any) -> T:
    """Return the part of `tree` that belongs to the members at `places`. Arrays on a device are left whole."""

    def take(leaf: Array) -> Array:
        return leaf[places] if type(leaf) is np.ndarray and _differs(leaf) else leaf

    return cast(T, jax.tree.map(take, tree))


def put_members(whole: T, flags: np.ndarray, before: T, after: T) -> T:
    """Return `whole` with the changes that its flagged members have had since they were taken out as `before`."""

    def put(old: Array, taken: Array, new: Array) -> Array:
        if new is taken is old:  # an array that the members share, and that none has changed
            return old
        old, new = np.asarray(old), np.asarray(new)
        merged = np.array(for_each_member(old, len(flags)), np.result_type(old, new), order="C")
        merged[flags.ravel()] = new
        return merged

    return cast(T, jax.tree.map(put, whole, before, after))


def each_member(function: Callable[..., T], *args: Any, in_turn: bool = False, threads: int = 1) -> T:
    """Return `function(*args)`, worked out for each member as if it were alone.

    In NumPy this is a loop, on as many `threads`. Traced, it is a `vmap`; or for work so large that members must take
    it `in_turn`, a loop, even under a `vmap` around the call.
    """
    leaves, structure = jax.tree.flatten(args)
    own = {place: leaf for place, leaf in enumerate(leaves) if _differs(leaf)}

    def alone(rows: dict[int, Array], leaves: list[Array]) -> T:
        return function(*jax.tree.unflatten(structure, [rows.get(place, leaf) for place, leaf in enumerate(leaves)]))

    if is_traced(leaves):
        call = jax.custom_batching.sequential_vmap(alone) if in_turn else alone
        if not own:
            return cast(T, call({}, leaves))
        found = jax.vmap(call, (0, None))({place: leaf[:, None] for place, leaf in own.items()}, leaves)
        return cast(T, jax.tree.map(lambda leaf: leaf[:, 0], found))
    if not own:
        return function(*args)
    members = [{place: leaf[m : m + 1] for place, leaf in own.items()} for m in range(count_members(own))]
    results = list(map_in_threads(lambda rows: alone(rows, leaves), members, threads))
    return cast(T, jax.tree.map(lambda *parts: np.concatenate(parts), *results))


def _differs(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) >= 3 and len(leaf) > 1
