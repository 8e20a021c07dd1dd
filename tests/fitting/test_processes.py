"""A job of three processes, each of which has its own rows and its own folder. `tests/job.py` has its calls."""

import json
import socket
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import ROOT, flat
from tests.job import ALL_X, ALL_Y, COUNT, OWNER


def run_the_job(folders):
    """Return, for each scenario, what it gave in each process."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.job", str(port)]
    hosts = [subprocess.Popen([*command, str(rank), folder], cwd=ROOT) for rank, folder in enumerate(folders)]
    try:
        for host in hosts:
            host.wait(timeout=400)
    finally:
        for host in hosts:
            host.kill()
    found = [json.loads((folder / "found.json").read_text()) for folder in folders]
    return {name: [own[name] for own in found] for name in found[0]}


def test_a_job_of_three_processes(tmp_path_factory):
    """It is one test, since each of pytest's workers would start a job of its own for a fixture."""
    found = run_the_job([tmp_path_factory.mktemp("host") for _ in range(COUNT)])
    check_that_all_get_the_model_of_all_the_rows(found)
    check_that_other_keywords_are_refused_by_name(found)
    check_that_a_failure_in_one_is_raised_in_all(found)
    check_callbacks_and_checkpoints(found)
    check_meshes_of_some_of_the_processes(found)


def in_all(values):
    assert values == [values[0]] * COUNT
    return values[0]


def check_that_all_get_the_model_of_all_the_rows(found):
    optimum = flat(jlr.fit(ALL_X, ALL_Y, l2=1.0))
    assert_allclose(in_all(found["exact"]), optimum, atol=1e-7)
    trained = np.array(in_all(found["trained"]))
    assert_allclose(trained - trained.mean(0), optimum, atol=0.05)
    plain = jlr.sweep(ALL_X, ALL_Y, {"l2": [1.0, 30.0]}, cv=np.arange(300) % 3)
    assert_allclose(in_all(found["folds"]), plain.scores["log_loss"], rtol=1e-6)
    assert_allclose(*in_all(found["sparse"]), atol=1e-9)
    for target, coef in enumerate(in_all(found["probes"])):
        kept = ~np.isin(np.arange(300), np.flatnonzero(target == OWNER)[:2])
        assert_allclose(coef, jlr.fit(ALL_X[kept], ALL_Y[kept] == target, l2=1.0).coef, atol=1e-4)
    assert in_all(found["scores of a lacking class"]) == [[False, True]]
    assert_allclose(in_all(found["unequal memory"]), found["resumed"][0]["whole"], atol=1e-9)


def check_that_other_keywords_are_refused_by_name(found):
    names = {"l2": "l2", "rate": "solver", "optimiser": "solver", "schedule": "solver", "grid": "grid", "loss": "loss"}
    for scenario, name in (names | {"bounds": "bounds", "keys": "grid"}).items():
        assert f"ValueError: the processes disagree about {name}:" in in_all(found[f"other {scenario}"])
    assert "RuntimeError: the processes have diverged" in in_all(found["diverged"])


def check_that_a_failure_in_one_is_raised_in_all(found):
    failures = {
        "bad weights": (1, "ValueError", "sample_weight must not be negative"),
        "bad keyword": (1, "ValueError", "l3"),
        "missing folder": (0, "FileNotFoundError", "there is no folder absent"),
        "full disk": (0, "OSError", "No space left on device"),
        "failure between targets": (0, "ValueError", "in a write"),
        "failing callback": (2, "RuntimeError", "in a callback"),
        "failing score": (2, "RuntimeError", "in a score"),
    }
    for scenario, (culprit, kind, cause) in failures.items():
        for rank, error in enumerate(found[scenario]):
            assert cause in error
            assert error.startswith(f"{kind}: in process {culprit}: ") == (rank != culprit), error


def check_callbacks_and_checkpoints(found):
    assert in_all(found["ctrl-c"]) == "interrupted"
    assert in_all(found["stopped run"]) == 10
    assert in_all(found["stopped exact fit"]) == 2
    resumed = in_all(found["resumed"])
    assert resumed["coef"] == resumed["whole"] and resumed["at"] == 10
    assert found["own checkpoint"] == [[6 * (count // 8), True] for count in np.bincount(OWNER)]


def check_meshes_of_some_of_the_processes(found):
    first, *others = np.bincount(OWNER)
    assert found["pair"] == [first, [sum(others), True], [sum(others), False]]
    assert found["outside the mesh"][0] == first
    assert all("mesh has no device of process" in error for error in found["outside the mesh"][1:])
