"""The check that a hand-written gradient is the derivative of the loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.objective.functions import gradient, loss
from jaxlogreg.objective.params import Params

_TOLERANCE = 1e-9


def check_gradient(
    params: Params,
    X: Array,
    y: Array,
    *,
    gradient_fn: Callable[..., Params] = gradient,
    loss_fn: Callable[..., Array] = loss,
    **keywords: Any,
) -> None:
    """Assert with chex, in float64, that `gradient_fn` agrees with `jax.grad(loss_fn)`.

    Both are called as `f(params, X, y, **keywords)`, so the keywords are those of `loss`.
    A mismatch raises `AssertionError`.

    >>> check_gradient(Params(np.ones(1), 0.0), [[1.0], [2.0]], [0, 1], l2=1.0)
    """
    import chex  # slow to load

    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):  # a TPU has no float64
        X, y = jnp.asarray(np.asarray(X, float)), jnp.asarray(np.asarray(y))
        params = Params(*(jnp.asarray(np.asarray(part, float)) for part in params))
        autodiff = jax.grad(loss_fn)(params, X, y, **keywords)
        by_hand = Params(*gradient_fn(params, X, y, **keywords))
        chex.assert_tree_all_finite(autodiff)
        chex.assert_trees_all_equal_shapes(by_hand, autodiff)
        # Near the optimum the terms cancel, so each entry is judged against the size of its terms.
        weight = keywords.get("sample_weight")
        weight = np.ones(len(X)) if weight is None else np.asarray(weight, float)
        weight = weight / weight.sum() if keywords.get("reduction") == "mean" else weight
        sizes = Params(weight @ np.abs(X), weight.sum())
        scaled = [
            jax.tree.map(lambda g, size: np.asarray(g) / np.where(size, size, 1), tree, sizes)
            for tree in (by_hand, autodiff)
        ]
        chex.assert_trees_all_close(*scaled, rtol=_TOLERANCE, atol=_TOLERANCE / 1000)
