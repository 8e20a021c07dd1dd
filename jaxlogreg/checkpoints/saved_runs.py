"""Training runs in a checkpoint, from which they go on exactly as if they had never stopped."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlogreg.checkpoints.store import Checkpoint, Saved, SweepCheckpoint
from jaxlogreg.model.migrations import run_of_version_3
from jaxlogreg.solvers.convergence.gap_estimate import Reviewed
from jaxlogreg.solvers.state import Verdict
from jaxlogreg.solvers.status import Status
from jaxlogreg.training.member import Look, Member

_NUMBERS = ("step", "first_value", "ceiling", "stopped_at", "collinear", "stepping", "evaluating")
_BY_TOLERANCE = (Status.CONVERGED, Status.STALLED, Status.SEPARATED)


class SavedRuns:
    """The training loop's checkpoint. It begins by restoring the members that the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, members: Sequence[Member]) -> None:
        self._checkpoint = checkpoint
        self._alone = not isinstance(checkpoint, SweepCheckpoint)
        for member in members:
            if saved := checkpoint.saved(member.key):
                self._restore(member, saved[0])
        checkpoint.expect(len(members) * sum(leaf.nbytes for leaf in jax.tree.leaves(members[0].before_the_start())))
        self._done = {member for member in members if member.finished}

    def is_due(self) -> bool:
        return self._checkpoint.is_due()

    def keep(self, members: Sequence[Member]) -> None:
        for member in members:
            if member.last is not None and member not in self._done:
                self._checkpoint.put(self._state_of(member), member.finished)
        self._done.update(member for member in members if member.finished)

    def write(self) -> None:
        self._checkpoint.write()

    def _state_of(self, member: Member) -> Saved:
        assert member.last is not None
        by_callback = member.verdict == Status.STOPPED_EARLY and bool(member.history and member.history.called_off)
        fields: dict[str, Any] = {name: np.asarray(getattr(member, name)).item() for name in _NUMBERS}
        fields["verdict"] = None if member.verdict is None else member.verdict.name
        fields["by_callback"], fields["ended"] = by_callback, member.finished
        fields["progress"] = [member.verdict is not None and not by_callback, member.step, member.last.step]
        arrays = {} if member.history is None else {"history": member.history.table}
        for name, look in {"last": member.last, "best": member.best}.items():
            if look:
                fields[name], arrays[name] = look[:-1], look.theta
        if member.reviewed:
            arrays["reviewed"] = member.reviewed.theta
            arrays |= {f"review {name}": part for name, part in member.reviewed.verdict._asdict().items()}
        for place, leaf in enumerate(jax.tree.leaves(member.run) if member.verdict is None or self._alone else ()):
            arrays[f"run{place:06}"] = leaf.astype(np.float32) if leaf.dtype.kind == "V" else leaf  # V is bfloat16's
        return Saved([member.key], arrays, fields)

    def _restore(self, member: Member, saved: Saved) -> None:
        """Put a member where the saved run was. A run that had stopped is opened again in these cases.

        - A callback stopped it, and this call's callback does not. Without its optimiser's state, it begins again.
        - It met its tolerance, or took its last step, and this call may have another `tol` or more steps. Its last
          evaluation is then made again, so that it stops where an unbroken run would.
        """
        _, arrays, fields = saved
        like, structure = jax.tree.flatten(member.before_the_start())
        if "version 3" in fields:
            arrays, fields = run_of_version_3(
                arrays, fields, like, member.null_value, float(member.recipe.divisor), member.share_of_rows
            )
        verdict = fields["verdict"] and Status[fields["verdict"]]
        last = Look._make([*fields["last"], arrays["last"]])
        reached = max(fields["step"], last.step) if verdict is None else fields["stopped_at"]
        if reached > member.options.most_steps:
            self._checkpoint.refuse(f"is at step {reached:,}, which is beyond max_steps or epochs")
        stored = [arrays[name] for name in sorted(arrays) if name.startswith("run")]
        can_go_on = bool(stored) and fields["step"] == last.step

        if fields.get("by_callback") and not _stops_again(member, arrays["history"], last):
            if not can_go_on:
                return
            verdict = None
        has_a_new_end = verdict is None and fields.get("ended") and last.step < member.options.most_steps
        if can_go_on and last.step > 0 and (verdict in _BY_TOLERANCE or has_a_new_end):
            verdict, last = None, last._replace(step=last.step - 1)  # a member is shown only later steps than its last

        for name in _NUMBERS:
            setattr(member, name, fields[name])
        member.verdict, member.last = verdict, last
        member.best = Look._make([*fields["best"], arrays["best"]]) if "best" in fields else None
        if "reviewed" in arrays:
            review = Verdict(*(arrays[f"review {name}"] for name in Verdict._fields))
            member.reviewed = Reviewed(arrays["reviewed"], review)
        if member.history:
            member.history.append(arrays["history"])
        if not member.finished:
            if list(map(np.shape, stored)) != list(map(np.shape, like)):
                self._checkpoint.refuse_for(["solver"])
            leaves = [leaf.astype(own.dtype) for leaf, own in zip(stored, like, strict=True)]
            member.run = jax.tree.unflatten(structure, leaves)


def _stops_again(member: Member, entries: np.ndarray, last: Look) -> bool:
    assert member.history is not None
    return member.history.call_back(last.step, entries[-1], member.params(last.theta))
