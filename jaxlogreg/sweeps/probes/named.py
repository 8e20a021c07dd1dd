"""The sets of features and the targets of a study, in whatever container they come."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.inputs.numbers import in_narwhals, is_frame, is_pandas, some_of, to_array


class Named(NamedTuple):
    """Some sets of features, or some targets. Each is fetched only when it is needed, since it may be in a file."""

    names: list[Hashable]  # positions, if they were given none
    at: Callable[[int], Any]
    has_names: bool

    @classmethod
    def of_features(cls, X: Any) -> "Named":
        """Read a dict of matrices, an (L, N, D) array, a list of matrices, or one matrix."""
        if callable(X):
            raise ValueError("sweep_many takes no stream: give an array, which may be mapped from a file")
        if isinstance(X, Mapping):
            return cls._of_a_dict(X, "X")
        is_a_list_of_matrices = isinstance(X, list | tuple) and len(X) > 0 and len(shape_of(X[0])) == 2
        if is_a_list_of_matrices or len(getattr(X, "shape", ())) == 3:
            return cls._numbered(len(X), X.__getitem__, "X")
        return cls._numbered(1, lambda _: X, "X")

    @classmethod
    def of_targets(cls, Y: Any) -> "Named":
        """Read a dict of vectors, a frame, an (N, T) array, or one vector."""
        if isinstance(Y, Mapping):
            return cls._of_a_dict(Y, "Y")
        if is_frame(Y):
            names = list(Y.columns if is_pandas(Y) else in_narwhals(Y).columns)
            if len(set(names)) < len(names):
                raise ValueError(f"Y has more than one column of some name: {some_of(names)}")
            return cls._of_a_dict({name: Y[name] for name in names}, "Y")
        if len(shape := shape_of(Y)) == 1:
            name = getattr(Y, "name", None)  # of a series
            return cls._of_a_dict({name: Y}, "Y") if name else cls._numbered(1, lambda _: Y, "Y")
        if len(shape) != 2:
            raise ValueError(f"Y must be a vector, an (N, T) array, a frame or a dict, but has shape {shape}")
        # A list may have words in one column and numbers in another, which NumPy would turn into words.
        table = Y if isinstance(Y, np.ndarray) else np.array(Y, object) if isinstance(Y, list) else to_array(Y, "Y")
        return cls._numbered(shape[1], lambda index: table[:, index], "Y")

    def in_the_order_of(self, names: Sequence[Hashable], has_names: bool, what: str) -> "Named":
        """Return the same items for further rows of a study. They are matched by name if both sides have names."""
        if not (has_names and self.has_names):
            if len(self.names) != len(names):
                raise ValueError(f"the study has {len(names)} {what}, and these rows have {len(self.names)}")
            return Named(list(names), self.at, has_names)
        if lacking := [name for name in names if name not in self.names]:
            raise ValueError(f"these rows lack the study's {what} {some_of(lacking)}")
        return Named(list(names), lambda index: self.at(self.names.index(names[index])), has_names)

    @classmethod
    def _of_a_dict(cls, items: Mapping[Any, Any], argument: str) -> "Named":
        keys = list(items)
        names = [key.item() if isinstance(key, np.generic) else key for key in keys]
        return cls._numbered(len(keys), lambda index: items[keys[index]], argument)._replace(
            names=names, has_names=True
        )

    @classmethod
    def _numbered(cls, count: int, at: Callable[[int], Any], argument: str) -> "Named":
        if not count:
            raise ValueError(f"{argument} is empty")
        return cls(list(range(count)), at, has_names=False)


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, a frame, a column or a nested list, without reading an array."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return np.array(value, object).shape if isinstance(value, list | tuple) else np.shape(value)
