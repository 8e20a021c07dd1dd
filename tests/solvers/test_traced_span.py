"""`solve` with more columns than rows, under JAX's transformations, against SciPy and finite differences."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.accelerators import pretended
from tests.cases import flat, optimum

RANDOM = np.random.default_rng(0)
X, Y, QUERY = RANDOM.normal(1, size=(24, 70)), np.arange(24) % 3, RANDOM.normal(1, size=(6, 70))
WEIGHT, OFFSET = RANDOM.integers(0, 4, 24).astype(float), RANDOM.normal(size=(24, 3))


def fit(X, l2, sample_weight, **keywords):
    return jlr.solve(X, Y, l2=l2, sample_weight=sample_weight, n_classes=3, **keywords)


def on_the_query(X, l2, sample_weight, query=QUERY, **keywords):
    found = fit(X, l2, sample_weight, **keywords)
    return jlr.loss(found.params, query, Y[:6]) + found.objective


compiled_fit = jax.jit(fit)
compiled_slopes = jax.jit(jax.grad(on_the_query, (0, 1)))


def arrays_in_loops(jaxpr, in_a_loop=False):
    for equation in jaxpr.eqns:
        if in_a_loop:
            yield from (variable.aval for variable in equation.invars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from arrays_in_loops(inner, in_a_loop or equation.primitive.name == "while")


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_no_loop_of_the_fit_or_of_its_derivative_reads_all_the_columns(platform):
    with pretended(platform):
        program = jax.make_jaxpr(jax.vmap(jax.grad(on_the_query), (0, None, None)))(np.stack([X, 2 * X]), 0.5, None)
    lengths = {length for array in arrays_in_loops(program.jaxpr) for length in array.shape}
    assert 25 in lengths and not lengths & {70, 71}


@pytest.mark.parametrize(
    ("l2", "keywords"),
    [
        (0.5, {"offset": OFFSET, "init": jlr.Params(np.full((3, 70), 0.01), np.zeros(3))}),
        (np.geomspace(0.1, 10, 70), {"fit_intercept": False}),
    ],
    ids=["one strength", "a strength for each column"],
)
def test_the_optimum(l2, keywords):
    repeated = np.r_[X[:1], X[:-1]]
    padded = np.where(WEIGHT[:, None] > 0, repeated, -1e9)
    found = jax.jit(lambda X, weight: fit(X, l2, weight, history=True, max_steps=30, **keywords))(padded, WEIGHT)
    coef, intercept = optimum(repeated, Y, l2, WEIGHT, keywords.get("offset", 0), keywords.get("fit_intercept", True))
    assert found.status == jlr.Status.CONVERGED
    assert_allclose(flat(found.params), np.c_[coef - coef.mean(0), intercept], atol=2e-4)
    assert found.history[found.steps] == found.objective < found.history[0] and np.isnan(found.history[-1])


@pytest.mark.parametrize(
    ("wrap", "l2"),
    [(jax.jit, np.array(0.5)), (lambda function: function, np.geomspace(0.1, 10, 70))],
    ids=["compiled", "eager"],
)
def test_first_derivatives(wrap, l2):
    inputs = {"X": X, "l2": l2, "sample_weight": WEIGHT, "offset": OFFSET}
    random = np.random.default_rng(1)

    def function(inputs):
        return on_the_query(reduction="mean", tol=1e-20, **inputs)

    with jax.enable_x64(True):
        slopes, function = wrap(jax.grad(function))(inputs), wrap(function)
        for name, value in inputs.items():
            nudge = 1e-6 * random.random(value.shape)  # upwards, since some weights are zero
            difference = function(inputs | {name: value + nudge}) - function(inputs)
            assert_allclose((slopes[name] * nudge).sum(), difference, rtol=1e-3, err_msg=name)


def test_a_second_derivative_through_x():
    change = np.random.default_rng(2).normal(size=X.shape)

    def along(step):
        return on_the_query(X + step * change, 0.5, None, tol=1e-20)

    with jax.enable_x64(True):
        both = jax.jit(lambda step: jax.jvp(jax.grad(along), (step,), (1.0,)))
        assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("trouble", ["huge columns", "an outlier"])
def test_float32_keeps_its_digits(trouble):
    scales = np.r_[1, 1e3, 1e9, 1, 1e6, np.ones(65)] if trouble == "huge columns" else 1
    rows, query = np.float32(scales * X), np.float32(scales * QUERY)
    rows[3, 7] = 1e6 if trouble == "an outlier" else rows[3, 7]
    found, slopes = compiled_fit(rows, 0.1, WEIGHT), compiled_slopes(rows, 0.1, WEIGHT, query)

    def exactly(l2):  # on each row four times, which is not a wide problem
        return jlr.fit(np.tile(rows, (4, 1)).astype(float), np.tile(Y, 4), l2=l2, sample_weight=np.tile(WEIGHT, 4) / 4)

    above, below = (
        model.objective + 6 * model.evaluate(query, Y[:6])["log_loss"] for model in map(exactly, (0.101, 0.099))
    )
    assert found.status == jlr.Status.CONVERGED
    assert_allclose(found.params.coef * scales, exactly(0.1).coef * scales, atol=1e-4)
    assert_allclose(slopes[1], (above - below) / 0.002, rtol=2e-3)


def test_each_member_has_its_own_status():
    cases = [
        (X, 1.0, WEIGHT, "CONVERGED"),
        (X, 0.0, WEIGHT, "SEPARATED"),
        (X, 1.0, Y > 0, "SEPARATED"),  # a class has no rows
        (X, -1.0, WEIGHT, "INVALID_INPUT"),
        (X, 1.0, 0 * WEIGHT, "INVALID_INPUT"),
        (np.where(X.max() == X, np.nan, X), 1.0, WEIGHT, "INVALID_INPUT"),
    ]
    *inputs, expected = zip(*cases, strict=True)
    found = jax.jit(jax.vmap(fit))(*map(np.stack, inputs))
    assert tuple(jlr.Status(status).name for status in found.status.tolist()) == expected
    assert np.isnan(found.objective[3:]).all() and not found.steps[3:].any()


@pytest.mark.parametrize("trouble", ["rows of low rank", "huge dependent columns"])
def test_a_fit_that_rounding_could_mislead_is_at_its_optimum_or_has_stalled(trouble):
    random, groups = np.random.default_rng(5), np.eye(4)[np.arange(24) % 4]
    if trouble == "rows of low rank":
        rows, strengths = X[:, :2] @ random.normal(size=(12, 2, 70)), np.r_[0, np.geomspace(1e-16, 1e-5, 11)]
        reference = [jlr.fit(X[:, :2], Y).objective] * 12
    else:
        scales, strengths = np.geomspace(1e2, 1e12, 12), np.full(12, 10.0)
        rows = np.stack([np.c_[scale * np.c_[groups, groups[:, :2].sum(1)], X[:, 5:]] for scale in scales])
        reference = [jlr.fit(np.c_[groups[:, 1:], X[:, 5:]], Y, l2=np.r_[np.zeros(3), np.full(65, 10)]).objective] * 12
    found = jax.jit(jax.vmap(fit))(rows, strengths, None)
    converged = found.status == jlr.Status.CONVERGED
    assert converged.any() and (converged | (found.status == jlr.Status.STALLED)).all()
    assert (abs(found.objective - np.array(reference))[converged] < 0.002).all()


def test_with_no_ridge_a_fit_interpolates_proportions_and_has_their_derivative():
    def first_logit(y, l2):
        return jlr.logits(jlr.solve(X, y, l2=l2).params, X[0])

    y = 0.2 + 0.3 * Y
    assert_allclose(jax.jit(jax.grad(first_logit))(y, 0.0), np.eye(24)[0] / (0.2 * 0.8), atol=1e-3)


def test_the_sum_of_a_softmaxs_coefficients_has_no_derivative():
    slope = jax.jit(jax.grad(lambda X: jnp.sum(0.1 * fit(X, 0.01, None).params.coef)))(X)
    assert_allclose(slope, 0, atol=1e-6)
