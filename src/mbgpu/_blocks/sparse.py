"""Sparse blocks, in memory, on disk or on a cluster, and entry updates that keep them sparse."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from mbgpu._backends import get_backend, get_itemsize, get_memory_budget, get_namespace, to_numpy
from mbgpu._backends.arrays import cast, clip_below, to_device, zeros
from mbgpu._backends.execution import fits_on_device
from mbgpu._backends.registry import is_host_sparse
from mbgpu._blocks import costs, kernels
from mbgpu._blocks.base import ALL, Block, BlockView, TransposedBlock, fits_memory_budget
from mbgpu._blocks.csr import CsrMatrix, convert_to_csr
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.runner import LOCAL_RUNNER, Kernel, Runner, concatenate_chunks
from mbgpu._types import Array

_MIN_DENSIFIED_SIZE = 1_000_000  # Entries. A smaller matrix stays sparse at any density.
_NORM_SEGMENT_LENGTH = 4096  # Terms per partial sum of a norm


def _sum_entries(chunk: CsrMatrix, axis: int) -> Array:
    return chunk.sum_entries(lambda values: values, axis)


def _sum_squared_deviations(chunk: CsrMatrix, centers: Array, axis: int) -> Array:
    """Sum `(entries - centers) ** 2` along `axis`, including the implicit zeros."""
    xp = get_namespace(centers)
    zero_counts = chunk.shape[axis] - chunk.sum_entries(xp.ones_like, axis)
    centers = cast(centers, xp.float64)
    return chunk.sum_entries(xp.square, axis, centers) + zero_counts * centers**2


def _count_entries(chunk: CsrMatrix, predicate: Callable[[Array], Array], axis: int) -> Array:
    """Count, on the host, the stored entries along `axis` that satisfy `predicate`."""
    entries = np.flatnonzero(to_numpy(predicate(chunk.data)))
    if axis:
        return np.diff(np.searchsorted(entries, to_numpy(chunk.indptr)))
    return np.bincount(to_numpy(chunk.indices)[entries], minlength=chunk.shape[1])


def _compute_norm(chunk: CsrMatrix) -> float:
    """The entries are reshaped into rows, since one long float32 sum would lose accuracy."""
    n_segments = chunk.nnz // _NORM_SEGMENT_LENGTH
    tail_start = n_segments * _NORM_SEGMENT_LENGTH
    xp = get_namespace(chunk.data)
    segments = xp.reshape(chunk.data[:tail_start], (n_segments, _NORM_SEGMENT_LENGTH))
    tail = chunk.data[None, tail_start:]
    return math.hypot(*(DenseBlock(x).norm for x in (segments, tail) if 0 not in x.shape))


class SparseBlock(Block):
    """A sparse matrix that is processed in `row_ranges`, each of which fits on the device."""

    supports_direct_matmul = True

    def __init__(self, shape: tuple[int, int], prototype: Array, row_ranges: list[slice]) -> None:
        super().__init__(shape, prototype)
        self.row_ranges = row_ranges

    @abstractmethod
    def read_csr(self, rows: slice) -> Any:
        """Return the runner's task for `rows`, within one of `row_ranges`, as a `CsrMatrix`."""

    def _submit_csr_chunks(
        self, kernel: Kernel, *arguments: Any, row_operand: Array = None
    ) -> Iterator[Any]:
        """Yield a task per chunk. The chunk's rows of `row_operand` precede `arguments`."""
        for rows in self.row_ranges:
            row_arguments = () if row_operand is None else (row_operand[rows, ...],)
            yield self.runner.submit_eager(kernel, self.read_csr(rows), *row_arguments, *arguments)

    def _concatenate_results(self, tasks: Iterator[Any]) -> Array:
        return concatenate_chunks(self.runner.gather(tasks), self.shape[0])

    @property
    def sparse(self) -> bool:
        return True

    def transposed(self) -> Block:
        return _TransposedSparseBlock(self)

    def matmat(self, matrix: Array) -> Array:
        tasks = self._submit_csr_chunks(lambda chunk, x: chunk.matmat(x), matrix)
        return self._concatenate_results(tasks)

    def matmat_transposed(self, matrix: Array) -> Array:
        tasks = self._submit_csr_chunks(
            lambda chunk, x: chunk.matmat_transposed_once(x), row_operand=matrix
        )
        return self.runner.sum(tasks)

    def compute_means(self, axis: int) -> Array:
        tasks = self._submit_csr_chunks(_sum_entries, axis)
        sums = self._concatenate_results(tasks) if axis else self.runner.sum(tasks)
        return cast(sums / self.shape[axis], self.prototype.dtype)

    def compute_column_means(self) -> Array:
        return self.compute_means(axis=0)

    def compute_sums_of_squares(self, centers: Array | None, axis: int) -> Array:
        centers = zeros((self.shape[1 - axis],), self.prototype) if centers is None else centers
        if axis:
            tasks = self._submit_csr_chunks(_sum_squared_deviations, 1, row_operand=centers)
            sums = self._concatenate_results(tasks)
        else:
            sums = self.runner.sum(self._submit_csr_chunks(_sum_squared_deviations, centers, 0))
        return cast(sums, self.prototype.dtype)

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        return self.compute_sums_of_squares(centers, axis=0)

    def count_by_row(self, predicate: Callable[[Array], Array]) -> Array:
        tasks = self._submit_csr_chunks(_count_entries, predicate, 1)
        return np.concatenate(list(self.runner.gather(tasks)))

    def count_by_column(self, predicate: Callable[[Array], Array]) -> Array:
        return sum(self.runner.gather(self._submit_csr_chunks(_count_entries, predicate, 0)))

    def take_entries(self, rows: Array, columns: Array) -> Array:
        return self.to_scipy()[rows, columns] if len(rows) else np.zeros(0)

    def to_scipy(self) -> Any:
        """Return a CSR copy on the host."""
        chunks = self.runner.gather(self._submit_csr_chunks(CsrMatrix.to_scipy))
        return scipy.sparse.vstack(list(chunks), format="csr")

    @cached_property
    def norm(self) -> float:
        return math.hypot(*self.runner.gather(self._submit_csr_chunks(_compute_norm)))


