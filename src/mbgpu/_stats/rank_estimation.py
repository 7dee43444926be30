"""The signal rank and subspace of one block, by parallel analysis.

Feature scales above the median are clipped to it. A leading direction is then signal if its
eigenvalue exceeds the noise threshold: the largest eigenvalue expected of independent noise with
the residual variances of the features and the samples. This is deterministic parallel analysis with
deflation (Dobriban and Owen 2019).

The rows of a block are its features here, and its columns are the samples of the shared axis.
"""

from typing import NamedTuple

import numpy as np

from mbgpu._backends import eigh, get_namespace
from mbgpu._backends.arrays import (
    clip_below,
    compute_row_dots,
    convert_like,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    to_device,
    to_host,
)
from mbgpu._blocks import Block, DenseBlock, jit_compile_blocks, rescale_blocks
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._blocks.runner import concatenate_chunks
from mbgpu._linalg.lanczos import (
    compute_lanczos_eigenpairs,
    fits_lanczos_basis,
    select_lanczos_width,
)
from mbgpu._types import Array

_N_VARIANCE_BINS = 128
_TRANSFORM_GRID = 1 / (1 + np.exp(np.linspace(8, -8, 129)))  # Values of v * max(variances)
_MAX_LANCZOS_PASSES = 10  # Enough for any eigenvalue that is well above the noise threshold
_MIN_WARM_START_GRAM_COST = 1e9  # Multiplications of the Gram matrix that a warm start avoids
_MAX_WARM_START_RESIDUAL = 0.05  # Relative to the eigenvalue
_FEATURE_SUBSAMPLING_FACTOR = 7
_MIN_RELATIVE_EIGENVALUE = 1e-3  # Relative to the first, where no noise threshold applies
_MAX_NARROW_FEATURES = 30  # Blocks up to this size also offer candidates that are not signal.
_MIN_THRESHOLD_RATIO = 1.25  # For an eigenvalue that follows one below its noise threshold
_N_PROBES = 20
_MIN_RELATIVE_NOISE = 1e-4  # Of the mean sum of squares; less is indistinguishable from rounding.


class SignalEstimate(NamedTuple):
    """A block's leading directions along the shared axis, the signal first. On the host."""

    directions: Array  # (samples, directions), of unit norm
    noise_variances: Array  # (samples,): of the residuals of the signal, scaled to a mean of 1
    explained_ratios: Array  # (rank,): of the scaled block's sum of squares
    n_candidates: int  # The number of directions to test against other blocks; at least `rank`

    @property
    def rank(self) -> int:
        return len(self.explained_ratios)


class _Spectrum(NamedTuple):
    """The leading eigenpairs of a block whose feature scales are clipped."""

    eigenvalues: Array  # (directions,)
    scores: Array  # (samples, directions), scaled by the singular values
    feature_residuals: Array  # By direction: sums of squares after removing the earlier ones
    sample_totals: Array  # (samples,): sums of squares
    probe_variance: float = 0.0  # Relative variance of sample residuals that probes estimated

    @property
    def n_features(self) -> int:
        return self.feature_residuals[0].shape[0]


def _compute_log_transform(variances: Array) -> tuple[Array, Array]:
    """Return log v and log sum_d d v / (1 - d v) over `variances` d, on a grid of v < 1 / max d."""
    max_variance = variances.max()
    bins = (variances * (_N_VARIANCE_BINS / max_variance)).astype(int)
    counts = np.bincount(bins)
    sums = np.bincount(bins, variances / max_variance)
    terms = sums[counts > 0] * _TRANSFORM_GRID[:, None]
    transform = np.sum(terms / (1 - terms / counts[counts > 0]), axis=1)
    return np.log(_TRANSFORM_GRID / max_variance), np.log(transform)


