"""Any optax optimiser as an update rule."""

import functools
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.objective.params import Params
from jaxlogreg.training.recipe import Evaluate
from jaxlogreg.training.rules.lifted import Lifted

Objective = Callable[..., Array]  # of the parameters

# Optimisers name what they ask of the objective in several ways, and some refuse any other keyword.
_EXTRAS = (("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",), ("value",), ())
_REFUSED = {  # by the name of their state
    "LookaheadState": "lookahead cannot be used: it steps two sets of parameters, fast and slow, and a fit has one",
    "DifferentiallyPrivateAggregateState": "dpsgd cannot be used: it needs each row's gradient, not their sum",
}


def is_optimiser(solver: Any) -> bool:
    return hasattr(solver, "init") and hasattr(solver, "update")


class AtRate(NamedTuple):
    """One of optax's own optimisers, in a grid of rates. All that share a `family` are traced once."""

    init: Callable[..., Any]
    update: Callable[..., Any]
    family: Callable[..., Any]  # learning_rate -> the optimiser
    rate: float


@dataclass(frozen=True)
class _Direct:
    """The update of an optimiser that evaluates the objective itself, which no jaxpr can be given."""

    identity: Hashable = field(repr=False)  # of that update, lifted with a stand-in for the objective
    update: Callable[..., tuple[Params, Any]] = field(compare=False, repr=False)


@pytree
class OptaxRule:
    """Random keys in its state are held as their raw data, so that a state is plain arrays."""

    start: Lifted
    step: Lifted
    direct: _Direct | None = static()  # is called in place of `step`

    autodiff: ClassVar[bool] = True
    implied_l2: ClassVar[float] = 0.0

    @classmethod
    def of(cls, optimiser: Any, like: Params) -> "OptaxRule":
        """Return the rule for parameters of the shapes in `like`, by the first way of calling it that works."""
        errors = []
        for extras in _EXTRAS:
            try:
                return _traced(lambda: optimiser, extras, like)
            except NotImplementedError as refusal:
                raise ValueError(str(refusal)) from None
            except Exception as error:  # of any kind, from code that is not ours
                errors.append(error)
        raise _refusal(errors)

    @classmethod
    def of_any_rate(cls, family: Callable[..., Any], like: Params) -> "OptaxRule | None":
        """Return the rule that `at` completes, or None if the optimiser must know its rate or see the objective."""
        rate = jax.ShapeDtypeStruct((), like.coef.dtype, weak_type=True)
        try:
            rule = _traced(lambda rate: family(learning_rate=rate), _EXTRAS[0], like, rate)
        except Exception:  # each rate is then traced alone, and any true fault is named there
            return None
        return None if rule.direct else rule

    def at(self, rate: float) -> "OptaxRule":
        return OptaxRule(self.start.given(rate), self.step.given(rate), None)

    @property
    def state_shapes(self) -> Any:
        return self.start.shapes

    def init(self, params: Params) -> Any:
        return self.start(params)

    def update(
        self, params: Params, state: Any, value: Array, gradient: Params, count: Array, evaluate: Evaluate
    ) -> tuple[Params, Any]:
        if self.direct is None:
            return self.step(params, state, value, gradient)
        return self.direct.update(params, state, value, gradient, _as_objective(evaluate))

    def evaluated_at(self, params: Params, state: Any) -> Params:
        import optax  # slow to load, and whoever has an optimiser has loaded it

        def filled_in(stored: Params) -> Params:
            """An optimiser under a mask stores only the parameters that are its own."""

            def is_masked(part: Any) -> bool:
                return isinstance(part, optax.MaskedNode)

            return jax.tree.map(lambda part, own: own if is_masked(part) else part, stored, params, is_leaf=is_masked)

        for part in _parts_named(state, "SAMState"):
            if part.cache is not None:  # between two outer updates, the parameters are the adversary's
                params = jax.tree.map(
                    functools.partial(jnp.where, part.steps_since_sync > 0), filled_in(part.cache), params
                )
        for part in _parts_named(state, "ScheduleFreeState"):
            params = Params(*optax.contrib.schedule_free_eval_params(part._replace(z=filled_in(part.z)), params))
        return params


def _as_objective(evaluate: Evaluate) -> Objective:
    """Return the objective alone, with `evaluate`'s gradient. Autodiff of a blocked pass would store every block."""
    objective = jax.custom_jvp(lambda params: evaluate(params)[0])

    @objective.defjvp
    def slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
        value, gradient = evaluate(*primals)
        return value, sum(jnp.sum(part * change) for part, change in zip(gradient, *tangents, strict=True))

    return lambda params, *_: objective(params)


def _traced(make: Callable[..., Any], extras: tuple[str, ...], like: Params, *numbers: Any) -> OptaxRule:
    """Return the rule of the optimiser `make(*numbers)`, whose functions take those numbers first."""
    import optax

    first_states, evaluated = [], []

    def init(*args: Any) -> Any:
        state = make(*args[:-1]).init(args[-1])
        for part in _parts_named(state, *_REFUSED):
            raise NotImplementedError(_REFUSED[type(part).__name__])
        first_states.append(
            jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), state)
        )
        return jax.tree.map(_raw, state, first_states[0])

    def update(*args: Any) -> tuple[Params, Any]:
        *numbers, params, state, value, gradient, objective = args
        offered = {
            "value": value,
            "grad": gradient,
            "value_fn": objective,
            "obj_fn": objective,
            "grad_fn": jax.grad(objective),
        }
        state = jax.tree.map(_with_keys, state, first_states[0])
        updates, state = make(*numbers).update(gradient, state, params, **{name: offered[name] for name in extras})
        return Params(*optax.apply_updates(params, updates)), jax.tree.map(_raw, state, first_states[0])

    def stand_in(params: Params, *_: Any) -> Array:
        evaluated.append(True)
        return (params.coef**2).sum() + (params.intercept**2).sum()

    start, value = Lifted.of(init, *numbers, like), jax.ShapeDtypeStruct((), like.coef.dtype)
    step = Lifted.of(lambda *args: update(*args, stand_in), *numbers, like, start.shapes, value, like)
    return OptaxRule(start, step, _Direct(step.identity(), update) if evaluated else None)


def _raw(leaf: Array, first: jax.ShapeDtypeStruct) -> Array:
    """Return a leaf of a state as a plain array, in the dtype that it began with."""
    if _is_key(first):
        return jax.random.key_data(leaf)
    if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and not jnp.issubdtype(first.dtype, jnp.floating):
        raise NotImplementedError(
            "a part of the optimiser's state begins as a whole number and becomes a float: begin it as a float"
        )
    return jnp.asarray(leaf, first.dtype)


def _with_keys(leaf: Array, first: jax.ShapeDtypeStruct) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(leaf), dtype=first.dtype) if _is_key(first) else leaf


def _is_key(leaf: jax.ShapeDtypeStruct) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _parts_named(state: Any, *names: str) -> list[Any]:
    def is_named(part: Any) -> bool:
        return type(part).__name__ in names

    return list(filter(is_named, jax.tree.leaves(state, is_leaf=is_named)))


def _refusal(errors: list[Exception]) -> ValueError:
    """Return an error that names the part of the optimiser at fault."""
    cause = next((error for error in errors if "unexpected keyword" not in str(error)), errors[0])
    functions = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(cause.__traceback__)]
    makers = [name.partition(".")[0] for name in functions if ".<locals>." in name and name[0] != "_"]
    reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    refusal = ValueError(f"the optimiser cannot be stepped under jit, in {(makers or ['update'])[-1]}. {reason}")
    refusal.__cause__ = cause
    return refusal
