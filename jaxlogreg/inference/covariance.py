"""The covariance of a fit: Laplace's H⁻¹, or the sandwich H⁻¹ M H⁻¹."""

import math

import numpy as np

from jaxlogreg.arrays import Array, matmul, matmul_transposed, weighted_gram, xp
from jaxlogreg.data.block import Block
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sampling import Choice
from jaxlogreg.matrix.indexing import scatter_sum
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.objective.sums import outer_by_row
from jaxlogreg.programs import fetch
from jaxlogreg.solvers.preconditioners.base import sum_to_zero
from jaxlogreg.solvers.preconditioners.full import Hessian
from jaxlogreg.solvers.problem import Point, Problem

_CELLS_IN_CHUNK = 1 << 21


def covariance_of(
    problem: Problem, theta: Array, hessian: Hessian, centre: Array, sandwich: bool, clusters: np.ndarray | None
) -> np.ndarray:
    """Of the parameters as they are reported. `theta` and `hessian` are for the rows x - centre."""
    # H⁻¹ = Σ d dᵀ over these directions. M is summed along them, where it is near the identity.
    directions = sum_to_zero(np.array(hessian.factor.root).T.reshape(-1, *theta.shape), theta.shape[:-1])
    directions[..., -1] *= problem.data.intercept
    root = shift_origin(directions, -centre).reshape(len(directions), -1)
    if not sandwich:
        return np.asarray(root.T @ root)
    directions = directions.reshape(len(directions), -1)
    if clusters is None:
        middle = problem.data.total(_squared_scores, problem.likelihood, theta, directions, gram=theta.size)
    else:
        middle = _squared_cluster_scores(problem, theta, directions, clusters)
    return np.asarray(root.T @ middle @ root)


def log_evidence(point: Point, hessian: Hessian, intercept: Array) -> Array:
    """-L + (D/2) ln(l2 / 2π) + (P/2) ln 2π - ½ ln det H. A softmax has K - 1 such sets of parameters."""
    theta, l2, log_det = point.theta, hessian.l2, hessian.factor.log_det
    sets = 1
    if theta.ndim == 2:  # the set that all classes share keeps its prior, and integrates to 1
        sets, log_det = len(theta) - 1, log_det - xp.log(l2 + hessian.gauge).sum()
    return -point.value + sets * (xp.log(l2[:-1]).sum() + intercept * math.log(2 * math.pi)) / 2 - log_det / 2


def _scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    """(n, P): each row's gradient along each direction."""
    residual = likelihood.residual(block.log_odds(theta), block.y)
    return matmul_transposed(outer_by_row(residual.reshape(-1, len(block.y)), block.to_array()), directions)


def _squared_scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    return weighted_gram(_scores(block, likelihood, theta, directions), block.weight)


def _squared_cluster_scores(problem: Problem, theta: Array, directions: Array, clusters: np.ndarray) -> np.ndarray:
    """Σ u uᵀ · C / (C - 1). The rows are visited cluster by cluster, so that no C x P table is needed."""
    rows = problem.data
    assert isinstance(rows, Rows)
    order = np.argsort(clusters, kind="stable").astype(np.int32)
    first_rows = np.r_[True, np.diff(clusters[order]) != 0]
    size = min(1 << len(order).bit_length(), max(1, (_CELLS_IN_CHUNK << 3 * rows.placement.accelerated) // theta.size))
    model = problem.likelihood, *rows.constants(theta, directions)
    state = np.zeros((theta.size + 1, theta.size + 1), rows.dtype), np.zeros(theta.size + 1, rows.dtype)
    for start in range(0, len(order), size):
        chunk = order[start : start + size]
        places = np.cumsum(np.pad(first_rows[start : start + size], (0, size - len(chunk))), dtype=np.int32)
        choice = Choice(np.resize(chunk, size), np.arange(size) < len(chunk))
        state = rows.compute(_add_clusters, rows.take(choice), model, places, state)
    sums, last = fetch(state)
    sums = sums + np.outer(last, last)
    n_clusters = round(sums[-1, -1])
    return np.asarray(sums[:-1, :-1] * n_clusters / (n_clusters - 1))


def _add_clusters(rows: Rows, model: tuple[Likelihood, Array, Array], places: Array, state: Array) -> Array:
    """`state` is (Σ u uᵀ, the u of the cluster in hand), which is that of the rows at place 0.

    Each u ends in a 1 if its cluster has any weight, so that the sum counts the clusters too.
    """
    block, (sums, in_hand) = rows.whole(), state
    by_row = block.weight * xp.concatenate([_scores(block, *model).T, xp.ones_like(block.weight)[None]])
    clusters = np.arange(len(places) + 1)
    u = scatter_sum(by_row, places, len(clusters)) + in_hand[:, None] * (clusters == 0)
    u = xp.concatenate([u[:-1], xp.sign(u[-1:])])
    finished = u * (clusters < places[-1])
    return sums + matmul(finished, finished.T), u[:, places[-1]]
