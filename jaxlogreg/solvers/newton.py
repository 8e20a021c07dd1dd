"""Newton's method: θ ← θ + t d, with d = -H⁻¹g for the gradient g and the Hessian H at θ.

The quadratic model falls by gᵀH⁻¹g / 2 along d. That is the estimate of the gap L - L*, on which a fit stops.
"""

from typing import ClassVar

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.control import may_hold, select
from jaxlogreg.members import dot
from jaxlogreg.solvers.line_search import judge_trial, trial_theta
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.stopping import negligible_gap
from jaxlogreg.solvers.task import Task


@pytree
class Newton:
    proximal: ClassVar[bool] = False

    def init(self, task: Task, state: State, start: WarmStart) -> None:
        """Newton's method remembers nothing."""

    def step(self, task: Task, state: State) -> State:
        """Try θ + t d. If that is accepted, measure H there, and turn to the new d."""
        problem, last_gap = task.problem, state.gap
        state, accepted, _ = judge_trial(task, state, problem.evaluate(trial_theta(task, state)))
        if not may_hold(accepted):
            return state
        theta = state.point.theta
        hessian = Hessian.of(problem, theta, Hessian.sums(problem, theta))
        moved = self.refresh(task, state._replace(preconditioner=hessian))
        # Near an optimum each step squares the gap. One that does not even halve it calls for a review.
        progress_is_slow = ~(moved.gap < last_gap / 2)
        return select(accepted, moved._replace(paused=progress_is_slow | negligible_gap(task, moved)), state)

    def refresh(self, task: Task, state: State) -> State:
        return state.heading(*self.direction(task, state))

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -H⁻¹g, and the gap gᵀH⁻¹g / 2."""
        gradient = state.point.gradient
        direction = -state.preconditioner.solve(gradient)
        return direction, abs(dot(gradient, direction)) / 2
