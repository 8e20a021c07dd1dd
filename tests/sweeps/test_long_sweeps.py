"""Sweeps that resume, stop at a goal, keep their rows sharded, or read a stream."""

import signal
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg import plots
from jaxlogreg.runtime import costs
from jaxlogreg.training import advance
from tests.cases import ROOT, compilations, flat, logistic
from tests.sweeps.killed import long_sweep
from tests.work import calls_of, cells_read

X, Y = logistic()
HELD = X[:100], Y[:100]
RUN = {"batch_size": 50, "reduction": "mean", "validation": HELD}
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def test_a_sweep_that_is_killed_resumes_and_equals_an_unbroken_one(tmp_path):
    killed = subprocess.run([sys.executable, "-m", "tests.sweeps.killed", tmp_path / "sweep"], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    heard = []
    resumed = long_sweep(checkpoint=tmp_path / "sweep", callback=lambda entry: heard.append(entry.step))
    assert heard == [30, 30, 36, 36, 42, 42, 48, 48]  # the two short runs had finished
    whole = long_sweep(callback=lambda entry: None)
    for name in ("coef", "history", "steps", "status"):
        assert_array_equal(getattr(resumed, name), getattr(whole, name))
    assert_array_equal(flat(resumed.best), flat(whole.best))


@pytest.mark.parametrize(
    "call",
    [
        lambda X, **keywords: jlr.sweep(X, Y, {"l1": [1.0, 5.0]}, cv=3, refit=False, **keywords),
        lambda X, **keywords: jlr.bootstrap(X, Y, 20, **keywords),
        lambda X, **keywords: jlr.fit_many(X, np.c_[Y, X[:, 0] * X[:, 1] > 0], **keywords),
    ],
)
def test_exact_fits_that_have_finished_are_kept_and_other_calls_are_refused(call, tmp_path):
    found = [call(X, checkpoint=tmp_path)]
    assert not cells_read(lambda: found.append(call(X, checkpoint=tmp_path)))["loss_and_gradient"]
    assert cells_read(lambda: call(X))["loss_and_gradient"]
    assert_array_equal(found[0].coef, found[1].coef)
    with pytest.raises(ValueError, match="differs in its data"):
        call(2 * X, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its penalty"):
        call(X, l2=3.0, checkpoint=tmp_path)


def test_an_interrupted_exact_sweep_has_the_history_of_an_unbroken_one(tmp_path):
    def interrupt(entry):
        if entry.fold == 1 and entry.step == 2:
            raise KeyboardInterrupt

    grid = {"l2": [1.0, 30.0]}
    with pytest.raises(KeyboardInterrupt):
        jlr.sweep(X, Y, grid, cv=3, callback=interrupt, checkpoint=tmp_path)
    resumed = jlr.sweep(X, Y, grid, cv=3, history=True, checkpoint=tmp_path)
    assert_allclose(resumed.history, jlr.sweep(X, Y, grid, cv=3, history=True).history)


def test_a_saved_point_keeps_its_counts_whole(tmp_path):
    points = [{"epochs": 5, "batch_size": 30}, {"epochs": 1}]
    jlr.sweep(X, Y, points, solver=optax.sgd(0.1), reduction="mean").save(tmp_path / "sweep")
    assert repr(jlr.load(tmp_path / "sweep").best_setting) == repr(points[0])


def test_members_that_reach_the_goal_cost_no_more_steps_and_compile_nothing(monkeypatch):
    monkeypatch.setattr(costs, "SEGMENT_SECONDS", 1e-4)
    monkeypatch.setattr(costs, "MOST_RUNS_IN_A_CALL_ON_A_CPU", 2)
    grid, run = {"learning_rate": [1e-5, *np.geomspace(0.3, 1, 7)]}, RUN | {"solver": optax.sgd, "epochs": 40}

    def calls(goal):
        with calls_of(advance, "in_xla") as program:
            result = jlr.sweep(X, Y, grid, goal={"log_loss": goal}, **run)
        return program.call_count, result

    all_calls, whole = calls(0.0)
    with compilations() as seen:
        few_calls, stopped = calls(0.6)
    assert few_calls < 0.4 * all_calls and not seen
    assert_array_equal(stopped.steps, np.minimum(whole.steps_to("log_loss", 0.6), 240))


@pytest.mark.parametrize("cv", [3, np.arange(300) % 3])
def test_sharded_rows_stay_sharded_with_folds_scores_and_the_refit(cv):
    mesh, rows = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")), X.astype(np.float32)
    placed = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("rows")))
    sharded, plain = (jlr.sweep(each, Y, {"l2": [1.0, 30.0]}, cv=cv) for each in (placed, rows))
    assert len(sharded.best.statistics.devices) == 4
    assert_allclose(sharded.coef, plain.coef, atol=1e-4)
    for name in plain.scores:
        assert_allclose(sharded.scores[name], plain.scores[name], atol=1e-4)


