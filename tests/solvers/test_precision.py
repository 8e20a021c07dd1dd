"""A fit in float32 goes on in float64 where its rounding floor is above its tolerance, and only there."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.solvers.methods import proximal
from tests.cases import activations, logistic
from tests.work import calls_of, cells_read

X, Y = activations(130, 128)  # just too tall for the span of the rows
X = X.astype(np.float32)
ROUTES = {
    "fit": lambda: jlr.fit(X, Y, l2=1e-5).coef,
    "sweep": lambda: jlr.sweep(X, Y, {"l2": [1e-4, 1e-5]}, refit=False).coef[1, 0],
    "refit": lambda: jlr.sweep(X, Y, {"l2": [1e-5]}, validation=(X, Y)).best.coef,
}


@pytest.fixture(scope="module")
def expected():
    return jlr.fit(X.astype(float), Y, l2=1e-5).coef


@pytest.mark.parametrize("route", ROUTES)
def test_massive_dimensions_do_not_end_a_fit_on_the_rounding_floor(route, expected):
    assert_allclose(ROUTES[route](), expected, atol=4e-7 * abs(expected).max())


def test_an_ordinary_fit_stays_in_float32():
    rows, y = logistic(2000, 20)
    rows = rows.astype(np.float32)
    for call in (lambda: jlr.fit(rows, y, l2=1.0), lambda: jlr.sweep(rows, y, {"l2": [1.0, 10.0]}, cv=3)):
        assert not cells_read(call)["loss_and_gradient in float64"]


def test_proximal_descent_does_not_follow_a_slope_that_is_below_rounding():
    constant, weight = scipy.sparse.csr_array(np.full((12, 1), 7.3, "f")), np.random.default_rng(0).random(12) * 1e7
    with calls_of(proximal.Curvature, "times") as products, warnings.catch_warnings(action="ignore"):
        jlr.fit(constant, np.arange(12) % 2, sample_weight=weight, penalty=jlr.GroupLasso(2e-8), solver="lbfgs")
    assert products.call_count < 100
