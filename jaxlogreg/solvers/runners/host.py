"""The loop in Python. The algebra between passes is NumPy's, and a member that has paused costs no more passes."""

from dataclasses import dataclass

import numpy as np

from jaxlogreg.members import put_members, take_members
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import begin, step, stop_members
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.switching import reason_to_switch, switched
from jaxlogreg.solvers.task import SwitchReason, Task


@dataclass(frozen=True)
class Host:
    """The runner whose loop is in Python."""

    compiles = False

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        """Run rounds, and switch the preconditioner where that is called for, until every member has a status."""
        state, reason = _run_rounds(task, start, observe)
        while reason is not None:
            task, start = switched(task, state, reason)
            state, reason = _run_rounds(task, start, observe)
        ending = Ending.of(state, Summary.of(state.preconditioner, in_full=not task.plan.in_sweep))
        return ending if task.plan.in_sweep else ending._replace(preconditioner=state.preconditioner)


def _run_rounds(task: Task, start: WarmStart, observe: Observer | None) -> tuple[State, SwitchReason | None]:
    """Run rounds under one kind of preconditioner, until every member has a status or there is a reason to switch."""
    state = begin(task, start)
    state = _observed(np.arange(len(state.gap)), state, observe)
    first_pause = True
    while True:
        state = descend(task, state, observe)
        reason = reason_to_switch(task, state, first_pause)
        if reason is not None:
            return state, reason
        state = review(task, state)
        if not may_hold(state.verdict.status == RUNNING):
            return state, None
        first_pause = False


def descend(task: Task, state: State, observe: Observer | None = None) -> State:
    """Step each member until it pauses, and return the state of all the members.

    Paused members are taken out of `task` and `state`, so that later passes compute nothing for them.
    """
    members = np.arange(len(state.gap))  # the indices of the members that are still in `state`
    is_present = np.ones(len(members), bool)  # the same, as a flag for each of the original members
    whole = state  # all the members, as of the last pause
    as_taken = state  # the remaining members, as they were when they were taken out of `whole`
    while True:
        if state.paused.any():
            whole = state if is_present.all() else put_members(whole, is_present, as_taken, state)
            remaining = np.flatnonzero(~state.paused)
            if not remaining.size:
                return whole
            members = members[remaining]
            is_present = np.isin(np.arange(len(is_present)), members)
            task, state = take_members((task, state), remaining)
            as_taken = state
        state = _observed(members, step(task, state), observe)


def _observed(members: np.ndarray, state: State, observe: Observer | None) -> State:
    """Show the state to the observer, if there is one, and stop the members that the observer flags."""
    return state if observe is None else stop_members(state, observe(members, state.point, state.steps))
