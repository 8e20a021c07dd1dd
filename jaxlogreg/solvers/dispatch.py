"""The way in to the exact solvers: where a task starts, and on which columns it is solved."""

import functools
import math
from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array, is_traced
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.runtime.control import when, while_any
from jaxlogreg.solvers.convergence.wide_separation import with_separation_found
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.rounds import begin, for_all_members, step
from jaxlogreg.solvers.runners.host import descend
from jaxlogreg.solvers.runners.resident import Resident
from jaxlogreg.solvers.start import initial_theta, with_preconditioner
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import minimise_in_the_span, suits_the_span
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets

_PILOT_STEPS = 12  # few, because a sample can be separated where the data are not
_PILOT_GAP = 1 / 20  # of Q / rows, which is about how far the sample's optimum is from that of all the rows
_NEVER_OVERCOME = 1e30  # a strength


def minimise(task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
    """Return the ending once every member has a verdict."""
    if suits_the_span(task) and (ending := minimise_in_the_span(task, start, observe)):
        return ending
    solve = minimise_in_working_sets if suits_working_sets(task) else task.plan.runner.minimise
    return with_separation_found(task, solve(task, start._replace(span=None), observe))


def find_start(task: Task, init: Params | None = None) -> tuple[WarmStart, Array]:
    """Return a start, and the passes that it cost: `init`, or for tall data a fit to a sample, or the base rates."""
    theta, cold = initial_theta(task, init)
    if not task.plan.pilot:
        return WarmStart(theta), 0.0
    start = with_preconditioner(task, for_all_members(task, WarmStart(theta)))
    theta, steps = when(cold, lambda: _fit_to_the_sample(task, start), (theta, np.zeros((1, 1, 1), np.int32)))
    share = task.on(start.sample).data.shape[0] / task.problem.data.shape[0]
    return WarmStart(theta, sample=start.sample), share * (steps + 1)


def fit_null_model(problem: Problem, spared: Array = False) -> Point:
    """Return the fit of the intercept and any `spared` features, with the other coefficients at zero."""
    options = Options("lbfgs", label_smoothing=problem.likelihood.smoothing or 0.0, tol=1e-20)
    penalty = Penalty(0.0, Lasso(np.where(spared, 0, _NEVER_OVERCOME)))
    task = make_task(problem.data, problem.likelihood.n_classes, penalty, options)
    if np.any(spared):
        return minimise(task, find_start(task)[0]).point
    runner = Resident() if task.plan.runner.compiles else task.plan.runner
    plan = replace(task.plan, runner=runner, preconditioner=Diagonal, sample_size=None, class_blocks=False)
    return runner.minimise(replace(task, plan=plan), WarmStart(task.cold_start())).point


def _fit_to_the_sample(task: Task, start: WarmStart) -> tuple[Array, Array]:
    """Return (theta, steps) of a fit that is only as close to the sample's optimum as that is to the data's."""
    problem = task.on(start.sample)
    tol = _PILOT_GAP * math.prod(problem.theta_shape) / problem.data.shape[0]
    stopping = replace(task.stopping, tol=tol, ceiling=np.inf, max_steps=np.int32(_PILOT_STEPS))
    method = replace(task.method, window=_PILOT_STEPS)  # type: ignore[type-var]
    pilot = replace(task, problem=problem, method=method, stopping=stopping)
    state = begin(pilot, start)
    if is_traced(state):
        state = while_any(lambda state: ~state.paused, state, functools.partial(step, pilot))
    else:
        state = descend(pilot, state)
    return state.point.theta, state.steps
