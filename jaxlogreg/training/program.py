"""The compiled program of a sweep: one segment of steps for one run, and `vmap` of that.

A segment is a few *parts*, each a scan of the same length. The parameters are saved after each part, so that they can
be evaluated afterwards, all together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.objective.params import Params
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.hardware import Effort
from jaxlogreg.runtime.programs import compiled_with
from jaxlogreg.training.batches import BatchIndices, BatchSource, Sampling, draw_batches
from jaxlogreg.training.config import RunState, StepConfig
from jaxlogreg.training.rules import Objectives
from jaxlogreg.training.stacking import map_over_runs
from jaxlogreg.training.step import take_steps


class StepRange(NamedTuple):
    """The steps of one segment."""

    counts: Array  # (parts, steps): the number of each step, from 0 at the start of the run
    stops: Array  # (parts,): the first step that each part does not take
    n_parts: Array  # that take any step; the rest only keep the shapes fixed
    kept: Array  # the parts whose parameters are returned: all of them, or only the last that takes a step


class RunInputs(NamedTuple):
    """What the program needs of each run, beside its state."""

    config: StepConfig
    lazy_config: StepConfig | None  # for lazy updates: the same, with a rule for only the columns of a batch
    seed: Array
    batches: BatchIndices | None  # (parts, steps, ...), or None if the program is to draw them from the seed


class Advanced(NamedTuple):
    """A run after a segment."""

    state: RunState
    thetas: jax.Array  # (kept, K, D + 1): the parameters after each part that is kept
    penalties: jax.Array  # (parts,): the penalty at each theta, or NaN if that theta is not finite
    evaluations: jax.Array | None  # (parts, 3): the state's after each part


# Untuned, an H100 took up to 50 times as long over the product that gives a batch's gradient.
@compiled_with(Effort(costs.OPTIMISATION_LEVEL_OF_STEPS, tunes_products=True))
def advance_runs(
    sampling: Sampling, data: Rows | Sharded, steps: StepRange, inputs: RunInputs, states: RunState
) -> Advanced:
    """Return each run after a segment. `inputs`, `states` and the result have the runs along their first axis."""
    states = states._replace(optimiser_state=_shared_where_possible(inputs.config, states))

    def on_one_device(rows: Rows, steps: StepRange, inputs: RunInputs, states: RunState) -> Advanced:
        return map_over_runs(functools.partial(advance_run, sampling, rows, steps), inputs, states)

    if isinstance(data, Sharded):
        return data.on_each(on_one_device, steps, inputs, states)
    return on_one_device(data, steps, inputs, states)


def advance_run(sampling: Sampling, rows: Rows, steps: StepRange, inputs: RunInputs, state: RunState) -> Advanced:
    """Return one run after a segment. At step 0 its optimiser is initialised here, which saves a second program."""
    config, step_config, batches = inputs.config, inputs.lazy_config or inputs.config, inputs.batches
    state = jax.tree.map(functools.partial(jnp.where, steps.counts[0, 0] == 0), config.first_state(state.params), state)
    n_features, outputs = state.params.coef.shape
    source = BatchSource(rows, sampling, n_features)

    def take_part(part: Array, so_far: Advanced) -> Advanced:
        own_batches, counts, stop = jax.tree.map(lambda array: array[part], (batches, steps.counts, steps.stops))
        if own_batches is None:
            own_batches = draw_batches(sampling, rows, inputs.seed, counts)
        state = take_steps(step_config, so_far.state, source, own_batches, counts, stop)
        theta = config.theta_of(state)
        thetas = so_far.thetas.at[jnp.minimum(part, len(steps.kept) - 1)].set(theta)
        penalties = so_far.penalties.at[part].set(step_config.penalty_at(theta))
        evaluations = None if so_far.evaluations is None else so_far.evaluations.at[part].set(state.evaluations)
        return Advanced(state, thetas, penalties, evaluations)

    most_parts = len(steps.stops)
    thetas = jnp.zeros((len(steps.kept), outputs, n_features + 1), rows.dtype)
    evaluations = None if state.evaluations is None else jnp.tile(state.evaluations, (most_parts, 1))
    start = Advanced(state, thetas, jnp.zeros(most_parts, rows.dtype), evaluations)
    return jax.lax.fori_loop(0, 1 if most_parts == 1 else steps.n_parts, take_part, start)


def _shared_where_possible(configs: StepConfig, states: RunState) -> Any:
    """Return the optimisers' states, with one copy of each leaf that must be equal in all the runs.

    A step counter is such a leaf. If it were batched, `vmap` would turn a `lax.cond` on it into a select, and a rare
    branch of the optimiser would run at every step. JAX itself says which leaves need a batch axis, when it traces a
    scan of updates under `vmap`.
    """
    if len(states.params.coef) == 1:
        return states.optimiser_state
    differs: list[Any] = []

    @jax.custom_batching.custom_vmap
    def note_batch_axes(params: Params, optimiser_state: Any) -> Params:
        return params

    @note_batch_axes.def_vmap
    def _(_size: int, is_batched: list[Any], params: Params, optimiser_state: Any) -> tuple[Params, Any]:
        differs.append(is_batched[1])
        return params, is_batched[0]

    def some_updates(config: StepConfig, first: Params) -> Params:
        value, gradient = first.intercept[0], first  # stand-ins, which differ between the runs as the real ones do

        def update(carry: tuple[Params, Any], count: Array) -> tuple[tuple[Params, Any], None]:
            return config.rule.update(*carry, value, gradient, count, Objectives.constant(value, gradient)), None

        carry, _ = jax.lax.scan(update, (first, config.rule.init(first)), np.arange(2, dtype=np.int32))
        return note_batch_axes(*carry)

    jax.eval_shape(functools.partial(map_over_runs, some_updates), configs, states.params)
    return jax.tree.map(lambda leaf, own: leaf if own else leaf[:1], states.optimiser_state, differs[0])
