"""The check that a gradient written by hand equals the one from autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, is_sparse_in_jax, nonzero
from jaxlogreg.interface.types import ArrayLike, Features
from jaxlogreg.objective.cross_entropy import cross_entropy
from jaxlogreg.objective.params import Params
from jaxlogreg.pure.derivatives import gradient, shaped_like, sum_of_row_gradients
from jaxlogreg.pure.inputs import read_labels
from jaxlogreg.pure.loss import logits_of_each_output, loss, shares_of
from jaxlogreg.pure.products import as_matrix

# Sums in float64 agree far more closely than these, and a wrong formula far less.
_OF_THE_GRADIENT = 1e-9
_OF_ITS_TERMS = 1e-12


def check_gradient(
    params: Params,
    X: Features,
    y: ArrayLike | float,
    *,
    gradient_fn: Callable[..., Params] = gradient,
    loss_fn: Callable[..., jax.Array] = loss,
    **keywords: Any,
) -> None:
    """Assert with chex, in float64, that `gradient_fn` agrees with `jax.grad(loss_fn)`.

    Both are called as `f(params, X, y, **keywords)`, so the keywords are those of `loss`. A mismatch raises
    `AssertionError`. The tolerance is relative, so a tiny gradient that either side has rounded to zero is a mismatch.

    >>> check_gradient(Params(np.ones(1), 0.0), [[1.0], [2.0]], [0, 1], l2=1.0)
    """
    import chex  # slow to load

    cpu = jax.local_devices(backend="cpu")[0]  # a TPU has no float64
    with jax.enable_x64(True), jax.default_device(cpu):
        rows, y, *parts = jax.device_put((as_matrix(X), *map(np.asarray, (y, *params))), cpu)
        X, params = rows.astype(float), Params(*(part.astype(float) for part in parts))
        autodiff = jax.grad(loss_fn)(params, X, y, **keywords)
        by_hand = Params(*gradient_fn(params, X, y, **keywords))
        chex.assert_tree_all_finite(autodiff)
        chex.assert_trees_all_equal_shapes(by_hand, autodiff)

        # Near the optimum the rows' terms cancel, so each entry is judged against the size of its terms.
        terms = _sizes_of_the_terms(params, X, y, keywords)
        sizes = jax.tree.map(lambda size, slope: nonzero(size + abs(slope)), terms, autodiff)
        scaled = [jax.tree.map(np.divide, tree, sizes) for tree in (by_hand, autodiff)]
        chex.assert_trees_all_close(*scaled, rtol=_OF_THE_GRADIENT, atol=_OF_ITS_TERMS)


def _sizes_of_the_terms(params: Params, X: Any, y: Array, keywords: dict[str, Any]) -> Params:
    """Return Σ weight |y - t| |x| for each entry of the gradient. Where t is a proportion, its rounding counts too."""
    z = logits_of_each_output(params, X, keywords.get("offset"))
    labels = jnp.maximum(y, 0)  # the margin loss calls the first class -1
    t, weight = read_labels(labels, keywords.get("sample_weight"), z, keywords.get("label_smoothing", 0.0))
    t, share = t.astype(float), shares_of(weight, keywords.get("reduction", "sum"))
    by_row = jnp.nan_to_num(abs(share) * (abs(cross_entropy(z, t).residual) + t * (1 - t)))
    magnitudes = type(X)((abs(X.data), X.indices), shape=X.shape) if is_sparse_in_jax(X) else abs(X)
    return shaped_like(params, sum_of_row_gradients(by_row, magnitudes))
