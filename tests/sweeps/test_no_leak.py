"""A fold's start, curve and result depend on its own training rows alone."""

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import jaxlogreg as jlr
from tests.cases import flat, logistic

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
STOPS = {
    "convergence": {},
    "few steps": {"max_steps": 2},
    "a loose tolerance": {"tol": 0.05},
    "a callback": {"callback": lambda entry: entry.step == 1},
    "a goal": {"goal": {"objective": 30.0}},
    "a history": {"history": True, "standardize": True, "class_weight": "balanced"},
}
GRIDS = [{"l2": [0.1, 0.3, 1.0, 3.0, 10.0]}, {"l2": [0.0, 1.0]}, {"l1": [0.5, 2.0]}]


def first_fold_under_other_labels(X, y, classes, grid, **keywords):
    """Return two sweeps that differ only in the labels that the first fold holds out."""
    folds = np.arange(len(y)) % 3
    other = np.where(folds == 0, (y + 1) % classes, y)
    return [jlr.sweep(X, labels, grid, cv=folds, refit=False, **keywords) for labels in (y, other)]


@pytest.mark.parametrize("stop", STOPS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    columns=st.sampled_from([6, 25, 140]),  # tall, nearly separated, and wider than it is long
    classes=st.sampled_from([2, 4]),
    grid=st.sampled_from(GRIDS),
    layout=st.sampled_from([np.asarray, sparse.csr_array]),
    collinear=st.booleans(),
)
def test_a_folds_coefficients_do_not_depend_on_the_labels_that_it_holds_out(
    stop, seed, columns, classes, grid, layout, collinear
):
    X, y = logistic(90, columns, classes, seed)
    if collinear:  # on the first fold's training rows only
        training = np.arange(90) % 3 > 0
        X[training, 1], X[training, 2] = X[training, 0], 0
    one, other = first_fold_under_other_labels(layout(X), y, classes, grid, **STOPS[stop])
    assert (one.status[:, 0] == other.status[:, 0]).all()
    assert_allclose(flat(one)[:, 0], flat(other)[:, 0], atol=1e-3 if stop == "convergence" else 1e-9)
    if one.history is not None:
        assert_allclose(one.model(0).history, other.model(0).history, rtol=1e-9)


def test_nor_do_those_of_a_training_run():
    run = {"solver": optax.adam(0.05), "batch_size": 16, "epochs": 2, "class_weight": "balanced"}
    one, other = first_fold_under_other_labels(*logistic(90, 6), 2, {"l2": [1.0]}, **run)
    assert_allclose(one.coef[:, 0], other.coef[:, 0], atol=1e-12)


def test_a_folds_curve_starts_at_the_base_rate():
    X, y = logistic(90, 30)
    folds = np.arange(90) % 3
    first = jlr.sweep(X, y, {"l2": [1.0]}, cv=folds, history=True, refit=False).validation_history["log_loss"][0, 0, 0]
    rate, held = y[folds != 0].mean(), y[folds == 0]
    assert first == pytest.approx(-np.log(np.where(held, rate, 1 - rate)).mean())


def test_resamples_that_stop_early_do_not_stay_at_the_fit_to_all_the_rows():
    X, y = logistic()
    assert not jlr.bootstrap(X, y, 5, max_steps=0).coef.any()
