"""Proximal Newton and proximal L-BFGS, for a penalty h that is not smooth, such as l1 ‖w‖₁.

The direction d minimises the model gᵀd + dᵀBd / 2 + h(θ + d), so θ + d has exact zeros. The gap is estimated by the
decrease in the model along d.
"""

import functools
from typing import ClassVar, cast

import numpy as np

from jaxlogreg.arrays import Array, in_jax, nonzero, pytree
from jaxlogreg.members import dot, each_member, total
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.penalty import Nonsmooth
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import may_hold, when
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.curvature import Curvature, model_decrease
from jaxlogreg.solvers.methods.fista import fista_step
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.methods.semismooth import semismooth_step
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import SwitchReason, Task

_DAMPING = 10  # times eps, added to the diagonal so that nearly collinear columns keep the Hessian positive definite
_DAMPING_WITHOUT_A_RIDGE = 1e-12  # without this, rounding would send a step far along a flat direction
_RESIDUAL_REDUCTION = 1e-4  # conjugate gradients stop at this share of their first squared residual


@pytree
class ProximalNewton(Newton):
    """Newton's method for a penalty that is not smooth. B is the Hessian."""

    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        direction, gap = minimise_model(task, state, Curvature(state.preconditioner))
        return _without_a_shift(task, state, direction), gap


@pytree
class ProximalLBFGS(LBFGS):
    """L-BFGS for a penalty that is not smooth. B is the preconditioner with L-BFGS's corrections."""

    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        preconditioner = state.preconditioner
        pairs = state.memory.pairs
        if task.problem.penalty.selects or in_jax(state.point, task.problem.penalty, preconditioner, pairs):
            direction, gap = minimise_model(task, state, Curvature.corrected(preconditioner, pairs))
        else:
            direction, gap = _within_bounds(task, state)
        return _without_a_shift(task, state, direction), gap

    def scale(self, preconditioner: Preconditioner, step: Array, change: Array) -> Array:
        """Return the scale γ of the preconditioner, from only the coefficients that moved.

        The inverse of a Hessian says little about so few coefficients, so for a Hessian B₀ the scale is sᵀB₀s / sᵀy.
        """
        if preconditioner.is_hessian:
            return dot(step, preconditioner.times(step[:, None])[:, 0]) / dot(step, change)
        return super().scale(preconditioner, step, sum_to_zero(change * (step != 0)))


def has_too_many_active_bounds(task: Task, state: State) -> bool:
    """Return whether the next step of `ProximalLBFGS` has more active bounds than conjugate gradients can afford."""
    return _count_active_bounds(task, state, _step_ignoring_bounds(task, state)) > costs.MOST_ACTIVE_BOUNDS


def _count_active_bounds(task: Task, state: State, step: Array) -> int:
    """Return the most coefficients of any one member that are on a bound, or that `step` would take to one."""
    penalty = task.problem.penalty
    theta = state.point.theta
    stays_free = penalty.is_free(theta) & penalty.is_free(penalty.project(theta + step))
    return int(total(~stays_free).max())


def _step_ignoring_bounds(task: Task, state: State) -> Array:
    """Return L-BFGS's step -B⁻¹g, (M, K, P), as if there were no bounds."""
    return -_solve(state, state.point.gradient, task.problem.penalty.l2)


def _solve(state: State, vector: Array, shared_curvature: Array) -> Array:
    """Return B⁻¹ vector, given the curvature along the direction that moves all the classes alike.

    Where that curvature is zero, the result has no part along that direction.
    """
    between_classes = sum_to_zero(vector)
    shared = (shared_curvature > 0) * (vector - between_classes) / nonzero(shared_curvature)
    return sum_to_zero(state.memory.pairs.solve(state.preconditioner, between_classes)) + shared


