"""A model as scikit-learn objects, which need neither JAX nor this package."""

import operator
import re
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from jaxlogreg.inputs.encoding import MISSING, Column, Encoding, Formula, Variable, indicator_of
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.inputs.terms import categories_named
from jaxlogreg.model.predictor import Predictor


def to_sklearn(model: Predictor) -> Any:
    encoding, coef = model._encoding, np.atleast_2d(model.coef)
    if model.statistics.offset:
        raise ValueError(
            "the model was fitted with an offset, which a scikit-learn estimator cannot be given: use model.predict"
        )
    if formula := encoding.formula:
        from jaxlogreg.inputs.formula import refuse_other_rows, spec_of

        refuse_other_rows(formula)
        _refuse_open_levels(formula)
        if formula.context:
            raise ValueError(f"the formula uses {some_of(list(formula.context))} of yours, which a server would lack")
        steps = (
            _named_by_text(),
            *_filling(encoding),
            *_as_at_the_fit(formula.kinds),
            *map(FunctionTransformer, (spec_of(formula).get_model_matrix, np.asarray)),
        )
        return make_pipeline(*steps, _classifier(model, np.pad(coef, [(0, 0), (int(formula.intercept), 0)])))
    if encoding.columns is None:
        return _classifier(model, coef)

    import pandas as pd

    columns, parts = [], []
    ends = np.cumsum([len(column.feature_names) for column in encoding.columns])
    for place, (column, own) in enumerate(zip(encoding.columns, np.split(coef, ends[:-1], axis=1), strict=True)):
        step, own = ("passthrough", own) if column.levels is None else _of_category(column, own)
        columns.append((f"column{place}", step, [column.name]))
        parts.append(own)
    example = pd.DataFrame({column.name: [column.levels[0] if column.levels else 0.0] for column in encoding.columns})
    renamed = [_named_by_text()] * any(re.fullmatch(r"[-\d.]+|\(.*\)", column.name) for column in encoding.columns)
    if encoding.by_position:
        names = [column.name for column in encoding.inputs or ()]
        renamed = [FunctionTransformer(np.asarray), FunctionTransformer(pd.DataFrame, kw_args={"columns": names})]
    steps = *renamed, *_filling(encoding), ColumnTransformer(columns).fit(example)
    return make_pipeline(*steps, _classifier(model, np.hstack(parts)))


def _refuse_open_levels(formula: Formula) -> None:
    """Refuse a factor whose levels no column's type holds to: formulaic would take a new one for the reference."""
    for code, levels in formula.categories.items():
        columns = [code] if code in formula.kinds else categories_named(code)
        of_a_column = columns and columns[0] in formula.kinds and formula.kinds[columns[0]].levels
        if not (of_a_column or all(isinstance(level, bool) for level in levels)):
            raise ValueError(
                f"a server would take a new level of {code} for the reference: make that term a column of the frame"
            )


def _filling(encoding: Encoding) -> list[Any]:
    """Return steps that mark and fill the gaps as missing="indicator" did, by pandas alone."""
    import pandas as pd

    categories = {column.name for column in encoding.inputs or () if column.levels is not None}
    fills = {name: MISSING if name in categories else fill for name, fill in encoding.fills.items()}
    marks = {
        indicator_of(name): make_pipeline(*map(FunctionTransformer, (operator.itemgetter(name), pd.isna))).transform
        for name in fills.keys() - categories
    }
    steps = {
        pd.DataFrame.assign: marks,
        pd.DataFrame.astype: {"dtype": {name: object if name in categories else float for name in fills}},
        pd.DataFrame.fillna: {"value": fills},
    }
    return [FunctionTransformer(method, kw_args=arguments) for method, arguments in steps.items() if fills]


def _named_by_text() -> Any:
    import pandas as pd  # which a model of arrays does not need

    return FunctionTransformer(pd.DataFrame.rename, kw_args={"columns": str})


def _as_at_the_fit(kinds: dict[str, Variable]) -> list[Any]:
    """Return steps that give each column the type that the formula was fitted with, by pandas alone."""
    import pandas as pd

    plain: dict[str, Any] = {"number": float, "binary": float, "truth": bool, "text": str}
    first = {name: plain[variable.kind] for name, variable in kinds.items() if variable.kind in plain}
    categories = {name: pd.CategoricalDtype(levels, ordered) for name, (_, levels, ordered) in kinds.items() if levels}
    for name in (name for name in categories if MISSING not in kinds[name].levels):
        levels = kinds[name].levels
        codes = type(levels[0]) is int and max(map(abs, levels)) < 2**53  # as floats, or 2.5 would pass for 2
        first[name] = float if codes else type(levels[0])
    return [FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": types}) for types in (first, categories)]


def _of_category(column: Column, coef: np.ndarray) -> tuple[Any, np.ndarray]:
    """(its encoder, a coefficient for each of that one's outputs). As in the fit, 2, 2.0 and "2" are one level."""
    assert column.levels is not None
    places = {f"{level}.0": place for place, level in enumerate(column.levels) if level.lstrip("-").isdecimal()}
    places |= {level: place for place, level in enumerate(column.levels)}
    as_text = FunctionTransformer(np.asarray, kw_args={"dtype": str})
    encoder = make_pipeline(as_text, OneHotEncoder(categories=[np.array(list(places), object)]))
    return encoder, np.pad(coef, [(0, 0), (1, 0)])[:, list(places.values())]


def _classifier(model: Predictor, coef: np.ndarray) -> Any:
    """scikit-learn's scorers take the classes to be sorted."""
    order, intercept, classifier = np.argsort(model.classes), np.atleast_1d(model.intercept), LogisticRegression()
    turn = np.eye(len(order))[order] if len(order) > 2 else np.eye(1) * (1 - 2 * order[0])
    classifier.classes_, classifier.coef_, classifier.intercept_ = model.classes[order], turn @ coef, turn @ intercept
    classifier.n_features_in_ = coef.shape[1]
    return classifier
