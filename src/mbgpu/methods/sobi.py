"""Second-order blind identification: whiten a time series, then diagonalize its lagged covariances.

Belouchrani, Abed-Meraim, Cardoso and Moulines (1997), A blind source separation technique using
second-order statistics, IEEE Transactions on Signal Processing 45(2), 434-444.
"""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import svd
from mbgpu._backends.arrays import RANK_EPS, get_real_diagonal, to_device, to_host
from mbgpu._blocks import Block
from mbgpu._linalg.lagged_covariances import compute_lagged_covariances
from mbgpu._linalg.orthogonalization import orthogonalize
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._stats.resolution import estimate_rounding_errors
from mbgpu._types import Array, Convergence, warn_if_rank_deficient
from mbgpu._validation.arguments import check_count
from mbgpu.methods.jadoc import jadoc

# Short lags separate high-frequency sources and long lags low-frequency ones, at any sampling rate.
_DEFAULT_LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_MIN_SAMPLES_PER_LAG = 20  # Bounds the default lags above 3 to n_samples / 20.
_RESOLUTION_ROW_COUNT = 4096
_MAX_NOISE_VARIANCE = 0.05  # Of a standardized channel's. A binary channel is not rounding noise.
_MAX_NOISE_RATIO = 10.0  # Of an axis's variance to that of its estimated rounding error.
_MAX_AUTOCORRELATION = 0.1  # Beyond four standard errors.


class Sources(NamedTuple):
    """Host arrays, with the sources in order of decreasing explained variance."""

    unmixing: Array  # (channels, sources)
    mixing: Array  # (channels, sources)
    autocorrelations: Array  # (lags, sources)
    explained: Array  # (sources,): the proportions of the series' sum of squares.
    convergence: Convergence


def validate_lags(lags: Any, n_samples: int) -> list[int]:
    """Return the sorted lags for a series of `n_samples` time points.

    `lags` is None for the defaults, an integer for all lags up to it, or an iterable of lags.
    """
    if n_samples < 2:
        raise ValueError(
            "X has 1 sample, but a time series requires at least 2. Its rows are the time points."
        )
    if lags is None:
        max_lag = max(n_samples // _MIN_SAMPLES_PER_LAG, min(n_samples - 1, 3))
        return [lag for lag in _DEFAULT_LAGS if lag <= max_lag]
    if isinstance(lags, numbers.Number | str) or not isinstance(lags, Iterable):
        max_lag = check_count("lags", lags)
        lags = range(1, max_lag + 1) if max_lag < n_samples else [max_lag]
    lags = sorted({check_count("Each entry of lags", lag) for lag in lags})
    if not lags:
        raise ValueError("lags must contain at least one lag, got an empty sequence.")
    if lags[-1] >= n_samples:
        raise ValueError(
            f"lags must be below X's {n_samples:,} time points, got {lags[-1]:,}. "
            "The rows of X are the time points."
        )
    return lags


def _estimate_lag_weights(lagged: Array, lags: list[int], **options: Any) -> Array:
    """Return each lag's inverse residual variance in a pilot solution weighted by 1 / lag.

    Low-frequency sources and rare events, such as blinks, have spurious correlations at long lags.
    """
    basis = jadoc(lagged, weights=1 / np.array(lags), criterion="offdiag", **options).basis
    upper_triangles = np.triu(to_host(basis.mT @ lagged @ basis), 1).astype(float)
    residual_squares = np.sum(upper_triangles**2, axis=(1, 2))
    size = upper_triangles.shape[-1]
    # Add one entry with the mean residual: with few sources, a lag has too few entries to estimate
    # its variance.
    return 1 / (residual_squares * size * (size - 1) / 2 + np.mean(residual_squares) + 1e-30)


def _count_signal_axes(series: Block, axes: Array, stds: Array, lagged: Array) -> int:
    """Return the number of principal `axes` that precede those with only rounding noise.

    Such an axis is white by its `lagged` autocorrelations, and its standard deviation is near the
    resolution of the stored values.
    """
    n_samples = series.shape[0]
    autocorrelations = np.abs(to_host(get_real_diagonal(lagged))).max(axis=0)
    is_noise = autocorrelations < _MAX_AUTOCORRELATION + 4 / math.sqrt(n_samples)
    is_noise &= stds**2 < _MAX_NOISE_VARIANCE
    if not is_noise[-1]:
        return len(is_noise)
    values = to_host(series.to_dense(slice(0, min(n_samples, _RESOLUTION_ROW_COUNT))))
    errors = axes * estimate_rounding_errors(values)[:, None]
    # The errors are independent, or equal in all channels if a rounded reference was subtracted.
    variances = np.maximum(np.sum(errors**2, axis=0), np.sum(errors, axis=0) ** 2)
    is_noise &= stds**2 < _MAX_NOISE_RATIO * variances
    return int(np.flatnonzero(~is_noise).max(initial=0)) + 1


def separate_sources(
    series: Block,
    rounding_error: float,
    n_components: int | None,
    lags: list[int],
    weight_lags: bool,
    **options: Any,
) -> Sources:
    """Return the sources of the centered `series`, whose errors have the norm `rounding_error`.

    `n_components` limits the sources to that many principal components. With `weight_lags`, each
    lag is weighted by its estimated precision. `options` are passed to `jadoc`.
    """
    n_samples = series.shape[0]
    factor = orthogonalize(series, rank_tolerance=RANK_EPS * rounding_error).factor
    if factor.shape[0] == 0:
        raise ValueError("Every channel of X is constant, so there are no sources to separate.")
    _, singular_values, right = svd(to_host(factor))
    stds = singular_values[:n_components] / math.sqrt(n_samples)
    axes = right[:n_components].T
    axes = axes * compute_column_signs(axes)
    lagged = compute_lagged_covariances(series, to_device(axes / stds, series.prototype), lags)
    rank = _count_signal_axes(series, axes, stds, lagged)
    warn_if_rank_deficient(rank, n_components)
    axes = axes[:, :rank]
    stds = stds[:rank]
    lagged = lagged[:, :rank, :rank]
    weights = _estimate_lag_weights(lagged, lags, **options) if weight_lags else None
    result = jadoc(lagged, weights=weights, criterion="offdiag", **options)

    rotation = to_host(result.basis)
    mixing = (axes * stds) @ rotation
    unmixing = (axes / stds) @ rotation
    explained = np.sum(mixing**2, axis=0) * n_samples / series.norm**2
    order = np.argsort(-explained, kind="stable")
    signs = compute_column_signs(mixing)
    return Sources(
        unmixing=(unmixing * signs)[:, order],
        mixing=(mixing * signs)[:, order],
        autocorrelations=to_host(result.diagonals)[:, order],
        explained=explained[order],
        convergence=result.convergence,
    )
