"""A grid of optimisers is one `vmap`, and each of its runs is the run that `fit` would make alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg.interface.progress_bar import ProgressBar
from tests.cases import compilations, flat, logistic

X, Y = logistic()
RUN = {"batch_size": 50, "epochs": 3, "reduction": "mean"}
BACKTRACKING = optax.scale_by_backtracking_linesearch(3)
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def assert_each_run_is_as_it_would_be_alone(result, make, rows=(X, Y), rtol=1e-9, **run):
    for index, coef in enumerate(result.coef[:, 0]):
        arguments = {name: values[index].item() for name, values in result.settings.items()}
        assert_allclose(coef, jlr.fit(*rows, solver=make(**arguments), **run).coef, rtol=rtol, atol=rtol)


def counting(make):
    """Return `make` with a list of the calls that it has had."""
    calls = []

    @functools.wraps(make)
    def counted(**arguments):
        calls.append(arguments)
        return make(**arguments)

    return counted, calls


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.adamw(optax.cosine_decay_schedule(rate / 2, 20), weight_decay=rate**2),
        lambda rate: optax.adam(0.05, b2=1 - rate / 100),
        lambda rate: optax.sgd(jnp.sqrt(rate), momentum=0.9, nesterov=True),
        lambda rate: optax.adafactor(rate),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
        lambda rate: optax.inject_hyperparams(optax.sgd)(learning_rate=rate),
        lambda rate: optax.noisy_sgd(rate, key=0),
        lambda rate: optax.chain(optax.sgd(rate), BACKTRACKING),  # which evaluates the objective itself
    ],
)
def test_a_wide_grid_calls_its_function_only_a_few_times(make):
    counted, calls = counting(make)
    wide = jlr.sweep(X, Y, {"rate": np.geomspace(0.01, 0.3, 41)}, solver=counted, refit=False, **RUN)
    assert len(calls) < 12
    for index in (0, 40):
        alone = jlr.fit(X, Y, solver=make(wide.settings["rate"][index].item()), **RUN)
        assert_allclose(wide.coef[index, 0], alone.coef, rtol=1e-7)


def test_other_numbers_compile_nothing():
    def sweep(rates):
        return jlr.sweep(X, Y, {"learning_rate": rates, "b1": [0.5, 0.9]}, solver=optax.adam, refit=False, **RUN)

    sweep([0.01, 0.02])
    with compilations() as seen:
        result = sweep([0.03, 0.04])
    assert not seen
    assert_each_run_is_as_it_would_be_alone(result, optax.adam, **RUN)


def with_a_random_scale(rate):
    """A draw has other values in float64, so it must be made under the user's own settings."""
    return optax.sgd(rate * jax.random.uniform(jax.random.key(0)))


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.adam(rate) if rate < 0.1 else optax.sgd(rate),
        lambda rate: optax.adam(rate) if rate < 0.1 else jlr.GradientDescent(rate),
        lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, 18) if isinstance(rate, float) else rate),
        lambda rate: optax.adamw(0.1, weight_decay=rate if isinstance(rate, float) else 0.0),
        lambda rate: optax.adam(rate, b1=0.0 if isinstance(rate, float) else 0.9),
        lambda rate: optax.sgd(optax.warmup_cosine_decay_schedule(0.0, rate, 3, 18)),
        lambda rate: optax.sgd(float(np.sqrt(rate))),
        with_a_random_scale,
    ],
)
def test_a_function_that_needs_real_numbers_is_given_them(make):
    result = jlr.sweep(X, Y, {"rate": [0.01, 0.05, 0.5]}, solver=make, refit=False, **RUN)
    assert_each_run_is_as_it_would_be_alone(result, make, **RUN)


def test_a_function_may_branch_on_what_the_grid_does_not_vary_as_a_float():
    def make(rate, momentum, nesterov):
        return optax.sgd(rate, momentum if momentum > 0 else None, nesterov)

    counted, calls = counting(make)
    grid = {"rate": np.geomspace(0.01, 0.3, 20), "momentum": [0.9], "nesterov": [False, True]}
    result = jlr.sweep(X, Y, grid, solver=counted, refit=False, **RUN)
    assert len(calls) < 12
    assert_allclose(result.coef[-1, 0], jlr.fit(X, Y, solver=make(0.3, 0.9, True), **RUN).coef, rtol=1e-9)


