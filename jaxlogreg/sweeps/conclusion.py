"""A sweep's fits, and what follows them: the scores, the choice of a setting, and its fit to all the rows."""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.checkpoints.saved_fit import SoFar
from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.fitting.finish import device_names, finish
from jaxlogreg.fitting.outcome import Outcome
from jaxlogreg.fitting.single import fit_placed, history_of
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import from_theta
from jaxlogreg.scores.curves import OBJECTIVE
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.axes import as_columns, first_replicates
from jaxlogreg.sweeps.result import LEFT_OUT, SweepResult, marks_of
from jaxlogreg.sweeps.scoring.leave_one_out import Shifts, score_left_out, shifts_of
from jaxlogreg.sweeps.scoring.selection import NEEDS_HELD_OUT, best_setting, needs_held_out, score_members
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.solving import fit_settings, warn_of_failures
from jaxlogreg.sweeps.study import Study
from jaxlogreg.training.member import Member

_WEIGHTED = "The scores carry the class weights."


class Scored(NamedTuple):
    results: Results
    scores: dict[str, np.ndarray]  # (S, F)
    shifts: Shifts | None  # of leave-one-out
    runs: dict[int, Member]  # that trained on all the rows, by their setting's place


def conclude(study: Study, scored: Scored, rule: str, refit: bool) -> SweepResult:
    """Return the result of a study whose fits have been scored."""
    results, found, shifts, runs = scored
    warn_of_failures(results, study.settings)
    request, dataset, points = (
        study.shared_data.request,
        study.dataset,
        [setting.point or {} for setting in study.settings],
    )
    columns = as_columns(points)
    first = first_replicates(columns)
    cannot_choose, index, best = not study.holds_out and needs_held_out(columns, study.select), None, None
    if not cannot_choose:
        weights = study.folds_of(study.settings[0]).held_weights
        index = best_setting(study.settings, first, results.status, found, study.select, weights, rule)
        if index is None:
            warn(f"No setting has a {study.select} that can be trusted, so none is chosen as best.")
    if index is not None and refit:
        setting, replicates = study.settings[index], Results(*(field[first == index] for field in results))
        outcome = _on_all_the_rows(study, setting, replicates, runs.get(index))
        best = finish(outcome, dataset, Uncertainty.of(setting.options, dataset, setting.penalty))

    if shifts is not None and index is not None and shifts.setting != index:  # by a tie, or by the mean over seeds
        with study.shared_data.rows.placement.arithmetic():
            shifts = shifts_of(index, results, study.shared_data, study.settings, study.scores)
    held_by = study.folds_of(study.settings[index or 0]).held_by
    held_by = np.zeros((1, len(dataset.observations)), np.int8) if study.loo else held_by
    knows_its_rows = held_by is not None and not isinstance(study.shared_data.data, Sharded)
    return SweepResult(
        columns,
        *from_theta(results.theta),
        status=results.status,
        steps=results.steps,
        objective=results.objective.astype(float),
        scores=found,
        select=study.select,
        best_index=index,
        best_setting=None if index is None else points[index],
        best=best,
        classes=dataset.classes.labels,
        feature_names=dataset.encoding.feature_names,
        best_step=results.best_step if request.patience else None,
        **results.curves(study.shared_data.score_names)._asdict(),
        _encoding=dataset.encoding,
        _statistics=_statistics(study, results, cannot_choose),
        _history_every=np.array([int(setting.options.history) or 1 for setting in study.settings]),
        _seconds=results.seconds,
        _held_by=_by_given_row(study, held_by, filler=-1),
        _shifts=_by_given_row(study, shifts and shifts.by_row, filler=0),
        _marks=marks_of(dataset.observations.X, held_by) if knows_its_rows else None,  # type: ignore[arg-type]
    )


def solve_and_score(study: Study) -> Scored:
    """Return every setting's fit to every fold, and its scores."""
    parts, places, scores, shifts, runs = [], [], [], None, dict[int, Member]()
    for folds in study.folds.values():
        shared_data, settings = (
            study.shared_data_for(folds),
            [each for each in study.settings if study.folds_of(each) is folds],
        )
        results, runs = fit_settings(shared_data, settings)
        parts.append(results)
        places.append([setting.place for setting in settings])
        with shared_data.rows.placement.arithmetic():
            if study.loo:
                found, shifts = score_left_out(results, shared_data, settings, study.scores, study.select)
            else:
                found = score_members(
                    results, shared_data, settings, folds, study.validation or shared_data.rows, study.scores
                )
        scores.append(found)
    order = np.argsort(np.concatenate(places))
    by_name = {name: np.concatenate([each[name] for each in scores])[order] for name in scores[0]}
    return Scored(Results.in_order(parts, places), by_name, shifts, runs)


