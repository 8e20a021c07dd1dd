"""Ordinary inputs that are easy to get wrong in silence."""

import io
import json
import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.special
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

import jaxlogreg as jlr
from jaxlogreg.cli.writing import write_csv
from jaxlogreg.sklearn import LogisticRegression, LogisticRegressionCV
from tests.cases import LN9, logistic, two_by_two
from tests.test_cli import command

X, Y = logistic()
FRAME = pd.DataFrame(X, columns=list("abcd"))


def test_containers_and_column_types():
    model, words = jlr.fit(FRAME, Y), np.where(X[:, 0] > 0, "up", "down")
    assert_allclose(model.predict_proba(pa.record_batch(FRAME[list("dcba")])), model.predict_proba(X))
    assert_allclose(jlr.fit(FRAME.astype(pd.SparseDtype(float, 0.0)), Y).coef, model.coef)
    assert jlr.fit(pa.table({"w": pa.array(words.tolist(), pa.string_view())}), Y).feature_names == ["w[up]"]
    assert_allclose(jlr.fit([[0], [1]], [Decimal("0.25"), Decimal("0.75")]).coef, LN9)
    for column in (pd.period_range("2020", periods=300, freq="D"), pd.interval_range(0, 300)):
        with pytest.raises(ValueError, match="column 'when' holds"):
            jlr.fit(FRAME.assign(when=column), Y)


def test_bands_sort_by_their_ends_and_numbers_as_text_are_noticed():
    bands = pd.DataFrame({"a": pd.cut(40 * X[:, 0], [-500, -5, 5, 20, 500])})
    assert jlr.fit(bands, Y).feature_names == ["a[(-5, 5]]", "a[(5, 20]]", "a[(20, 500]]"]
    with pytest.warns(jlr.FitWarning, match="'a' holds numbers as text"):
        jlr.fit(FRAME[["a"]].round(1).astype(str), Y, l2=1.0)


def test_two_ways_to_write_an_accent_are_one_level():
    drinks = pd.DataFrame({"k": np.array(["caf\u00e9", "cafe\u0301", "tea"])[np.arange(300) % 3]})
    model = jlr.fit(drinks, Y)
    assert model.feature_names == ["k[tea]"] and len(set(model.decision_function(drinks[:2]))) == 1


def test_a_terminal_is_sent_no_escape_codes():
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    write_csv({"prediction": ["\x1b[2Jyes"]}, terminal)
    assert terminal.getvalue() == "prediction\n\\x1b[2Jyes\n"


