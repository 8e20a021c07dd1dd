"""Newton's method without the Hessian: conjugate gradients solve H d = -g from products with H, and its diagonal.

It is for a few dense rows in NumPy, under a ridge and any bounds. It needs few products if the columns are orthogonal.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, matmul, nonzero, pytree
from jaxlogreg.control import may_hold
from jaxlogreg.data.block import WithDesign
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import dot, total
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_REDUCTIONS = 1e-4, 3e-3  # of the squared residual: near the optimum, where the gap must be right, and far from it
_WITHIN_TOLERANCE = 1e-3  # of it: a residual that small neither moves the fit nor hides any of the gap
_LEAST_REDUCTION = 0.3  # so that there is a direction for the guards to judge
_FAR = 1e-3  # gap / L, beyond which the loss is too far from quadratic for a step of length 1 to be the best
_STRETCHES = np.array([-0.5, 0, 0.3, 0.6, 1, 1.5, 2.5, 4])  # that are then compared; see `stretched_newton.py`


@pytree
class NewtonCG(Newton):
    def measured(self, task: Task, state: State) -> State:
        return self.refresh(task, state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with H's diagonal, and d ≈ -H⁻¹g: the more exactly, the nearer the optimum is."""
        problem, point, penalty = task.problem, state.point, task.problem.penalty
        hessian = _Hessian.at(problem, point.theta)
        diagonal, bounded = hessian.diagonal(), penalty.has_corners

        def precondition(residual: Array) -> Array:
            """Only a bound gives a reason to move all the classes alike."""
            scaled = residual / diagonal
            return sum_to_zero(scaled) if penalty.is_smooth else np.where(bounded, scaled, sum_to_zero(scaled))

        slope = penalty.least_slope(point.theta, point.gradient)
        rough = dot(slope, slope / diagonal) / point.value
        negligible = np.fmin(_WITHIN_TOLERANCE * task.stopping.tol / rough, _LEAST_REDUCTION)
        reduction = np.maximum(np.sqrt(rough).clip(*_REDUCTIONS), negligible)
        direction, gap = minimise_quadratic(point, penalty, Quadratic(hessian.times, precondition), reduction)
        searched = penalty.is_smooth and may_hold(gap > _FAR * point.value)
        length = _best_length(problem, hessian, point, direction, gap) if searched else 1
        return state._replace(preconditioner=Diagonal.of_centred_columns(diagonal)).heading(direction, gap, length)


class _Hessian(NamedTuple):
    """H, from each row's curvature in its log odds: y (1 - y), or for K > 2 classes diag(y) - y yᵀ."""

    block: WithDesign
    z: Array  # (M, K, n)
    weighted: Array  # (M, K, n): the first of those terms, times the row's weight
    y: Array | None  # for K > 2 classes
    l2: Array

    @classmethod
    def at(cls, problem: Problem, theta: Array) -> "_Hessian":
        block, likelihood = as_rows(problem.data).with_design, problem.likelihood
        z = block.log_odds(theta)
        tempered = likelihood.tempered(z, block.y)
        y = likelihood.probabilities(tempered) if likelihood.outputs > 1 else None
        weighted = block.weight * (likelihood.curvature(tempered) if y is None else y)
        return cls(block, z, weighted, y, problem.penalty.l2)

    def diagonal(self) -> Array:
        own = self.weighted if self.y is None else self.weighted * (1 - self.y)
        return nonzero(matmul(own, self.block.squares) + self.l2)

    def times(self, step: Array) -> Array:
        change = self.block.times(step)
        if self.y is not None:
            change -= (self.y * change).sum(1, keepdims=True)
        return self.block.transposed_times(self.weighted * change) + self.l2 * step


def _best_length(problem: Problem, hessian: _Hessian, point: Point, direction: Array, gap: Array) -> Array:
    """Return the best of a few lengths. Where rows are all but separated, Newton's own step falls far short."""
    block, pull = hessian.block, problem.penalty.l2 * direction
    lengths = 1 + _STRETCHES[:, None, None] * np.sqrt(np.fmin(gap / point.value, 1))[:, None]  # (M, lengths, 1, 1)
    along = hessian.z[:, None] + lengths * block.times(direction)[:, None]
    losses = total(block.weight[:, None] * problem.likelihood.of_rows(along, block.y[:, None]))
    values = losses + lengths * (dot(pull, point.theta)[:, None] + lengths * dot(pull, direction)[:, None] / 2)
    return lengths[np.arange(len(lengths)), values.argmin(1).ravel()]
