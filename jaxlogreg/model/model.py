"""A fitted model."""

import functools
import html
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.data.block import rows_last
from jaxlogreg.inference.posterior import Posterior, check_level, mean_probabilities, probability_bounds
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import read_labels, read_offset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.inputs.given import read_params
from jaxlogreg.matrix.host import HostMatrix, slices
from jaxlogreg.model.on_device import log_odds_on_device
from jaxlogreg.objective.likelihoods import likeliest_of, log_probabilities_of, probabilities_of
from jaxlogreg.objective.params import Params
from jaxlogreg.scores.registry import SCORES
from jaxlogreg.solvers.request import Request
from jaxlogreg.solvers.status import Status
from jaxlogreg.warning import warn

MAXIMUM_LIKELIHOOD = "maximum likelihood"  # the `estimate` of a fit with no penalty of any kind
NOT_ASKED = "it was fitted without one; pass covariance='laplace' or 'sandwich' to fit"


@dataclass(frozen=True)
class Statistics:
    """What a summary reports beside the coefficients."""

    estimate: str  # in words
    rows: int
    weight: float  # of those rows
    intercept: bool  # whether one was fitted
    n_parameters: int  # free, and under L1 nonzero
    deviance: float | None  # -2 ln likelihood; under `trials`, less that of the model that fits each row exactly
    null_deviance: float | None  # of the intercept alone
    device: str  # its kind
    notes: tuple[str, ...] = ()  # the warnings of the fit
    offset: bool = False  # whether it had offsets
    history_every: int = 1
    devices: tuple[str, ...] = ()  # each that ran the fit; "cpu" where NumPy did it all
    objective_weight: float | None = None  # of all the rows in the objective, with class weights: 1 for a mean
    log_likelihood: float | None = None
    dropped: int = 0  # incomplete rows
    fingerprint: tuple[int, ...] = ()  # of the rows, for `lr_test`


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
        right, total = SCORES["accuracy"].function(*map(rows_last, (logits, labels.encode_known(self.classes), weight)))
        return float((right / total).item())

    def table(self, level: float = 0.95, *, baseline: Any = None) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars: term, coef, stderr, z, p, low, high, odds_ratio and its own low and high.

        The intercept's row is first, and intervals are at confidence `level`. For K > 2 classes there is also class,
        and with a `baseline` the rows are each other class's contrasts with that one.
        """
        from jaxlogreg.model.summary import coefficient_table

        return coefficient_table(self, self.posterior, level, baseline)

    def summary(self, level: float = 0.95, *, baseline: Any = None) -> str:
        """The coefficient table and the statistics of the fit, as text."""
        from jaxlogreg.model.summary import summarise

        return summarise(self, level, baseline=baseline)

    def marginal_effects(
        self, X: Any, level: float = 0.95, *, sample_weight: Any = None, offset: Any = None
    ) -> dict[str, np.ndarray]:
        """The mean, over the rows of X, of each variable's effect on the probability, with delta-method errors.

        For a number that is a slope, and for a level the change from its reference. The columns are as `table`'s,
        with effect for coef. Under a formula, a variable acts through all the terms that it is in.
        """
        from jaxlogreg.model.effects import marginal_effects

        return marginal_effects(self, X, level, sample_weight, offset)

    def predict_interval(self, X: Any, level: float = 0.95, *, offset: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """(low, high) for the event's probability, from the log odds. For K > 2 classes each is (N, K)."""
        check_level(level)
        bounds = self._by_slices(
            X, offset, functools.partial(probability_bounds, self.posterior, level), needs_rows=True
        )
        return bounds[..., 0], bounds[..., 1]

    def residuals(
        self,
        X: Any,
        y: Any = None,
        kind: str = "deviance",
        *,
        trials: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
    ) -> np.ndarray:
        """ "deviance", "pearson" or "response", for two classes, as R's glm gives them. A formula can supply y."""
        from jaxlogreg.model.residuals import residuals

        return residuals(self, X, y, kind, Request(trials=trials, sample_weight=sample_weight, offset=offset))

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn estimator, or for frames a `Pipeline`, that needs no JAX. Its classes are sorted."""
        from jaxlogreg.model.serving import to_sklearn

        return to_sklearn(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `jaxlogreg.load`."""
        from jaxlogreg.model.file import save

        save(self, path)

    def __repr__(self) -> str:
        from jaxlogreg.model.summary import summarise

        return summarise(self, most_rows=30)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _read(self, X: Any, offset: Any) -> tuple[HostMatrix, np.ndarray | None]:
        check_indexes(X=X, offset=offset)
        if offset is None and self.statistics.offset:
            warn("The model was fitted with an offset, and none is given: pass offset=, or offset=0 to leave it out.")
        matrix = read_features(X, self._encoding)
        return matrix, read_offset(offset, matrix, len(self.classes))

    def _by_slices(
        self, X: Any, offset: Any, of_log_odds: Callable[[HostMatrix, np.ndarray], np.ndarray], needs_rows: bool = False
    ) -> np.ndarray:
        """In float64, whatever X is stored in: an intercept may cancel most of the digits of w·x."""
        matrix, offset = self._read(X, offset)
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
