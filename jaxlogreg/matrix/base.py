"""What the rest of the package asks of a layout of X, and the indexing that layouts are made of."""

from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, put, xp


class Matrix(Protocol):
    """An (N, D) matrix, in NumPy or on a device. In products the rows of X lie along the last axis."""

    layout: ClassVar[str]  # "dense", "sparse" or "coded"

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def width(self) -> int:
        """The numbers stored for an average row."""

    def block_rows(self, wanted: int) -> int:
        """The size of block to use, given the one that would suit the hardware."""

    def block(self, start: Array, size: int) -> "Matrix":
        """`size` consecutive rows."""

    def take(self, indices: Array) -> "Matrix":
        """The rows at `indices`."""

    def take_columns(self, indices: Array) -> "Matrix":
        """The columns at `indices`, which rise."""

    def centred(self, centre: Array | None, dtype: Any) -> "Matrix":
        """X - centre, in `dtype`."""

    def typical_row(self) -> Array:
        """A (D,) centre in the bulk of the rows. It is zero wherever subtracting it would fill in zeros."""

    def times(self, coef: Array) -> Array:
        """(..., D) -> (..., N)"""

    def transposed_times(self, by_row: Array) -> Array:
        """(..., N) -> (..., D)"""

    def gram(self, h: Array) -> Array:
        """Return Σ h x xᵀ for each member: (M, 1, N) -> (M, D, D)."""

    def squared(self) -> "Matrix":
        """Each entry squared."""

    def to_array(self) -> Array:
        """The entries as an (N, D) array. For a block, never for all of X."""


def rows_at(array: Array, start: Array, size: int, axis: int = 0) -> Array:
    if isinstance(start, int | np.integer):
        return array[start : start + size] if axis == 0 else array[..., start : start + size]
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis % array.ndim, allow_negative_indices=False)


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
