"""Data for experiments that bring no file."""

from typing import Any

import numpy as np
import pyarrow as pa

from jaxlogreg.interface.text import unknown

GENERATORS = ("logistic", "separable", "gaussian")
BUNDLED = ("breast_cancer", "iris", "wine", "digits")
MOST_CELLS = 10**9


def generate(
    generator: str, rows: int = 1000, columns: int = 10, classes: int = 2, correlation: float = 0.0, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian columns, of which neighbours correlate.

    "logistic" draws the labels from a logistic model, and "separable" takes that model's likeliest.
    "gaussian" draws the labels first, and moves each class to a mean of its own.
    """
    if generator not in GENERATORS:
        raise ValueError(unknown("generator", generator, GENERATORS))
    if (
        min(rows - 1, columns, classes - 1) < 1
        or rows * max(columns, classes) > MOST_CELLS
        or seed < 0
        or abs(correlation) >= 1
    ):
        raise ValueError(
            "a generator needs 2 rows, 1 column and 2 classes or more, "
            f"at most {MOST_CELLS:,} cells, seed >= 0 and |correlation| < 1"
        )
    random = np.random.default_rng(seed)
    X, directions = random.standard_normal((rows, columns)), random.standard_normal((classes, columns))
    for column in range(1, columns if correlation else 0):
        X[:, column] = correlation * X[:, column - 1] + np.sqrt(1 - correlation**2) * X[:, column]
    if generator == "gaussian":
        y = random.integers(classes, size=rows)
        return X + directions[y] * 1.5 / np.sqrt(columns), y
    z = X @ directions.T
    return X, (1.5 * z / z.std() + (generator == "logistic") * random.gumbel(size=z.shape)).argmax(1)


def bundled(dataset: str, standardise: bool = False) -> tuple[Any, np.ndarray]:
    """One of the data sets that come with scikit-learn."""
    if dataset not in BUNDLED:
        raise ValueError(unknown("dataset", dataset, BUNDLED))
    import sklearn.datasets

    data = getattr(sklearn.datasets, f"load_{dataset}")()
    X = (data.data - data.data.mean(0)) / np.where(data.data.std(0), data.data.std(0), 1) if standardise else data.data
    return pa.table(dict(zip(map(str, data.feature_names), X.T, strict=True))), np.asarray(data.target_names)[
        data.target
    ]