class _TransposedSparseBlock(TransposedBlock):
    block: SparseBlock

    def matmat(self, matrix: Array) -> Array:
        return self.block.matmat_transposed(matrix)

    def compute_column_means(self) -> Array:
        return self.block.compute_means(axis=1)

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        return self.block.compute_sums_of_squares(centers, axis=1)

    def count_by_row(self, predicate: Callable[[Array], Array]) -> Array:
        return self.block.count_by_column(predicate)


class InMemorySparseBlock(SparseBlock):
    """A sparse matrix that is entirely in device memory."""

    def __init__(self, matrix: CsrMatrix, prototype: Array) -> None:
        super().__init__(matrix.shape, prototype, [ALL])
        self.matrix = matrix

    def read_csr(self, rows: slice) -> CsrMatrix:
        return self.matrix

    def read(self, rows: slice, columns: slice) -> Array:
        return self.matrix.to_dense(rows, columns)

    def matmat_transposed(self, matrix: Array) -> Array:
        return self.matrix.matmat_transposed(matrix)

    def take(self, rows: Array) -> Block:
        return InMemorySparseBlock(self.matrix.take(rows), self.prototype)

    def take_columns(self, columns: Array) -> Block:
        return InMemorySparseBlock(self.matrix.take_columns(columns), self.prototype)

    def estimate_product_cost(self, n_vectors: int) -> float:
        density = self.matrix.nnz / math.prod(self.shape)
        return costs.estimate_sparse_product_cost(density, n_vectors)


