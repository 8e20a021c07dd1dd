"""What all the fits of a sweep share: the rows, placed once, and the splits of those rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.variant import Variant
from jaxlogreg.fitting.prepare import Inputs
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.request import Request
from jaxlogreg.inputs.strengths import spread_of
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.likelihoods import count_outputs, likelihood_for
from jaxlogreg.objective.params import Params
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.problem import Totals
from jaxlogreg.runtime.processes import ALONE, Processes
from jaxlogreg.scores.held_out import HeldOut, Scores
from jaxlogreg.solvers.planning import make_task
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.splitting.splits import Splits
from jaxlogreg.training.rules.tracing import Traces


@dataclass(frozen=True)
class SharedData:
    """A split is one fold, resample or target. Each setting is fitted to each split."""

    request: Request
    data: Data  # the rows, as a single fit would be given them
    rows: Data  # the same, but centred if all the solvers are exact
    n_classes: int
    splits: Splits
    totals: Totals | None  # of `rows`, if they are known without a pass
    init: Params | None
    spread: np.ndarray | None  # each column's standard deviation in all the rows, under `standardize`
    evidence: bool = False  # whether each fit's log evidence is wanted
    curve_scores: Scores | None = None  # on held-out rows at each entry of the history, if any are computed
    held_rows: Callable[[np.ndarray], Data] | None = None  # consecutive splits -> the rows of their curves
    one_fold_at_a_time: bool = False  # for curves under `cv`: fits that go together must share their held-out rows
    checkpoint: SweepCheckpoint | None = None
    components: PrincipalComponents | None = None  # of the rows, if they are to precondition the fits
    traces: Traces = field(default_factory=Traces)

    @classmethod
    def of(
        cls, request: Request, dataset: Dataset, data: Data, splits: Splits, centred: Data | None = None
    ) -> "SharedData":
        """Return what is shared on placed rows. Only a stream's rows have their class weights already.

        `centred` is the same rows, if they have been centred already.
        """
        if centred is None:
            centred = data.centred(data.typical_row()) if data.intercept and not request.first_order else data
        if dataset.classes.factors is not None and data.in_memory:
            data, centred = (each.with_variant(Variant.of(factors=dataset.classes.factors)) for each in (data, centred))
        return cls(
            request=request,
            data=data,
            rows=centred,
            n_classes=len(dataset.classes.labels),
            splits=replace(splits, balanced=isinstance(request.class_weight, str) and data.in_memory),
            totals=dataset.totals,
            init=read_init(request.init, dataset.classes.labels, dataset.encoding),
            spread=spread_of(data) if request.standardize else None,
        )

    @property
    def outputs(self) -> int:
        """The number of logits for each row."""
        return count_outputs(self.n_classes)

    @property
    def devices(self) -> list[Any]:
        """The devices among which the fits are shared, each with a copy of the rows. Empty if there is one copy."""
        mesh = self.request.mesh
        return [] if mesh is None or isinstance(self.data, Sharded) else list(mesh.devices.flat)

    @property
    def score_names(self) -> list[str]:
        return self.curve_scores.names if self.curve_scores else []

    @property
    def most_splits(self) -> int:
        """The number of splits that can be worked on at once."""
        return 1 if self.one_fold_at_a_time else self.splits.most_at_once(self.rows)

    def task(self, setting: Setting, in_sweep: bool = False) -> Task:
        """Return the task of one setting on all the rows."""
        penalty = self.on_theta(setting.penalty)
        penalty = penalty if self.spread is None else penalty.scaled(self.spread**2, self.spread)
        components = self.components_for([setting])
        return make_task(self.rows, self.n_classes, penalty, setting.options, self.totals, in_sweep, components)

    def components_for(self, settings: Sequence[Setting]) -> PrincipalComponents | None:
        """Return the components of the rows, if there are any and they can precondition all these settings."""
        return self.components if self.components and all(each.can_use_components for each in settings) else None

    def on_theta(self, penalty: Penalty) -> Penalty:
        """Return a penalty as the exact solvers hold it, with an entry for each parameter."""
        return penalty.for_theta(self.rows.shape[1], self.rows.intercept)

    def split(self, rows: Data, splits: Sequence[int]) -> tuple[Data, Totals, np.ndarray | None]:
        """Return `rows` under the weights of some consecutive splits, and those splits' totals and `spread`.

        X is not copied. The splits' weights or labels are a `Variant` of the rows, whose first axis is the splits.
        """
        likelihood, split_rows = likelihood_for(self.n_classes), self.split_rows(rows, splits)
        if self.splits.make is None:
            return split_rows, self.totals or Totals.of(split_rows, likelihood), self.spread
        return split_rows, Totals.of(split_rows, likelihood), None if self.spread is None else spread_of(split_rows)

    def split_rows(self, rows: Data, splits: Sequence[int]) -> Data:
        """Return the first part of `split`, which takes no pass."""
        return self.splits.of(np.array(splits), rows, likelihood_for(self.n_classes))

    def held_out(self, splits: Sequence[int], training: Data) -> HeldOut | None:
        """Return the held-out rows of some consecutive splits, with any class weights of their `training` rows."""
        if self.curve_scores is None or self.held_rows is None:
            return None
        held: Any = self.held_rows(np.array(splits))
        if self.request.score_class_weights and training.variant and training.variant.factors is not None:
            held = replace(held, variant=replace(held.variant or Variant.of(), factors=training.variant.factors))
        return HeldOut(held, self.curve_scores)


def read_rows(X: Any, y: Any, request: Request, processes: Processes = ALONE) -> Inputs:
    """Return the rows of a sweep, which are checked in full before any of its work."""
    inputs = Inputs.in_memory(read_dataset(X, y, request, processes), processes)
    refuse_non_finite(inputs.dataset.observations.X, inputs.dataset.encoding)
    return inputs


def is_too_large_to_copy(dataset: Dataset, spec: ModelSpec, mesh: Any) -> bool:
    """Return whether a sweep must spread its rows over the mesh. Otherwise each device has a copy, and its own fits."""
    rows = dataset.observations
    bytes_to_send = 0 if isinstance(rows.X, jax.Array) else rows.nbytes
    return mesh is not None and (mesh.is_multi_process or not spec.placement.has_room_for(bytes_to_send))
