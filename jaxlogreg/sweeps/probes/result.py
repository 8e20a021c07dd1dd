"""The result of `sweep_many`."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogreg.inputs.arrival import complete_rows
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.interface.text import about, aligned, printable
from jaxlogreg.interface.types import Score
from jaxlogreg.model.file import write_record
from jaxlogreg.model.model import Model
from jaxlogreg.runtime.timing import Timing
from jaxlogreg.scores.registry import as_a_list, scores_that_suit
from jaxlogreg.sweeps.axes import as_columns
from jaxlogreg.sweeps.probes.file import sweeps_as_record
from jaxlogreg.sweeps.probes.named import Named
from jaxlogreg.sweeps.result import SweepResult, as_column

_MOST_TARGETS_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Sweeps:
    """A sweep for each of L sets of features and each of T targets. `found[features, target]` is one `SweepResult`."""

    features: list[Hashable]  # their names, or their positions if they were given none
    targets: list[Hashable]
    _outcomes: list[list[SweepResult | str]]  # a sweep, or the reason that the pair could not be fitted
    _have_names: tuple[bool, bool]  # whether the features, and the targets, were given with names
    _drops_missing: bool
    timing: Timing | None = None  # of the whole study; a file does not keep it

    def __getitem__(self, pair: tuple[Any, Any]) -> SweepResult:
        """Return one pair's sweep, by the names of its features and its target, or by their positions."""
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise KeyError(f"give the features and the target, as in found[0, 0], and not {pair!r}")
        row, column = _position(pair[0], self.features, "features"), _position(pair[1], self.targets, "targets")
        if isinstance(outcome := self._outcomes[row][column], str):
            raise ValueError(f"the target {self.targets[column]!r} could not be fitted: {outcome}")
        return outcome

    @property
    def select(self) -> str:
        """The name of the score that has chosen each pair's best setting."""
        return next(each.select for row in self._outcomes for each in row if not isinstance(each, str))

    @functools.cached_property
    def best_scores(self) -> dict[str, np.ndarray]:
        """Each score, (L, T), at each pair's own best setting: its mean over the folds and any seeds.

        It is NaN for a pair that has no best setting, or that lacks the score. These rows chose the setting, and so
        flatter it: `evaluate` gives the scores to report.
        """

        def at_the_best(result: SweepResult, *_: int) -> dict[str, float]:
            scores = result.scores | {result.select: result._criteria[result.select]}
            return {name: result._at_the_best(values) for name, values in scores.items()}

        return self._by_pair(at_the_best)

    def evaluate(
        self, X: Any, Y: Any, scores: Score | Iterable[Score] = (), sample_weight: Any = None, *, offset: Any = None
    ) -> dict[str, np.ndarray]:
        """Return the scores of each pair's best model on further rows, (L, T), as `Model.evaluate` gives them.

        X and Y have the forms that `sweep_many` takes. Rows with gaps are left out if the study's were.
        """
        features = Named.of_features(X).in_the_order_of(self.features, self._have_names[0], "sets of features")
        targets = Named.of_targets(Y).in_the_order_of(self.targets, self._have_names[1], "targets")
        layer_at = functools.lru_cache(1)(features.at)  # it may be read from a file
        asked = as_a_list(scores)
        class_counts = {len(each.classes) for row in self._outcomes for each in row if not isinstance(each, str)}
        keywords: dict[str, Any] = {"offset": offset, "missing": "drop" if self._drops_missing else "error"}

        def of_pair(result: SweepResult, row: int, column: int) -> dict[str, float]:
            y, own = targets.at(column), scores_that_suit(asked, len(result.classes), class_counts)
            with about(f"the features {self.features[row]!r} and the target {self.targets[column]!r}"):
                if result.best_index is None or (self._drops_missing and not complete_rows(y=y).any()):
                    return {}
                return _best_model(result).evaluate(layer_at(row), y, own, sample_weight, **keywords)

        return self._by_pair(of_pair)

    def table(self) -> dict[str, np.ndarray]:
        """Return columns with a row for each pair: "features", "target", its best setting, scores and status."""
        outcomes = [outcome for row in self._outcomes for outcome in row]
        settings = as_columns([{} if isinstance(each, str) else each.best_setting or {} for each in outcomes])
        return {
            "features": _as_array(self.features).repeat(len(self.targets)),
            "target": np.tile(_as_array(self.targets), len(self.features)),
            **{name: as_column(values) for name, values in settings.items() if name != "seed"},
            **{name: values.ravel() for name, values in self.best_scores.items()},
            "status": np.array(
                ["NOT_FITTED" if isinstance(each, str) else each._status_of_the_best for each in outcomes]
            ),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole study to one safetensors file, atomically, for `jaxlogreg.load`."""
        write_record(path, "study", *sweeps_as_record(self))

    def __repr__(self) -> str:
        select = self.select
        columns = {"": [printable(name) for name in self.features]}
        for target, values in list(zip(self.targets, self.best_scores[select].T, strict=True))[:_MOST_TARGETS_SHOWN]:
            columns[f" {printable(target)}"] = [f"{value:.4f}" for value in values]
        n_hidden = len(self.targets) - _MOST_TARGETS_SHOWN
        heading = f"{len(self.features):,} sets of features x {len(self.targets):,} targets; the best {select} of each"
        more = [f"... and {n_hidden:,} more targets: see table()"] if n_hidden > 0 else []
        return "\n".join([printable(heading), *aligned(columns), *more])

    def _by_pair(self, scores_of: Callable[[SweepResult, int, int], Mapping[str, float]]) -> dict[str, np.ndarray]:
        """Return the scores of each fitted pair as (L, T) arrays, with NaN where a pair has none."""
        arrays: dict[str, np.ndarray] = {}
        shape = len(self.features), len(self.targets)
        for row, column in np.ndindex(shape):
            if not isinstance(outcome := self._outcomes[row][column], str):
                for name, value in scores_of(outcome, row, column).items():
                    arrays.setdefault(name, np.full(shape, np.nan))[row, column] = value
        return arrays


def _position(key: Any, names: list[Hashable], what: str) -> int:
    """Return the position of a name. A whole number is a position, unless some names are whole numbers too."""
    if key in names:
        return names.index(key)
    names_are_positions = names == list(range(len(names)))
    could_be_a_name = any(isinstance(name, Integral) for name in names) and not names_are_positions
    if isinstance(key, Integral) and not could_be_a_name and -len(names) <= int(key) < len(names):
        return int(key)
    raise KeyError(f"{key!r} is not among the {what}, which are {some_of(names)}")


def _best_model(result: SweepResult) -> Model:
    """Return the best setting's fit to all the rows. Without folds that is one of the sweep's own fits."""
    if result.best is not None:
        return result.best
    if result._has_folds:
        raise ValueError("there is no fit to all the rows to evaluate: with cv, leave out refit=False")
    assert result.best_index is not None
    return result.model(result.best_index)


def _as_array(names: list[Hashable]) -> np.ndarray:
    are_alike = len(set(map(type, names))) == 1 and isinstance(names[0], str | int | float)
    return np.array(names) if are_alike else np.fromiter(names, object)
