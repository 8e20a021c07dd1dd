"""Large work on an accelerator: whole rounds are compiled, the state stays there, and the first products are cheap."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.runtime import costs
from jaxlogreg.solvers.runners import mixed_precision, resident
from jaxlogreg.solvers.status import RUNNING
from tests.accelerators import metered, pretended
from tests.cases import flat, logistic

pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


@pytest.fixture(autouse=True)
def all_work_is_large(monkeypatch):
    monkeypatch.setattr(costs, "MULTIPLICATIONS_WORTH_A_COMPILED_LOOP", 0)


@pytest.fixture
def levels(monkeypatch):
    """The level of precision at which each fit ended, or None where it did not use mixed precision."""
    seen, in_slices = [], resident._in_slices

    def noted(*args):
        carry = in_slices(*args)
        if (carry.state.verdict.status != RUNNING).all():
            seen.append(carry.level)
        return carry

    monkeypatch.setattr(resident, "_in_slices", noted)
    return seen


def test_a_wide_fit_fetches_no_factor_and_still_names_collinear_columns(levels):
    X, y = logistic(20_000, 300)
    X = np.c_[X, X[:, 0]].astype(np.float32)
    with pretended("tpu"), metered() as traffic, pytest.warns(jlr.FitWarning, match="'x0', 'x300' cannot be told"):
        model = jlr.fit(jnp.asarray(X), jnp.asarray(y))
    assert levels == [None]
    assert traffic.fetched < 301**2 / 4
    assert traffic.waits <= 8
    assert model.objective == pytest.approx(jlr.fit(X[:, :-1].astype(float), y).objective, rel=1e-6)


def test_a_sweep_reaches_full_precision_and_members_that_slow_down_get_their_own_hessians(levels, monkeypatch):
    X, y = logistic(3000, 6)
    y = X[:, 0] * 8 + np.random.default_rng(0).logistic(size=len(y)) > 0
    grid, unshared, calls = {"l2": np.geomspace(1e-3, 1e8, 40)}, resident._unshared, []
    monkeypatch.setattr(resident, "_unshared", lambda *args: calls.append(1) or unshared(*args))
    with pretended("gpu"):
        result = jlr.sweep(X.astype(np.float32), y, grid, refit=False)
    assert levels[-1] == mixed_precision.FULL_PRECISION
    assert calls
    assert (result.status == jlr.Status.CONVERGED).all()
    assert_allclose(result.coef, jlr.sweep(X, y, grid, refit=False).coef, atol=2e-3)


def test_a_stated_precision_is_kept_throughout_and_separation_is_still_found(levels):
    X, y = logistic(2000, 4)
    with pretended("gpu"), pytest.warns(jlr.FitWarning, match="1 SEPARATED"):
        fits = jlr.fit_many(X.astype(np.float32), np.column_stack([X[:, 0] > 0, *[y] * 39]), precision="highest")
    assert levels == [None]
    assert_allclose(np.append(fits.coef[1], fits.intercept[1]), flat(jlr.fit(X, y)), atol=1e-4)


@pytest.mark.parametrize("penalty", [{"l1": 0.1}, {"penalty": jlr.GroupLasso(0.5)}])
def test_float32_does_not_stall_on_plain_classes(penalty):
    for seed in range(20):
        random, n_classes = np.random.default_rng(seed), 3 + seed % 3
        X = (0.3 * random.normal(size=(200, 8)) + random.normal(size=(200, 1))).astype(np.float32)
        y = (3 * X[:, :n_classes] + random.gumbel(size=(200, n_classes))).argmax(1)
        narrow, wide = (jlr.fit(rows, y, **penalty) for rows in (X, X.astype(float)))
        assert narrow.converged
        assert narrow.steps <= wide.steps + 2
        assert_allclose(narrow.predict_proba(X), wide.predict_proba(X), atol=1e-4)
