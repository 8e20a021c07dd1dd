"""Logistic regression on JAX. The public names are listed in `jaxlogreg.api`."""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

__version__ = "0.1.0"

# The command line's --help must not wait for JAX. So under `python -m` and `jaxlogreg`, names load on first use.
if _typing.TYPE_CHECKING or _os.path.basename(_sys.argv[0] if _sys.argv else "") not in ("-m", "jaxlogreg"):
    from jaxlogreg.api import *  # noqa: F403
    from jaxlogreg.api import __all__ as __all__
else:

    def __getattr__(name: str) -> _typing.Any:
        if name[0] != "_" or name == "__all__":
            api = _importlib.import_module("jaxlogreg.api")
            if name in (*api.__all__, "__all__"):
                return getattr(api, name)
        raise AttributeError(f"module 'jaxlogreg' has no attribute {name!r}")
