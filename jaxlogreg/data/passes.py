"""A pass over rows in memory: cut into groups of members, ranges of rows for the cores, and blocks."""

import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, xp
from jaxlogreg.batched import Batched, among, by_member, count_present, each_member, is_batched, narrowed
from jaxlogreg.data.block import Block, Term
from jaxlogreg.matrix.dense import Dense, Paired
from jaxlogreg.placement import Blocking, Work
from jaxlogreg.programs import fetch, in_xla
from jaxlogreg.threads import map_in_threads

if TYPE_CHECKING:
    from jaxlogreg.data.rows import Rows

LONE_CELLS = 1 << 19  # see `Rows.lone_block`
Span = tuple[int, int]  # rows from the first up to the second


def total(rows: "Rows", term: Term, args: Any, gram: int) -> Any:
    """See `Data.total`. On a device all the parts are started, and then the host waits once."""
    if (block := rows.lone_block) and gram * len(block.y) <= LONE_CELLS and Batched not in map(type, args):
        return term(block, *args) if rows.dtype == float else fetch(term(block, *in_dtype(args, rows.dtype)))
    args = in_dtype(args, rows.dtype)
    if rows.placement.on_host and rows.choice is not None:
        return _of_chosen(rows, term, args, gram)
    batched = is_batched(args, rows.variant, rows.choice)
    work = _work(rows, args, gram, count_present() if batched else 1)
    if batched:
        return _of_members(rows, term, args, work)
    blocking = _blocking(rows, work)
    spans = _spans(rows, args, blocking)
    parts = map_in_threads(lambda span: _add_span(rows, term, args, blocking, span), spans, len(spans))
    return parts[0] if is_traced(parts) else add_up(fetch(parts))


def _of_members(rows: "Rows", term: Term, args: Any, work: Work) -> Any:
    groups = _groups(rows, work)

    def add(job: tuple[tuple[np.ndarray, Blocking], Span]) -> Any:
        (places, blocking), span = job
        with among(places if blocking.in_numpy else np.resize(places, blocking.members)):
            own, own_args = narrowed((rows, args))
            return jax.tree.map(by_member, _add_span(own, term, own_args, blocking, span))

    spans = [_spans(rows, args, blocking, len(groups)) for _, blocking in groups]
    jobs = [(group, span) for group, of_group in zip(groups, spans, strict=True) for span in of_group]
    parts = iter(fetch(map_in_threads(add, jobs, rows.placement.blocking(work).threads)))
    sums = [add_up(list(itertools.islice(parts, len(of_group)))) for of_group in spans]
    return jax.tree.map(lambda *leaves: Batched(np.concatenate(leaves)[: work.members]), *sums)


def per_row(rows: "Rows", term: Term, args: Any, gram: int) -> Array:
    """See `Rows.per_row`. The caller has seen to it that the result fits, so all the members go at once."""
    args = in_dtype(args, rows.dtype)
    if rows.placement.on_host and rows.choice is not None:
        return xp.concatenate([per_row(piece, term, args, gram) for piece in rows.in_pieces()], axis=-1)
    members = count_present() if is_batched(args, rows.variant, rows.choice) else 1
    blocking = _blocking(rows, _work(rows, args, gram, members))
    if not rows.placement.on_host:
        return in_xla(_map_blocks, (term, blocking.rows), rows, args, None)

    def of_span(span: Span) -> list[Array]:
        if blocking.in_numpy:
            return [term(block, *args) for block in _blocks(rows, blocking.rows, span)]
        window, (first, stop) = _window(rows, blocking.rows, span)
        found = in_xla(
            _map_blocks, (term, min(blocking.rows, window.shape[0])), window, args, np.array([first, stop], np.int32)
        )
        return [(Batched(np.asarray(found.values)) if type(found) is Batched else np.asarray(found))[..., first:stop]]

    spans = _spans(rows, args, blocking)
    parts = [part for parts in map_in_threads(of_span, spans, len(spans)) for part in parts]
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)


