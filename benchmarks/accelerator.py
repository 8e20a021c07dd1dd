"""How precision, the batch size and the number of fits change the speed on the default device, or on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import best_time, chosen_sections, clocked, markdown


def on_device(rows: int, columns: int, dtype: str = "float32") -> tuple[Any, Any]:
    X, y = workloads.dense(rows, columns)
    return jax.block_until_ready((jnp.asarray(X, dtype), jnp.asarray(y, np.int8)))


def compile_and_run(run: Callable[[], Any]) -> tuple[float, float]:
    """Compile time is the first call's, less a later call's."""
    jax.clear_caches()
    first = clocked(run)[0]
    later = best_time(run)
    return max(first - later, 0.0), later


def precisions(rows: int, columns: int, pairs: list[list[str]]) -> list[dict[str, Any]]:
    table = []
    for dtype, precision in pairs:
        X, y = on_device(rows, columns, dtype)
        compiling, seconds = compile_and_run(lambda: jlr.fit(X, y, l2=1.0, precision=precision))  # noqa: B023
        table.append({"dtype": dtype, "precision": precision, "compile s": compiling, "fit s": seconds})
    return table


def minibatches(rows: int, columns: int, batch_sizes: list[int], steps: int) -> list[dict[str, Any]]:
    (X, y), table = on_device(rows, columns), []
    for size in batch_sizes:
        keywords = {"solver": optax.adam(0.01), "batch_size": size, "max_steps": steps, "tol": 0}
        compiling, seconds = compile_and_run(lambda: jlr.fit(X, y, **keywords))  # noqa: B023
        speeds = {"rows/s": steps * size / seconds, "GB/s": steps * size * columns * 4 / seconds / 1e9}
        table.append({"batch size": size, "compile s": compiling, "run s": seconds} | speeds)
    return table


def members(rows: int, columns: int, counts: list[int]) -> list[dict[str, Any]]:
    (X, y), table = on_device(rows, columns), []
    for count in counts:
        grid = {"l2": np.geomspace(1e-2, 1e4, count)}
        compiling, seconds = compile_and_run(lambda: jlr.sweep(X, y, grid, refit=False, tol=1e-6))  # noqa: B023
        table.append({"members": count, "compile s": compiling, "run s": seconds, "fits/s": count / seconds})
    return table


if __name__ == "__main__":
    sections = {section.__name__: section for section in (precisions, minibatches, members)}
    for name, settings in chosen_sections(__doc__).items():
        print(markdown(name, sections[name](**settings)), flush=True)
