"""Formulas, against statsmodels' own."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import flat, trial

FRAME = trial()
RICH = "y ~ np.log(dose) * C(ward) + bs(age, df=4) + site"


def peer(formula, frame=FRAME, **keywords):
    return smf.glm(formula, frame, family=sm.families.Binomial(), **keywords).fit(tol=1e-13)


@pytest.mark.parametrize("formula", [RICH, "y ~ 1", "y ~ site - 1", "y ~ center(age):site + I(dose > 2)"])
def test_fits_predictions_and_files(formula, tmp_path):
    model, expected = jlr.fit_formula(formula, FRAME, covariance="laplace"), peer(formula)
    new = FRAME[(FRAME.ward == 2) & (FRAME.site == "west")][:7]
    assert_allclose(
        [model.statistics.deviance, model.statistics.n_parameters], [expected.deviance, len(expected.params)]
    )
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="trusted") as refusal:
        jlr.load(tmp_path / "model")
    assert formula in str(refusal.value)
    for each in (model, jlr.load(tmp_path / "model", trusted=True), pickle.loads(pickle.dumps(model))):
        assert_allclose(each.predict_proba(new.drop(columns="y"))[:, 1], expected.predict(new), atol=1e-8)
        assert_allclose(np.c_[each.predict_interval(new)], expected.get_prediction(new).conf_int(), atol=1e-6)
    assert_allclose(model.to_sklearn().predict_proba(new), model.predict_proba(new))
    assert_allclose(model.residuals(FRAME), expected.resid_deviance, atol=1e-7)
    assert "AIC" in model.summary()


def test_the_intercept_alone_in_other_calls():
    shares = FRAME.site.value_counts(normalize=True).sort_index()
    assert_allclose(
        jlr.fit_formula("site ~ 1", FRAME, covariance="sandwich", l2=1.0).predict_proba(FRAME[:1])[0], shares
    )
    assert_allclose(jlr.fit_formula("y ~ 1", FRAME, offset="dose").intercept, peer("y ~ 1", offset=FRAME.dose).params)
    draws = jlr.bootstrap(FRAME, None, 300, formula="y ~ 1")
    assert_allclose(draws.intercept.std(), peer("y ~ 1").bse, rtol=0.15)


def test_columns_by_name_counts_and_missing_values():
    frame = FRAME.assign(n=1 + np.arange(400) % 5, unused=np.nan).eval("s = n // 2 * y").eval("f = n - s")
    frame.loc[::9, "age"] = np.nan
    expected = peer("s + f ~ age + site", frame, offset=frame.dose / 9)
    frame["o"] = frame.dose / 9
    for formula, keywords in (("s + f ~ age + site", {}), ("s ~ age + site", {"trials": "n"})):
        model = jlr.fit_formula(formula, frame, offset="o", missing="drop", validation=frame, **keywords)
        assert_allclose([model.statistics.deviance, model.statistics.log_likelihood], [expected.deviance, expected.llf])
        assert model.statistics.dropped == 45
        assert_allclose(model.validation_history["log_loss"][-1], model.objective / model.statistics.weight)


def test_other_frames_the_dot_and_the_callers_names(tmp_path):
    def halved(x):
        return x / 2

    knots, expected = 4, jlr.fit(FRAME[["age", "dose"]], FRAME.y)
    assert_allclose(flat(jlr.fit_formula("y ~ .", pl.from_pandas(FRAME[["age", "y", "dose"]]))), flat(expected))
    own = jlr.fit_formula("y ~ halved(age) + dose", FRAME)
    assert_allclose(own.predict_proba(FRAME), expected.predict_proba(FRAME))
    with pytest.raises(ValueError, match="depends on 'halved'"):
        own.save(tmp_path / "model")
    model = jlr.fit_formula("y ~ bs(age, df=knots) + poly(dose, 2)", FRAME)
    model.save(tmp_path / "model")
    assert len(model.coef) == knots + 2
    assert_allclose(jlr.load(tmp_path / "model", trusted=True).predict_proba(FRAME[:3]), model.predict_proba(FRAME)[:3])


def test_a_sweep_whose_groups_are_terms(tmp_path):
    result = jlr.sweep(FRAME, None, {"strength": [3.0]}, formula="y ~ site + bs(age, df=4)", penalty=jlr.GroupLasso())
    design = sm.add_constant(peer("y ~ site + bs(age, df=4)").model.exog)[:, 1:]
    assert_allclose(
        result.best.coef, jlr.fit(design, FRAME.y, penalty=jlr.GroupLasso(3.0, [0, 0, 1, 1, 1, 1])).coef, atol=1e-7
    )
    result.save(tmp_path / "sweep")
    with pytest.raises(ValueError, match="trusted"):
        jlr.load(tmp_path / "sweep")


def test_effects_act_through_every_term():
    model = jlr.fit_formula(RICH.replace("C(ward)", "C(ward, contr.treatment(base=2))"), FRAME, covariance="laplace")
    inner, expected = FRAME[FRAME.age.between(25, 75)], peer(RICH)

    def effects(params):
        def mean(**changes):
            return expected.model.predict(params, expected._transform_predict_exog(inner.assign(**changes))[0]).mean()

        slopes = [
            (mean(**{name: inner[name] + 1e-4}) - mean(**{name: inner[name] - 1e-4})) / 2e-4 for name in ("dose", "age")
        ]
        wards = [mean(ward=ward) - mean(ward=2) for ward in (1, 3)]
        return np.array([*slopes, *wards, *(mean(site=site) - mean(site="east") for site in ("north", "west"))])

    table, theta = model.marginal_effects(inner), expected.params.to_numpy()
    slopes = np.array([(effects(theta + step) - effects(theta - step)) / 2e-3 for step in 1e-3 * np.eye(len(theta))])
    assert table["term"].tolist() == ["dose", "age", "ward[1]", "ward[3]", "site[north]", "site[west]"]
    assert_allclose(table["effect"], effects(theta), rtol=1e-4)
    assert_allclose(table["stderr"], np.sqrt(np.diag(slopes.T @ expected.cov_params().to_numpy() @ slopes)), rtol=1e-3)
    assert np.isfinite(model.marginal_effects(FRAME)["stderr"]).all()  # at the spline's ends too
    with pytest.raises(ValueError, match="by a step"):
        jlr.fit_formula("y ~ I(dose > 2)", FRAME, covariance="laplace").marginal_effects(FRAME)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jlr.fit_formula("y ~ agee", FRAME), "agee"),
        (lambda: jlr.fit_formula("y ~ (age", FRAME), "in the formula"),
        (lambda: jlr.fit_formula("~ age", FRAME), "a formula with a left side"),
        (lambda: jlr.fit_formula("y ~ np.log(dose - 1)", FRAME), "null values"),
        (lambda: jlr.fit_formula("y ~ age", FRAME, fit_intercept=False), "- 1"),
        (
            lambda: jlr.fit_formula("y ~ C(ward)", FRAME).predict(FRAME.assign(ward=9)),
            "'9' at row 0, which the fit never saw",
        ),
        (lambda: jlr.fit_formula("y ~ bs(age, df=4)", FRAME).predict(FRAME.assign(age=200)), "bounds"),
        (lambda: jlr.fit_formula("y ~ age", FRAME).predict(pd.DataFrame({"Age": [1]})), "lacks the column 'age'"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_design_matrix_with_its_own_intercept_is_told_what_to_do():
    with pytest.warns(jlr.FitWarning, match="'const' is constant.*fit_intercept=False"):
        jlr.fit(sm.add_constant(FRAME[["age"]]), FRAME.y)
