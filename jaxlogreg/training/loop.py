"""The host's loop: between compiled stretches it looks at the runs, records, calls back, saves, and stops them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.data.sharded import Sharded
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.interface import progress_bar
from jaxlogreg.runtime.threads import cpu_cores, map_in_threads
from jaxlogreg.runtime.timing import running_seconds
from jaxlogreg.training.cohort import Cohort, Job
from jaxlogreg.training.layout import Layout, member_bytes
from jaxlogreg.training.member import Member
from jaxlogreg.training.survey import Survey, survey_the_start

_MOST_WORKERS = 8


class Keeper(Protocol):
    """A checkpoint."""

    def is_due(self) -> bool: ...

    def keep(self, members: Sequence[Member]) -> None:
        """Hold the members, as they now are, for the next write."""

    def write(self) -> None: ...


def train(
    members: Sequence[Member], keeper: Keeper | None = None, devices: Sequence[Any] = (), most: int | None = None
) -> None:
    """Take runs of one training set to their ends, at `most` so many at once, on its own device or among `devices`."""
    data = members[0].training.data
    # The programs of a mesh must be started in one order.
    workers = 1 if isinstance(data, Sharded) else len(devices) or min(cpu_cores(), _MOST_WORKERS)
    lanes = [data.copied_to(device) for device in devices] if isinstance(data, Rows) and devices else [data]
    n_lanes = len(lanes) if devices or data.placement.accelerated else workers
    most = most or max(1, len(lanes) * data.placement.budget // max(map(member_bytes, members)))
    waiting, active = deque(_in_kinds(members, most)), list[Cohort]()
    try:
        while waiting or active:
            while waiting and _has_room(active, len(waiting[0]), most, workers):
                alike = waiting.popleft()
                layout = Layout.of(
                    alike, 1 if waiting and not devices else n_lanes, _pauses_at_each_look(alike[0], keeper)
                )
                active.append(Cohort(alike, layout, lanes))
                survey_the_start(active[-1])
            _advance([cohort for cohort in active if cohort.running], data, workers)
            ended = [cohort for cohort in active if not cohort.running]
            if keeper and keeper.is_due():
                _keep(active, keeper)
                keeper.write()
            elif keeper:
                _keep(ended, keeper)
            active = [cohort for cohort in active if cohort not in ended]
            for member in (member for cohort in ended for member in cohort.members):
                member.release()
            progress_bar.reach(_share_done(members, active, waiting))
    except BaseException:
        if keeper:
            _keep(active, keeper)
        raise


def _advance(cohorts: list[Cohort], data: Data, workers: int) -> None:
    """Take each cohort through one stretch, and take the looks that fall in it. A stream's buckets serve them all."""
    buckets = data.buckets if isinstance(data, Streamed) else None
    if not cohorts:
        return
    earliest = min(cohort.bucket for cohort in cohorts)
    surveys, moving = [], [cohort for cohort in cohorts if cohort.bucket == earliest]
    while moving:
        bucket = buckets.rows(earliest % buckets.count) if buckets else None
        before = {member: member.stepping for cohort in moving for member in cohort.running}
        for member, seconds in _shared_seconds(
            [job for cohort in moving for job in cohort.stepping_jobs(bucket)], workers
        ):
            member.stepping += seconds
        looking = {cohort: snapshots for cohort in moving if (snapshots := cohort.snapshots())}
        surveys += [Survey(cohort, snapshots, before) for cohort, snapshots in looking.items()]
        for cohort in (moving := [cohort for cohort in moving if cohort not in looking]):
            cohort.commit()
        # A look at a stream reads all of it, so the others first go on to their own looks, or to the end of the bucket.
        moving = [cohort for cohort in moving if buckets and surveys and cohort.running and cohort.bucket == earliest]

    for index in range(buckets.count if buckets else 1) if surveys else ():
        part, share = (
            (buckets.rows((earliest + 1 + index) % buckets.count), 1 / buckets.count) if buckets else (data, 1.0)
        )
        jobs = [job for survey in surveys for job in survey.jobs(part, share, with_scores=index == 0)]
        for member, seconds in _shared_seconds(jobs, workers):
            member.evaluating += seconds
    for survey in surveys:
        survey.report()
        survey.cohort.commit()


def _shared_seconds(jobs: list[Job], workers: int) -> Iterator[tuple[Member, float]]:
    """Do the jobs, and yield each member's share of the time that has passed."""

    def timed(job: Job) -> float:
        began = running_seconds()
        job.work()
        return max(running_seconds() - began, 1e-9)

    began = running_seconds()
    durations = list(map_in_threads(timed, jobs, workers))
    overlap = max(running_seconds() - began, 1e-9) / sum(durations)
    return (
        (member, overlap * own / len(job.members))
        for job, own in zip(jobs, durations, strict=True)
        for member in job.members
    )


def _in_kinds(members: Sequence[Member], most: int) -> list[list[Member]]:
    """Return the members that have not finished, in lists of at `most` so many that one program can serve."""
    kinds = defaultdict(list)
    for member in filter(lambda member: not member.finished, members):
        options, n_rows = member.options, member.training.data.shape[0]
        leaves, structure = jax.tree.flatten(member.recipe)
        steps = member.step, options.most_steps, options.minibatch(n_rows), options.stride(n_rows), options.every_step
        kinds[structure, tuple(map(np.shape, leaves)), float(options.label_smoothing), steps].append(member)
    in_order = (sorted(alike, key=lambda member: member.options.seed) for alike in kinds.values())
    return [list(part) for alike in in_order for part in np.array_split(np.array(alike), -(-len(alike) // most))]


def _has_room(active: list[Cohort], count: int, most: int, workers: int) -> bool:
    """Return whether so many more members should start. Those of a stream all do, so as to share its passes."""
    if not active:
        return True
    idle = not active[0].training.data.in_memory or sum(len(cohort.groups) for cohort in active) < 2 * workers
    return idle and count + sum(len(cohort.members) for cohort in active) <= most


def _pauses_at_each_look(member: Member, keeper: Keeper | None) -> bool:
    """Return whether a callback must hear of a look at once, or a run that converges there be saved as it then is."""
    return bool(member.history and member.history.callback) or (keeper is not None and not member.options.every_step)


def _keep(cohorts: list[Cohort], keeper: Keeper) -> None:
    for cohort in cohorts:
        cohort.stow()
        keeper.keep(cohort.members)


def _share_done(members: Sequence[Member], active: list[Cohort], waiting: Sequence[list[Member]]) -> float:
    to_come = sum(len(cohort.running) * (1 - cohort.step / max(cohort.options.most_steps, 1)) for cohort in active)
    return 1 - (to_come + sum(map(len, waiting))) / len(members)
