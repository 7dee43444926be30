"""Lazy concatenation of blocks."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from mbgpu._blocks import kernels
from mbgpu._blocks.base import ALL, Block, TransposedBlock
from mbgpu._blocks.runner import LOCAL_RUNNER, accumulate_sum, concatenate_chunks
from mbgpu._types import Array


class VStackBlock(Block):
    """The vertical concatenation of blocks with the same columns."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        boundaries = list(accumulate((block.shape[0] for block in blocks), initial=0))
        super().__init__((boundaries[-1], blocks[0].shape[1]), blocks[0].prototype)
        self.blocks = blocks
        self.row_ranges = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self.supports_direct_matmul = all(block.supports_direct_matmul for block in blocks)
        self.is_zero_sum = all(block.is_zero_sum for block in blocks)
        self.runner = next(
            (block.runner for block in blocks if block.runner is not LOCAL_RUNNER), LOCAL_RUNNER
        )
        self.chunk_shape = (1, max(block.chunk_shape[1] for block in blocks))

    @property
    def sparse(self) -> bool:
        """Whether the block with the most expensive products is sparse."""
        costs_and_flags = [
            (block.estimate_product_cost(16) * block.shape[0], block.sparse)
            for block in self.blocks
            if block.supports_direct_matmul
        ]
        return self.supports_direct_matmul and max(costs_and_flags)[1]

    def read(self, rows: slice, columns: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        tasks = []
        for block, span in zip(self.blocks, self.row_ranges, strict=True):
            block_start = max(start, span.start) - span.start
            block_stop = min(stop, span.stop) - span.start
            if block_start < block_stop:
                tasks.append(block.read(slice(block_start, block_stop), columns))
        return tasks[0] if len(tasks) == 1 else self.runner.submit(kernels.concatenate_rows, tasks)

    def transposed(self) -> Block:
        return _HStackBlock(self)

    def estimate_product_cost(self, n_vectors: int) -> float:
        costs = (block.estimate_product_cost(n_vectors) * block.shape[0] for block in self.blocks)
        return sum(costs) / self.shape[0]

    def compute_gram(self) -> Array:
        return accumulate_sum(block.compute_gram() for block in self.blocks)

    def matmat(self, matrix: Array) -> Array:
        return concatenate_chunks((block.matmat(matrix) for block in self.blocks), self.shape[0])

    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        products, normal_products = zip(
            *(block.apply_normal_operator(matrix) for block in self.blocks), strict=True
        )
        return concatenate_chunks(products, self.shape[0]), accumulate_sum(normal_products)

    def split(self, matrix: Array) -> list[Array]:
        """Return the rows of `matrix` that correspond to each block."""
        return [matrix[rows, :] for rows in self.row_ranges]

    @cached_property
    def norm(self) -> float:
        return math.hypot(*(block.norm for block in self.blocks))


class _HStackBlock(TransposedBlock):
    """The transpose of a `VStackBlock`."""

    block: VStackBlock

    def read(self, rows: slice, columns: slice) -> Any:
        if columns != ALL:
            return super().read(rows, columns)
        # Transposing block by block keeps the copy in the memory order of each block.
        tasks = [block.transposed().read(rows, ALL) for block in self.block.blocks]
        return self.runner.submit(kernels.concatenate_columns, tasks)

    def estimate_product_cost(self, n_vectors: int) -> float:
        return self.block.estimate_product_cost(n_vectors)

    def matmat(self, matrix: Array) -> Array:
        pairs = zip(self.block.blocks, self.block.split(matrix), strict=True)
        return accumulate_sum(block.transposed().matmat(operand) for block, operand in pairs)

    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        if not any(block.sparse for block in self.block.blocks):
            return super().apply_normal_operator(matrix)
        # A single pass over concatenated chunks would densify the sparse blocks.
        product = self.matmat(matrix)
        return product, self.rmatmat(product)
