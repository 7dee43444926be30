"""SCA-IND (Timmerman and Kiers 2003): components that are uncorrelated within every block.

    minimize  sum_k ||X_k - U_k diag(d_k) V^T||^2   such that  U_k^T U_k = I

1. Reduce the blocks to R x R factors within a subspace for V, initially that of the HO-GSVD.
2. Solve the reduced problem to rounding error, by Newton's method.
3. Expand. The V that best fits the U_k diag(d_k) has a residual outside the subspace: update the
   subspace in that direction and repeat.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import entry_point, get_namespace, jit_compile, qr, to_numpy
from mbgpu._backends.arrays import (
    cast,
    compute_column_norms,
    convert_like,
    eye,
    generate_gaussian_matrix,
    to_host,
)
from mbgpu._blocks import Block, VStackBlock, rescale_blocks, validate_linked_blocks
from mbgpu._blocks.views import can_cast_blocks_to_float64, to_float64
from mbgpu._linalg.compression import compress_blocks, project_blocks
from mbgpu._linalg.orthogonalization import OrthogonalFactorization
from mbgpu._linalg.svd import compute_subspace_and_trailing_eigenpairs
from mbgpu._types import (
    Array,
    Callback,
    Convergence,
    Shared,
    StaticString,
    warn_if_not_converged,
    warn_if_rank_deficient,
)
from mbgpu._validation.arguments import check_count, check_tolerance
from mbgpu.methods.components import finalize_components
from mbgpu.methods.hogsvd import compute_hogsvd_factors, solve_hogsvd_from_grams
from mbgpu.methods.sca_ind_subspace import optimize_subspace

_MAX_COMPRESSED_SIZE = 2000  # Of the shorter axis of the stacked blocks
_MAX_HOST_SIZE = 256  # Products up to this size take less time than a kernel launch.
_MAX_FLOAT32_SQUARED_CONDITION = 1e3  # Of `shared`


class SCAIndResult(NamedTuple):
    """The result of `sca_ind`, the largest component first.

    Attributes
    ----------
    shared : (length of the shared axis, components)
    specific : list of (length of block k's other axis, components)
    explained : (blocks, components)
        As in `Components`.
    convergence : Convergence
        Its `n_iter` counts Newton steps.
    """

    shared: Array
    specific: list[Array]
    explained: Array
    convergence: Convergence


def _expand_specific(orthogonalized: OrthogonalFactorization, specific: Array) -> Array:
    """Map one compressed block's `specific` back to the rows of that block.

    If the block's rank is below the number of rows of `specific`, its basis is completed with
    random orthogonal directions, so that the columns stay orthogonal.
    """
    rank = orthogonalized.factor.shape[0]
    if specific.shape[0] == rank:
        return orthogonalized.expand(specific)
    basis = orthogonalized.expand(eye(rank, specific))
    specific = convert_like(specific, orthogonalized.factor)
    shape = (orthogonalized.basis.shape[0], specific.shape[0] - rank)
    completed = get_namespace(specific).concat(
        [basis, generate_gaussian_matrix(shape, specific)], axis=1
    )
    return basis @ specific[:rank, :] + qr(completed)[0][:, rank:] @ specific[rank:, :]


@jit_compile
def _sort_components(shared: Array, specific: list[Array]) -> tuple[Array, list[Array]]:
    """Sort the components by decreasing norm of their columns in `shared`."""
    xp = get_namespace(shared)
    order = xp.argsort(-compute_column_norms(shared), stable=True)
    return xp.take(shared, order, axis=1), [xp.take(matrix, order, axis=1) for matrix in specific]


def _fit_sca_ind(
    blocks: Sequence[Block], n_components: int, tol: float, max_iter: int, callback: Callback | None
) -> tuple[Array, list[Array], Convergence]:
    """Return `shared` and `specific` for three or more `blocks` from `rescale_blocks`."""
    stack = VStackBlock(blocks)
    prototype = stack.prototype
    min_dimension, max_dimension = sorted(stack.shape)
    working_blocks = blocks
    compressed = None
    # Compress if passes over the blocks are expensive, or if the blocks become much smaller.
    if min_dimension <= _MAX_COMPRESSED_SIZE and (
        not stack.supports_direct_matmul or max_dimension > 4 * min_dimension
    ):
        compressed = compress_blocks(blocks)
        if min_dimension <= _MAX_HOST_SIZE:
            compressed = compressed._replace(factors=list(map(to_numpy, compressed.factors)))
        working_blocks = compressed.to_blocks(blocks, min(n_components, stack.shape[1]))
    basis, trailing_eigenpairs = compute_subspace_and_trailing_eigenpairs(
        VStackBlock(working_blocks), n_components, callback
    )
    warn_if_rank_deficient(basis.shape[1], n_components)
    projected = project_blocks(working_blocks, basis)
    factors = to_host(projected.factors)
    start = solve_hogsvd_from_grams(working_blocks, factors.mT @ factors)
    # Errors in a weak component grow with the square of the strongest one's relative size.
    if (
        can_cast_blocks_to_float64(blocks)
        and np.linalg.cond(start.shared) ** 2 > _MAX_FLOAT32_SQUARED_CONDITION
    ):
        shared, specific, convergence = _fit_sca_ind(
            list(map(to_float64, blocks)), len(start.shared), tol, max_iter, callback
        )
        specific = [cast(matrix, prototype.dtype) for matrix in specific]
        return cast(shared, prototype.dtype), specific, convergence
    shared, specific, convergence = optimize_subspace(
        working_blocks,
        trailing_eigenpairs,
        projected,
        start,
        tol=tol,
        max_iter=max_iter,
        callback=callback,
    )
    shared, specific = _sort_components(shared, specific)
    if compressed is None:
        return shared, specific, convergence
    if compressed.block_factorizations:
        specific = list(map(_expand_specific, compressed.block_factorizations, specific))
    shared = convert_like(compressed.expand_shared(shared), prototype)
    return shared, [convert_like(matrix, prototype) for matrix in specific], convergence


@entry_point
def sca_ind(
    blocks: Any,
    n_components: int,
    *,
    shared: Shared,
    tol: float | None = None,
    max_iter: int = 10_000,
    callback: Callback | None = None,
) -> SCAIndResult:
    """Compute the least-squares fit in which each block's `specific` columns are orthogonal.

    For blocks X_k with shared columns::

        minimize  sum_k ||X_k - U_k diag(d_k) V^T||^2   such that  U_k^T U_k = I

    Newton's method finds the components within the span of `shared`, and passes over the blocks
    improve that span. The start is the `hogsvd`; for two blocks that is the adapted GSVD, and
    already the solution. `shared` carries the scale, and the stacked `specific` is orthonormal.

    Parameters
    ----------
    blocks : list of two or more real matrices
        Arrays, sparse matrices, tables or stored data sets; also a dict of them, or a MuData.
    n_components : int
        With three or more blocks, at most the length of any block's other axis.
    shared : "rows" or "columns"
        The axis that the blocks have in common.
    tol : float, optional
    max_iter : int
        Stop when a pass would rotate no principal axis of `shared` out of its span by more than
        `tol` radians (1e-9) or rounding error, or after `max_iter` Newton steps.
    callback : callable, optional
        Called with a `Progress` after each pass.

    Returns
    -------
    SCAIndResult
        `shared` is V, and `specific` holds each U_k diag(d_k).

    References
    ----------
    Timmerman, M. E. and Kiers, H. A. L. (2003). Four simultaneous component models for the
    analysis of multivariate time series from more than one subject to model intraindividual and
    interindividual differences. Psychometrika 68, 105-121.

    Examples
    --------
    >>> blocks = [[[3.0, 0.0], [0.0, 1.0]], [[4.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 0.0]]]
    >>> sca_ind(blocks, 2, shared="columns").explained.round(2)
    array([[0.9 , 0.1 ],
           [0.94, 0.06],
           [0.  , 1.  ]])
    """
    n_components = check_count("n_components", n_components)
    max_iter = check_count("max_iter", max_iter)
    tol = check_tolerance(tol, 1e-9)
    linked_blocks = validate_linked_blocks(blocks, shared, real=True, min_blocks=2)
    other_axis = "columns" if shared == "rows" else "rows"
    for index, block in enumerate(linked_blocks):
        if len(linked_blocks) > 2 and block.shape[0] < min(n_components, block.shape[1]):
            raise ValueError(
                f"blocks[{index}] has {block.shape[0]} {other_axis}, too few for {n_components} "
                "orthogonal components. Decrease n_components, or use sca or hogsvd."
            )
    scaled_blocks, scale_factor = rescale_blocks(linked_blocks)
    if len(scaled_blocks) > 2:
        shared_side, specific, convergence = _fit_sca_ind(
            scaled_blocks, n_components, tol, max_iter, callback
        )
    else:
        shared_side, specific, *_ = compute_hogsvd_factors(scaled_blocks, n_components, callback)
        shared_side, specific = _sort_components(shared_side, specific)
        convergence = Convergence(True, 0, StaticString("loss"))
    warn_if_not_converged(convergence, "sca_ind")
    components = finalize_components(scaled_blocks, shared_side, specific, (scale_factor, 1))
    return SCAIndResult(*components, convergence)
