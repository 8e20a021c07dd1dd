"""Training on an accelerator or a mesh: the precision of its steps, the memory that it takes, and where it runs."""

import math
import threading
from unittest import mock

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.runtime import costs, hardware, programs
from jaxlogreg.training import advance, evaluate
from tests.accelerators import pretended
from tests.cases import logistic
from tests.work import calls_of

X, Y = logistic(600, classes=3)
X = X.astype(np.float32)
RUN = {"epochs": 2, "reduction": "mean", "refit": False}
RATES = {"learning_rate": np.geomspace(0.001, 0.1, 12)}
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def with_a_category(X):
    return pd.DataFrame(X).rename(columns=str).assign(side=np.where(X[:, 0] > 0, "l", "r"))


@pytest.mark.parametrize("layout", [np.asarray, with_a_category])
def test_minibatch_steps_follow_jaxs_precision_in_every_thread(layout):
    """The rows are in float64, since a CPU may skip the rounding of float32."""

    def run(setting, **keywords):
        with jax.default_matmul_precision(setting):
            grid = {"batch_size": [50, 100, 600]}
            return jlr.sweep(layout(X.astype(float)), Y, grid, solver=optax.sgd(0.5), **RUN, **keywords)

    full, rounded = run("highest"), run("BF16_BF16_F32")
    errors = abs(rounded.coef - full.coef).max((1, 2, 3))
    assert (errors[:2] > 1e-5).all() and (errors[:2] < 0.02).all()
    assert errors[2] < 1e-6  # a full batch is a sum over all the rows
    assert_allclose(run("BF16_BF16_F32", precision="highest").coef, full.coef, atol=1e-6)


def test_the_numbers_reported_of_rounded_steps_keep_every_digit():
    run = {"solver": optax.sgd(0.5), "batch_size": 50, "epochs": 2, "reduction": "mean"}
    with pretended("gpu"):
        model = jlr.fit(X.astype(float), Y, validation=(X[:100], Y[:100]), **run)
    z = X.astype(float) @ model.coef.T + model.intercept
    losses = np.log(np.exp(z).sum(1)) - z[np.arange(600), Y]
    assert_allclose(model.objective, losses.mean(), rtol=1e-6)
    assert_allclose(model.validation_history["log_loss"][-1], losses[:100].mean(), rtol=1e-6)


def bytes_by_xla(call):
    """Return the memory that a call of the training program takes, beside the rows."""
    function, fixed, rows, *args = call.args
    found = jax.jit(lambda *args: function(*fixed, *args)).lower(rows, *args).compile().memory_analysis()
    total = found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes
    return total - sum(leaf.nbytes for leaf in jax.tree.leaves(rows))


def test_a_sweep_runs_in_turns_within_the_memory_that_is_free():
    wide, labels = logistic(1000, 200, classes=50)
    run = RUN | {"solver": optax.adam, "batch_size": 250, "precision": "highest"}

    def sweep(free):
        with (
            pretended("gpu"),
            mock.patch.object(hardware, "bytes_in_use", return_value=80 * 10**9 - free),
            calls_of(advance, "in_xla") as programs_called,
        ):
            coef = jlr.sweep(wide.astype(np.float32), labels, RATES, **run).coef
            return coef, len(programs_called.call_args.args[-1].params.coef), bytes_by_xla(programs_called.call_args)

    (expected, all_runs, all_bytes), (found, few_runs, few_bytes) = sweep(80 * 10**9), sweep(4 * 10**6)
    assert all_runs == 12 and few_runs < 12
    assert few_bytes < 4 * 10**6 < all_bytes
    assert_allclose(found, expected, atol=1e-4)


def test_an_x_that_the_free_memory_cannot_hold_is_refused():
    with (
        pretended("gpu"),
        mock.patch.object(hardware, "bytes_in_use", return_value=80 * 10**9 - X.nbytes),
        pytest.raises(ValueError, match="GB free: use fit_stream"),
    ):
        jlr.fit(X, Y)


