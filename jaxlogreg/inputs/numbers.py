"""What users hold their data in: frames are told apart, and lists, tensors and series become arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxlogreg.arrays import is_sparse_in_jax
from jaxlogreg.inputs.encoding import Column, Encoding
from jaxlogreg.objective.arguments import without_a_single_output_axis
from jaxlogreg.objective.params import Params
from jaxlogreg.runtime import hardware

ABOUT_GAPS = "A fit takes missing='drop' or missing='indicator', and a prediction missing='nan'."
ABOUT_LEVELS = "A prediction takes unseen='reference' or unseen='nan'."
_CUDA_ALIGNMENT = 16  # bytes; XLA refuses to run on an argument that does not start at a multiple of this


def is_frame(X: Any) -> bool:
    if isinstance(X, np.ndarray | list | tuple | jax.Array) or scipy.sparse.issparse(X):  # these need no narwhals
        return False
    if is_pandas(X):
        return True
    import narwhals.dependencies

    if narwhals.dependencies.is_polars_lazyframe(X):
        raise ValueError("X is a LazyFrame: collect() it, or pass its batches to fit_stream")
    return narwhals.dependencies.is_into_dataframe(X) or _is_record_batch(X)


def is_pandas(X: Any) -> bool:
    """Return whether it is pandas' own frame, which is read without the time that narwhals takes to load."""
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def in_narwhals(frame: Any) -> Any:
    import narwhals

    return narwhals.from_native(
        sys.modules["pyarrow"].table(frame) if _is_record_batch(frame) else frame, eager_only=True
    )


def _is_record_batch(X: Any) -> bool:
    return "pyarrow" in sys.modules and isinstance(X, sys.modules["pyarrow"].RecordBatch)


def to_array(value: Any, name: str) -> Any:
    """A NumPy array, or a JAX array where the values are on a device already."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_tensor(value.to_dense().detach())
    if isinstance(value, jax.Array):
        if not value.is_fully_addressable:
            raise ValueError(f"{name} spans several processes: pass each process its own rows, with mesh=")
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has a masked (missing) value at {position(np.argwhere(value.mask)[0])}")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: its rows differ in length") from error
    if array.dtype.type is np.void and not array.dtype.names:
        raise ValueError(
            f"{name} holds raw bytes, as NumPy's files do for bfloat16 and float8, whose types they lose: "
            "save it as float32, or view it as the type that it had"
        )
    return array


def _from_tensor(tensor: Any) -> Any:
    """Return a dense tensor as an array, which shares its memory where it can."""
    if not (tensor.is_cuda and hardware.describe().platform == "gpu"):
        tensor = tensor.cpu()
        if tensor.dtype != sys.modules["torch"].bfloat16:
            return tensor.numpy()
    tensor = tensor.contiguous()
    if tensor.data_ptr() % _CUDA_ALIGNMENT:  # as a slice of rows may be. JAX copies such a tensor only on a CPU
        tensor = tensor.clone()
    with jax.enable_x64(True):
        return jax.dlpack.from_dlpack(tensor)


def in_scipy(X: Any) -> Any:
    """Return a sparse matrix of JAX's or PyTorch's as SciPy's, and anything else as it is."""
    if is_sparse_in_jax(X):
        X = (X.to_bcoo() if hasattr(X, "to_bcoo") else X).sum_duplicates().update_layout(n_batch=0, n_dense=0)
        real = np.asarray(X.indices[:, 0]) < X.shape[0]  # the rest is padding
        return scipy.sparse.coo_array((np.asarray(X.data)[real], tuple(np.asarray(X.indices)[real].T)), shape=X.shape)
    torch = sys.modules.get("torch")
    if not (torch and isinstance(X, torch.Tensor) and X.layout != torch.strided and X.ndim == 2 and not X.dense_dim()):
        return X
    entries = X.detach().cpu().to_sparse_coo().coalesce()
    values = entries.values().float() if X.dtype.itemsize < 4 else entries.values()  # SciPy has no narrower floats
    return scipy.sparse.coo_array((values.numpy(), tuple(entries.indices().numpy())), shape=tuple(X.shape))


def to_numbers(value: Any, name: str) -> Any:
    """`to_array`, of real numbers in a dtype that JAX has."""
    array = to_array(value, name)
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers, but holds {array.dtype}")
    if array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating):
        return array if array.dtype.isnative and array.dtype.itemsize <= 8 else array.astype(float)
    if array.dtype.kind == "O" and (pandas := sys.modules.get("pandas")):  # whose NA has no float
        array = np.where(pandas.isna(array), np.nan, array)
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        at, cell = next((at, cell) for at, cell in np.ndenumerate(array.astype(object)) if not _is_number(cell))
        raise ValueError(f"{name} must hold numbers, but has {cell!r}{' at ' + position(at) if at else ''}") from error


