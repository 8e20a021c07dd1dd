"""`fit`, `fit_formula` and `fit_gaussian`."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from jaxlogreg.checkpoints.store import Checkpoint
from jaxlogreg.data.observations import row_shards
from jaxlogreg.fitting.agreement import agreed_request
from jaxlogreg.fitting.diagnosis import name_columns
from jaxlogreg.fitting.finish import device_names, finish, null_deviance
from jaxlogreg.fitting.outcome import Outcome, reported
from jaxlogreg.fitting.prepare import Arrangement, Inputs, prepare, shuffled_if_streamed
from jaxlogreg.fitting.single import ExactFit, SingleFit, TrainedFit
from jaxlogreg.fitting.uncertainty import Uncertainty
from jaxlogreg.inference.gaussian import gaussian_theta
from jaxlogreg.inputs.dataset import Dataset, read_dataset
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.request import Request, takes_a_request
from jaxlogreg.inputs.strengths import read_penalty
from jaxlogreg.inputs.validation import curve_scores, read_validation, with_curves, with_records
from jaxlogreg.interface.types import ArrayLike, ByFeature, Features, FitKeywords, FormulaKeywords, Targets
from jaxlogreg.interface.warning import warn
from jaxlogreg.model.model import Model
from jaxlogreg.model.predictor import Statistics
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import from_theta
from jaxlogreg.objective.penalty import Penalty
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.runtime.timing import stopwatch
from jaxlogreg.scores.held_out import HeldOut
from jaxlogreg.solvers.planning import check_combination, check_hessian_fits
from jaxlogreg.solvers.status import UNUSABLE, Status


@takes_a_request
def fit(
    X: Features, y: Targets | None, l2: ByFeature = 0.0, l1: ByFeature = 0.0, **keywords: Unpack[FitKeywords]
) -> Model:
    """Fit one logistic regression, by minimising Σ weight · cross-entropy + (l2 / 2) ‖w‖² + l1 ‖w‖₁.

    By default an exact solver goes to the optimum. With an optax optimiser as its `solver`, the fit is a training run.
    Bad input raises `ValueError`. A fit that is not at a unique optimum gives a `FitWarning`.

    Args:
        X: The (N, D) features: an array, a tensor, a SciPy sparse matrix or a data frame.
        y: The (N,) labels, of any sortable kind. Or proportions in [0, 1], or (N, K) soft labels.

    Returns:
        A `Model`.

    >>> model = fit([[0.0], [0.0], [0.0], [1.0], [1.0], [1.0]], ["no", "no", "yes", "no", "yes", "yes"])
    >>> model.predict_proba([[1.0]]).round(3)
    array([[0.333, 0.667]])
    """
    with stopwatch() as timing, agreed_request("fit", keywords | {"l2": l2, "l1": l1}) as request:
        request.check()
        if request.checkpoint is not None and not request.first_order:
            raise ValueError("checkpoint is for a first-order solver, or for fit_stream: leave it out of an exact fit")
        if request.clusters is not None and request.covariance is None:
            raise ValueError("clusters needs covariance='sandwich'")
        processes = processes_of(request.mesh)
        inputs = Inputs.in_memory(read_dataset(X, y, request, processes, on_device=request.mesh is None), processes)
        with ExitStack() as stack:
            prepared = prepare_fit(stack, inputs, request)
            model = prepared.model_of(prepared.fit.run())
        return replace(model, timing=timing())


class PreparedFit(NamedTuple):
    """A fit, and what is needed to make a model of its outcome."""

    fit: SingleFit
    dataset: Dataset
    uncertainty: Uncertainty | None

    def model_of(self, outcome: Outcome) -> Model:
        """Return the model. Raise `ValueError` if the fit has failed because X is not finite."""
        if outcome.status in UNUSABLE:  # a run first meets a NaN in X as if it had diverged
            refuse_non_finite(self.dataset.observations.X, self.dataset.encoding)
        return finish(outcome, self.dataset, self.uncertainty)


def prepare_fit(stack: ExitStack, inputs: Inputs, request: Request) -> PreparedFit:
    """Prepare one fit to rows that have been read, in memory or from a stream.

    The fit's files stay open, and its settings of JAX stay in force, for as long as `stack` does.
    """
    dataset, is_spread = inputs.dataset, request.mesh is not None
    spec = dataset.spec(request)
    penalty = read_penalty(request, dataset.encoding)
    inputs = replace(inputs, validation=read_validation(request, dataset)[0])
    request = with_records(with_curves(request).for_rows(inputs.n_rows), spec, dataset.encoding.n_features)
    uncertainty = Uncertainty.of(request, dataset, penalty)
    if request.clusters is not None and (is_spread or row_shards(dataset.observations.X)):
        raise ValueError("clusters needs all the rows on one device: leave out mesh, and do not shard X")

    arrangement = Arrangement(is_spread, with_class_weights=True, padded=request.batch_size is None)
    stack.enter_context(spec.placement.arithmetic())
    data, validation, checkpoint = prepare(stack, inputs, request, spec, arrangement, Checkpoint)
    data = shuffled_if_streamed(stack, data, [request], request.seed)
    held_out = HeldOut(validation, curve_scores(request, dataset)) if validation else None
    kind = TrainedFit if request.first_order else ExactFit
    return PreparedFit(kind(data, held_out, penalty, request, dataset, checkpoint), dataset, uncertainty)


def fit_formula(formula: str, frame: Features, **keywords: Unpack[FormulaKeywords]) -> Model:
    """Fit the terms of a formula such as "y ~ np.log(a) * C(b) + bs(c, df=4)". It needs the `formula` extra.

    The model predicts from frames, with the training rows' levels and knots. "successes + failures ~ ..." gives
    counts. `sample_weight`, `offset`, `trials` and `clusters` may name columns, and `validation` may be a frame.
    By default it has standard errors where they are valid and cheap, and with `clusters` they are cluster-robust.
    """
    if isinstance(keywords.get("solver", "auto"), str):
        keywords.setdefault("covariance", "auto" if keywords.get("clusters") is None else "sandwich")
    return fit(frame, None, formula=formula, **keywords)


def fit_gaussian(
    X: Features,
    y: Targets,
    *,
    sample_weight: ArrayLike | None = None,
    class_weight: Any = None,
    categorical: Any = None,
) -> Model:
    """Fit the generative classifier (LDA) in closed form: Gaussian classes that share a covariance.

    Bayes' rule turns it into a logistic model, so the result is a `Model`, whose `objective` is its cross-entropy.

    >>> fit_gaussian([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1]).coef  # (5 - 1) / 1
    array([4.])
    """
    request = Request(sample_weight=sample_weight, class_weight=class_weight, categorical=categorical)
    dataset = read_dataset(X, y, request)
    observations, encoding, spec = dataset.weighted(), dataset.encoding, dataset.spec(request)
    check_combination(spec.n_classes, Penalty(0.0), request)
    check_hessian_fits(encoding.n_features, "fit_gaussian", "use fit")
    refuse_non_finite(observations.X, encoding)
    likelihood, classes = likelihood_for(spec.n_classes), dataset.classes
    with spec.placement.arithmetic():
        rows = observations.place(spec)
        rows = rows.centred(centre := rows.typical_row())
        theta, flat = gaussian_theta(rows, likelihood)
        objective = rows.total(loss_and_gradient, likelihood, theta)[0].item()
    notes = []
    if flat.any():
        notes.append(
            f"Within the classes, {name_columns(flat, encoding)} do not vary or are collinear, "
            "and that direction is ignored: drop one."
        )
        warn(notes[0])
    coef, intercept = from_theta(reported(theta, centre, Penalty(0.0))[0])
    class_weights = classes.totals * (1 if classes.factors is None else classes.factors)
    statistics = Statistics(
        estimate="Gaussian classes",
        rows=dataset.n_rows,
        weight=float(classes.totals.sum()),
        intercept=True,
        n_parameters=(spec.n_classes - 1) * (encoding.n_features + 1),
        deviance=2 * objective,
        null_deviance=null_deviance(class_weights, intercept=True),
        device=spec.placement.device_kind,
        devices=device_names(rows),
        notes=tuple(notes),
    )
    return Model(
        coef=np.ascontiguousarray(coef),
        intercept=intercept[()],
        classes=classes.labels,
        status=Status.CONVERGED,
        steps=0,
        objective=objective,
        history=None,
        statistics=statistics,
        _encoding=encoding,
        _posterior="fit_gaussian does not maximise the logistic likelihood; use fit",
    )
