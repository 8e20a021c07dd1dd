"""Fits with more columns than rows, beside SciPy's on all the columns."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxlogreg as jlr
from jaxlogreg.solvers import wide
from jaxlogreg.solvers.methods import newton_cg, proximal
from tests.cases import activations, optimum
from tests.work import calls_of, cells_read


def few_rows(n_rows=30, n_columns=70, n_classes=3):
    return np.random.default_rng(0).normal(1, size=(n_rows, n_columns)), np.arange(n_rows) % n_classes


@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_and_offsets(solver, intercept):
    (X, y), rng = few_rows(), np.random.default_rng(1)
    weight, offset = rng.integers(0, 4, len(y)), rng.normal(size=(len(y), 3))
    keywords = {"sample_weight": weight, "offset": offset, "fit_intercept": intercept, "solver": solver}
    with calls_of(wide, "_span_of") as spans:
        model = jlr.fit(X, y, l2=0.5, tol=1e-14, **keywords)
    expected = optimum(X, y, 0.5, weight, offset, intercept)
    assert spans.call_count == 1 and model.converged
    assert_allclose(np.c_[model.coef, model.intercept], np.c_[expected], atol=1e-5)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_two_classes_with_repeated_rows_and_a_huge_column(place):
    X, y = few_rows(90, 120, 2)
    X[1], X[:, 0] = X[0], 1e9 * X[:, 0]
    X = X.astype(np.float32)
    model = jlr.fit(place(X), y, l2=0.1, tol=1e-14)
    expected = jlr.fit(np.r_[X, X].astype(float), np.r_[y, y], l2=0.2)  # the same optimum, and not wide
    assert model.converged
    assert_allclose(model.coef, expected.coef, rtol=1e-3, atol=1e-16)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_narrow_float_with_massive_dimensions_reaches_its_optimum(dtype):
    X, y = activations(48, 300)
    X = X.astype(dtype)
    model = jlr.fit(X, y, l2=1e-3, tol=1e-13)
    X = X.astype(float)
    residual = np.eye(4)[y] - softmax(X @ model.coef.T + model.intercept, 1)
    ordinary = X.std(0) < 10
    assert model.converged
    assert_allclose(model.coef[:, ordinary], (residual.T @ (X - X.mean(0)))[:, ordinary] / 1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The best setting is on the edge")
def test_a_path_finds_one_basis_and_never_passes_over_all_the_columns():
    X, y = few_rows(30, 3000)
    strengths, folds, found = [30.0, 10.0, 3.0, 1.0], np.arange(30) // 15, []
    with calls_of(wide, "_span_of") as spans:
        cells = cells_read(
            lambda: found.append(jlr.sweep(X, y, {"l2": strengths}, cv=folds, max_members=2, refit=False))
        )
    assert spans.call_count == 1 and cells["loss_and_gradient"] < X.size
    assert_allclose(found[0].coef[3, 1], optimum(X[:15], y[:15], 1.0)[0], atol=1e-5)


@pytest.mark.parametrize("bounds", [None, (np.r_[0, -9, 0, np.full(67, -9)], np.full(70, 9))])
def test_a_strength_for_each_column(bounds):
    (X, y), factor = few_rows(), np.geomspace(0.1, 10, 70)
    with calls_of(wide, "_span_of") as spans:
        keywords = {"penalty_factor": factor, "bounds": bounds, "max_members": 1, "tol": 1e-14}
        path = jlr.sweep(X, y, {"l2": [3.0, 0.7]}, refit=False, **keywords)
    assert spans.call_count == 1
    assert_allclose(path.coef[1, 0], optimum(X, y, 0.7 * factor, bounds=bounds)[0], atol=1e-5)


def test_the_history_is_of_all_the_columns():
    X, y = few_rows()
    model = jlr.fit(X, y, l2=0.5, validation=(X + 1, y))
    assert_allclose(model.history[-1], model.objective)
    assert_allclose(model.validation_history["log_loss"][-1], -np.log(model.predict_proba(X + 1)[range(30), y]).mean())


def test_a_longer_step_saves_steps(monkeypatch):
    X, y = few_rows(40, 200, 5)
    steps = jlr.fit(X, y, l2=1e-3).steps
    monkeypatch.setattr(newton_cg, "_FAR", np.inf)
    assert steps < 0.7 * jlr.fit(X, y, l2=1e-3).steps


@pytest.mark.parametrize(
    ("low", "high"),
    [(-100, 100), (np.r_[0, 0, np.full(68, -np.inf)], np.inf), (-0.24, 0.24), (np.r_[0.3, np.full(69, -9)], 9)],
    ids=["never met", "two signs", "met by a few", "away from zero"],
)
def test_a_few_bounds_need_no_proximal_descent(low, high):
    X, y = few_rows()
    bounds = np.broadcast_to(low, 70), np.broadcast_to(high, 70)
    with calls_of(proximal, "minimise_model") as proximal_steps:
        model = jlr.fit(X, y, l2=0.5, bounds=bounds, tol=1e-14)
    assert model.converged and not proximal_steps.called
    assert np.isin(model.coef, bounds).any() == (bounds[0][0] > -1)
    assert_allclose(model.coef, optimum(X, y, 0.5, bounds=bounds)[0], atol=1e-5)


@pytest.mark.parametrize("low", [-100, 0])
def test_a_bound_on_a_tall_fit_needs_no_proximal_descent(low):
    X, y = few_rows(300, 140, 8)
    bounds = np.r_[low, np.full(139, -100)], np.full(140, 100)
    with calls_of(proximal, "fista_step") as descents:
        model = jlr.fit(X, y, l2=10.0, bounds=bounds, tol=1e-13)
    assert model.converged and not descents.called
    assert_allclose(model.coef, optimum(X, y, 10.0, bounds=bounds)[0], atol=1e-5)


@pytest.mark.parametrize("l1", [0.0, 0.1])
def test_folds_that_train_on_few_rows_read_only_those(l1):
    X, y = few_rows(6000, 100)
    folds, found = [(np.arange(first, first + 30), np.arange(5000, 5050)) for first in (0, 100, 200)], []
    keywords = {"cv": folds, "l1": l1, "refit": False, "tol": 1e-13}
    cells = cells_read(lambda: found.append(jlr.sweep(X, y, {"l2": [2.0, 1.0]}, **keywords)))
    alone = jlr.fit(X[100:130], y[100:130], l2=1.0, l1=l1)
    assert cells["loss_and_gradient"] < X.size
    assert_allclose(found[0].coef[1, 1], alone.coef, atol=1e-5)
    assert_allclose(found[0].intercept[1, 1], alone.intercept, atol=1e-4)
