"""Plots, for the `plot` extra. Each draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from jaxlogreg.plots.curves import batch_scaling, learning_curves, loss_curves
from jaxlogreg.plots.grids import coefficient_path, heat_map, layer_curves, validation_curve
from jaxlogreg.plots.models import calibration, coefficients, decision_boundary

__all__ = [
    "batch_scaling",
    "calibration",
    "coefficient_path",
    "coefficients",
    "decision_boundary",
    "heat_map",
    "layer_curves",
    "learning_curves",
    "loss_curves",
    "validation_curve",
]