def test_files(tmp_path):
    def fitted(name, *flags):
        return json.loads(command("fit", tmp_path / name, "--json", *flags))

    FRAME.assign(y=Y).to_csv(tmp_path / "bare.csv", header=False, index=False)
    with pytest.raises(ValueError, match="--no-header"):
        fitted("bare.csv", "--target", 1)
    assert_allclose(list(fitted("bare.csv", "--no-header", "--target", 4)["coef"].values()), jlr.fit(X, Y).coef)
    pd.DataFrame(np.c_[X, Y]).to_csv(tmp_path / "numbered.csv", index=False)
    assert fitted("numbered.csv", "--target", 4)["rows"] == 300
    frame = pd.DataFrame({"k": np.where(X[:, 0] > 0, "A×B", "A"), "y": Y})
    frame.set_axis(pd.Index(np.arange(300) ** 2, name="id")).to_parquet(tmp_path / "indexed.parquet")
    frame.to_csv(tmp_path / "signs.csv", index=False)
    for name in ("indexed.parquet", "signs.csv"):
        assert list(fitted(name, "--target", "y")["coef"]) == ["k[A×B]"]
    (tmp_path / "totals.csv").write_text(frame.to_csv(index=False) + f"Total,{Y.sum()}\n", encoding="utf-8")
    with pytest.raises(ValueError, match="line 302 is a row of totals"):
        fitted("totals.csv", "--target", "y")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_a_name_in_another_case_matches_if_only_one_does(suffix, tmp_path):
    def saved(name, **columns):
        path, frame = tmp_path / f"{name}.{suffix}", pd.DataFrame(columns)
        savers = {
            "csv": frame.to_csv,
            "parquet": frame.to_parquet,
            "npz": lambda path, index: np.savez(path, **columns),
        }
        savers[suffix](path, index=False)
        return path

    lower, upper = saved("lower", dose=X[:, 0], dead=Y), saved("upper", DEAD=Y, DOSE=X[:, 0])
    found = json.loads(command("fit", upper, "--target", "dead", "--json", "--out", tmp_path / "model"))
    assert found["coef"] == pytest.approx({"DOSE": jlr.fit(X[:, :1], Y).coef[0]})
    assert command("predict", tmp_path / "model", lower) == command("predict", tmp_path / "model", upper)
    with pytest.raises(ValueError, match="unknown column 'dead'"):
        command("fit", saved("both", DEAD=Y, Dead=1 - Y, dose=X[:, 0]), "--target", "dead")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"x" "k" "y"', '"{i}" {x} "{k}" {y}'),
        ("x, k, y", '{x}, "{k}", {y}'),
        ("  x    k  y ", ' {x:9.2f}  "{k}"   {y} '),
        ("x,k,y", '"{x:,.2f}","{k}",{y}'),
        ("x;k;y", "{german};{k};{y}"),
    ],
)
def test_text_as_people_save_it(header, row, tmp_path):
    frame = pd.DataFrame({"x": (900 * X[:, 0]).round(2), "k": np.where(X[:, 1] > 0, "a, b", "c"), "y": Y})
    swapped = str.maketrans(",.", ".,")
    lines = [
        row.format(i=i + 1, x=x, k=k, y=y, german=f"{x:,.2f}".translate(swapped)) for i, x, k, y in frame.itertuples()
    ]
    (tmp_path / "data.txt").write_text("\n".join([header, *lines]))
    found = json.loads(command("fit", tmp_path / "data.txt", "--target", "y", "--json"))["coef"]
    assert found == pytest.approx(dict(zip(["x", "k[c]"], jlr.fit(frame[["x", "k"]], Y).coef, strict=True)))


def test_saving_keeps_permissions_and_spares_a_pipe(tmp_path):
    (tmp_path / "model").touch(0o600)
    jlr.fit(X, Y).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a file"):
        jlr.fit(X, Y).save(tmp_path / "pipe")


def test_limits_and_bad_values():
    with pytest.raises(ValueError, match="2,000,000,000 columns"):
        jlr.fit(scipy.sparse.csr_array(([1.0, 1.0], ([0, 1], [0, 1_999_999_999]))), [0, 1])
    with pytest.raises(ValueError, match="1,000 fits to 10,000,000 columns"):
        jlr.bootstrap(scipy.sparse.csr_array(([1.0, 1.0], ([0, 1], [0, 9_999_999]))), [0, 1], l2=1.0)
    with pytest.raises(ValueError, match="120,000 settings"):
        jlr.sweep(X, Y, [{"l2": range(300), "l1": range(200)}] * 2)
    assert jlr.solve(*two_by_two(), prior_std=0).status == jlr.Status.INVALID_INPUT
    with pytest.warns(jlr.FitWarning, match="trials="):
        jlr.sweep([[0], [0], [1], [1]] * 2, [0, 1] * 4, {"l2": [1.0]}, cv=2, sample_weight=[300, 100, 100, 300] * 2)


HALVES = [(np.arange(300)[::2], np.arange(300)[1::2]), (np.arange(300)[1::2], np.arange(300)[::2])]


@pytest.mark.parametrize("axis", ["l2", "l1"])
def test_a_fold_that_trains_on_one_class_has_no_optimum_and_no_say(axis):
    grid, folds = {axis: [1e6, 0.5]}, [*HALVES, (np.flatnonzero(Y), np.flatnonzero(1 - Y))]
    with pytest.warns(jlr.FitWarning, match="2 on rows that lack a class"):
        result = jlr.sweep(X, Y, grid, cv=folds)
    assert (result.status[:, 2] == jlr.Status.SEPARATED).all() and not result.status[:, :2].any()
    assert np.isnan(result.scores["log_loss"][:, 2]).all() and result.best_setting == {axis: 0.5}


