"""The higher-order GSVD (Ponnapalli et al. 2011; Kempf, Goulart and Duncan 2021).

    X_k = U_k diag(s_k) V^T,  with one V for all blocks

1. Reduce the blocks to R x R matrices, in the span of their leading simultaneous components.
2. Solve: rotate those by the eigenvectors of `sum_k inv(Q_k^H Q_k + 0.001 I)`.
3. Expand the shared and the specific factors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import entry_point, get_backend, get_namespace, jit_compile, to_numpy
from mbgpu._backends.arrays import (
    conj,
    convert_like,
    get_eps,
    is_solved_on_host,
    real,
    to_device,
    to_double,
)
from mbgpu._blocks import Block, VStackBlock, rescale_blocks, validate_linked_blocks
from mbgpu._linalg.compression import (
    compress_blocks,
    compute_products_and_grams,
    expand_components,
    factorize_products,
)
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._solvers.hogsvd import RIDGE, HOGSVDSolution, solve_hogsvd, sort_by_distinctiveness
from mbgpu._types import Array, Callback, Shared, warn_if_rank_deficient
from mbgpu._validation.arguments import check_count
from mbgpu.methods.components import finalize_components
from mbgpu.methods.gsvd import GSVDResult, gsvd


class HOGSVDResult(NamedTuple):
    """The result of `hogsvd`, the most common component first.

    Attributes
    ----------
    shared : (length of the shared axis, components)
    specific : list of (length of block k's other axis, components)
    explained : (blocks, components)
        As in `Components`.
    distinctiveness : (components,)
        The eigenvalues, rescaled: 0 for a component that is equally strong in all blocks, and 1
        for one that is in a single block.
    """

    shared: Array
    specific: list[Array]
    explained: Array
    distinctiveness: Array


def _should_compress(blocks: Sequence[Block], n_components: int | None) -> bool:
    """Return whether `n_components` is so large that compression saves products with the data."""
    min_dimension, max_dimension = sorted(VStackBlock(blocks).shape)
    threshold = max(min(min_dimension / 2, 16), min_dimension / 8)
    return max_dimension > 2 * min_dimension and (n_components is None or n_components > threshold)


def _move_to_solver_device(matrices: Array) -> Array:
    """Move the (K, R, R) `matrices` to the host if they are small or the device lacks float64."""
    use_host = is_solved_on_host(matrices, ndim=3) or not get_backend(matrices).has_float64(
        matrices
    )
    return to_numpy(matrices) if use_host else matrices


@jit_compile
def _convert_gsvd(result: GSVDResult) -> HOGSVDSolution:
    eigenvalues = sum(1 / (to_double(values) ** 2 + RIDGE) for values in (result.c, result.s))
    specific = get_namespace(result.v).stack([result.u1 * result.c, result.u2 * result.s])
    return sort_by_distinctiveness(conj(result.v), specific, eigenvalues)


def _solve_pair(factors: Array) -> HOGSVDSolution:
    """Use the GSVD for two blocks, which resolves small c and s that T loses to rounding."""
    return _convert_gsvd(gsvd(factors[0, ...], factors[1, ...]))


def solve_hogsvd_from_grams(blocks: Sequence[Block], grams: Array) -> HOGSVDSolution:
    """Solve for three or more `blocks`, from double-precision `grams` in a leading subspace."""
    proportions = (np.array([block.norm for block in blocks]) / VStackBlock(blocks).norm) ** 2
    return solve_hogsvd(
        grams, to_device(proportions, grams), tol=get_eps(blocks[0].prototype) ** 0.6
    )


def compute_hogsvd_factors(
    blocks: Sequence[Block], n_components: int | None, callback: Callback | None
) -> tuple[Array, list[Array], Array]:
    """Return `shared`, `specific` and `distinctiveness` for the result of `rescale_blocks`.

    `distinctiveness` may be on the host.
    """
    basis = compute_leading_subspace(
        VStackBlock(blocks), n_components or blocks[0].shape[1], callback
    )
    warn_if_rank_deficient(basis.shape[1], n_components)
    if len(blocks) == 2:
        block_bases, factors = factorize_products(blocks, basis)
        solution = _solve_pair(_move_to_solver_device(factors))
    else:
        block_bases, grams = compute_products_and_grams(blocks, basis)
        solution = solve_hogsvd_from_grams(blocks, to_double(_move_to_solver_device(grams)))
    shared, specific = expand_components(basis, block_bases, solution.shared, solution.specific)
    return shared, specific, solution.distinctiveness


@entry_point
def hogsvd(
    blocks: Any,
    n_components: int | None = None,
    *,
    shared: Shared,
    callback: Callback | None = None,
) -> HOGSVDResult:
    """The GSVD's extension to three or more blocks, which finds the subspace common to all.

    For blocks X_k with shared columns::

        X_k = U_k diag(s_k) V^T,  with one V for all blocks

    The blocks are truncated by `sca` and rotated by the eigenvectors of
    `sum_k inv(Q_k^H Q_k + 0.001 I)`, where Q_k is block k's part of the orthonormalized stack.
    Whichever axis is shared, `shared` carries the scale and the stacked `specific` is orthonormal.

    Parameters
    ----------
    blocks : list of two or more matrices
        Arrays, sparse matrices, tables or stored data sets; also a dict of them, or a MuData.
    n_components : int, optional
        Defaults to the rank of the concatenated blocks.
    shared : "rows" or "columns"
        The axis that the blocks have in common.
    callback : callable, optional
        As in `sca`.

    Returns
    -------
    HOGSVDResult
        `shared` is V, and `specific` holds each U_k diag(s_k).

    References
    ----------
    Ponnapalli, S. P., Saunders, M. A., Van Loan, C. F. and Alter, O. (2011). A higher-order
    generalized singular value decomposition for comparison of global mRNA expression from multiple
    organisms. PLoS ONE 6(12), e28072.

    Kempf, I., Goulart, P. J. and Duncan, S. R. (2021). A higher-order generalized singular value
    decomposition for rank deficient matrices. arXiv:2102.09822.

    Examples
    --------
    >>> blocks = [[[1.0, 0.0], [0.0, 2.0]], [[1.0, 0.0]], [[1.0, 0.0]]]
    >>> hogsvd(blocks, shared="columns").distinctiveness.round(6)
    array([0., 1.])
    """
    if n_components is not None:
        n_components = check_count("n_components", n_components)
    scaled_blocks, scale_factor = rescale_blocks(
        validate_linked_blocks(blocks, shared, min_blocks=2)
    )
    if _should_compress(scaled_blocks, n_components):
        compressed = compress_blocks(scaled_blocks)
        shared_factor, specific, distinctiveness = compute_hogsvd_factors(
            compressed.to_blocks(scaled_blocks), n_components, callback
        )
        shared_factor = compressed.expand_shared(shared_factor)
        specific = compressed.expand_specific(specific)
    else:
        shared_factor, specific, distinctiveness = compute_hogsvd_factors(
            scaled_blocks, n_components, callback
        )
    components = finalize_components(scaled_blocks, shared_factor, specific, (scale_factor, 1))
    return HOGSVDResult(*components, convert_like(distinctiveness, real(shared_factor)))
