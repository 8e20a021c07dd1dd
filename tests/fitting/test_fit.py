import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from tests.cases import LN9, compilations, flat, logistic, optimality_violation, true_gap, two_by_two

X, Y = logistic()
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], [False, True], ["no", "yes"], [2.0, 7.0]])
def test_the_log_odds_ratio_with_any_labels(labels):
    x, y = two_by_two()
    model = jlr.fit(x.tolist(), np.array(labels)[y].tolist())
    assert_allclose(flat(model), [LN9, -np.log(3)], rtol=1e-8)
    assert model.predict([[0], [1]]).tolist() == labels
    assert_allclose(model.predict_proba([[1]]), [[0.25, 0.75]], rtol=1e-8)
    assert_allclose(model.predict_log_proba([[1000]])[0, 0], np.log(3) - 1000 * LN9, rtol=1e-7)
    assert model.score(x, np.array(labels)[y]) == 0.75


@pytest.mark.parametrize("classes", [2, 3])
def test_equals_scikit_learn(classes):
    X, y = logistic(classes=classes)
    model, peer = jlr.fit(X, y, l2=1.0), LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)
    assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-7)
    assert_allclose(model.coef, peer.coef_.squeeze(), atol=1e-6)


@seeded
@given(seed=st.integers(0, 2**31))
def test_weights_are_counts(seed):
    counts = np.random.default_rng(seed).integers(0, 3, len(Y))
    repeated = jlr.fit(X.repeat(counts, 0), Y.repeat(counts), l2=2.0, class_weight="balanced")
    assert_allclose(
        flat(jlr.fit(X, Y, l2=2.0, class_weight="balanced", sample_weight=counts)), flat(repeated), atol=1e-7
    )


@seeded
@given(scale=st.floats(-6, 6), shift=st.floats(-1e4, 1e4))
def test_units_do_not_matter(scale, shift):
    assert_allclose(jlr.fit((X + shift) * 10**scale, Y).coef * 10**scale, jlr.fit(X, Y).coef, rtol=1e-6)


def test_proportions_with_class_weights_equal_their_rows():
    grouped = jlr.fit([[0.0], [1.0]], [0.25, 0.75], sample_weight=[40, 40], class_weight={1: 2.0})
    assert_allclose(flat(grouped), [LN9, np.log(2 / 3)], rtol=1e-7)


def test_a_class_of_no_weight_is_absent():
    model = jlr.fit(X, np.r_[2, Y[1:]], sample_weight=np.arange(300) > 0)
    assert model.classes.tolist() == [0, 1]
    assert_allclose(flat(model), flat(jlr.fit(X[1:], Y[1:])), atol=1e-7)


def test_offsets_and_no_intercept():
    x, y = two_by_two()
    assert_allclose(flat(jlr.fit(x, y, offset=30 + x[:, 0] / 2)), [LN9 - 0.5, -30 - np.log(3)], rtol=1e-7)
    assert_allclose(flat(jlr.fit(x, y, fit_intercept=False)), [np.log(3), 0], rtol=1e-7)


def test_warm_and_wild_starts():
    best = jlr.fit(X, Y)
    assert jlr.fit(X, Y, init=best, tol=1e-12).steps == 0
    assert_allclose(flat(jlr.fit(X, Y, init=jlr.Params(np.full(4, 1e3), 0.0))), flat(best), atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_narrow_dtypes_and_jax_arrays(dtype):
    narrow = jnp.asarray((8 * X).astype(dtype))
    assert true_gap(jlr.fit(narrow, jnp.asarray(Y), solver="lbfgs"), narrow, Y) < 1e-7


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float64, torch.bfloat16):
        tensor = torch.tensor(X, dtype=dtype, requires_grad=True)
        assert true_gap(jlr.fit(tensor, torch.tensor(Y)), tensor.detach().double().numpy(), Y) < 1e-7


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_elastic_net_meets_the_conditions_with_exact_zeros(classes, solver):
    X, y = logistic(classes=classes)
    l1 = np.array([3.0, 60.0, 0.0, 15.0])
    model = jlr.fit(X, y, l2=0.5, l1=l1, solver=solver, tol=1e-16)
    assert 0 < np.count_nonzero(model.coef) < model.coef.size
    assert optimality_violation(model, X, y, 0.5, l1) < 1e-5


@pytest.mark.parametrize("classes", [2, 3])
def test_the_gaussian_classifier_is_lda(classes):
    X, y = logistic(classes=classes)
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y)
    assert_allclose(jlr.fit_gaussian(X, y).predict_proba(X), peer.predict_proba(X), atol=1e-10)


def test_the_gaussian_classifier_names_collinear_columns():
    with pytest.warns(jlr.FitWarning, match="'x0', 'x3'"):
        model = jlr.fit_gaussian(X[:, [0, 1, 2, 0]], Y)
    assert_allclose(model.coef[0] + model.coef[3], jlr.fit_gaussian(X[:, :3], Y).coef[0])


