"""A sweep's fits, and what follows them: their scores, the choice of a setting, and the `SweepResult`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.data.sharded import Sharded
from jaxlogreg.fitting.finish import device_names, finish
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import from_theta
from jaxlogreg.solvers.results import Results
from jaxlogreg.sweeps.axes import as_columns, first_replicates
from jaxlogreg.sweeps.refit import fit_to_all_the_rows
from jaxlogreg.sweeps.result import LEFT_OUT, SweepResult, row_fingerprints
from jaxlogreg.sweeps.scoring.leave_one_out import Shifts, score_left_out, shifts_of
from jaxlogreg.sweeps.scoring.selection import NEEDS_HELD_OUT, best_setting, needs_held_out, score_members
from jaxlogreg.sweeps.settings import curves_of_settings
from jaxlogreg.sweeps.solving import fit_settings, warn_of_failures
from jaxlogreg.sweeps.study import Study


class Scored(NamedTuple):
    """Every setting's fit to every fold, and the scores of those fits."""

    results: Results
    scores: dict[str, np.ndarray]  # (settings, folds)
    shifts: Shifts | None  # of the logits under leave-one-out, for one of the best settings


def fit_and_score(study: Study) -> Scored:
    """Fit every setting to every fold, and score each fit on the rows that it has held out.

    With `cv=k` each seed has drawn its own folds, so the seeds are then fitted one after another.
    """
    all_results, indices, scores, shifts = [], [], [], None
    for draw, folds in enumerate(study.folds.values()):
        indices.append(np.flatnonzero(study.draws == draw))
        settings = [study.settings[index] for index in indices[-1]]
        shared_data = study.shared_data_for(folds)
        results = fit_settings(shared_data, settings)
        with shared_data.rows.placement.arithmetic():
            if study.loo:
                likeliest_best = study.select if study.select in study.scores.names else "log_loss"
                found, shifts = score_left_out(results, shared_data, settings, study.scores, likeliest_best)
            else:
                rows = study.validation or shared_data.rows
                found = score_members(results, shared_data, settings, folds, rows, study.scores)
        all_results.append(results)
        scores.append(found)
    order = np.argsort(np.concatenate(indices))
    by_name = {name: np.concatenate([each[name] for each in scores])[order] for name in scores[0]}
    return Scored(Results.in_order(all_results, indices), by_name, shifts)


def conclude(study: Study, scored: Scored, rule: str, refit: bool) -> SweepResult:
    """Return the result of a sweep whose fits have been scored: with its best setting, and any refit of that."""
    results, scores, shifts = scored
    shared_data, dataset = study.shared_data, study.dataset
    warn_of_failures(results, study.settings)
    points = [setting.point or {} for setting in study.settings]
    columns = as_columns(points)
    first_seed = first_replicates(columns)

    cannot_choose = not study.holds_out and needs_held_out(columns, study.select)
    curves = curves_of_settings(study.settings, results.history, shared_data.score_names)
    goal = shared_data.request.goal
    steps_to_goal = curves.steps_to(goal) if goal else None
    criteria = scores | {"objective": results.objective, "steps_to_goal": steps_to_goal}
    index = None if cannot_choose else _best_index(study, results.status, criteria, first_seed, rule)
    best = None
    if index is not None and refit:
        setting = study.settings[index]
        outcome = fit_to_all_the_rows(study, setting, results.at(first_seed == index))
        best = finish(outcome, dataset, Uncertainty.of(setting.options, dataset, setting.penalty))
    if shifts is not None and index is not None and shifts.setting != index:  # by a tie, or by the mean over seeds
        with shared_data.rows.placement.arithmetic():
            shifts = shifts_of(index, results, shared_data, study.settings, study.scores)

    held_by = study.folds_of(study.settings[index or 0]).held_by
    if study.loo:
        held_by = np.zeros((1, len(dataset.observations)), np.int8)
    marks = None
    if held_by is not None and not isinstance(shared_data.data, Sharded):
        marks = row_fingerprints(dataset.observations.X, held_by)
    return SweepResult(
        columns,
        *from_theta(results.theta),
        status=results.status,
        steps=results.steps,
        objective=results.objective.astype(float),
        scores=scores,
        select=study.select,
        best_index=index,
        best_setting=None if index is None else points[index],
        best=best,
        classes=dataset.classes.labels,
        feature_names=dataset.encoding.feature_names,
        best_step=results.best_step if shared_data.request.patience else None,
        **curves._asdict(),
        _encoding=dataset.encoding,
        _statistics=_statistics(study, results, cannot_choose),
        _draws=study.draws,
        _steps_to_goal=steps_to_goal,
        _seconds=results.seconds,
        _held_by=_by_given_row(study, held_by, filler=-1),
        _shifts=_by_given_row(study, shifts and shifts.by_row, filler=0),
        _marks=marks,
    )


def _best_index(
    study: Study, status: np.ndarray, criteria: dict[str, Any], first_seed: np.ndarray, rule: str
) -> int | None:
    """Return the index of the best setting, or None with a warning if no setting can be trusted."""
    by_draw = [np.broadcast_to(folds.held_weights, folds.count) for folds in study.folds.values()]
    weights = np.array(by_draw, float)[study.draws]
    index = best_setting(study.settings, first_seed, status, criteria, study.select, weights, rule)
    if index is None and study.select == "steps_to_goal":
        warn("No setting met the goal in all its runs, so none is chosen as best. Ask for less, or run for longer.")
    elif index is None:
        warn(f"No setting has a {study.select} that can be trusted, so none is chosen as best.")
    return index


def _by_given_row(study: Study, by_row: np.ndarray | None, filler: int) -> np.ndarray | None:
    """Return (..., N), without any rows that padded the data, and with `filler` for those that were dropped."""
    kept = study.dataset.kept
    if by_row is None:
        return None
    if kept is None:
        return by_row[..., : len(study.dataset.observations)]
    return np.where(kept, by_row[..., kept.cumsum() - 1], filler)


def _statistics(study: Study, results: Results, cannot_choose: bool) -> tuple[Statistics, ...]:
    """Return what the fits to one fold have in common, for each fold of each draw in turn."""
    shared_data, dataset = study.shared_data, study.dataset
    shared = replace(
        Statistics("", 0, 0, shared_data.rows.intercept, 0, None, None, shared_data.rows.placement.device_kind),
        notes=_notes(study, cannot_choose),
        devices=tuple(map(str, shared_data.devices)) or device_names(shared_data.rows),
        dropped=dataset.dropped,
        offset=dataset.observations.offset is not None,
    )
    statistics = []
    for draw, folds in enumerate(study.folds.values()):
        objective_weights = results.weight[np.argmax(study.draws == draw)]
        by_fold = np.broadcast_arrays(folds.rows, folds.weights, objective_weights, folds.held_weights)
        statistics += [
            replace(shared, rows=int(count), weight=weight, objective_weight=total, held_out_weight=held)
            for count, weight, total, held in np.array(by_fold, float).T.tolist()
        ]
    return tuple(statistics)


def _notes(study: Study, cannot_choose: bool) -> tuple[str, ...]:
    """Return the lines under the printed table, which say what its scores are of."""
    rows = "each fold's held-out" if study.cross_validated else "the validation" if study.validation else "the training"
    notes = [LEFT_OUT if study.loo else f"The scores are of {rows} rows."]
    if study.dataset.classes.factors is not None and study.shared_data.request.score_class_weights:
        notes.append("The scores carry the class weights.")
    if cannot_choose:
        notes.append(NEEDS_HELD_OUT)
    return tuple(notes)
