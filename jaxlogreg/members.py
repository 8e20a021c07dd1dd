"""The member axis. M fits can be solved side by side, and each is then called a member. A single fit has M = 1.

An array of three or more axes has the members along its first axis. Theta is (M, K, P), and a number for each member is
(M, 1, 1), so that it broadcasts against everything. An array whose first axis has length 1, or that has fewer than
three axes, is shared by all the members, and whatever follows from it is computed only once.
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
    """Return the sum of each member's entries, (M, 1, 1). For an array of flags, that is their count."""
    return array.sum((-2, -1), keepdims=True)


def any_of(flags: Array) -> Array:
    """Return whether any of each member's flags holds, (M, 1, 1)."""
    return flags.any((-2, -1), keepdims=True)


def flat(array: Array) -> Array:
    """Return each member's entries as one row, (M, 1, Q)."""
    return array.reshape(len(array), 1, -1)


def dot(a: Array, b: Array) -> Array:
    """Return each member's Σ a b, (M, 1, 1). A dot product is faster than a sum in NumPy, but far slower in XLA."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray or a.shape[1:] != b.shape[1:]:
        return total(a * b)
    if a.shape[1] != 1:
        a = flat(a)
        b = flat(b)
    return np.vecdot(a, b, keepdims=True)  # type: ignore[call-overload]


def overwrite_row(table: Array, index: Array, row: Array, where: Array) -> Array:
    """Return the (M, L, Q) `table` with table[m, index[m]] = row[m] for each member m whose flag in `where` holds.

    Do not use `table` afterwards. NumPy writes over it, since a copy could cost more than a pass.
    """
    if in_jax(table, index, row, where):
        index = jnp.where(where, index, table.shape[1])  # an index out of range is dropped
        index = jnp.broadcast_to(index, (len(table), 1, 1))[:, 0, 0]
        rows = jnp.asarray(table).at[np.arange(len(table)), index]
        return rows.set(row[:, 0].astype(table.dtype), mode="drop", unique_indices=True)
    members = np.flatnonzero(for_each_member(where, len(table)))
    table[members, index[members % len(index), 0, 0]] = row[members % len(row), 0]
    return table


def count_members(*trees: Any) -> int:
    """Return M, the length of the longest member axis."""
    return max([len(leaf) for leaf in jax.tree.leaves(trees) if getattr(leaf, "ndim", 0) >= 3], default=1)


def is_a_shared_table(array: Array) -> bool:
    """Return whether an array has one or two axes. All the members share it, and it never gains a member axis."""
    return np.ndim(array) in (1, 2)


def for_each_member(array: Array, count: int) -> Array:
    """Return `array` with a member axis of length `count`. A shared array is broadcast, and not copied."""
    if getattr(array, "ndim", 0) < 3:
        return xp.broadcast_to(array, (count, 1, 1))
    return array if len(array) == count else xp.broadcast_to(array, (count, *array.shape[1:]))


def stack_members(trees: Sequence[T], indices: np.ndarray) -> T:
    """Return one tree in which member m has the values of `trees[indices[m]]`. Leaves that are all equal are shared."""
    if len(trees) == 1:
        return trees[0]
    stacked = jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
    return cast(T, take_members(shared_if_equal(stacked), indices))


def shared_if_equal(tree: T) -> T:
    """Return `tree` with a member axis of length 1 in each NumPy array on which all the members agree."""

    def share(leaf: Array) -> Array:
        all_equal = type(leaf) is np.ndarray and _is_per_member(leaf) and (leaf == leaf[0]).all()
        return leaf[:1] if all_equal else leaf

    return cast(T, jax.tree.map(share, tree))


def take_members(tree: T, indices: Any) -> T:
    """Return the part of `tree` that belongs to the members at `indices`. Arrays on a device are left whole."""

    def take(leaf: Array) -> Array:
        return leaf[indices] if type(leaf) is np.ndarray and _is_per_member(leaf) else leaf

    return cast(T, jax.tree.map(take, tree))


def put_members(whole: T, flags: np.ndarray, before: T, after: T) -> T:
    """Return `whole` with new values for the flagged members. This is the inverse of `take_members`.

    `before` is the part that was taken out of `whole` for those members, and `after` is what it has become.
    """

    def put(old: Array, taken: Array, new: Array) -> Array:
        if new is taken is old:  # an array that the members share, and that none has changed
            return old
        old = np.asarray(old)
        new = np.asarray(new)
        merged = np.array(for_each_member(old, len(flags)), np.result_type(old, new), order="C")
        merged[flags.ravel()] = new
        return merged

    return cast(T, jax.tree.map(put, whole, before, after))


def each_member(function: Callable[..., T], *args: Any, in_turn: bool = False, threads: int = 1) -> T:
    """Return `function(*args)`, computed for each member as if that member were alone.

    In NumPy this is a loop over the members, on up to `threads` threads. When traced it is a `vmap`. For work that
    needs much memory, `in_turn` makes it a loop there too, even under a `vmap` around the call.
    """
    leaves, structure = jax.tree.flatten(args)
    per_member = {index: leaf for index, leaf in enumerate(leaves) if _is_per_member(leaf)}

    def of_one_member(own_leaves: dict[int, Array], all_leaves: list[Array]) -> T:
        merged = [own_leaves.get(index, leaf) for index, leaf in enumerate(all_leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    if is_traced(leaves):
        call = jax.custom_batching.sequential_vmap(of_one_member) if in_turn else of_one_member
        if not per_member:
            return cast(T, call({}, leaves))
        # `function` expects a member axis, so each member gets one of length 1 inside the mapped axis.
        with_an_axis = {index: leaf[:, None] for index, leaf in per_member.items()}
        mapped = jax.vmap(call, (0, None))(with_an_axis, leaves)
        return cast(T, jax.tree.map(lambda leaf: leaf[:, 0], mapped))

    if not per_member:
        return function(*args)
    members = [
        {index: leaf[member : member + 1] for index, leaf in per_member.items()}
        for member in range(count_members(per_member))
    ]
    results = list(map_in_threads(lambda own_leaves: of_one_member(own_leaves, leaves), members, threads))
    return cast(T, jax.tree.map(lambda *parts: np.concatenate(parts), *results))


def _is_per_member(leaf: Any) -> bool:
    """Return whether a leaf has an entry for each member, and is not shared by them."""
    return getattr(leaf, "ndim", 0) >= 3 and len(leaf) > 1
