"""Training runs in a checkpoint, from which they go on exactly as if they had never stopped."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxlogreg.checkpoints.identity import Fields
from jaxlogreg.checkpoints.store import Checkpoint, Saved, SweepCheckpoint
from jaxlogreg.model.migrations import run_of_version_3
from jaxlogreg.objective.params import from_theta
from jaxlogreg.solvers.convergence.gap_estimate import Reviewed
from jaxlogreg.solvers.state import Verdict
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.training.config import RunState
from jaxlogreg.training.convergence import ConvergenceCheck
from jaxlogreg.training.observe import as_reported
from jaxlogreg.training.progress import Evaluation, Progress
from jaxlogreg.training.rules.counting import UNKNOWN_EVALUATIONS
from jaxlogreg.training.saving import SavedRun
from jaxlogreg.training.training_set import Run, TrainingSet

Arrays = dict[str, np.ndarray]
_BY_TOLERANCE = (Status.CONVERGED, Status.STALLED, Status.SEPARATED)


class SavedRuns:
    """The `RunCheckpoint` of some runs on one training set."""

    def __init__(self, checkpoint: Checkpoint, training: TrainingSet, runs: Sequence[Run]) -> None:
        self._checkpoint, self._training = checkpoint, training
        checkpoint.expect(len(runs) * sum(leaf.nbytes for leaf in jax.tree.leaves(self._placeholder(runs[0]))))

    def is_due(self) -> bool:
        return self._checkpoint.is_due()

    def write(self) -> None:
        self._checkpoint.write()

    def put(self, run: Run, saved: SavedRun) -> None:
        """Hold the run for the next write. A sweep drops the optimiser's state of a run that has stopped early."""
        if isinstance(self._checkpoint, SweepCheckpoint) and _has_stopped_early(saved.progress):
            saved = saved._replace(state=None)
        self._checkpoint.put(Saved([run.key], _arrays_of(saved), _fields_of(saved)), finished=not saved.is_running)

    def load(self, run: Run) -> SavedRun | None:
        """Return the run as this call should go on with it, or None if it must begin at step 0."""
        if (stored := self._checkpoint.saved(run.key)) is None:
            return None
        saved = self._read(run, stored[0])
        progress = saved.progress
        reached = progress.stopped_at if _has_stopped_early(progress) else max(saved.step, progress.last.step)
        if reached > run.options.most_steps:
            self._checkpoint.refuse(f"is at step {reached:,}, which is beyond max_steps or epochs")

        can_go_on = saved.state is not None and saved.step == progress.last.step
        if saved.stopped_by_callback and not self._callback_stops_it_again(run, saved):
            if not can_go_on:
                return None
            progress = progress._replace(status=np.int32(RUNNING))
        has_a_new_end = progress.status == Status.MAX_STEPS and progress.last.step < run.options.most_steps
        if can_go_on and progress.last.step > 0 and (has_a_new_end or progress.status in _BY_TOLERANCE):
            # This call may have more steps or another `tol`. So the last evaluation is made again, and the run then
            # stops where an unbroken one would. Only evaluations after `last.step` count.
            last = progress.last._replace(step=progress.last.step - 1)
            progress = progress._replace(status=np.int32(RUNNING), last=last)
        if not _has_stopped_early(progress):
            status = Status.MAX_STEPS if progress.last.step >= run.options.most_steps else RUNNING
            progress = progress._replace(status=np.int32(status), stopped_at=progress.last.step)
        return saved._replace(progress=progress)

    def _read(self, run: Run, stored: Saved) -> SavedRun:
        """Return the run exactly as it was stored."""
        _, arrays, fields = stored
        if "version 3" in fields:
            like = jax.tree.leaves(self._placeholder(run)._replace(evaluations=None))
            divisor = float(run.config.divisor)
            null_objective = self._training.null_losses()[run.variant_index] / divisor
            share = run.options.passes_in_a_step(self._training.n_rows)
            arrays, fields = run_of_version_3(arrays, fields, like, null_objective, divisor, share)

        def evaluation(name: str) -> Evaluation:
            step, objective, held_out_loss = fields[name]
            theta = arrays[name].astype(self._training.data.placement.dtype)
            return Evaluation(np.int32(step), np.float64(objective), np.float64(held_out_loss), theta)

        status = (
            Status[fields["verdict"]] if fields["verdict"] else Status.MAX_STEPS if fields.get("ended") else RUNNING
        )
        progress = Progress(
            last=evaluation("last"),
            best=evaluation("best" if "best" in fields else "last") if run.options.patience else None,
            status=np.int32(status),
            stopped_at=np.int32(fields["stopped_at"]),
            first_objective=np.float64(fields["first_value"]),
            ceiling=np.float64(fields["ceiling"]),
        )
        reviewed = None
        if "reviewed" in arrays:
            reviewed = Reviewed(arrays["reviewed"], Verdict(*(arrays[f"review {name}"] for name in Verdict._fields)))
        return SavedRun(
            step=fields["step"],
            state=self._state_in(arrays, run),
            progress=progress,
            check=ConvergenceCheck(reviewed, fields["collinear"]),
            entries=arrays.get("history"),
            stopped_by_callback=fields.get("by_callback", False),
            stepping_seconds=fields["stepping"],
            evaluating_seconds=fields["evaluating"],
        )

    def _state_in(self, arrays: Arrays, run: Run) -> RunState | None:
        """Return the stored parameters and optimiser's state, if there are any."""
        stored = [arrays[name] for name in sorted(arrays) if name.startswith("run")]
        if not stored:
            return None
        like, structure = jax.tree.flatten(self._placeholder(run)._replace(evaluations=None))
        if list(map(np.shape, stored)) != list(map(np.shape, like)):
            self._checkpoint.refuse_for(["solver"])
        leaves = [leaf.astype(own.dtype) for leaf, own in zip(stored, like, strict=True)]
        state: RunState = jax.tree.unflatten(structure, leaves)
        if run.config.counts_evaluations:  # which earlier formats did not
            return state._replace(evaluations=arrays.get("evaluations", UNKNOWN_EVALUATIONS))
        return state

    def _placeholder(self, run: Run) -> RunState:
        return run.config.placeholder_state(np.asarray(self._training.first_theta(run.config.penalty)))

    def _callback_stops_it_again(self, run: Run, saved: SavedRun) -> bool:
        """Return whether this call's callback stops the run at the entry at which an earlier one did."""
        history, last = run.options.new_history(self._training.score_names, [run.label]), saved.progress.last
        assert history is not None and saved.entries is not None
        theta = as_reported(last.theta, run.config.penalty, self._training.data.placement.dtype)
        return history.call_back(0, int(last.step), saved.entries[-1], from_theta(theta))


