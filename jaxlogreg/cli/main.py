"""The commands' arguments and help."""

import gc
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import typer
from typer import Argument, Option

import jaxlogreg
from jaxlogreg.interface.text import printable

_MOST_CACHED = 256 << 20  # bytes; beyond them JAX deletes the programs that have gone longest unused

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

File = Annotated[
    Path,
    Argument(
        metavar="FILE", help="CSV, TSV, Parquet (or a folder of it), NumPy (.npy, .npz) or LIBSVM (.libsvm, .svm)."
    ),
]
Target = Annotated[
    str | None, Option(metavar="COL", help="The column to predict. LIBSVM files and .npz files of X and y need none.")
]
Features = Annotated[
    list[str] | None, Option(metavar="A,B", help="The columns to predict from. By default, all the others.")
]
Categorical = Annotated[
    list[str] | None,
    Option(
        metavar="A,B=REF", help="Columns that are categories though they hold numbers; =REF sets a reference level."
    ),
]
Weight = Annotated[
    str | None, Option(metavar="COL", help="A column of row weights, which count as repeats of the row if whole.")
]
Offset = Annotated[str | None, Option(metavar="COL", help="A column that is added to the log odds.")]
Missing = Annotated[
    Literal["error", "drop", "indicator"], Option(help="For a row with a gap. indicator makes gaps part of the model.")
]
ScoreWeights = Annotated[bool, Option(help="Whether held-out scores carry the class weights.")]
NotAvailable = Annotated[
    list[str] | None,
    Option(
        "--na", metavar="A,B", help="The cells that are missing, besides empty ones; in place of NA, ? and the like."
    ),
]
Separator = Annotated[
    str | None, Option(metavar="CHAR", help="Between cells, or 'tab'. Found from the header by default.")
]
Decimal = Annotated[
    Literal[".", ","] | None, Option(help="The decimal mark. Once it is given, the other mark may group thousands.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of text that is not UTF-8 or UTF-16, such as cp1250 or cp1252.")
]
Header = Annotated[bool, Option("--header/--no-header", help="Without one, the columns are numbered from 0.")]
ExactLevels = Annotated[
    bool, Option("--exact-levels", help="Take levels and labels that differ only in case or spacing as different.")
]
Clusters = Annotated[
    str | None, Option(metavar="COL", help="A column of clusters, which errors allow for and folds keep whole.")
]
Balanced = Annotated[Literal["balanced"] | None, Option(help="Give each class the same total weight.")]
Intercept = Annotated[bool, Option("--intercept/--no-intercept", help="Fit an intercept.")]
Solver = Annotated[
    str, Option(metavar="NAME", help="auto, newton, lbfgs, gradient_descent, or an optax optimiser such as adam.")
]
Rate = Annotated[float | None, Option(help="For gradient_descent or an optax optimiser.")]
BatchSize = Annotated[int | None, Option(help="Rows in a minibatch, for gradient_descent or an optax optimiser.")]
Tol = Annotated[float | None, Option(help="Stop at this estimated share of the objective above the optimum.")]
MaxSteps = Annotated[int | None, Option(help="Stop after this many steps; 1000 by default.")]
Epochs = Annotated[int | None, Option(help="In place of --max-steps, for a first-order solver.")]
Seed = Annotated[int, Option(help="For folds and minibatches.")]
Reduction = Annotated[Literal["sum", "mean"], Option(help="Of the loss over rows. The penalty is not divided.")]
Smoothing = Annotated[float, Option(help="The share of each label that is spread evenly over the classes.")]
Validation = Annotated[Path | None, Option(metavar="FILE", help="Held-out rows, with the same columns.")]
Patience = Annotated[
    int | None, Option(help="Stop a first-order solver after this many epochs with no better held-out log loss.")
]
History = Annotated[
    list[str] | None,
    Option(metavar="K", help="Keep the curves at every K-th step, at each 'epoch', or at the steps A,B,..."),
]
RecordObjective = Annotated[bool, Option(help="Whether a first-order solver's curves include the training objective.")]
Goal = Annotated[
    str | None, Option(metavar="SCORE=VALUE", help="Stop a fit once a held-out score, or the objective, is this good.")
]
Loss = Annotated[str, Option(metavar="NAME", help="For a first-order solver: squared, or one of optax's losses.")]
Average = Annotated[float | None, Option(metavar="DECAY", help="Return the mean of a first-order solver's iterates.")]
Lazy = Annotated[bool, Option("--lazy", help="For minibatches of sparse rows: update only each batch's columns.")]
Scores = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="More held-out scores: f1, precision, recall, average_precision, top_5_accuracy, ..."),
]
Formula = Annotated[
    str | None, Option(metavar="'Y ~ TERMS'", help="In place of --target and --features, as in 'y ~ np.log(a) * C(b)'.")
]
Event = Annotated[
    str | None, Option(metavar="LABEL", help="The class to model. By default, the later in sorted order.")
]
Trials = Annotated[
    str | None, Option(metavar="COL", help="A column of trials, of which the target counts the successes.")
]
L1Ratio = Annotated[float, Option(help="The share of --alpha that is L1.")]
Factors = Annotated[list[str] | None, Option(metavar="A,B,...", help="A multiplier of each feature's penalty.")]
Bounds = Annotated[
    tuple[str, str] | None,
    Option(metavar="LOW HIGH", help="On the coefficients. Each is a number, 'none', or A,B,... for the features."),
]
Standardize = Annotated[bool, Option("--standardize", help="Penalise as if each column had unit variance.")]
Trusted = Annotated[bool, Option("--trusted", help="Evaluate a formula in the file. A formula is code.")]
Out = Annotated[Path | None, Option(metavar="MODEL", help="Save the model here, for `jaxlogreg predict`.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]
Plot = Annotated[Path | None, Option(metavar="IMAGE", help="Save a plot here (.png, .svg or .pdf).")]


def _print_version(asked: bool) -> None:
    if asked:
        print(jaxlogreg.__version__)
        raise typer.Exit


@app.callback()
def minus(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Logistic regression on JAX. Start with: jaxlogreg fit data.csv --target outcome

    Exit codes: 0 done, 1 bad input, 2 bad usage, 3 a fit that did not converge (its results are still written).
    """


@app.command()
def fit(
    context: typer.Context,
    file: File,
    target: Target = None,
    formula: Formula = None,
    event: Event = None,
    trials: Trials = None,
    features: Features = None,
    categorical: Categorical = None,
    l2: Annotated[float, Option(help="The strength of the penalty (l2 / 2) |w|^2, on a loss summed over rows.")] = 0.0,
    l1: Annotated[float, Option(help="The strength of the penalty l1 |w|_1, which sets coefficients to zero.")] = 0.0,
    group_lasso: Annotated[
        float | None, Option(help="Its strength. It sets all of a column's levels to zero together.")
    ] = None,
    alpha: Annotated[float | None, Option(help="The strength of both, as glmnet states it; see --l1-ratio.")] = None,
    prior_std: Annotated[float | None, Option(help="A Gaussian prior's width, in place of --l2.")] = None,
    firth: Annotated[bool, Option("--firth", help="Firth's estimate, which is finite under separation.")] = False,
    covariance: Annotated[
        Literal["auto", "laplace", "sandwich", "none"],
        Option(help="For standard errors; auto gives them where they are valid."),
    ] = "auto",
    clusters: Clusters = None,
    weight: Weight = None,
    offset: Offset = None,
    class_weight: Balanced = None,
    fit_intercept: Intercept = True,
    missing: Missing = "error",
    na: NotAvailable = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = True,
    exact_levels: ExactLevels = False,
    solver: Solver = "auto",
    learning_rate: Rate = None,
    batch_size: BatchSize = None,
    tol: Tol = None,
    max_steps: MaxSteps = None,
    epochs: Epochs = None,
    seed: Seed = 0,
    l1_ratio: L1Ratio = 1.0,
    penalty_factor: Factors = None,
    standardize: Standardize = False,
    bounds: Bounds = None,
    reduction: Reduction = "sum",
    label_smoothing: Smoothing = 0.0,
    validation: Validation = None,
    patience: Patience = None,
    history: History = None,
    record_objective: RecordObjective = True,
    goal: Goal = None,
    loss: Loss = "cross_entropy",
    average: Average = None,
    lazy: Lazy = False,
    scores: Scores = None,
    score_class_weights: ScoreWeights = False,
    stream: Annotated[bool, Option("--stream", help="Read a Parquet file in chunks, never all at once.")] = False,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="For --stream or a first-order solver: save progress, and resume.")
    ] = None,
    out: Out = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Fit a model to a file and print its coefficient table."""
    raise typer.Exit(_commands().fit(dict(context.params)))


@app.command()
def sweep(
    context: typer.Context,
    file: File,
    target: Target = None,
    formula: Formula = None,
    event: Event = None,
    trials: Trials = None,
    features: Features = None,
    categorical: Categorical = None,
    l2: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Strengths to try. With no other axis: 13 from 0.01 to 10000.")
    ] = None,
    l1: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Strengths to try, or 'auto' for a whole path.")
    ] = None,
    group_lasso: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Strengths to try, or 'auto' for a whole path.")
    ] = None,
    alpha: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Strengths as glmnet states them, or 'auto'.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=A,B", help="Another axis, such as learning_rate=0.01,0.1 or solver=adam,sgd. May be repeated."
        ),
    ] = None,
    cv: Annotated[
        str | None,
        Option(metavar="K", help="Stratified folds: 5 by default, without --validation; 0 for none; or loo."),
    ] = None,
    select: Annotated[
        str | None,
        Option(
            metavar="SCORE",
            help="log_loss, accuracy, brier, roc_auc, log_evidence, objective, steps_to_goal, or as in --scores. "
            "By default log_loss, or for a first-order solver with no held-out rows the objective.",
        ),
    ] = None,
    rule: Annotated[
        Literal["best", "one_se"],
        Option(help="one_se takes the strongest penalty within a standard error of the best."),
    ] = "best",
    clusters: Clusters = None,
    weight: Weight = None,
    offset: Offset = None,
    class_weight: Balanced = None,
    fit_intercept: Intercept = True,
    missing: Missing = "error",
    na: NotAvailable = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = True,
    exact_levels: ExactLevels = False,
    solver: Solver = "auto",
    learning_rate: Rate = None,
    batch_size: BatchSize = None,
    tol: Tol = None,
    max_steps: MaxSteps = None,
    epochs: Epochs = None,
    seed: Seed = 0,
    l1_ratio: L1Ratio = 1.0,
    penalty_factor: Factors = None,
    standardize: Standardize = False,
    bounds: Bounds = None,
    reduction: Reduction = "sum",
    label_smoothing: Smoothing = 0.0,
    validation: Validation = None,
    patience: Patience = None,
    history: History = None,
    record_objective: RecordObjective = True,
    goal: Goal = None,
    loss: Loss = "cross_entropy",
    average: Average = None,
    lazy: Lazy = False,
    scores: Scores = None,
    score_class_weights: ScoreWeights = False,
    out: Out = None,
    checkpoint: Annotated[Path | None, Option(metavar="FOLDER", help="Save progress here, and resume.")] = None,
    table: Annotated[Path | None, Option(metavar="CSV", help="Save every fold's scores here.")] = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Cross-validate a grid of settings, and refit the best."""
    raise typer.Exit(_commands().sweep(dict(context.params)))


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[Path, Argument(metavar="MODEL", help="A file that `jaxlogreg fit --out` saved.")],
    file: File,
    trusted: Trusted = False,
    offset: Annotated[
        str | None, Option(metavar="COL", help="The offset's column, if it is not the fit's; 0 leaves the offset out.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Predict the event where its probability is over this.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="A,B", help="Columns to copy to the output, such as an ID.")
    ] = None,
    unseen: Annotated[
        Literal["error", "reference", "nan"], Option(help="For a level that the fit never saw.")
    ] = "error",
    missing: Annotated[Literal["error", "drop", "nan"], Option(help="For a row with a gap.")] = "error",
    na: NotAvailable = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = True,
) -> None:
    """Print each row's likeliest class and its probabilities, as CSV. Columns are matched by name."""
    raise typer.Exit(_commands().predict(dict(context.params)))


