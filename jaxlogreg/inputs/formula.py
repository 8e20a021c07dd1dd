"""Formulas. The frame reader decides what each column is, once, and formulaic sees only what it has made of them.

That is float64 numbers, and categories with the training rows' levels. This module is loaded only when it is used.
"""

import ast
import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from jaxlogreg.inputs.encoding import MISSING, Column, Encoding, Formula, Variable, indicator_of, level_name
from jaxlogreg.inputs.frames import Frame
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.inputs.terms import Expression, as_python_reads, called, names_in, sides, with_keywords_quoted
from jaxlogreg.interface.warning import callers_frame, warn

MOST_CELLS = 2**28  # of a design with over a thousand features: it is dense, and formulaic makes several copies


def callers_names(text: str) -> dict[str, Any]:
    frame = callers_frame()[1]
    scope = {} if frame is None else frame.f_globals | dict(frame.f_locals)
    return {name: scope[name] for name in set(re.findall(r"\w+", text)) & scope.keys() - TRANSFORMS.keys()}


def response(
    text: str, frame: Frame, context: Mapping[str, Any], event: Any = None, further: bool = True
) -> tuple[Any, Any]:
    """Return (y, trials), or None for what the left side does not give. Two parts count successes and failures.

    The left side is arithmetic, and not the algebra of terms. `further` rows are any but the fit's own.
    """
    if not (left := sides(text)[0]):
        return None, None
    with _explained(text):
        words = (rf"`{word}`" if word in frame.names else word for word in map(str.strip, left.split("+")))
        code = f"`{left}`" if left in frame.names else left if "(" in left or "`" in left else " + ".join(words)
        code = re.sub(r"^(as\.)?factor\(", "C(", code).replace("{", "I(").replace("}", ")")
        expression = Expression.of(with_keywords_quoted(code, frame.names), context)
        tree, parts = expression.tree, [expression.tree]
        if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Add):
            parts = [tree.left, tree.right]
        elif isinstance(tree, ast.Call) and called(tree) == "cbind":
            parts = tree.args
        if len(parts) > 2 or (len(parts) == 2 and isinstance(getattr(parts[0], "op", None), ast.Add)):
            raise ValueError("its left side has more than two columns: give labels, or successes + failures")
        values = [_of_the_left(part, expression, frame, context, event, further) for part in parts]
        if len(values) == 1 and values[0].shape[1:] == (2,):
            values = list(values[0].T)
        return values[0], values[0].astype(float) + values[1].astype(float) if len(values) == 2 else None


def _of_the_left(
    node: ast.expr, whole: Expression, frame: Frame, context: Mapping[str, Any], event: Any, further: bool
) -> np.ndarray:
    if isinstance(node, ast.Call) and called(node) == "C":
        if len(node.args) + len(node.keywords) > 1:
            raise ValueError("its left side takes no contrasts or levels: say which class is modelled with event=")
        node = node.args[0]
    in_frame = {as_python_reads(name): name for name in frame.names} | {name: name for name in frame.names}
    if name := in_frame.get(whole.column(node) or ""):
        if not further and event is None and len(order := frame.declared_order(name)) == 2 and order != sorted(order):
            warn(
                f"The event is {order[0]!r}, the later in sorted order. R's would be {order[1]!r}: choose with event=."
            )
        return frame.labels(name)
    uses = Expression(node, whole.quoted).uses()
    ways = {in_frame[name]: {way for each, way in uses if each == name} for name, _ in uses if name in in_frame}
    table = _table(frame, {name: frame.variable(name, used) for name, used in ways.items()})
    names = {plain: table[name] for plain, name in whole.quoted.items() if name in table} | dict(table.items())
    values = np.asarray(_evaluated(code := ast.unparse(node), names, context, {}))
    if further and names and _needs_other_rows(code, pd.DataFrame(names), context, {}):
        raise ValueError("its left side depends on the other rows, so further rows need their labels given as y")
    return values.astype(float) if values.dtype == bool else values


