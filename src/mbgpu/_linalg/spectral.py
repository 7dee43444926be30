"""Norms, leading eigenvectors and leading singular vectors of dense matrices, in fixed shapes.

The derivative of a factorization divides by the gap between every two eigenvalues, so it is NaN at
any tie or rank deficiency. The differentiable functions here factorize a constant copy instead, and
add the first-order perturbation in `x - stop_gradient(x)`, which is zero but has the derivative of
`x`.
"""

from typing import Any, NamedTuple

from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, jit_compile, svd
from mbgpu._backends.arrays import (
    RANK_EPS,
    abs_squared,
    adjoint,
    compute_frobenius_norm,
    compute_row_dots,
    conj,
    eye,
    generate_gaussian_matrix,
    get_eps,
    reciprocal_or_zero,
    zeros,
)
from mbgpu._backends.loop import run_cond, run_while_loop
from mbgpu._types import Array

_MAX_EIGH_SIZE = 80  # Larger matrices use Lanczos iteration.
_MAX_SMALL_SIZE = 640  # Larger matrices use longer Lanczos cycles, and take powers later.
_LANCZOS_DEPTH = 20  # Iterations per cycle
_MAX_LANCZOS_CYCLES = 12  # After these, `eigh` is used.


def compute_matrix_norms(x: Array) -> Array:
    """Return the Frobenius norm of each matrix in `x`, with shape (..., 1, 1)."""
    xp = get_namespace(x)
    if x.ndim == 2:
        return compute_frobenius_norm(x)[None, None]
    flattened = xp.reshape(x, (*x.shape[:-2], 1, x.shape[-2] * x.shape[-1]))
    return xp.sqrt(compute_row_dots(flattened, flattened))[..., None]


@jit_compile
def estimate_spectral_norm(x: Array, initial_vector: Array) -> Array:
    """Estimate the 2-norm of each matrix in `x` by power iteration; typically under 10% too low."""
    xp = get_namespace(x)
    right_vector = initial_vector[None, :]
    scale = reciprocal_or_zero(xp.sqrt(xp.sum(compute_row_dots(x, x), axis=-1)))[..., None, None]
    for _ in range(4):
        left_vector = (conj(right_vector) @ x.mT) * scale
        right_vector = (conj(left_vector) @ x) * scale
    right_norm = xp.sqrt(compute_row_dots(right_vector, right_vector))[..., 0]
    left_norm = xp.sqrt(compute_row_dots(left_vector, left_vector))[..., 0]
    return right_norm * reciprocal_or_zero(left_norm * scale[..., 0, 0])


