"""Newton-CG under the principal components that a sweep's fits share, for rows that NumPy takes as one block.

It is `newton_cg.py` with another preconditioner. An iteration is two products with X and little else, so for rows of
this size it is quicker than L-BFGS, whose steps need several times as much Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, in_dtype, pytree
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import any_of, dot
from jaxlogreg.objective.hessian_product import HessianProduct
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.control import for_members, select
from jaxlogreg.solvers.convergence.stopping import gap_if_collinear, promised_gap, tolerance_met
from jaxlogreg.solvers.methods.conjugate_gradients import Quadratic, solve_linear
from jaxlogreg.solvers.methods.newton_cg import NewtonCG
from jaxlogreg.solvers.preconditioners.low_rank import LowRank, curvature_sums
from jaxlogreg.solvers.state import State
from jaxlogreg.solvers.task import Task

_REDUCTIONS = 1e-4, 0.02  # the factor by which the squared residual must fall: near the optimum, and far from it
_LEAST_REDUCTION = 0.3  # even where less would meet the tolerance
_WELL_WITHIN = 0.3  # a step aims for this share of the tolerance, so that it seldom falls just short


@pytree
class LowRankNewton(NewtonCG):
    """Newton's method by conjugate gradients. The state's preconditioner is a `LowRank`."""

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with the preconditioner at its point, and with d ≈ -H⁻¹g.

        A member whose gradient already proves that it has converged needs no products with H. One that would need
        very many gets no gap, and so stalls. `second_attempt.py` then gives it a preconditioner of its own.
        """
        problem = task.problem
        block = as_rows(problem.data).whole()
        theta, gradient, l2 = in_dtype((state.point.theta, state.point.gradient, problem.penalty.l2), problem.dtype)
        hessian = HessianProduct.at(block, problem.likelihood, block.log_odds(theta), l2)
        preconditioner = LowRank.of(problem, theta, curvature_sums(block, hessian.own_curvatures))
        rough = -preconditioner.solve(gradient)
        state = state._replace(preconditioner=preconditioner).with_direction(rough, abs(dot(gradient, rough)) / 2)
        unfinished = ~tolerance_met(task, state, margin=0.5)
        if not unfinished.any():
            return state

        model = Quadratic(_unless_zero(HessianProduct.times, hessian), _unless_zero(LowRank.solve, preconditioner))
        most = max(costs.ITERATIONS_UNDER_COMPONENTS, int(costs.ITERATIONS_FOR_EACH_COLUMN * theta.shape[-1]))
        direction, _, solved = solve_linear(model, -gradient * unfinished, _reduction(task, state), most)
        gap = np.where(solved, abs(dot(gradient, direction)) / 2, np.nan)
        return select(unfinished, state.with_direction(direction, gap), state)


def _reduction(task: Task, state: State) -> Array:
    """Return the factor by which the squared residual must fall, given the state's rough gap."""
    relative_gap, penalty = state.gap / state.point.value, task.problem.penalty
    for_the_tolerance = task.stopping.tol / relative_gap
    for_the_proof = promised_gap(task, state.point) / gap_if_collinear(penalty, state.point, np.True_)
    enough = np.fmin(_WELL_WITHIN * np.fmin(for_the_tolerance, for_the_proof), _LEAST_REDUCTION)
    return np.maximum(np.sqrt(relative_gap).clip(*_REDUCTIONS), enough)


def _unless_zero(product: Callable[[Any, Array], Array], operator: Any) -> Callable[[Array], Array]:
    """Return the product with an operator, which skips the members whose vector is zero, as a finished one's is."""
    return lambda vector: for_members(any_of(vector), product, (operator, vector), vector)
