"""Scoring each member of a sweep on the rows that were held out from it."""

from dataclasses import replace

import numpy as np

from jaxlogreg.data.rows import Rows
from jaxlogreg.data.variant import Variant
from jaxlogreg.objective.likelihoods import cross_entropy
from jaxlogreg.objective.params import shift_origin
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import read_scores
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.folds import Folds
from jaxlogreg.sweeps.path import Results
from jaxlogreg.threads import cpu_cores

_IN_CACHE = 1 << 20  # log odds
_BYTES_TO_RANK = 32  # a log odds, its place in the order, and the weights beside it


def score_members(results: Results, batch: Batch, folds: Folds, rows: Rows, scores: Scores) -> dict[str, np.ndarray]:
    """Return name -> (S, F). Each fold's `rows` are weighted by the class weights that it was fitted with."""
    centre = rows.typical_row() * rows.intercept
    rows, thetas = rows.about(centre), shift_origin(np.nan_to_num(results.theta), centre)
    used = np.flatnonzero(thetas[..., :-1].any(tuple(range(thetas.ndim - 1)))).astype(np.int32)
    if rows.placement.on_host and 0 < len(used) < rows.shape[1] / 8:
        rows, thetas = rows.take_columns(used), thetas[..., np.append(used, -1)]

    def of_fold(scores: Scores, fold: int, factors: np.ndarray | None) -> np.ndarray:
        weighted = replace(rows, variant=None if factors is None else Variant.of(factors=factors))
        return _of_fits(scores, folds.scored_rows(fold, weighted), thetas[:, fold])

    by_fold, log_loss = [], scores.names.index("log_loss")
    loss_alone = Scores(read_scores(["log_loss"], (), batch.n_classes))
    for fold, seen in enumerate(np.asarray(~results.lacking.any(0))):
        factors = batch.variants.class_factors(fold, batch.rows, cross_entropy(batch.n_classes))
        by_fold.append(of_fold(scores, fold, factors))
        if seen.sum() < 2:
            by_fold[fold][:] = np.nan
        elif not seen.all():  # an unseen class's loss has no bound, and tells only where each fit gave up
            by_fold[fold][:, log_loss] = of_fold(loss_alone, fold, seen * (1.0 if factors is None else factors))[:, 0]
    values = np.where(np.isin(results.status, UNUSABLE)[..., None], np.nan, np.stack(by_fold, 1))
    named = dict(zip(scores.names, np.moveaxis(values, -1, 0), strict=True))
    if batch.evidence:
        named["log_evidence"] = np.where(results.status == Status.CONVERGED, results.log_evidence, np.nan)
    return named


def _of_fits(scores: Scores, rows: Rows, thetas: np.ndarray) -> np.ndarray:
    """Return (fits, scores), for as many at a time as there is room to hold the log odds of."""
    together = len(thetas)
    if not scores.additive:
        together = max(1, rows.placement.budget // (_BYTES_TO_RANK * rows.shape[0] * thetas.shape[1]))
        if rows.placement.on_host:
            together = min(len(thetas), together, max(2 * cpu_cores(), _IN_CACHE // rows.shape[0]))
        else:  # each size compiles
            together = 1 << min((len(thetas) - 1).bit_length(), together.bit_length() - 1)
    groups = np.resize(thetas, (-(-len(thetas) // together), together, *thetas.shape[1:]))
    return np.concatenate([scores.on(rows, group) for group in groups])[: len(thetas), 0]
