"""Convert Hermitian matrices to AJD's scale-free problem, initialize it, and build its result.

The initial basis whitens the matrices, which leaves only a unitary mixing, and then diagonalizes a
random combination of them. Definite matrices are whitened by their mean. Indefinite ones are
transformed until their squares sum to the identity, as those of diagonal matrices can. That
minimizes the sum of their squared norms at a fixed determinant, which has no spurious minima.
"""

import math
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    adjoint,
    cast,
    clip_below,
    compute_row_dots,
    eye,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    to_double,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.joint_diagonalization.ajd_loss import ReferencePoint
from mbgpu._solvers.joint_diagonalization.ajd_range import (
    EquilibratedStack,
    compute_joint_range,
    exclude_noise,
    get_rounding_tolerance,
    sketch_matrices,
)
from mbgpu._solvers.joint_diagonalization.stacks import (
    ScaledStack,
    combine_matrices,
    count_active,
    normalize_sum,
    reshape_last_axes,
    run_countdown_loop,
)
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array

_MAX_EQUILIBRATION_ITERATIONS = 12  # Each halves the logarithm of the remaining imbalance.
_MAX_WHITENING_ITERATIONS = 30
_MAX_WHITENED_CONDITION = 8.0  # The condition number at which whitening stops.


class NormalizedProblem(NamedTuple):
    """Input matrix k is `global_scale * matrix_scales[k] * S @ matrices[k] @ S`.

    S is `diag(channel_scales)`.
    """

    matrices: Array  # (..., k, n, n), in float64, each with a largest row norm of 1.
    channel_scales: Array  # (..., n)
    matrix_scales: Array  # (..., k)
    global_scale: Array  # (...)
    weights: Array  # (..., k), summing to 1. Zero for an inactive matrix.
    range_basis: Array  # (..., n, n): `JointRange.basis`, or NaN for input without a solution.
    in_range: Array  # (..., n): the columns of `range_basis` that lie in the joint range.
    is_indefinite: Array  # (..., k): active, and not positive definite within the joint range.
    is_logdet: Array  # (...): whether the criterion is "logdet".


