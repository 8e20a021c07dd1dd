"""Every optimiser and schedule that optax exports steps as in a plain loop, or is refused by name."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.cases import compilations, flat, logistic

X, Y = logistic(60)
STEPS = 12
ARGUMENTS = {
    "learning_rate": 0.002, "key": 0, "l2_norm_clip": 1.0, "noise_multiplier": 0.1, "base_optimizer": optax.adam(0.01),
    "init_value": 0.001, "end_value": 0.0002, "peak_value": 0.002, "value": 0.001, "power": 2.0, "decay_rate": 0.5,
    "transition_steps": 10, "decay_steps": 10, "warmup_steps": 3, "boundaries_and_scales": {4: 0.5, 8: 0.5},
    "interpolate_type": "cosine", "boundaries": [5], "schedules": [optax.constant_schedule(0.002), lambda _: 0.001],
    "cosine_kwargs": [{"init_value": 0.0, "peak_value": 0.002, "warmup_steps": 2, "decay_steps": 6}] * 2,
}  # fmt: skip


def exported(modules, wanted):
    functions = {name: value for module in modules for name, value in vars(module).items() if inspect.isfunction(value)}
    return {name: value for name, value in functions.items() if name[0] != "_" and wanted(name, arguments_of(value))}


def arguments_of(function):
    return inspect.signature(function).parameters


def made(function):
    needed = [name for name, p in arguments_of(function).items() if p.default is p.empty or name in ARGUMENTS]
    return lambda: function(**{name: (ARGUMENTS | {"seed": 0})[name] for name in needed})


def is_optimiser(name, arguments):
    return arguments.keys() & {"learning_rate", "max_learning_rate", "base_optimizer"} and "scale_by" not in name


OPTIMISERS = {name: made(each) for name, each in exported([optax.contrib, optax], is_optimiser).items()} | {
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 20)),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(0.1), 2),
    "lookahead": lambda: optax.lookahead(optax.adam(0.1), 2, 0.5),
    "reduce_on_plateau": lambda: optax.chain(optax.adam(1.0), optax.contrib.reduce_on_plateau(patience=1)),
    "sam": lambda: optax.contrib.sam(optax.sgd(0.01), optax.sgd(0.001)),
    "opaque sam": lambda: optax.contrib.sam(optax.sgd(0.01), optax.sgd(0.001), opaque_mode=True),
}
SCHEDULES = exported([optax.schedules], lambda name, _: not name.startswith("inject"))
REFUSED = {"lookahead": "two sets of parameters", "dpsgd": "each row's gradient"}


def objective(params):
    return optax.sigmoid_binary_cross_entropy(X @ params.coef[:, 0] + params.intercept, Y).sum()


def by_a_plain_loop(optimiser, name=""):
    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(objective)(params)
        extras = {
            "lbfgs": {"value": value, "grad": gradient, "value_fn": objective},
            "sophia": {"obj_fn": objective},
            "opaque sam": {"grad_fn": jax.grad(lambda params, _: objective(params))},
        } | {name: {"value": value} for name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau")}
        updates, state = optimiser.update(gradient, state, params, **extras.get(name, {}))
        return optax.apply_updates(params, updates), state

    params = jlr.Params(jnp.zeros((4, 1)), jnp.zeros(1))  # a dense layer's
    state = optimiser.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return np.append(*(optax.contrib.schedule_free_eval_params(state, params) if "schedule_free" in name else params))


def fitted(solver):
    return jlr.fit(X, Y, solver=solver, tol=0, max_steps=STEPS)


def test_the_lists_are_found():
    assert OPTIMISERS.keys() > {"adam", "sm3", "sophia", "muon", "polyak_sgd"} and "exponential_decay" in SCHEDULES


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The fit diverged")
@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_optimiser(name):
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"{name} cannot be used: .*{REFUSED[name]}"):
            fitted(OPTIMISERS[name]())
        return
    with jax.enable_x64(True):
        expected = by_a_plain_loop(OPTIMISERS[name](), name)
    assert expected.any()
    assert_allclose(flat(fitted(OPTIMISERS[name]())), expected, rtol=1e-5)


def test_all_the_schedules():
    """As one rate, their sum, which compiles once."""
    schedules, theta, design = [made(each)() for each in SCHEDULES.values()], np.zeros(5), np.c_[X, np.ones(60)]

    def schedule(step):
        return sum(each(step) for each in schedules)

    for step in range(STEPS):
        theta -= float(schedule(step)) * design.T @ (1 / (1 + np.exp(-design @ theta)) - Y)
    assert_allclose(flat(fitted(optax.sgd(schedule))), theta, rtol=1e-5)


def test_a_schedule_that_cannot_be_traced_is_refused():
    for make in (optax.sgd, jlr.GradientDescent):
        with pytest.raises(ValueError, match="under jit"):
            fitted(make(lambda step: 0.01 if step < 5 else 0.001))


def test_programs_are_shared_only_by_optimisers_that_compute_the_same():
    def decayed(rate, mask):
        return optax.adamw(optax.exponential_decay(rate, 5, 0.5), weight_decay=1.0, mask=jlr.Params(True, mask))

    fitted(decayed(0.1, False))
    with compilations() as compiled:
        other_rate = fitted(decayed(0.2, False))
    assert not compiled
    for found, optimiser in [
        (other_rate, decayed(0.2, False)),
        (fitted(decayed(0.2, True)), decayed(0.2, True)),
        *((fitted(each), each) for each in (optax.MultiSteps(optax.sgd(rate), 2) for rate in (0.01, 0.02))),
        *((fitted(each), each) for each in (optax.noisy_sgd(0.01, key=jax.random.key(seed)) for seed in (0, 1))),
    ]:
        with jax.enable_x64(True):
            assert_allclose(flat(found), by_a_plain_loop(optimiser), rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        optax.lbfgs,  # it evaluates the objective itself
        lambda learning_rate: optax.adam(optax.warmup_cosine_decay_schedule(0.0, learning_rate, 3, 10)),
        lambda learning_rate: jlr.GradientDescent(optax.exponential_decay(learning_rate / 100, 5, 0.5)),
    ],
)
def test_a_grid_of_rates_equals_single_fits(make):
    result = jlr.sweep(X, Y, {"learning_rate": [0.1, 0.3]}, solver=make, tol=0, max_steps=STEPS, refit=False)
    assert_allclose(result.coef[1, 0], fitted(make(0.3)).coef, rtol=1e-6)
    assert (result.coef[0] != result.coef[1]).all()
