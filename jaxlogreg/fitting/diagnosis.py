"""What to tell the user about a fit that cannot be taken at face value."""

import numpy as np

from jaxlogreg.fitting.outcome import Outcome
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import restricted

_PART_IN_A_DIRECTION = 0.01  # of the largest; a column with less is there because the rest has not quite converged
REMEDIES = {
    Status.MAX_STEPS: (
        "Raise max_steps. For a first-order solver raise that or epochs, standardise the "
        "columns or tune the learning rate, or use solver='auto'."
    ),
    Status.STALLED: (
        "Pass X as float64; if it is so already, centre and rescale extreme columns, or add a penalty (l2)."
    ),
    Status.DIVERGED: "Lower the learning rate, or use solver='auto'.",
    Status.SEPARATED: "Add a penalty (l2=1.0), or for two classes use firth=True.",
    Status.INVALID_INPUT: "Check that each has rows with weight, and that no value is large enough to overflow.",
}


def remedy(status: Status, on_a_sum: bool) -> str:
    """Return what to do about a status, for a fit whose loss is a sum or a mean."""
    of_papers = " Rates from papers are for the mean loss: pass reduction='mean'."
    return REMEDIES[status] + of_papers * (status == Status.DIVERGED and on_a_sum)


def diagnose(outcome: Outcome, encoding: Encoding) -> list[str]:
    """Return the warnings of a fit."""
    status = outcome.status
    if status == Status.DIVERGED:
        risen = f"The fit diverged: the objective had risen after {outcome.steps:,} steps."
        return [f"{risen} {remedy(status, outcome.divisor == 1)}"]
    if status == Status.STOPPED_EARLY and outcome.best_step == 0 < outcome.steps:
        return ["No step did better on the held-out rows than the start, which is returned. Try a lower learning rate."]
    if status == Status.STOPPED_EARLY or outcome.proof is None:  # as was asked
        return []
    task, ending = outcome.proof
    if status == Status.SEPARATED:
        if ending.runaway is None:
            columns = name_columns(_among_all(_runaway_columns(task, ending), ending, encoding), encoding)
        else:
            columns = name_columns(_columns_along(task, ending.runaway), encoding)
        return [
            f"The classes are separated by {columns}, so there is no optimum: "
            f"those coefficients grow without end. {REMEDIES[status]}"
        ]
    notes = [] if status == Status.CONVERGED else [_unfinished(status, task, ending)]
    if ending.curvature.nullity:
        notes.append(collinearity(_among_all(ending.curvature.flat_columns, ending, encoding), encoding))
    return notes


def collinearity(flat: np.ndarray, encoding: Encoding) -> str:
    if np.count_nonzero(flat.ravel()[: encoding.n_features]) == 1:
        return (
            f"X is rank-deficient: {name_columns(flat, encoding)} is constant (collinear), so its coefficient is not "
            "unique. Drop it; or if it is a design matrix's own intercept, pass fit_intercept=False."
        )
    return (
        f"X is rank-deficient: {name_columns(flat, encoding)} cannot be told "
        "apart from each other or from a constant (collinear), "
        "so those coefficients are not unique. Drop one of them, or add or strengthen a penalty (l2)."
    )


def name_columns(flags: np.ndarray, encoding: Encoding) -> str:
    names = [name for name, flag in zip(encoding.feature_names, np.ravel(flags), strict=False) if flag]
    return f"{'column' if len(names) == 1 else 'columns'} {some_of(names)}" if names else "the intercept"


def _unfinished(status: Status, task: Task, ending: Ending) -> str:
    if status == Status.STALLED and task.stopping.may_separate and not task.plan.preconditioner.is_hessian:
        return (
            "The fit stalled before it could be shown to have an optimum: "
            "some rows may be separated, or columns nearly alike. Add a penalty (l2)."
        )
    if status == Status.STALLED:
        return (
            "The fit stalled before it could be shown to converge: "
            f"{task.problem.dtype} rounding hides the rest of the way. {REMEDIES[status]}"
        )
    with np.errstate(all="ignore"):
        short = (ending.gap / abs(ending.point.value)).item()
    note = (
        f"The fit did not converge in {ending.steps.item():,} steps (max_steps), "
        f"and is an estimated {short:.1e} of the objective above the optimum. {REMEDIES[status]}"
    )
    if task.stopping.tol > short:
        note += " That estimate is too small if columns are nearly alike: replace such a pair by their difference."
    if task.stopping.may_separate:
        note += " If the classes are separated there is no optimum: add a penalty (l2)."
    return note


def _among_all(flags: np.ndarray, ending: Ending, encoding: Encoding) -> np.ndarray:
    """Return flags on all the features, from flags on the columns that the preconditioner knows."""
    flags, chosen = flags.ravel(), ending.working_set
    return flags if chosen is None else np.isin(np.arange(encoding.n_features), chosen.places[np.flatnonzero(flags)])


def _columns_along(task: Task, direction: np.ndarray) -> np.ndarray:
    """Return those that take part in a direction, whatever their units."""
    effect = (abs(direction) * np.sqrt(task.measure(None, task.cold_start()).diagonal))[0, :, :-1].max(0)
    return np.asarray(effect > _PART_IN_A_DIRECTION * effect.max())


def _runaway_columns(task: Task, ending: Ending) -> np.ndarray:
    """Return those whose coefficients the data no longer hold: their variance has exploded since the start."""
    theta, last = ending.point.theta, ending.curvature
    if ending.working_set is not None:
        task, theta = restricted(task, ending.working_set), theta[..., ending.working_set.places]
    first = Summary.of(task.measure(None, task.cold_start()))
    with np.errstate(all="ignore"):
        growth = np.nan_to_num((last.variances / first.variances)[0, :, :-1].max(0))
    loose = (growth > max(10, np.sqrt(growth.max()))) | (last.flat_columns & ~first.flat_columns)[0, 0, :-1]
    effect = (abs(theta) * np.sqrt(first.diagonal))[0, :, :-1].max(0)
    return np.asarray(loose & (effect > 1e-6 * effect.max()))
