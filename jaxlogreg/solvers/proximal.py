"""The step under an L1 penalty: the minimum of a quadratic model plus the penalty, with exact zeros.

It is found by accelerated proximal gradient descent, with restarts. That needs only products with the
model's Hessian, so it serves every metric, and for a batch it is one matrix product an iteration.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, xp
from jaxlogreg.control import select, while_loop
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.problem import Point

_MOST_ITERATIONS = 3000
_REDUCTION = 1e-6  # in the squared size of a move


class _Iterate(NamedTuple):
    step: Array
    bent: Array  # B step
    ahead: Array  # the step, carried on by momentum
    bent_ahead: Array
    momentum: Array
    bound: Array  # on B's curvature, in units of its diagonal
    move: Array  # the last move's squared size


def proximal_step(
    point: Point, penalty: Penalty, times: Callable[[Array], Array], diagonal: Array
) -> tuple[Array, Array]:
    """(step, the fall that the model expects of it), for the model with Hessian product `times`."""
    theta, gradient, l1 = point.theta, point.gradient, penalty.l1
    diagonal = xp.where(diagonal > 0, diagonal, 1)

    def proximal_move(start: Array, slope: Array, curvature: Array) -> Array:
        # Not (theta + step) - theta, which would round away a small step.
        free, pull = start - slope / curvature, l1 / curvature
        return xp.where(theta + free > pull, free - pull, xp.where(theta + free < -pull, free + pull, -theta))

    def iterate(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, at = state
        step = proximal_move(at.ahead, gradient + at.bent_ahead, at.bound * diagonal)
        bent, move = times(step), step - at.ahead
        size = inner(move, diagonal * move)
        overshot = inner(diagonal * move, step - at.step) < 0
        momentum = xp.where(overshot, 1, (1 + xp.sqrt(1 + 4 * at.momentum**2)) / 2)
        carry = xp.where(overshot, 0, (at.momentum - 1) / momentum)
        ahead, bent_ahead = step + carry * (step - at.step), bent + carry * (bent - at.bent)
        moved = _Iterate(step, bent, ahead, bent_ahead, momentum, at.bound, at.bound**2 * size)
        too_long = inner(move, bent - at.bent_ahead) > at.bound * size
        return count + 1, select(too_long, at._replace(bound=1.5 * at.bound), moved)

    zero, one = 0 * gradient, 1 + 0 * point.value
    first_move = proximal_move(zero, gradient, diagonal)
    first_size = inner(first_move, diagonal * first_move)
    count, last = while_loop(
        lambda state: (state[0] < _MOST_ITERATIONS) & (state[1].move > _REDUCTION * first_size),
        iterate,
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
    )
    fall = -penalty.first_order_change(theta, last.step, gradient) - inner(last.step, last.bent) / 2
    return last.step, abs(fall) * xp.where(count < _MOST_ITERATIONS, 1, 100)  # an unfinished model understates it
