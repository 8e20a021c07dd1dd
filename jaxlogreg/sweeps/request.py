"""The keywords of `fit` as a batch takes them, and what is said when members fail."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxlogreg.data.hosts import check_mesh
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.variant import Variant
from jaxlogreg.fitting.diagnosis import REMEDIES
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import read_init, read_penalty
from jaxlogreg.solvers.options import Options, check_count
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.members import Members, Setting
from jaxlogreg.sweeps.variants import Variants
from jaxlogreg.text import unknown
from jaxlogreg.warning import warn


@dataclass(frozen=True)
class Request:
    l2: Any = 0.0
    l1: Any = 0.0
    prior_std: Any = None
    sample_weight: Any = None
    class_weight: Any = None
    offset: Any = None
    fit_intercept: bool = True
    solver: Any = "auto"
    loss: str = "cross_entropy"
    tol: float | None = None
    max_steps: int | None = None
    init: Any = None
    batch_size: int | None = None
    seed: int = 0
    history: bool | int = False
    precision: Any = None
    firth: bool = False
    categorical: Any = None
    mesh: Any = None
    max_members: int | None = None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Request":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() & {"covariance", "clusters"}:
            raise ValueError(f"{name} is for one fit's standard errors: use it with fit, or with the refit of sweep")
        for name in keywords.keys() - known:
            raise ValueError(unknown("keyword", name, known))
        check_count("max_members", keywords.get("max_members"), least=1, optional=True)
        check_mesh(keywords.get("mesh"))
        if keywords.get("mesh") is not None and keywords["mesh"].is_multi_process:
            raise ValueError("a batch spreads over the devices of one process, and this mesh spans several")
        return cls(**keywords)

    def read(self, X: Any, y: Any) -> Dataset:
        dataset = read_dataset(X, y, self.sample_weight, self.class_weight, self.offset, self.categorical)
        refuse_non_finite(dataset.observations.X, dataset.encoding)
        return dataset

    def spec(self, dataset: Dataset, members: int) -> ModelSpec:
        return dataset.spec(self.fit_intercept, self.precision, self.mesh, not isinstance(self.solver, str), members)

    def setting(self, encoding: Encoding) -> Setting:
        options = Options(
            self.solver, self.loss, self.tol, self.max_steps, self.batch_size, self.seed, self.history, self.firth
        )
        return Setting(read_penalty(self.l2, self.l1, self.prior_std, encoding), options)

    def batch(self, dataset: Dataset, spec: ModelSpec, variants: Variants, minibatches: bool, **more: bool) -> Batch:
        """This places the rows. Minibatches are drawn from them all, and so allow no padding."""
        rows = dataset.observations.place(spec, padded=not minibatches)
        if dataset.classes.factors is not None:
            rows = replace(rows, variant=Variant(np.int32(0), factors=dataset.classes.factors))
        return Batch(
            rows.centred(rows.typical_row()) if spec.intercept and isinstance(self.solver, str) else rows,
            spec.n_classes,
            replace(variants, balanced=isinstance(self.class_weight, str)),
            dataset.totals,
            init=read_init(self.init, spec.class_axis, dataset.encoding.n_features),
            max_members=self.max_members,
            mesh=self.mesh,
            **more,
        )


def warn_of_failures(members: Members, ran_every_step: bool) -> None:
    """One warning for the whole batch."""
    expected = [Status.CONVERGED, Status.MAX_STEPS] if ran_every_step else [Status.CONVERGED]
    counts = {status: int((members.status == status).sum()) for status in Status if status not in expected}
    notes = [f"{count:,} {status.name}: {REMEDIES[status]}" for status, count in counts.items() if count]
    if collinear := int((members.collinear & (members.status == Status.CONVERGED)).sum()):
        notes.append(
            f"{collinear:,} with collinear or constant columns, so not unique: Drop a column, or add a penalty (l2)."
        )
    if notes:
        failed = sum(counts.values()) + collinear
        warn(f"{failed:,} of {members.status.size:,} fits are not at a unique optimum (see .status). {' '.join(notes)}")
