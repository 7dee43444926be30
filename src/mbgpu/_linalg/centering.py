"""Column centering of a block's values, or of their centered log-ratios."""

import math
from typing import NamedTuple

import numpy as np

from mbgpu._backends import (
    get_backend,
    get_namespace,
    jit_compile,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import compute_inner_product, get_eps, to_host
from mbgpu._backends.thread_pool import map_row_chunks, use_thread_pool
from mbgpu._blocks import kernels
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._blocks.base import Block
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.logratio import check_compositions, compute_row_means
from mbgpu._blocks.views import LogBlock
from mbgpu._linalg.triangular import get_max_error_growth
from mbgpu._types import Array

# The numbers of leading rows in which a column must be constant to be suspected of a wrong mean.
# Two rows exclude most columns, but counts tie by chance, and a false positive costs a dense pass.
_CONSTANT_CHECK_ROW_COUNTS = (2, 8)
_MIN_ROWS_FOR_CONSTANT_CHECK = 32  # Shorter sums accumulate negligible rounding error.


class CenteredBlock(NamedTuple):
    block: Block
    means: Array  # (columns,)
    noise_norm: float  # The norm of the rounding errors, which are those of the uncentered values
    uncentered: Block | None  # The uncentered values, if products with them are cheap and accurate


@jit_compile
def _has_inexact_constant_mean(leading_rows: Array, means: Array, *, n_rows: int) -> Array:
    """Return whether a column is constant in `leading_rows` and off its mean by rounding error."""
    xp = get_namespace(means)
    first_row = leading_rows[0, :]
    is_close = xp.abs(means - first_row) < n_rows * get_eps(means) * xp.abs(first_row)
    return xp.any(xp.all(leading_rows == first_row, axis=0) & (means != first_row) & is_close)


@jit_compile
def _compute_offset_statistics(
    column_means: Array, row_means: Array, *, n_rows: int
) -> tuple[Array, Array]:
    """Return the column means after row centering, and the sum of squares that centering removes.

    `row_means` is None if the rows are not centered.
    """
    if row_means is None:
        return column_means, n_rows * compute_inner_product(column_means, column_means)
    column_means = column_means - get_namespace(column_means).mean(row_means)
    column_term = n_rows * compute_inner_product(column_means, column_means)
    row_term = column_means.shape[0] * compute_inner_product(row_means, row_means)
    return column_means, column_term + row_term


def _compute_logratios_and_sums(parts: Array) -> tuple[Array, Array]:
    """Return the log-ratios, and their column sums followed by the sum of squares removed."""
    xp = get_namespace(parts)
    logratios = kernels.compute_log(parts)
    row_means = compute_row_means(logratios)
    logratios -= row_means
    removed_sum_of_squares = (row_means.mT @ row_means)[0, :] * parts.shape[1]
    return logratios, xp.concat([kernels.sum_columns(logratios), removed_sum_of_squares])


def _subtract_means(logratios: Array, means: Array) -> tuple[Array, Array]:
    """Return `logratios` minus `means`, computed in place, and the remaining sum of squares."""
    logratios -= means
    return logratios, kernels.compute_sum_of_squares(logratios)


@jit_compile
def _compute_centered_logratios(parts: Array) -> tuple[Array, Array, Array]:
    """Return centered log-ratios, column means, and the remaining and removed sums of squares."""
    logratios, sums = map_row_chunks(_compute_logratios_and_sums, parts)
    means = sums[:-1] / parts.shape[0]
    logratios, remaining = map_row_chunks(_subtract_means, logratios, means, in_place=True)
    removed = sums[-1:] + means @ sums[:-1]
    return logratios, means, get_namespace(parts).concat([remaining[None], removed])


def _estimate_noise_norm(uncentered_sum_of_squares: float, block: Block, logratio: bool) -> float:
    """Return the norm of the rounding errors. Rounding a part shifts its logarithm by eps."""
    sum_of_squares = uncentered_sum_of_squares + logratio * math.prod(block.shape)
    return get_eps(block.prototype) * math.sqrt(sum_of_squares)


def _check_logarithms(sum_of_squares: float, block: Block, name: str) -> None:
    """If `sum_of_squares` is not finite, raise for the first part that has no logarithm."""
    if not math.isfinite(sum_of_squares):
        for rows in block.get_row_chunks():
            check_compositions(name, block.to_dense(rows), rows.start)


def _center_dense_logratios(block: Block, name: str) -> CenteredBlock:
    """Compute the centered log-ratios once, and store them as a dense block."""
    with use_thread_pool(block.prototype, math.prod(block.shape)):
        logratios, means, sums_of_squares = _compute_centered_logratios(block.to_dense())
    remaining, removed = to_numpy(sums_of_squares).tolist()
    _check_logarithms(remaining, block, name)
    if remaining * get_max_error_growth(means) < removed:  # The errors of the means may matter.
        logratios -= compute_row_means(logratios)
        correction = kernels.sum_columns(logratios) / block.shape[0]
        logratios, corrected_sum_of_squares = _subtract_means(logratios, correction)
        means = means + correction
        remaining = float(corrected_sum_of_squares)
    centered = DenseBlock(logratios)
    centered.norm = math.sqrt(remaining)
    centered.is_zero_sum = True
    noise_norm = _estimate_noise_norm(remaining + removed, block, logratio=True)
    return CenteredBlock(centered, means, noise_norm, None)


def _center_traced_array(values: Array, logratio: bool) -> CenteredBlock:
    """Center a copy twice, which is always accurate and needs no branch on the values."""
    backend = get_backend(values)
    xp = get_namespace(values)
    if logratio:
        values = xp.log(values)
    centered = values
    means = 0.0
    for _ in range(2):
        if logratio:
            centered = centered - xp.mean(centered, axis=1, keepdims=True)
        correction = xp.mean(centered, axis=0)
        centered = centered - correction
        means = means + correction
    uncentered_squares = xp.sum(backend.stop_gradient(values) ** 2 + logratio, axis=0)
    squared_errors = get_eps(values) ** 2 * uncentered_squares
    if not logratio:
        centered_squares = xp.sum(backend.stop_gradient(centered) ** 2, axis=0)
        squared_errors = xp.minimum(squared_errors, centered_squares)
    return CenteredBlock(DenseBlock(centered), means, xp.sqrt(xp.sum(squared_errors)), None)


def _needs_mean_correction(block: Block, means: Array) -> bool:
    """Return whether summation error may have moved a constant column's mean off its value."""
    n_rows = block.shape[0]
    return n_rows >= _MIN_ROWS_FOR_CONSTANT_CHECK and all(
        bool(_has_inexact_constant_mean(block.to_dense(slice(0, stop)), means, n_rows=n_rows))
        for stop in _CONSTANT_CHECK_ROW_COUNTS
    )


def _center_lazily(block: Block, name: str, logratio: bool) -> CenteredBlock:
    """Return a view of `block` that subtracts the means when it is read or multiplied."""
    n_rows = block.shape[0]

    def remove_offsets(row_means: Array, means: Array, total: float) -> tuple[Array, float]:
        """Return the column means, and what centering leaves of the sum of squares `total`."""
        means, removed = _compute_offset_statistics(
            means, row_means if logratio else None, n_rows=n_rows
        )
        return means, total - float(removed)

    values = LogBlock(block) if logratio else block
    if logratio:
        row_means, means, total = values.compute_moments()
    else:
        row_means = None
        means = values.compute_column_means()
        total = values.norm**2
    means, sum_of_squares = remove_offsets(row_means, means, total)
    if logratio:
        _check_logarithms(total, block, name)
    noise_norm = _estimate_noise_norm(total, block, logratio)
    implicit = sum_of_squares * get_max_error_growth(means) > total
    # If the means are much larger than the deviations, correct them by a pass over the residuals.
    if not implicit or (not logratio and _needs_mean_correction(values, means)):
        residuals = AffineBlock(
            values, AxisTransform(row_means), AxisTransform(means), implicit=False
        )
        row_correction, correction, residual_total = residuals.compute_moments()
        correction, sum_of_squares = remove_offsets(row_correction, correction, residual_total)
        row_means = row_means + row_correction if logratio else None
        means = means + correction
    centered = AffineBlock(
        values,
        AxisTransform(row_means),
        AxisTransform(means),
        implicit=implicit,
        is_centered=(logratio, True),
    )
    if not (implicit or logratio):
        # A constant column has the same rounding error in all rows, which centering removes.
        column_squares = to_host(centered.compute_column_sums_of_squares())
        squared_errors = get_eps(means) ** 2 * (n_rows * to_host(means) ** 2 + column_squares)
        sum_of_squares = column_squares.sum()
        noise_norm = math.sqrt(np.minimum(squared_errors, column_squares).sum())
    centered.norm = math.sqrt(max(sum_of_squares, 0))
    uncentered = values if centered.supports_direct_matmul and not logratio else None
    return CenteredBlock(centered, means, noise_norm, uncentered)


def center_block(
    block: Block, name: str, *, logratio: bool, store_logratios: bool
) -> CenteredBlock:
    """Center the columns of `block`, or if `logratio`, the rows and columns of its logarithms.

    `store_logratios` avoids recomputing them in each pass. `name` is used in error messages.
    """
    if requires_static_shapes(block):
        return _center_traced_array(block.to_dense(), logratio)
    if logratio and block.sparse:  # Report the first zero without a dense pass over all rows.
        _check_logarithms(math.nan, block, name)
    if logratio and store_logratios:
        return _center_dense_logratios(block, name)
    return _center_lazily(block, name, logratio)


def replace_centering(
    centered: CenteredBlock,
    columns: AxisTransform,
    *,
    implicit: bool,
    zero_means: tuple[bool, bool],
) -> Block:
    """Return the block with the offsets and factors of `columns` instead of its column centering.

    `zero_means` states whether the result's rows, and its columns, have zero means.
    """
    block = centered.block
    if isinstance(block, AffineBlock):
        return AffineBlock(
            block.block, block.rows, columns, implicit=implicit, is_centered=zero_means
        )
    _, has_centered_columns = zero_means
    if has_centered_columns and columns.factors is None:
        return block
    offsets = None if has_centered_columns else columns.offsets - centered.means
    columns = columns._replace(offsets=offsets)
    return AffineBlock(block, AxisTransform(), columns, implicit=implicit, is_centered=zero_means)
