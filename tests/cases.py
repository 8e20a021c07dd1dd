"""Problems whose answers are known, and a plain NumPy account of the optimum. Few shapes, since each compiles."""

from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from jaxlogreg.cli.main import app

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"  # a small file of each format version
PIXELS, DIGITS = load_digits(return_X_y=True)
LN9 = np.log(9)
HALVES = [(np.arange(300)[::2], np.arange(300)[1::2]), (np.arange(300)[1::2], np.arange(300)[::2])]  # two folds


def two_by_two(first=(10, 40), second=(30, 40)):
    """One 0/1 feature, with (positives, rows) at each value. The slope is the log odds ratio: ln 9 by default."""
    x = np.repeat([0.0, 1.0], [first[1], second[1]])
    return x[:, None], np.r_[np.arange(first[1]) < first[0], np.arange(second[1]) < second[0]].astype(int)


def logistic(n=300, d=4, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, (X @ rng.normal(size=(d, classes)) * 1.5 / np.sqrt(d) + rng.gumbel(size=(n, classes))).argmax(1)


def flat(params):
    return np.concatenate([params.coef, np.asarray(params.intercept)[..., None]], axis=-1)


def true_gap(model, X, y, l2=0.0, weight=1.0, offset=0.0):
    """gᵀH⁻¹g / 2 in float64, for two classes."""
    X = np.asarray(X, float)
    z, design = X @ model.coef + model.intercept + offset, np.c_[X - np.median(X, 0), np.ones(len(X))]
    ridge = np.r_[np.full(X.shape[1], l2), 0]
    gradient = design.T @ (weight * (expit(z) - y)) + ridge * flat(model)
    root = np.r_[np.sqrt(weight * expit(z) * expit(-z))[:, None] * design, np.diag(np.sqrt(ridge))]
    return np.sum(np.linalg.solve(np.linalg.qr(root, mode="r").T, gradient) ** 2) / 2


def optimum(X, y, l2, weight=1.0, offset=0.0, intercept=True, bounds=None):
    """Return SciPy's (coef, intercept) for three or more classes."""
    design, wanted = np.c_[X, np.full(len(X), 1.0 * intercept)], np.eye(y.max() + 1)[y]
    ridge, weight = np.r_[np.full(X.shape[1], l2), 0], np.reshape(weight, (-1, 1))

    def objective(theta):
        theta = theta.reshape(-1, len(ridge))
        z = design @ theta.T + offset
        value = -(weight * wanted * log_softmax(z, 1)).sum() + (ridge * theta**2).sum() / 2
        return value, ((weight * (softmax(z, 1) - wanted)).T @ design + ridge * theta).ravel()

    limits = bounds and [*zip(*bounds, strict=True), (None, None)] * wanted.shape[1]
    start, options = np.zeros(wanted.shape[1] * len(ridge)), {"ftol": 0, "gtol": 1e-10}
    theta = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=limits, options=options).x
    theta = theta.reshape(-1, len(ridge))
    return theta[:, :-1], theta[:, -1] - theta[:, -1].mean()


def optimality_violation(model, X, y, l2=0.0, l1=0.0):
    """The largest breach of the conditions for a minimum, which demand exact zeros."""
    z = X @ model.coef.T + model.intercept
    residual = expit(z) - y if z.ndim == 1 else softmax(z, axis=1) - np.eye(z.shape[1])[y]
    slope = (X.T @ residual).T + l2 * model.coef
    breach = np.where(model.coef == 0, abs(slope) - l1, abs(slope + l1 * np.sign(model.coef)))
    return max(breach.max(), abs(residual.sum(0)).max())


@contextmanager
def compilations():
    """Yields a list that gains an entry for each program that is compiled, or fetched from the cache on disk."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def trial():
    """A frame of two numbers, a numeric code, a word and an outcome."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"dose": rng.gamma(3, size=400), "age": rng.uniform(20, 80, 400), "ward": rng.integers(1, 4, 400)}
    )
    frame["site"] = rng.choice(["west", "east", "north"], 400)
    z = np.log(frame.dose) + (frame.age - 50) / 30 - frame.ward / 2 + (frame.site == "west")
    return frame.assign(y=(z + rng.logistic(size=400) > 0).astype(int))


def command(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def activations(n_rows, n_columns):
    """Return four classes of embeddings with a common offset and a few massive dimensions, as a transformer's have."""
    rng = np.random.default_rng(4)
    X = rng.normal(size=(n_rows, n_columns))
    y = (X @ rng.normal(size=(n_columns, 4))).argmax(1)
    X += 3 * rng.normal(size=n_columns)
    X[:, 0], X[:, 1], X[::30, 2] = rng.normal(2000, 50, n_rows), rng.normal(-800, 300, n_rows), 12_000
    return X, y
