"""The joint range of AJD's matrices, and whether they are positive definite within it.

`compute_joint_range` allows for the rounding of the matrices, and `exclude_noise` for the rounding
of the signal behind them. A rank-deficient signal, such as average-referenced EEG, regains full
rank when it is rounded. Its covariances show no trace of the rounding step. But the noise is weak,
stationary and white, so its variance is equal in all zero-lag matrices and zero in all lagged ones,
up to sampling error.
"""

import math
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    cast,
    clip_below,
    compute_row_dots,
    conj,
    convert_like,
    eye,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    real,
    reciprocal_or_zero,
    to_double,
    to_single,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._solvers.joint_diagonalization.stacks import (
    FLOAT64_EPS,
    NULL_EIGENVALUE_EPS,
    combine_matrices,
    fails_cholesky,
    get_matrix_chunks,
    normalize_sum,
    reshape_last_axes,
    run_countdown_loop,
)
from mbgpu._types import Array

_SKETCH_SIZE = 6
_FLOAT32_STORAGE_ERROR = NULL_EIGENVALUE_EPS * 2.0**-23
_SIGNIFICANT_DIGIT_COUNTS = np.arange(1.0, 14)
_MAX_STORAGE_ERROR = 1e-3  # Numbers with fewer digits are treated as exact, not as rounded.
_N_RANK_THRESHOLDS = 5  # Eigenvalue thresholds for the null space, each 4 times the previous one.

_MAX_NOISE_VARIANCE = 1e-3  # Relative to the channels' variance.
_MAX_FLOAT32_VARIANCE = 1e-10  # Also relative. It allows for offsets of 100 standard deviations.
_MAX_VARIANCE_RATIO = 4.0  # Of the variances' mean squared deviation to their sampling variance.
_MAX_AUTOCORRELATION = 0.1  # The root mean square over the lagged matrices.
_MAX_FALSE_POSITIVE_RATE = 1e-3
_MAX_SCREENING_ERROR = 0.35  # Of the weakest axis, before all matrices are whitened.
_MIN_REFERENCE_COSINE = 0.995
_MAX_LAGGED_RATIO = 2e3  # Of a noise axis's lagged variance to its squared covariance with sources.


class JointRange(NamedTuple):
    basis: Array  # (..., n, n): an approximate whitening of the joint range, then the null space.
    in_range: Array  # (..., n): the columns of `basis` that lie in the joint range.
    is_indefinite: Array  # (..., k): marks at least one matrix, if any is not definite within it.


class EquilibratedStack(NamedTuple):
    """Input matrix k is proportional to `matrix_scales[k] * S @ matrices[k] @ S`.

    S is `diag(channel_scales)`.
    """

    matrices: Array  # (..., k, n, n), each with a largest row norm of 1.
    channel_scales: Array  # (..., n)
    matrix_scales: Array  # (..., k)
    weights: Array  # (..., k), summing to 1.
    tolerance: float  # The largest eigenvalue that the rounding of the matrices explains.


def sketch_matrices(matrices: Array, weights: Array) -> Array:
    """Return at most `_SKETCH_SIZE` matrices that represent all `weights[k] * matrices[k]`.

    A larger stack is reduced to its sum and random linear combinations.
    """
    n_matrices = weights.shape[-1]
    if n_matrices <= _SKETCH_SIZE:
        return matrices * weights[..., None, None]
    ones = convert_like(np.ones((1, n_matrices)), weights)
    random_rows = generate_gaussian_matrix((_SKETCH_SIZE - 1, n_matrices), weights)
    coefficients = get_namespace(weights).concat([ones, random_rows])
    return combine_matrices(matrices, coefficients * weights[..., None, :])


def _find_indefinite(matrices: Array, is_active: Array, offset: Array) -> Array:
    """Return a mask of at least one active matrix, if any `matrices[k] + offset` is indefinite."""
    xp = get_namespace(matrices)
    offset = offset[..., None, :, :]
    diagonals = get_real_diagonal(matrices) + get_real_diagonal(offset)
    has_nonpositive_diagonal = is_active & xp.any(diagonals <= 0, axis=-1)

    def test_by_cholesky() -> Array:
        chunks = get_matrix_chunks(matrices)
        failures = [fails_cholesky(matrices[..., chunk, :, :] + offset) for chunk in chunks]
        return is_active & xp.concat(failures, axis=-1)

    return select_lazily(
        ~xp.any(has_nonpositive_diagonal, axis=-1),
        test_by_cholesky,
        lambda: has_nonpositive_diagonal,
        is_expensive=True,
    )


