"""QR, SVD and `eigh` of a batch of small matrices, from operations on the entire batch.

cuSOLVER's accurate drivers take one matrix per call. Here the number of kernel launches depends on
the matrix size, and not on the batch size.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from array_api_compat import device

from mbgpu._types import Array

if TYPE_CHECKING:
    from mbgpu._backends.base import Backend

_MAX_JACOBI_SWEEPS = 40


class _JacobiState(NamedTuple):
    vectors: Array  # (..., n, 2 n): row j holds column j of the matrix, then of the rotation.
    max_cosines: Array  # (..., n / 2): the maximum at each pair index in this sweep
    sweep_count: Array


def _create_identity(n_rows: int, n_columns: int, prototype: Array, backend: "Backend") -> Array:
    """Return an identity matrix for each matrix of `prototype`."""
    xp = backend.xp
    identity = xp.eye(n_rows, n_columns, dtype=prototype.dtype, device=device(prototype))
    return xp.broadcast_to(identity, (*prototype.shape[:-2], n_rows, n_columns))


def _compute_scale(x: Array, axis: int | tuple[int, int], backend: "Backend") -> Array:
    """Return the largest magnitude along `axis`, or 1 for zeros, to keep squares in range."""
    max_magnitude = backend.xp.max(backend.xp.abs(x), axis=axis, keepdims=True)
    return backend.xp.where(max_magnitude == 0, 1.0, max_magnitude)


def _compute_squared_norms(x: Array, backend: "Backend") -> Array:
    return backend.xp.sum(backend.xp.real(backend.conj(x) * x), axis=-1)


def _compute_phases(x: Array, backend: "Backend") -> Array:
    return backend.xp.where(x == 0, 1.0, backend.xp.sign(x))


def _apply_reflection(normal: Array, x: Array, backend: "Backend") -> Array:
    """Reflect the columns of `x` in the hyperplane with this normal, unless the normal is zero."""
    xp = backend.xp
    squared_norm = _compute_squared_norms(normal, backend)[..., None]
    dual = backend.conj(normal) * (2 / xp.where(squared_norm == 0, math.inf, squared_norm))
    return x - normal[..., None] * xp.sum(dual[..., None] * x, axis=-2, keepdims=True)


def compute_householder_qr(x: Array, *, full: bool, backend: "Backend") -> tuple[Array, Array]:
    """As `linalg.qr`, in "complete" mode if `full`."""
    xp = backend.xp
    *batch_shape, n_rows, n_columns = x.shape
    n_reflections = min(n_rows, n_columns)
    row_indices = xp.arange(n_rows, device=device(x))

    def eliminate_column(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, normals = state
        column = xp.where(row_indices >= index, upper[..., index], 0.0)
        column = column / _compute_scale(column, -1, backend)
        norm = xp.sqrt(_compute_squared_norms(column, backend))
        shift = norm * _compute_phases(column[..., index], backend)
        normal = xp.where(row_indices == index, column + shift[..., None], column)
        return _apply_reflection(normal, upper, backend), backend.set_row(normals, index, normal)

    initial_normals = backend.zeros((n_reflections, *batch_shape, n_rows), x)
    upper, normals = backend.run_for_loop(eliminate_column, (x, initial_normals), n_reflections)

    def accumulate_reflection(index: Any, basis: Array) -> Array:
        return _apply_reflection(normals[n_reflections - 1 - index, ...], basis, backend)

    basis_size = n_rows if full else n_reflections
    identity = _create_identity(n_rows, basis_size, x, backend)
    basis = backend.run_for_loop(accumulate_reflection, identity, n_reflections)
    return basis, xp.triu(upper[..., :basis_size, :])


def _restore_orthonormality(x: Array, backend: "Backend") -> Array:
    """Remove the accumulated rounding error of Jacobi rotations, by one Newton-Schulz step."""
    size = x.shape[-1]
    residual = backend.conj(x).mT @ x - _create_identity(size, size, x, backend)
    return x - x @ residual / 2


def _rotate_pairs(state: _JacobiState, size: int, backend: "Backend") -> _JacobiState:
    """Orthogonalize vector j against vector j + n / 2, then advance the round-robin pairing."""
    xp = backend.xp
    eps = float(xp.finfo(state.vectors.dtype).eps)
    half = state.vectors.shape[-2] // 2
    first = state.vectors[..., :half, :]
    second = state.vectors[..., half:, :]
    squared_norms = _compute_squared_norms(state.vectors[..., :size], backend)
    inner_product = xp.sum(backend.conj(first[..., :size]) * second[..., :size], axis=-1)

    # A column of rounding errors may have no orthogonal direction left, and is not rotated.
    norms = xp.sqrt(xp.where(squared_norms < eps**3, math.inf, squared_norms))
    magnitude = xp.abs(inner_product)
    cosine = magnitude / (norms[..., :half] * norms[..., half:])
    half_difference = (squared_norms[..., half:] - squared_norms[..., :half]) / 2
    divisor = half_difference + xp.copysign(xp.hypot(half_difference, magnitude), half_difference)
    tangent = (inner_product / xp.where(cosine > eps, divisor, math.inf))[..., None]
    secant = xp.sqrt(1 + xp.abs(tangent) ** 2)
    new_first = (first - backend.conj(tangent) * second) / secant
    new_second = (second + tangent * first) / secant

    parts = [new_first, new_second]
    if half > 1:
        parts = [new_first[..., :1, :], new_second[..., :1, :], new_first[..., 1:-1, :]]
        parts += [new_second[..., 1:, :], new_first[..., -1:, :]]
    return state._replace(
        vectors=xp.concat(parts, axis=-2), max_cosines=xp.maximum(state.max_cosines, cosine)
    )


def _orthogonalize_columns(x: Array, backend: "Backend") -> tuple[Array, Array]:
    """Return x @ rotation, with orthogonal columns by descending norm, and the unitary matrix.

    This is Hestenes' one-sided Jacobi method, for square `x` with entries of order 1. A matrix
    that does not converge gets NaN.
    """
    xp = backend.xp
    size = x.shape[-1]
    tolerance = 2 * size**0.5 * float(xp.finfo(x.dtype).eps)
    vectors = xp.concat([x.mT, _create_identity(size, size, x, backend)], axis=-1)
    if size % 2:
        vectors = xp.concat([vectors, xp.zeros_like(vectors[..., :1, :])], axis=-2)
    n_vectors = vectors.shape[-2]

    def is_unfinished(state: _JacobiState) -> Array:
        return xp.any(state.max_cosines > tolerance) & (state.sweep_count < _MAX_JACOBI_SWEEPS)

    def run_sweep(state: _JacobiState) -> _JacobiState:
        start = _JacobiState(state.vectors, 0 * state.max_cosines, state.sweep_count + 1)
        # After n - 1 rounds, every pair has been rotated and the initial order is restored.
        return backend.run_for_loop(
            lambda _, s: _rotate_pairs(s, size, backend), start, n_vectors - 1
        )

    cosines = xp.ones_like(xp.real(vectors[..., : n_vectors // 2, 0]))
    initial_state = _JacobiState(vectors, cosines, backend.zeros((), cosines))
    state = backend.run_while_loop(is_unfinished, run_sweep, initial_state)
    has_failed = xp.any(state.max_cosines > tolerance, axis=-1)[..., None, None]
    vectors = xp.where(has_failed, math.nan, state.vectors[..., :size, :])
    rotation_norms = xp.sqrt(_compute_squared_norms(vectors[..., size:], backend))
    vectors = vectors / rotation_norms[..., None]
    order = xp.argsort(-_compute_squared_norms(vectors[..., :size], backend), axis=-1)
    vectors = xp.take_along_axis(vectors, order[..., None], axis=-2)
    return vectors[..., :size].mT, _restore_orthonormality(vectors[..., size:].mT, backend)


def compute_jacobi_svd(x: Array, *, full: bool, backend: "Backend") -> tuple[Array, Array, Array]:
    """As `linalg.svd`, with `full_matrices=full`."""
    xp = backend.xp
    n_rows, n_columns = x.shape[-2:]
    if n_rows < n_columns:
        right, values, left = compute_jacobi_svd(x.mT, full=full, backend=backend)
        return left.mT, values, right.mT
    scale = _compute_scale(x, (-2, -1), backend)
    basis, upper = compute_householder_qr(x / scale, full=full, backend=backend)
    # The rows of the triangular factor are closer to orthogonal than its columns.
    columns, rotation = _orthogonalize_columns(backend.conj(upper[..., :n_columns, :]).mT, backend)
    # Unlike normalizing, a QR factorization also gives vectors for singular values of zero.
    right, triangle = compute_householder_qr(columns, full=False, backend=backend)
    right = right * _compute_phases(xp.linalg.diagonal(triangle), backend)[..., None, :]
    values = xp.sqrt(_compute_squared_norms(columns.mT, backend)) * scale[..., 0]
    left = xp.concat([basis[..., :n_columns] @ rotation, basis[..., n_columns:]], axis=-1)
    return left, values, backend.conj(right).mT


def compute_jacobi_eigh(x: Array, *, backend: "Backend") -> tuple[Array, Array]:
    """As `linalg.eigh`. Shifted to be semidefinite, `x` has its eigenvectors as singular ones."""
    xp = backend.xp
    size = x.shape[-1]
    x = xp.tril(x) + backend.conj(xp.tril(x, k=-1)).mT
    scaled = x / _compute_scale(x, (-2, -1), backend)
    bound = xp.max(xp.sum(xp.abs(scaled), axis=-1, keepdims=True), axis=-2, keepdims=True)
    shifted = bound * _create_identity(size, size, x, backend) - scaled
    vectors = _orthogonalize_columns(shifted, backend)[1]
    values = xp.real(xp.sum(backend.conj(vectors) * (x @ vectors), axis=-2))
    return xp.sort(values, axis=-1), vectors
