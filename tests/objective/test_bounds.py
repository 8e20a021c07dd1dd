"""Bounds, against SciPy's optimum within the same box."""

import json

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import jaxlogreg as jlr
from tests.cases import command, logistic

X, Y = logistic(300, 5)
LOW, HIGH = np.array([0, -np.inf, -0.1, 0.3, -np.inf]), np.array([np.inf, -0.9, 0.1, 0.3, np.inf])
BOX = LOW, HIGH


def boxed(X, y, low, high, l2=0.0, l1=0.0):
    """(coef, objective). Each coefficient is the difference of two parts that are not negative."""
    outputs = 1 if y.max() == 1 else y.max() + 1
    low, high = (np.tile(np.broadcast_to(side, X.shape[1]), outputs) for side in (low, high))
    size = len(low)

    def objective(parts):
        coef = (parts[:size] - parts[size : 2 * size]).reshape(outputs, -1)
        z = X @ coef.T + parts[2 * size :]
        logs = log_softmax(np.c_[0 * z, z] if outputs == 1 else z, axis=1)
        residual = (np.exp(logs) - np.eye(logs.shape[1])[y])[:, -outputs:]
        slope = ((X.T @ residual).T + l2 * coef).ravel()
        value = l2 * (coef**2).sum() / 2 + l1 * parts[: 2 * size].sum() - logs[np.arange(len(y)), y].sum()
        return value, np.r_[l1 + slope, l1 - slope, residual.sum(0)]

    least, most = np.maximum(np.r_[low, -high], 0), np.maximum(np.r_[high, -low], 0)
    box = scipy.optimize.Bounds(np.r_[least, [-np.inf] * outputs], np.r_[most, [np.inf] * outputs])
    options = {"ftol": 0, "gtol": 1e-9, "maxiter": 5000}
    found = scipy.optimize.minimize(objective, np.r_[least, np.zeros(outputs)], jac=True, bounds=box, options=options)
    return (found.x[:size] - found.x[size : 2 * size]).reshape(outputs, -1).squeeze(), found.fun


def within(coef, low=LOW, high=HIGH):
    return ((low <= coef) & (coef <= high)).all()


