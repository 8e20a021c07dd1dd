"""The best setting, the best model and the printed status describe the coefficients that are returned."""

import itertools

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegressionCV
from tests.cases import logistic

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
X, Y = logistic()
HELD = X[200:], Y[200:]
EASY = X + np.outer(Y, [15, 0, 0, 0])  # which any setting classifies without error


@pytest.mark.parametrize("cv", [3, "loo"])
def test_a_tie_goes_to_the_strongest_penalty_in_any_order(cv):
    expected = jlr.sweep(EASY, Y, {"l2": [4.0]}, cv=cv).out_of_fold(EASY)
    for strengths in itertools.permutations([1.0, 2.0, 4.0]):
        result = jlr.sweep(EASY, Y, {"l2": strengths}, cv=cv, select="accuracy")
        assert (result.scores["accuracy"] == 1).all() and result.best_setting == {"l2": 4.0}
        assert_allclose(result.out_of_fold(EASY), expected, atol=1e-5)


@pytest.mark.parametrize("rates", [[0.1, 0.2], [0.2, 0.1]])
def test_a_tie_between_rates_goes_to_the_least_log_loss(rates):
    run = {"solver": optax.adam, "epochs": 40, "select": "accuracy"}
    result = jlr.sweep(EASY - EASY.mean(0), Y, {"learning_rate": rates}, **run)
    assert (result.scores["accuracy"] == 1).all() and result.best_index == result.scores["log_loss"].argmin()


@pytest.mark.parametrize("refit", [True, False])
def test_the_estimator_settles_a_tie_in_the_same_way(refit):
    for alphas in ([1.0, 4.0], [4.0, 1.0]):
        assert LogisticRegressionCV(alphas=alphas, cv=3, scoring="accuracy", refit=refit).fit(EASY, Y).alpha_ == 4


def test_a_setting_needs_all_its_seeds():
    grid = {"learning_rate": [0.01, 3.0], "seed": range(8)}
    result = jlr.sweep(X, Y, grid, solver=optax.sgd, batch_size=4, epochs=1, reduction="mean", validation=HELD)
    diverged = result.status[8:, 0] == jlr.Status.DIVERGED
    assert diverged.any() and not diverged.all()
    assert result.best_setting == {"learning_rate": 0.01, "seed": 0}
    assert [line.split()[-1] for line in result.summary().splitlines()[2:4]] == ["MAX_STEPS", "DIVERGED"]


@pytest.mark.parametrize("stop", [{"goal": {"log_loss": 0.66}}, {"max_steps": 1}, {"callback": lambda e: e.step == 1}])
def test_an_exact_member_that_stopped_short_is_the_best_model(stop):
    result = jlr.sweep(X[:200], Y[:200], {"l2": [0.1, 10.0]}, validation=HELD, **stop)
    best, member = result.best, result.model(result.best_index)
    assert (best.status, best.steps) == (member.status, member.steps) and not best.converged
    assert_allclose(best.coef, member.coef, atol=1e-12)
    assert best.objective == pytest.approx(member.objective)
    assert best.evaluate(*HELD)["log_loss"] == pytest.approx(result.scores["log_loss"][result.best_index, 0])
    assert best.history is member.history is None or (best.history == member.history).all()


def test_after_folds_that_stopped_at_a_goal_an_exact_refit_converges():
    best = jlr.sweep(X, Y, {"l2": [1.0]}, cv=3, goal={"log_loss": 0.69}).best
    assert_allclose(best.coef, jlr.fit(X, Y, l2=1.0).coef, atol=1e-8)


def test_any_splitter_that_takes_groups_is_given_the_clusters():
    class ByWard(GroupKFold):
        pass

    wards = np.arange(300) // 10
    found = jlr.sweep(X, Y, {"l2": [1.0]}, cv=ByWard(3), clusters=wards)
    assert_allclose(found.coef, jlr.sweep(X, Y, {"l2": [1.0]}, cv=GroupKFold(3).split(X, Y, wards)).coef)
    with pytest.raises(ValueError, match="ByWard needs the groups"):
        jlr.sweep(X, Y, {"l2": [1.0]}, cv=ByWard(3))
