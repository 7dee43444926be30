"""The CuPy backend."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import array_api_compat.cupy
import cupy
import cupy.cublas
import cupyx
from cupy._core import _routines_linalg as compute_types

from mbgpu._backends.base import MIN_JACOBI_EIGH_BATCH, Backend, CsrArrays, sum_halves
from mbgpu._backends.batched import compute_jacobi_eigh
from mbgpu._types import Array

_MAX_JACOBI_EIGH_SIZE = 128  # Larger matrices are solved faster one by one.


@contextmanager
def _use_ieee_products() -> Iterator[None]:
    """Suspend `CUPY_TF32=1`, for which CuPy has no public switch. complex64 follows float32."""
    previous_type = compute_types.get_compute_type(cupy.float32)
    compute_types.set_compute_type(cupy.float32, compute_types.COMPUTE_TYPE_DEFAULT)
    try:
        yield
    finally:
        compute_types.set_compute_type(cupy.float32, previous_type)


def _factorize_separately(factorize: Callable[[Array], Any], x: Array) -> tuple[Array, ...]:
    """Factorize each matrix of `x` and stack the factors, avoiding CuPy's Jacobi solvers."""
    if x.ndim == 2 or not x.size:
        return tuple(factorize(x))
    results = [factorize(matrix) for matrix in x.reshape(-1, *x.shape[-2:])]
    return tuple(
        cupy.stack(factors).reshape(*x.shape[:-2], *factors[0].shape)
        for factors in zip(*results, strict=True)
    )


class CupyBackend(Backend):
    def list_devices(self) -> dict[str, str]:
        runtime = cupy.cuda.runtime
        n_devices = runtime.getDeviceCount() if cupy.cuda.is_available() else 0
        return {
            f"cuda:{index}": runtime.getDeviceProperties(index)["name"].decode()
            for index in range(n_devices)
        }

    def from_numpy(self, x: Array, device: str) -> Array:
        with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
            return cupy.asarray(x)

    def to_numpy(self, x: Array) -> Array:
        return cupy.asnumpy(x)

    def has_float64(self, x: Array) -> bool:
        return True

    def get_device_name(self, x: Array) -> str:
        return f"cuda:{x.device.id}"

    def build_csr_matmat(
        self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
    ) -> Callable[[Array], Array]:
        from cupyx.scipy.sparse import csr_matrix

        matrix = csr_matrix((data, indices, indptr), shape=shape)
        return lambda dense: matrix @ dense

    def multiply_sparse_transposed(
        self, csr_arrays: CsrArrays, shape: tuple[int, int], dense: Array
    ) -> Array | None:
        from cupyx.cusparse import spmm
        from cupyx.scipy.sparse import csr_matrix

        if self.is_single(dense):  # It sums sequentially, which loses accuracy in float32.
            return None
        return spmm(csr_matrix(csr_arrays, shape=shape), cupy.asfortranarray(dense), transa=True)

    def is_on_cpu(self, x: Array) -> bool:
        return False

    def get_total_memory(self, x: Array) -> int:
        with cupy.cuda.Device(x.device.id):
            limit = cupy.get_default_memory_pool().get_limit()  # CUPY_GPU_MEMORY_LIMIT, or 0
            return int(min(x.device.mem_info[1], limit or math.inf))

    def get_free_memory(self, x: Array) -> int:
        with cupy.cuda.Device(x.device.id):
            pool = cupy.get_default_memory_pool()
            unused_bytes = x.device.mem_info[0] + pool.free_bytes()
            return int(min(unused_bytes, self.get_total_memory(x) - pool.used_bytes()))

    def can_allocate(self, n_bytes: int, prototype: Array) -> bool:
        if super().can_allocate(n_bytes, prototype):
            return True
        # Another allocator's pool, such as RMM's, reports no free bytes, so try allocating them.
        has_other_allocator = cupy.cuda.get_allocator() != cupy.get_default_memory_pool().malloc
        if has_other_allocator and n_bytes <= self.get_total_memory(prototype):
            with suppress(MemoryError), cupy.cuda.Device(prototype.device.id):
                cupy.cuda.alloc(n_bytes)
                return True
        return False

    @contextmanager
    def use_call_settings(self, x: Array) -> Iterator[None]:
        # Without errstate, CuPy ignores the solver's status and returns a partial result.
        with (
            super().use_call_settings(x),
            cupy.cuda.Device(x.device.id),
            cupyx.errstate(linalg="raise"),
            _use_ieee_products(),
        ):
            yield

    def synchronize(self, result: Any, x: Array) -> None:
        x.device.synchronize()

    def cholesky(self, x: Array) -> Array:
        if x.ndim == 2:
            return super().cholesky(x)
        # CuPy does not report which matrices failed, so each factor is checked against its matrix.
        with cupyx.errstate(linalg="ignore"):
            lower = cupy.linalg.cholesky(x)
        diagonal = self.xp.linalg.diagonal(x).real
        residual = abs((abs(lower) ** 2).sum(axis=-1) - diagonal)
        is_accurate = residual <= 4 * x.shape[-1] * cupy.finfo(x.dtype).eps * diagonal
        is_valid = (is_accurate & (self.xp.linalg.diagonal(lower).real > 0)).all(axis=-1)
        return cupy.where(is_valid[..., None, None], lower, cupy.nan)

    def call_native_eigh(self, x: Array) -> Any:
        if x.shape[-1] > _MAX_JACOBI_EIGH_SIZE:
            return _factorize_separately(cupy.linalg.eigh, x)
        return cupy.linalg.eigh(x)

    def compute_accurate_eigh(self, x: Array) -> Any:
        if self._is_gpu_batch(x, MIN_JACOBI_EIGH_BATCH):
            return compute_jacobi_eigh(x, backend=self)
        return _factorize_separately(cupy.linalg.eigh, x)

    def eigvalsh(self, x: Array) -> Array:
        if x.shape[-1] > _MAX_JACOBI_EIGH_SIZE:
            return _factorize_separately(lambda matrix: [cupy.linalg.eigvalsh(matrix)], x)[0]
        return super().eigvalsh(x)

    def call_native_svd(self, x: Array, full: bool) -> Any:
        return _factorize_separately(partial(cupy.linalg.svd, full_matrices=full), x)

    def compute_sum_of_squares(self, x: Array) -> Array:
        flat = (x.T if x.flags.f_contiguous else x).ravel()
        if flat.size >= 2**31:  # cuBLAS takes a 32-bit length.
            return sum_halves(lambda span: self.compute_sum_of_squares(flat[span]), flat.size)
        return cupy.cublas.dotc(flat, flat).real  # `linalg.norm` would copy x.

    def compute_gram(self, x: Array) -> Array:
        # The recursive default is slower here, since CuPy copies slices.
        is_contiguous = x.flags.c_contiguous or x.flags.f_contiguous
        if x.dtype != cupy.float64 or min(x.shape) < 200 or not is_contiguous:
            return self.contract_rows(self.conj(x), x)
        # `syrk` copies x unless the result has its layout.
        upper = cupy.zeros((x.shape[1],) * 2, order="C" if x.flags.c_contiguous else "F")
        cupy.cublas.syrk("T", x, out=upper)
        return upper + cupy.triu(upper, 1).T


BACKEND = CupyBackend(array_api_compat.cupy, "cupy")
