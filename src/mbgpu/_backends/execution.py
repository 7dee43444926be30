"""Execution of a public function: backend settings, JIT compilation and the memory budget.

Calls on JAX's CPU arrays are computed by NumPy, on views of the same memory. XLA compiles for
seconds at each new shape, and on the CPU it then takes up to three times as long. Setting
MBGPU_XLA_ON_CPU keeps the work in XLA, which is how the tests run the code that a GPU would.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from mbgpu._backends.gradients import forbid_gradients, requires_static_shapes, support_gradients
from mbgpu._backends.registry import (
    find_target_array,
    get_backend,
    get_device_spec,
    is_array,
    iter_arrays,
    load_backend,
    map_leaves,
    resolve_device,
    to_numpy,
)
from mbgpu._types import Array, DeviceMemoryError, FactorizationError

_GENERAL_MEMORY_HINT = "use float32 data, free the device's memory, or use a device that has more"
_MEMORY_HINT: ContextVar[str] = ContextVar(
    "memory_hint", default=f"To fit it, {_GENERAL_MEMORY_HINT}."
)
_MEMORY_BUDGET: ContextVar[int | None] = ContextVar("memory_budget", default=None)


def entry_point[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Run a public function with its backend's settings, and explain out-of-memory errors."""
    return _disable_torch_compile(forbid_gradients(_apply_backend_settings(function)))


