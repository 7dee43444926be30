"""The interface between the methods and a block's storage, and the basic lazy views."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mbgpu._backends import (
    get_backend,
    get_itemsize,
    get_memory_budget,
    get_namespace,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import adjoint, conj, get_host_dtype, is_complex
from mbgpu._blocks import costs, kernels
from mbgpu._blocks.runner import LOCAL_RUNNER, Kernel, Runner, concatenate_chunks
from mbgpu._types import Array
from mbgpu._validation.arguments import check_finite, find_first_true

ALL = slice(None)


class Block(ABC):
    """A matrix X that is accessed only in passes over its chunks.

    A storage type implements `read`, and may override any pass that it can compute faster.
    """

    # Whether products use the stored values directly, so that centring can be applied afterwards.
    supports_direct_matmul = False
    # Whether each row sums to zero by construction, regardless of rounding error.
    is_zero_sum = False
    read_cost = costs.DEFAULT_READ_COST
    # The shape of the storage's chunks, with which row chunks should be aligned.
    chunk_shape = (1, 1)
    runner: Runner = LOCAL_RUNNER

    def __init__(self, shape: tuple[int, int], prototype: Array) -> None:
        """`prototype` is an array with the block's backend, device and dtype."""
        self.shape = shape
        self.prototype = prototype

    @property
    def sparse(self) -> bool:
        """Whether its products use sparse arithmetic."""
        return False

    @abstractmethod
    def read(self, rows: slice, columns: slice) -> Any:
        """Return the runner's task for the dense `X[rows, columns]`, which must not be modified."""

    def to_dense(self, rows: slice = ALL, columns: slice = ALL) -> Array:
        return next(self.runner.gather([self.read(rows, columns)]))

    def transposed(self) -> "Block":
        return TransposedBlock(self)

    def take(self, rows: Array) -> "Block":
        """Select rows by the indices `rows`, which are on the host."""
        return _RowSelection(self, rows)

    def take_columns(self, columns: Array) -> "Block":
        return _ColumnSelection(self, columns)

    def estimate_product_cost(self, n_vectors: int) -> float:
        """Return the cost per entry of a product with `n_vectors` vectors."""
        return costs.estimate_dense_product_cost(self.read_cost, n_vectors)

    def get_row_chunks(self) -> list[slice]:
        """Return row ranges that are small enough to copy within the memory budget."""
        n_rows, n_columns = self.shape
        row_bytes = max(n_columns, 1) * get_itemsize(self.prototype)
        max_rows = get_memory_budget(self.prototype) // row_bytes
        chunk_size = max_rows // 16
        if get_backend(self.prototype).is_on_cpu(self.prototype):
            # Within the cache, yet with enough rows that summing the Gram matrices costs little.
            chunk_size = min(max(max_rows // 32, 2 * n_columns), max_rows // 8)
        if self.chunk_shape[0] <= max_rows:
            chunk_size = max(chunk_size // self.chunk_shape[0], 1) * self.chunk_shape[0]
        chunk_size = max(chunk_size, 1)
        starts = range(0, n_rows, chunk_size)
        return [slice(start, min(start + chunk_size, n_rows)) for start in starts]

    def get_pass_ranges(self) -> list[slice]:
        """Return the row ranges of a pass: the row chunks, unless reading makes no copy."""
        return self.get_row_chunks()

    def submit_chunks(self, kernel: Kernel, *arguments: Any) -> Iterator[Any]:
        """Yield the runner's task `kernel(chunk, *arguments)` for each row chunk, in order."""
        for rows in self.get_pass_ranges():
            yield self.runner.submit(kernel, self.read(rows, ALL), *arguments)

    def map(self, kernel: Kernel, *arguments: Any) -> Iterator[Any]:
        """Yield the result of `kernel(chunk, *arguments)` for each row chunk, in order."""
        return self.runner.gather(self.submit_chunks(kernel, *arguments))

    def compute_gram(self) -> Array:
        """Return X^H X."""
        return self.runner.sum(self.submit_chunks(kernels.compute_gram))

    def matmat(self, matrix: Array) -> Array:
        """Return X @ matrix, in chunks along the longer axis."""
        if self.shape[0] >= self.shape[1]:
            return concatenate_chunks(self.map(kernels.multiply, matrix), self.shape[0])
        return self.runner.sum(
            self.runner.submit(kernels.multiply, self.read(ALL, columns), matrix[columns, :])
            for columns in self.transposed().get_pass_ranges()
        )

    def expand(self, matrix: Array) -> Array:
        """Return X @ matrix as a public result, which for a Dask block is a lazy Dask array."""
        if self.runner is LOCAL_RUNNER:
            return self.matmat(matrix)
        tasks = self.submit_chunks(kernels.multiply, matrix)
        shape = (self.shape[0], matrix.shape[1])
        return self.runner.concatenate(tasks, self.get_pass_ranges(), shape, matrix)

    def rmatmat(self, matrix: Array) -> Array:
        """Return X^H @ matrix."""
        return conj(self.transposed().matmat(conj(matrix)))

    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        """Return X @ matrix and X^H X @ matrix, in one pass if reading is expensive."""
        if self.supports_direct_matmul:
            product = self.matmat(matrix)
            return product, self.rmatmat(product)
        product_chunks = []
        normal_product = 0
        for product_chunk, summand in self.map(kernels.apply_normal_operator, matrix):
            product_chunks.append(product_chunk)
            normal_product = normal_product + summand
        return concatenate_chunks(product_chunks, self.shape[0]), normal_product

    def compute_cross_product(self, other: "Block") -> Array:
        """Return X^H Y, where Y is `other` and has the same rows."""
        if self.shape[1] < other.shape[1]:
            return adjoint(other.compute_cross_product(self))
        if self.supports_direct_matmul and fits_memory_budget(other):
            return self.rmatmat(other.to_dense())
        runner = other.runner if self.runner is LOCAL_RUNNER else self.runner
        return runner.sum(
            runner.submit(kernels.multiply_adjoint, self.read(rows, ALL), other.read(rows, ALL))
            for rows in max(self.get_pass_ranges(), other.get_pass_ranges(), key=len)
        )

    def compute_moments(self) -> tuple[Array, Array, float]:
        """Return the row means, the column means and the sum of squares, from one pass."""
        row_mean_chunks = []
        column_sums = 0
        sum_of_squares = 0
        for chunk_means, chunk_sums, chunk_squares in self.map(kernels.compute_moments):
            row_mean_chunks.append(chunk_means)
            column_sums = column_sums + chunk_sums
            sum_of_squares = sum_of_squares + chunk_squares
        row_means = concatenate_chunks(row_mean_chunks, self.shape[0])
        return row_means, column_sums / self.shape[0], float(sum_of_squares)

    def compute_column_means(self) -> Array:
        return self.runner.sum(self.submit_chunks(kernels.sum_columns)) / self.shape[0]

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        """Return the sum of squares of each column, after subtracting `centers` unless None."""
        return self.runner.sum(
            self.runner.submit(kernels.sum_column_squares, self.read(rows, ALL), centers)
            for rows in self.get_row_chunks()
        )

    def count_by_row(self, predicate: Callable[[Array], Array]) -> Array:
        """Count, on the host, each row's entries that satisfy `predicate`. Zero must not."""
        xp = get_namespace(self.prototype)
        counts = (
            xp.count_nonzero(predicate(self.to_dense(rows)), axis=1)
            for rows in self.get_row_chunks()
        )
        return np.concatenate(list(map(to_numpy, counts)))

    def find_row(self, predicate: Callable[[Array], Array]) -> tuple[int, Array] | None:
        """Return the index and (1, columns) values of the first row that satisfies `predicate`."""
        row_ranges = self.get_row_chunks()
        if self.sparse:
            matching_rows = np.flatnonzero(self.count_by_row(predicate))
            row_ranges = [slice(row, row + 1) for row in matching_rows[:1].tolist()]
        for rows in row_ranges:
            chunk = self.to_dense(rows)
            if index := find_first_true(predicate(chunk)):
                return rows.start + index[0], chunk[index[0] : index[0] + 1, :]
        return None

    def take_entries(self, rows: Array, columns: Array) -> Array:
        """Return `X[rows, columns]` for pairs of indices. Indices and result are on the host."""
        entries = np.zeros(len(rows), get_host_dtype(self.prototype))
        for span in self.get_row_chunks():
            if (is_inside := (span.start <= rows) & (rows < span.stop)).any():
                chunk = to_numpy(self.to_dense(span))
                entries[is_inside] = chunk[rows[is_inside] - span.start, columns[is_inside]]
        return entries

    def check_finite(self, name: str) -> None:
        if not (requires_static_shapes(self) or math.isfinite(self.norm)):
            if match := self.find_row(lambda values: ~get_namespace(values).isfinite(values)):
                row_index, row_values = match
                check_finite(name, row_values, row_index)
            raise ValueError(f"{name} is too large for floating point; divide it by a constant.")

    @cached_property
    def norm(self) -> float:
        """The Frobenius norm. Where `requires_static_shapes` holds it is an array."""
        if requires_static_shapes(self):
            return math.prod(kernels.compute_scaled_norm(self.to_dense()))
        sum_of_squares = self.runner.sum(self.submit_chunks(kernels.compute_sum_of_squares))
        return self.compute_norm(float(sum_of_squares))

    def compute_norm(self, sum_of_squares: float) -> float:
        """Return the root of `sum_of_squares`, or make a scaled pass if that is out of range."""
        dtype_info = get_namespace(self.prototype).finfo(self.prototype.dtype)
        underflow_threshold = float(dtype_info.smallest_normal) ** 0.5
        # In a complex block, NaN can also result from overflow.
        has_nan_entry = math.isnan(sum_of_squares) and not is_complex(self.prototype)
        if underflow_threshold < sum_of_squares < math.inf or has_nan_entry:
            return math.sqrt(sum_of_squares)
        chunk_norms = (
            kernels.compute_scaled_norm(self.to_dense(rows)) for rows in self.get_row_chunks()
        )
        return math.hypot(*(float(scale) * float(norm) for scale, norm in chunk_norms))


def fits_memory_budget(*blocks: Block) -> bool:
    """Whether dense copies of `blocks` can be stored, instead of recomputed on every pass."""
    prototype = blocks[0].prototype
    n_bytes = sum(math.prod(block.shape) for block in blocks) * get_itemsize(prototype)
    is_local = all(block.runner is LOCAL_RUNNER for block in blocks)
    return n_bytes <= get_memory_budget(prototype) and is_local


class BlockView(Block):
    """A block that is computed lazily from another, chunk by chunk."""

    def __init__(self, block: Block, shape: tuple[int, int] | None = None) -> None:
        super().__init__(shape or block.shape, block.prototype)
        self.block = block
        self.runner = block.runner
        self.chunk_shape = block.chunk_shape
        self.read_cost = block.read_cost + costs.VIEW_READ_COST

    @property
    def sparse(self) -> bool:
        return self.supports_direct_matmul and self.block.sparse

    def estimate_product_cost(self, n_vectors: int) -> float:
        if self.supports_direct_matmul:
            return self.block.estimate_product_cost(n_vectors)
        return super().estimate_product_cost(n_vectors)


class TransposedBlock(BlockView):
    def __init__(self, block: Block) -> None:
        super().__init__(block, (block.shape[1], block.shape[0]))
        self.supports_direct_matmul = block.supports_direct_matmul
        self.read_cost = block.read_cost
        self.chunk_shape = (block.chunk_shape[1], block.chunk_shape[0])

    def read(self, rows: slice, columns: slice) -> Any:
        return self.runner.submit(kernels.transpose, self.block.read(columns, rows))

    def transposed(self) -> Block:
        return self.block

    def take_entries(self, rows: Array, columns: Array) -> Array:
        return self.block.take_entries(columns, rows)

    @cached_property
    def norm(self) -> float:
        return self.block.norm


class _RowSelection(BlockView):
    def __init__(self, block: Block, indices: Array) -> None:
        super().__init__(block, (len(indices), block.shape[1]))
        self.indices = indices
        self.chunk_starts = np.array([rows.start for rows in block.get_row_chunks()])

    def read(self, rows: slice, columns: slice) -> Any:
        source_rows = self.indices[rows]
        chunk_ids = np.searchsorted(self.chunk_starts, source_rows, side="right")
        tasks = []
        for chunk_id in np.unique(chunk_ids):
            chunk_rows = source_rows[chunk_ids == chunk_id]
            start = int(chunk_rows.min())
            chunk = self.block.read(slice(start, int(chunk_rows.max()) + 1), columns)
            tasks.append(self.runner.submit(kernels.take_rows, chunk, chunk_rows - start))
        grouped_rows = self.runner.submit(kernels.concatenate_rows, tasks)
        order = np.argsort(np.argsort(chunk_ids, kind="stable"))
        return self.runner.submit(kernels.take_rows, grouped_rows, order)


class _ColumnSelection(BlockView):
    def __init__(self, block: Block, indices: Array) -> None:
        super().__init__(block, (block.shape[0], len(indices)))
        self.indices = indices

    def get_row_chunks(self) -> list[slice]:
        return self.block.get_row_chunks()

    def read(self, rows: slice, columns: slice) -> Any:
        source_columns = self.indices[columns]
        start = int(source_columns.min())
        chunk = self.block.read(rows, slice(start, int(source_columns.max()) + 1))
        return self.runner.submit(kernels.take_columns, chunk, source_columns - start)
