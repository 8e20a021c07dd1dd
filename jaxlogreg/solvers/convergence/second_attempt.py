"""Going on more carefully, when a fit has ended only where a shortcut made it.

The shortcuts are float32, and the principal components that a sweep's fits share. A fit minimises
`leaving_steps_in_reserve(task)`, and then passes the ending to `continued_if_needed`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxlogreg.members import any_of
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.convergence.guards import too_flat
from jaxlogreg.solvers.convergence.stopping import FINEST_TOLERANCE, gap_if_collinear, promised_gap
from jaxlogreg.solvers.dispatch import minimise
from jaxlogreg.solvers.planning import without_components
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_MOST_STEPS_IN_FLOAT32 = 100  # under the Hessian; a fit that needs more is creeping along a direction that it blurs


def continued_if_needed(
    task: Task, ending: Ending, observer: Observer | None, task_in_float64: Callable[[], Task]
) -> tuple[Task, Ending]:
    """Return the last task and its ending. They are the given ones, unless a shortcut has fallen short.

    Then `task_in_float64()` goes on, without any components that have proved slow. Its steps are counted on, and
    `observer` sees them, so a history simply continues.
    """
    are_slow = _components_are_slow(task, ending)
    if not (are_slow or _float64_would_go_further(task, ending)):
        return task, ending
    with task.problem.data.placement.widest().arithmetic():
        wider = task_in_float64()
        theta = shift_origin(ending.point.theta, np.subtract(wider.centre, task.centre, dtype=float))
        if wider.problem.components is not None and not are_slow:
            ending = minimise(leaving_steps_in_reserve(wider), WarmStart(theta, steps=ending.steps), observer)
            if not _components_are_slow(wider, ending):
                return wider, ending
            theta = ending.point.theta
        wider = without_components(wider)
        return wider, minimise(wider, WarmStart(theta, steps=ending.steps), observer)


def leaving_steps_in_reserve(task: Task) -> Task:
    """Return the task with few enough steps that a shortcut cannot use up those which a careful fit would need."""
    if task.problem.components is not None:
        most = (
            costs.MOST_NEWTON_STEPS_UNDER_COMPONENTS
            if task.method.measures_hessian
            else costs.MOST_LBFGS_STEPS_UNDER_COMPONENTS
        )
    elif task.problem.data.placement.can_widen and task.plan.preconditioner.is_hessian:
        most = _MOST_STEPS_IN_FLOAT32
    else:
        return task
    return replace(task, stopping=replace(task.stopping, max_steps=np.minimum(task.stopping.max_steps, np.int32(most))))


def _is_cut_short(task: Task, ending: Ending) -> np.ndarray:
    """Return whether each member has run out of steps while `task` still has some in reserve."""
    return np.asarray((ending.status == Status.MAX_STEPS) & (ending.steps < task.stopping.max_steps))


def _components_are_slow(task: Task, ending: Ending) -> bool:
    """Return whether the task has components, under which some member has not got to its optimum."""
    return task.problem.components is not None and bool(
        (_is_cut_short(task, ending) | (ending.status == Status.STALLED)).any()
    )


def _float64_would_go_further(task: Task, ending: Ending) -> bool:
    """Return whether any member was cut short, has a direction too flat to resolve, or is on a rounding floor.

    `task` has all the steps that were asked for, and not only those of `leaving_steps_in_reserve`.
    """
    status, curvature = ending.status, ending.curvature
    cut_short = _is_cut_short(task, ending)
    if not task.problem.data.placement.can_widen or ending.span is not None:  # a span is solved in float64
        return bool(cut_short.any())
    # A sweep keeps only the rank of its curvature.
    flat = curvature.nullity > 0 if curvature.diagonal is None else any_of(too_flat(curvature, task.problem.eps))
    unsure = (flat & (status != Status.STOPPED_EARLY)) | ((status == Status.CONVERGED) & _is_unresolved(task, ending))
    return bool((cut_short | unsure | (status == Status.STALLED)).any())


def _is_unresolved(task: Task, ending: Ending) -> np.ndarray:
    """Return whether the gap is above the tolerance, or is no evidence, since rounding alone could be as large."""
    stopping, penalty = task.stopping, task.problem.penalty
    of_gradient = task.problem.eps**2 * stopping.typical_weight * ending.curvature.inflation
    asked = np.maximum(stopping.tol, FINEST_TOLERANCE) * abs(ending.point.value)
    unresolved = np.maximum(ending.gap, of_gradient) > asked
    may_have_had_the_diagonal = task.method.proximal or not task.plan.preconditioner.sees_collinear_columns
    if may_have_had_the_diagonal and not ending.curvature.is_hessian:  # whose gap does not show alike columns
        hidden = gap_if_collinear(penalty, ending.point, penalty.l2 + penalty.strength > 0)
        unresolved = unresolved | (hidden > promised_gap(task, ending.point))
    return np.asarray(unresolved)