def _compute_channel_scales(magnitudes: Array) -> Array:
    """Return the row and column divisors that equilibrate `magnitudes`, by Ruiz's method.

    For a semidefinite matrix, the initial estimate from the diagonal is already the solution.
    """
    xp = get_namespace(magnitudes)

    def update_scales(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scales, n_remaining = carry
        row_maxima = xp.max(magnitudes / scales[..., None, :], axis=-1) / scales
        row_maxima = xp.where(row_maxima > 0, row_maxima, 1.0)
        is_unbalanced = xp.any(xp.abs(xp.log(row_maxima)) > 1, axis=-1)
        scales = select_by_mask(is_unbalanced, scales * xp.sqrt(row_maxima), scales)
        return scales, xp.where(is_unbalanced, n_remaining - 1, 0)

    diagonal = get_real_diagonal(magnitudes)
    initial_scales = xp.sqrt(xp.where(diagonal > 0, diagonal, 1.0))
    max_iter = xp.full_like(diagonal[..., 0], _MAX_EQUILIBRATION_ITERATIONS, dtype=xp.int32)
    return run_countdown_loop(update_scales, initial_scales, max_iter)


@jit_compile
def normalize_problem(
    input_matrices: Array, stack: ScaledStack, weights: Array, *, criterion: str, drop_noise: bool
) -> NormalizedProblem:
    """Equilibrate the channels, find the joint range and select the criterion.

    `stack` holds `input_matrices` after scaling. `criterion` is "auto", "logdet" or "offdiag".
    """
    xp = get_namespace(stack.matrices)
    norms = to_double(stack.norms)
    scale_factors = to_double(stack.scale_factors)
    is_invalid = xp.any(xp.isnan(norms + weights), axis=-1)
    weights = normalize_sum(xp.where(norms > 0, weights, 0.0))
    global_scale = xp.max(xp.where(weights > 0, scale_factors, 0.0), axis=-1)
    global_scale = xp.where(global_scale > 0, global_scale, 1.0)
    relative_scales = scale_factors / global_scale[..., None]

    coefficients = xp.where(weights > 0, weights * relative_scales, 0.0)[..., None, :]
    magnitudes = to_double(combine_matrices(xp.abs(stack.matrices), coefficients))[..., 0, :, :]
    channel_scales = _compute_channel_scales(magnitudes)
    entry_scales = channel_scales[..., None] * channel_scales[..., None, :]
    matrices = to_double(stack.matrices) / entry_scales[..., None, :, :]
    max_row_norms = xp.sqrt(xp.max(compute_row_dots(matrices, matrices), axis=-1))
    matrices *= reciprocal_or_zero(max_row_norms)[..., None, None]
    matrix_scales = relative_scales * max_row_norms

    tolerance = get_rounding_tolerance(input_matrices)
    equilibrated = EquilibratedStack(matrices, channel_scales, matrix_scales, weights, tolerance)
    joint_range = compute_joint_range(equilibrated, input_matrices)
    if drop_noise:
        joint_range = exclude_noise(equilibrated, joint_range)
    is_logdet = ~xp.any(joint_range.is_indefinite, axis=-1) & (criterion != "offdiag")
    is_invalid |= ~is_logdet & (criterion == "logdet")
    return NormalizedProblem(
        matrices=matrices,
        channel_scales=channel_scales,
        matrix_scales=matrix_scales,
        global_scale=global_scale,
        weights=weights,
        range_basis=xp.where(is_invalid[..., None, None], math.nan, joint_range.basis),
        in_range=joint_range.in_range,
        is_indefinite=joint_range.is_indefinite,
        is_logdet=is_logdet,
    )


def _fill_null_space(matrix: Array, in_range: Array, fill_value: Array) -> Array:
    """Return `matrix` within the joint range, and `fill_value` times the identity outside it."""
    padding = fill_value[..., None, None] * eye(in_range.shape[-1], matrix)
    range_mask = in_range[..., None] & in_range[..., None, :]
    return get_namespace(matrix).where(range_mask, matrix, padding)


def _compute_matrix_power(matrix: Array, in_range: Array, exponent: float) -> tuple[Array, Array]:
    """Return a power of the positive definite `matrix`, up to a factor, and its condition number.

    Both are restricted to the joint range.
    """
    xp = get_namespace(matrix)
    # A diagonal entry lies between the extreme eigenvalues, so the fill value 1 then does too.
    first_entry = xp.abs(matrix[..., 0, 0])
    matrix = matrix / xp.where(first_entry > 0, first_entry, 1.0)[..., None, None]
    one = xp.ones_like(first_entry)
    eigenvalues, eigenvectors = get_backend(matrix).eigh(_fill_null_space(matrix, in_range, one))
    eigenvalues = clip_below(eigenvalues, get_eps(eigenvalues) * eigenvalues[..., -1:])
    power = (eigenvectors * eigenvalues[..., None, :] ** exponent) @ adjoint(eigenvectors)
    return _fill_null_space(power, in_range, one), eigenvalues[..., -1] / eigenvalues[..., 0]


def _whiten_squares(matrices: Array, initial_basis: Array, in_range: Array) -> Array:
    """Return a basis in which the squares of `matrices` sum to about a multiple of the identity."""
    xp = get_namespace(matrices)
    size = in_range.shape[-1]

    def update_basis(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, n_remaining = carry
        rows = adjoint(xp.where(in_range[..., None, :], basis, 0))
        products = rows @ adjoint(reshape_last_axes(matrices, 3, -1, size))
        products = reshape_last_axes(products, 2, -1, size)
        sum_of_squares = rows @ (adjoint(products) @ products) @ adjoint(rows)
        # The exponent is between -1/4, which corrects scales, and -1/2, for independent sources.
        power, condition = _compute_matrix_power(sum_of_squares, in_range, -1 / 3)
        candidate = basis @ power
        # If no whitening exists, the basis would grow without bound.
        is_bounded = compute_inner_products(candidate, candidate) * get_eps(candidate) < size
        is_accepted = (n_remaining > 0) & is_bounded
        is_running = is_accepted & (condition > _MAX_WHITENED_CONDITION)
        basis = select_by_mask(is_accepted, candidate, basis)
        return basis, xp.where(is_running, n_remaining - 1, 0)

    max_iter = xp.full_like(in_range[..., 0], _MAX_WHITENING_ITERATIONS, dtype=xp.int32)
    return run_countdown_loop(update_basis, initial_basis, max_iter)


def compute_initial_basis(problem: NormalizedProblem, weights: Array) -> Array:
    """Return the initial basis. Matrix k enters the loss as `weights[k] * matrices[k]` would."""
    xp = get_namespace(weights)
    range_basis = problem.range_basis
    in_range = problem.in_range
    random_weights = weights * generate_gaussian_matrix(weights.shape[-1:], weights)
    coefficients = xp.stack([weights**2, random_weights], axis=-2)
    mean, combination = xp.unstack(combine_matrices(problem.matrices, coefficients), axis=-3)

    def whiten_mean() -> Array:
        projected_mean = adjoint(range_basis) @ mean @ range_basis
        return range_basis @ _compute_matrix_power(projected_mean, in_range, -1 / 2)[0]

    whitening = select_lazily(
        problem.is_logdet,
        whiten_mean,
        lambda: _whiten_squares(sketch_matrices(problem.matrices, weights), range_basis, in_range),
        is_expensive=True,
    )
    combination = adjoint(whitening) @ combination @ whitening
    combination = _fill_null_space(combination, in_range, xp.zeros_like(weights[..., 0]))
    norm = xp.sqrt(compute_inner_products(combination, combination))
    null_eigenvalue = xp.where(norm > 0, 2 * norm, 1.0)  # This sorts the null space last.
    combination = _fill_null_space(combination, in_range, null_eigenvalue)
    eigenvectors = get_backend(whitening).eigh(combination)[1]
    return whitening @ _fill_null_space(eigenvectors, in_range, xp.ones_like(null_eigenvalue))


@jit_compile
def build_result(
    input_matrices: Array, problem: NormalizedProblem, reference: ReferencePoint
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the basis, mixing, diagonals, residual and rank, in the input's precision.

    The sources' order and signs are fixed in the equilibrated channels, so that neither depends on
    the channels' units.
    """
    xp = get_namespace(input_matrices)
    size = input_matrices.shape[-1]
    is_active = problem.weights > 0
    diagonals = reference.diagonals.mT * problem.matrix_scales[..., None]
    means = (problem.weights[..., None, :] @ xp.abs(diagonals))[..., 0, :]
    source_scales = xp.where(problem.in_range & (means > 0), reciprocal_or_zero(means), 1.0)
    basis = reference.unmixing.mT * xp.sqrt(source_scales)[..., None, :]
    diagonals = diagonals * source_scales[..., None, :]
    mixing = xp.linalg.inv(adjoint(basis))

    max_scale = xp.max(xp.where(is_active, problem.matrix_scales, 0.0), axis=-1, keepdims=True)
    row_scales = max_scale * source_scales
    entry_weights = (1 - eye(size, row_scales)) * row_scales[..., None] * row_scales[..., None, :]
    sum_of_squares = compute_inner_products(to_double(reference.residual_squares), entry_weights)
    n_entries = count_active(is_active, row_scales.dtype) * (size * (size - 1) or 1)
    residual = xp.sqrt(sum_of_squares / n_entries)

    column_squares = xp.where(problem.in_range, compute_row_dots(mixing.mT, mixing.mT), -1.0)
    order = xp.argsort(-column_squares, axis=-1)[..., None, :]
    signs = compute_column_signs(mixing)[..., None, :]
    input_scales = (problem.channel_scales * xp.sqrt(problem.global_scale)[..., None])[..., None]
    basis = xp.take_along_axis(basis * signs / input_scales, order, axis=-1)
    mixing = xp.take_along_axis(mixing * signs * input_scales, order, axis=-1)
    diagonals = xp.take_along_axis(diagonals, order, axis=-1)
    real_dtype = xp.abs(input_matrices[..., :0]).dtype
    return (
        cast(basis, input_matrices.dtype),
        cast(mixing, input_matrices.dtype),
        cast(diagonals, real_dtype),
        cast(residual, real_dtype),
        xp.count_nonzero(problem.in_range, axis=-1),
    )
