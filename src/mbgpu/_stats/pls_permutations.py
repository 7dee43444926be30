"""The first covariance of PLS under many permutations P of the rows of y.

It is the spectral norm of X^T P Y, divided by n - 1. If one block is narrow, the cross-products of
a batch of permutations are one matrix product. Otherwise no cross-product is formed: Lanczos
iteration runs on Y^T P^T X X^T P Y for the whole batch, at a few matrix products per step.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from mbgpu._backends import get_backend, get_itemsize, get_memory_budget, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    compute_row_dots,
    generate_gaussian_matrix,
    reciprocal_or_zero,
    take,
    to_host,
)
from mbgpu._blocks import DenseBlock
from mbgpu._blocks.base import fits_memory_budget
from mbgpu._linalg.operators import DenseOperator
from mbgpu._linalg.pls_reduction import ReducedPLSBlock
from mbgpu._types import Array, Callback, Progress

# Up to this many columns of the narrower block, the cross-products are formed. A Lanczos step
# costs as much as two or three of their columns.
_MAX_DIRECT_COLUMNS = 48
_MAX_BATCH_SIZE = 128
# The eigenvalue's error is the square of this, divided by the relative eigengap. It is also about
# the probability of converging to the second eigenvalue, so float32 uses the same value.
_RESIDUAL_TOLERANCE = 1e-5
# The numbers of Lanczos steps after which convergence is checked
_CHECK_ITERATIONS = np.unique(np.geomspace(4, 500, 28).round().astype(int))

# Maps (batch, samples) permutations to the squared spectral norms of the cross-products of the
# blocks, each scaled to unit Frobenius norm.
type _Statistic = Callable[[Array], Array]


def _create_direct_statistic(wide: ReducedPLSBlock, narrow: ReducedPLSBlock) -> _Statistic:
    values = narrow.samples.to_dense() / narrow.samples.norm
    wide_factor = 1 / wide.samples.norm
    xp = get_namespace(values)
    n_samples, n_columns = values.shape

    def compute_statistic(permutations: Array) -> Array:
        permuted = xp.reshape(take(values, permutations.T.ravel(), axis=0), (n_samples, -1))
        crosses = wide.operator.rmatmat(permuted).mT * wide_factor
        crosses = xp.reshape(crosses, (len(permutations), n_columns, -1))
        return to_host(get_backend(crosses).eigvalsh(crosses @ crosses.mT)[:, -1])

    return compute_statistic


@jit_compile
def _permute_and_scale(matrix: Array, flat_indices: Array, factor: float) -> Array:
    xp = get_namespace(matrix)
    return xp.reshape(xp.take(xp.reshape(matrix, (-1,)), flat_indices), matrix.shape) * factor


@jit_compile
def _advance_lanczos(
    products: Array, vectors: Array, previous_term: Array
) -> tuple[Array, Array, Array]:
    """Apply the three-term recurrence to each column of `vectors`, given `products = A @ vectors`.

    Return the next vectors, the next `previous_term` (`vectors` times the off-diagonal entries),
    and the new diagonal and off-diagonal entries of the tridiagonal matrices.
    """
    xp = get_namespace(products)
    residuals = products - previous_term
    diagonal = compute_row_dots(residuals.mT, vectors.mT)
    residuals = residuals - diagonal * vectors
    norms = xp.sqrt(compute_row_dots(residuals.mT, residuals.mT))
    return residuals * reciprocal_or_zero(norms), norms * vectors, xp.stack([diagonal, norms])


def _compute_largest_eigenvalues(
    apply_operators: Callable[[Array], Array], initial_vectors: Array
) -> Array:
    """Return the largest eigenvalue of one semidefinite operator per unit column.

    The Lanczos vectors may lose orthogonality, which only duplicates converged eigenvalues. Each
    eigenvalue is fixed once its residual is small, so it does not depend on the rest of the batch.
    """
    xp = get_namespace(initial_vectors)
    vectors = initial_vectors
    previous_term = 0 * initial_vectors
    coefficients: list[Array] = []
    eigenvalues = np.zeros(vectors.shape[1])
    pending = np.arange(vectors.shape[1])
    for n_steps in _CHECK_ITERATIONS:
        while len(coefficients) < n_steps:
            vectors, previous_term, entries = _advance_lanczos(
                apply_operators(vectors), vectors, previous_term
            )
            coefficients.append(entries)
        diagonals, off_diagonals = to_host(xp.stack(coefficients, axis=-1))[:, pending]
        indices = np.arange(n_steps)
        lower_triangles = np.zeros((len(pending), n_steps, n_steps))
        lower_triangles[:, indices, indices] = diagonals
        lower_triangles[:, indices[1:], indices[:-1]] = off_diagonals[:, :-1]
        ritz_values, ritz_vectors = np.linalg.eigh(lower_triangles)
        eigenvalues[pending] = ritz_values[:, -1]
        residual_norms = np.abs(off_diagonals[:, -1] * ritz_vectors[:, -1, -1])
        pending = pending[residual_norms > _RESIDUAL_TOLERANCE * ritz_values[:, -1]]
        if not pending.size:
            break
    return eigenvalues


def _create_lanczos_statistic(wide: ReducedPLSBlock, narrow: ReducedPLSBlock) -> _Statistic:
    prototype = wide.samples.prototype
    backend = get_backend(prototype)
    n_samples, n_columns = wide.samples.shape
    x = wide.operator
    y = narrow.operator
    x_factor = wide.samples.norm**-2
    y_factor = narrow.samples.norm**-2
    x_kernel = None
    if isinstance(wide.samples, DenseBlock) and n_samples < 1.5 * n_columns:
        x_kernel = DenseOperator(backend.compute_gram(wide.samples.array.mT))
    initial_vector = y.rmatmat(generate_gaussian_matrix((n_samples, 1), prototype))
    initial_norm = backend.xp.linalg.vector_norm(initial_vector)
    initial_vector = initial_vector * reciprocal_or_zero(initial_norm)

    def compute_statistic(permutations: Array) -> Array:
        batch_size = len(permutations)
        host_indices = (permutations.T * batch_size + np.arange(batch_size)).ravel()
        host_inverse = np.empty_like(host_indices)
        host_inverse[host_indices] = np.arange(len(host_indices))
        indices = backend.from_host(host_indices, prototype)
        inverse_indices = backend.from_host(host_inverse, prototype)

        def apply_operators(vectors: Array) -> Array:
            scores = _permute_and_scale(y.matmat(vectors), indices, y_factor)
            scores = x.matmat(x.rmatmat(scores)) if x_kernel is None else x_kernel.matmat(scores)
            return y.rmatmat(_permute_and_scale(scores, inverse_indices, x_factor))

        initial_vectors = backend.xp.tile(initial_vector, (1, batch_size))
        return _compute_largest_eigenvalues(apply_operators, initial_vectors)

    return compute_statistic


def compute_permuted_covariances(
    x: ReducedPLSBlock,
    y: ReducedPLSBlock,
    permutations: Iterator[Array],
    n_permutations: int,
    callback: Callback | None,
) -> Array:
    """Return the first component's covariance for each of the `permutations` of the rows of `y`."""
    if not (x.max_rank and y.max_rank and (scale := x.samples.norm * y.samples.norm)):
        return np.zeros(n_permutations)
    if x.samples.shape[1] < y.samples.shape[1]:
        inverses = map(np.argsort, permutations)
        return compute_permuted_covariances(y, x, inverses, n_permutations, callback)
    prototype = y.samples.prototype
    n_samples, n_y_columns = y.samples.shape
    is_direct = n_y_columns <= _MAX_DIRECT_COLUMNS and fits_memory_budget(y.samples)
    compute_statistic = (_create_direct_statistic if is_direct else _create_lanczos_statistic)(x, y)
    n_vectors = 3 * n_y_columns if is_direct else 8
    bytes_per_permutation = (n_samples + x.samples.shape[1]) * n_vectors * get_itemsize(prototype)
    batch_size = max(1, min(get_memory_budget(prototype) // bytes_per_permutation, _MAX_BATCH_SIZE))
    squared_norms: list[float] = []
    while batch := list(islice(permutations, batch_size)):
        squared_norms.extend(compute_statistic(np.stack(batch)))
        if callback:
            callback(Progress("permutations", len(squared_norms), n_permutations, 0.0))
    return np.sqrt(np.maximum(squared_norms, 0)) * scale / (n_samples - 1)
