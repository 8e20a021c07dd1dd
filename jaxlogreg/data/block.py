"""A block of rows: what every term of a sum over rows is given."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from jaxlogreg.arrays import Array, pytree, static, xp
from jaxlogreg.data.sampling import Choice
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.placement import Placement


@pytree
class Block:
    """Rows of the design [X, 1]. It multiplies `theta`: coefficients with the intercept last, (..., D + 1)."""

    X: Matrix
    y: Array
    weight: Array
    offset: Array | None  # (n,) or (K, n)
    constant: int = static(default=1)  # the last column: 0 for a model with no intercept

    def times(self, theta: Array) -> Array:
        """(..., D + 1) -> (..., n)"""
        product = self.X.times(theta[..., :-1])
        return product + theta[..., -1:] if self.constant else product

    def transposed_times(self, by_row: Array) -> Array:
        """(..., n) -> (..., D + 1)"""
        return xp.concatenate([self.X.transposed_times(by_row), self.constant * by_row.sum(-1, keepdims=True)], axis=-1)

    def log_odds(self, theta: Array) -> Array:
        return self.offset_by(self.times(theta))

    def offset_by(self, product: Array) -> Array:
        return product if self.offset is None else product + self.offset

    def gram(self, h: Array) -> Array:
        """Σ h x xᵀ, (D + 1, D + 1)"""
        border = self.constant * self.transposed_times(h)
        return xp.concatenate([xp.concatenate([self.X.gram(h), border[:-1, None]], axis=1), border[None]])

    def to_array(self) -> Array:
        X = self.X.to_array()
        return xp.concatenate([X, np.full((len(X), 1), self.constant, X.dtype)], axis=1)


Term: TypeAlias = Callable[..., Any]  # (block, *args) -> arrays; a module's own function, so that it compiles once
Sample: TypeAlias = "Choice | Data"  # some rows, or only their indices, which cost a batch far less memory


class Data(Protocol):
    """All that a solver knows of its rows."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def placement(self) -> Placement: ...

    @property
    def dtype(self) -> Any:
        """Of the arithmetic, whatever X is stored in."""

    @property
    def intercept(self) -> bool: ...

    @property
    def is_dense(self) -> bool: ...

    @property
    def in_memory(self) -> bool: ...

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        """The sum of `term(block, *args)` over all blocks: one pass. Concrete sums come back as NumPy float64.

        `gram` is the order of the Gram matrix that the term sums, if it does. That sets the size of a block.
        """

    def typical_row(self) -> Array:
        """See `Matrix.typical_row`."""

    def centred(self, centre: Array) -> Self:
        """The same rows, less `centre`."""

    def preview(self, size: int) -> Sample:
        """A uniform sample whose sums estimate the sums over all rows. It costs no pass."""

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        """Likewise, drawn in proportion to `importance(block, *args)`, a number a row. It costs one pass."""
