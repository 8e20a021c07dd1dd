"""The span of the rows of X, in which the optimum under a ridge lies. It is found in NumPy or in JAX, as X is.

At the optimum l2 w = -Σ weight (y - t) x, and with an intercept Σ weight (y - t) = 0, so the rows may be centred.
In an orthonormal basis V of their span, w = c V has the penalty of c, and the rows X Vᵀ give the same log odds.
So a problem with more columns than its N rows is solved on N columns, and `wide.py` does that.

A strength for each column becomes one strength for all in other units, and columns with bounds are left as they are.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, eigh, is_traced, matmul, matmul_transposed, nonzero, orthonormal_rows, put, xp
from jaxlogreg.objective.params import shift_gradient, shift_origin

_LEAST_EIGENVALUE = 1e-9  # of the largest, at which a Gram matrix in float64 gives a basis that is right to 7 digits


class Span(NamedTuple):
    """The R directions in which a fit with more columns than rows is solved."""

    basis: Array  # (R, D), orthonormal
    mean: Array  # (D,): the row from which the directions are measured
    coordinates: Array  # (N, R), of the rows
    bounded: Array  # (D,): whether each column is a direction of its own; those directions are the last
    units: Array  # (D,): the basis is of the columns divided by these

    @classmethod
    def of(cls, X: Array, counted: Array | None, intercept: bool, units: Array, bounded: np.ndarray) -> "Span":
        """Return the span of the `counted` rows, or of all. A NumPy X is used up, as a donated array is."""
        shares = np.ones((1, len(X)), X.dtype) if counted is None else counted[None].astype(X.dtype)
        mean = matmul(shares / nonzero(shares.sum()), X)[0] if intercept else np.zeros(X.shape[1], X.dtype)
        X -= mean
        X /= units
        if counted is not None:
            X *= shares.T
        if not bounded.any():
            basis, coordinates = _orthonormal_basis(X, rank=len(X) - intercept)
            return cls(basis, mean, coordinates, bounded, units)

        basis, coordinates = _orthonormal_basis(X[:, ~bounded], rank=len(X) - intercept)
        basis = put(np.zeros((len(basis), len(bounded))), np.s_[:, ~bounded], basis)
        of_the_bounded = np.flatnonzero(bounded)[:, None] == np.arange(len(bounded))
        return cls(np.r_[basis, of_the_bounded], mean, np.c_[coordinates, X[:, bounded]], bounded, units)

    def ridge(self, l2: Array) -> Array:
        """Return the strength for each direction and the intercept, (M, 1, R + 1), given those for the columns.

        That of a bounded column is left for the caller to put right.
        """
        strength = xp.where(self.bounded, 0, l2[..., : len(self.units)] / self.units**2).max(-1, keepdims=True)
        return xp.where(np.arange(len(self.basis) + 1) < len(self.basis), strength, l2[..., -1:])

    def narrowed(self, theta: Array) -> Array:
        """Return the part of theta that lies in the span: (M, K, D + 1) -> (M, K, R + 1)."""
        theta = shift_origin(theta, self.mean)
        return _joined(matmul_transposed(theta[..., :-1] * self.units, self.basis), theta)

    def widened(self, theta: Array, outside: Array = 0) -> Array:
        """Return a theta in the span as one on all the columns. `outside` is added to it, in the span's units."""
        coef = (matmul(theta[..., :-1], self.basis) + outside) / self.units
        return shift_origin(_joined(coef, theta), -self.mean)

    def widened_gradient(self, gradient: Array) -> Array:
        """Return a gradient in the span as one on all the columns."""
        return shift_gradient(_joined(matmul(gradient[..., :-1], self.basis) * self.units, gradient), self.mean)

    def split_gradient(self, gradient: Array) -> tuple[Array, Array]:
        """Return the part of a gradient that lies in the span, (M, K, R + 1), and the part outside it, (M, K, D)."""
        whole = shift_gradient(gradient, -self.mean)[..., :-1] / self.units
        inside = matmul_transposed(whole, self.basis)
        outside = whole - matmul(inside, self.basis)
        # That subtraction leaves a rounding error in the span, which a weak ridge would magnify.
        outside -= matmul(matmul_transposed(outside, self.basis), self.basis)
        return _joined(inside, gradient), outside


def _joined(coef: Array, with_intercept: Array) -> Array:
    return xp.concatenate([coef, with_intercept[..., -1:]], axis=-1)


def _orthonormal_basis(X: Array, rank: int) -> tuple[Array, Array]:
    """Return (V, X Vᵀ) for rows of at most this rank. The columns of X Vᵀ are orthogonal too, or nearly so."""
    values, vectors = eigh(-matmul_transposed(X, X))  # negated, so that the longest direction is the first
    values = -values[0]
    if not is_traced(X) and values[rank - 1] > _LEAST_EIGENVALUE * values[0]:
        lengths = np.sqrt(values[:rank])
        return (vectors[:, :rank] / lengths).T @ X, vectors[:, :rank] * lengths

    # Rows may repeat, or a few columns may dwarf the rest, and then the Gram matrix shows only the longest directions.
    # QR keeps every column's digits if it is given those directions first, and the largest columns first.
    sizes = abs(X).max(0)
    order = xp.argsort(-sizes)
    basis = orthonormal_rows(xp.take(matmul(vectors.T, X), order, axis=1, mode="clip"))
    basis = xp.take(basis, xp.argsort(order), axis=1, mode="clip")
    coordinates = matmul_transposed(X, basis)
    # Along a direction that the rows do not have, a weak ridge would let a fit follow their rounding errors.
    rounding = float(np.finfo(X.dtype).eps) * (abs(basis) * sizes).sum(1)
    return basis, coordinates * (abs(coordinates).max(0) > rounding)
