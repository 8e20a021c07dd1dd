"""The keyword `solver`: a name, a `GradientDescent`, an optax optimiser, or a function that makes one."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlogreg.arrays import is_traced
from jaxlogreg.inputs.scalars import check_number
from jaxlogreg.solvers.options import NAMED_SOLVERS
from jaxlogreg.training.rules.family import GridOptimiser
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.optax_rule import is_optimiser

_RUN_ARGUMENTS = ("batch_size", "max_steps")  # a function that makes a solver is given these, if it names them


def arguments_of(solver: Any) -> Mapping[str, inspect.Parameter]:
    """Return the arguments that a grid may give a solver: a function's, or the fields of a `GradientDescent`."""
    function = GradientDescent if isinstance(solver, GradientDescent) else solver
    if not callable(function):
        return {}
    return (_cached_signature if inspect.isfunction(function) else inspect.signature)(function).parameters


_cached_signature = functools.lru_cache(8)(inspect.signature)  # a long list of points asks for it at each one


def run_arguments_of(solver: Any) -> list[str]:
    """Return which of `batch_size` and `max_steps` a function that makes a solver takes, and has not been given."""
    arguments = arguments_of(solver)
    return [name for name in _RUN_ARGUMENTS if name in arguments and name not in getattr(solver, "keywords", {})]


def needs_only_run_arguments(solver: Any) -> bool:
    """Return whether `solver` is a function that can make a solver from `batch_size` and `max_steps` alone."""
    if not (names := run_arguments_of(solver)):
        return False
    others = [each for name, each in arguments_of(solver).items() if name not in names]
    return all(
        each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in others
    )


def check_solver(solver: Any) -> None:
    if isinstance(solver, GradientDescent):
        rate, decay = solver.learning_rate, solver.weight_decay
        if not (rate is None or callable(rate)):
            check_number("learning_rate", rate, "a positive number or a schedule", lambda rate: 0 < rate < np.inf)
        check_number("weight_decay", decay, "at least 0 and below 1", lambda decay: 0 <= decay < 1)
        if callable(rate) and not is_traced(decay) and decay:
            raise ValueError("weight_decay with a schedule has no fixed optimum (it acts as l2 = decay / rate): use l2")
    elif callable(solver):
        if not needs_only_run_arguments(solver):
            name = getattr(solver, "__name__", solver)
            raise ValueError(
                f"solver is the function {name}: call it, as in optax.adam(0.01), "
                "or put its arguments in the grid of a sweep"
            )
    elif not (is_optimiser(solver) or isinstance(solver, GridOptimiser) or solver in NAMED_SOLVERS):
        raise ValueError(
            f"unknown solver {solver!r}: use one of {NAMED_SOLVERS}, GradientDescent() or an optax optimiser"
        )
