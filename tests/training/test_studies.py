"""What a study of optimisers needs: listed entries, records, cheap curves, full gradients and their passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

import jaxlogreg as jlr
from examples.optimiser_study import study, svrg
from jaxlogreg import plots
from tests.cases import logistic

ROWS, LABELS = logistic(300, 4)
(X, Y), HELD = (ROWS[:200], LABELS[:200]), (ROWS[200:], LABELS[200:])
RUN = {"reduction": "mean", "tol": 0}
RECORD = {"norm": lambda params: jnp.linalg.norm(params.coef), "coef": lambda params: params.coef}


def descent(rate, steps):
    """The coefficients at the start and after each step of gradient descent on the mean loss."""
    design, thetas = np.c_[X, np.ones(200)], [np.zeros(5)]
    for _ in range(steps):
        thetas.append(thetas[-1] - rate * (expit(design @ thetas[-1]) - Y) @ design / 200)
    return np.array(thetas)[:, :4]


def test_a_sweep_records_at_listed_steps_and_its_file_keeps_them(tmp_path):
    grid, steps = {"learning_rate": [0.1, 0.5], "max_steps": [20, 300]}, [1, 2, 17, 300]
    listed = np.array([17.0, 1, 2, 2, 300, 5000])  # as a rounded `geomspace` has them
    jlr.sweep(X, Y, grid, solver=optax.sgd, history=listed, record=RECORD, **RUN).save(tmp_path / "sweep")
    result = jlr.load(tmp_path / "sweep")
    assert_array_equal(result.history_steps[2:, 0], [[1, 2, 17, np.nan], steps])
    assert_allclose(result.records["coef"][3, 0], descent(0.5, 300)[steps], atol=1e-12)
    assert_allclose(result.best.records["norm"], np.linalg.norm(descent(0.5, 300)[steps], axis=1))
    short = result.model(0)
    assert short.history_steps.tolist() == [1, 2, 17] and short.records["coef"].shape == (3, 4)
    assert_allclose(short.history_cost["passes"], [1, 2, 17])
    assert result.steps_to("objective", result.history[3, 0, 2])[3] == 17


@pytest.mark.parametrize("rows", [X + 50, np.tile(X, 100)[:40]], ids=["far from zero", "wide"])
def test_an_exact_fit_records_the_parameters_that_a_callback_is_given(rows):
    labels, heard = np.arange(len(rows)) % 3, []
    record = {"coef": lambda params: params.coef, "logits": lambda params: jlr.logits(params, rows[:2])}
    model = jlr.fit(rows, labels, l2=1.0, history=[0, 2, 900], record=record, callback=heard.append)
    assert model.history_steps.tolist() == [entry.step for entry in heard] == [0, 2]
    assert_allclose(model.records["coef"], [entry.params.coef for entry in heard], atol=1e-12)
    result = jlr.sweep(rows, labels, {"l2": [1.0, 10.0]}, cv=2, record=record, refit=False)
    member = result.model(1, fold=1)
    assert_allclose(member.records["logits"][-1], member.decision_function(rows[:2]), atol=1e-8)


def test_many_targets_and_streams_record_too():
    fits = jlr.fit_many(X, np.c_[Y, 1 - Y], solver=optax.sgd(0.5), max_steps=4, history=2, record=RECORD, **RUN)
    assert_allclose(fits.records["coef"], [descent(0.5, 4)[::2], -descent(0.5, 4)[::2]], atol=1e-12)
    streamed = jlr.fit_stream(X, Y, l2=1.0, record=RECORD)
    assert_allclose(streamed.records["coef"][-1], streamed.coef)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"history": []}, "history must be a list of one or more"),
        ({"history": [0, 2.5]}, "history must be whole numbers.*2.5"),
        ({"history": [-1]}, "history must be whole numbers"),
        ({"history": [[1], [2, 3]]}, "history must be a flat list"),
        ({"history": [50]}, "history is beyond"),
        ({"record": jnp.sum}, "record must be a dict"),
        ({"record": {"norm": 2}}, "record must map names"),
        ({"record": {"mine": lambda params: float(params.intercept)}}, r"record\['mine'\].*jax.numpy"),
        ({"record": {"mine": lambda params: None}}, r"record\['mine'\]"),
        ({"record_objective": False, "tol": 1e-3}, "tol needs the passes"),
        ({"record_objective": False, "goal": {"objective": 1}}, "goal for the objective needs"),
        ({"select": "steps_to_goal"}, "needs a goal"),
        ({"select": "objectiv"}, "select by objective"),
        ({"select": ["log_loss"]}, "select must be a name"),
    ],
)
def test_a_bad_keyword_is_refused_before_any_step(keywords, message):
    heard = []
    with pytest.raises(ValueError, match=message):
        jlr.sweep(X, Y, {"learning_rate": [0.1]}, solver=optax.sgd, max_steps=9, callback=heard.append, **keywords)
    assert not heard


@pytest.mark.parametrize("stop", [{}, {"patience": 2}, {"goal": {"log_loss": 0.66}}], ids=str)
@pytest.mark.parametrize("fit", [jlr.fit, jlr.fit_stream])
def test_cheap_curves_leave_all_else_as_it_was(fit, stop):
    run = {"solver": optax.adam(0.1), "batch_size": 50, "epochs": 30, "validation": HELD, "l2": 0.01, **RUN, **stop}
    whole, cheap = fit(X, Y, **run), fit(X, Y, record_objective=False, **run)
    assert (cheap.status, cheap.steps, cheap.best_step) == (whole.status, whole.steps, whole.best_step)
    assert_allclose([cheap.objective, *cheap.history[[0, -1]]], [whole.objective, *whole.history[[0, -1]]])
    assert np.isnan(cheap.history[1:-1]).all()
    assert_allclose(cheap.validation_history["log_loss"], whole.validation_history["log_loss"])


def test_cheap_curves_still_show_which_runs_diverge():
    grid, run = {"learning_rate": [0.1, 1e3, 1e30]}, {"solver": optax.sgd, "batch_size": 5, "epochs": 9, **RUN}
    with pytest.warns(jlr.FitWarning, match="2 DIVERGED"), pytest.warns(jlr.FitWarning, match="edge"):
        result = jlr.sweep(X, Y, grid, history="epoch", record_objective=False, **run)
    assert result.status[:, 0].tolist() == [jlr.Status.MAX_STEPS, jlr.Status.DIVERGED, jlr.Status.DIVERGED]
    with pytest.raises(ValueError, match="record_objective"):
        plots.loss_curves({"SGD": result})


def every_tenth_step(rate):
    return svrg(rate, period=10)


@pytest.mark.parametrize(
    ("rows", "keywords"),
    [
        (X, {}),
        (sparse.csr_array(X), {}),
        (X, {"mesh": jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])}),
        (X, {"sample_weight": np.arange(200) % 3, "solver": optax.chain(optax.clip(9), every_tenth_step(0.5))}),
    ],
    ids=["dense", "sparse", "mesh", "weights, in a chain"],
)
def test_svrg_reaches_the_optimum_in_three_passes_an_epoch(rows, keywords):
    objective = {"l2": 0.05, "reduction": "mean", "sample_weight": keywords.get("sample_weight")}
    run = {"solver": every_tenth_step(0.5), "batch_size": 20, "epochs": 40, "history": "epoch"}
    model = jlr.fit(rows, Y, **objective | run | keywords)
    assert_allclose(model.coef, jlr.fit(X, Y, **objective).coef, atol=1e-6)
    assert_allclose(model.history_cost["passes"], 3 * np.arange(41))


def test_a_folds_full_gradient_is_of_its_own_rows():
    objective = {"l2": 0.05, "reduction": "mean", "cv": 2, "refit": False}
    trained = jlr.sweep(X, Y, {"rate": [0.3, 0.5]}, solver=every_tenth_step, batch_size=20, epochs=60, **objective)
    assert_allclose(trained.coef[1], jlr.sweep(X, Y, {"seed": [0]}, **objective).coef[0], atol=1e-5)


def test_a_full_gradient_is_refused_where_the_rows_are_not_at_hand():
    run = {"solver": every_tenth_step(0.1), "batch_size": 20, "epochs": 1}
    with pytest.raises(ValueError, match=r"full_grad_fn.*stream"):
        jlr.fit_stream(X, Y, **run)
    with pytest.raises(ValueError, match=r"full_grad_fn.*lazy"):
        jlr.fit(sparse.csr_array(X), Y, lazy=True, **run)


def halving(first, in_a_scan=False):
    """A line search that evaluates in its loop's condition. It halves `first` until that is 1 or less."""

    def update(gradient, state, params, *, value_fn):
        def search(*_):
            return jax.lax.while_loop(lambda rate: rate + 0 * value_fn(params) > 1, lambda rate: rate / 2, first), None

        rate = jax.lax.scan(search, first, length=2)[0] if in_a_scan else search()[0]
        return optax.tree.scale(-rate, gradient), state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


