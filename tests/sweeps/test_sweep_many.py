"""`sweep_many` against the separate sweeps that it stands for."""

import tracemalloc

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold

import jaxlogreg as jlr
from examples.probe_layers import probe
from jaxlogreg import plots
from jaxlogreg.interface import progress_bar
from jaxlogreg.sweeps.probes import layer
from tests.cases import DIGITS, PIXELS, STORED
from tests.work import calls_of

pytestmark = pytest.mark.filterwarnings("ignore:The best setting is on the edge")
RANDOM = np.random.default_rng(0)
CAUSES = RANDOM.normal(size=(300, 4))
H = np.stack([5 + CAUSES + noise * RANDOM.normal(size=(300, 4)) for noise in (2, 0.1)])
NOISY = 2 * CAUSES + RANDOM.logistic(size=(300, 4))
TARGETS = {
    "common": NOISY[:, 0] > 0,
    "rare": np.where(NOISY[:, 1] > 3, "yes", "no"),
    "three": NOISY[:, :3].argmax(1),
    "three more": NOISY[:, 1:].argmax(1),
    "share": 1 / (1 + np.exp(-CAUSES[:, 2])),
}
GRID = {"l2": [0.1, 30.0]}
WEIGHT = RANDOM.integers(0, 4, 200)


def rows(part, names=TARGETS):
    return H[:, part], {name: TARGETS[name][part] for name in names}


TRAIN, HELD = rows(slice(200)), rows(slice(200, None))
ADAM = {"solver": optax.adam, "batch_size": 50, "epochs": 3, "grid": {"learning_rate": [0.003, 0.03], "seed": [0, 1]}}


