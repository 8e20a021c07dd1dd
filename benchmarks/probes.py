"""A study of linear probes beside a warm-started loop of scikit-learn: a fresh process's first call, and a repeat.

Each contender fits every layer, target, strength and fold, and scores each fit on its held-out rows. It runs at the
loosest tolerance at which the first and last target of the last layer are within `GAP` of their optima.
"""

import itertools
import os
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from benchmarks import real_data
from benchmarks.harness import GAP, apart, best_time, chosen_sections, clocked, compared, markdown
from benchmarks.workloads import objective

_WIDTH = 768


class Study(NamedTuple):
    H: np.ndarray  # (layers, rows, columns)
    Y: np.ndarray  # (rows, targets)
    strengths: np.ndarray
    splits: list[tuple[Any, Any]]  # the training rows and the held-out rows of each

    @classmethod
    def of(
        cls,
        data: str,
        layers: int,
        rows: int,
        targets: int,
        strengths: list[Any],
        standardise: bool = True,
        folds: int = 0,
    ) -> "Study":
        """The data "network" are the states of an untrained perceptron, on Fashion-MNIST."""
        X, y = real_data.fashion() if data == "network" else real_data.embeddings()
        random, n_rows = np.random.default_rng(0), rows if folds else rows * 4 // 3
        chosen = random.permutation(len(y))[:n_rows]
        states, y = [X[chosen].astype(np.float32)], y[chosen]
        for _ in range(layers * (data == "network")):
            kernel = random.standard_normal((states[-1].shape[1], _WIDTH), np.float32) * (2 / _WIDTH) ** 0.5
            states.append(np.maximum((states[-1] - states[-1].mean(0) / 2) @ kernel, 0))
        H = np.stack(states[-layers:])
        if standardise:
            H = (H - H.mean(1, keepdims=True)) / (H.std(1, keepdims=True) + 1e-6)
        Y = (y[:, None] == np.argsort(-np.bincount(y))[: -(-targets // 2)]).astype(int)
        fold = np.arange(rows) % max(folds, 1)
        splits: list[Any] = [(np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in range(folds)]
        Y = np.c_[Y, random.permutation(Y)][:, :targets]
        return cls(H, Y, np.geomspace(*strengths), splits or [(slice(rows), slice(rows, None))])

    def objectives(self, fits: dict[Any, Any]) -> np.ndarray:
        """Return those of the judged fits, given (layer, target, strength) -> the parameters on the first split."""
        rows, layer = self.splits[0][0], len(self.H) - 1
        judged = itertools.product((0, self.Y.shape[1] - 1), enumerate(self.strengths))
        X, Y = self.H[layer, rows], self.Y[rows]
        return np.array([objective(X, Y[:, target], *fits[layer, target, i], l2) for target, (i, l2) in judged])


def with_jaxlogreg(study: Study, tol: float) -> dict[Any, Any]:
    H, Y, strengths, splits = study
    held_out: dict[str, Any] = {"cv": splits}
    if len(splits) == 1:
        ((train, held),) = splits
        H, Y, held_out = H[:, train], Y[train], {"validation": (H[:, held], Y[held])}
    found = jlr.sweep_many(H, Y, {"l2": strengths}, refit=False, tol=tol, **held_out)
    members = np.ndindex(len(H), Y.shape[1], len(strengths))
    return {(a, b, i): (found[a, b].coef[i, 0], found[a, b].intercept[i, 0]) for a, b, i in members}


def with_scikit_learn(study: Study, tol: float, solver: str = "newton-cg") -> dict[Any, Any]:
    fits: dict[Any, Any] = {}
    for (train, held), (layer, X) in itertools.product(study.splits, enumerate(study.H)):
        X_train, X_held = X[train], X[held]
        for target, y in enumerate(study.Y[train].T):
            model = LogisticRegression(solver=solver, tol=tol, max_iter=5000, warm_start=True)
            for index, l2 in enumerate(study.strengths):
                model.set_params(C=1 / l2).fit(X_train, y).predict_proba(X_held)
                fits.setdefault((layer, target, index), (model.coef_.copy(), model.intercept_.copy()))
    return fits


def least_objectives(settings: dict[str, Any]) -> np.ndarray:
    """Return the optima of the judged fits, by scikit-learn's Newton in float64."""
    warnings.simplefilter("ignore")
    H, Y, strengths, splits = Study.of(**settings)
    judged = Study(H[-1:].astype(float), Y[:, [0, -1]], strengths, splits[:1])
    return judged.objectives(with_scikit_learn(judged, 1e-10, "newton-cholesky"))


def contend(run: Any, settings: dict[str, Any], tol: float, least: np.ndarray) -> tuple[float, float] | None:
    """Return (a first call's seconds, a repeat's), or None if `tol` is too loose."""
    warnings.simplefilter("ignore")
    study = Study.of(**settings)
    first, fits = clocked(lambda: run(study, tol))
    return (first, best_time(lambda: run(study, tol))) if np.max(study.objectives(fits) / least - 1) <= GAP else None


def race(title: str, settings: dict[str, Any]) -> dict[str, Any]:
    least = apart(least_objectives, settings)

    def seconds(run: Any, tolerances: list[float]) -> tuple[float, float]:
        return next(filter(None, (apart(contend, run, settings, tol, least) for tol in tolerances)), (np.inf, np.inf))

    theirs, ours = (
        seconds(with_scikit_learn, [1e-4, 1e-5, 1e-6, 1e-7, 1e-8]),
        seconds(with_jaxlogreg, [1e-6, 1e-7, 1e-8]),
    )
    return {"race": title, **compared(theirs, ours)}


if __name__ == "__main__":
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    races = chosen_sections(__doc__)
    print(markdown("Seconds for a study of probes", [race(title, settings) for title, settings in races.items()]))