@pytest.mark.parametrize("seed", range(24))
def test_random_boxes(seed):
    random = np.random.default_rng(seed)
    matrix, y = logistic(150, 6, classes=2 + seed % 2, seed=seed)
    matrix = matrix + random.normal(size=(150, 1)) + random.normal(0, 3, 6)
    low, high = np.sort(random.choice([-np.inf, -0.7, -0.1, 0, 0, 0.2, 0.3, np.inf], (2, 6)), axis=0)
    low, high = np.where(low == np.inf, 0, low), np.where(high == -np.inf, 0, high)
    strengths = {"l2": random.choice([0, 2.0]), "l1": random.choice([0, 3.0])}
    model = jlr.fit(matrix, y, bounds=(low, high), solver=["auto", "lbfgs"][seed // 2 % 2], **strengths)
    assert within(model.coef, low, high)
    assert model.objective == pytest.approx(boxed(matrix, y, low, high, **strengths)[1], rel=1e-8)


@pytest.mark.parametrize("l1", [0.0, 6.0])
def test_every_route_has_the_same_optimum_and_lands_on_its_bounds(l1):
    expected, keywords = boxed(X, Y, *BOX, l2=1.0, l1=l1)[0], {"l2": 1.0, "l1": l1, "bounds": BOX}
    held = np.isclose(expected, LOW, rtol=0, atol=1e-12) | np.isclose(expected, HIGH, rtol=0, atol=1e-12)
    assert held.sum() >= 3
    for coef in [
        jlr.fit(X, Y, **keywords).coef,
        jlr.fit(X.astype(np.float32), Y, **keywords).coef,
        jlr.fit(X, Y, init=jlr.Params(np.full(5, -9.0), 0.0), **keywords).coef,
        jlr.fit(scipy.sparse.csr_array(X), Y, **keywords).coef,
        jlr.fit_stream(X, Y, **keywords).coef,
        jlr.fit_many(X, np.c_[1 - Y, Y], **keywords).coef[1],
        jlr.sweep(X, Y, {"l2": [1.0, 30.0]}, l1=l1, bounds=BOX, max_members=1).coef[0, 0],
    ]:
        assert within(coef) and ((coef == LOW) | (coef == HIGH))[held].all()
        assert_allclose(coef, expected, atol=1e-4)


def test_first_order_solvers_project():
    expected = boxed(X, Y, *BOX)[0]
    for matrix, solver in ((X, jlr.GradientDescent()), (X.astype(np.float32), optax.adam(0.02))):
        model = jlr.fit(matrix, Y, bounds=BOX, solver=solver, tol=1e-8, init=jlr.Params(np.full(5, 3.0), 0.0))
        assert model.converged and within(model.coef)
        assert_allclose(model.coef, expected, atol=2e-3)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_positive_lasso_on_many_columns(sparse):
    matrix, y = logistic(100, 400)
    matrix = matrix * (matrix > 0.5)
    low = np.where(np.arange(400) == 399, 0.25, 0)
    given = scipy.sparse.csr_array(matrix) if sparse else matrix
    path = jlr.sweep(given, y, {"l1": [6.0, 4.0]}, bounds=(low, 1), refit=False)
    assert within(path.coef, low, 1) and 1 < np.count_nonzero(path.coef[1]) < 60
    assert path.objective[1, 0] == pytest.approx(boxed(matrix, y, low, 1, l1=4.0)[1], rel=1e-8)


def test_categories_and_many_small_members():
    frame = pd.DataFrame({"x": X[:, 0], "k": (3 * X[:, 1]).round().clip(-3, 3).astype(str)})
    expected = boxed(pd.get_dummies(frame, drop_first=True).to_numpy(float), Y, -0.5, 0.5)[0]
    assert_allclose(jlr.fit(frame, Y, bounds=(-0.5, 0.5)).coef, expected, atol=1e-5)
    fits = jlr.fit_many(X, np.tile(np.c_[Y, 1 - Y], 250), bounds=BOX)
    assert within(fits.coef)
    assert_allclose(fits.coef[-2], boxed(X, Y, *BOX)[0], atol=1e-5)


def test_a_bound_gives_separated_data_an_optimum_only_on_its_own_side():
    x, y = np.c_[[-2.0, -1, 1, 2]], [0, 0, 1, 1]
    assert_array_equal(jlr.fit(x, y, bounds=(None, 3)).coef, [3])
    with pytest.warns(jlr.FitWarning, match="separated"):
        jlr.fit(x, y, bounds=(0, None))


def test_derivatives_follow_the_free_coefficients_and_the_bounds():
    def coef(given):
        return jlr.solve(X, Y, l2=given[0], bounds=(LOW, [None, given[1], 0.1, 0.3, None])).params.coef

    def by_scipy(given):
        return boxed(X, Y, LOW, np.r_[np.inf, given[1], HIGH[2:]], l2=given[0])[0]

    at = np.array([5.0, -0.9])
    with jax.enable_x64(True):
        slopes = jax.jit(jax.jacrev(coef))(at)
    differences = [(by_scipy(at + nudge) - by_scipy(at - nudge)) / 0.02 for nudge in 0.01 * np.eye(2)]
    assert_allclose(slopes, np.transpose(differences), atol=1e-4)
    assert slopes[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"bounds": ([0, 0, 2, 0, 0], 1)}, "feature 2: its low is 2, and its high 1"),
        ({"bounds": (np.nan, 1)}, "its low is nan"),
        ({"bounds": (np.inf, None)}, "its low is inf"),
        ({"bounds": (0, [1, 2])}, "one for each of 5 features"),
        ({"bounds": [(0, 1)] * 5}, r"must be \(low, high\)"),
        ({"bounds": ("low", 1)}, "must be numbers"),
        ({"bounds": ({"a": 0}, 1)}, "by position"),
        ({"bounds": (0, 1), "penalty": jlr.GroupLasso()}, "not with the group lasso"),
        ({"bounds": (0, 1), "covariance": "laplace"}, "not valid under bounds"),
        ({"bounds": (0, 1), "firth": True}, "bounds cannot be combined with firth"),
        ({"bounds": (0, 1), "l1": 1.0, "solver": optax.sgd(0.1)}, "l1 cannot be combined"),
    ],
)
def test_what_is_refused(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(X, Y, **keywords)


def test_traced_bounds_that_cross_are_a_status():
    statuses = jax.vmap(lambda low: jlr.solve(X, Y, bounds=(low, 1)).status)(np.array([0.0, 2.0]))
    assert statuses.tolist() == [jlr.Status.CONVERGED, jlr.Status.INVALID_INPUT]


def test_the_command_line_and_configs(tmp_path):
    pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(y=Y).to_csv(tmp_path / "data.csv", index=False)
    expected = boxed(X[:, :2], Y, [-0.1, -np.inf], 0.1)[0]
    found = json.loads(command("fit", tmp_path / "data.csv", "--target=y", "--json", "--bounds", "-0.1,none", "0.1"))
    assert_allclose(list(found["coef"].values()), expected, atol=1e-6)
    (tmp_path / "c.toml").write_text('data = {file = "data.csv", target = "y"}\nfit.bounds = [[-0.1, -inf], 0.1]')
    command("run", tmp_path / "c.toml", "--out", tmp_path / "first")
    command("run", tmp_path / "first/config.json", "--out", tmp_path / "again")
    model = jlr.load(tmp_path / "again/fit.safetensors")
    assert_allclose(model.coef, expected, atol=1e-6)
    assert "within bounds" in model.summary()
