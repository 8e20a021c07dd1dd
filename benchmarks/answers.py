"""Does a device give the right answers? Each case runs there in float32, and in NumPy in float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow
import scipy.sparse

import jaxlogreg as jlr
from benchmarks import workloads

ALLOWED = 1e-3  # of the largest value
X, Y = workloads.dense(4000, 8)
Y3 = workloads.dense(4000, 8, classes=3)[1]
TIMED = np.c_[X[:, 1:], 1.7e9 + 86_400 * X[:, 0]].astype(np.float32)  # with a Unix time


def probabilities(dtype: Any) -> Any:
    rows = TIMED.astype(dtype)
    return jlr.fit(rows, Y).predict_proba(jnp.asarray(rows) if dtype == np.float32 else rows)


def standard_errors(dtype: Any) -> Any:
    return jlr.fit(TIMED.astype(dtype), Y, covariance="sandwich").posterior.stderr.coef * TIMED.std(0)


def three_classes(dtype: Any) -> Any:
    return jlr.fit(X.astype(dtype), Y3, l2=1.0).coef


def sparse_rows(dtype: Any) -> Any:
    return jlr.fit(scipy.sparse.csr_array(X * (X > 0), dtype=dtype), Y, l2=1.0).coef


def categories(dtype: Any) -> Any:
    return jlr.fit(pyarrow.table({"x": X[:, 0].astype(dtype), "band": X[:, 7].round().astype(str)}), Y, l2=1.0).coef


def l1_path_with_folds(dtype: Any) -> Any:
    return jlr.sweep(X.astype(dtype), Y, {"l1": [1.0, 30.0]}, cv=2, refit=False).coef


def stream(dtype: Any) -> Any:
    return jlr.fit_stream(lambda: zip(np.split(X.astype(dtype), 2), np.split(Y, 2), strict=True), l2=1.0).coef


def error_of(case: Callable[[Any], Any]) -> float:
    expected = case(np.float64)  # so small that it runs in NumPy, unless a device is named
    with jax.default_device(jax.devices()[0]):
        return float(abs(case(np.float32) - expected).max() / abs(expected).max())


def answers() -> list[dict[str, Any]]:
    cases = probabilities, standard_errors, three_classes, sparse_rows, categories, l1_path_with_folds, stream
    errors = {case.__name__.replace("_", " "): error_of(case) for case in cases}
    return [{"case": name, "error": error, "right": error <= ALLOWED} for name, error in errors.items()]
