"""Seeded problems that are made on the default device, and the float64 objective that judges a fit to them there."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.runtime import hardware

_CELLS_AT_ONCE = 1 << 26


@functools.cache
def _quickly_compiled(function: Any, *static_argnums: int) -> Any:
    """Return `jit` of a function that is off the clock, without a GPU's search among kernels."""
    return jax.jit(function, static_argnums=static_argnums, compiler_options=hardware.describe().compiler_options())


def problem(rows: int, columns: int, classes: int = 2) -> tuple[Any, Any]:
    """Return float32 rows whose neighbouring columns correlate at 0.9, and classes that overlap."""
    X, y = _quickly_compiled(_drawn, 0)(rows, *_root_and_truth(columns, classes, 1))
    return jax.block_until_ready((X, y[:, 0]))


def _root_and_truth(columns: int, classes: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
    root = np.linalg.cholesky(0.9 ** abs(np.arange(columns)[:, None] - np.arange(columns))).T
    truth = np.random.default_rng(0).standard_normal((targets, columns, classes))
    truth *= 1.5 * np.log2(classes) ** 0.5 / np.linalg.norm(root @ truth, axis=1, keepdims=True)
    return root.astype(np.float32), truth.astype(np.float32)


def _drawn(rows: int, root: Any, truth: Any) -> tuple[Any, Any]:
    X = jax.random.normal(jax.random.key(0), (rows, len(root))) @ root
    return X, jax.random.categorical(jax.random.key(1), jnp.einsum("nd,tdk->ntk", X, truth)).astype(np.int32)


class Problems(NamedTuple):
    """A binary fit for each of S strengths of l2, L matrices and T targets. Their weights are (S, L, D + 1, T)."""

    X: Any  # (L, N, D)
    Y: Any  # (L, N, T)
    strengths: list[float]  # which fall

    @classmethod
    def of_data_sets(cls, count: int, rows: int, columns: int) -> "Problems":
        X, y = problem(count * rows, columns)
        return jax.block_until_ready(cls(X.reshape(count, rows, columns), y.reshape(count, rows, 1), [1.0]))

    @classmethod
    def of_layers(cls, layers: int, rows: int, columns: int, targets: int, strengths: list[float]) -> "Problems":
        """The layers have the same targets, and each is noisier than the last."""
        X, Y = _quickly_compiled(_drawn, 0)(rows, *_root_and_truth(columns, 2, targets))
        noise = jax.random.normal(jax.random.key(2), (layers, *X.shape)) * jnp.linspace(0.1, 1, layers)[:, None, None]
        return jax.block_until_ready(cls(X + noise, jnp.tile(Y, (layers, 1, 1)), strengths))

    def objectives(self, weights: Any) -> np.ndarray:
        """Return each fit's objective in float64, (S, L, T)."""
        weights, (n_matrices, n_rows, width) = np.asarray(weights, float), self.X.shape
        size = max(1, _CELLS_AT_ONCE // (n_matrices * width))
        with jax.enable_x64(True):
            parts = ((self.X[:, at : at + size], self.Y[:, at : at + size]) for at in range(0, n_rows, size))
            losses = np.sum(jax.device_get([_quickly_compiled(_losses)(*part, weights) for part in parts]), axis=0)
        return losses + np.reshape(self.strengths, (-1, 1, 1)) / 2 * (weights[:, :, :-1] ** 2).sum(2)


def _losses(X: Any, Y: Any, weights: Any) -> Any:
    z = jnp.einsum("lnd,sldt->slnt", X.astype(float), weights[:, :, :-1]) + weights[:, :, -1:]
    return (jax.nn.softplus(z) - Y * z).sum(2)
