"""The generative classifier: Gaussian classes that share a covariance, and Bayes' rule."""

import numpy as np

from jaxlogreg.arrays import Array, diagonal_of, matmul, weighted_gram
from jaxlogreg.data.block import Block, Data
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import Params, to_theta
from jaxlogreg.solvers.preconditioners.factor import factorise


def gaussian_theta(data: Data, likelihood: Likelihood) -> tuple[np.ndarray, np.ndarray]:
    """w = Σ⁻¹ μ and b = -½ μᵀ Σ⁻¹ μ + ln π for each class, from the maximum-likelihood μ, Σ and π.

    Returns (theta, whether each column takes part in a direction in which Σ is singular).
    """
    sums = data.total(_class_sums, likelihood)[0]
    totals = sums[:, -1]
    means = sums[:, :-1] / totals[:, None]

    def covariance(basis: Array | None) -> Array:
        return data.total(_scatter, likelihood, means, basis, gram=data.shape[1]) / totals.sum()

    pooled = covariance(None)
    factor = factorise(pooled, covariance, float(np.finfo(data.placement.dtype).eps), error=1e-6)
    root = (factor.root * ~factor.null)[0]
    whitened = means @ root
    theta = to_theta(Params(whitened @ root.T, np.log(totals / totals.sum()) - (whitened**2).sum(1) / 2))
    return theta if likelihood.outputs > 1 else theta[:, 1:] - theta[:, :1], factor.flat(diagonal_of(pooled))[0, 0]


def _class_sums(block: Block, likelihood: Likelihood) -> Array:
    return block.transposed_times(block.weight * likelihood.indicators(block.y))


def _scatter(block: Block, likelihood: Likelihood, means: Array, basis: Array | None) -> Array:
    """Σ weight (x - μ)(x - μ)ᵀ. A row with a proportion or a soft label belongs in part to each class."""
    x, shares = block.X.to_array(), likelihood.indicators(block.y)[0]
    parts = [(means[block.y[0, 0]], 1)] if block.y.dtype.kind != "f" else list(zip(means, shares, strict=True))
    return sum(
        weighted_gram(x - mean if basis is None else matmul(x - mean, basis[0].T), block.weight * share)
        for mean, share in parts
    )
