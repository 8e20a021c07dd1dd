"""The training loops that a researcher would write: optax under `vmap` and `scan`, and PyTorch.

Each trains every rate of a study at one batch size and seed, takes the training and the held-out loss after each
epoch, and returns each rate's last held-out loss. As in jaxlogreg, a GPU multiplies minibatches in TF32, and keeps
every digit in a product with all the rows.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import sparse

from benchmarks.harness import full_precision

OPTIMISERS = {
    "adam": lambda learning_rate: optax.adam(learning_rate),
    "adagrad": lambda learning_rate: optax.adagrad(learning_rate),
    "momentum": lambda learning_rate: optax.sgd(learning_rate, momentum=0.9),
}


class Study(NamedTuple):
    optimiser: str
    rates: tuple[float, ...]
    batch_sizes: tuple[int, ...]
    epochs: int
    seeds: int
    outputs: int  # 1 for two classes


class Padded(NamedTuple):
    """Sparse rows of one length, which is how `scan` can index them."""

    columns: Any
    values: Any

    @classmethod
    def of(cls, X: Any) -> "Padded":
        counts = X.getnnz(axis=1)
        row = np.repeat(np.arange(len(counts)), counts)
        place = np.arange(X.nnz) - X.indptr[row]
        rows = cls(*(np.zeros((len(counts), counts.max()), part.dtype) for part in (X.indices, X.data)))
        rows.columns[row, place], rows.values[row, place] = X.indices, X.data
        return rows


def with_optax(study: Study, train: Any, held_out: Any) -> np.ndarray:
    n_features = train[0].shape[1]
    train, held_out = jax.device_put([(Padded.of(X) if sparse.issparse(X) else X, y) for X, y in (train, held_out)])
    return np.array([_optax_runs(study, size, n_features, train, held_out) for size in study.batch_sizes])[..., -1, 1]


def _mean_loss(params: Any, X: Any, y: Any, precision: str | None = None) -> jax.Array:
    kernel, bias = params
    if isinstance(X, Padded):
        z = bias + (kernel[X.columns] * X.values[..., None]).sum(1)
    else:
        z = bias + jnp.matmul(X, kernel, precision=precision)
    if len(bias) == 1:
        return optax.sigmoid_binary_cross_entropy(z[:, 0], y).mean()
    return optax.softmax_cross_entropy_with_integer_labels(z, y).mean()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _optax_runs(study: Study, batch_size: int, n_features: int, train: Any, held_out: Any) -> jax.Array:
    n_rows, full = len(train[1]), full_precision()

    def run(seed: jax.Array, rate: Any) -> jax.Array:
        optimiser = OPTIMISERS[study.optimiser](rate)

        def step(at: Any, batch: Any) -> Any:
            updates, state = optimiser.update(jax.grad(_mean_loss)(at[0], *batch), at[1])
            return optax.apply_updates(at[0], updates), state

        def on_rows(at: Any, rows: jax.Array) -> Any:
            return step(at, jax.tree.map(lambda part: part[rows], train)), None

        def epoch(at: Any, key: jax.Array) -> Any:
            if batch_size < n_rows:
                order = jax.random.permutation(key, n_rows)[n_rows % batch_size :]
                at = jax.lax.scan(on_rows, at, order.reshape(-1, batch_size))[0]
            else:
                at = step(at, (*train, full))
            return at, jnp.stack([_mean_loss(at[0], *rows, full) for rows in (train, held_out)])

        params = jnp.zeros((n_features, study.outputs)), jnp.zeros(study.outputs)
        keys = jax.random.split(jax.random.key(seed), study.epochs)
        return jax.lax.scan(epoch, (params, optimiser.init(params)), keys)[1]

    def all_rates(seed: jax.Array) -> jax.Array:
        if len(study.rates) == 1:
            return run(seed, study.rates[0])[None]
        return jax.vmap(run, (None, 0))(seed, jnp.array(study.rates))

    return jax.lax.map(all_rates, jnp.arange(study.seeds))


def with_pytorch(study: Study, train: Any, held_out: Any) -> np.ndarray:
    import torch

    train, held_out = (
        (X if sparse.issparse(X) else torch.from_dlpack(X), torch.from_dlpack(y).long()) for X, y in (train, held_out)
    )
    sizes, seeds = study.batch_sizes, range(study.seeds)
    return np.array([[_pytorch_runs(study, size, seed, train, held_out) for seed in seeds] for size in sizes])


def _pytorch_runs(study: Study, batch_size: int, seed: int, train: Any, held_out: Any) -> np.ndarray:
    """Dense heads share one product. Sparse rows have sparse gradients, and so update only their own columns."""
    import torch
    from torch.nn import functional

    (X, y), shapes = train, ((train[0].shape[1], study.outputs), (study.outputs,))
    heads = [[torch.zeros(shape, device=y.device, requires_grad=True) for shape in shapes] for _ in study.rates]
    make = {
        "adam": functools.partial(torch.optim.Adam, fused=True),
        "adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),  # as optax has it
        "momentum": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    }[study.optimiser]
    optimiser = make([{"params": head, "lr": rate} for head, rate in zip(heads, study.rates, strict=True)])
    kernels, biases = zip(*heads, strict=True)

    def mean_losses(X: Any, y: Any) -> Any:
        if sparse.issparse(X):
            columns, starts, values = map(torch.from_numpy, (X.indices, X.indptr[:-1], X.data))
            options = {"mode": "sum", "sparse": True, "per_sample_weights": values}
            z = torch.cat([functional.embedding_bag(columns, kernel, starts, **options) for kernel in kernels], 1)
        else:
            z = X @ torch.cat(kernels, 1)
        z, labels = z + torch.cat(biases), y[:, None].expand(-1, len(heads))
        if study.outputs == 1:
            return functional.binary_cross_entropy_with_logits(z, labels.float(), reduction="none").mean(0)
        losses = functional.cross_entropy(z.view(-1, study.outputs), labels.flatten(), reduction="none")
        return losses.view(labels.shape).mean(0)

    def batches() -> Any:
        if batch_size >= len(y):
            return [train]
        order = torch.randperm(len(y), device=y.device)[len(y) % batch_size :].view(-1, batch_size)
        return ((X[rows.numpy() if sparse.issparse(X) else rows], y[rows]) for rows in order)

    torch.manual_seed(seed)
    for _ in range(study.epochs):
        torch.backends.cuda.matmul.allow_tf32 = batch_size < len(y)
        for batch in batches():
            optimiser.zero_grad()
            mean_losses(*batch).sum().backward()
            optimiser.step()
        torch.backends.cuda.matmul.allow_tf32 = False
        with torch.no_grad():
            _, held_out_losses = mean_losses(*train), mean_losses(*held_out)
    return held_out_losses.cpu().numpy()
