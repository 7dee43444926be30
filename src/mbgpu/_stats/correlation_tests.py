"""Permutation tests of the canonical correlations between the leading directions of blocks.

Each pair of blocks is tested on the samples that both have, after regressing out the nuisance
variables that unrelated blocks can share: the mean, the sequencing depth and outlying samples. The
test statistic is the largest canonical correlation. Its Fisher z-transform is standardized within
each pair and maximized over the pairs, which controls the family-wise error rate.

All arrays are on the host.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mbgpu._stats.rank_estimation import SignalEstimate
from mbgpu._types import Array

_N_PERMUTATIONS = 199
_MAX_PERMUTED_ROWS = 1000
_MIN_DEGREES_OF_FREEDOM = 4
_ROUNDING_TOLERANCE = 1e-5  # For correlations, and eigenvalues of Gram matrices of unit columns
_STRATUM_WIDTH = 0.5  # The range of log noise variances within one stratum


class CorrelationTests(NamedTuple):
    """The correlations between all blocks' candidate directions, and their null distribution."""

    cross_correlations: Array  # (blocks, blocks, directions, directions); zero if not tested
    is_tested: Array  # (blocks, blocks): whether the pair has enough samples and directions
    null_means: Array  # (blocks, blocks): of the Fisher z-transform
    null_stds: Array  # (blocks, blocks): of the Fisher z-transform
    null_maxima: Array  # (permutations,), ascending: the largest z-score among the pairs

    def compute_p_values(self, correlations: Array) -> Array:
        """Return (blocks, blocks) p-values, adjusted for the search over pairs and directions."""
        z_scores = (_apply_fisher_transform(correlations) - self.null_means) / self.null_stds
        n_exceedances = _N_PERMUTATIONS - np.searchsorted(self.null_maxima, z_scores - 1e-3)
        return np.where(self.is_tested, (1 + n_exceedances) / (1 + _N_PERMUTATIONS), 1)

    def correlate_directions(self, coefficients: Array) -> Array:
        """Return the (blocks, blocks) correlations between one direction of each block.

        `coefficients` holds those directions as (blocks, directions) combinations of candidates.
        """
        return np.einsum("ai,abij,bj->ab", coefficients, self.cross_correlations, coefficients)


def _apply_fisher_transform(correlations: Array) -> Array:
    return np.arctanh(np.clip(correlations, 0, 1 - _ROUNDING_TOLERANCE))


def compute_inverse_sqrt(grams: Array) -> Array:
    """Return the pseudoinverse square roots of Gram matrices of columns with norms up to 1.

    Multiplying the columns by one orthonormalizes them with the smallest change.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(grams)
    scales = np.where(eigenvalues > _ROUNDING_TOLERANCE, eigenvalues, np.inf) ** -0.5
    return (eigenvectors * scales[..., None, :]) @ eigenvectors.mT


def find_outliers(signal: SignalEstimate, n_present: int) -> Array:
    """Return the indices of samples whose leverage is far above that of Gaussian scores.

    Some permutations pair the outliers of two blocks, which would mask every true link.
    """
    from scipy.special import betaincinv

    degrees_of_freedom = n_present - signal.n_candidates
    if not signal.n_candidates or degrees_of_freedom < 2:
        return np.zeros(0, int)
    quantile = betaincinv(signal.n_candidates / 2, degrees_of_freedom / 2, 1 - 0.01 / n_present)
    candidates = signal.directions[:, : signal.n_candidates]
    return np.flatnonzero(np.vecdot(candidates, candidates) > max(quantile, 0.6))


def build_nuisance_matrix(n_samples: int, outliers: Sequence[Array], depth: Array | None) -> Array:
    """Return unit columns: one per outlier of any block, then a constant or a cubic in `depth`."""
    indicators = np.arange(n_samples)[:, None] == np.unique(np.concatenate(outliers))
    polynomial = np.ones((n_samples, 1)) if depth is None else np.vander(depth - depth.mean(), 4)
    norms = np.linalg.norm(polynomial, axis=0)
    return np.hstack([indicators, polynomial / np.where(norms, norms, 1)])


def _aggregate_rows(matrix: Array) -> Array:
    """Sum the rows of `matrix` in equal groups, to leave at most `_MAX_PERMUTED_ROWS`.

    Fewer rows make the test conservative. Unlike a subsample, the sums retain rare samples.
    """
    group_size = -(-len(matrix) // _MAX_PERMUTED_ROWS)
    n_rows = len(matrix) - len(matrix) % group_size
    return matrix[:n_rows].reshape(group_size, -1, matrix.shape[1]).sum(axis=0)


def _residualize(nuisance: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return orthonormal columns for `nuisance`, and for the residuals of `x` and `y` on it."""

    def orthonormalize(matrix: Array) -> Array:
        return matrix @ compute_inverse_sqrt(matrix.T @ matrix)

    nuisance = orthonormalize(nuisance)
    x = orthonormalize(x - nuisance @ (nuisance.T @ x))
    y = orthonormalize(y - nuisance @ (nuisance.T @ y))
    return nuisance, x, y


