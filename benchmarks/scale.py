"""Time and peak memory as problems grow. Each measurement has a process of its own. It needs Linux."""

import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import apart, best_time, chosen_sections, clocked, markdown
from jaxlogreg.sweeps import conclusion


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


@contextmanager
def file_of_chunks(rows: int, coef: np.ndarray, chunk_rows: int) -> Iterator[mock.Mock]:
    """Yield a stream of distinct rows from a temporary file. It counts its calls, which are the passes."""
    with tempfile.TemporaryFile() as file:
        for seed in range(rows // chunk_rows):
            for part in _chunk(coef, chunk_rows, seed):
                np.save(file, part)

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            file.seek(0)
            return ((np.load(file), np.load(file)) for _ in range(rows // chunk_rows))

        yield mock.Mock(side_effect=chunks, spec=chunks)


def _chunk(coef: np.ndarray, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    X = workloads.dense(rows, len(coef), seed=seed)[0]
    return X, X @ coef + np.random.default_rng([1, seed]).logistic(size=rows) > 0


def _true_coef(columns: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(columns, np.float32) / np.sqrt(columns)


def stream(rows: int, columns: int, chunk_rows: int) -> dict[str, Any]:
    """One fit, with standard errors."""
    with file_of_chunks(rows, coef := _true_coef(columns), chunk_rows) as chunks:
        seconds, model = clocked(lambda: jlr.fit_stream(chunks, l2=1.0, covariance="laplace"))
    errors = (model.coef - coef) / model.posterior.stderr.coef
    figures = {
        "passes": chunks.call_count,
        "peak GB": gigabytes("VmHWM"),
        "seconds": seconds,
        "rms z from truth": float(np.sqrt(np.mean(errors**2))),
    }
    return {"rows": rows, "status": model.status.name} | figures


def stream_sweep(rows: int, columns: int, chunk_rows: int) -> dict[str, Any]:
    """Eight strengths solved exactly, and then eight rates of Adam for an epoch. The peak is that of both."""
    coef = _true_coef(columns)
    held_out = _chunk(coef, chunk_rows, seed=rows)
    sweeps = {
        "exact": {"grid": {"l2": np.geomspace(1, 1e5, 8)}},
        "Adam": {
            "grid": {"learning_rate": np.geomspace(1e-4, 0.1, 8)},
            "solver": optax.adam,
            "batch_size": 1024,
            "epochs": 1,
        },
    }
    figures: dict[str, Any] = {"rows": rows}
    with file_of_chunks(rows, coef, chunk_rows) as chunks:
        for name, keywords in sweeps.items():
            chunks.reset_mock()
            seconds = clocked(partial(jlr.sweep, chunks, None, validation=held_out, refit=False, **keywords))[0]
            figures |= {f"{name}: passes": chunks.call_count, f"{name}: seconds": seconds}
    return figures | {"peak GB": gigabytes("VmHWM")}


def devices(count: int, rows: int, columns: int) -> dict[str, Any]:
    """With X already sharded. CPU devices share the host's cores, so there it shows overhead and not speed-up."""
    jax.config.update("jax_num_cpu_devices", count)
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("rows",))
    X, y = workloads.dense(rows, columns)
    placed = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    steps = jlr.fit(placed, y, l2=1.0, mesh=mesh).steps
    return {"devices": mesh.size, "steps": steps, "seconds": best_time(lambda: jlr.fit(placed, y, l2=1.0, mesh=mesh))}


def probes(layers: int, rows: int, columns: int, targets: int) -> dict[str, Any]:
    """A study of layers that are mapped from a file. The file's pages do not count: the system may drop them."""
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as pool:
        H = np.memmap(file, np.float32, "w+", shape=(layers, rows, columns))
        H[:] = workloads.dense(rows, columns)[0]
        Y = H[0, :, :targets] + np.random.default_rng(0).logistic(size=(rows, targets)) > 0
        before = peak = gigabytes("RssAnon")
        study = pool.submit(clocked, lambda: jlr.sweep_many(H, Y, {"l2": np.geomspace(1, 1e5, 6)}, cv=3))
        while not study.done():
            peak = max(peak, gigabytes("RssAnon"))
            time.sleep(0.002)
    return {"file GB": H.nbytes / 1e9, "layer GB": H[0].nbytes / 1e9, "extra GB": peak - before, "s": study.result()[0]}


def leave_one_out(classes: int, rows: int, columns: int, penalty: str, strengths: int) -> dict[str, Any]:
    """The time that cv="loo" adds to its fits."""
    X, y = workloads.dense(rows, columns, classes)
    grid, solve, fitting = {penalty: np.geomspace(1, 3000, strengths)}, conclusion.fit_settings, []

    def timed(shared_data: Any, settings: Any) -> Any:
        seconds, results = clocked(lambda: solve(shared_data, settings))
        fitting.append(seconds)
        return results

    with mock.patch.object(conclusion, "fit_settings", timed):
        scoring = best_time(lambda: jlr.sweep(X, y, grid, cv="loo", refit=False), budget=10) - min(fitting)
    return {"classes": classes, "fits, s": min(fitting), "all else, s": scoring, "ratio": scoring / min(fitting)}


if __name__ == "__main__":
    sections = {each.__name__: each for each in (in_memory, stream, stream_sweep, devices, probes, leave_one_out)}
    for name, settings in chosen_sections(__doc__).items():
        sizes, section = settings.pop("sizes"), sections[settings.pop("kind", name)]
        print(markdown(name, [apart(section, size, **settings) for size in sizes]), flush=True)
