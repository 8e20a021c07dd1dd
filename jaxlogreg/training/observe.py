"""Observing a group's evaluations on the host: the tolerance, the goal, the history and the callback.

`progress.py` has the pure part, which decides from these where each run stops.
"""

import jax
import numpy as np

from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.training.convergence import ConvergenceCheck
from jaxlogreg.training.evaluate import Metrics, recorded_at
from jaxlogreg.training.group import Group, Observed
from jaxlogreg.training.progress import Evaluation, Progress, has_not_blown_up, update_progress, with_runs_stopped


def observe(group: Group, observed: Observed, metrics: Metrics) -> Observed:
    """Return what is known of the runs after the evaluations of one segment, and add those to any history."""
    snapshots, checks = metrics.snapshots, observed.checks
    before = _of_runs(observed.progress, snapshots.runs)
    # A run that is seldom evaluated may overflow long before its next evaluation.
    first_evaluation = snapshots.steps.min(initial=int(group.limits.max_steps))
    overflowed = (snapshots.overflowed_at >= 0) & (snapshots.overflowed_at < first_evaluation)
    before = with_runs_stopped(before, overflowed, Status.DIVERGED, snapshots.overflowed_at)
    if not snapshots.steps.size:
        return Observed(_with_runs(observed.progress, snapshots.runs, before), checks)

    verdicts = np.full(snapshots.penalties.shape, RUNNING, np.int32)
    if not group.options.takes_every_step:
        checks, verdicts = _check_convergence(group, checks, before, metrics)
    if group.history:
        meets_goal = group.history.meets_goal(_entries(metrics)) & group.history.steps.includes(snapshots.steps)
        verdicts[meets_goal & (verdicts == RUNNING)] = Status.STOPPED_EARLY
    after = update_progress(before, evaluations_in(metrics), verdicts, group.limits)
    if group.history:
        after = _record(group, metrics, after)
    return Observed(_with_runs(observed.progress, snapshots.runs, after), checks)


def evaluations_in(metrics: Metrics) -> Evaluation:
    """Return the metrics as `progress.py` takes them, with the leading axes (R, E).

    Where the objective was not computed its penalty stands in for it, which still shows a run that has blown up.
    """
    snapshots, shape = metrics.snapshots, metrics.snapshots.penalties.shape
    objectives = snapshots.penalties if metrics.objectives is None else metrics.objectives
    held_out_loss = metrics.scores[..., 0] if metrics.scores.size else np.full(shape, np.nan)
    return Evaluation(np.broadcast_to(snapshots.steps, shape), objectives, held_out_loss, snapshots.thetas)


def as_reported(theta: np.ndarray, penalty: Penalty, dtype: np.dtype) -> np.ndarray:
    """Return a run's (..., K, D + 1) theta in float64, and exactly on any bounds that the run's `dtype` has rounded."""
    theta = np.array(theta, float, order="C")
    if penalty.nonsmooth:
        theta[..., :-1] = penalty.project(penalty.snapped(theta[..., :-1], float(np.finfo(dtype).eps)))
    return theta


def _check_convergence(
    group: Group, checks: list[ConvergenceCheck], before: Progress, metrics: Metrics
) -> tuple[list[ConvergenceCheck], np.ndarray]:
    """Return the runs' checks after the segment, and the status that the tolerance gives at each snapshot."""
    assert metrics.objectives is not None
    snapshots, checks = metrics.snapshots, list(checks)
    verdicts = np.full(metrics.objectives.shape, RUNNING, np.int32)
    is_sound = has_not_blown_up(metrics.objectives, before.first_objective[:, None])
    is_new = (snapshots.steps > before.last.step[:, None]) & np.logical_and.accumulate(is_sound, axis=1)
    for row, run in enumerate(snapshots.runs):
        if (new := np.flatnonzero(is_new[row])).size:
            sums = metrics.sums and (metrics.sums[0][row, new], metrics.sums[1][row, new])
            given = snapshots.steps[new], snapshots.thetas[row, new], sums or None
            checks[run], verdicts[row, new] = checks[run].after(group.training, group.runs[run], *given)
    return checks, verdicts


def _entries(metrics: Metrics) -> np.ndarray:
    """Return the history's entry for each snapshot, without its records: (R, E, columns)."""
    snapshots, objectives = metrics.snapshots, np.nan if metrics.objectives is None else metrics.objectives
    return np.dstack([*np.broadcast_arrays(snapshots.passes, snapshots.seconds, objectives), metrics.scores])


def _record(group: Group, metrics: Metrics, progress: Progress) -> Progress:
    """Add each run's entries to the history, as far as its last evaluation. Return the progress after the callback."""
    assert group.history is not None
    snapshots = metrics.snapshots
    is_due = group.history.is_due(snapshots.runs[:, None], snapshots.steps)
    rows, columns = np.nonzero(is_due & (snapshots.steps <= progress.last.step[:, None]))

    def params_at(entry: int) -> Params:
        theta, penalty = snapshots.thetas[rows[entry], columns[entry]], group.runs[0].config.penalty
        return from_theta(as_reported(theta, penalty, group.training.data.placement.dtype))

    entries = _entries(metrics)[rows, columns]
    if group.options.record:
        entries = np.hstack([entries, recorded_at(group, snapshots.thetas[rows, columns])])
    asked_to_stop = group.history.record(snapshots.runs[rows], snapshots.steps[columns], entries, params_at)
    stopped = np.isin(np.arange(len(snapshots.runs)), rows[asked_to_stop])
    return with_runs_stopped(progress, stopped, Status.STOPPED_EARLY, snapshots.last_step)


def _of_runs(progress: Progress, runs: np.ndarray) -> Progress:
    """Return the progress of some of the runs, whose indices rise."""
    return progress if len(runs) == len(progress.status) else jax.tree.map(lambda array: array[runs], progress)


def _with_runs(progress: Progress, runs: np.ndarray, updated: Progress) -> Progress:
    """Return a copy of the progress, in which that of some runs is `updated`."""

    def replaced(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[runs] = part
        return whole

    return updated if len(runs) == len(progress.status) else jax.tree.map(replaced, progress, updated)
