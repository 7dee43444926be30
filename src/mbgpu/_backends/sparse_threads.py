"""SciPy's single-threaded CSR products, parallelized over row ranges in the thread pool."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from mbgpu._backends.thread_pool import activate_thread_pool, get_thread_pool
from mbgpu._types import Array

_MIN_ENTRIES_PER_THREAD = 200_000  # For fewer, dispatching costs more than it saves.


def _view_rows(matrix: Any, rows: slice, *, transposed: bool) -> Any:
    """Return `matrix[rows]` or its transpose. SciPy's slices and constructors would copy."""
    from scipy.sparse import csc_array, csr_array

    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    shape = (len(indptr) - 1, matrix.shape[1])
    dtype = matrix.dtype
    view = csc_array(shape[::-1], dtype=dtype) if transposed else csr_array(shape, dtype=dtype)
    view.data = matrix.data[entries]
    view.indices = matrix.indices[entries]
    view.indptr = indptr - indptr[0]
    return view


def _split_rows(matrix: Any, n_ranges: int) -> list[slice]:
    """Return `n_ranges` row ranges with about equal numbers of stored entries."""
    boundaries = np.searchsorted(matrix.indptr, np.linspace(0, matrix.nnz, n_ranges + 1)[1:-1])
    return [slice(*pair) for pair in pairwise([0, *boundaries.tolist(), matrix.shape[0]])]


def _map_row_ranges(matrix: Any, function: Callable[[slice], Array]) -> list[Array]:
    max_threads = matrix.nnz // _MIN_ENTRIES_PER_THREAD
    with activate_thread_pool() if max_threads > 1 else nullcontext():
        pool = get_thread_pool()
        first_range, *other_ranges = _split_rows(matrix, min(pool.n_threads, max_threads))
        pending = pool.map(function, other_ranges)
        return [function(first_range), *pending]


def multiply(matrix: Any, dense: Array) -> Array:
    """Return matrix @ dense."""
    dense = np.ascontiguousarray(dense)
    chunks = _map_row_ranges(
        matrix, lambda rows: _view_rows(matrix, rows, transposed=False) @ dense
    )
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def multiply_transposed(matrix: Any, dense: Array) -> Array:
    """Return matrix^T @ dense."""
    dense = np.ascontiguousarray(dense)
    summands = _map_row_ranges(
        matrix, lambda rows: _view_rows(matrix, rows, transposed=True) @ dense[rows]
    )
    return sum(summands[1:], summands[0])


def sum_entries(
    matrix: Any, transform: Callable[..., Array], axis: int, centers: Array | None
) -> Array:
    """As `CsrMatrix.sum_entries`, in chunks that fit in the cache."""

    @np.errstate(all="ignore")  # A new thread does not inherit this.
    def sum_row_range(rows: slice) -> Array:
        view = _view_rows(matrix, rows, transposed=False)
        sums = np.zeros(matrix.shape[1 - axis])
        for span in _split_rows(view, view.nnz // max(_MIN_ENTRIES_PER_THREAD, 4 * view.shape[1])):
            chunk = _view_rows(view, span, transposed=not axis)
            target = slice(rows.start + span.start, rows.start + span.stop) if axis else slice(None)
            values = chunk.data.astype(np.float64)
            if centers is not None and axis:
                values -= np.repeat(centers[target], np.diff(chunk.indptr))
            elif centers is not None:
                values -= centers.take(chunk.indices)
            chunk.data = transform(values)
            sums[target] += chunk @ np.ones(chunk.shape[1])
        return sums

    return np.sum(_map_row_ranges(matrix, sum_row_range), axis=0)
