"""Links between blocks, and the statistics from which components are classified.

A link is a direction along the shared axis that two or more blocks have in common.

1. `rank_estimation` finds each block's candidate directions, from that block alone.
2. `correlation_tests` correlates them between blocks, and samples the null distribution.
3. A link starts from a pair's largest canonical correlation, if that is strong and significant. It
   then adds each further block that has the same direction, so the cost grows with the number of
   pairs of blocks, not of subsets.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import convert_like, to_host
from mbgpu._backends.registry import is_host_sparse
from mbgpu._blocks import Block, DenseBlock, jit_compile_blocks
from mbgpu._linalg.centering import center_block
from mbgpu._stats.correlation_tests import (
    CorrelationTests,
    build_nuisance_matrix,
    compute_inverse_sqrt,
    find_outliers,
    run_correlation_tests,
)
from mbgpu._stats.rank_estimation import SignalEstimate, estimate_signal
from mbgpu._types import Array
from mbgpu._validation.arguments import check_number

MIN_CORRELATION = 0.7
_SIGNIFICANCE_LEVEL = 0.01
# An extended link that retains less of its initial pair's correlation is a mixture of several.
_MIN_RETAINED_CORRELATION = 0.8
# Bounds on the number of leading directions that are computed for each block
_MIN_DIRECTIONS = 6
_MAX_DIRECTIONS = 100


class ObservationPattern(NamedTuple):
    """Which data were observed, for blocks that are imputed, are counts or have grouped samples.

    Attributes
    ----------
    present : (blocks, samples) of bool, on the host
    missing_masks : for each block, None or a boolean mask of its imputed entries
        A mask is a device array or a SciPy sparse array. Its columns are the shared axis.
    depth : (samples,), on the host
        A measure of sequencing depth. It is regressed out, so that it cannot form a link.
    groups : (samples,) of int, on the host
        Samples with the same code, such as those of one subject, are not independent.
    """

    present: Array | None = None
    missing_masks: Sequence[Array | None] | None = None
    depth: Array | None = None
    groups: Array | None = None


class Link(NamedTuple):
    block_mask: Array  # (blocks,) of bool: the member blocks
    coefficients: Array  # (blocks, directions): unit vectors on the candidates; zero for nonmembers


class LinkStatistics(NamedTuple):
    """Everything that the classification of components needs from the blocks, on the host.

    Directions along the shared axis are projected on an orthonormal basis of the components' span.
    The squared norm of a projected unit direction is thus its proportion within that span.
    """

    correlation_tests: CorrelationTests
    min_correlation: float
    links: list[Link]
    components: Array  # (basis, components)
    candidate_directions: Array  # (blocks, basis, directions): those of `correlation_tests`
    signal_directions: Array  # The same, with zeros for those below the noise threshold
    nuisance_directions: Array  # (basis, nuisance variables)
    min_explained_ratios: Array  # (blocks,): of each block's weakest signal direction


def validate_min_correlation(min_correlation: float) -> float:
    return check_number(
        "min_correlation", min_correlation, lambda value: 0 <= value < 1, "from 0 to below 1"
    )


def normalize_rows(vectors: Array) -> Array:
    """Scale to unit norm along the last axis. The rounding residue of a unit vector becomes 0."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 1e-6, norms, np.inf)


def is_linked(tests: CorrelationTests, correlations: Array, min_correlation: float) -> Array:
    """Return which (blocks, blocks) `correlations` exceed `min_correlation` and are significant."""
    is_significant = tests.compute_p_values(correlations) <= _SIGNIFICANCE_LEVEL
    return (correlations > min_correlation) & is_significant


