"""Look-up of backends and devices: by name, of an array, and among the arguments of a call."""

import importlib
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import array_api_compat
import numpy as np

from mbgpu._backends.base import MPS_ERROR_MESSAGE, Backend
from mbgpu._types import Array, Namespace

INSTALL_COMMANDS = {
    "numpy": "pip install numpy",
    "cupy": 'pip install ".[cupy-cuda13]" in a clone of mbgpu (for CUDA 12: cupy-cuda12)',
    "torch": "pip install torch",
    "jax": 'pip install jax (for NVIDIA GPUs: "jax[cuda13]" or "jax[cuda12]")',
}

_BACKENDS_BY_TYPE: dict[type, Backend] = {}


@cache
def load_backend(name: str) -> Backend:
    if name not in INSTALL_COMMANDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, INSTALL_COMMANDS))}, not {name!r}."
        )
    try:
        return importlib.import_module(f"mbgpu._backends.{name}_backend").BACKEND
    except ModuleNotFoundError as error:
        raise ImportError(
            f"The {name} backend is not installed: {INSTALL_COMMANDS[name]}"
        ) from error


@cache
def _get_generic_backend(xp: Namespace) -> Backend:
    return Backend(xp, xp.__name__)


def is_array(x: Any) -> bool:
    return type(x) in _BACKENDS_BY_TYPE or array_api_compat.is_array_api_obj(x)


def is_sparse(x: Any) -> bool:
    return hasattr(x, "nnz") or hasattr(x, "nse") or "sparse" in str(getattr(x, "layout", ""))


def is_host_sparse(x: Any) -> bool:
    """Whether `x` is a SciPy sparse matrix, or the sparse data set of a backed AnnData."""
    module = sys.modules.get("scipy.sparse")
    return bool(module and module.issparse(x)) or (hasattr(x, "group") and hasattr(x, "format"))


def get_sparse_prototype(x: Any) -> Array | None:
    """Return a dense array with the device and dtype of a sparse PyTorch, CuPy or JAX `x`."""
    if not is_sparse(x) or is_host_sparse(x):
        return None
    if hasattr(x, "layout") and is_array(x):
        return get_namespace(x).zeros((1, 1), dtype=x.dtype, device=x.device)
    return x.data if is_array(getattr(x, "data", None)) else None


def get_sparse_backend(x: Any) -> Backend:
    prototype = get_sparse_prototype(x)
    return load_backend("numpy") if prototype is None else get_backend(prototype)


def get_backend(x: Array) -> Backend:
    if (array_backend := _BACKENDS_BY_TYPE.get(type(x))) is None:
        # `array_namespace` of a JAX array would trigger a compilation.
        if array_api_compat.is_jax_array(x) and not isinstance(x, np.ndarray):
            array_backend = load_backend("jax")
        else:
            xp = array_api_compat.array_namespace(x)
            name = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
            array_backend = (
                load_backend(name) if name in INSTALL_COMMANDS else _get_generic_backend(xp)
            )
        _BACKENDS_BY_TYPE[type(x)] = array_backend
    return array_backend


def is_traced(x: Array) -> bool:
    """Whether `x` is a tracer without concrete values, as under `jax.jit`."""
    return get_backend(x).is_traced(x)


def get_namespace(x: Array) -> Namespace:
    return (_BACKENDS_BY_TYPE.get(type(x)) or get_backend(x)).xp


def resolve_device(backend: Backend, device: str | None) -> str:
    """Return the full name of `device`. The default is the CPU, or CuPy's first GPU."""
    devices = backend.list_devices()
    requested_device = next(iter(devices), "cuda") if device is None else str(device)
    requested_device = "cuda" if requested_device == "gpu" else requested_device
    if requested_device.startswith("mps"):
        raise ValueError(MPS_ERROR_MESSAGE)
    for name in devices:
        if requested_device in (name, name.partition(":")[0]):
            return name
    raise ValueError(
        f"device {requested_device!r} is not available on the {backend.name} backend, which has: "
        f"{', '.join(devices) or 'none'}. `mbgpu info` lists backends and devices."
    )


def compute_dask(*collections: Any) -> tuple[Any, ...]:
    """Call `dask.compute` without its large-graph warning, which users cannot act on."""
    import dask

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return dask.compute(*collections)


