"""The histories of exact fits, which are recorded from outside the solver as it goes."""

from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.fitting.outcome import as_params, reported
from jaxlogreg.members import for_each_member, take_members
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.scores.curves import History
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.records import Records


class Recorder:
    """An `Observer` that continues a history, which has a fit for each member of the task.

    Its clock starts when it is made, and stands still while it scores and calls back.
    """

    def __init__(self, task: Task, history: History, held_out: HeldOut | None, records: Records | None) -> None:
        self._task, self._history, self._held_out, self._records = task, history, held_out, records
        if held_out and task.centre.any():
            self._held_out = replace(held_out, rows=held_out.rows.centred(task.centre))
        self._passes, self._seconds = history.costs_beyond_steps()
        self._stopped = np.zeros((len(self._passes), 1, 1), bool)  # and stays so, if the solver goes on for the others
        self._clock = running_seconds()

    def add_passes(self, passes: Array) -> None:
        """Count the passes that each member's warm start has cost."""
        self._passes = self._passes + np.ravel(passes)

    def __call__(self, members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        """Add the entries that are due. Return whether the goal or the callback has stopped each of the `members`."""
        self._seconds[members] += max(running_seconds() - self._clock, 0) / len(members)
        due = np.flatnonzero(self._history.is_due(members, steps.ravel()))
        if due.size:
            self._record(members[due], take_members(point, due), steps.ravel()[due])
        self._clock = running_seconds()
        return self._stopped[members]

    def _record(self, members: np.ndarray, point: Point, steps: np.ndarray) -> None:
        objective = point.value / take_members(self._task.divisor, members)
        columns = [self._passes[members] + steps, self._seconds[members], objective.ravel()]
        if self._held_out:
            scores = self._held_out.scores.on(take_members(self._held_out.rows, members), point.theta)
            columns.append(for_each_member(scores, len(members))[:, 0])
        if self._records:
            centre, penalty = take_members((self._task.centre, self._task.problem.penalty), members)
            columns.append(self._records.at(reported(point.theta, centre, penalty), usual_count=len(self._passes)))
        entries = np.column_stack(columns)

        def params_at(index: int) -> Params:
            return as_params(take_members(self._task, [members[index]]), point.theta[index][None])

        asked_to_stop = self._history.record(members, steps, entries, params_at)
        self._stopped[members, 0, 0] = asked_to_stop | self._history.meets_goal(entries)
