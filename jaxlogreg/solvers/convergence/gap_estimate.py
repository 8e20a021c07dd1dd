"""How far from the optimum a point is that no exact method has chosen, with the guards that theirs pass."""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.members import dot, take_members
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.methods.newton import Newton
from jaxlogreg.solvers.rounds import begin, paused_if_done
from jaxlogreg.solvers.state import State, Verdict, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task


@pytree
class GapEstimate(Newton):
    """Newton's direction and gap under any preconditioner, which only a review measures again."""

    measures_hessian: ClassVar[bool] = False

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -B⁻¹g and the gap gᵀB⁻¹g / 2, where g is the smallest subgradient."""
        slope = task.problem.penalty.least_slope(state.point.theta, state.point.gradient)
        direction = -state.preconditioner.solve(slope)
        return direction, abs(dot(slope, direction)) / 2 + _paid_for_a_shift(task.problem.penalty, state.point.theta)


def _paid_for_a_shift(penalty: Penalty, theta: Array) -> Array:
    """Return the part of the ridge that is paid for a needless shift of all the classes alike.

    That shift changes no probability, and so preconditioners leave it out. But optimisers such as Adam move along it.
    """
    if theta.shape[1] == 1:
        return 0
    shift = penalty.needless_shift(theta)
    return dot(penalty.l2 * shift, theta - shift / 2)


def moved_to(task: Task, state: State, point: Point, steps: Array) -> State:
    """Return the state at a new point, with its gap. It is paused if a review is due there."""
    state = task.method.refresh(task, state._replace(point=point, steps=steps, paused=state.verdict.status != RUNNING))
    return paused_if_done(task, state)


class Reviewed(NamedTuple):
    """A run's last review that sent it on, or its start. The gauge remembers no more, so a checkpoint can hold it."""

    theta: np.ndarray
    verdict: Verdict

    def state(self, task: Task) -> State:
        return begin(task, WarmStart(self.theta))._replace(verdict=self.verdict)


def first_with_a_verdict(
    task: Task, state: State, points: Point, steps: np.ndarray
) -> tuple[State, tuple[int, State] | None]:
    """Return the gauge's state after a series of one member's points, and the index and state of any verdict.

    The points lie along the member axis, so that one product estimates all their gaps.
    """
    first = 0
    while (due := np.flatnonzero(moved_to(task, state, points, steps).paused.ravel()[first:])).size:
        index = first + int(due[0])
        reviewed = review(task, moved_to(task, state, *take_members((points, steps), [index])))
        if reviewed.verdict.status != RUNNING:
            return state, (index, reviewed)
        state, first = Reviewed(reviewed.point.theta, reviewed.verdict).state(task), index + 1
    return state, None
