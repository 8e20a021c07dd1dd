"""Accelerated proximal gradient descent on a step's model, which needs only products with B.

This is FISTA (Beck and Teboulle 2009), with the restarts of O'Donoghue and Candès (2015).
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.members import dot
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import repeat, select, while_any
from jaxlogreg.solvers.methods.conjugate_gradients import UNFINISHED
from jaxlogreg.solvers.methods.curvature import Curvature, model_decrease
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal

_BETWEEN_CHECKS = 5  # iterations; an accelerator stops to report at each check


class _Iterate(NamedTuple):
    step: Array
    product: Array  # B step
    ahead: Array  # the step, carried on by momentum
    product_ahead: Array
    momentum: Array
    lipschitz: Array  # a bound on B, in units of its diagonal
    least_move: Array  # the least squared size of a move so far


def fista_step(point: Point, penalty: Nonsmooth, curvature: Curvature, eps: float) -> tuple[Array, Array]:
    """Return (the direction, the gap)."""
    theta, gradient = point.theta, point.gradient
    diagonal = nonzero(curvature.preconditioner.diagonal / curvature.scale)
    most = int(np.clip(1e7 / theta[0].size, 50, 3000))  # iterations, which for a huge model cost more than passes
    reduction = 1e-4 if isinstance(curvature.preconditioner, Diagonal) else 1e-6  # a rough model deserves less

    def proximal_move(start: Array, slope: Array, bound: Array) -> Array:
        return penalty.proximal_step(theta, start - slope / bound, bound)

    def iterate(at: _Iterate) -> _Iterate:
        step = proximal_move(at.ahead, gradient + at.product_ahead, at.lipschitz * diagonal)
        product, move, advance = curvature.times(step), step - at.ahead, step - at.step
        size, overshot = dot(move, diagonal * move), dot(diagonal * move, advance) < 0
        momentum = xp.where(overshot, 1, (1 + xp.sqrt(1 + 4 * at.momentum**2)) / 2)
        carry = xp.where(overshot, 0, (at.momentum - 1) / momentum)
        ahead = step + carry * advance, product + carry * (product - at.product)
        moved = _Iterate(
            step, product, *ahead, momentum, at.lipschitz, xp.minimum(at.lipschitz**2 * size, at.least_move)
        )
        too_long = dot(move, product - at.product_ahead) > at.lipschitz * size
        return select(too_long, at._replace(lipschitz=1.5 * at.lipschitz), moved)

    zero, one = 0 * gradient, 1 + 0 * point.value
    first_move = proximal_move(zero, gradient, diagonal)
    first_size = dot(first_move, diagonal * first_move)
    # A smaller move is lost in the rounding of the slope, and along a flat direction such moves would never end.
    enough = xp.maximum(reduction * first_size, eps**2 * abs(point.value))
    _, last = while_any(
        lambda state: (state[0] < most) & (state[1].least_move > enough),
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
        lambda state: (state[0] + _BETWEEN_CHECKS, repeat(_BETWEEN_CHECKS, iterate, state[1])),
    )
    unfinished = last.least_move > enough
    return last.step, model_decrease(point, penalty, last.step, last.product) * xp.where(unfinished, UNFINISHED, 1)
