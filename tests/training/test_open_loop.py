"""What gets into a run and out of it: callbacks, goals, costs, a loss of one's own, and an average."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg import plots
from tests.cases import compilations, flat, logistic

X, Y = logistic()
HELD = logistic(seed=0, n=100)
RUN = {"solver": optax.adam(0.05), "batch_size": 50, "reduction": "mean"}


def iterates(optimiser, loss, steps, weight=1.0, offset=0.0):
    """A plain optax loop in full batches. Each row is (coef, intercept)."""
    with jax.enable_x64(True):
        theta, found = jnp.zeros(5), []
        state, gradient = (
            optimiser.init(theta),
            jax.jit(jax.grad(lambda theta: jnp.sum(weight * loss(X @ theta[:4] + theta[4] + offset, Y)))),
        )
        for _ in range(steps):
            updates, state = optimiser.update(gradient(theta), state, theta)
            found.append(np.asarray(theta := theta + updates))
    return np.array(found)


@pytest.mark.parametrize("keywords", [RUN | {"epochs": 5}, {"solver": "lbfgs"}, {"solver": "newton"}])
def test_a_callback_hears_each_entry_once_in_the_callers_thread(keywords):
    heard = []
    model = jlr.fit(
        X, Y, validation=HELD, callback=lambda entry: heard.append((entry, threading.get_ident())), **keywords
    )
    entries, threads = zip(*heard, strict=True)
    assert set(threads) == {threading.get_ident()}
    assert [entry.step for entry in entries] == list(range(0, model.steps + 1, 6 if "epochs" in keywords else 1))
    assert_allclose([entry.objective for entry in entries], model.history)
    for entry in entries:
        z = HELD[0] @ entry.params.coef + entry.params.intercept
        assert entry.scores["log_loss"] == pytest.approx(np.mean(np.logaddexp(0, z) - HELD[1] * z))


def test_a_callback_stops_only_the_member_that_it_answers():
    def stop_the_first(entry):
        return entry.setting["learning_rate"] == 0.01 and entry.fold == 1 and entry.step == 12

    run = RUN | {"solver": optax.adam, "epochs": 5, "cv": 2, "refit": False}
    result = jlr.sweep(X, Y, {"learning_rate": [0.01, 0.1]}, callback=stop_the_first, **run)
    assert_array_equal(result.steps, [[30, 12], [30, 30]])
    assert result.status[0, 1] == jlr.Status.STOPPED_EARLY
    shorter = jlr.sweep(X, Y, {"learning_rate": [0.01, 0.1]}, **run | {"epochs": 2})
    assert_allclose(result.coef[0, 1], shorter.coef[0, 1])


def test_an_exception_in_a_callback_loses_no_checkpoint(tmp_path):
    def fail(entry):
        if entry.step == 18:
            raise OSError("the tracker is down")

    run, heard = RUN | {"epochs": 5, "checkpoint": tmp_path / "run"}, []
    with pytest.raises(OSError, match="tracker"):
        jlr.fit(X, Y, callback=fail, **run)
    resumed = jlr.fit(X, Y, callback=lambda entry: heard.append(entry.step), **run)
    assert heard == [18, 24, 30]
    assert_array_equal(flat(resumed), flat(jlr.fit(X, Y, history="epoch", epochs=5, **RUN)))


@pytest.mark.parametrize(("name", "goal"), [("objective", 0.55), ("accuracy", 0.5)])
def test_a_run_stops_at_its_first_entry_that_meets_the_goal(name, goal):
    run = RUN | {"epochs": 10, "validation": (X, Y), "history": 1}
    whole = jlr.fit(X, Y, **run)
    met = whole.history <= goal if name == "objective" else whole.validation_history[name] >= goal
    model = jlr.fit(X, Y, goal={name: goal}, **run)
    assert (model.status, model.steps) == (jlr.Status.STOPPED_EARLY, np.flatnonzero(met)[0])


def test_costs_count_the_rows_used_and_an_exact_solvers_warm_start():
    trained = jlr.fit(X, Y, epochs=3, history="epoch", **RUN | {"batch_size": 70})
    assert_allclose(trained.history_cost["passes"], np.arange(4) * 280 / 300)
    assert (np.diff(trained.history_cost["seconds"]) > 0).all()
    solved = jlr.fit(*logistic(60_000, 40), solver="lbfgs", history=True)
    assert solved.history[0] < 0.95 * 60_000 * np.log(2) and solved.history_cost["passes"][0] > 0
    line = plots.loss_curves({"Adam": trained}, x="passes").lines[0]
    assert_allclose(line.get_xdata(), trained.history_cost["passes"])


def test_a_loss_of_ones_own_with_weights_and_offsets_equals_a_plain_loop():
    weight, offset = np.arange(300) % 3, np.linspace(-1, 1, 300)
    run = {"solver": optax.sgd(0.01), "max_steps": 20, "sample_weight": weight, "offset": offset}
    model = jlr.fit(X, Y, loss=optax.sigmoid_focal_loss, **run)
    assert_allclose(flat(model), iterates(optax.sgd(0.01), optax.sigmoid_focal_loss, 20, weight, offset)[-1])


def test_the_derivative_of_a_run_reaches_a_loss_of_ones_own():
    def first_coefficient(gamma):
        def focal(logits, y):
            return optax.sigmoid_focal_loss(logits, y, gamma=gamma)

        return jlr.solve(X, Y, loss=focal, solver=optax.sgd(0.01), max_steps=5).params.coef[0]

    with jax.enable_x64(True):
        slope = (first_coefficient(2 + 1e-5) - first_coefficient(2 - 1e-5)) / 2e-5
        assert_allclose(jax.grad(first_coefficient)(2.0), slope, rtol=1e-5)


@pytest.mark.parametrize("decay", [0.8, 1.0])
def test_an_average_weighs_each_iterate_by_its_age(decay):
    model = jlr.fit(X, Y, solver=optax.sgd(0.01), epochs=20, average=decay)
    plain = iterates(optax.sgd(0.01), optax.sigmoid_binary_cross_entropy, 20)
    assert_allclose(flat(model), np.average(plain, 0, decay ** np.arange(20)[::-1]))
    assert model.objective == pytest.approx(np.sum(np.logaddexp(0, (1 - 2 * Y) * model.decision_function(X))))


def test_an_optimiser_sees_a_dense_layer():
    shapes = set()

    def update(gradient, state, params):
        shapes.add((params.coef.shape, params.intercept.shape))
        return jax.tree.map(jnp.zeros_like, gradient), state

    for classes in (2, 3):
        jlr.fit(*logistic(classes=classes), solver=optax.GradientTransformation(lambda _: (), update), epochs=1)
    assert shapes == {((4, 1), (1,)), ((4, 3), (3,))}


def test_a_longer_run_a_longer_history_and_a_resumed_run_compile_nothing(tmp_path):
    run = RUN | {"validation": HELD, "history": "epoch"}
    jlr.fit(X, Y, epochs=2, checkpoint=tmp_path / "run", **run)
    with compilations() as seen:
        jlr.fit(X, Y, epochs=700, **run)
        jlr.fit(X, Y, epochs=9, checkpoint=tmp_path / "run", **run)
    assert not seen


def test_a_run_that_diverges_on_a_sum_says_that_published_rates_are_for_a_mean():
    with pytest.warns(jlr.FitWarning, match="mean"):
        assert jlr.fit(X, Y, solver=optax.sgd(5.0), batch_size=50, epochs=3).status == jlr.Status.DIVERGED


def test_only_exact_solvers_limit_the_classes():
    rows, labels = np.random.default_rng(0).normal(size=(12_000, 2)).astype(np.float32), np.arange(12_000) % 6000
    assert jlr.fit(rows, labels, max_steps=1, **RUN).coef.shape == (6000, 2)
    with pytest.raises(ValueError, match="5,000"):
        jlr.fit(rows, labels)
