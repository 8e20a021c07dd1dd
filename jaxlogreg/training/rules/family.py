"""The optimisers of a grid, which one function makes from different numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxlogreg.runtime.scopes import Scope


@dataclass(frozen=True, eq=False)
class OptimiserFamily:
    """A function that makes an optax optimiser, and the floating-point arguments of it that a grid varies."""

    make: Callable[..., Any]  # its other arguments are bound
    names: tuple[str, ...]
    extras: tuple[str, ...]  # the keywords that its optimisers' `update` takes
    scope: Scope  # the user's settings of JAX and NumPy

    def at(self, *numbers: Any) -> Any:
        """Return the optimiser for one value of each of `names`. The values may be tracers."""
        return self.make(**dict(zip(self.names, numbers, strict=True)))


@dataclass(frozen=True, eq=False)
class GridOptimiser:
    """One optimiser of a family. It need never be built, since the family is traced once for all its numbers."""

    family: OptimiserFamily
    numbers: tuple[float, ...]

    @functools.cached_property
    def optimiser(self) -> Any:
        """The optimiser itself, made under the user's settings."""
        with self.family.scope.applied():
            return self.family.at(*self.numbers)


def built(solver: Any) -> Any:
    """Return the solver as a user would pass it to `fit`."""
    return solver.optimiser if isinstance(solver, GridOptimiser) else solver
