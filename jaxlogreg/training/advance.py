"""Advancing a group through one segment of steps: the host's side of `program.py`."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.data.rows import Rows
from jaxlogreg.members import take_members
from jaxlogreg.runtime.programs import in_xla
from jaxlogreg.runtime.threads import map_in_threads
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.training.batches import BatchIndices, Sampling
from jaxlogreg.training.group import Group, Observed, RunStates, Slice
from jaxlogreg.training.program import Advanced, RunInputs, StepRange, advance_runs
from jaxlogreg.training.rules.counting import passes_of
from jaxlogreg.training.stacking import take_runs

_LARGEST_COUNT = 2**31 - 1


class Snapshots(NamedTuple):
    """The parameters of R running runs, at the E steps of a segment at which they are to be evaluated."""

    runs: np.ndarray  # (R,): their indices in the group
    steps: np.ndarray  # (E,)
    thetas: np.ndarray  # (R, E, K, D + 1)
    penalties: np.ndarray  # (R, E)
    passes: np.ndarray  # (R, E): over the rows, in the steps so far
    seconds: np.ndarray  # (R, E): spent on each run's steps so far
    last_step: int  # of the segment
    overflowed_at: np.ndarray  # (R,): the first step at which the saved parameters were not finite, or else -1


class _Call(NamedTuple):
    """The arguments of `advance_runs` that differ between slices."""

    sampling: Sampling
    data: Any
    inputs: RunInputs
    states: Any


def advance(
    group: Group, states: RunStates, observed: Observed, bucket: Rows | None = None
) -> tuple[RunStates, Snapshots]:
    """Return the states after one more segment, and the parameters that it has saved for evaluation.

    The batches of a stream are drawn from the given `bucket`, and the segment ends where that bucket does.
    """
    began, running = running_seconds(), observed.running
    states = group.without_stopped_runs(states, running)
    steps = _next_steps(group, states.step, observed)
    calls = _calls(group, states.slices, steps, bucket)
    advanced = list(map_in_threads(functools.partial(_make_call, steps), calls, group.workers.n_threads))
    slices = [each._replace(states=found.state) for each, found in zip(states.slices, advanced, strict=True)]

    stops = steps.stops[: steps.n_parts]
    due = np.flatnonzero(group.is_evaluated_at(stops))
    rows = _rows_of_the_runs(running, slices)
    thetas = _thetas(advanced, rows, np.searchsorted(steps.kept, due))
    penalties = np.concatenate([each.penalties for each in advanced])[rows]
    passes = _passes(group, advanced, rows, stops)[:, due]
    seconds = group.workers.fraction * max(running_seconds() - began, 1e-9) / len(running)
    share_of_segment = (stops[due] - states.step) / max(stops[-1] - states.step, 1)
    seconds_so_far = group.stepping_seconds[running, None] + seconds * share_of_segment
    group.stepping_seconds[running] += seconds

    has_overflowed = ~np.isfinite(penalties[:, : steps.n_parts])
    overflowed_at = np.where(has_overflowed.any(1), stops[has_overflowed.argmax(1)], -1)
    last_step = int(stops[-1])
    snapshots = Snapshots(
        running, stops[due], thetas, penalties[:, due], passes, seconds_so_far, last_step, overflowed_at
    )
    return RunStates(last_step, slices), snapshots


def snapshots_of(runs: np.ndarray, thetas: np.ndarray) -> Snapshots:
    """Return one snapshot of each of some runs, as at step 0, for evaluating (R, K, D + 1) thetas outside a segment."""
    zeros = np.zeros((len(runs), 1))
    return Snapshots(runs, np.zeros(1, np.int32), thetas[:, None], zeros, zeros, zeros, 0, np.full(len(runs), -1))


def _next_steps(group: Group, step: int, observed: Observed) -> StepRange:
    """Return the steps that follow `step`. A part is cut short by an evaluation, a bucket's end or the run's end."""
    shape, end = group.shape, int(group.limits.max_steps)
    if group.training.buckets:
        steps_in_a_bucket = group.sampler.sampling.steps_in_an_epoch
        end = min(end, (step // steps_in_a_bucket + 1) * steps_in_a_bucket)
    if group.is_evaluated_at(np.array(step)) and (observed.progress.last.step[observed.running] < step).any():
        end = step  # resumed runs must first be evaluated where they are

    boundaries = [step]
    for _ in range(shape.parts):
        stop = min(boundaries[-1] + shape.part_steps, end)
        if group.evaluation_steps:
            stop = min(stop, group.evaluation_steps.next_after(boundaries[-1]))
        boundaries.append(stop)
    firsts, stops = np.array(boundaries[:-1]), np.array(boundaries[1:], np.int32)
    counts = np.minimum(firsts[:, None] + np.arange(shape.part_steps), _LARGEST_COUNT).astype(np.int32)
    n_parts = max(int((firsts < end).sum()), 1)  # with no step to take, one empty part still saves the parameters
    kept = np.arange(shape.parts) if group.evaluation_steps else [n_parts - 1]  # else only the end is evaluated
    return StepRange(counts, stops, np.int32(n_parts), np.array(kept, np.int32))


def _calls(group: Group, slices: list[Slice], steps: StepRange, bucket: Rows | None) -> list[_Call]:
    """Return each slice's call of the program. For rows in host memory, slices with the same seeds share one draw."""
    calls, drawn = [], dict[bytes, BatchIndices]()
    for each in slices:
        data: Any = bucket or each.data
        seeds = group.seeds[each.runs if group.shape.mixes_seeds else each.runs[:1]]
        if data.placement.on_host:
            if seeds.tobytes() not in drawn:
                drawn[seeds.tobytes()] = group.sampler.draw_on_the_host(data, steps, seeds)
            sampling, batches = group.sampler.sampling, drawn[seeds.tobytes()]
            n_columns = None if batches.columns is None else batches.columns.shape[-1]
            reads_x = batches.entries is None or "on_all_the_rows" in group.configs.rule.evaluates
            data = data.on_device if reads_x else data.on_device_without_columns
        else:
            sampling, batches = group.sampler.sampling_on_a_device(data, steps, seeds[0]), None
            n_columns = min(sampling.capacity, data.shape[1]) if sampling.lazy else None
        configs = take_runs(group.configs, each.runs)
        lazy_configs = None if n_columns is None else take_runs(group.lazy_configs(n_columns), each.runs)
        # The rows are shared by all the runs. Each run's fold reaches the step through its `config.variant`.
        rows = take_members(data, [0])
        calls.append(_Call(sampling, rows, RunInputs(configs, lazy_configs, seeds, batches), each.states))
    return calls


