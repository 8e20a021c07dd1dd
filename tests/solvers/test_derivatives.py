"""Derivatives through a run are exact, or NaN. Finite differences are the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import logistic

X, Y = logistic(60)
DATA = {"X": X, "l2": 0.3, "sample_weight": 1 + np.arange(60) / 60, "label_smoothing": 0.1}


def assert_exact(function, inputs, wrap=lambda function: function):
    random = np.random.default_rng(0)
    with jax.enable_x64(True):
        slopes, function = wrap(jax.grad(function))(inputs), wrap(function)
        for name, value in inputs.items():
            nudge = 1e-6 * random.normal(size=np.shape(value))
            difference = (function(inputs | {name: value + nudge}) - function(inputs | {name: value - nudge})) / 2
            assert abs(difference) > 1e-11, name
            assert_allclose((slopes[name] * nudge).sum(), difference, rtol=1e-4, err_msg=name)


def summary(found):
    return jnp.sin(found.params.coef + 1).sum() + found.params.intercept.sum() + found.objective


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda rate, second: optax.adam(optax.cosine_decay_schedule(rate, 9), b1=second), {"batch_size": 16}),
        (lambda rate, second: jlr.GradientDescent(rate, second / 10), {"fit_intercept": False}),
    ],
)
def test_a_run_of_fixed_length(make, keywords):
    def run(given):
        given = dict(given)
        solver, init = make(given.pop("rate"), given.pop("second")), jlr.Params(given.pop("start"), 0.0)
        found = jlr.solve(
            y=Y, solver=solver, init=init, reduction="mean", tol=0, max_steps=7, history=2, **given, **keywords
        )
        return summary(found) + found.history[1]

    assert_exact(run, DATA | {"rate": 0.2, "second": 0.7, "start": np.full(4, 0.1)}, jax.jit)


def test_an_unrolled_run_is_the_run_and_has_its_status():
    def run(rate):
        return jlr.solve(X, Y, l2=1.0, solver=optax.sgd(rate), tol=0, max_steps=20, history=True)

    found, alone = jax.vmap(run)(jnp.array([0.01, 30.0])), run(0.01)
    assert found.status.tolist() == [jlr.Status.MAX_STEPS, jlr.Status.DIVERGED]
    assert_allclose(found.history[0], alone.history, rtol=1e-5)


def test_the_optimum_of_a_mean_of_a_decayed_rule_and_of_a_group_lasso():
    def decayed(given):
        solver = jlr.GradientDescent(given["rate"], given["decay"])
        return summary(jlr.solve(X, Y, l2=given["l2"], solver=solver, tol=1e-24))

    def grouped(given):
        penalty = jlr.GroupLasso(given["strength"], [0, 0, 1, 1])
        return summary(jlr.solve(given["X"], Y, penalty=penalty, tol=1e-24))

    assert_exact(lambda given: summary(jlr.solve(y=Y, reduction="mean", **given)), DATA)
    assert_exact(decayed, {"rate": 0.03, "decay": 0.1, "l2": 1.0})
    assert_exact(grouped, {"X": X, "strength": 2.0})


@pytest.mark.parametrize("classes", [2, 3])
def test_collinear_columns_do_not_change_the_derivative_of_a_prediction(classes):
    X, y = logistic(200, classes=classes)
    levels = np.eye(3)[np.arange(200) % 3]

    @jax.jit
    @jax.grad
    def influence(weight, X):
        found = jlr.solve(X[:150], y[:150], sample_weight=weight, n_classes=classes)
        return jlr.loss(found.params, X[150:], y[150:])

    with jax.enable_x64(True):
        expected = influence(np.ones(150), np.c_[X, levels[:, 1:]])
        assert_allclose(influence(np.ones(150), np.c_[X, X[:, 0], levels]), expected, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda scale: jlr.solve(X, Y, solver=optax.sgd(0.001 * scale), max_steps=5).params.coef[0],
        lambda scale: jlr.solve(X, Y, l2=scale, solver=jlr.GradientDescent(0.001), max_steps=5).objective,
        lambda scale: jlr.solve(X, Y, solver=optax.adamw(0.1, weight_decay=scale / 1e4), tol=1e-3).params.coef[0],
        lambda scale: jlr.solve(X, Y, l2=scale, max_steps=1).params.coef[0],
        lambda scale: jlr.solve(X, Y, l2=scale, history=True, max_steps=20).history[1],
        lambda scale: jlr.solve(scale * np.c_[Y - 0.5], Y).params.coef[0],
    ],
)
def test_what_cannot_be_right_is_nan(function):
    value, slope = jax.value_and_grad(function)(1.0)
    assert np.isfinite(value) and np.isnan(slope)


def test_what_is_not_used_or_varied_spoils_nothing():
    def first(l2, history):
        return jlr.solve(X, Y, l2=l2, solver=optax.sgd(0.05), history=history).params.coef[0]

    assert_allclose(jax.grad(jax.jit(first, static_argnums=1))(1.0, True), jax.grad(first)(1.0, False), rtol=1e-4)
