import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.model_selection import GroupKFold, ShuffleSplit

import jaxlogreg as jlr
from jaxlogreg.data.observations import Observations
from jaxlogreg.scores.ranking import roc_auc
from jaxlogreg.sweeps.scoring.selection import choose
from jaxlogreg.sweeps.splitting.splits import resamples
from tests.cases import HALVES, flat, logistic, optimality_violation, true_gap

X, Y = logistic()
FOLDS = np.arange(300) % 3
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def test_members_and_scores_equal_single_fits():
    weight = 1.0 + np.arange(300) % 4
    weighted = {"sample_weight": weight, "class_weight": "balanced", "score_class_weights": True}
    result = jlr.sweep(X, Y, {"l2": [0.1, 3.0, 300.0]}, cv=FOLDS, **weighted)
    for s, f in np.ndindex(3, 3):
        train, test = f != FOLDS, f == FOLDS
        alone = jlr.fit(
            X[train], Y[train], l2=result.settings["l2"][s], sample_weight=weight[train], class_weight="balanced"
        )
        assert_allclose(result.coef[s, f], alone.coef, atol=1e-6)
        p, w = alone.predict_proba(X[test])[:, 1], weight[test] / np.bincount(Y[train], weight[train])[Y[test]]
        peers = {"log_loss": metrics.log_loss, "brier": metrics.brier_score_loss, "roc_auc": metrics.roc_auc_score}
        for name, peer in peers.items():
            assert_allclose(result.scores[name][s, f], peer(Y[test], p, sample_weight=w), rtol=1e-6)
        assert_allclose(result.scores["accuracy"][s, f], metrics.accuracy_score(Y[test], p > 0.5, sample_weight=w))
    assert result.best_index == result.scores["log_loss"].mean(1).argmin()
    assert_allclose(
        flat(result.best), flat(jlr.fit(X, Y, sample_weight=weight, class_weight="balanced", **result.best_setting))
    )
    assert_array_equal(pd.DataFrame(result.table()).query("l2 == 3.0")["brier"], result.scores["brier"][1])


def test_splitters_groups_of_members_and_the_edge_warning():
    splitter, grid = (
        ShuffleSplit(5, train_size=0.5, test_size=0.2, random_state=0),
        {"l2": [100.0, 200.0, 400.0, 800.0]},
    )
    with pytest.warns(jlr.FitWarning, match="edge of the grid: l2 = 100 is its smallest"):
        result = jlr.sweep(X, Y, grid, cv=splitter, max_members=9, refit=False, sample_weight=np.ones(300))
    for fold, (train, test) in enumerate(splitter.split(X)):
        alone = jlr.fit(X[train], Y[train], l2=800.0)
        assert_allclose(
            result.scores["log_loss"][3, fold], metrics.log_loss(Y[test], alone.predict_proba(X[test])), rtol=1e-6
        )


def test_a_fold_that_lacks_the_outliers_does_not_trust_the_shared_hessian():
    far, y = X.copy(), Y.copy()
    far[[0, 3], 0], y[[0, 3]] = 1e8, [0, 1]
    result = jlr.sweep(far, y, {"l2": [0.1, 3.0, 300.0]}, cv=FOLDS, refit=False, tol=1e-8, sample_weight=np.ones(300))
    assert (
        true_gap(jlr.Params(result.coef[0, 0], result.intercept[0, 0]), far[FOLDS != 0], y[FOLDS != 0], l2=0.1) < 1e-5
    )


def test_an_l1_path_of_three_classes_with_a_validation_set(monkeypatch):
    X, y = logistic(classes=3)
    monkeypatch.setattr("jaxlogreg.sweeps.grid.PATH_LENGTH", 12)
    result = jlr.sweep(X[:200], y[:200], {"l1": "auto"}, validation=(X[200:], y[200:]), select="brier")
    assert not result.coef[0].any()
    assert result.coef[1].any()
    member = jlr.Params(result.coef[9, 0], result.intercept[9, 0])
    assert optimality_violation(member, X[:200], y[:200], l1=result.settings["l1"][9]) < 1e-4
    assert_allclose(
        result.scores["brier"].min(),
        ((result.best.predict_proba(X[200:]) - np.eye(3)[y[200:]]) ** 2).sum(1).mean(),
        rtol=1e-5,
    )


def test_a_diverging_member_spoils_no_other_and_flags_are_grouped():
    grid = {"learning_rate": [50.0, 0.003], "momentum": [0.5], "nesterov": [False, True]}
    with pytest.warns(jlr.FitWarning, match="2 of 4 fits.*DIVERGED"):
        result = jlr.sweep(X, Y, grid, solver=optax.sgd, l2=1.0, history=True, refit=False)
    assert result.best_setting["learning_rate"] == 0.003
    assert np.isnan(result.scores["log_loss"][:2]).all()
    alone = jlr.fit(X, Y, l2=1.0, solver=optax.sgd(0.003, 0.5, nesterov=True), history=True)
    assert_allclose(result.history[3, 0, :20], alone.history[:20], rtol=1e-10)
    assert abs(result.history[2, 0, 1] - result.history[3, 0, 1]) > 1


def test_the_evidence_chooses_a_prior_without_held_out_rows():
    widths = [0.05, 0.7, 50.0]
    result = jlr.sweep(X, Y, {"prior_std": widths}, select="log_evidence", refit=False)
    alone = [jlr.fit(X, Y, prior_std=width, covariance="laplace").posterior.log_evidence for width in widths]
    assert_allclose(result.scores["log_evidence"][:, 0], alone, rtol=1e-8)
    assert result.best_setting == {"prior_std": 0.7}


