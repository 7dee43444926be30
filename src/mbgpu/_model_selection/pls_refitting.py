"""Refitting PLS on resampled rows, in batches and from one reduction of the blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_memory_budget, get_namespace
from mbgpu._backends.arrays import compute_row_dots, reciprocal_or_zero, take, to_device, to_host
from mbgpu._blocks import Block
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._linalg.pls_reduction import ReducedPLSBlock, compute_cross_product
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._model_selection.resampling import match_components
from mbgpu._solvers.pls import Solution
from mbgpu._types import Array, Callback, Progress
from mbgpu.methods.pls import (
    NO_COVARIANCE_MESSAGE,
    CenteredPair,
    decompose_pair,
    reduce_pair,
    solve_reduced_pair,
)

_MAX_BATCH_SIZE = 256

type Folds = Sequence[tuple[Array, Array]]  # (training indices, test indices)


class Prediction(NamedTuple):
    """Test samples, on the host. `scores @ coefficients` predicts `y_true`."""

    y_true: Array  # (samples, coordinates): y minus its training means
    scores: Array  # (samples, components)
    coefficients: Array  # (components, coordinates)

    def compute_squared_errors(self, max_components: int) -> Array:
        """Return each sample's squared error with 0 to `max_components` components, as columns."""
        gram = self.coefficients @ self.coefficients.T
        overlaps = self.scores @ (2 * np.triu(gram, 1) + np.diag(np.diag(gram)))
        decreases = self.scores * (2 * self.y_true @ self.coefficients.T - overlaps)
        totals = np.einsum("ij,ij->i", self.y_true, self.y_true)
        return np.maximum(_subtract_cumulatively(totals, decreases.T, max_components).T, 0)

    def project_errors(self, trends: Array, max_components: int) -> Array:
        """Return `trends.T @ errors` as a (max_components + 1, trends, coordinates) array."""
        decreases = (self.scores.T @ trends)[:, :, None] * self.coefficients[:, None, :]
        return _subtract_cumulatively(trends.T @ self.y_true, decreases, max_components)


def _subtract_cumulatively(total: Array, decreases: Array, max_components: int) -> Array:
    """Return `total` minus its first 0 to `max_components` `decreases`, stacked.

    A fold of lower rank has fewer `decreases`, and repeats its last value.
    """
    remainders = np.concatenate([total[None], total - np.cumsum(decreases, axis=0)])
    return remainders[np.minimum(np.arange(max_components + 1), len(decreases))]


