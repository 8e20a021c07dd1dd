"""What the benchmarks share: their arguments, their clock and their tables."""

import argparse
import multiprocessing
import os
import time
import tomllib
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import jax

GAP = 1e-6  # every contender must come this near the optimum, as a share of the objective


def chosen_sections(description: str | None) -> dict[str, Any]:
    """Return `read_sections`, and print what machine they will run on."""
    sections = read_sections(description)
    print(apart(machine), flush=True)  # so that this process leaves the device to those that measure
    return sections


def read_sections(description: str | None) -> dict[str, Any]:
    """Return the sections of the config that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", type=Path)
    parser.add_argument("sections", nargs="*", help="of the config; all by default")
    arguments = parser.parse_args()
    config = tomllib.loads(arguments.config.read_text())
    if strangers := set(arguments.sections) - config.keys():
        parser.error(f"{arguments.config} has no {sorted(strangers)}; it has {list(config)}")
    warnings.simplefilter("ignore")  # peers complain of the loose tolerances that are tried first
    return {name: config[name] for name in arguments.sections or config}


def machine() -> str:
    return f"{jax.devices()[0].device_kind} x {jax.device_count()}, {os.cpu_count()} cores, JAX {jax.__version__}"


def full_precision() -> str | None:
    """Return the precision at which a peer keeps all of float32's digits. On a CPU the default does, and is quicker."""
    return None if jax.default_backend() == "cpu" else "highest"


def start_pytorch() -> None:
    """Load what PyTorch would load on the clock, at an optimiser's first step and at a GPU's first product."""
    import torch

    weights = torch.ones((2, 2), device="cuda" if jax.default_backend() == "gpu" else "cpu", requires_grad=True)
    (weights @ weights).sum().backward()
    torch.optim.SGD([weights], 1.0).step()


def clocked(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def best_time(run: Callable[[], Any], budget: float = 4.0) -> float:
    """The best of up to five runs: fewer where they are long."""
    times = [clocked(run)[0]]
    while len(times) < 5 and sum(times) < budget:
        times.append(clocked(run)[0])
    return min(times)


def apart(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call the function in a fresh interpreter, which has imported and compiled nothing."""
    return in_a_new_process(multiprocessing.get_context("spawn"), function, *args, **keywords)


def in_a_new_process(context: BaseContext, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call the function in a process that the context starts. Raise `BrokenProcessPool` if that process dies."""
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args, **keywords).result()


def time_to_accuracy(run: Callable[[Any], Any], tolerances: Iterable[Any], gap: Callable[[Any], float]) -> float:
    """At the loosest tolerance that reaches `GAP`, without compilation. Infinite if none does."""
    for tolerance in tolerances:
        seconds, result = clocked(lambda: run(tolerance))  # noqa: B023
        if gap(result) <= GAP:
            return min(seconds, best_time(lambda: run(tolerance)))  # noqa: B023
    return float("inf")


def compared(theirs: Iterable[float], ours: Iterable[float]) -> dict[str, float]:
    """Return a race's columns of times, given the peer's and our (first call, repeat)."""
    (their_first, their_repeat), (first, repeat) = theirs, ours
    return {
        "the peer's first call": their_first,
        "ours": first,
        "times faster": their_first / first,
        "its repeat": their_repeat,
        "our repeat": repeat,
        "times faster again": their_repeat / repeat,
    }


def markdown(title: str, rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(["", title, "", *(f"| {' | '.join(line)} |" for line in lines)])
