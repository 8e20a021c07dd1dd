"""Every score, as a function of (logits, y, weight). Logits are (N,), or (N, K) for K > 2 classes.

A proportion or a soft label scores as the rows that it stands for.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, matmul, xp
from jaxlogreg.objective.likelihoods import likeliest_of, likelihood_of
from jaxlogreg.scores.ranking import average_precision, roc_auc, roc_auc_given
from jaxlogreg.text import unknown


class Score(NamedTuple):
    name: str
    function: Callable[[Array, Array, Array], Any]
    additive: bool = False  # it returns (totals, weights), which add up over blocks; the score is their mean ratio
    higher_is_better: bool = True
    two_classes_only: bool = False
    users: bool = False  # so it may not expect rows of no weight, nor bear tracing
    given: Callable[[Array, Array], Callable[[Array], Array]] | None = None  # (y, weight) -> it, of logits alone

    def for_many_fits(self, y: Array, weight: Array) -> "Score":
        """Having done, in NumPy, the work that depends only on the labels."""
        of_logits = self.given and self.given(y, weight)
        return self._replace(function=lambda logits, *_: of_logits(logits)) if of_logits else self


def _log_loss(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    return _weighed(likelihood_of(logits).loss(logits.T, y), weight)


def _accuracy(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    guess = likeliest_of(logits)
    if y.ndim == 2:
        return _weighed((y * (guess[:, None] == np.arange(y.shape[1]))).sum(1), weight)
    return _weighed(1 - abs(guess - y) if logits.ndim == 1 else guess == y, weight)


def _balanced_accuracy(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """The mean recall of the classes that are present."""
    shares = likelihood_of(logits).indicators(y).astype(weight.dtype)
    guessed = likeliest_of(logits) == np.arange(len(shares))[:, None]
    return matmul(shares * guessed, weight), matmul(shares, weight)


@functools.cache
def _top(count: int) -> Score:
    def accuracy(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Of classes that tie, the earlier is the likelier."""
        if y.ndim == 2:
            ranks = xp.argsort(xp.argsort(-logits, stable=True))
            return _weighed((y * (ranks < count)).sum(1), weight)
        z, classes = logits.T, np.arange(logits.shape[1])[:, None]
        own = xp.where(classes == y, z, 0).sum(0)
        return _weighed(((z > own) | ((z == own) & (classes < y))).sum(0) < count, weight)

    return Score(f"top_{count}_accuracy", accuracy if count > 1 else _accuracy, additive=True)


def _brier(logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    squares = likelihood_of(logits).error(logits.T, y) ** 2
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
        Score("roc_auc", roc_auc, two_classes_only=True, given=roc_auc_given),
        Score("balanced_accuracy", _balanced_accuracy, additive=True),
        Score("average_precision", average_precision, two_classes_only=True),
    ]
}
_RESERVED = ("log_evidence", "fold", "status", "steps", "best_step", "objective")  # the other columns of a sweep


def higher_is_better(name: str) -> bool:
    return name not in SCORES or SCORES[name].higher_is_better


def read_scores(usual: list[str], asked: Any, n_classes: int) -> tuple[Score, ...]:
    """The `usual` ones, then those `asked` for: a name, a function, or a list of them."""
    found: dict[str, Score] = {}
    for each in [*usual, *(asked if np.iterable(asked) and not isinstance(asked, str) else [asked])]:
        score = _users(each) if callable(each) else _named(each, n_classes)
        if found.setdefault(score.name, score) != score:
            raise ValueError(f"two scores are named {score.name!r}: give each function its own __name__")
    return tuple(found.values())


def name_of(score: Any) -> str:
    """A `functools.partial` goes by its function's."""
    named = score if hasattr(score, "__name__") else getattr(score, "func", type(score))
    return score if isinstance(score, str) else str(named.__name__)


def _users(function: Callable[[Array, Array, Array], Any]) -> Score:
    if (name := name_of(function)) in [*SCORES, *_RESERVED]:
        raise ValueError(f"the name {name!r} is taken, so a score of your own needs another __name__")
    try:
        inspect.signature(function).bind("logits", "y", "weight")
    except TypeError as error:
        raise ValueError(
            f"the score {name!r} must take (logits, y, weight): wrap it in a function that does"
        ) from error
    return Score(name, function, users=True)


def _named(name: Any, n_classes: int) -> Score:
    if isinstance(name, str) and (top := re.fullmatch(r"top_([1-9][0-9]{0,8})_accuracy", name)):
        if int(top[1]) >= n_classes:
            raise ValueError(f"{name} is always 1, since there are only {n_classes} classes")
        return _top(int(top[1]))
    if not isinstance(name, str) or name not in SCORES:
        raise ValueError(unknown("score", name, [*SCORES, "top_5_accuracy"]) + " A sweep may select by log_evidence.")
    if SCORES[name].two_classes_only and n_classes > 2:
        raise ValueError(f"{name} is for two classes, and there are {n_classes}")
    return SCORES[name]