def test_each_pass_of_a_stream_serves_all_the_settings():
    def passes(strengths):
        chunks = mock.Mock(side_effect=lambda: ((X[at : at + 100], Y[at : at + 100]) for at in (0, 100, 200)), spec=len)
        result = jlr.sweep(chunks, None, {"l2": strengths}, validation=HELD, refit=False)
        assert_allclose(result.coef[:, 0], [jlr.fit(X, Y, l2).coef for l2 in strengths], atol=1e-5)
        return chunks.call_count

    assert passes(np.geomspace(1, 30, 12).tolist()) <= 2 * passes([1.0])


def test_points_have_their_own_optimisers_and_the_best_is_not_trained_again():
    points = [
        {"solver": optax.sgd, "learning_rate": 0.3, "momentum": 0.5},
        {"solver": optax.adam, "learning_rate": 0.001},
    ]
    heard = []
    result = jlr.sweep(X, Y, points, epochs=4, callback=heard.append, **RUN)
    alone = jlr.fit(X, Y, solver=optax.sgd(0.3, momentum=0.5), epochs=4, **RUN)
    assert len(heard) == 2 * 5 and result.best_setting == points[0]
    assert_allclose(flat(result.best), flat(alone))
    assert (np.asarray(result.table()["seconds"]) > 0).all()


def test_an_automatic_ridge_path_follows_the_scale_of_x():
    small, large = (
        jlr.sweep(scale * X, Y, {"l2": "auto"}, validation=(scale * HELD[0], HELD[1])) for scale in (1, 100)
    )
    assert_allclose(large.settings["l2"], 1e4 * small.settings["l2"])
    assert_allclose(large.scores["log_loss"], small.scores["log_loss"], rtol=1e-5)


def test_a_short_table_shows_the_winner_and_says_which_rows_were_scored():
    result = jlr.sweep(X, Y, {"l2": [*range(101, 121), 1.25, *range(121, 141)]}, cv=3)
    assert "1.25" in result.summary(4).split("est")[0] and "held-out" in result.summary(4)


def test_plots_of_a_study_with_several_optimisers_and_of_scattered_points():
    grid = {"solver": [optax.sgd, optax.adam], "learning_rate": [0.1], "batch_size": [10, 50]}
    result = jlr.sweep(X, Y, grid, epochs=10, history=1, reduction="mean", validation=HELD)
    lines = {line.get_label(): line for line in plots.batch_scaling(result, "log_loss", 0.6, by="solver").lines}
    for name, steps in zip(("sgd", "adam"), result.steps_to("log_loss", 0.6).reshape(2, 2), strict=True):
        assert_array_equal(next(line for label, line in lines.items() if name in label).get_ydata(), steps)
    points = [{"l1": l1, "l2": l2} for l1, l2 in np.random.default_rng(0).uniform(1, 9, (6, 2))]
    drawn = plots.heat_map(jlr.sweep(X, Y, points, cv=2), x="l1", y="l2").collections[0].get_offsets()
    assert_allclose(np.sort(drawn, 0), np.sort([list(point.values()) for point in points], 0))
