"""What a member of a batch sees of the rows that it shares: a fold, a resample or a target."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxlogreg.arrays import Array, as_dtype, in_dtype, matmul, pytree, xp
from jaxlogreg.placement import Placement


@pytree
class Variant:
    """Only `index` and `factors` differ between members. Their weights are worked out in each block."""

    index: Array
    folds: Array | None = None  # (N,): the rows of the fold `index` are left out
    counts: Array | None = None  # (V, N): row `index` replaces the weights,
    labels: Array | None = None  # (V, N): and the labels
    factors: Array | None = None  # (K,): class weights

    def picked(self, pick: Callable[[Array], Array]) -> "Variant":
        """For some of the rows, which `pick` takes along a last axis. Of a table, only the member's row is kept."""
        folds, counts, labels = (
            None if part is None else pick(part) for part in (self.folds, self.counts, self.labels)
        )
        counts, labels = (
            part if part is None or part.ndim == 1 else xp.take(part, self.index, axis=0, mode="clip")
            for part in (counts, labels)
        )
        return replace(self, folds=folds, counts=counts, labels=labels)

    def sent(self, placement: Placement, n_rows: int) -> "Variant":
        """To lie beside rows that have been made up to `n_rows` with rows of no weight."""

        def send(part: Array) -> Array:
            return jax.device_put(
                np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, n_rows - part.shape[-1])]), placement.device
            )

        parts = in_dtype((self.folds, self.counts, self.labels), placement.dtype)
        folds, counts, labels = parts if placement.on_host else jax.tree.map(send, parts)
        return replace(self, folds=folds, counts=counts, labels=labels)

    def applied(self, y: Array, weight: Array) -> tuple[Array, Array]:
        own = self.picked(lambda part: part)
        y = y if own.labels is None else own.labels
        weight = weight if own.counts is None else as_dtype(own.counts, weight.dtype)
        weight = weight if own.folds is None else weight * (own.folds != own.index)
        return weigh_classes(y, weight, None if own.factors is None else as_dtype(own.factors, weight.dtype))


def weigh_classes(y: Array, weight: Array | None, factors: Array | None) -> tuple[Array, Array]:
    """(y, weight) with each class's rows multiplied by its factor. That changes a proportion or a soft label, too."""
    if factors is None:
        return y, weight
    if y.ndim == 2:
        by_row = matmul(y, factors)
        y = y * factors / xp.where(by_row > 0, by_row, 1)[:, None]
    elif y.dtype.kind == "f":
        by_row = (1 - y) * factors[0] + y * factors[1]
        y = y * factors[1] / xp.where(by_row > 0, by_row, 1)
    else:
        by_row = xp.take(factors, y, axis=0, mode="clip")
    return y, by_row if weight is None else weight * by_row
