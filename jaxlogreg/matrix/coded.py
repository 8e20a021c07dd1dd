"""Numbers beside categories, which stay codes: one integer a cell, in place of a row of indicators."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, matmul, on_host, put, pytree, static, xp
from jaxlogreg.matrix.base import rows_at
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.matrix.indexing import gather, scatter_sum


@pytree
class Coded:
    numbers: Dense  # (N, d)
    number_columns: Array  # (d,): the column of X that each one is
    codes: Array  # (N, C): the column of X that holds a 1, or D for a reference level
    n_columns: int = static()

    is_dense = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.n_columns

    def block_rows(self, wanted: int) -> int:
        return max(1024, 2 * self.n_columns)  # each block adds into a (D,) sum

    def block(self, start: Array, size: int) -> "Coded":
        return replace(self, numbers=self.numbers.block(start, size), codes=rows_at(self.codes, start, size))

    def take(self, indices: Array) -> "Coded":
        codes = xp.take(on_host(self.codes), indices, axis=0, mode="clip")
        return replace(self, numbers=self.numbers.take(indices), codes=codes)

    def centred(self, centre: Array | None, dtype: Any) -> "Coded":
        return replace(
            self, numbers=self.numbers.centred(None if centre is None else centre[self.number_columns], dtype)
        )

    def typical_row(self) -> Array:
        numbers = self.numbers.typical_row()
        return put(np.zeros(self.n_columns, numbers.dtype), on_host(self.number_columns), numbers)

    def times(self, coef: Array) -> Array:
        with_reference = jnp.concatenate([coef, jnp.zeros_like(coef[..., :1])], axis=-1)
        levels = sum(gather(with_reference, column) for column in self.codes.T)
        return self.numbers.times(coef[..., self.number_columns]) + levels

    def transposed_times(self, by_row: Array) -> Array:
        by_cell = jnp.broadcast_to(by_row[..., None], (*by_row.shape, self.codes.shape[1]))
        levels = scatter_sum(by_cell, self.codes, self.n_columns + 1)[..., :-1]
        return levels.at[..., self.number_columns].set(self.numbers.transposed_times(by_row))

    def squared(self) -> "Coded":
        return replace(self, numbers=self.numbers.squared())

    def to_array(self) -> Array:
        numbers, columns = self.numbers.values, jnp.arange(self.n_columns, dtype=np.int32)
        # Comparing is faster than scattering.
        array = sum((codes[:, None] == columns).astype(numbers.dtype) for codes in self.codes.T)
        return array + matmul(numbers, (self.number_columns[:, None] == columns).astype(numbers.dtype))
