"""Whether a fit has an optimum, where the Hessian is too large to factorise.

An approximate preconditioner does not see the curvature of a few separated rows vanish, so their gap looks closed.
Newton's exact step d = -H⁻¹g does, and conjugate gradients find it from products with H. With r a row's residual and
δ its move along d, the residuals after the step are about r (1 - δ), and they balance. If no |δ| reaches 1 they
all keep their signs, which proves that there is an optimum; the test asks for ½, since the step is not exact.
Separated rows go on moving by about 1 at every step, and
once the other rows have settled, d lowers their loss and raises no row's. That shows that there is none.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.data.block import Block, Term
from jaxlogreg.members import dot, total
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.runtime.control import may_hold, select, when, while_any
from jaxlogreg.solvers.convergence.guards import NEARLY_QUADRATIC
from jaxlogreg.solvers.convergence.stopping import NEGLIGIBLE
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, solve_linear
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_LEAST_PRODUCTS = 200  # with H, that one Newton step may take; it may also take
_PRODUCTS_FOR_EACH_STEP = 10  # of the fit, which shows how well the preconditioner serves
_UNOPPOSED = 1e-9  # of a step's curvature: adverse moves hold more than this if the row that gains is only an outlier
_MARGIN = 0.01  # of the least curvature of a row: an error in the gradient that could not hide that row's slope


class _Search(NamedTuple):
    travelled: Array  # from the fit's theta
    direction: Array  # of the last Newton step
    going: Array
    status: Array
    newton_steps: Array


def with_separation_found(task: Task, ending: Ending) -> Ending:
    """Return the ending with its `checked_status`, and for a single fit that is separated, the direction of that."""
    status, direction = checked_status(task, ending.point.theta, ending.status, ending.steps)
    found = (status == Status.SEPARATED) & (ending.status != Status.SEPARATED)
    return ending._replace(status=status, runaway=direction if found.any() and not task.plan.in_sweep else None)


def checked_status(task: Task, theta: Array, status: Array, steps: Array) -> tuple[Array, Array]:
    """Return (the status of each member, the last direction that was tried).

    A member that seemed to have arrived is SEPARATED if it is shown to have no optimum. It is CONVERGED only if it is
    shown to have one, and is otherwise STALLED. The search is in float64, except in `solve` or on a TPU.
    """
    if task.plan.preconditioner.is_hessian or task.plan.confined:
        return status, None
    suspect = task.stopping.may_separate & ((status == Status.CONVERGED) | (status == Status.STALLED))
    if not may_hold(suspect):
        return status, None
    if task.problem.data.placement.traced:
        return when(
            suspect, lambda: _follow_newton(task, theta, status, suspect, steps), (status, xp.zeros_like(theta))
        )
    task = replace(task, problem=replace(task.problem, data=task.problem.data.widened()))
    with task.problem.data.placement.arithmetic():
        return _follow_newton(task, np.asarray(theta, float), status, suspect, steps)


def _follow_newton(task: Task, start: Array, status: Array, suspect: Array, steps: Array) -> tuple[Array, Array]:
    """Return (each member's status after Newton's steps from `start`, the last direction)."""
    stopping, eps = task.stopping, task.problem.eps
    preconditioner, may_move = _preconditioner(task, start), _may_run_away(task, start)
    most_products = _LEAST_PRODUCTS + _PRODUCTS_FOR_EACH_STEP * steps.max()
    # Each step divides the slope of separated rows by e. In float32 it would soon be lost in rounding.
    most_steps = 30 if task.problem.dtype == np.float64 else 10

    def newton_step(at: _Search) -> _Search:
        def summed(term: Term, *args: Array) -> Any:
            return task.problem.data.total(term, task.problem.likelihood, start, at.travelled, *args)

        model = Quadratic(
            times=lambda vector: may_move * sum_to_zero(summed(_hessian_times, vector)),
            precondition=lambda residual: may_move * preconditioner.solve(residual),
        )
        gradient, reciprocal_curvatures = summed(_gradient_and_reciprocal_curvatures)
        force = at.going * (may_move * -sum_to_zero(gradient))
        # The residual of conjugate gradients must be too small to hide the slope of the row with the least curvature.
        error = _MARGIN * xp.maximum(1 / reciprocal_curvatures, NEGLIGIBLE * stopping.null_loss)
        reduction = error**2 / stopping.typical_weight / nonzero(dot(force, model.precondition(force)))
        direction, _, solved = solve_linear(model, force, xp.maximum(reduction, eps**1.5), most_products)

        quadratic, cubic, adverse, n_moving = summed(_moves, direction)
        has_an_optimum = at.going & solved & (n_moving == 0)
        separated = (
            at.going & (n_moving > 0) & (adverse < _UNOPPOSED * quadratic) & (cubic > NEARLY_QUADRATIC * quadratic)
        )
        found = xp.where(separated, np.int32(Status.SEPARATED), xp.where(has_an_optimum, status, at.status))
        going = at.going & solved & ~(has_an_optimum | separated) & (at.newton_steps + 1 < most_steps)
        typical_move = cubic / nonzero(quadratic)  # beyond 1, the quadratic model of the loss is no guide
        travelled = select(going, at.travelled + direction / xp.maximum(typical_move, 1), at.travelled)
        return _Search(travelled, select(at.going, direction, at.direction), going, found, at.newton_steps + 1)

    zero, undecided = xp.zeros_like(start), xp.where(suspect, np.int32(Status.STALLED), status)
    last = while_any(lambda at: at.going, _Search(zero, zero, suspect, undecided, np.int32(0)), newton_step)
    return last.status, last.direction


def _farthest(dtype: np.dtype) -> float:
    """Return the log odds at which a row's slope is small, and yet far above the rounding of the gradient."""
    return 18.0 if dtype == np.float64 else 6.0


