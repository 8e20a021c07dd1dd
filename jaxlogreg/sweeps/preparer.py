"""The steps in preparing a sweep that touch X. The sweeps of several targets on one X take them only once."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from jaxlogreg.checkpoints import earlier
from jaxlogreg.checkpoints.identity import Fields
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.block import Data
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.fitting.agreement import check_same_arguments
from jaxlogreg.fitting.prepare import Arrangement, Inputs, prepare
from jaxlogreg.inputs.arrival import check_indexes
from jaxlogreg.inputs.dataset import Dataset
from jaxlogreg.inputs.request import Request, refuse_keywords
from jaxlogreg.inputs.source import Source
from jaxlogreg.interface.progress_bar import showing
from jaxlogreg.objective.components import PrincipalComponents
from jaxlogreg.runtime.processes import Processes
from jaxlogreg.sweeps.exact.components import find_components
from jaxlogreg.sweeps.grid import Grid, Point
from jaxlogreg.sweeps.grid_settings import settings_of
from jaxlogreg.sweeps.settings import Setting
from jaxlogreg.sweeps.shared_data import SharedData, is_too_large_to_copy, read_rows
from jaxlogreg.sweeps.splitting.folds import Folds


class Question(NamedTuple):
    """All that a sweep is asked, beside its X and its y."""

    grids: list[Grid]
    request: Request
    cv: Any
    select: Any
    rule: str


class Placed(NamedTuple):
    inputs: Inputs
    shared_data: SharedData
    validation: Data | None


@dataclass(frozen=True)
class Preparer:
    """`Study.of` calls these methods in order. `probes/same_rows.py` has the preparer of each later target."""

    n_targets: int = 1  # whose sweeps will share the rows, which decides where and how they are best fitted

    def read(self, X: Any, y: Any, question: Question, processes: Processes, stack: ExitStack) -> Inputs:
        """Return the training rows, from a stream or from memory."""
        grids, request, cv, select, rule = question
        if callable(X):
            refuse_keywords(request, "fit_stream", "a sweep of a stream", but=["max_members"])
            return Inputs.from_a_stream(Source(X, y, request, stack.enter_context(showing("reading"))))
        n_folds = cv if isinstance(cv, Integral | None) else 0  # any other `cv` is about a process's own rows
        in_order = [list(grid.items()) for grid in grids]
        check_same_arguments(processes, {"grid": in_order, "cv": n_folds, "select": select, "rule": rule})
        if processes.are_many and request.clusters is not None:
            raise ValueError(
                "clusters needs all the rows in one process, and this mesh spans several: give each row's fold as cv"
            )
        check_indexes(X=X, cv=cv)
        return read_rows(X, y, request, processes)

    def spec(self, dataset: Dataset, request: Request, n_members: int) -> ModelSpec:
        """Return the kind of model, and where a sweep of so many members is computed."""
        return dataset.spec(request, n_members * self.n_targets)

    def place(self, inputs: Inputs, request: Request, spec: ModelSpec, folds: list[Folds], stack: ExitStack) -> Placed:
        """Place the rows, and open any checkpoint."""

        def in_earlier_formats() -> Fields:
            own = earlier.checksum([(each.held_by, each.rows, each.weights) for each in folds])
            return {"cv": inputs.processes.gather(own)}

        arrangement = Arrangement(
            spread_over_the_mesh=is_too_large_to_copy(inputs.dataset, spec, request.mesh),
            with_class_weights=False,
            padded=folds[0].padded and not request.first_order,
            validation_padded=folds[0].padded,
        )
        data, held, checkpoint = prepare(stack, inputs, request, spec, arrangement, SweepCheckpoint, in_earlier_formats)
        shared_data = SharedData.of(request, inputs.dataset, data, folds[0].training)
        return Placed(inputs, replace(shared_data, checkpoint=checkpoint), held)

    def settings(self, points: list[Point], request: Request, shared_data: SharedData, inputs: Inputs) -> list[Setting]:
        """Return a setting for each point of the grid."""
        return settings_of(points, request, shared_data, inputs.dataset.encoding, inputs.n_rows)

    def components(self, shared_data: SharedData, settings: list[Setting]) -> PrincipalComponents | None:
        """Return the principal components of the rows, if they should precondition the fits."""
        return find_components(shared_data, settings, self.n_targets)
