"""The types of the public functions' arguments."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import jax
import numpy as np


class SupportsArray(Protocol):
    """A NumPy or JAX array, a tensor, a series or a data frame."""

    def __array__(self) -> np.ndarray[Any, Any]: ...


class HasShape(Protocol):
    """A sparse matrix, or a table of Arrow's."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayLike: TypeAlias = jax.Array | SupportsArray | Sequence[float] | Sequence[Sequence[float]]
Numbers: TypeAlias = float | ArrayLike  # one number, or one for each feature
ByFeature: TypeAlias = Numbers | Mapping[str, float]  # or one for each feature's name
Features: TypeAlias = ArrayLike | HasShape
Unseen: TypeAlias = Literal["error", "reference", "nan"]  # what a prediction does with a new level,
Missing: TypeAlias = Literal["error", "nan"]  # and with a gap
Targets: TypeAlias = ArrayLike | HasShape | list[Any] | tuple[Any, ...]  # labels of any sortable kind
Reduction: TypeAlias = Literal["sum", "mean"]
LossReduction: TypeAlias = Literal["sum", "mean", "none"]


class Optimiser(Protocol):
    """One of optax's."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


class HasWeightDecay(Protocol):
    """A `GradientDescent`."""

    @property
    def weight_decay(self) -> Any: ...


class HasCoefficients(Protocol):
    """`Params`, or a `Model`."""

    @property
    def coef(self) -> Any: ...

    @property
    def intercept(self) -> Any: ...


class HasStrength(Protocol):
    """A `GroupLasso`."""

    @property
    def strength(self) -> Any: ...


class Splitter(Protocol):
    """One of scikit-learn's."""

    def split(self, X: Any, y: Any, /) -> Iterable[Any]: ...


Solver: TypeAlias = str | Optimiser | HasWeightDecay | Callable[..., Optimiser | HasWeightDecay]
Score: TypeAlias = str | Callable[[Any, Any, Any], Any]


# `keywords.py` explains each keyword, and a test holds these classes to the fields of `Request`. A function refuses by
# name, when it is called, one that has no meaning for it. They are split up since none may repeat a named argument.


class _Pure(TypedDict, total=False):
    solver: Solver
    loss: Literal["cross_entropy", "squared"] | Callable[[Any, Any], Any]
    reduction: Reduction
    label_smoothing: float | jax.Array
    tol: float | jax.Array | None
    max_steps: int | jax.Array | None
    epochs: int | None
    batch_size: int | None
    history: int | Literal["epoch"] | Iterable[float]
    average: float | jax.Array | None
    prior_std: ByFeature | None
    penalty: HasStrength | None
    bounds: Sequence[Numbers | Sequence[float | None] | None] | None
    sample_weight: ArrayLike | str | None
    offset: Numbers | str | None
    fit_intercept: bool
    init: HasCoefficients | None
    precision: str | jax.lax.Precision | jax.lax.DotAlgorithmPreset | None


class _OnHost(_Pure, total=False):
    patience: int | None
    lazy: bool
    record: Mapping[str, Callable[[Any], Any]] | None
    record_objective: bool
    goal: Mapping[str, float] | None
    callback: Callable[[Any], Any] | None
    firth: bool
    alpha: ByFeature | None
    l1_ratio: ByFeature
    penalty_factor: ByFeature | None
    standardize: bool
    trials: Numbers | str | None
    event: Hashable
    missing: Literal["error", "drop", "indicator"]
    score_class_weights: bool
    class_weight: Literal["balanced"] | Mapping[Any, float] | None
    validation: tuple[Any, ...] | list[Any] | HasShape | None
    scores: Score | Iterable[Score]
    covariance: Literal["laplace", "sandwich", "auto"] | None
    clusters: Targets | str | None
    categorical: str | Iterable[Hashable] | None
    mesh: jax.sharding.Mesh | None


class SolveKeywords(_Pure, total=False):
    seed: int | jax.Array


class FitKeywords(_OnHost, SolveKeywords, total=False):
    checkpoint: str | os.PathLike[str] | None
    formula: str | None


class _InASweep(_OnHost, total=False):
    l2: ByFeature
    l1: ByFeature
    formula: str | None
    max_members: int | None


class StreamKeywords(_InASweep, SolveKeywords):
    pass


class BootstrapKeywords(_InASweep, total=False):
    checkpoint: str | os.PathLike[str] | None


class Keywords(BootstrapKeywords, SolveKeywords):
    pass


class FormulaKeywords(_OnHost, SolveKeywords, total=False):
    checkpoint: str | os.PathLike[str] | None
    l2: ByFeature
    l1: ByFeature
