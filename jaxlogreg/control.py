"""Loops and branches that run in Python where their condition is known, and in XLA where it is traced.

One driver therefore serves `jit`, `vmap`, a `Batched` batch and data that only Python can read. In Python a
branch runs for just the members that take it, and what the members share stays shared.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, is_traced, xp
from jaxlogreg.batched import Batched, among, by_member, each_member

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


@_any_member.def_vmap
def _reduce_members(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any()), False


@jax.custom_batching.custom_vmap
def _within_branch(flag: Array) -> Array:
    """A branch's own flag, which is true unless a `vmap` has brought other members along."""
    return jnp.ones_like(flag)


@_within_branch.def_vmap
def _by_member(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return flags, True


def any_member(flag: Array) -> Array:
    """Whether `flag` holds for any member of the batch, or of the enclosing `vmap`s: one answer for them all."""
    if type(flag) is Batched:
        return flag.values.any()
    return _any_member(flag) if _is_unknown(flag) else flag


def select(flag: Array, new: T, old: T) -> T:
    """`new` where `flag` holds, else `old`. A leaf that is the same object in both is left alone."""
    if not _is_unknown(flag):
        return when(flag, lambda: new, old)
    return cast(
        T, jax.tree.map(lambda a, b: b if a is b else jnp.where(flag, a, b).astype(jnp.result_type(b)), new, old)
    )


def when(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds. Unlike `lax.cond`, a `vmap` skips the work if no member needs it."""
    if type(flag) is np.bool_:
        return compute() if flag else otherwise
    if type(flag) is Batched:
        return _for_some(flag.values, compute, otherwise)
    if not _is_unknown(flag):
        return compute() if flag else otherwise

    def branch() -> T:
        return select(_within_branch(flag), compute(), otherwise)

    return cast(T, jax.lax.cond(any_member(flag), branch, lambda: otherwise))


def while_loop(going: Callable[[T], Array], advance: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`. A member that has finished leaves a `Batched` batch, and under `vmap` stands still."""
    while True:
        flag = going(state)
        if _is_unknown(flag):
            return jax.lax.while_loop(going, lambda old: in_type_of(old, advance(old)), state)
        if not any_member(flag):
            return state
        if type(flag) is Batched and flag.values.mean() <= 1 / 2:  # the rest go on without copying those that are done
            return when(flag, lambda: while_loop(going, advance, state), state)  # noqa: B023
        state = when(flag, lambda: advance(state), state)  # noqa: B023


def repeat(count: int, advance: Callable[[T], T], state: T, uses: Any = ()) -> T:
    """A loop of known length, which an accelerator runs without being asked after each turn whether to go on.

    `uses` holds the arrays that `advance` reads, where they may be traced though `state` is not.
    """
    if count and in_jax(state, uses):
        return cast(T, jax.lax.fori_loop(0, count, lambda _, state: in_type_of(state, advance(state)), state))
    for _ in range(count):
        state = advance(state)
    return state


def one_at_a_time(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, for work so large that the members of a batch must take turns at it."""
    if is_traced(args):
        return cast(T, jax.custom_batching.sequential_vmap(function)(*args))
    return each_member(function, *args)


def in_type_of(old: T, new: T) -> T:
    return cast(T, jax.tree.map(lambda a, b: xp.asarray(a, dtype=b.dtype), new, old))


def _is_unknown(flag: Array) -> bool:
    return type(flag) is not np.bool_ and is_traced(flag)


def _for_some(flags: np.ndarray, compute: Callable[[], T], otherwise: T) -> T:
    places = np.flatnonzero(flags)
    if len(places) in (0, len(flags)):
        return compute() if len(places) else otherwise
    structure: Any
    leaves, structure = jax.tree.flatten(otherwise)
    with among(places):
        found = structure.flatten_up_to(compute())
        changed = {i: by_member(leaf) for i, leaf in enumerate(found) if leaf is not leaves[i]}
    for i, values in changed.items():
        old = by_member(leaves[i])
        merged = np.array(old, np.result_type(old, values), order="C")
        merged[places] = values
        leaves[i] = Batched(merged)
    return cast(T, structure.unflatten(leaves))
