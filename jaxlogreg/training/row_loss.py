"""A loss of the user's own, as a function of (logits, y) that gives a loss for each row.

Losses differ in the labels that they expect, and most compute something from any labels. So each is tried on a few
rows, where it must pull each class towards itself. A loss of the margin is given -1 and 1, and one of many classes
may be given one-hot labels.
"""

from collections.abc import Callable
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, is_traced, pytree
from jaxlogreg.runtime.programs import in_xla
from jaxlogreg.training.rules.lifted import Lifted

LossFunction = Callable[[Array, Array], Array]

_CLASSES_TRIED = 64  # of many; each costs a row of logits
_NUDGE = 0.25  # in log odds: near zero, but with a difference in the loss that is far above rounding


@pytree
class RowLoss:
    """The user's loss. It is traced for one row, and so serves blocks of any size."""

    of_one_row: Lifted

    @classmethod
    def of(cls, function: LossFunction, outputs: int, labels: Array, dtype: np.dtype) -> "RowLoss":
        """Return the loss for rows whose labels are like `labels`: class indices, proportions or soft labels."""
        logits = jax.ShapeDtypeStruct((1, outputs) if outputs > 1 else (1,), dtype)
        y = jax.ShapeDtypeStruct((1, *labels.shape[1:]), dtype if labels.dtype.kind == "f" else np.int32)
        try:
            return cls._checked(function, logits, y)
        except ValueError as refusal:
            if labels.dtype.kind == "f":
                raise
            try:
                return cls._checked(_with_other_labels(function, logits, y), logits, y)
            except ValueError:
                raise refusal from refusal.__cause__

    @classmethod
    def _checked(cls, function: LossFunction, logits: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct) -> "RowLoss":
        """Return the traced loss. Raise `ValueError` unless it pulls each class towards itself."""
        lifted = _traced(function, logits, y)
        pulls = _evaluate(_pulls_each_class, lifted, *_examples(logits, y))
        if is_traced(pulls):  # it closes over a tracer, so only the run's status can tell of a fault
            return cls(Lifted.of(lambda logits, y: jnp.where(pulls, function(logits, y), np.nan), logits, y))
        if not pulls:
            raise ValueError(
                "loss must fall as a row's logits move from zero towards its own class, and for some class it does "
                "not. It is given y as 0 and 1, as class indices, or as the proportions or soft labels that you "
                "passed: convert y inside the loss, or check its sign. To ignore a class, use class_weight"
            )
        return cls(lifted)

    def gradient_of_one_row(self) -> Lifted:
        """Return the gradient in the logits, traced as the loss is."""
        *_, logits, y = (variable.aval for variable in self.of_one_row.program.jaxpr.invars)
        return Lifted.of(jax.grad(lambda logits, y: self.of_one_row(logits, y).sum()), logits, y)

    def of_rows(self, z: Array, t: Array) -> Array:
        def of_row(logits: Array, y: Array) -> Array:
            return self.of_one_row(*(part[None] if len(part) > 1 else part for part in (logits, y)))

        return jnp.vectorize(of_row, signature="(k),(j)->(1)")(z.mT, t.mT).mT.astype(z.dtype)

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        losses, pull_back = jax.vjp(lambda z: self.of_rows(z, t), z)
        return losses, pull_back(jnp.ones_like(losses))[0]


def _traced(function: LossFunction, logits: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct) -> Lifted:
    """Return the function traced for one row. Raise `ValueError` unless it gives one loss for that row."""
    wanted = "loss must take logits and y, of shapes (n, ...), and give a loss for each row."
    wanted += f" For {logits.shape} and {y.shape}"
    try:
        lifted = Lifted.of(function, logits, y)
    except Exception as error:  # of any kind, from code that is not ours
        raise ValueError(f"{wanted}, under jit, it raised {type(error).__name__}: {error}") from error
    if getattr(lifted.shapes, "shape", None) != (1,):
        raise ValueError(f"{wanted} it gave {jax.tree.map(jnp.shape, lifted.shapes)}")
    return lifted


def _evaluate(check: Callable[..., Array], loss: Lifted, *examples: np.ndarray) -> Array:
    """Return the result of a check now, even under `jit`, unless the loss closes over a tracer."""
    with nullcontext() if is_traced(loss) else jax.core.eval_context():
        return in_xla(check, (), loss, *examples)


def _with_other_labels(function: LossFunction, logits: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct) -> LossFunction:
    """Return a loss of class indices that gives `function` one-hot labels, or for two classes -1 and 1."""
    if logits.ndim == 2:
        return lambda logits, y: function(logits, jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype))
    z, signs = np.meshgrid([-_NUDGE, _NUDGE], [-1, 0, 1])
    examples = z.reshape(-1, 1).astype(logits.dtype), signs.reshape(-1, 1).astype(y.dtype)
    if not _evaluate(_is_of_the_margin, _traced(function, logits, y), *examples):
        raise ValueError("only a loss of the margin is given -1 and 1")
    return lambda logits, y: function(logits, 2 * y - 1)


def _examples(logits: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of each class, as (logits that lean towards that class, its label)."""
    if logits.ndim == 1:
        leaning, labels = np.array([[-1], [1]]), np.array([[0], [1]])
    else:
        leaning = np.eye(min(logits.shape[1], _CLASSES_TRIED), logits.shape[1])[:, None]
        labels = leaning if y.ndim == 2 else leaning.argmax(-1)
    return (_NUDGE * leaning).astype(logits.dtype), labels.astype(y.dtype)


def _pulls_each_class(loss: Lifted, leaning: Array, labels: Array) -> Array:
    """Return whether each row's loss is lower where its logits lean towards its class than where they lean away."""
    return (jax.vmap(loss)(leaning, labels) < jax.vmap(loss)(-leaning, labels)).all()


def _is_of_the_margin(loss: Lifted, z: Array, signs: Array) -> Array:
    """Return whether the loss depends on a logit and a label only through their product, as the hinge loss does."""
    return jnp.allclose(jax.vmap(loss)(z, signs), jax.vmap(loss)(z * signs, jnp.ones_like(signs)))
