"""Held-out curves, early stopping and scores, against scikit-learn's metrics and against shorter runs."""

import contextlib
import os
import signal
import threading

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import jaxlogreg as jlr
from jaxlogreg import plots
from jaxlogreg.interface import progress_bar
from tests.accelerators import metered, pretended
from tests.cases import logistic

ALL_X, ALL_Y = logistic(400, 40)
X, Y, HELD = ALL_X[:80], ALL_Y[:80], (ALL_X[80:], ALL_Y[80:])
ADAM = {"solver": optax.adam(0.05), "tol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def held_out_loss(model, X=HELD[0], y=HELD[1], weight=None):
    return np.average(np.logaddexp(0, (1 - 2 * y) * model.decision_function(X)), weights=weight)


def margin(logits, y, weight):
    return jnp.mean((2 * y - 1) * logits)  # it would be wrong if there were rows of no weight


@pytest.mark.parametrize(("keywords", "every"), [({"history": 7}, 7), ({"batch_size": 16}, 5)])
def test_a_curve_is_the_scores_of_shorter_runs(keywords, every):
    model = jlr.fit(X, Y, validation=HELD, scores=["roc_auc", margin], max_steps=600, **ADAM, **keywords)
    shorter = jlr.fit(X, Y, max_steps=350, **ADAM, **keywords)
    z, at = (
        shorter.decision_function(HELD[0]),
        {name: curve[350 // every] for name, curve in model.validation_history.items()},
    )
    expected = (
        held_out_loss(shorter),
        shorter.score(*HELD),
        metrics.roc_auc_score(HELD[1], z),
        np.mean((2 * HELD[1] - 1) * z),
    )
    assert list(at) == ["log_loss", "accuracy", "roc_auc", "margin"]
    assert_allclose(list(at.values()), expected, rtol=1e-6)
    assert len(model.history) == len(model.validation_history["accuracy"]) == 600 // every + 1


@pytest.mark.parametrize("call", ["fit", "stream", "mesh", "mesh and adam", "working sets"])
def test_every_kind_of_fit_has_curves(call):
    wide, y = logistic(400, 200 if call == "working sets" else 4)
    wide, mesh = wide + 3, jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    keywords = {
        "mesh": {"mesh": mesh},
        "mesh and adam": {"mesh": mesh, "max_steps": 5} | ADAM,
        "working sets": {"l1": 9.0},
    }
    fit = jlr.fit_stream if call == "stream" else jlr.fit
    weighted = {"class_weight": {1: 3.0}, "score_class_weights": True}
    model = fit(wide[:301], y[:301], **weighted, validation=(wide[301:], y[301:]), **keywords.get(call, {}))
    expected = held_out_loss(model, wide[301:], y[301:], 1 + 2 * y[301:])
    assert_allclose(model.validation_history["log_loss"][-1], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("keywords", "every"),
    [({"history": 2}, 2), ({"batch_size": 40, "history": True}, 1)],
)
def test_patience_returns_the_best_step(keywords, every):
    run = ADAM | keywords
    curve = jlr.fit(X, Y, validation=HELD, max_steps=60, **run).validation_history["log_loss"]
    stopped = jlr.fit(X, Y, validation=HELD, patience=4, **run)
    epochs = 80 // keywords.get("batch_size", 80)
    assert 0 < stopped.best_step == every * curve.argmin() == stopped.steps - 4 * epochs
    cut_short = jlr.fit(X, Y, validation=HELD, patience=400, max_steps=60, **run)
    alone = jlr.fit(X, Y, max_steps=stopped.best_step, **run)
    for model in (stopped, cut_short):
        assert model.status == jlr.Status.STOPPED_EARLY and not model.converged
        assert_allclose([*model.coef, model.objective], [*alone.coef, alone.objective])


def test_patience_does_not_hide_a_rate_that_is_too_large():
    with pytest.warns(jlr.FitWarning, match="Lower the learning rate"):
        jlr.fit(X, Y, l2=1.0, validation=HELD, patience=2, solver=optax.sgd(3.0))
    with pytest.warns(jlr.FitWarning, match="No step did better"):
        assert jlr.fit(X, Y, validation=(X, 1 - Y), patience=2, **ADAM).status == jlr.Status.STOPPED_EARLY


@pytest.mark.parametrize("where", ["gpu", "mesh"])
def test_each_member_of_a_sweep_stops_by_its_own_fold(where):
    folds, grid = np.arange(400) % 2, {"learning_rate": [0.02, 0.05]}
    run = {"tol": 0, "patience": 3, "class_weight": "balanced", "scores": [margin] * (where == "gpu")}
    mesh = jax.make_mesh((2,), ("members",), devices=jax.devices("cpu")[:2]) if where == "mesh" else None
    with pretended("gpu") if where == "gpu" else contextlib.nullcontext():
        result = jlr.sweep(ALL_X, ALL_Y, grid, solver=optax.adam, cv=folds, history=True, mesh=mesh, **run)
    held = ALL_X[folds == 1], ALL_Y[folds == 1]
    alone = jlr.fit(ALL_X[folds != 1], ALL_Y[folds != 1], solver=optax.adam(0.05), validation=held, **run)
    member = result.model({"learning_rate": 0.05}, fold=1)
    assert (member.best_step, member.steps, member.statistics.rows) == (alone.best_step, alone.steps, 200)
    assert_allclose(member.coef, alone.coef, atol=1e-7)
    for name, curve in alone.validation_history.items():
        assert_allclose(member.validation_history[name], curve, rtol=1e-7)
        assert_allclose(result.scores[name][1, 1], curve[alone.best_step], rtol=1e-7)
    assert len(np.unique(result.steps)) > 1 and "STOPPED_EARLY" in result.summary()
    assert result.best.steps == round(result.best_step[result.best_index].mean())
    assert result.best.status == jlr.Status.STOPPED_EARLY


def test_curves_of_paths_resamples_and_targets():
    result = jlr.sweep(X + 3, Y, {"l2": [1.0, 9.0]}, validation=(HELD[0] + 3, HELD[1]), history=True)
    for model in (result.model(0), result.model(1), result.best):
        assert_allclose(model.validation_history["log_loss"][-1], held_out_loss(model, HELD[0] + 3))
    draws = jlr.bootstrap(X, Y, 3, validation=HELD, patience=3, **ADAM)
    fits = jlr.fit_many(X, np.c_[Y, X[:, 0] > 0], validation=(HELD[0], np.c_[HELD[1], HELD[0][:, 0] > 0]), l2=1.0)
    for batch, step, y in ((draws, draws.best_step[1], HELD[1]), (fits, fits.steps[1], HELD[0][:, 0] > 0)):
        model = jlr.Model.from_params(jlr.Params(batch.coef[1], batch.intercept[1]))
        assert_allclose(batch.validation_history["log_loss"][1, step], held_out_loss(model, y=y))


@pytest.mark.parametrize("platform", [None, "tpu"])
def test_scores_equal_scikit_learns(platform):
    def macro(logits, y, weight):
        return metrics.f1_score(y, logits.argmax(1), sample_weight=weight, average="macro")

    (many, y), weight, folds = logistic(300, 4, 5), np.arange(300) % 4 / 2, np.arange(300) % 3
    with pretended(platform) if platform else contextlib.nullcontext():
        keywords = {"cv": folds, "sample_weight": weight}
        result = jlr.sweep(
            many, y, {"l2": [1e4, 1.0]}, scores=["top_3_accuracy", "balanced_accuracy"], select=macro, **keywords
        )
        tied = jlr.sweep(many[:, :2].round(), y > 2, {"l2": [1.0]}, select="average_precision", **keywords)
    held, keywords = folds == 1, {"sample_weight": weight[folds == 1]}
    z = result.model(1, 1).decision_function(many[held])
    expected = {
        "top_3_accuracy": metrics.top_k_accuracy_score(y[held], z, k=3, **keywords),
        "balanced_accuracy": metrics.balanced_accuracy_score(y[held], z.argmax(1), **keywords),
        "macro": macro(z, y[held], weight[held]),
    }
    assert_allclose([result.scores[name][1, 1] for name in expected], list(expected.values()), rtol=1e-5)
    assert (result.select, result.best_index) == ("macro", 1)
    z = tied.model(0, 1).decision_function(many[held, :2].round())
    assert_allclose(
        tied.scores["average_precision"][0, 1], metrics.average_precision_score(y[held] > 2, z, **keywords), rtol=1e-5
    )


def test_curves_and_scores_fetch_nothing_of_the_rows_length():
    tall, y = logistic(100_000)
    keywords = {
        "validation": (tall, y),
        "scores": ["average_precision"],
        "history": 2,
        "tol": 0,
        "max_steps": 4,
    }
    with pretended("gpu"), metered() as traffic:
        jlr.sweep(tall, y, {"learning_rate": [0.1, 0.2]}, solver=optax.adam, refit=False, **keywords)
    assert traffic.fetched < len(y)


def test_the_plot_has_both_curves():
    model = jlr.fit(X, Y, validation=HELD, patience=4, **ADAM)
    held, training, star = plots.learning_curves(model).lines
    assert_array_equal(held.get_ydata(), model.validation_history["log_loss"])
    assert_allclose(training.get_ydata()[0], np.log(2))
    assert star.get_xdata() == [model.best_step]
    plt.close("all")


@pytest.mark.parametrize("in_threads", [False, True])
def test_a_long_run_reports_progress_and_stops_on_ctrl_c(in_threads, monkeypatch):
    amounts, threads = [], threading.active_count()

    def advance(_, amount):
        amounts.append(amount)
        if len(amounts) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(progress_bar.ProgressBar, "advance", advance)
    handler, run = signal.signal(signal.SIGINT, signal.default_int_handler), {"tol": 0, "max_steps": 2**30}
    try:
        with pytest.raises(KeyboardInterrupt):
            if in_threads:
                mesh = jax.make_mesh((2,), ("members",), devices=jax.devices("cpu")[:2])
                jlr.sweep(X, Y, {"learning_rate": [0.01, 0.02]}, solver=optax.adam, mesh=mesh, **run)
            jlr.fit(X, Y, solver=optax.adam(0.01), **run)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < sum(amounts) < 1 and threading.active_count() == threads


def in_numpy(logits, y, weight):
    return np.average(np.asarray(logits), weights=weight)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"patience": 3} | ADAM, "patience needs held-out rows"),
        ({"scores": ["brier"]}, "scores needs held-out rows"),
        ({"validation": HELD, "patience": 3}, "patience needs a first-order solver"),
        ({"validation": (HELD[0][:, 1:], HELD[1])}, "in validation, X has 39 columns"),
        ({"validation": HELD, "scores": "top_2_accuracy"}, "always 1"),
        ({"validation": HELD, "scores": ["auc"]}, "did you mean 'roc_auc'"),
        ({"validation": HELD, "scores": [lambda *_: 0, lambda *_: 1]}, "two scores are named"),
        ({"validation": HELD, "scores": [lambda z, *_: z]}, "must return one number"),
        ({"validation": HELD, "scores": [metrics.f1_score]}, "wrap it"),
        ({"validation": HELD, "scores": [in_numpy]} | ADAM, "'in_numpy' is computed in a compiled run"),
    ],
)
def test_refusals(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(X, Y, **keywords)
