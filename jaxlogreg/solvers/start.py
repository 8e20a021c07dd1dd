"""Where a fit starts: its theta, a sample of the rows, and a first preconditioner."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Sample
from jaxlogreg.members import count_members, shared_if_equal
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.runtime.control import select, when
from jaxlogreg.solvers.convergence.guards import draw_sample, is_representative
from jaxlogreg.solvers.preconditioners import Preconditioner
from jaxlogreg.solvers.preconditioners.class_blocks import ClassBlocks
from jaxlogreg.solvers.state import WarmStart
from jaxlogreg.solvers.task import Task

_WILD = 1.1  # times the objective at the cold start


def initial_theta(task: Task, init: Params | None) -> tuple[Array, Array]:
    """Return (theta, whether it is the cold start). A wild `init` has no curvature to steer by, and is passed over."""
    cold = task.cold_start()
    if init is None:
        return cold, np.True_
    data, penalty = task.problem.data, task.problem.penalty
    theta = shift_origin(to_theta(init), task.centre) * (np.arange(cold.shape[-1]) < data.shape[1] + data.intercept)
    theta = penalty.centred(penalty.project(theta))
    problem = task.on(data.preview(task.plan.sample_size) if task.plan.sample_size else None)
    wild = problem.evaluate(theta).value > _WILD * problem.evaluate(cold).value
    return select(wild, cold, theta), wild


def with_preconditioner(task: Task, start: WarmStart) -> WarmStart:
    """Return the start with a first preconditioner, and with the sample that it was measured on.

    The members of a batch share the sample and the sums, which are those of all the rows at a typical theta. Each
    adds its own penalty, and scales the result to its own rows. Newton's method needs each member's own Hessian.
    """
    if start.preconditioner is not None:
        return start
    if task.method.measures_hessian or task.plan.preconditioner is ClassBlocks or count_members(start.theta) == 1:
        if not task.plan.sample_size:
            return start._replace(sample=None, preconditioner=task.measure(None, start.theta))
        sample, _, preconditioner = _sample_and_sums(task, start.theta, start.sample)
        return start._replace(sample=sample, preconditioner=preconditioner)

    # A preconditioner asks only where L1 is, and not how strong. So the members of an L1 path can share its factors.
    penalty = shared_if_equal(task.problem.penalty.with_strength(xp.sign(task.problem.penalty.strength)))
    weakest = penalty.with_strength(penalty.strength.min(0, keepdims=True))
    weakest, data = replace(weakest, l2=penalty.l2.min(0, keepdims=True)), task.problem.data
    pooled = replace(
        task, problem=replace(task.problem, data=data.pooled(), penalty=weakest), totals=task.pooled_totals
    )
    own_targets = data.variant is not None and data.variant.labels is not None and data.variant.counts is None
    typical = pooled.cold_start()[:1] if own_targets else start.theta.mean(0, keepdims=True)
    sample, sums, preconditioner = _sample_and_sums(pooled, typical, start.sample)
    if count_members(penalty) > 1:
        preconditioner = task.plan.preconditioner.of(replace(pooled.on(sample), penalty=penalty), typical, sums)
    own = task.totals.curvature
    scale = xp.where(own > 0, pooled.totals.curvature / own, 1)
    return start._replace(sample=sample, preconditioner=preconditioner, scale=scale)


def with_placeholder(task: Task, start: WarmStart) -> WarmStart:
    """Return a traced start with a uniform sample, and zeros in the shapes of the preconditioner."""
    sample = task.problem.data.preview(task.plan.sample_size) if task.plan.sample_size else None
    shapes = jax.eval_shape(lambda: task.measure(sample, start.theta))
    return start._replace(sample=sample, preconditioner=jax.tree.map(jnp.zeros_like, shapes))


def _sample_and_sums(task: Task, theta: Array, tried: Sample | None) -> tuple[Sample | None, Any, Preconditioner]:
    """Return (a sample, the preconditioner's sums on it, the preconditioner). The sample is uniform if that will do."""
    kind, size = task.plan.preconditioner, task.plan.sample_size

    def measured(sample: Sample | None) -> tuple[Sample | None, Any, Preconditioner]:
        problem = task.on(sample)
        sums = kind.sums(problem, theta)
        return sample, sums, kind.of(problem, theta, sums)

    if not size or tried is not None:
        return measured(tried if size else None)
    preview, _, preconditioner = uniform = measured(task.problem.data.preview(size))
    adequate = is_representative(task, preview, theta, preconditioner)
    return when(~adequate, lambda: measured(draw_sample(task.on(None), theta, preconditioner, size)), uniform)
