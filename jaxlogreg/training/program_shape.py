"""The shape of a group's compiled program: how many runs it steps side by side, and for how many steps.

No choice depends on the length of a run, unless its history is a list of steps, so a longer run compiles nothing new.
None depends on a clock, so every process of a job, and a run that is resumed, makes the same choices.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg.runtime import costs
from jaxlogreg.runtime.chunks import equal_chunk_size
from jaxlogreg.runtime.costs import StepWork
from jaxlogreg.scores.step_sets import ListedSteps, RegularSteps
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.training_set import Run, TrainingSet


class ProgramShape(NamedTuple):
    width: int  # runs in one call of the program
    mixes_seeds: bool  # whether the runs of one call may draw different batches
    parts: int  # in a segment
    part_steps: int  # steps in each part
    evaluations: int  # in a usual segment


def choose_shape(training: TrainingSet, runs: Sequence[Run], n_workers: int, one_part: bool) -> ProgramShape:
    """Return the shape for a group that has so many cores or devices.

    With `one_part`, a segment ends at each evaluation, so that the host can act on it before any further step.
    """
    options = runs[0].options
    work = step_work(training, options)
    n_seeds, mixes_seeds = _seeds_of(work, runs)
    if mixes_seeds:
        width = _width(work, len(runs), n_workers, options.may_stop_early)
    else:
        width = _width(work, math.ceil(len(runs) / n_seeds), math.ceil(n_workers / n_seeds), options.may_stop_early)

    steps_in_a_part, steps_in_a_segment = _most_steps(training, work, width if mixes_seeds else 1)
    part_steps = _part_steps(training, options, work, width, steps_in_a_part)
    evaluated = options.evaluation_steps(training.n_rows)
    interval = evaluated.mean_interval(options.most_steps) if evaluated else None
    most_snapshots = costs.MOST_CELLS_IN_A_SEGMENT // (width * work.parameters)
    most_parts = 1 if one_part else min(costs.MOST_PARTS_IN_A_SEGMENT, steps_in_a_segment // part_steps, most_snapshots)
    parts = max(1, min(most_parts, _parts(training, options, work, width, part_steps, len(runs), interval)))
    evaluations = max(1, parts // math.ceil(interval / part_steps)) if interval else 1
    return ProgramShape(width, mixes_seeds, parts, part_steps, evaluations)


def step_work(training: TrainingSet, options: RunOptions) -> StepWork:
    """Return the size of one run's step."""
    whole_pass = training.example_rows.work._replace(rows=training.n_rows, outputs=training.outputs)
    batch_rows = options.minibatch(training.n_rows) or training.n_rows
    parameters = training.outputs * (training.data.shape[1] + 1)
    updated = min(batch_rows * whole_pass.width * training.outputs, parameters) if options.lazy else parameters
    return StepWork(whole_pass, batch_rows, parameters, updated, training.data.placement.accelerated)


def bytes_of_a_run(training: TrainingSet, runs: Sequence[Run]) -> int:
    """Return what each run of a group holds at its peak.

    That is its optimiser's state before, during and after a segment, some copies of its parameters, the logits of a
    block of rows with their derivatives, and any preconditioner. It is checked against XLA's own count for an H100.
    """
    run, placement, held_out = runs[0], training.data.placement, training.held_out
    work = step_work(training, run.options)
    optimiser_state = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(run.config.rule.state_shapes))
    block_rows = placement.blocking(work.whole_pass).rows if work.accelerated else costs.ROWS_IN_A_STEPS_BLOCK_ON_A_CPU
    has_its_own_batch = _seeds_of(work, runs)[1]
    block = min(work.batch_rows, block_rows) * (4 * training.outputs + has_its_own_batch * work.whole_pass.width)
    ranked = 4 * training.outputs * held_out.rows.shape[0] if held_out and not held_out.scores.additive else 0
    cells = 3 * optimiser_state + 6 * work.parameters + block + ranked
    preconditioner_cells = 0 if run.options.takes_every_step else 4 * min(work.parameters, 2048) ** 2
    return placement.dtype.itemsize * cells + 8 * preconditioner_cells


def _seeds_of(work: StepWork, runs: Sequence[Run]) -> tuple[int, bool]:
    """Return how many orders of the rows the runs have, and whether runs with different orders share a call.

    Runs with one seed share their batches, and so one matrix product. Only tiny steps gain from mixing seeds.
    """
    n_seeds = len({run.options.seed for run in runs}) if work.is_minibatch else 1
    may_mix = n_seeds > 1 and work.whole_pass.layout != "sparse"
    return n_seeds, may_mix and work.gains_from_mixing_seeds(len(runs), n_seeds)


