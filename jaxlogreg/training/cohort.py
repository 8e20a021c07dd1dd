"""A cohort: runs that share a program and keep in step. They are stepped in groups of one width."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.arrays import in_dtype
from jaxlogreg.data.block import Data
from jaxlogreg.data.rows import Rows
from jaxlogreg.members import take_members
from jaxlogreg.runtime.programs import in_xla
from jaxlogreg.training.layout import Layout
from jaxlogreg.training.member import Member
from jaxlogreg.training.program import Moved, Schedule, advance
from jaxlogreg.training.recipe import Recipe, Run
from jaxlogreg.training.rules.lazy import for_columns
from jaxlogreg.training.sampler import Sampler, sampling_of


class Job(NamedTuple):
    """Work that any thread may do, and the members whose time it counts as."""

    work: Callable[[], None]
    members: Sequence[Member]


class Snapshots(NamedTuple):
    """Each running member's parameters at the steps at which a look is due."""

    steps: np.ndarray  # (looks,)
    thetas: np.ndarray  # (members, looks, K, P)
    penalties: np.ndarray  # (members, looks)


@dataclass(eq=False)
class _Group:
    members: list[Member]  # any that have finished stay until the cohort regroups
    slots: list[Member]  # the same, with repeats up to the width
    lane: int
    runs: Run  # on the device
    recipes: dict[int | None, Recipe] = field(default_factory=dict)  # for the columns that a lazy step sees, or all
    moved: Moved | None = None  # until the host has taken its looks


