"""Time and peak memory as problems grow. Each measurement has a process of its own. It needs Linux."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import apart, best_time, chosen_sections, clocked, markdown
from jaxlogreg.sweeps.batch import Batch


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


def leave_one_out(classes: int, rows: int, columns: int, penalty: str, strengths: int) -> dict[str, Any]:
    """The time that cv="loo" adds to its fits."""
    X, y = workloads.dense(rows, columns, classes)
    grid, solve, fitting = {penalty: np.geomspace(1, 3000, strengths)}, Batch.solve, []

    def timed(batch: Batch, settings: Any) -> Any:
        seconds, results = clocked(lambda: solve(batch, settings))
        fitting.append(seconds)
        return results

    with mock.patch.object(Batch, "solve", timed):
        scoring = best_time(lambda: jlr.sweep(X, y, grid, cv="loo", refit=False), budget=10) - min(fitting)
    return {"classes": classes, "fits, s": min(fitting), "all else, s": scoring, "ratio": scoring / min(fitting)}


if __name__ == "__main__":
    sections = {section.__name__: section for section in (in_memory, stream, devices, leave_one_out)}
    for name, settings in chosen_sections(__doc__).items():
        sizes, section = settings.pop("sizes"), sections[settings.pop("kind", name)]
        print(markdown(name, [apart(section, size, **settings) for size in sizes]), flush=True)
