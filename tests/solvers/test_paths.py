"""L1 in working sets, against the conditions for a minimum on all the columns."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.solvers import working_set
from tests.cases import optimality_violation

RANDOM = np.random.default_rng(0)
WIDE = RANDOM.normal(size=(120, 600)) + RANDOM.normal(size=(120, 1))
FRAME = pd.DataFrame({name: pd.Categorical(RANDOM.permutation(1200) % 100) for name in "abcd"})
LAYOUTS = {
    "dense": (WIDE, WIDE),
    "sparse": (scipy.sparse.csr_array(WIDE * (WIDE > 1)), WIDE * (WIDE > 1)),
    "coded": (FRAME, pd.get_dummies(FRAME, drop_first=True).to_numpy(float)),
}
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def labels(matrix, classes):
    random = np.random.default_rng(1)
    return (matrix[:, :8] @ random.normal(0, 3, (8, classes)) + random.gumbel(size=(len(matrix), classes))).argmax(1)


def entry(matrix, y):
    """The strength at which the first coefficient enters."""
    events = np.eye(y.max() + 1)[y]
    return abs(matrix.T @ (events - events.mean(0))).max()


@pytest.fixture
def set_sizes(monkeypatch):
    sizes, restricted = [], working_set.restricted
    monkeypatch.setattr(
        working_set,
        "restricted",
        lambda task, chosen: sizes.append(len(chosen.indices)) or restricted(task, chosen),
    )
    return sizes


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_fit_of_a_path_with_folds_is_optimal(layout, classes, set_sizes):
    X, matrix = LAYOUTS[layout]
    y, folds = labels(matrix, classes), np.arange(len(matrix)) % 3
    strengths = entry(matrix, y) * np.array([0.3, 1.1, 0.6, 0.45, 0.2])  # in no order
    result = jlr.sweep(X, y, {"l1": strengths}, cv=folds, tol=1e-14)
    assert min(set_sizes) < matrix.shape[1] / 4
    for index, fold in np.ndindex(5, 3):
        fit = SimpleNamespace(coef=result.coef[index, fold], intercept=result.intercept[index, fold])
        assert optimality_violation(fit, matrix[folds != fold], y[folds != fold], l1=strengths[index]) < 1e-4
    assert optimality_violation(result.best, matrix, y, l1=result.best_setting["l1"]) < 1e-4


def test_targets_share_a_set_and_equal_single_fits(set_sizes):
    Y = np.c_[labels(WIDE, 2), labels(WIDE[:, 100:], 2)]
    fits = jlr.fit_many(WIDE, Y, l1=8.0, l2=1.0, tol=1e-14)
    assert set_sizes
    assert_allclose(fits.coef, [jlr.fit(WIDE, y, l1=8.0, l2=1.0, tol=1e-14).coef for y in Y.T], atol=1e-6)


def test_a_column_that_matters_only_beside_another_is_found():
    """Alone it says nothing of y, so the first set leaves it out."""
    X, signal = WIDE.copy(), RANDOM.normal(size=120)
    y = (signal > 0).astype(int)
    X[:, 1] = 3 * RANDOM.normal(size=120)
    X[:, 1] -= np.array([X[y == label, 1].mean() for label in (0, 1)])[y]
    X[:, 0] = X[:, 1] + 3 * signal
    model = jlr.fit(X, y, l1=10.0)
    assert model.coef[1] < 0
    assert optimality_violation(model, X, y, l1=10.0) < 1e-3


def test_an_unpenalised_column_that_separates_is_named():
    with pytest.warns(jlr.FitWarning, match="separated by column 'x400'"):
        jlr.fit(WIDE, WIDE[:, 400] > 0, l1=5.0 * (np.arange(600) != 400))


@pytest.mark.parametrize("seed", range(20))
def test_the_active_set_meets_the_conditions_for_a_minimum(seed):
    random = np.random.default_rng(seed)
    root = (random.normal(size=(random.choice([15, 60]), 30)) + random.normal(size=30)) * 10 ** random.uniform(
        -2, 2, 30
    )
    matrix, gradient = root.T @ root, root.T @ random.normal(size=len(root))
    theta, l1 = random.normal(size=30) * (random.random(30) < 0.3), np.r_[0, np.full(29, random.exponential())]
    step = Lasso(l1).exact_step(theta, gradient, matrix)
    slope, signs = gradient + matrix @ step, np.sign(theta + step)
    assert np.where(signs, abs(slope + l1 * signs), abs(slope) - l1).max() < 1e-6 * abs(matrix @ abs(step)).max()
