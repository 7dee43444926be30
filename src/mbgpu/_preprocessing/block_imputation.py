"""Imputation of the blocks that a sample lacks from those that it has.

Each block is reduced to a few scores, and the scores of every pair of blocks are regressed on each
other over the samples that both have, so no sample need be complete. The ridge penalty is selected
by generalized cross-validation (Golub, Heath and Wahba 1979). Unpredictable scores get their mean.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, permutations
from typing import NamedTuple

import numpy as np

from mbgpu._backends import to_numpy
from mbgpu._backends.arrays import RANK_EPS, get_eps, reciprocal_or_zero, to_device, to_host
from mbgpu._blocks import Block
from mbgpu._blocks.runner import LOCAL_RUNNER
from mbgpu._blocks.views import ImputedRowsBlock
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._preprocessing.dataset import group_by_pattern
from mbgpu._types import Array

DEFAULT_RANK = 20  # The number of scores of each block if n_components is not set
# A regression must lower the error by the contribution of this many samples, as chance rarely does.
_MIN_GAIN_IN_SAMPLES = 4
_SUBSAMPLE_SIZE = 20_000  # Suffices to fit the few coefficients between complete blocks


class BlockRegression(NamedTuple):
    """Sufficient statistics of a block's standard scores, (preprocessed @ axes - means) / stds.

    With Z_k the standard scores after a column of ones, and over the samples that block k and
    block j both have, `cross_products[j]` is Z_k^T Z_j and `grams[j]` is Z_k^T Z_k.
    """

    axes: Array  # (features, scores), orthonormal
    means: Array
    stds: Array
    cross_products: list[Array]
    grams: list[Array]


def compute_principal_axes(score_gram: Array, loadings: Array) -> tuple[Array, Array]:
    """Return the right singular vectors and singular values of `scores @ loadings.T`."""
    norms = np.sqrt(np.diag(score_gram))
    eigenvalues, eigenvectors = np.linalg.eigh(score_gram / norms / norms[:, None])
    gram_root = norms[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    svd = np.linalg.svd(loadings @ gram_root, full_matrices=False)
    return svd.U, svd.S


def _compute_whitening(gram: Array, n_dof: int) -> Array:
    """Return the matrix that orthonormalizes standard scores, truncated at their rank."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > 1e-10 * (n_dof + 1)
    return eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero] ** 0.5


def _fit_ridge(
    whitening: Array, stds: Array, cross_products: Array, target_squares: Array, n_dof: int
) -> Array:
    """Return the coefficients of targets on standard scores, with a penalty for each target.

    `cross_products` is centered, and `target_squares` holds the targets' sums of squares.
    """
    stds = stds / stds.max()
    # The penalty applies to the unstandardized scores, so low-variance ones shrink first.
    left, singular_values, right = np.linalg.svd(
        np.linalg.pinv(whitening) * stds, full_matrices=False
    )
    products = left.T @ whitening.T @ cross_products
    penalties = np.append(np.outer(singular_values**2, [0.01, 0.1, 0.3, 1, 3]), 0)
    shrinkage = singular_values**2 / (singular_values**2 + penalties[:, None])
    shrinkage = np.vstack([0 * singular_values, shrinkage[shrinkage.sum(axis=1) <= n_dof / 2]])
    errors = target_squares - (shrinkage * (2 - shrinkage)) @ products**2
    errors /= (1 - shrinkage.sum(axis=1, keepdims=True) / n_dof) ** 2
    errors[0] *= n_dof / (n_dof + _MIN_GAIN_IN_SAMPLES)
    best_shrinkage = shrinkage[errors.argmin(axis=0)]
    return stds[:, None] * (right.T / singular_values) @ (best_shrinkage.T * products)


def _center_products(products: Array) -> Array:
    return products[1:, 1:] - np.outer(products[1:, 0], products[0, 1:]) / max(products[0, 0], 1)


def _fit_pair(regressions: Sequence[BlockRegression], target: int, source: int) -> Array:
    """Regress block `target` on block `source`, with separate penalties for near-exact relations.

    Shrunk with the rest, their imputed values would deviate and create a spurious component.
    """
    predictor = regressions[source]
    target_gram = _center_products(regressions[target].grams[source])
    cross = _center_products(predictor.cross_products[target])
    n_dof = round(predictor.cross_products[target][0, 0]) - 1
    if n_dof < 2:
        return np.zeros_like(cross)
    source_whitening = _compute_whitening(_center_products(predictor.grams[target]), n_dof)
    if not source_whitening.size:
        return np.zeros_like(cross)
    coefficients = _fit_ridge(source_whitening, predictor.stds, cross, np.diag(target_gram), n_dof)
    target_whitening = _compute_whitening(target_gram, n_dof)
    rank_ratios = [matrix.shape[1] / n_dof for matrix in (target_whitening, source_whitening)]
    if not 0 < min(rank_ratios) < sum(rank_ratios) < 0.9:
        return coefficients
    _, correlations, rotation = np.linalg.svd(source_whitening.T @ cross @ target_whitening, False)
    # The largest canonical correlation of unrelated blocks is the sine of this (Wachter 1980).
    null_angle = np.sum(np.arcsin(np.sqrt(rank_ratios)))
    exact_axes = target_whitening @ rotation[1 - correlations**2 < np.cos(null_angle) ** 2 / 10].T
    exact_coefficients = _fit_ridge(
        source_whitening, predictor.stds, cross @ exact_axes, np.ones(exact_axes.shape[1]), n_dof
    )
    correction = exact_coefficients - coefficients @ exact_axes
    return coefficients + correction @ (exact_axes.T @ target_gram)


