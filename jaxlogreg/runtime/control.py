"""Branches and loops on a flag for each member. They run in Python where the flags are known, and in XLA where traced.

So one solver serves a single fit, a batch, `jit`, `vmap`, and data that only Python can read. In Python, a branch
that no member takes costs nothing and compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, is_traced, xp
from jaxlogreg.members import put_members, take_members

T = TypeVar("T")


def any_member(flags: Array) -> Array:
    """Return whether a flag holds for any member, or for any in an enclosing `vmap`: one answer for them all."""
    return _across_vmaps(flags.any()) if is_traced(flags) else np.count_nonzero(flags) > 0


def may_hold(flags: Array) -> bool:
    """Return False if it is known that no member's flag holds. Traced flags are not known."""
    if type(flags) is np.ndarray and flags.size == 1:  # a small fit asks this dozens of times
        return bool(flags)
    return is_traced(flags) or bool(np.count_nonzero(flags))


def select(flags: Array, new: T, old: T) -> T:
    """Return `new` for the flagged members, and `old` for the rest. A leaf that both share is left alone."""
    if type(flags) is np.ndarray and flags.size == 1:
        return new if flags else old
    if not (traced := is_traced(flags)) and (count := np.count_nonzero(flags)) in (0, flags.size):
        return new if count else old

    def choose(a: Array, b: Array) -> Array:
        if a is b:
            return b
        shaped = flags.reshape(-1, *(1,) * (np.ndim(b) - 1)) if flags.ndim and np.ndim(b) >= 3 else flags.squeeze()
        chosen = xp.where(shaped if flags.size == 1 or np.ndim(b) >= 3 else flags, a, b)
        return chosen.astype(jnp.result_type(b)) if traced else chosen

    return cast(T, jax.tree.map(choose, new, old))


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
    """Return `function(*args)` for the flagged members, and `otherwise` for the rest. In Python it sees only those."""
    if is_traced(flags):
        return when(flags, lambda: function(*args), otherwise)
    if (count := np.count_nonzero(flags)) in (0, flags.size):
        return function(*args) if count else otherwise
    own = take_members(args, places := np.flatnonzero(flags))
    before = own[-1] if args[-1] is otherwise else take_members(otherwise, places)
    return put_members(otherwise, flags, before, function(*own))


def while_any(going: Callable[[T], Array], state: T, *stages: Callable[[T], T]) -> T:
    """Take all the members through the `stages` in turn, again and again, for as long as any is going."""
    while not is_traced(flags := going(state)):
        if not np.count_nonzero(flags):
            return state
        for stage in stages:
            state = stage(state)

    def advance(old: T) -> T:
        return like(old, functools.reduce(lambda state, stage: stage(state), stages, old))

    return jax.lax.while_loop(lambda state: any_member(going(state)), advance, state)


def repeat(count: Array, advance: Callable[[T], T], state: T, uses: Any = ()) -> T:
    """Advance `count` times. An accelerator does that without being asked after each turn whether to go on.

    `uses` holds the arrays that `advance` reads, where they may be traced though `state` is not.
    """
    if in_jax(count, state, uses):
        return cast(T, jax.lax.fori_loop(0, count, lambda _, at: like(at, advance(at)), state))
    for _ in range(count):
        state = advance(state)
    return state


def upper_bound(counts: Array, most: int) -> int:
    """Return the largest of the members' `counts`, up to `most`. Where they are traced, that is `most`."""
    return most if is_traced(counts) else min(int(counts.max()), most)


def like(old: T, new: T) -> T:
    """Return `new` in the dtypes and shapes of `old`, which a compiled loop must keep."""

    def convert(a: Array, b: Array) -> Array:
        return a if a is b else jnp.broadcast_to(jnp.asarray(a, b.dtype), b.shape)

    return cast(T, jax.tree.map(convert, new, old))


@jax.custom_batching.custom_vmap
def mapped_like(state: T, inputs: Any) -> T:
    """Return the first `state` of a loop. Under a `vmap` of any of the `inputs`, each of its arrays gets that axis.

    Otherwise JAX would trace the loop again and again, to find out which arrays come to need the axis.
    """
    return state


@mapped_like.def_vmap
def _add_the_mapped_axis(size: int, mapped: Any, state: T, inputs: Any) -> tuple[T, Any]:
    def with_the_axis(array: Array, has_it: bool) -> Array:
        return array if has_it else jnp.broadcast_to(array, (size, *array.shape))

    state = jax.tree.map(with_the_axis, state, mapped[0])
    return mapped_like(state, inputs), jax.tree.map(lambda _: True, state)


@jax.custom_batching.custom_vmap
def _across_vmaps(flag: Array) -> Array:
    return flag


@_across_vmaps.def_vmap
def _reduce_the_mapped_axis(_size: int, _mapped: Any, flags: Array) -> tuple[Array, bool]:
    return _across_vmaps(flags.any()), False


@jax.custom_batching.custom_vmap
def _true_unless_vmapped(flag: Array) -> Array:
    """Inside its own branch a flag is true, and XLA drops the select, unless a `vmap` has brought others along."""
    return jnp.ones_like(flag)


@_true_unless_vmapped.def_vmap
def _keep_the_mapped_flags(_size: int, _mapped: Any, flags: Array) -> tuple[Array, bool]:
    return flags, True
