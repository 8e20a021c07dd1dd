"""CONVERGED means at the optimum, on data that tempts a sampled solver to stop early."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlogreg as jlr
from jaxlogreg.solvers.convergence.stopping import PROMISE
from tests.cases import LN9, logistic, optimality_violation, true_gap, two_by_two

N = 60_000


def tall(kind):
    rng = np.random.default_rng(len(kind))
    X, weight = rng.normal(size=(N, 6)), np.ones(N)
    z = X @ rng.normal(size=6) / 2 - (8 if kind == "rare class" else 1)
    if kind == "rare reference level":
        X[:, 4] = np.arange(N) % 2
        X[:, 5] = 1 - X[:, 4]
        X[:6, 4:], z[:3], z[3:6] = 0, 50, -50
    elif kind == "outliers":
        X[:2, 0], z[:2] = 1e8, 50 * np.sign(X[:, 0] @ z)
    elif kind == "nearly collinear":
        X[:, 0] = (X[:, 1] - X[:, 2]).round(3)
    elif kind == "large mean":
        X[:, 0] = 2e9 + 5000 * X[:, 0]
    elif kind == "skewed weights":
        weight = rng.lognormal(-3, 2.5, N)
    return X.astype(np.float32), rng.random(N) < expit(z), weight


@pytest.mark.parametrize(
    "kind",
    ["plain", "rare class", "rare reference level", "outliers", "nearly collinear", "large mean", "skewed weights"],
)
def test_hard_problems_in_float32(kind):
    X, y, weight = tall(kind)
    model = jlr.fit(X, y, sample_weight=weight)
    assert model.converged
    assert true_gap(model, X, y, weight=weight) < PROMISE


def test_few_passes_and_an_honest_tolerance():
    X, y, weight = tall("plain")
    model = jlr.fit(X, y, sample_weight=weight, tol=1e-6)
    assert model.steps <= 3
    assert true_gap(model, X, y) < 1.2e-6 * model.objective


def test_large_arrays_in_any_layout_and_alignment():
    X, y = logistic(N, 9)
    shifted = np.empty(X.size + 3)[3:].reshape(X.shape)
    shifted[:] = X
    for view in (X, shifted, np.asfortranarray(X)):
        assert true_gap(jlr.fit(view, y), X, y) < 1e-5


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("tol", [None, 1e-6])
def test_one_separated_row_among_many(hidden, tol):
    X, y, weight = tall("plain")
    X[:, 4] = X[:, 4].round()
    X[:, 5] = hidden * X[:, 4] + (np.arange(N) == 123)
    with pytest.warns(
        jlr.FitWarning, match=f"separated by {'columns .x4., .x5.' if hidden else 'column .x5.'},.*l2.*firth"
    ):
        assert jlr.fit(X, y, sample_weight=weight, tol=tol).status == jlr.Status.SEPARATED


@pytest.mark.parametrize("first", [(0, 10), (5, 10), (1, 400)])
def test_separation_and_its_cure(first):
    x, y = two_by_two(first, (10, 10))
    with pytest.warns(jlr.FitWarning, match="separated"):
        assert np.isfinite(jlr.fit(x, y).coef).all()
    assert true_gap(jlr.fit(x, y, l2=1.0), x, y, l2=1.0) < 1e-12


def test_one_class_of_three_is_separated():
    X, y = logistic()
    with pytest.warns(jlr.FitWarning, match="separated"):
        jlr.fit(X, np.where(X[:, 0] > 1, 2, y))


def test_a_far_row_is_not_separation():
    x, y = two_by_two()
    assert_allclose(jlr.fit(np.r_[x, [[1e7]]], np.r_[y, 1], tol=1e-6).coef, [LN9], rtol=1e-2)


def test_collinear_columns_are_named():
    X, y = logistic()
    X[:, 3] = X[:, 0] - 2 * X[:, 1]
    with pytest.warns(jlr.FitWarning, match="columns 'x0', 'x1', 'x3' .*collinear"):
        model = jlr.fit(X, y)
    assert optimality_violation(model, X, y) < 1e-6


def test_running_out_of_steps_and_of_digits():
    X, y, weight = tall("plain")
    with pytest.warns(jlr.FitWarning, match="max_steps"):
        assert jlr.fit(X, y, sample_weight=weight, max_steps=1).status == jlr.Status.MAX_STEPS
    assert jlr.fit(X, y, sample_weight=1e9 * weight).converged  # which takes float64
    with pytest.warns(jlr.FitWarning, match="float64 rounding"):
        assert jlr.fit(X.astype(float), y, sample_weight=1e28 * weight.astype(float)).status == jlr.Status.STALLED


@pytest.mark.parametrize(("rows", "columns", "classes"), [(3000, 40, 8), (100, 2500, 2)], ids=["kronecker", "diagonal"])
@pytest.mark.parametrize("l1", [0.0, 2.0])
def test_approximate_metrics_reach_the_optimum(rows, columns, classes, l1):
    X, y = logistic(rows, columns, classes)
    assert optimality_violation(jlr.fit(X, y, l2=1.0, l1=l1, tol=1e-15), X, y, 1.0, l1) < 1e-4


def timestamps():
    """Starts spread over a year, and ends a minute later. Only the time between them matters."""
    rng = np.random.default_rng(1)
    start, length = 1.7e9 + rng.uniform(0, 3e7, 6000), rng.exponential(60, 6000)
    return start, length, (length - 60) / 60 + rng.logistic(size=6000) > 0


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_diagonal_metric_does_not_miss_the_difference_of_two_columns(tol):
    start, length, y = timestamps()
    frame = pd.DataFrame(
        {"start": start, "end": start + length, "shop": np.char.add("s", (np.arange(6000) % 400).astype(str))}
    )
    model = jlr.fit(frame, y, l2=1.0, tol=tol)
    assert model.converged
    assert_allclose(model.objective, jlr.fit(frame, y, l2=1.0, solver="newton").objective, rtol=1e-6)
    assert_allclose(model.coef[:2], [-1 / 60, 1 / 60], rtol=0.15)


def test_l1_finds_the_difference_of_two_columns():
    start, length, y = timestamps()
    model = jlr.fit(np.c_[start, start + length], y, l1=1.0)
    same = jlr.fit(np.c_[start, length], y, l1=[0.0, 2.0])  # the length's coefficient is paid for twice
    assert model.converged
    assert_allclose([model.coef[1], model.objective], [same.coef[1], same.objective], rtol=1e-6)


def test_a_leaked_outcome_alone_is_blamed_for_separation():
    X, y = logistic()
    with pytest.warns(jlr.FitWarning, match="separated by column 'x3',"):
        jlr.fit(np.c_[X[:, :3], y], y)


def test_l1_in_float32_does_not_wander_along_what_all_classes_share():
    X, y = logistic(3000, classes=4)
    X = (X * [1, 10, 100, 1000]).astype(np.float32)
    model = jlr.fit(X, y, l1=1.0)
    assert model.converged
    assert_allclose(model.objective, jlr.fit(X.astype(float), y, l1=1.0).objective, rtol=1e-6)


@pytest.mark.parametrize(("n_rows", "seed"), [(3000, 21), (3000, 112), (3000, 129), (80_000, 0), (80_000, 1)])
def test_neither_float32_nor_the_order_of_rows_hides_a_pure_reference_level(n_rows, seed):
    rng = np.random.default_rng(seed)
    level, y = rng.integers(1, 4, n_rows), (rng.random(n_rows) < 0.5).astype(int)
    level[:3], y[:3] = 0, 1
    X = np.c_[rng.normal(size=n_rows), np.eye(4)[level, 1:]].astype(np.float32)
    expected = jlr.fit(X.astype(float), y, l2=1e-4, covariance="laplace").posterior.stderr.coef
    for order in (np.arange(n_rows), np.argsort(y, kind="stable")):
        with pytest.warns(jlr.FitWarning, match="separated"):
            jlr.fit(X[order], y[order])
        weak = jlr.fit(X[order], y[order], l2=1e-4, covariance="laplace")
        np.testing.assert_allclose(weak.posterior.stderr.coef, expected, rtol=0.03)