class BlockImputer:
    """Solves the pairwise regressions. Construct it only once a sample lacks a block."""

    def __init__(self, regressions: Sequence[BlockRegression]) -> None:
        self.regressions = regressions
        self.coefficients = {
            (index, index): np.zeros((len(regression.means),) * 2)
            for index, regression in enumerate(regressions)
        }
        for pair in permutations(range(len(regressions)), 2):
            self.coefficients[pair] = _fit_pair(regressions, *pair)

    def _standardize(self, target: int, source: int, scores: Array) -> Array:
        """Correct also for the pair's common samples, which may be atypical of either block."""
        predictor = self.regressions[source]
        sums = predictor.cross_products[target]
        offset = sums[1:, 0] - sums[0, 1:] @ self.coefficients[source, target]
        offset = offset / max(sums[0, 0], 1)
        return (scores - predictor.means) * reciprocal_or_zero(predictor.stds) - offset

    def predict_scores(self, target: int, observed_scores: dict[int, Array]) -> Array:
        """Return `preprocessed @ axes` of block `target`, from the same of the observed blocks."""
        # Redundant blocks are averaged. The plain inverse of correlations that were estimated on
        # different samples would amplify their differences.
        sources = list(observed_scores)
        mutual = np.block([[self.coefficients[k, j] for k in sources] for j in sources])
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(mutual)) + (mutual + mutual.T) / 2)
        coefficients = np.vstack([self.coefficients[target, k] for k in sources])
        weights = eigenvectors / np.maximum(eigenvalues, 1) @ (eigenvectors.T @ coefficients)
        # Blocks that share no samples may be redundant too, so the explained variance is capped.
        cap = max(1, *(np.linalg.norm(self.coefficients[target, k], 2) ** 2 for k in sources))
        eigenvalues, eigenvectors = np.linalg.eigh(coefficients.T @ weights)
        weights = weights @ (eigenvectors * (cap / np.maximum(eigenvalues, cap))) @ eigenvectors.T
        predictors = np.hstack([self._standardize(target, k, observed_scores[k]) for k in sources])
        regression = self.regressions[target]
        return regression.means + predictors @ weights * regression.stds


def _build_regressions(
    axes: Sequence[Array], scores: Sequence[Array], is_present: Array, tolerances: Sequence[float]
) -> list[BlockRegression]:
    """Accumulate the statistics from each block's `scores` on its `axes`, for its samples."""
    offsets = list(accumulate((1 + block_axes.shape[1] for block_axes in axes), initial=0))
    column_ranges = [slice(*pair) for pair in pairwise(offsets)]
    standardized = np.zeros((is_present.shape[1], offsets[-1]))
    standardizations = []
    for block_axes, block_scores, rows, columns, tolerance in zip(
        axes, scores, is_present, column_ranges, tolerances, strict=True
    ):
        n_samples = len(block_scores)
        means = np.ones(n_samples) @ block_scores / n_samples
        centered = block_scores - means
        eigenvalues, rotation = np.linalg.eigh(centered.T @ centered)
        is_nonzero = eigenvalues > max(tolerance**2, 1e-13 * eigenvalues[-1])
        stds = np.sqrt(eigenvalues * is_nonzero / n_samples)
        standardizations.append((block_axes @ rotation, means @ rotation, stds))
        standardized[:, columns.start] = rows
        whitening = rotation * reciprocal_or_zero(stds)
        standardized[rows, columns.start + 1 : columns.stop] = centered @ whitening
    cross = standardized.T @ standardized
    grams = [cross if rows.all() else (standardized.T * rows) @ standardized for rows in is_present]
    return [
        BlockRegression(
            *standardization,
            [cross[columns, other_columns] for other_columns in column_ranges],
            [gram[columns, columns] for gram in grams],
        )
        for standardization, columns in zip(standardizations, column_ranges, strict=True)
    ]


def _compute_rank_tolerances(blocks: Sequence[Block]) -> list[float]:
    return [RANK_EPS * get_eps(block.prototype) * block.norm for block in blocks]


def _compute_block_axes(block: Block, rank: int) -> Array:
    if not block.norm:
        return np.zeros((block.shape[1], 1))
    # Constant features must remain exactly constant.
    is_varying = to_host(block.compute_column_sums_of_squares()) > 0
    return to_host(compute_leading_subspace(block, rank)) * is_varying[:, None]


def fit_regressions(blocks: Sequence[Block], is_present: Array, rank: int) -> list[BlockRegression]:
    """Fit on the `rank` leading principal components of blocks that hold their present samples."""
    axes = [_compute_block_axes(block, rank) for block in blocks]
    scores = [
        to_host(block.matmat(to_device(block_axes, block.prototype)))
        for block, block_axes in zip(blocks, axes, strict=True)
    ]
    return _build_regressions(axes, scores, is_present, _compute_rank_tolerances(blocks))