@app.command()
def run(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A TOML file, or the config.json of an earlier run.")],
    out: Annotated[Path | None, Option(metavar="FOLDER", help="For the results; results/NAME by default.")] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="TABLE.KEY=VALUE", help="In place of the config's value. May be repeated."),
    ] = None,
    trusted: Trusted = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another config's results in the folder. Other files are kept.")
    ] = False,
) -> None:
    """Repeat an experiment, and write its results, plots, config and versions to a folder."""
    raise typer.Exit(_commands().run(config, out, overrides or [], trusted, overwrite))


def main() -> None:
    gc.freeze()  # the modules that are loaded, which each collection and the exit would otherwise walk through
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {printable(message)}", file=sys.stderr)
    try:
        app(prog_name="jaxlogreg")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {printable(error) or 'out of memory'}")
    except ModuleNotFoundError as error:
        extra = {"matplotlib": "plot", "sklearn": "sklearn", "formulaic": "formula"}.get(
            (error.name or "").partition(".")[0]
        )
        if extra is None:
            raise
        sys.exit(f"error: this needs {error.name}: in the project's folder, run pip install '.[{extra}]'")


def _commands() -> Any:
    """Return the commands, with compiled code kept between runs, unless the user has said otherwise."""
    settings: dict[str, Any] = {"jax_persistent_cache_min_compile_time_secs": 0}
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # a folder of the user's is not ours to empty
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlogreg" / "compiled"
        settings |= {"jax_compilation_cache_dir": str(cache), "jax_compilation_cache_max_size": _MOST_CACHED}
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    from jaxlogreg.cli import commands  # which loads Arrow

    return commands
