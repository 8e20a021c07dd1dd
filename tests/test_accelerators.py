"""The branches for GPUs and TPUs, run on a CPU, against NumPy's answers in float64."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxlogreg as jlr
from jaxlogreg.cli.main import app
from jaxlogreg.runtime import programs
from tests.accelerators import metered, pretended
from tests.cases import flat, logistic

X, Y = logistic(2000)
Y3 = logistic(2000, classes=3)[1]
FRAME = pd.DataFrame(
    {"x": X[:, 0], "side": np.where(X[:, 1] > 0, "l", "r"), "band": X[:, 2].round().clip(-1, 1).astype(str)}
)
LAYOUTS = {"dense": X.astype(np.float32), "sparse": scipy.sparse.csr_array(X * (X > 0)), "coded": FRAME}
platforms = pytest.mark.parametrize("platform", ["gpu", "tpu"])
pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")


@pytest.fixture
def lowered(monkeypatch):
    """Every program that the test runs is lowered for its platform too, where each product must state its precision."""
    seen, program_for = {}, programs._program

    def recording(*key):
        def run(*leaves):
            if key not in seen:
                seen[key] = program_for(*key), leaves, jax.config.jax_enable_x64
            return program_for(*key)(*leaves)

        return run

    def check(platform):
        n_products = 0
        for program, leaves, x64 in seen.values():
            with jax.enable_x64(x64):
                target = {"gpu": "cuda", "tpu": "tpu"}[platform]
                text = jax.export.export(program, platforms=[target])(*leaves).mlir_module()
            products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
            assert all("HIGHEST" in line for line in products)
            assert platform == "gpu" or "f64>" not in text
            n_products += len(products)
        return n_products

    monkeypatch.setattr(programs, "_program", recording)
    return check


@platforms
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sweep_its_refit_its_errors_and_its_file(platform, layout, lowered, tmp_path):
    def run():
        keywords = {
            "covariance": "sandwich",
            "clusters": np.arange(2000) % 40,
            "sample_weight": 1 + np.arange(2000) % 3,
        }
        return jlr.sweep(LAYOUTS[layout], Y, {"l2": [1.0, 100.0]}, cv=2, **keywords)

    expected = run()
    with pretended(platform):
        found = run()
    assert lowered(platform) > 0
    assert expected.best.statistics.devices == ("cpu",)
    assert found.best.statistics.devices == (str(jax.devices()[0]),)
    assert_allclose(found.coef, expected.coef, atol=2e-4)
    for name, scores in expected.scores.items():
        assert_allclose(found.scores[name], scores, atol=6e-4 if name == "accuracy" else 1e-5)
    found.best.save(tmp_path / "model")
    assert_allclose(jlr.load(tmp_path / "model").table()["stderr"], expected.best.table()["stderr"], rtol=1e-3)


@pytest.mark.parametrize(("platform", "layout"), [("gpu", "dense"), ("tpu", "sparse"), ("tpu", "coded")])
def test_many_classes_with_errors(platform, layout, lowered):
    expected = jlr.fit(LAYOUTS[layout], Y3, covariance="sandwich")
    with pretended(platform):
        found = jlr.fit(LAYOUTS[layout], Y3, covariance="sandwich")
    assert lowered(platform) > 0
    assert_allclose(flat(found), flat(expected), atol=1e-4)
    assert_allclose(found.posterior.covariance, expected.posterior.covariance, atol=1e-6)


@pytest.mark.parametrize(("platform", "dtype", "span"), [("gpu", "f4", 86_400), ("tpu", "f8", 60), ("tpu", "i8", 60)])
def test_a_unix_time_loses_no_digits(platform, dtype, span):
    seconds = (1_700_000_000 + span / 8 * (4 + X[:, :1])).astype(dtype)
    expected = jlr.fit(seconds.astype(float), Y).predict_proba(seconds)
    with pretended(platform):
        for model in (jlr.fit(seconds, Y), jlr.fit_stream(seconds, Y)):
            assert_allclose(model.predict_proba(seconds), expected, atol=1e-4)
        narrow = jnp.asarray(seconds.astype("i4" if dtype != "f4" else dtype))
        assert_allclose(model.predict_proba(narrow), model.predict_proba(np.asarray(narrow)), atol=1e-5)


@pytest.mark.parametrize("layout", ["dense", "sparse", "coded"])
def test_an_l1_path_in_working_sets(layout):
    wide, y = logistic(300, 200)
    frame = pd.DataFrame(
        {"x": wide[:, 0], **{name: np.arange(300) * prime % 90 for name, prime in (("a", 1), ("b", 7))}}
    )
    wide = {"dense": wide, "sparse": scipy.sparse.csr_array(wide * (wide > 1)), "coded": frame}[layout]
    keywords = {"categorical": ["a", "b"]} if layout == "coded" else {}
    grid = {"l1": [2.0, 1.5] if layout == "coded" else [18.0, 14.0]}
    expected = jlr.sweep(wide, y, grid, refit=False, **keywords)
    with pretended("gpu"):
        found = jlr.sweep(wide, y, grid, refit=False, **keywords)
    assert 0 < np.count_nonzero(expected.coef[1]) < 64
    assert_allclose(found.objective, expected.objective, rtol=1e-9)


def test_resamples_targets_and_optimisers(lowered):
    def run():
        adam = {"solver": optax.adam, "batch_size": 100, "tol": 0, "max_steps": 20, "refit": False}
        adam["precision"] = "highest"  # or its steps would be rounded, as a plain loop's are
        return [
            jlr.bootstrap(X, Y, 3, class_weight="balanced").coef,
            jlr.fit_many(X, np.c_[Y, Y3 == 0], l1=20.0).coef,
            jlr.sweep(X, Y, {"learning_rate": [0.01, 0.1]}, **adam).coef,
        ]

    expected = run()
    with pretended("gpu"):
        found = run()
    assert lowered("gpu") > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@platforms
def test_the_command_line(platform, tmp_path):
    np.savez(tmp_path / "data.npz", X=LAYOUTS["dense"], y=Y)
    with pretended(platform):
        printed = CliRunner().invoke(app, ["fit", str(tmp_path / "data.npz"), "--json"]).stdout
    assert_allclose(json.loads(printed)["intercept"], jlr.fit(X, Y).intercept, atol=1e-4)


def test_bad_input_on_a_device_is_named():
    placed, labels = jnp.asarray(X), jnp.asarray(Y)
    with pretended("gpu"):
        with pytest.raises(ValueError, match="row 7, column 2"):
            jlr.fit(placed.at[7, 2].set(np.inf), labels)
        with pytest.raises(ValueError, match="must not be negative, but is -1 at row 3"):
            jlr.fit(placed, labels, sample_weight=jnp.ones(2000).at[3].set(-1))
    with pretended("gpu", memory=60_000), pytest.raises(ValueError, match="fit_stream"):
        jlr.fit(X, Y)


@platforms
def test_the_pure_solver_lowers_at_full_precision(platform):
    def run(X, y):
        params = jlr.solve(X, y, l2=1.0, l1=1.0, n_classes=3).params
        return jlr.predict_proba(params, X), jlr.hessian(params, X[:100], y[:100])

    shapes = jax.ShapeDtypeStruct((100_000, 32), jnp.bfloat16), jax.ShapeDtypeStruct((100_000,), np.int32)
    with pretended(platform):
        text = jax.export.export(jax.jit(run), platforms=[{"gpu": "cuda"}.get(platform, platform)])(
            *shapes
        ).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "f64>" not in text


def test_the_default_device_is_honoured():
    second = jax.devices()[1]
    with jax.default_device(second):
        model = jlr.fit(LAYOUTS["dense"], Y)
    assert model.statistics.devices == (str(second),)
    there = jlr.predict_proba(model.params, jax.device_put(LAYOUTS["dense"], second))
    assert there.devices() == {second}
    assert_allclose(there, model.predict_proba(X), atol=1e-6)


TALL, TALL_Y = logistic(200_000, 16)
TALL = TALL.astype(np.float32)


def test_a_fit_and_a_prediction_leave_device_arrays_where_they_are():
    placed, labels, weight = jnp.asarray(TALL), jnp.asarray(TALL_Y + 1), jnp.full(len(TALL), 2.0)
    with pretended("gpu"), metered() as traffic:
        model = jlr.fit(placed, labels, l2=1.0, sample_weight=weight, covariance="sandwich")
        assert traffic.sent < len(TALL)  # mostly the indices of a sample
        assert traffic.fetched < 20_000
        assert traffic.waits <= 25
        model.decision_function(placed)
        assert len(TALL) * 8 <= traffic.fetched < len(TALL) * 9
    assert model.classes.tolist() == [1, 2]
    assert_allclose(flat(model), flat(jlr.fit(TALL, TALL_Y, l2=0.5)), atol=1e-4)


def test_a_sweep_sends_x_once_and_fetches_nothing_of_its_length():
    with pretended("gpu"), metered() as traffic:
        jlr.sweep(TALL, TALL_Y, {"l1": np.geomspace(1, 1e4, 12)}, cv=5)
    assert TALL.nbytes < traffic.sent < 1.5 * TALL.nbytes
    assert traffic.fetched < len(TALL)
    assert traffic.waits <= 70
