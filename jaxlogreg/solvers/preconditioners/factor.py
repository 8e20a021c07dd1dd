"""Inverting a Hessian whose columns may be nearly, or exactly, collinear."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, cholesky, eigh, invert_lower, matmul, xp
from jaxlogreg.control import when
from jaxlogreg.objective.penalty import Penalty

STEP_ERROR = 0.03  # the relative error in H⁻¹ that steps and the estimated gap can bear


class Factor(NamedTuple):
    root: Array  # (P, P): H⁻¹ = root rootᵀ
    null: Array  # (P,): the columns of root along which H has no curvature; they are given a little
    log_det: Array
    inflation: Array  # Σ H_jj (H⁻¹)_jj

    def flat(self, diagonal: Array) -> Array:
        """Whether each coordinate takes part in a null direction."""
        parts = xp.where(diagonal > 0, diagonal, 1) * (self.root**2 * self.null).sum(1)
        return parts > 1e-4 * parts.max()


def factorise(hessian: Array, in_basis: Callable[[Array], Array], eps: float, error: float) -> Factor:
    """By Cholesky, unless rounding at `eps` would leave the inverse wrong by more than `error`.

    Summing x xᵀ squares the condition number. So in that case the rounded sum only picks a basis W
    in which H is near the identity, and `in_basis(W)` sums Wᵀ H W again from the rows. That is as
    accurate as a QR factorisation of the rows, and is still a plain sum over them.
    """
    quick, doubtful = _by_cholesky(hessian, error / eps)

    def carefully() -> Factor:
        least = eps ** (2 / 3)
        basis, log_det = _rough_basis(hessian, least)
        return _corrected(hessian, basis, log_det, in_basis(basis), least)

    return when(doubtful, carefully, quick)


def ridge(penalty: Penalty, diagonal: Array) -> Array:
    """What the penalty adds to a Hessian's diagonal. L1 gives no curvature but does settle collinear columns."""
    if penalty.is_smooth:
        return penalty.l2 + 0 * diagonal
    return penalty.l2 + (penalty.kinks > 0) * xp.where(diagonal > 0, 1e-3 * diagonal, 1)


def _equilibrated(hessian: Array) -> tuple[Array, Array]:
    """(the matrix with a unit diagonal, the units), so that the units of X's columns do not matter."""
    diagonal = xp.diagonal(hessian)
    units = xp.sqrt(xp.where(diagonal == 0, 1, diagonal)) + 0 * diagonal  # overflow becomes NaN
    return hessian / units / units[:, None], units


def _by_cholesky(hessian: Array, most_inflation: Array) -> tuple[Factor, Array]:
    scaled, units = _equilibrated(hessian)
    lower = cholesky(scaled)
    inverse = invert_lower(lower)
    inflation = (inverse * inverse).sum()
    log_det = 2 * xp.log(xp.diagonal(lower) * units).sum()
    return Factor((inverse / units).T, np.zeros(len(units), bool), log_det, inflation), ~(inflation < most_inflation)


def _rough_basis(hessian: Array, least: Array) -> tuple[Array, Array]:
    scaled, units = _equilibrated(hessian)
    values, vectors = eigh(scaled)
    values = abs(values) + least
    return vectors / xp.sqrt(values) / units[:, None], xp.log(values).sum() + 2 * xp.log(units).sum()


def _corrected(hessian: Array, basis: Array, log_det: Array, in_basis: Array, least: Array) -> Factor:
    values, vectors = eigh(in_basis)
    null = values < least
    values = xp.where(null, 1, values)
    root = matmul(basis, vectors) / xp.sqrt(values) + 0 * xp.trace(in_basis)
    inflation = ((xp.sqrt(xp.diagonal(hessian))[:, None] * root) ** 2).sum()
    return Factor(root, null, log_det + xp.log(values).sum(), inflation)
