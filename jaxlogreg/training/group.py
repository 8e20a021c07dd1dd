"""A group of runs: runs that one compiled program can serve, and that take their steps together."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import in_dtype
from jaxlogreg.data.block import Data
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.solvers.status import RUNNING
from jaxlogreg.training.config import RunState, StepConfig
from jaxlogreg.training.convergence import ConvergenceCheck
from jaxlogreg.training.program_shape import choose_shape
from jaxlogreg.training.progress import Limits, Progress
from jaxlogreg.training.rules.lazy import rule_for_columns
from jaxlogreg.training.rules.optax_rule import OptaxRule
from jaxlogreg.training.sampler import Sampler
from jaxlogreg.training.stacking import stack_runs
from jaxlogreg.training.training_set import Run, TrainingSet


class Workers(NamedTuple):
    """The devices and threads that one group may use."""

    copies: Sequence[TrainingSet]  # of the rows, one on each of its devices
    n_threads: int
    fraction: float  # of the whole machine, by which the group's seconds are multiplied


class Slice(NamedTuple):
    """Some runs of a group, which one call of the program steps on one device."""

    runs: np.ndarray  # their indices in the group; repeats fill a short slice out to the program's width
    data: Data  # the copy of the rows on that device
    states: RunState  # on that device, with the runs along the first axis


class RunStates(NamedTuple):
    """The states of a group's runs after some number of steps. A stopped run stays until its slice can be dropped."""

    step: int
    slices: list[Slice]

    def on_the_host(self) -> dict[int, RunState]:
        """Return each run's state in NumPy, by the run's index in its group."""
        found: dict[int, RunState] = {}
        for each in self.slices:
            leaves, structure = jax.tree.flatten(jax.device_get(each.states))
            for row, run in enumerate(each.runs.tolist()):
                found.setdefault(run, jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]))
        return found


class Observed(NamedTuple):
    """What the evaluations of a group's runs have shown so far."""

    progress: Progress
    checks: list[ConvergenceCheck]  # for each run; they are used only if there is a `tol`

    @property
    def running(self) -> np.ndarray:
        """The indices of the runs that have not stopped."""
        return np.flatnonzero(self.progress.status == RUNNING)


class Group:
    """The runs differ only in numbers: their seeds, their variants of the rows, and the leaves of their configs.

    The runs' states and what has been observed of them are replaced together, by `commit`. So a checkpoint that is
    written at any moment, or from another thread, holds a state from which the runs can go on.
    """

    committed: tuple[RunStates, Observed]  # first set once the group has started

    def __init__(self, runs: Sequence[Run], workers: Workers, has_checkpoint: bool) -> None:
        self.runs, self.workers = runs, workers
        self.training = training = workers.copies[0]
        self.options = options = runs[0].options
        self.seeds = np.array([run.options.seed for run in runs], np.int32)
        self.variant_indices = np.array([run.variant_index for run in runs])
        self.divisors = np.array([run.config.divisor for run in runs], float)
        self.first_theta = np.asarray(training.first_theta(runs[0].config.penalty))

        self.evaluation_steps = options.evaluation_steps(training.n_rows)
        patience = options.patience and options.patience * options.steps_in_an_epoch(training.n_rows)
        self.limits = Limits(options.most_steps, patience, self.evaluation_steps)
        self.sampler = Sampler(training, options)
        # A callback must receive each entry at once, and a run that converges must be saved in its state at that step.
        one_part = bool(options.callback) or (has_checkpoint and not options.takes_every_step)
        n_workers = len(workers.copies) if training.data.placement.accelerated else workers.n_threads
        self.shape = choose_shape(training, runs, n_workers, one_part)

        self.history = options.new_history(training.score_names, [run.label for run in runs])
        self.stepping_seconds = np.zeros(len(runs))
        self.evaluating_seconds = np.zeros(len(runs))
        self._lazy_configs: dict[int, StepConfig] = {}

    @functools.cached_property
    def configs(self) -> StepConfig:
        """The runs' step configurations, stacked."""
        return in_dtype(stack_runs([run.config for run in self.runs]), self.training.data.placement.dtype)

    def lazy_configs(self, n_columns: int) -> StepConfig:
        """Return `configs` for lazy steps, whose optimisers are shown only so many rows of the kernel."""
        if n_columns not in self._lazy_configs:
            training, configs = self.training, self.configs
            # A lazy run has no penalty, but its l2 may have a zero for each feature.
            configs = replace(configs, penalty=replace(configs.penalty, l2=np.zeros(1)))
            if isinstance(configs.rule, OptaxRule):  # the hand-written rule serves a kernel of any shape
                solvers = [run.options.solver for run in self.runs]
                rules = [rule_for_columns(training.traces, solver, training.layer, n_columns) for solver in solvers]
                configs = replace(configs, rule=stack_runs(rules))
            self._lazy_configs[n_columns] = in_dtype(configs, training.data.placement.dtype)
        return self._lazy_configs[n_columns]

    @property
    def observed(self) -> Observed:
        return self.committed[1]

    def share_done(self) -> np.ndarray:
        """Return how much of each run is done, from 0 to 1."""
        states, observed = self.committed
        return np.where(observed.progress.status == RUNNING, states.step / max(self.limits.max_steps, 1), 1)

    def commit(self, states: RunStates, observed: Observed) -> None:
        """Record that the runs have reached `states`, and that their evaluations up to there have been observed."""
        self.committed = states, observed

    def is_evaluated_at(self, steps: np.ndarray) -> np.ndarray:
        """Return whether the runs are evaluated after each number of steps."""
        is_last = steps >= self.limits.max_steps
        return is_last if self.evaluation_steps is None else is_last | self.evaluation_steps.includes(steps)

    def first_states(self, running: np.ndarray) -> RunStates:
        """Return the states at step 0, in which the program has yet to initialise the optimisers."""
        state = self.runs[0].config.placeholder_state(self.first_theta)
        repeated = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self.shape.width, *leaf.shape)), state)
        return RunStates(
            0, [Slice(runs, data, data.put_on_device(repeated)) for runs, data in self._slices_of(running)]
        )

    def states_from(self, step: int, by_run: dict[int, RunState]) -> RunStates:
        """Return the states of some runs, which are given in NumPy, on the group's devices."""
        slices = []
        for runs, data in self._slices_of(np.array(sorted(by_run), int)):
            states = jax.tree.map(lambda *leaves: np.stack(leaves), *(by_run[run] for run in runs))
            slices.append(Slice(runs, data, data.put_on_device(states)))
        return RunStates(step, slices)

    def without_stopped_runs(self, states: RunStates, running: np.ndarray) -> RunStates:
        """Return the states of the `running` runs in fewer slices, or `states` as they are if none can be saved."""
        if len(running) == len(self.runs) or len(self._slices_of(running)) == len(states.slices):
            return states
        by_run = states.on_the_host()
        return self.states_from(states.step, {run: by_run[run] for run in running.tolist()})

    def _slices_of(self, runs: np.ndarray) -> list[tuple[np.ndarray, Data]]:
        """Return the runs of each slice, and its copy of the rows. A slice has one seed, unless seeds are mixed."""
        width = self.shape.width
        by_seed = defaultdict(list)
        separates_seeds = self.sampler.sampling.size is not None and not self.shape.mixes_seeds
        for run, seed in zip(runs.tolist(), self.seeds[runs].tolist(), strict=True):
            by_seed[seed if separates_seeds else None].append(run)
        slices = [chunk for own in by_seed.values() for chunk in in_chunks(own, width)]
        return [(np.resize(own, width), copy.data) for own, copy in zip(slices, itertools.cycle(self.workers.copies))]
