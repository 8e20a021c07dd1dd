"""The pure functions on the shapes that a user's own model has, against optax's losses."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import logistic

X, TWO = logistic(12)
RANDOM = np.random.default_rng(3)
WEIGHT = RANDOM.random(12)
BINARY = jlr.Params(RANDOM.normal(size=4), np.array(0.4))
MANY = jlr.Params(RANDOM.normal(size=(3, 4)), RANDOM.normal(size=3))
models = pytest.mark.parametrize(("params", "y"), [(BINARY, TWO), (MANY, np.arange(12) % 3)], ids=["two", "three"])


def by_optax(params, X, y):
    z = jnp.matmul(X, params.coef.T, precision="highest") + params.intercept  # a GPU would round it to TF32
    if params.coef.ndim == 1:
        return optax.sigmoid_binary_cross_entropy(z, y)
    return optax.softmax_cross_entropy_with_integer_labels(z, y)


def assert_same(found, expected):
    chex.assert_trees_all_equal_shapes(found, expected)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-6)


@models
@pytest.mark.parametrize("gradient", [jax.grad(jlr.loss), jlr.gradient])
def test_a_gradient_for_each_example(params, y, gradient):
    assert_same(jax.vmap(gradient, (None, 0, 0))(params, X, y), jax.jacobian(by_optax)(params, X, y))


@models
def test_rows_along_two_axes(params, y):
    tokens, weight = (X.reshape(3, 4, 4), y.reshape(3, 4)), WEIGHT.reshape(3, 4)
    with jax.numpy_rank_promotion("raise"):
        losses = jlr.loss(params, *tokens, sample_weight=weight, reduction="none")
        gradient = jlr.gradient(params, *tokens, sample_weight=weight, reduction="mean")
        probabilities = jlr.predict_proba(params, tokens[0])
    assert_same(losses, weight * by_optax(params, *tokens))
    assert_same(gradient, jax.grad(lambda params: WEIGHT @ by_optax(params, X, y) / WEIGHT.sum())(params))
    assert_same(np.take_along_axis(probabilities, tokens[1][..., None], -1)[..., 0], np.exp(-losses / weight))
    assert_same(jlr.hessian(params, *tokens), jlr.hessian(params, X, y))


@models
@pytest.mark.parametrize("label", [-100, np.nan])
def test_a_row_of_no_weight_is_absent_whatever_its_label(params, y, label):
    real = np.arange(12) < 9
    padded, alone = {"y": np.where(real, y, label), "sample_weight": real}, {"y": y[:9]}
    for function in (jlr.loss, jax.grad(jlr.loss), jlr.gradient, jlr.hessian):
        assert_same(function(params, X, reduction="mean", **padded), function(params, X[:9], reduction="mean", **alone))
    assert np.isnan(jlr.loss(params, X, padded["y"]))
    keywords = {"l2": 1.0, "n_classes": y.max() + 1}
    assert_same(jlr.solve(X, **padded, **keywords).params, jlr.solve(X[:9], **alone, **keywords).params)


@models
def test_a_sparse_x_gives_the_dense_answer(params, y):
    dense = X * (X > 0)
    for function in (jlr.loss, jax.grad(jlr.loss), jlr.gradient, jlr.hessian, jlr.noise_scale):
        assert_same(jax.jit(function)(params, BCOO.fromdense(dense), y), function(params, dense, y))
    assert_same(jlr.logits(params, BCOO.fromdense(dense)), dense @ params.coef.T + params.intercept)
    jlr.check_gradient(params, BCOO.fromdense(dense), y, l2=1.0)


def test_a_head_of_one_output_is_the_binary_model():
    head = jlr.Params(BINARY.coef[None], BINARY.intercept[None])
    assert_same(jlr.loss(head, X, TWO, reduction="none"), by_optax(BINARY, X, TWO))
    assert_same(jlr.gradient(head, X, TWO, l2=2.0), jax.grad(jlr.loss)(head, X, TWO, l2=2.0))
    one_step = {"solver": optax.sgd(0.1), "tol": 0, "max_steps": 1}
    expected = BINARY.coef - 0.1 * jax.grad(lambda params: by_optax(params, X, TWO).sum())(BINARY).coef
    assert_allclose(jlr.solve(X, TWO, init=head, **one_step).params.coef, expected, rtol=1e-5)
    assert_allclose(jlr.fit(X, TWO, init=head, **one_step).coef, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jlr.loss(BINARY, X.reshape(3, 4, 4), TWO[:4]), r"y .*\(3, 4\)"),
        (lambda: jlr.loss(BINARY, X[0], TWO), "y "),
        (lambda: jlr.loss(BINARY, X, TWO, sample_weight=WEIGHT[:, None]), "sample_weight"),
        (lambda: jlr.logits(MANY, X, offset=WEIGHT), "offset"),
        (lambda: jlr.logits(BINARY._replace(intercept=WEIGHT), X), "intercept"),
        (lambda: jlr.loss(BINARY, X, TWO, l2=1.0, reduction="none"), "penalty"),
        (lambda: jlr.logits(BINARY, scipy.sparse.csr_array(X)), "BCOO.from_scipy_sparse"),
        (lambda: jlr.solve(BCOO.fromdense(X), TWO), "dense X"),
    ],
)
def test_what_would_broadcast_or_has_no_meaning_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
