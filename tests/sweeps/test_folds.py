"""Folds under clusters and dropped rows, and targets that each drop their own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, StratifiedKFold

import jaxlogreg as jlr
from tests.cases import logistic

X, Y = logistic()
GRID, CLUSTERS = {"l2": [1.0]}, np.arange(300) % 30
HOLED = np.where(np.arange(300)[:, None] % 7, X, np.nan)


@pytest.mark.parametrize("cv", [3, GroupKFold(3), CLUSTERS % 3])
@pytest.mark.parametrize("keywords", [{}, {"covariance": "sandwich"}, {"trials": 2}])
def test_folds_keep_clusters_whole(cv, keywords):
    folds = jlr.sweep(HOLED, Y, GRID, cv=cv, clusters=CLUSTERS, missing="drop", **keywords)._held_by[0]
    table = pd.crosstab(CLUSTERS[folds >= 0], folds[folds >= 0]) > 0
    assert table.shape == (30, 3) and (table.sum(axis=1) == 1).all()


def test_the_clusters_that_have_a_rare_class_are_spread_over_the_folds():
    rare = np.isin(np.arange(300), [0, 3, 6, 9])
    for seed in range(4):
        assert len(set(jlr.sweep(X, rare, GRID, cv=4, clusters=CLUSTERS, seed=seed)._held_by[0, rare])) == 4


@pytest.mark.parametrize(
    ("cv", "cause"),
    [(KFold(3), "also holds out"), (np.arange(300) // 100, "also holds"), (31, "30 clusters"), (None, "needs cv")],
)
def test_folds_that_would_split_clusters_are_refused(cv, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.sweep(X, Y, GRID, cv=cv, clusters=CLUSTERS)


class BySign:
    def split(self, X, y):
        yield np.flatnonzero(X.a > 0), np.flatnonzero(X.a < 0)


@pytest.mark.parametrize("cv", [BySign(), PredefinedSplit(np.arange(300) % 3 - 1), StratifiedKFold(3)])
def test_a_splitter_sees_the_rows_as_they_were_given(cv):
    frame = pd.DataFrame(HOLED, columns=list("abcd"))
    expected = [jlr.fit(HOLED[rows], Y[rows], 1.0, missing="drop").coef for rows, _ in cv.split(frame, Y)]
    assert_allclose(jlr.sweep(frame, Y, GRID, cv=cv, missing="drop").coef[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "keywords",
    [
        {"sample_weight": 1 + CLUSTERS % 3, "class_weight": "balanced"},
        {"standardize": True, "reduction": "mean"},
        {"trials": np.where(CLUSTERS, 2 + CLUSTERS, np.nan)},
    ],
)
def test_each_target_drops_only_its_own_gaps(keywords):
    targets = np.where(np.random.default_rng(0).random((300, 3)) < 0.4, np.nan, np.c_[Y, 1 - Y, Y])
    expected = [jlr.fit(HOLED, y, 0.1, missing="drop", **keywords).coef for y in targets.T]
    assert_allclose(jlr.fit_many(HOLED, targets, l2=0.1, missing="drop", **keywords).coef, expected, atol=1e-5)


def test_fold_ids_and_sparse_rows_as_tensors():
    torch = pytest.importorskip("torch")
    folds, sparse = np.arange(300) % 3, np.where(HOLED < 0.5, 0, HOLED)
    expected = jlr.sweep(sparse, Y, GRID, cv=folds, missing="drop").coef
    pairs = [[torch.tensor(rows) for rows in pair] for pair in PredefinedSplit(folds).split()]
    for layout, cv in [(torch.sparse_coo, torch.tensor(folds)), (torch.sparse_csr, pairs)]:
        rows = torch.tensor(sparse).to_sparse(layout=layout)
        assert_allclose(jlr.sweep(rows, Y, GRID, cv=cv, missing="drop").coef, expected, atol=1e-6)
