"""How many members of a batch run at once, and where."""

import math
from typing import Any

import jax

from jaxlogreg.data.table import device_memory
from jaxlogreg.solvers.metrics.diagonal import DiagonalMetric
from jaxlogreg.solvers.metrics.full import GRAM_ROWS, FullMetric
from jaxlogreg.solvers.task import Task
from jaxlogreg.threads import cpu_cores

_HOST_BUDGET = 1 << 30  # bytes, for all the groups that run at once
_CPU_MEMBERS = 128  # enough for a matrix product at full speed; in a larger group more members wait for the slowest
_WORTH_A_GROUP = 3e7  # multiplications a pass; below this the cost is Python's


def lanes_of(mesh: Any) -> list[Any]:
    """A device for each group that may run at one time. None is the default device."""
    if mesh is None:
        return [None] * (min(cpu_cores(), 8) if jax.default_backend() == "cpu" else 1)
    if mesh.is_multi_process:
        raise ValueError("a batch spreads over the devices of one process, and this mesh spans several")
    return list(mesh.devices.flat)


def group_shape(
    task: Task, n_settings: int, n_variants: int, lanes: list[Any], max_members: int | None
) -> tuple[int, int]:
    """(settings, variants) in a group."""
    device, work = lanes[0] or jax.local_devices()[0], task.problem.data.shape[0] * math.prod(task.problem.theta_shape)
    small = lanes[0] is None and work * n_settings * n_variants < _WORTH_A_GROUP
    n_lanes = 1 if small else len(lanes)
    if max_members is None:
        free = device_memory(device)
        max_members = max(1, (free // 3 if free else _HOST_BUDGET // n_lanes) // _member_bytes(task))
        if device.platform == "cpu":
            max_members = min(max_members, max(_CPU_MEMBERS, int(_WORTH_A_GROUP / work)))
    variants = _even_share(n_variants, max_members)
    settings = _even_share(n_settings, max_members // variants)
    # Smaller still, so that every lane has as many groups.
    if n_settings >= n_lanes:
        return _even_share(n_settings, settings, n_lanes), variants
    return settings, _even_share(n_variants, variants, n_lanes)


def _even_share(total: int, most: int, lanes: int = 1) -> int:
    return math.ceil(total / (lanes * math.ceil(total / (most * lanes))))


def _member_bytes(task: Task) -> int:
    """What one member holds at its peak, if it has to draw its own sample and measure its own metric."""
    data, plan, shape = task.problem.data, task.plan, task.problem.theta_shape
    n_rows, width, n_parameters, outputs = data.shape[0], shape[-1], math.prod(shape), math.prod(shape[:-1])
    block = min(n_rows, GRAM_ROWS if jax.default_backend() == "cpu" else n_rows)
    cells = n_parameters * (6 * plan.memory + 30) + 2 * n_rows + 20 * block * outputs + 3 * task.history[1]
    cells += 2 * getattr(getattr(data, "X", None), "entries_in_block", 0) * outputs  # a sparse block's products
    if plan.metric is not DiagonalMetric:
        cells += 6 * (n_parameters**2 if plan.metric is FullMetric else width**2 + outputs**2) + block * width
    if plan.sample_size:
        cells += plan.sample_size * width + 2 * n_rows
    return int(cells * data.dtype.itemsize)
