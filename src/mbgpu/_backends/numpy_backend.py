"""The NumPy backend."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from mbgpu._backends.base import MAX_SEQUENTIAL_SUM_LENGTH, Backend, sum_halves
from mbgpu._backends.thread_pool import (
    contract_in_threads,
    sum_squares_in_threads,
    use_single_blas_thread,
)
from mbgpu._types import Array

_MATMUL_CHUNK_ROWS = 500  # Few enough that BLAS multiplies a chunk without packing it


def _limit_lapack_threads(x: Array) -> AbstractContextManager[Any]:
    """LAPACK processes a narrow matrix column by column, up to 3 times slower with threads."""
    is_narrow = x.ndim == 2 and min(x.shape) <= 200 and 10_000 < x.size <= 200_000
    return use_single_blas_thread(bundled_only=True) if is_narrow else nullcontext()


class NumpyBackend(Backend):
    def __init__(self) -> None:
        super().__init__(np, "numpy")

    def to_numpy(self, x: Array) -> Array:
        return np.asarray(x)

    def from_host(self, values: Array, prototype: Array) -> Array:
        return np.asarray(values)

    def normalize_input(self, x: Array) -> Array:
        x = np.asarray(x)
        # BLAS needs one axis of unit stride; otherwise NumPy copies on every product.
        is_blas_compatible = x.ndim < 2 or (x.itemsize in x.strides and min(x.strides) > 0)
        return x if is_blas_compatible else np.ascontiguousarray(x)

    def has_float64(self, x: Array) -> bool:
        return True

    def svd(self, x: Array, full: bool) -> Any:
        with _limit_lapack_threads(x):
            return super().svd(x, full)

    def qr(self, x: Array) -> Any:
        with _limit_lapack_threads(x):
            return super().qr(x)

    def compute_smallest_eigenpairs(self, x: Array, n_pairs: int) -> Any:
        # A larger matrix would wake the threads of SciPy's BLAS, which compete with NumPy's.
        if not 4 * n_pairs <= len(x) <= 64 or x.dtype.kind == "c":
            return self.eigh(x)
        from scipy.linalg.lapack import dsyevr, ssyevr

        syevr = ssyevr if self.is_single(x) else dsyevr
        values, vectors, n_computed, _, status = syevr(x, range="I", iu=n_pairs, lwork=64 * len(x))
        # Bisection can miscount tied eigenvalues.
        return self.eigh(x) if status or n_computed != n_pairs else (values[:n_pairs], vectors)

    def zeros(self, shape: tuple[int, ...], prototype: Array) -> Array:
        return np.zeros(shape, prototype.dtype)

    def conj(self, x: Array) -> Array:
        return x.conj()  # The method, unlike the function, returns a real array uncopied.

    def is_single(self, x: Array) -> bool:
        return x.dtype.char in "fF"

    def find_largest_magnitudes(self, x: Array, k: int) -> Array:
        magnitudes = np.abs(x, order="C")
        magnitudes.partition(-k, axis=1)
        return np.sort(magnitudes[:, -k:], axis=1)[:, ::-1]

    def find_largest_indices(self, x: Array, k: int) -> Array:
        thresholds = self.find_largest_magnitudes(x, k)[:, -1:]
        flat_indices = np.flatnonzero((x >= thresholds) | (x <= -thresholds))
        if len(flat_indices) == len(x) * k:  # Without ties, this takes half as long.
            return flat_indices.reshape(-1, k) % x.shape[1]
        return np.argpartition(np.abs(x), -k, axis=1)[:, -k:]

    def compute_row_dots(self, x: Array, y: Array) -> Array:
        if x.shape[-1] > MAX_SEQUENTIAL_SUM_LENGTH and self.is_single(x):
            return sum_halves(
                lambda span: self.compute_row_dots(x[..., span], y[..., span]), x.shape[-1]
            )
        if x.strides[-1] == y.strides[-1] == x.itemsize:
            return np.vecdot(x, y)
        return np.einsum("...i,...i->...", x.conj(), y)

    def compute_sum_of_squares(self, x: Array) -> Array:
        if x.ndim == 2 and x.strides[0] < x.strides[1]:
            x = x.T
        # One BLAS call per thread; in float32 a sum that long would lose digits.
        if x.dtype == np.float64 and x.flags.c_contiguous:
            return sum_squares_in_threads(x)
        return super().compute_sum_of_squares(x)

    def add_to_diagonal(self, x: Array, value: float) -> Array:
        np.einsum("...ii->...i", x)[...] += value
        return x

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        # In the layout of x: arithmetic between different layouts is several times slower.
        result = (right.T @ left.T).T if x.strides[0] < x.strides[1] else left @ right
        return np.subtract(x, result, out=result)

    def contract_rows(self, x: Array, y: Array) -> Array:
        return contract_in_threads(x, y)  # BLAS adds a matrix product in blocks.

    def multiply(self, x: Array, y: Array) -> Array:
        # OpenBLAS packs a wide operand faster on the left.
        is_wide = x.shape[0] < x.shape[1] and y.shape[1] <= 64
        return contract_in_threads(x.T, y) if is_wide else super().multiply(x, y)

    def multiply_transposed(self, x: Array, y: Array) -> Array:
        if len(x) > MAX_SEQUENTIAL_SUM_LENGTH and y.shape[1] == 1 and self.is_single(x):
            return sum_halves(lambda span: self.multiply_transposed(x[span], y[span]), len(x))
        tail_start = len(x) - len(x) % _MATMUL_CHUNK_ROWS
        if (
            tail_start < 20 * _MATMUL_CHUNK_ROWS
            or y.shape[1] == 1
            or x.shape[1] * y.shape[1] > 2000
        ):
            return super().multiply_transposed(x, y)
        # BLAS spends a narrow product's time on repacking, which it skips for small matrices.
        x_chunks = x[:tail_start].reshape(-1, _MATMUL_CHUNK_ROWS, x.shape[1])
        y_chunks = y[:tail_start].reshape(-1, _MATMUL_CHUNK_ROWS, y.shape[1])
        return np.sum(x_chunks.mT @ y_chunks, axis=0) + x[tail_start:].T @ y[tail_start:]

    def compute_gram(self, x: Array) -> Array:
        # NumPy recognizes a real symmetric product and calls syrk.
        return super().compute_gram(x) if np.iscomplexobj(x) else contract_in_threads(x, x)


BACKEND = NumpyBackend()
