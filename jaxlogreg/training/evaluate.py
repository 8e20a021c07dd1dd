"""Evaluating snapshots on all the rows: their objectives, and their held-out scores. Many share one matrix product."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.data.block import Block, Data, Term
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import for_each_member, take_members
from jaxlogreg.objective.sums import data_loss, loss_and_gradient
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.runtime.threads import map_in_threads
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.training.advance import Snapshots
from jaxlogreg.training.group import Group
from jaxlogreg.training.records import Records
from jaxlogreg.training.row_loss import RowLoss

Sums = tuple[np.ndarray, ...]  # the loss of the rows, (..., 1, 1), and if there is a `tol` its gradient, (..., K, P)


class Metrics(NamedTuple):
    """What has been found at each of the (R, E) snapshots."""

    snapshots: Snapshots
    objectives: np.ndarray | None  # (R, E); None under `record_objective=False`, but at the start
    scores: np.ndarray  # (R, E, scores): on the held-out rows, with the log loss first
    sums: Sums | None  # from which the objectives come; None at the start


class _Pass(NamedTuple):
    """A pass over some rows for many thetas: `function(*fixed, rows, given, thetas)`."""

    function: Callable[..., Sequence[Array]]
    fixed: tuple[Any, ...]
    copies: Sequence[Data]  # of the rows, one on each device that takes a share of the thetas
    given: Any  # the loss, or the scores
    compiles: bool  # if not, the function is called as it is, and works in NumPy


def evaluate(group: Group, snapshots: Snapshots) -> Metrics:
    """Return the objective and the held-out scores of each snapshot. The objective needs rows in memory."""
    if not snapshots.steps.size:
        n_runs = len(snapshots.runs)
        return Metrics(snapshots, np.empty((n_runs, 0)), np.empty((n_runs, 0, 0)), sums=None)
    if not group.options.record_objective:
        return Metrics(snapshots, None, held_out_scores(group, snapshots), sums=None)
    return metrics_from(group, snapshots, sums_over(_copies_of_the_rows(group), group, snapshots))


def sums_over(copies: Sequence[Data], group: Group, snapshots: Snapshots) -> Sums:
    """Return the sums at each snapshot over some training rows, of which there may be copies on several devices."""
    return _at_each_snapshot(group, snapshots, _pass_for_sums(group, copies))


def losses_of(group: Group, snapshots: Snapshots) -> np.ndarray:
    """Return the loss of all the training rows, in memory or in a stream, at the one snapshot of each run: (R,)."""
    buckets = group.training.buckets
    parts = ([buckets.rows(index)] for index in range(buckets.count)) if buckets else [_copies_of_the_rows(group)]
    return np.mean([sums_over(copies, group, snapshots)[0] for copies in parts], axis=0).ravel()


def recorded_at(group: Group, thetas: np.ndarray) -> np.ndarray:
    """Return the values of the user's `record` at some (n, K, D + 1) thetas, as the columns of their entries."""
    records: Records = group.options.record
    return records.at(thetas, usual_count=len(group.runs) * group.shape.evaluations)


def metrics_from(group: Group, snapshots: Snapshots, sums: Sums) -> Metrics:
    """Return the metrics of snapshots whose sums over all the training rows are known."""
    objectives = sums[0][..., 0, 0] / group.divisors[snapshots.runs, None] + snapshots.penalties
    return Metrics(snapshots, objectives, held_out_scores(group, snapshots), sums)


def held_out_scores(group: Group, snapshots: Snapshots) -> np.ndarray:
    """Return the scores of each snapshot, (R, E, scores). There are none without held-out rows."""
    if group.training.held_out is None:
        return np.empty((*snapshots.penalties.shape, 0))
    n_thetas = _thetas_in_a_segment(group) if snapshots.last_step else len(snapshots.runs)  # the start has only a few
    return _at_each_snapshot(group, snapshots, _pass_for_scores(group, n_thetas))[0][:, :, 0]


def loss_of_block(block: Block, loss: Any, theta: Array) -> tuple[Array]:
    """Return Σ weight · loss(z, t) over a block of rows, (M, 1, 1)."""
    return (data_loss(block, loss, block.log_odds(theta)),)


def _copies_of_the_rows(group: Group) -> list[Data]:
    return [copy.data for copy in group.workers.copies]


