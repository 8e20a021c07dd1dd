"""The progress of a group of runs, as arrays: each run's last and best parameters, and its status.

These functions are pure. The host's loop calls them in NumPy, and `solve` traces them.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.runtime.control import select
from jaxlogreg.scores.step_sets import StepSet
from jaxlogreg.solvers.status import RUNNING, Status

T = TypeVar("T")
_BLOWN_UP = 1e8  # times the first objective: a run that gets there will not come back
_ROUNDING = 100  # units of rounding, in an objective


class Evaluation(NamedTuple):
    """Parameters that have been evaluated on all the rows. The leading axes are (runs,) or (runs, evaluations)."""

    step: Array
    objective: Array
    held_out_loss: Array  # NaN if there are no held-out rows
    theta: Array  # (..., K, D + 1)


class Progress(NamedTuple):
    """Each array has an entry for each run."""

    last: Evaluation  # the latest at which the run had not blown up
    best: Evaluation | None  # with the least held-out loss so far; None without `patience`
    status: Array  # RUNNING, or why the run has stopped. Here DIVERGED means that it blew up
    stopped_at: Array  # the step at which it got that status
    first_objective: Array
    ceiling: Array  # a run that ends with an objective above this has diverged


class Limits(NamedTuple):
    """When the runs of a group stop, in steps."""

    max_steps: Array
    patience: int | None = None
    regular: StepSet | None = None  # the steps of the regular evaluations; only those count for `patience`


class Final(NamedTuple):
    """How each run of a group has ended."""

    returned: Evaluation
    status: Array
    steps: Array


def before_the_start(start: Evaluation, objective_at_zero: Array, valid: Array, limits: Limits) -> Progress:
    """Return the progress of runs that have yet to observe their `start`. Those that are not `valid` never will."""
    last = start._replace(step=xp.where(valid, np.int32(-1), start.step))
    status = xp.where(valid, np.int32(RUNNING), np.int32(Status.INVALID_INPUT))
    ceiling = xp.maximum(start.objective, objective_at_zero)
    return Progress(last, start if limits.patience else None, status, start.step, start.objective, ceiling)


def update_progress(progress: Progress, found: Evaluation, verdicts: Array, limits: Limits) -> Progress:
    """Return the progress after some evaluations of each run, (runs, evaluations), as far as the first that stops it.

    `verdicts` has the same shape. It holds RUNNING, or the status that a goal or a tolerance gives at that evaluation.
    """
    is_new = (progress.status == RUNNING)[:, None] & (found.step > progress.last.step[:, None])
    is_sound = has_not_blown_up(found.objective, progress.first_objective[:, None])

    # Each of these reasons to stop overrides those before it.
    status = xp.where(found.step >= limits.max_steps, np.int32(Status.MAX_STEPS), np.int32(RUNNING))
    if progress.best is not None:
        improves, out_of_patience = _patience(progress.best, found, is_new, limits)
        status = xp.where(out_of_patience, np.int32(Status.STOPPED_EARLY), status)
    status = xp.where(verdicts == RUNNING, status, verdicts)
    status = xp.where(is_sound, status, np.int32(Status.DIVERGED))

    is_stop = is_new & (status != RUNNING)
    is_counted = is_new & (xp.cumsum(is_stop, axis=1) == is_stop)  # no earlier evaluation has stopped the run
    last = _latest(is_counted & is_sound, found, progress.last)
    best = None if progress.best is None else _latest(is_counted & is_sound & improves, found, progress.best)
    status, stopped_at = _latest(is_counted & is_stop, (status, found.step), (progress.status, progress.stopped_at))
    return progress._replace(last=last, best=best, status=status, stopped_at=stopped_at)


def with_runs_stopped(progress: Progress, flags: np.ndarray, status: Status, step: Array) -> Progress:
    """Return the progress with the flagged runs stopped at a step, unless something else has stopped them early."""
    flags = flags & ((progress.status == RUNNING) | (progress.status == Status.MAX_STEPS))
    return progress._replace(
        status=np.where(flags, np.int32(status), progress.status),
        stopped_at=np.where(flags, step, progress.stopped_at).astype(np.int32),
    )


def final(progress: Progress, dtype: np.dtype) -> Final:
    """Return the parameters and the status with which each stopped run ends. `dtype` is that of its arithmetic.

    - A run returns its last parameters. If it took all its steps and ended above its ceiling, it is DIVERGED.
    - Under `patience` it returns its best parameters instead, and is STOPPED_EARLY if those were not its last.
    - Such a run is still DIVERGED if it blew up, or if it never improved on its start and ended above twice its
      ceiling. The factor allows for noisy steps around a start that was already good.
    """
    last, best, steps = progress.last, progress.best, progress.stopped_at
    has_risen = last.objective > progress.ceiling + _ROUNDING * np.finfo(dtype).eps * xp.abs(last.objective)
    status = xp.where((progress.status == Status.MAX_STEPS) & has_risen, np.int32(Status.DIVERGED), progress.status)
    if best is None:
        return Final(last, status, steps)

    never_improved = (best.step == 0) & (last.objective > 2 * progress.ceiling)
    status_of_best = np.where(best.step < steps, np.int32(Status.STOPPED_EARLY), status)
    status_of_best[(progress.status == Status.DIVERGED) | never_improved] = Status.DIVERGED
    last_is_better = last.held_out_loss < best.held_out_loss  # the last step need not be a regular evaluation
    return select(last_is_better, Final(last, status, steps), Final(best, status_of_best, steps))


def has_not_blown_up(objective: Array, first_objective: Array) -> Array:
    """Return whether an objective is finite, and low enough for the run to come back from."""
    return abs(objective) < _BLOWN_UP * (abs(first_objective) + 1)


def _patience(best: Evaluation, found: Evaluation, is_new: Array, limits: Limits) -> tuple[Array, Array]:
    """Return whether each evaluation has a new least held-out loss, and whether patience has run out there.

    A last step between two regular evaluations does not count, since a longer run would skip it.
    """
    assert limits.regular is not None
    is_regular = is_new & limits.regular.includes(found.step)
    losses = np.where(is_regular & ~np.isnan(found.held_out_loss), found.held_out_loss, np.inf)
    least_before = np.minimum.accumulate(np.column_stack([best.held_out_loss, losses[:, :-1]]), axis=1)
    improves = losses < least_before
    best_steps = np.maximum.accumulate(np.where(improves, found.step, best.step[:, None]), axis=1)
    return improves, is_regular & (found.step - best_steps >= limits.patience)


def _latest(flags: Array, values: T, otherwise: T) -> T:
    """Return each run's `values` at its last flagged evaluation, or `otherwise` for a run with no flag."""
    n_runs, n_evaluations = flags.shape
    index: tuple[Array, Array] = slice(None), 0
    if n_evaluations > 1:
        index = np.arange(n_runs), xp.where(flags, np.arange(n_evaluations), 0).max(1)
    return select(flags.any(1), jax.tree.map(lambda array: array[index], values), otherwise)
