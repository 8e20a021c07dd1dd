"""Newton's method: θ ← θ + t d, with d = -H⁻¹g for the gradient g and the Hessian H at θ.

The quadratic model falls by gᵀH⁻¹g / 2 along d. That is the estimate of the gap L - L*, on which a fit stops.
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
from jaxlogreg.solvers.preconditioners import has_alike_columns
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Task

_WELL_CONDITIONED = 2e4  # variance inflation, at which float32 leaves an error of 0.2% in H⁻¹
_FLOAT32_RANGE = 1e-20, 1e20  # of the curvatures, with room for one step to change them
_AS_FORETOLD = 0.01  # of the gap, left after a step: H then changed along it by no more than about a fifth
_WELL_WITHIN = 0.3  # of the tolerance, which leaves room for that change
_HEADWAY = 1e-5  # of the null loss: a step that gains more is far from an optimum, and far above rounding


@pytree
class Newton:
    may_use_float32: bool = static(default=False)  # sum the Hessian in float32, in NumPy, while that is precise enough

    proximal: ClassVar[bool] = False
    measures_hessian: ClassVar[bool] = True

    def init(self, task: Task, state: State, start: WarmStart) -> Any:
        """Newton's method remembers nothing."""

    def step(self, task: Task, state: State) -> State:
        """Try θ + t d. If that is accepted, measure H there, and turn to the new d."""
        problem, last_gap = task.problem, state.gap
        state, accepted, fall = judge_trial(task, state, problem.evaluate(trial_theta(task, state)))
        if not may_hold(accepted):
            return state
        moved = self.measured(task, state)
        state = state._replace(preconditioner=moved.preconditioner)  # for a member that has stayed, it is the same H
        # Near an optimum each step squares the gap. One that does not even halve it, and gains little, is suspect.
        progress_is_slow = (moved.gap >= last_gap / 2) & ~(fall / task.stopping.null_loss > _HEADWAY)
        return select(accepted, moved._replace(paused=progress_is_slow | negligible_gap(task, moved)), state)

    def refresh(self, task: Task, state: State) -> State:
        return state.with_direction(*self.direction(task, state))

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -H⁻¹g, and the gap gᵀH⁻¹g / 2."""
        gradient = state.point.gradient
        direction = -state.preconditioner.solve(gradient)
        return direction, abs(dot(gradient, direction)) / 2

    def measured(self, task: Task, state: State) -> State:
        """Return the state with H at its new point, and the direction that follows."""
        problem, theta = task.problem, state.point.theta
        if not self.proximal and (arrived := self._arrived_under_the_last(task, state)):
            return arrived
        hessian = Hessian.of(problem, theta, Hessian.sums(self._precise_enough(problem, state), theta))
        return self.refresh(task, state._replace(preconditioner=hessian))

    def _arrived_under_the_last(self, task: Task, state: State) -> State | None:
        """Return the last state, if the last step went so nearly as H foretold that no new H could tell otherwise."""
        stopping, last_gap = task.stopping, state.gap
        too_far = last_gap**2 > stopping.tol * state.point.value**2  # a step about squares gap / L
        if may_hold(too_far | stopping.may_separate):
            return None
        state = self.refresh(task, state)
        arrived = (state.gap < _AS_FORETOLD * last_gap) & tolerance_met(task, state, _WELL_WITHIN)
        return None if may_hold(~arrived) else state

    def _precise_enough(self, problem: Problem, state: State) -> Problem:
        """Return the problem on which to sum H. Float32 takes half the time, and will do if H is well conditioned.

        Under L1 the factor is given some extra curvature, so its inflation does not show how alike two columns are.
        """
        if self.may_use_float32 and not (problem.penalty.selects and has_alike_columns(state.preconditioner)):
            last, (least, most) = state.preconditioner, _FLOAT32_RANGE
            if last.inflation.max() < _WELL_CONDITIONED and least < last.diagonal.min() and last.diagonal.max() < most:
                return replace(problem, data=as_rows(problem.data).in_float32)
        return problem