def finite_numbers(value: Any, name: str, negative_allowed: bool = True) -> np.ndarray:
    if type(value) is float and 0 <= value < np.inf:  # a strength, of which a grid has many
        return np.array(value)
    array = np.asarray(to_numbers(value, name), dtype=float)
    for bad, wanted in ((~np.isfinite(array), "be finite"), ((array < 0) & (not negative_allowed), "not be negative")):
        if bad.any():
            at = tuple(np.argwhere(bad)[0])
            raise ValueError(f"{name} must {wanted}, but is {describe(array[at])}{' at ' + position(at) if at else ''}")
    return array


def are_whole(weight: np.ndarray | None) -> bool:
    """Return whether row weights can be counts. Any others are sampling weights."""
    return weight is None or bool(np.allclose(weight, np.round(weight), rtol=1e-12, atol=0))


def read_init(init: Any, classes: np.ndarray, encoding: Encoding) -> Params | None:
    """Return the start, from `Params`, or from a `Model` whose classes and named columns may be in another order."""
    class_axis, n_features = classes.shape if len(classes) > 2 else (), encoding.n_features
    if init is None:
        return None
    if not (hasattr(init, "coef") and hasattr(init, "intercept")):
        raise ValueError(f"init must be a Params(coef, intercept) or a Model, but is {type(init).__name__}")
    coef, intercept = finite_numbers(init.coef, "init.coef"), finite_numbers(init.intercept, "init.intercept")
    coef, intercept = without_a_single_output_axis(Params(coef, intercept))
    if _has_names(encoding) and _has_names(getattr(init, "_encoding", None)):
        coef = coef[..., _places_of(encoding.feature_names, init.feature_names)]
    if coef.shape != (*class_axis, n_features) or intercept.shape not in ((), class_axis):
        wanted = f"{(*class_axis, n_features)} and {class_axis}"
        raise ValueError(
            f"init's coef and intercept must have shapes {wanted}, but have {coef.shape} and {intercept.shape}"
        )
    intercept, ours, theirs = (
        np.broadcast_to(intercept, class_axis),
        classes.tolist(),
        list(getattr(init, "classes", ())),
    )
    if ours == theirs or set(ours) != set(theirs):
        return Params(coef, intercept)
    order = list(map(theirs.index, ours))
    return Params(coef[order], intercept[order]) if class_axis else Params(-coef, -intercept)


def _has_names(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding.columns is not None and not encoding.by_position


def _places_of(ours: list[str], theirs: list[str]) -> list[int]:
    """Return the place of each of X's features among those of the model that was given as `init`."""
    if differing := sorted(set(ours) ^ set(theirs)):
        raise ValueError(
            f"init is matched to X by the names of its features, and only one of them has {some_of(differing)}: "
            "give both the same columns and levels, or pass init=model.params to match them by position"
        )
    places = {name: place for place, name in enumerate(theirs)}
    return [places[name] for name in ours]


def position(at: Sequence[int] | np.ndarray) -> str:
    return ", ".join(f"{axis} {index}" for axis, index in zip(("row", "column"), at, strict=False))


def describe(number: float) -> str:
    return "NaN (missing)" if np.isnan(number) else f"{number:g}"


def some_of(items: Sequence[Any], most: int = 8) -> str:
    """The first few, quoted, for a message."""
    return ", ".join(map(repr, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def read_params(params: Any, classes: Any, feature_names: Any) -> tuple[Params, np.ndarray, Encoding]:
    """The parameters are copied."""
    if not (isinstance(params, tuple) and len(params) == 2):
        raise ValueError(f"params must be a Params(coef, intercept), but is {type(params).__name__}")
    coef, intercept = (finite_numbers(part, name).copy() for part, name in zip(params, Params._fields, strict=True))
    coef, intercept = without_a_single_output_axis(Params(coef, intercept))
    if not (coef.ndim == 1 or (coef.ndim == 2 and len(coef) > 2)) or intercept.shape not in ((), coef.shape[:-1]):
        raise ValueError(
            "coef and intercept must have shapes (D,) and (), or for K > 2 classes (K, D) and (K,), "
            f"but have {coef.shape} and {intercept.shape}"
        )
    n_classes, n_features = len(coef) if coef.ndim == 2 else 2, coef.shape[-1]
    labels = np.array(_distinct(range(n_classes) if classes is None else classes, n_classes, "classes"))
    encoding = Encoding(n_features)
    if feature_names is not None:
        encoding = Encoding.of(list(map(Column, _distinct(map(str, feature_names), n_features, "feature_names"))))
    return Params(coef, (intercept + np.zeros(coef.shape[:-1]))[()]), labels, encoding


def _distinct(values: Any, count: int, name: str) -> list[Any]:
    values = list(values)
    if not len(values) == len(set(values)) == count:
        raise ValueError(f"{name} must hold {count} different values, but holds {len(set(values))} in {len(values)}")
    return values
