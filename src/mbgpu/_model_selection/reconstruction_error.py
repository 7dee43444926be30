"""The error with which axes predict each entry of a new sample from its other entries."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import issparse

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import get_eps, to_device, to_host
from mbgpu._blocks import Block, VStackBlock
from mbgpu._preprocessing.preprocessor import Preprocessor
from mbgpu._solvers.imputation import compute_precision_matrices
from mbgpu._types import Array


def concatenate_columns(blocks: Sequence[Block]) -> Block:
    return VStackBlock([block.transposed() for block in blocks]).transposed()


def compute_leave_entry_out_errors(
    block: Block, sums_of_squares: Array, axes: Array, max_leverages: Array
) -> Array:
    """Return each feature's squared error for the first 1, 2, ... orthonormal `axes`.

    In this scheme (Bro et al. 2008), it is the ordinary residual divided by 1 - leverage. A
    log-ratio is determined by the others in its row, so its contrast with them is held out;
    `max_leverages` are the largest leverages that this allows.
    """
    scores, products = map(to_host, block.apply_normal_operator(axes))
    tolerance = get_eps(axes) ** 0.25
    axes = to_host(axes)
    gram = scores.T @ scores
    # What each axis adds to each feature's fitted sum of squares, given the preceding axes
    increments = axes * (2 * axes @ np.triu(gram, 1) + axes * np.diag(gram))
    changes = np.cumsum(increments - 2 * axes * products, axis=1)
    residuals = np.maximum(sums_of_squares[:, None] + changes, 0)
    divisors = 1 - np.cumsum(axes**2, axis=1) / max_leverages[:, None]
    # A feature that is a component by itself cannot be predicted from the others.
    errors = residuals / np.maximum(divisors, tolerance) ** 2
    return np.where(divisors > tolerance, errors, sums_of_squares[:, None])


def _build_closure_directions(preprocessors: Sequence[Preprocessor]) -> Array:
    """Return (features, blocks): the unit normal of each composition's subspace, or zeros."""
    columns = [
        preprocessor.inverse_factors[:, None] * preprocessor.is_compositional
        for preprocessor in preprocessors
    ]
    return block_diag(*(column / (np.linalg.norm(column) or 1) for column in columns))


def compute_max_leverages(preprocessors: Sequence[Preprocessor]) -> Array:
    """Return each feature's leverage under all the axes that preprocessed samples can span."""
    return np.maximum(1 - np.sum(_build_closure_directions(preprocessors) ** 2, axis=1), 1e-6)


def _regress_rows(values: Array, is_observed: Array, axes: Array) -> tuple[Array, Array]:
    """Return the residuals of each row's fit to its observed entries, and 1 - their leverages."""
    xp = get_namespace(axes)
    n_features, n_axes = axes.shape
    inverses = xp.linalg.inv(compute_precision_matrices(is_observed, axes, 100 * get_eps(axes)))
    scores = (inverses @ ((values * is_observed) @ axes)[..., None])[..., 0]
    outer = xp.reshape(axes[:, :, None] * axes[:, None, :], (n_features, n_axes * n_axes))
    leverages = xp.reshape(inverses, (-1, n_axes * n_axes)) @ outer.mT
    return (values - scores @ axes.mT) * is_observed, 1 - leverages


@jit_compile
def _sum_observed_errors(values: Array, is_observed: Array, axes: Array, closures: Array) -> Array:
    xp = get_namespace(values)
    tolerance = get_eps(values) ** 0.25
    contrasts, limits = _regress_rows(values, is_observed, closures)
    residuals, divisors = _regress_rows(values, is_observed, xp.concat([closures, axes], axis=1))
    is_predictable = divisors > tolerance * xp.where(limits > tolerance, limits, 1.0)
    errors = residuals * limits / xp.where(is_predictable, divisors, 1.0)
    errors = xp.where(is_predictable, errors, contrasts)
    return xp.stack([xp.sum(errors**2), xp.sum(contrasts**2)])


def compute_reconstruction_error(
    blocks: Sequence[Block],
    missing_masks: Sequence[Array],
    preprocessors: Sequence[Preprocessor],
    axes: Array,
) -> Array:
    """Return the sum of squares that the orthonormal `axes` fail to predict, and the total.

    Entries in `missing_masks`, which may be empty, are neither predictors nor predicted.
    """
    concatenated = concatenate_columns(blocks)
    xp = get_namespace(axes)
    if missing_masks:
        closures = to_device(_build_closure_directions(preprocessors), axes)
        sums = np.zeros(2)
        for rows in concatenated.get_row_chunks():
            masks = [mask[rows, :] for mask in missing_masks]
            masks = [
                to_device(mask.toarray(), axes) > 0 if issparse(mask) else mask for mask in masks
            ]
            is_observed = xp.astype(~xp.concat(masks, axis=1), axes.dtype)
            values = concatenated.to_dense(rows)
            sums += to_host(_sum_observed_errors(values, is_observed, axes, closures))
        return sums
    squares = np.concatenate([to_host(block.compute_column_sums_of_squares()) for block in blocks])
    max_leverages = compute_max_leverages(preprocessors)
    errors = compute_leave_entry_out_errors(concatenated, squares, axes, max_leverages)
    return np.array([errors[:, -1].sum(), squares.sum()])
