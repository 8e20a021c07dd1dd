"""A Gaussian over the parameters, centred on the fit."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp, ndtr, ndtri

from jaxlogreg.matrix.host import HostMatrix
from jaxlogreg.objective.likelihoods import probabilities_of
from jaxlogreg.objective.params import Params, joined, split

_PREDICTIVE_DRAWS = 2000


@dataclass(frozen=True, eq=False)
class Posterior:
    """N(mean, covariance). The covariance has the intercept last, and for K classes goes class by class."""

    mean: Params
    covariance: np.ndarray
    kind: str  # "laplace", "sandwich" or "cluster"
    _log_evidence: float | None
    _root: np.ndarray  # covariance = root rootᵀ. It keeps the digits that the product loses where columns are alike

    @property
    def stderr(self) -> Params:
        """The standard errors. That of an aliased column is NaN."""
        return split(np.where(self.aliased, np.nan, np.sqrt(np.diag(self.covariance)).reshape(joined(self.mean).shape)))

    @property
    def aliased(self) -> np.ndarray:
        """Whether each column, and then the intercept, is determined by those before it, and so is held at 0."""
        certain = (np.diag(self.covariance) == 0).reshape(-1, self.mean.coef.shape[-1] + 1).all(0)
        return np.append(certain[:-1], False)

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation to ln p(y | X, l2), with a flat prior of density 1 on the intercept."""
        if self._log_evidence is None:
            raise ValueError(
                "the evidence needs a Gaussian prior on every coefficient: fit with l2 or prior_std, without firth"
            )
        return self._log_evidence

    def sample(self, n: int = 1000, seed: int = 0) -> Params:
        """`n` draws, along a new first axis."""
        theta, root = joined(self.mean), self._square_root()
        draws = np.random.default_rng(seed).standard_normal((n, len(root))) @ root.T
        return split(theta + draws.reshape(n, *theta.shape))

    def _square_root(self) -> np.ndarray:
        """Return the root that is symmetric in units of the standard errors, which is unique."""
        units = np.sqrt(np.diag(self.covariance))[:, None]
        vectors, values, _ = np.linalg.svd(self._root / np.where(units > 0, units, 1), full_matrices=False)
        return np.asarray(units * (vectors * values) @ vectors.T)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, as in 0.95, but is {level!r}")


def probability_bounds(posterior: Posterior, level: float, X: HostMatrix, log_odds: np.ndarray) -> np.ndarray:
    """(..., 2): a Wald interval for the log odds of a class against all the others, as probabilities."""
    reach = ndtri((1 + level) / 2) * np.array([-1, 1])
    if log_odds.ndim == 1:
        return expit(log_odds[:, None] + reach * log_odds_stderr(posterior, X)[:, None])
    n_classes = log_odds.shape[1]
    others = np.where(np.eye(n_classes, dtype=bool), -np.inf, log_odds[:, None, :])
    of_others = logsumexp(others, axis=2)
    slopes, variance = np.eye(n_classes) - np.exp(others - of_others[..., None]), np.zeros_like(log_odds)
    for direction in posterior._root.T.reshape(-1, *joined(posterior.mean).shape):
        variance += np.einsum("nkl,nl->nk", slopes, X @ direction[:, :-1].T + direction[:, -1]) ** 2
    return expit((log_odds - of_others)[..., None] + reach * np.sqrt(variance)[..., None])


def log_odds_stderr(posterior: Posterior, X: HostMatrix) -> np.ndarray:
    """(N,), for two classes."""
    root = posterior._root
    return np.asarray(np.linalg.norm(X @ root[:-1] + root[-1], axis=1))


def mean_probabilities(posterior: Posterior, X: HostMatrix, log_odds: np.ndarray) -> np.ndarray:
    """(N, K): probabilities averaged over the posterior. For two classes by quadrature, else over fixed draws."""
    if log_odds.ndim == 1:
        spread = log_odds_stderr(posterior, X)
        return np.column_stack([_mean_sigmoid(-log_odds, spread), _mean_sigmoid(log_odds, spread)])
    total = np.zeros_like(log_odds)
    for coef, intercept in zip(*posterior.sample(_PREDICTIVE_DRAWS // 2), strict=True):
        change = X @ (coef - posterior.mean.coef).T + (intercept - posterior.mean.intercept)
        total += probabilities_of(log_odds + change) + probabilities_of(log_odds - change)
    return total / _PREDICTIVE_DRAWS


def _mean_sigmoid(mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """E σ(z) for Gaussian z: the chance that z exceeds a logistic variable. The narrower is integrated out."""
    narrow, wide = np.zeros_like(mean), np.zeros_like(mean)
    for node in np.arange(-60, 61) / 2:
        narrow += expit(mean + spread * node) * np.exp(-(node**2) / 2) / np.sqrt(2 * np.pi) / 2
        wide += ndtr((mean - node) / np.maximum(spread, 1)) * expit(node) * expit(-node) / 2
    return np.where(spread < 1, narrow, wide)
