"""The other ways to fit on JAX's default device, of those that are installed. All start with the data there.

Each fits a falling list of L2 strengths, starting each from the last, and returns a (coef, intercept) for each.
"""

from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogreg as jlr

STEPS = np.geomspace(5, 640, 15).astype(int).tolist()  # for contenders whose own stopping rule is not on the gap
TOLERANCES = 0.1 ** np.arange(2, 9)
Contenders = dict[str, tuple[Any, Any]]  # name -> (setting -> fits, the settings from the loosest)


def installed(X: Any, y: Any, classes: int, strengths: list[float]) -> Contenders:
    backend, shape = jax.default_backend(), (classes,) * (classes > 2)

    def with_optax(steps: int) -> list[jlr.Params]:
        fits = [jlr.Params(jnp.zeros((*shape, X.shape[1])), jnp.zeros(shape))]
        for l2 in strengths:
            fits.append(plain_optax(X, y, fits[-1], l2, steps))
        return fits[1:]

    contenders: Contenders = {"optax.lbfgs": (with_optax, STEPS)}
    if find_spec("torch") and backend != "tpu":
        contenders |= torch_contenders(X, y, shape, strengths)
    if classes > 2 or len(strengths) > 1:
        return contenders
    if find_spec("sklearn") and (backend == "cpu" or (backend == "gpu" and find_spec("torch"))):
        contenders |= scikit_contenders(X, y, strengths[0])
    if find_spec("cuml") and backend == "gpu":
        contenders |= cuml_contenders(X, y, strengths[0])
    return contenders


@jax.jit
def plain_optax(X: Any, y: Any, start: jlr.Params, l2: float, steps: int) -> jlr.Params:
    def loss(params: jlr.Params) -> Any:
        z = jnp.matmul(X, params.coef.T, precision="highest") + params.intercept
        entropy = optax.sigmoid_binary_cross_entropy if z.ndim == 1 else optax.softmax_cross_entropy_with_integer_labels
        return entropy(z, y).sum() + l2 * (params.coef**2).sum() / 2

    def step(_: int, carry: Any) -> Any:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optax.lbfgs().update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (start, optax.lbfgs().init(start)))[0]


def torch_contenders(X: Any, y: Any, shape: tuple[int, ...], strengths: list[float]) -> Contenders:
    import torch
    from torch.nn import functional

    rows, labels = torch.from_dlpack(X), torch.from_dlpack(y).to(torch.int64 if shape else torch.float32)
    entropy = functional.cross_entropy if shape else functional.binary_cross_entropy_with_logits

    def improved(theta: Any, l2: float, steps: int) -> Any:
        optimiser = torch.optim.LBFGS(
            [theta], max_iter=steps, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def closure() -> Any:
            optimiser.zero_grad()
            loss = entropy(rows @ theta[:-1] + theta[-1], labels, reduction="sum") + l2 * theta[:-1].square().sum() / 2
            loss.backward()
            return loss

        optimiser.step(closure)
        found = theta.detach().cpu().numpy().copy()
        return found[:-1].T, found[-1]

    def lbfgs(steps: int) -> Any:
        theta = torch.zeros((X.shape[1] + 1, *shape), device=rows.device, requires_grad=True)
        return [improved(theta, l2, steps) for l2 in strengths]

    return {"PyTorch L-BFGS": (lbfgs, STEPS)}


def scikit_contenders(X: Any, y: Any, l2: float) -> Contenders:
    """On a GPU, through the array API and PyTorch; that needs SCIPY_ARRAY_API=1."""
    import sklearn
    from sklearn.linear_model import LogisticRegression

    if on_gpu := jax.default_backend() == "gpu":
        import torch
    data = [torch.from_dlpack(part) if on_gpu else np.asarray(part) for part in (X, y)]

    def run(tol: float) -> Any:
        model = LogisticRegression(C=1 / l2, solver="lbfgs" if on_gpu else "newton-cholesky", tol=tol, max_iter=1000)
        with sklearn.config_context(array_api_dispatch=on_gpu):
            model.fit(*data)
        return [[part.cpu().numpy() if on_gpu else part for part in (model.coef_, model.intercept_)]]

    return {"scikit-learn": (run, TOLERANCES)}


def cuml_contenders(X: Any, y: Any, l2: float) -> Contenders:
    import cupy
    from cuml.linear_model import LogisticRegression

    data = cupy.from_dlpack(X), cupy.from_dlpack(y).astype(np.float32)

    def run(tol: float) -> Any:
        model = LogisticRegression(C=1 / l2, tol=tol, max_iter=1000, output_type="numpy").fit(*data)
        return [(model.coef_, model.intercept_)]

    return {"cuML": (run, TOLERANCES)}
