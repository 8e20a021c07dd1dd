"""The gap estimate for points that another optimiser has found, checked by the same guards as an exact fit's."""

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
    """Newton's direction and gap under any preconditioner. Only a review measures the preconditioner again."""

    measures_hessian: ClassVar[bool] = False

    def direction(self, task: Task, state: State) -> tuple[Array, Array]:
        """Return d = -B⁻¹g and the gap gᵀB⁻¹g / 2, where g is the smallest subgradient."""
        slope = task.problem.penalty.least_slope(state.point.theta, state.point.gradient)
        direction = -state.preconditioner.solve(slope)
        return direction, abs(dot(slope, direction)) / 2 + _ridge_on_the_shift(task.problem.penalty, state.point.theta)


def _ridge_on_the_shift(penalty: Penalty, theta: Array) -> Array:
    """Return the part of the ridge penalty that is due to a needless shift of all the classes alike.

    Such a shift changes no probability, so preconditioners leave it out. But optimisers such as Adam move along it.
    """
    if theta.shape[1] == 1:
        return 0
    shift = penalty.needless_shift(theta)
    return dot(penalty.l2 * shift, theta - shift / 2)


def moved_to(task: Task, state: State, point: Point, steps: Array) -> State:
    """Return the state at a new point, with the gap there. The state is paused if a review is due."""
    state = state._replace(point=point, steps=steps, paused=state.verdict.status != RUNNING)
    return paused_if_done(task, task.method.refresh(task, state))


class Reviewed(NamedTuple):
    """The point and the verdict of a run's last inconclusive review, or of the run's start.

    The gap estimate's whole state follows from these two, so a checkpoint needs to store nothing else.
    """

    theta: np.ndarray
    verdict: Verdict

    def state(self, task: Task) -> State:
        """Rebuild the gap estimate's state, by measuring the preconditioner at theta."""
        return begin(task, WarmStart(self.theta))._replace(verdict=self.verdict)


def first_with_a_verdict(
    task: Task, state: State, points: Point, steps: np.ndarray
) -> tuple[State, tuple[int, State] | None]:
    """Review a series of one run's points in order, until one gets a status.

    The result is (the gap estimate's state, found), where `found` is the index and the reviewed state of that point, or
    None. The points lie along the member axis, so that one product estimates all their gaps.
    """
    first = 0
    while True:
        paused = moved_to(task, state, points, steps).paused.ravel()
        due = np.flatnonzero(paused[first:])
        if not due.size:
            return state, None
        index = first + int(due[0])
        reviewed = review(task, moved_to(task, state, *take_members((points, steps), [index])))
        if reviewed.verdict.status != RUNNING:
            return state, (index, reviewed)
        state = Reviewed(reviewed.point.theta, reviewed.verdict).state(task)
        first = index + 1
