"""Training runs in a checkpoint, from which they go on exactly as if they had never stopped."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlogreg.fitting.checkpoint import BatchCheckpoint, Checkpoint, Record
from jaxlogreg.model.migrations import run_of_version_3
from jaxlogreg.solvers.status import Status
from jaxlogreg.training.member import Look, Member

_NUMBERS = ("step", "first_value", "ceiling", "stopped_at", "collinear", "stepping", "evaluating")
_BY_TOLERANCE = (Status.CONVERGED, Status.STALLED, Status.SEPARATED)


class SavedRuns:
    """A `Keeper`. It begins by restoring the members that the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, members: Sequence[Member]) -> None:
        self._checkpoint = checkpoint
        self._alone = not isinstance(checkpoint, BatchCheckpoint)
        for member in members:
            if record := checkpoint.saved(member.key):
                self._restore(member, record)
        checkpoint.expect(len(members) * sum(leaf.nbytes for leaf in jax.tree.leaves(members[0].before_the_start())))
        self._done = {member for member in members if member.finished}

    def is_due(self) -> bool:
        return self._checkpoint.is_due()

    def keep(self, members: Sequence[Member]) -> None:
        for member in members:
            if member.last is not None and member not in self._done:
                self._checkpoint.put(member.key, self._record_of(member), member.finished)
        self._done.update(member for member in members if member.finished)

    def write(self) -> None:
        self._checkpoint.write()

    def _record_of(self, member: Member) -> Record:
        assert member.last is not None
        fields: dict[str, Any] = {name: np.asarray(getattr(member, name)).item() for name in _NUMBERS}
        fields["verdict"] = None if member.verdict is None else member.verdict.name
        fields["progress"] = [member.verdict is not None, member.step, member.last.step]
        arrays = {} if member.history is None else {"history": member.history.table}
        for name, look in {"last": member.last, "best": member.best}.items():
            if look:
                fields[name], arrays[name] = look[:-1], look.theta
        for place, leaf in enumerate(jax.tree.leaves(member.run) if member.verdict is None or self._alone else ()):
            arrays[f"run{place:06}"] = leaf.astype(np.float32) if leaf.dtype.kind == "V" else leaf  # V is bfloat16's
        return Record(arrays, fields)

    def _restore(self, member: Member, record: Record) -> None:
        arrays, fields = record
        like, structure = jax.tree.flatten(member.before_the_start())
        if "version 3" in fields:
            arrays, fields = run_of_version_3(
                arrays, fields, like, member.null_value, float(member.recipe.divisor), member.share_of_rows
            )
        for name in _NUMBERS:
            setattr(member, name, fields[name])
        member.verdict = fields["verdict"] and Status[fields["verdict"]]
        member.last, member.best = (
            Look._make([*fields[name], arrays[name]]) if name in fields else None for name in ("last", "best")
        )
        assert member.last is not None
        if member.history:
            member.history.append(arrays["history"])
        if (
            reached := max(member.step, member.last.step) if member.verdict is None else member.stopped_at
        ) > member.options.most_steps:
            self._checkpoint.refuse(f"is at step {reached:,}, which is beyond max_steps or epochs")
        if self._alone and member.verdict in _BY_TOLERANCE and member.step == member.last.step > 0:
            # `tol` may have changed, so that look is taken again.
            member.verdict, member.last = None, member.last._replace(step=member.last.step - 1)
        if not member.finished:
            stored = [arrays[name] for name in sorted(arrays) if name.startswith("run")]
            if list(map(np.shape, stored)) != list(map(np.shape, like)):
                self._checkpoint.refuse("differs in its solver")
            member.run = jax.tree.unflatten(
                structure, [leaf.astype(own.dtype) for leaf, own in zip(stored, like, strict=True)]
            )
