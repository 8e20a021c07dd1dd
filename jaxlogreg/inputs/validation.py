"""The held-out rows of `validation=`, and what else a history is to record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.inputs.arrival import arrive
from jaxlogreg.inputs.dataset import Dataset, check_not_empty, read_labels, read_offset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.inputs.numbers import is_frame
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.likelihoods import count_outputs
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import Score, read_scores, takes_unseen
from jaxlogreg.training.records import Records


def parts_of(validation: Any) -> tuple[Any, Any, Any, Any]:
    if is_frame(validation):  # for a formula, which has the labels
        return validation, None, None, None
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise ValueError("validation must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset)")
    X, y, weight, offset = (*validation, None, None)[:4]
    return X, y, weight, offset


def read_validation(
    request: Request, dataset: Dataset, scores: Scores | None = None
) -> tuple[Observations | None, np.ndarray | None]:
    """Return (the rows, without class weights; whether each of those given is among them).

    They are to be scored by `scores`, which by default are those of the curves.
    """
    if request.validation is None:
        return None, None
    X, y, weight, offset = parts_of(request.validation)
    beside = {"sample_weight": weight, "offset": offset, "trials": None}
    if y is None:  # the columns that were named are read again
        beside = {
            name: given if isinstance(given := getattr(request, name), str) else own for name, own in beside.items()
        }
    if beside["offset"] is None and dataset.observations.offset is not None:
        raise ValueError("the fit has offsets, so validation needs them too: (X, y, sample_weight or None, offset)")
    weighted = request.score_class_weights and dataset.classes.factors is not None  # an unseen class has no weight
    each = () if weighted else (scores or curve_scores(request, dataset)).each
    try:
        own = replace(request, clusters=None, **beside)
        return read_labelled(X, y, own, dataset.encoding, dataset.classes.labels, each)
    except ValueError as error:
        raise ValueError(f"in validation, {error}") from error


def read_labelled(
    X: Any, y: Any, request: Request, encoding: Encoding, classes: np.ndarray, scores: Sequence[Score]
) -> tuple[Observations, np.ndarray | None]:
    """Return further rows with their labels, read as a fit's were, and whether each of those given is among them.

    They may hold a class that the fit lacked if they are for `scores`, and all of those can count one.
    """
    data = arrive(X, y, request, encoding)
    matrix = read_features(data.X, encoding)[0]
    check_not_empty(matrix, encoding)
    refuse_non_finite(matrix, encoding)
    labels, weight = read_labels(matrix, data.y, data.sample_weight)
    if weight is not None and not weight.any():
        raise ValueError("sample_weight is zero for every row")
    offset = read_offset(data.offset, matrix, len(classes))
    unseen_allowed = bool(scores) and all(takes_unseen(score, len(classes)) for score in scores)
    return Observations(matrix, labels.encode_known(classes, weight, unseen_allowed), weight, offset), data.kept


def curve_scores(request: Request, dataset: Dataset) -> Scores:
    """Return the scores of a history: the usual two, those asked for, and any other that the goal names."""
    asked = read_scores(["log_loss", "accuracy"], request.scores, n_classes := len(dataset.classes.labels))
    known = {"objective", *(score.name for score in asked)}
    return Scores(asked + read_scores([], [name for name in request.goal or () if name not in known], n_classes))


def with_curves(request: Request) -> Request:
    """Return the request with a history, by default of each epoch, if it has held-out rows to draw curves of."""
    if request.validation is not None:
        return replace(request, history=request.history or "epoch")
    if request.scores:
        raise ValueError("scores needs held-out rows: pass validation=(X, y)")
    refuse_held_out_stopping(request, "pass validation=(X, y)")
    return request


def with_records(request: Request, spec: ModelSpec, n_features: int) -> Request:
    """Return the request with the functions of any `record` traced, for the parameters of this fit."""
    if not request.record:
        return request
    theta_shape = count_outputs(spec.n_classes), n_features + 1
    return replace(request, record=Records.of(request.record, theta_shape, spec.placement))


def refuse_held_out_stopping(request: Request, way_out: str) -> None:
    """Raise `ValueError` if the request, which has no held-out rows, would stop by them."""
    if request.patience:
        raise ValueError(f"patience needs held-out rows: {way_out}")
    if scores := [name for name in request.goal or () if name != "objective"]:
        raise ValueError(f"a goal for {scores[0]} needs held-out rows: {way_out}")
