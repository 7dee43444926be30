"""PLS between two compositions (double log-contrast PLS).

1. Check the arguments, and center each block, rescaled so that its squares stay in range.
2. Reduce each block to the coordinates in which it is cheapest, and form the cross-product.
3. Solve for one pair of weights after another.
4. Expand the weights to scores and loadings.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mbgpu._backends import (
    check_memory_requirement,
    differentiable_entry_point,
    get_backend,
    jit_compile,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import cast, reciprocal_or_zero, to_host
from mbgpu._backends.thread_pool import use_thread_pool
from mbgpu._blocks import Block, rescale_blocks, validate_blocks
from mbgpu._blocks.base import fits_memory_budget
from mbgpu._blocks.runner import LOCAL_RUNNER
from mbgpu._blocks.views import (
    can_cast_blocks_to_float64,
    can_cast_to_float64,
    rescale_array,
    to_float64,
)
from mbgpu._linalg.centering import CenteredBlock, center_block
from mbgpu._linalg.operators import DenseOperator
from mbgpu._linalg.pls_reduction import ReducedPLSBlock, compute_cross_product, reduce_block
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.pls import ConstrainedBlock, Problem, Solution, solve_simpls
from mbgpu._types import Array, Callback, warn_if_rank_deficient
from mbgpu._validation.arguments import check_choice, check_count

CONSTRAINTS = ("auto", "both", "x")
NO_COVARIANCE_MESSAGE = "x and y have zero covariance: one is constant, or they are uncorrelated."
# Above this ratio of the first to the smallest covariance, a float32 fit is repeated in float64.
# The cross-product's rounding error is eps times the first covariance, in every component.
_MAX_FLOAT32_COVARIANCE_RATIO = 1e4
# Above this many entries of the reduced cross-product, BLAS keeps its threads.
_MAX_THREAD_POOL_CROSS_SIZE = 300_000


class PLSResult(NamedTuple):
    """A PLS model. Z and V are the column-centered log-ratios (or values) of x and y.

    Attributes
    ----------
    x_weights, y_weights : (parts, components)
        Unit vectors a and b. Those of a composition sum to zero.
    x_scores, y_scores : (samples, components)
        Z @ a and V @ b.
    covariances : (components,)
        The covariance of each pair of scores, with divisor n - 1.
    r2x, r2y : (components,)
        The fractions of the sums of squares of Z and V that each x score explains.
    x_loadings, y_loadings : (parts, components)
        The regressions of Z and V on the x scores.
    x_means, y_means : (parts,)
        The column means that were removed. New samples are predicted, as log-ratios, by
        `(clr(x) - x_means) @ x_weights @ y_loadings.T + y_means`.
    """

    x_weights: Array
    y_weights: Array
    x_scores: Array
    y_scores: Array
    covariances: Array
    r2x: Array
    r2y: Array
    x_loadings: Array
    y_loadings: Array
    x_means: Array
    y_means: Array


class CenteredPair(NamedTuple):
    """The centered blocks of one model."""

    x: CenteredBlock
    y: CenteredBlock
    logratios: Sequence[bool]  # Whether x and y are compositions
    constrain_y: bool  # Whether the y scores must be uncorrelated too


@differentiable_entry_point
def compositional_pls(
    x: Any,
    y: Any,
    n_components: int,
    constraint: Literal["auto", "both", "x"] = "auto",
    compositional: Literal["both", "x", "y", "none"] = "both",
    callback: Callback | None = None,
) -> PLSResult:
    """Pairs of log-contrasts of x and y with the greatest covariance.

    With Z and V the column-centered log-ratios, component h has the unit weights a and b that::

        maximize cov(Z a, V b),  with Z a uncorrelated with Z a_1, ..., Z a_(h-1)
                                 and V b uncorrelated with V b_1, ..., V b_(h-1)

    That is equation (2) of the paper on PLS for compositions.

    Parameters
    ----------
    x, y : (samples, parts) arrays
        Positive counts, percentages or proportions. A non-compositional `y` may be a vector.
    n_components : int
        If fewer exist, those are returned, with a `RankWarning`.
    constraint : "auto", "both" or "x"
        "both" is the paper's model, in which the rank of y limits the components. "x" leaves the
        y scores free, which is de Jong's SIMPLS and allows as many as x has rank. "auto" is "both"
        if y is a composition with enough parts for `n_components`, and otherwise "x".
    compositional : "both", "x", "y" or "none"
        Which blocks are compositions. The others are only centered.
    callback : callable, optional
        Called with a `Progress` after each component.

    Returns
    -------
    PLSResult
        The weights, scores, loadings and means, with the covariances and explained fractions.

    Notes
    -----
    It works under `jax.jit` and `jax.vmap`, and has gradients in JAX and PyTorch. There the full
    (parts of x, parts of y) cross-product is formed, a component that does not exist is zero, and
    a part without a logarithm gives NaN.

    References
    ----------
    *Partial Least Squares for compositional data applied to soil texture and grape composition*.

    de Jong, S. (1993). SIMPLS: an alternative approach to partial least squares regression.
    *Chemometrics and Intelligent Laboratory Systems* 18, 251-263.

    Examples
    --------
    >>> x, y = [[1.0, 9.0], [5.0, 5.0], [9.0, 1.0]], [[2.0, 1.0], [1.0, 1.0], [1.0, 2.0]]
    >>> compositional_pls(x, y, 1).y_weights[:, 0].round(4)
    array([-0.7071,  0.7071])
    """
    n_components = check_count("n_components", n_components)
    check_choice("constraint", constraint, CONSTRAINTS)
    check_choice("compositional", compositional, ("both", "x", "y", "none"))
    # An estimator passes centered blocks, and restores their scale itself.
    is_centered = isinstance(x, CenteredBlock)
    if is_centered:
        blocks = [x.block, y.block]
    else:
        blocks = validate_blocks({"x": x, "y": y}, "rows", real=True, vectors=("y",))
    logratios = [compositional in ("both", name) for name in ("x", "y")]
    check_shapes(blocks, logratios, n_components)
    constrain_y = should_constrain_y(constraint, blocks, logratios, n_components)
    with use_thread_pool(blocks[0].prototype, _count_thread_pool_values(blocks, logratios)):
        if is_centered:
            return _fit_pair(CenteredPair(x, y, logratios, constrain_y), n_components, callback)
        store_logratios = fits_memory_budget(*blocks)
        x_centered, x_scale = _rescale_and_center(blocks[0], "x", logratios[0], store_logratios)
        y_centered, y_scale = _rescale_and_center(blocks[1], "y", logratios[1], store_logratios)
        pair = CenteredPair(x_centered, y_centered, logratios, constrain_y)
        result = restore_scales(_fit_pair(pair, n_components, callback), x_scale, y_scale)
    runner = blocks[1].runner if blocks[0].runner is LOCAL_RUNNER else blocks[0].runner
    return result._replace(
        x_scores=runner.wrap_result(result.x_scores), y_scores=runner.wrap_result(result.y_scores)
    )


def _count_thread_pool_values(blocks: Sequence[Block], logratios: Sequence[bool]) -> int:
    """Return the number of log-ratios to compute, or 0 if BLAS needs the cores for the solver."""
    n_samples, n_x_features = blocks[0].shape
    n_y_features = blocks[1].shape[1]
    if min(n_samples, n_x_features) * min(n_samples, n_y_features) > _MAX_THREAD_POOL_CROSS_SIZE:
        return 0
    return n_samples * (n_x_features * logratios[0] + n_y_features * logratios[1])


def _rescale_and_center(
    block: Block, name: str, logratio: bool, store_logratios: bool
) -> tuple[CenteredBlock, float]:
    """Return the centered `block / scale`, whose squares are in range, and `scale`."""
    scale = 1.0
    if not logratio:
        block.check_finite(name)
        (block,), scale = rescale_blocks([block])
    return center_block(block, name, logratio=logratio, store_logratios=store_logratios), scale


def should_constrain_y(
    constraint: str, blocks: Sequence[Block], logratios: Sequence[bool], n_components: int
) -> bool:
    """Return whether `constraint` resolves to "both", so that the y scores are uncorrelated too."""
    if constraint != "auto":
        return constraint == "both"
    n_samples, n_x_features = blocks[0].shape
    max_components = min(n_components, n_samples - 1, n_x_features - logratios[0])
    return logratios[1] and max_components < blocks[1].shape[1]


def check_shapes(blocks: Sequence[Block], logratios: Sequence[bool], n_components: int) -> None:
    """Raise if x or y has too few samples or parts, or if the fit exceeds the device's memory."""
    n_samples = blocks[0].shape[0]
    feature_counts = [block.shape[1] for block in blocks]
    if n_samples < 2:
        raise ValueError("x and y must have at least two samples (rows), but have 1 sample.")
    for name, n_features, logratio in zip("xy", feature_counts, logratios, strict=True):
        if logratio and n_features < 2:
            raise ValueError(
                f"{name} has one column, but a composition needs at least two parts. "
                "Name the blocks that are compositions with compositional=."
            )
    n_x_coordinates, n_y_coordinates = (
        n_features if requires_static_shapes() else min(n_features, n_samples)
        for n_features in feature_counts
    )
    n_values = 3 * n_x_coordinates * n_y_coordinates
    n_values += 2 * min(n_components, n_x_coordinates) * (n_samples + sum(feature_counts))
    check_memory_requirement(n_values, blocks[0].prototype, "drop rare parts")


