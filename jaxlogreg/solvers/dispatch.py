"""The entry to the exact solvers. It chooses where a task starts, and on which columns the task is solved."""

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
from jaxlogreg.solvers.rounds import begin, for_all_members, paused_if_done
from jaxlogreg.solvers.runners.host import descend
from jaxlogreg.solvers.runners.resident import Resident
from jaxlogreg.solvers.start import initial_theta, with_preconditioner
from jaxlogreg.solvers.state import Ending, Observer, WarmStart
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.wide import minimise_in_the_span, suits_the_span
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets

_PILOT_STEPS = 12  # few, because a sample can be separated where the data are not
_PILOT_GAP = 1 / 20  # times Q / rows, which is about the gap between the optima of the sample and of all the rows
_PROHIBITIVE_L1 = 1e30  # no gradient overcomes this strength, so it holds a coefficient at zero


def minimise(task: Task, start: WarmStart, observe: Observer | None = None) -> Ending:
    """Solve the task, and return the ending once every member has a status.

    A wide problem is solved on fewer columns: in the span of its rows under a ridge, or on working sets under L1.
    """
    if suits_the_span(task):
        ending = minimise_in_the_span(task, start, observe)
        if ending is not None:
            return ending
    start = start._replace(span=None)
    if suits_working_sets(task):
        ending = minimise_in_working_sets(task, start, observe)
    else:
        ending = task.plan.runner.minimise(task, start, observe)
    return with_separation_found(task, ending)


def find_start(task: Task, init: Params | None = None) -> tuple[WarmStart, Array]:
    """Return (a start, the number of passes that finding it cost).

    The start is `init`, if that is given and usable. Otherwise it is a fit to a sample of tall data, or the base rates.
    """
    theta, cold = initial_theta(task, init)
    if not task.plan.pilot:
        return WarmStart(theta), 0.0
    start = with_preconditioner(task, for_all_members(task, WarmStart(theta)))
    theta, steps = when(cold, lambda: _fit_to_the_sample(task, start), (theta, np.zeros((1, 1, 1), np.int32)))
    share = task.on(start.sample).data.shape[0] / task.problem.data.shape[0]
    return WarmStart(theta, sample=start.sample), share * (steps + 1)


def fit_null_model(problem: Problem, free_features: Array = False) -> Point:
    """Fit the intercept and the features that `free_features` flags, with every other coefficient held at zero."""
    options = Options("lbfgs", label_smoothing=problem.likelihood.smoothing or 0.0, tol=1e-20)
    penalty = Penalty(0.0, Lasso(np.where(free_features, 0, _PROHIBITIVE_L1)))
    task = make_task(problem.data, problem.likelihood.n_classes, penalty, options)
    if np.any(free_features):
        return minimise(task, find_start(task)[0]).point
    runner = Resident() if task.plan.runner.compiles else task.plan.runner
    plan = replace(task.plan.without_class_blocks(), runner=runner, preconditioner=Diagonal, sample_size=None)
    return runner.minimise(replace(task, plan=plan), WarmStart(task.cold_start())).point


def _fit_to_the_sample(task: Task, start: WarmStart) -> tuple[Array, Array]:
    """Fit the sample roughly, and return (theta, the number of steps).

    The sample's optimum is only an estimate of the true one, so the fit stops once its gap is small beside that error.
    """
    problem = task.on(start.sample)
    tol = _PILOT_GAP * math.prod(problem.theta_shape) / problem.data.shape[0]
    stopping = replace(task.stopping, tol=tol, ceiling=np.inf, max_steps=np.int32(_PILOT_STEPS))
    method = replace(task.method, window=_PILOT_STEPS)  # type: ignore[type-var]
    pilot = replace(task, problem=problem, method=method, stopping=stopping)
    state = begin(pilot, start)
    if is_traced(state):
        state = while_any(
            lambda state: ~state.paused, state, lambda state: paused_if_done(pilot, method.step(pilot, state))
        )
    else:
        state = descend(pilot, state)
    return state.point.theta, state.steps
