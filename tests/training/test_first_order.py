import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit

import jaxlogreg as jlr
from jaxlogreg.data.shuffle import shuffled
from tests.cases import compilations, flat, logistic, true_gap

X, Y = logistic()


def test_the_rule_is_the_formula_and_equals_optax_step_for_step():
    design, theta, history = np.c_[X, np.ones(300)], np.zeros(5), []
    for _ in range(6):
        z, before = design @ theta, theta
        history.append(np.logaddexp(0, (1 - 2 * Y) * z).sum() + theta[:4] @ theta[:4] / 2)
        theta = theta - 0.002 * (design.T @ (expit(z) - Y) + np.r_[theta[:4], 0])
    for solver in (jlr.GradientDescent(0.002), optax.sgd(0.002)):
        model = jlr.fit(X, Y, l2=1.0, solver=solver, tol=0, max_steps=5, history=True)
        assert_allclose(flat(model), before, rtol=1e-12)
        assert_allclose(model.history, history, rtol=1e-12)


def test_the_default_rate_converges_and_crawling_is_not_convergence():
    assert true_gap(jlr.fit(X, Y, solver=jlr.GradientDescent()), X, Y) < 1e-7
    with pytest.warns(jlr.FitWarning, match="did not converge"):
        jlr.fit(X * [1, 1, 1, 1e3], Y, solver=jlr.GradientDescent(), tol=1e-6)


def test_decay_converges_to_the_map_estimate_with_l2_of_decay_over_rate():
    decayed = jlr.fit(X, Y, solver=jlr.GradientDescent(0.005, weight_decay=0.1), tol=1e-14)
    assert true_gap(decayed, X, Y, l2=0.1 / 0.005) < 1e-10
    assert true_gap(decayed, X, Y, l2=0.1) > 1


@pytest.mark.parametrize("l2", [0.0, 10.0])
def test_divergence(l2):
    with pytest.warns(jlr.FitWarning, match="Lower the learning rate"):
        model = jlr.fit(X, Y, l2=l2, solver=jlr.GradientDescent(5.0))
    assert model.status == jlr.Status.DIVERGED
    assert np.isfinite(model.coef).all()


def test_an_optimiser_with_a_line_search():
    assert true_gap(jlr.fit(X, Y, solver=optax.lbfgs()), X, Y) < 1e-7


def test_the_squared_loss():
    best = minimize(lambda v: ((Y - expit(X @ v[:4] + v[4])) ** 2).sum(), np.zeros(5), tol=1e-10)
    assert_allclose(flat(jlr.fit(X, Y, loss="squared", solver=jlr.GradientDescent(0.02))), best.x, atol=1e-4)


def test_minibatches_are_seeded_and_new_rates_compile_nothing():
    def run(rate, seed):
        solver = optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 10, 600))
        return jlr.fit(X, Y, solver=solver, batch_size=30, seed=seed, tol=0, max_steps=600, history=100)

    first = run(0.05, 0)
    with compilations() as compiled:
        again, other_seed, other_rate = run(0.05, 0), run(0.05, 1), run(0.0001, 0)
    assert not compiled
    assert_array_equal(first.coef, again.coef)
    assert 0 < abs(first.coef - other_seed.coef).max() < 0.05 < abs(first.coef - other_rate.coef).max()
    assert true_gap(first, X, Y) < 0.01
    assert len(first.history) == 7


def test_an_absent_intercept_gets_none_of_an_optimisers_noise():
    model = jlr.fit(X, Y, fit_intercept=False, solver=optax.noisy_sgd(1e-3, key=0), tol=0, max_steps=20)
    assert model.intercept == 0 and model.coef.all()


@pytest.mark.parametrize("n_rows", [2, 7, 100, 1023, 10_007])
def test_an_epochs_order_is_a_permutation_with_no_trace_of_the_rows_order(n_rows):
    seeds, epochs = np.arange(200).reshape(-1, 1, 1) // 10, np.arange(200).reshape(-1, 1, 1) % 10
    orders = np.asarray(jax.jit(shuffled, static_argnums=1)(np.arange(n_rows), n_rows, seeds, epochs))[:, 0]
    assert_array_equal(np.sort(orders), np.tile(np.arange(n_rows), (200, 1)))
    if n_rows >= 100:  # of rows sorted by class, a batch of 20 has the hypergeometric mean and variance
        counts = (orders[:, : n_rows // 20 * 20] < n_rows // 2).reshape(200, -1, 20).sum(2)
        assert abs(counts.mean(0) - 10).max() < 5 * np.sqrt(5 / 200)
        assert counts.var() == pytest.approx(5 * (n_rows - 20) / (n_rows - 1), rel=0.15)
        assert counts[:, -1].var() < 7 > counts[:, 0].var()
