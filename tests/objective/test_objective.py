import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

import jaxlogreg as jlr
from tests.cases import flat, logistic

X, Y = logistic(40)
PARAMS = jlr.Params(np.linspace(-1, 1, 4), np.array(0.3))
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_the_loss_is_the_formula(self):
        weight, offset = np.arange(40.0) % 3, np.linspace(-1, 1, 40)
        z = X @ PARAMS.coef + 0.3 + offset
        expected = (
            -weight @ (Y * log_expit(z) + (1 - Y) * log_expit(-z))
            + PARAMS.coef @ PARAMS.coef
            + 0.5 * abs(PARAMS.coef).sum()
        )
        assert_allclose(self.variant(jlr.loss)(PARAMS, X, Y, 2.0, 0.5, weight, offset), expected, rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_gradient_is_the_formula(self):
        residual = expit(X @ PARAMS.coef + 0.3) - Y
        found = self.variant(jlr.gradient)(PARAMS, X, Y, 2.0)
        assert_allclose(flat(found), np.r_[residual @ X + 2 * PARAMS.coef, residual.sum()], rtol=1e-4)


def test_margin_squared_and_prior_forms():
    assert_allclose(jlr.margin_loss(PARAMS, X, 2 * Y - 1, prior_std=0.5), jlr.loss(PARAMS, X, Y, l2=4.0), rtol=1e-6)
    assert_allclose(jlr.squared_loss(PARAMS, X, Y), ((Y - expit(X @ PARAMS.coef + 0.3)) ** 2).sum(), rtol=1e-5)
    assert np.isnan(jlr.margin_loss(PARAMS, X, Y))


@seeded
@given(seed=st.integers(0, 2**31), size=st.sampled_from([0.0, 1.0, 30.0, 1e4]), classes=st.sampled_from([2, 3]))
def test_hand_written_derivatives_equal_autodiff_at_any_log_odds(seed, size, classes):
    rng = np.random.default_rng(seed)
    axis = (3,) if classes == 3 else ()
    y = rng.integers(3, size=40) if axis else rng.random(40)
    theta, weight, offset = size * rng.normal(size=(*axis, 5)), rng.random(40), size * rng.normal(size=(40, *axis))
    with jax.enable_x64(True):
        gradient, hessian, autodiff_gradient, autodiff_hessian = _derivatives(theta, y, weight, offset)
        assert_allclose(gradient, autodiff_gradient, rtol=1e-9, atol=1e-12)
        assert_allclose(hessian, autodiff_hessian.reshape(theta.size, -1), rtol=1e-9, atol=1e-12)


@jax.jit
def _derivatives(theta, y, weight, offset):
    def call(function, theta):
        return function(jlr.Params(theta[..., :-1], theta[..., -1]), X, y, 0.7, 0.2, weight, offset)

    by_hand, loss = call(jlr.gradient, theta), lambda theta: call(jlr.loss, theta)
    stacked = jnp.concatenate([by_hand.coef, by_hand.intercept[..., None]], -1)
    return stacked, call(jlr.hessian, theta), jax.grad(loss)(theta), jax.hessian(loss)(theta)


def test_the_gradient_against_finite_differences():
    with jax.enable_x64(True):
        steps = 1e-6 * np.eye(4)
        losses = [
            [jlr.loss(PARAMS._replace(coef=PARAMS.coef + s), X, Y, l2=1.0) for s in (step, -step)] for step in steps
        ]
        assert_allclose(jlr.gradient(PARAMS, X, Y, l2=1.0).coef, -np.diff(losses).ravel() / 2e-6, rtol=1e-6)


def test_curvature_keeps_its_digits_far_out_in_float32():
    params, x, y = jlr.Params(jnp.array([20.0]), 0.0), jnp.ones((1, 1)), jnp.ones(1)
    assert_allclose(jlr.hessian(params, x, y)[0, 0], expit(20) * expit(-20), rtol=1e-5)
    assert_allclose(jax.jit(jax.hessian(jlr.loss))(params, x, y).coef.coef[0, 0], expit(20) * expit(-20), rtol=1e-5)


def test_the_check_passes_ours_and_rejects_wrong_gradients():
    def misprinted(params, X, t, **_):
        residual = t * (jax.nn.sigmoid(X @ params.coef + params.intercept) - t)
        return jlr.Params(residual @ X, residual.sum())

    def slightly_off(*args, **keywords):
        return jax.tree.map(lambda g: g * (1 + 1e-6), jlr.gradient(*args, **keywords))

    jlr.check_gradient(PARAMS, X, Y, l2=1.0)
    for labels, wrong, loss in (
        (Y, misprinted, jlr.loss),
        (2 * Y - 1, misprinted, jlr.margin_loss),
        (Y, slightly_off, jlr.loss),
    ):
        with pytest.raises(AssertionError):
            jlr.check_gradient(PARAMS, X, labels, gradient_fn=wrong, loss_fn=loss)


def test_labels_do_not_broadcast_or_wrap():
    with pytest.raises(ValueError, match=r"\(40, 1\)"):
        jlr.loss(PARAMS, X, Y[:, None])
    assert np.isnan(jlr.loss(jlr.Params(np.zeros((3, 4)), np.zeros(3)), X, Y - 1))


def test_labels_of_the_margin_loss_give_nan_in_the_cross_entropy():
    assert np.isnan(jlr.loss(PARAMS, X, 2 * Y - 1))
    assert np.isnan(jlr.gradient(PARAMS, X, 2 * Y - 1).coef).all()
