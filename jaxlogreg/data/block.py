"""Blocks of rows, samples of rows, and the `Data` protocol.

A solver reads its data only through sums over rows. Each term of such a sum is a function of one `Block`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_jax, pytree, small_product, static, weighted_gram, xp
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.runtime.placement import Placement


@pytree
class Block:
    """A block of n rows of the design [X, 1]. It multiplies theta, which holds the coefficients and the intercept."""

    X: Matrix
    y: Array  # (M, 1, n) class indices or proportions, or (M, K, n) soft labels
    weight: Array  # (M, 1, n)
    offset: Array | None  # (1, K, n)
    constant: int = static(default=1)  # the last column: 0 for a model with no intercept

    def times(self, theta: Array) -> Array:
        """Return x · theta for each row: (..., P) -> (..., n)."""
        product = self.X.times(theta[..., :-1])
        return product + theta[..., -1:] if self.constant else product

    def transposed_times(self, by_row: Array) -> Array:
        """Return Σ by_row · x: (..., n) -> (..., P)."""
        return xp.concatenate([self.X.transposed_times(by_row), self.constant * by_row.sum(-1, keepdims=True)], axis=-1)

    def log_odds(self, theta: Array) -> Array:
        """Return z = x · theta + offset: (M, K, P) -> (M, K, n)."""
        return self.offset_by(self.X.times(theta[..., :-1]) + self.constant * theta[..., -1:])

    def offset_by(self, product: Array) -> Array:
        """Return the (M, K, n) `product` plus the rows' offsets, if they have any."""
        return product if self.offset is None else product + self.offset

    def gram(self, h: Array) -> Array:
        """Return Σ h x xᵀ: (M, 1, n) -> (M, P, P)."""
        border = self.constant * self.X.transposed_times(h)
        corner = self.constant * h.sum(-1, keepdims=True)
        above = xp.concatenate([self.X.gram(h), border.mT], axis=2)
        below = xp.concatenate([border, corner], axis=2)
        return xp.concatenate([above, below], axis=1)

    def squared(self) -> "Block":
        """Return the block with each entry of X squared."""
        return Block(self.X.squared(), self.y, self.weight, self.offset, self.constant)

    def to_array(self) -> Array:
        """Return the design as an (n, P) array."""
        X = self.X.to_array()
        return xp.concatenate([X, np.full((len(X), 1), self.constant, X.dtype)], axis=1)


@pytree
class WithDesign(Block):
    """A block that holds its design [X, 1] as one array, so that each product is a single call.

    It is for blocks so small that calls cost more than arithmetic.
    """

    columns: Array = None  # the transpose of the design, (P, n), since products are quickest along long rows

    @classmethod
    def of(cls, block: Block) -> "WithDesign":
        """Return the block with its design formed."""
        X = block.X.to_array()
        columns = xp.concatenate([X.T, xp.full_like(X, block.constant, shape=(1, len(X)))])
        return cls(block.X, block.y, block.weight, block.offset, block.constant, columns)

    @functools.cached_property
    def _squared(self) -> "WithDesign":
        columns = self.columns**2
        return replace(self, X=Dense(columns[:-1].T), columns=columns)

    def squared(self) -> "WithDesign":
        return self._squared

    def times(self, theta: Array) -> Array:
        return small_product(theta, self.columns, axis=-2)

    def transposed_times(self, by_row: Array) -> Array:
        return small_product(by_row, self.columns, axis=-1)

    def log_odds(self, theta: Array) -> Array:
        return self.offset_by(small_product(theta, self.columns, axis=-2))

    def gram(self, h: Array) -> Array:
        return weighted_gram(self.columns.T, h)

    def to_array(self) -> Array:
        return self.columns.T


def rows_last(array: Array) -> Array:
    """Convert an array from the user's layout, (n,) or (n, K), to a block's layout, (1, 1, n) or (1, K, n)."""
    return array[None, None] if array.ndim == 1 else array.T[None]


def rows_first(array: Array) -> Array:
    """Convert an array from a block's layout back to the user's. This is the inverse of `rows_last`."""
    return array[0, 0] if array.shape[1] == 1 else array[0].T


class Choice(NamedTuple):
    """S chosen rows, whose weighted sums estimate the sums over all rows. Both parts are (M, 1, S)."""

    indices: Array
    factor: Array  # multiplies each chosen row's weight: 1 / the probability of choosing that row


