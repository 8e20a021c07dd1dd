"""Checks the default device's answers, then measures it. The report is Markdown, for docs/benchmarks.md.

Each part has a fresh process, so its first call is a real one. Data are made on the device before the clock starts.
"""

import functools
import itertools
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from benchmarks import device_data, device_peers, training
from benchmarks.answers import answers
from benchmarks.harness import apart, best_time, chosen_sections, clocked, machine, markdown, time_to_accuracy
from jaxlogreg.inputs.dataset import read_dataset
from jaxlogreg.inputs.request import Request
from jaxlogreg.objective.likelihoods import Bernoulli
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.runtime import costs

REPORT = Path("results/qualify.md")
_SECONDS_EACH = 30  # after which a contender tries no tighter setting, so that the whole takes under ten minutes
Rows = list[dict[str, Any]]


def passes(rows: int, columns: int, block_megabytes: list[int]) -> Rows:
    """The loss and its gradient, with X counted once, beside a plain sum of X. A CPU has one size of block."""
    X, y = device_data.problem(rows, columns)
    add_up, dataset = jax.jit(jnp.sum), read_dataset(X, y, Request(), on_device=True)
    plain, data, table = best_time(lambda: add_up(X)), dataset.observations.place(dataset.spec(Request())), []
    data = replace(data, centre=data.typical_row())
    for megabytes in block_megabytes if data.placement.accelerated else [None]:
        with mock.patch.object(costs, "ACCELERATOR_BLOCK_BYTES", megabytes and megabytes << 20):
            seconds = best_time(lambda: data.total(loss_and_gradient, Bernoulli(), np.full((1, 1, columns + 1), 0.01)))
        speeds = {"GB/s": X.nbytes / seconds / 1e9, "a plain sum's GB/s": X.nbytes / plain / 1e9}
        table.append({"block, MB": megabytes or "", "pass, s": seconds, **speeds, "share": plain / seconds})
    return table


def race(rows: int, columns: int, classes: int = 2, strengths: int = 1) -> Rows:
    """Every contender reaches a gap of 1e-6 at every strength, or has infinite times."""
    warnings.simplefilter("ignore")
    X, y = device_data.problem(rows, columns, classes)
    l2 = np.geomspace(100.0 if strengths == 1 else 1e5, 1, strengths).tolist()

    def ours(tol: float | None) -> list[Any]:
        if strengths == 1:
            return [jlr.fit(X, y, l2=l2[0], tol=tol).params]
        found = jlr.sweep(X, y, {"l2": l2}, tol=tol, refit=False)
        return list(zip(found.coef[:, 0], found.intercept[:, 0], strict=True))

    def objectives(fits: list[Any]) -> np.ndarray:
        return np.array([device_data.objective(X, y, *fit, each) for fit, each in zip(fits, l2, strict=True)])

    least = functools.cache(lambda: objectives(ours(None)))
    contenders = {"jaxlogreg": (ours, (1e-6, 1e-7, 1e-8))} | device_peers.installed(X, y, classes, l2)
    times = {
        name: _times(*entry, lambda fits: max(objectives(fits) / least() - 1)) for name, entry in contenders.items()
    }
    title, (our_first, our_repeat) = f"{strengths} x {rows:,} x {columns}, {classes:,} classes", times["jaxlogreg"]
    return [
        {title: name, "first call, s": first, "over ours": first / our_first}
        | {"repeat, s": repeat, "repeat over ours": repeat / our_repeat}
        for name, (first, repeat) in times.items()
    ]


def _times(run: Callable[[Any], Any], settings: Sequence[Any], gap: Callable[[Any], float]) -> tuple[float, float]:
    """Return (first call, repeat). The first call is a repeat, plus what the very first run cost beyond its own."""
    start_up = clocked(lambda: run(settings[0]))[0] - clocked(lambda: run(settings[0]))[0]
    deadline = time.perf_counter() + _SECONDS_EACH
    repeat = time_to_accuracy(run, itertools.takewhile(lambda _: time.perf_counter() < deadline, settings), gap)
    return max(start_up, 0) + repeat, repeat


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need some of the GPU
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
        for name, sizes in sections.items():
            if name == "training":
                publish("Training", [training.race(title, **study) for title, study in sizes[size].items()])
            else:
                publish(name.capitalize(), apart(passes if name == "passes" else race, **sizes[size]))
    print(f"\nThe report is in {REPORT}")


if __name__ == "__main__":
    main()
