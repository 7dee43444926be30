"""DISCO-SCA: simultaneous components, rotated to be common or distinctive.

With X_k ~ T P_k^T from SCA, and a pattern that marks the components present in each block:

    minimize over orthogonal B the sum of |P_k b_j|^2 over all j that are absent from block k

1. SCA reduces the blocks to the R x R matrices P_k^T P_k.
2. `infer_pattern` derives the pattern from permutation tests, unless the caller supplies it.
3. The rotation is solved on the host, and each rotated component's link is tested.
4. T B and the P_k B are the result.

Van Deun et al. (2012), DISCO-SCA and properly applied GSVD as swinging methods to find common and
distinctive processes.
"""

from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import entry_point, get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import to_device, to_host
from mbgpu._blocks import Block, DenseBlock, validate_linked_blocks
from mbgpu._solvers.rotation import MAX_ROTATION_COLUMNS, generate_initial_rotations, solve_rotation
from mbgpu._solvers.rotation_steps import RotationProblem
from mbgpu._stats.component_tests import evaluate_pattern, infer_pattern, prune_pattern
from mbgpu._stats.links import (
    MIN_CORRELATION,
    ObservationPattern,
    compute_link_statistics,
    validate_min_correlation,
)
from mbgpu._types import Array, Callback, Convergence, Shared, warn_if_not_converged
from mbgpu._validation.arguments import (
    check_count,
    check_number,
    check_tolerance,
    validate_host_array,
)
from mbgpu._validation.labeled_arguments import align_rows_by_name
from mbgpu.methods.components import Components, finalize_components
from mbgpu.methods.sca import UnrotatedSCA, compute_unrotated_sca

_MAX_ALTERNATIVE_PATTERNS = 9
_DEFAULT_N_STARTS = 8
_DEFAULT_MAX_ITER = 2000


class RankedPattern(NamedTuple):
    """The pattern that `disco` selected, or an alternative to it.

    Attributes
    ----------
    pattern : (blocks, components) NumPy array of bool
    score : float
        The change in a correlation that would suggest this pattern; 0 for the selected one.
    """

    pattern: Array
    score: float


class DiscoResult(NamedTuple):
    """The result of `disco`: the components, and the type of each.

    Attributes
    ----------
    shared : (length of the shared axis, components)
    specific : list of (length of block k's other axis, components)
    explained : (blocks, components)
        As in `Components`.
    pattern : (blocks, components) of bool
        True where the component is present in the block.
    ranking : list of RankedPattern
        The selected pattern, then up to nine that differ from it in one entry, by ascending score.
    convergence : Convergence
        That of the rotation.
    noise : (components,) of bool
        True for a component that is neither a link nor a block's signal. In `pattern` it has its
        dominant block; the means of uncentered blocks are noise in each block that has them.
    correlation, p_value : (components,)
        The link's correlation and its permutation p-value, which is at least 0.005. For a
        distinctive component they refer to the most correlated other block. For noise they are 0
        and 1.
    """

    shared: Array
    specific: list[Array]
    explained: Array
    pattern: Array
    ranking: list[RankedPattern]
    convergence: Convergence
    noise: Array
    correlation: Array
    p_value: Array


def _validate_pattern(pattern: Any, n_blocks: int, n_components: int) -> Array:
    pattern = validate_host_array("pattern", pattern)
    if pattern.shape != (n_blocks, n_components):
        raise ValueError(
            "pattern must have one row per block and one column per component, "
            f"{(n_blocks, n_components)}, but its shape is {pattern.shape}."
        )
    if (invalid_values := pattern[~np.isin(pattern, (0, 1))]).size:
        raise ValueError(
            f"pattern must contain only True and False, or 1 and 0, got {invalid_values[0]}."
        )
    if (empty_columns := np.flatnonzero(~pattern.any(axis=0))).size:
        raise ValueError(f"pattern leaves component {empty_columns[0]} out of every block.")
    return pattern.astype(bool)


@jit_compile
def _compute_grams(matrices: list[Array]) -> Array:
    return get_namespace(matrices[0]).stack(
        [DenseBlock(matrix).compute_gram() for matrix in matrices]
    )


