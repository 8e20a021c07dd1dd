"""Solvers, schedules, losses and penalties by name."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from jaxlogreg.interface.text import unknown
from jaxlogreg.objective.group_lasso import GroupLasso
from jaxlogreg.solvers.options import NAMED_SOLVERS
from jaxlogreg.sweeps.grid import GRID_KEYS_OF_THE_FIT
from jaxlogreg.training.options import LOSSES
from jaxlogreg.training.rules.gradient_descent import GradientDescent

_PENALTIES = {"group_lasso": GroupLasso}


def solver_from(given: Any, swept: Collection[str] = (), in_grid: bool = False) -> Any:
    """From a name, or a table of `name` and arguments. For a grid, it is the function that makes the solver."""
    name, arguments = _name_and_arguments(given)
    if name in NAMED_SOLVERS:
        if arguments:
            raise ValueError(
                f"the solver {name!r} takes no {', '.join(arguments)}: "
                "that is for gradient_descent, or one such as adam"
            )
        return name
    factory = GradientDescent if name == "gradient_descent" else _optax_optimiser(name.removeprefix("optax."))
    for argument, value in arguments.items():
        if not isinstance(value, int | float | Mapping):
            raise ValueError(f"{argument} must be a number or a schedule, but is {value!r}")
    own = inspect.signature(factory).parameters
    owners = {key: _schedule_that_takes(key, arguments) for key in swept if key not in (*own, *GRID_KEYS_OF_THE_FIT)}
    if strangers := [key for key, owner in owners.items() if owner is None and _schedules_in(arguments)]:
        of_schedules = [key for given in _schedules_in(arguments).values() for key in _arguments_of_schedule(given)]
        raise ValueError(unknown("grid key", strangers[0], [*own, *of_schedules, *GRID_KEYS_OF_THE_FIT]))
    if owners := {key: owner for key, owner in owners.items() if owner is not None}:
        return _with_swept_schedules(name, factory, arguments, owners, swept)
    make = _bound(f"the solver {name!r}", factory, with_schedules(arguments), swept)
    return make if in_grid or own.keys() & set(swept) else make()


def _schedule_that_takes(key: str, arguments: Mapping[str, Any]) -> str | None:
    """Return the name of the solver's argument whose schedule takes `key`, preferring one that has no value for it."""
    schedules = _schedules_in(arguments)
    takers = [argument for argument, given in schedules.items() if key in _arguments_of_schedule(given)]
    takers = [each for each in takers if key not in schedules[each]] or takers
    if len(takers) > 1:
        raise ValueError(
            f"the grid's {key} could be that of the schedule for {' or for '.join(takers)}: "
            "leave it out of one schedule, and give it in the others"
        )
    return takers[0] if takers else None


def _schedules_in(arguments: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {name: given for name, given in arguments.items() if isinstance(given, Mapping) and "name" in given}


def _arguments_of_schedule(given: Mapping[str, Any]) -> list[str]:
    return list(inspect.signature(_schedule(given["name"])).parameters)


def _with_swept_schedules(
    name: str, factory: Any, arguments: Mapping[str, Any], owners: Mapping[str, str], swept: Collection[str]
) -> Any:
    """Return the function that makes a solver from a point of the grid. `owners` says which schedule has each key."""

    def make(**point: Any) -> Any:
        given = dict(arguments)
        for key in owners.keys() & point.keys():
            given[owners[key]] = {**given[owners[key]], key: point.pop(key)}
        return _bound(f"the solver {name!r}", factory, with_schedules(given) | point)()

    keys = [*owners, *(key for key in inspect.signature(factory).parameters if key in swept)]
    parameters = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in keys]
    make.__signature__, make.__qualname__ = inspect.Signature(parameters), name  # type: ignore[attr-defined]
    return make


def penalty_from(given: Any) -> Any:
    name, arguments = _name_and_arguments(given)
    if name not in _PENALTIES:
        raise ValueError(unknown("penalty", name, list(_PENALTIES)))
    return _bound(f"the penalty {name!r}", _PENALTIES[name], arguments)()


def loss_from(given: Any) -> Any:
    """Return a built-in loss's name, or one of optax's, from its name or a table of `name` and arguments."""
    name, arguments = _name_and_arguments(given)
    if name in LOSSES and not arguments:
        return name
    import optax

    if name not in (known := _functions(optax.losses)):
        raise ValueError(unknown("loss", name, [*LOSSES, *sorted(known)]))
    return _bound(f"the loss {name!r}", known[name], arguments, list(inspect.signature(known[name]).parameters)[:2])


def with_schedules(given: Any) -> Any:
    """Each table that has a `name` becomes that schedule of optax's, and keys that are steps become numbers."""
    if isinstance(given, list):
        return list(map(with_schedules, given))
    if not isinstance(given, Mapping):
        return given
    if "name" not in given:
        return {int(key) if key.isdecimal() else key: with_schedules(value) for key, value in given.items()}
    name, arguments = _name_and_arguments(given)
    make = _bound(f"the schedule {name!r}", _schedule(name), with_schedules(arguments))
    try:
        return make()
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the schedule {name!r} cannot take {arguments}: {error}") from error


def _schedule(name: str) -> Any:
    import optax

    known = {name: each for name, each in _functions(optax.schedules).items() if not name.startswith("inject")}
    if name not in known:
        raise ValueError(unknown("schedule", name, list(known)))
    return known[name]


def _name_and_arguments(given: Any) -> tuple[str, dict[str, Any]]:
    arguments = dict(given) if isinstance(given, Mapping) else {"name": given}
    return str(arguments.pop("name", "")), arguments


def _bound(what: str, factory: Any, arguments: Mapping[str, Any], swept: Collection[str] = ()) -> Any:
    parameters = inspect.signature(factory).parameters
    for argument in arguments.keys() - parameters.keys():
        raise ValueError(f"for {what}, {unknown('argument', argument, list(parameters))}")
    for argument, parameter in parameters.items():
        if parameter.default is parameter.empty and argument not in (*arguments, *swept):
            raise ValueError(f"{what} needs a {argument}")
    return functools.partial(factory, **arguments)


def _optax_optimiser(name: str) -> Any:
    import optax

    known = {
        name: function
        for name, function in (_functions(optax.contrib) | _functions(optax)).items()
        if not name.startswith("scale_by")
        and inspect.signature(function).parameters.keys() & {"learning_rate", "max_learning_rate"}
    }
    if name not in known:
        raise ValueError(unknown("solver", name, [*NAMED_SOLVERS, "gradient_descent", *sorted(known)]))
    return known[name]


def _functions(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if inspect.isfunction(value) and name[0] != "_"}
