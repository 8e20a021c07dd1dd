"""Checks the default device's answers against the CPU's, and races it beside optax and PyTorch written by hand.

Each contender has a fresh process, so its first call is a real one, and its death ends nothing else. Data are made on
the device before the clock starts. The result is one table, in Markdown.
"""

import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from benchmarks import answers, exact_races, training
from benchmarks.harness import in_a_new_process, machine, markdown, read_sections
from jaxlogreg.interface.text import in_one_line

REPORT = Path("results/qualify.md")
MOST_SECONDS = 540  # for all the processes together
_OVER_AN_EQUAL_SHARE = 3  # of the time that is left, which one process may take

# Each job is forked from a server that has only imported the libraries, which can take longer than a job does.
_FRESH_PROCESSES = multiprocessing.get_context("forkserver")
_FRESH_PROCESSES.set_forkserver_preload(["benchmarks.answers", "benchmarks.exact_races", "torch", "torch._dynamo"])

Times = tuple[float, float] | str  # a first call and a repeat, or why there are none


class Runner:
    """Runs a known number of jobs, each in a fresh process, and all within a limit of time."""

    def __init__(self, n_jobs: int, seconds: float) -> None:
        self._jobs_left, self._deadline = n_jobs, time.monotonic() + seconds

    def run(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Return the function's result, or else a few words that say what became of its process."""
        began = time.monotonic()
        seconds = int((self._deadline - began) * min(1, _OVER_AN_EQUAL_SHARE / self._jobs_left))
        self._jobs_left -= 1
        if seconds < 1:
            return "out of time"
        try:
            return in_a_new_process(_FRESH_PROCESSES, _with_an_alarm, seconds, function, *args, **keywords)
        except BrokenProcessPool:
            return "out of time" if time.monotonic() - began >= seconds else "died"
        except Exception as error:  # of any kind, such as a lack of memory
            print(in_one_line(error), file=sys.stderr)
            return "failed"


def _with_an_alarm(seconds: int, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    signal.alarm(seconds)  # which ends the process, even inside compiled code
    return function(*args, **keywords)


def race(runner: Runner, names: list[str], settings: dict[str, Any]) -> dict[str, Times]:
    """Return each contender's times. The settings of an exact race name it, and any others are of training runs."""
    times: dict[str, Times] = {}
    least = None
    for name in names:
        if "race" in settings:
            found = runner.run(exact_races.contend, name, least, **settings)
            least = getattr(found, "least", least)
        else:
            found = runner.run(training.contend, name, **settings)
        times[name] = found if isinstance(found, str) else found[:2] if math.isfinite(found[1]) else "gap not reached"
        print(f"  {name}: {times[name]}", file=sys.stderr, flush=True)
    return times


def row_of(title: str, error: float | str, names: list[str], times: dict[str, Times]) -> dict[str, Any]:
    """Return a row of the table. Each ratio is to the faster peer, and a case that is not raced has no times."""
    row = {"workload": title, "error against the CPU": error}
    for index, call in enumerate(["first call", "repeat"]):
        seconds = {name: own if isinstance(own, str) else own[index] for name, own in times.items()}
        shown = [own if isinstance(own, str) else f"{own:.3g}" for own in seconds.values()]
        peers = [own for name, own in seconds.items() if name != "jaxlogreg" and not isinstance(own, str)]
        has_a_ratio = peers and not isinstance(seconds["jaxlogreg"], str)
        row[f"{call}, s: {', '.join(names)}"] = ", ".join(shown)
        row[f"{call}: times faster"] = min(peers) / seconds["jaxlogreg"] if has_a_ratio else ""
    return row


def _describe() -> tuple[str, str]:
    return machine(), jax.default_backend()


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of the GPU
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ.pop("JAX_DEFAULT_MATMUL_PRECISION", None)  # which PyTorch would not follow
    began, sections = time.monotonic(), read_sections(__doc__)
    description, backend = in_a_new_process(_FRESH_PROCESSES, _describe)  # this one leaves the device to the others
    names = ["jaxlogreg", "optax", *(["PyTorch"] if find_spec("torch") and backend != "tpu" else [])]
    runner = Runner(1 + len(sections) * len(names), MOST_SECONDS - (time.monotonic() - began))

    found = runner.run(answers.errors)
    errors = dict.fromkeys(answers.CASES, found) if isinstance(found, str) else found
    times = {}
    for title, sizes in sections.items():
        print(f"{title}, after {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        times[title] = race(runner, names, sizes["cpu" if backend == "cpu" else "accelerator"])

    rows = [row_of(title, error, names, times.get(title, {})) for title, error in errors.items()]
    table = markdown(description, rows)
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(table.lstrip() + "\n", encoding="utf-8")
    print(f"{table}\n\nThat took {time.monotonic() - began:.0f} s. The table is also in {REPORT}.")
    if wrong := [title for title, error in errors.items() if isinstance(error, str) or not error <= answers.ALLOWED]:
        raise SystemExit(f"These answers are wrong or missing, so do not trust this device: {', '.join(wrong)}.")
    if unfinished := [title for title, own in times.items() if isinstance(own["jaxlogreg"], str)]:
        raise SystemExit(f"jaxlogreg did not finish: {', '.join(unfinished)}.")


if __name__ == "__main__":
    main()
