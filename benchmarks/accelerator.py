"""Throughput on the default device, with the data already there. It runs unchanged on a CPU."""

import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogreg as jlr
from benchmarks import workloads
from benchmarks.harness import best_time, chosen_sections, clocked, print_table, time_to_accuracy
from jaxlogreg.data.table import Form, Table
from jaxlogreg.objective.likelihoods import Bernoulli
from jaxlogreg.objective.sums import loss_and_gradient


def on_device(rows: int, columns: int, dtype: str = "float32") -> tuple[Any, Any]:
    X, y = workloads.dense(rows, columns)
    return jax.block_until_ready((jnp.asarray(X, dtype), jnp.asarray(y, np.int8)))


def compile_and_run(run: Callable[[], Any]) -> tuple[float, float]:
    """Compile time is the first call's, less a later call's."""
    jax.clear_caches()
    first = clocked(run)[0]
    later = best_time(run)
    return max(first - later, 0.0), later


def passes(
    rows: list[int], columns: list[int], precisions: list[list[str]], bandwidth_bytes: int
) -> list[dict[str, Any]]:
    """One evaluation of the loss and its gradient, counting X once, and a whole fit."""
    array = jnp.ones(bandwidth_bytes // 4, np.float32)
    add_up = jax.jit(jnp.sum)
    bandwidth, table = array.nbytes / compile_and_run(lambda: add_up(array))[1], []
    for n, d, (dtype, precision) in itertools.product(rows, columns, precisions):
        X, y = on_device(n, d, dtype)
        data, theta = Table(X, np.asarray(y)).place(Form(np.dtype(np.float32), 2, precision=precision)), np.zeros(d + 1)
        data = data.centred(data.typical_row())
        _, seconds = compile_and_run(lambda: data.total(loss_and_gradient, Bernoulli(), theta))  # noqa: B023
        compiling, fitting = compile_and_run(lambda: jlr.fit(X, y, l2=1.0, precision=precision))  # noqa: B023
        shape = {"dtype": dtype, "precision": precision, "rows": n, "columns": d}
        speeds = {
            "pass s": seconds,
            "rows/s": n / seconds,
            "GB/s": X.nbytes / seconds / 1e9,
            "device GB/s": bandwidth / 1e9,
        }
        table.append(shape | speeds | {"fit compile s": compiling, "fit s": fitting})
    return table


def minibatches(rows: int, columns: int, batch_sizes: list[int], steps: int) -> list[dict[str, Any]]:
    (X, y), table = on_device(rows, columns), []
    for size in batch_sizes:
        keywords = {"solver": optax.adam(0.01), "batch_size": size, "max_steps": steps, "tol": 0}
        compiling, seconds = compile_and_run(lambda: jlr.fit(X, y, **keywords))  # noqa: B023
        speeds = {"rows/s": steps * size / seconds, "GB/s": steps * size * columns * 4 / seconds / 1e9}
        table.append({"batch size": size, "compile s": compiling, "run s": seconds} | speeds)
    return table


def members(rows: int, columns: int, counts: list[int]) -> list[dict[str, Any]]:
    (X, y), table = on_device(rows, columns), []
    for count in counts:
        grid = {"l2": np.geomspace(1e-2, 1e4, count)}
        compiling, seconds = compile_and_run(lambda: jlr.sweep(X, y, grid, refit=False, tol=1e-6))  # noqa: B023
        table.append({"members": count, "compile s": compiling, "run s": seconds, "fits/s": count / seconds})
    return table


@jax.jit
def plain_optax(X: Any, y: Any, steps: int) -> jlr.Params:
    def loss(params: jlr.Params) -> Any:
        z = jnp.matmul(X, params.coef, precision="highest") + params.intercept
        return optax.sigmoid_binary_cross_entropy(z, y).sum() + (params.coef**2).sum() / 2

    def step(_: int, carry: Any) -> Any:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optax.lbfgs().update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    start = jlr.Params(jnp.zeros(X.shape[1]), jnp.zeros(()))
    return jax.lax.fori_loop(0, steps, step, (start, optax.lbfgs().init(start)))[0]


def torch_contenders(X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    rows, labels = torch.tensor(X, device=device), torch.tensor(y, dtype=torch.float32, device=device)

    def lbfgs(steps: int) -> Any:
        theta = torch.zeros(X.shape[1] + 1, device=device, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [theta], max_iter=steps, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def closure() -> Any:
            optimiser.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                rows @ theta[:-1] + theta[-1], labels, reduction="sum"
            )
            (loss := loss + theta[:-1].square().sum() / 2).backward()
            return loss

        optimiser.step(closure)
        found = theta.detach().cpu().numpy()
        return found[:-1], found[-1]

    return {"PyTorch L-BFGS": (lbfgs, STEPS)}


def scikit_contenders(X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """On a GPU, through the array API and PyTorch; that needs SCIPY_ARRAY_API=1."""
    import sklearn
    from sklearn.linear_model import LogisticRegression

    on_gpu, data = jax.default_backend() == "gpu", (X, y)
    if on_gpu:
        import torch

        data = torch.tensor(X, device="cuda"), torch.tensor(y, device="cuda")

    def run(tol: float) -> Any:
        with sklearn.config_context(array_api_dispatch=on_gpu):
            model = LogisticRegression(solver="lbfgs" if on_gpu else "newton-cholesky", tol=tol, max_iter=1000).fit(
                *data
            )
        return [part.cpu().numpy() if on_gpu else part for part in (model.coef_, model.intercept_)]

    return {"scikit-learn": (run, 0.1 ** np.arange(2, 9))}


STEPS = np.geomspace(10, 640, 19).astype(int).tolist()  # for contenders whose own stopping rule is not on the gap


def race(rows: int, columns: int) -> list[dict[str, Any]]:
    X, y = workloads.dense(rows, columns)
    placed = jnp.asarray(X), jnp.asarray(y, np.float32)
    contenders = {"jaxlogreg": (lambda tol: jlr.fit(placed[0], y, l2=1.0, tol=tol).params, (1e-6, 1e-7, 1e-8))}
    contenders["optax.lbfgs"] = (lambda steps: plain_optax(*placed, steps), STEPS)
    has_torch, backend = importlib.util.find_spec("torch"), jax.default_backend()
    if has_torch and backend != "tpu":
        contenders |= torch_contenders(X, y)
    if importlib.util.find_spec("sklearn") and (backend == "cpu" or (backend == "gpu" and has_torch)):
        contenders |= scikit_contenders(X, y)
    least = workloads.objective(X, y, *jlr.fit(X.astype(float), y, l2=1.0, solver="newton").params)
    times = {
        name: time_to_accuracy(*entry, lambda found: workloads.objective(X, y, *found) / least - 1)
        for name, entry in contenders.items()
    }
    return [
        {"contender": name, "seconds": seconds, "times ours": seconds / times["jaxlogreg"]}
        for name, seconds in times.items()
    ]


if __name__ == "__main__":
    sections = {section.__name__: section for section in (passes, minibatches, members, race)}
    for name, settings in chosen_sections(__doc__).items():
        print_table(name, sections[name](**settings))
