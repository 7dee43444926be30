"""Tests of association with sample variables: of scores by rank, and of a whole block."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.linalg import orth
from scipy.special import betaincc

from mbgpu._backends.arrays import compute_column_norms, reciprocal_or_zero, to_device, to_host
from mbgpu._blocks import Block
from mbgpu._types import Array
from mbgpu._validation.metadata import is_continuous
from mbgpu._validation.names import encode_labels

_MAX_LEVELS = 200  # A categorical variable with more is an identifier.
_BLOCK_TEST_LEVEL = 0.01  # Of each of the two tests in `is_block_associated`
_MAX_SIMES_RANKS = 100  # A signal in more features is left to the permutation test.


def _is_identifier(values: pd.Series) -> bool:
    """Return whether `values` name the samples, by text or number, rather than describe them."""
    n_distinct = values.nunique()
    if not is_continuous(values):
        return bool(n_distinct > min(len(values) / 2, _MAX_LEVELS))
    has_id_name = re.search(r"(\b|_)(?i:id)$|[a-z]I[dD]$", str(values.name))
    is_consecutive = n_distinct == len(values) == values.max() - values.min() + 1
    return bool((values % 1 == 0).all() and (has_id_name or is_consecutive))


def _encode_indicators(values: Any) -> Any:
    codes = pd.factorize(values)[0]
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def _build_design(values: pd.Series) -> Any:
    if not is_continuous(values):
        return _encode_indicators(values)
    return sparse.csr_array(stats.zscore(stats.rankdata(values.to_numpy(float)))[:, None])


def _compute_chi_squared(ranks: Array, design: Any, strata: Any) -> tuple[Array, int]:
    """Return the statistic of each column of `ranks`, and its degrees of freedom.

    The sums `design.T @ ranks` are weighted by their covariance over permutations within strata.
    """
    stratum_sizes = strata.sum(axis=0)
    ranks = ranks - strata @ (strata.T @ ranks / stratum_sizes[:, None])
    totals = strata.T @ design

    def compute_covariance(variances: Array) -> Array:
        uncentered = design.T @ (design * (strata @ variances)[:, None])
        return (uncentered - totals.T @ (totals * (variances / stratum_sizes)[:, None])).toarray()

    variances = strata.T @ ranks**2 / np.maximum(stratum_sizes - 1, 1)[:, None]
    statistics = [
        sums @ np.linalg.pinv(compute_covariance(column_variances), 1e-9, hermitian=True) @ sums
        for sums, column_variances in zip((design.T @ ranks).T, variances.T, strict=True)
    ]
    unit_covariance = compute_covariance(np.ones(len(stratum_sizes)))
    return np.array(statistics), int(np.linalg.matrix_rank(unit_covariance, 1e-6, hermitian=True))


def run_rank_test(ranks: Array, values: pd.Series, groups: Array | None) -> dict[str, Any] | None:
    """Test each column of `ranks` against one variable, or return None if that is untestable.

    The keys are "n", "effect", "p-value" and, for a continuous variable, "correlation".
    """
    if values.nunique() < 2 or _is_identifier(values):
        return None
    n_samples = len(values)
    design = _build_design(values)
    statistic, n_dof = _compute_chi_squared(ranks, design, _encode_indicators(np.zeros(n_samples)))
    result = {"n": n_samples, "effect": (statistic - n_dof) / max(n_samples - 1 - n_dof, 1)}
    if is_continuous(values):
        result["correlation"] = np.sign(design.T @ ranks)[0] * np.sqrt(statistic / (n_samples - 1))
    if groups is not None:
        strata = _encode_indicators(groups)
        grouped = values.groupby(groups, sort=False)
        if grouped.nunique().max() == 1:
            means = strata.T @ ranks / strata.sum(axis=0)[:, None]
            group_result = run_rank_test(stats.rankdata(means, axis=0), grouped.first(), None)
            return group_result and result | {key: group_result[key] for key in ("n", "p-value")}
        statistic, n_dof = _compute_chi_squared(ranks, design, strata)
    return result | {"p-value": stats.chi2.sf(statistic, n_dof)}


def adjust_by_holm(p_values: pd.Series) -> pd.Series:
    ascending = p_values.dropna().sort_values()
    return (ascending * np.arange(len(ascending), 0, -1)).cummax().clip(upper=1)


def are_variables_equivalent(first: pd.Series, second: pd.Series) -> bool:
    """Return whether two variables are equal up to their label names or units."""
    pair = pd.DataFrame({0: first, 1: second}).dropna()
    if is_continuous(pair[0]) and is_continuous(pair[1]):
        return bool(abs(pair.corr("spearman").iloc[0, 1]) > 0.999)
    # The commands merge labels that differ in letter case.
    return any(
        np.array_equal(encode_labels(labels), encode_labels(pair[1]))
        for labels in (pair[0], pair[0].astype(str).str.casefold())
    )


def find_constant_targets(y: Array, is_present: Array) -> Array:
    """Return a (blocks, columns of y) mask: y varies, but not among the block's samples."""
    is_constant = np.array([np.all(y[rows] == y[rows][:1], axis=0) for rows in is_present])
    return is_constant & np.any(y != y[:1], axis=0)


def is_block_associated(block: Block, y: Array) -> bool:
    """Test whether some features of a centered block, or all together, are associated with `y`.

    The first is Simes' test of the features' analyses of variance. The second permutes `y`, and
    for noise it ends after a few draws. A fit cannot replace these tests: on its training samples,
    a wide block of noise reaches a correlation near 1.
    """
    centered = y - y.mean(axis=0)
    basis = orth(centered * reciprocal_or_zero(compute_column_norms(centered)), rcond=1e-10)
    n_samples, rank = basis.shape
    if not 0 < rank < n_samples - 1:
        return False

    def compute_explained_squares(axes: Array) -> Array:
        return np.sum(to_host(block.rmatmat(to_device(axes, block.prototype))) ** 2, axis=1)

    explained = compute_explained_squares(basis)
    totals = to_host(block.compute_column_sums_of_squares())
    r2 = np.sort(np.minimum(explained * reciprocal_or_zero(totals), 1))[::-1][:_MAX_SIMES_RANKS]
    p_values = betaincc(rank / 2, (n_samples - 1 - rank) / 2, r2)
    thresholds = _BLOCK_TEST_LEVEL * np.arange(1, len(r2) + 1)
    if np.any(p_values * max(np.count_nonzero(totals), 1) < thresholds):
        return True
    rng = np.random.default_rng(0)
    observed = explained.sum()
    return all(
        compute_explained_squares(rng.permutation(basis)).sum() < observed
        for _ in range(round(1 / _BLOCK_TEST_LEVEL))
    )