def _fit_pair(pair: CenteredPair, n_components: int, callback: Callback | None) -> PLSResult:
    """Return the components that exist, computed in float64 if float32 cannot resolve them."""
    blocks = [pair.x.block, pair.y.block]
    if requires_static_shapes():
        if all(can_cast_to_float64(block.prototype) for block in blocks):
            return _decompose_in_float64(pair, n_components, callback)
        return decompose_pair(pair, n_components, callback)
    result = decompose_pair(pair, n_components, callback)
    rank = int(np.count_nonzero(to_numpy(result.r2x) > 0))
    if not rank:
        raise ValueError(NO_COVARIANCE_MESSAGE)
    if rank < n_components:
        max_x_rank = min(pair.x.block.shape[1] - pair.logratios[0], pair.x.block.shape[0] - 1)
        max_y_rank = pair.y.block.shape[1] - pair.logratios[1]
        is_limited_by_y = pair.constrain_y and rank == max_y_rank < max_x_rank
        hint = ' With constraint="x", y does not limit them.' if is_limited_by_y else ""
        warn_if_rank_deficient(rank, n_components, hint)
        *component_arrays, x_means, y_means = result
        truncated = [array[..., :rank] for array in component_arrays]
        result = PLSResult._make([*truncated, x_means, y_means])
    if rank > 1 and can_cast_blocks_to_float64(blocks):
        magnitudes = abs(to_host(result.covariances))
        if magnitudes[0] > _MAX_FLOAT32_COVARIANCE_RATIO * magnitudes.min():
            return _decompose_in_float64(pair, rank, callback)
    return result


