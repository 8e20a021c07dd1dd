"""The fit with the coefficients at zero."""

from dataclasses import replace

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sparsity import L1
from jaxlogreg.solvers.driver import minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.run import run_task
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.task import make_task


def fit_null_model(problem: Problem, spared: Array = False) -> Point:
    """Of the intercept, and any `spared` features. An L1 penalty that nothing overcomes holds the rest at zero."""
    options = Options("lbfgs", label_smoothing=problem.likelihood.smoothing or 0.0, tol=1e-20)
    task = make_task(problem.data, problem.likelihood.n_classes, Penalty(0.0, L1(np.where(spared, 0, 1e30))), options)
    if np.any(spared):
        return run_task(task, options).search.point
    task = replace(task, plan=replace(task.plan, preconditioner=Diagonal, sample_size=None))
    return minimise(task, find_start(task)).search.point