@pytest.mark.parametrize("keywords", [{}, {"tol": 1e-6}, {"max_steps": 12}])
def test_the_loss_of_a_class_that_a_fold_never_saw_is_left_out(keywords):
    y, grid = np.r_[2, 3, Y[2:]], {"l2": [1e3, 0.5]}  # so that each fold lacks one
    with pytest.warns(jlr.FitWarning, match="4 on rows that lack a class"):
        result = jlr.sweep(X, y, grid, cv=HALVES, refit=False, **keywords)
    for fold, (_, held) in enumerate(HALVES):
        z = X[held[1:]] @ result.coef[1, fold].T + result.intercept[1, fold]
        expected = -scipy.special.log_softmax(z, 1)[np.arange(149), y[held[1:]]].mean()
        assert result.scores["log_loss"][1, fold] == pytest.approx(expected)
    assert result.best_setting == {"l2": 0.5}


@pytest.mark.filterwarnings("ignore:.*lack a class")
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_scikit_learn_folds_without_a_class(class_weight):
    ones, zeros = np.flatnonzero(Y), np.flatnonzero(1 - Y)
    folds = [*HALVES, (ones, np.r_[zeros, ones[0]]), (np.r_[zeros, ones[9:]], ones[:9])]
    model = LogisticRegressionCV(Cs=[1e-6, 2.0], cv=folds, scoring="neg_log_loss", class_weight=class_weight)
    assert model.fit(X, Y).C_ == 2


def test_fractional_weights_with_whole_totals_are_not_counts():
    with pytest.warns(jlr.FitWarning, match="sampling weights"):
        jlr.fit([[0], [1], [0], [1]], [0, 0, 1, 1], sample_weight=[0.5, 1.5, 1.5, 0.5], covariance="sandwich")


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
def test_only_a_first_order_run_may_end_unconverged_with_exit_code_0(tmp_path):
    FRAME.assign(y=Y).to_csv(tmp_path / "data.csv", index=False)
    run = "fit", tmp_path / "data.csv", "--target=y", "--tol=0", "--max-steps=1"
    command(*run, code=3)
    command(*run, "--solver=sgd", "--learning-rate=0.001", code=0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_the_scikit_learn_classes():
    rows, groups, options = np.arange(300), np.arange(300) // 25, {"Cs": [1e-7, 1.0], "scoring": "roc_auc"}
    folds, pure, scaled = list(GroupKFold(3).split(X, Y, groups)), np.flatnonzero(Y)[:9], X * [1, 1, 1, 50]
    expected = LogisticRegressionCV(cv=folds, **options).fit(scaled, Y)
    with_pure = LogisticRegressionCV(cv=[*folds, (np.setdiff1d(rows, pure), pure)], **options).fit(scaled, Y)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = LogisticRegressionCV(cv=GroupKFold(3), **options).fit(scaled, Y, groups=groups)
    assert expected.C_ == with_pure.C_ == 1
    assert_allclose(routed.scores_, expected.scores_)
    assert LogisticRegression(warm_start=True).fit(X, Y).fit(X, Y + (X[:, 0] > 1)).coef_.shape == (3, 4)


def test_a_forked_worker_fits_in_numpy_or_names_spawn():
    script = """import multiprocessing, jaxlogreg as jlr
def work(solver):
    try:
        return jlr.fit([[0], [1]], [0.25, 0.75], solver=solver).converged
    except RuntimeError as error:
        return str(error)
assert work(jlr.GradientDescent()) is True
with multiprocessing.get_context("fork").Pool(1) as pool:
    fitted, refused = pool.map_async(work, ["auto", jlr.GradientDescent()]).get(60)
assert fitted is True and "spawn" in refused"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)
