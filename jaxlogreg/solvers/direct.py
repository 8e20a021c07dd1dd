"""A whole fit from the host: as one compiled program where the problem is small, and otherwise step by step."""

from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.data.rows import Rows, in_dtype
from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.driver import Run, minimise
from jaxlogreg.solvers.metrics.factor import STEP_ERROR
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task

_MOST_CELLS = 1 << 15  # in X; for more, a pass outweighs the Python between passes


def run_task(task: Task, init: Params | None = None) -> Run:
    """The single program leaves out the care of collinear columns, which would double its compile time.

    So its result is kept only if it converged with a Hessian that Cholesky could factor.
    """
    if init is None and _is_tiny(task):
        dtype = task.problem.data.dtype
        run: Run = jax.tree.map(
            np.asarray, _in_one_program(in_dtype(replace(task, plan=replace(task.plan, careful=False)), dtype))
        )
        if run.watch.status == Status.CONVERGED and run.metric.inflation * np.finfo(dtype).eps < STEP_ERROR:
            return run
    return minimise(task, find_start(task, init))


def _is_tiny(task: Task) -> bool:
    data, penalty = task.problem.data, task.problem.penalty
    is_newton = task.plan.memory == 0 and penalty.l1 is None
    return is_newton and isinstance(data, Rows) and data.is_dense and data.shape[0] * data.shape[1] <= _MOST_CELLS


@jax.jit
def _in_one_program(task: Task) -> Run:
    return minimise(task, find_start(task))
