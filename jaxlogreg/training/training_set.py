"""The rows that some runs share, and the recipe that each makes of them and of its keywords."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.data.variant import Variant
from jaxlogreg.members import take_members
from jaxlogreg.objective.likelihoods import Squared, likelihood_for, smoothed
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.recipe import Loss, Recipe, Rule, layer_like
from jaxlogreg.training.row_loss import RowLoss
from jaxlogreg.training.rules.gradient_descent import GradientDescent, HandWrittenRule, steepness
from jaxlogreg.training.rules.lazy import check_lazy
from jaxlogreg.training.rules.optax_rule import AtRate, OptaxRule


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The rows that some runs share. `data`, `totals` and `held_out` have a member for each variant of them."""

    data: Data
    n_classes: int
    totals: Totals
    held_out: HeldOut | None = None
    traced: dict[Hashable, Any] = field(default_factory=dict)  # optimisers and losses, so that none is traced twice
    _steepness: dict[int | None, Array] = field(default_factory=dict)  # by the size of a batch

    @property
    def outputs(self) -> int:
        return self.n_classes if self.n_classes > 2 else 1

    @property
    def layer(self) -> Params:
        """The shapes of a run's parameters."""
        return layer_like(self.data.shape[1], self.outputs, self.data.placement.dtype)

    @property
    def some_rows(self) -> Rows:
        """Rows that have the layout, the labels and the offsets that all have."""
        data: Any = self.data
        return data.sample if isinstance(data, Streamed) else data.parts if isinstance(data, Sharded) else data

    def recipe(self, options: RunOptions, penalty: Penalty, place: int = 0) -> Recipe:
        """Return the recipe of a run on the variant at `place`. What cannot be done raises `ValueError`."""
        check_run(options, penalty, self.n_classes)
        if options.lazy and not (self.some_rows.X.layout == "sparse" and options.minibatch(self.data.shape[0])):
            raise ValueError("lazy=True needs a sparse X, and a batch_size under its number of rows")
        variant, weight = take_members((self.data.variant, self.totals.weight), [place])
        divisor = weight.squeeze() if options.reduction == "mean" else np.float64(1)
        loss = self.loss(options)
        rule = self._rule(options, loss, penalty, divisor, place)
        if options.lazy:
            self._once(("lazy", id(options.solver)), lambda: check_lazy(rule, options.solver, self.layer))
        own = variant and Variant(variant.index, factors=variant.factors)
        decay = None if options.average is None else 1.0 * options.average
        return Recipe(rule, loss, replace(penalty, l2=1.0 * penalty.l2), divisor, decay, own, self.data.intercept)

    def loss_at_zero_is_known(self, options: RunOptions) -> bool:
        """Return whether each row's loss is ln K when all the parameters are zero."""
        return options.loss == "cross_entropy" and self.some_rows.offset is None

    def loss(self, options: RunOptions) -> Loss:
        if not callable(options.loss):
            likelihood = Squared() if options.loss == "squared" else likelihood_for(self.n_classes)
            return smoothed(likelihood, options.label_smoothing)
        variant, dtype = self.data.variant, self.data.placement.dtype
        labels = self.some_rows.y if variant is None or variant.labels is None else variant.labels.ravel()[:1]
        return self._once(id(options.loss), lambda: RowLoss.of(options.loss, self.outputs, labels, dtype))

    def rule_of(self, optimiser: Any) -> OptaxRule:
        """Return the rule of an optax optimiser, traced by itself."""
        rule: OptaxRule = self._once(id(optimiser), lambda: OptaxRule.of(optimiser, self.layer))
        return rule

    def _rule(self, options: RunOptions, loss: Any, penalty: Penalty, divisor: Array, place: int) -> Rule:
        solver, data = options.solver, self.data
        if not isinstance(solver, GradientDescent):
            if isinstance(solver, AtRate):
                of_any_rate = self._once(id(solver.family), lambda: OptaxRule.of_any_rate(solver.family, self.layer))
                if of_any_rate is not None:
                    return self._once(("at its rate", id(solver)), lambda: of_any_rate.at(solver.rate))
            return self.rule_of(solver)
        if solver.learning_rate is not None:
            return self._once(id(solver), lambda: HandWrittenRule.of(solver.learning_rate, solver.weight_decay))
        size, at_hand = options.minibatch(data.shape[0]), data if data.in_memory else self.some_rows
        share = 0.0 if size is None else max(1 / size - 1 / at_hand.shape[0], 0)
        if size not in self._steepness:
            self._steepness[size] = steepness(at_hand, share)
        steepest = take_members(self._steepness[size], [place]).squeeze()
        rate = 1 / (loss.curvature_bound * steepest / divisor + xp.max(penalty.l2))
        return HandWrittenRule.of(rate, solver.weight_decay)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.traced:
            self.traced[key] = make()
        return self.traced[key]


def check_run(options: RunOptions, penalty: Penalty, n_classes: int) -> None:
    """Raise `ValueError` for keywords that do not suit each other."""
    if penalty.nonsmooth and penalty.selects:
        raise ValueError(
            f"{penalty.nonsmooth.name} cannot be combined with a first-order solver, which never reaches exact zeros: "
            "use it with solver='auto' alone"
        )
    if options.loss == "squared" and n_classes > 2:
        raise ValueError(f"the squared loss is for two classes, and there are {n_classes}")
    if options.lazy and (penalty.nonsmooth or np.any(penalty.l2) or options.average is not None):
        raise ValueError("lazy=True updates only a batch's columns, and a penalty, bounds or an average needs them all")
