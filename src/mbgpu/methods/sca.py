"""Simultaneous component analysis (Van Deun et al. 2012).

    minimize  sum_k ||X_k - T P_k^T||^2   such that  T^H T = I

Its solution is the truncated SVD of the concatenated blocks. DISCO, the HO-GSVD and SCA-IND start
from it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mbgpu._backends import differentiable_entry_point
from mbgpu._backends.arrays import conj
from mbgpu._blocks import (
    Block,
    VStackBlock,
    jit_compile_blocks,
    rescale_blocks,
    validate_linked_blocks,
)
from mbgpu._linalg.svd import compute_leading_subspace, compute_loadings_and_scores
from mbgpu._types import Array, Callback, Shared, warn_if_rank_deficient
from mbgpu._validation.arguments import check_count
from mbgpu.methods.components import Components, finalize_components


class UnrotatedSCA(NamedTuple):
    """The SCA of rescaled blocks. The fields are the arguments of `finalize_components`."""

    blocks: list[Block]
    shared: Array
    specific: list[Array]
    scale_factors: tuple[
        float, float
    ]  # The factors that undo the scaling of `shared` and `specific`


@jit_compile_blocks
def _compute_scores_and_loadings(
    blocks: Sequence[Block], right_vectors: Array
) -> tuple[Array, list[Array]]:
    return conj(right_vectors), [block.matmat(right_vectors) for block in blocks]


def compute_unrotated_sca(
    blocks: Sequence[Block], n_components: int | None, shared: Shared, callback: Callback | None
) -> UnrotatedSCA:
    """Return the SCA of validated `blocks`, whose columns are the shared axis."""
    scaled_blocks, scale_factor = rescale_blocks(blocks)
    stack = VStackBlock(scaled_blocks)
    right_vectors = compute_leading_subspace(stack, n_components or min(stack.shape), callback)
    warn_if_rank_deficient(right_vectors.shape[1], n_components)
    if shared == "rows":
        scores, block_loadings = _compute_scores_and_loadings(scaled_blocks, right_vectors)
        return UnrotatedSCA(scaled_blocks, scores, block_loadings, (1, scale_factor))
    loadings, block_scores = compute_loadings_and_scores(stack, right_vectors)
    return UnrotatedSCA(scaled_blocks, loadings, block_scores, (scale_factor, 1))


@differentiable_entry_point
def sca(
    blocks: Any, n_components: int, *, shared: Shared, callback: Callback | None = None
) -> Components:
    """The best least-squares fit of all blocks by one set of components.

    For blocks X_k with shared rows::

        minimize  sum_k ||X_k - T P_k^T||^2   such that  T^H T = I

    This is the truncated SVD U D V^T of the concatenated blocks, which are neither centred nor
    weighted. The scores U are orthonormal and the loadings V D carry the scale.

    It works under `jax.jit` and `jax.vmap`, and has first derivatives in JAX and PyTorch wherever
    the requested components are distinct. That takes a thin SVD of the concatenation. Under
    tracing, components beyond the data's rank are zero rather than omitted.

    Parameters
    ----------
    blocks : list of matrices
        Arrays, sparse matrices, tables or stored data sets; also a dict of them, or a MuData.
    n_components : int
        If it exceeds the data's rank, only that many are returned, with a `RankWarning`.
    shared : "rows" or "columns"
        The axis that the blocks have in common. The result's `shared` holds the scores for
        "rows" and the loadings for "columns"; `specific` holds the other side, block by block.
    callback : callable, optional
        Called with a `Progress` after each Lanczos pass. These are used if both axes are large.

    Returns
    -------
    Components
        `shared`, `specific` and `explained`, the largest component first.

    References
    ----------
    Van Deun, K. et al. (2012). DISCO-SCA and properly applied GSVD as swinging methods to find
    common and distinctive processes. PLoS ONE 7(5), e37840.

    Examples
    --------
    >>> sca([[[1.0, 2.0], [2.0, 4.0]], [[3.0], [6.0]]], 1, shared="rows").explained
    array([[1.],
           [1.]])
    """
    n_components = check_count("n_components", n_components)
    linked_blocks = validate_linked_blocks(blocks, shared)
    solution = compute_unrotated_sca(linked_blocks, n_components, shared, callback)
    return finalize_components(*solution, orthogonal=True)
