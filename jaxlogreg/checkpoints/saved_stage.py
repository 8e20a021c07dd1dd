"""A stage of exact fits in a batch's checkpoint, if it has one."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints.store import Saved, SweepCheckpoint
from jaxlogreg.members import for_each_member
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.state import Observer, WarmStart
from jaxlogreg.solvers.task import Task


class Finished(NamedTuple):
    """What a stage has left. Each array has an entry for each member."""

    results: Results
    ends: Point  # with the loss of the rows alone, from which the next stage starts
    passes: np.ndarray  # that have led up to them


class SavedStage:
    """A finished stage is kept whole. Of a running one only the parameters are, which are a start."""

    def __init__(self, checkpoint: SweepCheckpoint | None, runs: list[str]) -> None:
        self._checkpoint, self._runs = checkpoint, runs
        self._stored = [checkpoint.saved(run) for run in runs] if checkpoint else [None]

    @property
    def has_begun(self) -> bool:
        return all(self._stored)

    def finished(self) -> Finished | None:
        """Return the stage, if each of its members has finished. They need not have been solved together."""
        if not all(stored and stored[0].fields["progress"] == [True] for stored in self._stored):
            return None
        members = list(map(_own_arrays, filter(None, self._stored)))
        parts = [Results(*(arrays[name][None] for name in Results._fields)) for arrays in members]
        results = Results(*(field[0] for field in Results.joined(parts, axis=1)))
        loss, gradient, passes = (
            np.concatenate([arrays[name] for arrays in members]) for name in ("loss", "gradient", "passes")
        )
        return Finished(results, Point(results.theta, loss, gradient), passes)

    def resumed(self, start: WarmStart) -> WarmStart:
        """Return the start, with the saved parameters of each member that has any."""
        if not any(self._stored):
            return start
        thetas = np.array(for_each_member(start.theta, len(self._runs)), float)
        for member, stored in enumerate(self._stored):
            if stored:
                thetas[member] = _own_arrays(stored)["theta"]
        return WarmStart(thetas, sample=start.sample)

    def observer(self, task: Task) -> Observer | None:
        """Return an observer that saves the parameters. A stage on an accelerator is short, and has none."""
        if self._checkpoint is None or task.plan.runner.compiles:
            return None
        checkpoint, thetas = self._checkpoint, np.zeros((len(self._runs), *task.problem.theta_shape))

        def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
            thetas[members] = point.theta
            checkpoint.put(Saved(self._runs, {"theta": thetas}, {"progress": [False]}))
            if checkpoint.is_due():
                checkpoint.write()
            return np.zeros(steps.shape, bool)

        return observe

    def finish(self, stage: Finished) -> None:
        if self._checkpoint:
            beside = {"loss": stage.ends.value, "gradient": stage.ends.gradient, "passes": stage.passes}
            state = Saved(self._runs, stage.results._asdict() | beside, {"progress": [True]})
            self._checkpoint.put(state, finished=True)
            if self._checkpoint.is_due():
                self._checkpoint.write()


def _own_arrays(stored: tuple[Saved, int]) -> dict[str, np.ndarray]:
    """Return one member's part of each array, with a first axis of length 1. Format 4 kept shared parts once."""
    state, row = stored
    return {name: array[row : row + 1] if len(array) > 1 else array for name, array in state.arrays.items()}
