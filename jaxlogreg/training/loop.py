"""The training loop, which takes a group of runs to its end. `train.py` shares the groups among the workers."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxlogreg.data.buckets import Buckets
from jaxlogreg.runtime.threads import map_in_threads
from jaxlogreg.training.advance import Snapshots, advance
from jaxlogreg.training.evaluate import Metrics, Sums, evaluate, metrics_from, sums_over
from jaxlogreg.training.group import Group, RunStates
from jaxlogreg.training.observe import observe


def train_group(group: Group, after_each_segment: Callable[[], None]) -> None:
    """Take a group of runs on rows in memory from its committed state until every run has stopped."""
    states, observed = group.committed
    while observed.running.size:
        states, snapshots = advance(group, states, observed)
        metrics = evaluate(group, snapshots)
        observed = observe(group, observed, metrics)
        group.commit(states, observed)
        after_each_segment()


def train_in_step(groups: Sequence[Group], after_each_segment: Callable[[], None]) -> None:
    """Take groups on different devices to their ends. They step side by side, and are observed in this thread."""

    def next_segment(group: Group) -> tuple[RunStates, Metrics]:
        states, snapshots = advance(group, *group.committed)
        return states, evaluate(group, snapshots)

    while running := [group for group in groups if group.observed.running.size]:
        for group, (states, metrics) in zip(running, map_in_threads(next_segment, running, len(running)), strict=True):
            group.commit(states, observe(group, group.observed, metrics))
        after_each_segment()


def train_on_a_stream(groups: Sequence[Group], buckets: Buckets, after_each_segment: Callable[[], None]) -> None:
    """Take groups of runs on a stream to their ends. Reading a bucket is slow, so one reading serves them all."""
    while running := [group for group in groups if group.observed.running.size]:
        visit = min(map(_buckets_visited, running))
        due = {}
        for group in running:
            # An evaluation reads the whole stream. So each group first goes on until it is due one, or the bucket ends.
            while group not in due and _buckets_visited(group) == visit and group.observed.running.size:
                states, observed = group.committed
                states, snapshots = advance(group, states, observed, buckets.rows(visit % buckets.count))
                if snapshots.steps.size and group.options.record_objective:
                    due[group] = states, snapshots
                else:
                    group.commit(states, observe(group, observed, evaluate(group, snapshots)))
                    after_each_segment()

        sums = _sums_over_all_buckets({group: snapshots for group, (_, snapshots) in due.items()}, buckets, visit)
        for group, (states, snapshots) in due.items():
            metrics = metrics_from(group, snapshots, sums[group])
            group.commit(states, observe(group, group.observed, metrics))
        after_each_segment()


def _buckets_visited(group: Group) -> int:
    """Return how many buckets the group has been through, counting each time that it has."""
    return group.committed[0].step // group.sampler.sampling.steps_in_an_epoch


def _sums_over_all_buckets(due: dict[Group, Snapshots], buckets: Buckets, visit: int) -> dict[Group, Sums]:
    """Return each group's sums over the whole stream, from one pass that ends with the bucket of this `visit`."""
    totals: dict[Group, Sums] = {}
    for later in range(1, buckets.count + 1) if due else ():
        rows = buckets.rows((visit + later) % buckets.count)
        for group, snapshots in due.items():
            # A bucket's weights make it stand for the whole stream, so the buckets are averaged.
            shares = [part / buckets.count for part in sums_over([rows], group, snapshots)]
            totals[group] = tuple(map(np.add, totals[group], shares)) if group in totals else tuple(shares)
    return totals
