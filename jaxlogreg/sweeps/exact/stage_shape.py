"""How many settings and splits of a sweep of exact fits are solved together."""

import math

from jaxlogreg.data.rows import as_rows
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size
from jaxlogreg.solvers.methods.low_rank_newton import LowRankNewton
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.hessian import Hessian
from jaxlogreg.solvers.preconditioners.low_rank import LowRank
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import suits_working_sets

_VECTORS = 70  # the arrays of theta's size that a member holds: L-BFGS's pairs, twice, and the temporaries of a step


def stage_shape(
    task: Task, n_settings: int, n_splits: int, n_workers: int, max_members: int | None, most_splits: int
) -> tuple[int, int]:
    """Return the numbers of (settings, splits) that are solved together.

    A stage takes as many splits as memory allows, and then adds settings until it has enough members to be efficient.
    """
    most_members = max_members or _members_that_fit(task, n_workers)
    wanted_members = most_members
    if task.problem.data.in_memory:  # a pass over a stream costs the same for many members as for one
        wanted_members = min(most_members, _efficient_logits(task) // task.problem.likelihood.outputs)

    if isinstance(task.method, LowRankNewton):
        splits_at_once = equal_chunk_size(n_splits, max(1, min(wanted_members, most_splits)), n_workers)
        efficient = costs.STAGE_LOGITS_UNDER_NEWTON_CG // (splits_at_once * task.problem.likelihood.outputs)
        fewest, most = n_settings / costs.MOST_STAGES_UNDER_NEWTON_CG, n_settings / costs.LEAST_STAGES_UNDER_NEWTON_CG
        settings_at_once = min(math.ceil(min(max(efficient, fewest), most)), wanted_members // splits_at_once)
        return equal_chunk_size(n_settings, max(1, settings_at_once)), splits_at_once

    # The workers share out the splits only if there are too few settings to go round.
    workers_on_splits = n_workers if n_settings < n_workers else 1
    splits_at_once = equal_chunk_size(n_splits, min(most_members, most_splits), workers_on_splits)
    settings_at_once = equal_chunk_size(n_settings, max(1, wanted_members // splits_at_once), n_workers)
    return settings_at_once, splits_at_once


def _efficient_logits(task: Task) -> int:
    """Return the number of logits for each row, over classes and members, at which a stage is most efficient."""
    data = task.problem.data
    if data.placement.accelerated:
        return costs.STAGE_LOGITS_ON_AN_ACCELERATOR
    if suits_working_sets(task):
        if as_rows(data).work.seconds() < costs.SECONDS_OF_A_CHEAP_PASS:
            return costs.STAGE_LOGITS_WITH_A_CHEAP_WORKING_SET
        return costs.STAGE_LOGITS_WITH_A_WORKING_SET
    if task.problem.penalty.is_smooth:
        return costs.STAGE_LOGITS_ON_A_CPU
    return costs.STAGE_LOGITS_UNDER_L1


def _members_that_fit(task: Task, n_workers: int) -> int:
    """Return how many members fit in one worker's memory. Workers on a CPU share the host's memory."""
    data = task.problem.data
    workers_sharing = 1 if data.placement.accelerated else n_workers
    return max(1, data.budget() // (workers_sharing * _member_bytes(task)))


def _member_bytes(task: Task) -> int:
    """Return the bytes that a member holds at its peak, if it draws its own sample and has its own preconditioner."""
    plan = task.plan
    outputs, width = task.problem.theta_shape
    n_parameters = outputs * width
    cells = n_parameters * _VECTORS
    if task.problem.data.in_memory and plan.sample_size:
        cells += 2 * plan.sample_size  # an index and a factor for each sampled row
    if plan.preconditioner not in (Diagonal, LowRank):
        cells += 6 * (n_parameters**2 if plan.preconditioner is Hessian else width**2 + outputs**2)
    if plan.class_blocks:
        cells += 4 * outputs * width**2
    return 8 * cells