def _iter_batches(
    n_fits: int,
    x: ReducedPLSBlock,
    y: ReducedPLSBlock,
    stage: str = "",
    callback: Callback | None = None,
) -> Iterator[slice]:
    """Yield slices of `range(n_fits)` that fit the memory budget, and report each to `callback`."""
    n_samples, n_x_columns = x.samples.shape
    # 8 bytes per value, and several arrays of each size exist at the same time.
    max_values = get_memory_budget(x.samples.prototype) // 64
    values_per_fit = n_x_columns * y.samples.shape[1] + 10 * n_samples
    batch_size = max(1, min(max_values // values_per_fit, _MAX_BATCH_SIZE))
    for start in range(0, n_fits, batch_size):
        stop = min(start + batch_size, n_fits)
        yield slice(start, stop)
        if callback:
            callback(Progress(stage, stop, n_fits, 0.0))


def _compute_weighted_cross_product(x: Block, y: Block, rows: Array, weights: Array) -> Array:
    """Return X[rows]^T diag(weights) Y[rows]."""
    x_rows = x.take(rows)
    y_rows = y.take(rows)
    if not np.all(weights == 1):
        row_transform = AxisTransform(None, to_device(weights, x.prototype))
        y_rows = AffineBlock(y_rows, row_transform, AxisTransform(), implicit=True)
    return x_rows.compute_cross_product(y_rows)


def _refit_batch(
    x: ReducedPLSBlock,
    y: ReducedPLSBlock,
    cross_product: Array,
    sample_counts: Array,
    n_components: int,
    constrain_y: bool,
) -> Solution:
    """Fit each resample b, which has sample i `sample_counts[b, i]` times, centered on its mean.

    `cross_product` is that of all samples. It is updated if a resample changes few counts.
    """
    xp = get_namespace(cross_product)
    device_counts = to_device(sample_counts, cross_product)
    crosses = []
    for counts in sample_counts:
        changed = np.flatnonzero(counts != 1)
        present = np.flatnonzero(counts)
        if 0 < 2 * changed.size < present.size:
            removed_counts = 1 - counts[changed]
            removed = _compute_weighted_cross_product(x.samples, y.samples, changed, removed_counts)
            crosses.append(cross_product - removed)
        else:
            crosses.append(
                _compute_weighted_cross_product(x.samples, y.samples, present, counts[present])
            )
    x_sums = x.samples.rmatmat(device_counts.mT).mT
    y_means = y.samples.rmatmat(device_counts.mT).mT / xp.sum(device_counts, axis=1, keepdims=True)
    centered_crosses = xp.stack(crosses)
    centered_crosses -= x_sums[:, :, None] * y_means[:, None, :]
    return solve_reduced_pair(
        x, y, centered_crosses, n_components, constrain_y, sample_counts=device_counts
    )


def predict_folds(pair: CenteredPair, n_components: int, folds: Folds) -> Iterator[Prediction]:
    """Yield each fold's prediction of its test samples, in the reduced coordinates of y."""
    x, y = reduce_pair(pair, n_components, resampling=True)
    xp = get_namespace(x.samples.prototype)
    n_samples = x.samples.shape[0]
    cross_product = compute_cross_product(x, y)
    for batch in _iter_batches(len(folds), x, y):
        counts = np.stack([np.bincount(train, minlength=n_samples) for train, _ in folds[batch]])
        solution = _refit_batch(x, y, cross_product, counts, n_components, pair.constrain_y)
        scores = solution.x_products.mT  # (batch, components, samples)
        device_counts = to_device(counts, cross_product)
        y_sums = y.samples.rmatmat(device_counts.mT).mT
        y_means = y_sums / xp.sum(device_counts, axis=1, keepdims=True)
        weighted_scores = scores * device_counts[:, None, :]
        products = y.samples.rmatmat(xp.reshape(weighted_scores, (-1, n_samples)).mT).mT
        products = xp.reshape(products, (*scores.shape[:2], -1))
        sums_of_squares = compute_row_dots(weighted_scores, scores)
        coefficients = products * reciprocal_or_zero(sums_of_squares)[..., None]
        for index, (_, test) in enumerate(folds[batch]):
            yield Prediction(
                to_host(y.samples.take(test).to_dense() - y_means[index, :]),
                to_host(take(scores[index, ...], test).mT),
                to_host(coefficients[index, ...]),
            )


def fit_and_predict(
    pair: CenteredPair, n_components: int, x_test: Block, y_test: Block
) -> Prediction:
    """Fit `pair` without batching, and predict `y_test` from `x_test`."""
    result = decompose_pair(pair, n_components)
    return Prediction(
        to_host(y_test.to_dense()),
        to_host(x_test.matmat(result.x_weights)),
        to_host(result.y_loadings.mT),
    )


def compute_bootstrap_weights(
    pair: CenteredPair, n_components: int, sample_counts: Array, callback: Callback | None
) -> list[Iterator[Array]]:
    """Return, for x and y, an iterator over the components' weights as host arrays.

    Resample b has sample i `sample_counts[b, i]` times. Each array has shape (features, 1 + the
    number of resamples that have the component), and its first column is the fit of all samples.
    The resamples' components are reordered and their signs flipped to best match that fit.
    """
    x, y = reduce_pair(pair, n_components, resampling=True)
    cross_product = compute_cross_product(x, y)
    reference = solve_reduced_pair(x, y, cross_product, n_components, pair.constrain_y)
    signs = to_host(compute_column_signs(x.expand(reference.x_weights)))
    rank = int(to_host(reference.x_weights).any(axis=0).sum())
    if not rank:
        raise ValueError(NO_COVARIANCE_MESSAGE)
    x_reference = (to_host(reference.x_weights) * signs)[:, :rank]
    y_reference = (to_host(reference.y_weights) * signs)[:, :rank]
    n_resamples = len(sample_counts)
    x_aligned = np.full((1 + n_resamples, *x_reference.shape), np.nan)
    y_aligned = np.full((1 + n_resamples, *y_reference.shape), np.nan)
    x_aligned[0] = x_reference
    y_aligned[0] = y_reference
    for batch in _iter_batches(n_resamples, x, y, "bootstrap", callback):
        solution = _refit_batch(x, y, cross_product, sample_counts[batch], rank, pair.constrain_y)
        resamples = zip(to_host(solution.x_weights), to_host(solution.y_weights), strict=True)
        for index, (x_weights, y_weights) in enumerate(resamples, 1 + batch.start):
            exists = x_weights.any(axis=0)
            x_weights = x_weights[:, exists]
            y_weights = y_weights[:, exists]
            similarity = x_reference.T @ x_weights + y_reference.T @ y_weights
            targets, sources, signs = match_components(similarity)
            x_aligned[index][:, targets] = x_weights[:, sources] * signs
            y_aligned[index][:, targets] = y_weights[:, sources] * signs

    def expand_components(block: ReducedPLSBlock, aligned: Array) -> Iterator[Array]:
        for weights in aligned.T:
            existing_weights = weights[:, ~np.isnan(weights[0])]
            yield to_host(block.expand(to_device(existing_weights, cross_product)))

    return [expand_components(x, x_aligned), expand_components(y, y_aligned)]