def _make_call(steps: StepRange, call: _Call) -> Advanced:
    """Run the program, and wait for it. On a CPU, each thread then keeps one core busy."""
    advanced = in_xla(advance_runs, (call.sampling,), call.data, steps, call.inputs, call.states)
    return advanced._replace(penalties=jax.device_get(advanced.penalties))


def _rows_of_the_runs(runs: np.ndarray, slices: list[Slice]) -> np.ndarray:
    """Return where each of some runs is, among the results of the slices laid end to end."""
    distinct, first_rows = np.unique(np.concatenate([each.runs for each in slices]), return_index=True)
    return first_rows[np.searchsorted(distinct, runs)]


def _thetas(advanced: list[Advanced], rows: np.ndarray, due: np.ndarray) -> np.ndarray:
    """Return the thetas in some `rows` of the results, at the indices that are `due` among the kept parts."""
    if not due.size:
        return np.empty((len(rows), 0, *advanced[0].thetas.shape[2:]))
    # A theta may have millions of entries, so it is not copied where a view will do.
    fetched = jax.device_get([each.thetas for each in advanced])
    thetas = [_rows_of(each.swapaxes(0, 1), due).swapaxes(0, 1) for each in fetched]
    return _rows_of(thetas[0] if len(thetas) == 1 else np.concatenate(thetas), rows)


def _passes(group: Group, advanced: list[Advanced], rows: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the passes that some runs have made by each of the `stops`, with their optimisers' own evaluations."""
    share = group.options.passes_in_a_step(group.training.n_rows)
    passes = np.broadcast_to(stops * share, (len(rows), len(stops)))
    if not group.configs.counts_evaluations:
        return passes
    evaluations = np.concatenate([np.asarray(each.evaluations) for each in advanced])[rows, : len(stops)]
    return passes + passes_of(evaluations, share)


def _rows_of(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`, as a view if the indices are consecutive."""
    return array[indices[0] : indices[-1] + 1] if (np.diff(indices) == 1).all() else array[indices]
