"""Wald tests, profile intervals and aliased columns."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import chi2

import jaxlogreg as jlr
from tests.cases import flat, logistic, trial, two_by_two

FRAME = trial()
X, Y = logistic()


def test_wald_tests_equal_statsmodels():
    model, peer = jlr.fit_formula("y ~ dose * site + I(age/10)", FRAME), smf.logit("y ~ dose * site + I(age/10)", FRAME)
    expected, table = peer.fit(disp=0).wald_test_terms(scalar=True).table, model.term_tests()
    assert_allclose(table["statistic"], expected.statistic[list(table["term"])].astype(float))
    assert_allclose(table["p"], expected.pvalue[list(table["term"])].astype(float))
    assert model.wald_test("I(age/10)").p == pytest.approx(model.table()["p"][4])
    jointly = model.wald_test(["dose:site", {"site[T.north]": 1, "site[T.west]": -2}, "dose:site[T.west]"])
    same = "dose:site[T.north] = 0, dose:site[T.west] = 0, site[T.north] = 2 * site[T.west]"
    assert jointly[:2] == pytest.approx((peer.fit(disp=0).wald_test(same, scalar=True).statistic, 3))
    for hypothesis, cause in [("sight", "did you mean 'site'"), ({"site": 1}, "unknown feature"), ([], "nothing")]:
        with pytest.raises(ValueError, match=cause):
            model.wald_test(hypothesis)


def test_a_term_of_many_classes_is_tested_in_them_all():
    X, y = logistic(classes=3)
    peer, own = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0), [2, 7]
    slopes = peer.params.T.ravel()[own]
    expected = slopes @ np.linalg.solve(peer.cov_params()[np.ix_(own, own)], slopes)
    assert jlr.fit(X, y, covariance="laplace").wald_test("x1")[:2] == pytest.approx((expected, 2))


def test_too_few_clusters_for_a_test_are_refused():
    with pytest.warns(jlr.FitWarning, match="only 3 clusters"):
        model = jlr.fit(X, Y, covariance="sandwich", clusters=np.arange(300) % 3)
    assert model.wald_test(["x0", "x1"]).df == 2
    with pytest.raises(ValueError, match="singular in the test's 3"):
        model.wald_test(["x0", "x1", "x2"])


@pytest.mark.parametrize(("degree", "covariance"), [(3, "laplace"), (3, "sandwich"), (4, "laplace")])
def test_a_joint_test_does_not_depend_on_the_columns_origin(degree, covariance, tmp_path):
    year, powers = np.arange(300) % 31 + 1990.0, np.arange(1, degree + 1)
    centred = sm.add_constant(((year[:, None] - 2005) / 10) ** powers)
    peer = sm.Logit(Y, centred).fit(disp=0, cov_type="HC0" if covariance == "sandwich" else "nonrobust")
    jlr.fit(year[:, None] ** powers, Y, covariance=covariance).save(tmp_path / "model")
    model, expected = jlr.load(tmp_path / "model"), peer.wald_test(np.eye(degree + 1)[1:], scalar=True).statistic
    assert model.wald_test(model.feature_names)[:2] == pytest.approx((expected, degree), rel=1e-3)


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("constant", [0.0, 7.0])
def test_an_empty_column_costs_no_degree_of_freedom_with_many_classes(solver, constant):
    X, y = logistic(classes=3)
    larger = jlr.fit(np.c_[X, np.full(300, constant)], y, solver=solver)
    assert (larger.statistics.n_parameters, jlr.lr_test(jlr.fit(X[:, :3], y), larger).df) == (10, 2)


def test_what_would_ignore_robust_errors_trials_or_an_aliased_column_is_refused():
    for keywords in {"covariance": "sandwich"}, {"sample_weight": np.full(300, 70.5)}:
        with pytest.raises(ValueError, match="robust errors"):
            jlr.fit(X, Y, **keywords).profile_interval(X, Y, sample_weight=keywords.get("sample_weight"))
    with pytest.raises(ValueError, match="trials as sample_weight"):
        jlr.fit(X, 1 + Y, trials=3, covariance="laplace").marginal_effects(X)
    with pytest.warns(jlr.FitWarning, match="collinear"), pytest.raises(ValueError, match="aliased 'x4'"):
        jlr.fit(twice := np.c_[X, X[:, 0]], Y, covariance="laplace").marginal_effects(twice)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("keywords", [{}, {"covariance": "sandwich", "clusters": np.arange(300) // 5}])
def test_an_aliased_column_is_as_if_it_were_left_out(classes, keywords):
    (X, y), keywords = logistic(classes=classes), {"covariance": "laplace"} | keywords
    wide, kept = np.c_[X[:, :2], 1e3 * X[:, 0] - X[:, 1] + 5, X[:, 2:], np.full(300, 7.0)], [0, 1, 3, 4]
    with pytest.warns(jlr.FitWarning, match="collinear"):
        model = jlr.fit(wide, y, **keywords)
    expected = jlr.fit(X, y, **keywords)
    assert_allclose(model.coef[..., kept], expected.coef, atol=1e-7)
    assert_allclose(model.posterior.stderr.coef[..., kept], expected.posterior.stderr.coef, rtol=1e-6)
    assert not model.coef[..., [2, 5]].any() and np.isnan(model.table()["p"]).sum() == 2 * len(
        np.atleast_2d(model.coef)
    )
    assert model.term_tests()["df"].tolist() == [(classes - 1) * (place in kept) for place in range(6)]
    with pytest.raises(ValueError, match="aliased"):
        model.wald_test({"x0": 1, "x2": -1})


def test_a_formula_has_errors_unless_they_would_mislead():
    assert jlr.fit_formula("y ~ dose", FRAME).posterior.kind == "laplace"
    assert jlr.fit_formula("y ~ dose", FRAME, clusters=np.arange(400) // 4).posterior.kind == "cluster"
    for keywords in ({"l1": 1.0}, {"covariance": None}):
        with pytest.raises(ValueError, match="fitted without one"):
            jlr.fit_formula("y ~ dose", FRAME, **keywords).table()


def risen_at(end, place, design, y, weight=1.0, offset=0.0, firth=False):
    """The deviance that holding one parameter at `end` costs, by SciPy."""

    def deviance(theta):
        z = design @ theta + offset
        log_det = np.linalg.slogdet(design.T * (weight * expit(z) * expit(-z)) @ design)[1] if firth else 0
        return 2 * np.sum(weight * (np.logaddexp(0, z) - y * z)) - log_det

    held = minimize(lambda rest: deviance(np.insert(rest, place, end)), np.zeros(design.shape[1] - 1), tol=1e-7)
    return held.fun - minimize(deviance, np.zeros(design.shape[1]), tol=1e-7).fun


@pytest.mark.parametrize("firth", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_each_end_of_a_profile_costs_the_quantile(firth, intercept):
    rows, y, beside = X[:30, :2] + 3, Y[:30], {"sample_weight": 1 + np.arange(30) % 2, "offset": X[:30, 3]}
    model = jlr.fit(rows, y, firth=firth, fit_intercept=intercept, **beside)
    low, high = map(flat, model.profile_interval(rows, y, 0.9, **beside))
    design = np.c_[rows, np.ones(30)][:, : 2 + intercept]
    for place in range(2 + intercept):
        assert low[place] < flat(model)[place] < high[place]
        costs = [risen_at(end[place], place, design, y, *beside.values(), firth) for end in (low, high)]
        assert_allclose(costs, chi2.ppf(0.9, 1), rtol=1e-4)
    with pytest.raises(ValueError, match="not the rows of the fit"):
        model.profile_interval(rows[::-1], y, **beside)


def test_without_an_optimum_an_end_is_infinite():
    x, y = two_by_two((10, 40), (12, 12))
    with pytest.warns(jlr.FitWarning, match="separated"):
        model = jlr.fit(1e3 * x, y)
    low, high = model.profile_interval(1e3 * x, y)
    assert high.coef == np.inf and np.isfinite([low.intercept, high.intercept]).all()
    assert risen_at(1e3 * low.coef[0], 0, np.c_[x, np.ones(52)], y) == pytest.approx(chi2.ppf(0.95, 1), rel=1e-3)


def test_profiles_of_counts_and_what_is_refused():
    counts = FRAME.groupby("site", as_index=False).y.agg(["sum", "size"])
    model = jlr.fit_formula("sum ~ site", counts, trials="size")
    expected = jlr.fit_formula("y ~ site", FRAME).profile_interval(FRAME)
    assert_allclose(list(map(flat, model.profile_interval(counts))), list(map(flat, expected)), atol=1e-5)
    for rows, l2 in [((X, Y), 1.0), (logistic(classes=3), 0.0)]:
        with pytest.raises(ValueError, match="two classes, and maximum likelihood"):
            jlr.fit(*rows, l2).profile_interval(*rows)


def test_firths_profile_leaves_a_local_optimum_and_bears_large_means_and_twin_columns():
    rows = np.random.default_rng(0).normal(size=(60, 2))
    low, _ = jlr.fit(rows, rows[:, 0] > 0, firth=True).profile_interval(rows, rows[:, 0] > 0)
    assert low.intercept == pytest.approx(-5.683, abs=0.002)  # by Nelder and Mead's method, from many starts
    expected = jlr.fit(rows, Y[:60], firth=True).profile_interval(rows, Y[:60])
    dated = np.c_[rows + 2015, rows[:, 0]]
    with pytest.warns(jlr.FitWarning, match="collinear"):
        model = jlr.fit(dated, Y[:60], firth=True, covariance="laplace")
    for found, own in zip(model.profile_interval(dated, Y[:60]), expected, strict=True):
        assert_allclose(found.coef, [*own.coef, np.nan], atol=1e-4)


@pytest.mark.filterwarnings("ignore:The classes are separated", "ignore:There are no standard")
def test_under_complete_separation_every_end_is_found_whatever_the_units():
    rows = X[:25, :2]
    y, dated = (rows @ [1, 0.1] > 0) * 1, rows * [1, 3] + [0, 2015]
    (low, high), (low_dated, _) = (jlr.fit(each, y).profile_interval(each, y) for each in (rows, dated))
    assert high.coef[0] == np.inf and not np.isnan([flat(low), flat(high)]).any()
    assert_allclose(low_dated.coef * [1, 3], low.coef, rtol=1e-3)
    held = minimize(lambda b: 2 * np.logaddexp(0, (1 - 2 * y) * (rows @ [low.coef[0], b[0]] + b[1])).sum(), [0, 0])
    assert held.fun == pytest.approx(chi2.ppf(0.95, 1), rel=1e-3)
