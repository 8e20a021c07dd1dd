"""Whether a fit has an optimum, where the Hessian is too large to factorise.

An approximate preconditioner does not show that the curvature of a few separated rows has vanished, so their gap looks
closed. Newton's exact step d = -H⁻¹g does show it, and conjugate gradients find d from products with H.

Let r be a row's residual, and δ the change in its log odds along d. The residuals after the step are about r (1 - δ),
and their gradient is zero. If no |δ| reaches 1, every residual keeps its sign, which proves that there is an optimum.
The test asks for |δ| ≤ ½, because the step is not exact.

Separated rows keep moving by about 1 at every step. Once the other rows have settled, d lowers the loss of the
separated rows and raises the loss of no row. That shows that there is no optimum.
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

# One Newton step may take this many products with H, and some more for each step that the fit took. The fit's steps
# show how good the preconditioner is.
_LEAST_PRODUCTS = 200
_PRODUCTS_FOR_EACH_STEP = 10

# If the row that gains from a step is only an outlier, the rows that lose hold more than this share of its curvature.
_UNOPPOSED = 1e-9

# An error in the gradient under this share of a row's curvature cannot hide that row's slope.
_MARGIN = 0.01


class _Search(NamedTuple):
    """The state of the Newton steps that look for an optimum."""

    travelled: Array  # the change in theta since the end of the fit
    direction: Array  # the direction of the last Newton step
    running: Array
    status: Array
    newton_steps: Array


def with_separation_found(task: Task, ending: Ending) -> Ending:
    """Return the ending with its `checked_status`. A single fit that proves separated also gets the direction."""
    status, direction = checked_status(task, ending.point.theta, ending.status, ending.steps)
    found = (status == Status.SEPARATED) & (ending.status != Status.SEPARATED)
    return ending._replace(status=status, runaway=direction if found.any() and not task.plan.in_sweep else None)


def checked_status(task: Task, theta: Array, status: Array, steps: Array) -> tuple[Array, Array]:
    """Return (the status of each member, the last direction that was tried).

    A member that seemed to have converged is SEPARATED if it is shown to have no optimum. The member is CONVERGED only
    if it is shown to have an optimum, and is otherwise STALLED. The search is in float64, except in `solve` or on a
    TPU.
    """
    if task.plan.preconditioner.is_hessian or task.plan.confined:
        return status, None
    suspect = task.stopping.may_separate & ((status == Status.CONVERGED) | (status == Status.STALLED))
    if not may_hold(suspect):
        return status, None
    if task.problem.data.placement.traced:
        unchanged = status, xp.zeros_like(theta)
        return when(suspect, lambda: _follow_newton(task, theta, status, suspect, steps), unchanged)
    task = replace(task, problem=replace(task.problem, data=task.problem.data.widened()))
    with task.problem.data.placement.arithmetic():
        return _follow_newton(task, np.asarray(theta, float), status, suspect, steps)


def _follow_newton(task: Task, start: Array, status: Array, suspect: Array, steps: Array) -> tuple[Array, Array]:
    """Return (each member's status after Newton's steps from `start`, the last direction)."""
    stopping = task.stopping
    eps = task.problem.eps
    preconditioner = _preconditioner(task, start)
    may_move = _may_run_away(task, start)
    most_products = _LEAST_PRODUCTS + _PRODUCTS_FOR_EACH_STEP * steps.max()
    # Each step divides the slope of separated rows by e. In float32 the slope would soon be lost in rounding.
    most_steps = 30 if task.problem.dtype == np.float64 else 10

    def newton_step(at: _Search) -> _Search:
        def summed(term: Term, *args: Array) -> Any:
            return task.problem.data.total(term, task.problem.likelihood, start, at.travelled, *args)

        model = Quadratic(
            times=lambda vector: may_move * sum_to_zero(summed(_hessian_times, vector)),
            precondition=lambda residual: may_move * preconditioner.solve(residual),
        )
        gradient, reciprocal_curvatures = summed(_gradient_and_reciprocal_curvatures)
        rhs = at.running * (may_move * -sum_to_zero(gradient))
        # The residual of conjugate gradients must be too small to hide the slope of the row with the least curvature.
        error = _MARGIN * xp.maximum(1 / reciprocal_curvatures, NEGLIGIBLE * stopping.null_loss)
        reduction = error**2 / stopping.typical_weight / nonzero(dot(rhs, model.precondition(rhs)))
        direction, _, solved = solve_linear(model, rhs, xp.maximum(reduction, eps**1.5), most_products)

        quadratic, cubic, adverse, n_moving = summed(_moves, direction)
        has_an_optimum = at.running & solved & (n_moving == 0)
        separated = (
            at.running & (n_moving > 0) & (adverse < _UNOPPOSED * quadratic) & (cubic > NEARLY_QUADRATIC * quadratic)
        )
        found = xp.where(separated, np.int32(Status.SEPARATED), xp.where(has_an_optimum, status, at.status))
        running = at.running & solved & ~(has_an_optimum | separated) & (at.newton_steps + 1 < most_steps)
        typical_move = cubic / nonzero(quadratic)  # beyond 1, the quadratic model of the loss is no guide
        travelled = select(running, at.travelled + direction / xp.maximum(typical_move, 1), at.travelled)
        return _Search(travelled, select(at.running, direction, at.direction), running, found, at.newton_steps + 1)

    zero = xp.zeros_like(start)
    undecided = xp.where(suspect, np.int32(Status.STALLED), status)
    last = while_any(lambda at: at.running, _Search(zero, zero, suspect, undecided, np.int32(0)), newton_step)
    return last.status, last.direction


def _farthest(dtype: np.dtype) -> float:
    """Return the log odds at which a row's slope is small, and yet far above the rounding of the gradient."""
    return 18.0 if dtype == np.float64 else 6.0


