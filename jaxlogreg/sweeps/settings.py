"""A setting of a sweep. Each setting is fitted to each split of the rows, and one such fit is a *member*."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array
from jaxlogreg.checkpoints.identity import run_key
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.scores.curves import Curves, Label

PENALTY_KEYS = ("l2", "l1", "prior_std", "alpha", "l1_ratio", "strength")  # of a grid
_TIGHT = 1e-6  # a tolerance; where a fit stops within it, its start moves a log loss by about a millionth
_AMPLE_STEPS = 100  # in which most fits converge from any start


class Setting(NamedTuple):
    penalty: Penalty
    options: Request  # the other keywords; its own strengths are not read
    point: dict[str, Any] | None = None  # of the grid
    key: str = ""  # by which any checkpoint knows the setting

    def run_key(self, split: int) -> str:
        """Return the key by which a checkpoint knows the setting's fit to one split."""
        return run_key(self.key, int(split))

    def label(self, split: int) -> Label:
        """Return what a callback is told about the setting's fit to one split."""
        return Label(self.point or {}, int(split))

    @property
    def depends_on_its_start(self) -> bool:
        """Whether an exact fit has a history, or may stop well short of the optimum. Its start then matters."""
        options = self.options
        loose = options.tol is not None and options.tol > _TIGHT
        return bool(options.history or loose or not self.has_ample_steps)

    @property
    def has_ample_steps(self) -> bool:
        """Whether an exact fit has steps enough to reach its tolerance from any start."""
        return self.options.most_steps >= _AMPLE_STEPS

    @property
    def can_use_components(self) -> bool:
        """Whether the rows' principal components can be its preconditioner. A history counts steps as passes."""
        options, penalty = self.options, self.penalty
        is_ours_to_choose = options.solver == "auto" and not (options.firth or options.history)
        return is_ours_to_choose and penalty.is_smooth and bool(np.all(penalty.l2 > 0))

    @property
    def strengths(self) -> tuple[float, float]:
        """The mean over features of l1, or of the penalty that stands in its place, and the mean of l2."""
        return _mean(self.penalty.strength), _mean(self.penalty.l2)


def curves_of_settings(settings: Sequence[Setting], tables: np.ndarray, score_names: Sequence[str]) -> Curves:
    """Return the curves in the histories of (settings, splits) of fits. `score_names` are the held-out scores."""
    if not settings[0].options.history:
        return Curves()
    step_sets = [setting.options.entry_steps for setting in settings]
    return Curves.of_many_fits(tables, step_sets, settings[0].options.columns(score_names))


def walking_order(settings: Sequence[Setting]) -> np.ndarray:
    """Return an order in which neighbours have near optima, so that each is a good start for the next.

    It goes from the strongest l2 to the weakest. Within each l2, it goes down and up the values of l1 in turn.
    """
    l1, l2 = np.array([setting.strengths for setting in settings]).T
    rank = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(rank % 2, l1, -l1), rank))


def _mean(strengths: Array) -> float:
    return float(strengths.mean() if getattr(strengths, "ndim", 0) else strengths)
