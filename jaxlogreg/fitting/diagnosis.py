"""What to tell the user about a fit that cannot be taken at face value."""

import inspect
import warnings
from pathlib import Path

import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.solvers.driver import Run
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_PACKAGE = str(Path(__file__).parent.parent)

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


class FitWarning(UserWarning):
    """A fit is not at a unique optimum, or its figures need care. The message says what to do."""


def warn(message: str) -> None:
    """Attributed to the first caller outside the package."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FitWarning, stacklevel=level)


def diagnose(task: Task, run: Run, encoding: Encoding) -> list[str]:
    status, search = Status(int(run.watch.status)), run.search
    if task.goal.tol < 0 and status == Status.MAX_STEPS:  # as was asked
        return []
    with np.errstate(all="ignore"):
        short = f"an estimated {float(search.gap / abs(search.point.value)):.1e} of the objective above the optimum"
    if status == Status.SEPARATED:
        columns = name_columns(_runaway_columns(task, run), encoding)
        return [
            f"The classes are separated by {columns}, so there is no optimum: "
            f"those coefficients grow without end. {REMEDIES[status]}"
        ]
    problems = {
        Status.MAX_STEPS: f"The fit did not converge in {int(search.steps):,} steps (max_steps), and is {short}.",
        Status.STALLED: (
            "The fit stalled before it could be shown to converge: "
            f"{task.problem.data.dtype} rounding hides the rest of the way."
        ),
        Status.DIVERGED: f"The fit diverged: the objective had risen after {int(search.steps):,} steps.",
    }
    notes = [f"{problems[status]} {REMEDIES[status]}"] if status in problems else []
    if status == Status.MAX_STEPS and task.goal.may_separate:
        notes[0] += " If the classes are separated there is no optimum: add a penalty (l2)."
    return [*notes, collinearity(run.metric.flat_columns(), encoding)] if run.metric.nullity else notes


def collinearity(flat: np.ndarray, encoding: Encoding) -> str:
    return (
        f"X is rank-deficient: {name_columns(flat, encoding)} cannot be told "
        "apart from each other or from a constant (collinear), "
        "so those coefficients are not unique. Drop one of them, or add or strengthen a penalty (l2)."
    )


def name_columns(flags: np.ndarray, encoding: Encoding) -> str:
    names = [name for name, flag in zip(encoding.feature_names, np.asarray(flags), strict=False) if flag]
    return f"{'column' if len(names) == 1 else 'columns'} {some_of(names)}" if names else "the intercept"


def _runaway_columns(task: Task, run: Run) -> np.ndarray:
    """Those whose coefficients the data no longer hold: their variance has exploded since the start."""
    first = task.measure(None, task.cold_start())
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(np.atleast_2d(run.metric.variances() / first.variances())[:, :-1].max(0))
    return np.asarray(
        (growth > max(10, np.sqrt(growth.max()))) | (run.metric.flat_columns() & ~first.flat_columns())[:-1]
    )
