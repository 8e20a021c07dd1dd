"""Each kind of race: the call that a user of each library would make, and how its answer is judged."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import glmnet
import glum
import numpy as np
import pandas as pd
import sklearn
import snapml
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

import jaxlogreg as jlr
from benchmarks.workloads import labels_for, objective

L1_SOLVER = "newton-cd-gram" if tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10) else "saga"
Judge = Callable[[Any], float]


class Contest(NamedTuple):
    """Each contender is a function of its tolerance, and `gap` judges what it returns."""

    ours: Callable[[Any], Any]
    peers: dict[str, Callable[[Any], Any]]
    gap: Judge


def estimator(tol: float, solver: str = "newton-cholesky", **settings: Any) -> Any:
    return LogisticRegression(tol=tol, max_iter=5000, solver=solver, **settings)


def params_of(fitted: Any) -> tuple[Any, Any]:
    return fitted.coef_.copy(), np.copy(fitted.intercept_)


def first_fold(result: jlr.SweepResult) -> list[tuple[Any, Any]]:
    return list(zip(result.coef[:, 0], result.intercept[:, 0], strict=True))


def one_hot(X: Any) -> Any:
    return pd.get_dummies(X, drop_first=True, dtype=float).to_numpy() if isinstance(X, pd.DataFrame) else X


def by_glum(X: Any, y: Any, tol: float, l2: float, **asked: Any) -> Any:
    settings = {"alpha": l2 / len(y), "l1_ratio": 0, "gradient_tol": tol, "drop_first": True, "robust": False}
    return glum.GeneralizedLinearRegressor(family="binomial", **settings).fit(X, y, **asked)


def by_glmnet(X: Any, y: Any, grid: np.ndarray, tol: float) -> list[tuple[Any, Any]]:
    """Its tolerance is on a squared change."""
    settings = {"lambda_path": grid / len(y), "standardize": False, "n_splits": 0, "max_iter": 10**7}
    path = glmnet.LogitNet(tol=tol, **settings).fit(X, y)
    return list(zip(path.coef_path_[0].T, path.intercept_path_[0], strict=True))


def judge(X: Any, y: Any, l2: float = 1.0) -> Judge:
    """Against scikit-learn's tight fit in float64, which starts from ours only to save time."""

    @cache
    def least() -> tuple[Any, float]:
        matrix = one_hot(X).astype(float)
        solver = "newton-cholesky" if matrix.shape[1] < 300 and y.max() == 1 else "newton-cg"
        exact, start = estimator(1e-8, solver, C=1 / l2 if l2 else np.inf, warm_start=True), jlr.fit(matrix, y, l2)
        exact.coef_, exact.intercept_ = np.atleast_2d(start.coef), np.atleast_1d(start.intercept)
        return matrix, objective(matrix, y, *params_of(exact.fit(matrix, y)), l2)

    return lambda found: objective(least()[0], y, *found, l2) / least()[1] - 1


def worst_of(judges: dict[int, Judge]) -> Judge:
    return lambda fits: max(gap(fits[index]) for index, gap in judges.items())


def one_fit(X: Any, y: Any, peers: list[str]) -> Contest:
    def peer(name: str, tol: float) -> tuple[Any, Any]:
        if name == "glum":
            return params_of(by_glum(X, y, tol, l2=1.0))
        if name == "Snap ML":
            return params_of(snapml.LogisticRegression(fit_intercept=True, n_jobs=2, tol=tol, max_iter=200).fit(X, y))
        solver, _, dtype = name.partition(" ")
        return params_of(estimator(tol, solver).fit(one_hot(X).astype(dtype) if dtype else one_hot(X), y))

    contenders = {name: partial(peer, name) for name in peers}
    return Contest(lambda tol: jlr.fit(X, y, l2=1.0, tol=tol).params, contenders, judge(X, y))


def shapes(X: Any, y: Any, count: int) -> Contest:
    """No two fits have one shape, as when a model is built up by steps."""
    order = np.random.default_rng(0).permutation(len(y))
    sizes = np.linspace([len(y) / 5, 1], X.shape, count).round().astype(int)
    parts = [(X[order[:rows], :columns], y[order[:rows]]) for rows, columns in sizes]
    return Contest(
        lambda tol: [jlr.fit(*part, l2=1.0, tol=tol).params for part in parts],
        {"newton-cholesky": lambda tol: [params_of(estimator(tol).fit(*part)) for part in parts]},
        worst_of({index: judge(*part) for index, part in enumerate(parts)}),
    )


