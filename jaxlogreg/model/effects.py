"""Average marginal effects, with errors by the delta method.

Each is a weighted sum over rows of probabilities, or of their slopes. So is its derivative in the parameters, and X is
read a slice at a time. For two classes only the event's probability is followed, so K is then 1.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from jaxlogreg.data.block import Block
from jaxlogreg.inputs.encoding import Column, Formula, indicator_of, level_name
from jaxlogreg.inputs.features import refuse_non_finite
from jaxlogreg.inputs.numbers import finite_numbers, some_of
from jaxlogreg.inputs.terms import as_python_reads, names_in
from jaxlogreg.matrix.host import Codes, HostMatrix, as_matrix, slices
from jaxlogreg.model.predictor import Predictor
from jaxlogreg.model.summary import estimates
from jaxlogreg.objective.arguments import check_per_row
from jaxlogreg.objective.likelihoods import likelihood_for
from jaxlogreg.objective.params import joined

_CELLS = 1 << 18  # of a slice's rows and what is computed for them, which then stay in cache
_NUDGE = 1e-5  # of a variable's size, for a formula's slopes


class _Effect(NamedTuple):
    value: np.ndarray  # (K,)
    derivative: np.ndarray  # (K, K, D + 1)

    def minus(self, other: "_Effect") -> "_Effect":
        return _Effect(self.value - other.value, self.derivative - other.derivative)


def marginal_effects(model: Predictor, X: Any, level: float, sample_weight: Any, offset: Any) -> dict[str, np.ndarray]:
    root, (matrix, offset, _) = model.posterior._root, model._read(X, offset)
    if model.posterior.aliased.any():
        aliased = np.array(model.feature_names)[model.posterior.aliased[:-1]].tolist()
        raise ValueError(
            f"the data say nothing of the aliased {some_of(aliased)}, on which the effects depend: "
            "drop that column or term, or merge the levels of an empty cell"
        )
    sample_weight = _trials_of(model, X) if sample_weight is None else sample_weight
    weight = (
        np.ones(matrix.shape[0]) if sample_weight is None else finite_numbers(sample_weight, "sample_weight", False)
    )
    check_per_row("sample_weight", weight, matrix)
    if not weight.any():
        raise ValueError("marginal effects are means over the rows of X, and there are none with any weight")
    averager = _Averager(model, weight / weight.sum(), offset)
    effects = _of_variables(averager, X) if model._encoding.formula else _of_features(averager, matrix)

    terms, values, variances = [], [], []
    for term, (value, derivative) in effects:
        flat = derivative.reshape(len(value), -1)
        terms.append(term)
        values.append(value)
        variances.append(((flat @ root) ** 2).sum(1))
    classes, stderr = model.classes if model.coef.ndim == 2 else None, np.sqrt(np.transpose(variances)).ravel()
    return estimates(terms, classes, "effect", np.transpose(values).ravel(), stderr, level)


def _trials_of(model: Predictor, X: Any) -> Any:
    """Return each row's trials, for a fit to counts: a row stands for that many."""
    if not model.statistics.counts:
        return None
    if formula := model._encoding.formula:
        from jaxlogreg.inputs.formula import response
        from jaxlogreg.inputs.frames import Frame

        with contextlib.suppress(ValueError):  # X need not have the columns
            frame = Frame(X)
            frame.require([formula.trials] if formula.trials else [])
            trials = (
                frame.labels(formula.trials) if formula.trials else response(formula.text, frame, formula.context)[1]
            )
            if trials is not None:
                return trials
    raise ValueError("the fit was to counts: pass each row's trials as sample_weight, or ones to count each row once")


@dataclass(frozen=True)
class _Averager:
    model: Predictor
    weight: np.ndarray  # they sum to 1
    offset: np.ndarray | None

    def probability(self, X: HostMatrix, factor: Any = 1) -> _Effect:
        """Its mean, with each row's weight times `factor`."""
        value, derivative = np.zeros(()), np.zeros(())
        for block, p, slopes in self._blocks(X, self.weight * factor, rank=2):
            value, derivative = value + p @ block.weight, derivative + block.transposed_times(slopes * block.weight)
        return _Effect(value, derivative)

    def slopes(self, X: HostMatrix) -> _Effect:
        """The mean of ∂p_k / ∂z_l, which is (K, K), and its derivative."""
        value, derivative = np.zeros(()), np.zeros(())
        for block, p, slopes in self._blocks(X, self.weight, rank=3):
            own = np.eye(len(p))[:, :, None, None] - p[None, :, None]
            bends = own * slopes[:, None] - p[:, None, None] * slopes[None]
            value, derivative = value + slopes @ block.weight, derivative + block.transposed_times(bends * block.weight)
        return _Effect(value, derivative)

    def _blocks(self, X: HostMatrix, weight: np.ndarray, rank: int) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """(some rows, their probabilities p, ∂p / ∂z)"""
        theta, likelihood = np.atleast_2d(joined(self.model.params)), likelihood_for(len(self.model.classes))
        count = len(theta)
        for start, rows in slices(X, _CELLS, beside=count**rank):
            own = slice(start, start + rows.shape[0])
            offset = None if self.offset is None else self.offset[own].T
            block = Block(as_matrix(rows).centred(None, float), None, weight[own], offset)
            with np.errstate(invalid="ignore"):
                z = block.log_odds(theta)
            if not np.isfinite(z).all():
                refuse_non_finite(rows, self.model._encoding, start)
            p = likelihood.probabilities(z)[-count:]
            yield block, p, p[:, None] * (np.eye(count)[:, :, None] - p)