def _run_lanczos_cycle(operator: Array, initial_vector: Array, depth: int) -> tuple[Array, Array]:
    """Return the leading Ritz vector after `depth` iterations, and whether it is unconverged."""
    backend = get_backend(operator)
    xp = backend.xp
    breakdown_tolerance = 8 * get_eps(operator) * compute_frobenius_norm(operator)

    def extend_basis(index: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, projection, vector = state
        basis = backend.set_row(basis, index, vector)
        product = operator @ vector
        overlaps = basis @ product
        residual = product - overlaps @ basis
        residual = residual - (basis @ residual) @ basis
        norm = xp.sqrt(residual @ residual)
        projection = backend.set_row(projection, index, overlaps)
        # Once the Krylov space is invariant, the remaining rows stay zero.
        return basis, projection, residual / xp.where(norm > breakdown_tolerance, norm, xp.inf)

    initial_state = (
        zeros((depth + 1, operator.shape[0]), operator),
        zeros((depth + 1, depth + 1), operator),
        initial_vector / xp.sqrt(initial_vector @ initial_vector),
    )
    basis, projection, _ = backend.run_for_loop(extend_basis, initial_state, depth + 1)
    lower = projection[:depth, :depth]
    ritz_values, coefficients = backend.eigh(lower + lower.mT - lower * eye(depth, lower))
    residual_norm = xp.abs(projection[depth, :depth] @ coefficients[:, -1])
    is_unconverged = residual_norm > get_eps(operator) ** 0.85 * ritz_values[-1]
    return coefficients[:, -1] @ basis[:depth, :], is_unconverged


def _compute_unit_trace_gram(x: Array) -> Array:
    gram = get_backend(x).compute_gram(x)
    return gram * reciprocal_or_zero(get_namespace(x).linalg.trace(gram))


class _RestartState(NamedTuple):
    vector: Array
    is_unconverged: Array
    power: Array  # A power of the operator, up to a factor
    n_cycles: Array


def _compute_leading_eigenvector(operator: Array, initial_vector: Array) -> Array:
    """Use restarted single-vector Lanczos iteration. Unlike `_linalg.lanczos`, it is traceable."""
    is_large = operator.shape[0] > _MAX_SMALL_SIZE
    restart_depth = 4 * _LANCZOS_DEPTH if is_large else _LANCZOS_DEPTH

    def should_restart(state: _RestartState) -> Array:
        return state.is_unconverged & (state.n_cycles < _MAX_LANCZOS_CYCLES)

    def restart_lanczos(state: _RestartState) -> _RestartState:
        # A fourth power has four times the relative eigengap, but a large one costs several cycles.
        power = run_cond(
            state.n_cycles > 1 + 2 * is_large,
            lambda: _compute_unit_trace_gram(_compute_unit_trace_gram(state.power)),
            lambda: state.power,
        )
        vector, is_unconverged = _run_lanczos_cycle(power, state.vector, restart_depth)
        return _RestartState(vector, is_unconverged, power, state.n_cycles + 1)

    vector, is_unconverged = _run_lanczos_cycle(operator, initial_vector, _LANCZOS_DEPTH)
    state = _RestartState(vector, is_unconverged, operator, zeros((), initial_vector) + 1)
    vector, is_unconverged, power, _ = run_while_loop(should_restart, restart_lanczos, state)
    return run_cond(
        is_unconverged, lambda: get_backend(power).eigh(power)[1][:, -1], lambda: vector
    )


@jit_compile
def compute_leading_eigenvectors(operators: Array) -> Array:
    """Return the leading eigenvector of each real semidefinite matrix, whose norm is near 1.

    `operators` is (n, n) or (batch_size, n, n).
    """
    backend = get_backend(operators)
    size = operators.shape[-1]
    if size <= _MAX_EIGH_SIZE:
        return backend.eigh(operators)[1][..., -1]
    initial_vector = generate_gaussian_matrix((size,), operators)
    if operators.ndim == 2:
        return _compute_leading_eigenvector(operators, initial_vector)

    def fill_row(index: Any, vectors: Array) -> Array:
        vector = _compute_leading_eigenvector(operators[index, ...], initial_vector)
        return backend.set_row(vectors, index, vector)

    return backend.run_for_loop(fill_row, zeros(operators.shape[:2], operators), operators.shape[0])


def _create_nondifferentiable_zeros(squared_change: Array, mask: Array) -> Array:
    """Return zeros whose derivative is NaN where `mask` is true, as is that of sqrt at 0.

    `squared_change` must have the value zero.
    """
    xp = get_namespace(squared_change)
    return xp.where(mask, xp.sqrt(xp.where(mask, squared_change, 1.0)), 0.0)


def divide_by_eigengaps(change: Array, eigengaps: Array, mask: Array) -> Array:
    """Return `change / eigengaps` where `mask` is true and zero elsewhere, for a zero `change`.

    The derivative is NaN where `mask` is true and the eigengap is zero.
    """
    undefined = _create_nondifferentiable_zeros(abs_squared(change), mask & (eigengaps == 0))
    return (
        change * get_namespace(change).where(mask, reciprocal_or_zero(eigengaps), 0.0) + undefined
    )


def compute_differentiable_leading_eigenvectors(operators: Array) -> Array:
    """Return `compute_leading_eigenvectors(operators)` with a first derivative.

    Ties among the other eigenvalues do not affect it. It is NaN if the largest eigenvalue is tied.
    """
    backend = get_backend(operators)
    xp = backend.xp
    constant = backend.stop_gradient(operators)
    eigenvalues, eigenvectors = backend.eigh(constant)
    leading_vector = eigenvectors[..., -1:]
    eigengaps = eigenvalues[..., -1:] - eigenvalues
    coupling = eigenvectors.mT @ ((operators - constant) @ leading_vector)
    tie_tolerance = RANK_EPS * get_eps(eigenvalues) * eigenvalues[..., -1:]
    is_tied = xp.count_nonzero(eigengaps < tie_tolerance, axis=-1) > 1
    undefined = _create_nondifferentiable_zeros(xp.sum(coupling**2, axis=(-2, -1)), is_tied)
    perturbation = eigenvectors @ (coupling * reciprocal_or_zero(eigengaps)[..., None])
    return (leading_vector + perturbation)[..., 0] + undefined[..., None]


def _compute_svd_perturbation(
    change: Array,
    factors: tuple[Array, Array, Array],
    leading_values: Array,
    leading_vectors: Array,
) -> tuple[Array, Array]:
    """Return the two first-order terms of the leading right singular vectors under `change`.

    `factors` is the thin SVD (U, D, V^H), and `leading_values` is a row that is zero beyond the
    rank. The vectors change by `V @ (coupling / eigengaps) + null_space_term`, where
    `eigengaps[i, j] = D[j]**2 - D[i]**2`. The result is `(coupling, null_space_term)`.
    """
    left, values, right_adjoint = factors
    product = adjoint(change) @ left[..., : leading_values.shape[-1]]
    coordinates = right_adjoint @ product
    coupling = coordinates * leading_values + values[..., None] * (
        adjoint(left) @ (change @ leading_vectors)
    )
    residual = product - adjoint(right_adjoint) @ coordinates
    return coupling, residual * reciprocal_or_zero(leading_values)


def compute_leading_right_vectors(x: Array, n_vectors: int) -> Array:
    """Return `n_vectors` differentiable right singular vectors of `x`, zero beyond its rank.

    The derivative is NaN if the singular value of any of them is tied.
    """
    xp = get_namespace(x)
    constant = get_backend(x).stop_gradient(x)
    n_computed = min(n_vectors, *x.shape)
    factors = svd(constant)
    values = factors[1]
    right = adjoint(factors[2])
    rounding_error = get_eps(x) * compute_frobenius_norm(constant)
    leading_values = values[:n_computed]
    leading_vectors = right[:, :n_computed]
    is_nonzero = leading_values > RANK_EPS * rounding_error

    coupling, null_space_term = _compute_svd_perturbation(
        x - constant, factors, xp.where(is_nonzero, leading_values, 0.0), leading_vectors
    )
    is_close = xp.abs(leading_values - values[:, None]) <= 4 * rounding_error
    eigengaps = xp.where(is_close, xp.inf, leading_values**2 - values[:, None] ** 2)
    is_tied = xp.any(is_nonzero & (xp.count_nonzero(is_close, axis=0) > 1))
    undefined = _create_nondifferentiable_zeros(xp.sum(abs_squared(coupling)), is_tied)
    perturbation = right @ (coupling / eigengaps) + null_space_term
    vectors = (leading_vectors + perturbation + undefined) * xp.astype(is_nonzero, x.dtype)
    return xp.concat([vectors, zeros((x.shape[1], n_vectors - n_computed), x)], axis=1)


def compute_leading_right_subspace(x: Array, rank: int, *, differentiable: bool) -> Array:
    """Return a basis for the `rank` leading right singular vectors of each matrix in `x`.

    Columns beyond the numerical rank are zero. The derivative omits rotations within the subspace,
    so ties among the leading singular values do not affect it.
    """
    backend = get_backend(x)
    xp = backend.xp
    constant = backend.stop_gradient(x)
    left, values, right_adjoint = backend.svd(constant, False)
    rank_tolerance = RANK_EPS * get_eps(x) * compute_matrix_norms(constant)[..., 0]
    values = xp.where(values > rank_tolerance, values, 0.0)
    leading_values = values[..., None, :rank]
    basis = xp.where(leading_values > 0, adjoint(right_adjoint[..., :rank, :]), 0.0)
    if not differentiable:
        return basis
    coupling, null_space_term = _compute_svd_perturbation(
        x - constant, (left, values, right_adjoint), leading_values, basis
    )
    is_trailing = xp.arange(values.shape[-1], device=device(values))[:, None] >= rank
    coefficients = divide_by_eigengaps(
        coupling, leading_values**2 - values[..., None] ** 2, is_trailing & (leading_values > 0)
    )
    return basis + adjoint(right_adjoint) @ coefficients + null_space_term


@jit_compile
def compute_column_signs(x: Array) -> Array:
    """Return factors of modulus 1 that make each column's largest entry real and positive."""
    xp = get_namespace(x)
    magnitudes = xp.abs(x)
    # The first of the nearly largest entries is used, so that rounding cannot break a tie.
    threshold = xp.max(magnitudes, axis=-2, keepdims=True) * (1 - get_eps(x) ** 0.5)
    row_indices = xp.argmax(xp.astype(magnitudes >= threshold, xp.int8), axis=-2)
    if x.ndim == 2:  # `take_along_axis` would take a third of a small call's time here.
        entries = x[row_indices, xp.arange(x.shape[1], device=device(x))]
    else:
        entries = xp.take_along_axis(x, row_indices[..., None, :], axis=-2)[..., 0, :]
    return xp.sign(xp.where(entries == 0, 1.0, conj(entries)))
