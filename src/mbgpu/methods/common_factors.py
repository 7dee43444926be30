"""Factors common to several blocks S_k: JADOC of their cross-products S_k^H S_k.

S_k = specific[k] @ shared^T, where `shared` is orthonormal and each specific[k] has columns as
nearly orthogonal as possible (Menke 2024).
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from mbgpu._backends import (
    check_memory_requirement,
    entry_point,
    get_backend,
    get_namespace,
    jit_compile,
)
from mbgpu._backends.arrays import (
    cast,
    conj,
    convert_like,
    move_to_host_if_small,
    to_double,
    to_host,
)
from mbgpu._blocks import (
    Block,
    DenseBlock,
    VStackBlock,
    jit_compile_blocks,
    rescale_blocks,
    validate_linked_blocks,
)
from mbgpu._blocks.views import divide_block
from mbgpu._linalg.compression import compress_blocks
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._linalg.subspace_iteration import (
    compute_residual_grams,
    estimate_dominant_subspace,
    estimate_residual_eigenvalues,
)
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._types import (
    Array,
    Callback,
    Convergence,
    Shared,
    warn_if_not_converged,
    warn_if_rank_deficient,
)
from mbgpu._validation.arguments import check_count
from mbgpu._validation.labeled_arguments import align_rows_by_name
from mbgpu.methods.components import finalize_components
from mbgpu.methods.hermitian import validate_weights
from mbgpu.methods.jadoc import (
    DEFAULT_TOL,
    MIN_APPROXIMATION_ALPHA,
    JadocOptions,
    diagonalize_matrices,
    validate_options,
)

_MIN_SUBSPACE_PROBLEM_SIZE = 400  # Below this size, the full basis takes a fraction of a second.
_N_OVERSAMPLES = 8
# Of the sort key of any direction outside the subspace to that of the last factor. The margin
# allows for the former being underestimated.
_MAX_TRAILING_RATIO = 0.65
# Bounds, in radians, on a factor's rotation out of the subspace.
_MAX_ROTATION_ANGLE = 5e-3
_MAX_SYSTEMATIC_ROTATION_ANGLE = 1e-3


class _Config(NamedTuple):
    n_components: int | None
    weights: Array
    scales: Array  # The blocks' sums of squares, up to a common factor.
    options: JadocOptions


class _Projection(NamedTuple):
    """Describes blocks that are projections of larger blocks onto a subspace."""

    full_size: int  # The dimension of the larger blocks.
    explained_ratios: Array  # The proportion of each one's sum of squares within the subspace.


class _Solution(NamedTuple):
    shared: Array
    diagonals: Array  # (k, rank), of the blocks divided by their norms.
    convergence: Convergence


class CommonFactorsResult(NamedTuple):
    """Block k is about ``specific[k] @ shared.T``, or its transpose for shared rows.

    Attributes
    ----------
    shared : (shared axis, components)
        Orthonormal: the common factors, or the common loadings.
    specific : list of (block's other axis, components)
        Each block projected on `shared`.
    explained : (blocks, components)
        The fraction of each block's sum of squares in each component.
    convergence : Convergence
    """

    shared: Array
    specific: list[Array]
    explained: Array
    convergence: Convergence


@entry_point
def common_factors(
    blocks: Any,
    n_components: int | None = None,
    *,
    shared: Shared,
    alpha: float = 0.9,
    weights: Any = None,
    criterion: Literal["auto", "logdet", "offdiag"] = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
) -> CommonFactorsResult:
    """Find one orthonormal basis that is as close as possible to every block's singular vectors.

    With shared columns this diagonalizes the blocks' S^T S jointly and gives Menke's common
    factors; with shared rows, their S S^T and his common loadings. `specific[k]` is block k
    projected on the basis. Components are ordered by the sum over blocks of their squared sums of
    squares::

        shared^T S_k^T S_k shared is nearly diagonal,    specific[k] = S_k shared

    Parameters
    ----------
    blocks : list of matrices
        Dense, sparse, on disk or Dask.
    n_components : int, optional
        The number of components to return; all by default.
    shared : "rows" or "columns"
        The axis that the blocks have in common.
    alpha, weights, criterion, tol, max_iter, callback
        As in `jadoc`.

    Returns
    -------
    CommonFactorsResult

    Notes
    -----
    A few components of a basis of size 400 or more are computed in a subspace that contains every
    block's dominant directions. It grows until no direction outside could outrank the components or
    rotate them significantly. They are then typically within a degree of those of the full basis,
    and those at the noise level are within about their standard error. The full basis is computed
    if a quarter of it is not enough, if `alpha` is below 0.5, or if `tol` is below the default.

    References
    ----------
    Menke (2024), Factors and loadings common to two or more datasets.

    Examples
    --------
    >>> common_factors([[[3.0, 4.0]], [[6.0, 8.0]]], shared="columns").shared
    array([[0.6],
           [0.8]])
    """
    if n_components is not None:
        n_components = check_count("n_components", n_components)
    options = validate_options(
        alpha=alpha,
        criterion="logdet" if criterion == "auto" else criterion,
        method="lbfgs",
        rank=None,
        tol=tol,
        max_iter=max_iter,
        callback=callback,
    )
    weights = align_rows_by_name("weights", weights, blocks)
    blocks = validate_linked_blocks(blocks, shared)
    weights = validate_weights(weights, len(blocks))
    norms = np.array([block.norm for block in blocks])
    config = _Config(n_components, weights, (norms / norms.max()) ** 2, options)
    solution = _solve_in_subspace(blocks, config) or _solve_full_basis(blocks, config)
    warn_if_rank_deficient(solution.shared.shape[1], n_components)
    warn_if_not_converged(solution.convergence, "common_factors")

    scaled_blocks, scale_factor = rescale_blocks(blocks)
    specific = _project_blocks(scaled_blocks, solution.shared)
    components = finalize_components(scaled_blocks, solution.shared, specific, (1, scale_factor))
    return CommonFactorsResult(*components, solution.convergence)


def _solve_full_basis(
    blocks: list[Block], config: _Config, projection: _Projection | None = None
) -> _Solution:
    """Diagonalize in the joint span of `blocks`, and return the requested leading factors."""
    size = min(VStackBlock(blocks).shape)
    prototype = blocks[0].prototype
    check_memory_requirement(
        (3 * len(blocks) + 25) * size**2, prototype, "ask for fewer components"
    )
    compressed = compress_blocks(blocks)
    factors = move_to_host_if_small(*compressed.factors)
    stacked = VStackBlock([DenseBlock(factor) for factor in factors if factor.shape[0]])
    axes = compute_leading_subspace(stacked, stacked.shape[1])
    axes, grams = _compute_gram_matrices(axes, factors, is_compressed=compressed.span is not None)

    rank = axes.shape[1]
    target_ratios = None
    if projection and rank == size:  # At a lower rank, the subspace contains the entire span.
        target_ratios = rank / projection.full_size / projection.explained_ratios
    result = diagonalize_matrices(
        grams, config.weights, config.scales, None, config.options, target_ratios
    )
    n_components = min(config.n_components or rank, rank)
    coordinates = _compute_leading_factors(axes, result.basis, n_components=n_components)
    shared = compressed.expand_shared(convert_like(coordinates, prototype))
    return _Solution(shared, result.diagonals, result.convergence)


def _solve_in_subspace(blocks: list[Block], config: _Config) -> _Solution | None:
    """Return the leading factors, computed in the dominant subspace of `blocks`.

    Return None if the factors may lie outside every subspace that is small enough to save time.
    """
    nonzero_indices = [index for index, block in enumerate(blocks) if block.norm]
    n_rows = sum(blocks[index].shape[0] for index in nonzero_indices if config.weights[index])
    n_columns = blocks[0].shape[1]
    size = min(n_rows, n_columns)
    n_vectors = (config.n_components or n_columns) + _N_OVERSAMPLES
    max_vectors = size // (4 * (len(nonzero_indices) + 1))
    # With a small alpha, the low-variance directions influence the high-variance ones.
    needs_full_basis = (
        config.options.alpha < MIN_APPROXIMATION_ALPHA or config.options.tol < DEFAULT_TOL
    )
    if size < _MIN_SUBSPACE_PROBLEM_SIZE or n_vectors > max_vectors or needs_full_basis:
        return None

    unit_blocks = [divide_block(blocks[index], blocks[index].norm) for index in nonzero_indices]
    compressed = None
    is_elongated = max(n_rows, n_columns) > 10 * size
    if is_elongated or not all(block.supports_direct_matmul for block in unit_blocks):
        compressed = compress_blocks(unit_blocks)  # Cheaper than many passes over the long axis.
        unit_blocks = [DenseBlock(factor) for factor in compressed.factors]
    config = config._replace(
        weights=config.weights[nonzero_indices], scales=config.scales[nonzero_indices]
    )
    block_weights = np.maximum(config.weights**0.5 * config.scales / config.scales.max(), 1e-12)
    weighted_blocks = [
        divide_block(block, float(weight) ** -0.5)
        for block, weight in zip(unit_blocks, block_weights, strict=True)
    ]
    search_blocks = [*unit_blocks, VStackBlock(weighted_blocks)]

    while True:
        subspace = estimate_dominant_subspace(search_blocks, n_vectors)
        projected: list[Block] = [DenseBlock(block.matmat(subspace)) for block in unit_blocks]
        explained_ratios = np.array([block.norm**2 for block in projected])
        solution = _solve_full_basis(
            projected,
            config._replace(scales=config.scales * explained_ratios),
            _Projection(size, explained_ratios),
        )
        shared = conj(subspace) @ solution.shared
        diagonals = to_host(solution.diagonals)[:, : shared.shape[1]] * explained_ratios[:, None]

        # Factors are sorted by their sum of squared diagonals. Bound it outside the subspace.
        *block_eigenvalues, joint_eigenvalue = estimate_residual_eigenvalues(
            search_blocks, subspace
        )
        weighted_eigenvalues = block_weights * block_eigenvalues
        trailing_bound = min(
            np.sum(weighted_eigenvalues**2), np.max(weighted_eigenvalues) * joint_eigenvalue
        )
        last_sort_key = np.sum((block_weights * diagonals[:, -1]) ** 2)

        residual_grams = compute_residual_grams(unit_blocks, subspace, conj(shared)) * size**2
        angles, is_systematic = _estimate_rotation_angles(
            diagonals * size - 1, residual_grams, config, block_weights
        )
        max_angles = np.where(
            is_systematic,
            _MAX_SYSTEMATIC_ROTATION_ANGLE,
            _MAX_ROTATION_ANGLE if n_vectors < max_vectors else np.inf,
        )
        if trailing_bound < _MAX_TRAILING_RATIO * last_sort_key and all(angles <= max_angles):
            return solution._replace(
                shared=compressed.expand_shared(shared) if compressed else shared
            )
        if n_vectors == max_vectors:
            return None
        n_vectors = 3 * n_vectors if 6 * n_vectors <= max_vectors else max_vectors


def _estimate_rotation_angles(
    gaps: Array, residual_grams: Array, config: _Config, block_weights: Array
) -> tuple[Array, Array]:
    """Return each factor's angle out of the subspace in a Newton step, and if it is systematic.

    It is systematic if the step would remove most of the factor's off-diagonal sum of squares.
    Otherwise it is at most about the factor's standard error. `gaps`, of shape (k, factors), are
    the diagonals minus the mean eigenvalues, which represent the diagonals outside the subspace.
    `gaps` and `residual_grams` are in units of those means.
    """
    weights = block_weights[:, None] ** 2 + 0 * gaps
    if config.options.criterion == "logdet":
        weights = config.weights[:, None] / (1 + (1 - config.options.alpha) * gaps)
    weighted_gaps = weights * gaps
    squared_gradients = np.abs(
        np.einsum("ki,ikl,li->i", weighted_gaps, residual_grams, weighted_gaps)
    )
    curvatures = np.sum(weights * gaps**2, axis=0)
    off_diagonal_squares = np.einsum("ki,ikk->i", weights, residual_grams)
    is_systematic = squared_gradients > 0.6 * curvatures * off_diagonal_squares
    return squared_gradients**0.5 / curvatures, is_systematic


@jit_compile
def _compute_gram_matrices(
    axes: Array, factors: list[Array], *, is_compressed: bool
) -> tuple[Array, Array]:
    """Return the principal `axes` with fixed signs, and the Gram matrices of `factors` on them.

    The signs do not depend on the order of the data, so neither does the local minimum that is
    found. The Gram matrices are in float64, because they square the data's dynamic range.
    """
    xp = get_namespace(axes)
    block_scores = [factor @ axes for factor in factors]
    signs = compute_column_signs(xp.concat(block_scores, axis=0) if is_compressed else axes)
    grams = [get_backend(axes).compute_gram(to_double(scores * signs)) for scores in block_scores]
    return axes * signs, xp.stack(grams)


@jit_compile
def _compute_leading_factors(axes: Array, basis: Array, *, n_components: int) -> Array:
    return conj(axes @ cast(basis[:, :n_components], axes.dtype))


@jit_compile_blocks
def _project_blocks(blocks: list[Block], shared: Array) -> list[Array]:
    return [block.matmat(conj(shared)) for block in blocks]
