"""Conjugate gradients on a quadratic model gᵀd + dᵀBd / 2, within any bounds.

All the members are solved together. With no bounds it may be traced, and with them it runs in NumPy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import any_of, dot
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import while_any

_MOST_ITERATIONS = 1000
_MOST_GUESSES = 30  # at which coefficients are on their bounds; the next step goes on from the last
UNFINISHED = 100  # a model that was not minimised may understate the gap by this much


class Quadratic(NamedTuple):
    times: Callable[[Array], Array]  # d -> B d
    precondition: Callable[[Array], Array]  # r -> roughly B⁻¹r

    def on(self, free: Array) -> "Quadratic":
        """Return the model in which only the `free` coefficients move."""
        return self._replace(precondition=lambda residual: free * self.precondition(free * residual))


def minimise_quadratic(point: Point, penalty: Penalty, model: Quadratic, reduction: Array) -> tuple[Array, Array]:
    """Return (the direction, the gap), once the squared residual has fallen to `reduction` of its first size.

    The penalty may have bounds, and no other corners. A coefficient that its slope presses against a bound is held
    there, and so is one that reaches a bound on the way. The rest are then solved for again.
    """
    theta, gradient = point.theta, point.gradient
    if penalty.is_smooth:
        step, product, finished = solve_linear(model, -gradient, reduction)
        return step, abs(dot(gradient + product / 2, step)) * xp.where(finished, 1, UNFINISHED)

    free = penalty.is_free(theta) | (penalty.least_slope(theta, gradient) != 0)
    step, slope, going = np.zeros_like(gradient), gradient, np.ones(point.value.shape, bool)
    finished = going
    for _ in range(_MOST_GUESSES):
        move, product, solved = solve_linear(model.on(free), -slope * going, reduction)
        finished, target = finished & solved, theta + step + move
        corner = penalty.project(target)
        crossing = (corner != target) & free
        if not (going := any_of(crossing)).any():
            step, slope = step + move, slope + product
            break
        # Stop at the first bound, unless it is better to hold at its bound each one that would pass it.
        clipped = np.where(crossing, corner - theta - step, move)
        of_clipped, shares = model.times(clipped), np.where(crossing, clipped / move, 1)
        share = shares.min((1, 2), keepdims=True)
        clip = dot(slope + of_clipped / 2, clipped) < share * dot(slope + share * product / 2, move)
        held = crossing & (clip | (shares <= share))
        step = np.where(held, corner - theta, step + np.where(clip, clipped, share * move))
        slope, free = slope + np.where(clip, of_clipped, share * product), free & ~held
    return step, abs(dot(gradient + slope, step)) / 2 * np.where(finished & ~going, 1, UNFINISHED)


class _Iterate(NamedTuple):
    step: Array
    residual: Array
    search: Array  # the direction of the next move
    size: Array  # of the residual r: rᵀ precondition(r), or zero once the member has stopped
    error: Array  # on which it stops
    iterations: Array


def solve_linear(
    model: Quadratic, force: Array, reduction: Array, most: int = _MOST_ITERATIONS, diagonal: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return (d, B d, whether it got there) for B d = force, once the squared residual is down by `reduction`.

    The residual is measured by the preconditioner, or by B's `diagonal` if that is given.
    """

    def measured(residual: Array) -> tuple[Array, Array, Array]:
        preconditioned = model.precondition(residual)
        size = dot(residual, preconditioned)
        return preconditioned, size, size if diagonal is None else dot(residual, residual / diagonal)

    def can_go_on(at: _Iterate) -> Array:
        return (at.error > enough) & (at.size > 0)

    def advance(at: _Iterate) -> _Iterate:
        product = model.times(at.search)
        curvature = dot(at.search, product)
        going = can_go_on(at) & (curvature > 0)
        length = xp.where(going, at.size / curvature, 0)
        step, residual = at.step + length * at.search, at.residual - length * product
        preconditioned, size, error = measured(residual)
        search = preconditioned + xp.where(going, size / at.size, 0) * at.search
        return _Iterate(step, residual, search, going * size, error, at.iterations + 1)

    search, size, error = measured(force)
    no_step = 0 * size * search  # or NaN, which ends the loop at once and must not be lost
    first, enough = _Iterate(no_step, force, search, size, error, np.int32(0)), reduction * error
    last = while_any(lambda at: can_go_on(at) & (at.iterations < most), first, advance)
    return last.step, force - last.residual, ~(last.error > enough)
