"""Scoring a sweep's members on the rows that were held out from them, and choosing among its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.interface.text import unknown
from jaxlogreg.interface.warning import warn
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.threads import cpu_cores
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import higher_is_better, read_scores
from jaxlogreg.solvers.results import Results
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.axes import describe_value, levels, over_replicates
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.splitting.folds import Folds

RULES = ("best", "one_se")
NEEDS_HELD_OUT = "The training rows always favour the weakest penalty, so none is chosen: pass cv or validation."
_PENALTIES = ("l2", "l1", "prior_std", "alpha", "l1_ratio", "strength", "weight_decay", "label_smoothing")
_ROUNDING = 1e-12  # of a score
_BYTES_TO_RANK = 32  # a log odds, its place in the order, and the weights beside it


def score_members(
    results: Results, shared_data: SharedData, settings: Sequence[Setting], folds: Folds, rows: Data, scores: Scores
) -> dict[str, np.ndarray]:
    """Return name -> (S, F). Under `score_class_weights`, each fold's `rows` carry those that it was fitted with."""
    thetas = results.theta
    used = np.flatnonzero(thetas[..., :-1].any(tuple(range(thetas.ndim - 1)))).astype(np.int32)
    if isinstance(rows, Rows) and rows.placement.on_host and 0 < len(used) < rows.shape[1] / 8:
        rows, thetas = rows.take_columns(used), thetas[..., np.r_[used, -1]]
    thetas = thetas if np.isfinite(thetas).all() else np.nan_to_num(thetas)
    if not all(setting.options.first_order for setting in settings):  # runs are scored as they were trained
        centre = rows.typical_row() * rows.intercept
        rows, thetas = rows.about(centre), shift_origin(thetas, centre)

    def of_fold(scores: Scores, fold: int, factors: np.ndarray | None) -> np.ndarray:
        weighted = replace(rows, variant=None if factors is None else Variant.of(factors=factors))  # type: ignore[type-var]
        return _of_fits(scores, folds.scored_rows(fold, weighted), thetas[:, fold])

    by_fold, log_loss = [], scores.names.index("log_loss")
    loss_alone = Scores(read_scores(["log_loss"], (), shared_data.n_classes))
    for fold, seen in enumerate(np.asarray(~results.lacking.any(0))):
        factors = (
            shared_data.splits.class_factors(fold, shared_data.rows, likelihood_for(shared_data.n_classes))
            if shared_data.request.score_class_weights
            else None
        )
        by_fold.append(of_fold(scores, fold, factors))
        if seen.sum() < 2:
            by_fold[fold][:] = np.nan
        elif not seen.all():  # an unseen class's loss has no bound, and tells only where each fit gave up
            by_fold[fold][:, log_loss] = of_fold(loss_alone, fold, seen * (1.0 if factors is None else factors))[:, 0]
    values = np.where(
        (results.blown_up | (results.status == Status.INVALID_INPUT))[..., None], np.nan, np.stack(by_fold, 1)
    )
    named = dict(zip(scores.names, np.moveaxis(values, -1, 0), strict=True))
    return named | ({"log_evidence": results.log_evidence} if shared_data.evidence else {})


