"""The gather and the scatter that products with sparse and coded matrices are made of."""

import jax.numpy as jnp

from jaxlogreg.arrays import Array


def gather(values: Array, positions: Array) -> Array:
    """`values[..., positions]`. The positions are in bounds by construction, so XLA need not check."""
    return jnp.asarray(values).at[..., positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_sum(values: Array, positions: Array, size: int) -> Array:
    """The transpose of `gather`: the sum of `values` at each of `size` positions."""
    zeros = jnp.zeros((*values.shape[: values.ndim - positions.ndim], size), values.dtype)
    return zeros.at[..., positions].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
