"""The checkpoint of a first-order run, from which it goes on exactly as if it had never stopped."""

import importlib.metadata
import re
import time
import zlib
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxlogreg.arrays import Array
from jaxlogreg.data.observations import Observations
from jaxlogreg.inputs.request import Request
from jaxlogreg.matrix.host import Codes, slices
from jaxlogreg.model.file import read_record, write_record
from jaxlogreg.objective.problem import Point
from jaxlogreg.solvers.first_order import FirstOrder
from jaxlogreg.solvers.history import blank_history
from jaxlogreg.solvers.state import Best, Resumed, State, WarmStart
from jaxlogreg.solvers.task import Task

_MUST_AGREE = ("batch_size", "seed", "reduction", "label_smoothing", "loss", "history", "patience")
_LEAST_WAIT = 1.0  # seconds between writes,
_WAIT_OVER_WRITE = 20  # and as many times as the last one took


class Checkpoint:
    def __init__(self, task: Task, request: Request, data: Any) -> None:
        """`data` is a checksum of the rows. Only `max_steps`, `epochs` and `tol` may differ when a run resumes."""
        self._path, self._task, self._due = request.checkpoint, task, 0.0
        self._identity = {
            name: float(value) if isinstance(value, np.number) else value
            for name, value in vars(request).items()
            if name in _MUST_AGREE
        } | {
            "data": data,
            "scores": [*task.recording.names, request.class_weight is None or bool(request.score_class_weights)],
            "fit_intercept": task.problem.data.intercept,
            "penalty": _digest(task.problem.penalty),
            "init": _digest(request.init and (request.init.coef, request.init.intercept)),
            "mesh": request.mesh and request.mesh.size,
        }
        # Another version of optax or JAX may trace the same optimiser to other code. Its state must then still fit.
        rule, self._versions = (
            cast(FirstOrder, task.solver).rule,
            [importlib.metadata.version(name) for name in ("jax", "optax")],
        )
        self._solver = [_digest(rule), zlib.crc32(re.sub(r"0x[0-9a-f]+", "", str(jax.tree.structure(rule))).encode())]

    def resumed(self, fresh: WarmStart) -> WarmStart:
        """Return the start that the file holds, or the `fresh` one if there is no file."""
        if not Path(self._path).exists():
            return fresh
        task, (_, arrays, fields) = self._task, read_record(self._path, "checkpoint")
        like, structure = jax.tree.flatten(
            jax.eval_shape(cast(FirstOrder, task.solver).rule.init, fresh.theta.astype(task.problem.dtype))
        )
        stored = [arrays[name] for name in sorted(arrays) if name.startswith("memory")]
        differing = [name for name, value in self._identity.items() if fields.get("run", {}).get(name) != value]
        same_code = fields.get("versions") != self._versions or fields.get("solver") == self._solver
        if "run" not in fields or differing or not same_code or len(stored) != len(like):
            other = ", ".join(differing if "run" in fields and differing else ["solver"])
            raise ValueError(f"the checkpoint {self._path} differs in its {other}: delete it, or name another file")
        if (steps := fields["steps"]) > task.stopping.max_steps:
            raise ValueError(f"the checkpoint {self._path} is at step {steps:,}, which is beyond max_steps or epochs")

        if (history := blank_history(task, 1, task.problem.dtype)) is not None:
            history[:, : steps // task.recording.every + 1] = arrays["history"]
        best = None
        if "best.theta" in arrays:
            point = Point(*(arrays[f"best.{name}"] for name in Point._fields))
            best = Best(point, arrays["best.step"].astype(np.int32), arrays["best.loss"])
        memory = jax.tree.unflatten(structure, map(_restored, stored, like))
        resumed = Resumed(memory, best, arrays["first_value"])
        return WarmStart(arrays["theta"], steps=np.int32(steps), history=history, resumed=resumed)

    def save(self, state: State) -> None:
        """Write the state, if it is the last or is due. Of many processes, the first writes for all."""
        began = time.perf_counter()
        if jax.process_index() or (began < self._due and not np.all(state.paused)) or np.isinf(state.gap).any():
            return
        steps = int(np.asarray(state.steps).item())
        arrays = {"theta": state.point.theta, "first_value": state.verdict.first_value}
        for place, leaf in enumerate(jax.tree.leaves(state.memory)):
            arrays[f"memory{place:06}"] = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        if state.history is not None:
            arrays["history"] = np.asarray(state.history)[:, : steps // self._task.recording.every + 1]
        if best := state.best:
            arrays |= {
                f"best.{name}": part
                for name, part in (best.point._asdict() | best._asdict()).items()
                if name != "point"
            }
        fields = {"steps": steps, "run": self._identity, "solver": self._solver, "versions": self._versions}
        write_record(self._path, "checkpoint", arrays, fields)
        self._due = began + max(_LEAST_WAIT, _WAIT_OVER_WRITE * (time.perf_counter() - began))


def checksum_in_order(*of_rows: Observations | None) -> int:
    """Return a checksum of rows in memory. Their order counts, since a seed's batches depend on it."""
    checksum = 0
    for rows in filter(None, of_rows):
        for _, part in slices(rows.X):
            arrays = (part.data, part.indices, part.indptr) if scipy.sparse.issparse(part) else part
            checksum = _digest((part.numbers, part.codes) if isinstance(part, Codes) else arrays, checksum)
        checksum = _digest((rows.y, rows.weight, rows.offset), checksum)
    return checksum


def _digest(tree: Any, checksum: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def _is_key(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _restored(stored: np.ndarray, like: Any) -> Array:
    return (
        jax.random.wrap_key_data(jnp.asarray(stored.astype(np.uint32)))
        if _is_key(like)
        else jnp.asarray(stored.astype(like.dtype))
    )
