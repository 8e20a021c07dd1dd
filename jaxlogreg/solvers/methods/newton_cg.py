"""Newton's method without the Hessian: conjugate gradients solve H d = -g from products with H, and its diagonal.

It is for a few dense rows, under a ridge and any bounds. It needs few products if the columns are orthogonal.
"""

from typing import cast

import numpy as np

from jaxlogreg.arrays import Array, pytree, xp
from jaxlogreg.data.block import Block
from jaxlogreg.data.one_block import OneBlock
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import dot, total
from jaxlogreg.objective.hessian_product import HessianProduct, inverse_of
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_REDUCTIONS = 1e-4, 3e-3  # of the squared residual: near the optimum, where the gap must be right, and far from it
_WITHIN_TOLERANCE = 1e-3  # of it: a residual that small neither moves the fit nor hides any of the gap
_LEAST_REDUCTION = 0.3  # so that there is a direction for the guards to judge
_FAR = 1e-3  # gap / L, beyond which the loss is too far from quadratic for a step of length 1 to be the best
_STRETCHES = np.array([-0.5, 0, 0.3, 0.6, 1, 1.5, 2.5, 4], np.float32)  # to compare; see `adaptive_newton.py`


@pytree
class NewtonCG(Newton):
    def measured(self, task: Task, state: State) -> State:
        return self.refresh(task, state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with H's diagonal, and d ≈ -H⁻¹g: the more exactly, the nearer the optimum is."""
        problem, point, penalty = task.problem, state.point, task.problem.penalty
        block = cast(Rows | OneBlock, problem.data).with_design
        z = block.log_odds(point.theta)
        hessian = HessianProduct.at(block, problem.likelihood, z, penalty.l2)
        diagonal = hessian.diagonal()
        between_classes = inverse_of(diagonal)

        def precondition(residual: Array) -> Array:
            """Only a bound gives a reason to move all the classes alike."""
            step = between_classes(residual)
            return step if penalty.is_smooth else np.where(penalty.has_corners, residual / diagonal, step)

        slope = penalty.least_slope(point.theta, point.gradient)
        rough = dot(slope, slope / diagonal) / point.value
        negligible = xp.fmin(_WITHIN_TOLERANCE * task.stopping.tol / rough, _LEAST_REDUCTION)
        reduction = xp.maximum(xp.sqrt(rough).clip(*_REDUCTIONS), negligible)
        direction, gap = minimise_quadratic(point, penalty, Quadratic(hessian.times, precondition), reduction)
        length: Array = 1
        if penalty.is_smooth and may_hold(far := gap > _FAR * point.value):
            length = xp.where(far, _best_length(problem, block, z, point, direction, gap), 1)
        return state._replace(preconditioner=Diagonal.of_centred_columns(diagonal)).with_direction(
            direction, gap, length
        )


def _best_length(problem: Problem, block: Block, z: Array, point: Point, direction: Array, gap: Array) -> Array:
    """Return the best of a few lengths. Where rows are all but separated, Newton's own step falls far short."""
    pull = problem.penalty.l2 * direction
    lengths = 1 + _STRETCHES[:, None, None] * xp.sqrt(xp.fmin(gap / point.value, 1))[:, None]  # (M, lengths, 1, 1)
    along = z[:, None] + lengths * block.times(direction)[:, None]
    losses = total(block.weight[:, None] * problem.likelihood.of_rows(along, block.y[:, None]))
    values = losses + lengths * (dot(pull, point.theta)[:, None] + lengths * dot(pull, direction)[:, None] / 2)
    shortest = lengths[:, :1]  # which is chosen if the values are NaN
    return xp.where(values == values.min(1, keepdims=True), lengths, shortest).max(1)
