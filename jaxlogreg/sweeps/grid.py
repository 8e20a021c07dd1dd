"""A grid of settings."""

import functools
import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.scalars import as_seed
from jaxlogreg.inputs.solver import TOLD
from jaxlogreg.inputs.strengths import read_penalty, spread_of
from jaxlogreg.interface.text import unknown
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.problem import Totals
from jaxlogreg.solvers.dispatch import fit_null_model
from jaxlogreg.sweeps.axes import describe_value
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.optax_rule import AtRate, is_optimiser

FIT_KEYS = ("l2", "l1", "prior_std", "seed", "batch_size", "max_steps", "solver")
_UNLESS_THE_SOLVERS = ("alpha", "l1_ratio", "label_smoothing", "epochs")  # which may name its own arguments
_PATHS = ("l2", "l1", "alpha", "strength")  # the keys whose values may be "auto"
MOST_SETTINGS = 100_000
_LEAST_L1_RATIO = 0.001  # a path of ridge penalties starts as if it had this, as glmnet's does
_PATH_LENGTH, _PATH_DECADES = 50, 3
_WIDEST_PRIOR = 30  # in log odds: the spread that the weakest ridge of a path allows the rows, before they are seen


def read_grids(grid: Any, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a grid, or each of a list of them. In a list, a key may have one value in place of a list of them."""
    grids = [
        _read_grid(one, keywords)
        for one in (map(_as_grid, grid) if isinstance(grid, list | tuple) and grid else [grid])
    ]
    if (count := sum(map(count_settings, grids))) > MOST_SETTINGS:
        raise ValueError(f"the grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}")
    return grids


def _as_grid(point: Any) -> Any:
    def is_one_value(name: str, value: Any) -> bool:
        if isinstance(value, str):
            return not (value == "auto" and name in _PATHS)
        is_key = name == "seed" and as_seed(value) is not value
        return is_key or not np.iterable(value) or isinstance(value, Mapping) or is_optimiser(value)

    if not isinstance(point, Mapping):
        return point
    return {name: [value] if is_one_value(name, value) else value for name, value in point.items()}


def _read_grid(grid: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """name -> its values as a list, or "auto" for a path. `keywords` are those given beside the grid."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f"grid is empty or is not a dict: it should be like {{'l2': [0.1, 1, 10]}}, but is {grid!r}")
    own_keys = _own_keys(keywords.get("penalty"), keywords.get("solver"))
    axes: dict[str, Any] = {}
    for name, values in grid.items():
        if name in keywords:
            raise ValueError(f"{name} is given both in the grid and as a keyword")
        if isinstance(values, str) and values == "auto" and name in _PATHS and name in own_keys:
            axes[name] = values
        elif isinstance(values, str) or not np.iterable(values):
            raise ValueError(f"grid[{name!r}] must be a list of values, but is {values!r}")
        elif not (listed := list(map(_plain, map(as_seed, values) if name == "seed" else _iterable(values)))):
            raise ValueError(f"grid[{name!r}] is empty")
        else:
            axes[name] = listed
    for solver, name in itertools.product(axes.get("solver", [keywords.get("solver")]), grid):
        arguments, own_keys = _solver_arguments(solver), _own_keys(keywords.get("penalty"), solver)
        if name not in (*own_keys, *arguments) and all(
            each.kind is not each.VAR_KEYWORD for each in arguments.values()
        ):
            hint = " To vary an optimiser's arguments, pass the function that makes it, as in solver=optax.adam."
            whose = f"for the solver {describe_value(solver)}, " * ("solver" in axes)
            raise ValueError(whose + unknown("grid key", name, [*own_keys, *arguments]) + hint * (not arguments))
    return axes


def count_settings(axes: dict[str, Any]) -> int:
    return math.prod(_PATH_LENGTH if values == "auto" else len(values) for values in axes.values())


def points_of(
    grids: list[dict[str, Any]], request: Request, shared_data: SharedData, encoding: Encoding
) -> list[dict[str, Any]]:
    """Return every combination of each grid, with "auto" spelled out and the last key changing fastest."""

    @functools.cache
    def entry(name: str) -> float:
        return _entry(_with_keywords(replace(request, l1_ratio=1.0), {name: 1.0}), shared_data, encoding)

    def path(name: str) -> list[float]:
        return (
            _ridge_path(request, shared_data)
            if name == "l2"
            else (entry(name) * np.logspace(0, -_PATH_DECADES, _PATH_LENGTH)).tolist()
        )

    points = []
    for axes in grids:
        for values in itertools.product(*(path(name) if values == "auto" else values for name, values in axes.items())):
            point = dict(zip(axes, values, strict=True))
            if axes.get("alpha") == "auto":
                point["alpha"] /= max(point.get("l1_ratio", request.l1_ratio), _LEAST_L1_RATIO)
            points.append(point)
    return points


def _ridge_path(request: Request, shared_data: SharedData) -> list[float]:
    """Return strengths from ten times all the rows' curvature, which leaves next to nothing, down to a vague prior."""
    rows, totals = (
        shared_data.rows,
        shared_data.totals or Totals.of(shared_data.rows, likelihood_for(shared_data.n_classes)),
    )
    variances = np.ones(rows.shape[1]) if request.standardize else spread_of(rows)[0, 0, :-1] ** 2
    strongest = 10 * totals.curvature.item() / shared_data.n_classes * variances.sum()
    typical_total = min(variances.sum(), len(variances) * np.median(variances))  # whatever a few columns' units
    weakest = (totals.squared_weights / totals.weight).item() * typical_total / _WIDEST_PRIOR**2
    divisor = totals.weight.item() if request.reduction == "mean" else 1.0
    return (np.geomspace(strongest, weakest, _PATH_LENGTH) / divisor).tolist()


def _entry(at_strength_one: Request, shared_data: SharedData, encoding: Encoding) -> float:
    """The strength at which the first penalised coefficient enters the fit of the others."""
    options = Request("lbfgs", reduction=at_strength_one.reduction, label_smoothing=at_strength_one.label_smoothing)
    problem = shared_data.task(Setting(read_penalty(at_strength_one, encoding), options)).problem
    if (penalty := problem.penalty.nonsmooth) is None or not (held := penalty.strength[0, 0] > 0).any():
        raise ValueError('"auto" is a path of penalties, and no feature is penalised')
    ratio = penalty.entry_ratio(fit_null_model(problem, ~held[:-1]).gradient)
    return float(ratio[..., held].max() * (1 + np.sqrt(problem.eps)))


def as_requests(request: Request, points: list[dict[str, Any]], n_rows: int) -> list[Request]:
    """Return the request with each point's keywords. Points that give the solver the same arguments share it."""
    made: dict[tuple[Any, ...], Any] = {}
    families: dict[tuple[Any, ...], Any] = {}

    def in_its_family(solver: Any, factory: Any, arguments: dict[str, Any]) -> Any:
        """Only optax's own functions are known to treat a traced rate as they do a number."""
        others = {name: value for name, value in arguments.items() if name != "learning_rate"}
        of_optax = str(getattr(getattr(factory, "func", factory), "__module__", "")).startswith("optax.")
        if not (of_optax and callable(factory) and isinstance(rate := arguments.get("learning_rate"), float)):
            return solver
        family = families.setdefault(_identity(factory, others), functools.partial(factory, **others))
        return AtRate(solver.init, solver.update, family, rate)

    def at(point: dict[str, Any]) -> Request:
        own = _with_keywords(request, point)
        own_keys = _own_keys(own.penalty, own.solver)
        arguments = {name: value for name, value in point.items() if name not in own_keys}
        if _solver_arguments(own.solver).keys() & TOLD - getattr(own.solver, "keywords", {}).keys():
            return replace(own, solver=functools.partial(own.solver, **arguments)).on(n_rows)
        if (key := _identity(own.solver, arguments)) not in made:
            made[key] = in_its_family(_made(own.solver, arguments), own.solver, arguments)
        return replace(own, solver=made[key]).on(n_rows)

    return list(map(at, points))


def _identity(solver: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Return a key that points share if they give one solver the same objects, under the same names."""
    return id(solver), *arguments, *map(id, arguments.values())


def _own_keys(penalty: Any, solver: Any) -> tuple[str, ...]:
    """Those that are not for the solver."""
    arguments = _solver_arguments(solver)
    free = () if any(each.kind is each.VAR_KEYWORD for each in arguments.values()) else _UNLESS_THE_SOLVERS
    strength = ["strength"] * (is_dataclass(penalty) and not isinstance(penalty, type))
    return (*FIT_KEYS, *strength, *(name for name in free if name not in arguments))


def _with_keywords(request: Request, point: dict[str, Any]) -> Request:
    own_keys = _own_keys(request.penalty, point.get("solver", request.solver))
    keywords = {name: value for name, value in point.items() if name in own_keys}
    if "strength" in keywords:
        keywords["penalty"] = replace(request.penalty, strength=keywords.pop("strength"))
    return replace(request, **keywords)


def _made(solver: Any, arguments: dict[str, Any]) -> Any:
    if isinstance(solver, GradientDescent):
        return replace(solver, **arguments)
    if not callable(solver):
        return solver
    try:
        _signature(solver).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"the grid must give the solver its arguments, or functools.partial must: {error}") from error
    return solver(**arguments)


def _solver_arguments(solver: Any) -> Mapping[str, inspect.Parameter]:
    factory = GradientDescent if isinstance(solver, GradientDescent) else solver
    return _signature(factory).parameters if callable(factory) else {}


def _signature(factory: Any) -> inspect.Signature:
    """A grid asks for a function's several times at each point."""
    return _of_function(factory) if inspect.isfunction(factory) else inspect.signature(factory)


_of_function = functools.lru_cache(8)(inspect.signature)


def _iterable(values: Any) -> Any:
    return np.asarray(values) if hasattr(values, "shape") else values


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
