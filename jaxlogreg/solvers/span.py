"""The span of the rows of X, in which the optimum under a ridge lies. The code runs in NumPy or in JAX, as X does.

At the optimum, l2 w = -Σ weight (y - t) x, so w is a combination of the rows. With an intercept, Σ weight (y - t) = 0,
so the rows may be measured from any centre. Let V be an orthonormal basis of their span. Then w = c V has the same
penalty as c, and the rows X Vᵀ give c the same log odds as X gives w. So a problem with more columns than its N rows
can be solved on N columns, which `wide.py` does.

Different strengths for the columns become one common strength once the columns are rescaled. A column with bounds stays
a separate direction.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, eigh, is_traced, matmul, matmul_transposed, orthonormal_rows, xp
from jaxlogreg.objective.params import shift_gradient, shift_origin

_LEAST_EIGENVALUE = 1e-9  # relative to the largest; above this, a Gram matrix in float64 gives a basis to 7 digits
_PROJECTIONS = 4  # each gains 7 digits in float32, and a column that is 1e12 times the others needs 24 of them


class Span(NamedTuple):
    """The R directions in which a fit with more columns than rows is solved."""

    basis: Array  # (R, D), orthonormal
    coordinates: Array  # (N, R): the rows in that basis
    units: Array  # (D,), or (1,) if all are equal: the columns are divided by these before the basis is found
    bounded: Array  # shaped like `units`: whether each column is a separate direction; such directions come last
    mean: Array | None = None  # (D,): the row from which the coordinates are measured, if not from zero

    def ridge(self, l2: Array) -> Array:
        """Return the strength for each direction and the intercept, (M, 1, R + 1), given the strengths of the columns.

        The caller must fill in the strengths of bounded columns.
        """
        strength = xp.where(self.bounded, 0, l2[..., : len(self.units)] / self.units**2).max(-1, keepdims=True)
        return xp.where(np.arange(len(self.basis) + 1) < len(self.basis), strength, l2[..., -1:])

    def narrowed(self, theta: Array) -> Array:
        """Return the part of theta that lies in the span: (M, K, D + 1) -> (M, K, R + 1)."""
        theta = theta if self.mean is None else shift_origin(theta, self.mean)
        return _with_intercept(matmul_transposed(theta[..., :-1] * self.units, self.basis), theta)

    def widened(self, theta: Array, outside: Array = 0) -> Array:
        """Return a theta in the span as a theta on all the columns: (M, K, R + 1) -> (M, K, D + 1).

        `outside`, (M, K, D), is a part outside the span that is added to the coefficients. It is in the span's units.
        """
        theta = _with_intercept((matmul(theta[..., :-1], self.basis) + outside) / self.units, theta)
        return theta if self.mean is None else shift_origin(theta, -self.mean)

    def widened_gradient(self, gradient: Array) -> Array:
        """Return a gradient in the span as one on all the columns."""
        gradient = _with_intercept(matmul(gradient[..., :-1], self.basis) * self.units, gradient)
        return gradient if self.mean is None else shift_gradient(gradient, self.mean)

    def split_gradient(self, gradient: Array) -> tuple[Array, Array]:
        """Return the part of a gradient that lies in the span, (M, K, R + 1), and the part outside it, (M, K, D)."""
        gradient = gradient if self.mean is None else shift_gradient(gradient, -self.mean)
        outside = gradient[..., :-1] / self.units
        inside = matmul_transposed(outside, self.basis)
        for _ in range(_PROJECTIONS):  # a weak ridge would magnify any rounding error that was left in the span
            outside = outside - matmul(matmul_transposed(outside, self.basis), self.basis)
        return _with_intercept(inside, gradient), outside


def basis_of_rows(X: Array, rank: int) -> tuple[Array, Array]:
    """Return (V, X Vᵀ), where V is an orthonormal basis of the rows of X, whose rank is at most `rank`.

    The columns of X Vᵀ are orthogonal too, or nearly so.
    """
    values, vectors = eigh(-matmul_transposed(X, X))  # negated, so that the longest direction is the first
    values = -values[0, :rank]
    if not is_traced(X) and values[-1] > _LEAST_EIGENVALUE * values[0]:
        lengths = np.sqrt(values)
        vectors = vectors[:, :rank]
        return (vectors / lengths).T @ X, vectors * lengths

    # Rows may repeat, or a few columns may dwarf the rest, and then the Gram matrix shows only the longest directions.
    # QR keeps every column's digits if it is given those directions first, and the largest columns first.
    sizes = abs(X).max(0)
    order = xp.argsort(-sizes)
    basis = orthonormal_rows(xp.take(matmul(vectors.T, X), order, axis=1, mode="clip"))
    basis = xp.take(basis, xp.argsort(order), axis=1, mode="clip")
    return basis, matmul_transposed(X, basis)


def _with_intercept(coef: Array, theta: Array) -> Array:
    """Return the coefficients, followed by theta's intercept."""
    return xp.concatenate([coef, theta[..., -1:]], axis=-1)
