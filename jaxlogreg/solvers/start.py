"""The start of a fit: the first theta, a sample of the rows, and the first preconditioner."""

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
from jaxlogreg.solvers.preconditioners.low_rank import LowRank
from jaxlogreg.solvers.state import WarmStart
from jaxlogreg.solvers.task import Task

_WORST_USABLE_INIT = 1.1  # the objective at `init`, as a multiple of the objective at the cold start


def initial_theta(task: Task, init: Params | None) -> tuple[Array, Array]:
    """Return (the first theta, whether that is the cold start).

    An `init` whose objective is clearly worse than the cold start's is ignored, because the loss may have no curvature
    there to guide the steps.
    """
    cold = task.cold_start()
    if init is None:
        return cold, np.True_
    data = task.problem.data
    penalty = task.problem.penalty
    in_model = np.arange(cold.shape[-1]) < data.shape[1] + data.intercept  # without an intercept, the last is zero
    theta = shift_origin(to_theta(init), task.centre) * in_model
    theta = penalty.centred(penalty.project(theta))
    problem = task.on(data.preview(task.plan.sample_size) if task.plan.sample_size else None)
    unusable = problem.evaluate(theta).value > _WORST_USABLE_INIT * problem.evaluate(cold).value
    return select(unusable, cold, theta), unusable


def with_preconditioner(task: Task, start: WarmStart) -> WarmStart:
    """Return the start with a first preconditioner, and with the sample on which that was measured.

    Members that are solved together share the sample and the sums over it. The sums are taken on the pooled rows, at a
    typical theta. Each member then adds its penalty, and scales the result to the curvature of its rows. Newton's
    method, `ClassBlocks` and `LowRank` measure each member separately.
    """
    if start.preconditioner is not None:
        return start
    measures_each_member = task.method.measures_hessian or task.plan.preconditioner in (ClassBlocks, LowRank)
    if measures_each_member or count_members(start.theta) == 1:
        if not task.plan.sample_size:
            return start._replace(sample=None, preconditioner=task.measure(None, start.theta))
        sample, _, preconditioner = _sample_and_sums(task, start.theta, start.sample)
        return start._replace(sample=sample, preconditioner=preconditioner)

    # A preconditioner depends on which columns have L1, but not on its strength. So an L1 path can share the factors.
    penalty = shared_if_equal(task.problem.penalty.with_strength(xp.sign(task.problem.penalty.strength)))
    weakest = penalty.with_strength(penalty.strength.min(0, keepdims=True))
    weakest = replace(weakest, l2=penalty.l2.min(0, keepdims=True))
    data = task.problem.data
    pooled_problem = replace(task.problem, data=data.pooled(), penalty=weakest)
    pooled = replace(task, problem=pooled_problem, totals=task.pooled_totals)
    separate_targets = data.variant is not None and data.variant.labels is not None and data.variant.counts is None
    typical = pooled.cold_start()[:1] if separate_targets else start.theta.mean(0, keepdims=True)
    sample, sums, preconditioner = _sample_and_sums(pooled, typical, start.sample)
    if count_members(penalty) > 1:
        preconditioner = task.plan.preconditioner.of(replace(pooled.on(sample), penalty=penalty), typical, sums)
    curvature = task.totals.curvature
    scale = xp.where(curvature > 0, pooled.totals.curvature / curvature, 1)
    return start._replace(sample=sample, preconditioner=preconditioner, scale=scale)


def with_placeholder(task: Task, start: WarmStart) -> WarmStart:
    """Return a traced start with a uniform sample, and zeros in the shapes of the preconditioner."""
    sample = task.problem.data.preview(task.plan.sample_size) if task.plan.sample_size else None
    shapes = jax.eval_shape(lambda: task.measure(sample, start.theta))
    return start._replace(sample=sample, preconditioner=jax.tree.map(jnp.zeros_like, shapes))


def _sample_and_sums(task: Task, theta: Array, tried: Sample | None) -> tuple[Sample | None, Any, Preconditioner]:
    """Return (a sample, the preconditioner's sums on that sample, the preconditioner).

    A sample that was `tried` before is used again. Otherwise the sample is uniform if a uniform one is representative,
    and is drawn by leverage if not.
    """
    kind = task.plan.preconditioner
    size = task.plan.sample_size

    def measured(sample: Sample | None) -> tuple[Sample | None, Any, Preconditioner]:
        problem = task.on(sample)
        sums = kind.sums(problem, theta)
        return sample, sums, kind.of(problem, theta, sums)

    if not size or tried is not None:
        return measured(tried if size else None)
    uniform = measured(task.problem.data.preview(size))
    preview, _, preconditioner = uniform
    adequate = is_representative(task, preview, theta, preconditioner)
    return when(~adequate, lambda: measured(draw_sample(task.on(None), theta, preconditioner, size)), uniform)
