"""How runs are cut into programs: how many go side by side, and for how many steps.

No choice depends on the length of a run or of its history, so a longer one compiles nothing new. None depends on a
clock, so every process of a job, and a run that is resumed, makes the same.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxlogreg.runtime.costs import Work
from jaxlogreg.training.member import Member

_STRETCH_SECONDS = 0.05  # between returns to the host, which then costs a few hundredths of the time
_LONGEST = 4  # times that, for a stretch that is part of an epoch or of the way to a look, and so is seldom wasted
_MOST_STEPS = 1024  # in a stretch; a run that ends sooner still goes through them, with no effect
_MOST_LOOKS = 256
_MOST_CELLS = 1 << 22  # of a stretch's row numbers or entries, and of the parameters that it keeps for its looks
_WORTH_A_GROUP = 30e-6  # seconds for a step, below which a group's overhead outweighs its members' work
_MATRIX_PRODUCT = 32  # log odds for each row, at which a CPU's products are near their full speed
_BOUND_BY_MEMORY = 16  # log odds for each row, up to which a dense pass costs hardly more than for one
_ROUND_SECONDS = 0.5  # at most, for stretches that follow one another with no return to the loop
_MOST_ON_A_CPU = 128  # members in a group
_ACCELERATION = 100  # an accelerator's speed over one core's, roughly
_LAUNCH_SECONDS = 25e-6  # of a step on an accelerator, however small
_COPIES = 20  # a stretch copies its state once, which should cost no more than this fraction of it: 1 / 20


class Layout(NamedTuple):
    width: int  # members in a group, which is one call of a program
    own_seeds: bool  # the members of a group may draw different batches
    looks: int  # in a stretch,
    steps: int  # and before each of them
    stretches: int = 1  # in a round, whose looks then share one pass

    def looks_in_a_round(self, stride: int | None) -> int:
        return max(1, self.looks * self.stretches // math.ceil((stride or 1) / self.steps))

    @classmethod
    def of(cls, members: Sequence[Member], lanes: int, pause_at_each_look: bool) -> "Layout":
        """Return the layout for members of one kind, which have so many cores or devices."""
        first, costs = members[0], _Costs.of(members[0])
        n_seeds = len({member.options.seed for member in members}) if costs.minibatch else 1
        sharing = math.ceil(len(members) / n_seeds)
        own_seeds = n_seeds > 1 and not costs.sparse and costs.step(sharing) < 2 * _WORTH_A_GROUP
        together, n_sets = (len(members), 1) if own_seeds else (sharing, n_seeds)
        width = _width(costs, together, math.ceil(lanes / n_sets), first.may_stop_early)

        batches = costs.rows * (costs.width if costs.sparse else 1) * (width if own_seeds else 1)
        seconds = max(_STRETCH_SECONDS / (_LONGEST if costs.accelerated else 1), _COPIES * costs.copy(width))
        most = min(_MOST_STEPS, max(1, _MOST_CELLS // batches)) if costs.minibatch else _MOST_STEPS
        usual, longest = (min(most, math.ceil(times * seconds / costs.step(width))) for times in (1, _LONGEST))
        n_rows = first.training.data.shape[0]
        stride, epoch = first.options.stride(n_rows), first.options.epoch(n_rows)
        if stride is None:
            return cls(width, own_seeds, 1, usual // epoch * epoch or _even_share(epoch, longest))
        looks = min(usual // stride, _MOST_LOOKS, _MOST_CELLS // (width * first.start.size))
        if first.may_stop_early:  # steps beyond the stop are wasted, and so are their looks
            looks = min(looks, int(_STRETCH_SECONDS / costs.look(len(members))))
        looks, steps = 1 if pause_at_each_look else max(looks, 1), _even_share(stride, longest)
        if first.may_stop_early or costs.sparse or not first.training.data.in_memory:
            return cls(width, own_seeds, looks, steps)
        shared = math.ceil(_BOUND_BY_MEMORY / (len(members) * costs.outputs))
        shared = min(shared, int(_ROUND_SECONDS / (stride * costs.step(width))))
        return cls(width, own_seeds, looks, steps, max(1, shared // looks * math.ceil(stride / steps)))


def member_bytes(member: Member) -> int:
    """Return what a run holds at its peak: its state twice, a gradient, its looks, and any preconditioner."""
    cells, costs = member.start.size, _Costs.of(member)
    state = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(member.recipe.rule.state_shapes))
    preconditioner = 0 if member.options.every_step else 4 * min(cells, 2048) ** 2
    held_out = member.training.held_out
    ranks = 4 * costs.outputs * held_out.rows.shape[0] if held_out and not held_out.scores.additive else 0
    return (
        member.start.itemsize * (2 * state + 8 * cells + 4 * min(costs.rows, 4096) * costs.outputs + ranks)
        + 8 * preconditioner
    )


class _Costs(NamedTuple):
    """Rough seconds, from which only the sizes of programs follow."""

    work: Work  # of a pass
    rows: int  # in a step
    updated: int  # parameters, in a step
    parameters: int
    accelerated: bool

    @classmethod
    def of(cls, member: Member) -> "_Costs":
        training, data = member.training, member.training.data
        work = training.some_rows.work._replace(rows=data.shape[0], outputs=training.outputs)
        rows = member.options.minibatch(work.rows) or work.rows
        updated = min(rows * work.width * work.outputs, member.start.size) if member.options.lazy else member.start.size
        return cls(work, rows, updated, member.start.size, data.placement.accelerated)

    @property
    def minibatch(self) -> bool:
        return self.rows < self.work.rows

    @property
    def sparse(self) -> bool:
        return self.work.layout == "sparse"

    @property
    def width(self) -> int:
        return max(self.work.width, 1)

    @property
    def outputs(self) -> int:
        return self.work.outputs

    def step(self, members: int) -> float:
        seconds = 2 * self._products(self.rows, members) + 1.5e-9 * members * self.updated
        packing = 30e-9 * self.rows * self.width * (self.sparse and self.minibatch)
        return _LAUNCH_SECONDS + seconds / _ACCELERATION if self.accelerated else 3e-6 + seconds + packing

    def look(self, members: int) -> float:
        return self._products(self.work.rows, members) / (_ACCELERATION if self.accelerated else 1)

    def copy(self, members: int) -> float:
        return 3e-9 * members * self.parameters / (_ACCELERATION if self.accelerated else 1)

    def _products(self, rows: int, members: int) -> float:
        for_an_entry = 0.02 if self.work.layout == "dense" else 0.7
        return 1e-9 * rows * (0.3 * self.width + members * self.outputs * (3 + for_an_entry * self.width))


def _width(costs: _Costs, count: int, lanes: int, may_stop_early: bool) -> int:
    """Return the members in a group: few enough for every lane to have one, and for groups to end as members stop."""
    width = count if costs.accelerated else min(count, _MOST_ON_A_CPU)
    wanted = math.ceil(count / lanes)
    if may_stop_early:
        wanted = min(wanted, math.ceil(_MATRIX_PRODUCT / costs.outputs))
    worth_a_group = 8 * _LAUNCH_SECONDS if costs.accelerated and lanes == 1 else _WORTH_A_GROUP
    while width > wanted and costs.step(narrower := max(wanted, math.ceil(width / 2))) >= worth_a_group:
        width = narrower
    return _even_share(count, width)


def _even_share(total: int, most: int) -> int:
    """Return the size of the fewest equal parts, of at most `most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / most))
