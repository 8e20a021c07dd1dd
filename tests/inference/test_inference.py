import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

import jaxlogreg as jlr
from jaxlogreg import plots
from jaxlogreg.inference import covariance
from tests.cases import flat, logistic, two_by_two

X, Y = logistic()
DESIGN = sm.add_constant(X)


def test_the_table_and_summary_equal_statsmodels():
    offset = X[:, 0] ** 2 / 4
    model, peer = (
        jlr.fit(X, Y, offset=offset, covariance="laplace"),
        sm.GLM(Y, DESIGN, sm.families.Binomial(), offset=offset).fit(tol=1e-13),
    )
    table = model.table(0.9)
    assert table["term"][0] == "(intercept)"
    for name, expected in {
        "stderr": peer.bse,
        "z": peer.tvalues,
        "p": peer.pvalues,
        "low": peer.conf_int(0.1)[:, 0],
    }.items():
        assert_allclose(table[name], expected, rtol=1e-5)
    assert (
        f"Deviance {peer.deviance:.2f}   Null deviance {peer.null_deviance:.2f}   AIC {peer.aic:.2f}" in model.summary()
    )


def test_multinomial_contrasts_equal_statsmodels():
    X, y = logistic(classes=3)
    contrast = np.kron([[-1, 1, 0], [-1, 0, 1]], np.roll(np.eye(5), 1, axis=0))
    for kind, peer_kind in (("laplace", "nonrobust"), ("sandwich", "HC0")):
        peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, cov_type=peer_kind)
        assert_allclose(
            contrast @ jlr.fit(X, y, covariance=kind).posterior.covariance @ contrast.T, peer.cov_params(), atol=1e-8
        )


def test_cluster_robust_errors_across_chunks(monkeypatch):
    monkeypatch.setattr(covariance, "_CELLS_IN_CHUNK", 5 * 64)
    groups = np.arange(300) % 23
    peer = sm.Logit(Y, DESIGN).fit(disp=0, cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False})
    model = jlr.fit(X, Y, covariance="sandwich", clusters=[f"site {group}" for group in groups])
    assert_allclose(model.table()["stderr"], peer.bse * np.sqrt(23 / 22), rtol=1e-6)


def test_95_percent_intervals_cover_95_percent():
    rng, truth, covered = np.random.default_rng(0), np.array([-0.5, 1.0, -0.7, 0.0, 0.3]), []
    for _ in range(400):
        table = jlr.fit(X, rng.random(300) < expit(DESIGN @ truth), covariance="laplace").table()
        covered.append((table["low"] < truth) & (truth < table["high"]))
    assert 0.935 < np.mean(covered) < 0.965


@pytest.mark.parametrize("classes", [2, 3])
def test_evidence_and_predictions_against_sampling(classes):
    X, y = logistic(classes=classes)
    model = jlr.fit(X, y, l2=2.0, covariance="laplace")
    draws, sets = flat(model.posterior.sample(20_000, seed=1)), classes - 1
    draws = np.concatenate([draws[:10_000], 2 * flat(model) - draws[:10_000]])  # mirrored, for less noise
    z = np.einsum("s...d,nd->sn...", draws, np.c_[X, np.ones(300)])
    z = np.stack([0 * z, z], -1) if classes == 2 else z
    assert_allclose(model.predict_proba(X, posterior=True), softmax(z, axis=-1).mean(0), atol=2e-3)

    # Importance sampling, in the directions that the posterior spans.
    values, vectors = (part[..., -5 * sets :] for part in np.linalg.eigh(model.posterior.covariance))
    whitened = (draws - flat(model)).reshape(len(draws), -1) @ vectors / np.sqrt(values)
    log_proposal = -(whitened**2).sum(1) / 2 - np.log(2 * np.pi * values).sum() / 2
    log_prior = -(draws[..., :4] ** 2).reshape(len(draws), -1).sum(1) + 2 * sets * np.log(1 / np.pi)
    log_likelihood = (z[:, np.arange(300), y] - logsumexp(z, axis=-1)).sum(1)
    assert_allclose(
        model.posterior.log_evidence,
        logsumexp(log_likelihood + log_prior - log_proposal) - np.log(len(draws)),
        atol=0.15,
    )


def test_firth_adds_a_half_to_each_cell():
    model = jlr.fit(*two_by_two((3, 12), (8, 8)), firth=True)
    assert_allclose(flat(model), [np.log(8.5 / 0.5 * 9.5 / 3.5), np.log(3.5 / 9.5)], rtol=1e-7)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"y": X[:, 0] > 0}, "separated"),
        ({"max_steps": 1}, "did not converge"),
    ],
)
def test_errors_that_would_mislead_are_withheld(change, reason):
    with pytest.warns(jlr.FitWarning):
        model = jlr.fit(**{"X": X, "y": Y, "covariance": "laplace"} | change)
    with pytest.raises(ValueError, match=reason):
        model.table()
    assert "No standard errors" in model.summary()


