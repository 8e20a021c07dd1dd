"""Loops and branches that run in Python where their condition is known, and in XLA where it is traced.

One driver therefore serves `jit`, an eager `vmap`, and data that only Python can read. In Python a
branch that is never taken is never compiled, and what the members of a batch share stays shared.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array, is_traced, xp

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


@_any_member.def_vmap
def _reduce_members(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any()), False


_any_member_compiled = jax.jit(_any_member)


def any_member(flag: Array) -> Array:
    """Whether `flag` holds for any member of the enclosing `vmap`s: one answer for the whole batch."""
    return _any_member_compiled(flag) if is_traced(flag) else flag


@jax.jit
def _select_leaves(flag: Array, new: list[Array], old: list[Array]) -> list[Array]:
    return [jnp.where(flag, a, b).astype(jnp.result_type(b)) for a, b in zip(new, old, strict=True)]


def select(flag: Array, new: T, old: T) -> T:
    """`new` where `flag` holds, else `old`. A leaf that is the same object in both is left alone."""
    if not is_traced(flag):
        return new if flag else old
    structure: Any
    leaves, structure = jax.tree.flatten(old)
    changed = {i: leaf for i, leaf in enumerate(structure.flatten_up_to(new)) if leaf is not leaves[i]}
    chosen = _select_leaves(flag, list(changed.values()), [leaves[i] for i in changed])
    for i, leaf in zip(changed, chosen, strict=True):
        leaves[i] = leaf
    return cast(T, structure.unflatten(leaves))


def when(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds. Unlike `lax.cond`, a batch skips the work if no member needs it."""
    needed = any_member(flag)
    if is_traced(needed):
        return cast(T, jax.lax.cond(needed, lambda: select(flag, compute(), otherwise), lambda: otherwise))
    return select(flag, compute(), otherwise) if needed else otherwise


def while_loop(going: Callable[[T], Array], advance: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`. In a batch, a member that has finished stands still."""

    def advance_in_type(old: T) -> T:
        return cast(T, jax.tree.map(lambda a, b: xp.asarray(a, dtype=b.dtype), advance(old), old))

    while True:
        flag = going(state)
        needed = any_member(flag)
        if is_traced(needed):
            return jax.lax.while_loop(going, advance_in_type, state)
        if not needed:
            return state
        state = select(flag, advance(state), state)
