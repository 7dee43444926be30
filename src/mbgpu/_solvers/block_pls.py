"""One component of sparse multi-block PLS, for a batch of values of `keep`.

A block's inner estimate is the design-weighted sum of the other blocks' scores. Its weights are its
soft-thresholded covariances with that estimate. The problems of a batch share their blocks, so an
update is two matrix products and a selection. The state holds only the scores, which are much
shorter than the weights of a wide block.
"""

import functools
import math
from typing import Any, NamedTuple

from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, is_array, jit_compile
from mbgpu._backends.arrays import compute_row_dots, get_eps, to_single
from mbgpu._backends.loop import run_cond
from mbgpu._linalg.operators import LinearOperator
from mbgpu._types import Array

# Candidate features beyond those needed, since float32 may rank some in the wrong order.
N_EXTRA_CANDIDATES = 8


class Sparsity(NamedTuple):
    """The number of nonzero weights of one block, in each problem of a batch."""

    n_nonzero: Array  # (batch, 1)
    ranks: Array  # arange(min(max(n_nonzero) + 1, features))
    float32_columns: Array | None  # A copy of a wide block, to preselect candidate features


class DeflatedBlock(NamedTuple):
    """A block X without its previous components."""

    columns: Array | LinearOperator  # X^T as a (features, samples) array, or X as an operator
    noise_norm: float  # The norm of the rounding errors in X
    mean_sum_of_squares: float  # Per column, before deflation
    sparsity: Sparsity | None = None  # None keeps all features.


class Problem(NamedTuple):
    blocks: list[DeflatedBlock]  # The response is the last.
    design: list[list[float]]
    tol: float


class State(NamedTuple):
    loss: Array  # (batch,): the largest squared change of scores in the last sweep, minus its limit
    done: Array  # (batch,), bool
    scores: list[Array]  # (batch, samples) for each block


class Weights(NamedTuple):
    """Each row of `values * factors` is a unit vector, or zero."""

    values: Array  # (batch, features), or (batch, candidates)
    candidate_indices: Array | None  # (batch, candidates): the features that `values` belong to
    factors: Array  # (batch, 1)


def compute_column_products(vectors: Array, columns: Any) -> Array:
    """Return X^T z for each row z of `vectors`. A stack of `columns` has one X^T per row."""
    if not is_array(columns):
        return columns.rmatmat(vectors.mT).mT
    return vectors @ columns.mT if columns.ndim == 2 else (columns @ vectors[:, :, None])[:, :, 0]


def _combine_columns(weights: Array, columns: Any) -> Array:
    """Return X w for each row w of `weights`. A stack of `columns` has one X^T per row."""
    if not is_array(columns):
        return columns.matmat(weights.mT).mT
    return weights @ columns if columns.ndim == 2 else (weights[:, None, :] @ columns)[:, 0, :]


def _gather_columns(columns: Any, candidate_indices: Array | None) -> Any:
    """Return each problem's candidates as (batch, candidates, samples), or all of `columns`."""
    if candidate_indices is None:
        return columns
    xp = get_namespace(candidate_indices)
    gathered = xp.take(columns, xp.reshape(candidate_indices, (-1,)), axis=0)
    return xp.reshape(gathered, (*candidate_indices.shape, -1))


def compute_scores(weights: Weights, columns: Any) -> Array:
    """Return X w for each problem. `columns` may hold training or test samples."""
    candidates = _gather_columns(columns, weights.candidate_indices)
    return weights.factors * _combine_columns(weights.values, candidates)


def _soft_threshold(
    values: Array, candidate_indices: Array | None, sparsity: Sparsity, tolerance: Array
) -> Array:
    """Shrink each row of `values` by its (n_nonzero + 1)-th largest magnitude.

    A row with no magnitude above `tolerance` becomes zero.
    """
    xp = get_namespace(values)
    tie_factor = 1 + get_eps(values) ** 0.75
    magnitudes = get_backend(values).find_largest_magnitudes(values, sparsity.ranks.shape[0])
    at_rank = xp.where(sparsity.ranks == sparsity.n_nonzero, magnitudes, 0.0)
    threshold = tie_factor * xp.sum(at_rank, axis=1, keepdims=True)
    largest = magnitudes[:, :1]
    threshold = xp.where(largest > tolerance, threshold, largest)
    shrunk = values - xp.minimum(xp.maximum(values, -threshold), threshold)
    is_tied = (largest > tolerance) & (largest <= threshold)

    def keep_first_tied_feature() -> Array:
        """Duplicate features leave no value above the threshold, so select the lowest index."""
        indices = candidate_indices
        if indices is None:
            indices = xp.arange(values.shape[1], device=device(values))
        tied_indices = xp.where(tie_factor * xp.abs(values) >= largest, indices, xp.max(indices))
        is_first = indices == xp.min(tied_indices, axis=1, keepdims=True)
        return xp.where(is_tied & is_first, values, shrunk)

    return run_cond(xp.any(is_tied), keep_first_tied_feature, lambda: shrunk)


