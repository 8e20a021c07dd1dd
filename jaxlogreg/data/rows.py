"""Rows on one device, added up block by block."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, is_traced, lone_vectors_are_slow, on_host, pytree, static, xp
from jaxlogreg.data.block import Block, Term
from jaxlogreg.data.sampling import Choice, choose_by_importance, choose_evenly
from jaxlogreg.matrix.base import Matrix, rows_at
from jaxlogreg.matrix.dense import Dense, Paired
from jaxlogreg.threads import cpu_cores, map_in_threads

_CPU_BLOCK_BYTES = 1 << 18  # stays in cache between the two products of a pass
_ACCELERATOR_BLOCK_BYTES = 1 << 27
_CELLS_FOR_A_THREAD = 1 << 21  # fewer are done before a thread has started


@pytree
class Rows:
    X: Matrix
    y: Array
    weight: Array | None = None
    offset: Array | None = None  # (N,) or (N, K)
    centre: Array | None = None
    dtype: Any = static(default=np.dtype(np.float32))
    intercept: bool = static(default=True)
    outputs: int = static(default=1)  # log odds computed for each row: classes times the members of a batch

    in_memory = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    @property
    def is_dense(self) -> bool:
        return self.X.is_dense

    def whole(self) -> Block:
        """All the rows as one block."""
        weight = jnp.ones(self.shape[0], self.dtype) if self.weight is None else self.weight.astype(self.dtype)
        offset = 0 if self.offset is None else self.offset.astype(self.dtype).T
        centre = None if self.centre is None else self.centre.astype(self.dtype)
        return Block(self.X.centred(centre, self.dtype), self.y, weight, offset, int(self.intercept))

    def take(self, choice: Choice) -> "Rows":
        rows = self._select(
            self.X.take(choice.indices), lambda a: xp.take(on_host(a), choice.indices, axis=0, mode="clip")
        )
        weight = choice.factor if rows.weight is None else choice.factor * rows.weight
        rows = replace(rows, weight=weight.astype(self.dtype))
        return rows if is_traced(rows) else jax.device_put(rows)

    def total(self, term: Term, *args: Any, least_rows: int = 0) -> Any:
        parts = self._in_parts(_add_blocks, term, args, least_rows)
        return parts[0] if is_traced(parts) else add_on_host(parts)

    def per_row(self, term: Term, *args: Any) -> Array:
        """`term(block, *args)`, of shape (..., n), for all rows."""
        parts = [on_host(part) for part in self._in_parts(_map_blocks, term, args, 0)]
        return xp.concatenate(parts, axis=-1)[..., : self.shape[0]]

    def typical_row(self) -> Array:
        return self.X.typical_row().astype(self.dtype)

    def centred(self, centre: Array) -> "Rows":
        return replace(self, centre=centre)

    def preview(self, size: int) -> "Rows":
        return self.take(choose_evenly(self.shape[0], size))

    def draw(self, size: int, importance: Term, *args: Any) -> "Rows":
        return self.take(choose_by_importance(self.per_row(importance, *args), size))

    def block(self, index: Array, size: int) -> Block:
        """The last block overlaps the one before it, so that all have one shape. Rows seen twice weigh nothing."""
        start = jnp.minimum(index * size, self.shape[0] - size)
        block = self._select(self.X.block(start, size), lambda a: rows_at(a, start, size)).whole()
        if self.outputs == 1 and isinstance(block.X, Dense) and lone_vectors_are_slow():
            block = replace(block, X=Paired(block.X.values, block.X.precision))
        return replace(block, weight=jnp.where(start + jnp.arange(size) >= index * size, block.weight, 0))

    def _select(self, X: Matrix, pick: Callable[[Array], Array]) -> "Rows":
        y, weight, offset = jax.tree.map(pick, (self.y, self.weight, self.offset))
        return replace(self, X=X, y=y, weight=weight, offset=offset)

    def _block_rows(self, least_rows: int) -> int:
        n_rows, n_columns = self.shape
        if jax.default_backend() != "cpu":
            wanted = max(256, _ACCELERATOR_BLOCK_BYTES // (self.dtype.itemsize * (n_columns + 4 * self.outputs)))
        elif self.outputs == 1:
            wanted = (
                min(max(_CPU_BLOCK_BYTES // (self.dtype.itemsize * max(n_columns, 1)), least_rows, 16), 2048) // 16 * 16
            )
        else:  # a matrix product, which wants more rows than fit in cache
            wanted = 1024 if self.outputs <= 256 or n_columns > 32 else 256
        return min(n_rows, self.X.block_rows(wanted))

    def _in_parts(self, run: Any, term: Term, args: Any, least_rows: int) -> list[Any]:
        """`run` over consecutive ranges of blocks: on a CPU, one range for each core."""
        size = self._block_rows(least_rows)
        n_blocks = -(-self.shape[0] // size)
        args = in_dtype(args, self.dtype)
        threaded = jax.default_backend() == "cpu" and not is_traced(self, args)
        n_parts = (
            min(cpu_cores(), n_blocks, 1 + self.shape[0] * self.shape[1] // _CELLS_FOR_A_THREAD) if threaded else 1
        )
        count = -(-n_blocks // n_parts)
        if n_parts == 1:
            return [run(term, size, count, self, args, 0)]
        firsts = range(0, n_blocks, count)
        return map_in_threads(
            lambda first: jax.block_until_ready(run(term, size, count, self, args, first)), firsts, n_parts
        )


def in_dtype(args: Any, dtype: Any) -> Any:
    def convert(leaf: Array) -> Array:
        return leaf.astype(dtype) if leaf.dtype != dtype and leaf.dtype.kind == "f" else leaf

    with np.errstate(over="ignore"):  # a wild trial step becomes infinite, and is rejected
        return jax.tree.map(convert, args)


def add_on_host(parts: list[Any]) -> Any:
    with np.errstate(invalid="ignore"):
        return jax.tree.map(lambda *leaves: sum(np.asarray(leaf, np.float64) for leaf in leaves), *parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _add_blocks(term: Term, size: int, count: int, rows: Rows, args: Any, first: Array) -> Any:
    if size == rows.shape[0]:
        return term(rows.block(0, size), *args)
    of_block = jax.jit(lambda i: term(rows.block(first + i, size), *args))
    zeros = jax.tree.map(lambda sum_: jnp.zeros(sum_.shape, sum_.dtype), jax.eval_shape(of_block, 0))
    return jax.lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, of_block(i)), zeros)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_blocks(term: Term, size: int, count: int, rows: Rows, args: Any, first: Array) -> Array:
    def of_block(index: Array) -> Array:
        values = term(rows.block(index, size), *args)
        overlap = jnp.clip((index + 1) * size - rows.shape[0], 0, size)
        return jax.lax.dynamic_slice_in_dim(jnp.concatenate([values, values], -1), overlap, size, axis=-1)

    values = jnp.moveaxis(jax.lax.map(of_block, first + jnp.arange(count)), 0, -2)
    return values.reshape(*values.shape[:-2], -1)
