"""Scoring a sweep's members on the rows that were held out from them, and choosing among its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.request import Request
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
from jaxlogreg.sweeps.settings import PENALTY_KEYS, Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.splitting.folds import Folds

RULES = ("best", "one_se")
NEEDS_HELD_OUT = "The training rows always favour the weakest penalty, so none is chosen: pass cv or validation."
_PENALTIES = (*PENALTY_KEYS, "weight_decay", "label_smoothing")
_AXES_WITHOUT_EDGES = ("seed", "batch_size", "epochs", "max_steps", "l1_ratio")
_ROUNDING = 1e-12  # of a score
_BYTES_TO_RANK = 32  # for one logit, its rank, and the weights beside it


def score_members(
    results: Results, shared_data: SharedData, settings: Sequence[Setting], folds: Folds, rows: Data, scores: Scores
) -> dict[str, np.ndarray]:
    """Return each score of each member, (settings, folds). A member that has no meaningful parameters has NaN."""
    rows, thetas = _ready_to_score(rows, results.theta, settings)
    by_fold = []
    for fold, seen_classes in enumerate(np.asarray(~results.lacking.any(0))):
        factors = None
        if shared_data.request.score_class_weights:  # the rows then carry the weights that this fold was fitted with
            factors = shared_data.splits.class_factors(fold, shared_data.rows, likelihood_for(shared_data.n_classes))
        found = _scores_of_fits(scores, folds.scored_rows(fold, _with_class_weights(rows, factors)), thetas[:, fold])
        if seen_classes.sum() < 2:
            found[:] = np.nan
        elif not seen_classes.all():  # an unseen class's loss has no bound, and tells only where each fit gave up
            only_seen = _with_class_weights(rows, seen_classes * (1.0 if factors is None else factors))
            log_loss = Scores(read_scores(["log_loss"], (), shared_data.n_classes))
            of_seen = _scores_of_fits(log_loss, folds.scored_rows(fold, only_seen), thetas[:, fold])
            found[:, scores.names.index("log_loss")] = of_seen[:, 0]
        by_fold.append(found)
    is_meaningless = results.blown_up | (results.status == Status.INVALID_INPUT)
    values = np.where(is_meaningless[..., None], np.nan, np.stack(by_fold, 1))
    named = dict(zip(scores.names, np.moveaxis(values, -1, 0), strict=True))
    return named | ({"log_evidence": results.log_evidence} if shared_data.evidence else {})


def _ready_to_score(rows: Data, thetas: np.ndarray, settings: Sequence[Setting]) -> tuple[Data, np.ndarray]:
    """Return rows and thetas with the same logits: on only the columns in use if those are few, and centred."""
    if isinstance(rows, Rows) and rows.placement.on_host:
        used = np.flatnonzero(thetas[..., :-1].any(tuple(range(thetas.ndim - 1)))).astype(np.int32)
        if 0 < len(used) < rows.shape[1] * costs.SHARE_OF_COLUMNS_WORTH_COPYING:
            rows, thetas = rows.take_columns(used), thetas[..., np.r_[used, -1]]
    if not np.isfinite(thetas).all():
        thetas = np.nan_to_num(thetas)
    if all(setting.options.first_order for setting in settings):  # runs are scored as they were trained
        return rows, thetas
    centre = rows.typical_row() * rows.intercept
    return rows.minus(centre), shift_origin(thetas, centre)


def _with_class_weights(rows: Any, factors: np.ndarray | None) -> Data:
    return replace(rows, variant=None if factors is None else Variant.of(factors=factors))


def _scores_of_fits(scores: Scores, rows: Data, thetas: np.ndarray) -> np.ndarray:
    """Return the scores, (fits, scores). A score that ranks rows takes as many fits at once as there is room for."""
    if scores.additive:
        return scores.on(rows, thetas)[:, 0]
    n_fits, n_rows = len(thetas), rows.shape[0]
    at_once = max(1, rows.budget() // (_BYTES_TO_RANK * n_rows * thetas.shape[1]))
    if rows.placement.on_host:
        at_once = min(n_fits, at_once, max(2 * cpu_cores(), costs.LOGITS_RANKED_AT_ONCE // n_rows))
    else:  # each size compiles, so it is a power of two
        at_once = 1 << min((n_fits - 1).bit_length(), at_once.bit_length() - 1)
    chunks = np.resize(thetas, (-(-n_fits // at_once), at_once, *thetas.shape[1:]))
    return np.concatenate([scores.on(rows, chunk) for chunk in chunks])[:n_fits, 0]


def read_select(select: Any, request: Request, holds_out: bool) -> Any:
    """Return what chooses the best setting. Raise `ValueError` if the sweep cannot choose by that."""
    if select is None:
        return "objective" if request.first_order and not holds_out else "log_loss"
    if not (isinstance(select, str) or callable(select)):
        raise ValueError(f"select must be a name, such as 'log_loss', or a function, but is {select!r}")
    if select == "steps_to_goal" and not request.goal:
        raise ValueError("select='steps_to_goal' needs a goal, such as goal={'log_loss': 0.3}")
    return select


def needs_held_out(axes: Mapping[str, Any], select: str | None) -> bool:
    """Return whether the training rows cannot choose among a grid's settings, because it varies a penalty."""
    penalties = (axes[name] for name in _PENALTIES if name in axes and select != "log_evidence")
    return any(isinstance(values, str) or levels(np.fromiter(values, object))[0].any() for values in penalties)