def test_covariances_that_are_refused_at_once():
    with pytest.raises(ValueError, match="l1"):
        jlr.fit(X, Y, l1=1.0, covariance="laplace")
    with pytest.raises(ValueError, match="limit"):
        jlr.fit(np.zeros((2, 9000)), [0, 1], l2=1.0, covariance="laplace")


def test_names_stay_text_in_print_and_in_plots():
    frame = pd.DataFrame(X[:, :2], columns=["<b>$\\oops$", "_\x1b[2J"])
    model = jlr.fit(frame, Y, covariance="laplace", history=True)
    assert "\x1b" not in repr(model)
    assert "&lt;b&gt;" in model._repr_html_()
    bars = plots.coefficients(model)
    assert_allclose(
        bars.containers[0].lines[2][0].get_segments()[0][:, 0], [model.table()[end][1] for end in ("low", "high")]
    )
    boundary = plots.decision_boundary(model, frame, Y)
    assert_allclose(model.decision_function(boundary.collections[1].get_paths()[0].vertices), 0, atol=1e-9)
    curves = plots.loss_curves({"_$\\oops$": model})
    assert_allclose(curves.lines[0].get_ydata(), model.history)
    calibration = plots.calibration(model, frame, Y, bins=3)
    assert_allclose(calibration.containers[0].lines[0].get_ydata().astype(float).mean(), Y.mean())
    for ax in (bars, boundary, curves):
        ax.figure.canvas.draw()
    plt.close("all")


def test_a_row_that_is_fitted_very_badly_adds_no_curvature():
    x, y = two_by_two()
    x, y, weight = np.r_[x, [[1e6]]], np.r_[y, 0], np.r_[np.full(80, 1e5), 1]
    model = jlr.fit(x, y, sample_weight=weight, covariance="laplace")
    design, z = np.c_[x, np.ones(81)], model.decision_function(x)
    hessian = (design.T * weight * expit(z) * expit(-z)) @ design
    assert_allclose(model.posterior.covariance, np.linalg.inv(hessian), rtol=1e-6)


def test_a_first_order_fit_has_standard_errors_too():
    model, exact = (jlr.fit(X, Y, solver=solver, covariance="laplace") for solver in (jlr.GradientDescent(), "auto"))
    assert_allclose(model.table()["stderr"], exact.table()["stderr"], rtol=1e-3)


WEIGHT, TRIALS = np.random.default_rng(0).uniform(50, 900, 300), 2 + np.arange(300) % 5
SUCCESSES = np.random.default_rng(1).binomial(TRIALS, 0.2 + Y / 2)


@pytest.mark.parametrize("fit", [jlr.fit, jlr.fit_stream])
@pytest.mark.parametrize(
    ("y", "keywords", "weight", "copies"),
    [
        (Y, {"sample_weight": WEIGHT}, WEIGHT, 1),
        (Y, {"class_weight": {1: 9}}, 1 + 8 * Y, 1),
        (Y, {"class_weight": {1: 9}, "sample_weight": WEIGHT}, (1 + 8 * Y) * WEIGHT, 1),
        (Y, {"class_weight": {1: 9}, "sample_weight": TRIALS}, 1 + 8 * Y, TRIALS),
        (SUCCESSES / TRIALS, {"sample_weight": TRIALS}, TRIALS, 1),
        (SUCCESSES, {"trials": TRIALS}, TRIALS, 1),
        (Y * TRIALS, {"trials": TRIALS}, TRIALS, 1),
    ],
)
def test_the_sandwich_squares_every_weight_that_counts_no_copies(fit, y, keywords, weight, copies):
    design, labels, weight = (part.repeat(copies, 0) for part in (DESIGN, y / keywords.get("trials", 1), weight))
    peer = sm.GLM(labels, design, sm.families.Binomial(), var_weights=weight).fit(cov_type="HC0", tol=1e-12)
    assert_allclose(fit(X, y, covariance="sandwich", **keywords).table()["stderr"], peer.bse, rtol=1e-4)


@pytest.mark.parametrize(
    "keywords",
    [{"class_weight": "balanced"}, {"sample_weight": np.resize([0.5, 1.5], 300)}, {"clusters": np.arange(300)}],
)
def test_laplace_refuses_what_is_no_likelihood_and_auto_takes_the_sandwich(keywords):
    with pytest.raises(ValueError, match="use covariance='sandwich'"):
        jlr.fit(X, Y, covariance="laplace", **keywords)
    assert jlr.fit(X, Y, covariance="auto", **keywords).posterior.kind != "laplace"


def test_the_sandwich_refuses_copies_of_counts():
    with pytest.raises(ValueError, match="repeat the rows"):
        jlr.fit(X, SUCCESSES, trials=TRIALS, sample_weight=TRIALS, covariance="sandwich")


def test_aic_does_not_count_a_redundant_column():
    with pytest.warns(jlr.FitWarning, match="collinear"):
        model = jlr.fit(np.c_[X[:, :3], X[:, 0] - X[:, 1]], Y)
    assert f"AIC {sm.Logit(Y, DESIGN[:, :4]).fit(disp=0).aic:.2f}" in model.summary()
