"""Every keyword of a fit, declared once for `fit`, `solve`, sweeps, streams, configs and the command line."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from jaxlogreg.arrays import is_traced
from jaxlogreg.inputs.history import MOST_ENTRIES, check_history, check_record, read_history
from jaxlogreg.inputs.scalars import as_seed, check_count, check_flag, check_number
from jaxlogreg.inputs.solver import check_solver, needs_only_run_arguments, run_arguments_of
from jaxlogreg.interface.keywords import described
from jaxlogreg.interface.text import unknown
from jaxlogreg.objective.arguments import check_label_smoothing, check_reduction
from jaxlogreg.runtime.scopes import Scope
from jaxlogreg.scores.registry import SCORES
from jaxlogreg.training.options import LOSSES, RunOptions
from jaxlogreg.training.rules.gradient_descent import GradientDescent

F = TypeVar("F", bound=Callable[..., Any])

_MANY = ["bootstrap", "fit_many"]
_NOT_PURE = ["solve"], "it needs the data on the host: use fit"
_SPELL_OUT = ["solve"], "give l1 and l2, which may hold a strength for each feature"


def keyword(default: Any, refused: Sequence[str] = (), why: str = "") -> Any:
    """Return a field that the functions named in `refused` do not take."""
    return field(default=default, metadata=dict.fromkeys(refused, why))


class KeywordError(ValueError, TypeError):
    """Bad input, and also what Python raises for a keyword that a function lacks."""


@dataclass(frozen=True)
class Request(RunOptions):
    """`interface/keywords.py` explains each keyword."""

    firth: bool = keyword(False, ["solve"], "use fit")
    patience: int | None = keyword(None, *_NOT_PURE)
    lazy: bool = keyword(False, ["solve"], "it is for a sparse X, in fit")
    epochs: int | None = None
    record: Any = keyword(None, *_NOT_PURE)
    record_objective: bool = keyword(True, ["solve"], "its history has nothing but the objective")
    goal: Any = keyword(None, *_NOT_PURE)
    callback: Any = keyword(None, *_NOT_PURE)
    l2: Any = 0.0
    l1: Any = 0.0
    prior_std: Any = None
    penalty: Any = None
    bounds: Any = None
    alpha: Any = keyword(None, *_SPELL_OUT)
    l1_ratio: Any = keyword(1.0, *_SPELL_OUT)
    penalty_factor: Any = keyword(None, *_SPELL_OUT)
    standardize: bool = keyword(False, *_SPELL_OUT)
    formula: str | None = keyword(
        None, ["solve", "fit_stream", "fit_many", "sweep_many"], "it needs one frame in memory, and one response"
    )
    trials: Any = keyword(None, ["solve"], "give proportions, with the trials as sample_weight")
    event: Any = keyword(None, ["solve", "fit_many"], "the event is 1 there")
    missing: str = keyword("error", *_NOT_PURE)
    sample_weight: Any = None
    class_weight: Any = keyword(None, *_NOT_PURE)
    score_class_weights: bool = keyword(False, *_NOT_PURE)
    offset: Any = keyword(None, ["fit_stream"], "a chunk has no offsets")
    fit_intercept: bool = True
    init: Any = None
    validation: Any = keyword(None, *_NOT_PURE)
    scores: Any = keyword((), *_NOT_PURE)
    precision: Any = None
    covariance: str | None = keyword(
        None, ["solve", *_MANY], "it is for one fit's standard errors, in fit or in the refit of sweep"
    )
    clusters: Any = keyword(
        None, ["solve", "fit_stream", "fit_many"], "it is for standard errors in fit, for sweep and for bootstrap"
    )
    categorical: Any = keyword(None, *_NOT_PURE)
    mesh: Any = keyword(None, ["solve", "fit_stream"], "it is for rows in memory, in fit or in a sweep")
    checkpoint: Any = keyword(None, *_NOT_PURE)
    max_members: int | None = keyword(None, ["fit", "solve", "fit_stream"], "it is for sweep, bootstrap and fit_many")

    @classmethod
    def of(cls, caller: str, keywords: Mapping[str, Any], **named: Any) -> "Request":
        """For the function `caller`. A keyword that has no meaning there is refused by name."""
        for name in keywords:
            if name not in _FIELDS:
                raise KeywordError(unknown("keyword", name, list(keywords_of(caller))))
            if why := _FIELDS[name].metadata.get(caller):
                raise KeywordError(f"{caller} takes no {name}: {why}")
        given = {**keywords, **named}
        if callable(given.get("callback")):
            given["callback"] = Scope.current().bind(given["callback"])
        read = {"seed": as_seed(given.get("seed", 0)), "history": read_history(given.get("history", False))}
        request = cls(**given | read)
        check_record(request.record)
        return request

    def for_rows(self, n_rows: int) -> Self:
        """Return the checked request for so many rows.

        Its `epochs` and `history="epoch"` become numbers of steps, and a function that makes its solver is called.
        """
        request = self._in_steps(n_rows)
        if needs_only_run_arguments(self.solver):
            request = replace(request, solver=self.solver(**self.run_arguments(n_rows)))
        request.check()
        if request.history and not is_traced(request.max_steps):
            if request.n_entries > MOST_ENTRIES:
                raise ValueError(
                    f"a history holds at most {MOST_ENTRIES:,} entries: shorten the run, or pass history=k"
                )
            if not request.n_entries:
                of_the_run = f", in batches of {request.batch_size:,}" if request.batch_size else ""
                raise ValueError(
                    f"every step of history is beyond the fit's last, {request.most_steps:,}{of_the_run}: "
                    "list earlier steps"
                )
        return request

    def run_arguments(self, n_rows: int) -> dict[str, int]:
        """Return the values of `batch_size` and `max_steps`, if the function that makes the solver names them."""
        if not (names := run_arguments_of(self.solver)):
            return {}
        values = {"batch_size": self.minibatch(n_rows) or n_rows, "max_steps": self._in_steps(n_rows).most_steps}
        return {name: values[name] for name in names}

    def _in_steps(self, n_rows: int) -> Self:
        """Return the request with its default `tol`, and with `epochs` and `history` as numbers of steps."""
        self._check_counts()
        request, epoch = self.with_default_tol(), self.steps_in_an_epoch(n_rows)
        if self.epochs is not None:
            check_count("epochs x steps in an epoch", self.epochs * epoch, least=0)
            request = replace(request, max_steps=self.epochs * epoch, epochs=None)
        if isinstance(self.history, str) or (not self.history and (self.goal or self.callback or self.record)):
            request = replace(request, history=epoch)
        return request

    def with_solver(self, solver: Any) -> Self:
        """Return the request with another solver. A grid does this at every point, and `replace` would be slow."""
        request = object.__new__(type(self))
        vars(request).update(vars(self), solver=solver)
        return request

    @property
    def n_entries(self) -> int:
        """The most entries that its history can have."""
        return int(self.entry_steps.count_through(self.most_steps)) if self.history else 0

    def with_default_tol(self) -> Self:
        """Return the request with `tol` defaulting to 0, if it has `batch_size` or `epochs`, or could not test one."""
        cannot_test = callable(self.loss) or not self.record_objective
        takes_every_step = self.batch_size or self.epochs is not None or cannot_test
        return replace(self, tol=0) if self.tol is None and takes_every_step else self

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss is that of the labels as they were seen, as a covariance and the evidence need."""
        return self.loss == "cross_entropy" and not self.label_smoothing

    def check(self) -> None:
        check_solver(self.solver)
        check_reduction(self.reduction)
        check_label_smoothing(self.label_smoothing)
        if self.tol is not None:
            check_number("tol", self.tol, "a number that is not negative", lambda tol: 0 <= tol < np.inf)
        self._check_counts()
        check_count("patience", self.patience, least=1, optional=True)
        check_count("seed", self.seed, least=0)
        check_count("max_members", self.max_members, least=1, optional=True)
        for name in ("firth", "lazy", "fit_intercept", "score_class_weights", "standardize", "record_objective"):
            check_flag(name, getattr(self, name))
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ValueError(f"checkpoint must be a path, but is {self.checkpoint!r}")
        if self.firth and self.solver not in ("auto", "lbfgs"):
            raise ValueError("firth=True chooses its own solver: leave solver='auto'")
        self._check_training()
        self._check_stopping()

    def _check_counts(self) -> None:
        check_count("max_steps", self.max_steps, least=0, optional=True)
        check_count("epochs", self.epochs, least=0, optional=True)
        check_count("batch_size", self.batch_size, least=1, optional=True)
        check_history(self.history)
        if self.epochs is not None and self.max_steps is not None:
            raise ValueError("epochs and max_steps both say how long to run: give only one")
        if self.epochs is not None and not self.first_order:
            raise ValueError("epochs needs a first-order solver: for this one, give max_steps")

    def _check_training(self) -> None:
        if not (callable(self.loss) or self.loss in LOSSES):
            raise ValueError(f"unknown loss {self.loss!r}: use one of {LOSSES}, or a function of (logits, y)")
        if self.average is not None:
            check_number("average", self.average, "a decay above 0 and at most 1", lambda decay: 0 < decay <= 1)
        given = {
            "batch_size": self.batch_size is not None,
            "patience": self.patience,
            "average": self.average is not None,
            "lazy": self.lazy,
            "record_objective=False": not self.record_objective,
            "loss='squared'": self.loss == "squared",
            "a loss of your own": callable(self.loss),
        }
        names = [name for name, is_given in given.items() if is_given]
        if names and not self.first_order:
            raise ValueError(
                f"{names[0]} needs a first-order solver: pass an optax optimiser or GradientDescent() as solver"
            )
        if not callable(self.loss):
            return
        if is_traced(self.tol) or self.tol:
            raise ValueError("tol needs the curvature of the loss, which is not known of your own loss: leave out tol")
        if is_traced(self.label_smoothing) or self.label_smoothing:
            raise ValueError("label_smoothing is for the built-in losses: smooth the labels inside your own")
        if isinstance(self.solver, GradientDescent) and self.solver.learning_rate is None:
            raise ValueError("no rate is known to be safe for a loss of your own: give GradientDescent a learning_rate")

    def _check_stopping(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise ValueError(f"callback must be a function of one entry, but is {self.callback!r}")
        if not (self.goal is None or (isinstance(self.goal, Mapping) and self.goal)):
            raise ValueError(f"goal must be like {{'log_loss': 0.3}}, but is {self.goal!r}")
        for name, value in (self.goal or {}).items():
            check_number(f"the goal for {name}", value, "a finite number", np.isfinite)
            if isinstance(self.record, Mapping) and name in self.record and name not in ("objective", *SCORES):
                raise ValueError(f"a goal is for a held-out score or the objective, and {name!r} is a record")
        if not self.record_objective and (self.tol or "objective" in (self.goal or ())):
            needs_it = "tol" if self.tol else "a goal for the objective"
            raise ValueError(f"{needs_it} needs the passes that record_objective=False leaves out: give only one")


_FIELDS = {field.name: field for field in fields(Request)}


def refuse_keywords(request: Request, like: str, caller: str, but: Sequence[str]) -> None:
    """Raise for any keyword that was given and that the function `like` refuses, `but` for a few."""
    for name, own in _FIELDS.items():
        if like in own.metadata and name not in but and getattr(request, name) is not own.default:
            raise KeywordError(f"{caller} takes no {name}: {own.metadata[like]}")


def keywords_of(caller: str) -> dict[str, Field[Any]]:
    return {name: field for name, field in _FIELDS.items() if caller not in field.metadata}


def takes_a_request(function: F) -> F:
    """Spell out a function's `**keywords` in its signature and its docstring, for `help` and for `static_argnames`.

    The docstring gives their types in words, so the signature is left without annotations.
    """
    *own, _ = inspect.signature(function).parameters.values()
    parameters = {each.name: each.replace(annotation=each.empty) for each in own}
    for name, own_field in keywords_of(function.__name__).items():
        parameters.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=own_field.default))
    signature = inspect.signature(function).replace(parameters=list(parameters.values()))
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__doc__ = f"{inspect.getdoc(function)}\n{described(signature)}"
    return function
