"""The exact proximal step for B = D + Uᵀ diag(signs) U, where D is diagonal and U has few rows. It runs in NumPy.

If the few numbers a = U d were known, d would be one proximal step under D alone. So a semismooth Newton method solves
a = U d(a). Under L1 that equation is linear while the same coefficients are free (Becker, Fadili and Ochs 2019).
"""

import functools
from typing import NamedTuple, cast

import numpy as np

from jaxlogreg.arrays import Array, matmul
from jaxlogreg.members import dot, flat
from jaxlogreg.objective.params import shift_gradient, shift_origin
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import select, when
from jaxlogreg.solvers.methods.curvature import Curvature
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal

_MOST_TRIALS = 40  # a few trials are normally enough, so beyond this number the search is cycling
_SOLVED = 1e-12  # the tolerance on the squared residual, relative to dᵀDd
_RIGID = 1e200  # the curvature given to a coefficient that is held at zero or at a bound
_NUDGE = 1 + 1e-6  # a coefficient is free if it moves when its target is multiplied by this


class _Trial(NamedTuple):
    """A guess at a = U d, and the step that follows from the guess."""

    products: Array  # a, (M, 1, rows)
    target: Array  # the step that would be taken with no penalty
    step: Array  # d(a)
    residual: Array  # U d(a) - a
    error: Array  # the squared length of the residual


def semismooth_step(point: Point, penalty: Nonsmooth, curvature: Curvature, eps: float) -> Array:
    """Return the step that minimises the model, or NaN for a member whose step was not found."""
    # D is diagonal only for centred columns. Centring changes only the intercept, which has no penalty.
    preconditioner = cast(Diagonal, curvature.preconditioner)
    signs = curvature.signs
    mean = preconditioner.mean
    diagonal = preconditioner.centred / curvature.scale
    gradient = shift_gradient(point.gradient, -mean)
    if curvature.rows is None:
        return shift_origin(penalty.proximal_step(point.theta, -gradient / diagonal, diagonal), -mean)
    by_class = shift_gradient(curvature.rows.reshape(*curvature.rows.shape[:2], *gradient.shape[1:]), -mean[:, None])
    rows = by_class.reshape(curvature.rows.shape)

    def trial(products: Array) -> _Trial:
        target = -(gradient + matmul(products * signs, rows).reshape(gradient.shape)) / diagonal
        step = penalty.proximal_step(point.theta, target, diagonal)
        residual = matmul(flat(step), rows.mT) - products
        return _Trial(products, target, step, residual, dot(residual, residual))

    def newton_move(at: _Trial) -> Array:
        """Return Newton's change in a, from the Jacobian of the residual U d(a) - a."""
        free = penalty.proximal_step(point.theta, _NUDGE * at.target, diagonal) != at.step
        stiffness = np.where(free, diagonal, _RIGID)
        moves = penalty.response(point.theta + at.step, stiffness, by_class.swapaxes(0, 1)).swapaxes(0, 1)
        jacobian = np.eye(rows.shape[1]) + matmul(rows, moves.reshape(rows.shape).mT) * signs
        return at.residual @ np.linalg.pinv(np.nan_to_num(jacobian, posinf=0, neginf=0)).mT

    def is_unsolved(at: _Trial) -> Array:
        return at.error > np.maximum(_SOLVED * dot(at.step, diagonal * at.step), eps**2 * abs(point.value))

    at = trial(np.zeros((len(rows), 1, rows.shape[1])))
    move = np.zeros_like(at.products)
    better = np.ones(at.error.shape, bool)
    for _ in range(_MOST_TRIALS):
        unsolved = is_unsolved(at)
        if not unsolved.any():
            break
        move = when(better, functools.partial(newton_move, at), move / 3)  # a move that failed is shortened
        found = trial(at.products + move)
        better = unsolved & (found.error < at.error)
        at = select(better, found, at)
    return np.where(is_unsolved(at), np.nan, shift_origin(at.step, -mean))
