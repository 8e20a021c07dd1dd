"""The public names. All else in the package may change between releases."""

from jaxlogreg.fitting.fit import fit, fit_formula, fit_gaussian
from jaxlogreg.fitting.solve import Solution, solve
from jaxlogreg.fitting.stream import fit_stream
from jaxlogreg.inference.posterior import Posterior
from jaxlogreg.interface.warning import FitWarning
from jaxlogreg.model.comparison import lr_test
from jaxlogreg.model.model import Model
from jaxlogreg.objective.group_lasso import GroupLasso
from jaxlogreg.objective.params import Params
from jaxlogreg.pure.derivatives import gradient, hessian, noise_scale
from jaxlogreg.pure.gradient_check import check_gradient
from jaxlogreg.pure.loss import logits, loss, margin_loss, predict_proba, squared_loss
from jaxlogreg.scores.curves import Entry
from jaxlogreg.solvers.status import Status
from jaxlogreg.sweeps.loading import load
from jaxlogreg.sweeps.many import Fits, Resamples, bootstrap, fit_many
from jaxlogreg.sweeps.probes.result import Sweeps
from jaxlogreg.sweeps.probes.sweep_many import sweep_many
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.sweep import sweep
from jaxlogreg.training.rules.gradient_descent import GradientDescent

__all__ = [
    "Entry",
    "FitWarning",
    "Fits",
    "GradientDescent",
    "GroupLasso",
    "Model",
    "Params",
    "Posterior",
    "Resamples",
    "Solution",
    "Status",
    "SweepResult",
    "Sweeps",
    "bootstrap",
    "check_gradient",
    "fit",
    "fit_formula",
    "fit_gaussian",
    "fit_many",
    "fit_stream",
    "gradient",
    "hessian",
    "load",
    "logits",
    "loss",
    "lr_test",
    "margin_loss",
    "noise_scale",
    "predict_proba",
    "solve",
    "squared_loss",
    "sweep",
    "sweep_many",
]
