"""Any optax optimiser as an update rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.portable import Portable
from jaxlogreg.solvers.problem import Problem


@pytree
class OptaxRule:
    optimiser: Portable

    autodiff = True

    @classmethod
    def of(cls, optimiser: Any) -> "OptaxRule":
        portable = Portable.of(optimiser)
        traceable = _takes_traced_numbers(portable.skeleton, len(portable.numbers))
        return cls(portable if traceable else Portable.of(optimiser, keep_numbers=True))

    def suited_to(self, problem: Problem, batch_size: int | None) -> "OptaxRule":
        return self

    def implied_l2(self) -> Array:
        return 0.0

    def init(self, params: Params) -> Any:
        return self.optimiser.rebuild().init(params)

    def update(self, params: Params, gradient: Params, state: Any, step: Array, **objective: Any) -> tuple[Params, Any]:
        """`objective` is `value` and `value_fn`, for optimisers with a line search."""
        import optax  # slow to load, and whoever has an optimiser has loaded it

        optimiser = optax.with_extra_args_support(self.optimiser.rebuild())
        updates, state = optimiser.update(gradient, state, params, grad=gradient, **objective)
        return Params(*optax.apply_updates(params, updates)), state


@functools.lru_cache(maxsize=256)
def _takes_traced_numbers(skeleton: Any, count: int) -> bool:
    def one_step(numbers: tuple[Array, ...]) -> Any:
        rule, params = OptaxRule(Portable(numbers, skeleton)), Params(jnp.zeros(2), jnp.zeros(()))
        return rule.update(params, params, rule.init(params), 0, value=params.intercept, value_fn=lambda p: p.intercept)

    try:
        jax.eval_shape(one_step, (1.0,) * count)
    except (jax.errors.JAXTypeError, TypeError):
        return False
    return True
