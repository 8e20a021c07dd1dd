"""A study of optimisers beside the same work as a hand-written `vmap` of `scan`: a fresh process's first call, and a
repeat.

"example" is the five sweeps of examples/optimiser_study.py. "record" is a sweep of Adam that records the norm of the
weights and the least margin, at steps on a log scale or after each epoch. Their shuffles differ, so each contender's
least objective is shown.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxlogreg as jlr
from benchmarks.harness import apart, best_time, chosen_sections, clocked, compared, markdown
from examples import optimiser_study as example

L2 = example.OBJECTIVE["l2"]


def _objective(params: Any, X: Any, y: Any) -> jax.Array:
    kernel, bias = params
    z = X @ kernel + bias
    if len(bias) == 1:
        losses = optax.sigmoid_binary_cross_entropy(z[:, 0], y)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(z, y)
    return losses.mean() + L2 / 2 * jnp.sum(kernel**2)


def _norm_and_margin(coef: Any, intercept: Any, X: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    norm = jnp.linalg.norm(coef)
    return norm, jnp.min((2 * y - 1) * (X @ coef + intercept)) / norm


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4, 5))
def _by_hand(
    make: Callable[..., Any], size: int, epochs: int, outputs: int, listed: tuple[int, ...] | None, records: bool,
    X: Any, y: Any, rates: Any, seeds: Any,
) -> Any:  # fmt: skip
    """Return the objective and any records, (seeds, rates, entries): after each epoch, or at the `listed` steps."""
    gradient = jax.grad(_objective)

    def run(seed: Any, rate: Any) -> Any:
        optimiser = optax.with_extra_args_support(make(rate))

        def step(at: Any, rows: Any) -> Any:
            on_the_batch, on_all = (functools.partial(gradient, X=X[part], y=y[part]) for part in (rows, slice(None)))
            extras = {"grad_fn": on_the_batch, "full_grad_fn": on_all}
            updates, state = optimiser.update(on_the_batch(at[0]), at[1], at[0], **extras)
            return (optax.apply_updates(at[0], updates), state), None

        def entry(params: Any) -> Any:
            return _objective(params, X, y), *(_norm_and_margin(params[0][:, 0], params[1], X, y) if records else ())

        def batches(key: Any) -> Any:
            return jax.random.permutation(key, len(y))[len(y) % size :].reshape(-1, size)

        def epoch(at: Any, key: Any) -> Any:
            at = jax.lax.scan(step, at, batches(key))[0]
            return at, entry(at[0])

        def interval(at: Any, ends: Any) -> Any:
            at = jax.lax.fori_loop(*ends, lambda count, at: step(at, every_batch[count])[0], at)
            return at, entry(at[0])

        params = jnp.zeros((X.shape[1], outputs), X.dtype), jnp.zeros(outputs, X.dtype)
        start, keys = (params, optimiser.init(params)), jax.random.split(jax.random.key(seed), epochs)
        if listed is None:
            return jax.lax.scan(epoch, start, keys)[1]
        every_batch = jax.lax.map(batches, keys).reshape(-1, size)
        return jax.lax.scan(interval, start, np.array(list(itertools.pairwise((0, *listed)))))[1]

    return jax.lax.map(lambda seed: jax.vmap(run, (None, 0))(seed, rates), seeds)


def _plain_descent(rate: Any) -> optax.GradientTransformation:
    return optax.stateless(lambda gradient, _: optax.tree.scale(-rate, gradient))


def the_example(ours: bool, passes: int, seeds: int) -> Callable[[], float]:
    pixels, y = load_digits(return_X_y=True)
    X = ((pixels - pixels.mean(0)) / 16).astype(np.float32)
    methods = example.methods(len(y)).values()

    def with_jaxlogreg() -> float:
        return min(np.nanmin(each.objective) for each in example.tune(X, y, passes, seeds).values())

    def by_hand() -> float:
        found = []
        for make, rate, passes_in_an_epoch in methods:
            make = _plain_descent if make is jlr.GradientDescent else make
            given = X, y, np.float32(rate * example.FACTORS), np.arange(seeds)
            found.append(_by_hand(make, example.BATCH_SIZE, passes // passes_in_an_epoch, 10, None, False, *given))
        return min(np.nanmin(np.asarray(each[0])[..., -1]) for each in found)

    return with_jaxlogreg if ours else by_hand


def recording(ours: bool, data: str, rates: int, batch_size: int, epochs: int, entries: int = 0) -> Callable[[], float]:
    """With a number of `entries` they are on a log scale, and otherwise there is one after each epoch."""
    from benchmarks import real_data

    X, y = getattr(real_data, data)()
    X, y, each_rate = X.astype(np.float32), y.astype(np.int32), np.geomspace(1e-4, 0.1, rates)
    steps = np.geomspace(1, epochs * (len(y) // batch_size), entries).round().astype(int)
    listed = tuple(np.unique(steps).tolist()) or None

    def with_jaxlogreg() -> float:
        record = {"norm and margin": lambda params: _norm_and_margin(*params, X, y)}
        run = {"batch_size": batch_size, "epochs": epochs, "history": listed or "epoch", **example.OBJECTIVE}
        found = jlr.sweep(X, y, {"learning_rate": each_rate}, solver=optax.adam, record=record, refit=False, **run)
        return found.objective.min()

    def by_hand() -> float:
        found = _by_hand(optax.adam, batch_size, epochs, 1, listed, True, X, y, np.float32(each_rate), np.arange(1))
        return np.asarray(found[0])[..., -1].min()

    return with_jaxlogreg if ours else by_hand


def contend(ours: bool, kind: str, **settings: Any) -> tuple[float, float, float]:
    """Return (a first call's seconds, a repeat's, the least objective)."""
    warnings.simplefilter("ignore")
    study = {"example": the_example, "record": recording}[kind](ours, **settings)
    first, least = clocked(study)
    return first, best_time(study), float(least)


def race(title: str, **settings: Any) -> dict[str, Any]:
    (their_first, their_repeat, their_least), (first, repeat, least) = (
        apart(contend, ours, **settings) for ours in (False, True)
    )
    return {
        "study": title,
        **compared((their_first, their_repeat), (first, repeat)),
        "least objective by hand": their_least,
        "our least objective": least,
    }


if __name__ == "__main__":
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    studies = chosen_sections(__doc__)
    print(markdown("Seconds for a study", [race(title, **settings) for title, settings in studies.items()]))
