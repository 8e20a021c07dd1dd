"""The objective that an exact solver minimises: a sum of losses over rows, plus a penalty."""

import functools
from dataclasses import field
from typing import Generic, NamedTuple

import numpy as np
from typing_extensions import TypeVar

from jaxlogreg.arrays import Array, matmul, pytree, small_product, xp
from jaxlogreg.data.block import Block, Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import dot, total
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import sum_to_zero
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sums import loss_and_gradient

_ABSENT_SHARE = 1e-6  # the rate at which a fit starts a class that has no rows

# The kind of data. `Problem[Rows]` has its rows in memory on one device, and a plain `Problem` may have any kind.
DataT = TypeVar("DataT", bound=Data, covariant=True, default=Data)


class Point(NamedTuple):
    """Parameters, with the objective and its gradient there."""

    theta: Array  # (M, K, P)
    value: Array  # (M, 1, 1), of the whole objective
    gradient: Array  # (M, K, P), of its smooth part


@pytree
class Problem(Generic[DataT]):
    """The objective L(θ) = Σ weight · loss(x · θ + offset, y) + penalty(θ)."""

    data: DataT
    likelihood: Likelihood
    penalty: Penalty
    # Those of the rows, if a sweep has found them for all its fits.
    components: PrincipalComponents | None = field(default=None, kw_only=True)

    @property
    def theta_shape(self) -> tuple[int, int]:
        """The shape (K, P) of one member's parameters: K outputs, and P = D + 1 columns with the intercept last."""
        return self.likelihood.outputs, self.data.shape[1] + 1

    @property
    def dtype(self) -> np.dtype:
        """The dtype of a pass's arithmetic, whatever X is stored in."""
        return self.data.placement.dtype

    @functools.cached_property
    def eps(self) -> float:
        """The machine epsilon of a pass's arithmetic."""
        return float(np.finfo(self.dtype).eps)

    def evaluate(self, theta: Array) -> Point:
        """Return the objective and its gradient at theta. It takes one pass over the rows."""
        sums = self.data.total(loss_and_gradient, self.likelihood, theta)
        return penalised(self.penalty, theta, *sums)


def penalised(penalty: Penalty, theta: Array, loss: Array, gradient: Array) -> Point:
    """Add the penalty to the loss and the gradient of the rows, and return the point at theta.

    The gradient of the rows sums to zero over classes. That is enforced here, because L1 would otherwise follow the
    rounding error along that flat direction.
    """
    return Point(theta, loss + penalty.value(theta), sum_to_zero(gradient) + penalty.l2 * theta)


class Totals(NamedTuple):
    """The sums over rows that do not depend on X."""

    class_weights: Array  # (M, classes, 1); NaN where a label, a weight or an offset is invalid
    squared_weights: Array  # (M, 1, 1)
    offsets: Array  # (M, K, 1), weighted

    @classmethod
    def of(cls, data: Data, likelihood: Likelihood) -> "Totals":
        """Sum the totals in one pass. Where the rows are in memory, the pass does not read X."""
        if isinstance(data, Rows):
            data = data.without_columns()
        return cls(*data.total(_totals, likelihood))

    @classmethod
    def without_offsets(cls, class_weights: np.ndarray, squared_weights: float) -> "Totals":
        """Return the totals of a single fit that has no offsets, from sums that are already known."""
        return cls(class_weights[None, :, None], np.full((1, 1, 1), squared_weights), np.zeros((1, 1, 1)))

    @property
    def weight(self) -> Array:
        return total(self.class_weights)

    @property
    def curvature(self) -> Array:
        """Σ weight y (1 - y) over rows and classes, where each class is predicted at its overall rate."""
        return dot(self.class_weights, 1 - self.class_weights / self.weight)

    def base_rate_intercept(self) -> Array:
        """Return the intercept, (M, K, 1), that predicts each class at its overall rate."""
        weight = self.weight
        logs = xp.log(xp.where(self.class_weights > 0, self.class_weights / weight, _ABSENT_SHARE))
        logits = logs[:, 1:] - logs[:, :1] if logs.shape[1] == 2 else logs
        return sum_to_zero(logits - self.offsets / weight)


def _totals(block: Block, likelihood: Likelihood) -> Totals:
    """Return one block's part of the totals."""
    weight = block.weight
    shares = likelihood.indicators(block.y).astype(weight.dtype)
    checked = xp.where(likelihood.is_label(block.y) & (weight >= 0), weight, np.nan)
    offsets = xp.zeros_like(weight[..., :1]) if block.offset is None else matmul(weight, block.offset.mT).mT
    return Totals(small_product(checked, shares, axis=-1).mT, dot(weight, weight), offsets)
