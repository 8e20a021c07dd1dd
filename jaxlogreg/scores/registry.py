"""Every score, as a function of (log odds, y, weight). A soft label scores as the rows that it stands for.

An additive score takes them as a block holds them, for all the members at once. Any other takes one member's, as users
hold them: log odds of shape (N,), or (N, K) for K > 2 classes. See `takes_unseen` for a y of -1.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, as_dtype, matmul, xp
from jaxlogreg.interface.text import unknown
from jaxlogreg.members import dot, total
from jaxlogreg.objective.likelihoods import likelihood_of, over_classes
from jaxlogreg.scores.ranking import average_precision, roc_auc, roc_auc_given


class Score(NamedTuple):
    name: str
    function: Callable[[Array, Array, Array], Any]
    additive: bool = False  # it returns (totals, weights), which add up over blocks; the score is their mean ratio
    higher_is_better: bool = True
    two_classes_only: bool = False
    users: bool = False  # so it may not expect rows of no weight, nor bear tracing
    given: Callable[[Array, Array], Callable[[Array], Array]] | None = None  # (y, weight) -> it, of logits alone

    def for_many_fits(self, y: Array, weight: Array) -> "Score":
        """Return the score, having done in NumPy the work that depends only on the labels."""
        of_logits = self.given and self.given(y, weight)
        return self._replace(function=lambda logits, *_: of_logits(logits)) if of_logits else self


def _log_loss(z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    # An unseen class's loss has no bound, and so its rows are left out.
    return _weighed(likelihood_of(z).loss_and_residual(z, y)[0], weight * (y >= 0) if _indexed(z, y) else weight)


def _accuracy(z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    likelihood = likelihood_of(z)
    guess = likelihood.likeliest(z)
    if y.shape[1] > 1:
        return _weighed(over_classes(y * likelihood.indicators(guess)), weight)
    return _weighed(guess == y if y.dtype.kind != "f" or z.shape[1] > 1 else 1 - abs(guess - y), weight)


def _hits(z: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """Return the weight that is guessed rightly to be in each class, that is in it, and that is guessed to be."""
    likelihood = likelihood_of(z)
    shares, guessed = likelihood.indicators(y), likelihood.indicators(likelihood.likeliest(z)) > 0
    return tuple(matmul(weight, part.astype(weight.dtype).mT).mT for part in (shares * guessed, shares, guessed))


def _balanced_accuracy(z: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """This is the mean recall of the classes that are present."""
    return _hits(z, y, weight)[:2]


def _of_the_event(share_of_guesses: float, z: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """Return hits over guesses for precision, over the truth for recall, and over the mean of the two for F1.

    For K > 2 classes it is the mean over those that are present or guessed, as scikit-learn's "macro" is.
    """
    right, present, guessed = (part[:, -z.shape[1] :] for part in _hits(z, y, weight))
    return right, share_of_guesses * guessed + (1 - share_of_guesses) * present, guessed + present


@functools.cache
def _top(count: int) -> Score:
    def accuracy(z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Of classes that tie, the earlier is the likelier."""
        if y.shape[1] > 1:
            ranks = xp.argsort(xp.argsort(-z, axis=1, stable=True), axis=1)
            return _weighed(over_classes(y * (ranks < count)), weight)
        classes = np.arange(z.shape[1])[:, None]
        own = over_classes(xp.where(classes == y, z, 0))
        return _weighed((over_classes((z > own) | ((z == own) & (classes < y))) < count) & (y >= 0), weight)

    return Score(f"top_{count}_accuracy", accuracy if count > 1 else _accuracy, additive=True)


def _brier(z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    squares = likelihood_of(z).error(z, y) ** 2
    by_row = over_classes(squares + y * (1 - y) if y.dtype.kind == "f" else squares)
    return _weighed(by_row + (y < 0) if _indexed(z, y) else by_row, weight)


def _indexed(z: Array, y: Array) -> bool:
    """Return whether y holds indices of K > 2 classes."""
    return bool(z.shape[1] > 1 and y.shape[1] == 1)


def _weighed(by_row: Array, weight: Array) -> tuple[Array, Array]:
    return dot(as_dtype(by_row, weight.dtype), weight), total(weight)


SCORES = {
    score.name: score
    for score in [
        Score("log_loss", _log_loss, additive=True, higher_is_better=False),
        Score("accuracy", _accuracy, additive=True),
        Score("brier", _brier, additive=True, higher_is_better=False),
        Score("roc_auc", roc_auc, two_classes_only=True, given=roc_auc_given),
        Score("balanced_accuracy", _balanced_accuracy, additive=True),
        Score("precision", functools.partial(_of_the_event, 1), additive=True),
        Score("recall", functools.partial(_of_the_event, 0), additive=True),
        Score("f1", functools.partial(_of_the_event, 0.5), additive=True),
        Score("average_precision", average_precision, two_classes_only=True),
    ]
}
OF_GUESSES = ("accuracy", "balanced_accuracy", "precision", "recall", "f1")  # and so of a threshold
OF_THE_FIT = ("objective", "steps_to_goal")  # a sweep may select by these too, and less is better
_RESERVED = (*OF_THE_FIT, "log_evidence", "fold", "status", "steps", "best_step", "seconds")  # a sweep's other columns


def usual_scores(n_classes: int) -> list[str]:
    return ["log_loss", "accuracy", "brier"] + ["roc_auc"] * (n_classes == 2)


def takes_unseen(score: Score, n_classes: int) -> bool:
    """Return whether a score has a meaning on rows of a class that the fit lacked, whose y is -1."""
    of_many = score.name in ("log_loss", "brier") or (score.name.startswith("top_") and not score.users)
    return score.name == "accuracy" or (of_many and n_classes > 2)


def higher_is_better(name: str) -> bool:
    return SCORES[name].higher_is_better if name in SCORES else name not in OF_THE_FIT


def read_scores(usual: list[str], asked: Any, n_classes: int) -> tuple[Score, ...]:
    """Return the `usual` scores, then those `asked` for: a name, a function, or a list of them."""
    found: dict[str, Score] = {}
    for each in [*usual, *as_a_list(asked)]:
        score = _users(each) if callable(each) else _named(each, n_classes)
        if found.setdefault(score.name, score) != score:
            raise ValueError(f"two scores are named {score.name!r}: give each function its own __name__")
    return tuple(found.values())


def as_a_list(asked: Any) -> list[Any]:
    """Return the scores in a name, a function, or a list of them."""
    return list(asked) if np.iterable(asked) and not isinstance(asked, str) else [asked]


def scores_that_suit(asked: Any, n_classes: int, of_all_targets: Iterable[int]) -> list[Any]:
    """Return the scores `asked` for, less those that only some other target has the right number of classes for."""

    def suits(score: Any, count: int) -> bool:
        try:
            return bool(read_scores([], [score], count))
        except ValueError:
            return False

    counts = set(of_all_targets)
    return [each for each in as_a_list(asked) if suits(each, n_classes) or not any(suits(each, n) for n in counts)]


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
        others = "A sweep may also select by objective, steps_to_goal or log_evidence."
        raise ValueError(f"{unknown('score', name, [*SCORES, 'top_5_accuracy'])} {others}")
    if SCORES[name].two_classes_only and n_classes > 2:
        raise ValueError(f"{name} is for two classes, and there are {n_classes}")
    return SCORES[name]
