"""A finished model's scores, out-of-fold probabilities, and approximate leave-one-out."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.model_selection import ShuffleSplit

import jaxlogreg as jlr
from jaxlogreg.runtime import costs
from tests.accelerators import pretended
from tests.cases import logistic, trial
from tests.work import cells_read

X, Y = logistic()
WEIGHT = np.arange(300) % 3 + 1
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


@pytest.mark.parametrize(("classes", "threshold"), [(2, None), (2, 0.2), (2, 1.0), (4, None)])
def test_scores_equal_scikit_learns(classes, threshold):
    X, y = logistic(classes=classes)
    model = jlr.fit(X, y, class_weight={3: 1e-3} if classes > 2 else None)  # so that one class is never guessed
    found = model.evaluate(X, y, ["precision", "recall", "f1"], WEIGHT, threshold=threshold)
    guesses, average = model.predict(X, threshold=threshold), "macro" if classes > 2 else "binary"
    expected = metrics.precision_recall_fscore_support(
        y, guesses, average=average, sample_weight=WEIGHT, zero_division=0
    )
    assert_allclose([found["precision"], found["recall"], found["f1"]], expected[:3])
    assert found["accuracy"] == pytest.approx(np.average(guesses == y, weights=WEIGHT))
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, model.predict_proba(X), sample_weight=WEIGHT))


def test_a_formula_supplies_the_labels_and_a_bad_threshold_is_refused():
    model = jlr.fit_formula("y ~ dose", frame := trial())
    assert model.evaluate(frame)["log_loss"] == pytest.approx(model.statistics.deviance / 800)
    for each, threshold in [(model, 20), (jlr.fit(*logistic(classes=3)), 0.5)]:
        with pytest.raises(ValueError, match="threshold"):
            each.predict(frame, threshold=threshold)


def test_scores_and_curves_without_class_weights():
    run = {"validation": (X[:99], Y[:99]), "class_weight": {1: 9.0}, "scores": ["f1"], "history": True}
    assert "carry the class weights" in str(jlr.sweep(X, Y, {"l2": [1.0]}, score_class_weights=True, **run))
    result = jlr.sweep(X, Y, {"l2": [1.0]}, **run)
    expected = result.best.evaluate(X[:99], Y[:99], "f1")
    assert "class weights" not in str(result) and result.scores["f1"][0, 0] == pytest.approx(expected["f1"])
    for model in result.best, result.model(0), jlr.fit(X, Y, 1.0, **run):
        assert model.validation_history["log_loss"][-1] == pytest.approx(expected["log_loss"])


def test_out_of_fold_rows_may_be_dropped_never_held_out_or_held_out_twice(tmp_path):
    gappy, pairs = X.copy(), list(ShuffleSplit(3, test_size=0.4, random_state=0).split(X))
    gappy[5, 1], expected = np.nan, np.full((3, 300, 2), np.nan)
    for fold, (training, held) in enumerate(pairs):
        model = jlr.fit(gappy[training], Y[training], 1.0, missing="drop", offset=X[training, 0])
        expected[fold, held] = model.predict_proba(gappy[held], X[held, 0], missing="nan")
    jlr.sweep(gappy, Y, {"l2": [1e4, 1.0]}, cv=pairs, missing="drop", offset=X[:, 0]).save(tmp_path / "sweep")
    result = jlr.load(tmp_path / "sweep")
    assert_allclose(
        result.out_of_fold(gappy, X[:, 0]), np.ma.masked_invalid(expected).mean(0).filled(np.nan), atol=1e-6
    )
    for other in X[1:], X[::-1]:
        with pytest.raises(ValueError, match="pass the same X"):
            result.out_of_fold(other, 0)
    with pytest.raises(ValueError, match="holds out whole rows"):
        jlr.sweep(X, Y, {"l2": [1.0]}).out_of_fold(X)


@pytest.mark.parametrize(
    ("classes", "grid", "keywords"),
    [
        (2, {"l2": [0.1, 10.0]}, {"sample_weight": WEIGHT[:120], "class_weight": {0: 2.0}}),
        (2, {"l1": [1.0, 500.0]}, {"fit_intercept": False}),
        (2, {"l2": [0.01]}, {"reduction": "mean", "standardize": True, "bounds": (0, None)}),
        (3, {"l2": [0.0, 5.0]}, {}),
        (3, {"l1": [3.0]}, {"l2": 0.5}),
    ],
)
def test_leave_one_out_is_near_the_exact_one(classes, grid, keywords):
    X, y = logistic(120, classes=classes)
    exact, quick = (jlr.sweep(X, y, grid, cv=cv, **keywords) for cv in (np.arange(120), "loo"))
    assert quick.best_setting == exact.best_setting and "leave-one-out" in str(quick)
    truth, fitted = exact.out_of_fold(X), quick.best.predict_proba(X)
    assert abs(quick.out_of_fold(X) - truth).mean() < 0.12 * abs(fitted - truth).mean()
    weight = keywords.get("sample_weight")
    assert_allclose(quick.scores["log_loss"][:, 0], np.average(exact.scores["log_loss"], 1, weight), rtol=0.005)


def by_the_formula(X, y, model, l2):
    design, z = np.c_[X[:, model.coef != 0], np.ones(len(y))], model.decision_function(X)
    p = expit(z)
    hessian = design.T * (p * (1 - p)) @ design + np.diag([l2] * np.count_nonzero(model.coef) + [0])
    q = (design @ np.linalg.inv(hessian) * design).sum(1)
    return np.logaddexp(0, (1 - 2 * y) * (z + q * (p - y) / (1 - p * (1 - p) * q))).mean()


def apart_and_shared(X, y, grid):
    """Return the sweep with a Hessian for each setting, the sweep that shares them, and how many that saves."""
    results = []

    def call():
        results.append(jlr.sweep(X, y, grid, cv="loo", refit=False))

    apart, shared = (
        cells_read(call),
        cells_read(call, mock.patch.object(costs, "MULTIPLICATIONS_WORTH_A_SHARED_BASIS", 0)),
    )
    return *results, (apart["data_hessian"] - shared["data_hessian"]) / X.size


@pytest.mark.parametrize("name", ["l2", "l1"])
def test_near_fits_on_tall_data_share_a_hessian_and_keep_their_scores(name):
    (X, y), strengths = logistic(4000, 20), np.geomspace(0.01, 1000, 12)
    X = np.cumsum(X, axis=1)
    apart, shared, saved = apart_and_shared(X, y, {name: strengths})
    assert saved >= 6
    expected = [by_the_formula(X, y, apart.model(i), l2 * (name == "l2")) for i, l2 in enumerate(strengths)]
    assert_allclose(apart.scores["log_loss"][:, 0], expected, atol=1e-10)
    assert_allclose(shared.scores["log_loss"][:, 0], expected, atol=2e-5)  # of a correction of 5e-3


def many_by_the_formula(X, y, model, l2, weight):
    """Each row's Newton step from a Hessian of the other rows, in all K classes' parameters."""
    design, z, p = np.c_[X, np.ones(len(y))], model.decision_function(X), model.predict_proba(X)
    identity, free = np.eye(p.shape[1]), np.c_[model.coef != 0, np.ones(p.shape[1], bool)].ravel()
    J = np.einsum("kl,np->nklp", identity, design).reshape(*p.shape, -1)[..., free]
    own = J.mT @ (weight[:, None, None] * p[..., None] * (identity - p[:, None])) @ J
    ridge = np.diag(np.tile([l2] * X.shape[1] + [0], len(identity))[free])
    gradient = J.mT @ (weight[:, None] * (p - identity[y]))[..., None]
    return softmax(z + (J @ np.linalg.pinv(own.sum(0) + ridge - own, 1e-10, hermitian=True) @ gradient)[..., 0], axis=1)


@pytest.mark.parametrize("classes", [3, 4, 7])
@pytest.mark.parametrize("grid", [{"l2": [0.0]}, {"l2": [2.0]}, {"l1": [1.0]}])
def test_the_step_of_many_classes_is_newtons(classes, grid):
    X, y = logistic(classes=classes)
    result = jlr.sweep(X, y, grid, cv="loo", sample_weight=WEIGHT, refit=False)
    expected = many_by_the_formula(X, y, result.model(0), grid.get("l2", [0])[0], WEIGHT)
    assert_allclose(result.out_of_fold(X), expected, atol=1e-8)


@pytest.mark.parametrize("name", ["l2", "l1"])
def test_near_fits_of_three_classes_share_a_hessian_and_keep_their_scores(name):
    X, y = logistic(4000, 8, classes=3)
    kept = (y < 2) | (np.arange(4000) % 5 == 0)  # so that the last class is rare
    apart, shared, saved = apart_and_shared(np.cumsum(X, axis=1)[kept], y[kept], {name: np.geomspace(0.01, 300, 8)})
    assert saved >= 3
    assert_allclose(shared.scores["log_loss"], apart.scores["log_loss"], atol=2e-5)  # of a correction of 6e-3


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_leave_one_out_on_sparse_rows_and_on_an_accelerator(classes):
    X, Y = logistic(classes=classes)
    expected = jlr.sweep(X, Y, {"l2": [1.0]}, cv="loo")
    assert_allclose(
        jlr.sweep(scipy.sparse.csr_array(X), Y, {"l2": [1.0]}, cv="loo").out_of_fold(X),
        expected.out_of_fold(X),
        atol=1e-6,
    )
    with pretended("gpu"):
        found = jlr.sweep(X.astype(np.float32), Y, {"l2": [1.0]}, cv="loo", refit=False)
    assert_allclose(found.out_of_fold(X), expected.out_of_fold(X), atol=1e-4)
    assert_allclose(found.scores["log_loss"], expected.scores["log_loss"], atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_with_no_free_coefficient_leaving_a_row_out_changes_nothing(classes):
    result = jlr.sweep(*logistic(classes=classes), {"l1": [500.0]}, cv="loo", fit_intercept=False, refit=False)
    assert_allclose(result.scores["log_loss"], np.log(classes))


def test_a_class_of_one_row_is_scored_as_folds_score_it():
    X, y = logistic(80, classes=3)
    y[:2] = 3, 4
    with pytest.warns(jlr.FitWarning, match="lack a class"):
        exact = jlr.sweep(X, y, {"l2": [1.0]}, cv=np.arange(80)).scores
    quick = jlr.sweep(X, y, {"l2": [1.0]}, cv="loo")
    for name in "log_loss", "brier", "accuracy":
        assert quick.scores[name].item() == pytest.approx(np.nanmean(exact[name]), rel=0.04)
    assert quick.out_of_fold(X)[[0, 1], [3, 4]].max() < 1e-9


def test_leave_one_out_gives_no_score_that_it_cannot_estimate():
    with pytest.warns(jlr.FitWarning, match="1 of 2 settings have no scores.* leverage near 1"):
        result = jlr.sweep(*logistic(40, 80), {"l2": [1e-3, 100.0]}, cv="loo")
    assert np.isnan(result.scores["log_loss"][0]) and result.best_index == 1 and "roc_auc" not in result.scores
    for keywords in {"select": "roc_auc"}, {"scores": "average_precision"}, {"clusters": np.arange(300) // 2}:
        with pytest.raises(ValueError, match="use folds"):
            jlr.sweep(X, Y, {"l2": [1.0]}, cv="loo", **keywords)
    for keywords in ({"firth": True}, {"penalty": jlr.GroupLasso(1.0)}):
        with pytest.raises(ValueError, match="cv='loo' is for"):
            jlr.sweep(X, Y, {"l2": [1.0]}, cv="loo", **keywords)


@pytest.mark.parametrize("grid", [{"l2": [0.1, 10]}, {"l1": "auto"}, {"prior_std": [1, 2], "seed": [0, 1]}])
def test_the_training_rows_choose_no_penalty(grid):
    result = jlr.sweep(X, Y, grid)
    assert (result.best, result.best_setting) == (None, None) and "pass cv" in str(result)


def test_the_evidence_chooses_a_penalty_and_one_penalty_needs_no_choice():
    assert jlr.sweep(X, Y, {"l2": [1.0, 1e4]}, select="log_evidence").best_setting == {"l2": 1.0}
    assert jlr.sweep(X, Y, {"l2": [1.0]}).best.converged


def test_a_class_that_training_lacked_counts_as_wrong():
    X, y = logistic(classes=4)
    seen = y != 1
    model = jlr.fit(X[seen], y[seen], 1.0, class_weight=dict.fromkeys(range(4), 1))
    p = np.insert(model.predict_proba(X), 1, 0, axis=1)
    expected = {
        "log_loss": -np.log(p[seen, y[seen]]).mean(),
        "accuracy": metrics.accuracy_score(y, p.argmax(1)),
        "brier": metrics.brier_score_loss(y, p),
        "top_2_accuracy": metrics.top_k_accuracy_score(y, p, k=2),
    }
    with pytest.warns(jlr.FitWarning, match="never saw the class 1"):
        assert model.evaluate(X, y, "top_2_accuracy") == pytest.approx(expected)
        result = jlr.sweep(X[seen], y[seen], {"l2": [1.0]}, validation=(X, y), scores="top_2_accuracy", history=True)
    assert {name: value.item() for name, value in result.scores.items()} == pytest.approx(expected)
    assert result.best.validation_history["log_loss"][-1] == pytest.approx(expected["log_loss"])
    assert model.evaluate(X, y, "f1", sample_weight=seen) == pytest.approx(model.evaluate(X[seen], y[seen], "f1"))
    for call in (
        lambda: model.evaluate(X, y, "f1"),
        lambda: model.score(X, y.astype(str)),
        lambda: jlr.sweep(X[seen], y[seen], {"l2": [1.0]}, validation=(X, y), select="recall"),
    ):
        with pytest.raises(ValueError, match="y has the label"):
            call()
