"""Every score, as a function of (logits, y, weight). Logits are (N,), or (N, K) for K > 2 classes.

A proportion or a soft label scores as the rows that it stands for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner
from jaxlogreg.objective.likelihoods import likeliest_of, likelihood_of
from jaxlogreg.scores.ranking import roc_auc


class Score(NamedTuple):
    name: str
    function: Callable[[Array, Array, Array], Any]
    additive: bool = False  # it returns (totals, weights), which add up over blocks; the score is their mean ratio
    higher_is_better: bool = True
    two_classes_only: bool = False


def _log_loss(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    return _weighed(likelihood_of(logits).loss(logits.T, y), weight)


def _accuracy(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    guess = likeliest_of(logits)
    if y.ndim == 2:
        return _weighed((y * (guess[:, None] == np.arange(y.shape[1]))).sum(1), weight)
    return _weighed(1 - abs(guess - y) if logits.ndim == 1 else guess == y, weight)


def _brier(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    squares = likelihood_of(logits).residual(logits.T, y) ** 2
    squares = squares + (y * (1 - y)).T if y.dtype.kind == "f" else squares
    return _weighed(squares if logits.ndim == 1 else squares.sum(0), weight)


def _weighed(by_row: Array, weight: Array) -> tuple[Array, Array]:
    return inner(by_row.astype(weight.dtype), weight), weight.sum()


SCORES = {
    score.name: score
    for score in [
        Score("log_loss", _log_loss, additive=True, higher_is_better=False),
        Score("accuracy", _accuracy, additive=True),
        Score("brier", _brier, additive=True, higher_is_better=False),
        Score("roc_auc", roc_auc, two_classes_only=True),
    ]
}


def higher_is_better(name: str) -> bool:
    return name not in SCORES or SCORES[name].higher_is_better


def usual_scores(n_classes: int) -> tuple[Score, ...]:
    """Those that every sweep reports."""
    return tuple(SCORES[name] for name in ["log_loss", "accuracy", "brier"] + ["roc_auc"] * (n_classes == 2))
