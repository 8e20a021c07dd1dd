"""Newton's method without the Hessian: conjugate gradients solve H d = -g from products with H, and its diagonal.

It is for a few dense rows in NumPy, under a ridge and any bounds. It needs few products if the columns are orthogonal.
"""

from collections.abc import Callable

import numpy as np

from jaxlogreg.arrays import Array, matmul, matmul_transposed, pytree
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import dot
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.problem import Problem
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, minimise_quadratic
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_REDUCTIONS = 1e-4, 1e-2  # of the squared residual: near the optimum, where the gap must be right, and far from it


@pytree
class NewtonCG(Newton):
    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d ≈ -H⁻¹g and the gap, the more exactly the nearer the optimum is (Dembo and Steihaug 1983)."""
        point, penalty, diagonal = state.point, task.problem.penalty, state.preconditioner.diagonal
        bounded = penalty.has_corners

        def precondition(residual: Array) -> Array:
            """Only a bound gives a reason to move all the classes alike."""
            scaled = residual / diagonal
            return sum_to_zero(scaled) if penalty.is_smooth else np.where(bounded, scaled, sum_to_zero(scaled))

        slope = penalty.least_slope(point.theta, point.gradient)
        reduction = np.clip(np.sqrt(dot(slope, slope / diagonal) / point.value), *_REDUCTIONS)
        model = Quadratic(_hessian_times(task.problem, point.theta), precondition)
        return minimise_quadratic(point, penalty, model, reduction)

    def measure(self, task: Task, state: State) -> Preconditioner:
        return task.measure(None, state.point.theta)


def _hessian_times(problem: Problem, theta: Array) -> Callable[[Array], Array]:
    """Return d -> H d. A row's curvature in its log odds is y (1 - y), or for K > 2 classes diag(y) - y yᵀ."""
    block, likelihood, l2 = as_rows(problem.data).whole(), problem.likelihood, problem.penalty.l2
    design, z = block.to_array(), likelihood.tempered(block.log_odds(theta), block.y)
    y = likelihood.probabilities(z) if likelihood.outputs > 1 else None
    weighted = block.weight * (likelihood.curvature(z) if y is None else y)

    def times(step: Array) -> Array:
        change = matmul_transposed(step, design)
        if y is not None:
            change = change - (y * change).sum(1, keepdims=True)
        return matmul(weighted * change, design) + l2 * step

    return times
