import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import flat, logistic, optimality_violation

X, Y = logistic(1300)
X[abs(X) < 0.8] = 0
X[600:900] = 0


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_sparse_equals_dense(layout):
    sparse, dense = (jlr.fit(matrix, Y, covariance="laplace") for matrix in (layout(X), X))
    assert_allclose(flat(sparse), flat(dense), atol=1e-7)
    assert_allclose(sparse.posterior.covariance, dense.posterior.covariance, atol=1e-8)
    assert_allclose(sparse.predict_proba(layout(X)), dense.predict_proba(X), atol=1e-7)


def test_repeated_entries_add_up_and_nan_is_found():
    csr = scipy.sparse.csr_array(X)
    halves = scipy.sparse.csr_array((csr.data.repeat(2) / 2, csr.indices.repeat(2), 2 * csr.indptr), X.shape)
    assert optimality_violation(jlr.fit(halves, Y), X, Y) < 1e-6
    csr.data[-1] = np.nan
    with pytest.raises(ValueError, match=f"row {csr.tocoo().row[-1]}, column {csr.indices[-1]}"):
        jlr.fit(csr, Y)


def test_too_large_to_make_dense_with_l1_and_three_classes():
    rng = np.random.default_rng(0)
    columns = rng.zipf(1.5, 300_000) % 20_000
    wide = scipy.sparse.csr_array((rng.random(300_000), columns, np.arange(0, 300_001, 3)), (100_000, 20_000))
    y = (wide @ rng.normal(size=(20_000, 3)) + rng.gumbel(size=(100_000, 3))).argmax(1)
    assert optimality_violation(jlr.fit(wide, y, l2=300.0, l1=5.0), wide, y, 300.0, 5.0) < 1


def test_a_sparse_sweep():
    result = jlr.sweep(scipy.sparse.csr_array(X), Y, {"l2": [1.0, 50.0]}, cv=np.arange(1300) % 2, refit=False)
    alone = jlr.fit(X[::2], Y[::2], l2=50.0)
    assert_allclose(result.coef[1, 1], alone.coef, atol=1e-6)
    assert_allclose(result.scores["accuracy"][1, 1], alone.score(X[1::2], Y[1::2]))
