"""Preparing the sweep of another target, on rows that the first target's sweep has already read and placed."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.rows import as_rows
from jaxlogreg.fitting.prepare import Inputs
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.objective.likelihoods import count_outputs
from jaxlogreg.runtime.processes import Processes
from jaxlogreg.sweeps.grid import Point
from jaxlogreg.sweeps.preparer import Placed, Preparer, Question
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData
from jaxlogreg.sweeps.splitting.folds import Folds
from jaxlogreg.sweeps.study import Study


@dataclass(frozen=True)
class OnTheSameRows(Preparer):
    """The labels are read as they would be alone. Nothing of X is checked, copied, placed or factorised again."""

    first: Study = field(kw_only=True)  # whose labels have the same gaps, and so have kept the same rows

    def read(self, X: Any, y: Any, question: Question, processes: Processes, stack: ExitStack) -> Inputs:
        dataset = read_dataset(X, y, question.request)
        observations = replace(dataset.observations, X=self.first.dataset.observations.X)
        return Inputs.in_memory(replace(dataset, observations=observations), processes)

    def spec(self, dataset: Dataset, request: Request, n_members: int) -> ModelSpec:
        data = self.first.shared_data.data
        return ModelSpec(data.placement, len(dataset.classes.labels), data.intercept)

    def place(self, inputs: Inputs, request: Request, spec: ModelSpec, folds: list[Folds], stack: ExitStack) -> Placed:
        first, dataset, outputs = self.first, inputs.dataset, count_outputs(spec.n_classes)
        data = dataset.observations.on_the_x_of(as_rows(first.shared_data.data), outputs)
        centred = dataset.observations.on_the_x_of(as_rows(first.shared_data.rows), outputs)
        shared_data = SharedData.of(request, dataset, data, folds[0].training, centred)
        if first.shared_data.n_classes == spec.n_classes:
            shared_data = replace(shared_data, traces=first.shared_data.traces)
        if inputs.validation is None or first.inputs.validation is None or first.validation is None:
            return Placed(inputs, shared_data, None)
        validation = replace(inputs.validation, X=first.inputs.validation.X)
        placed = validation.on_the_x_of(as_rows(first.validation), outputs)
        return Placed(replace(inputs, validation=validation), shared_data, placed)

    def settings(self, points: list[Point], request: Request, shared_data: SharedData, inputs: Inputs) -> list[Setting]:
        """Return the first target's settings, unless they could differ.

        A grid's own values are the same objects for every target, but those of an "auto" grid are made from the labels.
        A setting also holds the callback, which names its target.
        """
        first = self.first
        has_the_same_points = all(
            value is setting.point[name]
            for point, setting in zip(points, first.settings, strict=True)
            for name, value in point.items()
            if setting.point
        )
        if has_the_same_points and first.shared_data.n_classes == shared_data.n_classes and not request.callback:
            return first.settings
        return super().settings(points, request, shared_data, inputs)

    def components(self, shared_data: SharedData, settings: list[Setting]) -> PrincipalComponents | None:
        return self.first.shared_data.components
