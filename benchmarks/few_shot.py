"""Probes on a few embeddings of each topic, with more columns than rows, beside scikit-learn. All are repeats."""

import functools
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from benchmarks import real_data
from benchmarks.harness import chosen_sections, markdown, time_to_accuracy
from benchmarks.workloads import objective

_TOLERANCES = 0.1 ** np.arange(4, 10)


def draw(topics: int, shots: list[int], draws: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `draws` training sets for each number of `shots`, from the commonest topics."""
    (X, y), random = real_data.embeddings(), np.random.default_rng(0)
    by_topic = [np.flatnonzero(y == topic) for topic in np.argsort(-np.bincount(y))[:topics]]
    return [
        (
            X[np.concatenate([random.choice(rows, count, replace=False) for rows in by_topic])],
            np.repeat(range(topics), count),
        )
        for count in shots * draws
    ]


def race(name: str, l2: float, **description: Any) -> dict[str, Any]:
    problems = draw(**description)

    def ours(tol: float) -> list[Any]:
        return [jlr.fit(X, y, l2=l2, tol=tol).params for X, y in problems]

    def peer(solver: str, tol: float, dtype: Any = np.float32) -> list[Any]:
        estimator = functools.partial(LogisticRegression, C=1 / l2, solver=solver, tol=tol, max_iter=5000)
        fits = (estimator().fit(X.astype(dtype, copy=False), y) for X, y in problems)
        return [(fitted.coef_, fitted.intercept_) for fitted in fits]

    def objectives(fits: list[Any]) -> np.ndarray:
        return np.array([objective(X, y, *params, l2) for (X, y), params in zip(problems, fits, strict=True)])

    def gap(fits: list[Any]) -> float:
        return float(np.max(objectives(fits) / least - 1))

    least = objectives(peer("newton-cg", 1e-10, float))
    theirs = min(time_to_accuracy(functools.partial(peer, each), _TOLERANCES, gap) for each in ("newton-cg", "lbfgs"))
    seconds = time_to_accuracy(ours, _TOLERANCES, gap)
    return {"race": name, "fits": len(problems), "scikit-learn": theirs, "ours": seconds, "speed-up": theirs / seconds}


if __name__ == "__main__":
    races = chosen_sections(__doc__)
    print(markdown("Seconds for all the fits", [race(name, **settings) for name, settings in races.items()]))
