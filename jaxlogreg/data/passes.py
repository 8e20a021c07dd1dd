"""A pass over rows in memory, cut into groups of members, ranges of rows for the cores, and blocks."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, xp
from jaxlogreg.data.block import Block, Choice, Term
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense, OnCpu
from jaxlogreg.members import count_members, each_member, for_each_member, take_members
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.placement import Blocking, Placement
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import map_in_threads

Span = tuple[int, int]  # the rows from the first up to the second


class Blockable(Protocol):
    """What a pass asks of its rows. `Rows` explains each."""

    @property
    def X(self) -> Matrix: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def placement(self) -> Placement: ...
    @property
    def outputs(self) -> int: ...
    @property
    def choice(self) -> Choice | None: ...
    def whole(self) -> Block: ...
    def window(self, start: Array, size: int) -> Self: ...
    def in_pieces(self) -> Iterator[Self]: ...
    def sent(self, placement: Placement, n_rows: int) -> Self: ...


def total(rows: Blockable, term: Term, args: Any, gram: int) -> Any:
    """Return the sum of `term(block, *args)`. On a device all the parts are started, and then the host waits once."""
    args = in_dtype(args, rows.placement.dtype)
    work = _work(rows, args, gram)
    if is_traced(rows, args):
        return in_xla(_add_blocks, (term, _blocking(rows, work, together=True).rows), rows, args, None)
    if rows.placement.on_host and rows.choice is not None:  # a sample is copied out first
        if count_members(rows.choice) > 1:
            return each_member(lambda rows, args: total(rows, term, args, gram), rows, args)
        return add_up([total(piece, term, args, gram) for piece in rows.in_pieces()])

    groups = _groups(rows, work)
    spans = [_spans(rows, blocking, len(groups)) for _, blocking in groups]
    members = [(rows, args) if places is None else take_members((rows, args), places) for places, _ in groups]
    jobs = [
        (*own, term, blocking, span)
        for own, (_, blocking), of_group in zip(members, groups, spans, strict=True)
        for span in of_group
    ]
    parts = iter(fetch(list(map_in_threads(_add_span, jobs, rows.placement.blocking(work).threads))))
    sums = [add_up(list(itertools.islice(parts, len(of_group)))) for of_group in spans]
    if groups[0][0] is None:
        return sums[0]

    def join(*of_groups: Array) -> Array:
        whole = [for_each_member(part, blocking.members) for part, (_, blocking) in zip(of_groups, groups, strict=True)]
        return np.concatenate(whole)[: work.members]

    return jax.tree.map(join, *sums)


def per_row(rows: Blockable, term: Term, args: Any, gram: int) -> Array:
    """Return `term(block, *args)` for all the rows. The caller has seen that it fits, so all the members go at once."""
    args = in_dtype(args, rows.placement.dtype)
    on_host = rows.placement.on_host and not is_traced(rows, args)
    if on_host and rows.choice is not None:
        return xp.concatenate([per_row(piece, term, args, gram) for piece in rows.in_pieces()], axis=-1)
    blocking = _blocking(rows, _work(rows, args, gram)._replace(once=True), together=True)
    if not on_host:
        return in_xla(_map_blocks, (term, blocking.rows), rows, args, None)

    def of_span(span: Span) -> list[Array]:
        if blocking.in_numpy:
            return [term(block, *args) for block in _blocks(rows, blocking.rows, span)]
        window, span = _lent(rows, blocking.rows, span)
        found = in_xla(_map_blocks, (term, min(blocking.rows, window.shape[0])), window, args, np.array(span, np.int32))
        return [np.asarray(found)[..., slice(*span)]]

    parts = [part for parts in map_in_threads(of_span, _spans(rows, blocking), blocking.threads) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def add_up(parts: list[Any]) -> Any:
    """Return the sum of trees of arrays."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


