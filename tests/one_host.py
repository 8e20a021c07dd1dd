"""One of the two processes of a test in test_devices.py."""

import contextlib
import json
import os
import sys

import jax
import numpy as np
import optax

import jaxlogreg as jlr
from tests.cases import flat, logistic


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    keep_gloo_on_loopback()
    mesh = jax.make_mesh((4,), ("rows",))
    X, y = logistic(classes=3)
    mine = ((y > 0) & (np.arange(300) < 70)) == rank
    labels = np.array(["ant", "bee", "cat"])[y[mine]]
    theta = flat(jlr.fit(X[mine], labels, l2=1.0, mesh=mesh))
    solver = optax.adam(optax.cosine_decay_schedule(0.1, 1000))
    trained = flat(jlr.fit(X[mine], labels, l2=1.0, mesh=mesh, solver=solver, batch_size=64, tol=0))
    swept = sweeps(X[mine], labels, np.flatnonzero(mine) % 3, mesh)
    try:
        jlr.fit(X[mine], labels, l2=1.0 + rank, mesh=mesh)
    except ValueError as error:
        assert "disagree about l2" in str(error)
    else:
        raise AssertionError("the processes' strengths differ")
    try:
        jlr.fit(X[mine], labels, sample_weight=np.full(len(labels), 1 - 2 * rank), mesh=mesh)
    except ValueError as error:
        print(json.dumps({"theta": theta.tolist(), "trained": trained.tolist(), "error": str(error)} | swept))


def sweeps(X, y, folds, mesh):
    """The checkpoint's path is relative, and each process has a folder of its own."""
    exact = jlr.sweep(X, y, {"l2": [1.0, 30.0]}, cv=folds, mesh=mesh)
    run = {"solver": optax.adam, "batch_size": 64, "epochs": 6, "reduction": "mean", "mesh": mesh, "refit": False}
    grid, heard = {"learning_rate": [0.01, 0.1]}, []

    def interrupt(entry):
        if entry.step == 8:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        jlr.sweep(X, y, grid, checkpoint="sweep", callback=interrupt, **run)
    resumed = jlr.sweep(X, y, grid, checkpoint="sweep", callback=lambda entry: heard.append(entry.step), **run)
    whole = jlr.sweep(X, y, grid, callback=lambda entry: None, **run)
    found = {"log_loss": exact.scores["log_loss"], "resumed": resumed.coef, "whole": whole.coef}
    return {name: array.tolist() for name, array in found.items()} | {"resumed at": heard[0]}


def keep_gloo_on_loopback():
    """JAX has no setting for this, and gloo would listen on the address of the host's name."""
    from jaxlib import _jax

    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})


if __name__ == "__main__":
    os.chdir(sys.argv[3])
    main(*map(int, sys.argv[1:3]))
