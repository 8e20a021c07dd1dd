"""That the processes of a distributed fit have asked for the same one."""

import re
import zlib
from dataclasses import is_dataclass
from typing import Any

import jax
import numpy as np

from jaxlogreg.data.hosts import Gather
from jaxlogreg.solvers.request import Request


def check_agreement(request: Request, gather: Gather) -> None:
    """Processes that took different steps would wait for each other for ever. An optimiser's own numbers are unseen."""

    def described(name: str, value: Any) -> str:
        if name in ("sample_weight", "mesh"):
            return ""
        if name in ("offset", "validation", "trials", "clusters"):  # each has its own rows
            return str(value is None)
        leaves = jax.tree.leaves(getattr(value, "params", vars(value) if is_dataclass(value) else value))
        return re.sub(r" at 0x[0-9a-f]+", "", repr([np.asarray(leaf).tolist() for leaf in leaves]))

    own = {name: zlib.crc32(described(name, value).encode()) for name, value in vars(request).items()}
    everyone = gather(own)
    if differing := [name for name in own if any(other[name] != own[name] for other in everyone)]:
        raise ValueError(f"the processes disagree about {', '.join(differing)}: each must pass the same keywords")
