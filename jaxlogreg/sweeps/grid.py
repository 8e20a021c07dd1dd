"""A grid of settings."""

import functools
import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.first_order.gradient_descent import GradientDescent
from jaxlogreg.solvers.first_order.optax_rule import Family, InFamily, is_optimiser
from jaxlogreg.solvers.null_model import fit_null_model
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.request import Request
from jaxlogreg.solvers.task import make_task
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.text import unknown

FIT_KEYS = ("l2", "l1", "prior_std", "seed", "batch_size")
MOST_SETTINGS = 100_000
_PATH_LENGTH, _PATH_DECADES = 50, 3


def read_grids(grid: Any, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    grids = [_read_grid(one, keywords) for one in (grid if isinstance(grid, list) and grid else [grid])]
    if any(axes.keys() != grids[0].keys() for axes in grids):
        raise ValueError("each of a list of grids must have the same keys")
    return grids


def _read_grid(grid: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """name -> its values as a list, or "auto" for an L1 path. `keywords` are those given beside the grid."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f"grid is empty or is not a dict: it should be like {{'l2': [0.1, 1, 10]}}, but is {grid!r}")
    solver = keywords.get("solver")
    arguments = _solver_arguments(solver)
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    axes: dict[str, Any] = {}
    for name, values in grid.items():
        if name not in FIT_KEYS and name not in arguments and not takes_any:
            hint = (
                ""
                if arguments
                else " To vary an optimiser's arguments, pass the function that makes it, as in solver=optax.adam."
            )
            raise ValueError(unknown("grid key", name, [*FIT_KEYS, *arguments]) + hint)
        if name in keywords:
            raise ValueError(f"{name} is given both in the grid and as a keyword")
        if isinstance(values, str) and (name, values) == ("l1", "auto"):
            axes[name] = values
        elif isinstance(values, str) or not np.iterable(values):
            raise ValueError(f"grid[{name!r}] must be a list of values, but is {values!r}")
        elif not (listed := [_plain(value) for value in (np.asarray(values) if hasattr(values, "shape") else values)]):
            raise ValueError(f"grid[{name!r}] is empty")
        else:
            axes[name] = listed
    if (count := count_settings(axes)) > MOST_SETTINGS:
        raise ValueError(f"the grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}")
    return axes


def count_settings(axes: dict[str, Any]) -> int:
    return math.prod(_PATH_LENGTH if values == "auto" else len(values) for values in axes.values())


def l1_path(batch: Batch) -> list[float]:
    """Down from the strength at which the first coefficient enters: the largest slope of the null model."""
    problem = make_task(batch.rows, batch.n_classes, Penalty(0.0), Options("lbfgs"), batch.totals).problem
    entry = np.abs(fit_null_model(problem).gradient[..., :-1]).max() * (1 + np.sqrt(np.finfo(batch.rows.dtype).eps))
    return list(map(float, entry * np.logspace(0, -_PATH_DECADES, _PATH_LENGTH)))


def product(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination, with the last key changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def as_requests(request: Request, points: list[dict[str, Any]]) -> list[Request]:
    """With each point's keywords. The solver's arguments go into the solver."""
    families: dict[Any, Family] = {}

    def at(point: dict[str, Any]) -> Request:
        own = replace(request, **{name: value for name, value in point.items() if name in FIT_KEYS})
        arguments = {name: value for name, value in point.items() if name not in FIT_KEYS}
        return replace(own, solver=_made(own.solver, arguments, families))

    return list(map(at, points))


def _made(solver: Any, arguments: dict[str, Any], families: dict[Any, Family]) -> Any:
    if isinstance(solver, GradientDescent):
        return replace(solver, **arguments)
    if not callable(solver):
        return solver
    try:
        inspect.signature(solver).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"the grid must give the solver its arguments, or functools.partial must: {error}") from error
    made = solver(**arguments)
    if not is_optimiser(made):
        return made
    numbers = {name: value for name, value in arguments.items() if isinstance(value, float)}
    rest = {name: value for name, value in arguments.items() if name not in numbers}
    key = id(solver), *((name, id(value)) for name, value in rest.items())
    family = families.setdefault(key, Family(functools.partial(solver, **rest)))
    return InFamily(made, family, numbers)


def as_column(values: list[Any]) -> np.ndarray:
    """Numbers as an array of numbers; schedules, None and mixtures as objects."""
    alike = len({np.shape(value) for value in values}) == 1 and all(
        np.asarray(value).dtype.kind in "biuf" for value in values
    )
    return np.array(values) if alike else np.fromiter(values, object)


def _solver_arguments(solver: Any) -> Mapping[str, inspect.Parameter]:
    factory = GradientDescent if isinstance(solver, GradientDescent) else solver
    return inspect.signature(factory).parameters if callable(factory) else {}


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
