"""The functions of `record=`, which are compiled together and evaluated at each entry of a history."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.interface.text import in_one_line
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size, in_chunks
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import in_xla
from jaxlogreg.training.rules.lifted import Lifted


@dataclass(frozen=True, eq=False)
class Records:
    """The user's functions of the parameters, traced in the dtype of the fit."""

    shapes: dict[str, tuple[int, ...]]  # of each function's value, by its name
    functions: list[Lifted]  # of a theta
    theta_shape: tuple[int, int]  # (K, D + 1)
    placement: Placement

    @classmethod
    def of(
        cls, functions: Mapping[str, Callable[[Params], Any]], theta_shape: tuple[int, int], placement: Placement
    ) -> "Records":
        """Trace the functions. Raise `ValueError`, with its name, for one that gives no array of numbers under jit."""
        theta = jax.ShapeDtypeStruct(theta_shape, placement.dtype)
        with placement.arithmetic():
            traced = {name: _traced(name, function, theta) for name, function in functions.items()}
            on_the_device = jax.device_put(list(traced.values()))  # once, with any rows that they have closed over
        return cls({name: each.shapes.shape for name, each in traced.items()}, on_the_device, theta_shape, placement)

    @property
    def n_columns(self) -> int:
        """The count of numbers that are recorded at one entry."""
        return sum(map(math.prod, self.shapes.values()))

    def at(self, thetas: np.ndarray, usual_count: int) -> np.ndarray:
        """Return the functions' values, flattened and side by side, at each of some thetas: (thetas, columns).

        Only one size of call is compiled, which suits the `usual_count` of thetas.
        """
        largest = max(function.largest_array for function in self.functions)
        size = equal_chunk_size(usual_count, max(1, costs.MOST_CELLS_IN_A_SEGMENT // largest))
        values = [np.empty((0, self.n_columns))]
        with self.placement.arithmetic():
            for chunk in in_chunks(np.asarray(thetas, self.placement.dtype), size):
                filled_out = np.resize(chunk, (size, *chunk.shape[1:]))
                values.append(np.asarray(in_xla(_evaluate, (), self.functions, filled_out))[: len(chunk)])
        return np.concatenate(values)


def _traced(name: str, function: Callable[[Params], Any], theta: jax.ShapeDtypeStruct) -> Lifted:
    def of_theta(theta: Array) -> Array:
        value = jnp.asarray(function(from_theta(theta)))
        if jnp.iscomplexobj(value):
            raise TypeError("the value is complex")
        return value.astype(theta.dtype)

    try:
        return Lifted.of(of_theta, theta)
    except Exception as error:  # of any kind, from code that is not ours
        raise ValueError(
            f"record[{name!r}] must take `Params` and return one real number or array. It is compiled, so write it in "
            f"jax.numpy, as for jit. It raised {in_one_line(error)}"
        ) from error


def _evaluate(functions: list[Lifted], thetas: Array) -> Array:
    return jax.vmap(lambda theta: jnp.concatenate([function(theta).ravel() for function in functions]))(thetas)
