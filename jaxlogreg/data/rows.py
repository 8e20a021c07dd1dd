"""Rows in memory: in NumPy, or on one device."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlogreg.arrays import Array, as_dtype, in_dtype, in_jax, is_traced, pytree, static, stop_gradient, xp
from jaxlogreg.data import passes
from jaxlogreg.data.block import (
    Block,
    Choice,
    Data,
    Sample,
    Term,
    WithDesign,
    choose_by_importance,
    choose_evenly,
    rows_last,
)
from jaxlogreg.data.variant import Variant
from jaxlogreg.matrix.base import Matrix, rows_at
from jaxlogreg.matrix.coded import Coded
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.matrix.sending import is_narrowed, send, send_matrix
from jaxlogreg.members import count_members, each_member
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch, in_xla

T = TypeVar("T")
_SORTED_OF_FEW = 15  # rows, whose median is taken in that case
_IMPORTANCE_FLOOR = 0.5  # of the mean: a leverage is estimated from a few probes, and may be far too small


@pytree
class Rows:
    X: Matrix
    y: Array
    weight: Array | None
    offset: Array | None  # (N,) or (N, K)
    placement: Placement = static()
    intercept: bool = static(default=True)
    outputs: int = static(default=1)  # log odds for each row
    origin: Array | None = None  # has been subtracted from X,
    centre: Array | None = None  # and this is, in each block
    variant: Variant | None = None
    choice: Choice | None = None  # the only rows that count; they are gathered in each block

    in_memory = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape if self.choice is None else (self.choice.indices.shape[-1], self.X.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return self.placement.dtype

    @property
    def is_dense(self) -> bool:
        return self.X.layout == "dense"

    @property
    def work(self) -> Work:
        """The size of one member's pass."""
        return Work(self.shape[0], self.X.width, self.outputs, layout=self.X.layout)

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        block = self._only_block
        if block is None or gram * self.shape[0] > costs.MOST_CELLS_IN_ONE_HOST_BLOCK or count_members(args) > 1:
            return passes.total(self, term, args, gram)
        return term(block, *args) if self.dtype == float else fetch(term(block, *in_dtype(args, self.dtype)))

    def per_row(self, term: Term, *args: Any, gram: int = 0) -> Array:
        """Return `term(block, *args)`, which is (M, ..., n), for all the rows. On a device it stays there."""
        return passes.per_row(self, term, args, gram)

    def typical_row(self) -> Array:
        if self.origin is not None or self.centre is not None:  # they have been centred on one
            return self.centre if self.origin is None else self.origin
        X = self.X
        if self.is_dense and isinstance(self.weight, np.ndarray) and 0 < np.count_nonzero(self.weight) < len(self.y):
            weighted = np.flatnonzero(self.weight)  # the others may hold anything, such as a code for a gap
            X = X.take(weighted[:: len(weighted) // 64 + 1])
        if self.placement.traced and X.shape[0] < costs.FEW_ROWS_FOR_A_MEDIAN:
            X = X.take(np.linspace(0, X.shape[0] - 1, min(X.shape[0], _SORTED_OF_FEW), dtype=int))
        return fetch(self.compute(_typical_row, stop_gradient(X), fixed=(self.dtype,)))

    def about(self, centre: Array | None) -> "Rows":
        """Return the same rows, less `centre`, which is subtracted in each block."""
        if self.origin is None:
            return replace(self, centre=centre)
        relative = -self.origin if centre is None else centre - self.origin
        return replace(self, centre=relative if relative.any() else None)

    def centred(self, centre: Array) -> "Rows":
        rows, X = self.about(centre), self.X
        few_levels = isinstance(X, Coded) and X.shape[1] <= 2 * X.width
        small = X.shape[0] * X.shape[1] * self.dtype.itemsize <= costs.MOST_BYTES_TO_COPY
        return rows.compacted() if self.placement.on_host and small and (self.is_dense or few_levels) else rows

    def compacted(self) -> "Rows":
        """Return a dense, centred copy in host memory."""
        if self.centre is None and self.is_dense:
            return self
        centre = np.zeros(self.X.shape[1], self.dtype) if self.centre is None else as_dtype(self.centre, self.dtype)
        by_columns = self.X.shape[1] <= costs.NARROW_ROW_COLUMNS * (
            4 if math.prod(self.X.shape) <= costs.MOST_CELLS_IN_ONE_HOST_BLOCK else 1
        )
        values = np.empty(self.X.shape, self.dtype, order="F" if by_columns else "C")
        size = max(64, (1 << 15) // max(values.shape[1], 1))
        for start in range(0, len(values), size):
            block = self.X.block(start, size).centred(None, self.dtype).to_array()
            np.subtract(block, centre, out=values[start : start + size])
        origin = centre.astype(float) + (0 if self.origin is None else self.origin)
        return replace(self, X=Dense(values, self.placement.precision), origin=origin, centre=None)

    def take_columns(self, indices: np.ndarray) -> "Rows":
        origin, centre = (None if part is None else part[indices] for part in (self.origin, self.centre))
        rows = replace(self, X=self.compute(_take_columns, self.X, indices), origin=origin, centre=centre)
        return rows.compacted() if self.placement.on_host and self.is_dense else rows

    def take(self, choice: Choice) -> "Rows":
        return replace(self, choice=choice)

    def preview(self, size: int) -> Sample:
        return self._sample(choose_evenly(self.shape[0], size))

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        return self._sample(self.choose(size, importance, *args))

    def choose(self, size: int, importance: Term, *args: Any) -> Choice:
        """Return the indices that `draw` would take. A number for each row is much to hold, so members take turns."""

        def choose(rows: Rows, args: Any) -> Choice:
            by_row = rows.per_row(importance, *args)
            return fetch(rows.compute(choose_by_importance, by_row, fixed=(size, _IMPORTANCE_FLOOR)))

        return each_member(choose, self, args, in_turn=True)

    def sampled(self, sample: Sample) -> "Rows":
        return self.take(sample) if isinstance(sample, Choice) else sample

    def pooled(self) -> "Rows":
        return self if self.variant is None else replace(self, variant=self.variant.pooled())

    def with_variant(self, variant: Variant) -> "Rows":
        return replace(self, variant=variant.sent(self.placement, self.X.shape[0]))

    def widened(self) -> "Rows":
        return replace(self, placement=self.placement.widest())

    def beside(self, tree: T) -> T:
        return jax.device_put(tree, self.placement.device)

    def without_columns(self) -> "Rows":
        """Return the labels, weights and offsets beside an X of no columns."""
        y = self.y
        if isinstance(y, jax.Array) and not is_traced(y) and len(y.devices()) == 1:  # where cutting it would compile
            y = np.empty(len(y), y.dtype)
        return replace(self, X=Dense(y.reshape(len(y), -1)[:, :0]), origin=None, centre=None)

    def compute(self, function: Callable[..., Any], *args: Any, fixed: tuple[Any, ...] = ()) -> Any:
        """Return `function(*fixed, *args)`, worked out where the rows are."""
        return function(*fixed, *args) if self.placement.on_host else in_xla(function, fixed, *args)

    def constants(self, *arrays: np.ndarray) -> Any:
        """Return the arrays where the rows are, in their dtype, to be used many times."""
        arrays = in_dtype(arrays, self.dtype)
        return arrays if self.placement.on_host else jax.device_put(arrays, self.placement.device)

    def whole(self) -> Block:
        """Return all the rows as one block."""
        rows, dtype = self.gathered(), self.dtype
        weight = xp.ones_like(rows.y, dtype, shape=len(rows.y)) if rows.weight is None else as_dtype(rows.weight, dtype)
        y, weight = rows_last(rows.y), rows_last(weight)
        if rows.variant is not None:
            y, weight = rows.variant.applied(y, weight)
        offset = None if rows.offset is None else rows_last(as_dtype(rows.offset, dtype))
        centre = None if self.centre is None else as_dtype(self.centre, dtype)
        return Block(rows.X.centred(centre, dtype), y, weight, offset, int(self.intercept))

    def labels(self) -> tuple[Array, Array]:
        """Return (y, weight), as a block of all the rows would hold them."""
        block = replace(self.without_columns(), offset=None).whole()
        return block.y, block.weight

    def window(self, start: Array, size: int) -> "Rows":
        """Return `size` consecutive rows."""
        if self.choice is not None:
            return self.take(Choice(*(rows_at(part, start, size, -1) for part in self.choice)))
        variant = self.variant and self.variant.window(start, size)
        return self._picked(self.X.block(start, size), variant, lambda array: rows_at(array, start, size))

    def gathered(self) -> "Rows":
        """Return a copy of the chosen rows, which all the members share."""
        if self.choice is None:
            return self
        indices, factor = self.choice.indices[0, 0], as_dtype(self.choice.factor[0, 0], self.dtype)
        variant = self.variant and self.variant.take(indices)
        rows = self._picked(self.X.take(indices), variant, lambda array: xp.take(array, indices, axis=0, mode="clip"))
        if variant is not None and variant.counts is not None:
            return replace(rows, variant=replace(variant, counts=factor * variant.counts))
        return replace(rows, weight=factor if rows.weight is None else factor * rows.weight)

    def in_pieces(self) -> Iterator["Rows"]:
        """Yield the chosen rows, copied out a part at a time."""
        n_rows, size = self.shape[0], max(1, costs.MOST_BYTES_TO_COPY // (self.dtype.itemsize * max(self.X.width, 1)))
        return (self.window(start, min(size, n_rows - start)).gathered() for start in range(0, n_rows, size))

    def sent(self, placement: Placement, n_rows: int, origin: np.ndarray | None = None, **layout: Any) -> "Rows":
        """Return the rows on a device, made up to `n_rows` with rows of no weight. `layout` is for `send_matrix`."""
        weight = self.weight
        if weight is None and n_rows > self.shape[0]:
            weight = np.ones(self.shape[0], np.int8)
        if origin is None and is_narrowed(self.X, placement):
            origin = self.X.typical_row().astype(float)
        X = send_matrix(self.X, placement, n_rows, origin, **layout)
        y, weight, offset = jax.tree.map(lambda a: send(a, placement.device, n_rows), (self.y, weight, self.offset))
        rows = replace(self, X=X, y=y, weight=weight, offset=offset, placement=placement)
        return rows if origin is None else replace(rows, origin=origin).about(None)

    def copied_to(self, device: Any) -> "Rows":
        if device == self.placement.device:
            return self
        copy = jax.tree.map(lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, self)
        return replace(copy, placement=self.placement.moved_to(device))

    @functools.cached_property
    def lent(self) -> "Rows":
        """The same rows on their device, for many calls. A CPU reads X where it is, if it is stored by rows."""
        if not self.placement.on_host:
            return self
        X, placement = self.X, self.placement.moved_to(self.placement.device)
        X = replace(X, values=np.ascontiguousarray(X.values)) if isinstance(X, Dense) else X
        rows = replace(self, X=X, choice=None).sent(placement, X.shape[0])
        variant = self.variant and self.variant.sent(placement, X.shape[0])
        return replace(rows, variant=variant, choice=self.choice and Choice(*rows.constants(*self.choice)))

    @functools.cached_property
    def lent_without_columns(self) -> "Rows":
        return self.without_columns().lent

    @functools.cached_property
    def in_float32(self) -> "Rows":
        """The same host rows, for a pass that needs few digits. They should have been centred."""
        return replace(self, placement=replace(self.placement, dtype=np.dtype(np.float32)))

    @functools.cached_property
    def with_design(self) -> WithDesign:
        """All of a few host rows as one block, for many products."""
        return WithDesign.of(self.whole())

    @functools.cached_property
    def _only_block(self) -> Block | None:
        few = self.shape[0] * (self.X.width + 16 * self.outputs) <= costs.MOST_CELLS_IN_ONE_HOST_BLOCK
        alone = self.placement.on_host and few and count_members(self.variant, self.choice) == 1
        if not alone:
            return None
        return self.with_design if self.is_dense else self.whole()

    def _sample(self, choice: Choice) -> Sample:
        """A single fit on the host reads its sample many times, and so copies it out once. To a device it goes once.

        A batch keeps only the indices, which cost far less memory.
        """
        if self.placement.on_host and self.variant is None:
            rows = self.take(choice).gathered()
            return rows.compacted() if self.is_dense else rows
        stays = self.placement.traced or in_jax(choice) or count_members(choice) > 1
        return choice if stays else Choice(*self.constants(*choice))

    def _picked(self, X: Matrix, variant: Variant | None, pick: Callable[[Array], Array]) -> "Rows":
        y, weight, offset = (None if part is None else pick(part) for part in (self.y, self.weight, self.offset))
        return Rows(X, y, weight, offset, self.placement, self.intercept, self.outputs, None, self.centre, variant)


def as_rows(data: Data) -> Rows:
    """Return `data`, for work that can be asked only of rows in one place."""
    if not isinstance(data, Rows):
        raise TypeError(f"{type(data).__name__} data are not in one place")
    return data


def _typical_row(dtype: Any, X: Matrix) -> Array:
    return X.typical_row().astype(dtype)


def _take_columns(X: Matrix, indices: Array) -> Matrix:
    return X.take_columns(indices)
