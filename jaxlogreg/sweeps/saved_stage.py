"""A stage of exact fits in a batch's checkpoint, if it has one."""

import numpy as np

from jaxlogreg.fitting.checkpoint import BatchCheckpoint, Record
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.state import Observer, WarmStart
from jaxlogreg.solvers.task import Task
from jaxlogreg.sweeps.settings import Results


class SavedStage:
    """A finished stage is kept whole. Of a running one only the parameters are, which are a sound start."""

    def __init__(self, checkpoint: BatchCheckpoint | None, keys: list[int]) -> None:
        self._checkpoint, self._keys = checkpoint, keys
        record = checkpoint and checkpoint.saved(keys[0])
        self._arrays = arrays = record.arrays if record and record.fields["keys"] == keys else {}
        self.finished: tuple[Results, Point, np.ndarray] | None = None  # with the ends, and the passes up to them
        if "passes" in arrays:
            results = Results(*map(arrays.__getitem__, Results._fields))
            self.finished = results, Point(results.theta, arrays["loss"], arrays["gradient"]), arrays["passes"]

    def resumed(self, start: WarmStart) -> WarmStart:
        return WarmStart(self._arrays["theta"], sample=start.sample) if self._arrays else start

    def observer(self, task: Task, recorder: Observer | None) -> Observer | None:
        """Return the `recorder`, or else an observer that saves.

        A history is of one run, so a stage that keeps them begins again. So does one on an accelerator, which is short.
        """
        if recorder or self._checkpoint is None or task.plan.runner.compiles:
            return recorder
        checkpoint, thetas = self._checkpoint, np.zeros((len(self._keys), *task.problem.theta_shape))

        def observe(members: np.ndarray, point: Point, steps: np.ndarray) -> np.ndarray:
            thetas[members] = point.theta
            checkpoint.put(self._keys[0], Record({"theta": thetas}, {"keys": self._keys, "progress": [False]}))
            if checkpoint.is_due():
                checkpoint.write()
            return np.zeros(steps.shape, bool)

        return observe

    def finish(self, results: Results, ends: Point, passes: np.ndarray) -> None:
        self.finished = results, ends, passes
        if self._checkpoint:
            arrays = results._asdict() | {"loss": ends.value, "gradient": ends.gradient, "passes": passes}
            self._checkpoint.put(self._keys[0], Record(arrays, {"keys": self._keys, "progress": [True]}), finished=True)
            if self._checkpoint.is_due():
                self._checkpoint.write()
