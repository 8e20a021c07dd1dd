"""A column means the same whatever its type, and by whichever route it comes."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import jaxlogreg as jlr


def clean_frame(seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"n": random.integers(15, 120, 150) * 1.0, "t": random.choice(["01", "2", "é"], 150)})
    return frame.assign(y=1 * ((frame.n - 60) / 30 + (frame.t == "2") + random.logistic(size=150) > 0))


WIDTHS = ["int8", "uint8", "int16", "uint32", "int64", "uint64", "float16", "float32", "Int8", "UInt16", "Float64"]
NUMBERS = {kind: lambda column, kind=kind: column.astype(kind) for kind in [*WIDTHS, "int8[pyarrow]", object]} | {
    "decimal": lambda column: column.map(Decimal),
    "arrow decimal": lambda column: column.astype(pd.ArrowDtype(pa.decimal128(9, 2))),
    "sparse": lambda column: column.astype(pd.SparseDtype("int8", 0)),
    "text": lambda column: column.astype(object).mask(column.index == 3, "n/a"),
}
TEXTS = {kind: lambda column, kind=kind: column.astype(kind) for kind in [object, "string", "category"]} | {
    "arrow": lambda column: column.astype(pd.ArrowDtype(pa.large_string())),
    "decomposed": lambda column: column.str.normalize("NFD"),
}
CHANGES = {("n", kind): change for kind, change in NUMBERS.items()} | {("t", kind): f for kind, f in TEXTS.items()}
FORMULA = "y ~ n + I(n**2):t"


def by_formula(frame, **keywords):
    return jlr.fit_formula(FORMULA, frame, covariance="laplace", **keywords)


def by_frame(frame):
    return jlr.fit(frame[["n", "t"]], np.asarray(frame["y"]))


ROUTES = {
    "frame": lambda clean, given: by_frame(given).predict_proba(clean),
    "formula": lambda clean, given: by_formula(given).predict_proba(clean),
    "prediction": lambda clean, given: by_frame(clean).predict_proba(given),
    "formula's prediction": lambda clean, given: by_formula(clean).predict_proba(given),
    "validation": lambda clean, given: by_formula(clean, validation=given).validation_history["log_loss"],
    "effects": lambda clean, given: by_formula(clean).marginal_effects(given)["effect"],
    "export": lambda clean, given: by_formula(given).to_sklearn().predict_proba(clean),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_type_gives_the_clean_columns_result_or_an_error_that_names_it(route):
    clean = clean_frame(list(ROUTES).index(route))
    expected = ROUTES[route](clean, clean)
    for (name, kind), change in CHANGES.items():
        given = clean.assign(**{name: change(clean[name])})
        with pytest.raises(ValueError, match=r"\bn\b") if kind == "text" else contextlib.nullcontext():
            assert_allclose(ROUTES[route](clean, given), expected, atol=1e-5, err_msg=str(kind))
    narrow = clean.astype({"n": "int8"})
    for given in (pl.from_pandas(narrow), pa.Table.from_pandas(narrow)) * (route != "frame"):
        assert_allclose(ROUTES[route](clean, given), expected, atol=1e-5)


D = clean_frame(0).assign(word=lambda d: np.where(d.y, "yes", "no"), total=5, old=lambda d: d.n > 50)


@pytest.mark.parametrize(
    "left", ["C(y)", "factor(word)", "Q('word')", "I(word == 'yes')", "y + (1 - y)", "cbind(y, 1 - y)"]
)
def test_every_way_to_write_the_outcome_keeps_its_direction(left):
    assert_allclose(jlr.fit_formula(f"{left} ~ n", D).coef, jlr.fit(D[["n"]], D.y).coef, rtol=1e-6)


def test_a_quotient_on_the_left_is_a_proportion():
    counts = D.assign(dead=2 * D.y + 1)
    found = jlr.fit_formula("dead / total ~ n", counts, sample_weight="total")
    assert_allclose(found.coef, jlr.fit(D[["n"]], counts.dead, trials=5).coef, rtol=1e-6)


def test_truth_values_add_up_as_numbers_and_combine_as_logic():
    both = D.assign(second=D.t == "2")
    for term, column in {"old + second": 1 * both.old + both.second, "old & ~second": both.old & ~both.second}.items():
        assert_allclose(jlr.fit_formula(f"y ~ I({term})", both).coef, jlr.fit(column.to_frame(), D.y).coef, rtol=1e-6)


@pytest.mark.parametrize(("term", "advice"), [("I(n^2)", r"\*\*"), ("factor(t)", r"C\("), ("offset(n)", "offset=")])
def test_rs_words_are_translated(term, advice):
    with pytest.raises(ValueError, match=advice):
        jlr.fit_formula(f"y ~ {term}", D)


@pytest.mark.parametrize(
    "term", ["I(n - n.mean())", "I(n / n.max())", "I(n > n.median())", "I(n.rank())", "I(n.mask(n % 7 == 1, n.mean()))"]
)
def test_a_term_that_depends_on_other_rows_is_refused(term):
    with pytest.raises(ValueError, match=r"other rows.*center\("):
        jlr.fit_formula(f"y ~ {term}", D)


def test_an_outcome_that_depends_on_other_rows_is_not_worked_out_again():
    model = jlr.fit_formula("I(n > n.median()) ~ y", D)
    with pytest.raises(ValueError, match="labels given as y"):
        model.evaluate(D[:40])
    assert model.evaluate(D, D.n.gt(D.n.median()))["log_loss"] == pytest.approx(model.objective / 150)


@pytest.mark.parametrize("term", ["C(class) + np.log(`in`)", "C(`class`) + {np.log(in)}", "(class + np.log(in))"])
def test_a_column_may_be_named_as_one_of_pythons_words(term):
    named, expected = D.rename(columns={"t": "class", "n": "in", "y": "pass"}), jlr.fit_formula("y ~ t + np.log(n)", D)
    model = jlr.fit_formula(f"C(pass) ~ {term}", named)
    for each in model, model.to_sklearn():
        assert_allclose(each.predict_proba(named), expected.predict_proba(D))


@pytest.mark.parametrize(
    "levels",
    [
        pd.period_range("2020-01", periods=3, freq="Q"),
        pd.period_range("2020-01", periods=3, freq="M").astype("category"),
        pd.date_range("2020-01-01", periods=3),
        pd.to_timedelta([1, 2, 3], "D"),
        pd.interval_range(0, 3),
    ],
)
def test_dates_and_periods_may_be_categories(levels, tmp_path):
    codes = np.arange(150) % 3
    frame, rates = D.assign(when=levels[codes]), D.y.groupby(codes).mean()
    for model in jlr.fit(frame[["when"]], D.y, categorical=["when"]), jlr.fit_formula("y ~ C(when)", frame):
        model.save(tmp_path / "model")
        assert_allclose(jlr.load(tmp_path / "model", trusted=True).predict_proba(frame[1:3])[:, 1], rates[1:])
        assert str(levels[2])[:6] in model.feature_names[1]


def test_a_server_takes_no_new_level():
    for terms in "C(n // 60)", "C(n) + I(n * y)":
        with pytest.raises(ValueError, match="new level of C"):
            jlr.fit_formula(f"old ~ {terms}", D, l2=1.0).to_sklearn()
    served = jlr.fit_formula("y ~ C(k) + C(n > 50)", D.assign(k=np.arange(150) % 2)).to_sklearn()
    for level in 7, 0.5:
        with pytest.raises(ValueError), warnings.catch_warnings(action="ignore"):
            served.predict(D.assign(k=level))


def test_a_prediction_needs_its_offset_and_remembers_a_named_one(tmp_path):
    frame = D.assign(exposure=3 + np.arange(150) % 2)
    plain = jlr.fit(D[["n"]], D.y, offset=frame.exposure)
    jlr.fit_formula("y ~ n", frame, offset="exposure").save(tmp_path / "model")
    named = jlr.load(tmp_path / "model", trusted=True)
    assert named.predict_proba(frame)[:, 1].mean() == pytest.approx(D.y.mean())
    assert named.evaluate(frame)["log_loss"] == pytest.approx(plain.objective / 150)
    assert named.decision_function({"n": 1, "exposure": 2}) == pytest.approx(plain.decision_function([[1]], 0) + 2)
    for call in plain.predict, named.predict, lambda rows: plain.score(rows, D.y):
        with pytest.raises(ValueError, match="offset=0"):
            call(D)


def test_a_new_level_of_a_computed_term_is_refused_with_no_change_of_warning_filters(monkeypatch):
    model = jlr.fit_formula("y ~ C(n // 60)", D)
    monkeypatch.setattr(warnings, "simplefilter", None)
    assert model.feature_names == ["C(n // 60)[T.1]"]
    with pytest.raises(ValueError, match="never saw: 3"):
        model.predict(D.assign(n=200))


def test_standardize_adds_up_repeated_entries_and_ignores_far_rows_that_do_not_count():
    X, y = D[["n"]].to_numpy(), D.y.to_numpy()
    halves = scipy.sparse.csr_array((X.repeat(2) / 2, np.zeros(300, int), 2 * np.arange(151)), X.shape)
    expected = jlr.fit(X, y, l2=30, standardize=True).coef
    assert_allclose(jlr.fit(halves, y, l2=30, standardize=True).coef, expected, rtol=1e-6)
    far, labels, first = np.r_[X, X + 1e10, X + 1e10], np.tile(y, 3), np.arange(450) < 150
    assert_allclose(jlr.fit(far, labels, l2=30, standardize=True, sample_weight=first).coef, expected, rtol=1e-6)
    far, folds = np.r_[X, X + 1e5, X + 1e5].astype(np.float32), [(np.flatnonzero(first),) * 2]
    assert_allclose(jlr.sweep(far, labels, {"l2": [30]}, cv=folds, standardize=True).coef[0, 0], expected, rtol=1e-2)


def test_a_deviance_is_summed_in_float64():
    X = np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32)
    y = np.random.default_rng(1).binomial(10**6, 1 / (1 + np.exp(-X[:, 0].astype(float))))
    narrow, wide = (jlr.fit(rows, y, trials=10**6).statistics.deviance for rows in (X, X.astype(float)))
    assert narrow == pytest.approx(wide, abs=0.02)


def test_overlapping_fits_leave_blas_and_the_callers_arrays_as_they_were():
    X, y, weight, before, met = D[["n"]].to_numpy(), D.y * 0.5, np.ones(150), threadpool_info(), threading.Barrier(2)

    def score(logits, y, weight):
        weight *= 2
        met.wait(10)
        return 0.0

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: jlr.fit(X, y, validation=(X, y, weight), scores=[score]), range(2)))
        assert threadpool_info() == before
        with threadpool_limits(1):  # which a worker that still held the limit would forbid
            assert {library["num_threads"] for library in threadpool_info()} == {1}
    assert (weight == 1).all()


def test_folds_count_by_their_held_out_weight():
    folds = 1 * (np.arange(150) < 10)
    result = jlr.sweep(D[["n"]], D.y, {"l2": [1.0]}, cv=folds)
    assert f"{result.scores['log_loss'][0] @ [140, 10] / 150:.5f}" in result.summary()
