"""What can be read off each layer of a network? Linear probes of four concepts, with shuffled labels as a control.

    pip install ".[plot,sklearn]"
    python examples/probe_layers.py

The network is a small perceptron that is trained to name 1,797 handwritten digits, by E. Alpaydin and C. Kaynak
(CC BY 4.0), which come with scikit-learn. For your own study, replace `hidden_states` and `concepts`.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import jaxlogreg as jlr
from jaxlogreg import plots


def hidden_states(
    pixels: np.ndarray, digits: np.ndarray, train: np.ndarray, widths: list[int]
) -> dict[str, np.ndarray]:
    """Train a network on the `train` rows, and return every row's input and its state after each hidden layer."""
    network = MLPClassifier(widths, early_stopping=True, random_state=0).fit(pixels[train], digits[train])
    states = {"pixels": (state := pixels)}
    for depth, (kernel, bias) in enumerate(zip(network.coefs_[:-1], network.intercepts_, strict=False), 1):
        states[f"hidden {depth}"] = state = np.maximum(state @ kernel + bias, 0)
    return states


def concepts(pixels: np.ndarray, digits: np.ndarray) -> dict[str, np.ndarray]:
    """The network needs the first two, and may forget the others. A probe of the control can only memorise."""
    images = pixels.reshape(-1, 8, 8)
    ink, lean = images.sum((1, 2)), images[:, :4].sum((1, 2)) - images[:, 4:].sum((1, 2))
    is_even = digits % 2 == 0
    return {
        "which digit": digits,
        "even": is_even,
        "much ink": ink > np.median(ink),
        "top-heavy": lean > np.median(lean),
        "control: even, shuffled": np.random.default_rng(0).permutation(is_even),
    }


def probe(pixels: np.ndarray, digits: np.ndarray, widths: list[int], figure: Path) -> dict[str, np.ndarray]:
    """Choose each probe's strength by cross-validation, and return its scores on a quarter of the rows."""
    test = np.random.default_rng(0).permutation(len(digits)) % 4 == 0
    given = hidden_states(pixels, digits, ~test, widths), concepts(pixels, digits)
    train_rows, test_rows = ([{name: each[name][rows] for name in each} for each in given] for rows in (~test, test))

    found = jlr.sweep_many(*train_rows, {"l2": np.logspace(-2, 5, 8)}, cv=3, standardize=True)
    scores = found.evaluate(*test_rows)
    print(found)
    figure.parent.mkdir(parents=True, exist_ok=True)
    plots.layer_curves(found, score="accuracy", scores=scores).figure.savefig(figure, dpi=150)
    return scores


if __name__ == "__main__":
    X, y = load_digits(return_X_y=True)
    probe(X.astype(np.float32) / 16, y, [256, 128, 128, 64, 32], Path("results/probe_layers.png"))