def _work(rows: Blockable, args: Any, gram: int) -> Work:
    """Each set of coefficients among `args` gives a number for each row."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(args)]
    outputs = sum(math.prod(shape[1:-1]) for shape in shapes if shape[-1:] == (rows.shape[1] + 1,))
    width = rows.X.width
    if rows.choice is not None:  # a gathered row is as long as the longest, and may be a member's own
        width = getattr(rows.X, "longest_row", width) * count_members(rows.choice)
    return Work(rows.shape[0], width, max(outputs, rows.outputs), count_members(rows, args), gram, rows.X.layout)


def _blocking(rows: Blockable, work: Work, together: bool = False) -> Blocking:
    blocking = rows.placement.blocking(work, together)
    size = blocking.rows if rows.choice is not None else rows.X.block_rows(blocking.rows)
    cells = work.rows * (work.width + work.members * work.outputs)
    # Blocks keep X in cache. A minibatch is small anyway, and a pass over the labels alone reads no X.
    if together and (rows.choice is not None or not work.width) and cells <= costs.MOST_CELLS_IN_ONE_BATCH_BLOCK:
        size = work.rows
    return blocking._replace(rows=min(size, -(-work.rows // blocking.threads) if blocking.in_numpy else work.rows))


def _groups(rows: Blockable, work: Work) -> list[tuple[np.ndarray | None, Blocking]]:
    """Return the members that go together, or None for all. Under XLA the last group is filled out with repeats."""
    groups, start = [], 0
    while start < work.members:
        blocking = _blocking(rows, work._replace(members=work.members - start))
        if blocking.members == work.members and not start:
            return [(None, blocking)]
        groups.append((np.minimum(np.arange(start, start + blocking.members), work.members - 1), blocking))
        start += blocking.members
    return list(groups)


def _spans(rows: Blockable, blocking: Blocking, n_groups: int = 1) -> list[Span]:
    """Return one range of whole blocks for each thread, unless there are groups enough to keep them all busy."""
    n_rows = rows.shape[0]
    if blocking.threads == 1 or n_groups >= 2 * blocking.threads:
        return [(0, n_rows)]
    length = -(-n_rows // (blocking.rows * blocking.threads)) * blocking.rows
    return [(first, min(first + length, n_rows)) for first in range(0, n_rows, length)]


def _add_span(job: tuple[Blockable, Any, Term, Blocking, Span]) -> Any:
    rows, args, term, blocking, span = job
    if blocking.in_numpy:
        sums = None
        for block in _blocks(rows, blocking.rows, span):
            found = term(block, *args)
            sums = found if sums is None else add_up([fetch(sums), found])
        return sums
    whole = not rows.placement.on_host and span == (0, rows.shape[0])
    if rows.placement.on_host:
        rows, span = _lent(rows, blocking.rows, span)
    size = min(blocking.rows, rows.shape[0])
    sums = in_xla(_add_blocks, (term, size), rows, args, None if whole else np.array(span, np.int32))
    return sums if rows.placement.accelerated else fetch(sums)  # on a CPU, so that each thread runs its own


def _blocks(rows: Blockable, size: int, span: Span) -> Iterable[Block]:
    if size >= rows.shape[0]:
        return [rows.whole()]
    return (rows.window(start, min(size, span[1] - start)).whole() for start in range(*span, size))


def _lent(rows: Blockable, least: int, span: Span) -> tuple[Blockable, Span]:
    """Return host rows that include `span`, lent to XLA, and the span among them.

    Their number is a power of two where it can be, so that a few rows more or fewer need no new program.
    Part of an X that is stored by columns is not one piece of memory, so a large one is lent whole.
    """
    n_rows, values = rows.shape[0], getattr(rows.X, "values", None)
    size = min(1 << (max(span[1] - span[0], least, n_rows // 2 + 1) - 1).bit_length(), n_rows)
    if values is not None and values.flags.f_contiguous and values.nbytes > 1 << 25:
        size = n_rows
    start = min(span[0], n_rows - size)
    window = rows.window(start, size).sent(rows.placement.moved_to(rows.placement.device), size)
    return window, (span[0] - start, span[1] - start)


def _add_blocks(term: Term, size: int, rows: Blockable, args: Any, span: Array | None) -> Any:
    """The last block overlaps the one before it, so that all have one shape. Rows seen twice weigh nothing."""
    if count_members(rows.choice) > 1:
        return each_member(lambda rows, args: _add_blocks(term, size, rows, args, span), rows, args)
    first, stop, count = _bounds(rows, size, span)
    if span is None and count == 1:
        return term(_block(rows, np.int32(0), size), *args)

    @jax.jit
    def of_block(index: Array) -> Any:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        block, at = _block(rows, start, size), start + jnp.arange(size, dtype=np.int32)
        weight = jnp.where((at >= first + index * size) & (at < stop), block.weight, 0)
        return term(replace(block, weight=weight), *args)

    zeros = jax.tree.map(lambda sum_: jnp.zeros(sum_.shape, sum_.dtype), jax.eval_shape(of_block, np.int32(0)))
    return jax.lax.fori_loop(np.int32(0), count, lambda i, total: jax.tree.map(jnp.add, total, of_block(i)), zeros)


def _map_blocks(term: Term, size: int, rows: Blockable, args: Any, span: Array | None) -> Array:
    first, _, count = _bounds(rows, size, span)
    of_block = jax.jit(lambda start: term(_block(rows, start, size), *args))

    def write(index: Array, values: Array) -> Array:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return jax.tree.map(put, values, of_block(start))

    def for_all_rows(like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*like.shape[:-1], rows.shape[0]), like.dtype)

    return jax.lax.fori_loop(
        np.int32(0), count, write, jax.tree.map(for_all_rows, jax.eval_shape(of_block, np.int32(0)))
    )


def _bounds(rows: Blockable, size: int, span: Array | None) -> tuple[Array, Array, Array]:
    """Return (first row, stop, blocks). With no span they are constants, and an accelerator need not report on each."""
    first, stop = np.array([0, rows.shape[0]], np.int32) if span is None else span
    return first, stop, -(-(stop - first) // np.int32(size))


def _block(rows: Blockable, start: Array, size: int) -> Block:
    block = rows.window(start, size).whole()
    if isinstance(block.X, Dense) and not rows.placement.accelerated:
        return replace(block, X=OnCpu(block.X.values, block.X.precision))
    return block
