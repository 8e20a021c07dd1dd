"""Logistic regression on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxlogreg.fitting.diagnosis import FitWarning
    from jaxlogreg.fitting.fit import fit, fit_gaussian
    from jaxlogreg.fitting.stream import fit_stream
    from jaxlogreg.inference.posterior import Posterior
    from jaxlogreg.model.file import load
    from jaxlogreg.model.model import Model
    from jaxlogreg.objective.check import check_gradient
    from jaxlogreg.objective.functions import gradient, hessian, loss, margin_loss, squared_loss
    from jaxlogreg.objective.params import Params
    from jaxlogreg.solvers.gradient_descent import GradientDescent
    from jaxlogreg.solvers.solve import Solution, solve
    from jaxlogreg.solvers.status import Status
    from jaxlogreg.sweeps.many import Fits, bootstrap, fit_many
    from jaxlogreg.sweeps.result import SweepResult
    from jaxlogreg.sweeps.sweep import sweep

# Names load on first use, so that `jaxlogreg --help` does not wait for JAX.
_MODULES = {
    "fitting.diagnosis": ["FitWarning"],
    "fitting.fit": ["fit", "fit_gaussian"],
    "fitting.stream": ["fit_stream"],
    "inference.posterior": ["Posterior"],
    "model.file": ["load"],
    "model.model": ["Model"],
    "objective.check": ["check_gradient"],
    "objective.functions": ["gradient", "hessian", "loss", "margin_loss", "squared_loss"],
    "objective.params": ["Params"],
    "solvers.gradient_descent": ["GradientDescent"],
    "solvers.solve": ["Solution", "solve"],
    "solvers.status": ["Status"],
    "sweeps.many": ["Fits", "bootstrap", "fit_many"],
    "sweeps.result": ["SweepResult"],
    "sweeps.sweep": ["sweep"],
}
__all__ = [
    "FitWarning", "Fits", "GradientDescent", "Model", "Params", "Posterior", "Solution", "Status", "SweepResult",
    "bootstrap", "check_gradient", "fit", "fit_gaussian", "fit_many", "fit_stream", "gradient", "hessian", "load",
    "loss", "margin_loss", "solve", "squared_loss", "sweep",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
