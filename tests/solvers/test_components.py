"""Sweeps that are preconditioned by principal components, against the true gap of each fit."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.hessian_product import HessianProduct
from jaxlogreg.runtime import costs
from tests.accelerators import pretended
from tests.cases import true_gap
from tests.work import calls_of, cells_read

pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=(500, 160))
SIGNAL = NOISE[:, :4] @ RANDOM.normal(size=(4, 3))
Y = (SIGNAL + RANDOM.logistic(size=(500, 3)) > [0, 2, -1]).astype(int)
STAMPS = RANDOM.uniform(0, 1e4, (500, 80))
FEATURES = {
    "correlated": NOISE.cumsum(1) + 100,
    "units over six decades": NOISE * np.logspace(-2, 4, 160),
    "eighty pairs of timestamps": np.c_[STAMPS + NOISE[:, :80], STAMPS],
    "repeated and constant": np.c_[NOISE[:, :70], NOISE[:, :70], np.ones((500, 10)), np.zeros((500, 10))],
    "far rows": NOISE * np.where(np.arange(500) < 3, 1e3, 1)[:, None],
}
STRENGTHS = [1e3, 1.0, 1e-3]


@contextlib.contextmanager
def on_a_gpu():
    with pretended("gpu"), mock.patch.object(costs, "MULTIPLICATIONS_WORTH_A_COMPILED_LOOP", 0):
        yield


METHODS = {
    "Newton-CG": contextlib.nullcontext,
    "L-BFGS": lambda: mock.patch.object(costs, "MOST_BYTES_TO_COPY", 0),
    "compiled": on_a_gpu,
}


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, method) for name in FEATURES for method in ("Newton-CG", "L-BFGS")), ("correlated", "compiled")],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_fit_is_within_three_times_its_tolerance(name, method, dtype):
    X = FEATURES[name].astype(dtype)
    with METHODS[method](), calls_of(PrincipalComponents, "of") as factorised:
        found = jlr.sweep_many(X, Y, {"l2": STRENGTHS}, validation=(X, Y), tol=1e-6)
    assert factorised.call_count == (method != "compiled")  # an accelerator sums a Hessian instead
    for target, y in enumerate(Y.T):
        result = found[0, target]
        for model, l2 in [
            *zip(map(result.model, range(3)), STRENGTHS, strict=True),
            (result.best, result.best_setting["l2"]),
        ]:
            assert model.converged and true_gap(model, X, y, l2) < 3e-6 * model.objective


@pytest.mark.parametrize("keywords", [{"standardize": True}, {"fit_intercept": False, "class_weight": "balanced"}])
def test_folds_of_many_classes_match_newtons_method_and_sum_no_hessian(keywords):
    X, y, results = FEATURES["correlated"] - 99, SIGNAL.argmax(1), []
    run = {"grid": {"l2": [300.0, 30.0]}, "cv": 2, **keywords}
    cells = cells_read(lambda: results.append(jlr.sweep(X, y, **run)))
    expected = jlr.sweep(X, y, solver="newton", **run)
    assert "data_hessian" not in cells and "_sums" not in cells
    assert_allclose(results[0].objective, expected.objective, rtol=1e-9)
    assert_allclose(results[0].best.coef, expected.best.coef, atol=1e-6)


def test_columns_that_are_constant_in_a_standardised_fold_cost_few_more_products():
    """So are units that seldom fire. Such a fold penalises them far more than the other folds do."""
    rare = np.c_[NOISE[:, :150], 1e-3 * np.eye(500, 10)]

    def products(X):
        with calls_of(HessianProduct, "times") as calls:
            result = jlr.sweep(X, SIGNAL.argmax(1), {"l2": [100.0, 1.0]}, cv=3, standardize=True)
        assert (result.status == jlr.Status.CONVERGED).all()
        return calls.call_count

    assert 0 < products(rare) < 2 * products(NOISE)


def test_fits_that_the_components_serve_badly_give_them_up():
    few = mock.patch.multiple(costs, ITERATIONS_UNDER_COMPONENTS=2, ITERATIONS_FOR_EACH_COLUMN=0)
    with few, calls_of(HessianProduct, "times") as calls:
        found = jlr.sweep_many(NOISE, Y, {"l2": [0.01]}, validation=(NOISE, Y), refit=False)
    assert 0 < calls.call_count < 20
    for target, y in enumerate(Y.T):
        model = found[0, target].model(0)
        assert model.converged and true_gap(model, NOISE, y, 0.01) < 1e-9 * model.objective


def test_a_fold_that_lacks_a_class_is_not_called_converged():
    once = np.arange(500) == 0
    with pytest.warns(jlr.FitWarning, match="lack a class"):
        found = jlr.sweep_many(NOISE, np.c_[once, Y[:, 0]], {"l2": [1.0]}, cv=np.arange(500) % 2, refit=False)
    assert found[0, 0].status.tolist() == [[jlr.Status.SEPARATED, jlr.Status.CONVERGED]]
    assert (found[0, 1].status == jlr.Status.CONVERGED).all()
