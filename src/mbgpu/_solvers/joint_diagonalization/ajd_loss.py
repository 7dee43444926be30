"""AJD's two losses, their pairwise quadratic models, and the float64 reference point.

With D_k = B C_k B^H and its diagonals d_k, a loss is its `partial_loss` minus log |det B|:

    "logdet"    1/2 sum_k w_k sum_i log d_k[i]
    "offdiag"   1/4 sum_k w_k (sum_i d_k[i]**2 + 2 sum_(i != j) |D_k[i, j]|**2)

Along B <- (I + E) B, and if the D_k were diagonal, E[i, j] would be coupled only to conj(E[j, i]).
Scaled by the square roots of their curvatures, the two have the Hessian [[1, z], [z, 1]]. So the
scaled E's Hermitian part has the curvature 1 + z, and its skew-Hermitian part 1 - z, whatever the
variances of the sources.

Steps run in float32, relative to a reference point that holds the D_k computed in float64. They
start from the identity on nearly diagonal matrices, where rounding errors are relative to each
entry. So they resolve low-variance and high-variance sources equally well, and each new reference
point corrects their errors, as in iterative refinement.
"""

from typing import NamedTuple

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import (
    RANK_EPS,
    abs_squared,
    adjoint,
    cast,
    clip_below,
    compute_row_dots,
    eye,
    get_eps,
    get_real_diagonal,
    real,
    to_double,
    to_single,
    zeros,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._solvers.joint_diagonalization.stacks import (
    ENTRY_ERROR_EPS,
    multiply_stack,
    normalize_sum,
    reshape_last_axes,
    sum_weighted_rows,
    transpose_for_broadcast,
)
from mbgpu._types import Array

_DAMPING = 0.25
_MIN_CURVATURE = 1e-12  # The smallest that float32 diagonals resolve.
_ROW_SCALE_ERROR = 1e-5  # The accuracy of a row's scale in float32.


class Criterion(NamedTuple):
    weights: Array  # (..., 1, k). For "offdiag" they include the matrices' squared scales.
    in_range: Array  # (..., n, 1): the rows of B that lie in the joint range.
    is_logdet: Array  # (...)


class _LossDerivatives(NamedTuple):
    partial_loss: Array  # (...)
    gradient: Array  # (..., n, n)
    sqrt_curvatures: Array  # (..., n, n), in float64.
    couplings: Array  # (..., n, n): z, in float64, since 1 - z is tiny for similar sources.


class PairwiseModel(NamedTuple):
    """The quadratic model of the loss for each pair of sources."""

    partial_loss: Array  # (...)
    gradient: Array  # (..., n, n)
    row_decreases: Array  # (..., n): of each row's `weighted_squares`, in a Newton step.
    sqrt_curvatures: Array  # (..., n, n)
    hermitian_factors: Array  # (..., n, n): 1/2 over the Hermitian part's damped curvature.
    skew_factors: Array  # (..., n, n): the same for the skew-Hermitian part.

    def apply_inverse_hessian(self, x: Array) -> Array:
        x = x / self.sqrt_curvatures
        twice_hermitian = x + adjoint(x)
        twice_skew = 2 * x - twice_hermitian
        solution = twice_hermitian * self.hermitian_factors + twice_skew * self.skew_factors
        return solution / self.sqrt_curvatures


class ReferencePoint(NamedTuple):
    unmixing: Array  # (..., n, n): B, in float64.
    diagonals: Array  # (..., n, k), in float64.
    matrices: Array  # (..., n, k, n): the D_k in float32, as `build_model` takes its `products`.
    residual_squares: Array  # (..., n, n): |D_k|**2, summed over the matrices at their input scale.
    weighted_squares: Array  # (..., n, n): the off-diagonal |D_k|**2, weighted as in the loss.
    rounding_floor: Array  # (..., n, n): the squared gradient that rounding errors explain.


def _make_diagonals_positive(criterion: Criterion, diagonals: Array) -> Array:
    """Return the `diagonals` for "logdet", with 1 for inactive matrices and outside the range.

    An entry is negative only through rounding, and its magnitude is then that of its error.
    """
    xp = get_namespace(diagonals)
    is_active = criterion.in_range & (criterion.weights > 0)
    return xp.where(is_active, clip_below(xp.abs(diagonals), get_eps(diagonals) ** 2), 1.0)


def _differentiate_logdet(
    criterion: Criterion, products: Array, unmixing: Array
) -> _LossDerivatives:
    xp = get_namespace(unmixing)
    diagonals = compute_row_dots(products, unmixing[..., None, :])
    diagonals = _make_diagonals_positive(criterion, diagonals)
    weighted_rows = sum_weighted_rows(criterion.weights / diagonals, products)
    gradient = weighted_rows @ adjoint(unmixing) - eye(unmixing.shape[-1], unmixing)
    partial_loss = xp.sum(criterion.weights * xp.log(diagonals), axis=(-2, -1)) / 2
    weights = normalize_sum(to_double(criterion.weights))
    diagonals = to_double(diagonals)
    sqrt_curvatures = xp.sqrt((weights / diagonals) @ diagonals.mT + get_eps(diagonals) ** 2)
    couplings = 1 / (sqrt_curvatures * sqrt_curvatures.mT)
    return _LossDerivatives(partial_loss, gradient, sqrt_curvatures, couplings)


def _differentiate_offdiag(products: Array, unmixing: Array) -> _LossDerivatives:
    """Return the derivatives, for `products` that include the square roots of the weights."""
    xp = get_namespace(unmixing)
    size = unmixing.shape[-1]
    diagonals = compute_row_dots(products, unmixing[..., None, :])
    # sum_k D_k**2 = B (sum_k (B C_k)^H B C_k) B^H, so the D_k are never formed.
    stacked = reshape_last_axes(products, 3, -1, size)
    gram_rows = unmixing @ (adjoint(stacked) @ stacked)
    weighted_rows = 2 * gram_rows - sum_weighted_rows(diagonals, products)
    gradient = weighted_rows @ adjoint(unmixing) - eye(size, unmixing)
    row_losses = 2 * compute_row_dots(gram_rows, unmixing) - compute_row_dots(diagonals, diagonals)
    partial_loss = xp.sum(row_losses, axis=-1) / 4

    diagonal_gram = to_double(diagonals) @ to_double(diagonals).mT
    squared_norms = get_real_diagonal(diagonal_gram)[..., None, :]
    is_diagonal = eye(size, diagonal_gram) > 0  # A row's scale has the curvature 4.
    curvatures = xp.where(is_diagonal, 2.0, clip_below(1 + diagonal_gram + squared_norms, 0.25))
    sqrt_curvatures = xp.sqrt(curvatures)
    couplings = (1 + 2 * diagonal_gram) / (sqrt_curvatures * sqrt_curvatures.mT)
    couplings = xp.where(is_diagonal, 1.0, couplings)
    return _LossDerivatives(partial_loss, gradient, sqrt_curvatures, couplings)


def build_model(
    criterion: Criterion,
    reference: ReferencePoint,
    products: Array,
    unmixing: Array,
    is_at_reference: Array,
) -> PairwiseModel:
    """Return the model at B = `unmixing`, which is relative to `reference`.

    `products`, of shape (..., n, k, n), holds row i of each B C_k. Each pair is damped by its
    off-diagonal squares. A gradient within the rounding floor is set to zero, or a pair without
    curvature would follow its rounding errors indefinitely. The gradient is accurate enough for the
    smallest curvatures only where `is_at_reference` holds.
    """
    xp = get_namespace(unmixing)
    rounding_floor = _estimate_rounding_floor(reference, unmixing)
    partial_loss, gradient, sqrt_curvatures, couplings = select_lazily(
        criterion.is_logdet,
        lambda: _differentiate_logdet(criterion, products, unmixing),
        lambda: _differentiate_offdiag(products, unmixing),
        is_expensive=True,
    )
    sqrt_curvatures = to_single(sqrt_curvatures)
    in_range = criterion.in_range & criterion.in_range.mT

    def remove_rounding_noise(x: Array) -> Array:
        return x * cast(in_range & (abs_squared(x) > rounding_floor), x.dtype)

    half_gradient = gradient / (2 * sqrt_curvatures)
    hermitian_part = half_gradient + adjoint(half_gradient)
    skew_part = remove_rounding_noise(2 * half_gradient - hermitian_part)
    hermitian_part = remove_rounding_noise(hermitian_part)
    min_curvature = xp.where(
        is_at_reference,
        max(RANK_EPS * get_eps(couplings), _MIN_CURVATURE),
        xp.full_like(partial_loss, RANK_EPS * get_eps(partial_loss)),
    )[..., None, None]
    hermitian_curvatures = xp.abs(to_single(1 + couplings)) + min_curvature
    skew_curvatures = xp.abs(to_single(1 - couplings)) + min_curvature
    # Without damping, these are large at a saddle point too, where two sources have equal d_k.
    row_decreases = 2 * (
        compute_row_dots(hermitian_part, hermitian_part / hermitian_curvatures)
        + compute_row_dots(skew_part, skew_part / skew_curvatures)
    )
    damping = _DAMPING * reference.weighted_squares
    return PairwiseModel(
        partial_loss=partial_loss,
        gradient=(hermitian_part + skew_part) * sqrt_curvatures,
        row_decreases=row_decreases,
        sqrt_curvatures=sqrt_curvatures,
        hermitian_factors=0.5 / (hermitian_curvatures + damping),
        skew_factors=0.5 / (skew_curvatures + damping),
    )


def _estimate_rounding_floor(reference: ReferencePoint, unmixing: Array) -> Array:
    """Return the rounding floor of `reference` plus the float32 errors at `unmixing`."""
    displacement = unmixing - eye(unmixing.shape[-1], unmixing)
    squared_error = (ENTRY_ERROR_EPS * get_eps(unmixing)) ** 2
    row_errors = squared_error * compute_row_dots(displacement, displacement)
    return reference.rounding_floor + row_errors[..., None] + row_errors[..., None, :]


def create_unevaluated_reference(unmixing: Array, n_matrices: int) -> ReferencePoint:
    """Return a reference point at `unmixing` whose other fields are zero."""
    *batch_shape, size, _ = unmixing.shape
    float32_prototype = to_single(unmixing)
    zero_matrix = zeros(unmixing.shape, real(float32_prototype))
    return ReferencePoint(
        unmixing=unmixing,
        diagonals=zeros((*batch_shape, size, n_matrices), real(unmixing)),
        matrices=zeros((*batch_shape, size, n_matrices, size), float32_prototype),
        residual_squares=zero_matrix,
        weighted_squares=zero_matrix,
        rounding_floor=zero_matrix,
    )


def _compute_row_scales(criterion: Criterion, matrices: Array, diagonals: Array) -> Array:
    """Return factors for the rows of B, of shape (..., n, 1).

    They minimize "offdiag", and for "logdet" give the diagonals a geometric mean of 1.
    """
    xp = get_namespace(diagonals)
    log_diagonals = xp.log(_make_diagonals_positive(criterion, diagonals))
    geometric_means = xp.exp(log_diagonals @ criterion.weights.mT)
    row_squares = 2 * compute_row_dots(matrices, matrices) - diagonals**2
    quadratic_means = xp.sqrt(row_squares @ criterion.weights.mT)
    means = select_by_mask(criterion.is_logdet, geometric_means, quadratic_means)
    return xp.where(criterion.in_range & (means > 0), means, 1.0) ** -0.5


def evaluate_reference(
    matrices: Array, matrix_scales: Array, criterion: Criterion, unmixing: Array
) -> ReferencePoint:
    """Return the reference point at `unmixing`, with its rows rescaled.

    `matrix_scales`, of shape (..., 1, k), multiply `matrices` in the residual.
    """
    xp = get_namespace(unmixing)
    size = matrices.shape[-1]
    weights = criterion.weights
    # `matrices` are read as transposes, which are their conjugates. So B is the transpose of the
    # basis, not its adjoint.
    products = multiply_stack(unmixing, matrices)
    diagonals = compute_row_dots(products, unmixing[..., None, :])
    transformed = to_single(reshape_last_axes(products, 3, -1, size) @ adjoint(unmixing))
    transformed = reshape_last_axes(transformed, 2, size, -1, size)
    row_scales = _compute_row_scales(criterion, transformed, to_single(diagonals))
    transformed *= (row_scales * row_scales.mT)[..., None, :]
    row_scales = cast(row_scales, diagonals.dtype)
    unmixing = unmixing * row_scales
    diagonals = diagonals * row_scales**2

    squares = abs_squared(transformed)
    identity = eye(size, weights)
    residual_squares = (matrix_scales[..., None, :] ** 2 @ squares)[..., 0, :]
    inverse_diagonals = 1 / _make_diagonals_positive(criterion, to_single(diagonals))
    row_weights = select_by_mask(criterion.is_logdet, inverse_diagonals, xp.ones_like(weights))
    row_weights = xp.where(criterion.in_range, row_weights, 0.0)
    squares *= transpose_for_broadcast(row_weights)
    weighted_squares = ((weights * row_weights)[..., None, :] @ squares)[..., 0, :] * (1 - identity)

    row_errors = compute_row_dots(unmixing, unmixing) * (ENTRY_ERROR_EPS * get_eps(unmixing))
    row_errors = row_weights * to_single(row_errors)[..., None]
    rounding_floor = (
        (weights * row_errors) @ row_errors.mT
        + (ENTRY_ERROR_EPS * get_eps(weighted_squares)) ** 2 * weighted_squares
        + _ROW_SCALE_ERROR**2 * identity
    )
    matrix_factors = select_by_mask(criterion.is_logdet, xp.ones_like(weights), xp.sqrt(weights))
    transformed *= matrix_factors[..., None]
    return ReferencePoint(
        unmixing, diagonals, transformed, residual_squares, weighted_squares, rounding_floor
    )