def _compute_noise_threshold(
    feature_variances: Array, sample_variances: Array, degrees_of_freedom: int
) -> float:
    """Return the 99th percentile of the largest eigenvalue of independent noise.

    An entry's variance is the product of its feature's and its sample's; `sample_variances` has a
    mean of 1. The upper edge of the spectrum is the minimum of m / (u v), where the transform of
    the features at v and that of the samples at u both equal m.
    """
    if feature_variances.max() <= 0:
        return 0.0
    log_v, log_m = _compute_log_transform(feature_variances)
    log_u_grid, log_sample_transform = _compute_log_transform(sample_variances)
    log_sample_transform = log_sample_transform + np.log(degrees_of_freedom / len(sample_variances))
    log_u = np.minimum(
        np.interp(log_m, log_sample_transform, log_u_grid), log_m - np.log(degrees_of_freedom)
    )
    # The samples of highest variance determine the edge, which varies more if they are few.
    effective_n_samples = max(degrees_of_freedom / sample_variances.max() ** 3, 1)
    roots = np.sqrt([effective_n_samples, int(np.count_nonzero(feature_variances))])
    tracy_widom_scale = np.sum(1 / roots) ** (1 / 3) / roots.sum()
    return float(np.exp(np.min(log_m - log_u - log_v)) * (1 + 2 * tracy_widom_scale))


def _compute_deflated_threshold(spectrum: _Spectrum, index: int, sample_variances: Array) -> float:
    """Return the noise threshold for the eigenvalue at `index`, with the earlier ones removed."""
    degrees_of_freedom = max(len(sample_variances) - 1 - index, 1)
    feature_variances = to_host(spectrum.feature_residuals[index]) / degrees_of_freedom
    return _compute_noise_threshold(feature_variances, sample_variances, degrees_of_freedom)


def _estimate_sample_variances(spectrum: _Spectrum, rank: int) -> Array:
    """Return the samples' relative noise variances after removing `rank` directions.

    Their logarithms are shrunk by the variation that is expected from sampling error alone.
    """
    squared_scores = spectrum.scores[:, :rank] ** 2
    totals = spectrum.sample_totals
    residuals = np.maximum(totals - squared_scores.sum(axis=1), _MIN_RELATIVE_NOISE * totals.mean())
    leverages = squared_scores @ (1 / spectrum.eigenvalues[:rank])
    log_variances = np.log(residuals / np.maximum(1 - leverages, 0.1))
    sampling_variance = spectrum.probe_variance + 2 / max(spectrum.n_features - rank, 1)
    sampling_variance *= 1 + 3 / len(totals) ** 0.5
    shrinkage = np.sqrt(1 - sampling_variance / max(log_variances.var(), sampling_variance))
    variances = np.exp(log_variances * shrinkage)
    return variances / variances.mean()


def _run_parallel_analysis(spectrum: _Spectrum) -> tuple[int, float]:
    """Return the signal rank, and the noise threshold that the next eigenvalue does not exceed."""
    eigenvalues = spectrum.eigenvalues
    equal_variances = np.ones(len(spectrum.sample_totals))
    rank = 0
    threshold = 0.0
    while rank < len(eigenvalues):
        threshold = _compute_deflated_threshold(spectrum, rank, equal_variances)
        if not eigenvalues[rank] > threshold:
            break
        rank += 1
    if not 0 < 4 * rank < spectrum.n_features:  # Estimating sample variances needs more features.
        return rank, threshold
    # High-variance samples produce spurious directions, so test again with unequal variances.
    # After the first direction that fails, signal must exceed its threshold by a margin.
    thresholds = np.array(
        [
            _compute_deflated_threshold(
                spectrum, index, _estimate_sample_variances(spectrum, index)
            )
            for index in range(rank)
        ]
    )
    is_significant = np.logical_and.accumulate(eigenvalues[:rank] > thresholds)
    is_significant |= eigenvalues[:rank] > _MIN_THRESHOLD_RATIO * thresholds
    rank = int(np.flatnonzero(is_significant).max(initial=-1)) + 1
    return rank, [*thresholds, threshold][rank]


