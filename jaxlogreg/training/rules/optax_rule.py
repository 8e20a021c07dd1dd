"""Any optax optimiser as an update rule."""

import functools
import re
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static
from jaxlogreg.interface.text import in_one_line
from jaxlogreg.objective.params import Params
from jaxlogreg.training.rules import Objectives, ValueAndGradient
from jaxlogreg.training.rules.lifted import Lifted

Objective = Callable[..., Array]  # of the parameters

# What an optimiser's `update` may ask for. optax's optimisers have several names for the same thing.
_EXTRAS = ("value", "grad", "value_fn", "obj_fn", "grad_fn", "full_grad_fn")
_REFUSED = {  # by the name of their state
    "LookaheadState": "lookahead cannot be used: it steps two sets of parameters, fast and slow, and a fit has one",
    "DifferentiallyPrivateAggregateState": "dpsgd cannot be used: it needs each row's gradient, not their sum",
}


def is_optimiser(solver: Any) -> bool:
    """Return whether `solver` has the two functions of an optax `GradientTransformation`."""
    return hasattr(solver, "init") and hasattr(solver, "update")


@dataclass(frozen=True)
class _Direct:
    """The Python update of an optimiser that evaluates the objective itself. A jaxpr cannot take a function."""

    identity: Hashable = field(repr=False)  # of that update, lifted with a stand-in for the objective
    update: Callable[..., tuple[Params, Any]] = field(compare=False, repr=False)
    evaluates: frozenset[str] = field(repr=False)  # the names of the `Objectives` that it calls


@pytree
class OptaxRule:
    """The `Rule` of an optax optimiser. Random keys in its state are held as raw data, so a state is plain arrays."""

    traced_init: Lifted  # (*numbers, params) -> state
    traced_update: Lifted  # (*numbers, params, state, value, gradient) -> (params, state)
    numbers: Array  # (H,): the hyperparameters that a grid varies; empty for an optimiser that was already built
    extras: tuple[str, ...] = static()  # the keywords that the optimiser's `update` is given
    direct: _Direct | None = static()  # is called in place of `traced_update`

    autodiff: ClassVar[bool] = True
    implied_l2: ClassVar[float] = 0.0

    @classmethod
    def of(cls, optimiser: Any, like: Params) -> "OptaxRule":
        """Return the rule for parameters of the shapes in `like`.

        The signature of a chain does not show what its parts take. So the optimiser is offered every extra keyword,
        and then offered them again without any that it has refused.
        """
        extras: tuple[str, ...] = _EXTRAS
        while True:
            try:
                return cls.of_function(lambda: optimiser, 0, extras, like)
            except NotImplementedError as refusal:
                raise ValueError(str(refusal)) from None
            except Exception as error:  # of any kind, from code that is not ours
                refused = _keywords_refused_by(error)
                if not refused.intersection(extras):
                    raise _refusal(error) from error
                extras = tuple(name for name in extras if name not in refused)

    @classmethod
    def of_function(
        cls, make: Callable[..., Any], n_numbers: int, extras: tuple[str, ...], like: Params
    ) -> "OptaxRule":
        """Trace the optimiser `make(*numbers)` once, with its numbers as tracers. The caller fills in `numbers`."""
        optimiser = _PlainOptimiser(make, extras)
        evaluates = set()

        def on_the_batch(params: Params, *_: Any) -> Array:
            evaluates.add("on_the_batch")
            return (params.coef**2).sum() + (params.intercept**2).sum()

        def on_all_the_rows(params: Params, *_: Any) -> Array:
            evaluates.add("on_all_the_rows")
            return (params.coef**4).sum() + (params.intercept**4).sum()

        def update(numbers: list[Array], params: Params, state: Any, value: Array, gradient: Params) -> Any:
            """The update with stand-ins for the objectives. They differ, so that its jaxpr shows which it calls."""
            return optimiser.update(numbers, params, state, value, gradient, on_the_batch, on_all_the_rows)

        numbers = [jax.ShapeDtypeStruct((), like.coef.dtype, weak_type=True)] * n_numbers  # weak, as a float is
        value = jax.ShapeDtypeStruct((), like.coef.dtype)
        traced_init = Lifted.of(optimiser.init, numbers, like)
        traced_update = Lifted.of(update, numbers, like, traced_init.shapes, value, like)
        direct = _Direct(traced_update.identity(), optimiser.update, frozenset(evaluates)) if evaluates else None
        return cls(traced_init, traced_update, np.zeros(n_numbers), extras, direct)

    @property
    def evaluates(self) -> frozenset[str]:
        return self.direct.evaluates if self.direct else frozenset()

    @property
    def state_shapes(self) -> Any:
        return self.traced_init.shapes

    def init(self, params: Params) -> Any:
        return self.traced_init(list(self.numbers), params)

    def update(
        self, params: Params, state: Any, value: Array, gradient: Params, count: Array, objectives: Objectives
    ) -> tuple[Params, Any]:
        if self.direct is None:
            return self.traced_update(list(self.numbers), params, state, value, gradient)
        return self.direct.update(list(self.numbers), params, state, value, gradient, *map(_value_alone, objectives))

    def evaluated_at(self, params: Params, state: Any) -> Params:
        """Return the parameters to score. SAM and the schedule-free optimisers keep those in their state."""
        import optax  # slow to load, and whoever has an optimiser has loaded it

        def filled_in(stored: Params) -> Params:
            """Return stored parameters, with the current ones wherever a mask has left them out."""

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


