"""Saving a stage of exact fits in a sweep's checkpoint, and reading it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints.store import Saved, SweepCheckpoint
from jaxlogreg.members import for_each_member
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.state import Observer, WarmStart
from jaxlogreg.solvers.task import Task


class Finished(NamedTuple):
    """What a finished stage leaves behind. Each array has an entry for each member."""

    results: Results
    ends: Point  # the optima, with the loss and gradient of the rows alone; the next stage starts from them
    passes: np.ndarray  # the passes that have led up to each optimum


class SavedStage:
    """The part of a checkpoint that holds one stage, whose members have the given `keys`.

    A finished stage is saved whole. Of an unfinished stage only the parameters are saved, to serve as a start. Without
    a checkpoint nothing is found and nothing is saved.
    """

    def __init__(self, checkpoint: SweepCheckpoint | None, keys: list[str]) -> None:
        self._checkpoint = checkpoint
        self._keys = keys
        self._stored = [checkpoint.saved(key) for key in keys] if checkpoint else []

    @property
    def has_begun(self) -> bool:
        """Whether the checkpoint holds a state, finished or not, for every member."""
        return self._checkpoint is not None and all(self._stored)

    @property
    def has_ended(self) -> bool:
        """Whether the checkpoint holds a finished state for every member."""
        return self.has_begun and all(member and member[0].fields["progress"] == [True] for member in self._stored)

    def finished(self) -> Finished | None:
        """Return the stage if all its members have finished, or else None. They need not have been solved together."""
        if not self.has_ended:
            return None
        members = [_arrays_of_member(*member) for member in self._stored if member]

        # `Results.joined` pads histories of different lengths. It needs an axis of settings, which is dropped again.
        parts = [Results(*(arrays[name][None] for name in Results._fields)) for arrays in members]
        results = Results(*(field[0] for field in Results.joined(parts, axis=1)))

        def joined(name: str) -> np.ndarray:
            return np.concatenate([arrays[name] for arrays in members])

        return Finished(results, Point(results.theta, joined("loss"), joined("gradient")), joined("passes"))

    def resumed(self, start: WarmStart) -> WarmStart:
        """Return the start, with the saved parameters of each member that has any."""
        if not any(self._stored):
            return start
        thetas = np.array(for_each_member(start.theta, len(self._keys)), float)
        for member, stored in enumerate(self._stored):
            if stored:
                thetas[member] = _arrays_of_member(*stored)["theta"]
        return WarmStart(thetas, sample=start.sample)

    @contextmanager
    def observing(self, task: Task) -> Iterator[Observer | None]:
        """Yield an observer that saves the parameters while the stage is solved, or None if none is needed.

        However the block is left, the checkpoint then holds the latest parameters for its next write. A stage that is
        compiled for an accelerator is short, and has no observer.
        """
        checkpoint = self._checkpoint
        if checkpoint is None or task.plan.runner.compiles:
            yield None
            return
        thetas = np.zeros((len(self._keys), *task.problem.theta_shape))
        state = Saved(self._keys, {"theta": thetas}, {"progress": [False]})
        has_stepped = False

        def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
            nonlocal has_stepped
            thetas[members] = point.theta
            # `put` hashes all the keys, so it is not called at each step. `thetas` is updated in place, so after the
            # first `put` a write by another worker has the latest parameters too.
            is_due = checkpoint.is_due()
            if is_due or not has_stepped:
                has_stepped = True
                checkpoint.put(state)
            if is_due:
                checkpoint.write()
            return np.zeros(steps.shape, bool)  # no member is asked to stop

        try:
            yield observe
        finally:
            if has_stepped:
                checkpoint.put(state)

    def finish(self, stage: Finished) -> None:
        """Hand the finished stage to the checkpoint, and write the checkpoint if a write is due."""
        if self._checkpoint is None:
            return
        for_the_next_stage = {"loss": stage.ends.value, "gradient": stage.ends.gradient, "passes": stage.passes}
        state = Saved(self._keys, stage.results._asdict() | for_the_next_stage, {"progress": [True]})
        self._checkpoint.put(state, finished=True)
        if self._checkpoint.is_due():
            self._checkpoint.write()


def _arrays_of_member(state: Saved, index: int) -> dict[str, np.ndarray]:
    """Return one member's part of each array, with a first axis of length 1.

    Checkpoints of format 4 stored an array only once if all the members shared it.
    """
    return {name: array[index : index + 1] if len(array) > 1 else array for name, array in state.arrays.items()}
