"""Conjugate gradients on a quadratic model gᵀd + dᵀBd / 2, within any bounds. It runs in NumPy, on all the members."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import may_hold
from jaxlogreg.members import any_of, dot
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point

_MOST_ITERATIONS = 1000
_MOST_GUESSES = 30  # at which coefficients are on their bounds; the next step goes on from the last
UNFINISHED = 100  # a model that was not minimised may understate the gap by this much


class Quadratic(NamedTuple):
    times: Callable[[Array], Array]  # d -> B d
    precondition: Callable[[Array], Array]  # r -> roughly B⁻¹r


def minimise_quadratic(point: Point, penalty: Penalty, model: Quadratic, reduction: Array) -> tuple[Array, Array]:
    """Return (the direction, the gap), once the squared residual has fallen to `reduction` of its first size.

    The penalty may have bounds, and no other corners. A coefficient that its slope presses against a bound is held
    there, and so is one that reaches a bound on the way. The rest are then solved for again.
    """
    theta, gradient = point.theta, point.gradient
    if penalty.is_smooth:
        step, product, finished = _solve(model, -gradient, None, reduction)
        return step, abs(dot(gradient + product / 2, step)) * np.where(finished, 1, UNFINISHED)

    free = penalty.is_free(theta) | (penalty.least_slope(theta, gradient) != 0)
    step, slope, going = np.zeros_like(gradient), gradient, np.ones(point.value.shape, bool)
    finished = going
    for _ in range(_MOST_GUESSES):
        move, product, solved = _solve(model, -slope * going, free, reduction)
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


def _solve(model: Quadratic, force: Array, free: Array | None, reduction: Array) -> tuple[Array, Array, Array]:
    """Return (d, B d, whether it got there) for B d = force on the `free` coefficients, with the others at zero."""

    precondition = model.precondition if free is None else lambda residual: free * model.precondition(free * residual)
    step, residual, search = np.zeros_like(force), force, precondition(force)
    size = dot(residual, search)
    enough = reduction * size
    for _ in range(_MOST_ITERATIONS):
        if not may_hold(going := size > enough):
            break
        product = model.times(search)
        curvature = dot(search, product)
        going &= curvature > 0
        length = np.where(going, size / curvature, 0)
        step, residual = step + length * search, residual - length * product
        preconditioned, last_size = precondition(residual), size
        size = going * dot(residual, preconditioned)
        search = preconditioned + np.where(going, size / last_size, 0) * search
    return step, force - residual, ~(size > enough)
