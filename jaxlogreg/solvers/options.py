"""Every keyword of a fit, declared once for `fit`, `solve`, the batches, streams, configs and the command line."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxlogreg.arrays import is_traced
from jaxlogreg.objective.functions import check_loss_options
from jaxlogreg.solvers.gradient_descent import GradientDescent
from jaxlogreg.solvers.optax_rule import is_optimiser

F = TypeVar("F", bound=Callable[..., Any])

_MANY = ["bootstrap", "fit_many"]
_NOT_PURE = ["solve"], "it needs the data on the host: use fit"
_SPELL_OUT = ["solve"], "give l1 and l2, which may hold a strength for each feature"
NAMED_SOLVERS = ("auto", "newton", "lbfgs")
TOLD = ("batch_size", "max_steps")  # to a function that makes a solver, if it names them
LOSSES = ("cross_entropy", "squared")
MOST_HISTORY = 10**8  # entries, for which there must be room from the start
_DEFAULT_MAX_STEPS = 1000


def keyword(default: Any, refused: Sequence[str] = (), why: str = "") -> Any:
    """A field that the functions named in `refused` do not take."""
    return field(default=default, metadata=dict.fromkeys(refused, why))


@dataclass(frozen=True)
class Options:
    """The keywords that shape the loss and steer the solver. `Request` adds the rest, and `fit` explains each."""

    solver: Any = "auto"
    loss: str = "cross_entropy"
    reduction: str = "sum"
    label_smoothing: Any = 0.0
    tol: Any = None
    max_steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    history: int = False
    patience: int | None = keyword(None, *_NOT_PURE)
    firth: bool = keyword(False, ["solve"], "use fit")

    def on(self, n_rows: int) -> Self:
        """Return the options for so many rows: with epochs as steps, and a factory's solver made and checked."""
        self._check_counts()
        max_steps, size = self.max_steps, self.minibatch(n_rows) or n_rows
        if self.epochs is not None:
            check_count("epochs x steps in an epoch", max_steps := self.epochs * (n_rows // size), least=0)
        options, told = replace(self, max_steps=max_steps, epochs=None), self._told()
        if told:
            facts = {"batch_size": size, "max_steps": options.most_steps}
            options = replace(options, solver=self.solver(**{name: facts[name] for name in told}))
        options.check()
        return options

    def _told(self) -> list[str]:
        """Return what a factory asks to be told, if it needs nothing else."""
        if not callable(self.solver):
            return []
        arguments, bound = inspect.signature(self.solver).parameters, getattr(self.solver, "keywords", {})
        told = [name for name in TOLD if name in arguments and name not in bound]
        lacking = (each for name, each in arguments.items() if each.default is each.empty and name not in told)
        return [] if any(each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in lacking) else told

    def _check_counts(self) -> None:
        check_count("max_steps", self.max_steps, least=0, optional=True)
        check_count("epochs", self.epochs, least=0, optional=True)
        check_count("batch_size", self.batch_size, least=1, optional=True)
        if self.epochs is not None and self.max_steps is not None:
            raise ValueError("epochs and max_steps both say how long to run: give only one")
        if self.epochs is not None and not self.first_order:
            raise ValueError("epochs needs a first-order solver: for this one, give max_steps")

    def check(self) -> None:
        self._check_solver()
        if self.loss not in LOSSES:
            raise ValueError(f"unknown loss {self.loss!r}: use one of {LOSSES}")
        check_loss_options(self.reduction, self.label_smoothing)
        if not (self.tol is None or is_traced(self.tol) or (_is_scalar(self.tol, Real) and 0 <= self.tol < np.inf)):
            raise ValueError(f"tol must be a number that is not negative, but is {self.tol!r}")
        self._check_counts()
        check_count("patience", self.patience, least=1, optional=True)
        check_flag("firth", self.firth)
        check_count("seed", self.seed, least=0)
        check_count("history", self.history, least=0)
        if self.history and is_traced(self.max_steps):
            raise ValueError("history needs a max_steps that is not traced, because that sets its length")
        if self.history and self.most_steps // self.history > MOST_HISTORY:
            raise ValueError(f"a history holds at most {MOST_HISTORY:,} entries: lower max_steps, or pass history=k")
        given = {
            "batch_size": self.batch_size is not None,
            "patience": self.patience,
            "loss='squared'": self.loss == "squared",
        }
        for name in () if self.first_order else filter(given.get, given):
            raise ValueError(f"{name} needs a first-order solver: jaxlogreg.GradientDescent() or an optax optimiser")
        if self.firth and self.solver not in ("auto", "lbfgs"):
            raise ValueError("firth=True chooses its own solver: leave solver='auto'")

    @property
    def first_order(self) -> bool:
        return not isinstance(self.solver, str)

    @property
    def every_step(self) -> bool:
        """Whether it is a first-order run that takes all its steps, however near the optimum it comes."""
        return self.first_order and not is_traced(self.tol) and bool(self.tol == 0)

    @property
    def most_steps(self) -> int:
        return _DEFAULT_MAX_STEPS if self.max_steps is None else self.max_steps

    def minibatch(self, n_rows: int) -> int | None:
        """Return the rows in a batch, or None if each step sees them all."""
        return int(self.batch_size) if self.batch_size and self.batch_size < n_rows else None

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss is that of the labels as they were seen, as a covariance and the evidence need."""
        return self.loss == "cross_entropy" and not self.label_smoothing

    def _check_solver(self) -> None:
        solver = self.solver
        if isinstance(solver, GradientDescent):
            rate, decay = solver.learning_rate, solver.weight_decay
            if not (
                rate is None or callable(rate) or is_traced(rate) or (_is_scalar(rate, Real) and 0 < rate < np.inf)
            ):
                raise ValueError(f"learning_rate must be a positive number or a schedule, but is {rate!r}")
            if not (is_traced(decay) or (_is_scalar(decay, Real) and 0 <= decay < 1)):
                raise ValueError(f"weight_decay must be at least 0 and below 1, but is {decay!r}")
            if callable(rate) and not is_traced(decay) and decay:
                raise ValueError(
                    "weight_decay with a schedule has no fixed optimum (it acts as l2 = decay / rate): use l2"
                )
        elif self._told():
            return
        elif callable(solver):
            raise ValueError(
                f"solver is the function {getattr(solver, '__name__', solver)}: call it, as in optax.adam(0.01)"
            )
        elif not is_optimiser(solver) and solver not in NAMED_SOLVERS:
            raise ValueError(
                f"unknown solver {solver!r}: use one of {NAMED_SOLVERS}, GradientDescent() or an optax optimiser"
            )


def as_seed(seed: Any) -> Any:
    """Return a JAX key, of either style, as a whole number that it determines. Any other seed is left as it is."""
    if not hasattr(seed, "dtype"):
        return seed
    if not (jax.numpy.issubdtype(seed.dtype, jax.dtypes.prng_key) or (seed.dtype, seed.shape) == (np.uint32, (2,))):
        return seed
    drawn = jax.random.randint(seed, (), 0, 2**31 - 1, np.int32)
    return drawn if is_traced(drawn) else int(drawn)


def _is_scalar(value: Any, kind: type) -> bool:
    return np.ndim(value) == 0 and isinstance(np.asarray(value).item(), kind)


def check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    if not (
        (optional and value is None) or is_traced(value) or (_is_scalar(value, Integral) and least <= value < 2**31)
    ):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31 - 1, but is {value!r}")


def check_flag(name: str, value: Any) -> None:
    if value not in (False, True):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
