"""Newton's method without forming the Hessian. Conjugate gradients solve H d = -g, preconditioned by H's diagonal.

The method is for a few dense rows, under a ridge and any bounds. It needs few products with H if the columns are
orthogonal, as they are in the span of the rows.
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

# The factor by which the squared residual must fall: near the optimum, where the gap must be accurate, and far away.
_REDUCTIONS = 1e-4, 3e-3
_WITHIN_TOLERANCE = 1e-3  # a residual under this share of the tolerance neither moves the fit nor hides any of the gap
_LEAST_REDUCTION = 0.3  # the residual always falls this far, so that the guards have a direction to judge
_FAR = 1e-3  # beyond this gap / L, the loss is too far from quadratic for a step of length 1 to be the best
_LENGTH_COEFFICIENTS = np.array([-0.5, 0, 0.3, 0.6, 1, 1.5, 2.5, 4], np.float32)  # c in `adaptive_newton.py`


@pytree
class NewtonCG(Newton):
    """Newton's method by conjugate gradients. The state's preconditioner is the diagonal of the Hessian."""

    def measured(self, task: Task, state: State) -> State:
        """Return the state with a new direction. No Hessian is formed, so there is nothing else to measure."""
        return self.refresh(task, state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with H's diagonal and with d ≈ -H⁻¹g. Nearer the optimum, d is solved for more exactly."""
        problem = task.problem
        penalty = problem.penalty
        point = state.point
        block = cast(Rows | OneBlock, problem.data).with_design
        z = block.log_odds(point.theta)
        hessian = HessianProduct.at(block, problem.likelihood, z, penalty.l2)
        diagonal = hessian.diagonal()
        between_classes = inverse_of(diagonal)

        def precondition(residual: Array) -> Array:
            """Divide by the diagonal. The step sums to zero over classes, except in columns that have bounds."""
            step = between_classes(residual)
            return step if penalty.is_smooth else np.where(penalty.has_corners, residual / diagonal, step)

        slope = penalty.least_slope(point.theta, point.gradient)
        rough_relative_gap = dot(slope, slope / diagonal) / point.value
        negligible = xp.fmin(_WITHIN_TOLERANCE * task.stopping.tol / rough_relative_gap, _LEAST_REDUCTION)
        reduction = xp.maximum(xp.sqrt(rough_relative_gap).clip(*_REDUCTIONS), negligible)
        direction, gap = minimise_quadratic(point, penalty, Quadratic(hessian.times, precondition), reduction)
        length: Array = 1
        if penalty.is_smooth:
            far = gap > _FAR * point.value
            if may_hold(far):
                length = xp.where(far, _best_length(problem, block, z, point, direction, gap), 1)
        return state._replace(preconditioner=Diagonal.of_centred_columns(diagonal)).with_direction(
            direction, gap, length
        )


def _best_length(problem: Problem, block: Block, z: Array, point: Point, direction: Array, gap: Array) -> Array:
    """Return the best of a few step lengths, (M, 1, 1). On nearly separated rows, a length of 1 is far too short."""
    ridge_change = problem.penalty.l2 * direction
    step_size = xp.sqrt(xp.fmin(gap / point.value, 1))
    lengths = 1 + _LENGTH_COEFFICIENTS[:, None, None] * step_size[:, None]  # (M, lengths, 1, 1)
    along = z[:, None] + lengths * block.times(direction)[:, None]
    losses = total(block.weight[:, None] * problem.likelihood.of_rows(along, block.y[:, None]))
    ridge_slope = dot(ridge_change, point.theta)[:, None]
    ridge_curvature = dot(ridge_change, direction)[:, None]
    values = losses + lengths * (ridge_slope + lengths * ridge_curvature / 2)
    shortest = lengths[:, :1]  # the fallback if the values are NaN
    return xp.where(values == values.min(1, keepdims=True), lengths, shortest).max(1)
