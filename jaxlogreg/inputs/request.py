"""Every keyword of a fit, declared once for `fit`, `solve`, the batches, streams, configs and the command line."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from typing import Any

from jaxlogreg.solvers.options import (
    _MANY,
    _NOT_PURE,
    _SPELL_OUT,
    F,
    Options,
    as_seed,
    check_count,
    check_flag,
    keyword,
)
from jaxlogreg.text import unknown


class KeywordError(ValueError, TypeError):
    """Bad input, and also what Python raises for a keyword that a function lacks."""


@dataclass(frozen=True)
class Request(Options):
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
        None, ["solve", "fit_stream", "fit_many"], "it needs one frame in memory, and one response"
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
    mesh: Any = keyword(None, ["solve", "fit_stream"], "it is for rows in memory, in fit or in a batch")
    checkpoint: Any = keyword(None, ["solve", "sweep", *_MANY], "it is for a single run, in fit or fit_stream")
    max_members: int | None = keyword(None, ["fit", "solve", "fit_stream"], "it is for a batch of fits")

    @classmethod
    def of(cls, caller: str, keywords: Mapping[str, Any], **named: Any) -> "Request":
        """For the function `caller`. A keyword that has no meaning there is refused by name."""
        for name in keywords:
            if name not in _FIELDS:
                raise KeywordError(unknown("keyword", name, list(keywords_of(caller))))
            if why := _FIELDS[name].metadata.get(caller):
                raise KeywordError(f"{caller} takes no {name}: {why}")
        given = {**keywords, **named}
        return cls(**given | {"seed": as_seed(given.get("seed", 0))})

    def check(self) -> None:
        super().check()
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ValueError(f"checkpoint must be the path of a file, but is {self.checkpoint!r}")
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("score_class_weights", self.score_class_weights)
        check_flag("standardize", self.standardize)
        check_count("max_members", self.max_members, least=1, optional=True)


_FIELDS = {field.name: field for field in fields(Request)}


def keywords_of(caller: str) -> dict[str, Field[Any]]:
    return {name: field for name, field in _FIELDS.items() if caller not in field.metadata}


def takes_a_request(function: F) -> F:
    """Spells out its `**keywords`, for `help`, for editors and for `jax.jit`'s `static_argnames`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for name, field in keywords_of(function.__name__).items()
        if name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=own + more)  # type: ignore[attr-defined]
    return function
