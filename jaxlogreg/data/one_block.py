"""A few dense rows inside a traced fit. They are held as one block, so that a pass needs no loop."""

from dataclasses import replace
from typing import Any

from jaxlogreg.arrays import in_dtype, pytree, static
from jaxlogreg.data.block import Term, WithDesign
from jaxlogreg.data.rows import Rows
from jaxlogreg.runtime import costs
from jaxlogreg.runtime.placement import Placement


@pytree
class OneBlock:
    """The part of `Data` that a fit needs if it draws no sample. The design is formed once, before the fit's loop."""

    block: WithDesign
    placement: Placement = static()

    @staticmethod
    def suits(rows: Rows) -> bool:
        """Return whether the rows are few enough for one block, and no particular precision was asked for."""
        n_rows, n_features = rows.shape
        cells = n_rows * (n_features + 1) * rows.outputs
        return cells <= costs.MOST_CELLS_IN_ONE_TRACED_BLOCK and rows.placement.precision is None

    @classmethod
    def of(cls, rows: Rows) -> "OneBlock":
        return cls(WithDesign.of(rows.whole()), rows.placement)

    @property
    def with_design(self) -> WithDesign:
        """A copy of the block, so that what it caches inside one loop or branch is never used in another."""
        return replace(self.block)

    @property
    def shape(self) -> tuple[int, int]:
        return self.block.X.shape

    @property
    def intercept(self) -> bool:
        return bool(self.block.constant)

    def total(self, term: Term, *args: Any, gram: int = 0) -> Any:
        return term(self.with_design, *in_dtype(args, self.placement.dtype))
