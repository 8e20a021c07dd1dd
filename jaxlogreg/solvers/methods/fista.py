"""Accelerated proximal gradient descent on a step's model, which needs only products with B.

This is FISTA (Beck and Teboulle 2009), with the restarts of O'Donoghue and Candès (2015).
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.members import dot
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import repeat, select, while_any
from jaxlogreg.solvers.methods.conjugate_gradients import UNFINISHED
from jaxlogreg.solvers.methods.curvature import Curvature, model_decrease
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal


class _Iterate(NamedTuple):
    """The state of FISTA."""

    step: Array
    product: Array  # B step
    ahead: Array  # the step, extrapolated by momentum
    product_ahead: Array  # B ahead
    momentum: Array
    lipschitz: Array  # a bound on B, in units of its diagonal
    least_move: Array  # the least squared size of a move so far


def fista_step(point: Point, penalty: Nonsmooth, curvature: Curvature, eps: float) -> tuple[Array, Array]:
    """Minimise the model gᵀd + dᵀBd / 2 + h(θ + d) approximately, and return (the direction d, the gap)."""
    theta, gradient = point.theta, point.gradient
    diagonal = nonzero(curvature.preconditioner.diagonal / curvature.scale)
    affordable = costs.FISTA_PARAMETER_UPDATES / theta[0].size
    max_iterations = int(np.clip(affordable, costs.LEAST_FISTA_LIMIT, costs.MOST_FISTA_ITERATIONS))
    # A diagonal model is only approximate, so minimising it precisely would gain little.
    reduction = 1e-4 if isinstance(curvature.preconditioner, Diagonal) else 1e-6

    def proximal_move(start: Array, slope: Array, bound: Array) -> Array:
        return penalty.proximal_step(theta, start - slope / bound, bound)

    def iterate(at: _Iterate) -> _Iterate:
        """Take one accelerated step, or raise the Lipschitz bound if the step shows that the bound is too small."""
        step = proximal_move(at.ahead, gradient + at.product_ahead, at.lipschitz * diagonal)
        product = curvature.times(step)
        move = step - at.ahead
        advance = step - at.step
        size = dot(move, diagonal * move)
        overshot = dot(diagonal * move, advance) < 0
        momentum = xp.where(overshot, 1, (1 + xp.sqrt(1 + 4 * at.momentum**2)) / 2)
        extrapolation = xp.where(overshot, 0, (at.momentum - 1) / momentum)
        ahead = step + extrapolation * advance
        product_ahead = product + extrapolation * (product - at.product)
        least_move = xp.minimum(at.lipschitz**2 * size, at.least_move)
        moved = _Iterate(step, product, ahead, product_ahead, momentum, at.lipschitz, least_move)
        too_long = dot(move, product - at.product_ahead) > at.lipschitz * size
        return select(too_long, at._replace(lipschitz=1.5 * at.lipschitz), moved)

    zero = 0 * gradient
    one = 1 + 0 * point.value
    first_move = proximal_move(zero, gradient, diagonal)
    first_size = dot(first_move, diagonal * first_move)
    # A smaller move is lost in the rounding of the slope, and along a flat direction such moves would never end.
    enough = xp.maximum(reduction * first_size, eps**2 * abs(point.value))
    between_checks = costs.FISTA_ITERATIONS_BETWEEN_CHECKS
    _, last = while_any(
        lambda state: (state[0] < max_iterations) & (state[1].least_move > enough),
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
        lambda state: (state[0] + between_checks, repeat(between_checks, iterate, state[1])),
    )
    unfinished = last.least_move > enough
    return last.step, model_decrease(point, penalty, last.step, last.product) * xp.where(unfinished, UNFINISHED, 1)
