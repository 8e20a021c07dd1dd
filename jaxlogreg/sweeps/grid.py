"""Reading and checking a grid, and telling which of its keys are for the solver."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.scalars import as_seed
from jaxlogreg.inputs.solver import arguments_of
from jaxlogreg.interface.text import unknown
from jaxlogreg.sweeps.axes import describe_value
from jaxlogreg.training.rules.optax_rule import is_optimiser

Grid = dict[str, Any]  # name -> a list of values, or "auto" for a path of strengths
Point = dict[str, Any]  # name -> one value

FIT_KEYS = ("l2", "l1", "prior_std", "seed", "batch_size", "max_steps", "solver")
_FIT_KEYS_UNLESS_THE_SOLVER_HAS_THEM = ("alpha", "l1_ratio", "label_smoothing", "epochs")
GRID_KEYS_OF_THE_FIT = (*FIT_KEYS, *_FIT_KEYS_UNLESS_THE_SOLVER_HAS_THEM, "strength")
_PATH_KEYS = ("l2", "l1", "alpha", "strength")  # whose values may be "auto"
MOST_SETTINGS = 100_000
PATH_LENGTH = 50  # strengths in an "auto" path


def read_grids(grid: Any, keywords: Mapping[str, Any]) -> list[Grid]:
    """Return a grid, or each of a list of them, checked. `keywords` are those that were given beside the grid."""
    given = list(map(_with_lists, grid)) if isinstance(grid, list | tuple) and grid else [grid]
    grids = [_read_grid(each, keywords) for each in given]
    count = sum(map(count_settings, grids))
    if count > MOST_SETTINGS:
        raise ValueError(f"the grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}: sweep it in parts")
    return grids


def count_settings(grid: Grid) -> int:
    """Return the number of combinations of a grid's values."""
    return math.prod(PATH_LENGTH if values == "auto" else len(values) for values in grid.values())


def keys_of_the_fit(penalty: Any, solver: Any) -> tuple[str, ...]:
    """Return the grid keys that are keywords of the fit. Any other key is an argument of the solver."""
    arguments = arguments_of(solver)
    keys = list(FIT_KEYS)
    if is_dataclass(penalty) and not isinstance(penalty, type):
        keys.append("strength")
    if not _takes_any_keyword(solver):
        keys += [name for name in _FIT_KEYS_UNLESS_THE_SOLVER_HAS_THEM if name not in arguments]
    return tuple(keys)


def with_keywords(request: Request, keywords: Point) -> Request:
    """Return the request with some of a point's keywords. The key "strength" stands for that field of `penalty`."""
    keywords = dict(keywords)
    if "strength" in keywords:
        keywords["penalty"] = replace(request.penalty, strength=keywords.pop("strength"))
    return replace(request, **keywords)


def _takes_any_keyword(solver: Any) -> bool:
    return any(argument.kind is argument.VAR_KEYWORD for argument in arguments_of(solver).values())


def _with_lists(point: Any) -> Any:
    """Return an item of a list of grids, in which a key may have one value, with a list for every key."""

    def is_one_value(name: str, value: Any) -> bool:
        if isinstance(value, str):
            return not (value == "auto" and name in _PATH_KEYS)
        is_a_random_key = name == "seed" and as_seed(value) is not value
        return is_a_random_key or not np.iterable(value) or isinstance(value, Mapping) or is_optimiser(value)

    if not isinstance(point, Mapping):
        return point
    return {name: [value] if is_one_value(name, value) else value for name, value in point.items()}


def _read_grid(given: Any, keywords: Mapping[str, Any]) -> Grid:
    """Return one grid, with each key's values in a list of plain Python values."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"grid is empty or is not a dict: it should be like {{'l2': [0.1, 1, 10]}}, but is {given!r}")
    fit_keys = keys_of_the_fit(keywords.get("penalty"), keywords.get("solver"))
    grid: Grid = {}
    for name, values in given.items():
        if name in keywords:
            raise ValueError(f"{name} is given both in the grid and as a keyword: give it in only one")
        is_a_path = isinstance(values, str) and values == "auto" and name in _PATH_KEYS and name in fit_keys
        grid[name] = values if is_a_path else _read_values(name, values)
    for solver, name in itertools.product(grid.get("solver", [keywords.get("solver")]), grid):
        _check_key(name, solver, keywords.get("penalty"), names_the_solver="solver" in grid)
    return grid


def _read_values(name: str, values: Any) -> list[Any]:
    """Return the values of one key. NumPy's and JAX's numbers become Python's."""
    if isinstance(values, str) or not np.iterable(values):
        raise ValueError(f"grid[{name!r}] must be a list of values, but is {values!r}")
    if name == "seed":
        values = map(as_seed, values)
    elif hasattr(values, "shape"):
        values = np.asarray(values)
    listed = [value.item() if getattr(value, "shape", None) == () else value for value in values]
    if not listed:
        raise ValueError(f"grid[{name!r}] is empty")
    return listed


def _check_key(name: str, solver: Any, penalty: Any, names_the_solver: bool) -> None:
    """Raise `ValueError` for a key that is neither a keyword of the fit nor an argument of the solver."""
    arguments = arguments_of(solver)
    known = [*keys_of_the_fit(penalty, solver), *arguments]
    if name in known or _takes_any_keyword(solver):
        return
    message = unknown("grid key", name, known)
    if names_the_solver:
        message = f"for the solver {describe_value(solver)}, {message}"
    if not arguments:
        message += " To vary an optimiser's arguments, pass the function that makes it, as in solver=optax.adam."
    raise ValueError(message)
