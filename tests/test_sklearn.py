import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxlogreg.sklearn import LogisticRegression, LogisticRegressionCV
from tests.cases import HALVES, logistic

X, Y = logistic()
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize(
    "settings", [{}, {"C": 0.05, "l1_ratio": 0.5, "class_weight": "balanced"}, {"fit_intercept": False}]
)
def test_the_same_answers(settings):
    peer = linear_model.LogisticRegression(**settings, solver="saga", tol=1e-12, max_iter=5000, random_state=0).fit(
        X, Y
    )
    ours = pickle.loads(pickle.dumps(LogisticRegression(**settings).fit(X, Y)))
    assert_allclose(ours.coef_, peer.coef_, atol=1e-6)
    assert_allclose(ours.predict_log_proba(X), peer.predict_log_proba(X), atol=1e-6)


def test_in_a_pipeline_under_a_grid_search():
    searches = [
        GridSearchCV(
            make_pipeline(StandardScaler(), kind(tol=1e-10)),
            {"logisticregression__C": [0.01, 1]},
            cv=3,
            scoring="neg_log_loss",
        ).fit(X, Y)
        for kind in (LogisticRegression, linear_model.LogisticRegression)
    ]
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches), rtol=1e-6)


@pytest.mark.parametrize(("scoring", "refit"), [("neg_log_loss", True), ("f1", False)])
def test_cross_validated(scoring, refit):
    settings = {
        "Cs": [0.003, 0.3, 10.0],
        "l1_ratios": (0.0,),
        "cv": 3,
        "scoring": scoring,
        "refit": refit,
        "use_legacy_attributes": False,
    }
    peer = linear_model.LogisticRegressionCV(**settings, solver="newton-cholesky", tol=1e-12).fit(
        X, np.array(["a", "b"])[Y] == "b"
    )
    ours = LogisticRegressionCV(**settings).fit(X, Y == 1)
    for name in ("scores_", "coefs_paths_", "coef_", "intercept_", "C_"):
        assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-6, err_msg=name)


def test_alpha_with_c_is_refused_and_a_weight_for_an_absent_class_is_not():
    with pytest.raises(ValueError, match="give only one"):
        LogisticRegression(C=1.0, alpha=100.0).fit(X, Y)
    weighted = LogisticRegression(class_weight={0: 1, 1: 3, 2: 9}).fit(X, Y)
    assert_allclose(weighted.coef_, LogisticRegression().fit(X, Y, sample_weight=1 + 2 * Y).coef_)


@pytest.mark.filterwarnings("ignore:.*lack a class")
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_scikit_learn_folds_without_a_class(class_weight):
    ones, zeros = np.flatnonzero(Y), np.flatnonzero(1 - Y)
    folds = [*HALVES, (ones, np.r_[zeros, ones[0]]), (np.r_[zeros, ones[9:]], ones[:9])]
    model = LogisticRegressionCV(Cs=[1e-6, 2.0], cv=folds, scoring="neg_log_loss", class_weight=class_weight)
    assert model.fit(X, Y).C_ == 2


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
