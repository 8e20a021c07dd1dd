"""The gather and the scatter that products with sparse and coded matrices are made of."""

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, put, xp


def gather(values: Array, positions: Array) -> Array:
    """`values[..., positions]`. The positions are in bounds by construction, so XLA need not check."""
    if not in_jax(values, positions):
        return xp.take(values, positions, axis=-1)
    return jnp.asarray(values).at[..., positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_sum(values: Array, positions: Array, size: int) -> Array:
    """The transpose of `gather`: the sum of `values` at each of `size` positions."""
    leading = values.shape[: values.ndim - positions.ndim]
    if in_jax(values, positions):
        zeros = jnp.zeros((*leading, size), values.dtype)
        return zeros.at[..., positions].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    positions = positions.ravel().astype(np.intp)
    sums = [np.bincount(positions, row, size) for row in values.reshape(int(np.prod(leading)), -1)]
    return np.array(sums, values.dtype).reshape(*leading, size)


def places_among(indices: Array, size: int) -> Array:
    """(size,): each position's place in `indices`, or `len(indices)` if it is not there."""
    return put(np.full(size, len(indices), np.int32), indices, np.arange(len(indices), dtype=np.int32))
