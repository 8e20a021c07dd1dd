"""A study of batch size: epochs, steps to a goal, the noise scale, meshes, streams and checkpoints."""

import shutil

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxlogreg as jlr
from jaxlogreg import plots
from jaxlogreg.data import buckets
from tests.cases import LN9, STORED, flat, logistic, two_by_two
from tests.work import cells_read

X, Y = logistic()
SORTED = X[np.argsort(Y)], np.sort(Y)
RUN = {"tol": 0, "reduction": "mean", "batch_size": 32}
ANNEALED = optax.adam(optax.cosine_decay_schedule(0.1, 900))
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def test_an_epoch_leaves_out_its_remainder_and_a_factory_is_told_the_run():
    told = []

    def scaled(rate, batch_size, max_steps):
        told.append((batch_size, max_steps))
        return optax.sgd(rate)

    result = jlr.sweep(X, Y, {"rate": [0.1], "epochs": [1, 3]}, solver=scaled, refit=False, **RUN)
    assert result.steps.ravel().tolist() == [9, 27] and told == [(32, 9), (32, 27)]
    assert_allclose(result.coef[1, 0], jlr.fit(X, Y, solver=optax.sgd(0.1), max_steps=27, **RUN).coef, atol=1e-12)
    for keywords, cause in [({"max_steps": 5, "solver": optax.sgd(0.1)}, "only one"), ({}, "first-order")]:
        with pytest.raises(ValueError, match=cause):
            jlr.fit(X, Y, epochs=2, **keywords)


def test_steps_to_a_goal_and_their_plots():
    grid = {"learning_rate": [1e-5, 0.3], "batch_size": [32], "seed": [0, 1]}
    run = {"solver": optax.sgd, "tol": 0, "reduction": "mean", "refit": False, "epochs": 5, "validation": (X, Y)}
    result = jlr.sweep(X, Y, grid, history=3, **run)
    steps = result.steps_to("log_loss", 0.55)[:, 0]
    assert np.isinf(steps[:2]).all()
    for found, curve in zip(steps[2:].astype(int), result.validation_history["log_loss"][2:, 0], strict=True):
        assert curve[found // 3] <= 0.55 < curve[: found // 3].min()
    assert_array_equal(plots.batch_scaling(result, "log_loss", 0.55).lines[0].get_ydata(), [steps[2:].mean()])
    assert len(plots.learning_curves(result).collections) == 2
    with pytest.raises(ValueError, match="pass history="):
        jlr.sweep(X, Y, {"l2": [1.0]}).steps_to("objective", 1)


def test_the_noise_scale_is_the_variance_of_the_rows_gradients_over_their_squared_mean():
    by_row = (expit(X.sum(1) / 10) - Y)[:, None] * np.c_[X, np.ones(300)]
    found = jax.jit(jlr.noise_scale)(jlr.Params(np.full(4, 0.1), 0.0), X, Y)
    assert_allclose(found, by_row.var(0).sum() / (by_row.mean(0) ** 2).sum(), rtol=1e-4)


def test_a_run_that_records_nothing_reads_all_the_rows_once():
    cells = cells_read(lambda: jlr.fit(X, Y, solver=optax.sgd(0.1), epochs=400, **RUN))
    assert cells["loss_of_block"] == X.size and not cells["loss_and_gradient"]


def test_a_checkpoint_resumes_exactly_and_refuses_another_run(tmp_path):
    run = RUN | {"solver": ANNEALED, "seed": 3, "history": 4, "validation": (X, Y), "checkpoint": tmp_path / "run"}
    whole = jlr.fit(X, Y, max_steps=47, **run | {"checkpoint": None})
    jlr.fit(X, Y, max_steps=22, **run)
    resumed = jlr.fit(X, Y, max_steps=47, **run)
    assert_array_equal(flat(resumed), flat(whole))
    assert_allclose(resumed.validation_history["log_loss"], whole.validation_history["log_loss"], rtol=1e-14)
    for name, other in {"seed": 4, "solver": optax.adam(0.1), "l2": 1.0}.items():
        with pytest.raises(ValueError, match=f"differs in its {'penalty' if name == 'l2' else name}"):
            jlr.fit(X, Y, max_steps=50, **run | {name: other})
    with pytest.raises(ValueError, match="differs in its data"):
        jlr.fit(X[::-1], Y[::-1], max_steps=50, **run)


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_stored_checkpoint_resumes(version, tmp_path):
    """It is of the first 10 steps."""
    path = shutil.copy(STORED / f"checkpoint-{version}.safetensors", tmp_path)
    run = {"solver": optax.sgd(1.0, momentum=0.9), "reduction": "mean", "tol": 0}
    with pytest.raises(ValueError, match="is at step 10"):
        jlr.fit(*two_by_two(), max_steps=5, checkpoint=path, **run)
    resumed = jlr.fit(*two_by_two(), max_steps=300, checkpoint=path, **run)
    assert_allclose(resumed.coef, [LN9], rtol=1e-5)
    assert_allclose(resumed.coef, jlr.fit(*two_by_two(), max_steps=300, **run).coef, rtol=1e-13)


def test_rows_sorted_by_class_bias_no_run_on_a_mesh():
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        model = jlr.fit(*SORTED, mesh=mesh, solver=ANNEALED, epochs=100, **RUN)
    assert len(model.statistics.devices) == 4
    assert_allclose(flat(model), flat(jlr.fit(X, Y)), atol=0.03)


@pytest.mark.parametrize("cells", [500, 10**6])
def test_rows_sorted_by_class_bias_no_run_from_a_stream(cells, monkeypatch):
    monkeypatch.setattr(buckets, "CELLS_IN_BUCKET", cells)
    chunks = list(zip(*(np.array_split(part, 7) for part in SORTED), strict=True))
    model = jlr.fit_stream(lambda: chunks, solver=ANNEALED, epochs=100, **RUN)
    assert model.steps == 900
    assert_allclose(flat(model), flat(jlr.fit(X, Y)), atol=0.03)


def test_a_run_that_ends_above_its_start_keeps_its_scores():
    with pytest.warns(jlr.FitWarning, match="DIVERGED"):
        result = jlr.sweep(X, Y, {"learning_rate": [0.1, 300.0]}, solver=optax.sgd, epochs=3, refit=False, **RUN)
    assert result.scores["log_loss"][1, 0] == pytest.approx(result.objective[1, 0]) and result.best_index == 0


def test_a_seed_axis_deals_the_folds_as_the_keyword_does():
    together = jlr.sweep(X, Y, {"seed": [4, 1], "l2": [1.0]}, cv=3).scores["log_loss"]
    apart = [jlr.sweep(X, Y, {"l2": [1.0]}, cv=3, seed=seed).scores["log_loss"][0] for seed in (4, 1)]
    assert_allclose(together, apart, rtol=1e-7)
    assert abs(together[0] - together[1]).min() > 1e-4


def test_a_key_is_a_seed_and_only_the_first_run_compiles():
    run = {"solver": optax.rmsprop(0.01), "max_steps": 9} | RUN
    first, again, other = (jlr.fit(X[:293], Y[:293], seed=jax.random.key(seed), **run) for seed in (1, 1, 2))
    assert (first.coef == again.coef).all() and (first.coef != other.coef).all()
    assert first.timing.compile_seconds > 0 == again.timing.compile_seconds < again.timing.seconds
