"""The rows that some runs share, and the description of a run on them."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.data.block import Data
from jaxlogreg.data.buckets import Buckets
from jaxlogreg.data.rows import Rows, as_rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.data.variant import Variant
from jaxlogreg.members import count_members, for_each_member, take_members
from jaxlogreg.objective.likelihoods import Squared, count_outputs, likelihood_for, smoothed
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.scores.curves import Label
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.training.config import Loss, StepConfig
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.row_loss import RowLoss
from jaxlogreg.training.rules import layer_like
from jaxlogreg.training.rules.gradient_descent import GradientDescent, squared_spectral_norm
from jaxlogreg.training.rules.lazy import check_lazy
from jaxlogreg.training.rules.tracing import Traces


class Run(NamedTuple):
    """The description of one training run. Its state and its progress are kept in arrays, by its `Group`."""

    options: RunOptions
    config: StepConfig
    variant_index: int  # of its fold, resample or target, among those of the training set
    label: Label = Label()  # by which a callback knows it
    key: str = ""  # by which a checkpoint knows it


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The rows that some runs share. `data`, `totals` and `held_out` have an entry for each variant of the rows."""

    data: Data
    n_classes: int
    totals: Totals
    held_out: HeldOut | None = None
    init: Params | None = None
    traces: Traces = field(default_factory=Traces)
    _squared_norms: dict[int | None, Array] = field(default_factory=dict)  # of X, for each size of batch

    @property
    def n_rows(self) -> int:
        return self.data.shape[0]

    @property
    def outputs(self) -> int:
        return count_outputs(self.n_classes)

    @property
    def score_names(self) -> list[str]:
        return self.held_out.scores.names if self.held_out else []

    @functools.cached_property
    def layer(self) -> Params:
        """The shapes of a run's parameters."""
        return layer_like(self.data.shape[1], self.outputs, self.data.placement.dtype)

    @property
    def example_rows(self) -> Rows:
        """Some rows in memory, which have the layout, the kind of labels and the offsets that all the rows have."""
        data: Any = self.data
        return data.sample if isinstance(data, Streamed) else data.parts if isinstance(data, Sharded) else data

    @property
    def is_sparse(self) -> bool:
        return self.example_rows.X.layout == "sparse"

    @functools.cached_property
    def longest_row(self) -> int:
        """The most entries in a row of a sparse X, or 0 for any other X."""
        return int(getattr(self.example_rows.X, "longest_row", 0))

    @property
    def n_shards(self) -> int:
        """The number of devices over which the rows are spread, or 0 if they are in one place."""
        return self.data.mesh.size if isinstance(self.data, Sharded) else 0

    @property
    def buckets(self) -> Buckets | None:
        """The buckets of a stream's shuffle, or None if the rows are in memory."""
        return self.data.buckets if isinstance(self.data, Streamed) else None

    @functools.cached_property
    def weights(self) -> Array:
        """The total weight of the rows in each variant, (V,)."""
        return for_each_member(self.totals.weight, count_members(self.data.variant, self.totals))[:, 0, 0]

    def copied_to(self, device: Any) -> "TrainingSet":
        """Return the set with its training and held-out rows on another device."""
        data, held_out = as_rows(self.data).copied_to(device), self.held_out
        if held_out:
            rows = as_rows(held_out.rows)
            if rows.X is as_rows(self.data).X:  # a fold's rows are among the training rows, and need no second copy
                rows = replace(rows, X=data.X)
            held_out = replace(held_out, rows=rows.copied_to(device))
        return replace(self, data=data, held_out=held_out)

    def config_of(self, options: RunOptions, penalty: Penalty, variant_index: int = 0) -> StepConfig:
        """Return the step configuration of a run on one variant of the rows. A bad combination raises `ValueError`."""
        check_run(options, penalty, self.n_classes)
        if options.lazy and not (self.is_sparse and options.minibatch(self.n_rows)):
            raise ValueError(
                "lazy=True needs a sparse X, and a batch_size under its number of rows: otherwise leave it out"
            )
        divisor = self.weights[variant_index] if options.reduction == "mean" else np.float64(1)
        loss, solver = self.loss_of(options), options.solver
        if isinstance(solver, GradientDescent) and solver.learning_rate is None:
            solver = replace(solver, learning_rate=self._safe_rate(options, loss, penalty, divisor, variant_index))
        rule = self.traces.rule_of(solver, self.layer)
        if "on_all_the_rows" in rule.evaluates and (options.lazy or not self.data.in_memory):
            cause = "lazy=True shows it only a batch's columns" if options.lazy else "a stream's are not in memory"
            raise ValueError(
                f"the optimiser calls full_grad_fn, which needs all the rows at a step, and {cause}: "
                "use fit, without lazy"
            )
        if options.lazy:
            self.traces.once(options.solver, "lazy", lambda: check_lazy(self.traces, solver, self.layer))
        return StepConfig(
            rule=rule,
            loss=loss,
            penalty=Penalty(1.0 * penalty.l2, penalty.nonsmooth),
            divisor=divisor,
            average_decay=None if options.average is None else 1.0 * options.average,
            variant=self._variants[variant_index],
            fit_intercept=self.data.intercept,
            counts_evaluations=bool(options.history and rule.evaluates),
        )

    def loss_of(self, options: RunOptions) -> Loss:
        """Return the loss of each row: a likelihood, or the user's own function."""
        if not callable(options.loss):
            likelihood = Squared() if options.loss == "squared" else likelihood_for(self.n_classes)
            return smoothed(likelihood, options.label_smoothing)
        variant, dtype = self.data.variant, self.data.placement.dtype
        labels = self.example_rows.y if variant is None or variant.labels is None else variant.labels.ravel()[:1]
        return self.traces.once(options.loss, "loss", lambda: RowLoss.of(options.loss, self.outputs, labels, dtype))

    def first_theta(self, penalty: Penalty) -> Array:
        """Return the (K, D + 1) theta at which a run starts: `init` or zero, projected onto any bounds."""
        n_features, dtype = self.data.shape[1], self.data.placement.dtype
        if self.init is None and not penalty.nonsmooth:
            return np.broadcast_to(np.zeros((), dtype), (self.outputs, n_features + 1))
        coef, intercept = self.init or (np.zeros((self.outputs, n_features)), np.zeros(self.outputs))
        coef = penalty.project(xp.reshape(xp.asarray(coef), (self.outputs, -1)))
        intercept = xp.broadcast_to(xp.reshape(xp.asarray(intercept), (-1, 1)), (self.outputs, 1))
        return xp.concatenate([coef, self.data.intercept * intercept], axis=1).astype(dtype)

    def null_losses(self) -> Array:
        """Return each variant's summed cross-entropy where all the logits are zero, (V,)."""
        return self.weights * math.log(self.n_classes)

    def loss_at_zero_is_null_loss(self, options: RunOptions) -> bool:
        """Return whether `null_losses` is the loss at theta = 0. It is not with offsets, or for another loss."""
        return options.loss == "cross_entropy" and self.example_rows.offset is None

    @functools.cached_property
    def _variants(self) -> list[Variant | None]:
        """Each variant's index and class weights. Its tables stay with the rows."""
        if (whole := self.data.variant) is None:
            return [None] * len(self.weights)
        bare = Variant(whole.index, factors=whole.factors)
        return [take_members(bare, [index]) for index in range(len(self.weights))]

    def _safe_rate(self, options: RunOptions, loss: Any, penalty: Penalty, divisor: Array, variant_index: int) -> Any:
        """Return 1 / (the largest curvature that the objective can have on a batch), the default learning rate."""
        size = options.minibatch(self.n_rows)
        rows = self.data if self.data.in_memory else self.example_rows
        share = 0.0 if size is None else max(1 / size - 1 / rows.shape[0], 0)
        if size not in self._squared_norms:
            self._squared_norms[size] = squared_spectral_norm(rows, share)
        squared_norm = take_members(self._squared_norms[size], [variant_index]).squeeze()
        return 1 / (loss.curvature_bound * squared_norm / divisor + xp.max(penalty.l2))


def check_run(options: RunOptions, penalty: Penalty, n_classes: int) -> None:
    """Raise `ValueError` for keywords that do not suit each other."""
    if penalty.nonsmooth and penalty.selects:
        raise ValueError(
            f"{penalty.nonsmooth.name} cannot be combined with a first-order solver, which never reaches exact zeros: "
            "use it with solver='auto' alone"
        )
    if options.loss == "squared" and n_classes > 2:
        raise ValueError(f"the squared loss is for two classes, and there are {n_classes}: use the cross-entropy")
    if options.lazy and (penalty.nonsmooth or np.any(penalty.l2) or options.average is not None):
        raise ValueError(
            "lazy=True updates only a batch's columns, and a penalty, bounds or an average needs them all: "
            "leave out one or the other"
        )