def _preconditioner(task: Task, start: Array) -> Preconditioner:
    """Return the preconditioner at `start`, plus about the least curvature that clipping leaves each row."""
    kind = task.plan.preconditioner
    problem = task.on(None)
    cold_theta = task.cold_start()
    at_start = kind.sums(problem, start)
    cold = kind.sums(problem, cold_theta)
    share = math.exp(-_farthest(problem.dtype))
    return kind.of(problem, start, jax.tree.map(lambda fitted, least: fitted + share * least, at_start, cold))


def _may_run_away(task: Task, theta: Array) -> Array:
    """Return whether neither a penalty nor a bound would stop each parameter from growing, (M, K, P)."""
    penalty = task.problem.penalty
    intercept = np.full((len(penalty.unconfined), 1, 1), task.problem.data.intercept)
    may_move = xp.concatenate([penalty.unconfined, intercept], axis=-1)
    return may_move & penalty.is_free(theta) & ~penalty.faces_a_bound(theta)


def _log_odds(block: Block, start: Array, travelled: Array) -> Array:
    """Return the clipped log odds at `start`, plus their change along `travelled`.

    The fit may have taken separated rows so far that their slopes are lost in rounding, and clipping brings them back.
    Clipping amounts to an offset for each row, and offsets do not affect whether there is an optimum.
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
    """Return the gradient, and Σ 1 / h for the rows' curvatures h.

    The reciprocal of that sum is a lower bound on the smallest h. Unlike a minimum, it can be summed over blocks.
    """
    z = _log_odds(block, start, travelled)
    _, residual = likelihood.loss_and_residual(z, block.y)
    h = block.weight * likelihood.curvature(z)
    return block.transposed_times(block.weight * residual), total(xp.where(block.weight > 0, 1 / h, 0))


def _hessian_times(block: Block, likelihood: Likelihood, start: Array, travelled: Array, vector: Array) -> Array:
    """Return one block's part of H vector, (M, K, P), at the clipped log odds."""
    h, move = likelihood.curvature_along(_log_odds(block, start, travelled), block.times(vector))
    return block.transposed_times(block.weight * h * move)


def _moves(block: Block, likelihood: Likelihood, start: Array, travelled: Array, direction: Array) -> tuple[Array, ...]:
    """Return Σ hδ², Σ h|δ|³, Σ hδ² over the moves that raise the loss, and how many moves have |δ| > ½."""
    z = _log_odds(block, start, travelled)
    h, move = likelihood.curvature_along(z, block.times(direction))
    quadratic = block.weight * h * move**2
    _, residual = likelihood.loss_and_residual(z, block.y)
    adverse = residual * move > 0
    moving = ((quadratic > 0) & (abs(move) > 0.5)).astype(h.dtype)
    return total(quadratic), total(quadratic * abs(move)), total(quadratic * adverse), total(moving)
