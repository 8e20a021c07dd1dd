"""Counting how often an optimiser evaluates the objective, so that a history's passes include that work.

A line search evaluates inside a loop, and SVRG inside a branch, where a Python counter would see only the trace. So the
update is traced with each evaluation marked, and its jaxpr is then run with a counter carried through those loops and
branches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxlogreg.arrays import Array
from jaxlogreg.objective.params import Params
from jaxlogreg.training.rules import Objectives, ValueAndGradient

T = TypeVar("T")
Counted = tuple[Sequence[Array], Array]  # the outputs of some operations, and their counts

# Counts are vectors: (evaluations on the batch, evaluations on all the rows, operations that could not be followed).
NO_EVALUATIONS = np.zeros(3, np.int32)
_ON_THE_BATCH, _ON_ALL_THE_ROWS, UNKNOWN_EVALUATIONS = np.eye(3, dtype=np.int32)
_MARKS = {"objective_on_the_batch": _ON_THE_BATCH, "objective_on_all_the_rows": _ON_ALL_THE_ROWS}


def counted(update: Callable[[Objectives], T], objectives: Objectives) -> tuple[T, Array]:
    """Return `update(objectives)`, and the counts of the evaluations that it has made."""
    marked = Objectives(*map(_marked, _MARKS, objectives))
    traced, shapes = jax.make_jaxpr(lambda: update(marked), return_shape=True)()
    outputs, counts = _run(traced, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), counts


def passes_of(counts: np.ndarray, share_in_a_batch: float) -> np.ndarray:
    """Return the passes over the rows that some (..., 3) counts amount to, or NaN where they are not known."""
    on_the_batch, on_all_the_rows, unknown = np.moveaxis(counts, -1, 0)
    return np.where(unknown > 0, np.nan, on_the_batch * share_in_a_batch + on_all_the_rows)


def _marked(name: str, objective: ValueAndGradient) -> ValueAndGradient:
    """Return the objective as a function whose calls have `name` in a jaxpr."""

    def call(params: Params) -> tuple[Array, Params]:
        return objective(params)

    call.__name__ = name
    return jax.jit(call)


def _run(traced: Any, arguments: Sequence[Array]) -> Counted:
    """Evaluate a closed jaxpr, one equation at a time."""
    jaxpr, counts = traced.jaxpr, jnp.asarray(NO_EVALUATIONS)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def value_of(atom: Any) -> Array:
        return jnp.asarray(atom.val, cast(Any, atom.aval).dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        own = _fixed_counts(equation)
        if own[-1] and equation.primitive.name in _FOLLOWED:
            outputs, own = _FOLLOWED[equation.primitive.name](list(map(value_of, equation.invars)), equation.params)
            counts += own
        else:
            inputs = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, Literal)))
            alone = jaxpr.replace(constvars=[], invars=inputs, eqns=[equation], outvars=equation.outvars)
            outputs = jax.core.eval_jaxpr(alone, [], *map(value_of, inputs))
            counts = counts + own if own.any() else counts
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(value_of, jaxpr.outvars)), counts


def _fixed_counts(equation: Any) -> np.ndarray:
    """Return the evaluations in one equation. They are unknown if they depend on a branch or on a loop's condition."""
    if equation.params.get("name") in _MARKS:  # under the optimiser's own `vmap` it has several values
        return _MARKS[equation.params["name"]] * np.int32(equation.outvars[0].aval.size)
    bodies = [each for each in jax.tree.leaves(equation.params) if isinstance(each, Jaxpr | ClosedJaxpr)]
    counts = sum(map(_fixed_counts_in, bodies), NO_EVALUATIONS)
    if counts.any() and equation.primitive.name in ("cond", "while"):
        return UNKNOWN_EVALUATIONS
    return counts * equation.params["length"] if equation.primitive.name == "scan" else counts


def _fixed_counts_in(body: Any) -> np.ndarray:
    return sum(map(_fixed_counts, getattr(body, "jaxpr", body).eqns), NO_EVALUATIONS)


def _run_jit(inputs: list[Array], parameters: dict[str, Any]) -> Counted:
    return _run(parameters["jaxpr"], inputs)


def _run_cond(inputs: list[Array], parameters: dict[str, Any]) -> Counted:
    index, *operands = inputs
    branches = [functools.partial(_run, branch, operands) for branch in parameters["branches"]]
    found: Counted = jax.lax.switch(index, branches)
    return found


def _run_while(inputs: list[Array], parameters: dict[str, Any]) -> Counted:
    n_for_the_condition, n_for_the_body = parameters["cond_nconsts"], parameters["body_nconsts"]
    for_the_condition, inputs = inputs[:n_for_the_condition], inputs[n_for_the_condition:]
    for_the_body, first = inputs[:n_for_the_body], inputs[n_for_the_body:]

    def tested(carry: Sequence[Array], counts: Array) -> tuple[Array, Sequence[Array], Array]:
        """The condition may evaluate the objective too, so it is run where its counts can be carried."""
        (goes_on,), own = _run(parameters["cond_jaxpr"], [*for_the_condition, *carry])
        return goes_on, carry, counts + own

    def turn(state: tuple[Array, Sequence[Array], Array]) -> tuple[Array, Sequence[Array], Array]:
        _, carry, counts = state
        carry, own = _run(parameters["body_jaxpr"], [*for_the_body, *carry])
        return tested(carry, counts + own)

    _, outputs, counts = jax.lax.while_loop(lambda state: state[0], turn, tested(first, NO_EVALUATIONS))
    return outputs, counts


_FOLLOWED = {"jit": _run_jit, "cond": _run_cond, "while": _run_while}
