"""Callbacks, streams, losses, optimisers and starts that users bring."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import flat, logistic

X, Y = logistic()
X3, Y3 = logistic(classes=3)
RUN = {"solver": optax.sgd(0.3), "epochs": 10, "reduction": "mean"}


def settings():
    config = jax.config
    return config.jax_enable_x64, config.jax_numpy_rank_promotion, jax.sharding.get_mesh().size, np.geterr()["divide"]


@pytest.mark.parametrize(
    "call",
    [
        lambda note: jlr.fit(X, Y, callback=note),
        lambda note: jlr.fit(X, Y, callback=note, **RUN),
        lambda note: jlr.sweep(X, Y, {"l2": [1.0]}, cv=2, callback=note),
        lambda note: jlr.sweep(X, Y, {"rate": [0.1]}, solver=lambda rate: note(0) or optax.adam(rate), epochs=1),
        lambda note: jlr.fit_stream(lambda: (note(0) or (X[part], Y[part]) for part in (np.s_[:99], np.s_[99:]))),
    ],
)
def test_the_users_code_runs_under_the_users_settings(call):
    seen, mesh = set(), jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"), np.errstate(divide="raise"):
        call(lambda _: seen.add(settings()))
        assert seen == {settings()}


def test_a_stream_keeps_a_setting_of_its_own_between_chunks():
    seen = set()

    def chunks():
        with jax.enable_x64(True):
            for part in (np.s_[:99], np.s_[99:]):
                seen.add(jax.config.jax_enable_x64)
                yield X[part], Y[part]

    assert jlr.fit_stream(chunks).converged and seen == {True} and not jax.config.jax_enable_x64


def test_a_stream_that_is_abandoned_leaves_the_settings_as_they_were():
    def chunks():
        with jax.numpy_rank_promotion("warn"):
            yield from [(X, Y), (X[:, :2], Y), (X, Y)]

    with pytest.raises(ValueError, match="columns"):
        jlr.fit_stream(chunks)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    try:
        assert jax.config.jax_numpy_rank_promotion == "raise"
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")


def test_a_fit_goes_on_after_the_main_thread_has_ended():
    code = """if True:
        import threading, jaxlogreg as jlr
        def fit():
            threading.main_thread().join()
            print(jlr.fit_stream(lambda: [([[0.0], [1.0]], [0.25, 0.75])]).coef.round(3))
        threading.Thread(target=fit).start()
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[2.197]\n"


@pytest.mark.parametrize(
    ("returned", "steps"), [(True, 0), (np.True_, 0), (jnp.array(True), 0), (1, 10), ("text", 10), (np.ones(2), 10)]
)
def test_only_true_stops_a_run(returned, steps):
    assert jlr.fit(X, Y, callback=lambda entry: returned, **RUN).steps == steps


@pytest.mark.parametrize(
    ("rows", "loss", "spelled_out"),
    [
        ((X, Y), optax.hinge_loss, lambda z, y: jnp.maximum(0, 1 - jnp.where(y == 1, z, -z))),
        ((X, Y), lambda z, y: jax.nn.softplus(-y * z), "cross_entropy"),
        ((X3, Y3), optax.softmax_cross_entropy, "cross_entropy"),
        ((X3, Y3), optax.softmax_cross_entropy_with_integer_labels, "cross_entropy"),
    ],
)
def test_a_loss_is_given_the_labels_that_it_expects(rows, loss, spelled_out):
    expected = flat(jlr.fit(*rows, loss=spelled_out, **RUN))
    assert_allclose(flat(jlr.fit(*rows, loss=loss, **RUN)), expected, atol=1e-12)
    traced = jax.jit(lambda X, y: jlr.solve(X, y, n_classes=rows[1].max() + 1, loss=loss, **RUN).params)
    assert_allclose(flat(traced(*rows)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (0.2 + 0.6 * Y, optax.hinge_loss),
        (Y, lambda z, y: optax.sigmoid_binary_cross_entropy(-z, y)),
        (Y, lambda z, y: jnp.array([0.0, 1.0])[y] * optax.sigmoid_binary_cross_entropy(z, y)),
        (Y, optax.l2_loss),
    ],
)
def test_a_loss_that_suits_no_coding_of_the_labels_is_refused(y, loss):
    with pytest.raises(ValueError, match="towards its own class"):
        jlr.fit(X, y, loss=loss, **RUN)


def test_a_traced_loss_that_pushes_a_class_away_is_invalid():
    def status(sign):
        return jlr.solve(X, Y, loss=lambda z, y: optax.sigmoid_binary_cross_entropy(sign * z, y), **RUN).status

    assert jax.vmap(status)(jnp.array([1.0, -1.0])).tolist() == [jlr.Status.MAX_STEPS, jlr.Status.INVALID_INPUT]


def test_sam_is_returned_at_its_true_parameters():
    sam = optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.5), sync_period=3)
    fits = [flat(jlr.fit(X, Y, **RUN | {"solver": sam, "epochs": steps})) for steps in (3, 4, 5, 6)]
    assert_allclose(fits[1:3], [fits[0], fits[0]])
    assert not np.allclose(fits[3], fits[0])


def test_a_state_that_would_be_rounded_is_refused():
    summing = optax.GradientTransformation(lambda _: 0, lambda slope, total, _: (slope, total + slope.intercept[0]))
    with pytest.raises(ValueError, match="begin it as a float"):
        jlr.fit(X, Y, **RUN | {"solver": summing})


def test_a_model_as_init_is_matched_by_its_features_names():
    frame = pd.DataFrame(X, columns=list("abcd"))
    first, turned = jlr.fit(frame, Y), frame[list("dcba")]
    start = {"solver": optax.sgd(0.1), "epochs": 0}
    assert_allclose(jlr.fit(turned, Y, init=first, **start).coef, first.coef[::-1])
    assert_allclose(jlr.fit(turned, Y, init=first.params, **start).coef, first.coef)
    with pytest.raises(ValueError, match=r"init .* 'd', 'e'"):
        jlr.fit(frame.rename(columns={"d": "e"}), Y, init=first, **start)


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
def test_a_run_that_ends_above_its_offsets_has_diverged():
    run = {"offset": jlr.fit(X, Y).decision_function(X), "solver": optax.sgd(0.05), "batch_size": 4, "epochs": 1}
    run |= {"reduction": "mean", "history": "epoch"}
    model = jlr.fit(X, Y, **run)
    assert model.history[0] < model.objective < np.log(2)
    assert model.status == jlr.solve(X, Y, **run).status == jlr.Status.DIVERGED


def test_a_history_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 100,000,000 entries"):
        jlr.fit(X, Y, **RUN | {"epochs": 10**8, "history": True})