def _decompose_block_fit(
    score_gram: Array, loadings: Array, sum_of_squares: float, n_samples: int
) -> tuple[Array, ...]:
    """Return the SVD of `scores @ loadings.T`, and the residual sum of squares of one sample.

    The first factor is the matrix that maps the scores to the left singular vectors.
    """
    axes, singular_values = compute_principal_axes(score_gram, loadings)
    residual = max(sum_of_squares - np.sum(singular_values**2), 0)
    residual = residual / max(n_samples - 1 - len(score_gram), 1)
    return loadings.T @ axes * reciprocal_or_zero(singular_values), singular_values, axes, residual


def fit_regressions_from_components(
    blocks: Sequence[Block],
    scores: Array,
    score_gram: Array,
    loadings: Sequence[Array],
    device_loadings: Sequence[Array],
) -> list[BlockRegression]:
    """Fit on a decomposition of complete blocks, in one pass over the data.

    `device_loadings` are the same `loadings` on the device that computed them.
    """
    n_samples = blocks[0].shape[0]
    subsamples = blocks
    if n_samples > 3 * _SUBSAMPLE_SIZE:
        rows = np.sort(np.random.default_rng(0).choice(n_samples, _SUBSAMPLE_SIZE, replace=False))
        subsamples = [block.take(rows) for block in blocks]
        scores = scores[rows]
    scores = to_numpy(scores)
    axes = []
    block_scores = []
    for index, block in enumerate(blocks):
        coefficients, singular_values, block_axes, residual = _decompose_block_fit(
            score_gram, to_host(loadings[index]), block.norm**2, n_samples
        )
        # A sample's noise is part of the loadings, and would appear to predict any component.
        bias = np.minimum(residual * reciprocal_or_zero(singular_values), singular_values)
        overfit = scores @ (coefficients * bias)
        axes.append(block_axes)
        # If well conditioned, the axes are rebuilt on the device, which avoids a large transfer.
        min_square = 1e6 * get_eps(block.prototype) * singular_values[0] ** 2
        if block.runner is LOCAL_RUNNER and singular_values[-1] ** 2 > min_square:
            transform = score_gram @ coefficients / singular_values
            device_axes = device_loadings[index] @ to_device(transform, block.prototype)
        else:
            device_axes = to_device(block_axes, block.prototype)
        block_scores.append(to_numpy(subsamples[index].matmat(device_axes)) - overfit)
    is_present = np.ones((len(blocks), len(scores)), bool)
    return _build_regressions(axes, block_scores, is_present, _compute_rank_tolerances(blocks))


def fit_regressions_without_data(
    scores: Array, loadings: Sequence[Array], sums_of_squares: Sequence[float]
) -> list[BlockRegression]:
    """Fit on the terms of each block's decomposition that exceed its noise level."""
    score_gram = to_host(scores.T @ scores)
    n_samples = len(scores)
    axes = []
    block_scores = []
    for block_loadings, sum_of_squares in zip(loadings, sums_of_squares, strict=True):
        coefficients, singular_values, block_axes, residual = _decompose_block_fit(
            score_gram, block_loadings, sum_of_squares, n_samples
        )
        is_signal = singular_values**2 > residual * (1 + (n_samples / len(block_axes)) ** 0.5) ** 2
        axes.append(block_axes[:, :DEFAULT_RANK])
        block_scores.append(scores @ (coefficients * singular_values * is_signal)[:, :DEFAULT_RANK])
    is_present = np.ones((len(axes), n_samples), bool)
    return _build_regressions(axes, block_scores, is_present, [0] * len(axes))


def impute_blocks(
    blocks: Sequence[Block], is_present: Array, regressions: Sequence[BlockRegression], center: bool
) -> list[tuple[Block, Array]]:
    """Return each block with imputed rows for its absent samples, and its centering offset.

    The offset was subtracted from the block, and is expressed along the block's axes.
    """
    scores = [np.zeros((is_present.shape[1], len(regression.means))) for regression in regressions]
    for index, block in enumerate(blocks):
        axes = to_device(regressions[index].axes, block.prototype)
        scores[index][is_present[index]] = to_host(block.matmat(axes))
    imputer = BlockImputer(regressions)
    for pattern, rows in group_by_pattern(is_present):
        observed_scores = {k: scores[k][rows] for k in np.flatnonzero(pattern).tolist()}
        for target in np.flatnonzero(~pattern).tolist():
            scores[target][rows] = imputer.predict_scores(target, observed_scores)
    results = []
    for index, (block, rows) in enumerate(zip(blocks, is_present, strict=True)):
        imputed_scores = scores[index] * ~rows[:, None]
        offset = imputed_scores.mean(axis=0) * center
        left = to_device(imputed_scores - offset, block.prototype)
        right = to_device(regressions[index].axes, block.prototype)
        imputed = block if rows.all() else ImputedRowsBlock(block, rows, left, right)
        results.append((imputed, offset))
    return results
