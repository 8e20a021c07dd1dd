"""The group lasso, against its conditions for a minimum."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import jaxlogreg as jlr
from tests.accelerators import pretended
from tests.cases import logistic

X, Y = logistic(300, 12)
GROUPS = np.arange(12) // 3


def violation(params, X, y, strength, groups, l2=0.0):
    """The largest breach of the conditions, which demand exact zeros, as a share of the strength."""
    z = X @ params.coef.T + params.intercept
    residual = expit(z) - y if z.ndim == 1 else softmax(z, axis=1) - np.eye(z.shape[1])[y]
    slope, breaches = (X.T @ residual).T + l2 * params.coef, [abs(residual.sum(0)).max()]
    for group in np.unique(groups):
        w, g = params.coef[..., groups == group], slope[..., groups == group]
        breaches.append(
            np.linalg.norm(g + strength * w / np.linalg.norm(w)) if w.any() else np.linalg.norm(g) - strength
        )
    return max(breaches) / strength


def n_zero_groups(coef, groups):
    return sum(not coef[..., groups == group].any() for group in np.unique(groups))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("scales", [np.ones(12), 10.0 ** (np.arange(12) % 3 * 2 - 2)])
@pytest.mark.parametrize("fit", [jlr.fit, jlr.fit_stream])
def test_one_fit(classes, scales, fit):
    y, groups, scaled = logistic(300, 12, classes)[1], np.r_[GROUPS, 4, 4], np.c_[X * scales, X[::-1, :2] / 9]
    model = fit(scaled, y, l2=0.1, penalty=jlr.GroupLasso(5.0, groups))
    assert violation(model, scaled, y, 5.0, groups, l2=0.1) < 1e-5
    assert 0 < n_zero_groups(model.coef, groups) < 5


@pytest.mark.parametrize("classes", [2, 4])
def test_columns_that_are_nearly_alike_take_few_steps(classes):
    y, alike = logistic(300, 12, classes)[1], X[:, :1] + X / 1000
    model = jlr.fit(alike, y, penalty=jlr.GroupLasso(0.01, GROUPS), max_steps=12)
    assert violation(model, alike, y, 0.01, GROUPS) < 1e-4


def test_groups_of_one_are_the_lasso_and_each_group_may_have_its_strength():
    assert_allclose(jlr.fit(X, Y, penalty=jlr.GroupLasso(9.0)).coef, jlr.fit(X, Y, l1=9.0).coef, atol=1e-7)
    model = jlr.fit(X, Y, penalty=jlr.GroupLasso([1e3, 1e3, 1e3, 0], list("dddcccbbbaaa")))
    assert_allclose(model.coef, np.r_[jlr.fit(X[:, :3], Y).coef, np.zeros(9)], atol=1e-7)
    params = jlr.Params(np.r_[np.zeros(3), np.ones(9)], 0.0)
    jlr.check_gradient(params, X, Y, penalty=jlr.GroupLasso(2.0, GROUPS))
    added = jlr.loss(params, X, Y, penalty=jlr.GroupLasso(2.0, GROUPS)) - jlr.loss(params, X, Y)
    assert_allclose(added, 6 * np.sqrt(3), rtol=1e-4)


def wide(layout):
    """(X as it is given, as an array, y, groups). It is wide enough for working sets."""
    dense, y = logistic(200, 300)
    if layout != "coded":
        dense = dense * (dense > 0.5 if layout == "sparse" else 1)
        return scipy.sparse.csr_array(dense) if layout == "sparse" else dense, dense, y, np.arange(300) % 60
    frame = pd.DataFrame(np.digitize(dense[:, :70], [-0.7, 0, 0.7]).astype(str))
    return frame, pd.get_dummies(frame, drop_first=True).to_numpy(float), y, np.arange(210) // 3


@pytest.mark.parametrize("layout", ["dense", "sparse", "coded"])
def test_a_path_with_folds(layout, monkeypatch):
    monkeypatch.setattr("jaxlogreg.sweeps.grid.PATH_LENGTH", 6)
    monkeypatch.setattr("jaxlogreg.sweeps.points._PATH_DECADES", 0.5)
    given, dense, y, groups = wide(layout)
    penalty, folds = jlr.GroupLasso(groups=None if layout == "coded" else groups), np.arange(200) % 4
    path = jlr.sweep(given, y, {"strength": "auto"}, penalty=penalty, refit=False)
    strengths = path.settings["strength"]
    entry = max(np.linalg.norm(dense[:, groups == group].T @ (y - y.mean())) for group in set(groups))
    assert_allclose(strengths[0], entry, rtol=1e-6)
    assert not path.coef[0].any() and path.coef[1].any() and n_zero_groups(path.coef[-1], groups) > 0
    folded = jlr.sweep(given, y, {"strength": strengths[[1, 3]]}, penalty=penalty, cv=folds)
    for index, strength in enumerate(strengths):
        assert violation(path.model(index), dense, y, strength, groups) < 1e-3
    assert violation(folded.model(1, 2), dense[folds != 2], y[folds != 2], strengths[3], groups) < 1e-3


def test_on_a_device_and_in_a_sweep():
    _, dense, y, groups = wide("dense")
    with pretended("gpu"):
        model = jlr.fit(dense.astype(np.float32), y, penalty=jlr.GroupLasso(20.0, groups))
    assert violation(model, dense, y, 20.0, groups) < 1e-3
    fits = jlr.fit_many(X, np.c_[Y, Y[::-1]], penalty=jlr.GroupLasso(15.0, GROUPS))
    assert violation(jlr.Params(fits.coef[1], fits.intercept[1]), X, Y[::-1], 15.0, GROUPS) < 1e-4


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"penalty": jlr.GroupLasso(1.0, [0, 1])}, "a label for each of 12"),
        ({"penalty": jlr.GroupLasso([1.0, 2.0], GROUPS)}, "each of 4 groups"),
        ({"penalty": jlr.GroupLasso(-1.0)}, "must not be negative"),
        ({"penalty": jlr.GroupLasso(1.0), "l1": 1.0}, "give only one"),
        ({"penalty": jlr.GroupLasso(1.0), "solver": jlr.GradientDescent()}, "group lasso cannot be combined"),
        ({"penalty": jlr.GroupLasso(1.0), "covariance": "laplace"}, "not valid after the group lasso"),
        ({"penalty": jlr.GroupLasso(pd.Series({"b": 1.0, "a": 2.0}))}, "by position"),
        ({"penalty": jlr.GroupLasso(1.0, [[0, 1], [2]])}, "a sortable label for each"),
        ({"penalty": "l2"}, "l1 and l2 are keywords"),
    ],
)
def test_refusals(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(X, Y, **keywords)
