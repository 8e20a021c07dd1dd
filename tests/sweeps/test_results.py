"""What is done with a result: replicates, members as models, and the sweep file."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg import plots
from tests.cases import logistic

X, Y = logistic()
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


@functools.cache
def seeded():
    grid = {"seed": [1, 5, 2], "learning_rate": [0.05, 0.3], "l2": [0.0, 1.0], "b1": [0.5, 0.9]}
    return jlr.sweep(X, Y, grid, solver=optax.adam, batch_size=10, tol=0, max_steps=40, cv=2, history=20)


def test_seeds_are_replicates():
    result = seeded()
    by_seed = result.scores["log_loss"].mean(1).reshape(3, 8)
    assert by_seed.argmin() >= 8, "the luckiest is not the first seed, or the test shows nothing"
    assert result.best_index == by_seed.mean(0).argmin() and result.best_setting["seed"] == 1
    assert "8 settings x 3 seeds x 2 folds" in result.summary()
    assert f"{by_seed[:, 3].mean():.5f} ± {by_seed[:, 3].std(ddof=1):.5f}" in result.summary()
    assert_array_equal(result.model({"learning_rate": 0.3, "l2": 0.0, "b1": 0.9}, 1).coef, result.coef[5, 1])
    with pytest.raises(ValueError, match="4 settings match"):
        result.model({"l2": 1.0})


def test_each_seed_weighs_its_own_folds(tmp_path):
    weight = np.random.default_rng(0).integers(1, 6, len(Y)) ** 4
    sweep = functools.partial(jlr.sweep, X, Y, cv=3, sample_weight=weight, refit=False)
    strengths = np.geomspace(30, 3000, 100).tolist()
    alone = [sweep({"l2": strengths}, seed=seed) for seed in range(3)]
    trained_on = np.array([[each.model(0, fold).statistics.weight for fold in range(3)] for each in alone])
    means = [
        np.average(each.scores["log_loss"], 1, weight.sum() - own) for each, own in zip(alone, trained_on, strict=True)
    ]
    best = np.mean(means, 0).argmin()

    for seeds in ([0, 1, 2], [2, 1, 0]):
        result = sweep({"seed": seeds, "l2": strengths})
        result.save(tmp_path / "sweep")
        for each in (result, jlr.load(tmp_path / "sweep")):
            assert each.best_setting["l2"] == strengths[best]
            assert f"{np.mean(means, 0)[best]:.5f} ± {np.std(means, 0, ddof=1)[best]:.5f}" in each.summary()
            assert each.model({"seed": 1, "l2": strengths[0]}, 2).statistics.weight == trained_on[1, 2]


def test_plots_average_seeds_and_say_what_they_do_with_a_third_axis():
    means = seeded().scores["log_loss"].mean(1).reshape(3, 2, 2, 2).mean(0)
    ax = plots.heat_map(seeded())
    assert_allclose(ax.images[0].get_array(), means.min(2))
    assert ax.get_title() == "the mean over seeds, at the best b1"
    assert_allclose(plots.validation_curve(seeded()).lines[0].get_ydata(), means[:, 0, 0])
    plt.close("all")


def test_solvers_are_an_axis():
    solvers = ["newton", "lbfgs", optax.adam(0.1), optax.sgd(0.001), jlr.GradientDescent(0.001)]
    with pytest.warns(jlr.FitWarning, match="3 MAX_STEPS"):
        result = jlr.sweep(X + 1, Y, {"solver": solvers}, max_steps=20, refit=False)
    alone = [jlr.fit(X + 1, Y, solver=solver, tol=0, max_steps=20).coef for solver in solvers]
    assert_allclose(result.coef[:, 0], alone, atol=1e-4)
    assert result.table()["solver"][:4].tolist() == ["newton", "lbfgs", "optimiser", "optimiser #2"]
    with pytest.raises(ValueError, match="for the solver adam, unknown grid key 'momentum'"):
        jlr.sweep(X, Y, {"solver": [optax.sgd, optax.adam], "learning_rate": [0.1], "momentum": [0.9]})


def test_a_saved_sweep_opens_whole(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "l", "r")})
    rates = [optax.constant_schedule(0.001), optax.constant_schedule(0.002), 0.003]
    grid = {"learning_rate": rates, "momentum": [None, 0.9], "l2": [np.array([1.0, 2.0])]}
    run = {"solver": optax.sgd, "tol": 0, "max_steps": 30, "history": 2, "patience": 2, "validation": (frame, Y)}
    for result in (seeded(), jlr.sweep(frame, Y, grid, **run)):
        result.save(tmp_path / "sweep")
        jlr.load(tmp_path / "sweep").save(tmp_path / "again")
        stored = jlr.load(tmp_path / "again")
        pd.testing.assert_frame_equal(pd.DataFrame(stored.table()), pd.DataFrame(result.table()))
        assert stored.summary() == result.summary() and stored.best.summary() == result.best.summary()
        for ours, theirs in ((stored.best, result.best), (stored.model(3), result.model(3))):
            assert (ours.statistics, ours.best_step) == (theirs.statistics, theirs.best_step)
            np.testing.assert_equal(ours.validation_history, theirs.validation_history)
        assert_array_equal(stored.model(stored.best_setting).coef, result.coef[result.best_index, 0])
    assert stored.settings["momentum"][:2].tolist() == [None, 0.9]
    assert_array_equal(stored.model(1).predict(frame), result.model(1).predict(frame))


def test_a_model_from_parameters(tmp_path):
    coef = np.array([1.0, -2.0])
    jlr.Model.from_params(jlr.Params(coef, 0.5), ["well", "ill"], ["a", "b"]).save(tmp_path / "model")
    model, frame = jlr.load(tmp_path / "model"), pd.DataFrame({"b": [0.0, 1.0], "a": [1.0, 1.0]})
    assert_allclose(model.decision_function(frame), [1.5, -0.5])
    assert model.predict(frame).tolist() == ["ill", "well"] and model.score(frame, ["ill", "ill"]) == 0.5
    assert not model.converged and "nan" not in model.summary()
    with pytest.raises(ValueError, match="classes must hold 2 different values"):
        jlr.Model.from_params(jlr.Params(coef, 0.0), classes=[1, 2, 3])
