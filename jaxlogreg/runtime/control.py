"""Branches and loops whose condition is a flag for each member.

They run in Python where the flags are known, and in XLA where the flags are traced. So one solver serves a single fit,
a sweep, `jit`, `vmap`, and data that only Python can read. In Python, a branch that no member takes costs nothing and
compiles nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, is_traced, xp
from jaxlogreg.members import is_a_shared_table, put_members, take_members

T = TypeVar("T")


def any_member(flags: Array) -> Array:
    """Return whether the flag of any member holds. Under `vmap` there is one answer for all the mapped calls."""
    return _across_vmaps(flags.any()) if is_traced(flags) else np.count_nonzero(flags) > 0


def may_hold(flags: Array) -> bool:
    """Return False if it is known that no member's flag holds, and otherwise True. Traced flags are never known."""
    if type(flags) is np.ndarray and flags.size == 1:  # a small fit asks this dozens of times
        return bool(flags)
    return is_traced(flags) or bool(np.count_nonzero(flags))


def select(flags: Array, new: T, old: T) -> T:
    """Return `new` for the flagged members, and `old` for the rest. A leaf that both trees share is left alone."""
    if type(flags) is np.ndarray and flags.size == 1:
        return new if flags else old
    traced = is_traced(flags)
    if not traced:
        count = np.count_nonzero(flags)
        if count in (0, flags.size):
            return new if count else old

    def choose(new_leaf: Array, old_leaf: Array) -> Array:
        if new_leaf is old_leaf or (flags.ndim == 3 and flags.size > 1 and is_a_shared_table(old_leaf)):
            return old_leaf
        chosen = xp.where(_shaped_for(flags, np.ndim(old_leaf)), new_leaf, old_leaf)
        return chosen.astype(jnp.result_type(old_leaf)) if traced else chosen

    return cast(T, jax.tree.map(choose, new, old))


def _shaped_for(flags: Array, n_axes: int) -> Array:
    """Return the members' flags in a shape that broadcasts against a leaf with this many axes."""
    if n_axes >= 3 and flags.ndim:
        return flags.reshape(-1, *(1,) * (n_axes - 1))
    # The leaf has no member axis. A single flag leaves it shared, and several flags give it that axis.
    return flags.squeeze() if flags.size == 1 else flags


def when(flags: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Return `select(flags, compute(), otherwise)`, and skip the work if no member needs it, even under `vmap`."""
    if not may_hold(flags):
        return otherwise
    if not is_traced(flags):
        return select(flags, compute(), otherwise)

    def branch() -> T:
        return select(_true_unless_vmapped(flags) if flags.size == 1 else flags, compute(), otherwise)

    return cast(T, jax.lax.cond(any_member(flags), branch, lambda: otherwise))


def for_members(flags: Array, function: Callable[..., T], args: tuple[Any, ...], otherwise: T) -> T:
    """Return `function(*args)` for the flagged members, and `otherwise` for the rest.

    In Python, `function` is given only the flagged members, so the others cost nothing.
    """
    if is_traced(flags):
        return when(flags, lambda: function(*args), otherwise)
    count = np.count_nonzero(flags)
    if count in (0, flags.size):
        return function(*args) if count else otherwise
    indices = np.flatnonzero(flags)
    flagged_args = take_members(args, indices)
    before = flagged_args[-1] if args[-1] is otherwise else take_members(otherwise, indices)
    return put_members(otherwise, flags, before, function(*flagged_args))


def while_any(going: Callable[[T], Array], state: T, *updates: Callable[[T], T]) -> T:
    """Apply the `updates` in order to the state of all the members, and repeat while `going` flags any member.

    The loop runs in Python until the flags are traced, and from then on as a `lax.while_loop`.
    """
    flags = going(state)
    while not is_traced(flags):
        if not np.count_nonzero(flags):
            return state
        for update in updates:
            state = update(state)
        flags = going(state)

    def advance(old: T) -> T:
        new = old
        for update in updates:
            new = update(new)
        return like(old, new)

    return jax.lax.while_loop(lambda state: any_member(going(state)), advance, state)


def repeat(count: Array, advance: Callable[[T], T], state: T, uses: Any = ()) -> T:
    """Apply `advance` to the state `count` times. With no condition to read, an accelerator never waits for the host.

    `uses` holds any other arrays that `advance` reads, since they may be traced although `state` is not.
    """
    if in_jax(count, state, uses):
        return cast(T, jax.lax.fori_loop(0, count, lambda _, old: like(old, advance(old)), state))
    for _ in range(count):
        state = advance(state)
    return state


def upper_bound(counts: Array, most: int) -> int:
    """Return the largest of the members' `counts`, but at most `most`. If the counts are traced, return `most`."""
    return most if is_traced(counts) else min(int(counts.max()), most)


def like(old: T, new: T) -> T:
    """Return `new` in the dtypes and shapes of `old`, which a compiled loop must keep."""

    def convert(new_leaf: Array, old_leaf: Array) -> Array:
        if new_leaf is old_leaf:
            return new_leaf
        return jnp.broadcast_to(jnp.asarray(new_leaf, old_leaf.dtype), old_leaf.shape)

    return cast(T, jax.tree.map(convert, new, old))


@jax.custom_batching.custom_vmap
def mapped_like(state: T, inputs: Any) -> T:
    """Return a loop's initial `state`. Under a `vmap` of any of the `inputs`, every array of it gets the mapped axis.

    Otherwise JAX would trace the loop several times, to find out which arrays come to need that axis.
    """
    return state


@mapped_like.def_vmap
def _add_the_mapped_axis(size: int, mapped: Any, state: T, inputs: Any) -> tuple[T, Any]:
    def with_the_axis(array: Array, is_mapped: bool) -> Array:
        return array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))

    state = jax.tree.map(with_the_axis, state, mapped[0])
    return mapped_like(state, inputs), jax.tree.map(lambda _: True, state)


@jax.custom_batching.custom_vmap
def _across_vmaps(flag: Array) -> Array:
    """Return the flag. Under `vmap`, return whether it holds in any mapped call, so that a `cond` on it stays one."""
    return flag


@_across_vmaps.def_vmap
def _reduce_the_mapped_axis(_size: int, _mapped: Any, flags: Array) -> tuple[Array, bool]:
    return _across_vmaps(flags.any()), False


@jax.custom_batching.custom_vmap
def _true_unless_vmapped(flag: Array) -> Array:
    """Return True, since a flag holds inside the branch that it guards. XLA can then drop a `select` on the flag.

    Under `vmap` the branch also runs for calls whose flag is false, so there the flags are returned unchanged.
    """
    return jnp.ones_like(flag)


@_true_unless_vmapped.def_vmap
def _keep_the_mapped_flags(_size: int, _mapped: Any, flags: Array) -> tuple[Array, bool]:
    return flags, True
