"""Proximal steps on many coefficients: each is right, and none falls back on descent."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.objective.bounds import with_bounds
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.methods import proximal
from jaxlogreg.solvers.methods.curvature import Curvature
from jaxlogreg.solvers.methods.semismooth import semismooth_step
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from jaxlogreg.solvers.preconditioners.kronecker import Kronecker
from tests.cases import DIGITS, PIXELS, logistic, optimality_violation, optimum
from tests.work import calls_of

PENALTIES = {
    "l1": Penalty(0.0, Lasso(1.0)),
    "bounds": with_bounds(Penalty(0.0), (-0.3, 0.7), 12),
    "groups": Penalty(0.0, jlr.GroupLasso(4.0).on_features(np.arange(12) // 3)),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", PENALTIES)
def test_the_step_under_a_diagonal_leaves_the_model_no_slope(name, seed):
    random, penalty = np.random.default_rng(seed), PENALTIES[name].for_theta(12, True).nonsmooth
    shape = 2, 3, 13
    theta = penalty.project(random.normal(size=shape) * (np.arange(13) >= 6))
    point = Point(theta, np.ones((2, 1, 1)), random.normal(size=shape))
    moments = random.normal(size=(2, 3, 12)), np.concatenate([random.uniform(9, 30, (2, 3, 12)), np.ones((2, 3, 1))], 2)
    diagonal = Diagonal.of(SimpleNamespace(eps=1e-16, penalty=Penalty(0.1)), theta, moments)
    rows = random.normal(size=(2, 4, 39)) * np.array([30, 3, 0.05, 0.05])[:, None]
    curvature = Curvature(diagonal, np.full((2, 1, 1), 2.0), rows, np.array([1, 1, -1, -1]))
    step = semismooth_step(point, penalty, curvature, 1e-16)
    end = PENALTIES[name].for_theta(12, True).snapped(theta + step, 1e-14)
    assert 0 < penalty.is_free(end).mean() < 1
    assert abs(penalty.least_slope(end, point.gradient + curvature.times(step))).max() < 1e-3


@pytest.mark.parametrize(
    ("n_rows", "low", "high"), [(40, 0, np.inf), (400, 0, np.inf), (400, -0.05, 0.05)], ids=["wide", "tall", "box"]
)
def test_bounds_that_are_met_on_many_columns_need_no_descent(n_rows, low, high):
    X, y = logistic(n_rows, 300, 4)
    with calls_of(proximal, "fista_step") as descents:
        model = jlr.fit(X, y, l2=1.0, bounds=(low, high), tol=1e-13)
    assert model.converged and not descents.called and np.isin(model.coef, (low, high)).mean() > 0.3
    assert_allclose(model.coef, optimum(X, y, 1.0, bounds=(np.full(300, low), np.full(300, high)))[0], atol=1e-4)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_bounds_that_are_never_met_cost_no_model(layout):
    X, y = logistic(400, 300, 4)
    with calls_of(Curvature, "times") as products, calls_of(Kronecker, "whitened") as preconditioned:
        model = jlr.fit(layout(X), y, l2=1.0, bounds=(-100, 100), tol=1e-13)
    assert not products.called and preconditioned.called == (layout is np.asarray)
    assert_allclose(model.coef, optimum(X, y, 1.0)[0], atol=1e-4)


def test_l1_and_the_group_lasso_with_many_classes_need_no_descent():
    X, y = np.c_[PIXELS[:300], PIXELS[:300] ** 2 / 16] / 16, DIGITS[:300]
    with calls_of(proximal, "fista_step") as descents:
        lasso, groups = jlr.fit(X, y, l1=0.5, tol=1e-13), jlr.fit(X, y, penalty=jlr.GroupLasso(2.0), tol=1e-13)
    assert lasso.converged and groups.converged and not descents.called
    assert optimality_violation(lasso, X, y, l1=0.5) < 1e-4
    slopes = np.linalg.norm(X.T @ (groups.predict_proba(X) - np.eye(10)[y]), axis=1)
    assert_allclose(slopes[groups.coef.any(0)], 2.0, atol=1e-4)
    assert slopes.max() < 2.0001


def test_a_member_that_was_stopped_stays_so_when_the_others_change_their_preconditioner():
    X, y = logistic(400, 300, 4)

    def stop_the_strongest(entry):
        return entry.setting["l2"] == 1e4

    with calls_of(proximal, "semismooth_step") as changed:
        result = jlr.sweep(X, y, {"l2": [1e4, 1.0]}, bounds=(-0.1, 0.1), callback=stop_the_strongest, refit=False)
    assert changed.called
    assert result.status.ravel().tolist() == [jlr.Status.STOPPED_EARLY, jlr.Status.CONVERGED]
    assert result.steps[0, 0] == 0


def test_a_diagonal_that_stands_in_for_the_hessian_leaves_it_to_tell_alike_columns_apart():
    X, y = logistic(60, 720)
    X[:, 0] = 1e4 * np.arange(60)
    X[:, 1] = X[:, 0] + X[:, 1] + y
    bounds = np.r_[-np.inf, -np.inf, np.zeros(718)], None
    with calls_of(proximal, "semismooth_step") as cheap, calls_of(Lasso, "exact_step") as expensive:
        model = jlr.fit(X, y, l2=1.0, bounds=bounds, solver="lbfgs", tol=1e-12)
    assert model.converged and cheap.called and expensive.called
    assert_allclose(model.coef, jlr.fit(X, y, l2=1.0, bounds=bounds, solver="newton").coef, atol=1e-4)
