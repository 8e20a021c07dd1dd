"""New levels and gaps: at prediction, and as part of the model."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from tests.cases import logistic, trial

FRAME = trial()
GAPS = FRAME.assign(
    dose=FRAME.dose.mask(FRAME.index % 5 == 0),
    site=FRAME.site.mask(FRAME.index % 7 == 0),
    ward=FRAME.ward.mask(FRAME.index % 11 == 0),
)
COLUMNS = ["dose", "age", "site", "ward"]
FITS = {
    "frame": lambda frame, **more: jlr.fit(frame[COLUMNS], FRAME.y, categorical=["ward"], **more),
    "formula": lambda frame, **more: jlr.fit_formula("y ~ dose + age + site + C(ward)", frame, **more),
}
LEVELS = GAPS.site == "north", GAPS.site == "west", GAPS.site.isna(), GAPS.ward == 2, GAPS.ward == 3, GAPS.ward.isna()
BY_HAND = np.column_stack([GAPS.dose.fillna(GAPS.dose.mean()), GAPS.dose.isna(), GAPS.age, *LEVELS])
LIBRARIES = [lambda frame: frame, pd.DataFrame.convert_dtypes, pl.from_pandas, pa.table]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("way", FITS)
def test_only_the_untidy_rows_lose_their_predictions(way, library):
    model, new = FITS[way](FRAME, covariance="laplace"), FRAME[:4].assign(site=["east", "south", None, "west"])
    new.loc[3, "dose"] = np.nan
    clean = model.predict_proba(FRAME[:4].assign(site="east"))
    found = model.predict_proba(library(new), unseen="reference", missing="nan")
    assert_array_equal(found, np.where([[1], [1], [0], [0]], clean, np.nan))
    lenient = {"unseen": "nan", "missing": "nan"}
    for answer in model.predict(library(new), **lenient), model.predict_interval(library(new), **lenient)[0]:
        assert np.isnan(answer).tolist() == [False, True, True, True]
    with pytest.raises(ValueError, match=r"'south' at row 1.*unseen="):
        model.predict(library(new), missing="nan")
    with pytest.raises(ValueError, match=r"'dose'.* at row 3.*missing='nan'"):
        model.predict(library(new.assign(site="east")), unseen="nan")


@pytest.mark.parametrize("way", FITS)
def test_a_dict_is_one_row(way):
    model, row = FITS[way](FRAME), FRAME.iloc[0].to_dict() | {"note": object()}
    assert_array_equal(model.predict_proba(row), model.predict_proba(FRAME[:1]))
    for name in COLUMNS:
        assert np.isnan(model.decision_function(row | {name: None}, missing="nan")).all()
    with pytest.raises(ValueError, match="lacks the column 'age'"):
        model.predict({name: row[name] for name in ("dose", "site", "ward")})


def test_a_formulas_own_reference_and_its_computed_levels():
    model = jlr.fit_formula("y ~ C(site, contr.treatment(base='west')) + C(np.floor(age / 30))", FRAME)
    new = pd.DataFrame({"site": ["west", "south", "west"], "age": [40, 40, 200]})
    assert np.ptp(model.decision_function(new[:2], unseen="reference")) == 0
    assert np.isnan(model.decision_function(new, unseen="nan")).tolist() == [False, True, True]
    with pytest.raises(ValueError, match="make the term a column"):
        model.predict(new, unseen="reference")


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_gaps_in_arrays_and_offsets_but_no_infinity(layout):
    X, y = logistic(classes=3)
    model, new, offset = jlr.fit(X, np.array(list("abc"))[y]), X[:3].copy(), np.zeros((3, 3))
    new[1, 2] = offset[2, 0] = np.nan
    assert pd.isna(model.predict(layout(new), offset, missing="nan")).tolist() == [False, True, True]
    assert np.isnan(new[1, 2])
    new[2, 0] = np.inf
    with pytest.raises(ValueError, match="inf at row 2"):
        model.predict(layout(new), missing="nan")
    with pytest.raises(ValueError, match="unknown value of missing 'drop'"):
        model.predict(X, missing="drop")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("way", FITS)
def test_indicators_equal_a_design_made_by_hand(way, library, tmp_path):
    model = FITS[way](library(GAPS), missing="indicator", l2=3.0) if way == "formula" else None
    model = model or jlr.fit(library(GAPS[COLUMNS]), FRAME.y, 3.0, missing="indicator", categorical=["ward"])
    expected = jlr.fit(BY_HAND, FRAME.y, l2=3.0).predict_proba(BY_HAND)
    model.save(tmp_path / "model")
    for served in jlr.load(tmp_path / "model", trusted=True), pickle.loads(pickle.dumps(model.to_sklearn())):
        assert_allclose(served.predict_proba(GAPS), expected, atol=1e-9)
        assert_allclose(served.predict_proba(GAPS[:1]), expected[:1], atol=1e-9)  # in which three columns are empty
    assert b"jaxlogreg" not in pickle.dumps(model.to_sklearn())
    with pytest.raises(ValueError, match="'age' has a missing value"):
        model.predict(GAPS.assign(age=np.nan))


def test_indicators_in_arrays_streams_sweeps_and_effects():
    X, y, weight = GAPS[["dose", "age"]].to_numpy(), FRAME.y.to_numpy(), 1 + np.arange(400) % 3
    model = jlr.fit(X, y, 5.0, missing="indicator", sample_weight=weight)
    assert model.feature_names == ["x0", "x0[missing]", "x1"]
    assert_allclose(model.coef, jlr.fit(X.repeat(weight, 0), y.repeat(weight), 5.0, missing="indicator").coef)
    assert_allclose(model.to_sklearn().predict_proba(X), model.predict_proba(X))
    assert_allclose(jlr.fit_stream(X, y, l2=5.0, missing="indicator", sample_weight=weight).coef, model.coef, 1e-6)

    run = {"missing": "indicator", "categorical": ["ward"], "covariance": "laplace"}
    whole, chunks = jlr.fit(GAPS[COLUMNS], y, **run), [(GAPS[COLUMNS][a:b], y[a:b]) for a, b in [(0, 1), (1, 400)]]
    assert_allclose(jlr.fit_stream(lambda: chunks, **run).coef, whole.coef, atol=1e-6)
    assert_allclose(jlr.sweep(GAPS[COLUMNS], y, {"l2": [0.0]}, cv=2, **run).best.coef, whole.coef, atol=1e-6)
    effects = [each.marginal_effects(GAPS) for each in (whole, FITS["formula"](GAPS, missing="indicator"))]
    by_term = [dict(zip(each["term"], each["effect"], strict=True)) for each in effects]
    assert by_term[0]["site[(missing)]"] == pytest.approx(by_term[1]["site[(missing)]"])
    for bad, cause in [
        (GAPS[COLUMNS].assign(age=None), "'age' has nothing but"),
        (scipy.sparse.csr_array(X), "sparse"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jlr.fit(bad, y, missing="indicator")
