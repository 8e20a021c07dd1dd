"""Compiled programs, of which only the most recent are kept, and the one way back from a device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxlogreg.arrays import Array, is_traced
from jaxlogreg.batched import Batched

T = TypeVar("T")
MOST_PROGRAMS = 48  # each holds some megabytes and some dozens of memory maps, of which a process may have 65,530


def in_xla(function: Callable[..., T], fixed: tuple[Any, ...], *args: Any) -> T:
    """`function(*fixed, *args)`, compiled for `fixed`, and under `vmap` for `Batched` arguments. It does not wait."""
    leaves, structure = jax.tree.flatten(args)
    if is_traced(leaves):
        return cast(T, _part_of_a_trace(function, len(fixed))(*fixed, *args))
    axes = tuple(0 if type(leaf) is Batched else None for leaf in leaves)
    leaves = [leaf if axis is None else leaf.values for leaf, axis in zip(leaves, axes, strict=True)]
    shapes = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
    found = _program(function, fixed, structure, axes, shapes)(*leaves)
    return cast(T, jax.tree.map(Batched, found) if 0 in axes else found)


def fetch(tree: T) -> T:
    """In NumPy, with floats in float64. This is where results cross from a device, and where the host waits for it."""
    leaves, structure = jax.tree.flatten(tree)
    values = [leaf.values if type(leaf) is Batched else leaf for leaf in leaves]
    if any(type(value) is not np.ndarray and isinstance(value, jax.Array) for value in values):
        values = jax.device_get(values)
    wide = (_widened(value) for value in values)
    found = [Batched(value) if type(leaf) is Batched else value for leaf, value in zip(leaves, wide, strict=True)]
    return cast(T, jax.tree.unflatten(structure, found))


def _widened(value: Array) -> Array:
    value = np.asarray(value)
    return (value.astype(float, copy=False) if value.dtype.kind in "fV" else value)[()]  # V is bfloat16's


@functools.lru_cache(MOST_PROGRAMS)
def _program(function: Any, fixed: Any, structure: Any, axes: Any, _shapes: Any) -> Any:
    """JAX keeps a function's programs as long as the function lives, so each shape has a function of its own."""

    def program(*leaves: Array) -> Any:
        return function(*fixed, *structure.unflatten(leaves))

    program.__name__ = function.__name__
    return jax.jit(jax.vmap(program, axes) if 0 in axes else program)


@functools.cache
def _part_of_a_trace(function: Any, n_fixed: int) -> Any:
    return jax.jit(function, static_argnums=range(n_fixed))
