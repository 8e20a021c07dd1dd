"""The other ways to fit on JAX's default device, of those that are installed. All start with the data there."""

from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogreg as jlr

STEPS = np.geomspace(10, 640, 19).astype(int).tolist()  # for contenders whose own stopping rule is not on the gap
TOLERANCES = 0.1 ** np.arange(2, 9)
Contenders = dict[str, tuple[Any, Any]]  # name -> (setting -> (coef, intercept), the settings from the loosest)


def installed(X: np.ndarray, y: np.ndarray) -> Contenders:
    backend, placed = jax.default_backend(), (jnp.asarray(X), jnp.asarray(y, np.float32))
    contenders: Contenders = {"optax.lbfgs": (lambda steps: plain_optax(*placed, steps), STEPS)}
    if find_spec("torch") and backend != "tpu":
        contenders |= torch_contenders(X, y)
    if find_spec("sklearn") and (backend == "cpu" or (backend == "gpu" and find_spec("torch"))):
        contenders |= scikit_contenders(X, y)
    if find_spec("cuml") and backend == "gpu":
        contenders |= cuml_contenders(X, y)
    return contenders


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


def torch_contenders(X: np.ndarray, y: np.ndarray) -> Contenders:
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


def scikit_contenders(X: np.ndarray, y: np.ndarray) -> Contenders:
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

    return {"scikit-learn": (run, TOLERANCES)}


def cuml_contenders(X: np.ndarray, y: np.ndarray) -> Contenders:
    import cupy
    from cuml.linear_model import LogisticRegression

    data = cupy.asarray(X), cupy.asarray(y, np.float32)

    def run(tol: float) -> Any:
        model = LogisticRegression(tol=tol, max_iter=1000, output_type="numpy").fit(*data)
        return model.coef_, model.intercept_

    return {"cuML": (run, TOLERANCES)}
