"""From a request to a batch, and what is said when members fail."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogreg.data.hosts import check_mesh
from jaxlogreg.data.observations import ModelSpec
from jaxlogreg.data.variant import Variant
from jaxlogreg.fitting.diagnosis import REMEDIES
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import read_init
from jaxlogreg.inputs.strengths import read_penalty, spread_of
from jaxlogreg.solvers.plan import runs_every_step
from jaxlogreg.solvers.request import Request
from jaxlogreg.solvers.status import UNUSABLE, Status
from jaxlogreg.sweeps.batch import Batch
from jaxlogreg.sweeps.members import Members, Setting
from jaxlogreg.sweeps.variants import Variants
from jaxlogreg.warning import warn


def read_rows(X: Any, y: Any, request: Request) -> Dataset:
    check_mesh(request.mesh)
    if request.mesh is not None and request.mesh.is_multi_process:
        raise ValueError("a batch spreads over the devices of one process, and this mesh spans several")
    dataset = read_dataset(X, y, request)
    refuse_non_finite(dataset.observations.X, dataset.encoding)
    return dataset


def read_setting(request: Request, encoding: Encoding) -> Setting:
    request.check()
    return Setting(read_penalty(request, encoding), request)


def make_batch(request: Request, dataset: Dataset, spec: ModelSpec, variants: Variants, padded: bool) -> Batch:
    """This places the rows. Minibatches are drawn from them all, and so allow none to be `padded` on."""
    rows = dataset.observations.place(spec, padded)
    if dataset.classes.factors is not None:
        rows = replace(rows, variant=Variant(np.int32(0), factors=dataset.classes.factors))
    return Batch(
        rows.centred(rows.typical_row()) if spec.intercept and not request.first_order else rows,
        spec.n_classes,
        replace(variants, balanced=isinstance(request.class_weight, str)),
        dataset.totals,
        init=read_init(request.init, dataset.classes.labels, dataset.encoding.n_features),
        max_members=request.max_members,
        mesh=request.mesh,
        spread=spread_of(rows) if request.standardize else None,
    )


def warn_of_failures(members: Members, settings: list[Setting]) -> None:
    """One warning for the whole batch."""
    as_asked = np.array([runs_every_step(options) for _, options in settings])[:, None] & (
        members.status == Status.MAX_STEPS
    )
    lacking = members.lacking.any(-1) & ~np.isin(members.status, UNUSABLE)
    counts = {status: int(((members.status == status) & ~as_asked & ~lacking).sum()) for status in REMEDIES}
    notes = [f"{count:,} {status.name}: {REMEDIES[status]}" for status, count in counts.items() if count]
    if lacking.any():
        notes.append(
            f"{lacking.sum():,} on rows that lack a class, which no penalty mends: Merge or drop rare classes."
        )
    if collinear := int((members.collinear & (members.status == Status.CONVERGED)).sum()):
        notes.append(
            f"{collinear:,} with collinear or constant columns, so not unique: Drop a column, or add a penalty (l2). "
            "If X has its own intercept column, pass fit_intercept=False."
        )
    if notes:
        failed = sum(counts.values()) + int(lacking.sum()) + collinear
        warn(f"{failed:,} of {members.status.size:,} fits are not at a unique optimum (see .status). {' '.join(notes)}")
