"""Neither float32 nor the order of the rows changes a status, except to STALLED."""

import warnings

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxlogreg as jlr
from tests.accelerators import pretended

ROWS = 3000


def a_rare_pure_reference(rng):
    level, y = rng.integers(1, 4, ROWS), rng.integers(0, 2, ROWS)
    level[:3], y[:3] = 0, 1
    return np.c_[rng.normal(size=ROWS), np.eye(4)[level, 1:]], y


def overlapping(rng):
    X = rng.normal(size=(ROWS, 4))
    return X, (X @ [1, -1, 0.5, 0] + rng.logistic(size=ROWS) > 0).astype(int)


def a_far_row(rng):
    X, y = overlapping(rng)
    X[0] *= 1e8
    return X, y


def nearly_alike_columns(rng):
    X, y = overlapping(rng)
    X *= rng.random(X.shape) < 0.3
    X[:, 3] = X[:, 0] * rng.normal(1, 1e-3, ROWS)
    return X, y


def a_plane_between(rng):
    X = rng.normal(size=(ROWS, 4))
    return X, (X @ [1, -1, 0.5, 0] > 0).astype(int)


TRUTH = {
    a_rare_pure_reference: jlr.Status.SEPARATED,
    a_plane_between: jlr.Status.SEPARATED,
    a_far_row: jlr.Status.CONVERGED,
    nearly_alike_columns: jlr.Status.CONVERGED,
}
ROUTES = {
    "fit": lambda X, y: jlr.fit(X, y).status,
    "sparse": lambda X, y: jlr.fit(scipy.sparse.csr_array(X), y).status,
    "sweep": lambda X, y: jlr.sweep(X, y, {"l2": [0.0, 1.0]}, refit=False).status[0, 0],
    "stream": lambda X, y: jlr.fit_stream(lambda: [(X, y)]).status,
    "solve": lambda X, y: jlr.solve(X, y).status,
}


def by_label(X, y):
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", TRUTH)
def test_a_status_is_true_or_stalled(make, route):
    found = set()
    for seed in range(8):
        X, y = make(np.random.default_rng(seed))
        X = X.astype(np.float32)
        found |= {int(ROUTES[route](*rows)) for rows in ((X, y), by_label(X, y))}
    assert found - {jlr.Status.STALLED} == {TRUTH[make]}


def test_a_stalled_fit_that_may_have_no_optimum_has_no_derivative():
    def first_level(weight, X, y):
        solution = jlr.solve(X, y, sample_weight=weight)
        return solution.params.coef[1], solution.status

    statuses = set()
    for seed in range(8):
        X, y = by_label(*a_rare_pure_reference(np.random.default_rng(seed)))
        slope, status = jax.grad(first_level, has_aux=True)(np.ones(ROWS, np.float32), X.astype(np.float32), y)
        assert np.isnan(slope).all()
        statuses.add(int(status))
    assert jlr.Status.STALLED in statuses


@pytest.mark.parametrize("seed", range(4))
def test_errors_under_a_weak_penalty_are_right_or_withheld(seed):
    X, y = by_label(*a_rare_pure_reference(np.random.default_rng(seed)))
    narrow, keywords = X.astype(np.float32), {"l2": 1e-4, "covariance": "laplace"}
    expected = jlr.fit(X, y, **keywords).table()["stderr"]
    assert jlr.fit(narrow, y, **keywords).table()["stderr"] == pytest.approx(expected, rel=1e-3)
    assert jlr.fit_stream(lambda: [(narrow, y)], **keywords).table()["stderr"] == pytest.approx(expected, rel=1e-3)
    with pretended("tpu"), pytest.warns(jlr.FitWarning, match="no standard errors: .* float32 rounding hides"):
        jlr.fit(narrow, y, **keywords)  # where there is no float64 to try
    with warnings.catch_warnings(action="error"):
        jlr.fit_stream(lambda: [(narrow, y)], l2=1.0, covariance="laplace")
