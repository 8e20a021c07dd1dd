"""How each member of a sweep sees the rows that all the members share: as a fold, a resample or a target."""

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
    """The labels and weights of each member, which are computed in each block from tables that the members share.

    Only `index` and `factors` differ between members. The tables are `folds`, `counts` and `labels`.
    """

    index: Array  # (M, 1, 1): each member's fold, or its entry among the V of `counts` and `labels`
    folds: Array | None = None  # (N,): each row's fold. A member gives no weight to the rows of the fold `index`.
    counts: Array | None = None  # (V, N): `counts[index]` replaces the weights
    labels: Array | None = None  # (V, N): `labels[index]` replaces the labels
    factors: Array | None = None  # (M, classes, 1): class weights

    @classmethod
    def of(cls, index: Array = 0, factors: Array | None = None, **tables: Array) -> "Variant":
        """Return the variant for a vector of indices, and for class weights of shape (classes,) or (M, classes)."""
        factors = None if factors is None else np.atleast_2d(factors)[..., None]
        return cls(np.asarray(index, np.int32).reshape(-1, 1, 1), factors=factors, **tables)

    def pooled(self) -> "Variant":
        """Return one variant that stands for all the members.

        It has all the rows and the mean of the class weights. If the members already share one index, they keep it.
        """
        if len(self.index) == 1:
            return self
        return Variant(self.index[:1], factors=None if self.factors is None else self.factors.mean(0, keepdims=True))

    def window(self, start: Array, size: int) -> "Variant":
        """Return the variant for `size` consecutive rows, beginning at `start`."""
        return self.with_tables(lambda table: self._for_members(rows_at(table, start, size, -1)))

    def take(self, rows: Array) -> "Variant":
        """Return the variant for the rows at the given indices."""
        return self.with_tables(lambda table: table[self.index, rows] if table.ndim == 2 else table[..., rows])

    def sent(self, placement: Placement, n_rows: int) -> "Variant":
        """Return the variant with its tables on the placement's device, padded to `n_rows` as the rows there are."""

        def send(table: Array) -> Array:
            table = in_dtype(table, placement.dtype)
            if placement.on_host:
                return np.ascontiguousarray(table)
            return jax.device_put(padded_table(table, n_rows), placement.device)

        return self.with_tables(send)

    def applied(self, y: Array, weight: Array) -> tuple[Array, Array]:
        """Return each member's (labels, weights), given those of the plain rows. All have a block's layout."""
        if self.labels is not None:
            y = self._for_members(self.labels)
        if self.counts is not None:
            weight = as_dtype(self._for_members(self.counts), weight.dtype)
        if self.folds is not None:
            weight = weight * (self.folds != self.index)
        if self.factors is not None:
            y, weight = _weigh(y, weight, as_dtype(self.factors, weight.dtype))
        return y, weight

    def _for_members(self, table: Array) -> Array:
        """Return each member's entry of a (V, n) table, as (M, 1, n). A table of any other shape is left as it is."""
        return xp.take(table, self.index[..., 0], axis=0, mode="clip") if table.ndim == 2 else table

    def with_tables(self, change: Callable[[Array], Array]) -> "Variant":
        """Return the variant with `change` applied to each of its tables."""
        folds, counts, labels = jax.tree.map(change, (self.folds, self.counts, self.labels))
        return replace(self, folds=folds, counts=counts, labels=labels)


def padded_table(table: Array, n_rows: int) -> Array:
    """Return a table of a `Variant`, with zeros added along its last axis until that has `n_rows` entries."""
    missing = n_rows - table.shape[-1]
    if not missing:
        return table
    padding = [(0, 0)] * table.ndim
    padding[-1] = (0, missing)
    return np.pad(table, padding)


def weigh_classes(y: Array, weight: Array | None, factors: Array | None) -> tuple[Array, Array]:
    """Return (labels, weights) in the user's layout, with the weight of each class multiplied by its factor."""
    if factors is None:
        return y, weight
    y, weight = _weigh(rows_last(y), 1 if weight is None else weight, factors[None, :, None])
    return rows_first(y), rows_first(weight)


def _weigh(y: Array, weight: Array, factors: Array) -> tuple[Array, Array]:
    """Return (labels, weights) in a block's layout, under the (M, classes, 1) class weights `factors`.

    A proportion or a soft label stands for rows of several classes, so class weights change the label too.
    """
    if y.dtype.kind != "f":
        return y, weight * xp.take_along_axis(factors.mT, y.astype(np.int32), axis=-1)
    shares = factors * (y if y.shape[1] > 1 else xp.concatenate([1 - y, y], axis=1))
    by_row = shares.sum(1, keepdims=True)
    return shares[:, -y.shape[1] :] / nonzero(by_row), weight * by_row
