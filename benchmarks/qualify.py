"""Checks the default device's answers, then measures it. The report is Markdown, for docs/benchmarks.md.

Each part has a fresh process, so its first call is a real one. Data are on the device before the clock starts.
"""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from benchmarks import device_peers, workloads
from benchmarks.answers import answers
from benchmarks.harness import apart, best_time, chosen_sections, clocked, machine, markdown, time_to_accuracy
from jaxlogreg import placement
from jaxlogreg.inputs.dataset import read_dataset
from jaxlogreg.objective.likelihoods import Bernoulli
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.solvers.request import Request

REPORT = Path("results/qualify.md")
Rows = list[dict[str, Any]]


def placed(X: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    return jax.block_until_ready((jnp.asarray(X), jnp.asarray(y, np.int32)))


def calls(name: str, run: Callable[[], Any]) -> dict[str, Any]:
    first, result = clocked(run)
    converged = np.asarray(result.status) == jlr.Status.CONVERGED
    figures = {"first call, s": first, "repeat, s": best_time(run), "most steps": int(np.max(result.steps))}
    return {"call": name, **figures, "converged": f"{converged.sum()} of {converged.size}"}


def passes(rows: int, columns: int, block_megabytes: list[int]) -> Rows:
    """The loss and its gradient, with X counted once, beside a plain sum of X. A CPU has one size of block."""
    X, y = placed(*workloads.dense(rows, columns))
    add_up, dataset = jax.jit(jnp.sum), read_dataset(X, y, Request(), on_device=True)
    plain, data, table = best_time(lambda: add_up(X)), dataset.observations.place(dataset.spec(Request())), []
    data = replace(data, centre=data.typical_row())
    for megabytes in block_megabytes if data.placement.accelerated else [None]:
        with mock.patch.object(placement, "ACCELERATOR_BLOCK_BYTES", megabytes and megabytes << 20):
            seconds = best_time(lambda: data.total(loss_and_gradient, Bernoulli(), np.full((1, 1, columns + 1), 0.01)))
        speeds = {"GB/s": X.nbytes / seconds / 1e9, "a plain sum's GB/s": X.nbytes / plain / 1e9}
        table.append({"block, MB": megabytes or "", "pass, s": seconds, **speeds, "share": plain / seconds})
    return table


def fit(rows: int, columns: int) -> Rows:
    X, y = placed(*workloads.dense(rows, columns))
    return [calls(f"one fit, {rows:,} x {columns}", lambda: jlr.fit(X, y, l2=1.0))]


def sweep(rows: int, columns: int, strengths: int, folds: int) -> Rows:
    (X, y), grid = placed(*workloads.dense(rows, columns)), {"l2": np.geomspace(1e-2, 1e6, strengths)}
    warnings.filterwarnings("ignore", "The best setting")
    return [
        calls(f"{strengths} strengths x {folds} folds, {rows:,} x {columns}", lambda: jlr.sweep(X, y, grid, cv=folds))
    ]


def probe(rows: int, columns: int, classes: int) -> Rows:
    X, y = placed(*workloads.embeddings(rows, columns, classes))
    return [calls(f"{classes:,} classes, {rows:,} x {columns}", lambda: jlr.fit(X, y, l2=100.0))]


def peers(rows: int, columns: int) -> Rows:
    """Repeats, to a gap of 1e-6."""
    warnings.simplefilter("ignore")
    X, y = workloads.dense(rows, columns)
    there = placed(X, y)
    least = workloads.objective(X, y, *jlr.fit(X.astype(float), y, l2=1.0, solver="newton").params)

    def gap(found: Any) -> float:
        return workloads.objective(X, y, *found) / least - 1

    ours = time_to_accuracy(lambda tol: jlr.fit(*there, l2=1.0, tol=tol).params, (1e-6, 1e-7, 1e-8), gap)
    times = {name: time_to_accuracy(*entry, gap) for name, entry in device_peers.installed(X, y).items()}
    return [
        {f"{rows:,} x {columns}": name, "seconds": seconds, "times ours": seconds / ours}
        for name, seconds in ({"jaxlogreg": ours} | times).items()
    ]


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need some of the card
    os.environ.setdefault("SCIPY_ARRAY_API", "1")  # for scikit-learn on it
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    sections, size = chosen_sections(__doc__), "cpu" if apart(jax.default_backend) == "cpu" else "accelerator"
    REPORT.parent.mkdir(exist_ok=True)
    with REPORT.open("w", encoding="utf-8") as report:

        def publish(title: str, rows: Rows) -> None:
            for file in (report, None):
                print(markdown(title, rows), file=file, flush=True)

        print(f"### {apart(machine)}", file=report)
        publish("Largest errors against float64", checked := apart(answers))
        if not all(row["right"] for row in checked):
            raise SystemExit("This device gives wrong answers, so its speed was not measured.")
        parts = {part.__name__: part for part in (passes, fit, sweep, probe, peers)}
        for name, sizes in sections.items():
            publish(name.capitalize(), apart(parts[name], **sizes[size]))
    print(f"\nThe report is in {REPORT}")


if __name__ == "__main__":
    main()
