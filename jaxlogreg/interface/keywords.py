"""The type and the meaning of each keyword. `help` and docs/reference.md both show them, beside the true defaults."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import NamedTuple


class Keyword(NamedTuple):
    type: str
    meaning: str


_STRENGTH = "float, one for each feature, or a dict by name"
_BY_ROW = "array of shape (N,)"

BY_TOPIC = {
    "Choosing among the settings of a grid": {
        "cv": Keyword(
            'int, "loo", array of shape (N,), splitter or pairs of indices',
            "How to hold rows out: a number of stratified folds, approximate leave-one-out, each row's fold, a "
            "scikit-learn splitter, or the pairs that a splitter yields. Give `cv` or `validation`, and not both.",
        ),
        "select": Keyword(
            "str or function",
            'What chooses the best setting: any held-out score, "objective", "steps_to_goal", or "log_evidence". With '
            '`None` it is "log_loss", or "objective" for training runs that have no held-out rows.',
        ),
        "rule": Keyword(
            '"best" or "one_se"',
            'With "one_se", choose the strongest penalty whose score is within one standard error of the best score.',
        ),
        "refit": Keyword("bool", "Whether to return `best`, the model of the best setting on all the training rows."),
        "max_members": Keyword(
            "int",
            "The most fits to compute at once. With `None` it is as many as fit in about 1 GB of the host's memory, or "
            "in a quarter of an accelerator's free memory.",
        ),
    },
    "The penalty": {
        "l2": Keyword(_STRENGTH, "Adds (l2 / 2) ‖w‖² to the objective. The intercept is never penalised."),
        "l1": Keyword(_STRENGTH, "Adds l1 ‖w‖₁, which sets coefficients exactly to zero. It needs an exact solver."),
        "prior_std": Keyword(_STRENGTH, "The width of a Gaussian prior. It stands for `l2 = 1 / prior_std**2`."),
        "penalty": Keyword("GroupLasso", "A penalty that sets whole groups of coefficients to zero, in place of `l1`."),
        "bounds": Keyword(
            "(low, high)", "Limits on `coef`. Each side is a number, one number for each feature, or `None`."
        ),
        "alpha": Keyword(
            _STRENGTH,
            "The penalty as glmnet states it. It stands for `l1 = alpha * l1_ratio` and `l2 = alpha * (1 - l1_ratio)`.",
        ),
        "l1_ratio": Keyword("float from 0 to 1", "The share of `alpha` that goes to `l1`."),
        "penalty_factor": Keyword("one float for each feature", "Multiplies each feature's `l1` and `l2`."),
        "standardize": Keyword(
            "bool",
            "Whether to penalise each coefficient as if its column had unit variance. X is not rescaled, and `coef` "
            "stays in the units of X.",
        ),
    },
    "The loss": {
        "reduction": Keyword(
            '"sum" or "mean"',
            'With "mean", the loss of the rows is divided by their total weight, and the penalty is not. '
            "Learning rates from papers are for the mean.",
        ),
        "loss": Keyword(
            '"cross_entropy", "squared" or function',
            "The loss of each row. A function takes `(logits, y)`, as optax's losses do. Any loss but the "
            "cross-entropy needs a first-order solver.",
        ),
        "label_smoothing": Keyword(
            "float in [0, 1)", "The share of each label that is spread evenly over the classes."
        ),
        "sample_weight": Keyword(
            _BY_ROW,
            "Each row's weight. Whole numbers count copies of a row. If any is not whole they are sampling weights, "
            "which give the same fit and other standard errors.",
        ),
        "class_weight": Keyword('dict by label, or "balanced"', "Multiplies the weight of each class's rows."),
        "offset": Keyword("array of shape (N,), or (N, K) for K > 2 classes", "Is added to each row's logits."),
        "fit_intercept": Keyword("bool", "Whether the model has an intercept."),
        "firth": Keyword(
            "bool", "Whether to find Firth's estimate, which is finite even if the classes are separated."
        ),
    },
    "The solver": {
        "solver": Keyword(
            '"auto", "newton", "lbfgs", optax optimiser, GradientDescent or function',
            "A name chooses an exact solver, which goes to the optimum. An optimiser is a first-order solver, "
            "and makes the fit a training run. A function makes the optimiser: "
            "it is given a grid's arguments, and also `batch_size` and `max_steps` if it names them.",
        ),
        "tol": Keyword(
            "float",
            "Stop when the objective is estimated to be within this share of its least value. With `None`, an exact "
            "solver goes to 1e-10 or further, and a run with `batch_size`, `epochs`, `record_objective=False` "
            "or a loss of your own has `tol=0`, which takes every step.",
        ),
        "max_steps": Keyword(
            "int",
            "The most steps to take. With `None` it is 1,000, or 5,000 for an exact fit under `l1`, `penalty` or "
            "`bounds` outside `solve`.",
        ),
        "init": Keyword(
            "Params or Model",
            "The parameters to start from. A `Model` is matched to a data frame by the names of its features.",
        ),
        "precision": Keyword(
            "str, jax.lax.Precision or jax.lax.DotAlgorithmPreset",
            "The precision of every product with X. With `None`, minibatch steps follow "
            "`jax.default_matmul_precision`, and objectives, scores and the verdicts of exact fits keep every digit.",
        ),
    },
    "Training runs": {
        "batch_size": Keyword("int", "The rows in each step. With `None`, every step uses all the rows."),
        "epochs": Keyword("int", "How long to train, in place of `max_steps`. An epoch is `N // batch_size` steps."),
        "seed": Keyword("int or JAX key", "Decides the minibatches, the folds of `cv=k`, and any resamples."),
        "average": Keyword(
            "float in (0, 1]",
            "Score and return a mean of the iterates, in which one that is t steps old has the weight `average**t`.",
        ),
        "lazy": Keyword(
            "bool",
            "Whether a step updates only the columns that its batch has. It is for a sparse X with no penalty.",
        ),
        "patience": Keyword(
            "int",
            "Stop after this many epochs in which the held-out log loss has no new least value, and return the "
            "parameters that had the least.",
        ),
    },
    "Curves, scores and stopping": {
        "history": Keyword(
            'bool, int, "epoch" or list of steps',
            "When to record an entry in the curves: at every step, at every k-th step, after each epoch, or at the "
            'listed steps. `callback`, `goal` and `record` imply "epoch", and so does `validation` except in a sweep.',
        ),
        "validation": Keyword(
            "(X, y), (X, y, sample_weight) or (X, y, sample_weight, offset)",
            "Held-out rows. They are scored at each entry of the history, and a sweep chooses its best setting "
            "on them.",
        ),
        "scores": Keyword(
            "names or functions",
            'Further held-out scores, such as "f1" or "top_5_accuracy". A function takes `(logits, y, weight)`, and '
            "returns a number for which higher is better.",
        ),
        "score_class_weights": Keyword("bool", "Whether held-out scores are weighted by `class_weight` too."),
        "record": Keyword(
            "dict of functions",
            "Named functions of `Params`, which are compiled and evaluated at each entry. Their values are in "
            "`records`.",
        ),
        "record_objective": Keyword(
            "bool",
            "With `False`, a training run saves the pass over the training rows at each entry, and its "
            "`history` is NaN between the first step and the last.",
        ),
        "goal": Keyword(
            "dict",
            'Stop at the first entry whose held-out scores or "objective" are all this good, as in `{"log_loss": '
            "0.3}`.",
        ),
        "callback": Keyword(
            "function", "Is called with each `Entry` of the history, as the fit goes. Returning `True` stops that fit."
        ),
        "checkpoint": Keyword(
            "path",
            "Where to save progress, and to resume from. One fit keeps a file, and many fits keep a folder. In "
            "`fit` it needs a first-order solver.",
        ),
    },
    "The data": {
        "categorical": Keyword(
            "names of columns, or dict",
            "Further columns of a data frame to treat as categories. A dict gives each column's reference level.",
        ),
        "missing": Keyword(
            '"error", "drop" or "indicator"',
            "What to do with missing values: refuse them, leave out their rows, or fill them in and add a feature that "
            "marks them.",
        ),
        "trials": Keyword("int or array of shape (N,)", "Each row's number of trials. y then counts its successes."),
        "event": Keyword("label", "Which of two classes is modelled. With `None` it is the later in sorted order."),
        "formula": Keyword(
            "str", 'The terms of the model, as in "y ~ a * b". X is then a data frame, and y is `None`.'
        ),
        "clusters": Keyword(
            _BY_ROW,
            "Each row's cluster, such as its patient. Folds and resamples keep a cluster whole, and "
            '`covariance="sandwich"` is robust to clusters.',
        ),
    },
    "Standard errors and devices": {
        "covariance": Keyword(
            '"laplace", "sandwich" or "auto"',
            'How to estimate standard errors, for `model.table()` and `model.posterior`. "auto" is the first of the '
            "two that is valid, or neither if they would be expensive. In a sweep it applies to `best`.",
        ),
        "mesh": Keyword(
            "jax.sharding.Mesh",
            "The devices to use. One fit spreads its rows over them. Many fits are shared among them, unless X is too "
            "large for one device or the mesh spans several processes.",
        ),
    },
}


def described(signature: inspect.Signature) -> str:
    """Return the part of a docstring that explains the keywords in a signature."""
    return "\n".join(_lines(signature))


def _lines(signature: inspect.Signature) -> Iterator[str]:
    for topic, keywords in BY_TOPIC.items():
        if names := [name for name in keywords if name in signature.parameters]:
            yield f"\n{topic}:"
        for name in names:
            yield f"    {name}={signature.parameters[name].default!r}: {keywords[name].type}"
            yield from textwrap.wrap(keywords[name].meaning, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
