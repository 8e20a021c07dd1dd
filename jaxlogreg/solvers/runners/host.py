"""The loop in Python. The algebra between passes is NumPy's, and a member that has paused costs no more passes."""

from dataclasses import dataclass

import numpy as np

from jaxlogreg.members import put_members, take_members
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.rounds import (
    begin,
    better_preconditioner,
    going_on_with,
    paused_if_done,
    stopped,
    wants_class_blocks,
)
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.task import Task


@dataclass(frozen=True)
class Host:
    compiles = False

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        state = begin(task, start)
        state = descend(task, _observed(np.arange(len(state.gap)), state, observe), observe)
        if task.plan.class_blocks and wants_class_blocks(task, state):
            return self.minimise(*going_on_with(ClassBlocks, task, state), observe)
        while True:
            if kind := better_preconditioner(task, state):
                return self.minimise(*going_on_with(kind, task, state), observe)
            state = review(task, state)
            if not may_hold(state.verdict.status == RUNNING):
                break
            state = descend(task, state, observe)
        ending = Ending.of(state, Summary.of(state.preconditioner, in_full=not task.plan.in_sweep))
        return ending if task.plan.in_sweep else ending._replace(preconditioner=state.preconditioner)


def descend(task: Task, state: State, observe: Observer | None = None) -> State:
    """Return the state once each member has stepped until it paused. One that has paused leaves the batch."""
    members = np.arange(len(state.gap))
    whole, taken, present = state, state, np.ones(len(members), bool)
    while True:
        if state.paused.any():
            whole = state if present.all() else put_members(whole, present, taken, state)
            if not (going := np.flatnonzero(~state.paused)).size:
                return whole
            members, (task, state) = members[going], take_members((task, state), going)
            taken, present = state, np.isin(np.arange(len(present)), members)
        state = _observed(members, paused_if_done(task, task.method.step(task, state)), observe)


def _observed(members: np.ndarray, state: State, observe: Observer | None) -> State:
    return state if observe is None else stopped(state, observe(members, state.point, state.steps))
