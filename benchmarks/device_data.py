"""Seeded problems that are made on the default device, and the float64 objective that judges a fit to them there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK = 1 << 15  # rows


def problem(rows: int, columns: int, classes: int = 2) -> tuple[Any, Any]:
    """Return float32 rows whose neighbouring columns correlate at 0.9, and classes that overlap."""
    root = np.linalg.cholesky(0.9 ** abs(np.arange(columns)[:, None] - np.arange(columns))).T
    truth = np.random.default_rng(0).standard_normal((columns, classes))
    truth *= 1.5 * np.log2(classes) ** 0.5 / np.linalg.norm(root @ truth, axis=0)
    return jax.block_until_ready(_drawn(rows, root.astype(np.float32), truth.astype(np.float32)))


@functools.partial(jax.jit, static_argnums=0)
def _drawn(rows: int, root: Any, truth: Any) -> tuple[Any, Any]:
    X = jax.random.normal(jax.random.key(0), (rows, len(root))) @ root
    return X, jax.random.categorical(jax.random.key(1), X @ truth).astype(np.int32)


def objective(X: Any, y: Any, coef: Any, intercept: Any, l2: float) -> float:
    coef, intercept = np.atleast_2d(np.asarray(coef, float)), np.asarray(intercept, float).ravel()
    with jax.enable_x64(True):
        losses = [_loss(X[at : at + _BLOCK], y[at : at + _BLOCK], coef, intercept) for at in range(0, len(y), _BLOCK)]
        return float(np.sum(jax.device_get(losses)) + l2 / 2 * np.sum(coef**2))


@jax.jit
def _loss(X: Any, y: Any, coef: Any, intercept: Any) -> Any:
    z = X.astype(float) @ coef.T + intercept
    z = jnp.pad(z, ((0, 0), (1, 0))) if len(coef) == 1 else z
    return -jnp.take_along_axis(jax.nn.log_softmax(z), y[:, None], 1).sum()
