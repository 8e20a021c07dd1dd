"""A frame's column of vectors is read as a column for each element."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr

X = np.random.default_rng(0).normal(size=(80, 4))
Y = (X.sum(1) + np.random.default_rng(1).logistic(size=80) > 0).astype(int)
FRAMES = {
    "pandas of arrays": lambda X: pd.DataFrame({"v": list(X[:, :3]), "age": X[:, 3]}),
    "pandas of lists": lambda X: pd.DataFrame({"v": X[:, :3].tolist(), "age": X[:, 3]}),
    "polars array": lambda X: pl.DataFrame({"v": X[:, :3], "age": X[:, 3]}),
    "polars list": lambda X: pl.DataFrame({"v": X[:, :3].tolist(), "age": X[:, 3]}),
    "arrow tensor": lambda X: pa.table(
        {"v": pa.FixedShapeTensorArray.from_numpy_ndarray(X[:, :3].copy()), "age": X[:, 3]}
    ),
}
FRAME = FRAMES["pandas of arrays"](X)


@pytest.mark.parametrize("kind", FRAMES)
def test_a_fit_and_a_saved_models_predictions(kind, tmp_path):
    frame, expected = FRAMES[kind](X), jlr.fit(X, Y)
    jlr.fit(frame, Y).save(tmp_path / "model")
    model = jlr.load(tmp_path / "model")
    assert model.feature_names == ["v[0]", "v[1]", "v[2]", "age"]
    assert_allclose(model.coef, expected.coef)
    assert_allclose(jlr.fit_stream(frame, Y).coef, expected.coef, atol=1e-5)
    for rows in (frame[5:9], X[5:9], pd.DataFrame(X[5:9], columns=model.feature_names)):
        assert_allclose(model.predict_proba(rows), expected.predict_proba(X[5:9]))
    assert_allclose(expected.predict_proba(frame), expected.predict_proba(X))


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_a_missing_element_is_a_gap(kind, missing):
    gappy = X.copy()
    gappy[::7, 1] = np.nan
    model = jlr.fit(frame := FRAMES[kind](gappy), Y, l2=1.0, missing=missing)
    expected = jlr.fit(gappy, Y, l2=1.0, missing=missing)
    assert_allclose(model.predict_proba(frame, missing="nan"), expected.predict_proba(gappy, missing="nan"))


def test_a_dict_holds_one_vector_or_several_and_a_vector_may_be_missing():
    model = jlr.fit(FRAME, Y)
    expected = model.decision_function(X[:2])
    assert_allclose(model.decision_function({"v": X[0, :3], "age": X[0, 3]}), expected[:1])
    assert_allclose(model.decision_function({"v": X[:2, :3], "age": X[:2, 3]}), expected)
    rows = {"v": [X[0, :3].tolist(), None], "age": X[:2, 3]}
    assert_allclose(model.decision_function(rows, missing="nan"), [expected[0], np.nan])
    assert np.isnan(model.decision_function({"v": None, "age": 1.0}, missing="nan")).all()


def test_what_is_not_vectors_of_one_length_is_named():
    model = jlr.fit(FRAME, Y)
    for cells, cause in [(list(X), "length 4, and the fit's had length 3"), (X[:, 0], "must hold vectors")]:
        with pytest.raises(ValueError, match=f"'v' .*{cause}"):
            model.predict(FRAME.assign(v=cells))
    with pytest.raises(ValueError, match=r"'v' must hold vectors of one length, and their lengths are \[3, 4\]"):
        jlr.fit(FRAME.assign(v=[X[0], *X[1:, :3]]), Y)
    with pytest.raises(ValueError, match=r"would be named 'v\[1\]'"):
        jlr.fit(FRAME.assign(**{"v[1]": 1.0}), Y)
    with pytest.raises(ValueError, match="column 'v' holds list"):
        jlr.fit(FRAME, Y, categorical="v")
