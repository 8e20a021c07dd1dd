"""Whether a fit in float32 has ended where it was asked to, or only where rounding made it."""

import numpy as np

from jaxlogreg.solvers.state import Ending
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_FINEST_ASKED = 1e-10  # gap / L; a smaller tolerance asks a fit only to go as far as its own dtype allows


def float64_would_go_further(task: Task, ending: Ending) -> bool:
    """Return whether any member has stalled, or has converged only to a rounding floor that is above its tolerance.

    The gap is no evidence where the rounding of the gradient alone could be as large.
    """
    placement, stopping = task.problem.data.placement, task.stopping
    if ending.span is not None or placement.dtype == np.float64 or placement == placement.widest():
        return False
    of_gradient = task.problem.eps**2 * stopping.typical_weight * ending.curvature.inflation
    asked = np.maximum(stopping.tol, _FINEST_ASKED) * abs(ending.point.value)
    on_the_floor = (ending.status == Status.CONVERGED) & (np.maximum(ending.gap, of_gradient) > asked)
    return bool((on_the_floor | (ending.status == Status.STALLED)).any())
