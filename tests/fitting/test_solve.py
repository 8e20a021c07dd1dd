import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxlogreg as jlr
from tests.cases import LN9, logistic, two_by_two


def test_each_member_has_its_own_status():
    x, y = two_by_two()
    X, labels = np.stack([x, 2 * x, x * np.nan, x, x, x]), np.stack([y, y, y, x[:, 0], 2 * y, y])
    found = jax.jit(jax.vmap(jlr.solve))(X, labels, np.array([0, 0, 0, 0, 0, -1.0]))
    names = [jlr.Status(status).name for status in found.status.tolist()]
    assert names == ["CONVERGED", "CONVERGED", "INVALID_INPUT", "SEPARATED", "INVALID_INPUT", "INVALID_INPUT"]
    assert_allclose(found.params.coef[:2, 0], [LN9, LN9 / 2], rtol=1e-4)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_known_ridge_compiles_one_hessian_and_no_search_for_lost_rank(reduction):
    X, y = logistic()

    def decompositions(l2):
        program = jax.jit(lambda X, y: jlr.solve(X, y, l2=l2, reduction=reduction)).lower(X, y)
        return program.as_text().count("call @eigh")

    assert 0 < 2 * decompositions(1.0) == decompositions(0.0)


def test_many_fits_of_many_classes_do_not_deadlock():
    """It takes a process of its own, with one device, and so with only as many threads as there are cores."""
    script = (
        "import jax, numpy as np, jaxlogreg as jlr; X = np.random.default_rng(0).normal(size=(32, 600, 100)); "
        "fit = jax.vmap(lambda X: jlr.solve(X, np.arange(600) % 20, l2=0.1, n_classes=20, max_steps=2).steps); "
        "assert jax.jit(fit)(X).min() == 2"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, timeout=120, check=True)


@pytest.mark.parametrize("max_steps", [0, 2])
def test_a_compiled_fit_takes_the_steps_of_one_in_numpy(max_steps):
    X, y = logistic()
    found = jax.jit(lambda X, y: jlr.solve(X, y, l2=1.0, max_steps=max_steps, history=True))(X, y)
    with pytest.warns(jlr.FitWarning):
        model = jlr.fit(X, y, l2=1.0, max_steps=max_steps, history=True)
    assert (found.status, found.steps) == (jlr.Status.MAX_STEPS, max_steps)
    assert_allclose(found.history, model.history, rtol=1e-6)
    assert_allclose(found.params.coef, model.coef, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_derivatives_of_the_optimum_equal_finite_differences(classes):
    X, y = logistic(60, classes=classes)
    rng = np.random.default_rng(1)
    offset = rng.normal(size=(60, 3) if classes == 3 else 60) / 3
    inputs = {"X": X, "l2": np.full(4, 0.5), "sample_weight": 1 + rng.random(60), "offset": offset}
    inputs |= {"l1": np.array([1.0, 50.0, 2.0, 0.5])} if classes == 2 else {}

    def summary(inputs):
        found = jlr.solve(y=y, n_classes=classes, **inputs)
        return jnp.sin(found.params.coef + 1).sum() + found.params.intercept.ravel()[0] + found.objective / 50

    with jax.enable_x64(True):
        slopes = jax.grad(summary)(inputs)
        for name, value in inputs.items():
            nudge = 1e-4 * rng.normal(size=value.shape)
            difference = (summary(inputs | {name: value + nudge}) - summary(inputs | {name: value - nudge})) / 2
            assert_allclose((slopes[name] * nudge).sum(), difference, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("classes", [2, 3])
def test_pure_predictions(classes):
    X, y = logistic(classes=classes)
    model, offset = jlr.fit(X, y), X[:, 0] if classes == 2 else X[:, :3]
    z = X @ model.coef.T + model.intercept + offset
    assert_allclose(jax.jit(jlr.logits)(model.params, X, offset), z, atol=1e-5)
    expected = softmax(np.c_[0 * z, z] if classes == 2 else z, axis=1)
    assert_allclose(jax.jit(jlr.predict_proba)(model.params, X, offset), expected, atol=1e-6)
