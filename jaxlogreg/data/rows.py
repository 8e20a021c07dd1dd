"""Rows that are in memory, either in NumPy or on one device."""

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

# Each row's importance gains this share of the mean, since a leverage comes from a few probes and may be far too small.
_IMPORTANCE_FLOOR = 0.5


@pytree
class Rows:
    """X with its labels, weights and offsets, placed for computing. `Data` documents the methods that it requires."""

    X: Matrix
    y: Array
    weight: Array | None
    offset: Array | None  # (N,) or (N, K)
    placement: Placement = static()
    intercept: bool = static(default=True)
    outputs: int = static(default=1)  # the number of logits for each row
    origin: Array | None = None  # (D,): has already been subtracted from the stored X
    centre: Array | None = None  # (D,): is still to be subtracted, in each block
    variant: Variant | None = None  # each member's fold, resample or target
    choice: Choice | None = None  # if given, only these rows count, and each block gathers its part of them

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
    def is_small_enough_to_copy(self) -> bool:
        """Whether a dense copy of X would take little memory."""
        return math.prod(self.X.shape) * self.dtype.itemsize <= costs.MOST_BYTES_TO_COPY

    @property
    def work(self) -> Work:
        """The size of one member's pass."""
        return Work(self.shape[0], self.X.width, self.outputs, layout=self.X.layout)

    def budget(self) -> int:
        return self.placement.budget()

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        """Return the sum of `term(block, *args)`. A small single fit calls `term` directly, on one cached block."""
        block = self._only_block
        if block is None or gram * self.shape[0] > costs.MOST_CELLS_IN_ONE_HOST_BLOCK or count_members(args) > 1:
            return passes.total(self, term, args, gram)
        if self.dtype == float:
            return term(block, *args)
        return fetch(term(block, *in_dtype(args, self.dtype)))

    def per_row(self, term: Term, *args: Any, gram: int = 0) -> Array:
        """Return `term(block, *args)`, which is (M, ..., n), for all the rows. On a device the result stays there."""
        return passes.per_row(self, term, args, gram)

    def typical_row(self) -> Array:
        """Return a (D,) centre in the bulk of the rows. Rows that have been centred return the centre that was used."""
        if self.origin is not None:
            return self.origin
        if self.centre is not None:
            return self.centre
        X = self.X
        if self.is_dense and isinstance(self.weight, np.ndarray) and 0 < np.count_nonzero(self.weight) < len(self.y):
            # Rows of no weight may hold anything, such as a code for a missing value.
            weighted = np.flatnonzero(self.weight)
            stride = len(weighted) // costs.MOST_ROWS_COPIED_FOR_A_MEDIAN + 1
            X = X.take(weighted[::stride])
        if self.placement.traced and X.shape[0] < costs.FEW_ROWS_FOR_A_MEDIAN:
            n_taken = min(X.shape[0], costs.ROWS_IN_A_CHEAP_MEDIAN)
            X = X.take(np.linspace(0, X.shape[0] - 1, n_taken, dtype=int))
        return fetch(self.compute(_typical_row, stop_gradient(X), fixed=(self.dtype,)))

    def minus(self, centre: Array | None) -> "Rows":
        """Return the rows minus `centre`, which is subtracted in each block. None gives the rows as they were given."""
        if self.origin is None:
            return replace(self, centre=centre)
        relative = -self.origin if centre is None else centre - self.origin
        return replace(self, centre=relative if relative.any() else None)

    def centred(self, centre: Array) -> "Rows":
        """Return the rows minus `centre`, for many passes. Small rows on the host are centred once, in a copy."""
        rows = self.minus(centre)
        X = self.X
        few_levels = isinstance(X, Coded) and X.shape[1] <= costs.MOST_GROWTH_OF_A_CODED_COPY * X.width
        if self.placement.on_host and self.is_small_enough_to_copy and (self.is_dense or few_levels):
            return rows.compacted()
        return rows

    def compacted(self) -> "Rows":
        """Return a dense, centred copy in host memory."""
        if self.centre is None and self.is_dense:
            return self
        centre = np.zeros(self.X.shape[1], self.dtype) if self.centre is None else as_dtype(self.centre, self.dtype)
        is_one_block = math.prod(self.X.shape) <= costs.MOST_CELLS_IN_ONE_HOST_BLOCK
        narrow = costs.NARROW_ROW_COLUMNS_IN_ONE_BLOCK if is_one_block else costs.NARROW_ROW_COLUMNS
        values = np.empty(self.X.shape, self.dtype, order="F" if self.X.shape[1] <= narrow else "C")
        size = max(costs.LEAST_ROWS_COPIED_AT_ONCE, costs.CELLS_COPIED_AT_ONCE // max(values.shape[1], 1))
        for start in range(0, len(values), size):
            block = self.X.block(start, size).centred(None, self.dtype).to_array()
            np.subtract(block, centre, out=values[start : start + size])
        origin = centre.astype(float) + (0 if self.origin is None else self.origin)
        return replace(self, X=Dense(values, self.placement.precision), origin=origin, centre=None)

    def take_columns(self, indices: np.ndarray) -> "Rows":
        """Return the rows with a copy of only the columns of X at `indices`."""
        origin = None if self.origin is None else self.origin[indices]
        centre = None if self.centre is None else self.centre[indices]
        rows = replace(self, X=self.compute(_take_columns, self.X, indices), origin=origin, centre=centre)
        return rows.compacted() if self.placement.on_host and self.is_dense else rows

    def take(self, choice: Choice) -> "Rows":
        """Return only the chosen rows. Nothing is copied until a pass reads them."""
        return replace(self, choice=choice)

    def preview(self, size: int) -> Sample:
        return self._sample(choose_evenly(self.shape[0], size))

    def draw(self, size: int, importance: Term, *args: Any) -> Sample:
        return self._sample(self.choose(size, importance, *args))

    def choose(self, size: int, importance: Term, *args: Any) -> Choice:
        """Return the choice that `draw` would make. Members take turns, since each needs a number for every row."""

        def of_one_member(rows: Rows, args: Any) -> Choice:
            by_row = rows.per_row(importance, *args)
            return fetch(rows.compute(choose_by_importance, by_row, fixed=(size, _IMPORTANCE_FLOOR)))

        return each_member(of_one_member, self, args, in_turn=True)

    def sampled(self, sample: Sample) -> "Rows":
        return self.take(sample) if isinstance(sample, Choice) else sample

    def pooled(self) -> "Rows":
        return self if self.variant is None else replace(self, variant=self.variant.pooled())

    def with_variant(self, variant: Variant) -> "Rows":
        return replace(self, variant=variant.sent(self.placement, self.X.shape[0]))

    def widened(self) -> "Rows":
        return replace(self, placement=self.placement.widest())

    def put_on_device(self, tree: T) -> T:
        return jax.device_put(tree, self.placement.device)

    def without_columns(self) -> "Rows":
        """Return the labels, weights and offsets with an X that has no columns."""
        y = self.y
        # The empty X is a slice of y. Slicing an array on a device would compile, so a NumPy array stands in for it.
        if isinstance(y, jax.Array) and not is_traced(y) and len(y.devices()) == 1:
            y = np.empty(len(y), y.dtype)
        return replace(self, X=Dense(y.reshape(len(y), -1)[:, :0]), origin=None, centre=None)

    def compute(self, function: Callable[..., Any], *args: Any, fixed: tuple[Any, ...] = ()) -> Any:
        """Return `function(*fixed, *args)`, computed where the rows are. Under XLA the `fixed` arguments are static."""
        return function(*fixed, *args) if self.placement.on_host else in_xla(function, fixed, *args)

    def constants(self, *arrays: np.ndarray) -> Any:
        """Return the arrays on the device of the rows and in their dtype, so that many calls need only one transfer."""
        arrays = in_dtype(arrays, self.dtype)
        return arrays if self.placement.on_host else jax.device_put(arrays, self.placement.device)

    def whole(self) -> Block:
        """Return all the rows as one block, with each member's labels and weights."""
        rows = self.gathered()
        dtype = self.dtype
        weight = xp.ones_like(rows.y, dtype, shape=len(rows.y)) if rows.weight is None else as_dtype(rows.weight, dtype)
        y = rows_last(rows.y)
        weight = rows_last(weight)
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
        """Return `size` consecutive rows, beginning at `start`."""
        if self.choice is not None:
            return self.take(Choice(*(rows_at(part, start, size, -1) for part in self.choice)))
        variant = self.variant and self.variant.window(start, size)
        return self._picked(self.X.block(start, size), variant, lambda array: rows_at(array, start, size))

    def gathered(self) -> "Rows":
        """Return a copy of the chosen rows, weighted by the choice's factors. All the members must share the choice."""
        if self.choice is None:
            return self
        indices = self.choice.indices[0, 0]
        factor = as_dtype(self.choice.factor[0, 0], self.dtype)
        variant = self.variant and self.variant.take(indices)
        rows = self._picked(self.X.take(indices), variant, lambda array: xp.take(array, indices, axis=0, mode="clip"))
        if variant is not None and variant.counts is not None:  # the counts replace the weights
            return replace(rows, variant=replace(variant, counts=factor * variant.counts))
        return replace(rows, weight=factor if rows.weight is None else factor * rows.weight)

    def in_pieces(self) -> Iterator["Rows"]:
        """Yield the chosen rows, copied out a part at a time."""
        n_rows = self.shape[0]
        row_bytes = self.dtype.itemsize * max(self.X.width, 1)
        size = max(1, costs.MOST_BYTES_TO_COPY // row_bytes)
        return (self.window(start, min(size, n_rows - start)).gathered() for start in range(0, n_rows, size))

    def sent(self, placement: Placement, n_rows: int, origin: np.ndarray | None = None, **layout: Any) -> "Rows":
        """Return the rows on the placement's device, padded to `n_rows` with rows of no weight.

        An X that is narrowed to a smaller dtype has `origin` subtracted first, so that it loses fewer digits. By
        default the origin is a typical row. `layout` holds further keywords for `send_matrix`.
        """
        weight = self.weight
        if weight is None and n_rows > self.shape[0]:
            weight = np.ones(self.shape[0], np.int8)
        if origin is None and is_narrowed(self.X, placement):
            origin = self.X.typical_row().astype(float)
        X = send_matrix(self.X, placement, n_rows, origin, **layout)
        y, weight, offset = jax.tree.map(lambda a: send(a, placement.device, n_rows), (self.y, weight, self.offset))
        rows = replace(self, X=X, y=y, weight=weight, offset=offset, placement=placement)
        return rows if origin is None else replace(rows, origin=origin).minus(None)

    def copied_to(self, device: Any) -> "Rows":
        """Return a copy of the rows on another device, or the same rows if they are on `device` already."""
        if device == self.placement.device:
            return self
        copy = jax.tree.map(lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, self)
        return replace(copy, placement=self.placement.moved_to(device))

    @functools.cached_property
    def on_device(self) -> "Rows":
        """The same rows as JAX arrays on their device, for many calls. A CPU copies no X that is stored by rows."""
        if not self.placement.on_host:
            return self
        placement = self.placement.moved_to(self.placement.device)
        X = self.X
        if isinstance(X, Dense):
            X = replace(X, values=np.ascontiguousarray(X.values))
        rows = replace(self, X=X, choice=None).sent(placement, X.shape[0])
        variant = self.variant and self.variant.sent(placement, X.shape[0])
        choice = None if self.choice is None else Choice(*rows.constants(*self.choice))
        return replace(rows, variant=variant, choice=choice)

    @functools.cached_property
    def on_device_without_columns(self) -> "Rows":
        """The labels, weights and offsets as JAX arrays on their device, for many calls."""
        return self.without_columns().on_device

    @functools.cached_property
    def in_float32(self) -> "Rows":
        """The same host rows with passes in float32, for sums that need few digits. Centre the rows first."""
        return replace(self, placement=replace(self.placement, dtype=np.dtype(np.float32)))

    @functools.cached_property
    def with_design(self) -> WithDesign:
        """All the rows as one block that holds its design. It is for many products with a few rows on the host."""
        return WithDesign.of(self.whole())

    @functools.cached_property
    def _only_block(self) -> Block | None:
        """All the rows as one block, if they are few, on the host, and the same for all members. Otherwise None."""
        cells = self.shape[0] * (self.X.width + costs.CELLS_FOR_A_LOGIT * self.outputs)
        if not self.placement.on_host or cells > costs.MOST_CELLS_IN_ONE_HOST_BLOCK:
            return None
        if count_members(self.variant, self.choice) > 1:
            return None
        return self.with_design if self.is_dense else self.whole()

    def _sample(self, choice: Choice) -> Sample:
        """Return the chosen rows in the form that is cheapest to read many times.

        A single fit on the host copies the rows out once. A sweep keeps only their indices, which take far less memory.
        On a device, indices that all the members share are sent there once.
        """
        if self.placement.on_host and self.variant is None:
            rows = self.take(choice).gathered()
            return rows.compacted() if self.is_dense else rows
        leave_as_it_is = self.placement.traced or in_jax(choice) or count_members(choice) > 1
        return choice if leave_as_it_is else Choice(*self.constants(*choice))

    def _picked(self, X: Matrix, variant: Variant | None, pick: Callable[[Array], Array]) -> "Rows":
        """Return some of the rows, given their `X` and `variant`. `pick` takes the same rows from any other array."""
        y, weight, offset = (None if part is None else pick(part) for part in (self.y, self.weight, self.offset))
        return Rows(X, y, weight, offset, self.placement, self.intercept, self.outputs, None, self.centre, variant)


def as_rows(data: Data) -> Rows:
    """Return `data` as `Rows`, for work that needs all the rows in memory on one device, or raise TypeError."""
    if not isinstance(data, Rows):
        raise TypeError(f"{type(data).__name__} data are not in one place")
    return data


def _typical_row(dtype: Any, X: Matrix) -> Array:
    return X.typical_row().astype(dtype)


def _take_columns(X: Matrix, indices: Array) -> Matrix:
    return X.take_columns(indices)
