"""The histories of exact fits, which are recorded from outside the solver as it goes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.fitting.outcome import as_params
from jaxlogreg.members import for_each_member, take_members
from jaxlogreg.objective.problem import Point
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.scores.curves import History
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.task import Task


class Recorder:
    """An `Observer`, which continues the histories that it is given.

    Its clock starts when it is made, and stands still while it scores and calls back.
    """

    def __init__(self, task: Task, histories: Sequence[History], held_out: HeldOut | None) -> None:
        self._task, self._histories = task, histories
        self._held_out = held_out and (
            replace(held_out, rows=held_out.rows.centred(task.centre)) if task.centre.any() else held_out
        )
        self._passes, self._seconds = np.array([history.cost_beyond_steps() for history in histories]).T
        self._ended = np.zeros((len(histories), 1, 1), bool)  # and stays so, if the solver begins again for the others
        self._clock = running_seconds()

    def charge(self, passes: Array) -> None:
        """Add what each member's warm start has cost."""
        self._passes = self._passes + np.ravel(passes)

    def __call__(self, members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
        self._seconds[members] += max(running_seconds() - self._clock, 0) / len(members)
        due = [place for place, member in enumerate(members) if self._histories[member].is_due(steps[place].item())]
        if due:
            theta, value = take_members((point.theta, point.value), due)
            objective = value / take_members(self._task.divisor, members[due])
            columns = [self._passes[members[due]] + steps[due].ravel(), self._seconds[members[due]], objective.ravel()]
            if self._held_out:
                scores = self._held_out.scores.on(take_members(self._held_out.rows, members[due]), theta)
                columns.append(for_each_member(scores, len(due))[:, 0])
            for place, entry in zip(due, np.column_stack(columns), strict=True):
                self._ended[members[place]] = self._record(members[place], entry, point.theta[place])
        self._clock = running_seconds()
        return self._ended[members]

    def _record(self, member: int, entry: np.ndarray, theta: np.ndarray) -> bool:
        """Return whether the entry ends the fit."""
        end = self._histories[member].record(
            entry[None], lambda _: as_params(take_members(self._task, [member]), theta[None])
        )
        return end is not None
