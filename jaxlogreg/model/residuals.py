"""Residuals, for two classes."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.inputs.arrival import arrive
from jaxlogreg.inputs.counts import entropy
from jaxlogreg.inputs.dataset import read_labels
from jaxlogreg.model.predictor import Predictor
from jaxlogreg.objective.likelihoods import Bernoulli
from jaxlogreg.solvers.request import Request
from jaxlogreg.text import unknown

KINDS = ("deviance", "pearson", "response")


def residuals(model: Predictor, X: Any, y: Any, kind: str, request: Request) -> np.ndarray:
    if kind not in KINDS:
        raise ValueError(unknown("kind", kind, KINDS))
    if len(model.classes) > 2:
        raise ValueError(f"a residual has a sign only for two classes, and there are {len(model.classes)}")
    formula = model._encoding.formula
    data = arrive(X, y, replace(request, formula=formula.text if formula else None), model._encoding)
    z = model.decision_function(data.X, data.offset)
    labels, given = read_labels(z[:, None], data.y, data.sample_weight)
    t, weight = labels.encode_known(model.classes).astype(float), 1 if given is None else given
    loss, error = Bernoulli().loss_and_residual(z, t)
    if kind == "deviance":
        return -np.sign(error) * np.sqrt(2 * weight * np.maximum(loss - entropy(t), 0))
    if kind == "response":
        return -error
    half = np.clip(z / 2, -700, 700)
    return np.sqrt(weight) * (t * np.exp(-half) - (1 - t) * np.exp(half))  # (t - y) / √(y (1 - y)), at any log odds