def _fit_link(tests: CorrelationTests, block_mask: Array, previous_links: list[Link]) -> Link:
    """Return the most correlated directions of the blocks in `block_mask`.

    They are orthogonal to those of the `previous_links` that contain all of these blocks.
    """
    import scipy.linalg

    members = np.flatnonzero(block_mask)
    n_directions = tests.cross_correlations.shape[-1]
    correlations = tests.cross_correlations[np.ix_(members, members)]
    previous_coefficients = [
        link.coefficients[members] for link in previous_links if link.block_mask[members].all()
    ]
    if previous_coefficients:
        spans = np.stack(previous_coefficients, axis=-1)
        projectors = np.eye(n_directions) - spans @ np.linalg.pinv(spans)
        correlations = projectors[:, None] @ correlations @ projectors
    dimension = len(members) * n_directions
    matrix = correlations.swapaxes(1, 2).reshape(dimension, dimension)
    eigenvalue, eigenvector = scipy.linalg.eigh(matrix, subset_by_index=[dimension - 1] * 2)
    coefficients = np.zeros((len(block_mask), n_directions))
    coefficients[members] = normalize_rows(eigenvector.reshape(-1, n_directions))
    coefficients[members] *= eigenvalue > 1e-8
    return Link(block_mask, coefficients)


def _is_valid_link(tests: CorrelationTests, link: Link, min_correlation: float) -> bool:
    """Return whether each member is linked to another, and all correlate above the bound squared.

    The bound is `min_correlation`. Pairs that were not tested are exempt.
    """
    correlations = tests.correlate_directions(link.coefficients)
    member_pairs = np.ix_(link.block_mask, link.block_mask)
    has_partner = is_linked(tests, correlations, min_correlation)[member_pairs].any(axis=1)
    tested_correlations = correlations[member_pairs][tests.is_tested[member_pairs]]
    return bool(has_partner.all() and np.all(tested_correlations > min_correlation**2))


def _find_links(tests: CorrelationTests, min_correlation: float) -> list[Link]:
    """Return all links above `min_correlation`, each extended to every block that has it."""
    block_indices = np.arange(len(tests.is_tested))
    max_correlations = np.linalg.norm(tests.cross_correlations, 2, axis=(2, 3))
    has_link = is_linked(tests, max_correlations, min_correlation)
    links: list[Link] = []
    for i, j in sorted(combinations(block_indices, 2), key=lambda pair: -max_correlations[pair]):
        if not has_link[i, j]:
            continue
        for _ in range(tests.cross_correlations.shape[-1]):
            link = _fit_link(tests, np.isin(block_indices, (i, j)), links)
            if not _is_valid_link(tests, link, min_correlation):
                break
            pair_correlation = tests.correlate_directions(link.coefficients)[i, j]
            for other in np.argsort(-max_correlations[i] - max_correlations[j], kind="stable"):
                if link.block_mask[other] or not has_link[other, link.block_mask].any():
                    continue
                extended = _fit_link(tests, link.block_mask | (block_indices == other), links)
                retained = tests.correlate_directions(extended.coefficients)[i, j]
                retains_pair = retained > _MIN_RETAINED_CORRELATION * pair_correlation
                if retains_pair and _is_valid_link(tests, extended, min_correlation):
                    link = extended
            links.append(link)
    return links


def _estimate_observed_signal(
    block: Block, max_directions: int, is_present: Array, missing_mask: Array | None
) -> SignalEstimate:
    """Estimate the signal from the observed entries only. Absent samples get zero scores."""
    if is_host_sparse(missing_mask):
        from mbgpu._blocks.sparse import zero_entries  # It imports SciPy.

        block = zero_entries(block, missing_mask)
    elif missing_mask is not None:
        block = DenseBlock(get_namespace(missing_mask).where(missing_mask, 0.0, block.to_dense()))
    if is_present.all():
        return estimate_signal(block, max_directions)
    present_samples = block.transposed().take(np.flatnonzero(is_present))
    centered = center_block(present_samples, "A block", logratio=False, store_logratios=False).block
    signal = estimate_signal(centered.transposed(), max_directions)
    indices = np.maximum(np.cumsum(is_present) - 1, 0)
    return signal._replace(
        directions=signal.directions[indices] * is_present[:, None],
        noise_variances=signal.noise_variances[indices],
    )


