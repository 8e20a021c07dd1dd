"""A batch of training runs."""

from collections.abc import Sequence

import numpy as np

from jaxlogreg.checkpoints.saved_runs import SavedRuns
from jaxlogreg.inference.covariance import log_evidence
from jaxlogreg.inputs.strengths import standardised
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.members import take_members
from jaxlogreg.solvers.preconditioners.hessian import exact_hessian
from jaxlogreg.solvers.results import Results, stacked_histories
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData, in_chunks
from jaxlogreg.training.loop import train
from jaxlogreg.training.member import Member, Result, new_member
from jaxlogreg.training.training_set import TrainingSet


def train_all(shared_data: SharedData, settings: list[Setting], progress: ProgressBar) -> tuple[Results, list[Member]]:
    """Return the results of every setting on every split, and the members of the last splits, setting by setting."""
    parts = []
    for splits in in_chunks(range(shared_data.splits.count), shared_data.most_splits):
        members = members_of(shared_data, settings, splits)
        keeper = SavedRuns(shared_data.checkpoint, members) if shared_data.checkpoint else None
        with progress.part(len(members)):
            train(members, keeper, shared_data.devices, shared_data.request.max_members)
        by_member = _results(members, len(shared_data.score_names), shared_data.evidence)
        parts.append(Results(*(field.reshape(len(settings), len(splits), *field.shape[1:]) for field in by_member)))
    return Results.joined(parts, axis=1), members


def training_set_of(shared_data: SharedData, splits: Sequence[int]) -> tuple[TrainingSet, np.ndarray | None]:
    """Return the rows of some consecutive splits, and under `standardize` the spread of their columns."""
    data, totals, spread = shared_data.split(shared_data.data, splits)
    return TrainingSet(
        data, shared_data.n_classes, totals, shared_data.held_out(splits, data), shared_data.traced
    ), spread


def members_of(shared_data: SharedData, settings: list[Setting], splits: Sequence[int]) -> list[Member]:
    """Return a new run of each setting on each of some consecutive splits."""
    (training, spread), members = training_set_of(shared_data, splits), []
    for setting in settings:
        for place, split in enumerate(splits):
            penalty = (
                setting.penalty if spread is None else standardised(setting.penalty, take_members(spread, [place]))
            )
            member = new_member(
                training, setting.options, training.recipe(setting.options, penalty, place), shared_data.init, place
            )
            member.history, member.key = setting.history(shared_data.score_names, split), setting.run_key(split)
            members.append(member)
    return members


def _log_evidence(member: Member, end: Result) -> float:
    if end.status != Status.CONVERGED:
        return np.nan
    task, ending = member.judged(member.as_reported(end.look.theta), end.steps)
    return log_evidence(task.problem, ending.point, exact_hessian(task.problem, ending.point.theta)).item()


def _results(members: list[Member], n_scores: int, evidence: bool) -> Results:
    ends = [member.result() for member in members]
    looks, statuses, steps = zip(*ends, strict=True)
    training, places = members[0].training, [member.place for member in members]
    class_weights = np.broadcast_to(
        take_members(training.totals.class_weights, places)[..., 0], (len(members), training.n_classes)
    )
    has_no_optimum = [training.data.intercept and not member.options.label_smoothing for member in members]
    return Results(
        theta=np.stack([member.as_reported(look.theta) for member, look in zip(members, looks, strict=True)]),
        history=stacked_histories([member.history for member in members], n_scores),
        lacking=(class_weights == 0) & np.array(has_no_optimum)[:, None],
        status=np.array(statuses, np.int32),
        steps=np.array(steps, np.int32),
        best_step=np.array([look.step for look in looks], np.int32),
        objective=np.array([look.value for look in looks]),
        weight=class_weights.sum(1) / [member.recipe.divisor for member in members],
        collinear=np.array([member.collinear for member in members]),
        blown_up=np.array([member.verdict == Status.DIVERGED for member in members]),
        log_evidence=np.array(
            [_log_evidence(*pair) if evidence else np.nan for pair in zip(members, ends, strict=True)]
        ),
        seconds=np.array([member.stepping + member.evaluating for member in members]),
    )
