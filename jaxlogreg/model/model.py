"""A fitted model."""

import functools
import html
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.inference.posterior import Posterior, mean_probabilities
from jaxlogreg.inputs.dataset import check_indexes, read_labels, read_offset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.inputs.given import read_params
from jaxlogreg.matrix.host import HostMatrix, slices
from jaxlogreg.model.on_device import log_odds_on_device
from jaxlogreg.objective.likelihoods import likeliest_of, log_probabilities_of, probabilities_of
from jaxlogreg.objective.params import Params
from jaxlogreg.scores.registry import SCORES
from jaxlogreg.solvers.status import Status
from jaxlogreg.warning import warn

NOT_ASKED = "it was fitted without one; pass covariance='laplace' or 'sandwich' to fit"


@dataclass(frozen=True)
class Statistics:
    """What a summary reports beside the coefficients."""

    estimate: str  # in words
    rows: int
    weight: float  # of those rows
    intercept: bool  # whether one was fitted
    n_parameters: int  # free, and under L1 nonzero
    deviance: float | None  # -2 ln likelihood
    null_deviance: float | None  # of the intercept alone
    device: str  # its kind
    notes: tuple[str, ...] = ()  # the warnings of the fit
    offset: bool = False  # whether it had offsets
    history_every: int = 1
    devices: tuple[str, ...] = ()  # each that ran the fit; "cpu" where NumPy did it all
    objective_weight: float | None = None  # of all the rows in the objective, with class weights: 1 for a mean


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `fit` returns. Its arrays are NumPy's, in float64.

    `coef` is (D,), for the log odds of `classes[1]`; for K > 2 classes it is (K, D). Over classes the
    intercept sums to zero, and so does `coef` where there is no L1 penalty.
    """

    coef: np.ndarray
    intercept: Any
    classes: np.ndarray
    status: Status
    steps: int
    objective: float
    history: np.ndarray | None  # the objective at the start, and after each (k-th) step
    statistics: Statistics
    _encoding: Encoding
    _posterior: Posterior | str  # or the reason that there is none
    validation_history: dict[str, np.ndarray] | None = None  # score -> its values, beside `history`
    best_step: int | None = None  # under `patience`, the step whose parameters these are

    @classmethod
    def from_params(cls, params: Params, classes: Any = None, feature_names: Any = None) -> "Model":
        """For parameters from `solve` or from a loop of your own. `classes` are 0, 1, ... by default.

        With `feature_names`, a frame's columns are matched by name.

        >>> Model.from_params(Params([1.0], 0.0), classes=["no", "yes"]).predict([[2.0], [-1.0]]).tolist()
        ['yes', 'no']
        """
        params, labels, encoding = read_params(params, classes, feature_names)
        n_parameters = (len(labels) - 1) * (encoding.n_features + 1)
        statistics = Statistics("given parameters", 0, 0.0, True, n_parameters, None, None, "no device")
        return cls(*params, labels, Status.NOT_FITTED, 0, np.nan, None, statistics, encoding, "it was not fitted")

    @property
    def params(self) -> Params:
        return Params(self.coef, self.intercept)

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    @property
    def feature_names(self) -> list[str]:
        return self._encoding.feature_names

    @property
    def posterior(self) -> Posterior:
        """Raises `ValueError`, with the reason, where there is none or it would mislead."""
        if isinstance(self._posterior, str):
            raise ValueError(f"this model has no posterior or standard errors: {self._posterior}")
        return self._posterior

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log odds: (N,), or (N, K) for K > 2 classes."""
        return self._by_slices(X, offset, lambda _, z: z)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest class. For two, that is `classes[1]` where its probability is over ½."""
        return self.classes[self._by_slices(X, offset, lambda _, z: likeliest_of(z))]

    def predict_proba(self, X: Any, offset: Any = None, *, posterior: bool = False) -> np.ndarray:
        """(N, K). With `posterior=True` they are averaged over the posterior, and so carry its uncertainty."""
        if posterior:
            return self._by_slices(X, offset, functools.partial(mean_probabilities, self.posterior), needs_rows=True)
        return self._by_slices(X, offset, lambda _, z: probabilities_of(z))

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        return self._by_slices(X, offset, lambda _, z: log_probabilities_of(z))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The accuracy."""
        check_indexes(X=X, y=y, sample_weight=sample_weight)
        logits = self.decision_function(X, offset)
        labels, weight = read_labels(logits[:, None] if logits.ndim == 1 else logits, y, sample_weight)
        weight = np.ones(len(logits)) if weight is None else weight
        right, total = SCORES["accuracy"].function(logits, labels.encode_known(self.classes), weight)
        return float(right / total)

    def table(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars: term, coef, stderr, z, p, low, high, odds_ratio, and for K > 2 classes, class.

        The intercept's row is first. `low` and `high` bound the coefficient, at confidence `level`.
        """
        from jaxlogreg.model.summary import coefficient_table

        return coefficient_table(self, self.posterior, level)

    def summary(self, level: float = 0.95) -> str:
        """The coefficient table and the statistics of the fit, as text."""
        from jaxlogreg.model.summary import summarise

        return summarise(self, level)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `jaxlogreg.load`."""
        from jaxlogreg.model.file import save

        save(self, path)

    def __repr__(self) -> str:
        from jaxlogreg.model.summary import summarise

        return summarise(self, most_rows=30)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _by_slices(
        self, X: Any, offset: Any, of_log_odds: Callable[[HostMatrix, np.ndarray], np.ndarray], needs_rows: bool = False
    ) -> np.ndarray:
        """In float64, whatever X is stored in: an intercept may cancel most of the digits of w·x."""
        check_indexes(X=X, offset=offset)
        if offset is None and self.statistics.offset:
            warn("The model was fitted with an offset, and none is given: pass offset=, or offset=0 to leave it out.")
        matrix = read_features(X, self._encoding)
        offset = read_offset(offset, matrix, len(self.classes))
        if not needs_rows and (z := log_odds_on_device(matrix, self.params)) is not None:
            if not np.isfinite(z).all():
                refuse_non_finite(matrix, self._encoding)
            return of_log_odds(matrix, z if offset is None else z + offset)
        results = []
        for start, rows in slices(matrix):
            with np.errstate(invalid="ignore"):
                z = rows @ self.coef.T + self.intercept
            if not np.isfinite(z).all():
                refuse_non_finite(rows, self._encoding, start)
            results.append(of_log_odds(rows, z if offset is None else z + offset[start : start + len(z)]))
        return np.concatenate(results)


def posterior_if_any(model: Model) -> Posterior | None:
    return None if isinstance(model._posterior, str) else model._posterior
