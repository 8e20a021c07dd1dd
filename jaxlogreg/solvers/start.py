"""Where a fit starts: a sample of the rows, a preconditioner from it, and for tall data a fit to it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import select, when
from jaxlogreg.data.block import Sample
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.solvers.driver import begin, descend
from jaxlogreg.solvers.guards import draw_sample, is_representative
from jaxlogreg.solvers.history import History
from jaxlogreg.solvers.line_search import LineSearch
from jaxlogreg.solvers.preconditioners.base import Preconditioner, sum_to_zero
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.state import Start, WorkingSet
from jaxlogreg.solvers.task import Task

_PILOT_STEPS = 12  # few, because a sample can be separated where the data are not


class Lead(NamedTuple):
    """Where to start, and what an earlier fit has left that may save work."""

    theta: Array
    point: Point | None = None  # these two are as in `Start`
    pair: tuple[Array, Array] | None = None
    sample: "Sample | None" = None
    within: WorkingSet | None = None


def find_start(task: Task, init: Params | None = None) -> Start:
    theta, cold = initial_theta(task, init)
    start = start_at(task, Lead(theta))
    return when(cold, lambda: _pilot(task, start), start) if task.plan.pilot else start


def start_at(task: Task, lead: Lead) -> Start:
    sample, _, preconditioner = sample_and_sums(task, lead.theta, lead.sample)
    return Start(lead.theta, sample, preconditioner, point=lead.point, pair=lead.pair)


def sample_and_sums(task: Task, theta: Array, tried: "Sample | None") -> tuple["Sample | None", Any, Preconditioner]:
    """(rows on which to measure a preconditioner, its sums on them, the preconditioner)"""

    def measured(sample: "Sample | None") -> tuple["Sample | None", Any, Preconditioner]:
        sums = task.plan.preconditioner.sums(task.on(sample), theta)
        return sample, sums, task.measure(sample, theta, sums)

    if not (size := task.plan.sample_size):
        return measured(None)
    if tried is not None:
        return measured(tried)
    preview, _, preconditioner = uniform = measured(task.problem.data.preview(size))
    weights = task.totals.class_weights
    adequate = is_representative(task.on(preview), theta, preconditioner) & (weights.min() * size > 20 * weights.sum())
    return when(~adequate, lambda: measured(draw_sample(task.on(None), theta, preconditioner, size)), uniform)


def initial_theta(task: Task, init: Params | None) -> tuple[Array, Array]:
    """(theta, whether it is the cold start). A wild `init` has no curvature to steer by, and is passed over."""
    cold = task.cold_start()
    if init is None:
        return cold, np.True_
    data, penalty = task.problem.data, task.problem.penalty
    theta = shift_origin(to_theta(init), task.centre) * (np.arange(cold.shape[-1]) < data.shape[1] + data.intercept)
    if task.solver.first_order:
        return theta.astype(data.dtype), np.False_
    if penalty.is_smooth:
        theta = sum_to_zero(theta, cold.shape[:-1])
    problem = task.on(data.preview(task.plan.sample_size) if task.plan.sample_size else None)
    worse = problem.evaluate(theta).value > 1.1 * problem.evaluate(cold).value
    return select(worse, cold, theta), worse


def _pilot(task: Task, start: Start) -> Start:
    """Fit the sample, only as closely as it resembles the data."""
    sample = start.sample
    problem = task.on(sample)
    sampling_error = math.prod(start.theta.shape) / problem.data.shape[0]
    number = task.problem.data.dtype.type
    stopping = replace(
        task.stopping, tol=number(sampling_error / 20), ceiling=number(np.inf), max_steps=np.int32(_PILOT_STEPS)
    )
    pilot = replace(
        task, problem=problem, solver=LineSearch(task.plan.memory, _PILOT_STEPS), stopping=stopping, history=History()
    )
    theta = descend(pilot, *begin(pilot, start), start.preconditioner)[0].point.theta
    return Start(theta, sample, task.measure(sample, theta))
