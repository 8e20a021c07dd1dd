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

# A column takes part in a direction if it has this share of the largest effect. A smaller effect arises only because
# the rest of the fit has not quite converged.
_PART_IN_A_DIRECTION = 0.01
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
    """Return what to do about a status. `on_a_sum` says whether the fit's loss is a sum, and not a mean."""
    if status == Status.DIVERGED and on_a_sum:
        return REMEDIES[status] + " Rates from papers are for the mean loss: pass reduction='mean'."
    return REMEDIES[status]


def diagnose(outcome: Outcome, encoding: Encoding) -> list[str]:
    """Return the warnings of a fit."""
    status = outcome.status
    if status == Status.DIVERGED:
        risen = f"The fit diverged: the objective had risen after {outcome.steps:,} steps."
        return [f"{risen} {remedy(status, outcome.divisor == 1)}"]
    if status == Status.STOPPED_EARLY and outcome.best_step == 0 < outcome.steps:
        return ["No step did better on the held-out rows than the start, which is returned. Try a lower learning rate."]
    if status == Status.STOPPED_EARLY or outcome.proof is None:  # the fit stopped where it was asked to
        return []
    task, ending = outcome.proof
    if status == Status.SEPARATED:
        if ending.runaway is None:
            separating = _among_all_features(_runaway_columns(task, ending), ending, encoding)
        else:
            separating = _columns_along(task, ending.runaway)
        columns = name_columns(separating, encoding)
        return [
            f"The classes are separated by {columns}, so there is no optimum: "
            f"those coefficients grow without end. {REMEDIES[status]}"
        ]
    notes = [] if status == Status.CONVERGED else [_why_unfinished(status, task, ending)]
    if ending.curvature.nullity:
        notes.append(collinearity(_among_all_features(ending.curvature.flat_columns, ending, encoding), encoding))
    return notes


def collinearity(flat: np.ndarray, encoding: Encoding) -> str:
    """Return the warning that the columns flagged in `flat` are collinear, or that a single one is constant."""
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
    """Return the flagged columns in words, such as "column age". If no feature is flagged, that is "the intercept"."""
    names = [name for name, flag in zip(encoding.feature_names, np.ravel(flags), strict=False) if flag]
    if not names:
        return "the intercept"
    noun = "column" if len(names) == 1 else "columns"
    return f"{noun} {some_of(names)}"


def _why_unfinished(status: Status, task: Task, ending: Ending) -> str:
    """Return the warning for a fit that has stalled or run out of steps."""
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
        relative_gap = (ending.gap / abs(ending.point.value)).item()
    note = (
        f"The fit did not converge in {ending.steps.item():,} steps (max_steps), "
        f"and is an estimated {relative_gap:.1e} of the objective above the optimum. {REMEDIES[status]}"
    )
    if task.stopping.tol > relative_gap:
        note += " That estimate is too small if columns are nearly alike: replace such a pair by their difference."
    if task.stopping.may_separate:
        note += " If the classes are separated there is no optimum: add a penalty (l2)."
    return note


def _among_all_features(flags: np.ndarray, ending: Ending, encoding: Encoding) -> np.ndarray:
    """Return flags on all the features, from flags on only the columns of the fit's working set, if it has one."""
    flags = flags.ravel()
    if ending.working_set is None:
        return flags
    flagged_features = ending.working_set.indices[np.flatnonzero(flags)]
    return np.isin(np.arange(encoding.n_features), flagged_features)


def _columns_along(task: Task, direction: np.ndarray) -> np.ndarray:
    """Return flags on the columns that take part in a direction of theta, whatever the units of the columns."""
    scales = np.sqrt(task.measure(None, task.cold_start()).diagonal)
    effect = _largest_over_classes(abs(direction) * scales)
    return np.asarray(effect > _PART_IN_A_DIRECTION * effect.max())


def _runaway_columns(task: Task, ending: Ending) -> np.ndarray:
    """Return flags on the columns whose coefficients the data no longer constrain.

    The variance of such a coefficient has exploded since the start, or its column has lost all its curvature.
    """
    theta = ending.point.theta
    if ending.working_set is not None:
        task = restricted(task, ending.working_set)
        theta = theta[..., ending.working_set.indices]
    at_start = Summary.of(task.measure(None, task.cold_start()))
    at_end = ending.curvature
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(_largest_over_classes(at_end.variances / at_start.variances))
    exploded = growth > max(10, np.sqrt(growth.max()))
    became_flat = (at_end.flat_columns & ~at_start.flat_columns)[0, 0, :-1]
    effect = _largest_over_classes(abs(theta) * np.sqrt(at_start.diagonal))
    return np.asarray((exploded | became_flat) & (effect > 1e-6 * effect.max()))


def _largest_over_classes(values: np.ndarray) -> np.ndarray:
    """Return each feature's largest value, without the intercept: (1, K, P) -> (D,)."""
    return values[0, :, :-1].max(0)
