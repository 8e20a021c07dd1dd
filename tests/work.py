"""Meters for the work that a call does."""

import contextlib
from collections import Counter
from unittest import mock

from jaxlogreg.data.rows import Rows
from jaxlogreg.members import count_members


def cells_read(call, *patches):
    """term's name -> the cells of X that it has read, once for each member. Float32 passes are also counted apart."""
    cells, total = Counter(), Rows.total

    def counting(rows, term, *args, **options):
        count = rows.shape[0] * rows.shape[1] * count_members(rows, args)
        cells.update({term.__name__: count, f"{term.__name__} in {rows.dtype}": count})
        return total(rows, term, *args, **options)

    with contextlib.ExitStack() as stack:
        for patch in (mock.patch.object(Rows, "total", counting), *patches):
            stack.enter_context(patch)
        call()
    return cells


def calls_of(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
