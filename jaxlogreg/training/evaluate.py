"""Evaluating snapshots on all the rows: their objectives, and their held-out scores. Many share one matrix product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.data.block import Block, Data, Term
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import for_each_member, take_members
from jaxlogreg.objective.sums import data_loss, loss_and_gradient
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import map_in_threads
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.training.advance import Snapshots
from jaxlogreg.training.group import Group
from jaxlogreg.training.program_shape import even_share
from jaxlogreg.training.row_loss import RowLoss

Sums = tuple[np.ndarray, ...]  # the loss of the rows, (..., 1, 1), and if there is a `tol` its gradient, (..., K, P)


class Metrics(NamedTuple):
    """What has been found at each of the (R, E) snapshots."""

    snapshots: Snapshots
    objectives: np.ndarray  # (R, E)
    scores: np.ndarray  # (R, E, scores): on the held-out rows, with the log loss first
    sums: Sums | None  # from which the objectives come; None at the start


def evaluate(group: Group, snapshots: Snapshots) -> Metrics:
    """Return the objective and the held-out scores of each snapshot, for rows in memory."""
    if not snapshots.steps.size:
        n_runs = len(snapshots.runs)
        return Metrics(snapshots, np.empty((n_runs, 0)), np.empty((n_runs, 0, 0)), sums=None)
    return metrics_from(group, snapshots, sums_over(group.training.data, group, snapshots))


def sums_over(data: Data, group: Group, snapshots: Snapshots) -> Sums:
    """Return the sums over some training rows at each snapshot. Only the test of a `tol` needs the gradient."""
    term = loss_of_block if group.options.takes_every_step else loss_and_gradient
    return _at_each_snapshot(group, snapshots, functools.partial(_sums, group, term, data))


def metrics_from(group: Group, snapshots: Snapshots, sums: Sums) -> Metrics:
    """Return the metrics of snapshots whose sums over all the training rows are known."""
    objectives = sums[0][..., 0, 0] / group.divisors[snapshots.runs, None] + snapshots.penalties
    return Metrics(snapshots, objectives, held_out_scores(group, snapshots), sums)


def held_out_scores(group: Group, snapshots: Snapshots) -> np.ndarray:
    """Return the scores of each snapshot, (R, E, scores). There are none without held-out rows."""
    if group.training.held_out is None:
        return np.empty((*snapshots.penalties.shape, 0))
    return _at_each_snapshot(group, snapshots, functools.partial(_scores, group))[0][:, :, 0]


def loss_of_block(block: Block, loss: Any, theta: Array) -> tuple[Array]:
    """Return Σ weight · loss(z, t) over a block of rows, (M, 1, 1)."""
    return (data_loss(block, loss, block.log_odds(theta)),)


def _at_each_snapshot(group: Group, snapshots: Snapshots, compute: Callable[..., Sequence[np.ndarray]]) -> Sums:
    """Return the arrays of `compute(thetas, variants)` with the leading axes (R, E). It gets a few at a time."""
    began, shape = running_seconds(), snapshots.thetas.shape[:2]
    thetas = snapshots.thetas.reshape(-1, *snapshots.thetas.shape[2:])
    variants = group.variants[snapshots.runs].repeat(shape[1])
    size = _thetas_in_a_call(group)
    chunks = [slice(first, first + size) for first in range(0, len(thetas), size)]
    found = map_in_threads(lambda chunk: compute(thetas[chunk], variants[chunk]), chunks, group.workers.n_threads)
    arrays = [np.concatenate(parts) for parts in zip(*found, strict=True)]
    group.evaluating_seconds[snapshots.runs] += group.workers.share * max(running_seconds() - began, 0) / shape[0]
    return tuple(array.reshape(*shape, *array.shape[1:]) for array in arrays)


def _thetas_in_a_segment(group: Group) -> int:
    """Return how many thetas are evaluated together, at most."""
    held_out = group.training.held_out
    if held_out and not held_out.scores.additive:  # such a score holds the logits of all the rows for each theta
        return group.shape.width
    return len(group.runs) * group.shape.evaluations_in_a_segment(group.interval)


def _thetas_in_a_call(group: Group) -> int:
    """Return the one number of thetas for which the evaluation is compiled."""
    accelerated = group.training.data.placement.accelerated
    logits = costs.EVALUATED_LOGITS_ON_AN_ACCELERATOR if accelerated else costs.EVALUATED_LOGITS_ON_A_CPU
    return even_share(_thetas_in_a_segment(group), max(1, logits // group.training.outputs))


def _sums(group: Group, term: Term, data: Data, thetas: np.ndarray, variants: np.ndarray) -> Sequence[np.ndarray]:
    """Return the sums of `term` at some thetas, each on its own variant of the rows."""
    loss = group.runs[0].config.loss
    if not isinstance(loss, RowLoss) and _is_quicker_in_numpy(group, data):
        return take_members(data, variants).total(term, loss, thetas)
    return _compiled(group, _total, (term,), data, loss, thetas, variants)


def _scores(group: Group, thetas: np.ndarray, variants: np.ndarray) -> Sequence[np.ndarray]:
    """Return the held-out scores of some thetas, (n, 1, scores)."""
    assert group.training.held_out is not None
    rows, scores = group.training.held_out.rows, group.training.held_out.scores
    if scores.additive:
        compiles = not _is_quicker_in_numpy(group, rows)
    else:  # on a CPU, NumPy sorts many times faster than XLA; but a user's score may be called often, so it is compiled
        compiles = isinstance(rows, Rows) and (scores.any_users or rows.placement.accelerated)
    if compiles:
        return _compiled(group, _scores_on, (), rows, scores, thetas, variants)
    return [scores.on(take_members(rows, variants), thetas)]


def _is_quicker_in_numpy(group: Group, data: Data) -> bool:
    """Return whether a segment's evaluations are too little work to repay compiling."""
    if not isinstance(data, Rows):
        return False
    return data.placement.blocking(data.work._replace(members=_thetas_in_a_segment(group))).in_numpy


def _compiled(
    group: Group,
    function: Callable[..., Sequence[Array]],
    fixed: tuple[Any, ...],
    data: Data,
    given: Any,
    thetas: np.ndarray,
    variants: np.ndarray,
) -> list[np.ndarray]:
    """Return `function(*fixed, data, given, thetas)` from XLA. Repeats fill the thetas out to the compiled size."""
    size, count = _thetas_in_a_call(group), len(thetas)
    filled_out = np.arange(size) % count
    data = take_members(data.on_device if isinstance(data, Rows) else data, variants[filled_out])
    arguments = in_dtype((given, thetas if count == size else thetas[filled_out]), data.placement.dtype)
    return [for_each_member(part, size)[:count] for part in fetch(in_xla(function, fixed, data, *arguments))]


def _total(term: Term, data: Data, loss: Any, theta: Array) -> Any:
    return data.total(term, loss, theta)


def _scores_on(rows: Data, scores: Scores, theta: Array) -> tuple[Array]:
    return (scores.on(rows, theta),)
