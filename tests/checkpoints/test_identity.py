"""A checkpoint resumes the call that wrote it, and refuses any other by the name of what differs."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from tests.cases import LN9, STORED, flat, logistic, two_by_two

X, Y = logistic()
EXPOSURE = np.linspace(0.5, 1.5, 300)
RUN = {"solver": optax.adam(0.05), "batch_size": 30, "epochs": 1, "reduction": "mean"}


def costly(costs):
    return jax.jit(lambda z, y: jnp.asarray(costs)[y] * optax.sigmoid_binary_cross_entropy(z, y))


def focal(through):
    return lambda z, y: through(jax.nn.sigmoid(z * (1 - 2 * y))) * optax.sigmoid_binary_cross_entropy(z, y)


def margin(scale):
    def margin(logits, y, weight):
        return jnp.average((2 * y - 1) * jnp.tanh(scale * logits), weights=weight)

    return {"validation": (X, Y), "scores": [margin]}


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ({"sample_weight": EXPOSURE}, {"offset": EXPOSURE}, "data (sample_weight), data (offset)"),
        ({"event": 0}, {}, "data (y or event)"),
        ({"validation": (X, Y)}, {"validation": (X, 1 - Y)}, "validation (y or event)"),
        ({"class_weight": {0: 2}}, {"class_weight": {0: 3}}, "class_weight"),
        ({"l2": 0.1}, {"l2": 0.1, "standardize": True}, "standardize"),
        ({"bounds": (0, None)}, {"bounds": (None, 0)}, "penalty (l1, bounds or groups)"),
        ({}, {"precision": "highest"}, "precision"),
        ({}, {"solver": optax.nadam(0.05)}, "solver"),
        ({"solver": optax.adam(0.05, 0.8, 0.9)}, {"solver": optax.adam(0.05, 0.9, 0.8)}, "solver"),
        ({"solver": optax.MultiSteps(optax.sgd(0.1), 2)}, {"solver": optax.MultiSteps(optax.sgd(0.2), 2)}, "solver"),
        ({"solver": jlr.GradientDescent(0.1)}, {"solver": jlr.GradientDescent(0.1, 0.01)}, "solver"),
        ({"loss": costly([1.0, 5.0])}, {"loss": costly([5.0, 1.0])}, "loss"),
        ({"loss": focal(lambda p: p)}, {"loss": focal(jax.lax.stop_gradient)}, "loss"),
        (margin(1.0), margin(2.0), "scores"),
    ],
)
def test_a_refusal_names_the_field(first, second, field, tmp_path):
    run = RUN | {"checkpoint": tmp_path / "run"}
    jlr.fit(X, Y, **run | first)
    with pytest.raises(ValueError, match=re.escape(f"differs in its {field}:")):
        jlr.fit(X, Y, **run | second)
    assert jlr.fit(X, Y, **run | first | {"epochs": 2}).steps == 20


def test_a_stream_knows_its_event(tmp_path):
    jlr.fit_stream(X, Y, checkpoint=tmp_path / "run", **RUN)
    with pytest.raises(ValueError, match="differs in its event:"):
        jlr.fit_stream(X, Y, event=0, checkpoint=tmp_path / "run", **RUN)


@pytest.mark.parametrize("stop", [{"history": True}, {"goal": {"objective": 185.0}}, {"max_steps": 1}])
@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_an_exact_fit_to_a_stream_is_returned_as_it_ended(stop, tmp_path):
    first, again = (jlr.fit_stream(X, Y, l2=1.0, checkpoint=tmp_path / "fit", **stop) for _ in range(2))
    assert (first.status, first.steps) == (again.status, again.steps)
    assert_allclose(flat(again), flat(first), atol=1e-9)
    assert first.history is again.history is None or np.allclose(first.history, again.history)
    with pytest.raises(ValueError, match=r"differs in its penalty \(l2\):"):
        jlr.fit_stream(X, Y, l2=2.0, checkpoint=tmp_path / "fit", **stop)


def test_exact_members_that_stop_short_need_the_same_path(tmp_path):
    jlr.sweep(X, Y, {"l2": [1.0, 2.0]}, cv=2, tol=0.01, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its grid:"):
        jlr.sweep(X, Y, {"l2": [1.0, 2.0, 3.0]}, cv=2, tol=0.01, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its max_members:"):
        jlr.sweep(X, Y, {"l2": [2.0, 1.0]}, cv=2, tol=0.01, max_members=1, checkpoint=tmp_path)


def test_folds_resamples_and_targets_are_told_apart(tmp_path):
    held = np.arange(200, 300)
    jlr.sweep(X, Y, {"l2": [1.0]}, cv=[(np.arange(100), held)], checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its cv:"):  # as many training rows, and the same held-out ones
        jlr.sweep(X, Y, {"l2": [1.0]}, cv=[(np.arange(100, 200), held)], checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"differs in its .*resamples"):
        jlr.bootstrap(X, Y, 1, l2=1.0, checkpoint=tmp_path)


def test_other_versions_are_no_reason_to_refuse_or_to_accept(tmp_path, monkeypatch):
    run = RUN | {"checkpoint": tmp_path / "run"}
    jlr.fit(X, Y, **run)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    for other in (optax.adam(0.06), optax.nadam(0.05), optax.adam(0.05, eps=1e-7), optax.adam(0.05, eps_root=1e-8)):
        with pytest.raises(ValueError, match="differs in its solver"):
            jlr.fit(X, Y, **run | {"solver": other})
    assert_array_equal(flat(jlr.fit(X, Y, **run | {"epochs": 2})), flat(jlr.fit(X, Y, **RUN | {"epochs": 2})))


def test_a_run_is_known_by_its_own_record_and_not_by_its_place(tmp_path):
    run, heard = RUN | {"solver": optax.adam, "validation": (X, Y), "history": 5, "refit": False}, set()
    jlr.sweep(X, Y, {"learning_rate": [0.1, 0.2]}, checkpoint=tmp_path, **run)
    grid, listen = {"learning_rate": [0.3, 0.2, 0.1]}, lambda entry: heard.add(entry.setting["learning_rate"])
    found = jlr.sweep(X, Y, grid, checkpoint=tmp_path, callback=listen, **run)
    assert heard == {0.3}
    assert_allclose(found.history, jlr.sweep(X, Y, grid, **run).history)
    with pytest.raises(ValueError, match="differs in its solver"):
        jlr.sweep(X, Y, {"learning_rate": [0.1, 0.2]}, checkpoint=tmp_path, **run)


def test_a_grid_may_gain_lengths_and_seeds(tmp_path):
    run = {"solver": optax.adam(0.05), "batch_size": 50, "cv": 2, "history": 6, "refit": False}
    run["scores"] = margin(1.0)["scores"]
    jlr.sweep(X, Y, {"epochs": [2, 4], "seed": [1]}, checkpoint=tmp_path, **run)
    grid = {"epochs": [4, 1, 3, 2], "seed": [0, 1]}
    assert_allclose(jlr.sweep(X, Y, grid, checkpoint=tmp_path, **run).coef, jlr.sweep(X, Y, grid, **run).coef)


@pytest.mark.parametrize(
    "call",
    [
        lambda **keywords: jlr.fit(X, Y, history=1, **RUN, **keywords),
        lambda **keywords: jlr.sweep(X, Y, {"l2": [1.0, 2.0]}, history=1, **RUN, **keywords),
        lambda **keywords: jlr.sweep(X, Y, {"l2": [1.0, 2.0]}, cv=2, history=1, **keywords),
    ],
)
def test_a_run_that_one_callback_stopped_goes_on_under_another(call, tmp_path):
    for last in (1, 1, 3, np.inf):
        stop = {"callback": lambda entry, last=last: entry.step >= last}
        assert_allclose(call(checkpoint=tmp_path / "run", **stop).history, call(**stop).history)


@pytest.mark.parametrize("pause", [20, 60, 100])
@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_a_resumed_run_meets_its_tolerance_at_the_same_step(pause, tmp_path):
    run = {"solver": optax.sgd(0.005, momentum=0.9), "l2": 1.0, "tol": 1e-8}
    jlr.fit(X, Y, max_steps=pause, checkpoint=tmp_path / "run", **run)
    assert jlr.fit(X, Y, checkpoint=tmp_path / "run", **run).steps == jlr.fit(X, Y, **run).steps > pause


@pytest.mark.parametrize("version", [4, 5])
def test_a_stored_folder_resumes(version, tmp_path):
    """It is of two folds of alternate rows, for an exact solver and for the first 10 steps of gradient descent."""
    folder, heard = shutil.copytree(STORED / f"checkpoint-folder-{version}", tmp_path / "sweep"), []
    grid = [{"solver": "auto"}, {"solver": jlr.GradientDescent(2.0), "epochs": 300}]
    run = {"cv": np.arange(80) % 2, "reduction": "mean", "history": 10, "refit": False, "checkpoint": folder}
    with pytest.raises(ValueError, match="differs in its data"):
        jlr.sweep(*two_by_two(first=(12, 40)), grid, **run)
    result = jlr.sweep(*two_by_two(), grid, callback=heard.append, **run)
    assert_allclose(result.coef, LN9, rtol=1e-4)
    assert min(entry.step for entry in heard if "epochs" in entry.setting) == 20
    assert_array_equal(jlr.sweep(*two_by_two(), grid, **run).history, result.history)


@pytest.mark.filterwarnings("ignore:The checkpoint")  # another version of JAX cannot check its optimiser
def test_a_stored_grid_of_rates_resumes(tmp_path):
    """It is of format 4, which traced a grid of optax's own optimiser in another way, and has had 10 steps."""
    folder, heard = shutil.copytree(STORED / "checkpoint-folder-4-adam", tmp_path / "sweep"), []
    grid = {"learning_rate": [0.01, 0.1]}
    run = {"solver": optax.adam, "epochs": 30, "reduction": "mean", "history": 5, "refit": False}
    result = jlr.sweep(*two_by_two(), grid, checkpoint=folder, callback=heard.append, **run)
    assert min(entry.step for entry in heard) == 15
    assert_allclose(result.history, jlr.sweep(*two_by_two(), grid, **run).history)
