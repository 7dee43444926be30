"""Lazy views of a block: scaled, cast, log-transformed, multiplied, or with imputed rows."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    adjoint,
    clip_below,
    compute_frobenius_norm,
    compute_row_dots,
    convert_like,
    get_real_diagonal,
    is_double,
    move_to_host_if_small,
    reciprocal_or_zero,
    subtract_product,
    take,
    to_double,
    to_host,
    zeros,
)
from mbgpu._blocks import costs, kernels
from mbgpu._blocks.base import ALL, Block, BlockView, TransposedBlock, fits_memory_budget
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.logratio import compute_row_means
from mbgpu._blocks.runner import Kernel
from mbgpu._types import Array


def split_scale_factor(factor: float | Array) -> tuple[float, ...]:
    """Return the fewest numbers within float32's range whose product is `factor`."""
    if not isinstance(factor, float | int):
        return (factor,)
    if factor == 1:
        return ()
    return (factor,) if 1e-30 < factor < 1e30 else (factor**0.5, factor**0.5)


def apply_scale_factors(x: Array, factors: tuple[float, ...]) -> Array:
    return math.prod(factors, start=x)


def rescale_array(x: Array, factor: float | Array) -> Array:
    """Return x * factor, also for a `factor` outside float32's range."""
    return apply_scale_factors(x, split_scale_factor(factor))


class _ScaledBlock(BlockView):
    def __init__(self, block: Block, divisor: float) -> None:
        super().__init__(block)
        self.divisor = divisor
        self.supports_direct_matmul = block.supports_direct_matmul and 1e-30 < divisor < 1e30
        self.is_zero_sum = block.is_zero_sum

    def read(self, rows: slice, columns: slice) -> Any:
        chunk = self.block.read(rows, columns)
        return self.runner.submit(apply_scale_factors, chunk, split_scale_factor(1 / self.divisor))

    def transposed(self) -> Block:
        return _ScaledBlock(self.block.transposed(), self.divisor)

    def matmat(self, matrix: Array) -> Array:
        if self.supports_direct_matmul:
            return self.block.matmat(matrix / self.divisor)
        return super().matmat(matrix)

    def take(self, rows: Array) -> Block:
        return _ScaledBlock(self.block.take(rows), self.divisor)

    def take_entries(self, rows: Array, columns: Array) -> Array:
        return self.block.take_entries(rows, columns).astype(float) / self.divisor

    def compute_gram(self) -> Array:
        unscaled, divisor = _unwrap_scaling(self)
        return super().compute_gram() if unscaled is self else unscaled.compute_gram() / divisor**2

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        unscaled, divisor = _unwrap_scaling(self)
        if unscaled is self or centers is not None:
            return super().compute_column_sums_of_squares(centers)
        return unscaled.compute_column_sums_of_squares() / divisor**2

    @cached_property
    def norm(self) -> float:
        return self.block.norm / self.divisor


def _unwrap_scaling(block: Block) -> tuple[Block, float]:
    """Return the unscaled block and the divisor if it is safe to divide after squaring.

    That keeps a sparse block's passes sparse. Otherwise return `block` and 1.
    """
    if isinstance(block, _ScaledBlock) and 1e-9 < block.divisor < 1e9:
        return block.block, block.divisor
    return block, 1.0


def divide_block(block: Block, divisor: float) -> Block:
    """Return block / divisor."""
    if not isinstance(divisor, float | int):  # A traced norm
        return DenseBlock(block.to_dense() * reciprocal_or_zero(divisor))
    if divisor in (0, 1):
        return block
    unscaled, previous_divisor = _unwrap_scaling(block)
    return _ScaledBlock(unscaled, previous_divisor * divisor)


def can_cast_to_float64(prototype: Array) -> bool:
    return not is_double(prototype) and get_backend(prototype).has_float64(prototype)


def can_cast_blocks_to_float64(blocks: Sequence[Block]) -> bool:
    """The cast blocks are dense, so sparse `blocks` must fit in the memory budget."""
    are_dense = not any(block.sparse for block in blocks)
    return can_cast_to_float64(blocks[0].prototype) and (are_dense or fits_memory_budget(*blocks))


class _Float64Block(BlockView):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.prototype = to_double(zeros((1, 1), block.prototype))

    def read(self, rows: slice, columns: slice) -> Any:
        return self.runner.submit(to_double, self.block.read(rows, columns))


def to_float64(block: Block) -> Block:
    """Cast a real block, for fits whose low-variance components float32 products would lose.

    The result is a copy if that fits in the memory budget, and otherwise a lazy view.
    """
    view = _Float64Block(block)
    return DenseBlock(view.to_dense()) if fits_memory_budget(view) else view


class LogBlock(BlockView):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.read_cost = block.read_cost + costs.LOG_VIEW_READ_COST

    def read(self, rows: slice, columns: slice) -> Any:
        return self.runner.submit(kernels.compute_log, self.block.read(rows, columns))

    def take(self, rows: Array) -> Block:
        return LogBlock(self.block.take(rows))


