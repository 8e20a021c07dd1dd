"""Exact fits of `Problems`, written by hand in optax and in PyTorch. Every product keeps all of float32's digits.

Each takes at most `steps` at each strength, from the optimum of the strength before, and returns all the weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.device_data import Problems
from benchmarks.harness import full_precision

_MOST_COLUMNS_FOR_NEWTON = 32


def with_optax(problems: Problems, steps: int) -> jax.Array:
    """L-BFGS, under `vmap` over the matrices and the targets."""
    return _paths(problems.X, problems.Y, np.float32(problems.strengths), steps)


@jax.jit
def _paths(X: jax.Array, Y: jax.Array, strengths: jax.Array, steps: int) -> jax.Array:
    path = functools.partial(_path, strengths, steps)
    if len(X) == Y.shape[2] == 1:  # a single fit is quicker without `vmap`
        return path(X[0], Y[0, :, 0])[:, None, :, None]
    return jax.vmap(jax.vmap(path, (None, 1), -1), out_axes=1)(X, Y)


def _path(strengths: jax.Array, steps: int, X: jax.Array, y: jax.Array) -> jax.Array:
    optimiser = optax.lbfgs()

    def fit(start: jax.Array, l2: jax.Array) -> tuple[jax.Array, jax.Array]:
        def objective(weights: jax.Array) -> jax.Array:
            z = jnp.matmul(X, weights[:-1], precision=full_precision()) + weights[-1]
            return optax.sigmoid_binary_cross_entropy(z, y).sum() + l2 * jnp.sum(weights[:-1] ** 2) / 2

        def step(carry: Any) -> Any:
            weights, state, count, _ = carry
            value, grad = optax.value_and_grad_from_state(objective)(weights, state=state)
            updates, state = optimiser.update(grad, state, weights, value=value, grad=grad, value_fn=objective)
            return weights + updates, state, count + 1, optax.tree.get(state, "value") < value

        # A fit stops once a step gains nothing, since its later line searches would hold up all the others.
        first = start, optimiser.init(start), 0, jnp.bool_(True)
        weights = jax.lax.while_loop(lambda carry: (carry[2] < steps) & carry[3], step, first)[0]
        return weights, weights

    return jax.lax.scan(fit, jnp.zeros(X.shape[1] + 1), strengths)[1]


def with_pytorch(problems: Problems, steps: int) -> np.ndarray:
    """Newton's method for narrow matrices. Otherwise L-BFGS, with all the targets of a matrix in one product."""
    import torch

    X, Y = torch.from_dlpack(problems.X), torch.from_dlpack(problems.Y).float()
    is_narrow = X.shape[2] <= _MOST_COLUMNS_FOR_NEWTON and Y.shape[2] == 1
    path = [torch.zeros((len(X), X.shape[2] + 1, Y.shape[2]), device=X.device)]
    for l2 in problems.strengths:
        if is_narrow:
            path.append(_newton(X, Y, path[-1], l2, steps))
        else:
            path.append(torch.stack([_lbfgs(*each, l2, steps) for each in zip(X, Y, path[-1], strict=True)]))
    return torch.stack(path[1:]).cpu().numpy()


def _newton(X: Any, Y: Any, weights: Any, l2: float, steps: int) -> Any:
    import torch

    rows = torch.nn.functional.pad(X, (0, 1), value=1)
    ridge = torch.diag(torch.tensor([l2] * X.shape[2] + [0.0], device=X.device))
    for _ in range(steps):
        probability = torch.sigmoid(rows @ weights)
        hessian = rows.mT @ (probability * (1 - probability) * rows) + ridge
        weights = weights - torch.linalg.solve_ex(hessian, rows.mT @ (probability - Y) + ridge @ weights).result
    return weights


def _lbfgs(X: Any, Y: Any, start: Any, l2: float, steps: int) -> Any:
    import torch

    weights = start.clone().requires_grad_()
    options = {"history_size": 10, "tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimiser = torch.optim.LBFGS([weights], max_iter=steps, max_eval=2 * steps + 10, **options)

    def closure() -> Any:
        optimiser.zero_grad()
        z = X @ weights[:-1] + weights[-1]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(z, Y, reduction="sum")
        objective = loss + l2 * weights[:-1].square().sum() / 2
        objective.backward()
        return objective

    optimiser.step(closure)
    return weights.detach()
