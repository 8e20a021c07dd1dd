"""Time to the same accuracy, beside scikit-learn, glum and statsmodels, in one run."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sklearn.linear_model
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import best_time, chosen_sections, clocked, print_table, time_to_accuracy
from benchmarks.workloads import objective

L1_SOLVER = "newton-cd-gram" if tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10) else "saga"


class Contest(NamedTuple):
    """Each contender is a function of its tolerance, and `gap` judges what it returns."""

    ours: Callable[[Any], Any]
    peers: dict[str, Callable[[Any], Any]]
    gap: Callable[[Any], float]


def scikit(X: Any, y: Any, tol: float, **settings: Any) -> tuple[Any, Any]:
    fitted = LogisticRegression(tol=tol, max_iter=1000, **{"solver": "newton-cholesky"} | settings).fit(X, y)
    return fitted.coef_, fitted.intercept_


def judge(X: Any, y: Any, l2: float = 1.0, l1: float = 0.0) -> Callable[[Any], float]:
    """Against a peer's tight fit in float64."""
    solver = L1_SOLVER if l1 else "newton-cholesky" if X.shape[1] < 300 and y.max() == 1 else "newton-cg"
    exact = scikit(
        X.astype(float), y, 1e-9, solver=solver, C=1 / (l1 + l2) if l1 + l2 else np.inf, l1_ratio=float(l1 > 0)
    )
    least = objective(X, y, *exact, l2, l1)
    return lambda found: objective(X, y, *found, l2, l1) / least - 1


def worst_of(judges: dict[int, Callable[[Any], float]]) -> Callable[[Any], float]:
    return lambda fits: max(gap(fits[index]) for index, gap in judges.items())


def one_fit(given: Any, X: Any, y: Any, peers: list[str]) -> Contest:
    def peer(name: str, tol: float) -> tuple[Any, Any]:
        if name != "glum":
            return scikit(
                X.astype(float) if name.endswith(" float64") else X, y, tol, solver=name.removesuffix(" float64")
            )
        import glum

        fitted = glum.GeneralizedLinearRegressor(
            family="binomial", alpha=1 / len(y), l1_ratio=0, gradient_tol=tol, drop_first=True
        ).fit(given, y)
        return fitted.coef_, fitted.intercept_

    present = [name for name in peers if name != "glum" or importlib.util.find_spec("glum")]
    contenders = {name: lambda tol, name=name: peer(name, tol) for name in present}
    return Contest(lambda tol: jlr.fit(given, y, l2=1.0, tol=tol).params, contenders, judge(X, y))


def dense(peers: list[str], **data: Any) -> Contest:
    X, y = workloads.dense(**data)
    return one_fit(X, X, y, peers)


def sparse(peers: list[str], **data: Any) -> Contest:
    X, y = workloads.words(**data)
    return one_fit(X, X, y, peers)


def categorical(peers: list[str], **data: Any) -> Contest:
    return one_fit(*workloads.categories(**data), peers)


def sweep(strengths: int, folds: int, **data: Any) -> Contest:
    X, y = workloads.dense(**data)
    grid, fold = np.geomspace(1e4, 1e-2, strengths), np.arange(len(y)) % folds

    def ours(tol: float) -> Any:
        result = jlr.sweep(X, y, {"l2": grid}, cv=fold, refit=False, tol=tol)
        return list(zip(result.coef[:, 0], result.intercept[:, 0], strict=True))

    def peer(tol: float) -> Any:
        settings = {
            "solver": "newton-cholesky",
            "scoring": "neg_log_loss",
            "refit": False,
            "use_legacy_attributes": False,
        }
        search = LogisticRegressionCV(Cs=1 / grid, l1_ratios=(0.0,), cv=PredefinedSplit(fold), tol=tol, **settings).fit(
            X, y
        )
        return [(theta[:-1], theta[-1]) for theta in search.coefs_paths_[0, 0, :, 0]]

    return Contest(
        ours, {"LogisticRegressionCV": peer}, worst_of({i: judge(X[fold > 0], y[fold > 0], grid[i]) for i in (0, -1)})
    )


