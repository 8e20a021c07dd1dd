"""Five first-order methods, each tuned over rates and seeds, beside Newton's method and L-BFGS.

    pip install ".[plot,sklearn]"
    python examples/optimiser_study.py

The rows are 1,797 handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0), which come with scikit-learn.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxlogreg as jlr
from jaxlogreg import plots

BATCH_SIZE = 32
OBJECTIVE = {"l2": 0.001, "reduction": "mean"}
FACTORS = np.array([0.1, 0.3, 1, 3, 10])  # by which each method's first guess at a rate is multiplied


def svrg(learning_rate: float, period: int) -> optax.GradientTransformationExtraArgs:
    """SVRG (Johnson and Zhang 2013). A full gradient every `period` steps corrects the minibatches' gradients."""

    def update(gradient, state, params, *, grad_fn, full_grad_fn):
        count, *anchored = state
        anchor, full = jax.lax.cond(count % period == 0, lambda: [params, full_grad_fn(params)], lambda: anchored)
        corrected = jax.tree.map(lambda now, then, mean: now - then + mean, gradient, grad_fn(anchor), full)
        return optax.tree.scale(-learning_rate, corrected), (count + 1, anchor, full)

    return optax.GradientTransformationExtraArgs(lambda params: (jnp.int32(0), params, params), update)


def methods(n_rows: int) -> dict[str, tuple]:
    """Return each method's optimiser, a guess at its rate, and the passes that it makes in an epoch."""
    return {
        "SGD": (optax.sgd, 0.3, 1),
        "SGD with momentum": (functools.partial(optax.sgd, momentum=0.9), 0.03, 1),
        "Adam": (optax.adam, 0.003, 1),
        "hand-written SGD": (jlr.GradientDescent, 0.3, 1),
        "SVRG": (functools.partial(svrg, period=n_rows // BATCH_SIZE), 3.0, 3),
    }


def tune(X: np.ndarray, y: np.ndarray, passes: int, seeds: int) -> dict[str, jlr.SweepResult]:
    """Return a sweep of each method. Every run makes about the same number of passes over the rows."""
    sweeps, run = {}, {"batch_size": BATCH_SIZE, "history": "epoch", "refit": False, **OBJECTIVE}
    for name, (optimiser, rate, passes_in_an_epoch) in methods(len(y)).items():
        grid = {"learning_rate": rate * FACTORS, "seed": range(seeds)}
        sweeps[name] = jlr.sweep(X, y, grid, solver=optimiser, epochs=passes // passes_in_an_epoch, **run)
    return sweeps


def study(X: np.ndarray, y: np.ndarray, figure: Path, passes: int = 60, seeds: int = 5) -> dict:
    """Draw each method's distance from the optimum, and return the sweeps and the exact fits."""
    solvers = {"Newton": "newton", "L-BFGS": "lbfgs"}
    exact = {name: jlr.fit(X, y, solver=solver, history=True, **OBJECTIVE) for name, solver in solvers.items()}
    found = tune(X, y, passes, seeds) | exact
    figure.parent.mkdir(parents=True, exist_ok=True)
    plots.loss_curves(found, optimum=exact["Newton"].objective, x="passes").figure.savefig(figure, dpi=150)
    return found


if __name__ == "__main__":
    pixels, digits = load_digits(return_X_y=True)
    study((pixels - pixels.mean(0)) / 16, digits, Path("results/optimiser_study.png"))
