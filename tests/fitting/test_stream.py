import itertools
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.data.observations import Observations
from jaxlogreg.runtime import costs
from tests.accelerators import pretended
from tests.cases import LN9, STORED, flat, logistic, true_gap, two_by_two

X, Y = logistic()


def pieces(X, y, edges=(0, 1, 90, 90, 300)):
    return [(X[a:b], y[a:b]) for a, b in itertools.pairwise(edges)]


def test_many_rows_in_ragged_chunks_of_changing_order_take_few_passes(monkeypatch):
    monkeypatch.setattr(costs, "CELLS_IN_A_CHUNK", 200_000)
    X, y = logistic(250_000)
    X[:, 3] = np.arange(len(y)) % 25_000 == 0
    X, y, passes = X[np.argsort(y)], np.sort(y), []

    def chunks():
        rng = np.random.default_rng(len(passes))
        passes.append(1)
        parts = pieces(X, y, [0, *np.sort(rng.integers(len(y), size=9)), len(y)])
        return (parts[index] for index in rng.permutation(len(parts)))

    model = jlr.fit_stream(chunks, covariance="laplace")
    assert true_gap(model, X, y) < 1e-4
    assert len(passes) <= 8
    h = model.predict_proba(X).prod(1)
    design = np.c_[X, np.ones(len(y))]
    assert_allclose(model.posterior.covariance, np.linalg.inv(design.T * h @ design), rtol=1e-6, atol=1e-12)


def test_a_memory_mapped_array(tmp_path):
    np.save(tmp_path / "X.npy", X)
    keywords = {"l1": 4.0, "sample_weight": 1 + np.arange(300) % 3, "class_weight": "balanced"}
    assert_allclose(
        flat(jlr.fit_stream(np.load(tmp_path / "X.npy", mmap_mode="r"), Y, **keywords)),
        flat(jlr.fit(X, Y, **keywords)),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "matrix",
    [
        scipy.sparse.csr_array(X * (X > 0)),
        pd.DataFrame({"x": X[:, 0], "part": np.where(np.arange(300) < 200, "b", "a")}),
    ],
)
def test_sparse_chunks_and_levels_that_come_late(matrix):
    assert_allclose(
        flat(jlr.fit_stream(lambda: pieces(matrix, Y))), flat(jlr.fit(matrix, Y, solver="lbfgs", tol=1e-16)), atol=1e-6
    )


def test_a_source_that_reuses_its_buffer():
    def chunks():
        buffer = np.empty((100, 4))
        for start in (0, 100, 200):
            buffer[:] = X[start : start + 100]
            yield buffer, Y[start : start + 100]

    assert true_gap(jlr.fit_stream(chunks), X, Y) < 1e-12


def test_resuming_after_being_killed(tmp_path):
    passes = []

    def chunks(dies_in=None):
        passes.append(1)
        if len(passes) == dies_in:
            raise KeyboardInterrupt
        return pieces(X, Y)

    whole, needed = jlr.fit_stream(chunks), len(passes)
    passes.clear()
    with pytest.raises(KeyboardInterrupt):
        jlr.fit_stream(lambda: chunks(dies_in=5), checkpoint=tmp_path / "state")
    passes.clear()
    resumed = jlr.fit_stream(chunks, checkpoint=tmp_path / "state")
    assert len(passes) < needed
    assert_allclose(flat(resumed), flat(whole), atol=1e-7)
    with pytest.raises(ValueError, match="differs in its data"):
        jlr.fit_stream(2 * X, Y, checkpoint=tmp_path / "state")


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(version, tmp_path):
    shutil.copy(STORED / f"checkpoint-{version}.safetensors", tmp_path / "state")
    resumed = jlr.fit_stream(*two_by_two(), checkpoint=tmp_path / "state")
    assert resumed.steps < jlr.fit_stream(*two_by_two()).steps
    assert_allclose(resumed.coef, [LN9])


def test_one_chunk_is_sent_while_the_last_is_computed_with(monkeypatch):
    monkeypatch.setattr(costs, "CELLS_IN_A_CHUNK", 600)
    both, place = threading.Barrier(2, timeout=30), Observations.place_like_others

    def when_both_are_in_hand(chunk, spec):
        both.wait()
        return place(chunk, spec)

    monkeypatch.setattr(Observations, "place_like_others", when_both_are_in_hand)
    with pretended("gpu"):
        assert true_gap(jlr.fit_stream(X, Y), X, Y) < 1e-12


def test_bad_sources():
    once, rng, broken = iter(pieces(X, Y)), np.random.default_rng(0), X.copy()
    broken[95, 1] = np.nan
    for source, cause in [
        (iter(pieces(X, Y)), "only once"),
        (lambda: once, "only once"),
        (lambda: [(X + 1e-9 * rng.random(), Y)], "changed between passes"),
        (lambda: [(X, rng.permutation(Y))], "changed between passes"),
        (lambda: pieces(broken, Y), "row 95, column 1"),
        (lambda: [(X, Y), (X[:, :3], Y)], "row 300.*3 columns"),
        (list, "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jlr.fit_stream(source)


def test_a_source_stays_in_the_callers_thread_and_may_reuse_its_weights():
    weight, buffer, caller = 1.0 + 5 * Y, np.empty(100), threading.get_ident()

    def chunks():
        for start in (0, 100, 200):
            assert threading.get_ident() == caller
            buffer[:] = weight[start : start + 100]
            yield X[start : start + 100], Y[start : start + 100], buffer
            buffer[:] = 1e6

    expected = jlr.fit(X, Y, sample_weight=weight, class_weight="balanced", l2=9.0)
    assert_allclose(jlr.fit_stream(chunks, class_weight="balanced", l2=9.0).coef, expected.coef, atol=1e-7)


@pytest.mark.parametrize("layout", [np.float32, np.float64, scipy.sparse.csr_array])
@pytest.mark.parametrize("change", [np.flipud, np.negative])
def test_a_change_of_partners_or_of_sign_is_noticed(layout, change):
    flags = 1.0 * (X > 0)
    passes = itertools.chain([flags], itertools.repeat(change(flags)))
    with pytest.raises(ValueError, match="changed between passes"):
        jlr.fit_stream(lambda: [(layout(next(passes)), Y)])


def test_columns_that_change_places_between_passes_are_noticed():
    orders = itertools.chain([X], itertools.repeat(X[:, ::-1]))
    with pytest.raises(ValueError, match="changed between passes"):
        jlr.fit_stream(lambda: [(next(orders), Y)])
