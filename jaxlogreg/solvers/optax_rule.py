"""Any optax optimiser as an update rule."""

import functools
import itertools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CellType, FunctionType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.members import as_member, dot, each_member, of_member
from jaxlogreg.objective.params import Params, from_theta, to_theta
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.solvers.lifted import Lifted

Objective = Callable[[Params], Array]

# Optimisers name what they ask of the objective in several ways, and some refuse any other keyword.
_EXTRAS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",), ("value",), ())
_REFUSED = {  # by the name of their state
    "LookaheadState": "lookahead cannot be used: it steps two sets of parameters, fast and slow, and a fit has one",
    "DifferentiallyPrivateAggregateState": "dpsgd cannot be used: it needs each row's gradient, not their sum",
}


def is_optimiser(solver: Any) -> bool:
    return hasattr(solver, "init") and hasattr(solver, "update")


@dataclass(frozen=True)
class _Calls:
    """An optimiser, which is known by its `update`, and a way to call it."""

    optimiser: Any = field(compare=False)
    identity: Callable[..., Any]
    extras: tuple[str, ...]
    scalars: bool  # sm3 takes none, and is shown the intercept as a vector

    def init(self, params: Params) -> Any:
        return self.optimiser.init(self._shown(params))

    def update(
        self, params: Params, gradient: Params, value: Array, state: Any, objective: Objective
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
        updates, state = self.optimiser.update(slope, state, shown, **extras)
        return Params(*optax.apply_updates(params, as_ours(updates))), state

    def _shown(self, params: Params) -> Params:
        return params if self.scalars else Params(params.coef, jnp.atleast_1d(params.intercept))


@pytree
class OptaxRule:
    start: Lifted
    step: Lifted
    calls: _Calls | None = static()  # in place of `step`, for one that evaluates the objective itself

    autodiff: ClassVar[bool] = True

    @classmethod
    def of(cls, optimiser: Any, like: Params) -> "OptaxRule":
        """Return the rule for parameters of the shapes in `like`. Tracing takes 10 ms, so recent ones are kept."""
        try:
            return _recently_traced(
                _Known((_recipe(optimiser), *like, jax.dtypes.canonicalize_dtype(float)), optimiser, like)
            )
        except _NoRecipeError:
            return _traced(optimiser, like)

    def suited_to(self, problem: Problem, batch_size: int | None, divisor: Array) -> Self:
        return self

    def implied_l2(self) -> Array:
        return 0.0

    def init(self, theta: Array) -> Any:
        return each_member(lambda start, theta: as_member(start(from_theta(theta[0]))), self.start, theta)

    def update(self, point: Point, state: Any, step: Array, problem: Problem, divisor: Array) -> tuple[Array, Any]:
        return each_member(OptaxRule._update_one, self, point, state, problem, divisor)

    def _update_one(self, point: Point, state: Any, problem: Problem, divisor: Array) -> tuple[Array, Any]:
        @jax.custom_jvp  # differentiating a blocked pass would store every block
        def objective(params: Params) -> Array:
            return problem.evaluate(to_theta(params)).value.squeeze()

        @objective.defjvp
        def slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
            found = problem.evaluate(to_theta(primals[0]), autodiff=True)
            return found.value.squeeze(), dot(found.gradient, to_theta(tangents[0])).squeeze()

        given = from_theta(point.theta[0]), from_theta(point.gradient[0]), point.value.squeeze(), of_member(state)
        if self.calls is None:
            params, state = self.step(*given)
        else:
            params, state = self.calls.update(*given, lambda params: objective(params) / divisor.squeeze())
        return to_theta(params), as_member(jax.tree.map(jnp.asarray, state))


class _NoRecipeError(Exception):
    """A part of the optimiser is not optax's own, and may read anything."""


@dataclass(frozen=True)
class _Known:
    recipe: Any
    optimiser: Any = field(compare=False)
    like: Params = field(compare=False)


def _recipe(part: Any) -> Any:
    """Return the code and the plain values that an optimiser is made of."""
    if isinstance(part, tuple | list):
        return tuple(map(_recipe, part))
    if isinstance(part, FunctionType) and part.__globals__.get("__name__", "").startswith("optax."):
        return part.__code__, _recipe(list(map(_contents, part.__closure__ or ())))
    if part is None or isinstance(part, int | float | str):
        return type(part), part
    raise _NoRecipeError


def _contents(cell: CellType) -> Any:
    """A cell is empty where its variable is set only in a branch that was not taken."""
    return None if cell == CellType() else cell.cell_contents


@functools.lru_cache(256)
def _recently_traced(known: _Known) -> OptaxRule:
    return _traced(known.optimiser, known.like)


def _traced(optimiser: Any, like: Params) -> OptaxRule:
    """Return the rule, by the first way of calling the optimiser that works."""
    errors = []
    for scalars, extras in itertools.product((True, False), _EXTRAS):
        try:
            return _traced_by(_Calls(optimiser, optimiser.update, extras, scalars), like)
        except NotImplementedError as refusal:
            raise ValueError(str(refusal)) from None
        except Exception as error:  # of any kind, from code that is not ours
            errors.append(error)
    raise _refusal(errors)


def _refusal(errors: list[Exception]) -> ValueError:
    """Return an error that names the part of the optimiser at fault."""
    cause = next((error for error in errors if "unexpected keyword" not in str(error)), errors[0])
    functions = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(cause.__traceback__)]
    makers = [name.partition(".")[0] for name in functions if ".<locals>." in name and name[0] != "_"]
    reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    refusal = ValueError(f"the optimiser cannot be stepped under jit, in {(makers or ['update'])[-1]}. {reason}")
    refusal.__cause__ = cause
    return refusal


def _traced_by(calls: _Calls, like: Params) -> OptaxRule:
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

    start = Lifted.of(init, like)
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), states[0])
    value = jax.ShapeDtypeStruct((), like.coef.dtype)
    step = Lifted.of(lambda *args: calls.update(*args, objective=stand_in), like, like, value, state)  # type: ignore[misc]
    if evaluated:  # only what it closed over is of use, to say whether the call is traced
        step = replace(start, bound=step.bound)
    return OptaxRule(start, step, calls if evaluated else None)
