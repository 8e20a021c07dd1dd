"""Whether a fit has an optimum, where the Hessian is too large to factorise.

An approximate preconditioner does not see the curvature of a few separated rows vanish, so their gap looks closed.
Newton's exact step d = -H⁻¹g does, and conjugate gradients find it from products with H. With r a row's residual and
δ its move along d, the residuals after the step are about r (1 - δ), and they balance. If no |δ| reaches 1 they
all keep their signs, which proves that there is an optimum. Separated rows go on moving by about 1 at every step, and
once the other rows have settled, d lowers their loss and raises no row's. That shows that there is none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array, nonzero, xp
from jaxlogreg.control import select
from jaxlogreg.data.block import Block, Term
from jaxlogreg.members import dot, total
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.solvers.convergence.guards import NEARLY_QUADRATIC
from jaxlogreg.solvers.convergence.stopping import NEGLIGIBLE
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_MOST_NEWTON_STEPS = 30  # each divides the gap of separated rows by e
_LEAST_PRODUCTS = 200  # with H, that the check may take; it may also take
_PRODUCTS_FOR_EACH_STEP = 10  # of the fit, which shows how well the preconditioner serves
_FARTHEST = 18.0  # log odds, at which a row's slope is small, and yet far above the rounding of the gradient
_UNOPPOSED = 1e-9  # of a step's curvature: adverse moves hold more than this if the row that gains is only an outlier
_MARGIN = 0.01  # of the least curvature of a row: an error in the gradient that could not hide that row's slope


def with_separation_found(task: Task, ending: Ending) -> Ending:
    """Return the ending, with SEPARATED for each member that seemed to have arrived but is shown to have no optimum."""
    if task.plan.preconditioner.is_hessian:
        return ending
    suspect = task.stopping.may_separate & np.isin(ending.status, (Status.CONVERGED, Status.STALLED))
    if not suspect.any() or not task.problem.data.placement.hardware.float64:
        return ending
    task = replace(task, problem=replace(task.problem, data=task.problem.data.widened()))
    most_products = _LEAST_PRODUCTS + _PRODUCTS_FOR_EACH_STEP * int(ending.steps.max())
    with task.problem.data.placement.arithmetic():
        separated, direction = _follow_newton(task, ending.point.theta.astype(float), suspect, most_products)
    status = np.where(separated, np.int32(Status.SEPARATED), ending.status)
    return ending._replace(status=status, runaway=direction if separated.any() and not task.plan.in_batch else None)


def _follow_newton(task: Task, start: Array, undecided: Array, most_products: int) -> tuple[Array, Array]:
    """Return (whether each member has a step that moves some rows far and harms none, the last direction)."""
    stopping, negligible = task.stopping, NEGLIGIBLE * task.stopping.null_loss
    preconditioner, may_move = _preconditioner(task, start), _may_run_away(task, start)
    separated, travelled, direction = np.zeros_like(undecided), np.zeros_like(start), np.zeros_like(start)

    def summed(term: Term, *args: Array) -> Any:
        return task.problem.data.total(term, task.problem.likelihood, start, travelled, *args)

    def hessian_times(vector: Array) -> Array:
        return may_move * sum_to_zero(summed(_hessian_times, vector))

    def preconditioned(residual: Array) -> Array:
        return may_move * preconditioner.solve(residual)

    for _ in range(_MOST_NEWTON_STEPS):
        gradient, reciprocal_curvatures = summed(_gradient_and_reciprocal_curvatures)
        error = _MARGIN * np.maximum(1 / reciprocal_curvatures, negligible)
        tolerance = np.where(undecided, error**2 / stopping.typical_weight, np.inf)
        direction, n_products = _conjugate_gradients(
            hessian_times, preconditioned, may_move * -sum_to_zero(gradient), direction, tolerance, most_products
        )
        quadratic, cubic, adverse, n_moving = summed(_moves, direction)
        undecided = undecided & (n_moving > 0)
        unopposed = adverse < _UNOPPOSED * quadratic
        separated = separated | (undecided & unopposed & (cubic > NEARLY_QUADRATIC * quadratic))
        undecided, most_products = undecided & ~separated, most_products - n_products
        if not undecided.any() or most_products <= 0:
            break
        typical_move = cubic / nonzero(quadratic)  # beyond 1, the quadratic model of the loss is no guide
        travelled = select(undecided, travelled + direction / np.maximum(typical_move, 1), travelled)
    return separated, direction


def _preconditioner(task: Task, start: Array) -> Preconditioner:
    """Return the one at `start`, with about the least curvature for each row that clipping leaves it."""
    kind, problem = task.plan.preconditioner, task.on(None)
    there, cold = (kind.sums(problem, theta) for theta in (start, task.cold_start()))
    return kind.of(problem, start, jax.tree.map(lambda own, least: own + np.exp(-_FARTHEST) * least, there, cold))


def _may_run_away(task: Task, theta: Array) -> Array:
    """Return whether neither a penalty nor a bound would stop each parameter from growing, (M, K, P)."""
    penalty, may_move = task.problem.penalty, np.full(theta.shape, task.problem.data.intercept)
    may_move[..., :-1] = penalty.unconfined
    return may_move & penalty.is_free(theta) & ~penalty.faces_a_bound(theta)


def _conjugate_gradients(
    times: Callable[[Array], Array],
    preconditioned: Callable[[Array], Array],
    target: Array,
    guess: Array,
    tolerance: Array,
    most_products: int,
) -> tuple[Array, int]:
    """Return (d with `times(d)` near `target`, the products taken). Each member stops at rᵀB⁻¹r ≤ its `tolerance`."""
    solution, n_products = guess, 0
    residual = target - times(guess) if guess.any() else target
    search = preconditioned(residual)
    size = dot(residual, search)
    while (going := size > tolerance).any() and n_products < most_products:
        product, n_products = times(search), n_products + 1
        length = going * size / nonzero(dot(search, product))
        solution, residual = solution + length * search, residual - length * product
        steepest, last_size = preconditioned(residual), size
        size = dot(residual, steepest)
        search = steepest + going * size / nonzero(last_size) * search
    return solution, n_products


def _log_odds(block: Block, start: Array, travelled: Array) -> Array:
    """Return those at `start`, clipped, plus their change since.

    The fit may have taken separated rows so far that their slopes are lost in rounding. Clipping brings them back. It
    amounts to an offset for each row, and offsets have no bearing on whether there is an optimum.
    """
    both = block.times(xp.stack([start, travelled], axis=1))
    z = block.offset_by(both[:, 0])
    if z.shape[1] == 1:
        return xp.clip(z, -_FARTHEST, _FARTHEST) + both[:, 1]
    return xp.maximum(z, z.max(1, keepdims=True) - _FARTHEST) + both[:, 1]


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