def learn(text: str, frame: Frame, context: Mapping[str, Any], trials: Any) -> tuple[np.ndarray, Encoding]:
    """Return X without the intercept's column, and the encoding that keeps the frame's kinds, levels and knots."""
    context = {
        name: copy.deepcopy(value) if isinstance(value, np.ndarray | list | dict | set | pd.Series) else value
        for name, value in context.items()
    }
    with _explained(text):
        right = _right_side(text, frame.names)
        ways = _ways_of_use(right, context)
        used = {name: ways.get(name) or ways.get(as_python_reads(name)) for name in frame.names}
        kinds = {name: frame.variable(name, way) for name, way in used.items() if way}
        fills = {name: fill for name, fill in frame.fills.items() if name in kinds}
        for name in (indicator_of(name) for name in fills if kinds[name].kind in ("number", "binary", "truth")):
            text, ways[name], kinds[name] = f"{text} + `{name}`", {"term"}, Variable("binary")
            right = _right_side(text, frame.names)
        table = _table(frame, kinds)
        _check_size(right, kinds, len(table))
        context = {name: value for name, value in context.items() if name in ways and name not in kinds} | {
            name: value for name, value in context.items() if re.search(rf"\b{name}\s*\(", sides(text)[1])
        }
        matrix = formulaic.ModelSpec(right, output="numpy", na_action="raise").get_model_matrix(table, context=context)
        spec = matrix.model_spec
        categories = {
            name: [_whole(level) for level in state["categories"]]
            for name, (kind, state) in spec.encoder_state.items()
            if kind == Factor.Kind.CATEGORICAL and "categories" in state
        }
        _refuse_new_levels(categories, table, context, spec.transform_state)
        of_all_rows = [code for code in _codes(right) if _needs_other_rows(code, table, context, spec.transform_state)]
    written = {name: place for place, name in enumerate(ways)}

    def place_among_effects(name: str) -> tuple[bool, int]:
        return kinds[name].kind != "number" or bool(_levels(name, categories)), written.get(name, 0)

    formula = Formula(
        text,
        frame.names,
        variables={name: _levels(name, categories) for name in sorted(kinds, key=place_among_effects)},
        intercept=any(term == "1" for term in spec.term_indices),
        terms=[place for place, (term, own) in enumerate(spec.term_indices.items()) if term != "1" for _ in own],
        transforms=dict(spec.transform_state),
        categories=categories,
        context=context,
        kinds=kinds,
        of_all_rows=of_all_rows,
        trials=trials if isinstance(trials, str) else None,
    )
    refuse_other_rows(formula)
    written_out = _without_intercept(spec, np.array(spec.column_names, object))
    names = [re.sub(r"(\[(?:[A-Z]\.)?-?\d+)\.0\]", r"\1]", name) for name in written_out]  # 2 and 2.0 are one level
    encoding = Encoding.of(list(map(Column, names)), formula=formula, fills=fills)
    return _without_intercept(spec, np.asarray(matrix, float)), encoding


def design(encoding: Encoding, frame: Frame) -> np.ndarray:
    """Return X for further rows. It is zero in those that are unusable."""
    formula = cast(Formula, encoding.formula)
    refuse_other_rows(formula)
    table = table_of(encoding, frame)
    for code, levels in formula.categories.items() if frame.unseen == "nan" else ():
        if code not in table and (usable := ~frame.unusable).any():
            values = _evaluated(code, table[usable], formula.context, formula.transforms)
            frame.unusable[usable] = ~pd.Series(values).isin(levels)
    if (usable := ~frame.unusable).all():
        return design_of(formula, table)
    X = np.zeros((frame.n_rows, encoding.n_features))
    X[usable] = design_of(formula, table[usable].reset_index(drop=True)) if usable.any() else 0
    return X