class _ReducedSCA(NamedTuple):
    """The quantities of an SCA solution that the rotation depends on, on the host."""

    grams: Array  # (blocks, R, R): specific[k]^T specific[k]
    shared_norms: Array  # (R,): of the orthogonal columns of `shared`

    @classmethod
    def from_solution(cls, solution: UnrotatedSCA) -> "_ReducedSCA":
        grams = to_host(_compute_grams([solution.shared, *solution.specific]))
        return cls(grams[1:], np.diag(grams[0]) ** 0.5)

    def compute_proportions(self, rotation: Array) -> Array:
        """Return each rotated component's proportion of each block's fit: (blocks, components)."""
        specific_squares = np.maximum(np.sum(rotation * (self.grams @ rotation), axis=1), 0)
        sums_of_squares = specific_squares * (self.shared_norms**2 @ rotation**2)
        block_totals = sums_of_squares.sum(axis=1, keepdims=True)
        return sums_of_squares / np.maximum(block_totals, np.finfo(float).tiny)


def _argsort_pattern(pattern: Array, n_fixed: int = 0) -> Array:
    """Order the columns by decreasing number of blocks, then by block. The last `n_fixed` stay."""
    is_fixed = np.arange(pattern.shape[1])[::-1] < n_fixed
    return np.lexsort([*(~pattern[::-1] & ~is_fixed), -pattern.sum(axis=0) * ~is_fixed, is_fixed])


def _init_rotation_greedily(grams: Array, pattern: Array) -> Array:
    """Choose columns from distinctive to common, each with the smallest loss that remains."""
    rotation = np.empty(grams.shape[1:])
    basis = np.eye(grams.shape[1])
    for index in _argsort_pattern(pattern)[::-1]:
        basis = basis @ np.linalg.eigh(basis.T @ grams[~pattern[:, index]].sum(axis=0) @ basis)[1]
        rotation[:, index] = basis[:, 0]
        basis = basis[:, 1:]
    return rotation


def _solve_pattern_rotation(
    reduced: _ReducedSCA, pattern: Array, fixed_directions: Array, n_starts: int, **options: Any
) -> tuple[Array, Convergence]:
    """Return the rotation to `pattern`, whose last columns are determined by `fixed_directions`."""
    grams, shared_norms = reduced
    # One of the two sides is orthonormal, so the product is the loadings' Gram matrix.
    loadings_gram = np.diag(np.diag(grams.sum(axis=0)) * shared_norms**2)
    basis = np.linalg.qr(shared_norms[:, None] * fixed_directions, "complete")[0]
    fixed_basis, free_basis = np.split(basis, [fixed_directions.shape[1]], axis=1)
    n_free = free_basis.shape[1]
    free_grams = free_basis.T @ grams @ free_basis
    free_pattern = pattern[:, :n_free]
    problem = RotationProblem.from_block_grams(
        free_grams, 1.0 - free_pattern.T, tie_breaker=free_basis.T @ loadings_gram @ free_basis
    )
    initial_rotations = [
        _init_rotation_greedily(free_grams, free_pattern),
        *generate_initial_rotations(n_free, n_starts, seed=1),
    ]
    rotation, convergence = solve_rotation(problem, np.stack(initial_rotations), **options)
    return np.hstack([free_basis @ rotation, fixed_basis]), convergence


def _select_fixed_directions(noise_directions: Array, shared: Shared) -> Array:
    """Return the `noise_directions` to exclude from the rotation.

    With shared columns the loss ignores a component's size, so noise could replace a signal.
    """
    n_components, n_noise = noise_directions.shape
    if shared == "columns" and n_noise < n_components:
        return noise_directions
    return noise_directions[:, :0]


@jit_compile
def _rotate_matrices(matrices: list[Array], rotation: Array) -> list[Array]:
    return [matrix @ rotation for matrix in matrices]


def _rotate_components(solution: UnrotatedSCA, rotation: Array) -> Components:
    sides = [solution.shared, *solution.specific]
    shared, *specific = _rotate_matrices(sides, to_device(rotation, solution.shared))
    return finalize_components(solution.blocks, shared, specific, solution.scale_factors)


