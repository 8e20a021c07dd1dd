from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import LN9, flat, logistic, optimality_violation

X, Y = logistic()
COLUMNS = {
    "site": np.array(["west", "east", "north"])[np.arange(300) % 3].tolist(),
    "age": X[:, 0],
    "dose": np.arange(300) % 2 * 8 + 2,
}
FRAME = pd.DataFrame(COLUMNS)
ONE_HOT = np.c_[FRAME.site == "north", FRAME.site == "west", FRAME.age, FRAME.dose == 2]
NUMBERS = pd.DataFrame(X, columns=list("abcd"))


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, lambda c: pd.DataFrame(c).astype({"site": "category"})]
)
def test_frames_equal_one_hot_arrays(make):
    model, plain = (
        jlr.fit(make(COLUMNS), Y, categorical={"dose": 10}, covariance="laplace"),
        jlr.fit(ONE_HOT, Y, covariance="laplace"),
    )
    assert model.feature_names == ["site[north]", "site[west]", "age", "dose[2]"]
    assert_allclose(flat(model), flat(plain), atol=1e-8)
    assert_allclose(model.posterior.covariance, plain.posterior.covariance, atol=1e-8)
    reordered = make({"extra": [0] * 300} | dict(reversed(COLUMNS.items())))
    assert_allclose(model.predict_proba(reordered), plain.predict_proba(ONE_HOT), atol=1e-8)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (FRAME.drop(columns="age"), "lacks the column 'age'"),
        (FRAME.replace("east", "south"), "'site' has the level 'south' at row 1"),
        (FRAME.assign(age=FRAME.age.where(FRAME.index != 7)), "'age' has a missing value.*row 7"),
        (FRAME.assign(age="old"), "'age' must hold numbers"),
        (ONE_HOT, "must be a data frame"),
    ],
)
def test_bad_frames_at_prediction(frame, cause):
    model = jlr.fit(FRAME, Y, categorical=["dose"])
    with pytest.raises(ValueError, match=cause):
        model.predict(frame)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"X": FRAME.assign(name=[f"n{i}" for i in range(300)])}, "'name' has 300 levels.*ID"),
        ({"X": FRAME.assign(day=pd.Timestamp("2020-01-01"))}, "'day' holds timestamp"),
        ({"y": pd.Series(Y)[::-1]}, "indexes"),
        ({"categorical": {"site": "south"}}, "reference level 'south'"),
        ({"categorical": ["town"]}, "'town'"),
    ],
)
def test_bad_frames_at_fitting(change, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(**{"X": FRAME, "y": Y} | change)


def test_a_hundred_thousand_levels_stay_codes():
    import scipy.sparse

    level = np.arange(300_000) // 3
    y = np.random.default_rng(0).random(300_000) < 0.2 + 0.6 * (level % 2)
    model = jlr.fit(pd.DataFrame({"user": pd.Categorical(level)}), y, l2=1.0, tol=1e-15)
    one_hot = scipy.sparse.csr_array((np.ones(300_000), (np.arange(300_000), level)))[:, 1:]
    assert optimality_violation(model, one_hot, y, l2=1.0) < 1e-2


def test_strengths_with_names_are_matched_by_name():
    frame, strengths = pd.DataFrame(X, columns=list("abcd")), pd.Series({"d": 1e3, "c": 1.0, "b": 0.0, "a": 5.0})
    assert_allclose(jlr.fit(frame, Y, l2=strengths).coef, jlr.fit(X, Y, l2=[5.0, 0.0, 1.0, 1e3]).coef)
    with pytest.raises(ValueError, match="differs in 'd'"):
        jlr.fit(frame, Y, l2=dict(strengths[1:]))


def test_bins_are_named_as_pandas_prints_them():
    frame = pd.DataFrame({"a": pd.cut(X[:, 0], [-9, 0, 1, 9])})
    assert jlr.fit(frame, Y).feature_names == ["a[(0, 1]]", "a[(1, 9]]"]


def test_containers_and_column_types():
    model, words = jlr.fit(NUMBERS, Y), np.where(X[:, 0] > 0, "up", "down")
    assert_allclose(model.predict_proba(pa.record_batch(NUMBERS[list("dcba")])), model.predict_proba(X))
    assert_allclose(jlr.fit(NUMBERS.astype(pd.SparseDtype(float, 0.0)), Y).coef, model.coef)
    assert jlr.fit(pa.table({"w": pa.array(words.tolist(), pa.string_view())}), Y).feature_names == ["w[up]"]
    assert_allclose(jlr.fit([[0], [1]], [Decimal("0.25"), Decimal("0.75")]).coef, LN9)
    for column in (pd.period_range("2020", periods=300, freq="D"), pd.interval_range(0, 300)):
        with pytest.raises(ValueError, match="column 'when' holds"):
            jlr.fit(NUMBERS.assign(when=column), Y)


def test_bands_sort_by_their_ends():
    bands = pd.DataFrame({"a": pd.cut(40 * X[:, 0], [-500, -5, 5, 20, 500])})
    assert jlr.fit(bands, Y).feature_names == ["a[(-5, 5]]", "a[(5, 20]]", "a[(20, 500]]"]


@pytest.mark.parametrize(
    ("spelling", "what"),
    [
        *((each, "numbers") for each in ["{}", "{}.5", "{},25", "$1,{}00", "{} %", "-{}e3"]),
        *((each, "vectors") for each in ["[{}, 0.5]", "[ {}.  -2.\n 3. ]", "{} 1 2", "({}, 1)", "tensor([{}., 1.])"]),
    ],
)
def test_numbers_and_vectors_as_text_are_levels_only_when_asked(spelling, what):
    frame = pd.DataFrame({"a": [spelling.format(1 + row % 20) for row in range(300)]})
    for call in lambda: jlr.fit(frame, Y, 1.0), lambda: jlr.fit_formula("y ~ a", frame.assign(y=Y), l2=1.0):
        with pytest.raises(ValueError, match=f"'a' holds {what} as text"):
            call()
    assert (
        len(jlr.fit(frame, Y, 1.0, categorical="a").coef) == len(jlr.fit(frame.astype("category"), Y, 1.0).coef) == 19
    )


@pytest.mark.parametrize(("spelling", "count"), [("{}", 12), ("0{}", 20), ("(0.5, {}]", 20), ("{}-29", 20)])
def test_codes_and_bands_are_levels(spelling, count):
    frame = pd.DataFrame({"a": [spelling.format(1 + row % count) for row in range(300)]})
    assert len(jlr.fit(frame, Y, 1.0).coef) == count - 1


def test_two_ways_to_write_an_accent_are_one_level():
    drinks = pd.DataFrame({"k": np.array(["caf\u00e9", "cafe\u0301", "tea"])[np.arange(300) % 3]})
    model = jlr.fit(drinks, Y)
    assert model.feature_names == ["k[tea]"] and len(set(model.decision_function(drinks[:2]))) == 1
