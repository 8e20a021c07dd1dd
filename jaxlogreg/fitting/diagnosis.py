"""What to tell the user about a fit that cannot be taken at face value."""

import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.solvers.guards import curvature_faded, too_flat
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.state import Run, Search
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import of_columns, restricted

REMEDIES = {
    Status.MAX_STEPS: (
        "Raise max_steps. For a first-order solver also standardise the "
        "columns or tune the learning rate, or use solver='auto'."
    ),
    Status.STALLED: (
        "Pass X as float64; if it is so already, centre and rescale extreme columns, or add a penalty (l2)."
    ),
    Status.DIVERGED: "Lower the learning rate, or use solver='auto'.",
    Status.SEPARATED: "Add a penalty (l2=1.0), or for two classes use firth=True.",
    Status.INVALID_INPUT: "Check that each has rows with weight, and that no value is large enough to overflow.",
}


def diagnose(task: Task, run: Run, encoding: Encoding) -> list[str]:
    status = Status(int(run.watch.status))
    if status == Status.STOPPED_EARLY and run.best_step == 0:
        return ["No step did better on the held-out rows than the start, which is returned. Try a lower learning rate."]
    if status == Status.STOPPED_EARLY or (task.stopping.tol < 0 and status == Status.MAX_STEPS):  # as was asked
        return []
    if status == Status.SEPARATED:
        columns = name_columns(_among_all(_runaway_columns(task, run), run, encoding), encoding)
        return [
            f"The classes are separated by {columns}, so there is no optimum: "
            f"those coefficients grow without end. {REMEDIES[status]}"
        ]
    notes = [] if status == Status.CONVERGED else [_unfinished(status, task, run.search)]
    if run.preconditioner.nullity:
        notes.append(collinearity(_among_all(run.preconditioner.flat_columns(), run, encoding), encoding))
    return notes


def doubts_about_errors(task: Task, run: Run) -> list[str]:
    """Under a weak penalty a fit can be at its optimum, for all the objective shows, with a curvature that is not."""
    last, eps = run.preconditioner, task.stopping.eps
    if run.within is None and too_flat(last, eps).any():
        first = task.measure(None, task.cold_start())
        if curvature_faded(last, first, eps):
            return [
                f"Some rows are nearly separated, and {task.problem.data.dtype} rounding may have spoilt "
                "the largest standard errors: pass X as float64, or strengthen the penalty."
            ]
    return []


def collinearity(flat: np.ndarray, encoding: Encoding) -> str:
    if np.count_nonzero(flat[: encoding.n_features]) == 1:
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
    names = [name for name, flag in zip(encoding.feature_names, np.asarray(flags), strict=False) if flag]
    return f"{'column' if len(names) == 1 else 'columns'} {some_of(names)}" if names else "the intercept"


def _unfinished(status: Status, task: Task, search: Search) -> str:
    if status == Status.DIVERGED:
        return f"The fit diverged: the objective had risen after {int(search.steps):,} steps. {REMEDIES[status]}"
    if status == Status.STALLED:
        return (
            "The fit stalled before it could be shown to converge: "
            f"{task.problem.data.dtype} rounding hides the rest of the way. {REMEDIES[status]}"
        )
    with np.errstate(all="ignore"):
        short = float(search.gap / abs(search.point.value))
    note = (
        f"The fit did not converge in {int(search.steps):,} steps (max_steps), "
        f"and is an estimated {short:.1e} of the objective above the optimum. {REMEDIES[status]}"
    )
    if task.stopping.tol > short:
        note += " That estimate is too small if columns are nearly alike: replace such a pair by their difference."
    if task.stopping.may_separate:
        note += " If the classes are separated there is no optimum: add a penalty (l2)."
    return note


def _among_all(flags: np.ndarray, run: Run, encoding: Encoding) -> np.ndarray:
    """From flags on the columns that the run's preconditioner knows."""
    if run.within is None:
        return flags
    return np.isin(np.arange(encoding.n_features), run.within.columns[flags[: len(run.within.columns)]])


def _runaway_columns(task: Task, run: Run) -> np.ndarray:
    """Those whose coefficients the data no longer hold: their variance has exploded since the start."""
    theta = run.search.point.theta
    if run.within is not None:
        task, theta = restricted(task, run.within, Options()), of_columns(theta, run.within.columns)
    first = task.measure(None, task.cold_start())
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(np.atleast_2d(run.preconditioner.variances() / first.variances())[:, :-1].max(0))
    loose = (growth > max(10, np.sqrt(growth.max()))) | (run.preconditioner.flat_columns() & ~first.flat_columns())[:-1]
    effect = np.atleast_2d(abs(theta) * np.sqrt(first.diagonal))[:, :-1].max(0)
    return np.asarray(loose & (effect > 1e-6 * effect.max()))