def test_a_grid_in_float32_agrees_with_its_single_runs_to_rounding():
    rows = X.astype(np.float32), Y
    result = jlr.sweep(*rows, {"learning_rate": [0.01, 0.1], "b2": [0.9, 0.999]}, solver=optax.adam, refit=False, **RUN)
    assert_each_run_is_as_it_would_be_alone(result, optax.adam, rows, rtol=1e-4, **RUN)


@pytest.mark.parametrize("grid", [None, {"rate": [0.1, 0.2, 0.3]}, {"rate": [0.1, 0.2], "seed": [0, 1]}])
def test_a_rare_branch_runs_only_when_it_is_due(grid):
    """The counter is itself updated in the branch, as that of a variance-reduced method often is."""
    taken = []

    def make(rate):
        def restart(count):
            jax.debug.callback(lambda: taken.append(1))
            return jnp.zeros_like(count)

        def update(gradient, count, params):
            count = jax.lax.cond(count == 99, restart, lambda count: count + 1, count)
            return jax.tree.map(lambda part: -rate * part, gradient), count

        return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)

    run = {"batch_size": 30, "max_steps": 1000, "reduction": "mean"}
    if grid is None:
        jlr.fit(X, Y, solver=make(0.1), **run)
    else:
        jlr.sweep(X, Y, grid, solver=make, refit=False, **run)
    jax.effects_barrier()
    assert 10 <= len(taken) <= 40


def test_a_counter_that_depends_on_the_run_is_not_shared():
    def make(rate):
        def update(gradient, count, params):
            count = count + (jnp.abs(params.coef).sum() > 1)
            return jax.tree.map(lambda part: -rate / (1 + count) * part, gradient), count

        return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)

    result = jlr.sweep(X, Y, {"rate": [0.01, 0.3, 1.0]}, solver=make, callback=lambda entry: None, refit=False, **RUN)
    assert_each_run_is_as_it_would_be_alone(result, make, **RUN)


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
@pytest.mark.parametrize("stopping", [{"patience": 2}, {"goal": {"log_loss": 0.52}}, {"tol": 1e-3, "batch_size": None}])
def test_the_runs_of_a_group_stop_each_by_itself(stopping):
    run = RUN | {"epochs": 60, "l2": 0.01, "validation": (X[:100], Y[:100]), "history": 4} | stopping
    rates = [0.001, 0.2, 1.0, 5.0, 1e4]
    result = jlr.sweep(X[100:], Y[100:], {"learning_rate": rates}, solver=optax.sgd, refit=False, **run)
    alone = [jlr.fit(X[100:], Y[100:], solver=optax.sgd(rate), **run) for rate in rates]
    assert len(set(result.steps.ravel())) > 2 and len(set(result.status.ravel())) > 2
    assert_array_equal(result.status[:, 0], [model.status for model in alone])
    assert_array_equal(result.steps[:, 0], [model.steps for model in alone])
    for index, model in enumerate(alone[:3]):
        assert_allclose(flat(result.model(index)), flat(model), rtol=1e-9)
        assert_allclose(result.model(index).history, model.history, rtol=1e-9)


def test_groups_that_run_side_by_side_are_all_saved_when_one_fails(tmp_path, monkeypatch):
    grid, reports = {"learning_rate": [0.01, 0.1], "batch_size": [1, 2, 3]}, itertools.count()
    run = {"solver": optax.adam, "epochs": 200, "history": "epoch", "reduction": "mean", "refit": False}

    def fail_at_the_first_report(_, amount):
        """A later report may be a group's last, and then the other thread may leave nothing to resume."""
        if next(reports) == 0:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ProgressBar, "advance", fail_at_the_first_report)
        jlr.sweep(X, Y, grid, checkpoint=tmp_path, **run)
    heard = []
    resumed = jlr.sweep(X, Y, grid, checkpoint=tmp_path, callback=heard.append, **run)
    assert 0 < len(heard) < 6 * 200
    assert_allclose(resumed.history, jlr.sweep(X, Y, grid, **run).history, rtol=1e-9)
