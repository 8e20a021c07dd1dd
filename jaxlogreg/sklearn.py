"""scikit-learn's `LogisticRegression` and `LogisticRegressionCV`, fitted by jaxlogreg."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxlogreg.fitting.fit import fit
from jaxlogreg.inputs.encoding import Column, Encoding
from jaxlogreg.inputs.request import Request
from jaxlogreg.interface.text import unknown
from jaxlogreg.model.model import Model
from jaxlogreg.objective.likelihoods import likeliest_of, log_probabilities_of, probabilities_of
from jaxlogreg.objective.params import Params, joined
from jaxlogreg.sweeps.conclusion import conclude, fit_study
from jaxlogreg.sweeps.grid import read_grids
from jaxlogreg.sweeps.preparer import Question
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.scoring.selection import choose, trusted_losses
from jaxlogreg.sweeps.study import Study

__all__ = ["LogisticRegression", "LogisticRegressionCV"]

_UNSET = "deprecated"  # scikit-learn's mark for an older parameter that was not given
_SOLVERS = ("auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga")
_OWN_SCORES = {
    "accuracy": ("accuracy", 1),
    "neg_log_loss": ("log_loss", -1),
    "neg_brier_score": ("brier", -1),
    "roc_auc": ("roc_auc", 1),
}


class _Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    coef_: Any

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        z = safe_sparse_dot(validate_data(self, X, accept_sparse="csr", reset=False), self.coef_.T, dense_output=True)
        return (z[:, 0] if z.shape[1] == 1 else z) + self.intercept_

    def predict(self, X: Any) -> np.ndarray:
        places = likeliest_of(self.decision_function(X))
        return self.classes_[places]

    def predict_proba(self, X: Any) -> np.ndarray:
        return probabilities_of(self.decision_function(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return log_probabilities_of(self.decision_function(X))

    def sparsify(self) -> Self:
        """Hold `coef_` as a sparse matrix."""
        check_is_fitted(self)
        self.coef_ = scipy.sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        self.coef_ = self.sparsify().coef_.toarray()
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        """(X, y, the keywords of `fit`). Every solver has the same optimum, so the choice is left to `fit`."""
        if self.solver not in _SOLVERS:
            raise ValueError(unknown("solver", self.solver, _SOLVERS))
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_classification_targets(y)
        keywords = {
            "sample_weight": sample_weight,
            "class_weight": self.class_weight,
            "fit_intercept": self.fit_intercept,
        }
        if sample_weight is not None:
            keywords["sample_weight"] = (
                np.full(len(y), sample_weight) if np.isscalar(sample_weight) else np.asarray(sample_weight)
            )
        # Their tol is on the gradient, and our default is tighter than theirs. Their iteration is several of our steps.
        return X, y, keywords | {"tol": None if self.tol >= 1e-6 else 1e-18, "max_steps": 5 * self.max_iter}

    def _strengths(self, alpha: float, l1_ratio: float | None) -> dict[str, Any]:
        if self.penalty not in (_UNSET, "elasticnet", "l1", "l2", None):
            raise ValueError(unknown("penalty", self.penalty, ["l1", "l2", "elasticnet"]))
        ratio = {"l1": 1.0, "l2": 0.0}.get(self.penalty, l1_ratio or 0.0)
        if not 0 <= ratio <= 1:
            raise ValueError(f"l1_ratio must be from 0 to 1, but is {ratio!r}")
        alpha = 0.0 if self.penalty is None else alpha
        return {"l2": alpha * (1 - ratio), "l1": alpha * ratio}

    def _named(self, model: Model) -> Model:
        """Return the model with the names of a frame's columns, by which it then matches them."""
        names = getattr(self, "feature_names_in_", None)
        return model if names is None else replace(model, _encoding=Encoding.of(list(map(Column, names))))

    def _keep(self, params: Params, classes: np.ndarray, dtype: Any) -> Self:
        self.classes_, self.solver_ = classes, "auto"
        self.coef_, self.intercept_ = (
            np.atleast_2d(params.coef).astype(dtype),
            np.atleast_1d(params.intercept).astype(dtype),
        )
        return self


