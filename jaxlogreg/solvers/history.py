"""What a run records as it goes: the objective, scores on held-out rows, and the best point for early stopping."""

import numpy as np

from jaxlogreg.arrays import Array, xp
from jaxlogreg.control import select, when
from jaxlogreg.members import put_row
from jaxlogreg.solvers.state import Best, State
from jaxlogreg.solvers.status import Status
from jaxlogreg.solvers.task import Task


def blank_history(task: Task, n_members: int, dtype: np.dtype) -> Array | None:
    length, width = task.recording.length, 1 + len(task.recording.names)
    return np.full((n_members, length, width), np.nan, dtype) if length else None


def record(task: Task, state: State, moved: Array) -> State:
    """Return the state with an entry for each member that has just `moved` to a step at which one is due."""
    recording, stops_early, point = task.recording, task.stopping.patience is not None, state.point
    if not (recording.length or stops_early):
        return state
    on_time = moved & (state.steps % recording.every == 0)
    due = on_time | (stops_early & moved & (state.steps >= task.stopping.max_steps))
    entry = point.value / task.divisor
    if held_out := recording.held_out:
        unscored = xp.zeros_like(entry, shape=(len(entry), 1, len(recording.names)))
        scores = when(due, lambda: held_out.scores.on(held_out.rows, point.theta) + unscored, unscored)
        entry = xp.concatenate([entry, scores], axis=-1)
    if recording.length:
        state = state._replace(history=put_row(state.history, state.steps // recording.every, entry, on_time))
    if not stops_early:
        return state
    here = Best(point, state.steps, loss=entry[..., 1:2])
    return state._replace(
        best=here if state.best is None else select(due & (here.loss < state.best.loss), here, state.best)
    )


def back_at_best(task: Task, state: State) -> State:
    """Return a finished run at its best point. One that never beat its start, and has doubled since, has diverged."""
    if (best := state.best) is None:
        return state
    risen = (best.step == 0) & (state.point.value > 2 * xp.maximum(state.verdict.first_value, task.stopping.null_loss))
    early = (best.step < state.steps) & ~xp.isinf(state.gap)
    status = xp.where(early, np.int32(Status.STOPPED_EARLY), state.verdict.status)
    status = xp.where(risen, np.int32(Status.DIVERGED), status)
    return state._replace(point=best.point, verdict=state.verdict._replace(status=status))


def curves(entries: np.ndarray, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray] | None]:
    """Return (history, validation history) as users see them, from entries along the axis before the last."""
    objective, *scores = np.ascontiguousarray(np.moveaxis(entries, -1, 0), float)
    return objective, dict(zip(names, scores, strict=True)) or None
