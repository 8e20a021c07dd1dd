"""A check on the estimated gap. What the objective has fallen since an estimate shows how far that was too small."""

from typing import NamedTuple

from jaxlogreg.arrays import Array, xp
from jaxlogreg.solvers.preconditioners.base import Preconditioner

_UNTRIED = 100  # what a preconditioner that is no Hessian is suspected of, until it has a record
_MOST = 1e3
_DECAY = 0.15  # an old factor falls as the estimate does, to this power


class Audit(NamedTuple):
    estimate: Array  # an earlier one,
    fallen: Array  # and the objective's fall since
    factor: Array  # the true gap over the estimate, at worst, of late

    def with_fresh(self, preconditioner: Preconditioner, estimate: Array, begun: Array) -> "Audit":
        one = xp.ones_like(estimate)
        return Audit(
            estimate, 0 * one, one if preconditioner.is_hessian else xp.where(begun, self.factor, _UNTRIED * one)
        )

    def after(self, fall: Array, estimate: Array) -> "Audit":
        """Each time the estimate has fallen tenfold, the books are closed, and it is the next to be checked."""
        fallen, closing = self.fallen + fall, estimate < self.estimate / 10
        shown = fallen / xp.where(closing, self.estimate - estimate, self.estimate)
        forgiven = self.factor * xp.where(closing, (estimate / self.estimate) ** _DECAY, 1)
        factor = xp.fmin(xp.fmax(xp.fmax(shown, forgiven), 1), _MOST)
        return Audit(xp.where(closing, estimate, self.estimate), xp.where(closing, 0, fallen), factor)
