"""One-hot labels and dummies score as the labels that they stand for."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr

pytestmark = pytest.mark.filterwarnings("ignore:The fit never saw")

X = np.random.default_rng(0).normal(size=(160, 4))
Y = (X + np.random.default_rng(1).gumbel(size=X.shape)).argmax(1)


@pytest.mark.parametrize("trained", [[0, 1, 2], [0, 2, 3]])
def test_one_hot_rows_of_a_class_that_training_lacked(trained):
    seen, one_hot = np.isin(Y, trained), np.eye(4)[Y]
    model = jlr.fit(X[seen], one_hot[seen], l2=1.0, validation=(X, one_hot))
    assert model.score(X, one_hot) == (model.predict(X) == Y).mean() == model.validation_history["accuracy"][-1]
    with pytest.raises(ValueError, match="y has the label"):
        model.score(X, 0.6 * one_hot + 0.1)


@pytest.mark.parametrize("labels", [Y, np.array(list("wxyz"))[Y]], ids=["numbers", "text"])
@pytest.mark.parametrize(
    ("trained", "held"),
    [
        ([0, 1, 2, 3], [0, 1, 3]),
        ([0, 1, 2], [0, 1]),
        ([0, 1, 2], [2]),
        ([0, 1], [0]),
        ([0, 1, 3], [0, 1, 2]),
        ([0, 1], [1, 2]),
    ],
)
def test_held_out_dummies_are_matched_by_name(labels, trained, held):
    seen, rows = np.isin(Y, trained), np.isin(Y, held)
    model = jlr.fit(X[seen], pd.get_dummies(labels[seen]), l2=1.0)
    expected = (model.predict(X[rows]) == labels[rows]).mean()
    assert model.score(X[rows], pd.get_dummies(labels[rows])) == pytest.approx(expected)


def test_a_frame_whose_columns_are_only_numbered_goes_by_position():
    model = jlr.fit(X, Y + 1, l2=1.0)
    assert model.score(X, pd.DataFrame(np.eye(4)[Y])) == pytest.approx(model.score(X, Y + 1))


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "Float64", "bool[pyarrow]"])
def test_nullable_columns_of_labels(dtype):
    one_hot = pd.get_dummies(Y).astype(dtype)
    assert_allclose(jlr.fit(X, one_hot, l2=1.0).coef, jlr.fit(X, Y, l2=1.0).coef, atol=1e-6)
    one_hot.iloc[:20, 2] = pd.NA
    many = jlr.fit_many(X, one_hot, l2=1.0, missing="drop")
    assert_allclose(many.coef[2], jlr.fit(X[20:], Y[20:] == 2, l2=1.0).coef, atol=1e-5)
    with pytest.raises(ValueError, match=r"NaN \(missing\) at row 0, column 2"):
        jlr.fit_many(X, one_hot)
