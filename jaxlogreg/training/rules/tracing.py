"""From any first-order `solver` to its rule. Each optimiser, and each family of a grid, is traced only once."""

import collections
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from jax.extend.core import Literal

from jaxlogreg.objective.params import Params
from jaxlogreg.runtime.scopes import Scope
from jaxlogreg.training.rules import Rule
from jaxlogreg.training.rules.family import GridOptimiser, OptimiserFamily
from jaxlogreg.training.rules.gradient_descent import GradientDescent, HandWrittenRule
from jaxlogreg.training.rules.lifted import Lifted
from jaxlogreg.training.rules.optax_rule import OptaxRule

T = TypeVar("T")


class Traces:
    """The user's functions that one call has traced so far."""

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[Any, Any]] = {}

    def once(self, source: Any, purpose: Hashable, trace: Callable[[], T]) -> T:
        """Return `trace()`, which is called only the first time for each `source` object and `purpose`."""
        key = id(source), purpose
        if key not in self._found:
            self._found[key] = source, trace()  # the source is kept, so that no other object can take its id
        return self._found[key][1]

    def rule_of(self, solver: Any, like: Params) -> Rule:
        """Return the rule of a solver, for parameters with the shapes of `like`."""
        if isinstance(solver, GradientDescent):
            return self.once(solver, "rule", lambda: HandWrittenRule.of(solver.learning_rate, solver.weight_decay))
        if isinstance(solver, GridOptimiser):
            return replace(self._rule_of_family(solver.family, like), numbers=np.array(solver.numbers))
        return self._rule_of_optimiser(solver, like)

    def family_of(
        self, make: Callable[..., Any], names: tuple[str, ...], example: Any, scope: Scope, like: Params
    ) -> OptimiserFamily | None:
        """Return the family of optimisers that `make` gives, or None if each of them must be built and traced alone.

        That is so if `make` branches on one of the numbers that it takes by `names`. Usually a tracer then raises. But
        a test such as `isinstance(rate, float)` quietly takes another branch, so the trace is also compared with that
        of an `example`, which `make` has built from floats.
        """
        real = self._rule_of_optimiser(example, like)
        family = OptimiserFamily(make, names, real.extras, scope)
        try:
            traced = self._rule_of_family(family, like)
        except Exception:  # of any kind, from code that is not ours; a true fault is named when a point is traced alone
            return None
        pairs = (traced.traced_init, real.traced_init), (traced.traced_update, real.traced_update)
        is_the_same = all(_same_operations(*pair, n_numbers=len(names)) for pair in pairs)
        uses_each_number = all(
            traced.traced_init.uses(index) or traced.traced_update.uses(index) for index in range(len(names))
        )
        return family if is_the_same and uses_each_number else None

    def _rule_of_optimiser(self, optimiser: Any, like: Params) -> OptaxRule:
        return self.once(optimiser, like.coef.shape, lambda: OptaxRule.of(optimiser, like))

    def _rule_of_family(self, family: OptimiserFamily, like: Params) -> OptaxRule:
        trace = functools.partial(OptaxRule.of_function, family.at, len(family.names), family.extras, like)
        return self.once(family, like.coef.shape, trace)


def _same_operations(traced: Lifted, real: Lifted, n_numbers: int) -> bool:
    """Return whether two functions have the same operations and floats, but for arithmetic on a grid's numbers.

    Those numbers are the first arguments of `traced`. In `real` they were floats, so Python has done that arithmetic.
    """
    numbers = set(traced.arguments[:n_numbers])
    constants = set(traced.program.jaxpr.invars) - set(traced.arguments)
    on_numbers, others = [], []
    for equation in traced.program.jaxpr.eqns:
        inputs = _variables_in([equation]) - constants
        if inputs and inputs <= numbers:
            numbers.update(equation.outvars)
            on_numbers.append(equation)
        else:
            others.append(equation)
    # For counters, `a <= b` means that `b` has at least as many of each operation.
    has_the_operations = _counted(others) <= _counted(real.program.jaxpr.eqns) <= _counted(others + on_numbers)
    floats = traced.literals_among(_variables_in(others))
    has_the_floats = set(map(float.hex, floats)) <= set(map(float.hex, real.literals))  # as text, NaN equals itself
    return has_the_operations and has_the_floats


def _variables_in(equations: list[Any]) -> set[Any]:
    """Return the variables that some equations read."""
    return {atom for equation in equations for atom in equation.invars if not isinstance(atom, Literal)}


def _counted(equations: list[Any]) -> collections.Counter[str]:
    """Return how often each operation occurs. A tracer needs casts that a float does not, so those are left out."""
    names = (equation.params.get("name", equation.primitive.name) for equation in equations)
    return collections.Counter(name for name in names if name != "convert_element_type")
