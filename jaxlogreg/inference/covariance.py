"""The covariance of a fit: Laplace's H⁻¹, or the sandwich H⁻¹ M H⁻¹."""

import math
from dataclasses import dataclass

import numpy as np

from jaxlogreg.arrays import Array, matmul, matmul_transposed, nonzero, weighted_gram, xp
from jaxlogreg.data.block import Block, Choice, rows_last
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.matrix.base import scatter_sum
from jaxlogreg.members import total
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import shift_origin, sum_to_zero
from jaxlogreg.objective.problem import Point, Problem
from jaxlogreg.objective.sums import outer_by_row
from jaxlogreg.runtime.programs import fetch
from jaxlogreg.solvers.preconditioners.hessian import Hessian

_CELLS_IN_CHUNK = 1 << 21
_NO_VARIANCE = 1e-10  # C clusters give M a rank of C - 1, but for the gradient that is left at the optimum
_PART_IN_ALIAS = 1e-4  # of the largest: a column with less has its part in a flat direction from rounding alone


@dataclass(frozen=True)
class Sandwich:
    """Which rows are independent draws, in M = Σ u uᵀ. Each u is one draw's gradient, with all its weights.

    By default a row is one draw, as under sampling weights, or with the trials behind a proportion.
    """

    clusters: np.ndarray | None = None  # a cluster is one draw
    class_factors: np.ndarray | None = None  # a row is as many draws as its weight before these class weights


def covariance_root(
    problem: Problem, theta: Array, hessian: Hessian, centre: Array, sandwich: Sandwich | None
) -> np.ndarray:
    """Return R, for the covariance R Rᵀ of the reported parameters. `theta` and `hessian` are about `centre`."""
    # H⁻¹ = Σ d dᵀ over these directions. M is summed along them, where it is near a multiple of the identity.
    directions = without_aliased(hessian, _directions(hessian)[~np.ravel(hessian.factor.null)])
    directions[..., -1] *= problem.data.intercept
    root = np.asarray(shift_origin(directions, -centre).reshape(len(directions), -1).T)
    if sandwich is None:
        return root
    directions = directions.reshape(len(directions), -1)
    if sandwich.clusters is None:
        model = problem.likelihood, theta, directions
        middle = problem.data.total(_squared_scores, sandwich.class_factors, *model, gram=theta.size)[0]
    else:
        middle = _squared_cluster_scores(problem, theta, directions, sandwich.clusters)
    return root @ root_of(middle, max(_NO_VARIANCE, problem.eps))


def root_of(matrix: np.ndarray, least: float) -> np.ndarray:
    """Return R with R Rᵀ = matrix. It leaves out eigenvalues of the correlations under `least` of the largest."""
    units = np.sqrt(np.diag(matrix))
    values, vectors = np.linalg.eigh(matrix / nonzero(units) / nonzero(units)[:, None])
    kept = values > least * values.max(initial=0)
    return np.asarray(units[:, None] * vectors[:, kept] * np.sqrt(values[kept]))


def without_aliased(hessian: Hessian, theta: Array) -> np.ndarray:
    """Return theta with the same log odds, and 0 for each column that those before it determine, as R's glm has it.

    The intercept counts as the first. The directions along which H is flat are eliminated from the last column back.
    """
    units = np.sqrt(nonzero(hessian.diagonal[0].max(0)))
    flat = (_directions(hessian)[np.ravel(hessian.factor.null)] * units).reshape(-1, len(units))
    theta, flat = np.array(theta), flat / abs(flat).max(initial=0)
    for column in reversed(range(len(units) - 1)):
        if len(flat) and abs(pivot := flat[abs(flat[:, column]).argmax()])[column] > _PART_IN_ALIAS:
            theta -= theta[..., [column]] * (pivot / pivot[column]) * (units[column] / units)
            flat = flat - flat[:, [column]] * (pivot / pivot[column])
    return theta


def _directions(hessian: Hessian) -> np.ndarray:
    return np.asarray(sum_to_zero(np.array(hessian.factor.root[0]).T.reshape(-1, *hessian.diagonal.shape[1:])))


def log_evidence(problem: Problem, point: Point, hessian: Hessian) -> Array:
    """Return -L + (D/2) ln(l2 / 2π) + (P/2) ln 2π - ½ ln det H. K > 2 classes have K - 1 such sets of parameters."""
    l2, log_det, sets = hessian.l2, hessian.factor.log_det(), problem.likelihood.n_classes - 1
    if sets > 1:  # the set that all classes share keeps its prior, and integrates to 1
        log_det = log_det - total(np.log(l2 + hessian.shift_curvature))
    of_prior = total(np.log(l2[..., :-1])) + problem.data.intercept * math.log(2 * math.pi)
    return -point.value + sets * of_prior / 2 - log_det / 2


def _scores(block: Block, likelihood: Likelihood, theta: Array, directions: Array) -> Array:
    """Return each row's gradient along each direction, (n, Q)."""
    _, residual = likelihood.loss_and_residual(block.log_odds(theta), block.y)
    return matmul_transposed(outer_by_row(residual, block.to_array())[0], directions)


def _squared_scores(
    block: Block, class_factors: Array | None, likelihood: Likelihood, theta: Array, directions: Array
) -> Array:
    """Return Σ draws · (weight / draws)² g gᵀ. See `Sandwich`."""
    of_a_draw = block.weight if class_factors is None else xp.take(class_factors, block.y.astype(np.int32))
    return weighted_gram(_scores(block, likelihood, theta, directions), block.weight * of_a_draw)


def _squared_cluster_scores(problem: Problem, theta: Array, directions: Array, clusters: np.ndarray) -> np.ndarray:
    """Return Σ u uᵀ · C / (C - 1). The rows are visited cluster by cluster, so that no C x P table is needed."""
    rows = as_rows(problem.data)
    order = np.argsort(clusters, kind="stable").astype(np.int32)
    first_rows = np.r_[True, np.diff(clusters[order]) != 0]
    size = min(1 << len(order).bit_length(), max(1, (_CELLS_IN_CHUNK << 3 * rows.placement.accelerated) // theta.size))
    model = problem.likelihood, *rows.constants(theta, directions)
    state = np.zeros((len(directions) + 1,) * 2, rows.dtype), np.zeros(len(directions) + 1, rows.dtype)
    for start in range(0, len(order), size):
        chunk = order[start : start + size]
        places = np.cumsum(np.pad(first_rows[start : start + size], (0, size - len(chunk))), dtype=np.int32)
        choice = Choice(rows_last(np.resize(chunk, size)), rows_last(np.arange(size) < len(chunk)))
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
    by_row = block.weight[0] * xp.concatenate([_scores(block, *model).T, xp.ones_like(block.weight[0])])
    clusters = np.arange(len(places) + 1)
    u = scatter_sum(by_row, places, len(clusters)) + in_hand[:, None] * (clusters == 0)
    u = xp.concatenate([u[:-1], xp.sign(u[-1:])])
    finished = u * (clusters < places[-1])
    return sums + matmul(finished, finished.T), u[:, places[-1]]