def check_rule(rule: str, n_folds: int, axes: set[str]) -> None:
    """Raise `ValueError` for an unknown `rule`, or for one that the sweep cannot apply."""
    if rule not in RULES:
        raise ValueError(unknown("rule", rule, RULES))
    if rule == "one_se" and (n_folds < 2 or not axes & (set(PENALTY_KEYS) - {"l1_ratio"})):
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
    weights: np.ndarray,
    rule: str,
) -> int | None:
    """Return the index of the best setting's first seed, or None if no setting can be trusted.

    `first` has that index for every setting. A setting is judged by its mean over the seeds, and needs all of them.
    `weights`, (S, F), is the weight that each fit has held out. It differs between seeds that draw their own folds.
    """
    unusable = over_replicates(np.isin(status, UNUSABLE).astype(float), first) > 0
    mean_weights = over_replicates(weights, first)
    relative_weights = np.divide(weights, mean_weights, out=np.ones_like(weights), where=mean_weights > 0)
    losses = over_replicates(relative_weights * scores[select], first) * (-1 if higher_is_better(select) else 1)
    strengths = [setting.strengths for setting in settings]
    status = np.where(unusable, Status.DIVERGED, status)  # one unusable seed rules out all the seeds of its setting
    tied = choose(losses, status, strengths, mean_weights, rule)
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
    losses, weights = trusted[:, scored], np.broadcast_to(weights, trusted.shape)[:, scored]
    means = np.average(losses, 1, weights)
    near = _is_least(means)
    if rule == "one_se" and losses.shape[1] > 1:
        variances = np.average((losses[near] - means[near, None]) ** 2, 1, weights[near]) / (losses.shape[1] - 1)
        near |= means <= means.min() + np.sqrt(variances.min())
    strongest = max(strengths[index] for index in np.flatnonzero(near).tolist())
    near &= [own == strongest for own in strengths]
    return np.flatnonzero(near)[_is_least(means[near])]


def _is_least(values: np.ndarray) -> np.ndarray:
    """Return whether each value is the least, but for the rounding of a mean."""
    return np.asarray(values <= values.min() + _ROUNDING * abs(values.min()))


def warn_if_on_edge(best: dict[str, Any], points: list[dict[str, Any]]) -> None:
    """Warn if the best point has the smallest or the largest value of an axis, beyond which a better one may lie.

    Zero is no edge, since nothing lies beyond it. Nor is either of only two values.
    """
    edges = []
    for name, chosen in best.items():
        values = [point[name] for point in points if name in point]
        if name in _AXES_WITHOUT_EDGES or not all(isinstance(value, Real) for value in values):
            continue
        if len(set(values)) > 2 and chosen != 0 and chosen in (min(values), max(values)):
            edges.append(f"{name} = {chosen:g} is its {'smallest' if chosen == min(values) else 'largest'} value")
    if edges:
        warn(f"The best setting is on the edge of the grid: {', and '.join(edges)}. Extend the grid that way.")
