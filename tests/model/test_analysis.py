"""Data as it comes, and the answers that people report, against statsmodels and closed forms."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from scipy.stats import chi2

import jaxlogreg as jlr
from tests.accelerators import pretended
from tests.cases import LN9, flat, logistic, trial, two_by_two

FRAME = trial()
X, Y = logistic()
Y3 = logistic(classes=3)[1]
DESIGN = sm.add_constant(X)
DOSE, DEAD, EXPOSED = np.arange(6.0)[:, None], np.array([0, 4, 9, 13, 18, 20]), np.array([20, 22, 20, 19, 21, 20])
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


def glm(y, design, **keywords):
    return sm.GLM(y, design, sm.families.Binomial(), **keywords).fit(tol=1e-13)


@pytest.mark.parametrize("fit", [jlr.fit, jlr.fit_stream])
def test_successes_out_of_trials(fit):
    model, expected = (
        fit(DOSE, DEAD, trials=EXPOSED, covariance="laplace"),
        glm(np.c_[DEAD, EXPOSED - DEAD], sm.add_constant(DOSE)),
    )
    stats = model.statistics
    assert_allclose([model.table()["coef"], model.table()["stderr"]], [expected.params, expected.bse], rtol=1e-6)
    assert_allclose(
        [stats.deviance, stats.null_deviance, stats.log_likelihood],
        [expected.deviance, expected.null_deviance, expected.llf],
    )
    assert f"AIC {expected.aic:.2f}" in model.summary()
    for kind in ("deviance", "pearson"):
        assert_allclose(
            model.residuals(DOSE, DEAD, kind, trials=EXPOSED), getattr(expected, f"resid_{kind}"), rtol=1e-5
        )
    assert_allclose(
        jlr.fit_many(DOSE, np.c_[DEAD, EXPOSED - DEAD], trials=EXPOSED).coef, [model.coef, -model.coef], rtol=1e-5
    )


def test_counts_without_trials_get_a_hint():
    with pytest.warns(jlr.FitWarning, match="looks like counts.*trials="):
        jlr.fit(DOSE, DEAD, l2=1.0)
    with pytest.raises(ValueError, match="trials="):
        jlr.fit(DOSE, np.c_[DEAD, EXPOSED - DEAD])
    with pytest.raises(ValueError, match="20 of 0 at row 0"):
        jlr.fit(DOSE, EXPOSED, trials=DEAD)


@pytest.mark.parametrize("on_a_device", [False, True])
def test_folds_and_resamples_split_the_trials(on_a_device):
    """Two rows cannot be cross-validated, or resampled, as rows."""
    arguments, keywords = ([[0.0], [1.0]], [1000, 3000]), {"trials": 4000, "history": True}
    with pretended("gpu") if on_a_device else np.errstate():
        result = jlr.sweep(*arguments, {"l2": [0.0]}, cv=4, **keywords)
    weights = [result.model(0, fold).statistics.weight for fold in range(4)]
    assert sum(weights) == 3 * 8000 and 0 < abs(result.coef - LN9).max() < 0.1
    assert_allclose(result.scores["accuracy"].mean(), 0.75, atol=1e-3)
    assert_allclose(result.model(0, 2).validation_history["log_loss"][-1], result.scores["log_loss"][0, 2])
    assert_allclose(jlr.bootstrap(*arguments, trials=4000).coef.std(), np.sqrt(2 / 1000 + 2 / 3000), rtol=0.1)


def test_the_event():
    x, y = two_by_two()
    words = np.array(["well", "dead"])[y]
    for fit in (jlr.fit, jlr.fit_stream):
        model = fit(x, words, event="dead", class_weight={"well": 2.0})
        assert model.classes.tolist() == ["well", "dead"]
        assert_allclose(flat(model), [LN9, np.log(10 / 60)])
    assert_allclose(jlr.fit([[0], [1]], [0.25, 0.75], event=0).coef, -LN9)
    assert_allclose(jlr.fit(x, words, event="dead", init=jlr.fit(x, words), max_steps=0, tol=1e-9).coef, LN9)
    assert jlr.fit(x, y == 1, event="false").classes.tolist() == [True, False]
    with pytest.raises(ValueError, match="event is 'Dead', and the classes are 'dead', 'well'"):
        jlr.fit(x, words, event="Dead")


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array, pd.DataFrame, pl.DataFrame, np.ndarray.tolist])
def test_incomplete_rows_are_dropped_from_everything(container):
    holed, y = X.copy(), np.array(["a", "b"], object)[Y]
    beside = {"sample_weight": 1.0 + Y3, "offset": X[:, 0] / 3, "clusters": np.arange(300) % 40 / 7}
    holed[0, 1], y[1], beside["sample_weight"][2], beside["offset"][3], beside["clusters"][4] = (
        np.nan,
        None,
        *[np.nan] * 3,
    )
    model = jlr.fit(container(holed), y, missing="drop", covariance="sandwich", **beside)
    expected = jlr.fit(X[5:], y[5:], covariance="sandwich", **{name: part[5:] for name, part in beside.items()})
    assert_allclose(model.posterior.covariance, expected.posterior.covariance, rtol=1e-6)
    assert (model.statistics.dropped, model.statistics.rows) == (5, 295) and "5 incomplete rows" in model.summary()
    streamed = jlr.fit_stream(lambda: [(container(holed), y)], missing="drop")
    assert streamed.statistics.dropped == 2
    assert_allclose(streamed.coef, jlr.fit(X[2:], y[2:]).coef, atol=1e-6)


def test_folds_targets_and_validation_follow_the_rows_that_are_dropped():
    holed, folds = np.where(np.arange(300)[:, None] % 7, X, np.nan), np.arange(300) % 2
    kept, pairs = (
        ~np.isnan(holed[:, 0]),
        [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in (0, 1)],
    )
    expected = jlr.sweep(X[kept], Y[kept], {"l2": [1.0]}, cv=folds[kept]).scores["log_loss"]
    for cv in (folds, pairs):
        assert_allclose(jlr.sweep(holed, Y, {"l2": [1.0]}, cv=cv, missing="drop").scores["log_loss"], expected)
    targets = np.c_[Y, np.where(kept, Y3 == 0, np.nan)]
    fits = jlr.fit_many(X, targets, missing="drop", validation=(X, targets))
    assert_allclose(fits.coef, [jlr.fit(X, Y).coef, jlr.fit(X[kept], Y3[kept] == 0).coef], atol=1e-6)
    assert_allclose(fits.validation_history["log_loss"][1, fits.steps[1]], fits.objective[1] / kept.sum())


def test_contrasts_with_a_baseline_and_odds_ratios():
    model, expected = jlr.fit(X, Y3, covariance="laplace"), sm.MNLogit((Y3 + 2) % 3, DESIGN).fit(disp=0)
    table = model.table(baseline=1)
    assert table["class"].tolist() == [0] * 5 + [2] * 5 and "2 classes against 1" in model.summary(baseline=1)
    assert_allclose(
        [table["coef"], table["stderr"]], [expected.params.T[::-1].ravel(), expected.bse.T[::-1].ravel()], rtol=1e-6
    )
    binary = jlr.fit(*two_by_two(), covariance="laplace")
    bounds = 9 * np.exp(np.array([-1.959964, 1.959964]) * np.sqrt(2 / 10 + 2 / 30))
    assert_allclose([binary.table()[f"odds_ratio_{end}"][1] for end in ("low", "high")], bounds, rtol=1e-6)
    assert_allclose(binary.table(baseline=1)["odds_ratio"][1], 1 / 9)


def test_the_likelihood_ratio_test():
    for y, peer in ((Y, sm.Logit), (Y3, sm.MNLogit)):
        small, large = (peer(y, DESIGN[:, :width]).fit(disp=0) for width in (3, 5))
        statistic, df = 2 * (large.llf - small.llf), large.df_model - small.df_model
        assert_allclose(
            jlr.lr_test(jlr.fit(X[:, :2], y), jlr.fit(X, y)), [statistic, df, chi2.sf(statistic, df)], rtol=1e-6
        )
    total, parts = (
        jlr.fit(FRAME.eval("dose + age").to_frame("total"), FRAME.y),
        jlr.fit(FRAME[["age", "dose"]], FRAME.y),
    )
    with pytest.raises(ValueError, match="lacks 'total'"):
        jlr.lr_test(total, parts)
    assert jlr.lr_test(total, parts, nested=True).statistic == pytest.approx(2 * (total.objective - parts.objective))
    with pytest.raises(ValueError, match="not whole numbers"):
        jlr.lr_test(*(jlr.fit(X[:, :width], Y, sample_weight=np.full(300, 70.5)) for width in (2, 4)))


def without_row(row, columns):
    return jlr.fit(np.where(np.arange(300)[:, None] == row, np.nan, X[:, :columns]), np.sort(Y), missing="drop")


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (lambda: (jlr.fit(X[:, :1], Y[::-1]), jlr.fit(X, Y)), "different rows"),
        (lambda: (without_row(0, 1), without_row(1, 4)), "different rows"),
        (lambda: (jlr.fit(X[:, :1], Y), jlr.fit(X, Y, l2=1.0)), "no penalty.*l2 = 1"),
        (lambda: (jlr.fit(X[:, :1], Y), jlr.fit(X, Y, solver=jlr.GradientDescent(0.005, 0.05))), "no penalty.*l2 = 10"),
        (lambda: (jlr.fit(X[:, :1], Y, class_weight="balanced"), jlr.fit(X, Y)), "class weights"),
        (lambda: (jlr.fit(X[:, :1], Y), jlr.fit(X, Y, covariance="sandwich")), "robust"),
        (lambda: (jlr.fit(X, Y), jlr.fit(X[:, :1], Y)), "comes second"),
        (lambda: (jlr.fit(X[:, :3], Y), jlr.fit(X[::-1], Y)), "fits worse"),
    ],
)
def test_a_test_that_would_mislead_is_refused(models, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.lr_test(*models())


@pytest.mark.parametrize("layout", [np.float32, scipy.sparse.csr_array])
def test_marginal_effects_use_the_fits_own_covariance(layout):
    expected = sm.Logit(Y, DESIGN).fit(disp=0, cov_type="HC0").get_margeff()
    table = jlr.fit(X, Y, covariance="sandwich").marginal_effects(layout(X))
    assert_allclose([table["effect"], table["stderr"]], [expected.margeff, expected.margeff_se], rtol=1e-5)


def test_marginal_effects_of_levels_and_of_many_classes(monkeypatch):
    monkeypatch.setattr("jaxlogreg.model.effects._CELLS", 2000)
    table = jlr.fit(X, Y3, covariance="laplace").marginal_effects(X)
    expected = sm.MNLogit(Y3, DESIGN).fit(disp=0).get_margeff()
    assert_allclose(
        [table["effect"], table["stderr"]], [expected.margeff.T.ravel(), expected.margeff_se.T.ravel()], rtol=1e-5
    )
    # Alone, a category's effects are differences of proportions.
    cells = FRAME.groupby("site").y.agg(["mean", "size"])
    variances = cells["mean"] * (1 - cells["mean"]) / cells["size"]
    table = jlr.fit(FRAME[["site"]], FRAME.y, covariance="laplace").marginal_effects(FRAME)
    assert_allclose(
        [table["effect"], table["stderr"] ** 2],
        [cells["mean"][1:] - cells["mean"].iloc[0], variances[1:] + variances.iloc[0]],
    )
    weight = FRAME.ward.to_numpy()
    model = jlr.fit(FRAME[["age", "site", "dose"]], FRAME.y, covariance="laplace")
    by_formula = jlr.fit_formula("y ~ dose + age + site", FRAME, covariance="laplace")
    ours, theirs = (
        model.marginal_effects(FRAME, sample_weight=weight),
        by_formula.marginal_effects(FRAME.loc[FRAME.index.repeat(weight)]),
    )
    for name in ("effect", "stderr"):
        assert_allclose(ours[name][[3, 0, 1, 2]], theirs[name], rtol=1e-6)


def test_intervals_for_many_classes():
    """Alone, a category's probabilities are proportions, whose log odds have the variance 1 / (n p (1 - p))."""
    counts = pd.crosstab(FRAME.site, FRAME.ward).to_numpy()
    shares, model = counts / counts.sum(1, keepdims=True), jlr.fit(FRAME[["site"]], FRAME.ward, covariance="laplace")
    reach = 1.6448536 / np.sqrt(counts * (1 - shares))
    found = model.predict_interval(pd.DataFrame({"site": ["east", "north", "west"]}), level=0.9)
    assert_allclose(found, [expit(logit(shares) - reach), expit(logit(shares) + reach)], rtol=1e-6)


