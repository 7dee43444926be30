"""The backend interface, with default implementations for the Array API standard."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import array_api_compat
import numpy as np
import psutil

from mbgpu._backends import batched
from mbgpu._backends.thread_pool import use_single_blas_thread
from mbgpu._types import Array, Namespace

type CsrArrays = tuple[Array, Array, Array]  # SciPy's data, indices and indptr

MPS_ERROR_MESSAGE = (
    "Apple's GPU (mps) is not supported: it lacks float64, which float32 fits need too. "
    'Use device="cpu", or move tensors with .cpu().'
)
MAX_SEQUENTIAL_SUM_LENGTH = 8192  # A longer sequential float32 sum accumulates rounding error.
_MAX_BATCHED_MATMUL_SIZE = 2**27  # Entries of an operand, which a batched product may copy
# From these numbers of matrices, a GPU runs `batched` faster than one solver call per matrix.
_MIN_JACOBI_SVD_BATCH = 64
MIN_JACOBI_EIGH_BATCH = 256
_MIN_HOUSEHOLDER_BATCH_PER_COLUMN = 8
_MAX_BATCHED_FLOPS = 2**21  # rows * columns * min(rows, columns), for one matrix


def sum_halves(sum_range: Callable[[slice], Array], length: int) -> Array:
    """Add the results of `sum_range` on the two halves of `range(length)`."""
    return sum_range(slice(length // 2)) + sum_range(slice(length // 2, None))


class Backend:
    """Devices, transfers and native primitives of one array library. Holds no algorithm."""

    solver_errors: tuple[type[Exception], ...] = (np.linalg.LinAlgError,)
    is_mutable = True
    has_jit = False
    has_thread_pool = False
    max_batched_eigh_size = math.inf  # For larger matrices, a GPU's `eigh` loops over the batch.

    def __init__(self, xp: Namespace, name: str) -> None:
        self.xp = xp
        self.name = name

    def list_devices(self) -> dict[str, str]:
        """Return a description of each available device, by the name that `device=` accepts."""
        return {"cpu": "CPU"}

    def from_numpy(self, x: Array, device: str) -> Array:
        return x

    def to_numpy(self, x: Array) -> Array:
        return np.from_dlpack(x)

    def normalize_input(self, x: Array) -> Array:
        """Return an input array as plain data, without a subclass or an autograd graph."""
        return x

    def has_float64(self, x: Array) -> bool:
        dtypes = self.xp.__array_namespace_info__().dtypes(device=array_api_compat.device(x))
        return "float64" in dtypes

    def get_device_name(self, x: Array) -> str:
        return "cpu"

    def get_csr_arrays(self, x: Any) -> CsrArrays:
        """Return the CSR arrays of sparse `x`, with sorted indices. CuPy has SciPy's interface."""
        x = x.tocsr()
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        return x.data, x.indices, x.indptr

    def build_csr_matmat(
        self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
    ) -> Callable[[Array], Array]:
        """Return the function `dense -> X @ dense`, for the CSR matrix X."""
        raise TypeError(f"{self.name} has no sparse matrices; use another backend.")

    def multiply_sparse_transposed(
        self, csr_arrays: CsrArrays, shape: tuple[int, int], dense: Array
    ) -> Array | None:
        """Return X^T @ dense for the CSR matrix X, or None if that requires a transposed copy."""
        return None

    def is_on_cpu(self, x: Array) -> bool:
        return True

    def get_total_memory(self, x: Array) -> int:
        """Return the bytes of memory on the device of `x`."""
        return int(psutil.virtual_memory().total)

    def get_free_memory(self, x: Array) -> int:
        """Return the bytes that can still be allocated on the device of `x`."""
        return int(psutil.virtual_memory().available)

    def can_allocate(self, n_bytes: int, prototype: Array) -> bool:
        """Whether `n_bytes` more would fit on the device of `prototype`."""
        return n_bytes <= self.get_free_memory(prototype)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @contextmanager
    def use_call_settings(self, x: Array) -> Iterator[None]:
        """Apply the error, thread, precision and device settings for one call on `x`'s device."""
        # NumPy's BLAS, which solves small problems, must not compete with the backend's threads.
        shares_cores = self.has_thread_pool and self.is_on_cpu(x)
        # Overflow and failed factorizations are detected from the values, as on other backends.
        with (
            np.errstate(all="ignore"),
            use_single_blas_thread(bundled_only=True) if shares_cores else nullcontext(),
        ):
            yield

    def synchronize(self, result: Any, x: Array) -> None:
        """Wait until `result` has been computed, on the device of `x`."""

    def is_traced(self, x: Array) -> bool:
        return False

    def requires_gradient(self, x: Array) -> bool:
        """Whether a gradient with respect to `x` may be requested."""
        return self.is_traced(x)

    def stop_gradient(self, x: Array) -> Array:
        """Return `x` as a constant, for hand-written first derivatives. A second one raises."""
        return x

    def from_host(self, values: Array, prototype: Array) -> Array:
        """Move the NumPy array `values` to the device of `prototype`, keeping its dtype."""
        return self.xp.asarray(values, device=array_api_compat.device(prototype))

    def zeros(self, shape: tuple[int, ...], prototype: Array) -> Array:
        device = array_api_compat.device(prototype)
        return self.xp.zeros(shape, dtype=prototype.dtype, device=device)

    def raise_on_gradient(self, inputs: list[Array], message: str) -> list[Array]:
        """Wrap the traced `inputs` so that differentiating through them raises `message`."""
        raise NotImplementedError

    def attach_gradients(
        self, results: list[Array], inputs: list[Array], recompute: Callable[..., list[Array]]
    ) -> list[Array]:
        """Give `results` the gradients of `recompute(*inputs)`, which may have more columns."""
        raise NotImplementedError

    def run_cond[State](
        self, condition: Array, if_true: Callable[[], State], if_false: Callable[[], State]
    ) -> State:
        return if_true() if bool(condition) else if_false()

    def run_while_loop[State](
        self, condition: Callable[[State], Array], body: Callable[[State], State], state: State
    ) -> State:
        """Loop while `condition` holds. Without JIT, every iteration makes a host read."""
        while bool(condition(state)):
            state = body(state)
        return state

    def run_for_loop[State](
        self, body: Callable[[Any, State], State], state: State, n_iterations: int
    ) -> State:
        for index in range(n_iterations):
            state = body(index, state)
        return state

    def jit_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def set_row(self, x: Array, index: Any, row: Array) -> Array:
        """Return `x` with `x[index]` replaced by `row`, in place if arrays are mutable."""
        if getattr(index, "ndim", None) == 0 and self.is_on_cpu(x):
            index = int(index)  # The standard has no assignment at an array of indices.
        x[index, ...] = row
        return x

    def cholesky(self, x: Array) -> Array:
        """Return the lower factor, which contains NaN if `x` is not positive definite."""
        try:
            return self.xp.linalg.cholesky(x)
        except self.solver_errors:
            if x.ndim > 2:  # Only the failing matrices of a batch get NaN.
                return self.xp.stack([self.cholesky(matrix) for matrix in self.xp.unstack(x)])
            return self.xp.full_like(x, float("nan"))

    def _is_gpu_batch(self, x: Array, min_matrix_count: int) -> bool:
        """Whether `x` holds at least `min_matrix_count` small matrices, on a GPU."""
        return (
            x.ndim > 2
            and math.prod(x.shape[:-2]) >= min_matrix_count
            and 0 < math.prod(x.shape[-2:]) * min(x.shape[-2:]) <= _MAX_BATCHED_FLOPS
            and not self.is_on_cpu(x)
        )

    def _needs_jacobi_eigh(self, x: Array) -> bool:
        is_looping = x.shape[-1] > self.max_batched_eigh_size
        return is_looping and self._is_gpu_batch(x, MIN_JACOBI_EIGH_BATCH)

    def eigh(self, x: Array) -> Any:
        if self._needs_jacobi_eigh(x):
            return self.jit_compile(batched.compute_jacobi_eigh)(x, backend=self)
        return self.call_native_eigh(x)

    def compute_accurate_eigh(self, x: Array) -> Any:
        """`eigh`, with vectors as orthogonal as LAPACK's even where a faster solver exists."""
        return self.eigh(x)

    def eigvalsh(self, x: Array) -> Array:
        return self.eigh(x)[0] if self._needs_jacobi_eigh(x) else self.xp.linalg.eigvalsh(x)

    def call_native_eigh(self, x: Array) -> Any:
        return self.xp.linalg.eigh(x)

    def compute_smallest_eigenpairs(self, x: Array, n_pairs: int) -> Any:
        """As `eigh`, but it may return only the first `n_pairs`."""
        return self.eigh(x)

    def svd(self, x: Array, full: bool) -> Any:
        if self._is_gpu_batch(x, _MIN_JACOBI_SVD_BATCH):
            return self.jit_compile(batched.compute_jacobi_svd)(x, full=full, backend=self)
        return self.call_native_svd(x, full)

    def call_native_svd(self, x: Array, full: bool) -> Any:
        return self.xp.linalg.svd(x, full_matrices=full)

    def qr(self, x: Array) -> Any:
        if self._is_gpu_batch(x, _MIN_HOUSEHOLDER_BATCH_PER_COLUMN * min(x.shape[-2:])):
            return self.jit_compile(batched.compute_householder_qr)(x, full=False, backend=self)
        return self.xp.linalg.qr(x)

    def conj(self, x: Array) -> Array:
        return self.xp.conj(x) if x.dtype in (self.xp.complex64, self.xp.complex128) else x

    def is_single(self, x: Array) -> bool:
        return x.dtype in (self.xp.float32, self.xp.complex64)

    def find_largest_magnitudes(self, x: Array, k: int) -> Array:
        """Return the `k` largest magnitudes of each row, in descending order."""
        return self.xp.flip(self.xp.sort(self.xp.abs(x), axis=1), axis=1)[:, :k]

    def find_largest_indices(self, x: Array, k: int) -> Array:
        """Return the column indices of the `k` largest magnitudes of each row, in any order."""
        return self.xp.argsort(self.xp.abs(x), axis=1)[:, x.shape[1] - k :]

    def compute_row_dots(self, x: Array, y: Array) -> Array:
        """Return sum(conj(x) * y) over the last axis, with broadcasting."""
        return self.xp.sum(self.conj(x) * y, axis=-1)

    def compute_sum_of_squares(self, x: Array) -> Array:
        return self.xp.sum(self.xp.real(self.compute_row_dots(x, x)))

    def add_to_diagonal(self, x: Array, value: float) -> Array:
        """Return x + value I, in place if arrays are mutable."""
        x += value * self.xp.eye(x.shape[-1], dtype=x.dtype, device=array_api_compat.device(x))
        return x

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        """Return x - left @ right, as a new array."""
        return x - left @ right

    def contract_rows(self, x: Array, y: Array) -> Array:
        """Return x^T y. In float32 it adds partial sums, since a GPU may sum sequentially."""
        xp = self.xp
        n_rows = x.shape[0]
        column_counts = (x.shape[1], y.shape[1])
        # The partial sums stay small relative to the operands.
        chunk_size = max(MAX_SEQUENTIAL_SUM_LENGTH, 8 * min(column_counts))
        if n_rows < 2 * chunk_size or not self.is_single(x):
            return x.mT @ y
        if n_rows * max(column_counts) > _MAX_BATCHED_MATMUL_SIZE:
            return sum_halves(lambda rows: self.contract_rows(x[rows, :], y[rows, :]), n_rows)
        n_chunks = n_rows // chunk_size
        tail_start = n_chunks * chunk_size
        x_chunks = xp.reshape(x[:tail_start, :], (n_chunks, chunk_size, x.shape[1]))
        y_chunks = xp.reshape(y[:tail_start, :], (n_chunks, chunk_size, y.shape[1]))
        total = xp.sum(x_chunks.mT @ y_chunks, axis=0)
        return total if tail_start == n_rows else total + x[tail_start:, :].mT @ y[tail_start:, :]

    def multiply(self, x: Array, y: Array) -> Array:
        """Return x @ y for a large `x`. BLAS is faster if a thin result is computed as wide."""
        if y.shape[1] <= 64 or x.shape[0] < x.shape[1]:
            return self.contract_rows(y, x.mT).mT
        return self.contract_rows(x.mT, y)

    def multiply_transposed(self, x: Array, y: Array) -> Array:
        """Return x^T y, for operands with many rows, of which `y` has fewer columns."""
        return self.contract_rows(y, x).mT

    def compute_gram(self, x: Array) -> Array:
        """Return x^H x. Halving the columns recursively skips most of the lower triangle."""
        xp = self.xp
        half = x.shape[1] // 2
        if half < 100 or x.shape[0] < 4 * half:
            return self.contract_rows(self.conj(x), x)
        left = x[:, :half]
        right = x[:, half:]
        off_diagonal = self.contract_rows(self.conj(left), right)
        top = xp.concat([self.compute_gram(left), off_diagonal], axis=1)
        bottom = xp.concat([self.conj(off_diagonal).mT, self.compute_gram(right)], axis=1)
        return xp.concat([top, bottom], axis=0)
