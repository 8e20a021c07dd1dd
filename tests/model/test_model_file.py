import os
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg.model import file
from tests.cases import LN9, STORED, logistic

VERSION_1 = STORED / "version-1.safetensors"
X, Y = logistic()


@pytest.mark.parametrize(("version", "devices"), [(1, ()), (2, ("cpu",)), (3, ("cpu",))])
def test_a_file_of_each_version_opens_whole(version, devices):
    """Of the 2 x 2 table with 10 and 30 positives in 40, whose standard error is a closed form."""
    model = jlr.load(VERSION_1.with_stem(f"version-{version}"))
    assert model.statistics.devices == devices
    assert (model.classes.tolist(), model.feature_names, model.converged) == (["no", "sí"], ["arm[treated]"], True)
    assert_allclose(model.coef, [LN9])
    assert_allclose(model.posterior.stderr.coef, [np.sqrt(2 / 10 + 2 / 30)])
    assert_allclose(model.predict_proba(pd.DataFrame({"arm": ["control"]})), [[0.75, 0.25]])
    assert_allclose(model.history[0], 80 * np.log(2))
    assert model.validation_history is None if version < 3 else model.validation_history["accuracy"][-1] == 0.75
    assert "80 rows" in model.summary()


def test_saving_and_pickling_lose_nothing(tmp_path):
    model = jlr.load(VERSION_1)
    model.save(tmp_path / "again")
    for copy in (jlr.load(tmp_path / "again"), pickle.loads(pickle.dumps(model))):
        assert (copy.summary(), copy.statistics) == (model.summary(), model.statistics)
        assert_array_equal(copy.posterior.covariance, model.posterior.covariance)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-5], "cut short"),
        (lambda content: content[:-5] + b"#" + content[-4:], "damaged"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"9"'), "version 9.*upgrade"),
        (lambda _: safetensors.numpy.save({"w": np.zeros(1)}), "not a jaxlogreg model"),
        (lambda _: pickle.dumps([1, 2, 3]), "not a jaxlogreg model"),
    ],
)
def test_bad_files_are_refused(spoil, cause, tmp_path):
    (tmp_path / "bad").write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        jlr.load(tmp_path / "bad")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(file.os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        jlr.load(VERSION_1).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_saving_keeps_permissions_and_spares_a_pipe(tmp_path):
    (tmp_path / "model").touch(0o600)
    jlr.fit(X, Y).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a file"):
        jlr.fit(X, Y).save(tmp_path / "pipe")
