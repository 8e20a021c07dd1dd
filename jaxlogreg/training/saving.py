"""What training asks of a checkpoint, and when it saves. `checkpoints/saved_runs.py` has the stored format."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.training.config import RunState
from jaxlogreg.training.convergence import ConvergenceCheck
from jaxlogreg.training.group import Group
from jaxlogreg.training.progress import Progress
from jaxlogreg.training.training_set import Run


class SavedRun(NamedTuple):
    """All that one run needs to go on exactly as if it had never been interrupted."""

    step: int  # at which `state` is
    state: RunState | None  # None for a run that has stopped for good
    progress: Progress  # of this run alone, with no leading axis
    check: ConvergenceCheck
    entries: np.ndarray | None  # of its history
    stopped_by_callback: bool
    stepping_seconds: float
    evaluating_seconds: float

    @property
    def is_running(self) -> bool:
        return bool(self.progress.status == RUNNING)


class RunCheckpoint(Protocol):
    """A checkpoint of training runs."""

    def load(self, run: Run) -> SavedRun | None:
        """Return the run as it was saved, or None if it must begin at step 0."""

    def put(self, run: Run, saved: SavedRun) -> None:
        """Hold the run for the next write."""

    def is_due(self) -> bool:
        """Return whether it is time to write."""

    def write(self) -> None:
        """Write all the runs that are held."""


class Saver:
    """Puts the groups that are being trained, on any thread, into a checkpoint. With no checkpoint it does nothing."""

    def __init__(self, checkpoint: RunCheckpoint | None, stopped_runs: set[str]) -> None:
        """`stopped_runs` are the keys of the runs whose end the checkpoint already holds."""
        self._checkpoint = checkpoint
        self._groups: list[Group] = []
        self._stopped_runs = stopped_runs
        self._lock = threading.Lock()

    @contextmanager
    def following(self, groups: Sequence[Group]) -> Iterator[None]:
        """Include some groups in each write, and put them once more on the way out, even after an exception."""
        with self._lock:
            self._groups.extend(groups)
        try:
            yield
        finally:
            with self._lock:
                for group in groups:
                    self._groups.remove(group)
                    self._put(group)

    def save_if_due(self) -> None:
        """Write every group's last committed state, if it is time to."""
        with self._lock:
            if self._checkpoint and self._checkpoint.is_due():
                for group in self._groups:
                    self._put(group)
                self._checkpoint.write()

    def _put(self, group: Group) -> None:
        if self._checkpoint is None:
            return
        states, observed = group.committed
        state_of_run = states.on_the_host()
        history = group.history
        for index, run in enumerate(group.runs):
            if run.key in self._stopped_runs:
                continue
            progress = jax.tree.map(lambda array: array[index], observed.progress)  # noqa: B023
            saved = SavedRun(
                states.step,
                state_of_run.get(index),
                progress,
                observed.checks[index],
                # The history may already have the entries of a segment that was not committed.
                history.entries_of(index)[: history.steps.count_through(progress.last.step)] if history else None,
                bool(history and history.stopped_by_callback[index]),
                group.stepping_seconds[index],
                group.evaluating_seconds[index],
            )
            self._checkpoint.put(run, saved)
            if not saved.is_running:
                self._stopped_runs.add(run.key)
