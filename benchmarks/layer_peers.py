"""A fit as a layer of one's own program, written by hand: Newton's method or optax's L-BFGS, with an implicit gradient.

Each takes (X, y, l2, outputs), and returns weights of shape (D + 1, outputs), whose last row is the intercept.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

Objective = Callable[[jax.Array], jax.Array]


def mean_loss(weights: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    z = X @ weights[:-1] + weights[-1]
    if z.shape[1] > 1:
        return optax.softmax_cross_entropy_with_integer_labels(z, y).mean()
    return optax.sigmoid_binary_cross_entropy(z[:, 0], y).mean()


def _objective(X: jax.Array, y: jax.Array, l2: jax.Array, weights: jax.Array) -> jax.Array:
    """A softmax ignores the sum of its intercepts, so a last term holds that at zero."""
    ridge = jnp.sum(l2 * weights[:-1].T ** 2) / 2
    return len(y) * mean_loss(weights, X, y) + ridge + (weights.shape[1] > 1) * weights[-1].sum() ** 2 / 2


def _at_the_minimum(objective: Objective, found: jax.Array) -> jax.Array:
    """Return `found`, with the derivative of the minimum: that of a Newton step whose Hessian is held fixed."""
    found = jax.lax.stop_gradient(found)
    slope, hessian_times = jax.linearize(jax.grad(objective), found)
    tol = float(jnp.finfo(found.dtype).eps) ** 0.75  # as in `solve`
    step, _ = jax.scipy.sparse.linalg.cg(hessian_times, slope - jax.lax.stop_gradient(slope), tol=tol)
    return found - step


def with_newton(X: jax.Array, y: jax.Array, l2: jax.Array, outputs: int) -> jax.Array:
    """For two classes. It takes whole steps, and checks nothing."""
    rows, strengths = jax.lax.stop_gradient(
        (jnp.pad(X, ((0, 0), (0, 1)), constant_values=1), l2 * jnp.ones(X.shape[1]))
    )
    ridge = jnp.append(strengths, 0)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weights, _ = state
        probability = jax.nn.sigmoid(rows @ weights)
        slope = (probability - y) @ rows + ridge * weights
        hessian = rows.T * (probability * (1 - probability)) @ rows + jnp.diag(ridge)
        move = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(hessian), slope)
        return weights - move, move @ slope

    start = jnp.zeros_like(ridge), jnp.ones((), X.dtype)
    weights, _ = jax.lax.while_loop(lambda state: state[1] > 1e-6, step, start)
    return weights[:, None]


def with_lbfgs(X: jax.Array, y: jax.Array, l2: jax.Array, outputs: int) -> jax.Array:
    """It stops when the gradient has fallen 100,000 times, or when a step gains nothing."""
    X, l2 = jax.lax.stop_gradient((X, l2))
    objective, optimiser = functools.partial(_objective, X, y, l2), optax.lbfgs()
    start = jnp.zeros((X.shape[1] + 1, outputs), X.dtype)
    small = 1e-5 * jnp.linalg.norm(jax.grad(objective)(start))

    def step(state: tuple[jax.Array, optax.OptState, jax.Array]) -> tuple[jax.Array, optax.OptState, jax.Array]:
        weights, memory, _ = state
        value, slope = optax.value_and_grad_from_state(objective)(weights, state=memory)
        move, memory = optimiser.update(slope, memory, weights, value=value, grad=slope, value_fn=objective)
        return weights + move, memory, (optax.tree.get(memory, "value") < value) & (jnp.linalg.norm(slope) > small)

    return jax.lax.while_loop(lambda state: state[2], step, (start, optimiser.init(start), jnp.bool_(True)))[0]


def differentiable(fit: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Return the layer with the derivative of its minimum."""

    def layer(X: jax.Array, y: jax.Array, l2: jax.Array, outputs: int) -> jax.Array:
        return _at_the_minimum(functools.partial(_objective, X, y, l2), fit(X, y, l2, outputs))

    return layer
