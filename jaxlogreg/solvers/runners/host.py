"""The loop in Python. The algebra between passes is NumPy's, and a member that has paused costs no more passes."""

import functools
from dataclasses import dataclass

import numpy as np

from jaxlogreg.control import while_each
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import begin, step, stopped, wants_class_blocks, with_class_blocks
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task


@dataclass(frozen=True)
class Host:
    compiles = False

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        state = last_state(task, start, observe)
        return Ending.of(state, Summary.of(state.preconditioner, in_full=not task.plan.in_batch))


def last_state(task: Task, start: WarmStart, observe: Observer | None = None) -> State:
    """Return the state in which every member has a verdict."""
    state = begin(task, start)
    members = np.arange(len(state.gap)).reshape(-1, 1, 1)
    state = descend(task, _observed(members, state, observe), observe)
    if task.plan.class_blocks and wants_class_blocks(task, state):
        return last_state(*with_class_blocks(task, state), observe)
    while ((state := review(task, state)).verdict.status == RUNNING).any():
        state = descend(task, state, observe)
    return state


def descend(task: Task, state: State, observe: Observer | None = None) -> State:
    """Return the state once each member has stepped until it paused."""
    members = np.arange(len(state.gap)).reshape(-1, 1, 1)
    return while_each(lambda state: ~state.paused, functools.partial(_step, observe), (task, members), state)


def _step(observe: Observer | None, present: tuple[Task, np.ndarray], state: State) -> State:
    task, members = present
    return _observed(members, step(task, state), observe)


def _observed(members: np.ndarray, state: State, observe: Observer | None) -> State:
    return state if observe is None else stopped(state, observe(members.ravel(), state.point, state.steps))