def _within_bounds(task: Task, state: State) -> tuple[Array, Array]:
    """Return L-BFGS's (direction, gap) where bounds are the only part of the penalty that is not smooth.

    This runs in NumPy, and chooses the cheapest way for the number of active bounds.
    """
    point = state.point
    penalty = task.problem.penalty
    preconditioner = state.preconditioner
    unbounded = _step_ignoring_bounds(task, state)
    n_active = _count_active_bounds(task, state, unbounded)
    if n_active == 0 and not may_hold(task.stopping.may_separate):  # otherwise a flat direction might lead to a bound
        return unbounded, abs(dot(point.gradient, unbounded)) / 2

    too_many = n_active > costs.MOST_ACTIVE_BOUNDS
    if too_many and SwitchReason.MANY_ACTIVE_BOUNDS in task.plan.switches:
        # The fit is about to switch to the diagonal, so this expensive step is skipped and the gap stays unknown.
        return np.zeros_like(point.gradient), np.full_like(point.value, np.nan)
    curvature = Curvature.corrected(preconditioner, state.memory.pairs)
    small_hessian = preconditioner.is_hessian and point.theta[0].size < costs.PARAMETERS_WORTH_CONJUGATE_GRADIENTS
    if too_many or small_hessian:
        return minimise_model(task, state, curvature)

    # Only a bound gives a reason to move all the classes alike.
    shared_curvature = penalty.has_corners * preconditioner.diagonal.mean(1, keepdims=True)
    model = Quadratic(curvature.times, functools.partial(_solve, state, shared_curvature=shared_curvature))
    return minimise_quadratic(point, penalty, model, _RESIDUAL_REDUCTION)


def _without_a_shift(task: Task, state: State, direction: Array) -> Array:
    """Return the direction to a point with no `needless_shift` of all the classes, which an inexact B can hide."""
    if direction.shape[1] == 1:
        return direction
    return direction - task.problem.penalty.needless_shift(state.point.theta + direction)


def minimise_model(task: Task, state: State, curvature: Curvature) -> tuple[Array, Array]:
    """Minimise the model, and return (the direction, the gap).

    In NumPy an exact step is tried first, if B is based on the Hessian or on a diagonal. FISTA serves every
    preconditioner and can be compiled. FISTA also takes all the members at once, which is quicker for hundreds of small
    ones.
    """
    point = state.point
    penalty = task.problem.penalty.nonsmooth
    eps = task.problem.eps
    assert penalty is not None
    by_fista = functools.partial(fista_step, point, penalty, curvature, eps)
    n_members = len(point.theta)
    n_parameters = point.theta[0].size
    many_and_small = (
        n_parameters < costs.SMALL_PROXIMAL_PARAMETERS and n_members * n_parameters**0.5 > costs.SIZE_WORTH_ONE_FISTA
    )
    if many_and_small or in_jax(point, penalty, curvature):
        return by_fista()
    if isinstance(curvature.preconditioner, Hessian):
        step = each_member(functools.partial(_exact_step, eps), point, penalty, curvature)
    elif isinstance(curvature.preconditioner, Diagonal):
        step = semismooth_step(point, penalty, curvature, eps)
    else:
        return by_fista()
    gap = model_decrease(point, penalty, step, curvature.times(step))
    return when(np.isnan(gap) & np.isfinite(point.value), by_fista, (step, gap))


def _exact_step(eps: float, point: Point, penalty: Nonsmooth, curvature: Curvature) -> Array:
    """Form one member's B as a (Q, Q) matrix, and return the exact minimiser of its model."""
    hessian = cast(Hessian, curvature.preconditioner)
    _, scale, rows, signs = curvature
    matrix = hessian.gram[0] / scale[0]
    matrix.flat[:: len(matrix) + 1] += np.broadcast_to(hessian.l2 / scale, point.theta.shape).ravel()
    if rows is not None:
        matrix += (rows[0].T * signs) @ rows[0]
    damping = np.maximum(_DAMPING * eps, _DAMPING_WITHOUT_A_RIDGE * (hessian.l2 == 0))
    matrix.flat[:: len(matrix) + 1] *= 1 + np.broadcast_to(damping, point.theta.shape).ravel()
    return penalty.exact_step(point.theta.astype(float), point.gradient, matrix).reshape(point.theta.shape)