class ChunkedSparseBlock(SparseBlock):
    """A sparse matrix that is loaded in the row chunks between consecutive `boundaries`.

    `load_rows(rows)` returns the runner's task for rows of one chunk, in any sparse format.
    """

    def __init__(
        self,
        load_rows: Callable[[slice], Any],
        boundaries: list[int],
        n_columns: int,
        prototype: Array,
        runner: Runner = LOCAL_RUNNER,
        density: float | None = None,
    ) -> None:
        row_ranges = [slice(*pair) for pair in pairwise(boundaries)]
        super().__init__((boundaries[-1], n_columns), prototype, row_ranges)
        self._load_rows = load_rows
        self.runner = runner
        self._density = density

    def read_csr(self, rows: slice) -> Any:
        return self.runner.submit_eager(convert_to_csr, self._load_rows(rows), self.prototype)

    def read(self, rows: slice, columns: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        overlaps = (slice(max(span.start, start), min(span.stop, stop)) for span in self.row_ranges)
        tasks = [
            self.runner.submit_eager(
                lambda chunk: chunk.to_dense(ALL, columns), self.read_csr(overlap)
            )
            for overlap in overlaps
            if overlap.start < overlap.stop
        ]
        return self.runner.submit(kernels.concatenate_rows, tasks)

    def take(self, rows: Array) -> Block:
        if np.any(np.diff(rows) < 0):
            return super().take(rows)

        def load_selected_rows(span: slice) -> Any:
            source_rows = rows[span]
            start = int(source_rows[0])
            chunk = self._load_rows(slice(start, int(source_rows[-1]) + 1))
            return self.runner.submit_eager(operator.getitem, chunk, source_rows - start)

        stops = np.searchsorted(rows, [span.stop for span in self.row_ranges])
        boundaries = np.unique([0, *stops]).tolist()
        return ChunkedSparseBlock(
            load_selected_rows,
            boundaries,
            self.shape[1],
            self.prototype,
            self.runner,
            self._density,
        )

    def estimate_product_cost(self, n_vectors: int) -> float:
        if self._density is None:
            entry_counts = self.runner.gather(self._submit_csr_chunks(lambda chunk: chunk.nnz))
            self._density = sum(entry_counts) / math.prod(self.shape)
        return costs.estimate_chunked_sparse_product_cost(self._density)


def _create_in_memory_block(matrix: CsrMatrix, prototype: Array) -> Block:
    """Above a density of one half, a dense copy is smaller and several times faster."""
    block = InMemorySparseBlock(matrix, prototype)
    should_densify = 2 * matrix.nnz > math.prod(matrix.shape) > _MIN_DENSIFIED_SIZE
    return DenseBlock(block.to_dense()) if should_densify and fits_memory_budget(block) else block


def create_sparse_block(source: Any, prototype: Array) -> Block:
    """Wrap any backend's sparse matrix, or the sparse data set of a backed AnnData."""
    is_backed = hasattr(source, "group")
    is_on_cpu = get_backend(prototype).is_on_cpu(prototype)
    if not is_backed and (is_on_cpu or not is_host_sparse(source)):
        return _create_in_memory_block(convert_to_csr(source, prototype), prototype)
    source = source if is_backed else source.tocsr()
    is_csr = source.format == "csr"  # A CSC source is loaded as its transpose.
    indptr = source.group["indptr"][...] if is_backed else source.indptr
    n_rows, n_columns = source.shape if is_csr else source.shape[::-1]
    nnz = int(indptr[-1])

    def load_rows(rows: slice) -> Any:
        return source[rows] if is_csr else source[:, rows].T

    # With the transposed copy and its sort, an entry needs about four times its stored size.
    bytes_per_entry = 4 * (get_itemsize(prototype) + 8)
    max_chunk_nnz = get_memory_budget(prototype) // (2 * bytes_per_entry)
    if nnz <= max_chunk_nnz or (not is_on_cpu and fits_on_device(nnz * bytes_per_entry, prototype)):
        matrix = convert_to_csr(load_rows(ALL) if is_backed else source, prototype)
        block: Block = InMemorySparseBlock(matrix, prototype)
    else:
        starts = np.searchsorted(indptr, np.arange(0, nnz, max_chunk_nnz))
        boundaries = np.unique([0, *starts, n_rows]).tolist()
        density = nnz / (n_rows * n_columns)
        block = ChunkedSparseBlock(load_rows, boundaries, n_columns, prototype, density=density)
    return block if is_csr else block.transposed()


def is_large_sparse(block: Block) -> bool:
    """Whether `block` is stored sparse, and a dense copy would exceed the memory budget."""
    stored_block = block.block if isinstance(block, TransposedBlock) else block
    return isinstance(stored_block, SparseBlock) and not fits_memory_budget(block)


def to_scipy(block: Any) -> Any:
    """Return a CSR copy, on the host, of a block for which `is_large_sparse` holds."""
    if isinstance(block, TransposedBlock):
        return to_scipy(block.block).T.tocsr()
    return block.to_scipy()


def find_missing(block: Block) -> Any:
    """Return a CSR mask of the NaN entries."""
    matrix = to_scipy(block)
    mask = scipy.sparse.csr_array(
        (np.isnan(matrix.data), matrix.indices, matrix.indptr), block.shape
    )
    mask.eliminate_zeros()
    return mask


def replace_missing(block: Block, column_values: Array) -> Block:
    """Return a sparse copy in which each NaN is its column's entry of `column_values`."""
    matrix = to_scipy(block)
    is_missing = np.isnan(matrix.data)
    matrix.data[is_missing] = column_values[matrix.indices[is_missing]]
    return create_sparse_block(matrix, block.prototype)


class _DifferenceBlock(BlockView):
    """`block - subtrahend`, where a sparse `subtrahend` equals `block` in its stored entries."""

    def __init__(self, block: Block, subtrahend: Block) -> None:
        super().__init__(block)
        self.subtrahend = subtrahend
        self.supports_direct_matmul = block.supports_direct_matmul

    def read(self, rows: slice, columns: slice) -> Any:
        chunk = self.block.read(rows, columns)
        return self.runner.submit(operator.sub, chunk, self.subtrahend.to_dense(rows, columns))

    def transposed(self) -> Block:
        return _DifferenceBlock(self.block.transposed(), self.subtrahend.transposed())

    def take(self, rows: Array) -> Block:
        return _DifferenceBlock(self.block.take(rows), self.subtrahend.take(rows))

    def matmat(self, matrix: Array) -> Array:
        return self.block.matmat(matrix) - self.subtrahend.matmat(matrix)

    def compute_column_means(self) -> Array:
        weights = to_device(np.full((self.shape[0], 1), 1 / self.shape[0]), self.prototype)
        return self.rmatmat(weights)[:, 0]

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        sums = (
            self.block.compute_column_sums_of_squares()
            - self.subtrahend.compute_column_sums_of_squares()
        )
        if centers is not None:
            sums = sums + self.shape[0] * centers * (centers - 2 * self.compute_column_means())
        return clip_below(sums, 0.0)

    @cached_property
    def norm(self) -> float:
        return math.sqrt(max(self.block.norm**2 - self.subtrahend.norm**2, 0))


def zero_entries(block: Block, mask: Any) -> Block:
    """Return a view of `block` with zeros where the SciPy sparse `mask` is true."""
    indices = mask.nonzero()
    entries = scipy.sparse.csr_array((block.take_entries(*indices), indices), block.shape)
    return _DifferenceBlock(block, create_sparse_block(entries, block.prototype))
