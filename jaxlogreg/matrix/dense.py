"""Dense X, which on a CPU is read where NumPy left it."""

import math
import mmap
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlogreg.arrays import Array, as_a_pair, matmul, matmul_transposed, on_host, pytree, static, xp
from jaxlogreg.matrix.base import rows_at

_ALIGNMENT = 64  # bytes; XLA shares a host buffer that starts on this boundary, and copies any other
_WORTH_SHARING = 1 << 22  # bytes; below this a copy is as good as free
SENT_WITH_EACH_CALL = 1 << 17  # bytes; so few travel faster with the calls that use them than ahead of those
_MEDIAN_ROWS = 63


@pytree
class Dense:
    values: Array
    precision: Any = static(default=None)

    is_dense = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def block_rows(self, wanted: int) -> int:
        return wanted

    def block(self, start: Array, size: int) -> "Dense":
        return Dense(rows_at(self.to_array(), start, size), self.precision)

    def take(self, indices: Array) -> "Dense":
        return Dense(xp.take(on_host(self.values), indices, axis=0, mode="clip"), self.precision)

    def centred(self, centre: Array | None, dtype: Any) -> "Dense":
        values = self.values.astype(dtype)
        return Dense(values if centre is None else values - centre, self.precision)

    def typical_row(self) -> Array:
        """The median of rows spread over X. A mean would be ruined by one outlier."""
        n_rows = self.shape[0]
        rows = self.take(np.linspace(0, n_rows - 1, min(n_rows, _MEDIAN_ROWS)).astype(int)).values
        return xp.sort(rows.astype(np.float32) if rows.dtype.itemsize < 4 else rows, axis=0)[len(rows) // 2]

    def times(self, coef: Array) -> Array:
        return matmul_transposed(coef, self.values, self.precision)

    def transposed_times(self, by_row: Array) -> Array:
        return matmul(by_row, self.values, self.precision)

    def squared(self) -> "Dense":
        return replace(self, values=self.values**2)

    def to_array(self) -> Array:
        return self.values


@pytree
class Paired(Dense):
    """A block for one fit of two classes, where `lone_vectors_are_slow`."""

    def times(self, coef: Array) -> Array:
        return as_a_pair(super().times, coef) if coef.ndim == 1 else super().times(coef)

    def transposed_times(self, by_row: Array) -> Array:
        return as_a_pair(super().transposed_times, by_row) if by_row.ndim == 1 else super().transposed_times(by_row)


@pytree
class Borrowed(Dense):
    """A NumPy array's own memory, seen as a flat buffer whose first `skip` entries are not part of X.

    NumPy starts a large array 16 bytes past the boundary that XLA needs, and a copy costs more than
    a fit. The buffer therefore starts at that boundary, which lies on the same page of memory.
    It ends a little after X, where that is on X's last page, so that every alignment has one shape.
    """

    skip: Array = 0
    size: tuple[int, int] = static(default=(0, 0))
    by_column: bool = static(default=False)

    @classmethod
    def of(cls, X: np.ndarray, device: Any, precision: Any) -> "Borrowed":
        item = X.itemsize
        flat = X.ravel(order="K").view(f"u{item}")
        skip = X.ctypes.data % _ALIGNMENT // item
        boundary = as_strided(flat, (skip + 1,), (-item,))[skip:]
        room = -(X.ctypes.data + X.nbytes) % mmap.PAGESIZE // item
        buffer = as_strided(boundary, (X.size + min(_ALIGNMENT // item, skip + room),), (item,)).view(X.dtype)
        return cls(
            jax.device_put(buffer, device),
            precision,
            np.int32(skip),
            (X.shape[0], X.shape[1]),
            not X.flags.c_contiguous,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def block(self, start: Array, size: int) -> Dense:
        n_rows, n_columns = self.size
        if self.by_column:
            starts = self.skip + start + n_rows * jnp.arange(n_columns)
            return Dense(jax.vmap(lambda first: rows_at(self.values, first, size))(starts).T, self.precision)
        flat = rows_at(self.values, self.skip + start * n_columns, size * n_columns)
        return Dense(flat.reshape(size, n_columns), self.precision)

    def take(self, indices: Array) -> Dense:
        flat = on_host(self.values)
        if isinstance(flat, np.ndarray) and isinstance(indices, np.ndarray):
            X = flat[int(self.skip) :][: math.prod(self.size)].reshape(self.size, order="F" if self.by_column else "C")
            return Dense(X[indices], self.precision)
        return Dense(jax.vmap(lambda row: self.block(row, 1).values[0])(indices), self.precision)


def place_dense(X: Array, device: Any, precision: Any, borrow: bool) -> Dense:
    """X on `device`, in its own dtype. With `borrow`, without a copy where that is possible."""
    if device is None and isinstance(X, jax.Array) and len(X.devices()) > 1:  # only `fit` works on the shards
        X = np.asarray(X)
    if device is None and isinstance(X, np.ndarray) and X.nbytes <= SENT_WITH_EACH_CALL:
        return Dense(X, precision)
    borrowable = (
        borrow
        and isinstance(X, np.ndarray)
        and (device.platform if device else jax.default_backend()) == "cpu"
        and (X.flags.c_contiguous or X.flags.f_contiguous)
        and X.flags.aligned
        and X.nbytes >= _WORTH_SHARING
        and X.size < 2**31 - _ALIGNMENT  # flat positions are int32
        and X.dtype == jax.dtypes.canonicalize_dtype(X.dtype)
    )
    return Borrowed.of(X, device, precision) if borrowable else Dense(jax.device_put(X, device), precision)