def _update_block(block: DeflatedBlock, inner_estimate: Array) -> tuple[Weights, Array]:
    """Return the weights and scores of `block`. They are zero if its rank is exhausted."""
    backend = get_backend(inner_estimate)
    xp = get_namespace(inner_estimate)
    sparsity = block.sparsity
    candidate_indices = None
    if sparsity is not None and sparsity.float32_columns is not None:
        candidate_indices = backend.find_largest_indices(
            to_single(inner_estimate) @ sparsity.float32_columns.mT,
            sparsity.ranks.shape[0] + N_EXTRA_CANDIDATES,
        )
    columns = _gather_columns(block.columns, candidate_indices)
    values = compute_column_products(inner_estimate, columns)
    estimate_norms = xp.sqrt(backend.compute_row_dots(inner_estimate, inner_estimate))[:, None]
    tolerance = block.noise_norm * estimate_norms
    if sparsity is not None:
        values = _soft_threshold(values, candidate_indices, sparsity, tolerance)
        tolerance = 0.0
    norms = xp.sqrt(backend.compute_row_dots(values, values))[:, None]
    factors = 1 / xp.where(norms > tolerance, norms, math.inf)
    scores = _combine_columns(values, columns)
    scores *= factors
    return Weights(values, candidate_indices, factors), scores


def _compute_inner_estimate(design: list[list[float]], scores: list[Array], index: int) -> Array:
    """Return the sum of `design[index][k] * scores[k]` over all blocks k other than `index`."""
    first, *others = (k for k in range(len(scores)) if k != index)
    estimate = design[index][first] * scores[first]
    for k in others:
        estimate += design[index][k] * scores[k]
    return estimate


@jit_compile
def init(scores: list[Array]) -> State:
    """Return the state with these initial `scores`."""
    xp = get_namespace(scores[0])
    loss = xp.zeros_like(scores[0][:, 0])
    return State(loss, loss > 0, scores)


def step(problem: Problem, state: State) -> State:
    """Run one sweep: update each block in sequence, from the latest scores of the others."""
    xp = get_namespace(state.loss)
    backend = get_backend(state.loss)
    squared_rounding = (100 * get_eps(state.loss)) ** 2
    scores = list(state.scores)
    excesses = []
    for index, block in enumerate(problem.blocks):
        _, new_scores = _update_block(block, _compute_inner_estimate(problem.design, scores, index))
        change = new_scores - scores[index]
        scores[index] = new_scores
        squared_norms = backend.compute_row_dots(new_scores, new_scores)
        # `limit` is the squared change of the scores that a squared change of `tol` in the
        # weights causes.
        typical = block.mean_sum_of_squares
        scale = xp.where(squared_norms < typical, squared_norms, typical)
        limit = problem.tol * scale + squared_rounding * squared_norms
        excesses.append(backend.compute_row_dots(change, change) - limit)
    loss = functools.reduce(xp.maximum, excesses)
    return State(loss, loss <= 0, scores)


def build_result(state: State, problem: Problem) -> tuple[list[Array], list[Weights]]:
    """Return each block's scores and weights after one more sweep."""
    scores = list(state.scores)
    weights = []
    for index, block in enumerate(problem.blocks):
        inner_estimate = _compute_inner_estimate(problem.design, scores, index)
        block_weights, scores[index] = _update_block(block, inner_estimate)
        weights.append(block_weights)
    return scores, weights


@jit_compile
def compute_objective(scores: list[Array], design: list[list[float]]) -> Array:
    """Return the sum over pairs of blocks of their scores' inner product, weighted by `design`."""
    return sum(
        compute_row_dots(block_scores, _compute_inner_estimate(design, scores, index))
        for index, block_scores in enumerate(scores)
    )