def _pass_for_sums(group: Group, copies: Sequence[Data]) -> _Pass:
    """Return the pass that sums the loss. Only the test of a `tol` needs the gradient too."""
    term = loss_of_block if group.options.takes_every_step else loss_and_gradient
    loss = group.runs[0].config.loss
    compiles = isinstance(loss, RowLoss) or _repays_compiling(copies[0], _thetas_in_a_segment(group))
    return _Pass(_total, (term,), copies, loss, compiles)


def _pass_for_scores(group: Group, n_thetas: int) -> _Pass:
    """Return the pass that scores the held-out rows for about so many thetas."""
    assert group.training.held_out is not None
    rows, scores = group.training.held_out.rows, group.training.held_out.scores
    if scores.additive:
        compiles = _repays_compiling(rows, n_thetas)
    else:  # on a CPU, NumPy sorts many times faster than XLA; but a user's score may be called often, so it is compiled
        compiles = isinstance(rows, Rows) and (scores.any_users or rows.placement.accelerated)
    copies = [copy.held_out.rows for copy in group.workers.copies if copy.held_out]
    return _Pass(_scores_on, (), copies, scores, compiles)


def _repays_compiling(data: Data, n_thetas: int) -> bool:
    """Return whether XLA should evaluate so many thetas. Only rows in host memory have the choice of NumPy."""
    return not (isinstance(data, Rows) and data.placement.blocking(data.work._replace(members=n_thetas)).in_numpy)


def _at_each_snapshot(group: Group, snapshots: Snapshots, over_rows: _Pass) -> Sums:
    """Return the arrays of a pass with the leading axes (R, E). The group's threads each take some thetas at a time."""
    began, shape = running_seconds(), snapshots.thetas.shape[:2]
    thetas = snapshots.thetas.reshape(-1, *snapshots.thetas.shape[2:])
    variants = group.variant_indices[snapshots.runs].repeat(shape[1])
    size = _thetas_in_a_call(group)

    def of_chunk(first: int) -> Sequence[np.ndarray]:
        rows = over_rows.copies[first // size % len(over_rows.copies)]
        return _call(group, over_rows, rows, thetas[first : first + size], variants[first : first + size])

    found = map_in_threads(of_chunk, range(0, len(thetas), size), group.workers.n_threads)
    arrays = [np.concatenate(parts) for parts in zip(*found, strict=True)]
    group.evaluating_seconds[snapshots.runs] += group.workers.fraction * max(running_seconds() - began, 0) / shape[0]
    return tuple(array.reshape(*shape, *array.shape[1:]) for array in arrays)


def _call(group: Group, over_rows: _Pass, rows: Data, thetas: np.ndarray, variants: np.ndarray) -> Sequence[np.ndarray]:
    """Return the arrays of a pass for some thetas, each on its own variant of the rows."""
    function, fixed, _, given, compiles = over_rows
    if not compiles:
        return function(*fixed, take_members(rows, variants), given, thetas)
    size, count = _thetas_in_a_call(group), len(thetas)
    filled_out = np.arange(size) % count  # with repeats, up to the one size that is compiled
    rows = take_members(rows.on_device if isinstance(rows, Rows) else rows, variants[filled_out])
    arguments = in_dtype((given, thetas if count == size else thetas[filled_out]), rows.placement.dtype)
    return [for_each_member(part, size)[:count] for part in fetch(in_xla(function, fixed, rows, *arguments))]


def _thetas_in_a_segment(group: Group) -> int:
    """Return how many thetas are evaluated together, at most."""
    held_out = group.training.held_out
    if held_out and not held_out.scores.additive:  # such a score holds the logits of all the rows for each theta
        return group.shape.width
    return len(group.runs) * group.shape.evaluations


def _thetas_in_a_call(group: Group) -> int:
    """Return the number of thetas in one call of a pass."""
    if group.training.data.placement.accelerated:
        logits = costs.EVALUATED_LOGITS_ON_AN_ACCELERATOR
    elif group.options.may_stop_early:
        logits = costs.EVALUATED_LOGITS_AS_RUNS_STOP
    else:
        logits = costs.EVALUATED_LOGITS_ON_A_CPU
    most = max(1, logits // group.training.outputs)
    return equal_chunk_size(_thetas_in_a_segment(group), most, len(group.workers.copies))


def _total(term: Term, data: Data, loss: Any, theta: Array) -> Any:
    return data.total(term, loss, theta)


def _scores_on(rows: Data, scores: Scores, theta: Array) -> tuple[Array]:
    return (scores.on(rows, theta),)
