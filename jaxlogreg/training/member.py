"""One run, as the host follows it: its history, its best point, and when it stops."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.members import take_members
from jaxlogreg.objective.likelihoods import Likelihood
from jaxlogreg.objective.params import Params, from_theta
from jaxlogreg.objective.problem import Point, Problem, penalised
from jaxlogreg.scores.curves import History
from jaxlogreg.solvers.convergence.gap_estimate import Reviewed, first_with_a_verdict
from jaxlogreg.solvers.convergence.review import review
from jaxlogreg.solvers.convergence.wide_separation import checked_status
from jaxlogreg.solvers.planning import make_gap_estimator
from jaxlogreg.solvers.preconditioners import Summary
from jaxlogreg.solvers.rounds import begin
from jaxlogreg.solvers.state import Ending, State, WarmStart
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task
from jaxlogreg.training.options import RunOptions
from jaxlogreg.training.recipe import Average, Recipe, Run, as_layer
from jaxlogreg.training.training_set import TrainingSet

_BLOWN_UP = 1e8  # times the first objective: a run that gets there will not come back
_ROUNDING = 100  # units of rounding, in an objective


def is_sound(value: Array, first_value: Array) -> Array:
    """Return whether an objective is finite, and low enough for the run to come back from."""
    return abs(value) < _BLOWN_UP * (abs(first_value) + 1)


def has_risen(value: Array, ceiling: Array, dtype: np.dtype) -> Array:
    """Return whether a run's last objective is above its `ceiling` by more than rounding."""
    return value > ceiling + _ROUNDING * np.finfo(dtype).eps * xp.abs(value)


def gauge_of(training: TrainingSet, recipe: Recipe, options: RunOptions, place: int = 0) -> Task:
    """Return the task by which the exact side judges a run: that of the objective which it really minimises."""
    data, totals = take_members((training.data, training.totals), [place])
    problem = Problem(data, cast(Likelihood, recipe.loss), recipe.on_the_sum(data.shape[1], with_decay=True))
    return make_gap_estimator(problem, totals, options)


class Look(NamedTuple):
    """A run at a step at which it was evaluated on all the rows."""

    step: int
    value: float  # of the objective
    held_out_loss: float
    theta: np.ndarray  # (K, P)


class Looks(NamedTuple):
    """The same at several steps, along the first axis."""

    steps: np.ndarray
    values: np.ndarray
    scores: np.ndarray  # on the held-out rows, with the log loss first
    thetas: np.ndarray
    seconds: np.ndarray  # that its steps had taken
    sums: tuple[np.ndarray, np.ndarray] | None = None  # the loss and the gradient of the rows, where tol > 0

    def at(self, index: int) -> Look:
        held_out_loss = self.scores[index, 0] if self.scores.size else np.nan
        return Look(int(self.steps[index]), float(self.values[index]), float(held_out_loss), self.thetas[index])


class Result(NamedTuple):
    look: Look  # whose parameters are returned
    status: Status
    steps: int


