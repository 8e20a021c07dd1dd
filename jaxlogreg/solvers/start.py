"""Where a fit starts: a sample of the rows, a metric from it, and for tall data a fit to it."""

import math
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import select, when
from jaxlogreg.data.block import Data
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.solvers.driver import Start, begin, descend
from jaxlogreg.solvers.guards import draw_sample, is_representative
from jaxlogreg.solvers.line_search import LineSearch
from jaxlogreg.solvers.metrics.base import sum_to_zero
from jaxlogreg.solvers.task import Task

_PILOT_STEPS = 12  # few, because a sample can be separated where the data are not


def find_start(task: Task, init: Params | None = None) -> Start:
    plan, theta = task.plan, task.cold_start()
    preview = task.problem.data.preview(plan.sample_size) if plan.sample_size else None
    cold: Array = np.True_
    if init is not None:
        theta, cold = _warm_start(task, init, theta, preview)
    if preview is None or not plan.sample_size:
        return Start(theta, None, task.measure(None, theta))

    size, metric = plan.sample_size, task.measure(preview, theta)

    def by_importance() -> Start:
        sample = draw_sample(task.on(None), theta, metric, size)
        return Start(theta, sample, task.measure(sample, theta))

    weights = task.tally.class_weights
    adequate = is_representative(task.on(preview), theta, metric) & (weights.min() * size > 20 * weights.sum())
    start = when(~adequate, by_importance, Start(theta, preview, metric))
    return when(cold, lambda: _pilot(task, start), start) if plan.pilot else start


def _warm_start(task: Task, init: Params, cold: Array, preview: Data | None) -> tuple[Array, Array]:
    """(theta, whether it is the cold start after all). A wild start has no curvature to steer by."""
    data, penalty = task.problem.data, task.problem.penalty
    theta = shift_origin(to_theta(init), task.centre) * (np.arange(cold.shape[-1]) < data.shape[1] + data.intercept)
    if task.solver.first_order:
        return theta.astype(data.dtype), np.False_
    if penalty.l1 is None:
        theta = sum_to_zero(theta, cold.shape[:-1])
    problem = task.on(preview)
    worse = problem.evaluate(theta).value > 1.1 * problem.evaluate(cold).value
    return select(worse, cold, theta), worse


def _pilot(task: Task, start: Start) -> Start:
    """Fit the sample, only as closely as it resembles the data."""
    sample = start.sample
    assert sample is not None
    sampling_error = math.prod(start.theta.shape) / sample.shape[0]
    number = task.problem.data.dtype.type
    goal = replace(task.goal, tol=number(sampling_error / 20), ceiling=number(np.inf), max_steps=np.int32(_PILOT_STEPS))
    pilot = replace(
        task, problem=task.on(sample), solver=LineSearch(task.plan.memory, _PILOT_STEPS), goal=goal, history=(1, 0)
    )
    theta = descend(pilot, *begin(pilot, start), start.metric)[0].point.theta
    return Start(theta, sample, task.measure(sample, theta))
