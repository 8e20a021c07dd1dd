"""Exact fits on the default device, raced to a gap of 1e-6 in every fit: a fresh process's first call, and a repeat."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from benchmarks import exact_peers
from benchmarks.device_data import Problems
from benchmarks.harness import GAP, clocked, start_pytorch, time_to_accuracy

_TOLERANCES = (1e-6, 1e-7, 1e-8)
_MOST_STEPS = 1024
PEERS = {"optax": exact_peers.with_optax, "PyTorch": exact_peers.with_pytorch}

Run = Callable[[Any], Any]  # from a tolerance, or a number of steps, to the weights of all the fits


def one_fit(rows: int, columns: int) -> tuple[Problems, Run]:
    problems = Problems.of_data_sets(1, rows, columns)
    X, y = jax.block_until_ready((problems.X[0], problems.Y[0, :, 0]))

    def run(tol: float | None) -> np.ndarray:
        return np.append(*jlr.fit(X, y, l2=1.0, tol=tol).params).reshape(1, 1, -1, 1)

    return problems, run


def solve_under_vmap(count: int, rows: int, columns: int) -> tuple[Problems, Run]:
    problems = Problems.of_data_sets(count, rows, columns)

    @functools.partial(jax.jit, static_argnums=2)
    def fit_each(X: jax.Array, Y: jax.Array, tol: float | None) -> jax.Array:
        weights = jax.vmap(lambda X, y: jnp.append(*jlr.solve(X, y, l2=1.0, tol=tol).params))(X, Y[..., 0])
        return weights[None, ..., None]

    return problems, functools.partial(fit_each, problems.X, problems.Y)


def sweep_many(layers: int, rows: int, columns: int, targets: int, strengths: list[float]) -> tuple[Problems, Run]:
    """Ours also scores each fit on held-out rows, which the peers do not."""
    X, Y, _ = Problems.of_layers(layers, rows * 5 // 4, columns, targets, strengths)
    problems = Problems(X[:, :rows], Y[:, :rows], strengths)
    labels, validation = jax.block_until_ready((Y[0, :rows], (X[:, rows:], Y[0, rows:])))

    def run(tol: float | None) -> np.ndarray:
        found = jlr.sweep_many(problems.X, labels, {"l2": strengths}, validation=validation, tol=tol, refit=False)
        sweeps = [[found[layer, target] for target in range(targets)] for layer in range(layers)]
        weights = np.array([[np.c_[each.coef[:, 0], each.intercept] for each in row] for row in sweeps])
        return weights.transpose(2, 0, 3, 1)

    return problems, run


RACES = {race.__name__: race for race in (one_fit, solve_under_vmap, sweep_many)}


class Timed(NamedTuple):
    first: float  # both are infinite if the gap was never reached
    repeat: float
    least: np.ndarray  # each fit's objective at the optimum


def contend(name: str, least: np.ndarray | None, race: str, **sizes: Any) -> Timed:
    """Time one contender. Ours goes first, and finds the `least` objectives at its default tolerance."""
    warnings.simplefilter("ignore")
    if name == "PyTorch":
        start_pytorch()
    problems, ours = RACES[race](**sizes)
    run, loosest = (functools.partial(PEERS[name], problems), 1) if name in PEERS else (ours, _TOLERANCES[0])
    start_up = max(clocked(lambda: run(loosest))[0] - clocked(lambda: run(loosest))[0], 0)
    least = problems.objectives(ours(None)) if least is None else least

    def gap(weights: Any) -> float:
        return abs(problems.objectives(weights) / least - 1).max()

    settings = [_fewest_steps(lambda steps: gap(run(steps)) <= GAP)] if name in PEERS else _TOLERANCES
    repeat = time_to_accuracy(run, settings, gap)
    return Timed(start_up + repeat, repeat, least)


def _fewest_steps(are_enough: Callable[[int], bool]) -> int:
    """Return, to within a tenth, the fewest steps that are enough. The peers' own rules do not stop on the gap."""
    enough = 4
    while enough < _MOST_STEPS and not are_enough(enough):
        enough *= 2
    too_few = enough // 2
    while enough > math.ceil(1.1 * too_few):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if are_enough(middle) else (middle, enough)
    return enough
