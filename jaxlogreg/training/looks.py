"""Evaluating runs on all the rows: their losses, and their held-out scores. Many looks share one matrix product."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, in_dtype
from jaxlogreg.data.block import Block, Data, Term
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import for_each_member, take_members
from jaxlogreg.objective.sums import data_loss, loss_and_gradient
from jaxlogreg.runtime.programs import fetch, in_xla
from jaxlogreg.scores.held_out import HeldOut, Scores
from jaxlogreg.training.row_loss import RowLoss

_OUTPUTS_ON_A_CPU = 256  # log odds for each row, in one call; with more, looks that are not needed would be padding
_OUTPUTS_ON_AN_ACCELERATOR = 4096


@dataclass(frozen=True)
class Evaluator:
    """Each call has `size` thetas, (size, K, P), and the place of each one's variant of the rows."""

    loss: Any
    with_gradient: bool
    size: int
    in_a_stretch: int  # thetas, by which it is known whether compiling would be repaid

    @classmethod
    def of(cls, loss: Any, with_gradient: bool, count: int, outputs: int, accelerated: bool) -> "Evaluator":
        """Return the evaluator for stretches that each leave `count` thetas."""
        most = max(1, (_OUTPUTS_ON_AN_ACCELERATOR if accelerated else _OUTPUTS_ON_A_CPU) // outputs)
        return cls(loss, with_gradient, math.ceil(count / math.ceil(count / most)), count)

    def sums(self, data: Data, thetas: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the loss of the rows at each theta, (n, 1, 1), and if it is wanted its gradient."""
        term = loss_and_gradient if self.with_gradient else loss_of_block
        if not isinstance(self.loss, RowLoss) and self._in_numpy(data):
            return tuple(take_members(data, places).total(term, self.loss, thetas))
        return tuple(self._compiled(_total, (term,), data, thetas, places, self.loss))

    def scores(self, held_out: HeldOut, thetas: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the scores of each theta, (n, 1, scores). A user's own is compiled, since it may be called often."""
        rows, scores = held_out.rows, held_out.scores
        sorts = not scores.additive and not rows.placement.accelerated  # which NumPy does many times faster
        if (not scores.any_users and (sorts or self._in_numpy(rows))) or not (
            scores.additive or isinstance(rows, Rows)
        ):
            return scores.on(take_members(rows, places), thetas)
        return self._compiled(_scores, (), rows, thetas, places, scores)[0]

    def _in_numpy(self, data: Data) -> bool:
        if not isinstance(data, Rows):
            return False
        return data.placement.blocking(data.work._replace(members=self.in_a_stretch)).in_numpy

    def _compiled(
        self, function: Any, fixed: tuple[Any, ...], data: Data, thetas: np.ndarray, places: np.ndarray, given: Any
    ) -> list[np.ndarray]:
        """Return the parts of `function`'s result, for thetas that are made up to the one size that is compiled."""
        filled = np.arange(self.size) % len(thetas)
        data = take_members(data.lent if isinstance(data, Rows) else data, places[filled])
        arguments = in_dtype((given, thetas if len(thetas) == self.size else thetas[filled]), data.placement.dtype)
        return [
            for_each_member(part, self.size)[: len(thetas)] for part in fetch(in_xla(function, fixed, data, *arguments))
        ]


def loss_of_block(block: Block, loss: Any, theta: Array) -> tuple[Array]:
    return (data_loss(block, loss, block.log_odds(theta)),)


def _total(term: Term, data: Data, loss: Any, theta: Array) -> Any:
    return data.total(term, loss, theta)


def _scores(rows: Data, scores: Scores, theta: Array) -> tuple[Array]:
    return (scores.on(rows, theta),)
