"""How many members of a batch run at once, and where."""

import math
from typing import Any

from jaxlogreg.data.rows import as_rows
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import suits_working_sets
from jaxlogreg.threads import cpu_cores

_OUTPUTS_ON_A_CPU = 64  # log odds for each row: enough for a matrix product at full speed,
_OUTPUTS_ON_AN_ACCELERATOR = 256  # and beyond that a start from the last stage is worth more
_OUTPUTS_UNDER_L1 = 12  # on a CPU, where such a start also has most of the signs right
_FIRST_ORDER_ON_A_CPU = 128  # members, all of which wait for the slowest
_VECTORS = 70  # of the size of theta that a member holds: L-BFGS's pairs, twice, and the steps' own
_PYTHON_BOUND = 1e-3  # seconds for a pass
_WORTH_A_LANE = 3e7  # multiplications a pass


def lanes_of(task: Task, mesh: Any, n_members: int) -> list[Any]:
    """Return a device for each path that may be walked at one time. On a CPU, a first-order run has only one core."""
    if mesh is not None:
        return list(mesh.devices.flat)
    placement = task.problem.data.placement
    work = task.problem.data.shape[0] * math.prod(task.problem.theta_shape) * n_members
    on_one_core = task.plan.first_order and not placement.accelerated and work >= _WORTH_A_LANE
    return [placement.device] * (min(cpu_cores(), 8) if on_one_core else 1)


def stage_shape(
    task: Task, n_settings: int, n_variants: int, n_lanes: int, most: int | None, most_variants: int
) -> tuple[int, int]:
    """Return the numbers of (settings, variants) that are solved together."""
    placement, outputs = task.problem.data.placement, task.problem.likelihood.outputs
    sharing = 1 if placement.accelerated else n_lanes
    most = most or max(1, placement.budget // (sharing * _member_bytes(task)))
    if task.plan.first_order:
        wanted = most = most if placement.accelerated else min(most, _FIRST_ORDER_ON_A_CPU)
    elif placement.accelerated:
        wanted = _OUTPUTS_ON_AN_ACCELERATOR // outputs
    elif suits_working_sets(task):  # which neighbouring strengths widen, though they share Python's cost for a stage
        wanted = (8 if as_rows(task.problem.data).work.seconds() < _PYTHON_BOUND else 4) // outputs
    else:
        wanted = (_OUTPUTS_ON_A_CPU if task.problem.penalty.is_smooth else _OUTPUTS_UNDER_L1) // outputs
    variants = _even_share(n_variants, min(most, most_variants), n_lanes if n_settings < n_lanes else 1)
    return _even_share(n_settings, max(1, min(wanted, most) // variants), n_lanes), variants


def _even_share(total: int, most: int, lanes: int) -> int:
    return math.ceil(total / (lanes * math.ceil(total / (most * lanes))))


def _member_bytes(task: Task) -> int:
    """Return what one member holds at its peak, if it has to draw its own sample and measure its own preconditioner."""
    plan, recording, (outputs, width) = task.plan, task.recording, task.problem.theta_shape
    n_parameters = outputs * width
    cells = n_parameters * _VECTORS + 3 * recording.length * (1 + len(recording.names)) + 2 * (plan.sample_size or 0)
    if plan.preconditioner is not Diagonal:
        cells += 6 * (n_parameters**2 if plan.preconditioner is Hessian else width**2 + outputs**2)
    if plan.class_blocks:
        cells += 4 * outputs * width**2
    if plan.first_order:
        batch_size = getattr(task.solver, "batch_size", None)
        cells += batch_size * (width + 4 * outputs) if batch_size else 4096 * outputs
    if (held_out := recording.held_out) and not held_out.scores.additive:  # all the log odds, and their ranks
        cells += 4 * outputs * held_out.rows.shape[0]
    return 8 * cells
