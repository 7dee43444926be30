"""Detection of sequencing depth effects, which link unrelated compositions.

A shallow sample has more zeros, which shifts all its log-ratios. If two blocks' depths are
correlated, so are the blocks. Depth is estimated from proportions, so counts and proportions
agree. Dilution has the same effect on concentrations that have a detection limit.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mbgpu._blocks import Block
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.preprocessor import PreprocessingConfig
from mbgpu._preprocessing.zeros import compute_sample_minima, compute_zero_statistics
from mbgpu._types import Array

_MIN_PARTS = 40  # With fewer, the smallest proportion is a poor estimate of a detection limit.
# Minimum values lie at a limit if they vary less than this fraction of the minimum proportions.
_MAX_STD_RATIO = 0.6


def _compute_spearman(first: Array, second: Array) -> float:
    return float(pd.DataFrame({0: first, 1: second}).corr("spearman").iloc[0, 1])


def _are_rare_parts_small(block: Block) -> bool:
    """Return whether the parts that are often zero are also small where they are positive."""
    statistics = compute_zero_statistics(block)
    counts = statistics.positive_counts[statistics.positive_counts > 0]
    sums = statistics.proportion_sums[statistics.positive_counts > 0]
    return len(sums) >= _MIN_PARTS and _compute_spearman(sums / counts, counts) > 0.5


def _is_diluted(log_limits: Array, min_values: Array, zero_counts: Array) -> bool:
    """Return whether the minimum proportion rises with the zeros, and the minimum value is flat."""
    is_flat = np.log(min_values).std() < _MAX_STD_RATIO * log_limits.std()
    return is_flat and _compute_spearman(log_limits, zero_counts) > 0.4


def _measure_depth_effect(block: Block) -> tuple[float, Array]:
    """Return the rank correlation of zero counts with detection limits, and the log limits.

    The correlation is reported as zero unless depth can be its cause.
    """
    min_proportions, min_values, tie_counts, zero_counts, is_integer = compute_sample_minima(block)
    log_limits = np.log(min_proportions).round(3)  # Equal depths tie, in any units.
    # Zeros to which a constant was added appear as ties.
    undetected_counts = zero_counts if zero_counts.any() else tie_counts
    has_undetected = undetected_counts > 0
    if np.mean(has_undetected) < 0.25:
        return 0.0, log_limits
    correlation = _compute_spearman(log_limits, undetected_counts)
    # Samples that truly lack many parts have a higher minimum proportion too, but it is not a
    # small count. Nor is a count divided by gene or genome length, which rare parts reveal.
    is_count_data = np.average(is_integer | (tie_counts > 0), weights=undetected_counts) >= 0.5
    affected = (values[has_undetected] for values in (log_limits, min_values, undetected_counts))
    has_limit = is_count_data or (
        correlation > 0.4 and (_is_diluted(*affected) or _are_rare_parts_small(block))
    )
    return correlation * has_limit, log_limits


def estimate_log_limits(
    blocks: Sequence[LabeledBlock], configs: Sequence[PreprocessingConfig]
) -> list[Array]:
    """Return each sample's log detection limit, for each composition whose zeros depend on it.

    The block with the strongest dependence comes first. The selection ignores how rows are paired,
    so a permutation test stays valid.
    """
    # The correlation must be significant, and large enough to matter.
    min_correlation = max(2 / math.sqrt(max(blocks[0].block.shape[0] - 1, 1)), 0.2)
    effects = [
        _measure_depth_effect(labeled.block)
        for labeled, config in zip(blocks, configs, strict=True)
        if config.logratio
    ]
    effects = [effect for effect in effects if effect[0] > min_correlation]
    return [log_limits for _, log_limits in sorted(effects, key=lambda effect: -effect[0])]


def stratify_by_depth(log_limits: Array, groups: Array = None) -> Array:
    """Return codes of strata of 4 samples of similar depth, or of 2 within `groups`.

    Strata within groups are smaller because each group spans all depths.
    """
    stratum_size = 4 if groups is None else 2
    groups = np.zeros(len(log_limits), int) if groups is None else groups
    # Ties are broken at random, since adjacent rows of a table tend to be similar.
    order = np.lexsort([np.random.default_rng(0).permutation(len(log_limits)), log_limits, groups])
    group_sizes = np.bincount(groups)
    ranks = np.argsort(order) - (group_sizes.cumsum() - group_sizes)[groups]
    n_strata = np.maximum(group_sizes // stratum_size, 1)
    return (n_strata.cumsum() - n_strata)[groups] + ranks * n_strata[groups] // group_sizes[groups]


def build_depth_basis(log_limits: Array) -> Array:
    """Return centered, orthonormal columns that span the quadratic polynomials in depth."""
    powers = np.vander(log_limits - log_limits.mean(), 3, increasing=True)
    return np.linalg.qr(powers)[0][:, 1 : len(np.unique(log_limits))]
