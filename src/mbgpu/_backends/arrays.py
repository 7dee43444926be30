"""Array utilities that the Array API standard lacks: dtypes, norms, constructors and transfers."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, jit_compile, to_numpy
from mbgpu._types import Array, Namespace

# Singular values below this many eps of the Frobenius norm are rounding noise.
RANK_EPS = 32
# Up to this dimension, a kernel launch costs more than the operation does on the host.
_MAX_HOST_SIZE = 128


class DtypeInfo(NamedTuple):
    eps: float
    bits: int  # Of the real part; 0 for integers
    is_complex: bool


@cache
def get_dtype_info(xp: Namespace, dtype: Any) -> DtypeInfo:
    """Cached, since querying the namespace on every call slows small fits."""
    if not xp.isdtype(dtype, ("real floating", "complex floating")):
        return DtypeInfo(0.0, 0, False)
    info = xp.finfo(dtype)
    return DtypeInfo(float(info.eps), int(info.bits), xp.isdtype(dtype, "complex floating"))


def cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else get_namespace(x).astype(x, dtype)


def get_eps(x: Array) -> float:
    return get_dtype_info(get_namespace(x), x.dtype).eps


def is_double(x: Array) -> bool:
    return get_eps(x) < 1e-10


def is_complex(x: Array) -> bool:
    return get_dtype_info(get_namespace(x), x.dtype).is_complex


def to_single(x: Array) -> Array:
    xp = get_namespace(x)
    return cast(x, xp.complex64 if is_complex(x) else xp.float32)


def conj(x: Array) -> Array:
    return get_backend(x).conj(x)


def adjoint(x: Array) -> Array:
    return conj(x).mT


def real(x: Array) -> Array:
    return get_namespace(x).real(x) if is_complex(x) else x


def abs_squared(x: Array) -> Array:
    return real(conj(x) * x)


def compute_row_dots(x: Array, y: Array) -> Array:
    """Return the real inner products along the last axis."""
    return real(get_backend(x).compute_row_dots(x, y))


def compute_inner_product(x: Array, y: Array) -> Array:
    return get_namespace(x).sum(compute_row_dots(x, y))


@jit_compile
def compute_column_norms(x: Array) -> Array:
    return get_namespace(x).sqrt(compute_row_dots(x.mT, x.mT))


@jit_compile
def compute_frobenius_norm(x: Array) -> Array:
    return get_namespace(x).sqrt(get_backend(x).compute_sum_of_squares(x))


def clip_below(x: Array, minimum: Any) -> Array:
    return get_namespace(x).where(x < minimum, minimum, x)


def reciprocal_or_zero(x: Array) -> Array:
    """Return 1 / x, and 0 where x is 0."""
    return 1 / get_namespace(x).where(x == 0, math.inf, x)


def get_real_diagonal(x: Array) -> Array:
    return real(get_namespace(x).linalg.diagonal(x))


def eye(size: int, prototype: Array) -> Array:
    return get_namespace(prototype).eye(size, dtype=prototype.dtype, device=device(prototype))


def add_identity(x: Array, value: float) -> Array:
    """Return x + value I. It may modify `x`, to which there must be no other reference."""
    return get_backend(x).add_to_diagonal(x, value)


def subtract_product(x: Array, left: Array, right: Array) -> Array:
    return get_backend(x).subtract_product(x, left, right)


def zeros(shape: tuple[int, ...], prototype: Array) -> Array:
    return get_backend(prototype).zeros(shape, prototype)


def get_host_dtype(prototype: Array, complex_valued: bool | None = None) -> str:
    """Return the NumPy dtype with the precision of `prototype`, and by default with its kind."""
    info = get_dtype_info(get_namespace(prototype), prototype.dtype)
    complex_valued = info.is_complex if complex_valued is None else complex_valued
    return f"complex{2 * info.bits}" if complex_valued else f"float{info.bits}"


def create_prototype(x: Array, dtype: Any) -> Array:
    """Return a 1 x 1 array of the floating `dtype`, on the device of `x`."""
    info = get_dtype_info(get_namespace(x), dtype)
    host_dtype = f"complex{2 * info.bits}" if info.is_complex else f"float{info.bits}"
    host_array = np.zeros((1, 1), host_dtype)
    return get_backend(x).from_host(host_array, x)


def to_device(values: Any, prototype: Array) -> Array:
    """Copy host `values` to the device and precision of `prototype`. Real values stay real."""
    host_array = np.asarray(values)
    host_array = np.array(
        host_array, dtype=get_host_dtype(prototype, host_array.dtype.kind == "c"), order="C"
    )
    return get_backend(prototype).from_host(host_array, prototype)


def convert_like(x: Array, prototype: Array) -> Array:
    """Return `x` with the backend and dtype of `prototype`, copied only if necessary."""
    if type(x) is type(prototype) or get_backend(x) is get_backend(prototype):
        return cast(x, prototype.dtype)
    host_array = np.require(to_numpy(x), get_host_dtype(prototype), ["C", "W"])
    return get_backend(prototype).from_host(host_array, prototype)


def to_host(x: Array) -> Array:
    """Copy the small array `x` to the host, in double precision."""
    return to_numpy(x).astype(np.complex128 if is_complex(x) else np.float64)


def take(x: Array, indices: Any, axis: int = -1) -> Array:
    """Select along `axis` by `indices`, which are on the host."""
    return _take(x, get_backend(x).from_host(np.array(indices, np.int32), x), axis=axis)


@jit_compile
def _take(x: Array, indices: Array, *, axis: int) -> Array:
    return get_namespace(x).take(x, indices, axis=axis)


@lru_cache(maxsize=16)
def _draw_standard_normal(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(0).standard_normal(shape)


def generate_gaussian_matrix(shape: tuple[int, ...], prototype: Array) -> Array:
    """Return standard normal values from a fixed seed, identical on every backend."""
    return convert_like(_draw_standard_normal(shape).copy(), prototype)


def is_solved_on_host(x: Array, ndim: int = 2) -> bool:
    """Whether `x` has `ndim` axes and small matrices, or is a JAX CPU array."""
    backend = get_backend(x)
    return (x.ndim == ndim and max(x.shape[-2:]) <= _MAX_HOST_SIZE) or (
        backend.has_jit and backend.is_on_cpu(x)
    )


def move_to_host_if_small(*arrays: Array) -> list[Array]:
    """Convert `arrays` to NumPy if all are matrices with dimensions up to `_MAX_HOST_SIZE`.

    JAX CPU arrays are always converted, to avoid compilation. Others are returned unchanged.
    """
    if set(map(type, arrays)) == {np.ndarray}:
        return list(arrays)
    if all(map(is_solved_on_host, arrays)):
        return [get_backend(x).to_numpy(x) for x in arrays]
    return list(arrays)


def to_double(x: Array) -> Array:
    """Cast `x` to double precision, if its device supports that."""
    xp = get_namespace(x)
    if not get_backend(x).has_float64(x):
        return x
    return cast(x, xp.complex128 if is_complex(x) else xp.float64)
