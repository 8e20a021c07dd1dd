"""Inverting a Hessian whose columns may be nearly, or exactly, collinear."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, diagonal_of, eigh, inverse_cholesky, matmul, nonzero, xp
from jaxlogreg.control import when
from jaxlogreg.members import dot, total
from jaxlogreg.objective.penalty import Penalty

STEP_ERROR = 0.03  # the relative error in H⁻¹ that steps and the estimated gap can bear
_PART_IN_NULL = 1e-4  # of the largest: a coordinate with less has its part in a null direction from rounding alone
_L1_CURVATURE = 1e-3  # of a column's own: enough to settle collinear columns, as L1 does, and to change little else


class Factor(NamedTuple):
    root: Array  # (M, Q, Q): H⁻¹ = root rootᵀ
    null: Array  # (M, 1, Q): the columns of root along which H has no curvature; they are given a little
    log_det: Array
    inflation: Array  # Σ H_jj (H⁻¹)_jj

    def flat(self, diagonal: Array) -> Array:
        """Return whether each coordinate takes part in a null direction, (M, 1, Q)."""
        parts = nonzero(diagonal) * (self.root**2 * self.null).sum(2)[:, None]
        return parts > _PART_IN_NULL * parts.max(-1, keepdims=True)


def factorise(hessian: Array, in_basis: Callable[[Array], Array], eps: float, error: float = STEP_ERROR) -> Factor:
    """Factorise (M, Q, Q) by Cholesky, unless rounding at `eps` would leave the inverse wrong by more than `error`.

    Summing x xᵀ squares the condition number. So in that case the rounded sum only picks a basis W in which H is near
    the identity, and `in_basis(W)` sums Wᵀ H W again from the rows. That is as accurate as a QR factorisation of the
    rows, and is still a plain sum over them.
    """
    diagonal = diagonal_of(hessian)
    units = xp.sqrt(xp.where(diagonal == 0, 1, diagonal)) + 0 * diagonal  # so that an overflow becomes NaN
    scaled = hessian / units / units.mT  # whatever the units of X's columns
    inverse = inverse_cholesky(scaled)
    log_det = total(2 * xp.log(units / diagonal_of(inverse)))
    quick = Factor((inverse / units).mT, np.zeros(units.shape, bool), log_det, dot(inverse, inverse))

    def in_a_whitened_basis() -> Factor:
        least = eps ** (2 / 3)  # an eigenvalue below this may be rounding alone
        rough, vectors = eigh(scaled)
        rough = abs(rough) + least
        basis = vectors / xp.sqrt(rough) / units.mT
        values, vectors = eigh(whitened := in_basis(basis))
        null = values < least
        values = xp.where(null, 1, values)
        root = matmul(basis, vectors) / xp.sqrt(values) + 0 * total(diagonal_of(whitened))
        return Factor(
            root, null, total(xp.log(rough) + xp.log(values) + 2 * xp.log(units)), total(diagonal.mT * root**2)
        )

    return when(~(quick.inflation < error / eps), in_a_whitened_basis, quick)


def penalty_curvature(penalty: Penalty, of_rows: Array) -> Array:
    """Return what the penalty adds to the diagonal `of_rows`. L1 has no curvature, but settles collinear columns."""
    if penalty.is_smooth:
        return penalty.l2 + 0 * of_rows
    return penalty.l2 + (penalty.strength > 0) * xp.where(of_rows > 0, _L1_CURVATURE * of_rows, 1)
