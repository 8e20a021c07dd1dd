"""The values of several runs as one tree of arrays, and `vmap` over it.

Each leaf has the runs along its first axis. If that axis has length 1, all the runs share the leaf.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxlogreg.arrays import Array

T = TypeVar("T")


def stack_runs(trees: Sequence[T]) -> T:
    """Return the runs' trees, which have one structure, as one tree in NumPy. Leaves that are all equal are shared."""

    def stack(*leaves: Array) -> np.ndarray:
        if all(leaf is leaves[0] for leaf in leaves):
            return np.asarray(leaves[0])[None]
        stacked = np.array(leaves)
        return stacked[:1] if (stacked == stacked[0]).all() else stacked

    return cast(T, jax.tree.map(stack, *trees))


def take_runs(stacked: T, indices: np.ndarray) -> T:
    """Return the runs at some indices. Shared leaves stay shared."""
    return cast(T, jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[indices], stacked))


def map_over_runs(function: Callable[..., T], *stacked: Any) -> T:
    """Return `function` of each run's arguments, with the runs along the first axis of each result.

    This is `jax.vmap`, with shared leaves left unbatched. A single run needs no `vmap` at all.
    """
    leaves, structure = jax.tree.flatten(stacked)
    axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
    leaves = [leaf[0] if len(leaf) == 1 else leaf for leaf in leaves]

    def of_one_run(*leaves: Array) -> T:
        return function(*jax.tree.unflatten(structure, leaves))

    if 0 not in axes:
        return cast(T, jax.tree.map(lambda result: result[None], of_one_run(*leaves)))
    return jax.vmap(of_one_run, axes)(*leaves)
