"""NumPy and XLA run the same code, and must agree. Small work compiles nothing, and large work a bounded amount."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.runtime import costs, programs
from tests.cases import compilations, logistic

X, Y = logistic(1500)
Y3 = logistic(1500, classes=3)[1]
SPARSE = scipy.sparse.csr_array(X * (X > 0))
FRAME = pd.DataFrame({"x": X[:, 0], "band": (4 * X[:, 1]).round().clip(-5, 5).astype(str)})
CALLS = {
    "errors": lambda: jlr.fit(X, Y, covariance="sandwich", offset=X[:, 0] ** 2).posterior.covariance,
    "firth": lambda: jlr.fit(X, Y, firth=True).coef,
    "classes": lambda: jlr.fit(X, Y3, l1=10.0, solver="lbfgs", tol=1e-16).coef,
    "sparse": lambda: jlr.fit(SPARSE, Y, l2=1.0).coef,
    "frame": lambda: jlr.fit(FRAME, Y, class_weight="balanced").coef,
    "sweep": lambda: jlr.sweep(X, Y, {"l2": [1.0, 99.0]}, cv=2).scores["roc_auc"],
    "bootstrap": lambda: jlr.bootstrap(X, Y, 4, tol=1e-16).coef,
}


@pytest.mark.parametrize("name", CALLS)
def test_small_work_compiles_nothing_and_agrees_with_xla(name):
    programs._program.cache_clear()
    with compilations() as seen:
        in_numpy = CALLS[name]()
        assert not seen
        with jax.default_device(jax.devices()[0]):
            assert_allclose(CALLS[name](), in_numpy, atol=1e-7)
        assert seen


def test_large_work_shares_its_programs_with_a_longer_grid_and_fewer_rows(monkeypatch):
    tall, y = logistic(9000)

    def run(n_rows, n_strengths):
        return jlr.sweep(tall[:n_rows], y[:n_rows], {"l2": np.geomspace(1, 2, n_strengths)}, refit=False).coef

    expected = run(8950, 15)
    monkeypatch.setattr(costs, "SECONDS_WORTH_COMPILING", 1e-4)
    with compilations() as seen:
        run(9000, 14)
        assert seen
        seen.clear()
        assert_allclose(run(8950, 15), expected, atol=1e-7)
        assert not seen


def test_only_the_latest_programs_are_kept():
    def live_after(sizes):
        for size in sizes:
            programs.in_xla(jax.lax.neg, (), np.ones(size, np.float32))
        return len(jax.devices()[0].client.live_executables())

    most = programs.MOST_PROGRAMS
    assert live_after(range(1, most + 1)) >= live_after(range(most + 1, most + 20))


def test_a_forked_worker_fits_in_numpy_or_names_spawn():
    script = """import multiprocessing, jaxlogreg as jlr
def work(solver):
    try:
        return jlr.fit([[0], [1]], [0.25, 0.75], solver=solver).converged
    except RuntimeError as error:
        return str(error)
assert work(jlr.GradientDescent()) is True
with multiprocessing.get_context("fork").Pool(1) as pool:
    fitted, refused = pool.map_async(work, ["auto", jlr.GradientDescent()]).get(60)
assert fitted is True and "spawn" in refused"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)
