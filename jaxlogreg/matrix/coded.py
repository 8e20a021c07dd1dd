"""Numbers beside categories, which stay codes: one integer a cell, in place of a row of indicators."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxlogreg.arrays import Array, in_jax, matmul, put, pytree, static, weighted_gram, xp
from jaxlogreg.matrix.base import gather, places_among, rows_at, scatter_sum
from jaxlogreg.matrix.dense import Dense, take_rows


@pytree
class Coded:
    """The place D, after the last column, takes what is in no column: a reference level, or one left out."""

    numbers: Dense  # (N, d)
    number_columns: Array  # (d,): the column of X that each one is
    codes: Array  # (N, C): the column of X that holds a 1
    n_columns: int = static()

    layout: ClassVar[str] = "coded"

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.n_columns

    @property
    def width(self) -> int:
        return self.numbers.width + int(self.codes.shape[1])

    def block_rows(self, wanted: int) -> int:
        return max(wanted, 2 * self.n_columns)  # each block adds into a (D,) sum

    def block(self, start: Array, size: int) -> "Coded":
        return replace(self, numbers=self.numbers.block(start, size), codes=rows_at(self.codes, start, size))

    def take(self, indices: Array) -> "Coded":
        return replace(self, numbers=self.numbers.take(indices), codes=take_rows(self.codes, indices))

    def take_columns(self, indices: Array) -> "Coded":
        places = places_among(indices, self.n_columns + 1)
        return Coded(self.numbers, gather(places, self.number_columns), gather(places, self.codes), len(indices))

    def centred(self, centre: Array | None, dtype: Any) -> "Coded":
        of_numbers = None if centre is None else gather(_with_a_zero(centre), self.number_columns)
        return replace(self, numbers=self.numbers.centred(of_numbers, dtype))

    def typical_row(self) -> Array:
        numbers = self.numbers.typical_row()
        return put(np.zeros(self.n_columns + 1, numbers.dtype), self.number_columns, numbers)[:-1]

    def times(self, coef: Array) -> Array:
        coef = _with_a_zero(coef)
        return sum(
            (gather(coef, codes) for codes in self.codes.T), self.numbers.times(gather(coef, self.number_columns))
        )

    def transposed_times(self, by_row: Array) -> Array:
        size = self.n_columns + 1
        of_numbers = scatter_sum(self.numbers.transposed_times(by_row), self.number_columns, size)
        return sum((scatter_sum(by_row, codes, size) for codes in self.codes.T), of_numbers)[..., :-1]

    def gram(self, h: Array) -> Array:
        return weighted_gram(self.to_array(), h, self.numbers.precision)

    def squared(self) -> "Coded":
        return replace(self, numbers=self.numbers.squared())

    def to_array(self) -> Array:
        numbers, columns = self.numbers.values, np.arange(self.n_columns, dtype=np.int32)
        if in_jax(self):  # where comparing is faster than scattering
            array = sum((codes[:, None] == columns).astype(numbers.dtype) for codes in self.codes.T)
            return array + matmul(numbers, (self.number_columns[:, None] == columns).astype(numbers.dtype))
        by_column = np.zeros((self.n_columns + 1, len(numbers)), numbers.dtype)
        by_column.reshape(-1)[self.codes.T * np.intp(len(numbers)) + np.arange(len(numbers))] = 1
        by_column[self.number_columns] = numbers.T
        return by_column[:-1].T


def _with_a_zero(by_column: Array) -> Array:
    return xp.concatenate([by_column, xp.zeros_like(by_column[..., :1])], axis=-1)