def _stratify_by_noise(noise_variances: Array) -> Array:
    """Return a stratum for each row of the (rows, 2) `noise_variances` of two blocks.

    The log variances are shrunk to the part on which the blocks agree significantly.
    """
    log_variances = np.log(noise_variances) - np.log(noise_variances).mean(axis=0)
    levels = log_variances.mean(axis=1)
    gram = log_variances.T @ log_variances
    standard_error = np.sqrt(gram[0, 0] * gram[1, 1] / len(log_variances))
    levels *= max(gram[0, 1] - 2 * standard_error, 0) / (levels @ levels or 1)
    return np.unique(np.round(levels / _STRATUM_WIDTH), return_inverse=True)[1]


@lru_cache(maxsize=8)
def _generate_permutations(n_rows: int) -> Array:
    indices = np.tile(np.arange(n_rows, dtype=np.int16), (_N_PERMUTATIONS, 1))
    return np.random.default_rng(0).permuted(indices, axis=1)


def _permute_rows(matrix: Array, strata: Array) -> Array:
    """Return (permutations, rows, columns), rescaled so that each stratum keeps its variance."""
    membership = np.arange(strata.max() + 1) == strata[:, None]
    stds = np.sqrt(membership.T @ matrix**2 / membership.sum(axis=0)[:, None])[strata]
    permuted = (matrix / np.where(stds > 0, stds, 1))[_generate_permutations(len(matrix))]
    permuted *= stds
    return permuted


def _compute_largest_canonical_correlations(
    x_products: Array, nuisance_products: Array, y_grams: Array
) -> Array:
    """Return the test statistic for each permuted Y, from X^T Y, Z^T Y and Y^T Y.

    X and the nuisance matrix Z together have orthonormal columns.
    """
    whitened = x_products @ compute_inverse_sqrt(y_grams - nuisance_products.mT @ nuisance_products)
    return np.sqrt(np.maximum(np.linalg.eigvalsh(whitened @ whitened.mT)[:, -1], 0))


def _sample_null_distribution(nuisance: Array, x: Array, y: Array, strata: Array) -> Array:
    """Return the test statistic under each permutation of the residuals `y` (Freedman and Lane).

    Both blocks' directions concentrate on the same noisy rows, so `strata` keep their variances.
    """
    permuted = _permute_rows(y, strata)
    return _compute_largest_canonical_correlations(
        x.T @ permuted, nuisance.T @ permuted, permuted.mT @ permuted
    )


def _sum_by_group(matrix: Array, groups: Array) -> Array:
    return np.column_stack([np.bincount(groups, column) for column in matrix.T])


def _sample_grouped_null_distribution(nuisance: Array, x: Array, y: Array, groups: Array) -> Array:
    """Return the test statistic under each permutation of the group means of `y`.

    Both blocks' directions concentrate on large groups, so the strata are group sizes. The
    within-group products are drawn from the normal limit of their permutation distribution.
    """
    groups = groups % _MAX_PERMUTED_ROWS
    sizes = np.bincount(groups)[:, None]
    design = np.hstack([nuisance, x])
    design_sums = _sum_by_group(design, groups)
    y_means = _sum_by_group(y, groups) / sizes
    design_within_gram = design.T @ design - design_sums.T @ (design_sums / sizes)
    y_within_gram = y.T @ y - y_means.T @ (y_means * sizes)
    design_root = design_within_gram @ compute_inverse_sqrt(design_within_gram)
    y_root = y_within_gram @ compute_inverse_sqrt(y_within_gram)
    shape = (_N_PERMUTATIONS, len(design_root), len(y_root))
    gaussian = np.random.default_rng(0).standard_normal(shape)
    within_products = design_root @ gaussian @ y_root / (len(groups) - len(sizes)) ** 0.5

    strata = np.unique(np.round(np.log2(sizes[:, 0])), return_inverse=True)[1]
    permuted = _permute_rows(y_means, strata)
    products = design_sums.T @ permuted + within_products
    nuisance_products, x_products = np.split(products, [nuisance.shape[1]], axis=1)
    return _compute_largest_canonical_correlations(
        x_products, nuisance_products, permuted.mT @ (permuted * sizes) + y_within_gram
    )


