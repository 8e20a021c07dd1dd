"""`make qualify` must reach its table whatever becomes of a contender. CI runs the whole of it."""

import os
import time

from benchmarks.qualify import Runner, row_of


def test_a_process_that_dies_fails_or_hangs_ends_only_its_own_job():
    runner = Runner(n_jobs=3, seconds=600)
    assert runner.run(os._exit, 1) == "died"
    assert runner.run(int, "not a number") == "failed"
    assert runner.run(int, "3") == 3
    runner = Runner(n_jobs=2, seconds=1.5)
    assert [runner.run(time.sleep, 600), runner.run(int, "3")] == ["out of time"] * 2


def test_a_ratio_is_to_the_faster_of_the_peers_that_finished():
    names = ["jaxlogreg", "optax", "PyTorch"]
    both = row_of("a race", 0.0, names, {"jaxlogreg": (2.0, 0.5), "optax": (3.0, 1.0), "PyTorch": (1.0, 4.0)})
    assert list(both.values())[2:] == ["2, 3, 1", 0.5, "0.5, 1, 4", 2.0]
    one = row_of("a race", 0.0, names, {"jaxlogreg": (2.0, 0.5), "optax": (3.0, 1.0), "PyTorch": "died"})
    assert list(one.values())[2:] == ["2, 3, died", 1.5, "0.5, 1, died", 2.0]