def sweep(X: Any, y: Any, strengths: int, folds: int, refit: bool = False) -> Contest:
    grid, fold = np.geomspace(1e4, 1e-2, strengths), np.arange(len(y)) % folds

    def peer(tol: float) -> Any:
        settings = {"solver": "newton-cholesky", "scoring": "neg_log_loss", "use_legacy_attributes": False}
        search = LogisticRegressionCV(
            Cs=1 / grid, l1_ratios=(0.0,), cv=PredefinedSplit(fold), tol=tol, refit=refit, **settings
        )
        return [(theta[:-1], theta[-1]) for theta in search.fit(X, y).coefs_paths_[0, 0, :, 0]]

    return Contest(
        lambda tol: first_fold(jlr.sweep(X, y, {"l2": grid}, cv=fold, refit=refit, tol=tol)),
        {"LogisticRegressionCV": peer},
        worst_of({i: judge(X[fold > 0], y[fold > 0], grid[i]) for i in (0, strengths // 2, -1)}),
    )


def probe(X: Any, y: Any, strengths: int) -> Contest:
    """Many classes, with a fifth of the rows held out to choose the strength."""
    grid, held = np.geomspace(10, 0.03, strengths), np.arange(len(y)) % 5 == 0
    training, validation = (X[~held], y[~held]), (X[held], y[held])

    def peer(tol: float) -> Any:
        model, path = estimator(tol, "newton-cg", warm_start=True), []
        for l2 in grid:
            model.set_params(C=1 / l2).fit(*training).predict_proba(validation[0])
            path.append(params_of(model))
        return path

    return Contest(
        lambda tol: first_fold(jlr.sweep(*training, {"l2": grid}, validation=validation, refit=False, tol=tol)),
        {"newton-cg": peer},
        worst_of({i: judge(*training, grid[i]) for i in (0, -1)}),
    )


def lasso(X: Any, y: Any, strengths: int, decades: int, peers: list[str]) -> Contest:
    """Down from where the first coefficient enters. The judge is glmnet's tight path."""
    grid = abs(X.T @ (y - y.mean())).max() * np.logspace(0, -decades, strengths)
    exact = cache(lambda: by_glmnet(X, y, grid, 1e-13))

    def by_scikit(tol: float) -> Any:
        model = estimator(tol, L1_SOLVER, l1_ratio=1, warm_start=True)
        return [params_of(model.set_params(C=1 / l1).fit(X, y)) for l1 in grid]

    def gap(index: int, found: Any) -> float:
        return objective(X, y, *found, 0, grid[index]) / objective(X, y, *exact()[index], 0, grid[index]) - 1

    contenders = {"glmnet": partial(by_glmnet, X, y, grid), "scikit-learn": by_scikit}
    return Contest(
        lambda tol: first_fold(jlr.sweep(X, y, {"l1": grid}, refit=False, tol=tol)),
        {name: contenders[name] for name in peers},
        worst_of({i: partial(gap, i) for i in (strengths // 5, 3 * strengths // 5, -1)}),
    )


def targets(X: Any, _: Any, count: int) -> Contest:
    random = np.random.default_rng(1)
    Y = np.column_stack([labels_for(X, 2, random) for _ in range(count)])

    def ours(tol: float) -> Any:
        fits = jlr.fit_many(X, Y, l2=1.0, tol=tol)
        return list(zip(fits.coef, fits.intercept, strict=True))

    return Contest(
        ours,
        {"newton-cholesky": lambda tol: [params_of(estimator(tol).fit(X, y)) for y in Y.T]},
        worst_of({i: judge(X, Y[:, i]) for i in (0, -1)}),
    )


def bootstrap(X: Any, y: Any, count: int) -> Contest:
    """The contenders draw different resamples, so they are judged by their spread, to 10%."""

    def peer(tol: float) -> Any:
        random, model = np.random.default_rng(0), estimator(min(tol, 1e-4), warm_start=True)
        draws = (np.bincount(random.integers(len(y), size=len(y)), minlength=len(y)) for _ in range(count))
        return np.std([params_of(model.fit(X, y, weight))[0][0] for weight in draws], axis=0)

    spread = cache(lambda: peer(1e-8))
    return Contest(
        lambda tol: jlr.bootstrap(X, y, count, l2=1.0, tol=tol).coef.std(0),
        {"newton-cholesky": peer},
        lambda found: float(abs(found / spread() - 1).max() > 0.1),
    )


def standard_errors(X: Any, y: Any, peers: list[str]) -> Contest:
    """The coefficients must reach the gap, and the errors agree with statsmodels' to 0.1%. Intercepts come first."""

    def ours(tol: float) -> Any:
        table = jlr.fit(X, y, covariance="laplace", tol=tol).table()
        return table["coef"], table["stderr"]

    def with_statsmodels(tol: float) -> Any:
        fitted = sm.Logit(y, sm.add_constant(one_hot(X)), check_rank=False).fit(disp=0, tol=tol)
        return fitted.params, fitted.bse

    def with_glum(tol: float) -> Any:
        fitted = by_glum(X, y, tol, l2=0, store_covariance_matrix=True)
        return np.r_[fitted.intercept_, fitted.coef_], np.sqrt(fitted.covariance_matrix_.diagonal())

    errors, gap = cache(lambda: with_statsmodels(1e-8)[1]), judge(X, y, l2=0)
    contenders = {"statsmodels": with_statsmodels, "glum": with_glum}
    return Contest(
        ours,
        {name: contenders[name] for name in peers},
        lambda found: gap((found[0][1:], found[0][0])) + float(abs(found[1] / errors() - 1).max() > 1e-3),
    )


SCRIPT = """
import json, sys
import pandas as pd
from sklearn.linear_model import LogisticRegression
table = pd.read_csv(sys.argv[1])
model = LogisticRegression(solver="newton-cholesky", tol=float(sys.argv[2])).fit(table.drop(columns="y"), table["y"])
print(json.dumps({"coef": dict(enumerate(model.coef_[0].tolist())), "intercept": model.intercept_[0]}))
"""


def command_line(X: Any, y: Any) -> Contest:
    """Whole processes, on a CSV file. Ours runs at its default tolerance, and also computes standard errors."""
    X, folder = X.round(6), tempfile.TemporaryDirectory()
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(Path(folder.name, "data.csv"), index=False)
    environment = os.environ | {"XDG_CACHE_HOME": folder.name}  # so the first run finds nothing compiled

    def run(*arguments: str) -> Any:
        printed = subprocess.check_output([sys.executable, *arguments], cwd=folder.name, env=environment)
        found = json.loads(printed)
        return list(found["coef"].values()), found["intercept"]

    return Contest(
        lambda _: run("-m", "jaxlogreg", "fit", "data.csv", "--target", "y", "--l2", "1", "--json"),
        {"pandas, scikit-learn": lambda tol: run("-c", SCRIPT, "data.csv", str(tol))},
        judge(X, y),
    )
