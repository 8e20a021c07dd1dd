"""A single fit's checkpoint: opening it, and for an exact fit to a stream, all that it holds."""

import math
from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import Fields, by_key, run_key
from jaxlogreg.checkpoints.store import Checkpoint, Saved
from jaxlogreg.objective.params import Params, joined, split
from jaxlogreg.scores.curves import History
from jaxlogreg.training.member import Member


class SoFar(NamedTuple):
    """Where an exact fit stands."""

    params: Params | None  # None before its start
    steps: int
    history: History | None


class SavedFit:
    """An exact fit goes on from its parameters, and continues its steps and its history. Its solver starts afresh."""

    def __init__(self, checkpoint: Checkpoint, record: Fields) -> None:
        self._checkpoint, self._key = checkpoint, open_for_one_fit(checkpoint, record, None)

    def resumed(self, fresh: SoFar, max_steps: int | None) -> SoFar:
        """Return where the saved fit stood, or `fresh` if there is none."""
        if (saved := self._checkpoint.saved(self._key)) is None:
            return fresh
        _, arrays, fields = saved[0]
        steps = fields.get("steps", 0)  # earlier formats kept only the parameters
        if max_steps is not None and steps > max_steps:
            self._checkpoint.refuse(f"is at step {steps:,}, which is beyond max_steps")
        if fresh.history and steps:  # an entry at this very step is made again, since it may stop the fit
            fresh.history.append(arrays["history"][: math.ceil(steps / fresh.history.every)])
        return SoFar(split(arrays["theta"]), steps, fresh.history)

    def save(self, params: Params, steps: int, history: History | None) -> None:
        """Write the checkpoint now. A stream's pass costs far more than a write."""
        arrays: dict[str, np.ndarray] = {"theta": joined(params)} | ({"history": history.table} if history else {})
        self._checkpoint.put(Saved([self._key], arrays, {"steps": steps, "progress": []}))
        self._checkpoint.write()


def open_for_one_fit(checkpoint: Checkpoint, record: Fields, member: Member | None) -> str:
    """Open the checkpoint for a training run, or with no `member` for an exact fit. Return the fit's key."""
    settings = by_key([record])
    key = run_key(next(iter(settings)), 0)
    for file in checkpoint.open_for(settings):
        earlier.restore_fit(checkpoint, file, key, member)
    return key
