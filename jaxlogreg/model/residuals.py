"""Residuals, for two classes."""

import numpy as np

from jaxlogreg.data.observations import Observations
from jaxlogreg.inputs.counts import entropy
from jaxlogreg.interface.text import unknown
from jaxlogreg.model.predictor import Predictor
from jaxlogreg.objective.likelihoods import Bernoulli

KINDS = ("deviance", "pearson", "response")


def residuals(model: Predictor, rows: Observations, kind: str) -> np.ndarray:
    if kind not in KINDS:
        raise ValueError(unknown("kind", kind, KINDS))
    if len(model.classes) > 2:
        raise ValueError(f"a residual has a sign only for two classes, and there are {len(model.classes)}")
    z, t, weight = model._by_slices(rows.X, rows.offset), rows.y.astype(float), rows.weights()
    loss, error = Bernoulli().loss_and_residual(z, t)
    if kind == "deviance":
        return -np.sign(error) * np.sqrt(2 * weight * np.maximum(loss - entropy(t), 0))
    if kind == "response":
        return -error
    half = np.clip(z / 2, -700, 700)
    return np.sqrt(weight) * (t * np.exp(-half) - (1 - t) * np.exp(half))  # (t - y) / √(y (1 - y)), at any log odds
