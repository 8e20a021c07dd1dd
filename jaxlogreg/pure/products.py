"""Products with an X of shape (..., D), which is dense or one of JAX's sparse matrices. They keep all their digits."""

from typing import Any

import jax
import jax.numpy as jnp
import scipy.sparse

from jaxlogreg.arrays import Array, in_full_precision, is_sparse_in_jax


def as_matrix(X: Any) -> Array:
    """Return X as a JAX array, or as a BCOO matrix if it is sparse."""
    if scipy.sparse.issparse(X):
        raise ValueError("a pure function needs a sparse X in JAX's format: pass BCOO.from_scipy_sparse(X)")
    if is_sparse_in_jax(X):
        X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
        return X.update_layout(n_dense=0) if X.n_dense else X  # JAX cannot sum over a dense axis of a BCOO matrix
    X = jnp.asarray(X)
    if X.ndim == 0:
        raise ValueError("X must have shape (..., columns), but it is a single number")
    return X


def as_dense(X: Any) -> Array:
    return X.todense() if is_sparse_in_jax(X) else X


@jax.jit
def times_transposed(X: Array, coef: Array) -> Array:
    """Return X @ coef.T: (..., D) and (K, D) -> (..., K)."""
    return _contract(X, coef, (X.ndim - 1,), (1,))


@jax.jit
def sum_over_rows(by_row: Array, X: Array) -> Array:
    """Return Σ by_row · x: (..., K) and (..., D) -> (K, D)."""
    rows = tuple(range(X.ndim - 1))
    return _contract(by_row, X, rows, rows)


def squared_lengths(X: Any) -> Array:
    """Return ‖x‖² for each row, (..., 1)."""
    if is_sparse_in_jax(X):  # in which entries at one position stand for their sum
        X = X.sum_duplicates(nse=X.nse)
    return times_transposed(X**2, jnp.ones((1, X.shape[-1]), X.dtype))


def _contract(a: Any, b: Any, axes_of_a: tuple[int, ...], axes_of_b: tuple[int, ...]) -> Array:
    axes = ((axes_of_a, axes_of_b), ((), ()))
    if is_sparse_in_jax(a) or is_sparse_in_jax(b):
        from jax.experimental.sparse import bcoo_dot_general  # slow to load

        return bcoo_dot_general(a, b, dimension_numbers=axes, precision="highest")  # type: ignore[arg-type]
    return in_full_precision(lambda a, b, precision: jax.lax.dot_general(a, b, axes, precision), a, b)
