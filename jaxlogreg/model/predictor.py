"""What a fitted model holds, and how it predicts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import jax
import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.data.block import Block, rows_first
from jaxlogreg.data.observations import ModelSpec, Observations, row_shards
from jaxlogreg.inference.posterior import Posterior, check_level, mean_probabilities, probability_bounds
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import read_offset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import column_of, read_features, refuse_non_finite, without_gaps
from jaxlogreg.inputs.numbers import to_numbers
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.validation import read_labelled
from jaxlogreg.interface.text import unknown
from jaxlogreg.interface.types import Missing, Unseen
from jaxlogreg.matrix.host import HostMatrix, slices, work_of
from jaxlogreg.objective.likelihoods import likeliest_of, log_probabilities_of, probabilities_of
from jaxlogreg.objective.params import Params, shift_origin, to_theta
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.programs import fetch
from jaxlogreg.runtime.timing import Timing
from jaxlogreg.scores.registry import Score
from jaxlogreg.solvers.planning import finds_collinear_columns
from jaxlogreg.solvers.status import Status

MAXIMUM_LIKELIHOOD = "maximum likelihood"  # the `estimate` of a fit with no penalty of any kind
FIRTH = "Firth's estimate"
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
    devices: tuple[str, ...] = ()  # each that ran the fit; "cpu" where NumPy did it all
    objective_weight: float | None = None  # of all the rows in the objective, with class weights: 1 for a mean
    log_likelihood: float | None = None
    dropped: int = 0  # incomplete rows
    fingerprint: tuple[int, ...] = ()  # of the rows, for `lr_test`
    counts: bool = False  # whether it had `trials`
    deviance_error: float = 0.0  # from float32's rounding, where the deviance could not be summed in float64
    sampling_weights: bool = False  # whether some row weights were not whole numbers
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
    history: np.ndarray | None  # the objective at each of `history_steps`
    statistics: Statistics
    _encoding: Encoding
    _posterior: Posterior | str  # or the reason that there is none
    validation_history: dict[str, np.ndarray] | None = None  # score -> its values, beside `history`
    best_step: int | None = None  # under `patience`, the step whose parameters these are
    timing: Timing | None = None  # of the call that fitted it; a file does not keep it
    history_cost: dict[str, np.ndarray] | None = None  # the "passes" and the "seconds" up to each entry of `history`
    history_steps: np.ndarray | None = None  # the step of each entry
    records: dict[str, np.ndarray] | None = None  # the name of each function in `record` -> its value at each entry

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

    def predict_proba(
        self,
        X: Any,
        offset: Any = None,
        *,
        posterior: bool = False,
        unseen: Unseen = "error",
        missing: Missing = "error",
    ) -> np.ndarray:
        """Return each class's probability, (N, K). X is as it was at the fit, or a dict for one row.

        Args:
            posterior: Average them over the posterior, so that they carry its uncertainty.
            unseen: For a level that the fit never saw: "error", "reference" to take it for that level, or "nan".
            missing: For a gap that the fit has not modelled: "error", or "nan". Only that row's result is NaN.
        """
        if posterior:
            averaged = functools.partial(mean_probabilities, self.posterior)
            return self._by_slices(*self._read(X, offset, unseen, missing), averaged, needs_rows=True)
        return self._by_slices(*self._read(X, offset, unseen, missing), lambda _, z: probabilities_of(z))

    def predict(
        self,
        X: Any,
        offset: Any = None,
        *,
        threshold: float | None = None,
        unseen: Unseen = "error",
        missing: Missing = "error",
    ) -> np.ndarray:
        """Return the likeliest class, or of two, `classes[1]` where its probability is over `threshold`."""
        self._check_threshold(threshold)
        places = self._by_slices(
            *self._read(X, offset, unseen, missing),
            lambda _, z: likeliest_of(z) if threshold is None else probabilities_of(z)[:, 1] > threshold,
        )
        if places.dtype.kind != "f":
            return self.classes[places.astype(int)]
        with_nan = np.append(self.classes.astype(float if self.classes.dtype.kind in "iuf" else object), np.nan)
        return with_nan[np.nan_to_num(places, nan=-1).astype(int)]

    def decision_function(
        self, X: Any, offset: Any = None, *, unseen: Unseen = "error", missing: Missing = "error"
    ) -> np.ndarray:
        """Return the log odds: (N,), or (N, K) for K > 2 classes."""
        return self._by_slices(*self._read(X, offset, unseen, missing))

    def predict_log_proba(
        self, X: Any, offset: Any = None, *, unseen: Unseen = "error", missing: Missing = "error"
    ) -> np.ndarray:
        """Return the logarithms of `predict_proba`, which are right however small the probability."""
        return self._by_slices(*self._read(X, offset, unseen, missing), lambda _, z: log_probabilities_of(z))

    def predict_interval(
        self, X: Any, level: float = 0.95, *, offset: Any = None, unseen: Unseen = "error", missing: Missing = "error"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (low, high) for the event's probability, from the log odds. For K > 2 classes each is (N, K)."""
        check_level(level)
        of_log_odds = functools.partial(probability_bounds, self.posterior, level)
        bounds = self._by_slices(*self._read(X, offset, unseen, missing), of_log_odds, needs_rows=True)
        return bounds[..., 0], bounds[..., 1]

    def _check_threshold(self, threshold: float | None) -> None:
        if threshold is not None and len(self.classes) > 2:
            raise ValueError(f"a threshold is for two classes, and there are {len(self.classes)}")
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise ValueError(f"threshold must be a probability, from 0 to 1, but is {threshold!r}")

    def _read(
        self, X: Any, offset: Any, unseen: str = "error", missing: str = "error"
    ) -> tuple[HostMatrix, np.ndarray | None, np.ndarray]:
        """Return (X, the offsets, flags on the rows that have no prediction)."""
        for name, given, choices in [("unseen", unseen, get_args(Unseen)), ("missing", missing, get_args(Missing))]:
            if given not in choices:
                raise ValueError(unknown(f"value of {name}", given, choices))
        check_indexes(X=X, offset=offset)
        offset = self._offset_of(X, offset)
        matrix, unusable = read_features(X, self._encoding, unseen, missing)
        if np.shape(offset)[:1] == unusable.shape:
            offset, gaps = without_gaps(to_numbers(offset, "offset"), missing)
            unusable = unusable | gaps
        return matrix, read_offset(offset, matrix, len(self.classes)), unusable

    def _labelled(self, X: Any, y: Any, scores: Sequence[Score] = (), **beside: Any) -> Observations:
        """Return rows with their labels, which a formula can supply, for `scores`. `beside` are `fit`'s keywords."""
        beside["offset"] = self._offset_of(X, beside["offset"])
        if (formula := self._encoding.formula) and y is None and beside["trials"] is None:
            beside["trials"] = formula.trials
        request = Request(formula=formula.text if formula else None, **beside)
        return read_labelled(X, y, request, self._encoding, self.classes, scores)[0]

    def _offset_of(self, X: Any, offset: Any) -> Any:
        """Return the offsets that are given, or else those in the column that the fit named."""
        name = self._encoding.offset if offset is None else offset
        if isinstance(name, str) and (column := column_of(X, name)) is not None:
            return column
        if isinstance(name, str):
            raise ValueError(f"X lacks the offset's column {name!r}: add it, pass offset=, or offset=0 to leave it out")
        if offset is None and self.statistics.offset:
            raise ValueError("the model was fitted with an offset: pass offset=, or offset=0 to leave it out")
        return offset

    def _by_slices(
        self,
        matrix: HostMatrix,
        offset: np.ndarray | None,
        unusable: Any = False,
        of_log_odds: Callable[[HostMatrix, np.ndarray], np.ndarray] = lambda _, z: z,
        needs_rows: bool = False,
    ) -> np.ndarray:
        """Work in float64, whatever X is stored in: an intercept may cancel most of the digits of w·x."""
        on_device, results = None if needs_rows else log_odds_on_device(matrix, self.params), []
        for start, rows in slices(matrix) if on_device is None else [(0, matrix)]:
            with np.errstate(invalid="ignore"):
                z = rows @ self.coef.T + self.intercept if on_device is None else on_device
            if not np.isfinite(z).all():
                refuse_non_finite(rows, self._encoding, start)
            results.append(of_log_odds(rows, z if offset is None else z + offset[start : start + len(z)]))
        found = np.concatenate(results)
        return np.where(unusable, np.nan, found.T).T if np.any(unusable) else found


def free_parameters(model: Predictor) -> int | None:
    """Return the number of parameters, less any of collinear columns, or None if the fit could not have found those."""
    statistics, coef = model.statistics, np.atleast_2d(model.coef)
    if statistics.estimate != MAXIMUM_LIKELIHOOD or finds_collinear_columns(len(coef), coef.shape[1] + 1):
        return statistics.n_parameters
    if (posterior := posterior_if_any(model)) is None:
        return None
    return (len(model.classes) - 1) * (coef.shape[1] - int(posterior.aliased.sum()) + statistics.intercept)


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
        return rows_first(fetch(rows.minus(centre).per_row(Block.times, shift_origin(to_theta(params), centre))))