def lasso(strengths: int, **data: Any) -> Contest:
    X, y = workloads.dense(**data)
    grid = abs(X.T @ (y - y.mean())).max() * np.geomspace(1, 1e-3, strengths)

    def ours(tol: float) -> Any:
        result = jlr.sweep(X, y, {"l1": grid}, refit=False, tol=tol)
        return list(zip(result.coef[:, 0], result.intercept[:, 0], strict=True))

    def peer(tol: float) -> Any:
        model = LogisticRegression(l1_ratio=1, solver=L1_SOLVER, warm_start=True, tol=tol)
        return [(model.set_params(C=1 / l1).fit(X, y).coef_.copy(), model.intercept_.copy()) for l1 in grid]

    return Contest(ours, {L1_SOLVER: peer}, worst_of({i: judge(X, y, 0, grid[i]) for i in (strengths // 3, -1)}))


def targets(count: int, **data: Any) -> Contest:
    X, random = workloads.dense(**data)[0], np.random.default_rng(1)
    Y = np.column_stack([workloads.labels_for(X, 2, random) for _ in range(count)])

    def ours(tol: float) -> Any:
        fits = jlr.fit_many(X, Y, l2=1.0, tol=tol)
        return list(zip(fits.coef, fits.intercept, strict=True))

    return Contest(
        ours,
        {"newton-cholesky": lambda tol: [scikit(X, y, tol) for y in Y.T]},
        worst_of({i: judge(X, Y[:, i]) for i in (0, -1)}),
    )


def bootstrap(count: int, **data: Any) -> Contest:
    """The contenders draw different resamples, so they are judged by their spread, to 10%."""
    X, y = workloads.dense(**data)

    def peer(tol: float) -> Any:
        random, model = (
            np.random.default_rng(0),
            LogisticRegression(solver="newton-cholesky", warm_start=True, tol=min(tol, 1e-4)),
        )
        draws = (np.bincount(random.integers(len(y), size=len(y)), minlength=len(y)) for _ in range(count))
        return np.std([model.fit(X, y, weight).coef_[0].copy() for weight in draws], axis=0)

    spread = peer(1e-8)
    return Contest(
        lambda tol: jlr.bootstrap(X, y, count, l2=1.0, tol=tol).coef.std(0),
        {"newton-cholesky": peer},
        lambda found: float(abs(found / spread - 1).max() > 0.1),
    )


def standard_errors(**data: Any) -> Contest:
    """The coefficients must reach the gap, and the errors agree with statsmodels' to 0.1%."""
    import statsmodels.api as sm

    X, y = workloads.dense(**data)
    design, gap = sm.add_constant(X), judge(X, y, l2=0)

    def ours(tol: float) -> Any:
        table = jlr.fit(X, y, covariance="laplace", tol=tol).table()
        return table["coef"], table["stderr"]

    def peer(tol: float) -> Any:
        fitted = sm.Logit(y, design, check_rank=False).fit(disp=0, tol=tol)
        return fitted.params, fitted.bse

    errors = peer(1e-8)[1]
    return Contest(
        ours,
        {"statsmodels": peer},
        lambda found: gap((found[0][1:], found[0][0])) + float(abs(found[1] / errors - 1).max() > 1e-3),
    )


SCRIPT = """
import json, sys
import pandas as pd
from sklearn.linear_model import LogisticRegression
table = pd.read_csv(sys.argv[1])
model = LogisticRegression(solver="newton-cholesky", tol=float(sys.argv[2])).fit(table.drop(columns="y"), table["y"])
print(json.dumps({"coef": dict(enumerate(model.coef_[0].tolist())), "intercept": model.intercept_[0]}))
"""


def command_line(**data: Any) -> Contest:
    """Whole processes, on a CSV file. Ours runs at its default tolerance, and also computes standard errors."""
    import pandas as pd

    X, y = workloads.dense(**data)
    X, folder = X.round(6), tempfile.TemporaryDirectory()
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(Path(folder.name, "data.csv"), index=False)
    print(f"The file has {Path(folder.name, 'data.csv').stat().st_size / 1e6:.0f} MB")

    def run(*arguments: str) -> Any:
        found = json.loads(
            subprocess.run([sys.executable, *arguments], cwd=folder.name, capture_output=True, check=True).stdout
        )
        return list(found["coef"].values()), found["intercept"]

    return Contest(
        lambda _: run("-m", "jaxlogreg", "fit", "data.csv", "--target", "y", "--l2", "1", "--json"),
        {"pandas, scikit-learn": lambda tol: run("-c", SCRIPT, "data.csv", str(tol))},
        judge(X, y),
    )


KINDS = {
    kind.__name__: kind
    for kind in (dense, sparse, categorical, sweep, lasso, targets, bootstrap, standard_errors, command_line)
}


def race(name: str, kind: str, **settings: Any) -> dict[str, Any]:
    contest = KINDS[kind](**settings)
    peers = {peer: time_to_accuracy(run, 0.1 ** np.arange(2, 9), contest.gap) for peer, run in contest.peers.items()}
    first = clocked(lambda: contest.ours(1e-6))[0]
    ours, fastest = time_to_accuracy(contest.ours, (1e-6, 1e-7, 1e-8), contest.gap), min(peers, key=peers.__getitem__)
    times = {
        "peer s": peers[fastest],
        "ours s": ours,
        "default s": best_time(lambda: contest.ours(None)),
        "first call s": first,
    }
    print(f"{name}: {peers[fastest] / ours:.1f}x", file=sys.stderr)
    return {"race": name, "fastest peer": fastest, **times, "times faster": peers[fastest] / ours}


if __name__ == "__main__":
    print_table(
        "Time to a gap of 1e-6", [race(name, **settings) for name, settings in chosen_sections(__doc__).items()]
    )
