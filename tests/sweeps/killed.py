"""A sweep that kills its own process part of the way through, for test_long_sweeps.py."""

import os
import signal
import sys
from unittest import mock

import optax

import jaxlogreg as jlr
from jaxlogreg.checkpoints.store import Checkpoint
from tests.cases import logistic


def long_sweep(**keywords):
    grid = {"learning_rate": [0.01, 0.1], "epochs": [2, 8]}
    run = {"solver": optax.adam, "batch_size": 50, "reduction": "mean", "validation": logistic(n=100)}
    return jlr.sweep(*logistic(), grid, **run, **keywords)


def kill_at_the_fifth_epoch(entry):
    if entry.step == 30:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with mock.patch.object(Checkpoint, "is_due", return_value=True):
        long_sweep(checkpoint=sys.argv[1], callback=kill_at_the_fifth_epoch)
