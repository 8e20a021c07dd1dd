"""The step under an L1 penalty: the minimum of a quadratic model plus the penalty, with exact zeros.

It is found by accelerated proximal gradient descent, with restarts. That needs only products with the
model's Hessian, so it serves every metric, and for a batch it is one matrix product an iteration.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array, as_a_pair, inner, is_traced, lone_vectors_are_slow, xp
from jaxlogreg.control import select, when, while_loop
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.metrics.base import Metric
from jaxlogreg.solvers.metrics.diagonal import DiagonalMetric
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.quasi_newton import Memory


class _Iterate(NamedTuple):
    step: Array
    bent: Array  # B step
    ahead: Array  # the step, carried on by momentum
    bent_ahead: Array
    momentum: Array
    bound: Array  # on B's curvature, in units of its diagonal
    move: Array  # the last move's squared size


def proximal_step(point: Point, penalty: Penalty, memory: Memory, metric: Metric) -> tuple[Array, Array]:
    """(step, the fall that the model expects of it). Its iterations are many and small, so they always run in XLA."""
    found = _minimise_model(point, penalty, memory, metric, lone_vectors_are_slow() and not is_traced(point))
    step, to_zero, fall = found if is_traced(found) else map(np.asarray, found)
    return xp.where(to_zero, -point.theta, step), fall  # theta may have more digits here than it had in XLA


@functools.partial(jax.jit, static_argnums=4)
def _minimise_model(
    point: Point, penalty: Penalty, memory: Memory, metric: Metric, paired: bool
) -> tuple[Array, Array, Array]:
    theta, gradient, l1 = point.theta, point.gradient, penalty.l1
    times, diagonal = memory.multiplier(metric), metric.diagonal / memory.scale
    most = int(np.clip(1e7 / theta.size, 50, 3000))  # iterations, which for a huge model cost more than passes
    reduction = 1e-4 if isinstance(metric, DiagonalMetric) else 1e-6  # in a move's squared size
    diagonal = xp.where(diagonal > 0, diagonal, 1)

    def proximal_move(start: Array, slope: Array, curvature: Array) -> Array:
        # Not (theta + step) - theta, which would round away a small step.
        free, pull = start - slope / curvature, l1 / curvature
        return xp.where(theta + free > pull, free - pull, xp.where(theta + free < -pull, free + pull, -theta))

    def iterate(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, at = state
        step = proximal_move(at.ahead, gradient + at.bent_ahead, at.bound * diagonal)
        bent, move = as_a_pair(times, step) if paired else times(step), step - at.ahead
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
        lambda state: (state[0] < most) & (state[1].move > reduction * first_size),
        iterate,
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
    )

    def fall(step: Array, bent: Array) -> Array:
        return -penalty.first_order_change(theta, step, gradient) - inner(step, bent) / 2

    def hastened() -> tuple[Array, Array]:
        step = _with_signs_held(theta, last.step, gradient + last.bent, l1, times, diagonal)
        found = step, fall(step, times(step))
        return select(found[1] > so_far[1], found, so_far)

    so_far, unfinished = (last.step, fall(last.step, last.bent)), count >= most
    step, expected = when(unfinished, hastened, so_far)
    return step, step == -theta, abs(expected) * xp.where(unfinished, 100, 1)  # an unfinished model understates it


def _with_signs_held(
    theta: Array, step: Array, slope: Array, l1: Array, times: Callable[[Array], Array], diagonal: Array
) -> Array:
    """`step`, carried on by conjugate gradients, which do not crawl where columns are alike, until a sign changes."""
    signs = xp.sign(theta + step)
    free = (signs != 0) | (l1 == 0)
    move, _ = jax.scipy.sparse.linalg.cg(
        lambda v: free * times(v), -(free * (slope + l1 * signs)), tol=0, maxiter=50, M=lambda v: v / diagonal
    )
    to_zero = xp.where((signs * move < 0) & (l1 > 0), -(theta + step) / move, np.inf)
    share = xp.minimum(to_zero.min(), 1)
    return xp.where(to_zero == share, -theta, step + share * move)