def _decompose_in_float64(
    pair: CenteredPair, n_components: int, callback: Callback | None
) -> PLSResult:
    """Run `decompose_pair` in float64, and cast the result back to the dtype of `pair`."""
    x, y = (
        CenteredBlock(to_float64(centered.block), centered.means, centered.noise_norm, None)
        for centered in (pair.x, pair.y)
    )
    result = decompose_pair(pair._replace(x=x, y=y), n_components, callback)
    return PLSResult._make(cast(array, pair.x.means.dtype) for array in result)


def decompose_pair(
    pair: CenteredPair, n_components: int, callback: Callback | None = None
) -> PLSResult:
    """Reduce, solve and expand. Components beyond the rank are zero or omitted."""
    x, y = reduce_pair(pair, n_components)
    cross_product = compute_cross_product(x, y)
    solution = solve_reduced_pair(
        x, y, cross_product, n_components, pair.constrain_y, callback=callback
    )
    if x.gram_factor is None:
        x_scores = solution.x_products
    else:
        x_scores = x.operator.matmat(solution.x_weights)
    y_scores = y.operator.matmat(solution.y_weights)
    x_vectors, y_vectors, sums_of_squares = _append_loadings(solution, x_scores, cross_product)
    component_arrays = _finalize_components(
        [x.expand(x_vectors), y.expand(y_vectors)],
        [x_scores, y_scores],
        sums_of_squares,
        [pair.x.block.norm, pair.y.block.norm],
    )
    return PLSResult._make([*component_arrays, pair.x.means, pair.y.means])


