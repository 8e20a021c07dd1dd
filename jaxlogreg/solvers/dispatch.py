"""The way in to the solvers: where a task starts, and which loop runs it."""

import math
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.control import when
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.solvers.compiled import Observer
from jaxlogreg.solvers.driver import begin, descend, minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.start import initial_theta, with_preconditioner
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.task import Recording, Task
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets

_PILOT_STEPS = 12  # few, because a sample can be separated where the data are not
_PILOT_GAP = 1 / 20  # of Q / rows, which is about how far the sample's optimum is from that of all the rows
_NEVER_OVERCOME = 1e30  # a strength


def run(task: Task, start: WarmStart, observe: Observer | None = None) -> State:
    """Return the state in which every member has a verdict."""
    return minimise_in_working_sets(task, start) if suits_working_sets(task) else minimise(task, start, observe)


def find_start(task: Task, init: Params | None = None) -> WarmStart:
    """Return the start of a single fit: `init`, or for tall data a fit to a sample, or else the base rates."""
    theta, cold = initial_theta(task, init)
    rows = task.problem.data
    if (
        task.plan.blind
        and init is None
        and isinstance(rows, Rows)
        and rows.offset is None
        and not rows.placement.traced
    ):
        known = task.problem.penalty.is_smooth and task.stopping.max_steps > 0  # at zero the loss needs no pass
        return WarmStart(theta, Point(theta, task.stopping.null_loss, theta) if known else None)
    if not task.plan.pilot:
        return WarmStart(theta)
    start = with_preconditioner(task, WarmStart(theta))
    theta = when(cold, lambda: _fit_to_the_sample(task, start), theta)
    return WarmStart(theta, sample=start.sample)


def fit_null_model(problem: Problem, spared: Array = False) -> Point:
    """Return the fit of the intercept and any `spared` features, with the other coefficients at zero."""
    options = Options("lbfgs", label_smoothing=problem.likelihood.smoothing or 0.0, tol=1e-20)
    penalty = Penalty(0.0, Lasso(np.where(spared, 0, _NEVER_OVERCOME)))
    task = make_task(problem.data, problem.likelihood.n_classes, penalty, options)
    if np.any(spared):
        return run(task, find_start(task)).point
    task = replace(
        task, plan=replace(task.plan, preconditioner=Diagonal, sample_size=None, class_blocks=False, cheap=False)
    )
    return minimise(task, WarmStart(task.cold_start())).point


def _fit_to_the_sample(task: Task, start: WarmStart) -> Array:
    """Fit it only as closely as it resembles the data."""
    problem = task.on(start.sample)
    tol = _PILOT_GAP * math.prod(problem.theta_shape) / problem.data.shape[0]
    stopping = replace(task.stopping, tol=tol, ceiling=np.inf, max_steps=np.int32(_PILOT_STEPS))
    solver = replace(task.solver, window=_PILOT_STEPS)  # type: ignore[type-var]
    pilot = replace(task, problem=problem, solver=solver, stopping=stopping, recording=Recording())
    return descend(pilot, begin(pilot, start)).point.theta
