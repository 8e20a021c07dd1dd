"""The looks that a cohort is due after a stretch: they are evaluated in parts, and then shown to its members."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxlogreg.data.block import Data
from jaxlogreg.data.streamed import Streamed
from jaxlogreg.training.cohort import Cohort, Job, Snapshots
from jaxlogreg.training.looks import Evaluator
from jaxlogreg.training.member import Looks, Member


class Survey:
    def __init__(self, cohort: Cohort, snapshots: Snapshots, stepping_before: Mapping[Member, float]) -> None:
        """`stepping_before` are the members' seconds when the stretch began."""
        self.cohort, self._members, self._snapshots = cohort, cohort.running, snapshots
        self._before, self._evaluator = stepping_before, evaluator_of(cohort)
        self._thetas = snapshots.thetas.reshape(-1, *snapshots.thetas.shape[2:])
        self._owners = np.arange(len(self._members)).repeat(len(snapshots.steps))
        self._places = np.array([member.place for member in self._members])[self._owners]
        held_out, count = cohort.training.held_out, len(self._thetas)
        self._sums = [np.zeros((count, 1, 1))] + (
            [np.zeros(self._thetas.shape)] if self._evaluator.with_gradient else []
        )
        self._scores = np.empty((count, len(held_out.scores.names) if held_out else 0))

    def jobs(self, data: Data, share: float, with_scores: bool) -> list[Job]:
        """Return the jobs that add the sums over `data`, times its `share`, and that score any held-out rows."""
        size, held_out = self._evaluator.size, self.cohort.training.held_out
        parts = [slice(first, first + size) for first in range(0, len(self._thetas), size)]

        def add(part: slice) -> None:
            found = self._evaluator.sums(data, self._thetas[part], self._places[part])
            for total, sums in zip(self._sums, found, strict=True):
                total[part] += share * sums

        def score(part: slice) -> None:
            assert held_out is not None
            self._scores[part] = self._evaluator.scores(held_out, self._thetas[part], self._places[part])[:, 0]

        return [
            Job(functools.partial(work, part), [self._members[owner] for owner in np.unique(self._owners[part])])
            for work in [add] + [score] * bool(held_out and with_scores)
            for part in parts
        ]

    def report(self) -> None:
        """Show each member its looks, in the caller's thread."""
        steps, cohort = self._snapshots.steps.astype(int), self.cohort
        through = (steps - cohort.step) / max(cohort.next_step - cohort.step, 1)
        for index, member in enumerate(self._members):
            own = slice(index * len(steps), (index + 1) * len(steps))
            loss, *gradient = (sums[own] for sums in self._sums)
            values = loss.ravel() / member.recipe.divisor + self._snapshots.penalties[index]
            seconds = self._before[member] + through * (member.stepping - self._before[member])
            sums = (loss, gradient[0]) if gradient else None
            member.see(Looks(steps, values, self._scores[own], self._thetas[own], seconds, sums))


def evaluator_of(cohort: Cohort) -> Evaluator:
    training = cohort.training
    count = cohort.layout.looks_in_a_round(cohort.options.stride(training.data.shape[0])) * len(cohort.members)
    if training.held_out and not training.held_out.scores.additive:  # which hold all the log odds of each theta
        count = cohort.layout.width
    loss, accelerated = cohort.members[0].recipe.loss, training.data.placement.accelerated
    return Evaluator.of(loss, not cohort.options.every_step, count, training.outputs, accelerated)


def survey_the_start(cohort: Cohort) -> None:
    """Show each new member its look at step 0. Members on the same rows have the same, but for their penalties."""
    members = [member for member in cohort.running if member.last is None]
    if not members:
        return
    training, evaluator, start = cohort.training, evaluator_of(cohort), members[0].start
    places, owners = np.unique([member.place for member in members], return_inverse=True)
    at_zero = not start.any()

    def for_each_place(evaluate: functools.partial[np.ndarray], theta: np.ndarray) -> np.ndarray:
        parts = np.split(places, range(evaluator.size, len(places), evaluator.size))
        return np.concatenate([evaluate(np.repeat(theta[None], len(part), 0), part) for part in parts])[owners, 0]

    def loss_of(thetas: np.ndarray, places: np.ndarray) -> np.ndarray:
        data = training.data
        if not (isinstance(data, Streamed) and (buckets := data.buckets)):
            return evaluator.sums(data, thetas, places)[0]
        return np.mean(
            [evaluator.sums(buckets.rows(index), thetas, places)[0] for index in range(buckets.count)], axis=0
        )

    divisors, losses_at = np.array([member.recipe.divisor for member in members]), functools.partial(loss_of)
    if training.loss_at_zero_is_known(cohort.options):
        null_values = np.array([member.null_value for member in members])
    else:
        null_values = for_each_place(losses_at, np.zeros_like(start))[:, 0] / divisors
    values = null_values if at_zero else for_each_place(losses_at, start)[:, 0] / divisors
    scores = np.empty((len(members), 0))
    if training.held_out:
        scores = for_each_place(functools.partial(evaluator.scores, training.held_out), start)
    for member, value, null_value, own_scores in zip(members, values, null_values, scores, strict=True):
        value = np.array([value + (0 if at_zero else member.recipe.penalty_at(start))])
        member.begin(Looks(np.zeros(1, int), value, own_scores[None], start[None], np.zeros(1)), null_value)
