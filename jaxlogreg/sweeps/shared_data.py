"""A batch: the rows that many fits share, placed once, and the splits of them that its members see."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.hosts import Gather, alone
from jaxlogreg.data.observations import ModelSpec, row_shards
from jaxlogreg.data.variant import Variant
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import spread_of
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.scores.held_out import HeldOut, Scores
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.splitting.splits import Splits


@dataclass(frozen=True)
class SharedData:
    request: Request
    data: Data  # as a single fit would be given them,
    rows: Data  # and centred, if all the solvers are exact
    n_classes: int
    splits: Splits
    totals: Totals | None  # of `rows`
    init: Params | None
    spread: np.ndarray | None  # of each column in all the rows, under `standardize`
    evidence: bool = False
    scores: Scores | None = None  # that are taken as the members go,
    held_rows: Callable[[np.ndarray], Data] | None = None  # on these rows of some consecutive splits
    held_apart: bool = False  # each split has held-out rows of its own, and so is solved apart
    checkpoint: SweepCheckpoint | None = None
    traced: dict[Hashable, Any] = field(default_factory=dict)  # see `TrainingSet`

    @classmethod
    def of(cls, request: Request, dataset: Dataset, data: Data, splits: Splits) -> "SharedData":
        """Return the batch on placed rows. A stream's have their class weights already."""
        if dataset.classes.factors is not None and data.in_memory:
            data = data.with_variant(Variant.of(factors=dataset.classes.factors))
        return cls(
            request,
            data,
            data.centred(data.typical_row()) if data.intercept and not request.first_order else data,
            len(dataset.classes.labels),
            replace(splits, balanced=isinstance(request.class_weight, str) and data.in_memory),
            dataset.totals,
            read_init(request.init, dataset.classes.labels, dataset.encoding),
            spread_of(data) if request.standardize else None,
        )

    @property
    def devices(self) -> list[Any]:
        """Those that the members are spread over, each with a copy of the rows. Empty if there is only one copy."""
        mesh = self.request.mesh
        return [] if mesh is None or hasattr(self.data, "mesh") else list(mesh.devices.flat)

    @property
    def score_names(self) -> list[str]:
        return self.scores.names if self.scores else []

    @property
    def most_splits(self) -> int:
        """The number of splits that can be worked on at once."""
        return 1 if self.held_apart else self.splits.most_at_once(self.rows)

    def task(self, setting: Setting, in_sweep: bool = False) -> Task:
        """Return the task of one setting on all the rows."""
        penalty = self.on_theta(setting.penalty)
        penalty = penalty if self.spread is None else penalty.scaled(self.spread**2, self.spread)
        return make_task(self.rows, self.n_classes, penalty, setting.options, self.totals, in_sweep)

    def on_theta(self, penalty: Penalty) -> Penalty:
        return penalty.for_theta(self.rows.shape[1], self.rows.intercept)

    def split(self, rows: Data, splits: Sequence[int]) -> tuple[Data, Totals, np.ndarray | None]:
        """Return `rows` with a member for each of some consecutive splits, and their totals and `spread`."""
        likelihood = likelihood_for(self.n_classes)
        own = self.splits.of(np.array(splits), rows, likelihood)
        if self.splits.make is None:
            return own, self.totals or Totals.of(own, likelihood), self.spread
        return own, Totals.of(own, likelihood), None if self.spread is None else spread_of(own)

    def held_out(self, splits: Sequence[int], training: Data) -> HeldOut | None:
        """Return the held-out rows of some consecutive splits, with any class weights of their `training` rows."""
        if self.scores is None or self.held_rows is None:
            return None
        held: Any = self.held_rows(np.array(splits))
        if self.request.score_class_weights and training.variant and training.variant.factors is not None:
            held = replace(held, variant=replace(held.variant or Variant.of(), factors=training.variant.factors))
        return HeldOut(held, self.scores)


def read_rows(X: Any, y: Any, request: Request, gather: Gather = alone) -> Dataset:
    """Return the rows of a batch, which are checked in full before any of its work."""
    dataset = read_dataset(X, y, request, gather)
    refuse_non_finite(dataset.observations.X, dataset.encoding)
    return dataset


def placed(dataset: Dataset, spec: ModelSpec, mesh: Any, padded: bool, gather: Gather = alone) -> Data:
    """Return the rows on one device, or spread over many if they came so, or if one device cannot hold them."""
    rows = dataset.observations
    too_large = mesh is not None and (mesh.is_multi_process or not spec.placement.holds(rows.nbytes))
    return rows.shard(spec, mesh, gather) if too_large or row_shards(rows.X) else rows.place(spec, padded)


def in_chunks(items: Sequence[Any], length: int) -> list[Any]:
    """Return the items in consecutive runs of at most `length`."""
    return [items[first : first + length] for first in range(0, len(items), length)]
