"""The step under a penalty with a kink: the minimum of a quadratic model plus the penalty, with exact zeros.

Accelerated proximal gradient descent, with restarts, needs only products with the model's Hessian. So it serves
every preconditioner, can be traced, and for a batch is one matrix product an iteration. Where the Hessian is an
array in NumPy, the penalty's own `exact_step` is far quicker, and is tried first.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, in_jax, inner, xp
from jaxlogreg.batched import count_present, each_member, is_batched
from jaxlogreg.control import repeat, select, when, while_loop
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sparsity import Sparsity
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.full import Hessian
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.quasi_newton import Curvature, Memory

_BETWEEN_CHECKS = 5  # iterations; an accelerator stops to report at each check
_CONJUGATE_STEPS = 50


class _Iterate(NamedTuple):
    step: Array
    bent: Array  # B step
    ahead: Array  # the step, carried on by momentum
    bent_ahead: Array
    momentum: Array
    bound: Array  # on B's curvature, in units of its diagonal
    move: Array  # the last move's squared size


def proximal_step(
    point: Point, penalty: Penalty, memory: Memory, preconditioner: Preconditioner
) -> tuple[Array, Array]:
    """(step, the fall that the model expects of it)"""
    model = point, penalty, memory, preconditioner
    many_and_small = is_batched(model) and count_present() > 1000 / point.theta.size**0.5 > 125
    if in_jax(model) or many_and_small or not isinstance(preconditioner, Hessian):
        return _by_descent(*model)
    found = each_member(_exactly, *model)
    return when(xp.isnan(found[1]) & xp.isfinite(point.value), lambda: _by_descent(*model), found)


def _fall(point: Point, penalty: Penalty, step: Array, bent: Array) -> Array:
    return -penalty.first_order_change(point.theta, step, point.gradient) - inner(step, bent) / 2


def _exactly(point: Point, penalty: Penalty, memory: Memory, preconditioner: Hessian) -> tuple[Array, Array]:
    _, scale, added, removed = memory.curvature(preconditioner)
    matrix, shape = preconditioner.to_array() / scale, point.theta.shape
    if len(added):
        matrix += np.r_[added, removed].T @ np.r_[added, -removed]
    assert penalty.sparsity is not None
    step = penalty.sparsity.exact_step(point.theta.astype(float), point.gradient, matrix)
    return step.reshape(shape), abs(_fall(point, penalty, step.reshape(shape), (matrix @ step).reshape(shape)))


def _by_descent(point: Point, penalty: Penalty, memory: Memory, preconditioner: Preconditioner) -> tuple[Array, Array]:
    theta, gradient, sparsity = point.theta, point.gradient, penalty.sparsity
    assert sparsity is not None
    curvature: Curvature = memory.curvature(preconditioner)
    times, diagonal = curvature.times, preconditioner.diagonal / memory.scale
    most = int(np.clip(1e7 / theta.size, 50, 3000))  # iterations, which for a huge model cost more than passes
    reduction = 1e-4 if isinstance(preconditioner, Diagonal) else 1e-6  # in a move's squared size
    diagonal = xp.where(diagonal > 0, diagonal, 1)

    def proximal_move(start: Array, slope: Array, curvature: Array) -> Array:
        return sparsity.proximal_step(theta, start - slope / curvature, curvature)

    def iterate(at: _Iterate) -> _Iterate:
        step = proximal_move(at.ahead, gradient + at.bent_ahead, at.bound * diagonal)
        bent, move = times(step), step - at.ahead
        size, advance = inner(move, pushed := diagonal * move), step - at.step
        overshot = inner(pushed, advance) < 0
        momentum = xp.where(overshot, 1, (1 + xp.sqrt(1 + 4 * at.momentum**2)) / 2)
        carry = xp.where(overshot, 0, (at.momentum - 1) / momentum)
        ahead, bent_ahead = step + carry * advance, bent + carry * (bent - at.bent)
        moved = _Iterate(step, bent, ahead, bent_ahead, momentum, at.bound, at.bound**2 * size)
        too_long = inner(move, bent - at.bent_ahead) > at.bound * size
        return select(too_long, at._replace(bound=1.5 * at.bound), moved)

    zero, one = 0 * gradient, 1 + 0 * point.value
    first_move = proximal_move(zero, gradient, diagonal)
    first_size = inner(first_move, diagonal * first_move)
    count, last = while_loop(
        lambda state: (state[0] < most) & (state[1].move > reduction * first_size),
        lambda state: (state[0] + _BETWEEN_CHECKS, repeat(_BETWEEN_CHECKS, iterate, state[1])),
        (np.int32(0), _Iterate(zero, zero, zero, zero, one, one, first_size)),
    )

    def hastened() -> tuple[Array, Array]:
        step = _with_signs_held(theta, last.step, gradient + last.bent, sparsity, times, diagonal)
        found = step, _fall(point, penalty, step, times(step))
        return select(found[1] > so_far[1], found, so_far)

    so_far, unfinished = (last.step, _fall(point, penalty, last.step, last.bent)), count >= most
    step, expected = when(unfinished, hastened, so_far)
    return step, abs(expected) * xp.where(unfinished, 100, 1)  # an unfinished model understates it


def _with_signs_held(
    theta: Array, step: Array, slope: Array, sparsity: Sparsity, times: Callable[[Array], Array], diagonal: Array
) -> Array:
    """`step`, carried on by conjugate gradients, which do not crawl where columns are alike, until a sign changes."""
    signs, kinked = xp.sign(theta + step), sparsity.strength > 0
    free = (signs != 0) | ~kinked

    def iterate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        move, residual, direction, size = state
        bent = free * times(direction)
        length = size / inner(direction, bent)
        left = residual - length * bent
        new_size = inner(left, left / diagonal)
        advanced = move + length * direction, left, left / diagonal + new_size / size * direction, new_size
        return select((length > 0) & xp.isfinite(new_size), advanced, state)

    residual = -(free * (slope + sparsity.gradient(theta + step)))
    start = 0 * step, residual, residual / diagonal, inner(residual, residual / diagonal)
    move = repeat(_CONJUGATE_STEPS, iterate, start)[0]
    to_zero = xp.where((signs * move < 0) & kinked, -(theta + step) / move, np.inf)
    share = xp.minimum(to_zero.min(), 1)
    return xp.where(to_zero == share, -theta, step + share * move)
