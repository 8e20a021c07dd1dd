"""Logistic regression on JAX. The public names are listed in `jaxlogreg.api`."""

from jaxlogreg.api import *  # noqa: F403
from jaxlogreg.api import __all__ as __all__

__version__ = "0.3.0"
