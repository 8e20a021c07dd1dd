"""Each mechanism that saves work is run beside the same call without it, and the work is counted."""

from dataclasses import replace
from unittest import mock

import numpy as np
import optax
import pytest
import scipy.sparse

import jaxlogreg as jlr
from jaxlogreg.matrix.dense import Dense
from jaxlogreg.objective.lasso import Lasso
from jaxlogreg.solvers import dispatch, planning
from jaxlogreg.solvers.methods import proximal
from jaxlogreg.solvers.state import WarmStart
from jaxlogreg.sweeps.exact import path
from tests.cases import DIGITS, PIXELS, logistic
from tests.work import calls_of, cells_read

X, Y = logistic(1500, 10)
X = np.cumsum(X, axis=1)


def share_of_the_work(call, without, term="loss_and_gradient"):
    return cells_read(call)[term] / cells_read(call, without)[term]


def planned(**changes):
    make_plan = planning.make_plan

    def changed(*args):
        plan, method = make_plan(*args)
        return replace(plan, **changes), method

    return mock.patch.object(planning, "make_plan", changed)


def ridge_path():
    return jlr.sweep(X, Y, {"l2": np.geomspace(1e4, 1, 30)}, solver="lbfgs", tol=1e-7, max_members=1, refit=False)


def test_each_stage_starts_where_the_last_ended():
    cold = mock.patch.object(path, "_start_at_last_optimum", lambda task, ends: WarmStart(task.cold_start()))
    assert share_of_the_work(ridge_path, cold) < 0.5


def test_a_stage_has_its_first_point_without_a_pass():
    after = path._start_after_stage
    unknown = mock.patch.object(path, "_start_after_stage", lambda *args: after(*args)._replace(point=None))
    assert (
        cells_read(ridge_path, unknown)["loss_and_gradient"] - cells_read(ridge_path)["loss_and_gradient"]
        == 29 * X.size
    )


def test_the_step_between_stages_is_the_first_pair():
    def run():
        tall, y = logistic(12_000, 40)
        return jlr.sweep(tall, y, {"l2": np.geomspace(1e4, 1, 30)}, tol=1e-6, max_members=2, refit=False)

    after = path._start_at_last_optimum
    assert (
        share_of_the_work(
            run, mock.patch.object(path, "_start_at_last_optimum", lambda task, ends: after(task, ends[-1:]))
        )
        < 0.95
    )


def test_resamples_start_from_one_fit_to_all_the_rows():
    cold = mock.patch.object(path, "_fit_to_all_rows", lambda *_: None)
    assert share_of_the_work(lambda: jlr.bootstrap(X, Y, 40, l2=1.0, tol=1e-6), cold) < 0.7


def test_members_share_their_first_hessian():
    assert cells_read(lambda: jlr.bootstrap(X, Y, 100, l2=1.0))["data_hessian"] <= 10 * X.size


def test_a_tall_fit_starts_from_a_fit_to_a_sample():
    tall, y = logistic(200_000, 5)
    assert share_of_the_work(lambda: jlr.fit(3 * tall, y, l2=1.0, tol=1e-6), planned(pilot=False)) < 0.75


def test_a_tall_fit_measures_its_hessian_on_a_sample():
    tall, y = logistic(200_000, 5)
    assert cells_read(lambda: jlr.fit(tall, y, l2=1.0))["data_hessian"] < tall.size / 2


def test_a_sample_that_misses_a_column_is_drawn_again():
    """Under L1 a column with no curvature is no null direction, and steps along it would be rejected many times."""
    random = np.random.default_rng(0)
    dense = random.random((40_000, 30)) < np.r_[np.full(20, 0.2), np.full(10, 0.0004)]
    y = dense @ np.r_[random.normal(size=20), np.full(10, 4)] + random.logistic(size=40_000) > 0
    result = jlr.sweep(scipy.sparse.csr_array(dense, dtype=float), y, {"l1": [1.0, 0.8]}, tol=1e-6, refit=False)
    assert result.steps.max() <= 15


def test_finished_members_cost_no_more_passes():
    fits = []
    cells = cells_read(lambda: fits.append(jlr.fit_many(X, np.c_[Y, X[:, 1] > 1, X[:, 0] > 0], l2=0.01)))
    assert np.ptp(fits[0].steps) > 3
    assert cells["loss_and_gradient"] == (fits[0].steps + 1).sum() * X.size


def test_a_wide_l1_fit_reads_few_of_its_columns():
    wide, y = logistic(100, 2000)
    whole = mock.patch.object(dispatch, "suits_working_sets", lambda task: False)
    assert share_of_the_work(lambda: jlr.fit(wide, y, l1=12.0), whole) < 0.7


def test_classes_that_lie_on_their_own_rows_get_a_block_each():
    assert share_of_the_work(lambda: jlr.fit(PIXELS / 16, DIGITS, l2=0.01), planned(switches=frozenset())) < 0.7


def test_newton_measures_no_hessian_after_its_last_step():
    steps = []
    cells = cells_read(lambda: steps.append(jlr.fit(X, Y, l2=1.0, tol=1e-6).steps))
    assert cells["data_hessian"] == steps[0] * X.size


def test_newton_sums_a_well_conditioned_hessian_in_float32_and_no_other():
    matrix, y = logistic(2000, 30)
    cells = cells_read(lambda: jlr.fit(matrix, y))
    assert cells["data_hessian in float64"] == matrix.size < cells["data_hessian in float32"]
    matrix[:, 1] = matrix[:, 0] + 1e-3 * matrix[:, 1]
    assert not cells_read(lambda: jlr.fit(matrix, y))["data_hessian in float32"]


@pytest.mark.parametrize(("n_resamples", "exact"), [(5, True), (400, False)])
def test_an_l1_step_is_exact_for_a_few_members_and_by_descent_for_hundreds(n_resamples, exact):
    with calls_of(Lasso, "exact_step") as one_by_one, calls_of(proximal, "fista_step") as together:
        jlr.bootstrap(X[:200], Y[:200], n_resamples, l1=2.0)
    assert together.called != exact and (one_by_one.call_count >= 2 * n_resamples) == exact


def test_a_run_with_no_tolerance_measures_no_preconditioner():
    grid = {"learning_rate": [0.01, 0.1], "seed": [0, 1], "l2": [0.0, 1.0]}
    cells = cells_read(lambda: jlr.sweep(X, Y, grid, solver=optax.adam, tol=0, max_steps=3, refit=False))
    assert not cells["_moments"] and not cells["data_hessian"]


def test_adaptive_step_lengths_save_newton_steps():
    def steps(solver):
        return sum(jlr.fit(PIXELS, digit == DIGITS, l2=1.0, solver=solver).steps for digit in range(4))

    assert steps("auto") < 0.9 * steps("newton")


@pytest.mark.parametrize(("mean", "copied"), [(0.1, False), (5.0, True)])
def test_columns_that_lie_around_zero_are_not_centred_again(mean, copied):
    columns = Dense(logistic(1000, 40)[0] + mean)
    block = columns.centred(columns.typical_row(), np.float64)
    assert np.shares_memory(block.values, columns.values) != copied
    assert abs(block.values.mean(0)).max() < 0.6
