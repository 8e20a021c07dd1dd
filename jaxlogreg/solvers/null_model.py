"""The fit with every coefficient at zero."""

from dataclasses import replace

from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sparsity import L1
from jaxlogreg.solvers.driver import minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.problem import Point, Problem
from jaxlogreg.solvers.start import find_start
from jaxlogreg.solvers.task import make_task


def fit_null_model(problem: Problem) -> Point:
    """With offsets the intercept has no closed form. An L1 penalty that nothing overcomes holds the rest at zero."""
    options = Options("lbfgs", label_smoothing=problem.likelihood.smoothing or 0.0, tol=1e-20)
    task = make_task(problem.data, problem.likelihood.n_classes, Penalty(0.0, L1(1e30)), options)
    task = replace(task, plan=replace(task.plan, preconditioner=Diagonal, sample_size=None))
    return minimise(task, find_start(task)).search.point
