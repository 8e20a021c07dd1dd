"""A pass over rows in memory.

The members are cut into groups, the rows into one range for each thread, and each range into blocks.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype, is_traced, xp
from jaxlogreg.data.block import Block, Choice, Term
from jaxlogreg.matrix.base import Matrix
from jaxlogreg.matrix.dense import Dense, OnCpu
from jaxlogreg.members import count_members, each_member, for_each_member, take_members
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size
from jaxlogreg.runtime.costs import Work
from jaxlogreg.runtime.placement import Blocking, Placement
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import map_in_threads


class RowRange(NamedTuple):
    """The rows from `start` up to, but not including, `stop`."""

    start: int
    stop: int


class Blockable(Protocol):
    """What a pass needs from its rows. `Rows` implements this, and documents each method."""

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


class _Group(NamedTuple):
    """Some members that go through the rows together."""

    indices: np.ndarray | None  # None means all the members
    blocking: Blocking


class _Job(NamedTuple):
    """The sum for one group of members over one range of rows, which is what a thread takes at a time."""

    rows: Blockable
    args: Any
    term: Term
    blocking: Blocking
    row_range: RowRange


def total(rows: Blockable, term: Term, args: Any, gram: int) -> Any:
    """Return the sum of `term(block, *args)` over all the blocks. See `Data.total`."""
    args = in_dtype(args, rows.placement.dtype)
    work = _work(rows, args, gram)
    if is_traced(rows, args):
        block_size = _blocking(rows, work, together=True).rows
        return in_xla(_add_blocks, (term, block_size), rows, args, None)
    if rows.placement.on_host and rows.choice is not None:  # on the host, chosen rows are copied out first
        if count_members(rows.choice) > 1:
            return each_member(lambda rows, args: total(rows, term, args, gram), rows, args)
        return add_up([total(piece, term, args, gram) for piece in rows.in_pieces()])

    groups = _groups(rows, work)
    jobs = [_jobs_of(group, rows, term, args, len(groups)) for group in groups]
    # On an accelerator all the jobs are started first, so that the host waits only once.
    started = list(map_in_threads(_add_range, list(itertools.chain(*jobs)), rows.placement.blocking(work).threads))
    by_job = iter(fetch(started))
    by_group = [add_up([next(by_job) for _ in own_jobs]) for own_jobs in jobs]
    return _joined(by_group, groups, work.members)


def per_row(rows: Blockable, term: Term, args: Any, gram: int) -> Array:
    """Return `term(block, *args)` for all the rows, joined along the last axis.

    The caller must know that the result fits in memory, so all the members are taken at once.
    """
    args = in_dtype(args, rows.placement.dtype)
    on_host = rows.placement.on_host and not is_traced(rows, args)
    if on_host and rows.choice is not None:
        return xp.concatenate([per_row(piece, term, args, gram) for piece in rows.in_pieces()], axis=-1)
    work = _work(rows, args, gram)._replace(once=True)
    blocking = _blocking(rows, work, together=True)
    if not on_host:
        return in_xla(_map_blocks, (term, blocking.rows), rows, args, None)

    def of_range(row_range: RowRange) -> list[Array]:
        if blocking.in_numpy:
            return [term(block, *args) for block in _numpy_blocks(rows, blocking.rows, row_range)]
        window, inside = _lend_to_xla(rows, blocking.rows, row_range)
        block_size = min(blocking.rows, window.shape[0])
        values = in_xla(_map_blocks, (term, block_size), window, args, np.array(inside, np.int32))
        return [np.asarray(values)[..., inside.start : inside.stop]]

    by_range = map_in_threads(of_range, _row_ranges(rows, blocking), blocking.threads)
    parts = list(itertools.chain.from_iterable(by_range))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def add_up(parts: list[Any]) -> Any:
    """Return the sum of trees of arrays."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


def _jobs_of(group: _Group, rows: Blockable, term: Term, args: Any, n_groups: int) -> list[_Job]:
    """Return a job for each range of rows that a group of members goes through."""
    ranges = _row_ranges(rows, group.blocking, n_groups)
    if group.indices is not None:
        rows, args = take_members((rows, args), group.indices)
    return [_Job(rows, args, term, group.blocking, row_range) for row_range in ranges]


