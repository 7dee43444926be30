"""Dense blocks: in device memory, or transferred in chunks from the host or a disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from array_api_compat import device

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import cast, convert_like, take
from mbgpu._backends.thread_pool import map_row_chunks
from mbgpu._blocks import costs, kernels
from mbgpu._blocks.base import ALL, Block, TransposedBlock
from mbgpu._blocks.runner import Kernel
from mbgpu._types import Array

_MAX_SUMMAND_BYTES = 2**19  # Each row chunk yields a summand, which must be small relative to it.


@jit_compile
def _apply_to_transpose(array: Array, *arguments: Array, kernel: Kernel) -> Array:
    # Compiled together, since JAX would otherwise copy the block to transpose it.
    return kernel(array.mT, *arguments)


def _apply_normal_operator(block: Block, matrix: Array) -> tuple[Array, Array]:
    """On NumPy, use row chunks, which stay in the cache between the two products."""
    if isinstance(matrix, np.ndarray) and matrix.nbytes <= _MAX_SUMMAND_BYTES:
        return map_row_chunks(kernels.apply_normal_operator, block.to_dense(), matrix)
    return Block.apply_normal_operator(block, matrix)


class DenseBlock(Block):
    """An array in device memory. A pass uses one chunk, since native products tile it best."""

    supports_direct_matmul = True
    read_cost = costs.DENSE_READ_COST
    apply_normal_operator = _apply_normal_operator

    def __init__(self, array: Array) -> None:
        super().__init__((array.shape[0], array.shape[1]), array)
        self.array = array

    def read(self, rows: slice, columns: slice) -> Array:
        return self.array[rows, columns]

    def transposed(self) -> Block:
        return _TransposedDenseBlock(self)

    def take(self, rows: Array) -> Block:
        return DenseBlock(take(self.array, rows, axis=0))

    def get_pass_ranges(self) -> list[slice]:
        return [ALL]

    def matmat(self, matrix: Array) -> Array:
        return next(self.map(kernels.multiply, matrix))


class _TransposedDenseBlock(TransposedBlock):
    apply_normal_operator = _apply_normal_operator

    def submit_chunks(self, kernel: Kernel, *arguments: Any) -> Iterator[Any]:
        yield _apply_to_transpose(self.block.to_dense(), *arguments, kernel=kernel)

    def matmat(self, matrix: Array) -> Array:
        return self.runner.submit(kernels.multiply_transposed, self.block.to_dense(), matrix)


class CastBlock(Block):
    """An array of another dtype, such as integer counts, cast to `dtype` one chunk at a time."""

    def __init__(self, array: Array, dtype: Any) -> None:
        prototype = get_namespace(array).zeros((1, 1), dtype=dtype, device=device(array))
        super().__init__((array.shape[0], array.shape[1]), prototype)
        self.array = array

    def read(self, rows: slice, columns: slice) -> Array:
        return cast(self.array[rows, columns], self.prototype.dtype)

    def take(self, rows: Array) -> Block:
        return CastBlock(take(self.array, rows, axis=0), self.prototype.dtype)


class StreamedBlock(Block):
    """A `source` with NumPy's slicing (memory map, HDF5, Zarr), transferred chunk by chunk."""

    read_cost = costs.STREAMED_READ_COST

    def __init__(self, source: Any, prototype: Array) -> None:
        super().__init__((int(source.shape[0]), int(source.shape[1])), prototype)
        self.source = source
        self.chunk_shape = getattr(source, "chunks", None) or (1, 1)

    def read(self, rows: slice, columns: slice) -> Array:
        return convert_like(np.asarray(self.source[rows, columns]), self.prototype)
