"""SEPARATED is said exactly when there is no optimum: under bounds, beside constant columns, and in wide fits."""

import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linprog

import jaxlogreg as jlr
from tests.cases import logistic

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
N_LEVELS = 2100  # more than have a Hessian


def has_no_optimum(X, y, low, high):
    """By a linear program: some direction that no bound ends improves a margin, and worsens none."""
    margins = np.c_[X, np.ones(len(X))] * (2 * y - 1)[:, None]
    cone = [*zip(-1.0 * np.isinf(low), 1.0 * np.isinf(high), strict=True), (-1, 1)]
    return -linprog(-margins.sum(0), A_ub=-margins, b_ub=np.zeros(len(X)), bounds=cone).fun > 1e-6


def separable(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = (X[:, 2] + rng.logistic(size=200) > 0).astype(int)
    ones, zeros = np.flatnonzero(y)[:5], np.flatnonzero(1 - y)[:5]
    if kind == "by a difference":
        X[:, 0] = X[:, 1] = X[:, 1].round()
        X[ones, 0] += 1
    elif kind == "by each of two columns":
        X[:, :2] = 0
        X[ones, 0] = X[zeros, 1] = 1
    else:
        X[:, 0] = (2 * y - 1) * (0.3 + abs(X[:, 0]))
    return X, y


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
@pytest.mark.parametrize("kind", ["by a difference", "by each of two columns", "completely"])
@pytest.mark.parametrize("sides", ["+..", "-..", ".-.", "+-.", "-+."])
def test_one_sided_bounds_against_a_linear_program(kind, sides, solver):
    (X, y), side = separable(kind), np.array(list(sides))
    low, high = np.where(side == "-", -60, -np.inf), np.where(side == "+", 60, np.inf)
    expected = jlr.Status.SEPARATED if has_no_optimum(X, y, low, high) else jlr.Status.CONVERGED
    assert jlr.fit(X, y, bounds=(low, high), solver=solver).status == expected


@pytest.mark.parametrize(("n_rows", "constant"), [(1000, 1.0), (30_000, 7.3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_sparse_column_is_collinear_and_hides_no_separation(n_rows, constant, dtype):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(n_rows, 3)), np.full(n_rows, constant)].astype(dtype)
        y = X[:, 0] + rng.logistic(size=n_rows) > 0
        assert jlr.fit(scipy.sparse.csr_array(X), y).converged
    X[:, 1] = np.arange(n_rows) == y.argmax()
    assert jlr.fit(scipy.sparse.csr_array(X), y).status == jlr.Status.SEPARATED


def many_levels():
    """Return (X, y, each row's level). Each level has both classes, and the last column is a number."""
    rng, row = np.random.default_rng(0), np.arange(10 * N_LEVELS)
    level = row % N_LEVELS
    y = np.where(row < 4 * N_LEVELS, row // N_LEVELS % 2, rng.integers(0, 2, len(row)))
    indicators = scipy.sparse.csr_array((np.ones(len(row)), (row, level)))[:, 1:]
    return scipy.sparse.hstack([indicators, rng.normal(size=(len(row), 1))]).tocsr(), y, level


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pure_level_among_thousands(dtype):
    X, y, level = many_levels()
    X = X.astype(dtype)
    with pytest.warns(jlr.FitWarning, match="separated by column 'x6',"):
        jlr.fit(X, y | (level == 7))
    found = jlr.fit_many(X, np.c_[y, y | (level == 7), y | (level == 0)]).status
    assert list(found) == [jlr.Status.CONVERGED, jlr.Status.SEPARATED, jlr.Status.SEPARATED]


@pytest.mark.parametrize("far", [1e5, 1e9])
def test_a_far_row_in_a_wide_fit_is_not_separation(far):
    X, y, _ = many_levels()
    X[5, -1] = far
    assert jlr.fit(X, y).converged


def test_a_cell_that_one_of_many_classes_never_has():
    X, y = logistic(9000, 3, classes=8)
    rng = np.random.default_rng(1)
    X = np.c_[rng.normal(size=(len(X), 260)), X / 4]
    assert jlr.fit(X, y).converged
    X[:, 0] = X[:, 1] = X[:, 1].round()
    X[:, 0] += (rng.random(len(X)) < 0.1) & (y != 2)
    with pytest.warns(jlr.FitWarning, match="separated by columns 'x0', 'x1',"):
        jlr.fit(X, y)


def test_a_whole_class_that_one_column_sets_apart():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6000, 210)), rng.integers(0, 10, 6000)
    X[y == 0, 0] += 20
    assert jlr.fit(X, y).status == jlr.Status.SEPARATED
