"""What is minimised: a sum over rows, and a penalty."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, inner, matmul, pytree, xp
from jaxlogreg.data.block import Block, Data
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sums import loss_and_autodiff_gradient, loss_and_gradient


class Point(NamedTuple):
    theta: Array
    value: Array  # of the whole objective
    gradient: Array  # of its smooth part
    beyond: Array | None = None  # the same on all the columns, where theta is on a working set of them


class Totals(NamedTuple):
    """Sums that need no look at X."""

    class_weights: Array  # (K,); NaN where a label, a weight or an offset is invalid
    squared_weights: Array
    offsets: Array  # weighted; one for each class of a softmax


@pytree
class Problem:
    data: Data
    likelihood: Likelihood
    penalty: Penalty  # on theta

    @property
    def theta_shape(self) -> tuple[int, ...]:
        return (*self.likelihood.class_axis, self.data.shape[1] + 1)

    def evaluate(self, theta: Array, autodiff: bool = False) -> Point:
        """One pass over the rows."""
        sums = self.data.total(loss_and_autodiff_gradient if autodiff else loss_and_gradient, self.likelihood, theta)
        return penalised(self.penalty, theta, *sums)


def totals_of(data: Data, likelihood: Likelihood) -> Totals:
    return Totals(*data.total(_totals, likelihood))


def penalised(penalty: Penalty, theta: Array, loss: Array, gradient: Array) -> Point:
    if gradient.ndim == 2:  # over classes it sums to zero; L1 would chase the rounding error along that flat direction
        gradient = gradient - gradient.mean(0)
    return Point(theta, loss + penalty.value(theta), gradient + penalty.smooth_gradient(theta))


def _totals(block: Block, likelihood: Likelihood) -> Totals:
    weight, shares = block.weight, likelihood.indicators(block.y).astype(block.weight.dtype)
    checked = xp.where(likelihood.is_label(block.y) & (weight >= 0), weight, np.nan)
    offsets = np.zeros(likelihood.class_axis, weight.dtype) if block.offset is None else matmul(block.offset, weight)
    return Totals(matmul(shares, checked), inner(weight, weight), offsets)


def base_rates(totals: Totals, zeros: Array) -> Array:
    """The theta that predicts each class at its overall rate: where a second-order solver starts."""
    total = totals.class_weights.sum()
    logs = xp.log(xp.where(totals.class_weights > 0, totals.class_weights / total, 1e-6))
    offsets = totals.offsets / total
    intercept = logs[1] - logs[0] - offsets if zeros.ndim == 1 else logs - offsets - (logs - offsets).mean()
    return xp.concatenate([zeros[..., :-1], intercept[..., None].astype(zeros.dtype)], axis=-1)
