"""A block of rows, which is what every term of a sum over rows is given, and all that a solver knows of its data."""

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
    """n rows of the design [X, 1]. It multiplies theta, which holds the coefficients and then the intercept."""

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
        return product if self.offset is None else product + self.offset

    def gram(self, h: Array) -> Array:
        """Return Σ h x xᵀ: (M, 1, n) -> (M, P, P)."""
        border, corner = self.constant * self.X.transposed_times(h), self.constant * h.sum(-1, keepdims=True)
        above, below = xp.concatenate([self.X.gram(h), border.mT], axis=2), xp.concatenate([border, corner], axis=2)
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
    """A block that holds its design as one array. Where calls cost more than arithmetic, each product is then one."""

    columns: Array = None  # the transpose of the design, (P, n), since products are quickest along long rows

    @classmethod
    def of(cls, block: Block) -> "WithDesign":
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
    """Return an array that users hold as (n,) or (n, K) as a block holds it: (1, 1, n) or (1, K, n)."""
    return array[None, None] if array.ndim == 1 else array.T[None]


def rows_first(array: Array) -> Array:
    """Undo `rows_last`."""
    return array[0, 0] if array.shape[1] == 1 else array[0].T


class Choice(NamedTuple):
    """S chosen rows, whose weighted sums estimate the sums over all rows. Both parts are (M, 1, S)."""

    indices: Array
    factor: Array  # for each chosen row's weight: 1 / the chance of choosing it


def choose_evenly(n_rows: int, size: int) -> Choice:
    """Choose one row from each of `size` equal runs, at a random place, so that periodic data cannot alias."""
    places = (np.arange(size) + np.random.default_rng(0).random((1, 1, size))) * (n_rows / size)
    return Choice(np.minimum(places.astype(np.int32), n_rows - 1), np.full(places.shape, n_rows / size, np.float32))


def choose_by_importance(size: int, floor: float, importance: Array) -> Choice:
    """Choose each row with probability min(1, size · its share of the importance), which is (1, 1, N), systematically.

    Each row gains `floor` times the mean, which bounds the factor of one whose importance is underestimated.
    """
    importance = importance.ravel()
    cumulative = xp.cumsum(importance, dtype=np.float64 if isinstance(importance, np.ndarray) else None)
    gain, library = floor * cumulative[-1] / len(importance), jnp if in_jax(importance) else np
    cumulative = cumulative + gain * library.arange(1, len(importance) + 1, dtype=cumulative.dtype)
    spacing = cumulative[-1] / size
    marks = (np.arange(size, dtype=np.float32) + 0.5) * spacing
    indices = xp.minimum(_search_sorted(cumulative, marks), len(importance) - 1).astype(np.int32)
    chosen = importance[indices] + gain
    counted = xp.concatenate([np.ones(1, bool), indices[1:] != indices[:-1]]) & (chosen > 0)  # a repeat counts once
    factor = xp.where(counted, xp.maximum(1, spacing / xp.where(counted, chosen, 1)), 0)
    return Choice(rows_last(indices), rows_last(factor))


def _search_sorted(rising: Array, marks: Array) -> Array:
    """Return `searchsorted`. A loop costs a card kernels at each turn, but unrolled it is slow to compile for a CPU."""
    if not in_jax(rising, marks):
        return np.searchsorted(rising, marks)
    unrolled = functools.partial(jnp.searchsorted, method="scan_unrolled")
    return jax.lax.platform_dependent(rising, marks, cuda=unrolled, default=jnp.searchsorted)


T = TypeVar("T")
Term: TypeAlias = Callable[..., Any]  # (block, *args) -> arrays; a module's own function, so that it compiles once
Sample: TypeAlias = Any  # what `Data.preview` and `Data.draw` return, and only `Data.sampled` reads


class Data(Protocol):
    """Rows in memory, spread over devices, or in a stream."""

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
        """The `Variant` by which the members of a batch see the rows, if they do not see them as they are."""

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        """Return the sum of `term(block, *args)` over all blocks: one pass. Unless traced, it is in NumPy's float64.

        `gram` is the order of the Gram matrix that the term sums, if it does. That sets the size of a block.
        """

    def typical_row(self) -> Array:
        """Return a (D,) centre in the bulk of the rows. See `Matrix.typical_row`."""

    def about(self, centre: Array) -> Self:
        """Return the same rows, less `centre`, which is subtracted in each block."""

    def centred(self, centre: Array) -> Self:
        """Return the same, for many passes. Small rows in host memory are centred once, in a copy."""

    def preview(self, size: int) -> Sample:
        """Return a uniform sample whose sums estimate the sums over all rows. It costs no pass."""

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        """Return such a sample, drawn in proportion to `importance(block, *args)`, (M, 1, n). It costs one pass."""

    def sampled(self, sample: Sample) -> "Data":
        """Return the rows of a sample."""

    def pooled(self) -> Self:
        """Return all the rows, as no member's fold, resample or target has changed them."""

    def with_variant(self, variant: Any) -> Self:
        """Return the rows as the members with a `Variant` see them. Its tables are sent to where the rows are."""

    def widened(self) -> Self:
        """Return the same rows, with passes in the device's widest float. X is not copied: each block is widened."""

    def beside(self, tree: T) -> T:
        """Return NumPy arrays on the device of the rows, or on each of their devices."""
