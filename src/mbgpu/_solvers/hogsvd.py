"""The HO-GSVD, from the blocks' Gram matrices (Kempf, Goulart and Duncan 2021).

With the stack's orthonormal factor Q split into blocks Q_k, the components are the eigenvectors of

    T = sum_k inv(Q_k^H Q_k + 0.001 I)
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    abs_squared,
    adjoint,
    compute_row_dots,
    conj,
    eye,
    reciprocal_or_zero,
)
from mbgpu._backends.loop import run_cond
from mbgpu._linalg.triangular import invert_lower
from mbgpu._types import Array

RIDGE = 1e-3  # The regularization in T, which keeps it finite for rank-deficient blocks


class HOGSVDSolution(NamedTuple):
    """Block k is `basis[k] @ specific[k] @ shared.T`, with the most common component first."""

    shared: Array  # (..., R, R)
    specific: Array  # (..., K, R, R)
    distinctiveness: Array  # (..., R)


def _reorder_columns(x: Array, order: Array) -> Array:
    xp = get_namespace(x)
    return xp.take_along_axis(x, xp.broadcast_to(order[..., None, :], x.shape), axis=-1)


def _split_tie_groups(group_ids: Array, values: Array, tol: float) -> Array:
    """Return new group IDs that separate `values` differing by over `tol` of their group's maximum.

    `group_ids` must be ascending, and so must `values` within each group.
    """
    xp = get_namespace(values)
    is_same_group = group_ids[..., None] == group_ids[..., None, :]
    group_maxima = xp.max(xp.where(is_same_group, xp.abs(values)[..., None], 0.0), axis=-2)
    is_boundary = (xp.diff(values) > tol * group_maxima[..., 1:]) | (xp.diff(group_ids) > 0)
    return xp.cumulative_sum(xp.astype(is_boundary, values.dtype), axis=-1, include_initial=True)


def _break_ties(vectors: Array, group_ids: Array, matrix: Array, tol: float) -> tuple[Array, Array]:
    """Rotate each group of `vectors` to diagonalize `matrix` within it, by ascending eigenvalue.

    Return the rotated vectors and the group IDs of the remaining ties.
    """
    xp = get_namespace(matrix)
    is_same_group = group_ids[..., None] == group_ids[..., None, :]
    # Exact zeros between the groups confine every eigenvector to one group.
    block_diagonal = xp.where(is_same_group, adjoint(vectors) @ matrix @ vectors, 0)
    eigenvalues, rotation = get_backend(matrix).eigh(block_diagonal)
    eigenvector_groups = xp.round(xp.sum(abs_squared(rotation) * group_ids[..., None], axis=-2))
    order = xp.argsort(eigenvector_groups, stable=True)
    eigenvalues = xp.take_along_axis(eigenvalues, order, axis=-1)
    rotated = vectors @ _reorder_columns(rotation, order)
    return rotated, _split_tie_groups(group_ids, eigenvalues, tol)


def _compute_canonical_eigenvectors(matrices: Sequence[Array], tol: float) -> Array:
    """Return the eigenvectors of `matrices[0]` by ascending eigenvalue; the others break ties."""
    xp = get_namespace(matrices[0])
    eigenvalues, vectors = get_backend(matrices[0]).eigh(matrices[0])
    group_ids = _split_tie_groups(xp.zeros_like(eigenvalues), eigenvalues, tol)
    for matrix in matrices[1:]:
        vectors, group_ids = run_cond(
            xp.any(xp.diff(group_ids) == 0),
            partial(_break_ties, vectors, group_ids, matrix, tol),
            partial(tuple, (vectors, group_ids)),
        )
    return vectors


def sort_by_distinctiveness(shared: Array, specific: Array, eigenvalues: Array) -> HOGSVDSolution:
    """Sort the components by the `eigenvalues` of T, which are rescaled to the range [0, 1]."""
    xp = get_namespace(shared)
    n_blocks = specific.shape[-3]
    lower_bound = n_blocks / (1 / n_blocks + RIDGE)
    upper_bound = 1 / (1 + RIDGE) + (n_blocks - 1) / RIDGE
    distinctiveness = xp.clip((eigenvalues - lower_bound) / (upper_bound - lower_bound), 0.0, 1.0)
    order = xp.argsort(xp.round(1e8 * distinctiveness), stable=True)
    return HOGSVDSolution(
        _reorder_columns(shared, order),
        _reorder_columns(specific, order[..., None, :]),
        xp.take_along_axis(distinctiveness, order, axis=-1),
    )


@jit_compile
def solve_hogsvd(grams: Array, block_proportions: Array, *, tol: float) -> HOGSVDSolution:
    """Return the HO-GSVD from (..., K, R, R) Gram matrices, with each block as its own basis.

    `block_proportions` (..., K) are the blocks' proportions of the total sum of squares. The
    columns of the stack should be nearly orthogonal. Eigenvalues count as tied if they differ by at
    most `tol` times the largest.
    """
    xp = get_namespace(grams)
    backend = get_backend(grams)
    n_blocks = grams.shape[-3]
    identity = eye(grams.shape[-1], grams)
    upper = adjoint(backend.cholesky(xp.sum(grams, axis=-3)))
    inverse = adjoint(invert_lower(adjoint(upper)))[..., None, :, :]
    whitened = adjoint(inverse) @ grams @ inverse
    criterion = xp.sum(xp.linalg.inv(whitened + RIDGE * identity), axis=-3)
    # Components that are distinctive for different blocks have the same eigenvalue, and must not be
    # mixed. Each block is normalized, so that small blocks separate the components of a large one.
    block_scales = xp.maximum(backend.eigvalsh(whitened)[..., -1], block_proportions)
    block_indices = xp.arange(
        n_blocks, dtype=block_proportions.dtype, device=device(block_proportions)
    )
    weights = xp.exp(-block_indices) * reciprocal_or_zero(block_scales)
    tie_breaker = identity + xp.sum(weights[..., None, None] * whitened, axis=-3)
    rotation = _compute_canonical_eigenvectors(
        [criterion, -tie_breaker, -upper @ adjoint(upper)], tol
    )
    eigenvalues = compute_row_dots(rotation.mT, (criterion @ rotation).mT)
    specific = xp.broadcast_to(inverse @ rotation[..., None, :, :], whitened.shape)
    return sort_by_distinctiveness(upper.mT @ conj(rotation), specific, eigenvalues)
