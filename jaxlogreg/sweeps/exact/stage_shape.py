"""How many members of an exact batch are solved at once."""

import math

from jaxlogreg.data.rows import as_rows
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import suits_working_sets

_VECTORS = 70  # of the size of theta that a member holds: L-BFGS's pairs, twice, and the steps' own


def stage_shape(
    task: Task, n_settings: int, n_splits: int, n_workers: int, most: int | None, most_splits: int
) -> tuple[int, int]:
    """Return the numbers of (settings, splits) that are solved together."""
    data, outputs = task.problem.data, task.problem.likelihood.outputs
    sharing = 1 if data.placement.accelerated else n_workers
    most = most or max(1, data.placement.budget // (sharing * _member_bytes(task)))
    if not data.in_memory:  # where a pass costs the same for all as for one
        wanted = most
    elif data.placement.accelerated:
        wanted = costs.STAGE_LOGITS_ON_AN_ACCELERATOR // outputs
    elif suits_working_sets(task):  # which neighbouring strengths widen, though they share Python's cost for a stage
        wanted = (8 if as_rows(data).work.seconds() < costs.SECONDS_OF_A_CHEAP_PASS else 4) // outputs
    else:
        wanted = (
            costs.STAGE_LOGITS_ON_A_CPU if task.problem.penalty.is_smooth else costs.STAGE_LOGITS_UNDER_L1
        ) // outputs
    splits = _even_share(n_splits, min(most, most_splits), n_workers if n_settings < n_workers else 1)
    return _even_share(n_settings, max(1, min(wanted, most) // splits), n_workers), splits


def _even_share(total: int, most: int, workers: int) -> int:
    return math.ceil(total / (workers * math.ceil(total / (most * workers))))


def _member_bytes(task: Task) -> int:
    """Return what one member holds at its peak, if it has to draw its own sample and measure its own preconditioner."""
    plan, (outputs, width) = task.plan, task.problem.theta_shape
    n_parameters = outputs * width
    cells = n_parameters * _VECTORS + 2 * (plan.sample_size or 0) * task.problem.data.in_memory
    if plan.preconditioner is not Diagonal:
        cells += 6 * (n_parameters**2 if plan.preconditioner is Hessian else width**2 + outputs**2)
    if plan.class_blocks:
        cells += 4 * outputs * width**2
    return 8 * cells
