"""Solvers by name."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from jaxlogreg.solvers.first_order.gradient_descent import GradientDescent
from jaxlogreg.solvers.options import NAMED_SOLVERS
from jaxlogreg.text import unknown


def solver_named(name: str, arguments: Mapping[str, Any], swept: Collection[str] = ()) -> Any:
    """The solver; or, where a grid gives some of its arguments, the function that makes it."""
    if name in NAMED_SOLVERS:
        if arguments:
            raise ValueError(
                f"the solver {name!r} takes no {', '.join(arguments)}: "
                "that is for gradient_descent, or one such as adam"
            )
        return name
    factory = GradientDescent if name == "gradient_descent" else _optax_optimiser(name.removeprefix("optax."))
    parameters = inspect.signature(factory).parameters
    for argument, value in arguments.items():
        if argument not in parameters:
            raise ValueError(unknown(f"argument of {name}", argument, list(parameters)))
        if not isinstance(value, int | float):
            raise ValueError(f"{argument} must be a number, but is {value!r}")
    for argument, parameter in parameters.items():
        if parameter.default is parameter.empty and argument not in (*arguments, *swept):
            raise ValueError(f"the solver {name!r} needs a {argument}")
    return functools.partial(factory, **arguments) if parameters.keys() & set(swept) else factory(**arguments)


def _optax_optimiser(name: str) -> Any:
    import optax

    known = {
        name: function
        for module in (optax.contrib, optax)
        for name, function in vars(module).items()
        if inspect.isfunction(function) and not name.startswith(("_", "scale_by")) and _takes_a_rate(function)
    }
    if name not in known:
        raise ValueError(unknown("solver", name, [*NAMED_SOLVERS, "gradient_descent", *sorted(known)]))
    return known[name]


def _takes_a_rate(function: Any) -> bool:
    return bool(inspect.signature(function).parameters.keys() & {"learning_rate", "max_learning_rate"})
