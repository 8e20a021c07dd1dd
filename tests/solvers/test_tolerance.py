"""CONVERGED means a true gap within three times `tol`, whatever the preconditioner. SciPy finds the true optimum."""

import functools

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.special import log_softmax

import jaxlogreg as jlr
from jaxlogreg.solvers.runners import host
from tests.cases import DIGITS, PIXELS, flat, logistic


def words(n_rows, n_columns, classes):
    random = np.random.default_rng(0)
    X = scipy.sparse.csr_array(random.random((n_rows, n_columns)) < 3 / (3 + np.arange(n_columns)), dtype=float)
    return X, (X @ random.normal(size=(n_columns, classes)) + random.gumbel(size=(n_rows, classes))).argmax(1)


def heavy_tailed(n_rows):
    X, y = logistic(n_rows, 20)
    return np.cumsum(X**3, axis=1), y


CASES = {  # name: (X, y, l2, l1, the preconditioner that finishes it)
    "a sample's Hessian": (*heavy_tailed(60_000), 1.0, 0.0, "Hessian"),
    "many classes": (*logistic(3000, 40, classes=8), 1.0, 0.0, "Kronecker"),
    "classes on their own rows": (PIXELS / 16, DIGITS, 0.01, 0.0, "ClassBlocks"),
    "sparse": (*words(2000, 1000, 2), 0.03, 0.0, "Diagonal"),
    "sparse, with classes": (*words(2000, 500, 4), 0.1, 0.0, "Diagonal"),
    "sparse, with L1": (*words(2000, 1000, 2), 0.01, 0.1, "Diagonal"),
    "dense, with L1": (PIXELS / 16, DIGITS % 2, 0.0, 0.1, "Hessian"),
}


def smooth_part(theta, X, y, l2):
    """(value, gradient)"""
    z = X @ theta[:, :-1].T + theta[:, -1]
    logs = log_softmax(np.c_[0 * z, z] if len(theta) == 1 else z, axis=1)
    residual = (np.exp(logs) - np.eye(logs.shape[1])[y])[:, -len(theta) :]
    value = l2 * (theta[:, :-1] ** 2).sum() / 2 - logs[np.arange(len(y)), y].sum()
    return value, np.c_[(X.T @ residual).T + l2 * theta[:, :-1], residual.sum(0)]


def objective(theta, X, y, l2, l1):
    return smooth_part(np.atleast_2d(theta), X, y, l2)[0] + l1 * abs(theta[..., :-1]).sum()


@functools.cache
def least(name):
    """With theta as the difference of two positive parts. It starts from a tight fit, and may only improve on it."""
    X, y, l2, l1, _ = CASES[name]
    start = np.atleast_2d(flat(jlr.fit(X, y, l2, l1, tol=1e-13)))
    strengths = l1 * (np.arange(start.shape[1]) < X.shape[1])

    def split(parts):
        above, below = parts.reshape(2, *start.shape)
        value, gradient = smooth_part(above - below, X, y, l2)
        return value + (strengths * (above + below)).sum(), np.ravel([strengths + gradient, strengths - gradient])

    parts, options = np.maximum([start, -start], 0).ravel(), {"ftol": 0, "gtol": 0, "maxfun": 200}
    return scipy.optimize.minimize(split, parts, jac=True, bounds=scipy.optimize.Bounds(0), options=options).fun


@pytest.mark.parametrize("name", CASES)
def test_a_single_fit(name, monkeypatch):
    X, y, l2, l1, preconditioner = CASES[name]
    optimum, review, used = least(name), host.review, []
    monkeypatch.setattr(
        host, "review", lambda task, state: used.append(task.plan.preconditioner) or review(task, state)
    )
    for tol in (1e-3, 1e-4, 1e-6, 1e-8):
        model = jlr.fit(X, y, l2, l1, solver="lbfgs", tol=tol)
        assert objective(flat(model), X, y, l2, l1) / optimum - 1 <= 3 * tol
    assert used[-1].__name__ == preconditioner


@pytest.mark.parametrize("name", CASES)
def test_the_end_of_a_path(name):
    X, y, l2, l1, _ = CASES[name]
    axis, fixed = ({"l1": l1 * 1.2 ** np.arange(6)}, {"l2": l2}) if l1 else ({"l2": l2 * 1.2 ** np.arange(6)}, {})
    for tol in (1e-4, 1e-6):
        result = jlr.sweep(X, y, axis, max_members=2, refit=False, tol=tol, **fixed)
        assert objective(flat(result)[0, 0], X, y, l2, l1) / least(name) - 1 <= 3 * tol
