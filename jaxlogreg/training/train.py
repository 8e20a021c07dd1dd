"""The way in to training: runs are sorted into groups, and the groups are shared among the cores or devices."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlogreg.interface import progress_bar
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import in_chunks
from jaxlogreg.runtime.threads import Pool, cpu_cores, map_in_threads, stop_if_abandoned
from jaxlogreg.solvers.results import Results
from jaxlogreg.training.group import Group, Workers
from jaxlogreg.training.loop import train_group, train_in_step, train_on_a_stream
from jaxlogreg.training.program_shape import bytes_of_a_run, step_work
from jaxlogreg.training.results import results_of
from jaxlogreg.training.saving import RunCheckpoint, SavedRun, Saver
from jaxlogreg.training.start import resume, start
from jaxlogreg.training.training_set import Run, TrainingSet


def train(
    training: TrainingSet,
    runs: Sequence[Run],
    checkpoint: RunCheckpoint | None = None,
    devices: Sequence[Any] = (),
    most_at_once: int | None = None,
) -> Results:
    """Take the runs to their ends, and return their results with the leading axes (runs, 1).

    They are trained where the rows are, or else among `devices`, each of which gets a copy of the rows.
    """
    saved = [checkpoint.load(run) if checkpoint else None for run in runs]
    alike = _runs_that_can_share_a_program(training, runs, saved)
    copies = [training.copied_to(device) for device in devices] or [training]
    if most_at_once is None:
        most_bytes = max(bytes_of_a_run(training, [runs[index] for index in indices]) for indices in alike)
        most_at_once = len(copies) * max(1, min(copy.data.budget() for copy in copies) // most_bytes)
    groups = [group for indices in alike for group in np.array_split(indices, -(-len(indices) // most_at_once))]

    trainer = _Trainer(training, runs, saved, checkpoint)
    groups_at_once = min(len(groups), most_at_once // max(map(len, groups)))
    if training.buckets:  # one reading of a stream serves several groups, which take turns on the whole machine
        found = trainer.train_in_turns(groups, _share_the_machine(copies, 1) * groups_at_once)
        return Results.in_order(found, groups)

    has_a_callback = runs[0].options.callback is not None  # which must be called in this thread
    all_workers = _share_the_machine(copies, min(groups_at_once, len(copies)) if has_a_callback else groups_at_once)
    if len(all_workers) > 1:  # the longest groups start first, so that the workers finish together
        groups.sort(key=lambda indices: -_estimated_seconds(training, runs[indices[0]], len(indices)))
    found = (trainer.train_in_turns if has_a_callback else trainer.train_side_by_side)(groups, all_workers)
    return Results.in_order(found, groups)


class _Trainer:
    """Trains groups, each of which is given as the indices of its runs. It keeps the checkpoint and the bar current."""

    def __init__(
        self,
        training: TrainingSet,
        runs: Sequence[Run],
        saved: Sequence[SavedRun | None],
        checkpoint: RunCheckpoint | None,
    ) -> None:
        self._training, self._runs, self._saved = training, runs, saved
        self._has_checkpoint = checkpoint is not None
        stopped = {run.key for run, was in zip(runs, saved, strict=True) if was and not was.is_running}
        self._saver = Saver(checkpoint, stopped)
        self._share_done = np.zeros(len(runs))  # of each run

    def train_side_by_side(self, groups: Sequence[np.ndarray], all_workers: Sequence[Workers]) -> list[Results]:
        """Return the results of groups on rows in memory. Each group takes the next workers that are idle."""
        pool = Pool(all_workers)

        def train_one(indices: np.ndarray) -> Results:
            with pool.borrowed() as workers:
                return self.train_together([indices], [workers])[0]

        return list(map_in_threads(train_one, groups, pool.size))

    def train_in_turns(self, groups: Sequence[np.ndarray], all_workers: Sequence[Workers]) -> list[Results]:
        """Return the results of groups that this thread observes. Each turn has a group for each of `all_workers`."""
        turns = in_chunks(groups, len(all_workers))
        return [results for turn in turns for results in self.train_together(turn, all_workers)]

    def train_together(self, indices_of_groups: Sequence[np.ndarray], all_workers: Sequence[Workers]) -> list[Results]:
        """Return the results of some groups that go in step, each of which has its own one of `all_workers`."""
        groups = list(map(self._started, indices_of_groups, all_workers))

        def after_each_segment() -> None:
            self._saver.save_if_due()
            for indices, group in zip(indices_of_groups, groups, strict=True):
                self._share_done[indices] = group.share_done()
            progress_bar.reach(self._share_done.mean())
            stop_if_abandoned()

        with self._saver.following(groups):
            if buckets := self._training.buckets:
                train_on_a_stream(groups, buckets, after_each_segment)
            elif len(groups) > 1:
                train_in_step(groups, after_each_segment)
            else:
                train_group(groups[0], after_each_segment)
        return list(map(results_of, groups))

    def _started(self, indices: np.ndarray, workers: Workers) -> Group:
        """Return a group at step 0, or where the checkpoint has it."""
        group = Group([self._runs[index] for index in indices], workers, self._has_checkpoint)
        saved = [run for index in indices if (run := self._saved[index])]
        group.commit(*(resume(group, saved) if saved else start(group)))
        return group


def _runs_that_can_share_a_program(
    training: TrainingSet, runs: Sequence[Run], saved: Sequence[SavedRun | None]
) -> list[np.ndarray]:
    """Return the indices of runs that differ only in numbers, and that are at the same step."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, (run, was) in enumerate(zip(runs, saved, strict=True)):
        options, n_rows = run.options, training.n_rows
        program = jax.tree.structure(run.config), np.shape(run.config.penalty.l2), float(options.label_smoothing)
        steps = options.most_steps, options.minibatch(n_rows), options.evaluation_steps(n_rows)
        position = was and (was.step if was.is_running else "stopped")
        alike[program, steps, options.takes_every_step, position].append(index)
    return [np.array(sorted(indices, key=lambda index: runs[index].options.seed)) for indices in alike.values()]


def _estimated_seconds(training: TrainingSet, run: Run, n_runs: int) -> float:
    """Return roughly how long the steps of a group take."""
    return run.options.most_steps * step_work(training, run.options).step_seconds(n_runs)


def _share_the_machine(copies: Sequence[TrainingSet], most_groups: int) -> list[Workers]:
    """Return the workers of each group that is trained at the same time. There are at most `most_groups` of them."""
    if copies[0].n_shards:  # the programs of a mesh must be started in one order
        return [Workers(copies, 1, 1.0)]
    if len(copies) > 1:
        n_groups = min(most_groups, len(copies))
        copies_of_groups = [copies[first::n_groups][: len(copies) // n_groups] for first in range(n_groups)]
        return [Workers(own, len(own), 1 / n_groups) for own in copies_of_groups]
    n_threads = min(cpu_cores(), costs.MOST_TRAINING_THREADS)
    n_groups = min(most_groups, n_threads)
    return [Workers(copies, n_threads // n_groups, 1 / n_groups)] * n_groups
