"""Formulas, through formulaic. Loaded only when one is used."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS

from jaxlogreg.inputs.encoding import Column, Encoding, Formula
from jaxlogreg.inputs.numbers import in_narwhals, is_frame, some_of
from jaxlogreg.warning import callers_frame

_QUOTED = r"`([^`]+)`|Q\(\s*'([^']+)'|Q\(\s*\"([^\"]+)\"|'[^']*'|\"[^\"]*\""
_NAME = r"(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=]))"  # but not a function's, or a keyword's
_ALL_THE_REST = r"(?<![\w)\].])\.(?![\w.])"


def names_in(text: str) -> list[str]:
    """Those that may be columns. formulaic's own list leaves out what is inside a spline."""
    quoted = [name for groups in re.findall(_QUOTED, text) for name in groups if name]
    bare = re.sub(_QUOTED, " ", text)
    roots = re.findall(r"(?<![\w.])([^\W\d]\w*)\.", bare)
    return list(dict.fromkeys([*quoted, *re.findall(_NAME, bare), *roots]))


def columns_used(text: str, available: list[str]) -> list[str]:
    if re.search(_ALL_THE_REST, re.sub(_QUOTED, "x", text)):
        return available
    return [name for name in available if name in names_in(text)]


def as_pandas(frame: Any) -> pd.DataFrame:
    if not is_frame(frame):
        raise ValueError(f"a formula needs a data frame, and was given {type(frame).__name__}")
    return in_narwhals(frame).to_pandas().rename(columns=str)


def callers_names(text: str) -> dict[str, Any]:
    frame = callers_frame()[1]
    scope = {} if frame is None else frame.f_globals | dict(frame.f_locals)
    return {name: scope[name] for name in set(re.findall(r"\w+", text)) & scope.keys() - TRANSFORMS.keys()}


def response(text: str, frame: pd.DataFrame, context: Mapping[str, Any]) -> tuple[Any, Any]:
    """(y, trials). Two terms on the left count successes and failures. With no left side, both are None."""
    with _explained(text):
        parts = []
        for term in _sides(text, list(frame.columns))[0] or ():
            if str(term) in frame.columns:
                parts.append(frame[str(term)])
                continue
            spec = formulaic.ModelSpec(formulaic.SimpleFormula([term]), output="numpy", na_action="raise")
            parts += list(np.asarray(spec.get_model_matrix(frame, context=context)).T)
    if len(parts) > 2:
        raise ValueError(f"the left of {text!r} has {len(parts)} columns: give labels, or successes + failures")
    return parts[0] if parts else None, parts[0] + parts[1] if len(parts) == 2 else None


def learn(text: str, frame: pd.DataFrame, context: Mapping[str, Any]) -> tuple[np.ndarray, Encoding]:
    """X without the intercept's column, and the encoding that keeps the frame's levels and knots."""
    with _explained(text):
        spec = formulaic.ModelSpec(_sides(text, list(frame.columns))[1], output="numpy", na_action="raise")
        matrix = spec.get_model_matrix(_tidied(frame), context=context)
    spec, sources = matrix.model_spec, matrix.model_spec.variables_by_source
    kinds = spec.encoder_state.items()
    categories = {name: list(state["categories"]) for name, (kind, state) in kinds if kind == Factor.Kind.CATEGORICAL}
    variables = {name: _levels(name, categories) for name in frame.columns if {name} & _roots(sources.get("data", ()))}
    terms = [place for place, (term, columns) in enumerate(spec.term_indices.items()) if term != "1" for _ in columns]
    intercept = any(term == "1" for term in spec.term_indices)
    used = {name: context[name] for name in context.keys() & _roots(sources.get("context", ()))}
    formula = Formula(
        text, list(frame.columns), variables, intercept, terms, dict(spec.transform_state), categories, used
    )
    names = _without_intercept(spec, np.array(spec.column_names, object))
    return _without_intercept(spec, np.asarray(matrix, float)), Encoding(len(names), tuple(map(Column, names)), formula)


def design(formula: Formula, frame: Any) -> np.ndarray:
    frame = as_pandas(frame)
    if lacking := [name for name in formula.variables if name not in frame.columns]:
        raise ValueError(f"X lacks the column {some_of(lacking)}; it has {some_of(list(frame.columns))}")
    with _explained(formula.text):
        matrix = spec_of(formula).get_model_matrix(_tidied(frame[list(formula.variables)]), context=formula.context)
    return _without_intercept(matrix.model_spec, np.asarray(matrix, float))


def spec_of(formula: Formula) -> Any:
    states = {name: (Factor.Kind.CATEGORICAL, {"categories": levels}) for name, levels in formula.categories.items()}
    right = _sides(formula.text, formula.columns)[1]
    return formulaic.ModelSpec(
        right, output="numpy", na_action="raise", transform_state=dict(formula.transforms), encoder_state=states
    )


def _sides(text: str, columns: list[str]) -> tuple[Any, Any]:
    parsed = formulaic.Formula.from_spec(text, context={"__formulaic_variables_available__": columns})
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)
    if not all(isinstance(side, formulaic.SimpleFormula | None) for side in (left, right)):
        raise ValueError("it has several parts, and a fit takes one")
    return left, right


def _tidied(frame: pd.DataFrame) -> pd.DataFrame:
    """Categories keep their order, lose the levels that no row has, and are named by numbers or by text."""
    tidy = {}
    for name, column in frame.select_dtypes("category").items():
        levels = column.cat.remove_unused_categories()
        tidy[name] = levels if levels.cat.categories.dtype.kind in "biuf" else levels.cat.rename_categories(str)
    return frame.assign(**tidy).reset_index(drop=True)


def _roots(variables: Any) -> set[str]:
    return {name for variable in variables for name in (str(variable), str(variable.root))}


def _levels(name: str, categories: dict[str, list[Any]]) -> list[Any] | None:
    """Of a column that is a factor as it stands, or inside C()."""
    itself = re.compile(rf"{re.escape(name)}|C\(`?{re.escape(name)}`?[,)].*")
    return next((levels for factor, levels in categories.items() if itself.fullmatch(factor)), None)


def _without_intercept(spec: Any, array: np.ndarray) -> np.ndarray:
    return np.delete(array, [i for term, columns in spec.term_indices.items() if term == "1" for i in columns], axis=-1)


@contextmanager
def _explained(text: str) -> Iterator[None]:
    """formulaic only warns of a level that it has not seen, and would take it for the reference."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            yield
        except DataMismatchWarning as error:
            levels = "".join(re.findall(r"\{.*\}", str(error)))
            raise ValueError(
                f"in the formula {text!r}, a category has levels that the fit never saw: {levels}"
            ) from error
        except (FormulaicError, SyntaxError, TypeError, ValueError) as error:
            plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("\n")[0]
            raise ValueError(f"in the formula {text!r}: {plain}") from error