class _RowMappedBlock(BlockView):
    """`kernel(chunk, operand)` of each row chunk of a tall block, with `n_columns` columns.

    Every pass recomputes the same chunks, and so has the same rounding errors.
    """

    def __init__(self, block: Block, n_columns: int, kernel: Kernel, operand: Array) -> None:
        super().__init__(block, (block.shape[0], n_columns))
        self.kernel = kernel
        self.operand = operand

    def get_row_chunks(self) -> list[slice]:
        return self.block.get_row_chunks()

    def read(self, rows: slice, columns: slice) -> Any:
        chunk = self.runner.submit(self.kernel, self.block.read(rows, ALL), self.operand)
        if columns == ALL:
            return chunk
        return self.runner.submit(kernels.take_columns, chunk, np.arange(self.shape[1])[columns])


def create_product_block(block: Block, matrix: Array) -> Block:
    """Return block @ matrix as a lazy view."""
    return _RowMappedBlock(block, matrix.shape[1], kernels.multiply, matrix)


def rotate_block(block: Block, matrix: Array) -> Block:
    """Return block @ matrix, materialized if `block` is in memory and the copy fits the budget."""
    view = create_product_block(block, matrix)
    if block.supports_direct_matmul and fits_memory_budget(view):
        return DenseBlock(block.matmat(matrix))
    return view


def _deflate_chunk(chunk: Array, axes: Array) -> Array:
    return subtract_product(chunk, kernels.multiply(chunk, axes), adjoint(axes))


class DeflatedBlock(_RowMappedBlock):
    """X (I - axes axes^H), for a tall block X and orthonormal `axes`."""

    def __init__(self, block: Block, axes: Array) -> None:
        super().__init__(block, block.shape[1], _deflate_chunk, axes)
        self.axes = axes
        self.supports_direct_matmul = block.supports_direct_matmul

    def _project_out(self, matrix: Array) -> Array:
        return matrix - self.axes @ (adjoint(self.axes) @ matrix)

    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        product, normal_product = self.block.apply_normal_operator(self._project_out(matrix))
        return product, self._project_out(normal_product)


def _reflect_rows(rows: Array, reflector: Array) -> Array:
    return subtract_product(rows, rows @ reflector, reflector.mT)


@jit_compile
def _compute_contrasts(rows: Array, reflector: Array) -> Array:
    return _reflect_rows(rows, reflector)[:, 1:]


def _compute_contrast_gram(rows: Array, reflector: Array) -> Array:
    return kernels.compute_gram(_compute_contrasts(rows, reflector))


@jit_compile
def _expand_contrasts(coordinates: Array, reflector: Array) -> Array:
    zero_row = zeros((1, coordinates.shape[1]), coordinates)
    padded = get_namespace(coordinates).concat([zero_row, coordinates], axis=0)
    return _reflect_rows(padded.mT, reflector).mT


def has_zero_row_sums(block: Block, gram: Array, tolerance: float, scale: float = 1.0) -> bool:
    """Whether every row sums to zero. `gram`, of block / scale, usually avoids the pass."""
    n_columns = block.shape[1]
    if n_columns == 1 or block.is_zero_sum:
        return n_columns > 1
    gram_residual = float(compute_frobenius_norm(compute_row_means(gram)))
    if gram_residual * n_columns**0.5 * scale**2 > tolerance * block.norm:
        return False
    sums = block.matmat(convert_like(np.full((n_columns, 1), n_columns**-0.5), block.prototype))
    return float(compute_frobenius_norm(*move_to_host_if_small(sums))) <= tolerance


class ContrastBlock(_RowMappedBlock):
    """X H, which removes the linear dependence among the columns of an X whose rows sum to zero.

    H is a Householder reflection without its first column: its columns are orthonormal contrasts.
    """

    def __init__(self, block: Block) -> None:
        n_columns = block.shape[1]
        normal = n_columns**-0.5 + np.eye(n_columns, 1)
        self.reflector = normal / normal[0] ** 0.5
        operand = convert_like(self.reflector, block.prototype)
        super().__init__(block, n_columns - 1, _compute_contrasts, operand)
        self.supports_direct_matmul = block.supports_direct_matmul

    def expand_contrasts(self, coordinates: Array) -> Array:
        """Return H @ coordinates."""
        return _expand_contrasts(coordinates, convert_like(self.reflector, coordinates))

    def project_gram(self, full_gram: Array) -> Array:
        """Return H^T `full_gram` H, or make a pass if uneven column norms make that inaccurate."""
        reflector = convert_like(self.reflector, full_gram)
        gram = _compute_contrasts(_compute_contrasts(full_gram, reflector).mT, reflector).mT
        min_squared_norm = to_host(get_real_diagonal(gram)).min()
        max_squared_norm = to_host(get_real_diagonal(full_gram)).max()
        if min_squared_norm * 10 * self.shape[1] > max_squared_norm:
            return gram
        chunks = (self.block.read(rows, ALL) for rows in self.get_row_chunks())
        tasks = (
            self.runner.submit(_compute_contrast_gram, chunk, self.operand) for chunk in chunks
        )
        return convert_like(self.runner.sum(tasks), full_gram)

    def compute_gram(self) -> Array:
        return self.project_gram(self.block.compute_gram())

    def matmat(self, matrix: Array) -> Array:
        return self.block.matmat(
            convert_like(self.expand_contrasts(*move_to_host_if_small(matrix)), matrix)
        )

    @cached_property
    def norm(self) -> float:
        return self.block.norm