def _on_all_the_rows(study: Study, setting: Setting, members: Results, run: Member | None) -> Outcome:
    """Return the setting's fit to all the rows, given its `members`, and any training `run` on a single split.

    Without `cv` a member has had all the rows, and is returned as it ended unless it is at an optimum.
    """
    shared_data, request = study.shared_data, replace(setting.options, callback=None, goal=None, patience=None)
    held_out = (
        study.shared_data_for(study.folds_of(setting)).held_out([0], shared_data.data) if study.validation else None
    )
    stopped_early = bool(setting.options.patience or (members.status == Status.STOPPED_EARLY).any())
    if not shared_data.splits.are_folds:
        if run:
            return Outcome.trained(run)
        if members.status[0, 0] in (Status.STOPPED_EARLY, Status.MAX_STEPS):
            return _as_it_ended(study, setting._replace(options=request), members, held_out)
    if not shared_data.data.in_memory:  # a stream's passes are expensive, and its member has made this very fit
        request = replace(request, init=from_theta(members.theta[0, 0]))
    if not request.first_order:  # an exact solver's steps on the folds say nothing of those that it needs here
        return fit_placed(shared_data.data, held_out, setting.penalty, request, study.dataset)

    if stopped_early:
        request = replace(request, max_steps=round(members.best_step.mean()))
    checkpoint = shared_data.checkpoint and Checkpoint(
        shared_data.checkpoint.file_of_refit(setting.key, request.most_steps), shared_data.checkpoint.data, study.gather
    )
    with checkpoint or nullcontext():
        outcome = fit_placed(shared_data.data, held_out, setting.penalty, request, study.dataset, checkpoint)
    if not stopped_early:
        return outcome
    status = Status.STOPPED_EARLY if outcome.status == Status.MAX_STEPS else outcome.status
    return replace(outcome, status=status, best_step=outcome.steps if setting.options.patience else None)


def _as_it_ended(study: Study, setting: Setting, members: Results, held_out: HeldOut | None) -> Outcome:
    """Return the outcome of an exact member that stopped short. The solver takes no step, and only describes it."""
    steps, history = int(members.steps[0, 0]), history_of(setting.options, held_out)
    if history:
        entries = members.history[0, 0]
        history.append(entries[~np.isnan(entries[:, OBJECTIVE])])
    so_far, request = SoFar(from_theta(members.theta[0, 0]), steps, history), replace(setting.options, max_steps=steps)
    outcome = fit_placed(study.shared_data.data, held_out, setting.penalty, request, study.dataset, so_far=so_far)
    return replace(outcome, status=Status(members.status[0, 0]))


def _by_given_row(study: Study, by_row: np.ndarray | None, filler: int) -> np.ndarray | None:
    """Return (..., N), without any rows that padded the data, and with `filler` for those that were dropped."""
    if by_row is None or (kept := study.dataset.kept) is None:
        return None if by_row is None else by_row[..., : len(study.dataset.observations)]
    return np.where(kept, by_row[..., kept.cumsum() - 1], filler)


def _statistics(study: Study, results: Results, cannot_choose: bool) -> tuple[Statistics, ...]:
    """Return, for each fold, what its members have in common. The notes are those of the printed table."""
    shared_data, dataset, folds = study.shared_data, study.dataset, study.folds_of(study.settings[0])
    rows = "each fold's held-out" if study.cross_validated else "the validation" if study.validation else "the training"
    weighted = dataset.classes.factors is not None and shared_data.request.score_class_weights
    notes = [LEFT_OUT if study.loo else f"The scores are of {rows} rows."]
    shared = replace(
        Statistics("", 0, 0, shared_data.rows.intercept, 0, None, None, shared_data.rows.placement.device_kind),
        notes=(*notes, *[_WEIGHTED] * weighted, *[NEEDS_HELD_OUT] * cannot_choose),
        devices=tuple(map(str, shared_data.devices)) or device_names(shared_data.rows),
        dropped=dataset.dropped,
        offset=dataset.observations.offset is not None,
    )
    by_fold = np.broadcast_arrays(folds.rows, folds.weights, results.weight[0], folds.held_weights)
    return tuple(
        replace(shared, rows=int(count), weight=weight, objective_weight=total, held_out_weight=held)
        for count, weight, total, held in np.array(by_fold, float).T.tolist()
    )
