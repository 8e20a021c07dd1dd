"""When a solver pauses, and what follows: a fresh preconditioner, the guards, and a verdict."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.control import when, while_loop
from jaxlogreg.data.block import Sample
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.solvers.guards import curvature_collapsed, curvature_faded, draw_sample, still_moving, too_flat
from jaxlogreg.solvers.preconditioners.base import Preconditioner
from jaxlogreg.solvers.state import Run, Search, Watch
from jaxlogreg.solvers.stopping import Findings, StoppingRule, headway, verdict
from jaxlogreg.solvers.task import Task

_STALE_MARGIN = 0.6  # aim inside the tolerance, so that a fresh preconditioner seldom disagrees


def review(task: Task, run: Run) -> Run:
    """Of a search that has paused: a fresh preconditioner if that is called for, and a verdict."""
    plan, stopping, penalty, search = task.plan, task.stopping, task.problem.penalty, run.search
    theta = search.point.theta
    needs = _needs(stopping, penalty, search, run.preconditioner, run.watch, np.bool_(plan.cheap_preconditioner))
    remeasure = needs.preconditioner
    if not plan.cheap_preconditioner:
        remeasure = when(
            needs.check, lambda: curvature_collapsed(task.on(run.sample), theta, run.preconditioner), remeasure
        )

    def remeasured() -> tuple[Search, "Sample | None", Preconditioner]:
        if run.sample is None:
            sample, preconditioner = None, task.measure(None, theta)
        else:
            sample, preconditioner = _measure_on_sample(
                task, theta, run.sample, run.preconditioner, redraw=needs.sample
            )
        aimed = task.solver.aim(search, preconditioner, penalty)
        return aimed._replace(paused=xp.isnan(aimed.gap)), sample, preconditioner

    search, sample, preconditioner = when(remeasure, remeasured, (search, run.sample, run.preconditioner))
    if (watch := headway(run.watch, stopping, search)) and not task.solver.first_order:
        return Run(search, run.history, sample, preconditioner, watch)
    findings = _inspect(task, search, sample, preconditioner, fresh=np.True_ if sample is None else needs.sample)
    watch = verdict(run.watch, stopping, search, preconditioner, findings, np.bool_(task.solver.first_order))
    return Run(search, run.history, sample, preconditioner, watch)


def _measure_on_sample(
    task: Task, theta: Array, sample: Sample, old: Preconditioner, redraw: Array
) -> tuple[Sample, Preconditioner]:
    """With `redraw`, a second turn measures on rows drawn by what the first found. As a loop, it is compiled once."""

    def turn(state: tuple[Array, Sample, Preconditioner]) -> tuple[Array, Sample, Preconditioner]:
        count, sample, preconditioner = state
        sample = when(
            count > 0, lambda: draw_sample(task.on(None), theta, preconditioner, task.plan.sample_size or 0), sample
        )
        return count + 1, sample, task.measure(sample, theta)

    start: tuple[Array, Sample, Preconditioner] = np.int32(0), sample, old
    return while_loop(lambda state: (state[0] == 0) | ((state[0] == 1) & redraw), turn, start)[1:]


def _inspect(
    task: Task, search: Search, sample: "Sample | None", preconditioner: Preconditioner, fresh: Array
) -> Findings:
    theta, stopping = search.point.theta, task.stopping
    signs = _signs(stopping, task.problem.penalty, search, preconditioner)

    def moves() -> Array:
        return still_moving(task.on(sample), theta, search.direction, preconditioner, stopping.may_separate)

    def since_the_start() -> tuple[Array, Array]:
        first = task.measure(None, task.cold_start())
        return preconditioner.nullity > first.nullity, curvature_faded(preconditioner, first, stopping.eps)

    # Each default is a flag of the batch's shape: a fit that is not near is moving, and one that is not flat has rank.
    moving = when(signs.near, moves, otherwise=~signs.near)
    lost_rank, faded = when(signs.flat, since_the_start, otherwise=(signs.flat, signs.flat))
    return Findings(signs.reached, signs.hides_little, moving, lost_rank, faded, fresh)


def pause_if_done(task: Task, search: Search, preconditioner: Preconditioner) -> Search:
    reached = task.stopping.reached(search, preconditioner, task.problem.penalty, _STALE_MARGIN)
    return search._replace(
        paused=search.paused | reached | (search.steps >= task.stopping.max_steps) | xp.isnan(search.gap)
    )


class _Needs(NamedTuple):
    preconditioner: Array  # a fresh one,
    sample: Array  # on fresh rows;
    check: Array  # or else a look at whether the old preconditioner will do


def _needs(
    stopping: StoppingRule, penalty: Penalty, search: Search, preconditioner: Preconditioner, watch: Watch, cheap: Array
) -> _Needs:
    in_trouble = ~stopping.reached(search, preconditioner, penalty) | watch.doubt
    wanted, matters = in_trouble | cheap | stopping.may_separate, ~xp.isinf(search.gap) & (stopping.tol >= 0)
    return _Needs(wanted & matters, in_trouble & (search.steps < stopping.max_steps), ~wanted & matters)


class _Signs(NamedTuple):
    reached: Array  # the tolerance seems met,
    near: Array  # or near enough for the guards to matter,
    flat: Array  # and the preconditioner has no curvature somewhere, or too little to trust
    hides_little: Array  # see `StoppingRule.hides_little`


def _signs(stopping: StoppingRule, penalty: Penalty, search: Search, preconditioner: Preconditioner) -> _Signs:
    reached = stopping.reached(search, preconditioner, penalty)
    near = reached | ((search.gap <= 1e-7 * stopping.null_loss) & (stopping.tol >= 0))
    flat = near & stopping.may_separate
    if flat is not np.False_:
        flat &= (preconditioner.nullity > 0) | too_flat(preconditioner, stopping.eps).any()
    return _Signs(reached, near, flat, stopping.hides_little(search, preconditioner, penalty))
