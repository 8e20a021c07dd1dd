"""Parameters that were found elsewhere."""

from typing import Any

import numpy as np

from jaxlogreg.inputs.encoding import Column, Encoding
from jaxlogreg.inputs.numbers import finite_numbers
from jaxlogreg.objective.params import Params


def read_params(params: Any, classes: Any, feature_names: Any) -> tuple[Params, np.ndarray, Encoding]:
    """The parameters are copied."""
    if not (isinstance(params, tuple) and len(params) == 2):
        raise ValueError(f"params must be a Params(coef, intercept), but is {type(params).__name__}")
    coef, intercept = (finite_numbers(part, name).copy() for part, name in zip(params, Params._fields, strict=True))
    if not (coef.ndim == 1 or (coef.ndim == 2 and len(coef) > 2)) or intercept.shape not in ((), coef.shape[:-1]):
        raise ValueError(
            "coef and intercept must have shapes (D,) and (), or for K > 2 classes (K, D) and (K,), "
            f"but have {coef.shape} and {intercept.shape}"
        )
    n_classes, n_features = len(coef) if coef.ndim == 2 else 2, coef.shape[-1]
    labels = np.array(_distinct(range(n_classes) if classes is None else classes, n_classes, "classes"))
    encoding = Encoding(n_features)
    if feature_names is not None:
        encoding = Encoding.of(list(map(Column, _distinct(map(str, feature_names), n_features, "feature_names"))))
    return Params(coef, (intercept + np.zeros(coef.shape[:-1]))[()]), labels, encoding


def _distinct(values: Any, count: int, name: str) -> list[Any]:
    values = list(values)
    if not len(values) == len(set(values)) == count:
        raise ValueError(f"{name} must hold {count} different values, but holds {len(set(values))} in {len(values)}")
    return values
