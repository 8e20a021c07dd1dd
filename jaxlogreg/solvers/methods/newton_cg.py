"""Newton's method without the Hessian: conjugate gradients solve H d = -g from products with H, and its diagonal.

It is for a few dense rows in NumPy, under a ridge and any bounds. It needs few products if the columns are orthogonal.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, matmul, matmul_transposed, pytree
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import dot
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_REDUCTIONS = 1e-4, 3e-3  # of the squared residual: near the optimum, where the gap must be right, and far from it
_WITHIN_TOLERANCE = 1e-3  # of it: a residual that small neither moves the fit nor hides any of the gap
_FAR = 0.05  # gap / L, beyond which the loss is too far from quadratic for a step of length 1 to be the best
_LENGTHS = np.r_[0.5, np.geomspace(1, 5, 8)]  # that are then compared


@pytree
class NewtonCG(Newton):
    def init(self, task: Task, state: State, start: WarmStart) -> "_Design":
        """Return the design, which is made once."""
        values = as_rows(task.problem.data).whole().to_array()
        return _Design(values, values**2)

    def measured(self, task: Task, state: State) -> State:
        return self.refresh(task, state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with H's diagonal, and d ≈ -H⁻¹g: the more exactly, the nearer the optimum is."""
        problem, point, penalty = task.problem, state.point, task.problem.penalty
        block = as_rows(problem.data).whole()
        hessian = _Hessian.at(problem, block, state.memory, point.theta)
        diagonal, bounded = hessian.diagonal(), penalty.has_corners

        def precondition(residual: Array) -> Array:
            """Only a bound gives a reason to move all the classes alike."""
            scaled = residual / diagonal
            return sum_to_zero(scaled) if penalty.is_smooth else np.where(bounded, scaled, sum_to_zero(scaled))

        slope = penalty.least_slope(point.theta, point.gradient)
        rough = dot(slope, slope / diagonal) / point.value
        reduction = np.maximum(np.sqrt(rough), _WITHIN_TOLERANCE * task.stopping.tol / rough).clip(*_REDUCTIONS)
        direction, gap = minimise_quadratic(point, penalty, Quadratic(hessian.times, precondition), reduction)
        state = state._replace(preconditioner=Diagonal.of_centred_columns(diagonal)).heading(direction, gap)
        if penalty.is_smooth and np.count_nonzero(far := gap > _FAR * point.value):
            best = _best_length(problem, block, point.theta, direction, hessian.z, block.times(direction))
            state = state._replace(length=np.where(far, best, 1))
        return state


class _Design(NamedTuple):
    values: Array  # (n, P): the rows [x, 1]
    squares: Array


class _Hessian(NamedTuple):
    """H, from each row's curvature in its log odds: y (1 - y), or for K > 2 classes diag(y) - y yᵀ."""

    design: _Design
    z: Array  # (M, K, n)
    weighted: Array  # (M, K, n): the first of those terms, times the row's weight
    y: Array | None  # for K > 2 classes
    l2: Array

    @classmethod
    def at(cls, problem: Problem, block: Block, design: _Design, theta: Array) -> "_Hessian":
        likelihood = problem.likelihood
        z = block.offset_by(matmul_transposed(theta, design.values))
        tempered = likelihood.tempered(z, block.y)
        y = likelihood.probabilities(tempered) if likelihood.outputs > 1 else None
        weighted = block.weight * (likelihood.curvature(tempered) if y is None else y)
        return cls(design, z, weighted, y, problem.penalty.l2)

    def diagonal(self) -> Array:
        own = self.weighted if self.y is None else self.weighted * (1 - self.y)
        diagonal = matmul(own, self.design.squares) + self.l2
        return np.where(diagonal > 0, diagonal, 1)

    def times(self, step: Array) -> Array:
        change = matmul_transposed(step, self.design.values)
        if self.y is not None:
            change -= (self.y * change).sum(1, keepdims=True)
        return matmul(self.weighted * change, self.design.values) + self.l2 * step


def _best_length(problem: Problem, block: Block, theta: Array, direction: Array, z: Array, change: Array) -> Array:
    """Return the best of a few lengths. Where rows are all but separated, Newton's own step falls far short."""
    along = z[:, None] + _LENGTHS[:, None, None] * change[:, None]
    losses = (block.weight[:, None] * problem.likelihood.of_rows(along, block.y[:, None])).sum((2, 3))
    pull = problem.penalty.l2 * direction
    values = losses + _LENGTHS * (dot(pull, theta) + _LENGTHS * dot(pull, direction) / 2)[:, 0]
    return _LENGTHS[values.argmin(1), None, None]
