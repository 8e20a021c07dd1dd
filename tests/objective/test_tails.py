"""Autodiff of the loss on rows that are fitted very well or very badly, against closed forms in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import jaxlogreg as jlr

MARGINS = pytest.mark.parametrize(("dtype", "margin"), [(np.float32, 0), (np.float32, 25), (np.float64, 200)])


def loss_of_logits(z, label, loss=jlr.loss):
    """One row, whose only feature is 1, so that the coefficients are its logits."""
    return loss(jlr.Params(z[..., None], jnp.zeros_like(z)), jnp.ones(1, z.dtype), label)


@MARGINS
@pytest.mark.parametrize(("loss", "labels"), [(jlr.loss, (0, 1)), (jlr.loss, (0.0, 1.0)), (jlr.margin_loss, (-1, 1))])
def test_two_classes(dtype, margin, loss, labels):
    z = np.array([margin, -margin], float)
    with jax.enable_x64(True):
        for sign, label in zip((-1, 1), labels, strict=True):
            slope, curvature = (
                jax.vmap(lambda z: order(loss_of_logits)(z, label, loss))(z.astype(dtype))  # noqa: B023
                for order in (jax.grad, jax.hessian)
            )
            assert_allclose(slope, -sign * expit(-sign * z), rtol=1e-5)
            assert_allclose(curvature, expit(z) * expit(-z), rtol=1e-5)


@MARGINS
@pytest.mark.parametrize("label", [0, 2, np.array([1.0, 0, 0])])
def test_many_classes(dtype, margin, label):
    z = margin * np.array([1, 0, 0.1])
    y, wanted = softmax(z), np.eye(3)[label] if np.ndim(label) == 0 else label
    others = (1 - np.eye(3)) @ y  # 1 - y, without cancelling
    with jax.enable_x64(True):
        slope, curvature = (jax.jit(order(loss_of_logits))(z.astype(dtype), label) for order in (jax.grad, jax.hessian))
    assert_allclose(slope, np.where(wanted, -others, y), rtol=2e-5)
    assert_allclose(curvature, np.where(np.eye(3), y * others, -np.outer(y, y)), rtol=2e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_training_step_follows_a_gradient_however_small(n_classes):
    X, y = np.eye(n_classes, dtype=np.float32), np.arange(n_classes)
    start = 30 * (X if n_classes > 2 else X[1] - X[0])
    signs = optax.stateless(lambda gradient, _: jax.tree.map(lambda part: -jnp.sign(part), gradient))
    init = jlr.Params(start, np.zeros(start.shape[:-1]))
    found = jlr.solve(X, y, n_classes=n_classes, solver=signs, init=init, fit_intercept=False, tol=0, max_steps=2)
    assert_allclose(found.params.coef, start + 2 * np.where(start > 0, 1, -1))


def test_the_check_rejects_a_loss_whose_gradient_has_underflowed():
    def cancelling(params, X, y):
        z = X @ params.coef + params.intercept
        return jnp.sum(jax.nn.softplus(z) - y * z)

    confident = jlr.Params(np.array([45.0]), 0.0), np.ones((1, 1)), np.ones(1)
    jlr.check_gradient(*confident)
    with pytest.raises(AssertionError):
        jlr.check_gradient(*confident, loss_fn=cancelling)