def test_a_bootstrap_of_clusters_and_too_few_of_them():
    ids, copied = np.arange(300).repeat(3) / 7, (X.repeat(3, 0), Y.repeat(3))
    expected = sm.Logit(Y, DESIGN).fit(disp=0, cov_type="HC0").bse[1:]
    assert_allclose(jlr.bootstrap(*copied, 500, clusters=ids).coef.std(0), expected, rtol=0.2)
    assert_allclose(jlr.fit(*copied, covariance="sandwich", clusters=ids).table()["stderr"][1:], expected, rtol=0.003)
    for call, keywords in ((jlr.bootstrap, {"n_resamples": 5}), (jlr.fit, {"covariance": "sandwich"})):
        with pytest.warns(jlr.FitWarning, match="only 8 clusters"):
            call(X, Y, clusters=np.arange(300) % 8, **keywords)


def test_models_are_served_without_jax(tmp_path):
    frame = FRAME.drop(columns="y")
    cases = [
        (jlr.fit(X, Y3), X),
        (jlr.fit(X, Y, event=0), X),
        (jlr.fit(frame, FRAME.y, categorical={"ward": 2}), frame.astype({"ward": float}).iloc[:, ::-1]),
        (jlr.fit_formula("site ~ bs(age, df=4) + C(ward)", FRAME), frame[:3]),
    ]
    served = [(m.to_sklearn(), A, m.predict_proba(A)[:, np.argsort(m.classes)], m.predict(A)) for m, A in cases]
    (tmp_path / "served").write_bytes(pickle.dumps(served))
    script = """import pickle, sys
for model, X, p, labels in pickle.load(open('served', 'rb')):
    assert abs(model.predict_proba(X) - p).max() < 1e-12 and (model.predict(X) == labels).all()
assert not {'jax', 'jaxlogreg'} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_array_equal(served[1][0].classes_, [0, 1])
    with pytest.raises(ValueError, match="unknown categories"):
        served[2][0].predict(frame.assign(site="south"))
