"""Proximal Newton and L-BFGS, for a penalty h that is not smooth, such as l1 ‖w‖₁.

The direction d minimises the model gᵀd + dᵀBd / 2 + h(θ + d), and so has exact zeros. The gap is the model's fall.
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
from jaxlogreg.solvers.methods.curvature import Curvature, model_fall
from jaxlogreg.solvers.methods.fista import by_descent
from jaxlogreg.solvers.methods.lbfgs import LBFGS
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.methods.semismooth import under_a_diagonal
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_DAMPING = 10  # units of rounding on the diagonal, which keep the Hessian of alike columns positive
_DAMPING_WITHOUT_A_RIDGE = 1e-12  # of the diagonal, or rounding would send a step far along a flat direction
_WITHIN_BOUNDS = 1e-4  # of its first size, at which the squared residual of conjugate gradients is small enough


@pytree
class ProximalNewton(Newton):
    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        return _without_a_shift(task, state, *minimise_model(task, state, Curvature(state.preconditioner)))


@pytree
class ProximalLBFGS(LBFGS):
    proximal: ClassVar[bool] = True

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        preconditioner, pairs = state.preconditioner, state.memory.pairs
        if task.problem.penalty.selects or in_jax(state.point, task.problem.penalty, preconditioner, pairs):
            direction, gap = minimise_model(task, state, Curvature.corrected(preconditioner, pairs))
        else:
            direction, gap = _within_bounds(task, state)
        return _without_a_shift(task, state, direction, gap)

    def scale(self, preconditioner: Preconditioner, step: Array, change: Array) -> Array:
        """Only the coefficients that moved count, and a Hessian's inverse says little about so few."""
        if preconditioner.is_hessian:
            return dot(step, preconditioner.times(step[:, None])[:, 0]) / dot(step, change)
        return super().scale(preconditioner, step, sum_to_zero(change * (step != 0)))


def _within_bounds(task: Task, state: State) -> tuple[Array, Array]:
    """Return L-BFGS's (direction, gap) under bounds alone, in NumPy. The fewer of them are met, the less it costs."""
    point, penalty, pairs, preconditioner = state.point, task.problem.penalty, state.memory.pairs, state.preconditioner

    def solved(force: Array, shared_curvature: Array) -> Array:
        """Return B⁻¹ force, given the curvature along the direction that all classes share. With none, keep off it."""
        apart = sum_to_zero(force)
        alike = (shared_curvature > 0) * (force - apart) / nonzero(shared_curvature)
        return sum_to_zero(pairs.solve(preconditioner, apart)) + alike

    unbounded = -solved(point.gradient, penalty.l2)
    n_met = total(~(penalty.is_free(point.theta) & penalty.is_free(penalty.project(point.theta + unbounded)))).max()
    if not (n_met or may_hold(task.stopping.may_separate)):  # or a flat direction might lead to a bound
        return unbounded, abs(dot(point.gradient, unbounded)) / 2
    if n_met > costs.MOST_ACTIVE_BOUNDS and task.plan.diagonal_if_crowded:  # see `better_preconditioner`
        return np.zeros_like(point.gradient), point.value + np.nan
    curvature = Curvature.corrected(preconditioner, pairs)
    if n_met > costs.MOST_ACTIVE_BOUNDS or (
        preconditioner.is_hessian and point.theta[0].size < costs.PARAMETERS_WORTH_CONJUGATE_GRADIENTS
    ):
        return minimise_model(task, state, curvature)
    # Each bound that is met costs conjugate gradients about one iteration. Only a bound moves all the classes alike.
    at_bounds = penalty.has_corners * preconditioner.diagonal.mean(1, keepdims=True)
    model = Quadratic(curvature.times, functools.partial(solved, shared_curvature=at_bounds))
    return minimise_quadratic(point, penalty, model, _WITHIN_BOUNDS)


def _without_a_shift(task: Task, state: State, direction: Array, gap: Array) -> tuple[Array, Array]:
    """Return (the direction to a point with no `needless_shift`, the gap). A damped or rough B can hide that shift."""
    if direction.shape[1] > 1:
        direction = direction - task.problem.penalty.needless_shift(state.point.theta + direction)
    return direction, gap


def minimise_model(task: Task, state: State, curvature: Curvature) -> tuple[Array, Array]:
    """Return (the direction, the gap). In NumPy an exact step is tried first, where B is an array or a diagonal.

    Descent serves every preconditioner and can be compiled. It takes all the members at once, which is also the
    quicker way for hundreds of small ones.
    """
    point, penalty, eps = state.point, task.problem.penalty.nonsmooth, task.problem.eps
    assert penalty is not None
    descend = functools.partial(by_descent, point, penalty, curvature, eps)
    n_members, n_parameters = len(point.theta), point.theta[0].size
    many_and_small = (
        n_parameters < costs.SMALL_PROXIMAL_PARAMETERS and n_members * n_parameters**0.5 > costs.SIZE_WORTH_ONE_FISTA
    )
    if many_and_small or in_jax(point, penalty, curvature):
        return descend()
    if isinstance(curvature.preconditioner, Hessian):
        step = each_member(functools.partial(_exactly, eps), point, penalty, curvature)
    elif isinstance(curvature.preconditioner, Diagonal):
        step = under_a_diagonal(point, penalty, curvature, eps)
    else:
        return descend()
    gap = model_fall(point, penalty, step, curvature.times(step))
    return when(np.isnan(gap) & np.isfinite(point.value), descend, (step, gap))


def _exactly(eps: float, point: Point, penalty: Nonsmooth, curvature: Curvature) -> Array:
    hessian, (scale, rows, signs) = cast(Hessian, curvature.preconditioner), curvature[1:]
    matrix = hessian.gram[0] / scale[0]
    matrix.flat[:: len(matrix) + 1] += np.broadcast_to(hessian.l2 / scale, point.theta.shape).ravel()
    if rows is not None:
        matrix += (rows[0].T * signs) @ rows[0]
    damping = np.maximum(_DAMPING * eps, _DAMPING_WITHOUT_A_RIDGE * (hessian.l2 == 0))
    matrix.flat[:: len(matrix) + 1] *= 1 + np.broadcast_to(damping, point.theta.shape).ravel()
    return penalty.exact_step(point.theta.astype(float), point.gradient, matrix).reshape(point.theta.shape)
