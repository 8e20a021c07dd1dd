"""Packed minibatches of sparse rows, and lazy updates."""

import contextlib

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.training import batches
from tests.accelerators import pretended
from tests.cases import flat
from tests.work import calls_of

RUN = {"batch_size": 20, "epochs": 3, "reduction": "mean"}


def text_with_a_long_row(classes):
    """The first row has all 400 columns but the last, which no row has. The second has none, and the rest about 4."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 400)) * (rng.random((200, 400)) < 0.01)
    X[0], X[1], X[:, -1] = 0.1, 0, 0
    return X, np.arange(200) % classes


@pytest.mark.parametrize("platform", [None, "gpu"])
@pytest.mark.parametrize(("classes", "lazy"), [(2, False), (3, True)])
def test_sparse_rows_train_as_dense_ones_do(classes, lazy, platform):
    X, y = text_with_a_long_row(classes)
    with pretended(platform) if platform else contextlib.nullcontext():
        model = jlr.fit(sparse.csr_array(X), y, solver=optax.adagrad(1.0), lazy=lazy, **RUN)
    assert_allclose(flat(model), flat(jlr.fit(X, y, solver=optax.adagrad(1.0), **RUN)), atol=1e-9)


def test_a_long_row_costs_only_its_own_entries():
    X, y = text_with_a_long_row(2)
    with calls_of(batches, "pack") as pack:
        jlr.fit(sparse.csr_array(X), y, solver=optax.adagrad(1.0), **RUN)
    assert 399 <= max(call.args[-1] for call in pack.call_args_list) < 20 * 399 / 8


def test_a_lazy_step_leaves_the_columns_that_its_batch_lacks():
    X, y = text_with_a_long_row(2)
    once = sparse.csr_array(np.c_[X, np.arange(len(y)) == 0])  # a column that one batch in each epoch has
    kept = []
    run = RUN | {"solver": optax.sgd(0.1, momentum=0.9), "history": 1}
    jlr.fit(once, y, lazy=True, callback=lambda entry: kept.append(entry.params.coef[-1]), **run)
    assert 0 < np.count_nonzero(np.diff(kept)) <= RUN["epochs"]


@pytest.mark.parametrize(
    ("solver", "cause"),
    [
        (optax.adamw(optax.linear_schedule(0.0, 0.01, 100)), "weight decay"),
        (jlr.GradientDescent(0.1, weight_decay=0.01), "weight decay"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "later step"),
        (optax.chain(optax.sgd(0.1), optax.apply_every(50)), "later step"),
        (optax.lamb(0.1), "all the coefficients"),
        (optax.contrib.prodigy(), "all the coefficients"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), "true parameters"),
        (optax.sm3(0.1), "an entry for each coefficient"),
    ],
)
def test_lazy_refuses_an_optimiser_that_needs_the_other_columns(solver, cause):
    X, y = text_with_a_long_row(2)
    with pytest.raises(ValueError, match=f"lazy.*{cause}"):
        jlr.fit(sparse.csr_array(X), y, solver=solver, lazy=True, **RUN)


@pytest.mark.parametrize(("layout", "l2", "cause"), [(np.asarray, 0.0, "sparse"), (sparse.csr_array, 1.0, "penalty")])
def test_lazy_is_refused_where_it_has_no_meaning(layout, l2, cause):
    X, y = text_with_a_long_row(2)
    with pytest.raises(ValueError, match=cause):
        jlr.fit(layout(X), y, l2, solver=optax.sgd(0.1), lazy=True, **RUN)