def table_of(encoding: Encoding, frame: Frame) -> pd.DataFrame:
    """Return the formula's variables, each read as it was at the fit."""
    formula = cast(Formula, encoding.formula)
    frame.require(list(formula.variables))
    kinds = formula.kinds
    wanted = [name for name in kinds if kinds[name].levels and frame.unseen == "reference"]
    return _table(frame, kinds, {name: reference_of(name, kinds[name].levels, encoding) for name in wanted})


def reference_of(name: str, levels: Sequence[Any], encoding: Encoding) -> Any:
    """Return the level of a variable that has no feature of its own, or else the first."""
    factors = (feature.rpartition("[T.") for feature in encoding.feature_names if ":" not in feature)
    own = {level[:-1] for factor, _, level in factors if factor == name or name in names_in(factor)}
    return next((level for level in levels if level_name(level) not in own), levels[0])


def design_of(formula: Formula, table: pd.DataFrame) -> np.ndarray:
    with _explained(formula.text):
        _refuse_new_levels(formula.categories, table, formula.context, formula.transforms)
        matrix = spec_of(formula).get_model_matrix(table, context=formula.context)
    return _without_intercept(matrix.model_spec, np.asarray(matrix, float))


def spec_of(formula: Formula) -> Any:
    states = {name: (Factor.Kind.CATEGORICAL, {"categories": levels}) for name, levels in formula.categories.items()}
    right, transforms = _right_side(formula.text, formula.columns), copy.deepcopy(formula.transforms)
    return formulaic.ModelSpec(
        right, output="numpy", na_action="raise", transform_state=transforms, encoder_state=states
    )


def term_names(formula: Formula) -> list[str]:
    """Return the name of each term, in the order that `Formula.terms` numbers them."""
    return list(map(str, _right_side(formula.text, formula.columns)))


def _right_side(text: str, columns: list[str]) -> Any:
    left, right = sides(text)
    right = with_keywords_quoted(right, columns)
    rest = [name for name in columns if name != left and name not in names_in(left)]
    parsed = formulaic.Formula.from_spec(f"_left ~ {right}", context={"__formulaic_variables_available__": rest}).rhs
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError("it has several parts, and a fit takes one")
    return parsed


def _codes(right: Any) -> list[str]:
    """Return the factors that are Python, and not only a column's name."""
    factors = (factor for term in right for factor in term.factors)
    return list(dict.fromkeys(factor.expr for factor in factors if factor.eval_method == Factor.EvalMethod.PYTHON))


def _ways_of_use(right: Any, context: Mapping[str, Any]) -> dict[str, set[str]]:
    """Return name -> "term" if it stands alone, and the ways of `Expression.uses`."""
    ways = defaultdict(set)
    for factor in (factor for term in right for factor in term.factors):
        if factor.eval_method == Factor.EvalMethod.LOOKUP:
            ways[factor.expr].add("term")
        elif factor.eval_method == Factor.EvalMethod.PYTHON:
            for name, way in Expression.of(factor.expr, context).uses():
                ways[name or ""].add(way)
    return ways


def _table(frame: Frame, kinds: Mapping[str, Variable], references: Mapping[str, Any] = {}) -> pd.DataFrame:
    def column(name: str, variable: Variable) -> Any:
        if variable.kind == "category":
            reference = variable.levels.index(references[name]) if name in references else 0
            codes = frame.places(name, variable.levels, reference)
            return pd.Categorical.from_codes(codes, variable.levels, variable.ordered)
        return frame.values(name, variable.kind)

    columns = {name: column(name, variable) for name, variable in kinds.items()}
    return pd.DataFrame({as_python_reads(name): own for name, own in columns.items()} | columns, range(frame.n_rows))


