"""CONVERGED holds on nearly identical columns, and where the Hessian is too large to factorise."""

import jax
import numpy as np
import optax
import pytest
from scipy import sparse
from scipy.special import logsumexp

import jaxlogreg as jlr
from tests.cases import logistic, optimum

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")


def start_and_end(n_rows, n_columns, classes, spread):
    """Return (X whose first two columns differ by the one that matters, X with that difference in their place, y)."""
    plain, y = logistic(n_rows, 4, classes)
    noise = np.random.default_rng(1).normal(size=(n_rows, n_columns - 4))
    plain = np.c_[plain, noise * (abs(noise) > 1.6)]
    plain[:, 1] = (spread * plain[:, 1]).round()
    plain[:, 0] = (8 * plain[:, 0]).round() / 8  # so that the sum is exact in float32 too
    return np.c_[plain[:, 0] + plain[:, 1], plain[:, 1:]], plain, y


def cross_entropy(model, X, y):
    z = X @ np.atleast_2d(model.coef).T + model.intercept
    z = z if z.shape[1] > 1 else np.c_[0 * z, z]
    return (logsumexp(z, 1) - z[np.arange(len(y)), y]).sum()


@pytest.mark.parametrize("tol", [1e-4, 1e-7])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("classes", "n_columns", "layout", "spread"),
    [(2, 6, np.asarray, 1e5), (3, 6, np.asarray, 1e5), (3, 100, sparse.csr_array, 1e3)],
)
def test_a_group_lasso_finds_the_difference_of_two_columns(classes, n_columns, layout, spread, dtype, tol):
    X, plain, y = start_and_end(400, n_columns, classes, spread)
    model = jlr.fit(layout(X.astype(dtype)), y, penalty=jlr.GroupLasso(2.0), tol=tol)
    # The difference is paid for twice, and their common part costs next to nothing.
    strengths = np.r_[4.0, 0.0, np.full(n_columns - 2, 2.0)]
    other = jlr.fit(plain, y, penalty=jlr.GroupLasso(strengths), solver="newton")
    coef = np.atleast_2d(other.coef).copy()
    coef[:, 1] -= coef[:, 0]
    least = cross_entropy(other, plain, y) + 2 * np.linalg.norm(coef, axis=0).sum()
    found = cross_entropy(model, X, y) + 2 * np.linalg.norm(np.atleast_2d(model.coef), axis=0).sum()
    assert model.converged and found <= least * (1 + 3 * tol)


def test_solve_in_float32_does_not_pass_off_an_unresolved_difference():
    X, _, y = start_and_end(400, 6, 2, 1e5)
    assert jlr.solve(X.astype(np.float32), y, l1=2.0, tol=1e-4).status != jlr.Status.CONVERGED


def test_the_objective_under_a_few_bounds_is_that_of_the_coefficients():
    X, y = logistic(100, 260, classes=3)
    X, low = X * (abs(X) > 1.2), np.where(np.arange(260) < 10, 0, -np.inf)
    model = jlr.fit(sparse.csr_array(X), y, l2=1.0, bounds=(low, None))
    assert model.objective == pytest.approx(cross_entropy(model, X, y) + (model.coef**2).sum() / 2, rel=1e-12)
    np.testing.assert_allclose(model.coef, optimum(X, y, 1.0, bounds=(low, [None] * 260))[0], atol=1e-4)


@pytest.mark.parametrize("call", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_solve_finds_a_rare_indicator_of_one_class_among_many_parameters(call):
    X, y = np.random.default_rng(0).normal(size=(4000, 103)), np.arange(4000) % 20
    status = call(lambda X: jlr.solve(X, y, n_classes=20).status)
    assert status(X) == jlr.Status.CONVERGED
    X[:, 0] = np.isin(np.arange(4000), [3, 23, 43])
    assert status(X) == jlr.Status.SEPARATED


def test_so_does_a_training_run():
    X, y = sparse.csr_array(np.tile(np.eye(2100), (2, 1))), np.arange(4200) < 2100
    run = {"solver": optax.sgd(1.0), "tol": 1e-3, "fit_intercept": False}
    assert jlr.fit(X, y, **run).converged
    y[2100] = True
    far = jlr.Params(30.0 * (np.arange(2100) == 0), 0.0)
    assert jlr.fit(X, y, init=far, **run).status == jlr.Status.SEPARATED


@pytest.mark.parametrize("bounds", [None, (-0.5, None)])
def test_a_run_has_not_converged_while_it_pays_a_ridge_for_what_all_classes_share(bounds):
    X, y = logistic(300, 5, classes=4)
    run = jlr.fit(X, y, l2=0.1, bounds=bounds, solver=optax.adam(0.05), tol=1e-7, max_steps=5000)
    assert run.converged and run.objective <= (1 + 3e-7) * jlr.fit(X, y, l2=0.1, bounds=bounds).objective


def test_degrees_of_freedom_are_counted_or_withheld_among_many_parameters():
    X, y = logistic(3000, 257, classes=8)
    smaller, repeated = jlr.fit(X[:, :3], y), sparse.csr_array(np.c_[X, X[:, :2]])
    with pytest.raises(ValueError, match="collinear"):
        jlr.lr_test(smaller, larger := jlr.fit(repeated, y))
    assert "AIC" not in larger.summary()
    assert jlr.lr_test(smaller, jlr.fit(repeated, y, covariance="laplace")).df == 7 * 254


def test_a_fit_that_goes_on_in_float64_continues_its_history():
    X, y = logistic(3000)
    X[:, 1] = X[:, 0] + 3e-5 * X[:, 1]
    for fit in (jlr.fit, lambda X, y, **more: jlr.sweep(X, y, {"l2": [0.0]}, **more).model(0)):
        entries = []
        model = fit(X.astype(np.float32), y, callback=entries.append)
        assert [entry.step for entry in entries] == list(range(model.steps + 1))
        assert (np.diff(model.history_cost["passes"]) == 1).all()
        assert model.objective == pytest.approx(jlr.fit(X.astype(np.float32).astype(float), y).objective, rel=1e-6)
