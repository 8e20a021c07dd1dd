"""Lazy updates, in which the optimiser is shown only the rows of the kernel for a batch's columns."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.objective.params import Params
from jaxlogreg.runtime.hardware import Effort
from jaxlogreg.runtime.programs import compiled_with, fetch, in_xla
from jaxlogreg.training.rules import Objectives, Rule, layer_like
from jaxlogreg.training.rules.tracing import Traces

_TRIAL_STEPS = 1024  # enough for a warm-up to get going, and for accumulated gradients to be applied
_ALWAYS, _ONCE, _NEVER = _TRIAL_COLUMNS = range(3)  # by how often they are in a batch; once is at the first step
_ROUNDING = 1e-4  # of a coefficient


class _Faults(NamedTuple):
    """The ways in which an optimiser can need the columns that a batch lacks."""

    moves_unseen: Array
    defers: Array
    reads_unseen: Array
    steps_another_point: Array


_EXPLANATIONS = _Faults(
    moves_unseen="moves coefficients that have no gradient, as weight decay and noise do",
    defers="keeps a gradient for a later step, as MultiSteps and apply_every do",
    reads_unseen="scales its steps by all the coefficients, as LAMB and Prodigy do",
    steps_another_point="keeps its true parameters in its state, as SAM and the schedule-free ones do",
)


def rule_for_columns(traces: Traces, solver: Any, like: Params, n_columns: int) -> Rule:
    """Return the rule of `solver` for parameters `like` these, but with a kernel of only `n_columns` rows."""
    return traces.rule_of(solver, layer_like(n_columns, like.coef.shape[1], like.coef.dtype))


def check_lazy(traces: Traces, solver: Any, like: Params) -> None:
    """Raise `ValueError` if the optimiser needs columns that a batch lacks, as a short trial on three columns shows."""
    rule, narrow = traces.rule_of(solver, like), rule_for_columns(traces, solver, like, len(_TRIAL_COLUMNS))
    narrow_kernel = len(_TRIAL_COLUMNS), like.coef.shape[1]
    for whole, part in zip(jax.tree.leaves(rule.state_shapes), jax.tree.leaves(narrow.state_shapes), strict=True):
        if part.shape != (narrow_kernel if whole.shape == like.coef.shape else whole.shape):
            raise ValueError(
                "lazy=True needs an optimiser whose state has an entry for each coefficient, as Adam's has"
            )
    start = np.zeros(narrow_kernel)
    start[_NEVER] = 1
    faults = fetch(in_xla(_trial, (), *in_dtype((narrow, start), like.coef.dtype)))
    for found, explanation in zip(faults, _EXPLANATIONS, strict=True):
        if found:
            raise ValueError(
                f"lazy=True shows the optimiser only a batch's columns, and this one {explanation}: leave out lazy"
            )


@compiled_with(Effort(cpu_level=0))  # it runs for a millisecond, so nearly all its cost is compiling
def _trial(rule: Rule, start: Array) -> _Faults:
    """Return the faults that show in two runs from the kernel `start`: an ordinary one, and a lazy one."""
    (coefs, lazy_coefs), (reported, _) = jax.vmap(functools.partial(_trial_run, rule, start))(np.array([False, True]))
    seen, lazily_seen = coefs[:, _ALWAYS], lazy_coefs[:, _ALWAYS]
    moved = (jnp.diff(seen, axis=0) != 0).any(1)  # at each step but the first, whose rate may be 0
    return _Faults(
        moves_unseen=(abs(coefs[:, _NEVER] - start[_NEVER]) > 0).any(),
        defers=moved.any() & ~moved[:2].all(),
        reads_unseen=(abs(seen - lazily_seen) > _ROUNDING * abs(seen)).any(),
        steps_another_point=(abs(reported - coefs) > 0).any(),
    )


def _trial_run(rule: Rule, start: Array, lazy: Array) -> tuple[Array, Array]:
    """Return the kernel after each step, and the kernel that a fit would report there."""
    columns, value = np.array(_TRIAL_COLUMNS)[:, None], jnp.ones((), start.dtype)
    slopes = jnp.linspace(1, 2, start.shape[1], dtype=start.dtype)

    def step(run: tuple[Params, Any], count: Array) -> tuple[tuple[Params, Any], tuple[Array, Array]]:
        in_batch = (columns == _ALWAYS) | ((columns == _ONCE) & (count == 0))
        gradient = Params(in_batch * slopes, slopes)

        def shown(leaf: Array) -> Array:
            return jnp.where(lazy & ~in_batch, jnp.zeros_like(leaf), leaf) if leaf.shape == start.shape else leaf

        params, state = jax.tree.map(shown, run)
        params, state = rule.update(params, state, value, gradient, count, Objectives.constant(value, gradient))
        return (params, state), (params.coef, rule.evaluated_at(params, state).coef)

    params = Params(start, jnp.zeros_like(slopes))
    return jax.lax.scan(step, (params, rule.init(params)), jnp.arange(_TRIAL_STEPS, dtype=np.int32))[1]