def _width(work: StepWork, n_runs: int, n_workers: int, may_stop_early: bool) -> int:
    """Return the runs in one call: few enough for each worker to have a call, and for calls to end as runs stop."""
    width = n_runs if work.accelerated else min(n_runs, costs.MOST_RUNS_IN_A_CALL_ON_A_CPU)
    wanted = math.ceil(n_runs / n_workers)
    if may_stop_early:
        wanted = min(wanted, math.ceil(costs.LOGITS_FOR_A_FAST_PRODUCT / work.whole_pass.outputs))
    # On a CPU, `vmap` of a sparse product of many classes is slower than the same products one after another.
    vmap_is_slow = work.whole_pass.layout == "sparse" and work.whole_pass.outputs > 1 and not work.accelerated
    if vmap_is_slow:
        wanted = 1
    on_one_accelerator = work.accelerated and n_workers == 1
    least_seconds = costs.SECONDS_WORTH_A_CALL_ON_AN_ACCELERATOR if on_one_accelerator else costs.SECONDS_WORTH_A_CALL
    while width > wanted:
        narrower = max(wanted, math.ceil(width / 2))
        gains_little = work.share_left_after_splitting(width, narrower) > costs.SHARE_OF_TIME_WORTH_A_CALL
        if gains_little or work.step_seconds(narrower) < least_seconds:
            break
        width = narrower
    return equal_chunk_size(n_runs, width)


def _most_steps(training: TrainingSet, work: StepWork, n_seeds: int) -> tuple[int, int]:
    """Return the most steps in a part, and in a segment, for which the batches take little memory.

    The host draws the batches of a whole segment at once, and a device those of one part. Sparse batches all have room
    for the fullest of them, so a long row means fewer steps at a time.
    """
    cells_in_a_step = n_seeds * work.batch_cells + (training.longest_row if work.is_minibatch else 0)
    most_in_a_part = costs.MOST_STEPS_IN_A_PART_ON_AN_ACCELERATOR if work.accelerated else costs.MOST_STEPS_IN_A_PART
    if training.data.placement.on_host:
        in_a_segment = max(1, costs.MOST_CELLS_IN_A_SEGMENT // cells_in_a_step)
        return min(in_a_segment, most_in_a_part), in_a_segment
    cells = costs.MOST_ENTRIES_IN_A_PART if training.is_sparse else costs.MOST_CELLS_IN_A_SEGMENT
    in_a_part = min(max(1, cells // cells_in_a_step), most_in_a_part)
    return in_a_part, in_a_part * costs.MOST_PARTS_IN_A_SEGMENT


def _part_steps(training: TrainingSet, options: RunOptions, work: StepWork, width: int, most: int) -> int:
    """Return the steps in a part. Parts end where evaluations or epochs do, so that few steps are wasted."""

    def steps_in(seconds: float) -> int:
        seconds = max(seconds, costs.PART_OVER_SNAPSHOT_SECONDS * work.copy_seconds(width))
        return min(most, math.ceil(seconds / work.step_seconds(width)))

    evaluated = options.evaluation_steps(training.n_rows)
    if isinstance(evaluated, RegularSteps):
        return equal_chunk_size(evaluated.interval, steps_in(costs.LONGEST_PART_SECONDS))
    if isinstance(evaluated, ListedSteps):  # long parts waste steps in the short intervals, and short ones save often
        intervals, repeats = np.unique(evaluated.intervals(options.most_steps), return_counts=True)
        lengths = np.arange(1, steps_in(costs.LONGEST_PART_SECONDS) + 1)
        part_seconds = lengths * work.step_seconds(width) + work.copy_seconds(width) + costs.SECONDS_BETWEEN_PARTS
        return int(lengths[np.argmin(np.ceil(intervals / lengths[:, None]) @ repeats * part_seconds)])
    epoch, short = options.steps_in_an_epoch(training.n_rows), steps_in(costs.SHORTEST_PART_SECONDS)
    return short // epoch * epoch or equal_chunk_size(epoch, steps_in(costs.LONGEST_PART_SECONDS))


def _parts(
    training: TrainingSet,
    options: RunOptions,
    work: StepWork,
    width: int,
    part_steps: int,
    n_runs: int,
    interval: int | None,
) -> int:
    """Return the parts that a segment should have if memory allows, given the usual `interval` between evaluations."""
    part_seconds = part_steps * work.step_seconds(width)
    seconds = costs.SEGMENT_SECONDS_ON_AN_ACCELERATOR if work.accelerated else costs.SEGMENT_SECONDS
    parts = int(seconds / part_seconds)
    if interval is None:
        return parts
    if options.may_stop_early:  # the steps after a run has stopped are wasted, and so are their evaluations
        return min(parts, int(costs.SEGMENT_SECONDS / work.evaluation_seconds(n_runs)))
    if training.is_sparse or training.buckets or work.accelerated:
        return parts
    # Evaluating a few snapshots costs hardly more than evaluating one, so a narrow group collects several.
    evaluations = math.ceil(costs.LOGITS_BOUND_BY_MEMORY / (n_runs * training.outputs))
    wanted = evaluations * math.ceil(interval / part_steps)
    return max(parts, min(wanted, int(costs.LONGEST_SEGMENT_SECONDS / part_seconds)))
