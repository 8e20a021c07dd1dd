"""A single fit's checkpoint: opening it, and for an exact fit to a stream, all that it holds."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import Fields, by_key, run_key
from jaxlogreg.checkpoints.store import Checkpoint, Saved
from jaxlogreg.objective.params import Params, joined, split
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.training_set import Run, TrainingSet


class SoFar(NamedTuple):
    """Where an exact fit stands."""

    params: Params | None  # None before its start
    steps: int
    entries: np.ndarray | None = None  # of its history


class SavedFit:
    """An exact fit goes on from its parameters, and continues its steps and its history. Its solver starts afresh."""

    def __init__(self, checkpoint: Checkpoint, record: Fields) -> None:
        self._checkpoint, self._key = checkpoint, open_for_one_fit(checkpoint, record, None)

    def resumed(self, options: RunOptions) -> SoFar | None:
        """Return where the saved fit stood, or None if none has been saved."""
        if (saved := self._checkpoint.saved(self._key)) is None:
            return None
        _, arrays, fields = saved[0]
        steps, entries = fields.get("steps", 0), None  # earlier formats kept only the parameters
        if options.max_steps is not None and steps > options.max_steps:
            self._checkpoint.refuse(f"is at step {steps:,}, which is beyond max_steps")
        if options.history and steps:  # an entry at this very step is made again, since it may stop the fit
            entries = arrays["history"][: options.entry_steps.count_through(steps - 1)]
        return SoFar(split(arrays["theta"]), steps, entries)

    def save(self, so_far: SoFar) -> None:
        """Write the checkpoint now. A stream's pass costs far more than a write."""
        assert so_far.params is not None
        arrays = {"theta": joined(so_far.params)} | ({} if so_far.entries is None else {"history": so_far.entries})
        self._checkpoint.put(Saved([self._key], arrays, {"steps": so_far.steps, "progress": []}))
        self._checkpoint.write()


def open_for_one_fit(checkpoint: Checkpoint, record: Fields, trained: tuple[TrainingSet, Run] | None) -> str:
    """Open the checkpoint for a training run, or given None for an exact fit. Return the fit's key."""
    settings = by_key([record])
    key = run_key(next(iter(settings)), 0)
    for file in checkpoint.open_for(settings):
        earlier.restore_fit(checkpoint, file, key, trained)
    return key