@pytest.mark.parametrize(
    "keywords",
    [
        {"validation": HELD, "standardize": True, "scores": ["balanced_accuracy"]},
        {"cv": 3, "class_weight": "balanced", "score_class_weights": True, "sample_weight": WEIGHT},
        {"cv": 3, "standardize": True, "reduction": "mean", "grid": {"l2": [0.01, 0.1], "seed": [0, 1]}},
        {"cv": 2, "clusters": np.arange(200) // 5, "rule": "one_se", "fit_intercept": False},
        {"cv": StratifiedKFold(2), "grid": {"l1": [1.0, 5.0]}},
        {"cv": "loo", "grid": {"l2": "auto"}},
        {"select": "log_evidence"},
        {"cv": 2, **ADAM},
        {"validation": HELD, "patience": 1, "history": "epoch", **ADAM},
        {"cv": 2, "mesh": jax.make_mesh((2,), ("fits",), devices=jax.devices("cpu")[:2])},
    ],
    ids=lambda keywords: " ".join(keywords),
)
@pytest.mark.filterwarnings("ignore:No step did better", "ignore:.*DIVERGED")
def test_each_pair_is_the_sweep_that_it_would_be_alone(keywords):
    keywords = {"grid": GRID} | keywords
    found = jlr.sweep_many(*TRAIN, **keywords)
    for target, y in TRAIN[1].items():
        held = {"validation": (HELD[0][1], HELD[1][target])} if "validation" in keywords else {}
        alone, pair = jlr.sweep(TRAIN[0][1], y, **keywords | held), found[1, target]
        assert pair.best_setting == alone.best_setting and pair.classes.tolist() == alone.classes.tolist()
        assert (pair.status == alone.status).all()
        assert_allclose(pair.coef, alone.coef, atol=1e-4)
        assert_allclose(pair.objective, alone.objective, rtol=1e-8)
        assert_allclose(pair.best.coef, alone.best.coef, atol=1e-4)
        assert_allclose(list(pair.scores.values()), list(alone.scores.values()), atol=1e-4)


def test_targets_with_as_many_classes_are_fitted_together():
    with calls_of(layer, "fit_study") as fit_study:
        jlr.sweep_many(H[0], TARGETS, GRID, cv=3)
    assert [call.args[0].shared_data.splits.count for call in fit_study.call_args_list] == [6, 6, 3]


def test_each_target_drops_its_own_missing_labels():
    gaps = {"a": np.arange(300) % 7 == 0, "b": np.arange(300) < 30, "c": np.arange(300) < 30}
    Y = pd.DataFrame({name: np.where(gap, np.nan, NOISY[:, i] > 0) for i, (name, gap) in enumerate(gaps.items())})
    X = np.where(np.arange(300)[:, None] == 40, np.nan, H[1])
    found = jlr.sweep_many(X, Y, GRID, cv=3, missing="drop")
    for name in gaps:
        alone = jlr.sweep(X, Y[name], GRID, cv=3, missing="drop")
        assert_allclose(found[0, name].out_of_fold(X), alone.out_of_fold(X), atol=1e-5)
    expected = found[0, "c"].best.evaluate(X, Y["c"], missing="drop")["brier"]
    assert found.evaluate(X, Y[["c", "b", "a"]])["brier"][0, 2] == expected
    with pytest.raises(ValueError, match=r"target 'a'.*missing='drop'"):
        jlr.sweep_many(H, Y, GRID, cv=3)


def test_features_of_any_kind_keep_their_names_in_a_file(tmp_path):
    frame = pd.DataFrame({"x": H[1, :, 0], "side": np.where(H[1, :, 1] > 5, "l", "r")})
    X = {(0, "frame"): frame, 7: sparse.csr_array(H[1]), "narrow": H[0, :, :2]}
    Y = pl.DataFrame({name: TARGETS[name] for name in ("rare", "three")})
    found = jlr.sweep_many(X, Y, GRID, cv=3)
    found.save(tmp_path / "study")
    loaded = jlr.load(tmp_path / "study")
    assert loaded.features == list(X) and loaded[(0, "frame"), "rare"].feature_names == ["x", "side[r]"]
    assert pd.DataFrame(loaded.table()).equals(pd.DataFrame(found.table())) and repr(loaded) == repr(found)
    scores = loaded.evaluate(dict(reversed(X.items())), Y)
    assert scores["log_loss"][1, 1] == pytest.approx(log_loss(Y["three"], found[7, "three"].best.predict_proba(H[1])))
    assert np.isnan(scores["roc_auc"]).tolist() == [[False, True]] * 3
    with pytest.raises(KeyError, match="not among the features"):  # it could be a name, so it is no position
        found[1, 0]


def test_a_file_of_version_1_opens():
    """Of the 2 x 2 table with 10 and 30 positives in 40, and of a target with one class."""
    found = jlr.load(STORED / "study-1.safetensors")
    assert_allclose(found["arm", "outcome"].best.coef, np.log(9))
    assert found.table()["status"].tolist() == ["CONVERGED", "NOT_FITTED"]


def test_a_target_that_cannot_be_fitted_spoils_no_other():
    Y = {"never": np.zeros(300), "common": TARGETS["common"], "absent": np.full(300, np.nan)}
    with pytest.warns(jlr.FitWarning, match="'never'.*one class"), pytest.warns(jlr.FitWarning, match="'absent'"):
        found = jlr.sweep_many(H, Y, GRID, cv=3, missing="drop")
    assert np.isnan(found.evaluate(H, Y)["accuracy"]).tolist() == [[True, False, True]] * 2
    with pytest.raises(ValueError, match="one class"):
        found[0, "never"]


@pytest.mark.parametrize(
    ("X", "Y", "keywords", "message"),
    [
        ({"a": H[0], "b": np.where(H[1] > 8, np.inf, H[1])}, TARGETS, {}, "features 'b'.*finite"),
        ({"a": H[0], "b": H[1, :, 0]}, TARGETS, {}, "features 'b'.*two dimensions"),
        (H, TARGETS | {"short": [0, 1]}, {}, "target 'short' has 2"),
        (H, TARGETS | {"height": CAUSES[:, 0]}, {}, "target 'height'.*continuous"),
        (H, TARGETS, {"validation": (H[:1], TARGETS)}, "validation.*2 sets of features"),
        (H, TARGETS, {"validation": rows(slice(None), ["common"])}, "validation.*'rare'"),
        (H, TARGETS, {"validation": (H[..., :2], TARGETS)}, "validation's features 0.*2 columns"),
        (H, TARGETS, {"cv": 1}, "cv asks for 1 folds"),
        (H, {}, {}, "Y is empty"),
    ],
)
def test_bad_input_is_named_before_any_fit(X, Y, keywords, message):
    with calls_of(layer, "fit_study") as fit_study, pytest.raises(ValueError, match=message):
        jlr.sweep_many(X, Y, GRID, **keywords)
    assert not fit_study.called


def test_a_study_resumes_from_its_checkpoint_and_refuses_other_labels(tmp_path):
    run = {"cv": 2, "checkpoint": tmp_path / "study", "refit": False}
    first = jlr.sweep_many(H[:1], TARGETS, GRID, **run)
    again = jlr.sweep_many(H, TARGETS, GRID, **run)
    for target in TARGETS:
        assert_array_equal(again[0, target].table()["seconds"], first[0, target].table()["seconds"])
    with pytest.raises(ValueError, match="checkpoint"):
        jlr.sweep_many(H, TARGETS | {"rare": TARGETS["rare"][::-1]}, GRID, **run)


def test_a_score_that_only_some_targets_can_have_is_nan_for_the_others():
    given = rows(slice(None), ["common", "three"])
    found = jlr.sweep_many(*given, GRID, cv=2, scores=["average_precision", "top_2_accuracy"])
    for scores in (found.best_scores, found.evaluate(*given, ["average_precision", "top_2_accuracy"])):
        assert np.isnan(scores["average_precision"][0]).tolist() == [False, True]
        assert np.isnan(scores["top_2_accuracy"][0]).tolist() == [True, False]
    with pytest.raises(ValueError, match="only 2 classes"):
        jlr.sweep_many(*given, GRID, cv=2, scores="top_5_accuracy")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_target_with_no_test_labels_scores_nan():
    words = [np.nan] * 50 + list(TARGETS["rare"][50:])
    found = jlr.sweep_many(H, {"a": words, "b": words}, GRID, cv=2, missing="drop")
    assert np.isnan(found.evaluate(H, {"a": words, "b": [None] * 300})["brier"][0]).tolist() == [False, True]


def test_a_study_that_can_choose_nothing_says_so():
    with pytest.warns(jlr.FitWarning, match="pass cv or validation"):
        jlr.sweep_many(*TRAIN, GRID)


def test_a_callback_is_told_the_pair():
    heard = []
    jlr.sweep_many(*TRAIN, {"l2": [1.0]}, callback=lambda entry: heard.append(tuple(entry.setting.values())))
    assert set(heard) == {(features, target, 1.0) for features in range(2) for target in TARGETS}


def test_one_bar_rises_through_the_whole_study(monkeypatch):
    shown = []
    refresh = progress_bar.ProgressBar._refresh
    monkeypatch.setattr(
        progress_bar.ProgressBar, "_refresh", lambda bar: refresh(bar) if bar._report else shown.append(bar._done)
    )
    jlr.sweep_many(H, TARGETS, GRID, cv=2)
    assert shown == sorted(shown) and shown[-1] == pytest.approx(10)


def test_a_mapped_array_is_read_a_few_layers_at_a_time(tmp_path):
    layers = np.lib.format.open_memmap(tmp_path / "layers.npy", "w+", np.float32, (60, 4000, 64))
    layers[:] = 3 + RANDOM.standard_normal(layers.shape[1:], np.float32)
    tracemalloc.start()
    found = jlr.sweep_many(layers, layers[0, :, :2] > 3, {"l2": [100.0]}, refit=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.best_scores["accuracy"].min() > 0.9 and peak < layers.nbytes / 3


def test_the_figure_draws_test_scores_at_the_layers_numbers():
    found = jlr.sweep_many({12: TRAIN[0][1], 4: TRAIN[0][0]}, TRAIN[1], GRID, cv=2)
    scores = found.evaluate({4: HELD[0][0], 12: HELD[0][1]}, HELD[1])
    line = plots.layer_curves(found, score="accuracy", scores=scores).lines[2]
    assert_allclose(line.get_xydata(), np.c_[[4, 12], scores["accuracy"][::-1, 2]])


def test_fit_many_scores_each_target_on_its_own_held_out_labels():
    Y = np.where(RANDOM.random((300, 4)) < 0.2, np.nan, NOISY > 0)
    fits = jlr.fit_many(H[1, :200], Y[:200], l2=1.0, missing="drop", validation=(H[1, 200:], Y[200:]))
    known, model = 200 + np.flatnonzero(~np.isnan(Y[200:, 3])), fits.model(3)
    expected = roc_auc_score(Y[known, 3], model.decision_function(H[1, known]))
    assert fits.table()["roc_auc"][3] == fits.scores["roc_auc"][3] == pytest.approx(expected)
    assert model.statistics.rows == np.isfinite(Y[:200, 3]).sum()


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
def test_the_example_finds_its_concepts_and_not_its_control(tmp_path):
    accuracy = probe(PIXELS[:500] / 16, DIGITS[:500], [16], tmp_path / "figure.png")["accuracy"]
    assert accuracy[0, :4].min() > 0.85 and accuracy[:, 4].max() < 0.65
