"""Conjugate gradients on a quadratic model gᵀd + dᵀBd / 2, within any bounds.

All the members are solved together. Without bounds the code may be traced. With bounds it runs in NumPy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, is_traced, xp
from jaxlogreg.members import any_of, dot
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.control import while_any

_MOST_ITERATIONS = 1000
_MOST_ACTIVE_SETS = 30  # guesses at which bounds are active; the solver's next step continues from the last guess
UNFINISHED = 100  # a model that was not minimised may understate the gap by this factor


class Quadratic(NamedTuple):
    """The matrix B of a quadratic model, as two functions of arrays of shape (M, K, P)."""

    times: Callable[[Array], Array]  # d -> B d
    precondition: Callable[[Array], Array]  # r -> roughly B⁻¹r

    def on(self, free: Array) -> "Quadratic":
        """Return the model in which only the `free` coefficients move."""
        return self._replace(precondition=lambda residual: free * self.precondition(free * residual))


def minimise_quadratic(point: Point, penalty: Penalty, model: Quadratic, reduction: Array) -> tuple[Array, Array]:
    """Minimise the model, and return (the direction, the gap). The squared residual falls by the factor `reduction`.

    The penalty may have bounds, but must otherwise be smooth. A coefficient is held at a bound if its slope presses it
    against the bound, or if it reaches the bound on the way. The other coefficients are then solved for again.
    """
    theta, gradient = point.theta, point.gradient
    if penalty.is_smooth:
        step, product, finished = solve_linear(model, -gradient, reduction)
        return step, abs(dot(gradient + product / 2, step)) * xp.where(finished, 1, UNFINISHED)

    free = penalty.is_free(theta) | (penalty.least_slope(theta, gradient) != 0)
    step = np.zeros_like(gradient)
    slope = gradient
    running = np.ones(point.value.shape, bool)
    finished = running
    for _ in range(_MOST_ACTIVE_SETS):
        move, product, solved = solve_linear(model.on(free), -slope * running, reduction)
        finished = finished & solved
        target = theta + step + move
        projected = penalty.project(target)
        crossing = (projected != target) & free
        running = any_of(crossing)
        if not running.any():
            step = step + move
            slope = slope + product
            break
        # Stop at the first bound, unless the model is lower with every crossing coefficient clipped to its bound.
        clipped = np.where(crossing, projected - theta - step, move)
        clipped_product = model.times(clipped)
        shares = np.where(crossing, clipped / move, 1)
        share = shares.min((1, 2), keepdims=True)
        clip = dot(slope + clipped_product / 2, clipped) < share * dot(slope + share * product / 2, move)
        held = crossing & (clip | (shares <= share))
        step = np.where(held, projected - theta, step + np.where(clip, clipped, share * move))
        slope = slope + np.where(clip, clipped_product, share * product)
        free = free & ~held
    return step, abs(dot(gradient + slope, step)) / 2 * np.where(finished & ~running, 1, UNFINISHED)


class _Iterate(NamedTuple):
    """The state of conjugate gradients."""

    step: Array
    residual: Array
    search: Array  # the direction of the next move
    size: Array  # rᵀ precondition(r) for the residual r, or zero once the member has stopped
    error: Array  # the measure of the residual that decides when to stop
    iterations: Array


def solve_linear(
    model: Quadratic,
    rhs: Array,
    reduction: Array,
    max_iterations: int = _MOST_ITERATIONS,
    diagonal: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Solve B d = rhs, and return (d, B d, whether the squared residual has fallen by the factor `reduction`).

    The residual r is measured as rᵀ precondition(r), or as Σ r² / diagonal if B's `diagonal` is given.
    """

    def measured(residual: Array) -> tuple[Array, Array, Array]:
        preconditioned = model.precondition(residual)
        size = dot(residual, preconditioned)
        return preconditioned, size, size if diagonal is None else dot(residual, residual / diagonal)

    def can_continue(at: _Iterate) -> Array:
        return (at.error > enough) & (at.size > 0)

    def advance(at: _Iterate) -> _Iterate:
        running = can_continue(at)
        product = model.times(at.search * running if skips_the_finished else at.search)
        curvature = dot(at.search, product)
        running = running & (curvature > 0)
        length = xp.where(running, at.size / curvature, 0)
        step = at.step + length * at.search
        residual = at.residual - length * product
        preconditioned, size, error = measured(residual * running if skips_the_finished else residual)
        error = xp.where(running, error, at.error) if skips_the_finished else error
        search = preconditioned + xp.where(running, size / at.size, 0) * at.search
        return _Iterate(step, residual, search, running * size, error, at.iterations + 1)

    search, size, error = measured(rhs)
    skips_the_finished = len(rhs) > 1 and not is_traced(size)  # they are given zeros, which a model in NumPy may skip
    no_step = 0 * size * search  # a NaN in the input ends the loop at once, and must reach the result
    first = _Iterate(no_step, rhs, search, size, error, np.int32(0))
    enough = reduction * error
    last = while_any(lambda at: can_continue(at) & (at.iterations < max_iterations), first, advance)
    return last.step, rhs - last.residual, ~(last.error > enough)