class _PlainOptimiser:
    """The optimiser `make(*numbers)`, with a state of plain arrays whose dtypes never change."""

    def __init__(self, make: Callable[..., Any], extras: tuple[str, ...]) -> None:
        self._make, self._extras = make, extras
        self._first_shapes: Any = None  # of the optimiser's own state, once `init` has been traced

    def init(self, numbers: list[Array], params: Params) -> Any:
        """Return the first state."""
        state = self._make(*numbers).init(params)
        if refused := _parts_named(state, *_REFUSED):
            raise NotImplementedError(_REFUSED[type(refused[0]).__name__])
        self._first_shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), state
        )
        return jax.tree.map(_raw, state, self._first_shapes)

    def update(
        self,
        numbers: list[Array],
        params: Params,
        state: Any,
        value: Array,
        gradient: Params,
        on_the_batch: Objective,
        on_all_the_rows: Objective,
    ) -> tuple[Params, Any]:
        """Return the parameters and the state after one update."""
        import optax

        offered = {
            "value": value,
            "grad": gradient,
            "value_fn": on_the_batch,
            "obj_fn": on_the_batch,
            "grad_fn": jax.grad(on_the_batch),
            "full_grad_fn": jax.grad(on_all_the_rows),
        }
        keywords = {name: offered[name] for name in self._extras}
        state = jax.tree.map(_with_keys, state, self._first_shapes)
        updates, state = self._make(*numbers).update(gradient, state, params, **keywords)
        return Params(*optax.apply_updates(params, updates)), jax.tree.map(_raw, state, self._first_shapes)


def _value_alone(value_and_gradient: ValueAndGradient) -> Objective:
    """Return the objective as a function whose derivative is the given gradient.

    Autodiff of a pass over blocks of rows would store every block.
    """
    objective = jax.custom_jvp(lambda params: value_and_gradient(params)[0])

    @objective.defjvp
    def slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
        value, gradient = value_and_gradient(*primals)
        return value, sum(jnp.sum(part * change) for part, change in zip(gradient, *tangents, strict=True))

    return lambda params, *_: objective(params)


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
    """Undo `_raw` for a leaf that began as a random key."""
    return jax.random.wrap_key_data(jnp.asarray(leaf), dtype=first.dtype) if _is_key(first) else leaf


def _is_key(leaf: jax.ShapeDtypeStruct) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _parts_named(state: Any, *names: str) -> list[Any]:
    """Return the parts of an optimiser's state whose types have one of these names."""

    def is_named(part: Any) -> bool:
        return type(part).__name__ in names

    return list(filter(is_named, jax.tree.leaves(state, is_leaf=is_named)))


def _keywords_refused_by(error: Exception) -> set[str]:
    """Return the names in a complaint about unexpected keywords, as Python and optax's line searches make it."""
    message = str(error).partition("Did you mean")[0]
    is_a_complaint = isinstance(error, TypeError) and "unexpected keyword" in message.lower()
    return set(re.findall(r"'(\w+)'", message)) if is_a_complaint else set()


def _refusal(cause: Exception) -> ValueError:
    """Return an error that names the part of the optimiser at fault."""
    functions = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(cause.__traceback__)]
    makers = [name.partition(".")[0] for name in functions if ".<locals>." in name and name[0] != "_"]
    reason = in_one_line(cause)
    return ValueError(f"the optimiser cannot be stepped under jit, in {(makers or ['update'])[-1]}. {reason}")