def _select_signal(spectrum: _Spectrum, eps: float) -> tuple[SignalEstimate, float]:
    """Return the signal in `spectrum`, and the threshold that the next eigenvalue fails."""
    eigenvalues = spectrum.eigenvalues
    n_samples = len(spectrum.sample_totals)
    total = spectrum.sample_totals.sum()
    min_eigenvalue = _MIN_RELATIVE_EIGENVALUE * eigenvalues[0]
    is_noiseless = eigenvalues[-1] == 0 and 1 - eigenvalues.sum() / total < max(1e-9, 300 * eps)
    if is_noiseless:
        threshold = min_eigenvalue
        rank = int(np.sum(eigenvalues > threshold))
        noise_variances = np.ones(n_samples)
    else:
        rank, threshold = _run_parallel_analysis(spectrum)
        noise_variances = _estimate_sample_variances(spectrum, rank)
    # A narrow block can have too few features for its signal to be significant.
    min_candidates = max(n_samples // 10, 1) if spectrum.n_features <= _MAX_NARROW_FEATURES else 0
    n_candidates = max(rank, min(min_candidates, int(np.sum(eigenvalues > min_eigenvalue))))
    directions = spectrum.scores * reciprocal_or_zero(np.linalg.norm(spectrum.scores, axis=0))
    signal = SignalEstimate(directions, noise_variances, eigenvalues[:rank] / total, n_candidates)
    return signal, threshold


def _sum_row_squares(chunk: Array) -> Array:
    return compute_row_dots(chunk, chunk)


@jit_compile_blocks
def _compute_feature_totals(block: Block) -> Array:
    """Return each feature's sum of squares."""
    if block.supports_direct_matmul or block.shape[0] < block.shape[1]:
        return block.transposed().compute_column_sums_of_squares()
    return concatenate_chunks(block.map(_sum_row_squares), block.shape[0])


@jit_compile_blocks
def _compute_feature_gram(block: Block) -> Array:
    return block.transposed().compute_gram()


def _compute_feature_residuals(feature_totals: Array, loadings: Array) -> Array:
    """Return, for each direction, the features' sums of squares without the earlier directions.

    A direction also removes noise from the features that it loads on; the leverages correct that.
    """
    xp = get_namespace(loadings)
    squared_loadings = loadings**2
    proportions = squared_loadings * reciprocal_or_zero(xp.sum(squared_loadings, axis=0))
    explained = xp.cumulative_sum(squared_loadings, axis=1, include_initial=True)[:, :-1]
    leverages = xp.cumulative_sum(proportions, axis=1, include_initial=True)[:, :-1]
    residuals = clip_below(feature_totals[:, None] - explained, 0) / clip_below(1 - leverages, 1e-6)
    return xp.unstack(residuals, axis=1)  # Usually only the first few are copied to the host.


def _zero_negligible_eigenvalues(eigenvalues: Array, eps: float) -> Array:
    return np.where(eigenvalues > 100 * eps * eigenvalues[0], eigenvalues, 0)


def _compute_feature_weights(feature_totals: Array, eps: float) -> Array:
    """Return factors that clip the scale of every feature to that of the median nonzero one."""
    median = np.median(feature_totals[feature_totals >= (100 * eps) ** 2 * feature_totals.max()])
    return np.maximum(feature_totals, median or 1) ** -0.5


def _scale_features(block: Block, weights: Array) -> Block:
    return AffineBlock(block, AxisTransform(factors=weights), AxisTransform(), implicit=True)


@jit_compile_blocks
def _compute_scores_and_totals(
    block: Block, matrix: Array, *, n_directions: int
) -> tuple[Array, Array]:
    products = block.rmatmat(matrix)
    return products[:, :n_directions], _sum_row_squares(products)


def _build_spectrum_from_loadings(
    block: Block, feature_totals: Array, eigenvalues: Array, loadings: Array
) -> _Spectrum:
    """Project on orthonormal `loadings` in one pass. Random probes estimate sample residuals."""
    weights = _compute_feature_weights(feature_totals, get_eps(block.prototype))
    n_features, n_directions = loadings.shape
    if n_features <= _N_PROBES:
        probes = np.eye(n_features)
        probe_variance = 0.0
    else:
        signs = np.random.default_rng(0).choice([-1, 1], (n_features, _N_PROBES))
        probes = signs / np.sqrt(_N_PROBES)
        probe_variance = 2 / _N_PROBES
    matrix = np.hstack([loadings, probes - loadings @ (loadings.T @ probes)]) * weights[:, None]
    scores, sample_totals = _compute_scores_and_totals(
        block, convert_like(matrix, block.prototype), n_directions=n_directions
    )
    residuals = _compute_feature_residuals(feature_totals * weights**2, loadings * eigenvalues**0.5)
    return _Spectrum(
        eigenvalues, to_host(scores), residuals, to_host(sample_totals), probe_variance
    )


@jit_compile_blocks
def _decompose_sample_gram(
    block: Block, scaled_totals: Array, weights: Array, *, n_directions: int
) -> list[Array]:
    """Return the eigenvalues, eigenvectors, sample totals and feature residuals."""
    scaled_block = _scale_features(block, weights)
    gram = scaled_block.compute_gram()
    eigenvalues, eigenvectors = eigh(gram)
    eigenvectors = eigenvectors[:, :n_directions]
    residuals = _compute_feature_residuals(scaled_totals, scaled_block.matmat(eigenvectors))
    return [eigenvalues[:n_directions], eigenvectors, get_real_diagonal(gram), residuals]


def _should_use_lanczos(block: Block, n_directions: int) -> bool:
    min_dimension = min(block.shape)
    has_room = fits_lanczos_basis(min_dimension, n_directions, select_lanczos_width(n_directions))
    return has_room and (block.sparse or min_dimension > 1000)


def _compute_spectrum(
    block: Block, feature_totals: Array, feature_gram: Array | None, n_directions: int
) -> _Spectrum:
    """Use `feature_gram` if it is supplied, else Lanczos iteration or the samples' Gram matrix."""
    eps = get_eps(block.prototype)
    weights = _compute_feature_weights(feature_totals, eps)
    device_weights = to_device(weights, block.prototype)
    if feature_gram is not None:
        eigenvalues, vectors = eigh(feature_gram * weights * weights[:, None])
    elif _should_use_lanczos(block, n_directions):
        scaled_block = _scale_features(block, device_weights)
        has_more_features = block.shape[0] >= block.shape[1]
        tall_block = scaled_block if has_more_features else scaled_block.transposed()
        start = generate_gaussian_matrix(
            (tall_block.shape[1], select_lanczos_width(n_directions)), block.prototype
        )
        eigenvalues, vectors, _ = compute_lanczos_eigenpairs(
            tall_block, n_directions, start, _MAX_LANCZOS_PASSES
        )
        if has_more_features:  # Convert the vectors along the samples to loadings.
            vectors = to_host(tall_block.matmat(vectors[:, :n_directions]))
            vectors *= reciprocal_or_zero(np.linalg.norm(vectors, axis=0))
    else:
        scaled_totals = to_device(feature_totals * weights**2, device_weights)
        eigenvalues, vectors, sample_totals, residuals = _decompose_sample_gram(
            block, scaled_totals, device_weights, n_directions=n_directions
        )
        eigenvalues = _zero_negligible_eigenvalues(to_host(eigenvalues), eps)
        scores = to_host(vectors) * eigenvalues**0.5
        return _Spectrum(eigenvalues, scores, residuals, to_host(sample_totals))
    eigenvalues = _zero_negligible_eigenvalues(eigenvalues[:n_directions], eps)
    loadings = to_host(vectors[:, :n_directions]) * (eigenvalues > 0)
    return _build_spectrum_from_loadings(block, feature_totals, eigenvalues, loadings)


def _estimate_from_warm_start(
    block: Block, feature_totals: Array, basis: Array, products: Array
) -> SignalEstimate | None:
    """Take one power step from the orthonormal `basis`, where `products` is `block @ basis`.

    Return None if the residuals show that `basis` does not contain the block's leading directions.
    """
    eps = get_eps(block.prototype)
    products = products * _compute_feature_weights(feature_totals, eps)[:, None]
    eigenvalues, eigenvectors = eigh(products.T @ products)
    eigenvalues = _zero_negligible_eigenvalues(eigenvalues, eps)
    loadings = products @ (eigenvectors * reciprocal_or_zero(eigenvalues**0.5))
    spectrum = _build_spectrum_from_loadings(block, feature_totals, eigenvalues, loadings)
    signal, threshold = _select_signal(spectrum, eps)
    is_signal = np.arange(len(eigenvalues)) < signal.rank
    tolerances = np.where(
        is_signal, _MAX_WARM_START_RESIDUAL * eigenvalues, threshold - eigenvalues
    )
    residuals = spectrum.scores * eigenvalues**0.5 - basis @ eigenvectors * eigenvalues
    return None if np.any(np.linalg.norm(residuals, axis=0) > tolerances) else signal


def _estimate_from_feature_subset(
    block: Block, basis: Array, products: Array
) -> SignalEstimate | None:
    """Apply `_estimate_from_warm_start` to the first features of a block that has many.

    Return None if that fails, or if `products` shows more signal in the full block.
    """
    n_features, n_samples = block.shape
    rows = slice(0, n_features // _FEATURE_SUBSAMPLING_FACTOR)
    subset = DenseBlock(block.to_dense(rows).mT).transposed()
    feature_totals = to_host(_compute_feature_totals(subset))
    if not feature_totals.any():
        return None
    signal = _estimate_from_warm_start(subset, feature_totals, basis, products[rows])
    if signal is None:
        return None
    eigenvalues = np.linalg.eigvalsh(products.T @ products)[::-1]
    noise_mean = (block.norm**2 - eigenvalues[: signal.rank].sum()) / (n_samples - signal.rank)
    # Halfway from the mean noise eigenvalue to the edge for features of equal variance
    threshold = noise_mean * (1 + (n_samples / n_features) ** 0.5)
    return signal if np.all(eigenvalues[signal.rank :] < threshold) else None


def estimate_signal(
    block: Block, max_directions: int, warm_start: tuple[Array, Array] | None = None
) -> SignalEstimate:
    """Return up to `max_directions` leading directions of a real (features, samples) block.

    `warm_start` holds orthogonal directions on the host that may span the signal, and the block's
    coefficients on them. It saves most of the passes over a large block.
    """
    (block,), scale_factor = rescale_blocks([block])
    n_features, n_samples = block.shape
    min_dimension = min(block.shape)
    n_directions = min(max_directions, min_dimension)
    if not block.norm:
        directions = np.zeros((n_samples, n_directions))
        return SignalEstimate(directions, np.ones(n_samples), np.zeros(0), 0)
    # With few features, one pass gives their Gram matrix, which includes their sums of squares.
    use_feature_gram = n_features < n_samples and not _should_use_lanczos(block, n_directions)
    gram_cost = n_features * n_samples * min_dimension
    is_expensive = min_dimension > 100 and gram_cost > _MIN_WARM_START_GRAM_COST
    if use_feature_gram or not is_expensive:
        warm_start = None
    if warm_start:
        directions, coefficients = warm_start
        norms = np.linalg.norm(directions, axis=0)
        warm_start = (directions / norms, to_host(coefficients) * (norms / scale_factor))
        can_subsample = (
            n_features > 3 * _FEATURE_SUBSAMPLING_FACTOR * n_samples
            and block.supports_direct_matmul
            and not block.sparse
        )
        if can_subsample and (signal := _estimate_from_feature_subset(block, *warm_start)):
            return signal

    gram = to_host(_compute_feature_gram(block)) if use_feature_gram else None
    feature_totals = to_host(_compute_feature_totals(block)) if gram is None else np.diag(gram)
    if warm_start and (signal := _estimate_from_warm_start(block, feature_totals, *warm_start)):
        return signal
    spectrum = _compute_spectrum(block, feature_totals, gram, n_directions)
    return _select_signal(spectrum, get_eps(block.prototype))[0]
