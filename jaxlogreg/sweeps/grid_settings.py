"""From the points of a grid to settings: a penalty, checked keywords and a solver for each point.

A grid may have thousands of points. So points that agree in their penalty, their keywords or their solver share one
object for it, which is made and checked once.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.scopes import Scope
from jaxlogreg.sweeps.grid import Point, keys_of_the_fit, with_keywords
from jaxlogreg.sweeps.settings import PENALTY_KEYS, Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.training.rules import layer_like
from jaxlogreg.training.rules.family import GridOptimiser
from jaxlogreg.training.rules.gradient_descent import GradientDescent
from jaxlogreg.training.rules.optax_rule import is_optimiser


class SplitPoint(NamedTuple):
    """A point of a grid, with its keys sorted by what they are for."""

    penalty: Point
    keywords: Point  # the other keywords of the fit
    solver: Any  # as it was given: it may be a function that makes one
    arguments: Point  # of that function, or fields of a `GradientDescent`


def settings_of(
    points: Sequence[Point], request: Request, shared_data: SharedData, encoding: Encoding, n_rows: int
) -> list[Setting]:
    """Return a setting for each point. Call it under the user's own settings of JAX, since it calls their functions."""
    split = split_points(points, request)
    requests = _once_for_each_value([each.keywords for each in split], functools.partial(with_keywords, request))
    solvers = _solvers(_with_run_arguments(split, requests, n_rows), shared_data)

    checked: dict[tuple[int, int], Request] = {}
    options = []
    for own, solver in zip(requests, solvers, strict=True):
        kind = id(own), id(solver.family if isinstance(solver, GridOptimiser) else solver)
        if kind not in checked:
            checked[kind] = own.with_solver(solver).for_rows(n_rows)
        options.append(checked[kind].with_solver(solver))

    def penalty_of(keywords: Point) -> Penalty:
        return read_penalty(with_keywords(request, keywords), encoding)

    with shared_data.data.placement.arithmetic():
        penalties = _once_for_each_value([each.penalty for each in split], penalty_of)
    return list(map(Setting, penalties, options, points))


def split_points(points: Sequence[Point], request: Request) -> list[SplitPoint]:
    """Return each point, with its keys sorted by what they are for."""
    split, fit_keys = [], dict[int, tuple[str, ...]]()
    for point in points:
        solver = point.get("solver", request.solver)
        if id(solver) not in fit_keys:
            fit_keys[id(solver)] = keys_of_the_fit(request.penalty, solver)
        own = SplitPoint({}, {}, solver, {})
        for name, value in point.items():
            if name not in fit_keys[id(solver)]:
                own.arguments[name] = value
            elif name in PENALTY_KEYS:
                own.penalty[name] = value
            else:
                own.keywords[name] = value
        split.append(own)
    return split


def _with_run_arguments(points: list[SplitPoint], requests: list[Request], n_rows: int) -> list[SplitPoint]:
    """Return the points, with `batch_size` and `max_steps` among the arguments of any solver that names them."""
    distinct = {id(request): request for request in requests}  # a request has its solver among its keywords
    extra = {key: request.run_arguments(n_rows) for key, request in distinct.items()}
    pairs = zip(points, requests, strict=True)
    return [point._replace(arguments=point.arguments | extra[id(request)]) for point, request in pairs]


def _solvers(points: list[SplitPoint], shared_data: SharedData) -> list[Any]:
    """Return each point's solver."""
    alike = defaultdict(list)  # points that differ at most in their solvers' floating-point arguments
    for index, (_, _, solver, arguments) in enumerate(points):
        others = tuple((name, float if isinstance(value, float) else _key(value)) for name, value in arguments.items())
        alike[id(solver), others].append(index)
    solvers = [None] * len(points)
    for indices in alike.values():
        made = _solvers_that_differ_in_numbers(
            points[indices[0]].solver, [points[i].arguments for i in indices], shared_data
        )
        for index, solver in zip(indices, made, strict=True):
            solvers[index] = solver
    return solvers


def _solvers_that_differ_in_numbers(given: Any, arguments: list[Point], shared_data: SharedData) -> list[Any]:
    """Return the solvers for some arguments of one function: one traced family if it can be, and else each built."""
    first = arguments[0]
    example = _made(given, first)
    floats = [name for name, value in first.items() if isinstance(value, float)]
    names = tuple(name for name in floats if any(own[name] != first[name] for own in arguments))
    family = None
    if names and is_optimiser(example):
        data, scope = shared_data.data, Scope.current()
        like = layer_like(data.shape[1], shared_data.outputs, data.placement.dtype)
        with data.placement.arithmetic():
            family = shared_data.traces.family_of(functools.partial(given, **first), names, example, scope, like)

    def solver_at(numbers: Point) -> Any:
        if family:
            return GridOptimiser(family, tuple(numbers.values()))
        is_first = all(number == first[name] for name, number in numbers.items())
        return example if is_first else _made(given, first | numbers)

    return _once_for_each_value([{name: own[name] for name in names} for own in arguments], solver_at)


def _made(solver: Any, arguments: Point) -> Any:
    """Return the solver that a point's arguments make."""
    if isinstance(solver, GradientDescent):
        return replace(solver, **arguments)
    if not callable(solver):
        return solver
    try:
        inspect.signature(solver).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"the grid must give the solver its arguments, or functools.partial must: {error}") from error
    return solver(**arguments)


def _once_for_each_value(points: list[Point], make: Callable[[Point], Any]) -> list[Any]:
    """Return `make(point)` for each point. It is called only once for points that have the same values."""
    keys = [tuple((name, _key(value)) for name, value in point.items()) for point in points]
    made = {key: make(point) for key, point in dict(zip(keys, points, strict=True)).items()}
    return [made[key] for key in keys]


def _key(value: Any) -> Any:
    """Return a key that equal numbers or names share. Any other object is known by its identity."""
    return (type(value), value) if isinstance(value, int | float | str) else id(value)
