"""A block of rows: what every term of a sum over rows is given."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias

import jax.numpy as jnp

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.matrix.base import Matrix


@pytree
class Block:
    """Rows of the design [X, 1]. It multiplies `theta`: coefficients with the intercept last, (..., D + 1)."""

    X: Matrix
    y: Array
    weight: Array
    offset: Array  # 0, (n,) or (K, n)
    constant: int = static(default=1)  # the last column: 0 for a model with no intercept

    def times(self, theta: Array) -> Array:
        """(..., D + 1) -> (..., n)"""
        return self.X.times(theta[..., :-1]) + self.constant * theta[..., -1:]

    def transposed_times(self, by_row: Array) -> Array:
        """(..., n) -> (..., D + 1)"""
        return jnp.concatenate(
            [self.X.transposed_times(by_row), self.constant * by_row.sum(-1, keepdims=True)], axis=-1
        )

    def log_odds(self, theta: Array) -> Array:
        return self.times(theta) + self.offset

    def to_array(self) -> Array:
        X = self.X.to_array()
        return jnp.concatenate([X, jnp.full((len(X), 1), self.constant, X.dtype)], axis=1)


Term: TypeAlias = Callable[..., Any]  # (block, *args) -> arrays; a module's own function, so that it compiles once


class Data(Protocol):
    """All that a solver knows of its rows."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> Any:
        """Of the arithmetic, whatever X is stored in."""

    @property
    def intercept(self) -> bool: ...

    @property
    def is_dense(self) -> bool: ...

    @property
    def in_memory(self) -> bool: ...

    def total(self, term: Term, *args: Any, least_rows: int = 0) -> Any:
        """The sum of `term(block, *args)` over all blocks: one pass. Concrete sums come back as NumPy float64."""

    def typical_row(self) -> Array:
        """See `Matrix.typical_row`."""

    def centred(self, centre: Array) -> Self:
        """The same rows, with `centre` subtracted inside each block."""

    def preview(self, size: int) -> "Data":
        """A uniform sample whose sums estimate the sums over all rows. It costs no pass."""

    def draw(self, size: int, importance: Term, *args: Any) -> "Data":
        """Likewise, drawn in proportion to `importance(block, *args)`, a number a row. It costs one pass."""