def differentiable_entry_point[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """As `entry_point`, for a function that is differentiable under `requires_static_shapes`."""
    return _disable_torch_compile(support_gradients(_apply_backend_settings(function)))


def _disable_torch_compile[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Exclude `function`, which branches on array values, from `torch.compile`."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        compiler = sys.modules.get("torch._dynamo")
        return (compiler.disable(function) if compiler else function)(*args, **kwargs)

    return wrapper


def _apply_backend_settings[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not callable(kwargs.get("callback") or print):
            raise TypeError(f"callback must be a function or None, not {kwargs['callback']!r}.")
        target = find_target_array([args, kwargs])
        backend = get_backend(target)
        if backend.has_jit and (views := _get_numpy_views(args, kwargs)):
            numpy_args, numpy_kwargs = views
            return restore_backend(wrapper(*numpy_args, **numpy_kwargs), target)
        hint_token = _MEMORY_HINT.set(_MEMORY_HINT.get())
        try:
            with backend.use_call_settings(target):
                result = function(*args, **kwargs)
                backend.synchronize(result, target)  # Errors must not surface in the caller.
                return result
        except backend.solver_errors as error:
            raise FactorizationError(f"{backend.name}'s solver failed: {error}") from error
        except Exception as error:
            if isinstance(error, DeviceMemoryError) or not backend.is_out_of_memory(error):
                raise
            message = f"{function.__name__} ran out of memory. {_MEMORY_HINT.get()}"
            raise DeviceMemoryError(message) from error
        finally:
            _MEMORY_HINT.reset(hint_token)

    return wrapper


@forbid_gradients
def asarray(x: Any, backend: str = "numpy", device: str | None = None, dtype: Any = None) -> Array:
    """Put an array on a backend and device.

    Parameters
    ----------
    x : array_like
        A dense array of any backend, a table or a list.
    backend : "numpy", "cupy", "torch" or "jax"
    device : str, optional
        A name from `mbgpu info`, such as "cpu", "cuda" or "cuda:1". By default the CPU, or CuPy's
        first GPU.
    dtype : str, optional
        Such as "float32". By default the dtype is kept, float64 on JAX included.

    Returns
    -------
    array
        It may share its memory with `x`.

    Examples
    --------
    >>> asarray([[1, 2]], dtype="float32")
    array([[1., 2.]], dtype=float32)
    """
    target_backend = load_backend(backend)
    device_name = resolve_device(target_backend, device)
    dtype = str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else dtype
    host_array = np.asarray(to_numpy(x), dtype=dtype)
    return target_backend.from_numpy(
        host_array.astype(host_array.dtype.newbyteorder("="), copy=False), device_name
    )


def get_itemsize(x: Array) -> int:
    xp = get_backend(x).xp
    return int(xp.finfo(x.dtype).bits) // (4 if x.dtype in (xp.complex64, xp.complex128) else 8)


def check_memory_requirement(n_values: float, prototype: Array, hint: str) -> None:
    """Raise if `n_values` values with the dtype of `prototype` exceed its device's memory.

    The estimate and `hint` are also kept for the message of a later out-of-memory error.
    """
    required_bytes = n_values * get_itemsize(prototype)
    size_text = (
        f"{required_bytes / 1e9:,.1f} GB"
        if required_bytes >= 1e9
        else f"{max(required_bytes / 1e6, 1):.0f} MB"
    )
    _MEMORY_HINT.set(
        f"It needs about {size_text} beyond its input. To fit it, {hint}, {_GENERAL_MEMORY_HINT}."
    )
    if required_bytes > 1e8 and required_bytes > (
        total_bytes := get_backend(prototype).get_total_memory(prototype)
    ):
        raise DeviceMemoryError(
            f"The job is too large for this device's {total_bytes / 1e9:,.1f} GB. "
            f"{_MEMORY_HINT.get()}"
        )


def jit_compile[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Compile a pure array function on backends with JIT. Keyword-only arguments are static.

    The first argument is an array, or a tuple that starts with one.
    """

    @functools.wraps(function, updated=())
    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        first_leaf: Any = args[0]
        while isinstance(first_leaf, tuple | list):
            first_leaf = first_leaf[0]
        return get_backend(first_leaf).jit_compile(function)(*args, **kwargs)

    return dispatch


@contextmanager
def memory_budget(n_bytes: float) -> Iterator[None]:
    """Limit the chunks and working copies of the fits within a `with` block to about `n_bytes`.

    Results, and matrices whose size is the short axis squared, are not counted.

    Parameters
    ----------
    n_bytes : float
        At least 1e6. Outside such a block it is 256 MiB on a CPU and an eighth of a GPU's memory.

    Returns
    -------
    context manager

    Examples
    --------
    >>> import mbgpu
    >>> with memory_budget(64e6):
    ...     result = mbgpu.sca([np.eye(3) * [1, 3, 2]], 1, shared="rows")
    """
    if not 1e6 <= n_bytes < float("inf"):
        raise ValueError(f"The memory budget must be at least 1e6 bytes, not n_bytes={n_bytes!r}.")
    token = _MEMORY_BUDGET.set(int(n_bytes))
    try:
        yield
    finally:
        _MEMORY_BUDGET.reset(token)


def fits_on_device(n_bytes: int, prototype: Array) -> bool:
    """Whether `n_bytes` is within the memory budget if one is set, or else half the free memory."""
    budget = _MEMORY_BUDGET.get()
    return (
        n_bytes <= budget if budget else get_backend(prototype).can_allocate(2 * n_bytes, prototype)
    )


def get_memory_budget(prototype: Array) -> int:
    backend = get_backend(prototype)
    return _MEMORY_BUDGET.get() or (
        2**28 if backend.is_on_cpu(prototype) else backend.get_total_memory(prototype) // 8
    )


_IS_XLA_FORCED: ContextVar[bool] = ContextVar("is_xla_forced", default=False)


@contextmanager
def use_xla_on_cpu() -> Iterator[None]:
    """Act as MBGPU_XLA_ON_CPU does, so that a benchmark labelled JAX measures JAX."""
    token = _IS_XLA_FORCED.set(True)
    try:
        yield
    finally:
        _IS_XLA_FORCED.reset(token)


def get_compute_device_spec(backend: str, device: str) -> tuple[str, str]:
    """Return the backend and device that compute on arrays of `backend` and `device`."""
    is_jax_cpu = backend == "jax" and device.startswith("cpu")
    if is_jax_cpu and not (_IS_XLA_FORCED.get() or os.getenv("MBGPU_XLA_ON_CPU")):
        return "numpy", "cpu"
    return backend, device


def _get_numpy_views(data: Any, options: Any = None) -> tuple[Any, Any] | None:
    """Return `data` and `options` with NumPy views for their arrays, if NumPy computes on those.

    Return None if they are traced, sparse, streamed or on several devices: those take their
    backend's code path, with its errors. `options` may contain NumPy arrays already.
    """
    arrays = list(iter_arrays([data], include_named_tuples=True))
    arrays += [
        x
        for x in iter_arrays([options], include_named_tuples=True)
        if not isinstance(x, np.ndarray)
    ]
    if not arrays or requires_static_shapes(arrays):
        return None
    device_spec, *other_specs = set(map(get_device_spec, arrays))
    if other_specs or get_compute_device_spec(*device_spec) == device_spec:
        return None

    def get_view(x: Any) -> Any:
        # NumPy has no arithmetic for bfloat16.
        return np.asarray(x) if is_array(x) and x.dtype.kind in "biufc" else x

    views = map_leaves(get_view, (data, options))
    return (
        views
        if all(isinstance(x, np.ndarray) for x in iter_arrays(views, include_named_tuples=True))
        else None
    )


def as_numpy_views(values: list[Any]) -> list[Any]:
    """Convert JAX CPU arrays to views, for estimators, whose host results must stay on the host."""
    return views[0] if (views := _get_numpy_views(values)) else values


def restore_backend(result: Any, prototype: Array) -> Any:
    """Move the arrays of `result` to the device of `prototype`.

    A nested named tuple is a report, such as `Convergence`, and stays on the host.
    """

    def move_arrays(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return backend.from_host(x, prototype)
        return type(x)(map(move_arrays, x)) if type(x) in (list, tuple) else x

    backend = get_backend(prototype)
    with backend.use_call_settings(prototype):
        result = (
            result._make(map(move_arrays, result))
            if hasattr(result, "_fields")
            else move_arrays(result)
        )
        backend.synchronize(result, prototype)
    return result