def _select_matching_columns(input_pattern: Array, inferred_pattern: Array) -> Array:
    """Return the columns of `input_pattern`, in order, that best match `inferred_pattern`.

    The latter has fewer columns if the data's rank is below `n_components`.
    """
    from scipy.optimize import linear_sum_assignment

    distances = np.sum(input_pattern[:, :, None] != inferred_pattern[:, None, :], axis=0)
    return input_pattern[:, linear_sum_assignment(distances)[0]]


def _rank_patterns(pattern: Array, margins: Array) -> list[RankedPattern]:
    """Return `pattern`, then copies with one entry flipped, for the smallest finite `margins`."""
    ranking = [RankedPattern(pattern, 0.0)]
    for index in np.argsort(margins, axis=None, kind="stable")[:_MAX_ALTERNATIVE_PATTERNS]:
        if np.isfinite(margins.flat[index]):
            alternative = pattern ^ (np.arange(pattern.size) == index).reshape(pattern.shape)
            ranking.append(RankedPattern(alternative, float(margins.flat[index])))
    return ranking


@entry_point
def disco(
    blocks: Any,
    n_components: int,
    *,
    shared: Shared,
    pattern: Any = None,
    min_correlation: float = MIN_CORRELATION,
    threshold: float = 0.0,
    n_starts: int = _DEFAULT_N_STARTS,
    tol: float | None = None,
    max_iter: int = _DEFAULT_MAX_ITER,
    observed: ObservationPattern | None = None,
    callback: Callback | None = None,
) -> DiscoResult:
    """Rotate the components of `sca` to be near zero in the blocks from which they are absent.

    With X_k ~ T P_k^T from `sca`::

        minimize over orthogonal B  sum of |P_k b_j|^2 over all j that are absent from block k

    The rotation does not change the fit (Van Deun et al. 2012). Components with the same pattern
    column are determined by the SVD of their loadings, largest first.

    Parameters
    ----------
    blocks : list of two or more real matrices
        Arrays, sparse matrices, tables or stored data sets; also a dict of them, or a MuData.
    n_components : int
        At most 100.
    shared : "rows" or "columns"
        The axis that the blocks have in common.
    pattern : (blocks, components) of bool, optional
        True where a component is present. By default it is inferred from the data, and ordered from
        common through distinctive to noise.
    min_correlation : float
        Blocks have a component in common when their separate estimates of it correlate above this
        value, and more than in 99% of permutations of the shared axis.
    threshold : float
        A common component also counts as absent from a block where its proportion of the fit is
        below this fraction of its largest proportion in any block.
    n_starts, tol, max_iter, callback
        As in `rotate_to_target`.
    observed : optional
        Used by `DiscoSCA` to specify which entries were observed and which were imputed.

    Returns
    -------
    DiscoResult
        The rotated components, their pattern, and the test of each one's link.

    References
    ----------
    Van Deun, K. et al. (2012). DISCO-SCA and properly applied GSVD as swinging methods to find
    common and distinctive processes. PLoS ONE 7(5), e37840.

    Examples
    --------
    >>> from mbgpu.simulate import linked_blocks
    >>> result = disco(linked_blocks(50, [80, 60], [[1, 1], [1, 0]]), 3, shared="rows")
    >>> result.pattern[:, :2], result.noise
    (array([[ True,  True],
           [ True, False]]), array([False, False,  True]))
    >>> result.p_value[0].item()
    0.005
    """
    linked_blocks = validate_linked_blocks(blocks, shared, real=True, min_blocks=2)
    n_components = check_count("n_components", n_components)
    if min(n_components, linked_blocks[0].shape[1]) > MAX_ROTATION_COLUMNS:
        raise ValueError(
            f"n_components must be at most {MAX_ROTATION_COLUMNS} for DISCO, got {n_components}. "
            "sca has no limit."
        )
    is_pattern_supplied = pattern is not None
    if is_pattern_supplied:
        pattern = align_rows_by_name("pattern", pattern, blocks)
        pattern = _validate_pattern(pattern, len(linked_blocks), n_components)
    min_correlation = validate_min_correlation(min_correlation)
    tol = check_tolerance(tol, 1e-10)
    threshold = check_number("threshold", threshold, lambda x: 0 <= x < 1, "from 0 to below 1")
    n_starts = check_count("n_starts", n_starts)
    max_iter = check_count("max_iter", max_iter)

    solution = compute_unrotated_sca(linked_blocks, n_components, shared, callback)
    reduced = _ReducedSCA.from_solution(solution)
    host_shared = to_host(solution.shared)
    statistics = compute_link_statistics(
        solution.blocks,
        DenseBlock(host_shared),
        min_correlation,
        observed or ObservationPattern(),
        warm_starts=[(host_shared, specific) for specific in solution.specific],
    )
    inferred_pattern, noise_directions = infer_pattern(
        statistics, reduced.grams * np.outer(reduced.shared_norms, reduced.shared_norms)
    )
    if is_pattern_supplied:
        fixed_directions = noise_directions[:, :0]
        pattern = _select_matching_columns(pattern, inferred_pattern)
        # Test each component's actual direction, not that of the nearest link.
        statistics = statistics._replace(links=[])
    else:
        fixed_directions = _select_fixed_directions(noise_directions, shared)
        pattern = inferred_pattern[:, _argsort_pattern(inferred_pattern, fixed_directions.shape[1])]

    while True:  # Until the tests of the rotated components support every entry of the pattern
        rotation, convergence = _solve_pattern_rotation(
            reduced,
            pattern,
            fixed_directions,
            n_starts,
            tol=tol,
            max_iter=max_iter,
            callback=callback,
        )
        components = statistics.components @ (reduced.shared_norms[:, None] * rotation)
        test_result = evaluate_pattern(statistics, components, pattern)
        proportions = reduced.compute_proportions(rotation)
        is_allowed = proportions >= threshold * proportions.max(axis=0)
        pruned = prune_pattern(test_result, is_allowed, proportions)
        if is_pattern_supplied or np.array_equal(pruned, pattern):
            break
        pattern = pruned[:, _argsort_pattern(pruned, fixed_directions.shape[1])]
    warn_if_not_converged(convergence, "disco's rotation")

    order = np.argsort(test_result.links.noise & (not is_pattern_supplied), kind="stable")
    pattern, is_noise, correlation, p_value = (field[..., order] for field in test_result.links)
    has_no_alternative = is_noise | (pattern & (pattern.sum(axis=0) == 1)) | is_pattern_supplied
    margins = np.abs(test_result.block_correlations[:, order] - min_correlation)
    prototype = solution.shared
    backend = get_backend(prototype)
    return DiscoResult(
        *_rotate_components(solution, rotation[:, order]),
        backend.from_host(pattern.copy(), prototype),
        _rank_patterns(pattern, np.where(has_no_alternative, np.inf, margins)),
        convergence,
        backend.from_host(is_noise, prototype),
        to_device(correlation, prototype),
        to_device(p_value, prototype),
    )


def rotate_to_pattern(
    blocks: list[Block], pattern: Array, signal_components: Array, shared: Shared
) -> tuple[Array, list[Array]]:
    """Return `shared` and `specific` of `disco` for the `pattern` of an earlier fit, without tests.

    `signal_components` is the shared side of that fit's first components; the others are noise.
    """
    solution = compute_unrotated_sca(
        validate_linked_blocks(blocks, shared), pattern.shape[1], shared, None
    )
    reduced = _ReducedSCA.from_solution(solution)
    fixed_directions = np.zeros((len(reduced.shared_norms), 0))
    if shared == "columns":
        basis = to_host(solution.shared) / reduced.shared_norms
        cosines = basis.T @ np.linalg.qr(signal_components)[0]
        noise_directions = np.linalg.svd(cosines)[0][:, signal_components.shape[1] :]
        fixed_directions = _select_fixed_directions(noise_directions, shared)
    rotation, _ = _solve_pattern_rotation(
        reduced, pattern, fixed_directions, _DEFAULT_N_STARTS, tol=None, max_iter=_DEFAULT_MAX_ITER
    )
    components = _rotate_components(solution, rotation)
    return components.shared, components.specific
