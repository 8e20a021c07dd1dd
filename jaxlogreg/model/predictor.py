"""What a fitted model holds, and how it predicts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block, rows_first, rows_last
from jaxlogreg.data.observations import ModelSpec, Observations, row_shards
from jaxlogreg.inference.posterior import Posterior, check_level, mean_probabilities, probability_bounds
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import read_labels, read_offset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import read_features, refuse_non_finite
from jaxlogreg.matrix.host import HostMatrix, slices, work_of
from jaxlogreg.objective.likelihoods import likeliest_of, log_probabilities_of, probabilities_of
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.placement import Placement
from jaxlogreg.programs import fetch
from jaxlogreg.scores.registry import SCORES
from jaxlogreg.solvers.status import Status
from jaxlogreg.timing import Timing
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
    counts: bool = False  # whether it had `trials`
    deviance_error: float = 0.0  # from float32's rounding, where the deviance could not be summed in float64
    held_out_weight: float = 1.0  # of a sweep's fold, by which its scores are averaged


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """The fields of a `Model`, and its predictions."""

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
    timing: Timing | None = (
        None  # `.seconds` and `.compile_seconds` of the call that fitted it; a file does not keep it
    )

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

    def predict_interval(self, X: Any, level: float = 0.95, *, offset: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """(low, high) for the event's probability, from the log odds. For K > 2 classes each is (N, K)."""
        check_level(level)
        bounds = self._by_slices(
            X, offset, functools.partial(probability_bounds, self.posterior, level), needs_rows=True
        )
        return bounds[..., 0], bounds[..., 1]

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


def posterior_if_any(model: Predictor) -> Posterior | None:
    return None if isinstance(model._posterior, str) else model._posterior


def log_odds_on_device(X: Any, params: Params) -> np.ndarray | None:
    """In the device's widest float, about a typical row. None if X is in host memory."""
    if not (isinstance(X, jax.Array) and len(X) and Placement.choose(X, work_of(X)).accelerated):
        return None
    return np.concatenate([_of_part(part, params) for part in [shard.data for shard in row_shards(X)] or [X]])


def _of_part(X: Array, params: Params) -> np.ndarray:
    spec = ModelSpec(Placement.choose(X, work_of(X)).widest(), len(params.coef) if params.coef.ndim == 2 else 2)
    with spec.placement.arithmetic():
        rows = Observations(X, jax.numpy.zeros(len(X), np.int8)).place(spec, padded=False)
        centre = rows.typical_row()
        return rows_first(fetch(rows.about(centre).per_row(Block.times, shift_origin(to_theta(params), centre))))
