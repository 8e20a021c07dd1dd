"""Dense X, which on a CPU is read where NumPy left it."""

import mmap
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlogreg.arrays import (
    Array,
    as_dtype,
    in_full_precision,
    matmul,
    matmul_transposed,
    pytree,
    static,
    weighted_gram,
    xp,
)
from jaxlogreg.matrix.base import rows_at
from jaxlogreg.runtime import costs

_ALIGNMENT = 64  # bytes; XLA shares a host buffer that starts on this boundary, and copies any other
_MEDIAN_ROWS = 63


@pytree
class Dense:
    values: Array
    precision: Any = static(default=None)

    layout: ClassVar[str] = "dense"

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def width(self) -> int:
        return self.shape[1]

    def block_rows(self, wanted: int) -> int:
        return wanted

    def block(self, start: Array, size: int) -> "Dense":
        return Dense(rows_at(self.values, start, size), self.precision)

    def take(self, indices: Array) -> "Dense":
        return Dense(take_rows(self.values, indices), self.precision)

    def take_columns(self, indices: Array) -> "Dense":
        return Dense(xp.take(self.block(0, self.shape[0]).values, indices, axis=1, mode="clip"), self.precision)

    def centred(self, centre: Array | None, dtype: Any) -> "Dense":
        values = self.values
        if centre is None or (type(values) is type(centre) is np.ndarray and values.flags.forc and not centre.any()):
            return Dense(as_dtype(values, dtype), self.precision)
        if values.dtype.kind in "iu" and values.itemsize >= np.dtype(dtype).itemsize == 4:
            low = values & 255  # the rest fits a float32 exactly, so a Unix time keeps its seconds
            return Dense((values - low).astype(dtype) - centre + low.astype(dtype), self.precision)
        return Dense(as_dtype(values, dtype) - centre, self.precision)

    def typical_row(self) -> Array:
        """Return the median of rows spread over X, which no outlier can ruin; or zero, if that is as typical.

        Columns that are centred already then cost NumPy no subtraction, which XLA would fuse with the product.
        """
        n_rows = self.shape[0]
        count = min(n_rows, _MEDIAN_ROWS)
        rows = self.take(np.arange(count) * (n_rows - 1) // max(count - 1, 1)).values
        rows = xp.sort(rows.astype(np.float32) if rows.dtype.itemsize < 4 else rows, axis=0)
        tail = count // 8
        if isinstance(rows, np.ndarray) and ((rows[tail] < 0) & (rows[-1 - tail] > 0)).all():
            return np.zeros_like(rows[0])
        return rows[count // 2]

    def times(self, coef: Array) -> Array:
        return matmul_transposed(coef, self.values, self.precision)

    def transposed_times(self, by_row: Array) -> Array:
        return matmul(by_row, self.values, self.precision)

    def gram(self, h: Array) -> Array:
        return weighted_gram(self.values, h, self.precision)

    def squared(self) -> "Dense":
        return replace(self, values=self.values**2)

    def to_array(self) -> Array:
        return self.values


def take_rows(array: Array, indices: Array) -> Array:
    """NumPy's `take` would first copy an array that is not in row order."""
    if isinstance(array, np.ndarray) and isinstance(indices, np.ndarray) and not array.flags.c_contiguous:
        return array[indices]
    return xp.take(array, indices, axis=0, mode="clip")


@pytree
class OnCpu(Dense):
    """A block on a CPU, where XLA's products need some care to be quick."""

    def times(self, coef: Array) -> Array:
        """Fused with the loss, a product takes up to three times as long, but for the one vector of an exact fit."""
        if coef.ndim == 2 and len(coef) > 1:  # or XLA would merge a kernel's transpose into a slower product
            coef = jax.lax.optimization_barrier(coef)
        product = self._product(matmul_transposed, coef)
        return product if coef.shape[:-1] == (1, 1) else jax.lax.optimization_barrier(product)

    def transposed_times(self, by_row: Array) -> Array:
        return self._product(matmul, by_row)

    def _product(self, product: Callable[..., Array], vectors: Array) -> Array:
        if self.precision or vectors.size > vectors.shape[-1]:
            return product(vectors, self.values, self.precision)
        return in_full_precision(product, vectors, self.values)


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

    @staticmethod
    def suits(X: np.ndarray) -> bool:
        return bool(
            (X.flags.c_contiguous or X.flags.f_contiguous)
            and X.flags.aligned
            and X.nbytes >= costs.BYTES_WORTH_BORROWING
            and X.size < 2**31 - _ALIGNMENT  # flat positions are int32
            and X.dtype == jax.dtypes.canonicalize_dtype(X.dtype)
        )

    @classmethod
    def of(cls, X: np.ndarray, device: Any, precision: Any) -> "Borrowed":
        item = X.itemsize
        flat = X.ravel(order="K").view(f"u{item}")
        skip = X.ctypes.data % _ALIGNMENT // item
        boundary = as_strided(flat, (skip + 1,), (-item,))[skip:]
        room = -(X.ctypes.data + X.nbytes) % mmap.PAGESIZE // item
        buffer = as_strided(boundary, (X.size + min(_ALIGNMENT // item, skip + room),), (item,)).view(X.dtype)
        size = X.shape[0], X.shape[1]
        return cls(jax.device_put(buffer, device), precision, np.int32(skip), size, not X.flags.c_contiguous)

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
        return Dense(jax.vmap(lambda row: self.block(row, 1).values[0])(indices), self.precision)