class Cohort:
    def __init__(self, members: list[Member], layout: Layout, lanes: Sequence[Data]) -> None:
        """`lanes` are copies of the rows in memory, among whose devices the groups are shared."""
        self.members, self.layout, self._lanes = members, layout, lanes
        first = members[0]
        self.training, self.options, self.step = first.training, first.options, first.step
        self.sampler = Sampler(sampling_of(self.training, self.options), self.training.some_rows.X.layout == "sparse")
        self._stride = self.options.stride(self.training.data.shape[0])
        self._stops: np.ndarray | None = None
        self._owes_a_look = self.step > 0 and self._is_look(np.array(self.step)).item()
        self.groups = self._grouped()

    @property
    def running(self) -> list[Member]:
        return [member for group in self.groups for member in group.members if not member.finished]

    @property
    def bucket(self) -> int:
        """The number of buckets of a stream that it has been through, counting each time."""
        return 0 if self.training.data.in_memory else self.step // self.sampler.sampling.epoch

    def stepping_jobs(self, bucket: Rows | None) -> list[Job]:
        """Return the jobs that take each group through its next round, on a stream's `bucket` or on its own lane."""
        counts, stops = self._next_steps()
        self._stops, jobs = stops.ravel(), []
        schedules: dict[Any, list[Schedule]] = {}
        for group in self.groups:
            data: Any = bucket or self._lanes[group.lane]
            seeds = tuple(member.options.seed for member in group.slots[: None if self.layout.own_seeds else 1])
            if seeds not in schedules:
                schedules[seeds] = [
                    self._schedule(data, seeds, *stretch) for stretch in zip(counts, stops, strict=True)
                ]
            calls = [self._arguments(group, data, schedule) for schedule in schedules[seeds]]
            running = [member for member in group.members if not member.finished]
            jobs.append(Job(functools.partial(self._advance, group, calls), running))
        return jobs

    def snapshots(self) -> Snapshots | None:
        """Return what the stretch has left to look at. With nothing, it stops the members that have blown up."""
        assert self._stops is not None
        stops, first = np.unique(self._stops, return_index=True)
        due, thetas, penalties = first[self._is_look(stops)], [], []
        for group in self.groups:
            assert group.moved is not None
            slots = [slot for slot, member in enumerate(group.members) if not member.finished]
            if due.size:
                looks = slice(due[0], due[-1] + 1) if due[-1] - due[0] < due.size else due
                kept = np.asarray(group.moved.thetas)[looks].swapaxes(0, 1)
                thetas.append(kept if len(slots) == len(kept) else kept[slots])
                penalties.append(group.moved.penalties[looks].T[slots])
                continue
            for slot in slots:
                if not np.isfinite(group.moved.penalties[-1, slot]):
                    group.members[slot].blow_up(int(stops[-1]))
        if not due.size:
            return None
        thetas = thetas if len(thetas) == 1 else [np.concatenate(thetas)]
        return Snapshots(self._stops[due], thetas[0], np.concatenate(penalties))

    @property
    def next_step(self) -> int:
        """The step at which the stretch in hand ends."""
        return self.step if self._stops is None else int(self._stops[-1])

    def commit(self) -> None:
        """Move on to the end of the stretch, once its looks have been taken. Then use fewer groups, if that can be."""
        moved = [replace(group, runs=group.moved.runs, moved=None) for group in self.groups if group.moved]
        self.groups, self.step, self._stops, self._owes_a_look = moved, self.next_step, None, False
        if (running := self.running) and len(self._in_groups(running)) < len(self.groups):
            self.stow()
            self.groups = self._grouped()

    def stow(self) -> None:
        """Give each member its state at the last commit, in NumPy."""
        for group in self.groups:
            runs = jax.device_get(group.runs)
            for slot, member in enumerate(group.members):
                member.step, member.run = self.step, jax.tree.map(lambda leaf: leaf[slot], runs)  # noqa: B023

    def _is_look(self, steps: np.ndarray) -> np.ndarray:
        return (steps >= self.options.most_steps) | (steps % self._stride == 0 if self._stride else False)

    def _next_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each stretch's step numbers, and where its parts stop: at a look, a bucket's end or the run's."""
        looks, length, end = self.layout.looks, self.layout.steps, self.options.most_steps
        if not self.training.data.in_memory:
            end = min(end, (self.bucket + 1) * self.sampler.sampling.epoch)
        if self._owes_a_look:  # it has been resumed, and some member may not have had its look at this step
            end = self.step
        stride, marks = self._stride or self.step + length, [self.step]
        for _ in range(looks * self.layout.stretches):
            marks.append(min(marks[-1] + length, (marks[-1] // stride + 1) * stride, end))
        firsts, stops = np.reshape([marks[:-1], marks[1:]], (2, -1, looks))
        needed = max(1, np.count_nonzero(firsts[:, 0] < end))
        counts = np.minimum(firsts[:needed, :, None] + np.arange(length), 2**31 - 1)
        return counts.astype(np.int32), stops[:needed].astype(np.int32)

    def _schedule(self, data: Any, seeds: tuple[int, ...], counts: np.ndarray, stops: np.ndarray) -> Schedule:
        shape = (-1, 1, 1) if self.layout.own_seeds else ()
        schedule = Schedule(counts, stops, np.array(seeds, np.int32).reshape(shape))
        return schedule._replace(drawn=self.sampler.on_the_host(data, schedule)) if data.placement.on_host else schedule

    def _arguments(self, group: _Group, data: Any, schedule: Schedule) -> tuple[Any, ...]:
        """Return what `advance` takes beside the runs."""
        drawn, n_features, sampling = schedule.drawn, data.shape[1], self.sampler.sampling
        if drawn is None:
            sampling = self.sampler.on_a_device(data)
            seen = min(sampling.entries, n_features)
        else:
            seen = 0 if drawn.columns is None else drawn.columns.shape[-1]
            data = data.lent if drawn.entries is None else data.lent_without_columns
        recipes = self._recipes(group, seen if sampling.lazy else None)
        return (sampling,), take_members(data, [0]), recipes, schedule, self._recipes(group, None)

    def _advance(self, group: _Group, calls: list[tuple[Any, ...]]) -> None:
        runs, kept = group.runs, []
        for fixed, data, recipes, schedule, fresh in calls:
            runs, *looks = in_xla(advance, fixed, data, recipes, runs, schedule, fresh)
            kept.append(looks)
        thetas, penalties = zip(*kept, strict=True)
        group.moved = Moved(
            runs, thetas[0] if len(calls) == 1 else np.concatenate(thetas), np.concatenate(jax.device_get(penalties))
        )

    def _recipes(self, group: _Group, n_columns: int | None) -> Recipe:
        if n_columns not in group.recipes:
            recipes = [
                member.recipe if n_columns is None else _for_columns(member, n_columns) for member in group.slots
            ]
            group.recipes[n_columns] = self._on_lane(group.lane, recipes)
        return group.recipes[n_columns]

    def _on_lane(self, lane: int, trees: list[Any]) -> Any:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
        return self._lanes[lane].beside(in_dtype(stacked, self.training.data.placement.dtype))

    def _in_groups(self, members: list[Member]) -> list[list[Member]]:
        by_seed, width = defaultdict(list), self.layout.width
        for member in members:
            by_seed[None if self.layout.own_seeds or not self.sampler.sampling.size else member.options.seed].append(
                member
            )
        return [own[first : first + width] for own in by_seed.values() for first in range(0, len(own), width)]

    def _grouped(self) -> list[_Group]:
        groups, running = [], [member for member in self.members if not member.finished]
        for members, lane in zip(self._in_groups(running), itertools.cycle(range(len(self._lanes)))):
            slots = [members[slot % len(members)] for slot in range(self.layout.width)]
            runs = self._on_lane(lane, [member.run or member.before_the_start() for member in slots])
            groups.append(_Group(members, slots, lane, runs))
        for member in running:
            member.run = None
        return groups


def _for_columns(member: Member, n_columns: int) -> Recipe:
    """Return the recipe of a lazy step, whose optimiser is shown only so many rows of the kernel."""
    recipe, like = member.recipe, member.training.layer
    rule = for_columns(recipe.rule, member.options.solver, like, n_columns)
    return replace(recipe, rule=rule, penalty=replace(recipe.penalty, l2=0.0))
