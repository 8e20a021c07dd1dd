"""Does a device give the right answers? Each case runs there in float32, and on the CPU in float64."""

import os
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow
import scipy.sparse

import jaxlogreg as jlr
from benchmarks import workloads

ALLOWED = 1e-3  # of the largest value
X, Y = workloads.dense(4000, 8)
Y3 = workloads.dense(4000, 8, classes=3)[1]
TIMED = np.c_[X[:, 1:], 1.7e9 + 86_400 * X[:, 0]].astype(np.float32)  # with a Unix time


def _held_out_losses(dtype: Any, grid: dict[str, Any]) -> Any:
    rows = X.astype(dtype)
    run = {"solver": optax.adam, "epochs": 3, "reduction": "mean", "validation": (rows[3000:], Y3[3000:])}
    return jlr.sweep(rows[:3000], Y3[:3000], grid, refit=False, **run).scores["log_loss"]


def training_sweep(dtype: Any) -> Any:
    return _held_out_losses(dtype, {"learning_rate": [0.003, 0.01, 0.03], "batch_size": [100]})


def study_of_batch_size(dtype: Any) -> Any:
    return _held_out_losses(dtype, {"learning_rate": [0.01], "batch_size": [50, 500]})


def solve_under_vmap(dtype: Any) -> Any:
    with jax.enable_x64(dtype == np.float64):
        fit_each = jax.jit(jax.vmap(lambda X, y: jlr.solve(X, y, l2=1.0).params.coef))
        return np.asarray(fit_each(X.astype(dtype).reshape(20, 200, -1), Y.astype(np.int32).reshape(20, 200)))


def sweep_many(dtype: Any) -> Any:
    found = jlr.sweep_many(np.stack([X, abs(X)]).astype(dtype), np.c_[Y, Y3 > 0], {"l2": [1.0, 30.0]}, cv=2)
    return found.best_scores["log_loss"]


def exact_fit(dtype: Any) -> Any:
    rows, labels = workloads.dense(100_000, 128)  # enough for an accelerator to compile the solver's loop
    return jlr.fit(rows.astype(dtype), labels, l2=1.0).coef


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


CASES = {
    "a training sweep": training_sweep,
    "a study of batch size": study_of_batch_size,
    "solve under vmap": solve_under_vmap,
    "sweep_many": sweep_many,
    "a large exact fit": exact_fit,
    "probabilities, with a Unix time": probabilities,
    "standard errors": standard_errors,
    "three classes": three_classes,
    "sparse rows": sparse_rows,
    "categories": categories,
    "an L1 path with folds": l1_path_with_folds,
    "a stream": stream,
}


def error_of(case: Callable[[Any], Any]) -> float:
    """Return the largest error, as a share of the largest value. A case that raises has an infinite error."""
    try:
        with jax.default_device("cpu"):
            expected = case(np.float64)
        with jax.default_device(jax.devices()[0]):  # or a small fit would run in NumPy
            return float(abs(case(np.float32) - expected).max() / abs(expected).max())
    except Exception:
        traceback.print_exc()
        return np.inf


def errors() -> dict[str, float]:
    """The cases go side by side, since nearly all their time is compilation."""
    warnings.simplefilter("ignore", jlr.FitWarning)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(CASES, pool.map(error_of, CASES.values()), strict=True))