def _has_stopped_early(progress: Progress) -> bool:
    """Return whether anything but the number of its steps has stopped a run."""
    return progress.status not in (RUNNING, Status.MAX_STEPS)


def _fields_of(saved: SavedRun) -> Fields:
    """Return the numbers of a run, under their stored names. Only a run that has stopped early has a verdict."""
    progress = saved.progress
    has_a_verdict = _has_stopped_early(progress)
    by_callback = bool(saved.stopped_by_callback and progress.status == Status.STOPPED_EARLY)
    fields: Fields = {
        "step": saved.step,
        "first_value": float(progress.first_objective),
        "ceiling": float(progress.ceiling),
        "stopped_at": int(progress.stopped_at),
        "collinear": saved.check.collinear,
        "stepping": float(saved.stepping_seconds),
        "evaluating": float(saved.evaluating_seconds),
        "verdict": Status(int(progress.status)).name if has_a_verdict else None,
        "by_callback": by_callback,
        "ended": not saved.is_running,
        "progress": [has_a_verdict and not by_callback, saved.step, int(progress.last.step)],
    }
    for name, found in _evaluations_of(progress).items():
        fields[name] = [int(found.step), float(found.objective), float(found.held_out_loss)]
    return fields


def _arrays_of(saved: SavedRun) -> Arrays:
    """Return the arrays of a run, under their stored names."""
    arrays = {name: found.theta for name, found in _evaluations_of(saved.progress).items()}
    if saved.entries is not None:
        arrays["history"] = saved.entries
    if reviewed := saved.check.reviewed:
        arrays["reviewed"] = reviewed.theta
        arrays |= {f"review {name}": part for name, part in reviewed.verdict._asdict().items()}
    if saved.state and saved.state.evaluations is not None:
        arrays["evaluations"] = saved.state.evaluations
    for index, leaf in enumerate(jax.tree.leaves(saved.state and saved.state._replace(evaluations=None))):
        arrays[f"run{index:06}"] = leaf.astype(np.float32) if leaf.dtype.kind == "V" else leaf  # V is bfloat16's
    return arrays


def _evaluations_of(progress: Progress) -> dict[str, Evaluation]:
    return {"last": progress.last} | ({} if progress.best is None else {"best": progress.best})
