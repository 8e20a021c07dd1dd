"""A fitted model, as users have it: a predictor with its reports and its file."""

import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import logit

from jaxlogreg.data.block import rows_last
from jaxlogreg.data.observations import Observations
from jaxlogreg.inputs.numbers import read_params
from jaxlogreg.interface.types import Score
from jaxlogreg.model.effects import marginal_effects
from jaxlogreg.model.file import as_record, write_record
from jaxlogreg.model.hypotheses import ChiSquared, profile_interval, term_tests, wald_test
from jaxlogreg.model.predictor import Predictor, Statistics
from jaxlogreg.model.residuals import residuals
from jaxlogreg.model.summary import coefficient_table, summarise
from jaxlogreg.objective.params import Params
from jaxlogreg.scores.held_out import Scores
from jaxlogreg.scores.registry import OF_GUESSES, read_scores, usual_scores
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

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        scores: Score | Iterable[Score] = (),
        sample_weight: Any = None,
        *,
        threshold: float | None = None,
        offset: Any = None,
        trials: Any = None,
        missing: Literal["error", "drop"] = "error",
    ) -> dict[str, float]:
        """Return log_loss, accuracy, brier, for two classes roc_auc, and any other `scores`. A formula can supply y.

        `threshold` is that of `predict`, for the scores of guesses: the accuracies, precision, recall and f1.
        """
        self._check_threshold(threshold)
        asked = read_scores(usual_scores(len(self.classes)), scores, len(self.classes))
        rows = self._labelled(X, y, asked, trials=trials, sample_weight=sample_weight, offset=offset, missing=missing)
        return self._scores(Scores(asked), rows, 0.5 if threshold is None else threshold)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy. A row of a class that the fit lacked counts as wrong."""
        asked = read_scores(["accuracy"], (), len(self.classes))
        rows = self._labelled(X, y, asked, trials=None, sample_weight=sample_weight, offset=offset)
        return self._scores(Scores(asked), rows)["accuracy"]

    def _scores(self, scores: Scores, rows: Observations, threshold: float = 0.5) -> dict[str, float]:
        z, *labels = map(rows_last, (self._by_slices(rows.X, rows.offset), rows.y, rows.weights()))
        found = {}
        for score in scores.each:
            cut = logit(threshold) if score.name in OF_GUESSES else 0
            with np.errstate(all="ignore"):
                found[score.name] = Scores((score,)).of_log_odds(z - cut, *labels).item()
        return found

    def table(self, level: float = 0.95, *, baseline: Any = None) -> dict[str, np.ndarray]:
        """Columns for pandas or Polars: term, coef, stderr, z, p, low, high, odds_ratio and its own low and high.

        The intercept's row is first, and intervals are at confidence `level`. For K > 2 classes there is also class,
        and with a `baseline` the rows are each other class's contrasts with that one.
        """
        return coefficient_table(self, self.posterior, level, baseline)

    def summary(self, level: float = 0.95, *, baseline: Any = None) -> str:
        """The coefficient table and the statistics of the fit, as text."""
        return summarise(self, level, baseline=baseline)

    def wald_test(self, hypothesis: str | Mapping[str, float] | Iterable[str | Mapping[str, float]]) -> ChiSquared:
        """Test, with the fit's own covariance, that a term is zero: `.statistic`, `.df` and `.p`.

        A dict such as {"a": 1, "b": -1} is a contrast of features, and a list of either is tested jointly.
        """
        return wald_test(self, hypothesis)

    def term_tests(self) -> dict[str, np.ndarray]:
        """Return the Wald test of each term but the intercept, as the columns term, statistic, df and p.

        A term that cannot be tested, being aliased or wider than the clusters allow, has NaN.
        """
        return term_tests(self)

    def profile_interval(
        self,
        X: Any,
        y: Any = None,
        level: float = 0.95,
        *,
        trials: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
    ) -> tuple[Params, Params]:
        """Return (low, high) from the profile likelihood of the fit's own rows, penalised for Firth's estimate.

        Where the classes are separated an end may be infinite.
        """
        beside = {
            "sample_weight": sample_weight,
            "offset": offset,
            "missing": "drop" if self.statistics.dropped else "error",
        }
        return profile_interval(self, self._labelled(X, y, trials=trials, **beside), level)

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
        """Return residuals as R's glm does: "deviance", "pearson" or "response". A formula can supply y."""
        return residuals(self, self._labelled(X, y, trials=trials, sample_weight=sample_weight, offset=offset), kind)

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
