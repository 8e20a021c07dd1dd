"""Configs that tune optimisers, and that compare them."""

import json

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.cli.experiment import run
from tests.cases import logistic

X, Y = logistic(200, 4)
SHARED = '[data]\nfile = "rows.npz"\n[fit]\nreduction = "mean"\nl2 = 0.1\n'


@pytest.fixture
def config(tmp_path):
    np.savez(tmp_path / "rows.npz", X=X, y=Y)

    def written(text):
        (tmp_path / "study.toml").write_text(SHARED + text)
        return tmp_path / "study.toml"

    return written


def test_named_sweeps_share_one_figure_and_may_vary_a_schedule(config, tmp_path):
    text = """
        [fits.exact]
        [sweep]
        epochs = 8
        history = [0, 1, 8]
        [sweeps.plain]
        solver = "sgd"
        grid = { learning_rate = [0.1, 1.0] }
        [sweeps."with decay"]
        solver = { name = "sgd", learning_rate = { name = "linear_schedule", end_value = 0.0 } }
        grid = { init_value = [0.125, 0.75], transition_steps = [4, 8], momentum = [0.5] }
    """
    run(config(text), out := tmp_path / "out")
    record = json.loads((out / "results.json").read_text())["sweeps"]["with decay"]
    solver = optax.sgd(optax.linear_schedule(0.125, 0.0, 8), momentum=0.5)
    expected = jlr.fit(X, Y, l2=0.1, reduction="mean", epochs=8, solver=solver)
    assert (record["members"]["init_value"][1], record["members"]["transition_steps"][1]) == (0.125, 8)
    assert_allclose(record["members"]["objective"][1], expected.objective)
    assert record["select"] == "objective" and record["best"]["history_steps"] == [0, 1, 8]
    assert (out / "loss_curves.png").exists() and jlr.load(out / "sweep-1-plain.safetensors").best_index == 1
    run(out / "config.json", tmp_path / "again")
    assert_allclose(jlr.load(tmp_path / "again/sweep-2-with-decay.safetensors").objective[1], expected.objective)


def test_a_key_that_two_schedules_could_take_is_refused(config, tmp_path):
    schedule = '{ name = "cosine_decay_schedule", decay_steps = 8 }'
    solver = f'solver = {{ name = "adamw", learning_rate = {schedule}, weight_decay = {schedule} }}'
    with pytest.raises(ValueError, match=r"init_value could be .* learning_rate or for weight_decay"):
        run(config(f"[sweep]\n{solver}\ngrid = {{ init_value = [0.1] }}"), tmp_path / "out")
