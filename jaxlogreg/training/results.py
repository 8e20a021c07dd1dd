"""What a group of runs has found, once they have all stopped."""

import numpy as np

from jaxlogreg.members import for_each_member
from jaxlogreg.scores.curves import OBJECTIVE, tables_of
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import Status
from jaxlogreg.training.advance import snapshots_of
from jaxlogreg.training.evaluate import losses_of
from jaxlogreg.training.group import Group
from jaxlogreg.training.observe import as_reported
from jaxlogreg.training.progress import Evaluation, Progress, final, has_not_blown_up


def results_of(group: Group) -> Results:
    """Return the results, with the leading axes (runs, 1). The log evidence is left to the caller."""
    training, n_runs, observed = group.training, len(group.runs), group.observed
    dtype = training.data.placement.dtype
    progress = observed.progress
    history = tables_of(group.history, n_runs, group.options.columns(training.score_names))
    if not group.options.record_objective:
        progress = _with_objectives(group, progress)
        history = _with_last_objectives(group, history, progress.last)
    returned, status, steps = final(progress, dtype)
    class_weights = for_each_member(training.totals.class_weights, len(training.weights))[group.variant_indices, :, 0]
    needs_every_class = training.data.intercept and not group.options.label_smoothing  # to have an optimum
    by_run = Results(
        theta=as_reported(returned.theta, group.runs[0].config.penalty, dtype),
        history=history,
        lacking=(class_weights == 0) & needs_every_class,
        status=status.astype(np.int32),
        steps=steps.astype(np.int32),
        best_step=returned.step.astype(np.int32),
        objective=returned.objective,
        weight=class_weights.sum(1) / group.divisors,
        collinear=np.array([check.collinear for check in observed.checks]),
        blown_up=progress.status == Status.DIVERGED,
        log_evidence=np.full(n_runs, np.nan),
        seconds=group.stepping_seconds + group.evaluating_seconds,
    )
    return Results(*(field[:, None] for field in by_run))


def _with_objectives(group: Group, progress: Progress) -> Progress:
    """Return the progress of runs that have not recorded their objective, with that of each last and best theta."""

    def evaluated(found: Evaluation) -> Evaluation:
        losses = losses_of(group, snapshots_of(np.arange(len(group.runs)), found.theta))
        penalties = [run.config.penalty_at(theta) for run, theta in zip(group.runs, found.theta, strict=True)]
        return found._replace(objective=losses / group.divisors + np.array(penalties))

    last = evaluated(progress.last)
    stands = has_not_blown_up(last.objective, progress.first_objective) | (progress.status == Status.INVALID_INPUT)
    status = np.where(stands, progress.status, np.int32(Status.DIVERGED))
    return progress._replace(last=last, best=progress.best and evaluated(progress.best), status=status)


def _with_last_objectives(group: Group, tables: np.ndarray, last: Evaluation) -> np.ndarray:
    """Return a copy of the runs' histories, in which any entry at a run's last step has its objective."""
    if group.history is None:
        return tables
    tables, steps = tables.copy(), group.history.steps
    runs = np.flatnonzero(steps.includes(last.step) & (steps.count_through(last.step) <= tables.shape[1]))
    tables[runs, steps.count_through(last.step[runs]) - 1, OBJECTIVE] = last.objective[runs]
    return tables
