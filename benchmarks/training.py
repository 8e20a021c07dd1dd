"""Training runs beside hand-written loops in optax and PyTorch: a fresh process's first call, and a repeat.

All train the same runs from zero, with a training and a held-out loss after each epoch. Their shuffles differ, so the
least held-out losses are shown side by side.
"""

import os
import sys
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

import jaxlogreg as jlr
from benchmarks import device_data
from benchmarks.harness import apart, best_time, chosen_sections, clocked, compared, markdown, start_pytorch
from benchmarks.training_peers import OPTIMISERS, Study, with_optax, with_pytorch


def with_jaxlogreg(study: Study, train: Any, held_out: Any) -> np.ndarray:
    make = OPTIMISERS[study.optimiser]
    run = {"validation": held_out, "epochs": study.epochs, "reduction": "mean", "lazy": sparse.issparse(train[0])}
    if len(study.rates) == len(study.batch_sizes) == study.seeds == 1:
        model = jlr.fit(*train, solver=make(*study.rates), batch_size=study.batch_sizes[0], **run)
        return model.validation_history["log_loss"][-1:]
    grid = {"learning_rate": study.rates, "batch_size": study.batch_sizes, "seed": range(study.seeds)}
    return jlr.sweep(*train, grid, solver=make, history="epoch", refit=False, **run).scores["log_loss"]


CONTENDERS = {"jaxlogreg": with_jaxlogreg, "optax": with_optax, "PyTorch": with_pytorch}


def halves(data: str | dict[str, int]) -> tuple[Any, Any]:
    """Return (four fifths of the rows, the rest). `data` names a real data set, or sizes one made on the device."""
    if isinstance(data, str):
        from benchmarks import real_data  # `make qualify` runs without what it needs

        X, y = getattr(real_data, data)()
        X, y = X.astype(np.float32), y.astype(np.int32)
    else:
        X, y = device_data.problem(**data)
    fifth = np.arange(len(y)) % 5 == 4
    return (X[~fifth], y[~fifth]), (X[fifth], y[fifth])


def contend(
    name: str, data: Any, optimiser: str, rates: list[Any], epochs: int, batch_sizes: Any = (), seeds: int = 1
) -> tuple[float, float, float]:
    """Return (a first call's seconds, a repeat's, the least held-out loss). `rates` is (lowest, highest, how many)."""
    warnings.simplefilter("ignore")
    if name == "PyTorch":
        start_pytorch()
    train, held_out = clocked(lambda: halves(data))[1]
    classes, sizes = int(train[1].max()) + 1, tuple(batch_sizes) or (len(train[1]),)
    study = Study(optimiser, tuple(np.geomspace(*rates).tolist()), sizes, epochs, seeds, classes if classes > 2 else 1)
    first, losses = clocked(lambda: CONTENDERS[name](study, train, held_out))
    return first, best_time(lambda: CONTENDERS[name](study, train, held_out)), float(np.nanmin(losses))


def race(title: str, **settings: Any) -> dict[str, Any]:
    names = [name for name in CONTENDERS if name != "PyTorch" or find_spec("torch")]
    results = {name: apart(contend, name, **settings) for name in names}
    print(title, results, file=sys.stderr)
    first, repeat, loss = results.pop("jaxlogreg")
    their_first, their_repeat, their_loss = np.min(list(results.values()), axis=0).tolist()
    return {
        "study": title,
        "fastest peer": min(results, key=lambda name: results[name][1]),
        **compared((their_first, their_repeat), (first, repeat)),
        "its least loss": their_loss,
        "our least loss": loss,
    }


if __name__ == "__main__":
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    studies = chosen_sections(__doc__)
    print(markdown("Seconds to train", [race(title, **settings) for title, settings in studies.items()]))