def with_cell(value):
    bad = X.astype(object if isinstance(value, str) else float)
    bad[17, 2] = value
    return bad


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"X": with_cell(np.nan)}, "NaN.*row 17, column 2"),
        ({"X": with_cell(np.inf)}, "inf at row 17, column 2"),
        ({"X": with_cell("seven")}, "'seven' at row 17, column 2"),
        ({"X": X[:, 0]}, "two dimensions"),
        ({"X": X[:0], "y": Y[:0]}, "empty"),
        ({"X": X + 0j}, "real numbers"),
        ({"y": Y[1:]}, "300 rows.*299"),
        ({"y": 0 * Y}, "one class"),
        ({"y": X[:, 0]}, "continuous"),
        ({"y": ["a", "b", np.nan] * 100}, "missing label.*row 2"),
        ({"y": ["a", 1] * 150}, "mixed"),
        ({"sample_weight": 1.0 - 2 * (np.arange(300) == 5)}, "sample_weight must not be negative.*row 5"),
        ({"class_weight": {3: 1.0}}, "class_weight names 3"),
        ({"l2": -1}, "l2"),
        ({"l1": [1, 2]}, "l1.*4 features"),
        ({"l2": 1, "prior_std": 1}, "only one"),
        ({"solver": "sag"}, "unknown solver 'sag'"),
        ({"batch_size": 10}, "first-order"),
        ({"tol": -1}, "tol"),
        ({"init": jlr.Params(np.zeros(3), 0.0)}, "init"),
        ({"X": np.zeros((2, 100_000)), "y": [0, 1], "solver": "newton"}, "100,001 x 100,001.*'lbfgs'"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        jlr.fit(**{"X": X, "y": Y} | change)


def test_bad_rows_at_prediction():
    model = jlr.fit(X, Y)
    with pytest.raises(ValueError, match="row 17, column 2"):
        model.predict(with_cell(np.nan))
    with pytest.raises(ValueError, match="3 columns"):
        model.predict(X[:, :3])


def test_new_numbers_compile_nothing_and_the_caller_is_left_alone():
    copy = X.copy()
    with compilations() as first:
        jax.jit(lambda x: x + 1)(0)
    jlr.fit(X[:, :2], Y, l2=1.0, solver="lbfgs", history=7)
    jlr.fit(X, Y, l2=1.0)
    with compilations() as later:
        jlr.fit(X[:, :2], Y, l2=3.0, solver="lbfgs", history=7, tol=1e-7)
        jlr.fit(X[:290], Y[:290], l2=5.0, tol=1e-9, max_steps=50)
    assert first
    assert not later
    assert_array_equal(X, copy)
    assert not jax.config.jax_enable_x64


def test_a_single_fit_in_compiled_blocks():
    X, y = logistic(9_001, 11)
    with jax.default_device(jax.devices()[0]):
        model = jlr.fit(X, y, l1=150.0)
    assert 0 < np.count_nonzero(model.coef) < 11
    assert optimality_violation(model, X, y, l1=150.0) < 1e-3


@pytest.mark.parametrize("keywords", [{"firth": "no"}, {"fit_intercept": "False"}, {"history": None}, {"seed": None}])
def test_a_keyword_of_the_wrong_kind_is_named(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        jlr.fit(X, Y, **keywords)


def test_mistakes_of_habit_are_answered():
    with pytest.raises(ValueError, match="features come first"):
        jlr.fit(Y, X)
    with pytest.raises(ValueError, match="use solve"):
        jax.jit(jlr.fit)(X, Y)
    with pytest.raises(ValueError, match="fitted with an offset"):
        jlr.fit(X, Y, offset=X[:, 0]).predict(X)


def test_limits_and_bad_values():
    with pytest.raises(ValueError, match="2,000,000,000 columns"):
        jlr.fit(scipy.sparse.csr_array(([1.0, 1.0], ([0, 1], [0, 1_999_999_999]))), [0, 1])
    with pytest.raises(ValueError, match="1,000 fits to 10,000,000 columns"):
        jlr.bootstrap(scipy.sparse.csr_array(([1.0, 1.0], ([0, 1], [0, 9_999_999]))), [0, 1], l2=1.0)
    with pytest.raises(ValueError, match="120,000 settings"):
        jlr.sweep(X, Y, [{"l2": range(300), "l1": range(200)}] * 2)
    assert jlr.solve(*two_by_two(), prior_std=0).status == jlr.Status.INVALID_INPUT
    with pytest.warns(jlr.FitWarning, match="trials="):
        jlr.sweep([[0], [0], [1], [1]] * 2, [0, 1] * 4, {"l2": [1.0]}, cv=2, sample_weight=[300, 100, 100, 300] * 2)
