"""Going on in float64, when a fit in float32 has ended only where rounding made it.

A fit minimises `leaving_steps_for_float64(task)`, and then passes the ending to `continued_in_float64`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxlogreg.members import any_of
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.solvers.convergence.guards import too_flat
from jaxlogreg.solvers.convergence.stopping import FINEST_TOLERANCE, gap_if_collinear, promised_gap
from jaxlogreg.solvers.dispatch import minimise
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_MOST_STEPS_IN_FLOAT32 = 100  # under the Hessian; a fit that needs more is creeping along a direction that it blurs


def continued_in_float64(
    task: Task, ending: Ending, observer: Observer | None, task_in_float64: Callable[[], Task]
) -> tuple[Task, Ending]:
    """Return the last task and its ending. They are the given ones, unless float32 has proved too coarse.

    Then `task_in_float64()` goes on. Its steps are counted on, and `observer` sees them, so a history simply continues.
    """
    if not _float64_would_go_further(task, ending):
        return task, ending
    with task.problem.data.placement.widest().arithmetic():
        wider = task_in_float64()
        theta = shift_origin(ending.point.theta, np.subtract(wider.centre, task.centre, dtype=float))
        return wider, minimise(wider, WarmStart(theta, steps=ending.steps), observer)


def leaving_steps_for_float64(task: Task) -> Task:
    """Return the task with few enough steps that float32 cannot use up those which float64 would need."""
    if not (task.problem.data.placement.can_widen and task.plan.preconditioner.is_hessian):
        return task
    max_steps = np.minimum(task.stopping.max_steps, np.int32(_MOST_STEPS_IN_FLOAT32))
    return replace(task, stopping=replace(task.stopping, max_steps=max_steps))


def _float64_would_go_further(task: Task, ending: Ending) -> bool:
    """Return whether any member was cut short, has a direction too flat to resolve, or is on a rounding floor.

    `task` has all the steps that were asked for, and not only those of `leaving_steps_for_float64`.
    """
    status, curvature = ending.status, ending.curvature
    cut_short = (status == Status.MAX_STEPS) & (ending.steps < task.stopping.max_steps)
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
    may_have_had_the_diagonal = task.plan.preconditioner is Diagonal or task.method.proximal
    if may_have_had_the_diagonal and not ending.curvature.is_hessian:  # whose gap does not show alike columns
        hidden = gap_if_collinear(penalty, ending.point, penalty.l2 + penalty.strength > 0)
        unresolved = unresolved | (hidden > promised_gap(task, ending.point))
    return np.asarray(unresolved)
