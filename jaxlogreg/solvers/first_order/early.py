"""Early stopping: keep the point with the least held-out loss, and stop when it has long been the least."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.control import select
from jaxlogreg.solvers.problem import Point
from jaxlogreg.solvers.state import Run, Search
from jaxlogreg.solvers.status import Status


class Best(NamedTuple):
    point: Point
    step: Array
    loss: Array

    @classmethod
    def at(cls, search: Search, loss: Array) -> "Best":
        return cls(search.point, search.steps, loss)

    def after(self, search: Search, loss: Array) -> "Best":
        return select(loss < self.loss, Best.at(search, loss), self)


def back_at(best: Best, run: Run, null_loss: Array) -> Run:
    """The finished run, at its best point. One that was never better than its start, and has doubled, has diverged."""
    search, status = run.search, run.watch.status
    risen = (best.step == 0) & (search.point.value > 2 * xp.maximum(run.watch.first_value, null_loss))
    early = (best.step < search.steps) & ~xp.isinf(search.gap)
    status = xp.where(risen, np.int32(Status.DIVERGED), xp.where(early, np.int32(Status.STOPPED_EARLY), status))
    return run._replace(
        search=search._replace(point=best.point), watch=run.watch._replace(status=status), best_step=best.step
    )