def _of_features(averager: _Averager, X: HostMatrix) -> Iterator[tuple[str, _Effect]]:
    model, place, category = averager.model, 0, 0
    coef, slopes = np.atleast_2d(model.coef), averager.slopes(X)
    for column in model._encoding.columns or map(Column, model.feature_names):
        if column.levels is None:
            derivative = np.einsum("klmd,l->kmd", slopes.derivative, coef[:, place])
            derivative[:, :, place] += slopes.value
            yield column.name, _Effect(slopes.value @ coef[:, place], derivative)
        else:
            assert isinstance(X, Codes)
            reference = averager.probability(X.with_level(category, X.n_columns))
            for code, name in enumerate(column.feature_names, place):
                yield name, averager.probability(X.with_level(category, code)).minus(reference)
            category += 1
        place += len(column.feature_names)


def _of_variables(averager: _Averager, X: Any) -> Iterator[tuple[str, _Effect]]:
    """The formula is evaluated again with each variable changed."""
    from jaxlogreg.inputs.formula import design_of, reference_of, table_of
    from jaxlogreg.inputs.frames import Frame

    encoding = averager.model._encoding
    formula, given = cast(Formula, encoding.formula), Frame(X, encoding.fills)
    frame, kinds = table_of(encoding, given), formula.kinds
    for name, levels in formula.variables.items():

        def at(value: Any, name: str = name) -> np.ndarray:
            column = frame[name].copy()
            column[:] = value
            return design_of(formula, frame.assign(**dict.fromkeys([name, as_python_reads(name)], column)))

        if not levels and (kinds[name].kind == "binary" or frame[name].dtype == bool):
            one, zero = np.array([1, 0], frame[name].dtype)
            yield (
                name + "[True]" * (name in given.names and given.is_truth(name)),
                averager.probability(at(one)).minus(averager.probability(at(zero))),
            )
            continue
        if levels := levels or list(kinds[name].levels):
            first = reference_of(name, levels, encoding)
            reference = averager.probability(at(first))
            for level in (level for level in levels if level != first):
                yield f"{name}[{level_name(level)}]", averager.probability(at(level)).minus(reference)
            continue
        if frame[name].dtype.kind not in "iuf":
            raise ValueError(
                f"{name!r} is neither a number nor a category in the formula, so it has no marginal effect"
            )
        low, high = _either_side(frame[name].to_numpy(float))
        below, above = at(low), at(high)
        if _steps(below, above, np.array(formula.terms), name, averager.model.feature_names):
            raise ValueError(
                f"{name!r} enters the formula by a step, which has no slope: make that a column of its own"
            )
        yield name, averager.probability(above, 1 / (high - low)).minus(averager.probability(below, 1 / (high - low)))


def _either_side(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A little below and above, but not beyond the least and the greatest, where a spline may end."""
    scale = values.std() or abs(values).max() or 1
    nudge = np.maximum(_NUDGE * np.clip(abs(values), 1e-3 * scale, scale), 1e-10 * abs(values))
    ends = (values.min(), values.max()) if np.ptp(values) else (-np.inf, np.inf)
    return np.clip(values - nudge, *ends), np.clip(values + nudge, *ends)


def _steps(below: np.ndarray, above: np.ndarray, terms: np.ndarray, name: str, features: list[str]) -> bool:
    """Whether a term that reads the variable jumps with it, or does not move at all."""
    moves, sizes = abs(above - below).max(0), abs(above).max(0) + abs(below).max(0)
    reads = np.array([name in names_in(each) and each != indicator_of(name) for each in features]) & (sizes > 0)
    return any(
        not moves[own].any() or (moves[own] > 0.1 * sizes[own]).any()
        for term in set(terms[reads])
        if (own := terms == term).any()
    )