def test_passes_count_each_runs_own_line_search_or_are_nan():
    run = {"max_steps": 3, "history": 1, **RUN}
    result = jlr.sweep(X, Y, {"first": [1.0, 8.0]}, solver=halving, **run)
    assert_allclose(result.history_cost["passes"][:, 0], [[0, 2, 4, 6], [0, 5, 10, 15]])
    assert_allclose(result.coef[1, 0], descent(1.0, 3)[-1])
    hidden = jlr.fit(X, Y, solver=halving(8.0, in_a_scan=True), **run)
    assert np.isnan(hidden.history_cost["passes"][1:]).all() and len(hidden.history) == 4


def test_passes_count_each_point_that_an_optimiser_evaluates_under_vmap():
    def update(gradient, state, params, *, value_fn):
        rates = jnp.array([0.1, 0.3, 1.0])
        values = jax.vmap(lambda rate: value_fn(optax.tree.add_scale(params, -rate, gradient)))(rates)
        return optax.tree.scale(-rates[values.argmin()], gradient), state

    search = optax.GradientTransformationExtraArgs(lambda _: (), update)
    model = jlr.fit(X, Y, solver=search, max_steps=2, history=1, **RUN)
    assert_allclose(model.history_cost["passes"], [0, 4, 8])


def test_a_refit_that_takes_no_step_says_so():
    with pytest.warns(jlr.FitWarning, match="refit takes no step"):
        jlr.sweep(X, Y, {"learning_rate": [0.1]}, solver=optax.sgd, cv=2, goal={"objective": 1.0}, history=1, **RUN)