def _take_rows_or_zeros(x: Array, rows: Array) -> Array:
    """Return `x[rows]`, where the index `len(x)` selects a row of zeros."""
    xp = get_namespace(x)
    return kernels.take_rows(xp.concat([x, xp.zeros_like(x[:1, :])], axis=0), rows)


def _impute_chunk(chunk: Array, rows: Array, left: Array, right: Array) -> Array:
    return _take_rows_or_zeros(chunk, rows) + left @ right.mT


def _get_source_rows(is_present: Array, n_observed: int) -> Array:
    """Return each row's index among the observed rows, or `n_observed` for a missing row."""
    return np.where(is_present, np.cumsum(is_present) - 1, n_observed)


class ImputedRowsBlock(BlockView):
    """`left @ right.T`, plus the rows of a real `block` where the host mask `is_present` holds."""

    def __init__(self, block: Block, is_present: Array, left: Array, right: Array) -> None:
        super().__init__(block, (len(is_present), block.shape[1]))
        self.is_present = is_present
        self.left = left
        self.right = right
        self.observed_offsets = np.concatenate([[0], np.cumsum(is_present)])
        self.supports_direct_matmul = block.supports_direct_matmul
        self.is_zero_sum = block.is_zero_sum

    def read(self, rows: slice, columns: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        observed_start = int(self.observed_offsets[start])
        observed_stop = int(self.observed_offsets[stop])
        left = self.left[rows, :]
        right = self.right[columns, :]
        if observed_start == observed_stop:
            return self.runner.submit(kernels.multiply, left, right.mT)
        chunk = self.block.read(slice(observed_start, observed_stop), columns)
        source_rows = _get_source_rows(self.is_present[rows], observed_stop - observed_start)
        return self.runner.submit(_impute_chunk, chunk, source_rows, left, right)

    def transposed(self) -> Block:
        return _TransposedImputedRowsBlock(self)

    def take(self, rows: Array) -> Block:
        is_present = self.is_present[rows]
        source_rows = np.zeros(1, int)
        if is_present.any():
            source_rows = self.observed_offsets[rows][is_present]
        takes_all_rows = np.array_equal(source_rows, np.arange(self.block.shape[0]))
        block = self.block if takes_all_rows else self.block.take(source_rows)
        return ImputedRowsBlock(block, is_present, take(self.left, rows, axis=0), self.right)

    def matmat(self, matrix: Array) -> Array:
        source_rows = _get_source_rows(self.is_present, self.block.shape[0])
        observed_product = _take_rows_or_zeros(self.block.matmat(matrix), source_rows)
        return observed_product + self.left @ kernels.multiply_adjoint(self.right, matrix)

    def rmatmat_observed(self, matrix: Array) -> Array:
        """As `rmatmat`, without the low-rank term."""
        has_rows = self.is_present.any()
        rows = np.flatnonzero(self.is_present) if has_rows else np.array([self.shape[0]])
        return self.block.rmatmat(_take_rows_or_zeros(matrix, rows))

    def _create_ones_column(self) -> Array:
        return get_namespace(self.left).ones_like(self.left[:, :1])

    def compute_column_means(self) -> Array:
        return self.rmatmat(self._create_ones_column())[:, 0] / self.shape[0]

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        if not self.is_present.any():
            return super().compute_column_sums_of_squares(centers)
        xp = get_namespace(self.left)
        left = self.left
        right = self.right
        if centers is not None:
            left = xp.concat([left, self._create_ones_column()], axis=1)
            right = xp.concat([right, -centers[:, None]], axis=1)
        low_rank_terms = 2 * self.rmatmat_observed(left) + right @ kernels.compute_gram(left)
        observed_sums = self.block.compute_column_sums_of_squares()
        return clip_below(observed_sums + compute_row_dots(low_rank_terms, right), 0.0)

    @cached_property
    def norm(self) -> float:
        return math.sqrt(to_host(self.compute_column_sums_of_squares()).sum())


class _TransposedImputedRowsBlock(TransposedBlock):
    block: ImputedRowsBlock

    def matmat(self, matrix: Array) -> Array:
        block = self.block
        observed_product = block.rmatmat_observed(matrix)
        return observed_product + block.right @ kernels.multiply_adjoint(block.left, matrix)