def add_up(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


def _of_chosen(rows: "Rows", term: Term, args: Any, gram: int) -> Any:
    """On the host a sample is copied out first. Members that have drawn their own share no products."""
    if is_batched(rows.choice):
        return each_member(lambda rows, args: _of_chosen(rows, term, args, gram), rows, args)
    return add_up([total(piece, term, args, gram) for piece in rows.in_pieces()])


def _work(rows: "Rows", args: Any, gram: int, members: int) -> Work:
    """Each set of coefficients among `args` gives a number for each row."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(args)]
    outputs = sum(math.prod(shape[:-1]) for shape in shapes if shape[-1:] == (rows.shape[1] + 1,))
    width = rows.X.width
    if rows.choice is not None:  # a gathered row is as long as the longest, and may be a member's own
        width = getattr(rows.X, "longest_row", width) * (members if is_batched(rows.choice) else 1)
    return Work(rows.shape[0], width, max(outputs, rows.outputs), members, gram, rows.X.layout)


def _blocking(rows: "Rows", work: Work) -> Blocking:
    blocking = rows.placement.blocking(work)
    size = blocking.rows if rows.choice is not None else rows.X.block_rows(blocking.rows)
    return blocking._replace(rows=min(size, -(-work.rows // blocking.threads) if blocking.in_numpy else work.rows))


def _groups(rows: "Rows", work: Work) -> list[tuple[np.ndarray, Blocking]]:
    """Under XLA the last is filled out with repeats."""
    groups, start = [], 0
    while start < work.members:
        blocking = _blocking(rows, work._replace(members=work.members - start))
        groups.append((np.arange(start, min(start + blocking.members, work.members)), blocking))
        start += blocking.members
    return groups


def _spans(rows: "Rows", args: Any, blocking: Blocking, n_groups: int = 1) -> list[Span]:
    """One range of whole blocks for each thread."""
    n_rows = rows.shape[0]
    if blocking.threads == 1 or is_traced(rows, args) or n_groups >= 2 * blocking.threads:
        return [(0, n_rows)]
    length = -(-n_rows // (blocking.rows * blocking.threads)) * blocking.rows
    return [(first, min(first + length, n_rows)) for first in range(0, n_rows, length)]


def _add_span(rows: "Rows", term: Term, args: Any, blocking: Blocking, span: Span) -> Any:
    if blocking.in_numpy:
        sums = None
        for block in _blocks(rows, blocking.rows, span):
            found = term(block, *args)
            sums = found if sums is None else add_up([fetch(sums), found])
        return sums
    whole = not rows.placement.on_host and span == (0, rows.shape[0])
    if rows.placement.on_host:
        rows, span = _window(rows, blocking.rows, span)
    size, alone = min(blocking.rows, rows.shape[0]), blocking.members == rows.outputs == 1
    sums = in_xla(_add_blocks, (term, size, alone), rows, args, None if whole else np.array(span, np.int32))
    return sums if rows.placement.accelerated or is_traced(sums) else fetch(sums)  # so each thread runs its own


def _blocks(rows: "Rows", size: int, span: Span) -> Any:
    if size >= rows.shape[0]:
        return [rows.whole()]
    return (rows.window(start, min(size, span[1] - start)).whole() for start in range(*span, size))


def _window(rows: "Rows", least: int, span: Span) -> tuple["Rows", Span]:
    """(host rows that include `span`, lent to XLA; the span among them)

    Their number is a power of two where it can be, so that a few rows more or fewer need no new program.
    Part of an X that is stored by columns is not one piece of memory, so that is lent whole.
    """
    n_rows, values = rows.shape[0], getattr(rows.X, "values", None)
    size = min(1 << (max(span[1] - span[0], least, n_rows // 2 + 1) - 1).bit_length(), n_rows)
    if values is not None and values.flags.f_contiguous and values.nbytes > 1 << 25:
        size = n_rows
    start = min(span[0], n_rows - size)
    window = rows.window(start, size).sent(rows.placement.moved_to(rows.placement.device), size)
    return window, (span[0] - start, span[1] - start)


def _add_blocks(term: Term, size: int, alone: bool, rows: "Rows", args: Any, span: Array | None) -> Any:
    """The last block overlaps the one before it, so that all have one shape. Rows seen twice weigh nothing."""
    first, stop, count = _bounds(rows, size, span)

    def of_block(index: Array) -> Any:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        block, at = _block(rows, start, size, alone), start + jnp.arange(size, dtype=np.int32)
        weight = jnp.where((at >= first + index * size) & (at < stop), block.weight, 0)
        return term(replace(block, weight=weight), *args)

    if span is None and count == 1:
        return of_block(np.int32(0))
    of_block = jax.jit(of_block)
    zeros = jax.tree.map(lambda sum_: jnp.zeros(sum_.shape, sum_.dtype), jax.eval_shape(of_block, np.int32(0)))
    return jax.lax.fori_loop(np.int32(0), count, lambda i, total: jax.tree.map(jnp.add, total, of_block(i)), zeros)


def _map_blocks(term: Term, size: int, rows: "Rows", args: Any, span: Array | None) -> Array:
    first, _, count = _bounds(rows, size, span)
    of_block = jax.jit(lambda start: term(_block(rows, start, size, False), *args))

    def write(index: Array, values: Array) -> Array:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        return jax.lax.dynamic_update_slice_in_dim(values, of_block(start), start, values.ndim - 1)

    like = jax.eval_shape(of_block, np.int32(0))
    return jax.lax.fori_loop(np.int32(0), count, write, jnp.zeros((*like.shape[:-1], rows.shape[0]), like.dtype))


def _bounds(rows: "Rows", size: int, span: Array | None) -> tuple[Array, Array, Array]:
    """(first row, stop, blocks). With no span they are constants, and an accelerator need not report on each block."""
    first, stop = np.array([0, rows.shape[0]], np.int32) if span is None else span
    return first, stop, -(-(stop - first) // np.int32(size))


def _block(rows: "Rows", start: Array, size: int, alone: bool) -> Block:
    block = rows.window(start, size).whole()
    if alone and isinstance(block.X, Dense) and rows.placement.lone_vectors_are_slow:
        return replace(block, X=Paired(block.X.values, block.X.precision))
    return block