def _compute_stack_svd(matrices: Array, weights: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the singular values and right singular vectors of the stacked weighted `matrices`.

    Those of the sketch are returned instead if the sketch has full rank.
    """
    xp = get_namespace(matrices)
    backend = get_backend(matrices)
    size = matrices.shape[-1]
    sketch = reshape_last_axes(sketch_matrices(matrices, weights), 3, -1, size)
    negated_eigenvalues, eigenvectors = backend.eigh(-(adjoint(sketch) @ sketch))

    def factorize_without_squaring() -> tuple[Array, Array]:
        stacked = reshape_last_axes(matrices * weights[..., None, None], 3, -1, size)
        _, singular_values, right = backend.svd(backend.qr(stacked)[1], False)
        # A rounded signal's null direction has a variance below the rounding error, but its sample
        # covariances with the sources are larger. So the weak axes are tested in their subspace.
        is_weak = singular_values**2 < tolerance * singular_values[..., :1] ** 2
        weak_axes = xp.where(is_weak[..., None, :], adjoint(right), 0)[..., None, :, :]
        projected = adjoint(weak_axes) @ reshape_last_axes(sketch, 2, -1, size, size) @ weak_axes
        projected = reshape_last_axes(projected, 3, -1, size)
        is_null = is_weak & (compute_row_dots(projected.mT, projected.mT) <= tolerance**2)
        singular_values = xp.where(is_null, 0.0, singular_values)
        order = xp.argsort(-singular_values, axis=-1)
        vectors = xp.take_along_axis(adjoint(right), order[..., None, :], axis=-1)
        return xp.take_along_axis(singular_values, order, axis=-1), vectors

    relative_tolerance = RANK_EPS * get_eps(negated_eigenvalues)
    negated_threshold = relative_tolerance * negated_eigenvalues[..., 0] - tolerance**2
    return select_lazily(
        negated_eigenvalues[..., -1] > negated_threshold,
        factorize_without_squaring,
        lambda: (xp.sqrt(xp.abs(negated_eigenvalues)), eigenvectors),
        is_expensive=True,
    )


def _estimate_storage_error(input_matrices: Array) -> Array:
    """Return the relative error, of shape (...), of entries once stored as float32 or as text.

    It is inferred from the significant digits of the first and last rows, and is otherwise 0.
    """
    xp = get_namespace(input_matrices)
    sample = xp.concat([input_matrices[..., 0, :], input_matrices[..., -1, :]], axis=-1)
    entries = xp.abs(to_double(real(reshape_last_axes(sample, 2, -1))))
    entries = xp.where(entries > 0, entries, 1.0)
    decimal_mantissas = entries / 10.0 ** xp.floor(xp.log10(entries))
    resolutions = convert_like(10 ** (1 - _SIGNIFICANT_DIGIT_COUNTS), entries)
    quotients = decimal_mantissas[..., None, :] / resolutions[:, None]
    is_integer = xp.abs(quotients - xp.round(quotients)) <= 8 * FLOAT64_EPS * quotients
    text_error = xp.max(xp.where(xp.all(is_integer, axis=-1), resolutions, 0.0), axis=-1)
    is_exact = (text_error > 2 * _MAX_STORAGE_ERROR) | xp.all(entries == xp.round(entries), axis=-1)
    binary_mantissas = entries / 2.0 ** xp.floor(xp.log2(entries))  # Within the range of float32.
    is_float32 = xp.all(to_double(to_single(binary_mantissas)) == binary_mantissas, axis=-1)
    storage_error = xp.where(
        is_float32 & (text_error < _FLOAT32_STORAGE_ERROR), _FLOAT32_STORAGE_ERROR, text_error
    )
    return xp.where(is_exact, 0.0, storage_error)


def get_rounding_tolerance(input_matrices: Array) -> float:
    """Return the eigenvalue that the dtype's rounding explains, for a largest row norm of 1."""
    computation_error = RANK_EPS * FLOAT64_EPS * math.sqrt(input_matrices.shape[-1])
    return NULL_EIGENVALUE_EPS * get_eps(input_matrices) + computation_error


def _build_range(
    stack: EquilibratedStack, variances: Array, axes: Array, in_range: Array
) -> JointRange:
    """Return the span of the orthonormal `axes` marked `in_range`, whitened by `variances`."""
    xp = get_namespace(stack.matrices)
    null_axes = xp.where(in_range[..., None, :], 0, axes)
    # The weakest direction of the range is weaker still in individual matrices.
    margin = stack.tolerance / 8 * eye(stack.matrices.shape[-1], stack.matrices)
    offset = null_axes @ adjoint(null_axes) - margin
    basis = axes / xp.sqrt(xp.where(in_range, variances, 1.0))[..., None, :]
    return JointRange(basis, in_range, _find_indefinite(stack.matrices, stack.weights > 0, offset))


def _is_definite(joint_range: JointRange) -> Array:
    return ~get_namespace(joint_range.basis).any(joint_range.is_indefinite, axis=-1)


def compute_joint_range(stack: EquilibratedStack, input_matrices: Array) -> JointRange:
    """Return the joint range of `stack`, which equilibrates `input_matrices`.

    Rounded covariances, and those of rounded signals, have no exact null space and are slightly
    indefinite. Their range excludes the fewest of their mean's weakest axes that make them
    definite, provided that rounding explains both those axes and the negative eigenvalues.
    """
    matrices = stack.matrices
    xp = get_namespace(matrices)
    is_active = stack.weights > 0
    uniform_weights = normalize_sum(xp.astype(is_active, stack.weights.dtype))
    identity = eye(matrices.shape[-1], matrices)

    def build_range_above(variances: Array, axes: Array, threshold: Array | float) -> JointRange:
        return _build_range(stack, variances, axes, variances > threshold)

    singular_values, right = _compute_stack_svd(matrices, xp.sqrt(uniform_weights), stack.tolerance)
    numerical_range = build_range_above(singular_values, right, stack.tolerance)

    def search_definite_range(max_threshold: Array) -> JointRange:
        mean = combine_matrices(matrices, uniform_weights[..., None, :])[..., 0, :, :]
        negated_variances, axes = get_backend(mean).eigh(-mean)

        def try_next_threshold(carry: tuple[JointRange, Array]) -> tuple[JointRange, Array]:
            current, n_remaining = carry
            threshold = (max_threshold / 4 ** (n_remaining - 1))[..., None]
            candidate = build_range_above(-negated_variances, axes, threshold)
            is_accepted = _is_definite(candidate) & (n_remaining > 0)
            n_remaining = xp.where(is_accepted, 0.0, n_remaining - 1)
            return select_by_mask(is_accepted, candidate, current), n_remaining

        n_thresholds = xp.full_like(max_threshold, _N_RANK_THRESHOLDS)
        return run_countdown_loop(try_next_threshold, numerical_range, n_thresholds)

    def allow_for_storage_error() -> JointRange:
        error = _estimate_storage_error(input_matrices) + stack.tolerance
        is_indefinite = _find_indefinite(matrices, is_active, error[..., None, None] * identity)
        return select_lazily(
            xp.any(is_indefinite, axis=-1),
            lambda: numerical_range,
            lambda: search_definite_range(error),
            is_expensive=True,
        )

    return select_lazily(
        _is_definite(numerical_range),
        lambda: numerical_range,
        allow_for_storage_error,
        is_expensive=True,
    )


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    """Return the weighted mean over the last axis."""
    xp = get_namespace(values)
    return xp.sum(values * weights, axis=-1) * reciprocal_or_zero(xp.sum(weights, axis=-1))


def _is_reference_axis(axis: Array, channel_scales: Array) -> Array:
    """Return whether the unit vector `axis` sums some or all channels, in their original units."""
    xp = get_namespace(axis)
    coefficients = xp.abs(axis) * reciprocal_or_zero(channel_scales)
    is_summed = coefficients > xp.max(coefficients, axis=-1, keepdims=True) / 2
    expected = xp.where(is_summed, channel_scales, 0.0)
    overlap = xp.abs(xp.sum(axis * cast(expected, axis.dtype), axis=-1))
    return overlap > _MIN_REFERENCE_COSINE * xp.sqrt(compute_row_dots(expected, expected))


def _classify_axes(
    deviations: Array, weights: Array, range_mask: Array, is_weak: Array, has_lags: Array
) -> Array:
    """Return which axes are noise, given the whitened matrices minus those of white noise."""
    xp = get_namespace(deviations)
    diagonal_errors = _compute_weighted_mean(
        get_real_diagonal(deviations).mT ** 2, weights[..., None, :]
    )
    row_errors = _compute_weighted_mean(
        compute_row_dots(deviations, deviations).mT, weights[..., None, :]
    )
    source_error = _compute_weighted_mean(row_errors, xp.where(is_weak, 0.0, range_mask))[..., None]

    # A variance has twice the sampling variance of a covariance between independent axes.
    other_axis_count = xp.sum(range_mask, axis=-1, keepdims=True) - 1
    sampling_variance = 2 * (row_errors - diagonal_errors) * reciprocal_or_zero(other_axis_count)
    max_error = xp.where(
        has_lags[..., None], _MAX_AUTOCORRELATION**2, _MAX_VARIANCE_RATIO * sampling_variance
    )
    # The probability that a source which varies like the others deviates so little.
    degrees_of_freedom = reciprocal_or_zero(xp.sum(weights**2, axis=-1, keepdims=True)) - 1
    error_ratio = xp.clip(diagonal_errors * reciprocal_or_zero(source_error), 1e-30, 1.0)
    return (
        is_weak
        & (diagonal_errors <= max_error)
        & (row_errors < source_error / 2)  # A mixture of many sources has a larger row error.
        & (error_ratio ** (clip_below(degrees_of_freedom, 0.0) / 2) < _MAX_FALSE_POSITIVE_RATE)
    )


def _exclude_white_axes(
    stack: EquilibratedStack, initial: JointRange, is_zero_lag: Array, has_lags: Array
) -> JointRange:
    """Whiten by the zero-lag matrices' mean, and exclude its weakest axes while they are noise."""
    xp = get_namespace(stack.matrices)
    mean_weights = normalize_sum(stack.weights * is_zero_lag)
    mean_scale = _compute_weighted_mean(stack.matrix_scales, mean_weights)
    matrix_scales = stack.matrix_scales * reciprocal_or_zero(mean_scale)[..., None]
    coefficients = (mean_weights * matrix_scales)[..., None, :]
    mean = combine_matrices(stack.matrices, coefficients)[..., 0, :, :]
    negated_variances, axes = get_backend(mean).eigh(-mean)
    variances = -negated_variances

    range_mask = xp.astype(initial.in_range, variances.dtype)
    scales = range_mask * reciprocal_or_zero(xp.sqrt(xp.abs(variances)))
    whitening = (axes * scales[..., None, :])[..., None, :, :]
    deviations = adjoint(whitening) @ stack.matrices @ whitening * matrix_scales[..., None, None]
    white_diagonals = is_zero_lag[..., None] * range_mask[..., None, :]
    deviations -= white_diagonals[..., None] * eye(mean.shape[-1], mean)
    mean_variance = xp.mean(variances, axis=-1, keepdims=True)
    is_weak = variances < _MAX_NOISE_VARIANCE * mean_variance
    is_noise = _classify_axes(deviations, stack.weights, range_mask, is_weak, has_lags)

    is_source = xp.astype(initial.in_range & ~is_noise, xp.int32)
    in_range = xp.flip(xp.cumulative_sum(xp.flip(is_source, axis=-1), axis=-1), axis=-1) > 0
    is_definite = xp.all(~initial.in_range | (variances > 0), axis=-1)
    # Without lags, whiteness is untested, and a single stationary axis may be a source such as line
    # noise. Several stationary sources could not be separated from each other in any case.
    is_excluded = in_range != initial.in_range
    excluded_count = xp.count_nonzero(is_excluded, axis=-1)
    excluded_axis = xp.sum(xp.where(is_excluded[..., None, :], axes, 0), axis=-1)
    is_confirmed = has_lags | (excluded_count > 1)
    is_confirmed |= _is_reference_axis(excluded_axis, stack.channel_scales)
    is_confirmed |= xp.any(
        is_excluded & (variances < _MAX_FLOAT32_VARIANCE * mean_variance), axis=-1
    )
    return select_lazily(
        is_definite & is_confirmed & (excluded_count > 0),
        lambda: _build_range(stack, xp.abs(variances), axes, in_range),
        lambda: initial,
        is_expensive=True,
    )


def _exclude_reference_axis(
    stack: EquilibratedStack, initial: JointRange, is_last: Array, axis: Array
) -> JointRange:
    """Exclude the last axis of lagged covariances, if it is a sum of channels and holds noise.

    Without a zero-lag matrix the noise variance is unknown. For T time points, the axis's lagged
    variance over its squared covariance with a source is of order sqrt(T) for noise, and of order T
    for a source. T is unknown too, so that alone would be too little evidence.
    """
    xp = get_namespace(stack.matrices)
    in_range = initial.in_range & ~is_last
    products = (stack.matrices @ axis[..., None, :, None])[..., 0]
    covariances = products @ conj(xp.where(in_range[..., None, :], initial.basis, 0))
    source_count = xp.sum(xp.astype(in_range, stack.weights.dtype), axis=-1)
    covariance_square = _compute_weighted_mean(
        compute_row_dots(covariances, covariances), stack.weights
    )
    variance = xp.sqrt(
        _compute_weighted_mean(compute_row_dots(products, axis[..., None, :]) ** 2, stack.weights)
    )
    is_noise = source_count * variance < _MAX_LAGGED_RATIO * covariance_square
    is_noise &= variance < _MAX_NOISE_VARIANCE * _MAX_AUTOCORRELATION**2

    def exclude_axis() -> JointRange:
        variances = 1 / compute_row_dots(initial.basis.mT, initial.basis.mT)
        axes = initial.basis * xp.sqrt(variances)[..., None, :]
        return _build_range(stack, variances, axes, in_range)

    is_reference = _is_reference_axis(axis, stack.channel_scales)
    return select_lazily(is_noise & is_reference, exclude_axis, lambda: initial, is_expensive=True)


def exclude_noise(stack: EquilibratedStack, initial: JointRange) -> JointRange:
    """Return the `initial` range without its weakest axes, if those hold only rounding noise."""
    xp = get_namespace(stack.matrices)
    range_mask = xp.astype(initial.in_range, xp.int32)
    rank = xp.sum(range_mask, axis=-1, keepdims=True)
    is_last = initial.in_range & (xp.cumulative_sum(range_mask, axis=-1) == rank)
    last_column = xp.sum(xp.where(is_last[..., None, :], initial.basis, 0), axis=-1)
    singular_value = reciprocal_or_zero(compute_row_dots(last_column, last_column))
    axis = last_column * xp.sqrt(singular_value)[..., None]

    def screen_weakest_axis() -> JointRange:
        products = (stack.matrices @ axis[..., None, :, None])[..., 0]
        variances = xp.where(stack.weights > 0, compute_row_dots(products, axis[..., None, :]), 0.0)
        # A source that has zero variance in some zero-lag matrices has no negative variance there.
        tolerance = xp.clip(1e-3 * xp.max(xp.abs(variances), axis=-1), 0.0, stack.tolerance)
        has_lags = xp.min(variances, axis=-1) < -tolerance
        variances = variances * stack.matrix_scales
        is_large = variances > xp.max(variances, axis=-1, keepdims=True) / 3
        is_zero_lag = xp.astype(is_large | ~has_lags[..., None], variances.dtype)
        noise_variance = _compute_weighted_mean(variances, stack.weights * is_zero_lag)[..., None]
        error = _compute_weighted_mean(
            (variances * reciprocal_or_zero(noise_variance) - is_zero_lag) ** 2, stack.weights
        )
        reduced_range = select_lazily(
            (error < _MAX_SCREENING_ERROR**2)
            & (has_lags | ~xp.any(initial.is_indefinite, axis=-1)),
            lambda: _exclude_white_axes(stack, initial, is_zero_lag, has_lags),
            lambda: initial,
            is_expensive=True,
        )
        return select_lazily(
            has_lags & xp.all(reduced_range.in_range == initial.in_range, axis=-1),
            lambda: _exclude_reference_axis(stack, initial, is_last, axis),
            lambda: reduced_range,
            is_expensive=True,
        )

    is_weak = (rank[..., 0] > 1) & (singular_value < 10 * _MAX_NOISE_VARIANCE)
    return select_lazily(is_weak, screen_weakest_axis, lambda: initial, is_expensive=True)
