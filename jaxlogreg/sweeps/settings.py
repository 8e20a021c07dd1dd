"""What goes into a batch, and what comes out. A member is one setting on one split of the rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.checkpoints.identity import run_key
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.scores.curves import Entry, History

_TIGHT = 1e-6  # a tolerance; where a fit stops within it, its start moves a log loss by about a millionth
_AMPLE_STEPS = 100  # in which most fits converge from any start


class Setting(NamedTuple):
    penalty: Penalty
    options: Request
    point: dict[str, Any] | None = None  # of the grid,
    place: int = 0  # and its place there
    key: str = ""  # by which any checkpoint knows it

    def run_key(self, split: int) -> str:
        return run_key(self.key, int(split))

    @property
    def depends_on_its_start(self) -> bool:
        """Whether an exact fit has a history, or may stop well short of the optimum. Its start then matters."""
        options = self.options
        loose = options.tol is not None and options.tol > _TIGHT
        return bool(options.history or loose or options.most_steps < _AMPLE_STEPS)

    @property
    def strengths(self) -> tuple[float, float]:
        """The means of l1, or of what stands in its place, and of l2."""
        return float(np.mean(self.penalty.strength)), float(np.mean(self.penalty.l2))

    def history(self, names: Sequence[str], split: int) -> History | None:
        """Return an empty history for its member on a split, if the setting keeps one."""
        options = self.options
        callback = options.callback and functools.partial(_call_back, options.callback, self.point or {}, int(split))
        return History(int(options.history), names, options.goal, callback) if options.history else None


def _call_back(callback: Callable[[Entry], Any], point: dict[str, Any], split: int, entry: Entry) -> Any:
    return callback(entry._replace(setting=dict(point), fold=split))


def walking_order(settings: Sequence[Setting]) -> np.ndarray:
    """Return an order from the strongest L1 penalty to the weakest for one L2 penalty, and back again for the next."""
    l1, l2 = np.array([setting.strengths for setting in settings]).T
    rank = np.unique(-l2, return_inverse=True)[1]
    return np.lexsort((np.where(rank % 2, l1, -l1), rank))
