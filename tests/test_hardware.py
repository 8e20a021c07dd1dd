"""Each kind of device is asked only for what it can do."""

import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.inputs.numbers import to_array
from jaxlogreg.runtime import hardware
from tests.accelerators import pretended
from tests.cases import LN9, logistic, two_by_two


@pytest.mark.parametrize(
    ("kind", "float64", "bfloat16_products", "has_options"),
    [
        ("gpu", True, True, True),
        ("old gpu", True, False, True),
        ("amd gpu", True, False, True),
        ("tpu", False, True, False),
        ("unknown", False, False, False),
    ],
)
def test_what_each_device_can_do(kind, float64, bfloat16_products, has_options):
    with pretended(kind, memory=123):
        found = hardware.describe()
        assert (found.memory, found.float64, found.bfloat16_products) == (123, float64, bfloat16_products)
        assert bool(found.compiler_options()) == has_options


@pytest.mark.parametrize(("kind", "rounds"), [("gpu", True), ("old gpu", False)])
def test_only_a_recent_card_is_given_bfloat16_products(kind, rounds):
    X, y = logistic(5000, 64, classes=32)
    with pretended(kind), mock.patch("jaxlogreg.solvers.runners.resident.Resident.minimise", autospec=True) as minimise:
        minimise.side_effect = InterruptedError  # the plan is all that is asked about
        with pytest.raises(InterruptedError):
            jlr.fit(X.astype(np.float32), y, l2=1.0)
    assert minimise.call_args.args[0].mixed_precision == rounds


def test_an_unknown_device_is_given_no_float64():
    x, y = two_by_two()
    with pretended("unknown"), mock.patch.object(jax, "enable_x64", wraps=jax.enable_x64) as enable_x64:
        model = jlr.fit(x.astype(float), y)
    assert {call.args for call in enable_x64.call_args_list} == {(False,)}
    assert_allclose(model.coef, [LN9], rtol=1e-4)


def test_a_card_solves_under_jit_with_rows_that_are_closed_over():
    x, y = map(jnp.asarray, two_by_two())
    with pretended("gpu"):
        solution = jax.jit(lambda l2: jlr.solve(x, y, l2=l2))(0.0)
    assert_allclose(solution.params.coef, [LN9], rtol=1e-4)


def test_solve_under_vmap_inside_a_mesh():
    x, y = map(jnp.asarray, two_by_two())
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("rows",))):
        solution = jax.vmap(lambda l2: jlr.solve(x, y, l2=l2))(np.zeros(2, np.float32))
    assert_allclose(solution.params.coef, [[LN9]] * 2, rtol=1e-4)


@pytest.mark.parametrize(("address", "copied"), [(512, False), (512 + 3 * 4, True)])
def test_a_misaligned_cuda_tensor_is_copied(address, copied, monkeypatch):
    tensor = mock.Mock(is_cuda=True, **{"data_ptr.return_value": address})
    tensor.to_dense.return_value = tensor.detach.return_value = tensor.contiguous.return_value = tensor
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=mock.Mock))
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda shared: shared)
    with pretended("gpu"):
        assert to_array(tensor, "X") is (tensor.clone() if copied else tensor)
