"""The member axis: each member of a sweep must get what it would get alone, in NumPy and compiled."""

import threading
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from jaxlogreg.members import each_member, overwrite_row
from jaxlogreg.runtime.control import for_members
from jaxlogreg.runtime.threads import map_in_threads, stop_if_abandoned
from jaxlogreg.solvers.methods.curvature import Curvature
from jaxlogreg.solvers.methods.lbfgs import Pairs
from jaxlogreg.solvers.preconditioners.diagonal import Diagonal
from tests.cases import logistic

either_way = pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["numpy", "xla"])


def column(*numbers):
    return np.reshape(numbers, (-1, 1, 1))


@either_way
def test_only_flagged_members_change(wrap):
    def change(flags, own, shared):
        return for_members(flags, lambda own, shared: own + shared, (own, shared), own)

    assert_array_equal(wrap(change)(column(True, False, True), column(1.0, 2, 3), column(10.0)).ravel(), [11, 2, 13])


@either_way
def test_each_member_is_seen_alone_and_writes_its_own_row(wrap):
    def work(table, places, flags):
        sums = each_member(lambda own: own.sum(keepdims=True) + np.zeros((1, 1, 2)), table)
        return overwrite_row(table, places, sums, flags)

    found = wrap(work)(np.arange(12.0).reshape(3, 2, 2), column(1, 0, 0), column(True, True, False))
    assert_array_equal(found, [[[0, 1], [6, 6]], [[22, 22], [6, 7]], [[8, 9], [10, 11]]])


@pytest.mark.parametrize("n_added", [1, 3, 7])
def test_the_compact_forms_are_the_bfgs_updates(n_added):
    """The second member's third pair shows no curvature, so that its ring of three falls out of step."""
    random, identity = np.random.default_rng(0), Diagonal.of_centred_columns(np.ones((1, 1, 6)))
    root = random.normal(size=(2, 9, 6))
    steps = random.normal(size=(n_added, 2, 1, 6))
    changes = steps @ (root.mT @ root)
    changes[2:3, 1] *= -1
    pairs = Pairs(np.zeros((2, 3, 6)), np.zeros((2, 3, 6)), np.zeros((2, 3, 3)), column(0, 0), column(1.0, 1))
    with np.errstate(invalid="ignore"):
        for step, change in zip(steps, changes, strict=True):
            pairs = pairs.add(step, change, column(0.5, 2))
    vector = random.normal(size=(2, 1, 6))
    for member, scale in enumerate((0.5, 2)):
        matrix = np.eye(6) / scale
        for s, y in [
            pair for pair in zip(steps[:, member, 0], changes[:, member, 0], strict=True) if np.dot(*pair) > 0
        ][-3:]:
            matrix += np.outer(y, y) / (s @ y) - np.outer(matrix @ s, matrix @ s) / (s @ matrix @ s)
        assert_allclose(pairs.solve(identity, vector)[member, 0], np.linalg.solve(matrix, vector[member, 0]))
        assert_allclose(Curvature.corrected(identity, pairs).times(vector)[member, 0], matrix @ vector[member, 0])


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 3}])
@pytest.mark.parametrize("soften", [0, 0.2])
def test_each_target_has_its_own_class_weights(class_weight, soften):
    X, y = logistic()
    Y = np.c_[y, X[:, 0] + X[::-1, 1] > 1]
    Y = abs(Y - soften) if soften else Y
    alone = [jlr.fit(X, target, class_weight=class_weight).coef for target in Y.T]
    assert_allclose(jlr.fit_many(X, Y, class_weight=class_weight).coef, alone, atol=1e-6)


def test_threads_keep_the_order_may_nest_and_pass_on_an_error():
    def inner(count):
        return sum(map_in_threads(lambda each: 1 // (each - 50) * 0 + each, range(count), 3))

    assert list(map_in_threads(inner, range(2, 20), 3)) == [count * (count - 1) // 2 for count in range(2, 20)]
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(inner, [5, 60, 5], 2))


def test_a_failure_in_another_thread_stops_the_callers_work_and_is_the_error_raised():
    caller, both_have_begun, deadline = threading.current_thread(), threading.Barrier(2), time.monotonic() + 60

    def work(_):
        both_have_begun.wait(60)
        if threading.current_thread() is not caller:
            raise OSError("the disk is full")
        while time.monotonic() < deadline:
            stop_if_abandoned()
        pytest.fail("the caller's thread went on")

    with pytest.raises(OSError, match="the disk is full"):
        map_in_threads(work, [0, 1], 2)
    assert time.monotonic() < deadline