def _joined(by_group: list[Any], groups: list[_Group], n_members: int) -> Any:
    """Return the sums of all the members, from those of each group."""
    if groups[0].indices is None:
        return by_group[0]

    def join(*sums: Array) -> Array:
        parts = [for_each_member(part, group.blocking.members) for part, group in zip(sums, groups, strict=True)]
        return np.concatenate(parts)[:n_members]  # without the padding of the last group

    return jax.tree.map(join, *by_group)


def _work(rows: Blockable, args: Any, gram: int) -> Work:
    """Return the size of a pass. Each vector in `args` that is as long as theta counts as one logit for each row."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(args)]
    theta_length = rows.shape[1] + 1
    outputs = sum(math.prod(shape[1:-1]) for shape in shapes if shape[-1:] == (theta_length,))
    width = rows.X.width
    if rows.choice is not None:  # a gathered row is as long as the longest, and each member may gather its own rows
        width = getattr(rows.X, "longest_row", width) * count_members(rows.choice)
    return Work(rows.shape[0], width, max(outputs, rows.outputs), count_members(rows, args), gram, rows.X.layout)


def _blocking(rows: Blockable, work: Work, together: bool = False) -> Blocking:
    """Return the placement's blocking, with a size of block that suits these rows and the layout of their X."""
    blocking = rows.placement.blocking(work, together)
    size = blocking.rows if rows.choice is not None else rows.X.block_rows(blocking.rows)

    # Blocks keep X in cache. A minibatch is small anyway, and a pass over the labels alone reads no X.
    reads_little_of_x = rows.choice is not None or not work.width
    cells = work.rows * (work.width + work.members * work.outputs)
    if together and reads_little_of_x and cells <= costs.MOST_CELLS_IN_ONE_BATCH_BLOCK:
        size = work.rows
    elif together and rows.X.layout == "dense":  # the last block overlaps its neighbour, and equal blocks waste least
        size = min(size, math.ceil(equal_chunk_size(work.rows, size) / 16) * 16)

    most_rows = math.ceil(work.rows / blocking.threads) if blocking.in_numpy else work.rows
    return blocking._replace(rows=min(size, most_rows))


def _groups(rows: Blockable, work: Work) -> list[_Group]:
    """Cut the members into groups. Under XLA the last group is padded with repeats of the last member."""
    groups = []
    start = 0
    while start < work.members:
        blocking = _blocking(rows, work._replace(members=work.members - start))
        if start == 0 and blocking.members == work.members:
            return [_Group(None, blocking)]
        indices = np.minimum(np.arange(start, start + blocking.members), work.members - 1)
        groups.append(_Group(indices, blocking))
        start += blocking.members
    return groups


def _row_ranges(rows: Blockable, blocking: Blocking, n_groups: int = 1) -> list[RowRange]:
    """Return a range of whole blocks for each thread, or one range if the groups alone keep all the threads busy."""
    n_rows = rows.shape[0]
    if blocking.threads == 1 or n_groups >= 2 * blocking.threads:
        return [RowRange(0, n_rows)]
    length = math.ceil(n_rows / (blocking.rows * blocking.threads)) * blocking.rows
    return [RowRange(start, min(start + length, n_rows)) for start in range(0, n_rows, length)]


def _add_range(job: _Job) -> Any:
    """Return the sum of a job's term over its range of rows. On an accelerator the sum is not waited for."""
    rows, args, term, blocking, row_range = job
    if blocking.in_numpy:
        sums = None
        for block in _numpy_blocks(rows, blocking.rows, row_range):
            of_block = term(block, *args)
            sums = of_block if sums is None else add_up([fetch(sums), of_block])
        return sums

    is_all_rows = not rows.placement.on_host and row_range == (0, rows.shape[0])
    if rows.placement.on_host:
        rows, row_range = _lend_to_xla(rows, blocking.rows, row_range)
    limits = None if is_all_rows else np.array(row_range, np.int32)
    sums = in_xla(_add_blocks, (term, min(blocking.rows, rows.shape[0])), rows, args, limits)
    return sums if rows.placement.accelerated else fetch(sums)  # on a CPU, waiting makes each thread run its own job