class LogisticRegression(_Classifier):
    """As scikit-learn's, with either `alpha` or `C` = 1 / alpha. `model_` is the `jaxlogreg.Model`.

    `solver`, `dual`, `intercept_scaling`, `random_state`, `verbose` and `n_jobs` are accepted and change nothing.

    >>> LogisticRegression(C=1e6).fit([[0], [0], [0], [1], [1], [1]], [0, 0, 1, 0, 1, 1]).coef_.round(3)  # ln 4
    array([[1.386]])
    """

    def __init__(
        self,
        penalty: Any = _UNSET,
        *,
        alpha: float = 1.0,
        C: Any = _UNSET,
        l1_ratio: float | None = 0.0,
        dual: Any = _UNSET,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: Any = _UNSET,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.penalty, self.alpha, self.C, self.l1_ratio, self.dual, self.tol = penalty, alpha, C, l1_ratio, dual, tol
        self.fit_intercept, self.intercept_scaling, self.class_weight = fit_intercept, intercept_scaling, class_weight
        self.random_state, self.solver, self.max_iter, self.verbose = random_state, solver, max_iter, verbose
        self.warm_start, self.n_jobs = warm_start, n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, keywords = self._read(X, y, sample_weight)
        if not isinstance(self.C, str) and self.alpha != 1:
            raise ValueError("alpha and C say the same thing (alpha = 1 / C): give only one")
        alpha = self.alpha if isinstance(self.C, str) else _inverse(self.C)
        init = getattr(self, "model_", None) if self.warm_start else None
        if init and (init.coef.shape[-1] != X.shape[1] or init.classes.tolist() != np.unique(y).tolist()):
            init = None
        self.model_: Model = self._named(fit(X, y, init=init, **self._strengths(alpha, self.l1_ratio), **keywords))
        self.n_iter_ = np.array([min(max(self.model_.steps, 1), self.max_iter)], np.int32)
        return self._keep(self.model_.params, self.model_.classes.astype(y.dtype), X.dtype)


class LogisticRegressionCV(_Classifier):
    """As scikit-learn's, with either `alphas` or `Cs`. All the folds and strengths are one `jaxlogreg.sweep`."""

    def __init__(
        self,
        *,
        alphas: Any = 10,
        Cs: Any = _UNSET,
        l1_ratios: Any = (0.0,),
        fit_intercept: bool = True,
        cv: Any = None,
        dual: Any = _UNSET,
        penalty: Any = _UNSET,
        scoring: Any = None,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: Any = _UNSET,
        random_state: Any = None,
        use_legacy_attributes: bool = False,
    ) -> None:
        self.alphas, self.Cs, self.l1_ratios, self.fit_intercept, self.cv = alphas, Cs, l1_ratios, fit_intercept, cv
        self.dual, self.penalty, self.scoring, self.solver, self.tol = dual, penalty, scoring, solver, tol
        self.max_iter, self.class_weight, self.n_jobs, self.verbose = max_iter, class_weight, n_jobs, verbose
        self.refit, self.intercept_scaling, self.random_state = refit, intercept_scaling, random_state
        self.use_legacy_attributes = use_legacy_attributes

    @property
    def _scoring(self) -> Any:
        return "accuracy" if self.scoring in (None, "warn") else self.scoring

    def get_metadata_routing(self) -> Any:
        splitting, scoring = (MethodMapping().add(caller="fit", callee=callee) for callee in ("split", "score"))
        scoring = scoring.add(caller="score", callee="score")
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router = router.add(splitter=self.cv, method_mapping=splitting) if hasattr(self.cv, "split") else router
        return router.add(scorer=get_scorer(self._scoring), method_mapping=scoring)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> Self:
        """`metadata`, such as `groups`, goes to the splitter or the scorer that asks for it."""
        routed = self._routed("fit", metadata)
        if self.use_legacy_attributes is True:
            raise ValueError("use_legacy_attributes=True is not offered: scores_ and coefs_paths_ are arrays")
        X, y, keywords = self._read(X, y, sample_weight)
        self.alphas_, self.l1_ratios_ = (
            self._alphas(),
            np.array((0.0,) if self.l1_ratios is None else self.l1_ratios, float),
        )
        with np.errstate(divide="ignore"):
            self.Cs_ = 1 / self.alphas_
        pairs = np.array([(alpha, ratio) for ratio in self.l1_ratios_ for alpha in self.alphas_])
        grid = [{name: [value] for name, value in self._strengths(*pair).items()} for pair in pairs]
        folds = list(check_cv(self.cv, y, classifier=True).split(X, y, **routed.get("splitter", {}).get("split", {})))
        by_class = compute_sample_weight(keywords["class_weight"], y) if self.class_weight else None
        if self.class_weight == "balanced" and sample_weight is not None:
            by_class = compute_class_weight(
                "balanced", classes=(labels := np.unique(y)), y=y, sample_weight=keywords["sample_weight"]
            )
            by_class = by_class[np.searchsorted(labels, y)]
        given = keywords["sample_weight"]
        weight = given if by_class is None else by_class * (1 if given is None else given)  # from all the rows
        request = Request.of("sweep", keywords | {"sample_weight": weight, "class_weight": None})
        with ExitStack() as stack:
            study = Study.of(X, y, Question(read_grids(grid, {}), request, folds, "log_loss", "best"), stack)
            result = conclude(study, fit_study(study), "best", refit=False)

        classes, for_scorer = result.classes.astype(y.dtype), dict(routed.get("scorer", {}).get("score", {}))
        scores = self._scores(result, X, y, folds, weight, for_scorer)
        shape = len(folds), len(self.l1_ratios_), len(self.alphas_)
        paths = joined(Params(result.coef, result.intercept)).swapaxes(0, 1)
        self.coefs_paths_ = paths.reshape(*shape, -1, paths.shape[-1])[..., : X.shape[1] + self.fit_intercept]
        self.scores_, self.n_iter_ = scores.T.reshape(shape), np.maximum(result.steps, 1).T.reshape(shape)
        if (losses := trusted_losses(-scores, result.status)) is None:
            raise ValueError(
                f"no fold has a score by {self.scoring!r} that can be trusted, so no setting can be chosen: "
                "see that each fold trains on, and holds out, every class"
            )
        strengths = list(map(tuple, pairs))  # which settle a tie
        if self.refit:
            self.alpha_, self.l1_ratio_ = pairs[choose(losses, result.status, strengths)[0]].tolist()
            self.model_: Model = self._named(fit(X, y, **self._strengths(self.alpha_, self.l1_ratio_), **keywords))
            params = self.model_.params
        else:  # the mean of each fold's best
            scored = np.flatnonzero(~np.isnan(losses[0]))
            best = [choose(losses[:, [fold]], result.status, strengths)[0] for fold in scored], scored
            self.alpha_, self.l1_ratio_ = pairs[best[0]].mean(0).tolist()
            params = Params(result.coef[best].mean(0), result.intercept[best].mean(0))
        self.C_ = 1 / self.alpha_ if self.alpha_ else np.inf
        return self._keep(params, classes, X.dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> float:
        """By `scoring`, as scikit-learn's does."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        for_scorer = dict(self._routed("score", metadata).get("scorer", {}).get("score", {}))
        return float(get_scorer(self._scoring)(self, X, y, **weights | for_scorer))

    def _routed(self, method: str, metadata: dict[str, Any]) -> Any:
        if metadata and not get_config()["enable_metadata_routing"]:
            raise ValueError(f"{', '.join(metadata)} needs sklearn.set_config(enable_metadata_routing=True)")
        return process_routing(self, method, **metadata) if metadata else {}

    def _alphas(self) -> np.ndarray:
        if not isinstance(self.Cs, str) and not (isinstance(self.alphas, Integral) and self.alphas == 10):
            raise ValueError("alphas and Cs say the same thing (alphas = 1 / Cs): give only one")
        given = self.alphas if isinstance(self.Cs, str) else self.Cs
        if isinstance(given, Integral):
            return np.logspace(4, -4, int(given))
        return np.array(given if isinstance(self.Cs, str) else list(map(_inverse, given)), float)

    def _scores(
        self, result: SweepResult, X: Any, y: Any, folds: list[Any], weight: Any, metadata: dict[str, Any]
    ) -> np.ndarray:
        """Return (S, F) scores, in which rows count by their `weight`."""
        scoring = self._scoring
        name, sign = _OWN_SCORES.get(scoring, ("", 0))
        if name in result.scores:
            return sign * result.scores[name]
        metadata = metadata | ({} if weight is None else {"sample_weight": weight})
        scorer, scores, n_classes = get_scorer(scoring), np.full(result.status.shape, np.nan), len(np.unique(y))
        in_training, held_out = np.array([[len(np.unique(y[rows])) for rows in fold] for fold in folds]).T
        needed = n_classes if name == "log_loss" else 2  # which has no bound on a class that the fit never saw
        for setting, fold in itertools.product(range(len(scores)), np.flatnonzero(in_training >= needed)):
            params, rows = Params(result.coef[setting, fold], result.intercept[setting, fold]), folds[fold][1]
            member = LogisticRegression()._keep(params, result.classes.astype(y.dtype), X.dtype)
            own = {
                key: np.asarray(part)[rows] if np.shape(part)[:1] == y.shape else part for key, part in metadata.items()
            }
            try:
                scores[setting, fold] = scorer(member, X[rows], y[rows], **own)
            except ValueError:  # as some scorers do, on rows that lack a class
                if held_out[fold] == n_classes:
                    raise
        return scores


def _inverse(C: float) -> float:
    if not C > 0:
        raise ValueError(f"C must be positive, but is {C!r}")
    return 1 / C
