"""Validation of arguments, with the same errors on every backend."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from array_api_compat import device, is_dask_array

from mbgpu._backends import get_backend, get_namespace, is_array, is_traced, to_numpy
from mbgpu._backends.arrays import get_dtype_info
from mbgpu._backends.registry import is_sparse
from mbgpu._types import Array

_TABLE_ATTRIBUTES = ("iloc", "to_pandas", "collect_schema", "label_table")


def is_labeled(x: Any) -> bool:
    """Whether `x` is a table or an AnnData. The check imports no table library."""
    if is_array(x):
        return False
    return hasattr(x, "obs_names") or any(
        getattr(x, name, None) is not None for name in _TABLE_ATTRIBUTES
    )


def _to_numeric_host_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in or drop them.")
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim > 0:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular table of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not values of type {array.dtype}.")
    widest_dtype = np.dtype(np.complex128 if array.dtype.kind == "c" else np.float64)
    native_dtype = (
        widest_dtype if array.itemsize > widest_dtype.itemsize else array.dtype.newbyteorder("=")
    )
    return array.astype(native_dtype, copy=False)


def validate_host_array(name: str, value: Any) -> Array:
    """Return the small real argument `value` as a NumPy array."""
    return validate_arrays({name: to_numpy(value) if is_array(value) else value}, real=True)[0][0]


def _select_compute_dtype(arrays: Sequence[Array]) -> Any:
    xp = get_namespace(arrays[0])
    dtype_infos = [get_dtype_info(xp, x.dtype) for x in arrays]
    is_complex = any(info.is_complex for info in dtype_infos)
    is_single = all(0 < info.bits <= 32 for info in dtype_infos)
    if is_single or not get_backend(arrays[0]).has_float64(arrays[0]):
        return xp.complex64 if is_complex else xp.float32
    return xp.complex128 if is_complex else xp.float64


def validate_arrays(inputs: Mapping[str, Any], *, real: bool = False) -> tuple[list[Array], Any]:
    """Return `inputs` as arrays of one backend and device, and the floating dtype to compute in.

    Lists and tables take the backend and device of the other inputs. No array is cast.
    """
    for name, x in inputs.items():
        if is_sparse(x):
            raise TypeError(f"{name} is sparse, but must be dense here.")
        if is_dask_array(x):
            raise TypeError(f"{name} must be in memory; call .compute() on it.")
    arrays = {
        name: x
        if is_array(x) and not isinstance(x, np.ndarray)
        else _to_numeric_host_array(name, x)
        for name, x in inputs.items()
    }
    reference_name = next((name for name, x in inputs.items() if is_array(x)), next(iter(inputs)))
    reference_name = next((name for name, x in arrays.items() if is_traced(x)), reference_name)
    backend = get_backend(arrays[reference_name])
    target_device = device(arrays[reference_name])
    for name, x in arrays.items():
        # Under tracing, NumPy arrays are accepted as constants.
        is_tracing = is_traced(x) or is_traced(arrays[reference_name])
        if not is_array(inputs[name]) or (is_tracing and isinstance(x, np.ndarray)):
            if not backend.has_float64(arrays[reference_name]):
                x = x.astype(np.complex64 if x.dtype.kind == "c" else np.float32)
            x = backend.from_host(x, arrays[reference_name])
        elif get_backend(x) is not backend or not (is_tracing or device(x) == target_device):
            raise TypeError(
                f"{reference_name} is a {backend.name} array on {target_device}, but {name} is a "
                f"{get_backend(x).name} array on {device(x)}. Move both to one device with "
                "mbgpu.asarray(x, backend=..., device=...)."
            )
        if real and get_dtype_info(backend.xp, x.dtype).is_complex:
            raise TypeError(f"{name} is complex, but this method is defined for real data.")
        arrays[name] = backend.normalize_input(x)
    return list(arrays.values()), _select_compute_dtype(list(arrays.values()))


def check_matrix(name: str, x: Array, min_rows: int = 1) -> None:
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"{name} has unknown chunk sizes; call its compute_chunk_sizes().")
    if len(x.shape) != 2 or x.shape[0] < min_rows or x.shape[1] == 0:
        raise ValueError(
            f"{name} must be a matrix with at least one row and one column, "
            f"but its shape is {tuple(x.shape)}."
        )


def find_first_true(mask: Array) -> tuple[int, ...] | None:
    """Return the index of the first true entry. Under tracing, None: bad input then gives NaN."""
    xp = get_namespace(mask)
    if is_traced(mask) or not bool(xp.any(mask)):
        return None
    flat_index = int(xp.argmax(xp.astype(xp.reshape(mask, (-1,)), xp.int8)))
    return tuple(int(index) for index in np.unravel_index(flat_index, tuple(mask.shape)))


def check_finite(name: str, x: Array, first_row: int = 0) -> None:
    """Raise for the first NaN or infinity of `x`, which is a matrix from row `first_row` on."""
    if index := find_first_true(~get_namespace(x).isfinite(x)):
        raise ValueError(
            f"{name} has {to_numpy(x[index])} at row {first_row + index[0]}, column {index[1]} "
            "(counting from 0). Drop or impute NaN and infinite values first."
        )


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_number(
    name: str, value: Any, is_valid: Callable[[float], bool], requirement: str
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (math.isfinite(value) and is_valid(float(value))):
        raise ValueError(f"{name} must be {requirement}, not {value}.")
    return float(value)


def check_tolerance(tol: Any, default: float) -> float:
    return default if tol is None else check_number("tol", tol, lambda x: x >= 0, "0 or more")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
