"""A compressed sparse row (CSR) matrix whose operations all run on the device that holds it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, jit_compile, sparse_threads, to_numpy
from mbgpu._backends.arrays import cast, convert_like, get_host_dtype, take, zeros
from mbgpu._backends.registry import get_sparse_backend
from mbgpu._types import Array


def _arange(stop: int, prototype: Array) -> Array:
    return get_namespace(prototype).arange(stop, dtype=prototype.dtype, device=device(prototype))


@jit_compile
def _scatter_entries(
    values: Array,
    rows: Array,
    columns: Array,
    first_row: int,
    first_column: int,
    *,
    shape: tuple[int, int],
) -> Array:
    """Return the dense submatrix of `shape` that starts at (`first_row`, `first_column`)."""
    xp = get_namespace(values)
    n_rows, n_columns = shape
    rows = xp.astype(rows, xp.int64) - first_row
    columns = xp.astype(columns, xp.int64) - first_column
    is_inside = (rows >= 0) & (rows < n_rows) & (columns >= 0) & (columns < n_columns)
    # Entries outside the submatrix are written to one extra element, which is discarded.
    flat_indices = xp.where(is_inside, rows * n_columns + columns, n_rows * n_columns)
    buffer = zeros((n_rows * n_columns + 1,), values)
    buffer = get_backend(values).set_row(buffer, flat_indices, values)
    return xp.reshape(buffer[:-1], shape)


class CsrMatrix:
    """SciPy's layout: row i has `data[indptr[i] : indptr[i + 1]]`, at sorted column `indices`."""

    def __init__(self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]):
        self.data = data
        self.indices = indices
        self.indptr = indptr
        self.shape = shape
        self.backend = get_backend(data)
        self.nnz = data.shape[0]

    @cached_property
    def row_indices(self) -> Array:
        """The row of each stored entry."""
        entries = _arange(self.nnz, self.indptr)
        return cast(self.backend.xp.searchsorted(self.indptr, entries + 1) - 1, self.indptr.dtype)

    @cached_property
    def transposed(self) -> "CsrMatrix":
        if self.backend.is_on_cpu(self.data):  # SciPy's counting sort is many times faster.
            return convert_to_csr(self.to_scipy().T, self.data)
        xp = self.backend.xp
        order = xp.argsort(self.indices, stable=True)
        columns = _arange(self.shape[1] + 1, self.indices)
        indptr = cast(xp.searchsorted(xp.take(self.indices, order), columns), self.indptr.dtype)
        return CsrMatrix(
            xp.take(self.data, order), xp.take(self.row_indices, order), indptr, self.shape[::-1]
        )

    @cached_property
    def _native_matmat(self) -> Callable[[Array], Array]:
        return self.backend.build_csr_matmat(self.data, self.indices, self.indptr, self.shape)

    def matmat(self, matrix: Array) -> Array:
        if self.nnz and matrix.shape[1]:
            return self._native_matmat(matrix)
        return zeros((self.shape[0], matrix.shape[1]), matrix)

    def matmat_transposed(self, matrix: Array) -> Array:
        return self.transposed.matmat(matrix)

    def matmat_transposed_once(self, matrix: Array) -> Array:
        """As `matmat_transposed`, for a single product, which does not amortize a transposition."""
        product = None
        if self.nnz and matrix.shape[1]:
            csr_arrays = (self.data, self.indices, self.indptr)
            product = self.backend.multiply_sparse_transposed(csr_arrays, self.shape, matrix)
        return self.matmat_transposed(matrix) if product is None else product

    def to_dense(self, rows: slice, columns: slice) -> Array:
        row_range = range(self.shape[0])[rows]
        column_range = range(self.shape[1])[columns]
        if len(column_range) * self.shape[0] < len(row_range) * self.shape[1]:
            return self.transposed.to_dense(columns, rows).mT
        start = int(self.indptr[row_range.start])
        stop = int(self.indptr[row_range.stop])
        if self.backend.has_jit:  # Round up to a power of 2, since each length is compiled.
            n_entries = min(1 << (stop - start).bit_length(), self.nnz)
            start = min(start, self.nnz - n_entries)
            stop = start + n_entries
        return _scatter_entries(
            self.data[start:stop],
            self.row_indices[start:stop],
            self.indices[start:stop],
            row_range.start,
            column_range.start,
            shape=(len(row_range), len(column_range)),
        )

    def take(self, rows: Array) -> "CsrMatrix":
        xp = self.backend.xp
        starts = take(self.indptr, rows)
        stops = take(self.indptr, rows + 1)
        indptr = cast(xp.cumulative_sum(stops - starts, include_initial=True), self.indptr.dtype)
        entries = _arange(int(indptr[-1]), indptr)
        sources = entries + xp.take(starts - indptr[:-1], xp.searchsorted(indptr, entries + 1) - 1)
        data = xp.take(self.data, sources)
        indices = xp.take(self.indices, sources)
        return CsrMatrix(data, indices, indptr, (len(rows), self.shape[1]))

    def take_columns(self, columns: Array) -> "CsrMatrix":
        return self.transposed.take(columns).transposed

    def sum_entries(
        self, transform: Callable[..., Array], axis: int, centers: Array | None = None
    ) -> Array:
        """Sum `transform(stored entries - centers)` along `axis`, in float64 for long sums."""
        if axis == 0:
            return self.transposed.sum_entries(transform, 1, centers)
        xp = self.backend.xp
        data = cast(self.data, xp.float64)
        data = transform(data if centers is None else data - xp.take(centers, self.row_indices))
        ones = xp.ones((self.shape[1], 1), dtype=data.dtype, device=device(data))
        return CsrMatrix(data, self.indices, self.indptr, self.shape).matmat(ones)[:, 0]

    def to_scipy(self) -> Any:
        csr_arrays = (self.data, self.indices, self.indptr)
        return scipy.sparse.csr_array(tuple(map(to_numpy, csr_arrays)), shape=self.shape)


