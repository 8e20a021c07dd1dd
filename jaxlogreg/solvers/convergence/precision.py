"""Whether a fit in float32 has ended where it was asked to, or only where rounding made it."""

import numpy as np

from jaxlogreg.solvers.convergence.stopping import FINEST_TOLERANCE, gap_if_alike, promised_gap
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task


def float64_would_go_further(task: Task, ending: Ending) -> bool:
    """Return whether any member has stalled, or has converged only to a rounding floor that is above its tolerance.

    The gap is no evidence where the rounding of the gradient alone could be as large.
    """
    placement, stopping = task.problem.data.placement, task.stopping
    if ending.span is not None or placement.dtype == np.float64 or placement == placement.widest():
        return False
    of_gradient = task.problem.eps**2 * stopping.typical_weight * ending.curvature.inflation
    asked = np.maximum(stopping.tol, FINEST_TOLERANCE) * abs(ending.point.value)
    unresolved = np.maximum(ending.gap, of_gradient) > asked
    if task.method.proximal or task.plan.preconditioner is Diagonal:  # whose gaps do not show alike columns
        penalty = task.problem.penalty
        hidden = gap_if_alike(penalty, ending.point, penalty.l2 + penalty.strength > 0)
        unresolved = unresolved | (hidden > promised_gap(task, ending.point))
    on_the_floor = (ending.status == Status.CONVERGED) & unresolved
    return bool((on_the_floor | (ending.status == Status.STALLED)).any())
