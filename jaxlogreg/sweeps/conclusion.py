"""A sweep's fits, and what follows them: their scores, the choice of a setting, and the `SweepResult`."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.sharded import Sharded
from jaxlogreg.fitting.finish import finish
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.params import from_theta
from jaxlogreg.solvers.results import Results
from jaxlogreg.sweeps.axes import as_columns, first_replicates
from jaxlogreg.sweeps.member_models import shared_statistics
from jaxlogreg.sweeps.refit import fit_to_all_the_rows
from jaxlogreg.sweeps.result import LEFT_OUT, SweepResult, row_fingerprints
from jaxlogreg.sweeps.scoring.leave_one_out import Shifts, score_left_out, shifts_of
from jaxlogreg.sweeps.scoring.selection import (
    NEEDS_HELD_OUT,
    best_setting,
    needs_held_out,
    score_members,
    warn_if_on_edge,
)
from jaxlogreg.sweeps.settings import curves_of_settings
from jaxlogreg.sweeps.solving import fit_settings, warn_of_failures
from jaxlogreg.sweeps.study import Study


def fit_study(study: Study) -> Results:
    """Fit every setting to every fold. With `cv=k` each seed has its own folds, so the seeds then go in turn."""
    draws = list(study.by_draw())
    by_draw = [fit_settings(study.shared_data_for(folds), settings) for folds, _, settings in draws]
    return Results.in_order(by_draw, [indices for _, indices, _ in draws])


def _scores(study: Study, results: Results) -> tuple[dict[str, np.ndarray], Shifts | None]:
    """Return each fit's scores on the rows that it has held out, and under leave-one-out a good setting's shifts."""
    by_draw, all_indices = [], []
    with study.shared_data.rows.placement.arithmetic():
        if study.loo:  # it has one draw, of all the rows
            likely_best = study.select if study.select in study.scores.names else "log_loss"
            return score_left_out(results, study.shared_data, study.settings, study.scores, likely_best)
        for folds, indices, settings in study.by_draw():
            own = results if len(study.folds) == 1 else results.at(indices)
            rows = study.validation or study.shared_data.rows
            by_draw.append(score_members(own, study.shared_data_for(folds), settings, folds, rows, study.scores))
            all_indices.append(indices)
    order = np.argsort(np.concatenate(all_indices))
    return {name: np.concatenate([each[name] for each in by_draw])[order] for name in by_draw[0]}, None


def conclude(study: Study, results: Results, rule: str, refit: bool) -> SweepResult:
    """Return the result of a sweep whose fits have been made: their scores, the best setting, and any refit of that."""
    scores, shifts = _scores(study, results)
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


def warn_of_an_edge(study: Study, result: SweepResult) -> None:
    """Warn if the best setting is on the edge of the grid, where the sweep could have told a better one."""
    best = result.best_index
    # Runs that stop at a goal all end near it, so the order of their scores says little.
    if best is None or (study.shared_data.request.goal and study.select != "steps_to_goal"):
        return
    if study.holds_out or study.select == "log_evidence" or study.settings[best].options.first_order:
        points = [setting.point or {} for setting in study.settings]
        warn_if_on_edge(points[best], points)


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
        warn(f"No setting has a {study.select} that can be trusted, so none is chosen as best. See status.")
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
    shared = replace(shared_statistics(study.shared_data, study.dataset), notes=_notes(study, cannot_choose))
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