def _select_candidates(signal: SignalEstimate, outliers: Array, max_directions: int) -> Array:
    """Return the first candidate directions, with those due to `outliers` projected out."""
    directions = signal.directions[:, : min(signal.n_candidates, max_directions)]
    if not outliers.size:
        return directions
    return directions - directions @ np.linalg.pinv(directions[outliers]) @ directions[outliers]


def _limit_between_group_directions(directions: Array, groups: Array) -> Array:
    """Keep one direction that varies mostly between groups per three groups, and zero the rest."""
    sizes = np.bincount(groups)[:, None]
    centered = directions - directions.mean(axis=0)
    between_sum_of_squares = np.sum(_sum_by_group(centered, groups) ** 2 / sizes, axis=0)
    is_between = between_sum_of_squares > np.sum(centered**2, axis=0) / 2
    return directions * (~is_between | (np.cumsum(is_between) <= max(len(sizes) // 3, 1)))


def _run_pair_test(
    x: Array, y: Array, nuisance: Array, noise_variances: Array, groups: Array | None
) -> tuple[Array, Array]:
    """Return the partial cross-correlations of `x` and `y`, and their null distribution.

    The null distribution is that of the largest canonical correlation's Fisher z-transform.
    """
    if groups is not None and groups.max() + 1 == len(groups):  # Every group has one sample.
        groups = None
    if groups is not None:
        x = _limit_between_group_directions(x, groups)
        y = _limit_between_group_directions(y, groups)
    nuisance_basis, x_residuals, y_residuals = _residualize(nuisance, x, y)
    aggregated = _residualize(_aggregate_rows(nuisance), _aggregate_rows(x), _aggregate_rows(y))
    strata = _stratify_by_noise(_aggregate_rows(noise_variances))
    null_distribution = _sample_null_distribution(*aggregated, strata)
    if groups is not None:
        # The maximum is taken quantile by quantile, so the test is as strict as the stricter null.
        grouped_null = _sample_grouped_null_distribution(
            nuisance_basis, x_residuals, y_residuals, groups
        )
        order = np.argsort(grouped_null)
        null_distribution[order] = np.maximum(np.sort(null_distribution), grouped_null[order])
    return x_residuals.T @ y_residuals, _apply_fisher_transform(null_distribution)


def run_correlation_tests(
    signals: Sequence[SignalEstimate],
    nuisance: Array,
    outliers: Sequence[Array],
    is_present: Array,
    groups: Array | None,
) -> CorrelationTests:
    """Test every pair of blocks.

    `nuisance` is the `build_nuisance_matrix` of `outliers`, which lists indices by block.
    `is_present` is a (blocks, samples) mask, and `groups` has an integer code for each sample.
    """
    shape = (len(signals), len(signals))
    max_candidates = max(1, *(signal.n_candidates for signal in signals))
    all_outliers = np.unique(np.concatenate(outliers))
    cross_correlations = np.zeros((*shape, max_candidates, max_candidates))
    is_tested = np.zeros(shape, bool)
    null_means = np.zeros(shape)
    null_stds = np.ones(shape)
    null_maxima = np.full(_N_PERMUTATIONS, -np.inf)
    for i, j in combinations(range(len(signals)), 2):
        rows = is_present[i] & is_present[j]
        # The indicator columns of outliers of other blocks only
        unused_columns = np.flatnonzero(~np.isin(all_outliers, [*outliers[i], *outliers[j]]))
        degrees_of_freedom = int(rows.sum()) - nuisance.shape[1] + len(unused_columns)
        has_candidates = signals[i].n_candidates and signals[j].n_candidates
        if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM or not has_candidates:
            continue
        # With more directions, correlations under the null hypothesis would approach 1.
        max_directions = (degrees_of_freedom + 1) // 3
        correlations, null_distribution = _run_pair_test(
            _select_candidates(signals[i], outliers[i], max_directions)[rows],
            _select_candidates(signals[j], outliers[j], max_directions)[rows],
            np.delete(nuisance[rows], unused_columns, axis=1),
            np.column_stack([signals[i].noise_variances[rows], signals[j].noise_variances[rows]]),
            None if groups is None else np.unique(groups[rows], return_inverse=True)[1],
        )
        cross_correlations[i, j, : len(correlations), : correlations.shape[1]] = correlations
        cross_correlations[j, i] = cross_correlations[i, j].T
        symmetric_index = ([i, j], [j, i])
        is_tested[symmetric_index] = True
        null_means[symmetric_index] = null_distribution.mean()
        null_stds[symmetric_index] = max(null_distribution.std(), 1e-3)
        z_scores = (null_distribution - null_means[i, j]) / null_stds[i, j]
        null_maxima = np.maximum(null_maxima, z_scores)
    return CorrelationTests(
        cross_correlations, is_tested, null_means, null_stds, np.sort(null_maxima)
    )
