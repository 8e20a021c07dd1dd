"""One of the three processes of the job in fitting/test_processes.py. It writes what each scenario returns or raises.

The scenarios follow one another in one job, so each also shows that the one before has left the processes in step.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import scipy.sparse
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import jaxlogreg as jlr
from jaxlogreg.runtime import processes
from tests.cases import flat, logistic

COUNT = 3
ALL_X, ALL_Y = logistic(classes=3)
# The processes have unequal rows, and the second lacks a class.
OWNER = np.where((ALL_Y > 0) & (np.arange(300) < 70), 1, np.arange(300) // 200 * 2)
RUN = {"batch_size": 60, "epochs": 6, "reduction": "mean"}
RATES = {"learning_rate": [0.01, 0.1]}


def scenarios(rank):
    mine = rank == OWNER
    X, y = ALL_X[mine], np.array(["ant", "bee", "cat"])[ALL_Y[mine]]
    mesh, folds = jax.make_mesh((2 * COUNT,), ("rows",)), np.flatnonzero(mine) % 3

    def fit(**keywords):
        return jlr.fit(X, y, **{"mesh": mesh, "l2": 1.0} | keywords)

    def train(**keywords):
        return fit(**RUN | {"solver": optax.adam(0.05), "l2": 0.0} | keywords)

    def sweep(grid=RATES, **keywords):
        return jlr.sweep(X, y, grid, mesh=mesh, solver=optax.adam, refit=False, **RUN, **keywords)

    def raising(error, where):
        def callback(entry):
            if rank in where and entry.step >= 10:
                raise error

        return callback

    def resumed():
        heard = []
        with contextlib.suppress(KeyboardInterrupt):
            sweep(checkpoint="sweep", callback=raising(KeyboardInterrupt, [1]))
        found = sweep(checkpoint="sweep", callback=lambda entry: heard.append(entry.step))
        return {"coef": found.coef, "whole": sweep(callback=lambda entry: None).coef, "at": heard[0]}

    def full_disk():
        with (
            mock.patch("jaxlogreg.checkpoints.store.write_record", side_effect=OSError(28, "No space left on device")),
            mock.patch("jaxlogreg.checkpoints.store.Checkpoint.is_due", return_value=True),
        ):
            return train(checkpoint="full", history="epoch").steps

    def own_score(logits, labels, weight):
        if rank == 2:
            raise ZeroDivisionError("in a score")
        return logits.sum()

    def pair():
        """The last two processes fit a model together, while the first fits its own."""
        if rank == 0:
            return fit(mesh=None).statistics.rows
        model = train(mesh=jax.sharding.Mesh(jax.devices()[2:], ("rows",)), checkpoint="pair")
        return [model.statistics.rows, Path("pair").exists()]

    def sparse():
        rows, run = scipy.sparse.csr_array(X * (X > 0)), RUN | {"solver": optax.adam(0.05), "mesh": mesh}
        return [flat(jlr.fit(each, y, **run)) for each in (rows, rows.toarray())]

    def probes():
        """Each process lacks some labels of a different target."""
        targets = np.c_[ALL_Y == 0, ALL_Y == 1, ALL_Y == 2][mine].astype(float)
        targets[:2, rank] = np.nan
        found = jlr.sweep_many(X, targets, {"l2": [1.0]}, mesh=mesh, missing="drop", refit=False)
        return [found[0, target].coef[0, 0] for target in range(3)]

    def unequal_memory():
        with mock.patch("jaxlogreg.runtime.costs.HOST_BUDGET_BYTES", 1 if rank == 1 else 1 << 30):
            return sweep().coef

    def failure_between_targets():
        """The first process fails at the last write of one target's checkpoint, as the others begin the next."""
        with mock.patch("jaxlogreg.checkpoints.store.write_record", side_effect=ValueError("in a write")):
            jlr.sweep_many(X, {"a": y, "b": y}, {"l2": [1.0]}, mesh=mesh, cv=2, refit=False, checkpoint="targets")

    def ctrl_c():
        """It reaches the second process while that waits for the others."""
        combined, has_come = processes.Processes._combined, []

        def interrupted(self, content, size):
            if rank == 1 and b"advance_runs" in content and not has_come:
                has_come.append(signal.raise_signal(signal.SIGINT))
            return combined(self, content, size)

        try:
            with mock.patch.object(processes.Processes, "_combined", interrupted):
                return train().steps
        except KeyboardInterrupt:
            return "interrupted"

    def scores_of_a_lacking_class():
        found = jlr.sweep_many(
            X, {"two": y == "bee", "three": y}, {"l2": [1.0]}, scores=["average_precision"], mesh=mesh, cv=2
        )
        return np.isnan(found.best_scores["average_precision"])

    def scheduled(steps):
        return optax.adam(optax.cosine_decay_schedule(0.1, steps))

    return {
        "exact": lambda: flat(fit()),
        "trained": lambda: flat(fit(solver=scheduled(1000), batch_size=60, tol=0)),
        "folds": lambda: jlr.sweep(X, y, {"l2": [1.0, 30.0]}, cv=folds, mesh=mesh).scores["log_loss"],
        "sparse": sparse,
        "probes": probes,
        "other l2": lambda: fit(l2=1.0 + rank),
        "other bounds": lambda: fit(bounds=(0, None) if rank else (None, 0)),
        "other keys": lambda: jlr.sweep(X, y, {"l2" if rank else "prior_std": [2.0]}, mesh=mesh),
        "failure between targets": failure_between_targets,
        "ctrl-c": ctrl_c,
        "scores of a lacking class": scores_of_a_lacking_class,
        "other rate": lambda: train(solver=optax.adam(0.05 + 0.01 * (rank == 2))),
        "other optimiser": lambda: train(solver=(optax.adam if rank else optax.adamw)(0.05)),
        "other schedule": lambda: train(solver=scheduled(100 + rank)),
        "other grid": lambda: sweep({"learning_rate": [0.01, 0.1 + rank]}),
        "other loss": lambda: train(loss=lambda z, t: (1.5 + rank) * cross_entropy(z, t)),
        "bad weights": lambda: fit(sample_weight=np.full(len(y), 1 - 2 * (rank == 1))),
        "bad keyword": lambda: fit(**{"l3": 1.0} if rank == 1 else {}),
        "missing folder": lambda: train(checkpoint="absent/run"),
        "full disk": full_disk,
        "failing callback": lambda: train(callback=raising(ZeroDivisionError("in a callback"), [2])),
        "failing score": lambda: sweep(scores=[own_score]),
        "stopped run": lambda: train(callback=(lambda entry: entry.step >= 10) if rank == 1 else None).steps,
        "stopped exact fit": lambda: fit(callback=lambda entry: rank == 2 and entry.step >= 2).steps,
        "diverged": lambda: jlr.sweep(X, y, {"l2": [1.0]}, mesh=mesh, cv=2, refit=rank == 0),
        "resumed": resumed,
        "own checkpoint": lambda: [train(mesh=None, batch_size=8, checkpoint="own").steps, Path("own").exists()],
        "pair": pair,
        "outside the mesh": lambda: fit(mesh=jax.sharding.Mesh(jax.devices()[:2], ("rows",))).statistics.rows,
        "unequal memory": unequal_memory,
    }


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, COUNT, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    keep_gloo_on_loopback()
    found = {}
    for name, scenario in scenarios(rank).items():
        try:
            found[name] = scenario()
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    Path("found.json").write_text(json.dumps(found, default=lambda array: array.tolist()))


def keep_gloo_on_loopback():
    """JAX has no setting for this, and gloo would listen on the address of the host's name."""
    from jaxlib import _jax

    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})


if __name__ == "__main__":
    os.chdir(sys.argv[3])
    main(*map(int, sys.argv[1:3]))
