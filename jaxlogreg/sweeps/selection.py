"""Choosing among a sweep's settings."""

from numbers import Real
from typing import Any

import numpy as np

from jaxlogreg.scores.registry import higher_is_better
from jaxlogreg.solvers.status import UNUSABLE
from jaxlogreg.sweeps.path import Setting
from jaxlogreg.text import unknown
from jaxlogreg.warning import warn

RULES = ("best", "one_se")


def check_rule(rule: str, n_folds: int, axes: dict[str, Any]) -> None:
    if rule not in RULES:
        raise ValueError(unknown("rule", rule, RULES))
    if rule == "one_se" and (n_folds < 2 or not axes.keys() & {"l2", "l1", "prior_std", "alpha", "strength"}):
        raise ValueError(
            "rule='one_se' picks the strongest penalty within a standard error over folds: "
            "it needs cv, and a penalty in the grid"
        )


def choose(scores: np.ndarray, status: np.ndarray, settings: list[Setting], select: str, rule: str) -> int | None:
    """The index of the setting to use, from (S, F) scores. None if there is no setting whose fits can be trusted."""
    eligible = ~np.isin(status, UNUSABLE).any(1)
    losses = -scores if higher_is_better(select) else scores
    losses = losses[:, ~np.isnan(losses[eligible]).all(0)]  # a fold that holds out one class has no ROC curve
    eligible &= np.isfinite(losses).all(1) & (losses.size > 0)
    if not eligible.any():
        return None
    losses = np.where(eligible[:, None], losses, np.inf)
    means = losses.mean(1)
    best = int(means.argmin())
    if rule == "best" or losses.shape[1] < 2:
        return best
    near = np.flatnonzero(means <= means[best] + losses[best].std(ddof=1) / np.sqrt(losses.shape[1]))
    return int(max(near, key=lambda index: (*settings[index].strengths, -means[index])))


def warn_if_on_edge(best: dict[str, Any], axes: dict[str, list[Any]]) -> None:
    """Zero is no edge, since nothing lies beyond it. Nor is either of only two values."""
    edges = []
    for name, values in axes.items():
        ordered = name not in ("seed", "batch_size", "l1_ratio") and all(isinstance(value, Real) for value in values)
        if ordered and len(set(values)) > 2 and best[name] != 0 and best[name] in (min(values), max(values)):
            edges.append(
                f"{name} = {best[name]:g} is its {'smallest' if best[name] == min(values) else 'largest'} value"
            )
    if edges:
        warn(f"The best setting is on the edge of the grid: {', and '.join(edges)}. Extend the grid that way.")