def test_passes_of_lbfgs_are_those_that_optax_counts():
    scaled, optimiser = X * np.logspace(0, 2, 4), optax.lbfgs()
    with jax.enable_x64():
        loss = functools.partial(jlr.loss, X=scaled, y=Y, reduction="mean")
        update = jax.jit(functools.partial(optimiser.update, value_fn=loss))
        params = jlr.Params(jnp.zeros(4), jnp.zeros(()))
        state, passes = optimiser.init(params), [0]
        for _ in range(5):
            value, gradient = jax.value_and_grad(loss)(params)
            updates, state = update(gradient, state, params, value=value, grad=gradient)
            params = optax.apply_updates(params, updates)
            passes.append(passes[-1] + 1 + int(optax.tree.get(state, "num_linesearch_steps")))
    model = jlr.fit(scaled, Y, solver=optimiser, max_steps=5, history=True, **RUN)
    assert_allclose(model.history_cost["passes"], passes)


def test_a_resumed_run_has_the_curves_of_an_unbroken_one(tmp_path):
    run = {"solver": every_tenth_step(0.5), "batch_size": 20, "history": [0, 3, 20, 45], "record": RECORD, **RUN}
    run |= {"record_objective": False}
    jlr.fit(X, Y, max_steps=20, checkpoint=tmp_path / "run", **run)
    resumed, unbroken = (jlr.fit(X, Y, max_steps=45, checkpoint=path, **run) for path in (tmp_path / "run", None))
    for curve in (lambda m: m.history, lambda m: m.records["coef"], lambda m: m.history_cost["passes"]):
        assert_allclose(curve(resumed), curve(unbroken))
    other = RECORD | {"coef": lambda params: params.coef[::-1]}
    with pytest.raises(ValueError, match="differs in its record"):
        jlr.fit(X, Y, max_steps=45, checkpoint=tmp_path / "run", **run | {"record": other})


