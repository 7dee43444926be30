"""The common result of the multi-block methods, and its explained fractions."""

from collections.abc import Sequence
from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import (
    clip_below,
    compute_row_dots,
    conj,
    eye,
    get_eps,
    get_real_diagonal,
    real,
    to_host,
)
from mbgpu._backends.loop import run_cond
from mbgpu._blocks import Block, DenseBlock, VStackBlock
from mbgpu._blocks.runner import LOCAL_RUNNER
from mbgpu._blocks.views import apply_scale_factors, split_scale_factor
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._types import Array

type ScaleFactors = tuple[float, ...]  # The result of `split_scale_factor`


class Components(NamedTuple):
    """Block k is about `shared @ specific[k].T` for shared rows, or its transpose for columns.

    Attributes
    ----------
    shared : (length of the shared axis, components)
    specific : list of (length of block k's other axis, components)
    explained : (blocks, components)
        The fraction of block k's sum of squares that component j accounts for. A row adds up to
        the block's fit, 1 - residual / total. Where the components' terms are orthogonal, each
        has its own sum of squares; two that overlap share the overlap in proportion to those.
    """

    shared: Array
    specific: list[Array]
    explained: Array


def split_fit(term_products: Array, fit: float | None = None) -> Array:
    """Divide a block's `fit` among its R terms, given their (..., R, R) inner products.

    `fit` defaults to the sum of `term_products`, which is correct for any least-squares model. All
    contributions are nonnegative, and that of a zero term is zero.
    """
    xp = get_namespace(term_products)
    diagonal = get_real_diagonal(term_products)
    pair_sums = diagonal[..., None] + diagonal[..., None, :]
    overlaps = xp.sum(2 * term_products / xp.where(pair_sums > 0, pair_sums, 1), axis=-1)
    contributions = clip_below(diagonal * overlaps, 0)
    total = xp.sum(contributions, axis=-1, keepdims=True)
    if fit is None:
        total_fit = clip_below(xp.sum(term_products, axis=(-2, -1)), 0)[..., None]
    else:
        total_fit = max(fit, 0)
    return contributions / xp.where(total > 0, total, 1) * total_fit


def _compute_term_sums_of_squares(shared: Array, specific: Sequence[Array]) -> Array:
    """Return the sum of squares of each term, with shape (n_blocks, n_components)."""
    squared_norms = [compute_row_dots(factor.mT, factor.mT) for factor in specific]
    return get_namespace(shared).stack(squared_norms) * compute_row_dots(shared.mT, shared.mT)


def _compute_device_term_products(shared: Array, specific: Sequence[Array]) -> Array:
    xp = get_namespace(shared)
    gram = DenseBlock(shared).compute_gram()
    squared_norms = get_real_diagonal(gram)
    identity = eye(gram.shape[0], squared_norms)

    def compute_oblique_products() -> Array:
        return real(gram * xp.stack([DenseBlock(factor).compute_gram() for factor in specific]))

    def compute_orthogonal_products() -> Array:
        return _compute_term_sums_of_squares(shared, specific)[..., None] * identity

    tolerances = 100 * get_eps(shared) * squared_norms**0.5 * squared_norms[:, None] ** 0.5
    is_orthogonal = xp.all(xp.abs(gram) * (1 - identity) <= tolerances)
    return run_cond(is_orthogonal, compute_orthogonal_products, compute_oblique_products)


def compute_term_products(shared: Array, specific: Sequence[Array]) -> Array:
    """Return the (K, R, R) inner products of the terms `outer(specific[k][:, j], shared[:, j])`.

    The result is on the host.
    """
    return to_host(_compute_device_term_products(shared, specific))


@jit_compile
def _build_components(
    shared: Array,
    specific: list[Array],
    inverse_block_norms: list[ScaleFactors],
    scale_factors: list[ScaleFactors],
    *,
    orthogonal: bool,
) -> Components:
    normalized = list(map(apply_scale_factors, specific, inverse_block_norms))
    if orthogonal:
        explained = _compute_term_sums_of_squares(shared, normalized)
    else:
        explained = split_fit(_compute_device_term_products(shared, normalized))
    signs = compute_column_signs(shared)
    shared_scale, specific_scale = scale_factors
    specific = [apply_scale_factors(factor * conj(signs), specific_scale) for factor in specific]
    return Components(apply_scale_factors(shared * signs, shared_scale), specific, explained)


def finalize_components(
    blocks: Sequence[Block],
    shared: Array,
    specific: Sequence[Array],
    scale_factors: tuple[float, float],
    *,
    orthogonal: bool = False,
) -> Components:
    """Fix the signs, compute the explained fractions, and undo the scaling of `blocks`.

    `shared` is multiplied by `scale_factors[0]`, and `specific` by `scale_factors[1]`. `orthogonal`
    asserts that the columns of `shared` are orthogonal.
    """
    inverse_block_norms = [
        split_scale_factor(1 / (block.norm + (block.norm == 0))) for block in blocks
    ]
    result = _build_components(
        shared,
        list(specific),
        inverse_block_norms,
        list(map(split_scale_factor, scale_factors)),
        orthogonal=orthogonal,
    )
    if all(block.runner is LOCAL_RUNNER for block in blocks):
        return result
    stack = VStackBlock(blocks)
    if stack.shape[0] < stack.shape[1]:
        return result._replace(shared=stack.runner.wrap_result(result.shared))
    return result._replace(specific=list(map(stack.runner.wrap_result, result.specific)))
