"""The keyword `solver`: a name, a `GradientDescent`, an optax optimiser, or a function that makes one."""

import inspect
from typing import Any

import numpy as np

from jaxlogreg.arrays import is_traced
from jaxlogreg.inputs.scalars import check_number
from jaxlogreg.solvers.options import NAMED_SOLVERS
from jaxlogreg.training.rules.family import GridOptimiser
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.optax_rule import is_optimiser

TOLD = ("batch_size", "max_steps")  # to a function that makes a solver, if it names them


def asks_to_be_told(solver: Any) -> list[str]:
    """Return what a function that makes a solver asks to be told, if it needs nothing else."""
    if not callable(solver):
        return []
    arguments, bound = inspect.signature(solver).parameters, getattr(solver, "keywords", {})
    told = [name for name in TOLD if name in arguments and name not in bound]
    lacking = (each for name, each in arguments.items() if each.default is each.empty and name not in told)
    return [] if any(each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in lacking) else told


def check_solver(solver: Any) -> None:
    if isinstance(solver, GradientDescent):
        rate, decay = solver.learning_rate, solver.weight_decay
        if not (rate is None or callable(rate)):
            check_number("learning_rate", rate, "a positive number or a schedule", lambda rate: 0 < rate < np.inf)
        check_number("weight_decay", decay, "at least 0 and below 1", lambda decay: 0 <= decay < 1)
        if callable(rate) and not is_traced(decay) and decay:
            raise ValueError("weight_decay with a schedule has no fixed optimum (it acts as l2 = decay / rate): use l2")
    elif callable(solver):
        if not asks_to_be_told(solver):
            name = getattr(solver, "__name__", solver)
            raise ValueError(f"solver is the function {name}: call it, as in optax.adam(0.01)")
    elif not (is_optimiser(solver) or isinstance(solver, GridOptimiser) or solver in NAMED_SOLVERS):
        raise ValueError(
            f"unknown solver {solver!r}: use one of {NAMED_SOLVERS}, GradientDescent() or an optax optimiser"
        )