def to_numpy(x: Any) -> Array:
    """Convert an array to NumPy.

    Parameters
    ----------
    x : array_like
        A dense array of any backend and device. A Dask array is computed.

    Returns
    -------
    numpy.ndarray
        It may share its memory with `x`.

    Examples
    --------
    >>> to_numpy([1.0, 2.0])
    array([1., 2.])
    """
    if type(x) is np.ndarray or isinstance(x, (np.generic, int)):
        return np.asarray(x)
    if is_sparse(x):
        raise TypeError(
            "x is sparse and is not made dense. Pass it to a method directly, or with `stream`."
        )
    if np.ma.is_masked(x):
        raise ValueError("The array has masked entries; fill them in or drop them.")
    if array_api_compat.is_dask_array(x):
        return to_numpy(compute_dask(x)[0])
    return get_backend(x).to_numpy(x) if is_array(x) else np.asarray(x)


def resolve_device_spec(backend: str | None, device: str | None) -> tuple[str, str]:
    """Fill in a missing backend or device. Only `device="auto"` selects a GPU automatically."""
    if backend is None and device in (None, "cpu"):
        return "numpy", "cpu"
    if str(device).startswith("mps"):
        raise ValueError(MPS_ERROR_MESSAGE)
    for name in ("torch", "cupy", "jax") if backend is None else (backend,):
        try:
            candidate = load_backend(name)
            if device != "auto":
                return name, resolve_device(candidate, device)
        except (ImportError, ValueError):
            if backend is not None:
                raise
            continue
        if gpus := [gpu for gpu in candidate.list_devices() if gpu.startswith("cuda")]:
            return name, gpus[0]
    if device != "auto":
        raise ValueError(f"No installed backend has the device {device!r}; see `mbgpu info`.")
    return resolve_device_spec(backend, None)


def get_device_spec(x: Any) -> tuple[str, str]:
    """Return the backend and device names of `x`, which are NumPy's if it is not an array."""
    if not is_array(x):
        return "numpy", "cpu"
    return get_backend(x).name, get_backend(x).get_device_name(x)


_SCALAR_TYPES = {str, int, float, bool, type(None)}


def iter_arrays(values: Iterable[Any], *, include_named_tuples: bool) -> Iterator[Array]:
    """Yield the arrays in the nested `values`, and a prototype for each other kind of data."""
    for value in values:  # Common types first, since this runs several times in every call.
        children: Iterable[Any] = ()
        if type(value) is np.ndarray:
            yield value
        elif type(value) in _SCALAR_TYPES:
            continue
        elif isinstance(value, (list, tuple)):
            if include_named_tuples or not hasattr(value, "_fields"):
                children = value
        elif isinstance(value, Mapping) and not is_sparse(value):
            children = value.values()
        elif (prototype := getattr(value, "prototype", None)) is not None and is_array(prototype):
            yield prototype  # Of a block
        elif array_api_compat.is_dask_array(value):
            children = [value._meta]
        elif is_array(value):
            yield from () if isinstance(value, np.generic) else [value]
        elif is_sparse(value):
            children = [get_sparse_prototype(value)]
        elif hasattr(value, "obs_names") and hasattr(value, "mod"):
            children = [value.mod]
        elif hasattr(value, "obs_names"):
            copies_on_access = value.is_view and not value.isbacked
            children = [(value[:1] if copies_on_access else value).X]
        if children:
            yield from iter_arrays(children, include_named_tuples=include_named_tuples)


def find_target_array(arguments: Any) -> Array:
    """Return an array with the backend and device that a call on `arguments` computes on.

    Named tuples have the lowest priority: a table still holds the input array after its values
    have been moved.
    """
    arrays = list(iter_arrays(arguments, include_named_tuples=False)) or list(
        iter_arrays(arguments, include_named_tuples=True)
    )
    non_numpy_arrays = [x for x in arrays if not isinstance(x, np.ndarray)]
    return max(non_numpy_arrays, key=is_traced) if non_numpy_arrays else np.empty(0)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and dicts, keeping the structure."""
    if type(tree) in (dict, OrderedDict):
        return type(tree)((key, map_leaves(function, child)) for key, child in tree.items())
    if not isinstance(tree, list | tuple):
        return function(tree)
    items = [map_leaves(function, child) for child in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves
