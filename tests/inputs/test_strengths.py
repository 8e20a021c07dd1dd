"""Penalties as glmnet states them, against scikit-learn on columns that have been rescaled."""

import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from tests.cases import logistic, optimality_violation

PLAIN, Y = logistic(300, 6)
X, WEIGHT = (PLAIN + 5) * np.logspace(-2, 2, 6), 1.0 + np.arange(300) % 3
FACTOR = np.array([0, 2, 1, 1, 0.5, 1])
GLMNET = {"standardize": True, "reduction": "mean"}


def sd(X, weight):
    return np.sqrt(np.average((X - np.average(X, 0, weight)) ** 2, 0, weight))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("fit", "layout"), [(jlr.fit, np.float32), (jlr.fit, scipy.sparse.csr_array), (jlr.fit_stream, np.array)]
)
def test_a_standardised_elastic_net(fit, layout):
    peer = LogisticRegression(C=1 / (0.03 * WEIGHT.sum()), l1_ratio=0.4, solver="saga", tol=1e-10, max_iter=9999)
    expected = peer.fit((X - X.mean(0)) / sd(X, WEIGHT), Y, WEIGHT).coef_[0]
    model = fit(layout(X), Y, alpha=0.03, l1_ratio=0.4, sample_weight=WEIGHT, **GLMNET)
    assert_allclose(model.coef * sd(X, WEIGHT), expected, atol=1e-5)


def test_each_fold_is_standardised_by_its_own_rows():
    folds, wider = np.arange(300) % 2, X.copy()
    wider[::2, 1] *= 30
    frame = pd.DataFrame(wider).assign(side=np.where(PLAIN[:, 0] > 0, "l", "r"), rare=folds * 1.0)
    dense, factor = np.c_[wider, PLAIN[:, 0] <= 0, folds], np.r_[FACTOR, 1, 1]
    result = jlr.sweep(
        frame, Y, {"alpha": [3.0], "l1_ratio": [0.0, 0.5]}, cv=folds, standardize=True, penalty_factor=factor
    )
    for model, rows in ((result.model(1, 0), folds == 1), (result.model(1, 1), folds == 0)):
        spread = dense[rows].std(0)
        assert optimality_violation(model, dense[rows], Y[rows], 1.5 * factor * spread**2, 1.5 * factor * spread) < 1e-3
        assert model.coef[-1] == 0  # it is constant in the fold
    ratio, spread = result.best_setting["l1_ratio"], dense.std(0)
    assert (
        optimality_violation(result.best, dense, Y, 3 * (1 - ratio) * factor * spread**2, 3 * ratio * factor * spread)
        < 1e-3
    )


def test_a_path_starts_where_the_first_penalised_column_enters(monkeypatch):
    monkeypatch.setattr("jaxlogreg.sweeps.grid.PATH_LENGTH", 8)
    result = jlr.sweep(X, Y, {"l1_ratio": [1.0, 0.25], "alpha": "auto"}, penalty_factor=FACTOR, refit=False, **GLMNET)
    alone = jlr.fit(X[:, :1], Y)
    slopes = X.T @ (alone.predict_proba(X[:, :1])[:, 1] - Y) / 300
    entry = (abs(slopes) / X.std(0))[1:] / FACTOR[1:]
    assert_allclose(result.settings["alpha"][[0, 8]], entry.max() * np.array([1, 4]), rtol=1e-6)
    assert_allclose(result.coef[[0, 8], 0], [np.r_[alone.coef, np.zeros(5)]] * 2, rtol=1e-6)
    assert result.coef[1, 0, 1:].any()


def test_alpha_in_a_grid_is_the_solvers_where_it_has_one():
    run = {"tol": 0, "max_steps": 3}
    grid = {"learning_rate": [0.001], "alpha": [2.0]}
    result = jlr.sweep(PLAIN, Y, grid, solver=optax.optimistic_gradient_descent, refit=False, **run)
    assert_allclose(
        result.coef[0, 0], jlr.fit(PLAIN, Y, solver=optax.optimistic_gradient_descent(0.001, 2.0), **run).coef
    )


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"alpha": 1.0, "l2": 1.0}, "alpha says the same"),
        ({"l1_ratio": 0.5}, "alpha, which is not given"),
        ({"alpha": 1.0, "l1_ratio": 2}, "from 0 to 1"),
        ({"alpha": 1.0, "penalty_factor": [1, 2]}, "each of 6 features"),
        ({"penalty": jlr.GroupLasso(), "standardize": True}, "rescale the columns"),
    ],
)
def test_refusals(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(X, Y, **keywords)


def test_standardize_measures_the_spread_about_the_mean_in_a_model_with_no_intercept():
    columns, labels = logistic(300, 3)
    columns = columns * [1, 10, 100] + 5
    model = jlr.fit(columns, labels, l2=20.0, standardize=True, fit_intercept=False)
    assert_allclose(model.coef, jlr.fit(columns, labels, l2=20 * columns.var(0), fit_intercept=False).coef, rtol=1e-7)
