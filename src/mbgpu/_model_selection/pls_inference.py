"""Permutation tests and bootstrap intervals for two-block PLS."""

import math
from itertools import chain

import numpy as np

from mbgpu._backends import check_memory_requirement, get_namespace
from mbgpu._backends.arrays import RANK_EPS, compute_frobenius_norm, get_eps, take, to_device
from mbgpu._blocks import DenseBlock
from mbgpu._linalg.centering import CenteredBlock
from mbgpu._linalg.pls_reduction import ReducedPLSBlock
from mbgpu._model_selection.pls_cross_validation import PLSProblem
from mbgpu._model_selection.pls_refitting import compute_bootstrap_weights
from mbgpu._preprocessing.depth import build_depth_basis, estimate_log_limits, stratify_by_depth
from mbgpu._stats.pls_permutations import compute_permuted_covariances
from mbgpu._types import Array, Callback
from mbgpu.methods.pls import reduce_pair


def _is_constant_within_groups(centered: CenteredBlock, groups: Array) -> bool:
    block = centered.block
    first_rows = block.take(np.unique(groups, return_index=True)[1][groups])
    return all(
        float(compute_frobenius_norm(block.to_dense(rows) - first_rows.to_dense(rows)))
        <= RANK_EPS * centered.noise_norm
        for rows in block.get_row_chunks()
    )


def _compute_group_means(values: Array, groups: Array) -> Array:
    """Return one row for each group code."""
    xp = get_namespace(values)
    group_sizes = np.bincount(groups)
    ordered = take(values, np.argsort(groups, kind="stable"), axis=0)
    sums = xp.cumulative_sum(ordered, axis=0, include_initial=True)
    sums = take(sums, np.cumsum([0, *group_sizes]), axis=0)
    return (sums[1:, :] - sums[:-1, :]) / to_device(group_sizes[:, None], sums)


def _densify_samples(reduced: ReducedPLSBlock) -> Array:
    samples = reduced.samples
    check_memory_requirement(4 * math.prod(samples.shape), samples.prototype, "drop rare parts")
    return samples.to_dense()


def _average_groups(reduced: ReducedPLSBlock, groups: Array) -> ReducedPLSBlock:
    means = _compute_group_means(_densify_samples(reduced), groups)
    return reduced._replace(samples=DenseBlock(means - get_namespace(means).mean(means, axis=0)))


def _remove_depth_effects(
    reduced: ReducedPLSBlock, log_limits: list[Array], strata: Array
) -> ReducedPLSBlock:
    """Return the variation within strata, without its trends in the blocks' depths.

    The stratum means are removed because shallow samples vary more, which correlates a mean with
    the deviations from it.
    """
    values, basis = (
        matrix - take(_compute_group_means(matrix, strata), strata, axis=0)
        for matrix in (
            _densify_samples(reduced),
            np.hstack(list(map(build_depth_basis, log_limits))),
        )
    )
    basis, singular_values, _ = np.linalg.svd(basis, full_matrices=False)
    basis = to_device(basis * (singular_values > 1e-8), values)
    return reduced._replace(samples=DenseBlock(values - basis @ (basis.mT @ values)))


def run_permutation_test(
    problem: PLSProblem, n_permutations: int, seed: int, callback: Callback | None
) -> tuple[float, float, Array]:
    """Return the first covariance, its p-value, and its values under permutation."""
    dataset = problem.dataset
    strata = dataset.groups
    x, y = reduce_pair(problem.build_pair(is_two_sided=False), 1, resampling=True)
    log_limits = estimate_log_limits(dataset.observed_blocks, dataset.configs)
    if strata is not None and any(
        _is_constant_within_groups(fit.centered, strata) for fit in problem.fits
    ):
        if not strata.any():
            raise ValueError("x or y is constant, so there is nothing to test.")
        x = _average_groups(x, strata)
        y = _average_groups(y, strata)
        log_limits = [np.bincount(strata, limits) / np.bincount(strata) for limits in log_limits]
        strata = None
    n_samples = x.samples.shape[0]
    if log_limits:
        strata = stratify_by_depth(log_limits[0], strata)
        y = _remove_depth_effects(y, log_limits, strata)  # Depths still differ within a stratum.
    strata = np.zeros(n_samples) if strata is None else strata
    rng = np.random.default_rng(seed)
    ranks = np.argsort(np.argsort(strata, kind="stable"))
    orders = (
        np.argsort(strata + rng.uniform(size=n_samples))[ranks] for _ in range(n_permutations)
    )
    covariances = compute_permuted_covariances(
        x, y, chain([np.arange(n_samples)], orders), 1 + n_permutations, callback
    )
    # Permutations that only exchange equal samples tie with the observed value, up to rounding.
    is_extreme = covariances >= covariances[0] * (1 - get_eps(x.samples.prototype) ** 0.75)
    covariances = covariances * problem.fits[0].scale_factor * problem.fits[1].scale_factor
    return float(covariances[0]), float(is_extreme.mean()), covariances[1:]


def _compute_interval(estimate: Array, resampled: Array, level: float) -> dict[str, Array]:
    """Return percentile limits, extended to correct for the shrinkage of resampled weights.

    Noise takes up part of a unit vector's length, once in the estimate and again in a resample.
    Both parts are equal, so the cosine with the truth follows from that with the resamples.
    """
    lower, upper = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2], axis=1)
    shrinkage = np.sqrt(max(2 * np.mean(estimate @ resampled) ** 2 - 1, 0.04))
    return {
        "estimate": estimate,
        "lower": np.clip(lower / shrinkage, -1, lower),
        "upper": np.clip(upper / shrinkage, upper, 1),
    }


def bootstrap_weight_intervals(
    problem: PLSProblem,
    n_components: int,
    n_resamples: int,
    level: float,
    seed: int,
    callback: Callback | None,
) -> list[list[dict[str, Array]]]:
    """Return the "estimate", "lower" and "upper" weights, for x and y and each component."""
    dataset = problem.dataset
    units = np.arange(dataset.n_samples) if dataset.groups is None else dataset.groups
    n_units = units.max() + 1
    counts = np.random.default_rng(seed).multinomial(
        n_units, np.full(n_units, 1 / n_units), n_resamples
    )
    pair = problem.build_pair(problem.is_two_sided(n_components))
    return [
        [_compute_interval(weights[:, 0], weights[:, 1:], level) for weights in components]
        for components in compute_bootstrap_weights(pair, n_components, counts[:, units], callback)
    ]
