"""A whole run as one traced function, for `solve`. It takes the same steps as the host's loop."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree, static, stop_gradient, xp
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.runtime.control import like, repeat, select, when, while_any
from jaxlogreg.solvers.convergence.gap_estimate import moved_to
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.convergence.wide_separation import checked_status
from jaxlogreg.solvers.rounds import begin
from jaxlogreg.solvers.state import State, WarmStart
from jaxlogreg.solvers.status import RUNNING, Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.batches import Drawn, Feed, Sampling, row_numbers
from jaxlogreg.training.looks import loss_of_block
from jaxlogreg.training.member import first_theta, gauge_of, has_risen, is_sound
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.recipe import Recipe, Run, as_layer
from jaxlogreg.training.sampler import sampling_of
from jaxlogreg.training.step import stretch
from jaxlogreg.training.training_set import TrainingSet

_MOST_STEPS = 256  # in a stretch
_MOST_ROW_NUMBERS = 1 << 22


@pytree
class TracedRun:
    rows: Rows
    recipe: Recipe
    theta: Array  # (K, P), at the start
    null_value: Array  # the cross-entropy at zero; NaN if the input makes no sense
    seed: Array
    max_steps: Array
    gauge: Task | None  # where tol > 0
    sampling: Sampling = static()
    stride: int | None = static()  # steps between looks; None for one at the end
    n_entries: int = static()  # of the history
    null_value_is_exact: bool = static()  # it is not for another loss, or with offsets
    fixed_steps: int | None = static(default=None)  # `max_steps`, for a loop of known length that autodiff can follow

    @classmethod
    def of(
        cls, training: TrainingSet, options: RunOptions, penalty: Penalty, init: Params | None, n_entries: int
    ) -> "TracedRun":
        rows, recipe = as_rows(training.data), training.recipe(options, penalty)
        weight = training.totals.weight.squeeze()
        makes_sense = (weight > 0) & xp.all(xp.asarray(recipe.penalty.l2) >= 0)
        return cls(
            rows,
            recipe,
            first_theta(training, recipe, init),
            xp.where(makes_sense, weight * math.log(training.n_classes) / recipe.divisor, np.nan),
            xp.asarray(options.seed, dtype=np.int32),
            xp.asarray(options.most_steps, dtype=np.int32),
            None if options.every_step else gauge_of(training, recipe, options),
            sampling_of(training, options),
            options.stride(rows.shape[0]),
            n_entries,
            training.loss_at_zero_is_known(options),
        )


class Traced(NamedTuple):
    """Where a traced run stands."""

    run: Run
    steps: jax.Array
    theta: Array  # at the latest look at which it was sound,
    value: Array  # and the objective there
    status: jax.Array
    history: jax.Array
    gauged: State | None


def run_to_the_end(given: TracedRun) -> Traced:
    """Return the run once it has a status."""
    rows, recipe, gauge = given.rows, given.recipe, given.gauge
    stride = given.stride or given.fixed_steps
    most = max(1, min(_MOST_STEPS, _MOST_ROW_NUMBERS // (given.sampling.size or 1)))
    length = math.ceil(stride / math.ceil(stride / most)) if stride else most

    def value_at(theta: Array) -> Array:
        return rows.total(loss_of_block, recipe.loss, theta[None])[0].squeeze() / recipe.divisor + recipe.penalty_at(
            theta
        )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_stretch(stop: Array, at: tuple[Array, Run]) -> tuple[Array, Run]:
        counts = at[0] + jnp.arange(length, dtype=np.int32)
        drawn = (
            Drawn(row_numbers(given.sampling, rows.shape[0], given.seed, counts)) if given.sampling.size else Drawn()
        )
        feed = Feed(rows, drawn, given.sampling, rows.shape[1])
        return at[0] + length, stretch(recipe, at[1], feed, counts, stop)

    def look(at: Traced) -> Traced:
        value = value_at(theta := recipe.theta_of(at.run))
        entry = jnp.where(at.steps % (stride or 1) == 0, at.steps // (stride or 1), given.n_entries)
        seen = at._replace(theta=theta, value=value, history=at.history.at[entry].set(value, mode="drop"))
        if gauge is not None and at.gauged is not None:
            state = moved_to(gauge, at.gauged, gauge.problem.evaluate(theta[None]), at.steps.reshape(1, 1, 1))
            state = when(state.paused & (gauge.stopping.tol > 0), lambda: like(state, review(gauge, state)), state)
            seen = seen._replace(gauged=state, status=jnp.squeeze(state.verdict.status))
        ended = (at.steps >= given.max_steps) & ((seen.status == RUNNING) | (seen.status == Status.MAX_STEPS))
        ending = jnp.where(has_risen(value, ceiling, rows.dtype), np.int32(Status.DIVERGED), np.int32(Status.MAX_STEPS))
        seen = seen._replace(status=jnp.where(ended, ending, seen.status))
        return select(is_sound(value, first), like(at, seen), at._replace(status=jnp.int32(Status.DIVERGED)))

    def to_the_next_look(at: Traced) -> Traced:
        stop = jnp.minimum(at.steps + stride, given.max_steps) if stride else jnp.asarray(given.max_steps)
        n_stretches = math.ceil(stride / length) if stride else -(-stop // length)
        run = repeat(n_stretches, functools.partial(one_stretch, stop), (at.steps, at.run))[1]
        return select(at.status == RUNNING, like(at, look(at._replace(run=run, steps=stop))), at)

    first = value_at(given.theta)
    at_zero = given.null_value
    if not given.null_value_is_exact:
        at_zero = value_at(jnp.zeros_like(given.theta)) + 0 * given.null_value
    ceiling = stop_gradient(jnp.maximum(first, at_zero))
    gauged = jax.tree.map(jnp.asarray, begin(gauge, WarmStart(given.theta[None]))) if gauge else None
    history = jnp.full(max(given.n_entries, 1), np.nan, rows.dtype).at[0].set(first)
    at = Traced(
        recipe.start(as_layer(given.theta)), jnp.int32(0), given.theta, first, jnp.int32(RUNNING), history, gauged
    )
    status = jnp.where(given.max_steps > 0, np.int32(RUNNING), np.int32(Status.MAX_STEPS))
    at = at._replace(status=jnp.where(jnp.isfinite(ceiling), status, np.int32(Status.INVALID_INPUT)))
    if given.fixed_steps is not None:
        return repeat(math.ceil(given.fixed_steps / (stride or 1)), to_the_next_look, at)
    at = while_any(lambda at: at.status == RUNNING, at, to_the_next_look)
    if gauge is None:
        return at
    checked, _ = checked_status(gauge, at.theta[None], at.status.reshape(1, 1, 1), at.steps)
    return at._replace(status=jnp.squeeze(checked))
