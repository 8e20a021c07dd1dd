"""`solve` inside a program under `jit`, `vmap` and `grad`, beside layers written by hand: a first call, and a repeat.

Each contender has a fresh process and runs in float32. Its error is against a peer's result in float64.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from benchmarks.harness import apart, best_time, chosen_sections, clocked, compared, markdown
from benchmarks.layer_peers import differentiable, mean_loss, with_lbfgs, with_newton

Layer = Callable[..., jax.Array]
Program = tuple[Callable[..., jax.Array], tuple[np.ndarray, ...]]
_MOST_ERROR = 0.01  # of a contender that counts


def with_jaxlogreg(X: jax.Array, y: jax.Array, l2: jax.Array, outputs: int) -> jax.Array:
    coef, intercept = jlr.solve(X, y, l2=l2, n_classes=max(2, outputs)).params
    return jnp.vstack([coef.reshape(outputs, -1).T, intercept.reshape(1, outputs)])


def _labelled_rows(count: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` data sets of two classes, whose neighbouring columns correlate at 0.9."""
    random, lags = np.random.default_rng(0), abs(np.subtract.outer(range(columns), range(columns)))
    X = random.normal(size=(count, rows, columns)) @ np.linalg.cholesky(0.9**lags).T
    z = X @ random.normal(size=columns)
    return X, (3 * z / z.std() + random.logistic(size=z.shape) > 0).astype(np.int32)


def episodes(fit: Layer, count: int, ways: int, shots: int, columns: int, l2: float) -> Program:
    """The gradient of a query loss with respect to a scale for each feature, through a fit to each episode."""
    random, y = np.random.default_rng(0), np.arange(ways * shots) % ways
    spread = np.arange(1, columns + 1) ** -0.5  # as in embeddings, a few directions hold most of the variance
    X = (
        random.normal(size=(count, ways, columns))[:, y] + 2 * random.normal(size=(2, count, len(y), columns))
    ) * spread
    support, query = X / np.linalg.norm(X, axis=-1, keepdims=True)

    def query_loss(scales: jax.Array, support: jax.Array, query: jax.Array) -> jax.Array:
        weights = jax.vmap(lambda X: fit(X * scales, y, l2, ways))(support)
        return jax.vmap(mean_loss, (0, 0, None))(weights, query * scales, y).mean()

    return jax.grad(query_loss), (np.ones(columns), support, query)


def hypergradient(fit: Layer, rows: int, columns: int) -> Program:
    """The gradient of a held-out loss with respect to the logarithm of a strength for each feature."""

    def held_out_loss(log_l2: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        return mean_loss(fit(X[0], y[0], jnp.exp(log_l2), 1), X[1], y[1])

    return jax.grad(held_out_loss), (np.zeros(columns), *_labelled_rows(2, rows, columns))


def data_sets(fit: Layer, count: int, rows: int, columns: int) -> Program:
    """One fit to each of many small data sets, with no gradient."""
    return jax.vmap(lambda X, y: fit(X, y, 1.0, 1)), _labelled_rows(count, rows, columns)


PROGRAMS = {"episodes": episodes, "hypergradient": hypergradient, "data_sets": data_sets}
PEERS = {"L-BFGS": with_lbfgs, "Newton": with_newton}


def contend(name: str, dtype: str, program: str, **sizes: Any) -> tuple[float, float, np.ndarray]:
    """Return (a first call's seconds, a repeat's, the result)."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    if jax.default_backend() != "cpu":  # whose default has all the digits already
        jax.config.update("jax_default_matmul_precision", "highest")
    _ = jlr.solve  # so that no contender is timed on its imports
    layer = PEERS.get(name, with_jaxlogreg)
    if name in PEERS and program != "data_sets":
        layer = differentiable(layer)
    function, inputs = PROGRAMS[program](layer, **sizes)
    inputs = jax.block_until_ready([jnp.asarray(each, dtype if each.dtype == float else None) for each in inputs])
    compiled = jax.jit(function)
    first, result = clocked(lambda: compiled(*inputs))
    return first, best_time(lambda: compiled(*inputs)), np.asarray(result)


def race(title: str, peers: list[str], **settings: Any) -> dict[str, Any]:
    truth, times, errors = apart(contend, peers[-1], "float64", **settings)[2], {}, {}
    for name in ["jaxlogreg", *peers]:
        first, repeat, result = apart(contend, name, "float32", **settings)
        errors[name] = float(np.linalg.norm(result - truth) / np.linalg.norm(truth))
        times[name] = (first, repeat) if errors[name] < _MOST_ERROR else (np.inf, np.inf)
    print(title, times, errors, file=sys.stderr, flush=True)
    first, repeat = times.pop("jaxlogreg")
    their_first, their_repeat = np.min(list(times.values()), axis=0).tolist()
    return {
        "program": title,
        **compared((their_first, their_repeat), (first, repeat)),
        "our error": errors["jaxlogreg"],
    }


if __name__ == "__main__":
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    programs = chosen_sections(__doc__)
    print(markdown("Seconds for a call", [race(title, **settings) for title, settings in programs.items()]))
