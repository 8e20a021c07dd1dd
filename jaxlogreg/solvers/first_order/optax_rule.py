"""Any optax optimiser as an update rule."""

import itertools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.first_order.lifted import Lifted
from jaxlogreg.solvers.problem import Problem

Objective = Callable[[Params], Array]

# Optimisers name what they ask of the objective in several ways, and some refuse any other keyword.
_EXTRAS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",), ("value",), ())
_REFUSED = {  # by the name of their state
    "LookaheadState": "lookahead cannot be used: it steps two sets of parameters, fast and slow, and a fit has one",
    "DifferentiallyPrivateAggregateState": "dpsgd cannot be used: it needs each row's gradient, not their sum",
}


@dataclass(eq=False)
class Family:
    """The optimisers that `make` gives for different numbers. Where it takes them traced, one trace serves them all."""

    make: Callable[..., Any]
    rules: dict[Any, "OptaxRule | None"] = field(default_factory=dict)


class InFamily(NamedTuple):
    """An optimiser, and where it came from."""

    optimiser: Any
    family: Family
    numbers: dict[str, float]


def is_optimiser(solver: Any) -> bool:
    return isinstance(solver, InFamily) or (hasattr(solver, "init") and hasattr(solver, "update"))


@dataclass(frozen=True)
class _Alone:
    """A family of one, known by its `update`."""

    update: Callable[..., Any]
    optimiser: Any = field(compare=False)

    def __call__(self) -> Any:
        return self.optimiser


@dataclass(frozen=True)
class _Calls:
    """A way to call an optimiser."""

    make: Callable[..., Any]
    extras: tuple[str, ...]
    scalars: bool  # sm3 takes none, and is shown the intercept as a vector

    def init(self, numbers: dict[str, Array], params: Params) -> Any:
        return self.make(**numbers).init(self._shown(params))

    def update(
        self,
        numbers: dict[str, Array],
        params: Params,
        gradient: Params,
        value: Array,
        state: Any,
        objective: Objective,
    ) -> tuple[Params, Any]:
        import optax  # slow to load, and whoever has an optimiser has loaded it

        def as_ours(shown: Params) -> Params:
            return Params(shown.coef.reshape(params.coef.shape), shown.intercept.reshape(params.intercept.shape))

        def value_fn(shown: Params, *_: Any) -> Array:
            return objective(as_ours(shown))

        shown, slope = self._shown(params), self._shown(gradient)
        offered = {
            "value": value,
            "grad": slope,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": jax.grad(value_fn),
        }
        extras = {name: offered[name] for name in self.extras}
        updates, state = self.make(**numbers).update(slope, state, shown, **extras)
        return Params(*optax.apply_updates(params, as_ours(updates))), state

    def _shown(self, params: Params) -> Params:
        return params if self.scalars else Params(params.coef, jnp.atleast_1d(params.intercept))


@pytree
class OptaxRule:
    numbers: dict[str, Array]  # the arguments of its family
    start: Lifted
    step: Lifted
    calls: _Calls | None = static()  # in place of `step`, for one that evaluates the objective itself

    autodiff = True

    @classmethod
    def of(cls, optimiser: Any, like: Params) -> "OptaxRule":
        """For parameters of the shapes in `like`. One that cannot be stepped raises `ValueError`."""
        if isinstance(optimiser, InFamily):
            optimiser, family, numbers = optimiser
            if like not in family.rules:
                try:
                    family.rules[like] = _traced(family.make, numbers, like)
                except ValueError:  # it branches on a number
                    family.rules[like] = None
            if rule := family.rules[like]:
                return replace(rule, numbers={name: np.asarray(number) for name, number in numbers.items()})
        return _traced(_Alone(optimiser.update, optimiser), {}, like)

    def suited_to(self, problem: Problem, batch_size: int | None, divisor: Array) -> Self:
        return self

    def implied_l2(self) -> Array:
        return 0.0

    def init(self, params: Params) -> Any:
        return self.start(self.numbers, params)

    def update(
        self, params: Params, gradient: Params, value: Array, state: Any, step: Array, objective: Objective
    ) -> tuple[Params, Any]:
        if self.calls is None:
            return self.step(self.numbers, params, gradient, value, state)
        return self.calls.update(self.numbers, params, gradient, value, state, objective)


def _traced(make: Callable[..., Any], numbers: dict[str, float], like: Params) -> OptaxRule:
    """By the first way of calling it that works."""
    errors = []
    for scalars, extras in itertools.product((True, False), _EXTRAS):
        try:
            return _traced_by(_Calls(make, extras, scalars), numbers, like)
        except NotImplementedError as refusal:
            raise ValueError(str(refusal)) from None
        except Exception as error:  # of any kind, from code that is not ours
            errors.append(error)
    cause = next((error for error in errors if "unexpected keyword" not in str(error)), errors[0])
    functions = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(cause.__traceback__)]
    makers = [name.partition(".")[0] for name in functions if ".<locals>." in name and name[0] != "_"]
    reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    raise ValueError(f"the optimiser cannot be stepped under jit, in {(makers or ['update'])[-1]}. {reason}") from cause


def _traced_by(calls: _Calls, numbers: dict[str, float], like: Params) -> OptaxRule:
    evaluated, states = [], []

    def stand_in(params: Params) -> Array:
        evaluated.append(True)
        return (params.coef**2).sum() + (params.intercept**2).sum()

    def init(*args: Any) -> Any:
        states.append(state := calls.init(*args))
        for part in jax.tree.leaves(state, is_leaf=lambda part: type(part).__name__ in _REFUSED):
            if reason := _REFUSED.get(type(part).__name__):
                raise NotImplementedError(reason)
        return state

    start = Lifted.of(init, numbers, like)
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), states[0])
    value = jax.ShapeDtypeStruct((), like.coef.dtype)
    step = Lifted.of(lambda *args: calls.update(*args, objective=stand_in), numbers, like, like, value, state)  # type: ignore[misc]
    if evaluated:  # only what it closed over is of use, to say whether the call is traced
        step = replace(start, bound=step.bound)
    return OptaxRule(dict(numbers), start, step, calls if evaluated else None)
