"""The loop in Python. The algebra between passes is NumPy's, and a member that has paused costs no more passes."""

from dataclasses import dataclass

import numpy as np

from jaxlogreg.members import put_members, take_members
from jaxlogreg.runtime.control import may_hold
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import begin, paused_if_done, stop_members
from jaxlogreg.solvers.state import Ending, Observer, State, WarmStart
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.solvers.switching import reason_to_switch, switched
from jaxlogreg.solvers.task import Task


@dataclass(frozen=True)
class Host:
    """The runner whose loop is in Python."""

    compiles = False

    def minimise(self, task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
        """Run rounds, and switch the preconditioner where that is called for, until every member has a status."""
        state = _observed(begin(task, start), observe)
        is_first_pause = True  # under this kind of preconditioner
        while True:
            state = descend(task, state, observe)
            reason = reason_to_switch(task, state, is_first_pause)
            if reason is not None:
                task, start = switched(task, state, reason)
                state = _observed(begin(task, start), observe)
                is_first_pause = True
                continue
            state = review(task, state)
            is_first_pause = False
            if not may_hold(state.verdict.status == RUNNING):
                break
        ending = Ending.of(state, Summary.of(state.preconditioner, in_full=not task.plan.in_sweep))
        return ending if task.plan.in_sweep else ending._replace(preconditioner=state.preconditioner)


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
        state = task.method.step(task, state)
        state = _observed(paused_if_done(task, state), observe, members)


def _observed(state: State, observe: Observer | None, members: np.ndarray | None = None) -> State:
    """Show the state of some `members`, or of all, to any observer. Stop the members that the observer flags."""
    if observe is None:
        return state
    members = np.arange(len(state.gap)) if members is None else members
    return stop_members(state, observe(members, state.point, state.steps))
