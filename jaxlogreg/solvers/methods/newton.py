"""Newton's method: θ ← θ + t d, with d = -H⁻¹g for the gradient g and the Hessian H at θ.

The quadratic model decreases by gᵀH⁻¹g / 2 along d. That decrease is the estimate of the gap L - L*, on which a fit
stops.
"""

from dataclasses import replace
from typing import Any, ClassVar

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.data.rows import as_rows
from jaxlogreg.members import dot
from jaxlogreg.objective.problem import Problem
from jaxlogreg.runtime.control import may_hold, select
from jaxlogreg.solvers.convergence.stopping import negligible_gap, tolerance_met
from jaxlogreg.solvers.methods.line_search import judge_trial, trial_theta
from jaxlogreg.solvers.preconditioners import has_collinear_columns
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_WELL_CONDITIONED = 2e4  # the variance inflation at which float32 leaves an error of 0.2% in H⁻¹
_FLOAT32_RANGE = 1e-20, 1e20  # curvatures in this range stay within float32 after one more step
_AS_PREDICTED = 0.01  # if a step leaves this share of the gap, H changed along the step by at most about a fifth
_WELL_WITHIN = 0.3  # this share of the tolerance leaves room for such a change in H
_CLEAR_PROGRESS = 1e-5  # a step that gains this share of the null loss is far from an optimum, and above rounding


@pytree
class Newton:
    """Newton's method with a backtracking line search. The state's preconditioner is the Hessian."""

    may_use_float32: bool = static(default=False)  # sum the Hessian in float32, while that is precise enough

    proximal: ClassVar[bool] = False
    measures_hessian: ClassVar[bool] = True

    def init(self, task: Task, state: State, start: WarmStart) -> Any:
        """Newton's method remembers nothing."""

    def step(self, task: Task, state: State) -> State:
        """Try θ + t d. If the trial is accepted, measure H there and compute the next direction d."""
        last_gap = state.gap
        state, accepted, decrease = judge_trial(task, state, task.problem.evaluate(trial_theta(task, state)))
        if not may_hold(accepted):
            return state
        moved = self.measured(task, state)
        state = state._replace(preconditioner=moved.preconditioner)  # a member that did not move has the same H
        # Near an optimum each step squares the gap. A step that does not halve it, and gains little, is suspect.
        progress_is_slow = (moved.gap >= last_gap / 2) & ~(decrease / task.stopping.null_loss > _CLEAR_PROGRESS)
        return select(accepted, moved._replace(paused=progress_is_slow | negligible_gap(task, moved)), state)

    def refresh(self, task: Task, state: State) -> State:
        """Return the state with the direction and the gap under the present H."""
        return state.with_direction(*self.direction(task, state))

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -H⁻¹g, and the gap gᵀH⁻¹g / 2."""
        gradient = state.point.gradient
        direction = -state.preconditioner.solve(gradient)
        return direction, abs(dot(gradient, direction)) / 2

    def measured(self, task: Task, state: State) -> State:
        """Return the state with H measured at the new point, and with the direction that follows."""
        if not self.proximal:
            converged = self._converged_under_the_last_hessian(task, state)
            if converged is not None:
                return converged
        theta = state.point.theta
        sums = Hessian.sums(self._problem_for_the_hessian(task.problem, state), theta)
        return self.refresh(task, state._replace(preconditioner=Hessian.of(task.problem, theta, sums)))

    def _converged_under_the_last_hessian(self, task: Task, state: State) -> State | None:
        """Return the final state if the previous H already shows convergence, and otherwise None.

        The last step must have gone so nearly as H predicted that a new H could not change the conclusion.
        """
        stopping = task.stopping
        last_gap = state.gap
        too_far = last_gap**2 > stopping.tol * state.point.value**2  # a step about squares gap / L
        if may_hold(too_far | stopping.may_separate):
            return None
        state = self.refresh(task, state)
        converged = (state.gap < _AS_PREDICTED * last_gap) & tolerance_met(task, state, _WELL_WITHIN)
        return None if may_hold(~converged) else state

    def _problem_for_the_hessian(self, problem: Problem, state: State) -> Problem:
        """Return the problem on which to sum H. Float32 takes half the time, and is enough if H is well conditioned."""
        if not self.may_use_float32:
            return problem
        last = state.preconditioner
        # Under L1 the factor is given some extra curvature, so its inflation would hide nearly collinear columns.
        if problem.penalty.selects and has_collinear_columns(last):
            return problem
        least, most = _FLOAT32_RANGE
        if last.inflation.max() < _WELL_CONDITIONED and least < last.diagonal.min() and last.diagonal.max() < most:
            return replace(problem, data=as_rows(problem.data).in_float32)
        return problem