def _of_fits(scores: Scores, rows: Data, thetas: np.ndarray) -> np.ndarray:
    """Return (fits, scores), for as many at a time as there is room to hold the log odds of."""
    together = len(thetas)
    if not scores.additive:
        together = max(1, rows.placement.budget // (_BYTES_TO_RANK * rows.shape[0] * thetas.shape[1]))
        if rows.placement.on_host:
            together = min(len(thetas), together, max(2 * cpu_cores(), costs.LOGITS_RANKED_AT_ONCE // rows.shape[0]))
        else:  # each size compiles
            together = 1 << min((len(thetas) - 1).bit_length(), together.bit_length() - 1)
    groups = np.resize(thetas, (-(-len(thetas) // together), together, *thetas.shape[1:]))
    return np.concatenate([scores.on(rows, group) for group in groups])[: len(thetas), 0]


def needs_held_out(axes: Mapping[str, Any], select: str) -> bool:
    """Return whether the training rows cannot choose among a grid's settings, because it varies a penalty."""
    penalties = (axes[name] for name in _PENALTIES if name in axes and select != "log_evidence")
    return any(isinstance(values, str) or levels(np.fromiter(values, object))[0].any() for values in penalties)


def check_rule(rule: str, n_folds: int, axes: set[str]) -> None:
    if rule not in RULES:
        raise ValueError(unknown("rule", rule, RULES))
    if rule == "one_se" and (n_folds < 2 or not axes & {"l2", "l1", "prior_std", "alpha", "strength"}):
        raise ValueError(
            "rule='one_se' picks the strongest penalty within a standard error over folds: "
            "it needs cv with folds, and a penalty in the grid"
        )


def trusted_losses(losses: np.ndarray, status: np.ndarray) -> np.ndarray | None:
    """Return (S, F) losses, infinite for a setting that cannot be trusted, and NaN in a fold that has no score.

    None if no setting can be trusted. A fold that holds out one class has no ROC curve, and so no score.
    """
    eligible = ~np.isin(status, UNUSABLE).any(1)
    scored = ~np.isnan(losses[eligible]).all(0)
    eligible &= np.isfinite(losses[:, scored]).all(1) & scored.any()
    return np.where(scored, np.where(eligible[:, None], losses, np.inf), np.nan) if eligible.any() else None


def best_setting(
    settings: Sequence[Setting],
    first: np.ndarray,
    status: np.ndarray,
    scores: Mapping[str, np.ndarray],
    select: str,
    weights: Any,
    rule: str,
) -> int | None:
    """Return the index of the best setting's first seed, or None if no setting can be trusted.

    `first` has that index for every setting. A setting is judged by its mean over the seeds, and needs all of them.
    """
    unusable = over_replicates(np.isin(status, UNUSABLE).astype(float), first) > 0
    losses = over_replicates(scores[select], first) * (-1 if higher_is_better(select) else 1)
    strengths = [setting.strengths for setting in settings]
    tied = choose(losses, np.where(unusable, Status.DIVERGED, status), strengths, weights, rule)
    if not tied.size:
        return None
    log_losses = np.nan_to_num(over_replicates(scores["log_loss"], first)[tied]).mean(1)
    tied = tied[_is_least(log_losses)]

    def description(index: int) -> list[tuple[str, str]]:
        point = settings[index].point or {}
        return sorted((name, describe_value(value)) for name, value in point.items() if name != "seed")

    return int(first[min(tied, key=description)])


def choose(
    losses: np.ndarray, status: np.ndarray, strengths: Sequence[Any], weights: Any = 1.0, rule: str = "best"
) -> np.ndarray:
    """Return the indices of the settings that tie as the best, by the mean of their (S, F) losses.

    They have the strongest penalty among those with the least mean, or under "one_se" within a standard error of it.
    As in `cv.glmnet`, each fold counts by the `weights` of its held-out rows. There are none if none can be trusted.
    """
    if (trusted := trusted_losses(losses, status)) is None:
        return np.arange(0)
    scored = ~np.isnan(trusted[0])
    losses, weights = trusted[:, scored], np.broadcast_to(weights, scored.shape)[scored]
    means = np.average(losses, 1, weights)
    near = _is_least(means)
    if rule == "one_se" and losses.shape[1] > 1:
        variances = np.average((losses[near] - means[near, None]) ** 2, 1, weights) / (losses.shape[1] - 1)
        near |= means <= means.min() + np.sqrt(variances.min())
    strongest = max(strengths[index] for index in np.flatnonzero(near).tolist())
    near &= [own == strongest for own in strengths]
    return np.flatnonzero(near)[_is_least(means[near])]


def _is_least(values: np.ndarray) -> np.ndarray:
    """Return whether each value is the least, but for the rounding of a mean."""
    return np.asarray(values <= values.min() + _ROUNDING * abs(values.min()))


def warn_if_on_edge(best: dict[str, Any], points: list[dict[str, Any]]) -> None:
    """Zero is no edge, since nothing lies beyond it. Nor is either of only two values."""
    edges = []
    for name, values in ((name, [point[name] for point in points if name in point]) for name in best):
        ordered = name not in ("seed", "batch_size", "epochs", "max_steps", "l1_ratio") and all(
            isinstance(value, Real) for value in values
        )
        if ordered and len(set(values)) > 2 and best[name] != 0 and best[name] in (min(values), max(values)):
            edges.append(
                f"{name} = {best[name]:g} is its {'smallest' if best[name] == min(values) else 'largest'} value"
            )
    if edges:
        warn(f"The best setting is on the edge of the grid: {', and '.join(edges)}. Extend the grid that way.")