@pytest.mark.parametrize("device", [None, jax.devices("cpu")[0]])
def test_a_long_sparse_row_does_not_multiply_the_entries_that_are_packed_at_once(device, monkeypatch):
    monkeypatch.setattr(costs, "MOST_CELLS_IN_A_SEGMENT", 20_000)
    monkeypatch.setattr(costs, "MOST_ENTRIES_IN_A_PART", 20_000)
    rows = sparse.vstack([np.full((1, 5000), 0.01), sparse.eye_array(999, 5000)], format="csr")
    with jax.default_device(device), calls_of(advance, "in_xla") as programs_called:
        model = jlr.fit(rows, np.arange(1000) % 2, solver=optax.sgd(0.1), batch_size=4, epochs=1, reduction="mean")
    for call in programs_called.call_args_list:
        _, (sampling,), _, steps, _, _ = call.args
        n_steps = steps.counts.shape[1] if device else math.prod(steps.counts.shape)
        assert n_steps * sampling.capacity < 2 * 20_000
    dense = jlr.fit(
        rows.toarray(), np.arange(1000) % 2, solver=optax.sgd(0.1), batch_size=4, epochs=1, reduction="mean"
    )
    assert_allclose(model.coef, dense.coef, atol=1e-12)


def test_a_device_makes_room_for_its_real_batches_and_not_for_the_longest_rows_together():
    lengths = np.where(np.arange(2000) % 20, 1, 100)
    rows = sparse.csr_array(np.arange(100) < lengths[:, None], dtype=float)
    with jax.default_device(jax.devices("cpu")[0]), calls_of(advance, "in_xla") as programs_called:
        jlr.fit(rows, np.arange(2000) % 2, solver=optax.sgd(0.001), batch_size=100, epochs=2)
    assert max(call.args[1][0].capacity for call in programs_called.call_args_list) < 100 * 100 / 3


def test_a_device_holds_x_once_for_the_training_and_the_held_out_rows_of_a_fold():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("runs",))
    run = RUN | {"solver": optax.adam(0.01), "cv": 2, "history": "epoch", "mesh": mesh}
    with calls_of(evaluate, "in_xla") as evaluations:
        jlr.sweep(X, Y, {"batch_size": [20, 50]}, **run)
    of_second = [call.args[2].X for call in evaluations.call_args_list if call.args[2].y.device == mesh.devices[1]]
    assert len({jax.tree.leaves(each)[0].unsafe_buffer_pointer() for each in of_second}) == 2  # one for each fold


@pytest.mark.parametrize("has_a_callback", [False, True])
def test_a_study_of_batch_size_steps_and_evaluates_on_every_device_of_a_mesh(has_a_callback):
    devices, threads = jax.devices("cpu"), set()
    grid = {"batch_size": [20, 30, 50, 100], "learning_rate": [0.01, 0.1]}
    run = RUN | {"solver": optax.adam, "validation": (X[:100], Y[:100]), "history": "epoch"}
    all_have_begun, begun = threading.Barrier(4, timeout=120), set()

    def stepping(function, fixed, rows, *args):
        if rows.placement.device not in begun:
            begun.add(rows.placement.device)
            all_have_begun.wait()  # which only groups that are side by side can pass
        return programs.in_xla(function, fixed, rows, *args)

    callback = (lambda entry: threads.add(threading.current_thread())) if has_a_callback else None
    with mock.patch.object(advance, "in_xla", stepping), calls_of(evaluate, "in_xla") as evaluations:
        found = jlr.sweep(X, Y, grid, mesh=jax.sharding.Mesh(devices, ("runs",)), callback=callback, **run)
    assert begun == {device for call in evaluations.call_args_list for device in call.args[2].y.devices()} == {*devices}
    assert threads <= {threading.current_thread()}
    expected = jlr.sweep(X, Y, grid, **run)
    assert_allclose(found.coef, expected.coef, atol=1e-5)
    assert_allclose(found.validation_history["log_loss"], expected.validation_history["log_loss"], rtol=1e-5)
    assert_array_equal(found.steps, expected.steps)
