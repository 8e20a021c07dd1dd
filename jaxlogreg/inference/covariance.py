"""The covariance of a fit: Laplace's H⁻¹, or the sandwich H⁻¹ M H⁻¹."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, compiled, matmul, xp
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.solvers.metrics.base import sum_to_zero
from jaxlogreg.solvers.metrics.full import GRAM_ROWS, FullMetric
from jaxlogreg.solvers.problem import Point, Problem

_CELLS_IN_CHUNK = 1 << 21


def covariance_of(
    problem: Problem, theta: Array, hessian: FullMetric, centre: Array, sandwich: bool, clusters: np.ndarray | None
) -> np.ndarray:
    """Of the parameters as they are reported. `theta` and `hessian` are for the rows x - centre."""
    # H⁻¹ = Σ d dᵀ over these directions. M is summed along them, where it is near the identity.
    directions = sum_to_zero(np.array(hessian.factor.root).T.reshape(-1, *theta.shape), theta.shape[:-1])
    directions[..., -1] *= problem.data.intercept
    root = shift_origin(directions, -centre).reshape(len(directions), -1)
    if not sandwich:
        return np.asarray(root.T @ root)
    if clusters is None:
        middle = problem.data.total(_squared_scores, problem.likelihood, theta, directions, least_rows=GRAM_ROWS)
    else:
        middle = _squared_cluster_scores(problem, theta, directions, clusters)
    return np.asarray(root.T @ middle @ root)


@compiled
def log_evidence(point: Point, hessian: FullMetric, intercept: Array) -> Array:
    """-L + (D/2) ln(l2 / 2π) + (P/2) ln 2π - ½ ln det H. A softmax has K - 1 such sets of parameters."""
    theta, l2, log_det = point.theta, hessian.l2, hessian.factor.log_det
    sets = 1
    if theta.ndim == 2:  # the set that all classes share keeps its prior, and integrates to 1
        sets, log_det = len(theta) - 1, log_det - xp.log(l2 + hessian.gauge).sum()
    return -point.value + sets * (xp.log(l2[:-1]).sum() + intercept * math.log(2 * math.pi)) / 2 - log_det / 2


def _scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    """(P, n): each row's gradient along each direction."""
    along = likelihood.residual(block.log_odds(theta), block.y) * block.times(directions)
    return along.sum(1) if likelihood.class_axis else along


def _squared_scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    scores = jnp.sqrt(block.weight) * _scores(block, likelihood, theta, directions)
    return matmul(scores, scores.T)


def _weighted_scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    return block.weight * _scores(block, likelihood, theta, directions)


def _squared_cluster_scores(problem: Problem, theta: Array, directions: Array, clusters: np.ndarray) -> np.ndarray:
    """Σ u uᵀ · C / (C - 1). The rows are visited cluster by cluster, so that no C x P table is needed."""
    rows = problem.data
    assert isinstance(rows, Rows)
    order = np.argsort(clusters, kind="stable").astype(np.int32)
    if rows.weight is not None:
        order = order[np.asarray(rows.weight)[order] > 0]
    first_rows = np.r_[True, np.diff(clusters[order]) != 0]
    n_clusters = int(first_rows.sum())
    if n_clusters < 2:
        raise ValueError("clusters has only one cluster, and cluster-robust errors need many")
    size = min(len(order), max(1, _CELLS_IN_CHUNK // theta.size))
    middle, unfinished = np.zeros((theta.size, theta.size)), np.zeros((theta.size, 1))
    for start in range(0, len(order), size):
        chunk = replace(rows, outputs=theta.size).take(
            Choice(np.resize(order[start : start + size], size), np.ones(size))
        )
        begins = np.r_[True, first_rows[start : start + size]]
        scores = np.asarray(chunk.per_row(_weighted_scores, problem.likelihood, theta, directions))[
            :, : len(begins) - 1
        ]
        sums = np.add.reduceat(np.hstack([unfinished, scores]), np.flatnonzero(begins), axis=1)
        middle, unfinished = middle + sums[:, :-1] @ sums[:, :-1].T, sums[:, -1:]
    return (middle + unfinished @ unfinished.T) * n_clusters / (n_clusters - 1)
