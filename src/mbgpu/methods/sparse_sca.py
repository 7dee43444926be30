"""Simultaneous components with sparse loadings.

    minimize  sum_k ||X_k - T P_k^T||^2   such that  T^T T = I,
    with at most keep[k, j] nonzero entries in column j of P_k

1. A dense solution is rotated on the host so that few features carry most of each component.
2. From that start, T and P are updated alternately. If all components are in the same blocks, the
   unrotated solution is a second start.
3. The best result is returned, with the weights W for which X W = T.

The selected loadings are not shrunk, and nothing is rotated afterwards. This is the USLPCA of
Adachi and Trendafilov (2016).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_backend, get_namespace, jit_compile, to_numpy
from mbgpu._backends.arrays import RANK_EPS, get_eps, reciprocal_or_zero, to_device, to_host
from mbgpu._backends.loop import run_solver
from mbgpu._blocks import Block
from mbgpu._blocks.runner import accumulate_sum
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers import sparse_loadings
from mbgpu._solvers.rotation import generate_initial_rotations
from mbgpu._solvers.rotation_steps import compute_polar_factor
from mbgpu._solvers.sparse_loadings import SparseLoadingsProblem
from mbgpu._types import Array, Callback, Convergence, ConvergenceWarning, warn

_TOL = 1e-5
_MAX_ITER = 2000
_N_ROTATION_STARTS = 8
_ROTATION_TOL = 1e-3
_ROTATION_MAX_ITER = 40
_CANDIDATES_PER_NONZERO = 3  # Features that the initial rotation considers per nonzero loading


class SparseComponents(NamedTuple):
    """Host arrays. The products of the blocks with their `weights` sum to `scores`."""

    scores: Array
    loadings: list[Array]
    weights: list[Array]
    convergence: Convergence


def _group_equal_columns(matrix: Array) -> list[Array]:
    """Return the indices of each set of equal columns."""
    labels = np.unique(matrix, axis=1, return_inverse=True)[1].ravel()
    return [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]


def _select_largest_rows(matrix: Array, n_rows: int) -> Array:
    """Return the `n_rows` rows of largest norm. Rotating the columns does not change that set."""
    return matrix[np.sort(np.argsort(-np.vecdot(matrix, matrix), kind="stable")[:n_rows])]


def _find_sparse_rotation(loadings: Sequence[Array], nonzero_counts: Array, n_starts: int) -> Array:
    """Return the rotation for which `nonzero_counts` features carry the most of each component.

    The loadings are orthonormalized first; otherwise a strong component would mask the weak ones.
    """
    stacked_loadings = np.vstack(loadings)
    offsets = np.cumsum([len(block_loadings) for block_loadings in loadings])[:-1]
    bases = np.split(compute_polar_factor(stacked_loadings), offsets)
    candidates = [
        _select_largest_rows(basis, _CANDIDATES_PER_NONZERO * n_nonzero + 1)
        for basis, n_nonzero in zip(bases, nonzero_counts.sum(axis=1), strict=True)
    ]

    def multiply_loadings(loading_rows: list[Array]) -> Array:
        return accumulate_sum(
            rows @ matrix for rows, matrix in zip(loading_rows, candidates, strict=True)
        )

    def multiply_scores(rotations: Array) -> list[Array]:
        return [rotations @ matrix.T for matrix in candidates]

    problem = SparseLoadingsProblem(
        multiply_loadings, multiply_scores, list(nonzero_counts[..., None]), _ROTATION_TOL
    )
    initial_rotations = generate_initial_rotations(stacked_loadings.shape[1], n_starts)
    state, _ = run_solver(
        sparse_loadings.step,
        problem,
        sparse_loadings.init(problem, initial_rotations),
        max_iter=_ROTATION_MAX_ITER,
        stage="sparse start",
        criterion="angle",
        use_jit=False,
    )
    # The first of nearly equal losses wins, so that rounding errors do not affect the choice.
    best_index = np.argmax(state.loss <= state.loss.min() * (1 - 1e-4))
    return compute_polar_factor(stacked_loadings.T @ np.vstack(bases) @ state.scores[best_index].T)


def _init_scores(scores: Array, loadings: Sequence[Array], nonzero_counts: Array) -> Array:
    """Return (starts, components, samples) scores. Only components of the same blocks can swap."""
    rotation = np.eye(nonzero_counts.shape[1])
    groups = _group_equal_columns(nonzero_counts > 0)
    for group in groups:
        if len(group) > 1:
            block_mask = nonzero_counts[:, group[0]] > 0
            group_loadings = [
                block_loadings[:, group] * is_present
                for block_loadings, is_present in zip(loadings, block_mask, strict=True)
            ]
            rotation[np.ix_(group, group)] = _find_sparse_rotation(
                group_loadings, nonzero_counts[:, group], _N_ROTATION_STARTS
            )
    if len(groups) == 1:
        return np.stack([scores.T, (scores @ rotation).T])
    # Spurious correlation loads a strong component's features on a component of another group,
    # which would then select them instead of its true features.
    rotated_loadings = [block_loadings @ rotation for block_loadings in loadings]
    rotation = rotation @ _find_sparse_rotation(rotated_loadings, nonzero_counts, n_starts=1)
    return (scores @ rotation).T[None]


@jit_compile
def _flatten_starts(batches: list[Array]) -> list[Array]:
    """Reshape (starts, components, n) arrays to (n, starts * components)."""
    return [get_namespace(batch).reshape(batch, (-1, batch.shape[-1])).mT for batch in batches]


@jit_compile
def _unflatten_starts(matrices: list[Array], *, n_components: int) -> list[Array]:
    return [
        get_namespace(matrix).reshape(matrix.mT, (-1, n_components, matrix.shape[0]))
        for matrix in matrices
    ]


def _build_problem(blocks: Sequence[Block], nonzero_counts: Array) -> SparseLoadingsProblem:
    """Return the problem for `blocks`, in which one pass over them serves all starts."""
    prototype = blocks[0].prototype
    n_components = nonzero_counts.shape[1]

    def multiply_loadings(loading_rows: list[Array]) -> Array:
        product = accumulate_sum(
            block.matmat(loadings)
            for block, loadings in zip(blocks, _flatten_starts(loading_rows), strict=True)
        )
        return _unflatten_starts([product], n_components=n_components)[0]

    def multiply_scores(score_rows: Array) -> list[Array]:
        (scores,) = _flatten_starts([score_rows])
        products = [block.rmatmat(scores) for block in blocks]
        return _unflatten_starts(products, n_components=n_components)

    device_counts = [
        get_backend(prototype).from_host(counts[:, None].astype(np.int64), prototype)
        for counts in nonzero_counts
    ]
    return SparseLoadingsProblem(multiply_loadings, multiply_scores, device_counts, _TOL)


def _compute_scores_and_weights(
    blocks: Sequence[Block], loadings: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """Return T = polar(X P) and the weights W with X W = T, which also score new samples."""
    block_products = [
        to_host(block.matmat(to_device(block_loadings, block.prototype)))
        for block, block_loadings in zip(blocks, loadings, strict=True)
    ]
    product = accumulate_sum(block_products)
    normalized = product * reciprocal_or_zero(np.linalg.norm(product, axis=0))
    rank = np.linalg.matrix_rank(normalized, get_eps(blocks[0].prototype) ** 0.5)
    if rank < product.shape[1]:
        raise ValueError(
            f"The features that keep selects give scores of rank {rank}, too low for "
            f"{product.shape[1]} components. Increase keep or decrease n_components."
        )
    left, singular_values, right = np.linalg.svd(product, full_matrices=False)
    inverse_root = right.T / singular_values @ right
    return left @ right, [block_loadings @ inverse_root for block_loadings in loadings]


def compute_sparse_components(
    blocks: Sequence[Block],
    score_chunks: Sequence[Array],
    dense_loadings: Sequence[Array],
    nonzero_counts: Array,
    callback: Callback | None = None,
) -> SparseComponents:
    """Fit sparse loadings to `blocks` with shared rows, starting from a dense fit.

    `score_chunks`, stacked vertically, are that fit's orthonormal scores. `nonzero_counts` is a
    (blocks, components) host array. Components with equal counts are sorted by decreasing size.
    """
    prototype = blocks[0].prototype
    problem = _build_problem(blocks, nonzero_counts)
    dense_scores = np.vstack(list(map(to_host, score_chunks)))
    initial_scores = _init_scores(dense_scores, list(map(to_host, dense_loadings)), nonzero_counts)
    state, convergence = run_solver(
        sparse_loadings.step,
        problem,
        sparse_loadings.init(problem, to_device(initial_scores, prototype)),
        max_iter=_MAX_ITER,
        stage="sparse loadings",
        criterion="angle",
        callback=callback,
        use_jit=False,
    )
    losses = to_numpy(state.loss)
    best_index = int(np.argmax(losses <= losses.min() * (1 - RANK_EPS * get_eps(prototype))))
    converged = bool(convergence.converged[best_index])
    n_iter = int(convergence.n_iter[best_index])
    if not converged:
        warn(
            f"The sparse loadings did not converge in {n_iter} steps; decrease n_components.",
            ConvergenceWarning,
        )

    loadings = [to_host(loading_rows)[best_index].T for loading_rows in state.loadings]
    sums_of_squares = np.sum(np.vstack(loadings) ** 2, axis=0)
    order = np.arange(nonzero_counts.shape[1])
    for group in _group_equal_columns(nonzero_counts):
        order[group] = group[np.argsort(-sums_of_squares[group], kind="stable")]
    loadings = [block_loadings[:, order] for block_loadings in loadings]
    scores, weights = _compute_scores_and_weights(blocks, loadings)
    signs = compute_column_signs(scores)
    return SparseComponents(
        scores * signs,
        [block_loadings * signs for block_loadings in loadings],
        [block_weights * signs for block_weights in weights],
        Convergence(converged, n_iter, "angle" if converged else "max_iter"),
    )
