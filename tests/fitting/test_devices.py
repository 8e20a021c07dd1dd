import re

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.data.observations import ModelSpec, Observations
from jaxlogreg.objective.likelihoods import Bernoulli
from jaxlogreg.objective.sums import loss_and_gradient
from jaxlogreg.runtime.placement import Placement
from jaxlogreg.runtime.processes import ALONE
from tests.cases import flat, logistic, true_gap

DEVICES = jax.devices("cpu")
MESH = Mesh(DEVICES, ("data",))
X, Y = logistic(1003)
SPEC = ModelSpec(Placement(np.dtype(np.float32)), 2)


def test_explicit_axes_and_any_number_of_rows():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=DEVICES)
    sharded, single = (jlr.fit(X, Y, covariance="sandwich", **keywords) for keywords in ({"mesh": mesh}, {}))
    assert_allclose(flat(sharded), flat(single), atol=1e-8)
    assert_allclose(sharded.posterior.covariance, single.posterior.covariance, atol=1e-9)
    assert sharded.statistics.rows == 1003


def test_the_sampled_solver():
    X, y = logistic(60_001)
    X[:, 3] = np.arange(60_001) < 9
    assert true_gap(jlr.fit(X, y, mesh=MESH), X, y) < 1e-4


@pytest.mark.parametrize(
    "matrix",
    [scipy.sparse.csr_array(X * (X > 0)), pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "l", "r")})],
)
def test_sparse_and_coded_rows(matrix):
    assert_allclose(flat(jlr.fit(matrix, Y, mesh=MESH)), flat(jlr.fit(matrix, Y)), atol=1e-7)


def test_each_device_holds_its_share_and_a_pass_exchanges_only_sums():
    data = Observations(X.astype(np.float32), Y).shard(SPEC, MESH, ALONE)
    assert {shard.device: shard.data.shape for shard in data.parts.X.values.addressable_shards} == dict.fromkeys(
        DEVICES, (251, 4)
    )
    program = (
        jax.jit(lambda data, theta: data.total(loss_and_gradient, Bernoulli(), theta))
        .lower(data, np.zeros((1, 1, 5)))
        .compile()
        .as_text()
    )
    exchanges = re.findall(r"= (.*?) (all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", program)
    assert {kind for _, kind in exchanges} == {"all-reduce"}
    assert sum(int(size or 1) for shapes, _ in exchanges for size in re.findall(r"(\d*)\]", shapes)) == 5 + 1


def test_a_sharded_array_stays_where_it_is():
    placed = jax.device_put(
        X[:1000].astype(np.float32), NamedSharding(Mesh(DEVICES[::-1], ("data",)), PartitionSpec("data"))
    )
    held = Observations(placed, Y[:1000]).shard(SPEC, None, ALONE).parts.X.values
    before, after = (
        {shard.device: shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}
        for array in (placed, held)
    )
    assert before == after
    assert true_gap(jlr.fit(placed, Y[:1000]), placed, Y[:1000]) < 1e-7


def test_a_sweep_spreads_its_members(monkeypatch):
    from jaxlogreg.sweeps.exact import stage

    used, run = set(), stage.minimise

    def spy(task, *args):
        used.update(task.problem.data.X.values.devices())
        return run(task, *args)

    monkeypatch.setattr(stage, "minimise", spy)
    strengths = [1.0, 10.0, 100.0, 1000.0]
    result = jlr.sweep(X, Y, {"l2": strengths}, mesh=Mesh(DEVICES[1:3], ("members",)), refit=False)
    assert used == set(DEVICES[1:3])
    assert_allclose(result.coef[:, 0], [jlr.fit(X, Y, l2=l2).coef for l2 in strengths], atol=1e-6)


def test_a_sharded_x_serves_the_fits_that_run_on_one_device():
    rows = np.asarray(X[:200], np.float32)
    placed = jax.device_put(
        rows, NamedSharding(jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")), PartitionSpec("rows"))
    )
    assert_allclose(jlr.fit_gaussian(placed, Y[:200]).coef, jlr.fit_gaussian(rows, Y[:200]).coef, rtol=1e-5)