def _preconditioner(task: Task, start: Array) -> Preconditioner:
    """Return the one at `start`, with about the least curvature for each row that clipping leaves it."""
    kind, problem = task.plan.preconditioner, task.on(None)
    there, cold = (kind.sums(problem, theta) for theta in (start, task.cold_start()))
    share = math.exp(-_farthest(problem.dtype))
    return kind.of(problem, start, jax.tree.map(lambda own, least: own + share * least, there, cold))


def _may_run_away(task: Task, theta: Array) -> Array:
    """Return whether neither a penalty nor a bound would stop each parameter from growing, (M, K, P)."""
    penalty = task.problem.penalty
    intercept = np.full((len(penalty.unconfined), 1, 1), task.problem.data.intercept)
    may_move = xp.concatenate([penalty.unconfined, intercept], axis=-1)
    return may_move & penalty.is_free(theta) & ~penalty.faces_a_bound(theta)


def _log_odds(block: Block, start: Array, travelled: Array) -> Array:
    """Return those at `start`, clipped, plus their change since.

    The fit may have taken separated rows so far that their slopes are lost in rounding. Clipping brings them back. It
    amounts to an offset for each row, and offsets have no bearing on whether there is an optimum.
    """
    both = block.times(xp.stack([start, travelled], axis=1))
    z = block.offset_by(both[:, 0])
    farthest = _farthest(z.dtype)
    if z.shape[1] == 1:
        return xp.clip(z, -farthest, farthest) + both[:, 1]
    return xp.maximum(z, z.max(1, keepdims=True) - farthest) + both[:, 1]


def _gradient_and_reciprocal_curvatures(
    block: Block, likelihood: Likelihood, start: Array, travelled: Array
) -> tuple[Array, Array]:
    """Return the gradient and Σ 1 / h, whose reciprocal is below the least h. Unlike a minimum, it is a sum."""
    z = _log_odds(block, start, travelled)
    residual, h = likelihood.loss_and_residual(z, block.y)[1], block.weight * likelihood.curvature(z)
    return block.transposed_times(block.weight * residual), total(xp.where(block.weight > 0, 1 / h, 0))


def _hessian_times(block: Block, likelihood: Likelihood, start: Array, travelled: Array, vector: Array) -> Array:
    h, move = likelihood.curvature_along(_log_odds(block, start, travelled), block.times(vector))
    return block.transposed_times(block.weight * h * move)


def _moves(block: Block, likelihood: Likelihood, start: Array, travelled: Array, direction: Array) -> tuple[Array, ...]:
    """Return Σ hδ², Σ h|δ|³, Σ hδ² over the moves that raise the loss, and how many moves have |δ| > ½."""
    z = _log_odds(block, start, travelled)
    h, move = likelihood.curvature_along(z, block.times(direction))
    quadratic, adverse = block.weight * h * move**2, likelihood.loss_and_residual(z, block.y)[1] * move > 0
    moving = ((quadratic > 0) & (abs(move) > 0.5)).astype(h.dtype)
    return total(quadratic), total(quadratic * abs(move)), total(quadratic * adverse), total(moving)
