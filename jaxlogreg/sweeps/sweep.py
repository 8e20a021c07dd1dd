"""`sweep`: a grid of settings, fitted together, scored on held-out rows, and compared."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal, Unpack

from jaxlogreg.fitting.agreement import agreed_request
from jaxlogreg.inputs.request import takes_a_request
from jaxlogreg.interface.types import Features, Keywords, Score, Splitter, Targets
from jaxlogreg.runtime.timing import stopwatch
from jaxlogreg.sweeps.conclusion import conclude, fit_study, warn_of_an_edge
from jaxlogreg.sweeps.grid import read_grids
from jaxlogreg.sweeps.preparer import Question
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.study import Study


@takes_a_request
def sweep(
    X: Features | Callable[[], Iterable[Sequence[Any]]],
    y: Targets | None,
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    *,
    cv: int | Literal["loo"] | Iterable[Any] | Splitter | None = None,
    select: Score | None = None,
    rule: Literal["best", "one_se"] = "best",
    refit: bool = True,
    **keywords: Unpack[Keywords],
) -> SweepResult:
    """Fit every combination in `grid` on every fold. It takes `fit`'s keywords, and `max_members`.

    Args:
        X, y: As for `fit`. Or X is a stream, as for `fit_stream`, y is None, and each pass serves all the settings.
        grid: name -> values. The names are l2, l1, prior_std, alpha, l1_ratio, label_smoothing, batch_size, epochs,
            max_steps, seed, solver, the `strength` of `penalty`, and the arguments of `solver`, which is then a
            function that makes one, such as `optax.adam`. If that function has an argument named `batch_size` or
            `max_steps`, it is given the run's value.
            Seeds are replicates, over which the scores are averaged. With `cv=k`, each seed draws its own folds.
            For l1, alpha or strength, "auto" is a path of 50, down from where the first coefficient enters.
            For l2 it is 50 strengths whose range follows from the scale of X.
            Or a list of such grids or of single points, each with its own keys.
        cv: A number of stratified folds, each row's fold, a scikit-learn splitter, or what its `split` yields.
            Or "loo", for approximate leave-one-out from one fit of each setting.
            A fold's minibatches are drawn from all the rows, and its held-out rows have no weight in them.
        validation: (X, y), (X, y, sample_weight) or (X, y, sample_weight, offset), in place of `cv`.
            With neither, the scores are of the training rows, which choose no penalty: `best` is then None.
        scores: Beside log_loss, accuracy, brier and roc_auc: "f1", "average_precision", "top_5_accuracy" and the
            like, or a function of (logits, y, weight) for which higher is better.
        select: Any score; "objective"; "steps_to_goal", for the first setting to meet the `goal`; or "log_evidence",
            which needs no held-out rows. By default it is "log_loss", or for training runs with no held-out rows
            "objective".
        history: With held-out rows it keeps `validation_history` too.
        patience: Each member stops by its own held-out rows. After `cv`, the refit takes the folds' mean best step.
        rule: "best", or "one_se": the strongest penalty within one standard error of the best.
        refit: Give `result.best`, the chosen setting's fit to all the rows. `covariance` is for that fit.
        checkpoint: A folder that keeps finished fits, and from which running ones resume.
        clusters: Each row's cluster. Folds keep them whole.
    """
    with stopwatch() as timing, agreed_request("sweep", keywords) as request, ExitStack() as stack:
        if len(shape := getattr(X, "shape", ())) == 3:
            raise ValueError(
                f"X must have two dimensions, but has shape {tuple(shape)}: for many layers, use sweep_many"
            )
        study = Study.of(X, y, Question(read_grids(grid, keywords), request, cv, select, rule), stack)
        result = replace(conclude(study, fit_study(study), rule, refit), timing=timing())
    warn_of_an_edge(study, result)
    return result