def _numpy_blocks(rows: Blockable, size: int, row_range: RowRange) -> Iterable[Block]:
    """Return the blocks of a range of rows. The last block may have fewer than `size` rows."""
    if size >= rows.shape[0]:
        return [rows.whole()]
    starts = range(row_range.start, row_range.stop, size)
    return (rows.window(start, min(size, row_range.stop - start)).whole() for start in starts)


def _lend_to_xla(rows: Blockable, block_size: int, row_range: RowRange) -> tuple[Blockable, RowRange]:
    """Return (a window of host rows that contains the range and that XLA can read, the range within that window).

    The window's length is a power of two where possible, so that a few rows more or fewer need no new program.
    """
    n_rows = rows.shape[0]
    least = max(row_range.stop - row_range.start, block_size, n_rows // 2 + 1)
    size = min(1 << (least - 1).bit_length(), n_rows)

    # A window of an X that is stored by columns is not one piece of memory, so a large X of that kind is lent whole.
    values = getattr(rows.X, "values", None)
    if values is not None and values.flags.f_contiguous and values.nbytes > costs.MOST_BYTES_LENT_IN_PARTS:
        size = n_rows

    start = min(row_range.start, n_rows - size)
    window = rows.window(start, size).sent(rows.placement.moved_to(rows.placement.device), size)
    return window, RowRange(row_range.start - start, row_range.stop - start)


def _add_blocks(term: Term, size: int, rows: Blockable, args: Any, limits: Array | None) -> Any:
    """Return the sum of `term` over blocks of `size` rows, as a loop in XLA. See `_loop_bounds` for `limits`.

    The last block overlaps the previous one, so that all blocks have one shape. A row that is seen twice, or that lies
    outside the limits, is given no weight.
    """
    if count_members(rows.choice) > 1:
        return each_member(lambda rows, args: _add_blocks(term, size, rows, args, limits), rows, args)
    first, stop, n_blocks = _loop_bounds(rows, size, limits)
    if limits is None and n_blocks == 1:
        return term(_xla_block(rows, np.int32(0), size), *args)

    @jax.jit
    def of_block(index: Array) -> Any:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        block = _xla_block(rows, start, size)
        row_indices = start + jnp.arange(size, dtype=np.int32)
        is_new = (row_indices >= first + index * size) & (row_indices < stop)
        return term(replace(block, weight=jnp.where(is_new, block.weight, 0)), *args)

    def add_block(index: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, of_block(index))

    shapes = jax.eval_shape(of_block, np.int32(0))
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    return jax.lax.fori_loop(np.int32(0), n_blocks, add_block, zeros)


def _map_blocks(term: Term, size: int, rows: Blockable, args: Any, limits: Array | None) -> Array:
    """Return `term` for each row, from a loop in XLA over blocks of `size` rows. Only rows within `limits` count."""
    first, _, n_blocks = _loop_bounds(rows, size, limits)
    of_block = jax.jit(lambda start: term(_xla_block(rows, start, size), *args))

    def write_block(index: Array, values: Array) -> Array:
        start = jnp.minimum(first + index * size, rows.shape[0] - size)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return jax.tree.map(put, values, of_block(start))

    def zeros_for_all_rows(like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*like.shape[:-1], rows.shape[0]), like.dtype)

    zeros = jax.tree.map(zeros_for_all_rows, jax.eval_shape(of_block, np.int32(0)))
    return jax.lax.fori_loop(np.int32(0), n_blocks, write_block, zeros)


def _loop_bounds(rows: Blockable, size: int, limits: Array | None) -> tuple[Array, Array, Array]:
    """Return (the first row, the row to stop before, the number of blocks).

    `limits` is a `RowRange` as a traced array, or None for all the rows. With None the results are constants, so an
    accelerator does not have to report back after each block.
    """
    first, stop = np.array([0, rows.shape[0]], np.int32) if limits is None else limits
    n_blocks = -(-(stop - first) // np.int32(size))  # rounded up
    return first, stop, n_blocks


def _xla_block(rows: Blockable, start: Array, size: int) -> Block:
    """Return `size` rows from `start` as a block. On a CPU, a dense X uses the products that are written for it."""
    block = rows.window(start, size).whole()
    if isinstance(block.X, Dense) and not rows.placement.accelerated:
        return replace(block, X=OnCpu(block.X.values, block.X.precision))
    return block
