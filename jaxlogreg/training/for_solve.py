"""A whole run as one traced function, for `solve`. It has the steps and the `progress.py` of the host's loop."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, stop_gradient, xp
from jaxlogreg.data.rows import Rows
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size
from jaxlogreg.runtime.control import like, repeat, select, when, while_any
from jaxlogreg.scores.step_sets import RegularSteps
from jaxlogreg.solvers.convergence.gap_estimate import moved_to
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.convergence.wide_separation import checked_status
from jaxlogreg.solvers.rounds import begin
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.batches import BatchSource, Sampling, draw_batches
from jaxlogreg.training.config import RunState, StepConfig, as_layer
from jaxlogreg.training.convergence import gap_estimator_of
from jaxlogreg.training.evaluate import loss_of_block
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.progress import Evaluation, Limits, Progress, before_the_start, final, update_progress
from jaxlogreg.training.sampler import sampling_of
from jaxlogreg.training.step import take_steps
from jaxlogreg.training.training_set import Run, TrainingSet


@pytree
class TracedRun:
    """The arguments of `run_to_the_end`."""

    rows: Rows
    config: StepConfig
    first_theta: Array  # (K, D + 1)
    null_objective: Array  # the cross-entropy where all the logits are zero; NaN if the input makes no sense
    seed: Array
    max_steps: Array
    gap_estimator: Task | None  # None unless there is a `tol`
    sampling: Sampling = static()
    interval: int | None = static()  # steps between evaluations; None for one evaluation at the end
    n_entries: int = static()  # of the history
    null_is_at_zero: bool = static()  # whether `null_objective` is the objective at theta = 0
    fixed_steps: int | None = static(default=None)  # `max_steps`, for a loop of known length that autodiff can follow

    @classmethod
    def of(
        cls, rows: Rows, training: TrainingSet, options: RunOptions, penalty: Penalty, n_entries: int
    ) -> "TracedRun":
        """Return the arguments for a run on `rows`, which are the data of `training`."""
        config = replace(training.config_of(options, penalty), counts_evaluations=False)  # a `Solution` has no passes
        evaluated = options.evaluation_steps(rows.shape[0])
        makes_sense = (training.weights[0] > 0) & xp.all(xp.asarray(config.penalty.l2) >= 0)
        return cls(
            rows,
            config,
            training.first_theta(config.penalty),
            xp.where(makes_sense, training.null_losses()[0] / config.divisor, np.nan),
            xp.asarray(options.seed, dtype=np.int32),
            xp.asarray(options.most_steps, dtype=np.int32),
            None if options.takes_every_step else gap_estimator_of(training, Run(options, config, 0)),
            sampling_of(training, options),
            evaluated.interval if isinstance(evaluated, RegularSteps) else None,
            n_entries,
            training.loss_at_zero_is_null_loss(options),
        )

    def objective_at(self, theta: Array) -> Array:
        """Return the objective on all the rows."""
        (loss,) = self.rows.total(loss_of_block, self.config.loss, theta[None])
        return loss.squeeze() / self.config.divisor + self.config.penalty_at(theta)


class TracedEnd(NamedTuple):
    """How a traced run has ended."""

    theta: Array  # (K, D + 1)
    objective: Array
    status: jax.Array
    steps: jax.Array
    history: jax.Array
    estimate: State | None  # of the gap, at the last evaluation


class _Carry(NamedTuple):
    state: RunState
    step: Array
    progress: Progress  # of a group of one run
    history: jax.Array
    estimate: State | None


def run_to_the_end(run: TracedRun) -> TracedEnd:
    """Return the run once it has a status."""

    def to_the_next_evaluation(carry: _Carry) -> _Carry:
        state, step = _advance(run, carry.state, carry.step)
        theta = run.config.theta_of(state)
        updated = _observe(run, carry._replace(state=state, step=step), theta, run.objective_at(theta))
        return select(carry.progress.status[0] == RUNNING, like(carry, updated), carry)

    carry = _start(run)
    if run.fixed_steps is None:
        carry = while_any(lambda carry: carry.progress.status[0] == RUNNING, carry, to_the_next_evaluation)
    else:
        n_evaluations = math.ceil(run.fixed_steps / (run.interval or run.fixed_steps or 1))
        carry = repeat(n_evaluations, to_the_next_evaluation, carry)
    returned, status, steps = jax.tree.map(lambda array: array[0], final(carry.progress, run.rows.dtype))
    if run.gap_estimator is not None:
        status = jnp.squeeze(checked_status(run.gap_estimator, returned.theta[None], status.reshape(1, 1, 1), steps)[0])
    return TracedEnd(returned.theta, returned.objective, status, steps, carry.history, carry.estimate)


def _start(run: TracedRun) -> _Carry:
    """Return the carry at step 0, whose objective is the first entry of the history."""
    theta, step = jnp.asarray(run.first_theta), jnp.int32(0)
    objective, objective_at_zero = run.objective_at(theta), run.null_objective
    if not run.null_is_at_zero:
        objective_at_zero = run.objective_at(jnp.zeros_like(theta)) + 0 * run.null_objective  # which may be NaN
    valid = jnp.isfinite(jnp.maximum(objective, objective_at_zero))

    found, limits = _evaluation(step, objective, theta), Limits(run.max_steps)
    first = jax.tree.map(lambda array: array[:, 0], found)
    progress = before_the_start(first, stop_gradient(objective_at_zero), valid[None], limits)
    progress = update_progress(progress, found, jnp.full((1, 1), RUNNING, np.int32), limits)
    history = jnp.full(max(run.n_entries, 1), np.nan, run.rows.dtype).at[0].set(objective)
    estimate = None
    if run.gap_estimator is not None:
        estimate = jax.tree.map(jnp.asarray, begin(run.gap_estimator, WarmStart(theta[None])))
    return _Carry(run.config.first_state(as_layer(theta)), step, progress, history, estimate)


def _advance(run: TracedRun, state: RunState, step: Array) -> tuple[RunState, Array]:
    """Return the state at the next evaluation, and the number of steps there."""
    interval, sampling = run.interval or run.fixed_steps, run.sampling
    most = max(1, min(costs.MOST_STEPS_IN_A_TRACED_SCAN, costs.MOST_CELLS_IN_A_SEGMENT // (sampling.size or 1)))
    length = equal_chunk_size(interval, most) if interval else most
    stop = jnp.minimum(step + interval, run.max_steps) if interval else jnp.asarray(run.max_steps)
    source = BatchSource(run.rows, sampling, run.rows.shape[1])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_scan(stop: Array, reached: tuple[Array, RunState]) -> tuple[Array, RunState]:
        step, state = reached
        counts = step + jnp.arange(length, dtype=np.int32)
        batches = draw_batches(sampling, run.rows, run.seed, counts)
        return step + length, take_steps(run.config, state, source, batches, counts, stop)

    n_scans = math.ceil(interval / length) if interval else -(-stop // length)
    _, state = repeat(n_scans, functools.partial(one_scan, stop), (step, state))
    return state, stop


def _observe(run: TracedRun, carry: _Carry, theta: Array, objective: Array) -> _Carry:
    """Return the carry after one evaluation. One at which the run has blown up changes only the status."""
    estimate, verdict = carry.estimate, jnp.full((1, 1), RUNNING, np.int32)
    if run.gap_estimator is not None and estimate is not None:
        estimate = _estimated_gap(run.gap_estimator, estimate, theta, carry.step)
        status = estimate.verdict.status.reshape(1, 1)
        verdict = jnp.where(status == Status.MAX_STEPS, verdict, status)  # which the run's own limit gives
    found = _evaluation(carry.step, objective, theta)
    progress = update_progress(carry.progress, found, verdict, Limits(run.max_steps))

    entry, remainder = jnp.divmod(carry.step, run.interval or run.fixed_steps or 1)
    history = carry.history.at[jnp.where(remainder == 0, entry, run.n_entries)].set(objective, mode="drop")
    before = carry.history, carry.estimate
    history, estimate = select(progress.status[0] == Status.DIVERGED, before, like(before, (history, estimate)))
    return carry._replace(progress=progress, history=history, estimate=estimate)


def _estimated_gap(task: Task, last: State, theta: Array, step: Array) -> State:
    """Return the estimator's state at theta, after a review if one is due there."""
    state = moved_to(task, last, task.problem.evaluate(theta[None]), step.reshape(1, 1, 1))
    return when(state.paused & (task.stopping.tol > 0), lambda: like(state, review(task, state)), state)


def _evaluation(step: Array, objective: Array, theta: Array) -> Evaluation:
    """Return one evaluation of one run, with the leading axes (1, 1)."""
    return jax.tree.map(lambda array: array[None, None], Evaluation(step, objective, jnp.zeros_like(objective), theta))
