"""The mean loss, soft labels and label smoothing, against plain loops and against the rows that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

import jaxlogreg as jlr
from tests.cases import flat, logistic

X, Y = logistic()
Y3 = logistic(classes=3)[1]
WEIGHT = 1.0 + np.arange(300) % 3
SOFT = softmax(X[:, :3] + np.eye(3)[Y3], axis=1)
AS_ROWS = X.repeat(3, 0), np.tile(np.arange(3), 300)


def test_a_mean_is_a_sum_with_the_penalty_times_the_weight():
    for penalty in ({"l2": 0.01}, {"l1": 0.02}):
        keywords = {"sample_weight": WEIGHT, "class_weight": {0: 2.0}, "history": True}
        total = (WEIGHT * (2 - Y)).sum()
        mean = jlr.fit(X, Y, reduction="mean", **penalty, **keywords)
        summed = jlr.fit(X, Y, **{name: total * value for name, value in penalty.items()}, **keywords)
        assert_allclose(flat(mean), flat(summed), atol=1e-9)
        assert_allclose([mean.objective, mean.history[-1]], summed.objective / total)
        assert_allclose(mean.statistics.deviance, summed.statistics.deviance)
    assert "l1 = 0.02, on the mean loss" in mean.summary()


def test_each_fold_is_a_mean_over_its_own_rows_and_a_path_starts_where_it_should():
    folds = (np.arange(300) < 60).astype(int)
    result = jlr.sweep(X, Y, {"l2": [0.05]}, cv=folds, reduction="mean")
    for fold in (0, 1):
        alone = jlr.fit(X[folds != fold], Y[folds != fold], l2=0.05, reduction="mean")
        assert_allclose(result.coef[0, fold], alone.coef, atol=1e-6)
        assert_allclose(result.objective[0, fold], alone.objective)
    path = jlr.sweep(X, Y, {"l1": "auto"}, reduction="mean", label_smoothing=0.2, refit=False)
    assert_allclose(path.settings["l1"][0], 0.8 * abs(X.T @ (Y - Y.mean())).max() / 300, rtol=1e-6)


def test_the_rule_steps_on_the_mean():
    theta, design = np.zeros(5), np.c_[X, np.ones(300)]
    for _ in range(8):
        theta -= 0.5 * (design.T @ (1 / (1 + np.exp(-design @ theta)) - Y) / 300 + 0.1 * np.r_[theta[:4], 0])
    for solver in (jlr.GradientDescent(0.5), optax.sgd(0.5)):
        assert_allclose(flat(jlr.fit(X, Y, l2=0.1, reduction="mean", solver=solver, tol=0, max_steps=8)), theta)
    for solver, l2 in ((jlr.GradientDescent(), 0.0), (jlr.GradientDescent(0.5, 0.01), 6.0)):
        assert_allclose(jlr.fit(X, Y, reduction="mean", solver=solver).coef, jlr.fit(X, Y, l2=l2).coef, atol=1e-4)


def test_the_pure_loss_is_the_formula():
    params = jlr.Params(np.sin(np.arange(12.0)).reshape(3, 4), np.array([0.1, 0.0, -0.3]))
    logs = log_softmax(X @ params.coef.T + params.intercept, axis=1)
    for labels, targets in ((SOFT, SOFT), (Y3, np.eye(3)[Y3])):
        expected = np.average(-((0.9 * targets + 0.1 / 3) * logs).sum(1), weights=WEIGHT) + (params.coef**2).sum()
        keywords = {"l2": 2.0, "sample_weight": WEIGHT, "reduction": "mean", "label_smoothing": 0.1}
        assert_allclose(jlr.loss(params, X, labels, **keywords), expected, rtol=1e-6)
        jlr.check_gradient(params, X, labels, **keywords)
    assert jnp.isnan(jlr.loss(params, X, 2 * SOFT))
    with pytest.raises(AssertionError):
        jlr.check_gradient(params, X, Y3, reduction="mean", gradient_fn=lambda *args, **_: jlr.gradient(*args))


@pytest.mark.parametrize("keywords", [{}, {"l1": 3.0}, {"class_weight": "balanced"}, {"class_weight": {1: 0}}])
def test_a_soft_label_is_a_row_for_each_class(keywords):
    expected = jlr.fit(*AS_ROWS, sample_weight=(SOFT * WEIGHT[:, None]).ravel(), **keywords)
    for fit in (jlr.fit, jlr.fit_stream):
        model = fit(X, SOFT, sample_weight=WEIGHT, **keywords)
        assert model.classes.tolist() == expected.classes.tolist()
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("y", [np.array(["emu", "cat"])[Y], np.array(["emu", "cat", "dog"])[Y3]])
def test_a_frame_of_soft_labels_is_matched_by_name(y):
    frame, expected = pd.get_dummies(y).iloc[:, ::-1], jlr.fit(X, y)
    assert expected.score(X, frame) == expected.score(X, y)
    for model in (jlr.fit(X, frame), jlr.fit_stream(X, frame)):
        assert (model.predict(X) == expected.predict(X)).all()


def test_soft_labels_in_every_other_call():
    rows = {"sample_weight": SOFT.ravel()}
    expected = jlr.fit(*AS_ROWS, **rows)
    assert_allclose(jax.jit(jlr.solve)(X, SOFT).params.coef, expected.coef, atol=1e-4)
    assert_allclose(jlr.fit_gaussian(X, SOFT).coef, jlr.fit_gaussian(*AS_ROWS, **rows).coef)
    assert_allclose(expected.score(X, SOFT), expected.score(*AS_ROWS, **rows))
    assert_allclose(jlr.bootstrap(X, SOFT, 40, sample_weight=WEIGHT).coef.mean(0), expected.coef, atol=0.03)
    assert_allclose(jlr.fit(X, np.eye(2)[Y]).coef, jlr.fit(X, Y).coef)
    keywords = {"class_weight": "balanced", "scores": ["top_2_accuracy", "balanced_accuracy"]}
    soft = jlr.sweep(X, SOFT, {"l2": [1.0]}, cv=np.arange(300) % 2, **keywords)
    hard = jlr.sweep(*AS_ROWS, {"l2": [1.0]}, cv=(np.arange(300) % 2).repeat(3), **rows, **keywords)
    for name, values in hard.scores.items():
        assert_allclose(soft.scores[name], values, rtol=1e-6, err_msg=name)
    assert jlr.sweep(X, SOFT, {"l2": [1.0]}, cv=3).best.converged


@pytest.mark.parametrize(("y", "classes"), [(Y, 2), (Y3, 3)])
def test_smoothing_is_a_soft_label_and_ends_separation(y, classes):
    separated = np.c_[X, y]
    expected = jlr.fit(separated, 0.8 * np.eye(classes)[y] + 0.2 / classes)
    model = jlr.fit(separated, y, label_smoothing=0.2)
    assert_allclose(flat(model), flat(expected), atol=1e-7)
    assert_allclose(model.statistics.null_deviance, expected.statistics.null_deviance)
    result = jlr.sweep(separated, y, {"label_smoothing": [0.5, 0.2]}, refit=False)
    assert_allclose(result.coef[1, 0], expected.coef, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jlr.fit(X, SOFT * 1.1), "sums to 1.1 at row 0"),
        (lambda: jlr.fit(X, Y, reduction="average"), "reduction must be"),
        (lambda: jlr.fit(X, Y, label_smoothing=1), "label_smoothing must be"),
        (lambda: jlr.fit(X, Y, label_smoothing=0.1, covariance="laplace"), "label_smoothing is not one"),
        (lambda: jlr.fit_stream(lambda: [(X, SOFT), (X, Y3)]), "row 300 differs"),
        (lambda: jlr.fit_stream(X, Y, patience=3), "patience needs a first-order solver"),
        (lambda: jlr.solve(X, Y, validation=(X, Y)), "solve takes no validation"),
        (lambda: jlr.fit(X, Y, reducton="mean"), "did you mean 'reduction'"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
