"""A folder of Parquet parts gives the table of all its rows, or a message that names the cause."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.cli.reading import Selection, load, parquet_batches
from tests.cases import command


def save(folder, parts):
    for name, columns in parts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"age": [30, 40], **columns, "sick": [0, 1]}), folder / name)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (None, [0.5, 2.0], [0.5, 2]),
        ([0.5, 2.0], None, [0.5, 2]),
        ([None, None], ["a", "b"], ["a", "b"]),
        ([1, 2], [0.5, 2.0], [1, 2, 0.5, 2]),
        (np.int8([1, 2]), [300, 2**40], [1, 2, 300, 2**40]),
        (np.float32([1, 2]), [0.1, 0.2], [1, 2, 0.1, 0.2]),
        (pa.array(["a", "b"]).dictionary_encode(), pa.array(["c", "a"], pa.large_string()), list("abca")),
        (pa.array([[1], [2]], pa.list_(pa.int32(), 1)), [[0.5], None], [[1], [2], [0.5]]),
        (None, [[0.5], [np.nan]], [[0.5]]),
    ],
)
def test_parts_may_differ_in_their_columns_and_types(first, second, expected, tmp_path):
    parts = {"0.parquet": first, "1.parquet": second}
    save(tmp_path, {name: {} if cells is None else {"x": cells} for name, cells in parts.items()})
    selection = Selection(tmp_path, "sick", missing="drop")
    assert load(selection).arguments["X"]["x"].to_pylist() == expected
    assert [x for batch in parquet_batches(selection)() for x in batch.arguments["X"]["x"].to_pylist()] == expected


@pytest.mark.parametrize("first", [[True, False], ["1", "2"]])
def test_types_that_conflict_are_refused_where_the_column_is_used(first, tmp_path):
    save(tmp_path, {"site=a/0.parquet": {"x": first}, "site=b/0.parquet": {"x": [3, 4]}})
    with pytest.raises(ValueError, match=r"column 'x' holds .*site=a.* and int64 in .*site=b"):
        load(Selection(tmp_path, "sick"))
    assert load(Selection(tmp_path, "sick", ["age"])).kept.sum() == 4
    assert load(Selection(tmp_path, "sick", ["site"])).arguments["X"].to_pydict() == {"site": list("aabb")}


@pytest.mark.parametrize(
    "names", [("train-0.parquet", "test-0.parquet"), ("a_train.pq", "a_val.pq"), ("train/0.parquet", "test/0.parquet")]
)
def test_a_folder_of_several_splits_is_refused(names, tmp_path):
    save(tmp_path, {name: {} for name in names})
    with pytest.raises(ValueError, match="both training and held-out parts"):
        load(Selection(tmp_path, "sick"))
    assert load(Selection(tmp_path / names[0], "sick")).kept.sum() == 2


def test_the_parts_of_one_split_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, {"test/train-0.parquet": {}, "test/train-latest.parquet": {}})
    for folder in ("test", "./test/", "test/../test", "."):
        assert json.loads(command("fit", folder, "--target", "sick", "--l2", 1, "--json"))["rows"] == 4


@pytest.mark.parametrize("name", ["rows.parquet.gz", "rows.parq", "000000_0"])
def test_a_file_of_any_name(name, tmp_path):
    save(tmp_path, {name: {}})
    assert load(Selection(tmp_path / name, "sick")).arguments["X"].to_pydict() == {"age": [30, 40]}


def test_vectors_are_fitted_and_predicted_as_the_library_does(tmp_path):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 3)), rng.integers(0, 2, 40)
    frame = pd.DataFrame({"v": [*X[:-1], None], "sick": y})
    frame.to_parquet(rows := tmp_path / "rows.parquet")
    expected, saved = jlr.fit(X[:-1], y[:-1]), tmp_path / "model"
    options = rows, "--target", "sick", "--missing", "drop", "--out", saved
    for more in (["--stream"], ["--validation", rows]):
        command("fit", *options, *more)
        assert_allclose(jlr.load(saved).predict_proba(frame[:-1]), expected.predict_proba(X[:-1]), atol=1e-5)
    printed = pd.read_csv(io.StringIO(command("predict", saved, rows, "--missing", "nan", "--keep", "sick")))
    assert_allclose(printed["p(1)"], [*expected.predict_proba(X[:-1])[:, 1], np.nan], atol=1e-5)
    with pytest.raises(ValueError, match="row 40, column 'v': the value is missing"):
        command("predict", saved, rows)
    command("fit", rows, "--target", "sick", "--missing", "indicator", "--l2", 1, "--out", saved)
    assert len(command("predict", saved, rows).splitlines()) == 41
    frame.assign(v=list(X[:, :2])).to_parquet(rows)
    with pytest.raises(ValueError, match="'v' have length 2, and the fit's had length 3"):
        command("predict", saved, rows)