def test_an_extended_grid_of_exact_fits_keeps_its_old_ones_as_they_were(tmp_path):
    run = {"validation": HELD, "refit": False, "checkpoint": tmp_path / "fits"}
    first = jlr.sweep(X, Y, {"l2": [0.1, 10.0]}, **run)
    with pytest.warns(jlr.FitWarning, match="edge"):
        extended = jlr.sweep(X, Y, {"l2": [0.1, 1.0, 10.0, 1e-3]}, **run | {"select": "objective"})
    assert_array_equal(extended.table()["seconds"][[0, 2]], first.table()["seconds"])
    assert_allclose(extended.coef[1, 0], jlr.fit(X, Y, l2=1.0).coef, atol=1e-5)


def test_the_first_to_meet_the_goal_needs_all_its_seeds_to_meet_it(tmp_path):
    grid = {"learning_rate": [0.001, 1.0, 0.2, 30.0], "seed": [0, 1]}
    run = {"solver": optax.sgd, "batch_size": 50, "max_steps": 200, "history": 1, "select": "steps_to_goal", **RUN}
    goal = jlr.fit(X, Y, reduction="mean").objective + 0.01
    with pytest.warns(jlr.FitWarning, match="DIVERGED"):
        jlr.sweep(X, Y, grid, goal={"objective": goal}, **run).save(tmp_path / "sweep")
    result = jlr.load(tmp_path / "sweep")
    steps = result.table()["steps_to_goal"].reshape(4, 2)
    assert np.isinf(steps[0]).all() and result.best_setting == {"learning_rate": 1.0, "seed": 0}
    assert_array_equal(steps[1:3], result.steps.reshape(4, 2)[1:3])
    assert f"{steps[1].mean():.1f} ±" in result.summary()
    with pytest.warns(jlr.FitWarning, match="No setting met the goal"):
        assert jlr.sweep(X, Y, {"learning_rate": [0.1]}, goal={"objective": 0}, **run).best is None


def test_a_sweeps_line_is_a_median_in_which_a_stopped_run_keeps_its_last_value():
    grid, run = {"learning_rate": [0.01, 0.5], "seed": range(3)}, {"solver": optax.sgd, "batch_size": 4, **RUN}
    goal = {"objective": jlr.fit(X, Y, reduction="mean").objective + 0.03}
    result = jlr.sweep(X, Y, grid, max_steps=60, history=1, goal=goal, select="steps_to_goal", **run)
    assert len(set(result.steps[3:, 0])) == 3
    ax = plots.loss_curves({"SGD": result})
    assert ax.get_legend().get_texts()[0].get_text().strip() == "SGD (learning rate 0.5)"
    assert_allclose(ax.lines[0].get_ydata()[-1], np.median(result.objective[3:]))
    assert ax.lines[0].get_xdata()[-1] == result.steps[3:].max()


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
def test_the_example_runs(tmp_path):
    found = study(X, Y, tmp_path / "figure.png", passes=30, seeds=2)
    distances = {name: np.nanmin(each.objective) - found["Newton"].objective for name, each in found.items()}
    assert distances["SVRG"] < 1e-2 * distances["SGD"] and (tmp_path / "figure.png").stat().st_size
    assert_allclose(found["hand-written SGD"].history, found["SGD"].history)
