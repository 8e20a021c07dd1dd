"""Time and peak memory as problems grow. Each measurement has a process of its own. It needs Linux."""

import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import apart, best_time, chosen_sections, clocked, markdown


def gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def in_memory(rows: int, columns: int) -> dict[str, Any]:
    """Extra memory is the first fit's peak, compiler included, over what was held before it."""
    X, y = workloads.dense(rows, columns)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = gigabytes("VmRSS")
    jlr.fit(X, y, l2=1.0)
    extra = gigabytes("VmHWM") - before
    return {
        "rows": rows,
        "X GB": X.nbytes / 1e9,
        "extra GB": extra,
        "seconds": best_time(lambda: jlr.fit(X, y, l2=1.0)),
    }


def stream(rows: int, columns: int, chunk_rows: int) -> dict[str, Any]:
    """From a file of distinct rows, with standard errors."""
    coef, passes = np.random.default_rng(0).standard_normal(columns, np.float32) / np.sqrt(columns), []
    with tempfile.TemporaryFile() as file:
        for seed in range(rows // chunk_rows):
            X = workloads.dense(chunk_rows, columns, seed=seed)[0]
            np.save(file, X)
            np.save(file, X @ coef + np.random.default_rng([1, seed]).logistic(size=chunk_rows) > 0)

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            passes.append(file.seek(0))
            return ((np.load(file), np.load(file)) for _ in range(rows // chunk_rows))

        seconds, model = clocked(lambda: jlr.fit_stream(chunks, l2=1.0, covariance="laplace"))
    errors = (model.coef - coef) / model.posterior.stderr.coef
    figures = {
        "passes": len(passes),
        "peak GB": gigabytes("VmHWM"),
        "seconds": seconds,
        "rms z from truth": float(np.sqrt(np.mean(errors**2))),
    }
    return {"rows": rows, "status": model.status.name} | figures


def devices(count: int, rows: int, columns: int) -> dict[str, Any]:
    """With X already sharded. CPU devices share the host's cores, so there it shows overhead and not speed-up."""
    jax.config.update("jax_num_cpu_devices", count)
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("rows",))
    X, y = workloads.dense(rows, columns)
    placed = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    steps = jlr.fit(placed, y, l2=1.0, mesh=mesh).steps
    return {"devices": mesh.size, "steps": steps, "seconds": best_time(lambda: jlr.fit(placed, y, l2=1.0, mesh=mesh))}


def probe(classes: int, rows: int, columns: int, strengths: int) -> dict[str, Any]:
    X, y = workloads.embeddings(rows, columns, classes)
    seconds, result = clocked(lambda: jlr.sweep(X, y, {"l2": np.geomspace(10, 1e4, strengths)}, refit=False))
    converged = int((result.status == jlr.Status.CONVERGED).sum())
    return {
        "classes": classes,
        "converged": converged,
        "most steps": int(result.steps.max()),
        "peak GB": gigabytes("VmHWM"),
        "seconds": seconds,
    }


def curves(classes: int, rows: int, columns: int, steps: int) -> dict[str, Any]:
    """250 runs of Adam with their histories, and again with curves at every step on a fifth of the rows."""
    X, y = workloads.embeddings(rows, columns, classes)
    cut, grid = rows * 4 // 5, {"learning_rate": np.geomspace(1e-3, 0.3, 25), "l2": np.geomspace(0.01, 100, 10)}
    run = {"solver": optax.adam, "tol": 0, "max_steps": steps, "history": True, "refit": False}
    without, with_curves = (
        best_time(functools.partial(jlr.sweep, X[:cut], y[:cut], grid, validation=held, **run), budget=30)
        for held in (None, (X[cut:], y[cut:]))
    )
    return {"classes": classes, "history, s": without, "with curves, s": with_curves, "ratio": with_curves / without}


def effects(rows: int, columns: int) -> dict[str, Any]:
    """Marginal effects with their errors, beside the fit with its covariance."""
    X, y = workloads.dense(rows, columns)
    model = jlr.fit(X, y, covariance="laplace")
    Path("/proc/self/clear_refs").write_text("5")
    before = gigabytes("VmRSS")
    seconds = best_time(lambda: model.marginal_effects(X))
    figures = {"rows": rows, "X GB": X.nbytes / 1e9, "extra GB": gigabytes("VmHWM") - before, "effects, s": seconds}
    return figures | {"fit, s": best_time(lambda: jlr.fit(X, y, covariance="laplace"))}


if __name__ == "__main__":
    sections = {section.__name__: section for section in (in_memory, stream, devices, probe, curves, effects)}
    for name, settings in chosen_sections(__doc__).items():
        sizes = settings.pop("sizes")
        print(markdown(name, [apart(sections[name], size, **settings) for size in sizes]), flush=True)
