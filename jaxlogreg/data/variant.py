"""What each member of a batch sees of the rows that they share: a fold, a resample or a target."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, as_dtype, in_dtype, nonzero, pytree, xp
from jaxlogreg.data.block import rows_first, rows_last
from jaxlogreg.matrix.base import rows_at
from jaxlogreg.runtime.placement import Placement


@pytree
class Variant:
    """Only `index` and `factors` differ between members. Their weights and labels are worked out in each block."""

    index: Array  # (M, 1, 1)
    folds: Array | None = None  # (N,): the rows of the fold `index` are left out
    counts: Array | None = None  # (V, N): row `index` replaces the weights,
    labels: Array | None = None  # (V, N): and the labels
    factors: Array | None = None  # (M, classes, 1): class weights

    @classmethod
    def of(cls, index: Array = 0, factors: Array | None = None, **tables: Array) -> "Variant":
        """Return the variant for a vector of indices, and for class weights of shape (classes,) or (M, classes)."""
        factors = None if factors is None else np.atleast_2d(factors)[..., None]
        return cls(np.asarray(index, np.int32).reshape(-1, 1, 1), factors=factors, **tables)

    def pooled(self) -> "Variant":
        """Return the variant that stands for all the members: all the rows, unless they have only one variant."""
        if len(self.index) == 1:
            return self
        return Variant(self.index[:1], factors=None if self.factors is None else self.factors.mean(0, keepdims=True))

    def window(self, start: Array, size: int) -> "Variant":
        """Return it for `size` consecutive rows."""
        return self.with_tables(lambda table: self._own_rows(rows_at(table, start, size, -1)))

    def take(self, rows: Array) -> "Variant":
        """Return it for the rows at some indices."""
        return self.with_tables(lambda table: table[self.index, rows] if table.ndim == 2 else table[..., rows])

    def sent(self, placement: Placement, n_rows: int) -> "Variant":
        """Return it beside placed rows, which have been made up to `n_rows` with rows of no weight."""

        def send(table: Array) -> Array:
            table = in_dtype(table, placement.dtype)
            padding = [(0, 0)] * (table.ndim - 1) + [(0, n_rows - table.shape[-1])]
            if placement.on_host:
                return np.ascontiguousarray(table)
            return jax.device_put(np.pad(table, padding) if padding[-1][1] else table, placement.device)

        return self.with_tables(send)

    def applied(self, y: Array, weight: Array) -> tuple[Array, Array]:
        """Return each member's labels and weights, from those of the rows, all as a block holds them."""
        y = y if self.labels is None else self._own_rows(self.labels)
        weight = weight if self.counts is None else as_dtype(self._own_rows(self.counts), weight.dtype)
        weight = weight if self.folds is None else weight * (self.folds != self.index)
        return (y, weight) if self.factors is None else _weigh(y, weight, as_dtype(self.factors, weight.dtype))

    def _own_rows(self, table: Array) -> Array:
        return xp.take(table, self.index[..., 0], axis=0, mode="clip") if table.ndim == 2 else table

    def with_tables(self, change: Callable[[Array], Array]) -> "Variant":
        """Return it with each of its tables changed."""
        folds, counts, labels = jax.tree.map(change, (self.folds, self.counts, self.labels))
        return replace(self, folds=folds, counts=counts, labels=labels)


def weigh_classes(y: Array, weight: Array | None, factors: Array | None) -> tuple[Array, Array]:
    """Return labels and weights as users hold them, with each class's rows multiplied by its factor."""
    if factors is None:
        return y, weight
    y, weight = _weigh(rows_last(y), 1 if weight is None else weight, factors[None, :, None])
    return rows_first(y), rows_first(weight)


def _weigh(y: Array, weight: Array, factors: Array) -> tuple[Array, Array]:
    """A proportion or a soft label stands for rows of several classes, so their weights change the label too."""
    if y.dtype.kind != "f":
        return y, weight * xp.take_along_axis(factors.mT, y.astype(np.int32), axis=-1)
    shares = factors * (y if y.shape[1] > 1 else xp.concatenate([1 - y, y], axis=1))
    by_row = shares.sum(1, keepdims=True)
    return shares[:, -y.shape[1] :] / nonzero(by_row), weight * by_row