@jit_compile_blocks
def _compute_gram_and_products(components: Block, directions: Array) -> tuple[Array, Array]:
    return components.compute_gram(), components.rmatmat(directions)


def _compute_masked_products(
    components: Block, directions: Array, row_mask: Array
) -> tuple[Array, Array]:
    """Return the Gram matrix of `components` and its products with `directions`, on `row_mask`."""
    if not row_mask.all():
        components = components.take(np.flatnonzero(row_mask))
        directions = directions[row_mask]
    directions = convert_like(directions, components.prototype)
    gram, products = _compute_gram_and_products(components, directions)
    return to_host(gram), to_host(products)


def compute_link_statistics(
    blocks: Sequence[Block],
    components: Block,
    min_correlation: float,
    observed: ObservationPattern,
    warm_starts: Sequence[tuple[Array, Array]] | None = None,
) -> LinkStatistics:
    """Find the links of real `blocks`, whose columns are the shared axis.

    `components` has the shape (shared axis, components). `warm_starts` holds each block's argument
    for `estimate_signal`.
    """
    n_blocks = len(blocks)
    n_samples, n_components = components.shape
    max_directions = min(max(n_components, _MIN_DIRECTIONS), _MAX_DIRECTIONS)
    is_present = observed.present
    if is_present is None:
        is_present = np.ones((n_blocks, n_samples), bool)
    signals = []
    for index, block in enumerate(blocks):
        missing_mask = observed.missing_masks[index] if observed.missing_masks else None
        if warm_starts and missing_mask is None and is_present[index].all():
            signal = estimate_signal(block, max_directions, warm_starts[index])
        else:
            signal = _estimate_observed_signal(
                block, max_directions, is_present[index], missing_mask
            )
        signals.append(signal)

    outliers = list(map(find_outliers, signals, is_present.sum(axis=1)))
    nuisance = build_nuisance_matrix(n_samples, outliers, observed.depth)
    tests = run_correlation_tests(signals, nuisance, outliers, is_present, observed.groups)

    matrices = [nuisance, *(signal.directions[:, : signal.n_candidates] for signal in signals)]
    directions = np.hstack(matrices)
    offsets = np.cumsum([matrix.shape[1] for matrix in matrices])
    full_products = _compute_masked_products(components, directions, np.ones(n_samples, bool))
    gram, products = full_products
    norms = np.sqrt(np.diag(gram))
    whitening = compute_inverse_sqrt(gram / norms / norms[:, None]) / norms
    candidates = np.zeros((n_blocks, n_components, tests.cross_correlations.shape[-1]))
    for index, (signal, row_mask) in enumerate(zip(signals, is_present, strict=True)):
        block_gram, block_products = (
            full_products
            if row_mask.all()
            else _compute_masked_products(components, directions, row_mask)
        )
        block_whitening = compute_inverse_sqrt(whitening @ block_gram @ whitening.T) @ whitening
        columns = slice(offsets[index], offsets[index + 1])
        candidates[index, :, : signal.n_candidates] = block_whitening @ block_products[:, columns]
    ranks = np.array([signal.rank for signal in signals])
    is_signal = np.arange(candidates.shape[-1]) < ranks[:, None, None]
    nuisance_whitening = compute_inverse_sqrt(nuisance.T @ nuisance)
    return LinkStatistics(
        correlation_tests=tests,
        min_correlation=min_correlation,
        links=_find_links(tests, min_correlation),
        components=whitening @ gram / norms,
        candidate_directions=candidates,
        signal_directions=candidates * is_signal,
        nuisance_directions=whitening @ products[:, : offsets[0]] @ nuisance_whitening,
        min_explained_ratios=np.array(
            [signal.explained_ratios.min(initial=np.inf) for signal in signals]
        ),
    )
