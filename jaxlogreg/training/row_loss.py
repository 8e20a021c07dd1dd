"""A loss of the user's own, as a function of (logits, y) that gives a loss for each row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.arrays import Array, pytree
from jaxlogreg.training.lifted import Lifted


@pytree
class RowLoss:
    """It is traced for one row, and so serves blocks of any size."""

    of_one_row: Lifted

    @classmethod
    def of(cls, function: Callable[[Array, Array], Array], outputs: int, labels: Array, dtype: np.dtype) -> "RowLoss":
        """Return the loss for rows whose labels are like `labels`: class indices, proportions or soft labels."""
        logits = jax.ShapeDtypeStruct((1, outputs) if outputs > 1 else (1,), dtype)
        y = jax.ShapeDtypeStruct((1, *labels.shape[1:]), dtype if labels.dtype.kind == "f" else np.int32)
        wanted = "loss must take logits and y, of shapes (n, ...), and give a loss for each row."
        wanted += f" For {logits.shape} and {y.shape}"
        try:
            lifted = Lifted.of(function, logits, y)
        except Exception as error:  # of any kind, from code that is not ours
            raise ValueError(f"{wanted}, under jit, it raised {type(error).__name__}: {error}") from error
        if getattr(lifted.shapes, "shape", None) != (1,):
            raise ValueError(f"{wanted} it gave {jax.tree.map(jnp.shape, lifted.shapes)}")
        return cls(lifted)

    def of_rows(self, z: Array, t: Array) -> Array:
        def of_row(logits: Array, y: Array) -> Array:
            return self.of_one_row(*(part[None] if len(part) > 1 else part for part in (logits, y)))

        return jnp.vectorize(of_row, signature="(k),(j)->(1)")(z.mT, t.mT).mT.astype(z.dtype)

    def loss_and_residual(self, z: Array, t: Array) -> tuple[Array, Array]:
        losses, pull_back = jax.vjp(lambda z: self.of_rows(z, t), z)
        return losses, pull_back(jnp.ones_like(losses))[0]
