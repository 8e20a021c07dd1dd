"""A fitted model, as users have it: a predictor with its reports and its file."""

import html
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.inputs.numbers import read_params
from jaxlogreg.model.effects import marginal_effects
from jaxlogreg.model.file import as_record, write_record
from jaxlogreg.model.predictor import Predictor, Statistics
from jaxlogreg.model.residuals import residuals
from jaxlogreg.model.summary import coefficient_table, summarise
from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.request import Request
from jaxlogreg.solvers.status import Status


@dataclass(frozen=True, eq=False, repr=False)
class Model(Predictor):
    """What `fit` returns. Its arrays are NumPy's, in float64.

    `coef` is (D,), for the log odds of `classes[1]`; for K > 2 classes it is (K, D). Over classes the
    intercept sums to zero, and so does `coef` where there is no L1 penalty.
    """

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

    def table(self, level: float = 0.95, *, baseline: Any = None) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars: term, coef, stderr, z, p, low, high, odds_ratio and its own low and high.

        The intercept's row is first, and intervals are at confidence `level`. For K > 2 classes there is also class,
        and with a `baseline` the rows are each other class's contrasts with that one.
        """
        return coefficient_table(self, self.posterior, level, baseline)

    def summary(self, level: float = 0.95, *, baseline: Any = None) -> str:
        """The coefficient table and the statistics of the fit, as text."""
        return summarise(self, level, baseline=baseline)

    def marginal_effects(
        self, X: Any, level: float = 0.95, *, sample_weight: Any = None, offset: Any = None
    ) -> dict[str, np.ndarray]:
        """The mean, over the rows of X, of each variable's effect on the probability, with delta-method errors.

        For a number that is a slope, and for a level the change from its reference. The columns are as `table`'s,
        with effect for coef. Under a formula, a variable acts through all the terms that it is in.
        """
        return marginal_effects(self, X, level, sample_weight, offset)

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
        return residuals(self, X, y, kind, Request(trials=trials, sample_weight=sample_weight, offset=offset))

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn estimator, or for frames a `Pipeline`, that needs no JAX. Its classes are sorted."""
        from jaxlogreg.model.serving import to_sklearn

        return to_sklearn(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically, for `jaxlogreg.load`."""
        write_record(path, "model", *as_record(self))

    def __repr__(self) -> str:
        return summarise(self, most_rows=30)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
