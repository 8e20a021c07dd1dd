"""Inverting a Hessian whose columns may be nearly, or exactly, collinear."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, diagonal_of, eigh, inverse_root, matmul, nonzero, xp
from jaxlogreg.members import total
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.control import when

STEP_ERROR = 0.03  # the relative error in H⁻¹ that steps and the estimated gap can tolerate
_PART_IN_NULL = 1e-4  # a part in a null direction that is under this share of the largest part is only rounding
_L1_CURVATURE = 1e-3  # this share of a column's curvature resolves collinear columns, and changes little else


class Factor(NamedTuple):
    """A square root of the inverse of a Hessian H."""

    root: Array  # (M, Q, Q): H⁻¹ = root rootᵀ
    null: Array  # (M, 1, Q): flags the columns of root along which H has no curvature; these get a small stand-in
    inflation: Array  # Σ H_jj (H⁻¹)_jj

    def log_det(self) -> Array:
        """Return ln det H, (M, 1, 1)."""
        lengths = np.linalg.norm(self.root, axis=2, keepdims=True)  # so that X's units do not choose the pivots
        return -2 * (np.linalg.slogdet(self.root / lengths)[1][:, None, None] + total(np.log(lengths)))

    def flat(self, diagonal: Array) -> Array:
        """Return whether each coordinate takes part in a null direction, (M, 1, Q)."""
        parts = nonzero(diagonal) * (self.root**2 * self.null).sum(2)[:, None]
        return parts > _PART_IN_NULL * parts.max(-1, keepdims=True)


def factorise(hessian: Array, in_basis: Callable[[Array], Array], eps: float, error: float = STEP_ERROR) -> Factor:
    """Factorise (M, Q, Q) Hessians, so that the inverse has a relative error of at most `error`.

    Cholesky is used if rounding at `eps` allows that accuracy. Summing x xᵀ squares the condition number, so for nearly
    collinear columns it does not. The rounded Hessian then only chooses a basis W in which H is near the identity, and
    `in_basis(W)` sums W H Wᵀ again from the rows of X. That is as accurate as a QR factorisation of X, and is still a
    plain sum over rows.
    """
    diagonal = diagonal_of(hessian)

    def with_root(root: Array, null: Array) -> Factor:
        return Factor(root, null, total(diagonal.mT * root**2))

    def in_a_whitened_basis() -> Factor:
        least = eps ** (2 / 3)  # an eigenvalue below this may be rounding alone
        units = xp.sqrt(xp.where(diagonal == 0, 1, diagonal))
        rough, vectors = eigh(hessian / units / units.mT)
        basis = vectors.mT / xp.sqrt(abs(rough.mT) + least) / units
        whitened = in_basis(basis)
        values, vectors = eigh(whitened)
        null = values < least
        nan_if_overflowed = 0 * total(diagonal + diagonal_of(whitened))
        return with_root(matmul(basis.mT, vectors / xp.sqrt(xp.where(null, 1, values) + nan_if_overflowed)), null)

    if error == 0:
        return in_a_whitened_basis()
    quick = with_root(inverse_root(hessian), np.zeros(diagonal.shape, bool))
    return when(~(quick.inflation < error / eps), in_a_whitened_basis, quick)


def penalty_curvature(penalty: Penalty, of_rows: Array) -> Array:
    """Return what the penalty adds to the diagonal of the rows' Hessian, `of_rows`.

    L1 has no curvature, but it does decide between collinear columns. So a column with L1 is given a little curvature.
    """
    if penalty.is_smooth:
        return penalty.l2 + 0 * of_rows
    return penalty.l2 + (penalty.strength > 0) * xp.where(of_rows > 0, _L1_CURVATURE * of_rows, 1)