def test_the_one_standard_error_rule():
    losses = np.array([[0.40, 0.60], [0.45, 0.65], [0.70, 0.70], [0.1, 0.1]])
    status = np.zeros((4, 2), int)
    status[3, 0] = jlr.Status.DIVERGED
    strengths = [1.0, 10.0, 100.0, 0.1]
    assert [choose(losses, status, strengths, rule=rule).tolist() for rule in ("best", "one_se")] == [[0], [1]]


def test_roc_auc_with_ties():
    z = X[:, 0].round()
    for weight in (np.ones(300), np.arange(300) % 3):
        assert_allclose(roc_auc(z, Y, weight), metrics.roc_auc_score(Y, z, sample_weight=weight))


def test_resamples_are_fits_whose_spread_is_the_sandwich():
    draws, table = jlr.bootstrap(X, Y, n_resamples=600, seed=3), jlr.fit(X, Y, covariance="sandwich").table()
    low, high = draws.interval()
    assert_allclose(draws.coef.std(0), table["stderr"][1:], rtol=0.2)
    counts = resamples(Observations(X, Y), 3, np.array([77])).counts[0]
    assert counts.sum() == 300
    assert_allclose(draws.coef[77], jlr.fit(X, Y, sample_weight=counts).coef, atol=1e-4)
    assert_allclose((draws.coef > high.coef).mean(0), 0.025)
    assert_allclose((draws.coef < low.coef).mean(0), 0.025)
    assert_allclose(jlr.bootstrap(X, Y, n_resamples=1200, seed=3, max_members=600).coef[:600], draws.coef)


def test_many_targets_of_which_one_is_separated():
    targets = np.c_[Y, np.arange(300) % 50 == 0, X[:, 0] > 0]
    with pytest.warns(jlr.FitWarning, match="1 of 3 fits.*SEPARATED"):
        fits = jlr.fit_many(X, targets)
    assert fits.status.tolist() == [0, 0, jlr.Status.SEPARATED]
    assert_allclose(fits.coef[:2], [jlr.fit(X, target).coef for target in targets.T[:2]], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grid": {}}, "empty"),
        ({"grid": {"l2": []}}, "empty"),
        ({"grid": {"l3": [1]}}, "unknown grid key 'l3'"),
        ({"grid": {"l2": [1, -1]}}, "l2 must not be negative"),
        ({"grid": {"learning_rate": [1]}, "solver": optax.adam(0.1)}, "solver=optax.adam"),
        ({"l2": 1.0}, "both"),
        ({"cv": 301}, "301 folds"),
        ({"cv": FOLDS[1:]}, "299"),
        ({"select": "f2"}, "unknown score"),
        ({"rule": "one_se"}, "needs cv"),
        ({"validation": (X, Y + 1)}, "validation.*label 2"),
        ({"max_step": 3}, "did you mean 'max_steps'"),
    ],
)
def test_bad_sweeps_name_their_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.sweep(X, Y, **{"grid": {"l2": [1.0]}} | change)


def test_the_bootstrap_resamples_the_trials_behind_proportions():
    draws = jlr.bootstrap([[0.0], [1.0]], [0.25, 0.75], 600, sample_weight=[400, 400])
    assert_allclose(draws.coef.std(), np.sqrt(2 / 100 + 2 / 300), rtol=0.1)  # Woolf's error of a log odds ratio


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"covariance": "laplace"}, "not valid after the l1"),
        ({"covariance": "lapalce"}, "unknown covariance"),
        ({"cv": GroupKFold(3)}, r"split\(X, y, groups\)"),
        ({"cv": [[1, 2, 3], [4, 5, 6]]}, "two lists of indices"),
        ({"mesh": 2}, "jax.sharding.Mesh"),
    ],
)
def test_a_sweep_is_refused_before_any_fit(keywords, cause, monkeypatch):
    monkeypatch.delattr("jaxlogreg.sweeps.conclusion.fit_settings")
    with pytest.raises(ValueError, match=cause):
        jlr.sweep(X, Y, {"l1": [0.0, 1.0]}, **keywords)


@pytest.mark.parametrize("axis", ["l2", "l1"])
def test_a_fold_that_trains_on_one_class_has_no_optimum_and_no_say(axis):
    grid, folds = {axis: [1e6, 0.5]}, [*HALVES, (np.flatnonzero(Y), np.flatnonzero(1 - Y))]
    with pytest.warns(jlr.FitWarning, match="2 on rows that lack a class"):
        result = jlr.sweep(X, Y, grid, cv=folds)
    assert (result.status[:, 2] == jlr.Status.SEPARATED).all() and not result.status[:, :2].any()
    assert np.isnan(result.scores["log_loss"][:, 2]).all() and result.best_setting == {axis: 0.5}


@pytest.mark.parametrize("keywords", [{}, {"tol": 1e-6}, {"max_steps": 12}])
def test_the_loss_of_a_class_that_a_fold_never_saw_is_left_out(keywords):
    y, grid = np.r_[2, 3, Y[2:]], {"l2": [1e3, 0.5]}  # so that each fold lacks one
    with pytest.warns(jlr.FitWarning, match="4 on rows that lack a class"):
        result = jlr.sweep(X, y, grid, cv=HALVES, refit=False, **keywords)
    for fold, (_, held) in enumerate(HALVES):
        z = X[held[1:]] @ result.coef[1, fold].T + result.intercept[1, fold]
        expected = -scipy.special.log_softmax(z, 1)[np.arange(149), y[held[1:]]].mean()
        assert result.scores["log_loss"][1, fold] == pytest.approx(expected)
    assert result.best_setting == {"l2": 0.5}