def reduce_pair(
    pair: CenteredPair, n_components: int, *, resampling: bool = False
) -> tuple[ReducedPLSBlock, ReducedPLSBlock]:
    """Return x and y in the coordinates that are cheapest for one fit, or for `resampling`."""
    x = reduce_block(
        pair.x,
        logratio=pair.logratios[0],
        n_components=n_components,
        n_other_features=pair.y.block.shape[1],
        resampling=resampling,
    )
    y = reduce_block(
        pair.y,
        logratio=pair.logratios[1],
        n_components=n_components if pair.constrain_y else 0,
        n_other_features=pair.x.block.shape[1],
        resampling=resampling,
    )
    return x, y


def solve_reduced_pair(
    x: ReducedPLSBlock,
    y: ReducedPLSBlock,
    cross_product: Array,
    n_components: int,
    constrain_y: bool,
    *,
    sample_counts: Array = None,
    callback: Callback | None = None,
) -> Solution:
    """Run SIMPLS on one `cross_product`, or on a stack of them with `sample_counts`.

    Problem b of a stack has sample i `sample_counts[b, i]` times.
    """
    n_steps = min(n_components, x.max_rank)
    if constrain_y or y.max_rank == 0:
        n_steps = min(n_steps, y.max_rank)
    blocks = [
        ConstrainedBlock(
            block.operator if block.gram_factor is None else DenseOperator(block.gram_factor),
            block.score_tolerance,
            sample_counts,
        )
        for block in ([x, y] if constrain_y else [x])
    ]
    return solve_simpls(
        Problem(blocks, n_steps),
        cross_product,
        [x.null_vector, y.null_vector],
        n_components=n_components if requires_static_shapes() else max(n_steps, 1),
        n_operator_rows=(x.samples if x.gram_factor is None else x.gram_factor).shape[0],
        callback=callback,
    )


@jit_compile
def _append_loadings(solution: Solution, x_scores: Array, cross_product: Array) -> list[Array]:
    """Return [weights, loadings] as one matrix each for x and y, and the x scores' squared norms.

    The loadings are the regression coefficients on `x_scores`.
    """
    backend = get_backend(cross_product)
    sums_of_squares = backend.compute_row_dots(x_scores.mT, x_scores.mT)
    factors = reciprocal_or_zero(sums_of_squares)
    x_loadings = solution.x_normal_products * factors
    y_loadings = cross_product.mT @ solution.x_weights * factors
    return [
        backend.xp.concat([solution.x_weights, x_loadings], axis=1),
        backend.xp.concat([solution.y_weights, y_loadings], axis=1),
        sums_of_squares,
    ]


@jit_compile
def _finalize_components(
    vectors: list[Array], scores: list[Array], sums_of_squares: Array, block_norms: list[float]
) -> list[Array]:
    """Return the fields of `PLSResult` except the means, with each x weight's largest entry > 0.

    `vectors` holds the [weights, loadings] matrices of x and y, and `sums_of_squares` the squared
    norms of the x scores.
    """
    backend = get_backend(sums_of_squares)
    n_samples, n_components = scores[0].shape
    signs = compute_column_signs(backend.stop_gradient(vectors[0][:, :n_components]))
    loadings = [matrix[:, n_components:] * signs for matrix in vectors]
    explained_ratios = [
        sums_of_squares * backend.compute_row_dots(matrix.mT, matrix.mT) / (norm + (norm == 0)) ** 2
        for matrix, norm in zip(loadings, block_norms, strict=True)
    ]
    weights_and_scores = [matrix[:, :n_components] * signs for matrix in (*vectors, *scores)]
    covariances = backend.compute_row_dots(scores[0].mT, scores[1].mT) / (n_samples - 1)
    return [*weights_and_scores, covariances, *explained_ratios, *loadings]


def restore_scales(result: PLSResult, x_scale: float, y_scale: float) -> PLSResult:
    """Convert the `result` for `x / x_scale` and `y / y_scale` to that for x and y."""
    if isinstance(x_scale, float) and isinstance(y_scale, float) and x_scale == y_scale == 1:
        return result
    return result._replace(
        x_scores=rescale_array(result.x_scores, x_scale),
        y_scores=rescale_array(result.y_scores, y_scale),
        covariances=rescale_array(rescale_array(result.covariances, x_scale), y_scale),
        y_loadings=rescale_array(result.y_loadings, y_scale / (x_scale + (x_scale == 0))),
        x_means=rescale_array(result.x_means, x_scale),
        y_means=rescale_array(result.y_means, y_scale),
    )
