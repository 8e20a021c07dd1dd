import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jaxlogreg as jlr
from jaxlogreg.model import file
from tests.cases import STORED, logistic

VERSION_1 = STORED / "version-1.safetensors"
X, Y = logistic()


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


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has files with no name")
def test_a_process_that_is_killed_as_it_writes_leaves_nothing(tmp_path, monkeypatch):
    in_sight = []
    monkeypatch.setattr(file.os, "fsync", lambda _: in_sight.append(list(tmp_path.iterdir())))
    file.write_atomically(tmp_path / "model", b"new")
    assert in_sight == [[]] and [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_system_with_no_unnamed_files_saves_too(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    file.write_atomically(tmp_path / "model", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]