@dataclass(eq=False)
class Member:
    training: TrainingSet
    place: int  # of its variant of the rows
    options: RunOptions
    recipe: Recipe
    start: np.ndarray  # (K, P)
    history: History | None = None
    key: str = ""  # by which a checkpoint knows it

    step: int = 0  # that `run` is at,
    run: Run | None = None  # in NumPy, while it is in no group
    first_value: float = np.nan
    ceiling: float = np.nan  # a run that ends above this has diverged
    last: Look | None = None  # the latest at which it was sound
    best: Look | None = None  # under `patience`
    verdict: Status | None = None  # if it has stopped before its last step, or has been judged at that
    stopped_at: int = 0
    collinear: bool = False
    stepping: float = 0.0  # its share of the seconds spent on steps,
    evaluating: float = 0.0  # and on looks
    reviewed: Reviewed | None = None  # where tol > 0
    _gauged: tuple[Task, State] | None = None

    @property
    def finished(self) -> bool:
        return self.verdict is not None or (self.last is not None and self.last.step >= self.options.most_steps)

    @property
    def may_stop_early(self) -> bool:
        watched = self.history is not None and bool(self.history.goal or self.history.callback)
        return watched or bool(self.options.patience) or not self.options.every_step

    @property
    def null_value(self) -> float:
        """The cross-entropy where all the log odds are zero, on the scale of its objective."""
        weight = take_members(self.training.totals.weight, [self.place]).item()
        return weight * math.log(self.training.n_classes) / float(self.recipe.divisor)

    def before_the_start(self) -> Run:
        """Return its first parameters, beside zeros in the shapes of the rest, which the first stretch fills in."""

        def zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.broadcast_to(np.zeros((), like.dtype), like.shape)

        params, state = as_layer(self.start), jax.tree.map(zeros, self.recipe.rule.state_shapes)
        return Run(
            params, state, None if self.recipe.decay is None else Average(params, np.zeros((), self.start.dtype))
        )

    def begin(self, looks: Looks, value_at_zero: float) -> None:
        """Take the look at the start."""
        self.first_value, self.ceiling = looks.values[0], max(looks.values[0], value_at_zero)
        if not (np.isfinite(self.first_value) and self.null_value > 0):
            self.last = looks.at(0)
            return self._stop(Status.INVALID_INPUT, 0)
        return self.see(looks)

    def see(self, looks: Looks) -> None:
        """Take some looks in order, as far as any that stops the run."""
        first = 0 if self.last is None else int(np.searchsorted(looks.steps, self.last.step, "right"))
        blown_up = first + np.flatnonzero(~is_sound(looks.values[first:], self.first_value))
        end, stop = blown_up.min(initial=len(looks.steps)), None
        for rule in (self._by_tolerance, self._by_patience, self._by_history):
            if first < end and (found := rule(looks, first, end)) and (stop is None or found[0] < stop[0]):
                end, stop = found[0] + 1, found
        if first < end:
            self.last, self.best = looks.at(end - 1), self._best_among(looks, first, end)
        if stop:
            self._stop(stop[1], looks.steps[stop[0]])
        elif blown_up.size:
            self.blow_up(looks.steps[end])

    def blow_up(self, step: int) -> None:
        """Stop the run, whose objective has left the range of floats, or all but."""
        self._stop(Status.DIVERGED, step)

    def release(self) -> None:
        """Let go of all that a finished run does not need."""
        self.run = self._gauged = self.reviewed = None
        self.last, self.best = (look and look._replace(theta=look.theta.copy()) for look in (self.last, self.best))

    def result(self) -> Result:
        """Return how a finished run ended."""
        assert self.last is not None
        last, best, status = self.last, self.best, self.verdict
        steps = last.step if status is None else self.stopped_at
        if status is None:
            risen = has_risen(last.value, self.ceiling, self.training.data.placement.dtype)
            status = Status.DIVERGED if risen else Status.MAX_STEPS
        if best is None or last.held_out_loss < best.held_out_loss:  # the last step need not be one of the history's
            return Result(last, status, steps)
        if self.verdict == Status.DIVERGED or (best.step == 0 and last.value > 2 * self.ceiling):
            return Result(best, Status.DIVERGED, steps)
        return Result(best, Status.STOPPED_EARLY if best.step < steps else status, steps)

    def params(self, theta: np.ndarray) -> Params:
        """Return a (K, P) theta as users hold it."""
        return from_theta(self.as_reported(theta))

    def as_reported(self, theta: np.ndarray) -> np.ndarray:
        """Return a (K, P) theta in float64, and exactly on any bounds that a run in float32 has rounded."""
        theta, penalty = np.array(theta, float, order="C"), self.recipe.penalty
        if penalty.nonsmooth:
            eps = float(np.finfo(self.training.data.placement.dtype).eps)
            theta[:, :-1] = penalty.project(penalty.snapped(theta[:, :-1], eps))
        return theta

    def judged(self, theta: np.ndarray, steps: int) -> tuple[Task, Ending]:
        """Return what the exact side finds at theta, for standard errors and warnings."""
        task = gauge_of(self.training, self.recipe, self.options, self.place)
        state = review(task, begin(task, WarmStart(theta[None], steps=np.int32(steps))))
        return task, Ending.of(state, Summary.of(state.preconditioner))

    def _stop(self, verdict: Status, step: int) -> None:
        self.verdict, self.stopped_at = verdict, int(step)

    def _by_tolerance(self, looks: Looks, first: int, end: int) -> tuple[int, Status] | None:
        if self.options.every_step:
            return None
        thetas = np.asarray(looks.thetas[first:end], float)
        if self._gauged is None:
            task = gauge_of(self.training, self.recipe, self.options, self.place)
            self._gauged = task, self.reviewed.state(task) if self.reviewed else begin(task, WarmStart(thetas[:1]))
        task, state = self._gauged
        thetas = task.problem.penalty.snapped(thetas, task.problem.eps)  # float32 leaves them just off a bound
        points: Point = state.point
        if looks.sums is not None:
            points = penalised(task.problem.penalty, thetas, *(part[first:end] for part in looks.sums))
        state, found = first_with_a_verdict(task, state, points, looks.steps[first:end, None, None])
        self._gauged, self.reviewed = (task, state), Reviewed(state.point.theta, state.verdict)
        if found is None:
            return None
        index, last = found
        status = Status(checked_status(task, last.point.theta, last.verdict.status, last.steps)[0].item())
        if status == Status.MAX_STEPS:
            return None
        self.collinear = bool(last.preconditioner.nullity.any()) and not np.all(task.problem.penalty.l2[..., :-1] > 0)
        return first + index, status

    def _by_patience(self, looks: Looks, first: int, end: int) -> tuple[int, Status] | None:
        if not self.options.patience:
            return None
        allowed = self.options.patience * self.options.epoch(self.training.data.shape[0])
        best_step, least = (0, np.inf) if self.best is None else (self.best.step, self.best.held_out_loss)
        for index in range(first, end):
            if looks.scores[index, 0] < least:
                best_step, least = looks.steps[index], looks.scores[index, 0]
            if looks.steps[index] - best_step >= allowed and self._on_time(looks.steps[index]):
                return index, Status.STOPPED_EARLY
        return None

    def _by_history(self, looks: Looks, first: int, end: int) -> tuple[int, Status] | None:
        if self.history is None:
            return None
        due = first + np.flatnonzero(self.history.is_due(looks.steps[first:end]))
        passes = looks.steps[due] * self.share_of_rows
        entries = np.column_stack([passes, looks.seconds[due], looks.values[due], looks.scores[due]])
        index = self.history.record(entries, lambda index: self.params(looks.thetas[due[index]]))
        return None if index is None else (int(due[index]), Status.STOPPED_EARLY)

    def _best_among(self, looks: Looks, first: int, end: int) -> Look | None:
        """Return the best so far. A last step between two entries does not count, since a longer run would skip it."""
        on_time = first + np.flatnonzero(self._on_time(looks.steps[first:end]))
        if not (self.options.patience and on_time.size):
            return self.best
        look = looks.at(on_time[np.argmin(np.nan_to_num(looks.scores[on_time, 0], nan=np.inf))])
        better = self.best is None or look.held_out_loss < self.best.held_out_loss
        return look._replace(theta=look.theta.copy()) if better else self.best

    def _on_time(self, steps: np.ndarray) -> np.ndarray:
        return steps % (self.options.stride(self.training.data.shape[0]) or 1) == 0

    @functools.cached_property
    def share_of_rows(self) -> float:
        """The passes that a step counts as."""
        n_rows = self.training.data.shape[0]
        return (self.options.minibatch(n_rows) or n_rows) / n_rows


def new_member(
    training: TrainingSet, options: RunOptions, recipe: Recipe, init: Params | None, place: int = 0
) -> Member:
    """Return a run that starts at `init`, or at zero."""
    return Member(training, place, options, recipe, np.asarray(first_theta(training, recipe, init)))


def first_theta(training: TrainingSet, recipe: Recipe, init: Params | None) -> Array:
    """Return the (K, P) theta at which a run starts: the allowed one that is nearest to `init`, or to zero."""
    data = training.data
    if init is None and not recipe.penalty.nonsmooth:
        return np.broadcast_to(np.zeros((), data.placement.dtype), (training.outputs, data.shape[1] + 1))
    coef, intercept = init or (np.zeros((training.outputs, data.shape[1])), np.zeros(training.outputs))
    coef = recipe.penalty.project(xp.reshape(xp.asarray(coef), (training.outputs, -1)))
    intercept = xp.broadcast_to(xp.reshape(xp.asarray(intercept), (-1, 1)), (training.outputs, 1))
    return xp.concatenate([coef, data.intercept * intercept], axis=1).astype(data.placement.dtype)
