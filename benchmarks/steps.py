"""Minibatch runs beside a plain optax scan, and a grid of rates beside as many single runs. All are repeats."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import best_time, chosen_sections, markdown


@functools.partial(jax.jit, static_argnums=(2, 3))
def plain_scan(X: jax.Array, y: jax.Array, batch_size: int, n_steps: int) -> Any:
    """What a researcher would write: Adam, on rows drawn with replacement, with no checks and no final loss."""
    adam, start = optax.adam(0.01), {"coef": jnp.zeros(X.shape[1]), "intercept": jnp.zeros(())}

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(X[rows] @ params["coef"] + params["intercept"], y[rows]).mean()

    def step(at: Any, key: jax.Array) -> Any:
        updates, state = adam.update(jax.grad(loss)(at[0], jax.random.randint(key, (batch_size,), 0, len(y))), at[1])
        return (optax.apply_updates(at[0], updates), state), None

    return jax.lax.scan(step, (start, adam.init(start)), jax.random.split(jax.random.key(0), n_steps))[0][0]


def race(name: str, data: dict[str, Any], batch_size: int, epochs: int, rates: int = 0) -> dict[str, Any]:
    X, y = map(jnp.asarray, workloads.synthetic(**data))
    run = {"batch_size": batch_size, "epochs": epochs, "tol": 0, "reduction": "mean"}
    ours = best_time(lambda: jlr.fit(X, y, solver=optax.adam(0.01), **run), budget=20)
    if rates:
        grid, theirs = {"learning_rate": np.geomspace(1e-4, 0.1, rates)}, rates * ours
        ours = best_time(lambda: jlr.sweep(X, y, grid, solver=optax.adam, refit=False, **run), budget=20)
    else:
        theirs = best_time(lambda: plain_scan(X, y, batch_size, epochs * (len(y) // batch_size)), budget=20)
    against = f"{rates} single runs" if rates else "a plain scan"
    return {"race": name, "against": against, "its time": theirs, "ours": ours, "share of its time": ours / theirs}


if __name__ == "__main__":
    races = chosen_sections(__doc__)
    print(markdown("Seconds for a run of Adam", [race(name, **settings) for name, settings in races.items()]))