def _evaluated(code: str, columns: Any, context: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
    scope = TRANSFORMS | dict(context) | dict(columns.items())
    scope["Q"] = scope.__getitem__
    try:
        values = stateful_eval(code, scope, None, copy.deepcopy(dict(state)), None)
    except Exception as error:  # of any kind, from code that is not ours
        raise ValueError(f"{code} cannot be evaluated: {type(error).__name__}: {error}") from error
    values = getattr(values, "__wrapped__", values)
    return np.column_stack([*values.values()]) if isinstance(values, dict) else values


def _refuse_new_levels(categories: Mapping[str, list[Any]], table: Any, context: Any, state: Any) -> None:
    """formulaic only warns of a level that it has not seen, and takes it for the reference."""
    for code, levels in categories.items():
        values = table[code] if code in table else _evaluated(code, table, context, state)
        if new := set(pd.unique(pd.Series(values)).tolist()) - set(levels):
            if MISSING in new:
                raise ValueError(f"{code} has gaps: add {MISSING!r} to its levels, or make the term a column")
            raise ValueError(
                f"{code} has levels that the fit never saw: {some_of(list(map(_whole, new)))}. "
                "A prediction takes unseen='nan'; for unseen='reference', make the term a column."
            )


def _needs_other_rows(code: str, table: pd.DataFrame, context: Any, state: Any) -> bool:
    """Return whether a factor changes when it is evaluated on half the rows, or on one of its extremes alone."""
    whole = np.asarray(_evaluated(code, table, context, state))
    numbers = whole.dtype.kind in "biuf"
    first, halves = whole.reshape(len(table), -1)[:, 0], np.array_split(np.arange(len(table)), min(len(table), 2))
    extremes = {0, len(table) - 1, *([int(first.argmin()), int(first.argmax())] if numbers else [])}
    for rows in [*(np.array([row]) for row in extremes), *halves]:
        try:
            apart = np.asarray(_evaluated(code, table.iloc[rows].reset_index(drop=True), context, state))
        except ValueError:
            return True
        own = whole[rows]
        if apart.shape != own.shape:
            return True
        if not (np.allclose(apart, own, 1e-6, 1e-12, equal_nan=True) if numbers else (apart == own).all()):
            return True
    return False


def refuse_other_rows(formula: Formula) -> None:
    for code in formula.of_all_rows:
        raise ValueError(
            f"in {code}, a row's value depends on the other rows, so predictions would be wrong: use center(), scale() "
            "or bs(), which remember what they learn, or make it a column of the frame"
        )


def _check_size(right: Any, kinds: Mapping[str, Variable], n_rows: int) -> None:
    def n_levels(code: str) -> int:
        inside = names_in(code)[:1] if code.startswith("C(") else [code]
        return max((len(kinds[name].levels) for name in inside if name in kinds), default=1) or 1

    width, widest = max(
        ((math.prod(n_levels(each.expr) for each in term.factors), term) for term in right),
        key=lambda pair: pair[0],
        default=(0, ""),
    )
    if width > 1000 and width * n_rows > MOST_CELLS:
        raise ValueError(
            f"{widest} makes {width:,} dense columns of {n_rows:,} rows, and the limit is {MOST_CELLS:,} cells: "
            "pass the frame itself to fit, which keeps levels as codes"
        )


def _whole(level: Any) -> Any:
    return int(level) if isinstance(level, float) and level.is_integer() else level


def _levels(name: str, categories: dict[str, list[Any]]) -> list[Any] | None:
    """Return the levels of a column that is a factor as it stands, or inside C()."""
    quoted = rf"(`?{re.escape(name)}`?|Q\(.{re.escape(name)}.\))"
    itself = re.compile(rf"{re.escape(name)}|{quoted}|C\({quoted}[,)].*")
    return next((levels for factor, levels in categories.items() if itself.fullmatch(factor)), None)


def _without_intercept(spec: Any, array: np.ndarray) -> np.ndarray:
    return np.delete(array, [i for term, columns in spec.term_indices.items() if term == "1" for i in columns], axis=-1)


@contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (FormulaicError, SyntaxError, TypeError, ValueError) as error:
        plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("\n")[0]
        raise ValueError(f"in the formula {text!r}: {plain}") from error