def choose_evenly(n_rows: int, size: int) -> Choice:
    """Choose one row from each of `size` equal ranges. It is a random one, so that periodic data cannot alias."""
    spacing = n_rows / size
    positions = (np.arange(size) + np.random.default_rng(0).random((1, 1, size))) * spacing
    indices = np.minimum(positions.astype(np.int32), n_rows - 1)
    return Choice(indices, np.full(positions.shape, spacing, np.float32))


def choose_by_importance(size: int, floor: float, importance: Array) -> Choice:
    """Choose rows by systematic sampling, each with probability min(1, size · its share of the importance).

    `importance` is (1, 1, N). Each row's importance is first raised by `floor` times the mean, which bounds the factor
    of a row whose importance was underestimated.
    """
    importance = importance.ravel()
    n_rows = len(importance)
    cumulative = xp.cumsum(importance, dtype=np.float64 if isinstance(importance, np.ndarray) else None)
    gain = floor * cumulative[-1] / n_rows
    arange = jnp.arange if in_jax(importance) else np.arange
    cumulative = cumulative + gain * arange(1, n_rows + 1, dtype=cumulative.dtype)

    # A row is chosen if one of `size` evenly spaced points falls in its part of the cumulative sum.
    spacing = cumulative[-1] / size
    points = (np.arange(size, dtype=np.float32) + 0.5) * spacing
    indices = xp.minimum(_search_sorted(cumulative, points), n_rows - 1).astype(np.int32)

    chosen_importance = importance[indices] + gain
    is_first = xp.concatenate([np.ones(1, bool), indices[1:] != indices[:-1]])  # a row chosen twice counts once
    counted = is_first & (chosen_importance > 0)
    factor = xp.where(counted, xp.maximum(1, spacing / xp.where(counted, chosen_importance, 1)), 0)
    return Choice(rows_last(indices), rows_last(factor))


def _search_sorted(rising: Array, points: Array) -> Array:
    """Return `searchsorted(rising, points)`.

    On a GPU the search is unrolled, since each turn of a loop launches kernels. On a CPU that would be slow to compile.
    """
    if not in_jax(rising, points):
        return np.searchsorted(rising, points)
    unrolled = functools.partial(jnp.searchsorted, method="scan_unrolled")
    return jax.lax.platform_dependent(rising, points, cuda=unrolled, default=jnp.searchsorted)


T = TypeVar("T")
Term: TypeAlias = Callable[..., Any]  # (block, *args) -> arrays. Define it at module level, so that it compiles once.
Sample: TypeAlias = Any  # what `Data.preview` and `Data.draw` return, and only `Data.sampled` reads


class Data(Protocol):
    """What a solver needs from its rows, whether they are in memory, spread over devices, or in a stream."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def placement(self) -> Placement: ...

    @property
    def intercept(self) -> bool: ...

    @property
    def is_dense(self) -> bool: ...

    @property
    def in_memory(self) -> bool: ...

    @property
    def variant(self) -> Any:
        """The `Variant` that gives each member its fold, resample or target, or None if all see the plain rows."""

    def budget(self) -> int:
        """Return the bytes that a call may hold beside the rows, on each of their devices."""

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        """Return the sum of `term(block, *args)` over all blocks, in one pass. Unless traced, it is NumPy's float64.

        If the term sums a Gram matrix, `gram` is the order of that matrix. It affects only the size of a block.
        """

    def typical_row(self) -> Array:
        """Return a (D,) centre in the bulk of the rows. See `Matrix.typical_row`."""

    def minus(self, centre: Array) -> Self:
        """Return the rows minus `centre`, which is subtracted in each block."""

    def centred(self, centre: Array) -> Self:
        """Return the rows minus `centre`, for many passes. Small rows on the host are centred once, in a copy."""

    def preview(self, size: int) -> Sample:
        """Return a uniform sample whose sums estimate the sums over all rows. It costs no pass."""

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        """Return a sample that is drawn in proportion to `importance(block, *args)`, (M, 1, n). It costs one pass."""

    def sampled(self, sample: Sample) -> "Data":
        """Return the rows of a sample."""

    def pooled(self) -> Self:
        """Return rows that stand for all the members at once. See `Variant.pooled`."""

    def with_variant(self, variant: Any) -> Self:
        """Return the rows as the members of a `Variant` see them. The variant's tables are sent to the rows' device."""

    def widened(self) -> Self:
        """Return the same rows, with passes in the device's widest float. X is not copied: each block is widened."""

    def put_on_device(self, tree: T) -> T:
        """Return a tree of NumPy arrays copied to the device of the rows, or to each of their devices."""
