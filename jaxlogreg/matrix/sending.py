"""The one way from host memory to a device."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.coded import Coded
from jaxlogreg.matrix.csr import Csr
from jaxlogreg.matrix.dense import Borrowed, Dense
from jaxlogreg.matrix.sparse import Sparse
from jaxlogreg.runtime.placement import Placement, rounded_up

_PIECE_BYTES = 1 << 26


def is_narrowed(X: Matrix, placement: Placement) -> bool:
    """Whether X has more digits than the arithmetic, as on a TPU. It must then be centred before it is sent."""
    values = _dense_part(X)
    wide = isinstance(values, np.ndarray) and values.dtype != np.float32 and values.itemsize >= 4
    return wide and placement.dtype == np.float32


def shared_size(X: Matrix, placement: Placement) -> int:
    """The rows that X takes on the device: a few more, so as to share programs, where it must be copied anyway."""
    values = _dense_part(X)
    copied = isinstance(values, np.ndarray) and (placement.accelerated or not Borrowed.suits(values))
    return rounded_up(X.shape[0]) if copied else X.shape[0]


def send_matrix(
    X: Matrix,
    placement: Placement,
    n_rows: int,
    origin: np.ndarray | None = None,
    sizes: list[int] | None = None,
    borrow: bool = True,
) -> Matrix:
    """X - origin, made up to `n_rows` with zeros. For `sizes` see `Sparse.of`, and for `borrow` see `Borrowed`."""
    device = placement.device
    if isinstance(X, Csr):
        return Sparse.of(X.centred(None, placement.dtype), device, sizes or Sparse.sizes(X))
    if isinstance(X, Coded):
        origin = None if origin is None else np.append(origin, 0)[X.number_columns]
        numbers = send_matrix(X.numbers, placement, n_rows, origin, borrow=borrow)
        assert isinstance(numbers, Dense)
        return Coded(numbers, jax.device_put(X.number_columns, device), send(X.codes, device, n_rows), X.n_columns)
    assert isinstance(X, Dense)
    values = X.values
    if origin is not None:
        return replace(X, values=send(values, device, n_rows, lambda rows: (rows - origin).astype(placement.dtype)))
    shares_memory = borrow and not placement.accelerated and isinstance(values, np.ndarray) and n_rows == len(values)
    if shares_memory and Borrowed.suits(values):
        return Borrowed.of(values, device, X.precision)
    return replace(X, values=send(values, device, n_rows))


def send(array: Array, device: Any, n_rows: int, convert: Callable[[Array], Array] | None = None) -> Array:
    """`convert(array)`, made up to `n_rows` with zeros. A large one goes in pieces, and is never copied whole."""
    if isinstance(array, jax.Array):
        array = jax.device_put(array, device)
        return array if len(array) == n_rows else _padded(array, n_rows)
    if convert is None and len(array) == n_rows:
        return jax.device_put(array, device)

    def piece(start: int, size: int) -> Array:
        return jax.device_put(_padded((convert or np.asarray)(array[start : start + size]), size), device)

    size = max(1, _PIECE_BYTES // max(array[:1].nbytes, 1))
    if n_rows <= size:
        return piece(0, n_rows)
    first = piece(0, size)
    whole = _written(jnp.zeros((n_rows, *first.shape[1:]), first.dtype, device=device), first, 0)
    for start in range(size, len(array), size):
        whole.block_until_ready()  # or the pieces would bucket up on the device
        whole = _written(whole, piece(start, min(size, n_rows - start)), start)
    return whole


@functools.partial(jax.jit, donate_argnums=0)
def _written(whole: Array, piece: Array, start: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece, start, 0)


def _padded(array: Array, n_rows: int) -> Array:
    pad = jnp.pad if isinstance(array, jax.Array) else np.pad
    return array if len(array) == n_rows else pad(array, [(0, n_rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def _dense_part(X: Matrix) -> Array:
    return X.numbers.values if isinstance(X, Coded) else X.values if isinstance(X, Dense) else None