class ScipyCsrMatrix(CsrMatrix):
    """The implementation for NumPy. SciPy's products need no transposed copy."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.data, matrix.indices, matrix.indptr, matrix.shape)
        self.matrix = matrix

    def matmat(self, matrix: Array) -> Array:
        return sparse_threads.multiply(self.matrix, matrix)

    def matmat_transposed(self, matrix: Array) -> Array:
        return sparse_threads.multiply_transposed(self.matrix, matrix)

    def to_dense(self, rows: slice, columns: slice) -> Array:
        return self.matrix[rows, columns].toarray()

    def take(self, rows: Array) -> CsrMatrix:
        return ScipyCsrMatrix(self.matrix[rows])

    def take_columns(self, columns: Array) -> CsrMatrix:
        return ScipyCsrMatrix(self.matrix[:, columns])

    def sum_entries(
        self, transform: Callable[..., Array], axis: int, centers: Array | None = None
    ) -> Array:
        return sparse_threads.sum_entries(self.matrix, transform, axis, centers)


def convert_to_csr(matrix: Any, prototype: Array) -> CsrMatrix:
    """Convert any sparse `matrix` to the backend, device and dtype of `prototype`.

    Duplicate entries are summed.
    """
    source = CsrMatrix(*get_sparse_backend(matrix).get_csr_arrays(matrix), tuple(matrix.shape))
    backend = get_backend(prototype)
    if isinstance(prototype, np.ndarray):
        return ScipyCsrMatrix(source.to_scipy().astype(get_host_dtype(prototype), copy=False))
    if source.backend is backend and device(source.data) == device(prototype):
        data = cast(source.data, prototype.dtype)
        return CsrMatrix(data, source.indices, source.indptr, source.shape)
    host_matrix = source.to_scipy()
    indices, indptr = (
        backend.xp.asarray(np.require(index_array, requirements="W"), device=device(prototype))
        for index_array in (host_matrix.indices, host_matrix.indptr)
    )
    return CsrMatrix(convert_like(host_matrix.data, prototype), indices, indptr, source.shape)
