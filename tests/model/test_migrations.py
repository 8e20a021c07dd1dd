"""A model and a sweep of each format version open whole."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import LN9, STORED


@pytest.mark.parametrize(("version", "devices"), [(1, ()), (2, ("cpu",)), (3, ("cpu",))])
def test_a_file_of_each_version_opens_whole(version, devices):
    """Of the 2 x 2 table with 10 and 30 positives in 40, whose standard error is a closed form."""
    model = jlr.load(STORED / f"version-{version}.safetensors")
    assert model.statistics.devices == devices
    assert (model.classes.tolist(), model.feature_names, model.converged) == (["no", "sí"], ["arm[treated]"], True)
    assert_allclose(model.coef, [LN9])
    assert_allclose(model.posterior.stderr.coef, [np.sqrt(2 / 10 + 2 / 30)])
    assert_allclose(model.predict_proba(pd.DataFrame({"arm": ["control"]})), [[0.75, 0.25]])
    assert_allclose(model.history[0], 80 * np.log(2))
    assert model.validation_history is None if version < 3 else model.validation_history["accuracy"][-1] == 0.75
    assert model.wald_test("arm").statistic == pytest.approx(LN9**2 / (2 / 10 + 2 / 30))
    assert "80 rows" in model.summary()


def test_a_stored_model_that_had_its_signs_flipped_is_put_right(tmp_path):
    model = jlr.load(STORED / "version-3-formula.safetensors", trusted=True)
    rows = pd.DataFrame({"age": np.int8([20, 79]), "sex": [1, 2], "site": ["east", "west"]})
    assert model.predict(rows).tolist() == [0, 1]  # it was fitted to a risk that rises with age
    assert model.marginal_effects(rows)["effect"][0] > 0
    model.save(tmp_path / "again")
    assert_allclose(jlr.load(tmp_path / "again", trusted=True).predict_proba(rows), model.predict_proba(rows))


def test_a_file_of_version_4_keeps_its_gaps():
    """Of the 2 x 2 table with 10 and 30 positives in 40, in which the second arm is a gap."""
    model = jlr.load(STORED / "version-4.safetensors", trusted=True)
    assert_allclose(model.coef, [LN9])
    assert_allclose(model.predict_proba({"arm": ["control", None]})[:, 1], [0.25, 0.75])


@pytest.mark.parametrize("version", [3, 4, 5])
def test_files_of_model_version_5_and_later_sweeps_keep_their_costs(version):
    """Of 300 steps of gradient descent on the 2 x 2 table with 10 and 30 positives in 40."""
    result = jlr.load(STORED / f"sweep-{version}.safetensors")
    assert result.table()["seconds"][0] > 0 and "0.56234" in result.summary()
    for model in (jlr.load(STORED / "version-5.safetensors"), result.model(0)):
        assert_allclose(model.coef, [LN9], rtol=1e-5)
        assert_allclose([model.history_cost["passes"], model.history_steps], [[0, 100, 200, 300]] * 2)


def test_a_file_of_version_6_keeps_its_records():
    """Of the same 300 steps."""
    for model in (jlr.load(STORED / "version-6.safetensors"), jlr.load(STORED / "sweep-5.safetensors").model(0)):
        assert_allclose(model.records["coef"][[0, -1]], [[0], [LN9]], rtol=1e-5)


def test_a_sweep_file_of_version_1_opens():
    """Of the 2 x 2 table with 10 and 30 positives in 40."""
    result = jlr.load(STORED / "sweep-1.safetensors")
    assert result.best_setting == {"l2": 0.0} and result.feature_names == ["arm[treated]"]
    assert_allclose([result.best.coef, result.model(0).coef], LN9)
    assert_allclose(result.scores["accuracy"], 0.75)
    assert_allclose(result.model(0).validation_history["log_loss"][-1], -0.25 * np.log(0.25) - 0.75 * np.log(0.75))


def test_a_sweep_file_of_version_2_keeps_its_folds():
    """Of the 2 x 2 table with 10 and 30 positives in 40, in two folds of alternate rows."""
    result = jlr.load(STORED / "sweep-2.safetensors")
    assert_allclose(result.out_of_fold(np.repeat([[0], [1]], 40, 0))[:, 1], np.repeat([0.25, 0.75], 40), atol=1e-6)
