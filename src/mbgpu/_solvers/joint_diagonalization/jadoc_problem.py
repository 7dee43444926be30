"""Convert Hermitian matrices to the problem that JADOC's solvers take, and build their result.

Inactive matrices, and directions outside the joint range, are masked. A caller that is not traced
can read the `NormalizedProblem` and have `reduce_problem` remove them as well.
"""

import math
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    cast,
    compute_row_dots,
    conj,
    eye,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    to_double,
    to_single,
    zeros,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._backends.registry import map_leaves
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.joint_diagonalization.jadoc_descent import select_rotation
from mbgpu._solvers.joint_diagonalization.jadoc_init import (
    compute_canonical_positions,
    compute_initial_basis,
    compute_random_combination,
)
from mbgpu._solvers.joint_diagonalization.jadoc_loss import (
    Criterion,
    DenseStack,
    MatrixStack,
    truncate_matrices,
)
from mbgpu._solvers.joint_diagonalization.stacks import (
    ScaledStack,
    compute_range_basis,
    compute_rounding_scales,
    count_active,
    get_matrix_chunks,
    get_row_chunks,
    has_eigenvalue_below,
    is_singular,
    normalize_max,
    normalize_sum,
    orthonormalize,
    reshape_last_axes,
    shift_diagonals,
)
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array

# Below this alpha, a shrunk matrix may be singular, or too ill-conditioned for float32.
MIN_WELL_CONDITIONED_ALPHA = 1e-3
# criterion="auto" selects "offdiag" for an eigenvalue below minus this times the mean eigenvalue.
_MAX_NEGATIVE_EIGENVALUE_RATIO = 0.5


class NormalizedProblem(NamedTuple):
    matrices: Array  # (..., k, n, n)
    norms: Array  # (..., k)
    scales: Array  # (..., k): each input matrix divided by `matrices[k]`, up to a common factor.
    weights: Array  # (..., k), summing to 1. Zero for an inactive matrix.
    target_ratios: Array  # (..., k): the shrinkage target of "logdet" over the mean eigenvalue.
    is_indefinite: Array  # (..., k): too indefinite for "logdet".
    is_logdet: Array  # (...): whether the criterion is "logdet".
    range_basis: Array  # (..., n, n): unitary, with the joint range first.
    in_range: Array  # (..., n): the columns of `range_basis` that span the joint range.


_PER_MATRIX_FIELDS = ("matrices", "norms", "scales", "weights", "target_ratios", "is_indefinite")


class ReducedProblem(NamedTuple):
    stack: MatrixStack
    float32_stack: MatrixStack  # `stack` in single precision, if `use_float32` was requested.
    criterion: Criterion
    rounding_scales: Array  # (..., n, k): `compute_rounding_scales` of the matrices.
    initial_rotation: Array  # (..., n, n): NaN for input that has no solution.
    is_singular: Array  # (..., k): the matrices for which the loss has no minimum.


def _compute_traces(matrices: Array) -> Array:
    return get_namespace(matrices).sum(to_double(get_real_diagonal(matrices)), axis=-1)


@jit_compile
def normalize_problem(
    stack: ScaledStack, weights: Array, factors: Array, *, alpha: float, criterion: str
) -> NormalizedProblem:
    """Normalize the weights, select the criterion and, for "logdet", find the joint range.

    The two rows of `factors` are the matrices' scales and their target ratios. `criterion` is
    "auto", "logdet", "offdiag" or "published".
    """
    matrices = stack.matrices
    xp = get_namespace(matrices)
    size = matrices.shape[-1]
    norms = to_double(stack.norms) + 0 * weights  # Invalid weights are NaN, which propagates.
    weights = normalize_sum(xp.where(norms > 0, weights, 0.0))
    scale_factors = xp.where(weights > 0, to_double(stack.scale_factors), 0.0)
    max_scale_factor = xp.max(scale_factors, axis=-1, keepdims=True)
    scales = factors[0, :] * scale_factors * reciprocal_or_zero(max_scale_factor)
    target_ratios = xp.broadcast_to(factors[1, :], weights.shape)
    identity = xp.broadcast_to(to_double(eye(size, matrices)), (*norms.shape[:-1], size, size))
    full_range = (identity, xp.ones_like(identity[..., 0], dtype=xp.bool))

    if criterion in ("offdiag", "published"):
        is_indefinite = xp.zeros_like(weights, dtype=xp.bool)
        is_logdet = xp.full_like(is_indefinite[..., 0], criterion == "published")
        return NormalizedProblem(
            matrices, norms, scales, weights, target_ratios, is_indefinite, is_logdet, *full_range
        )

    # "logdet" is defined while the shrunk matrices are definite. "auto" requires a safety margin.
    max_negative_ratio = alpha / (1 - alpha)
    if criterion == "auto":
        max_negative_ratio = min(max_negative_ratio / 2, _MAX_NEGATIVE_EIGENVALUE_RATIO)
    traces = _compute_traces(matrices)
    bounds = traces / -size * max_negative_ratio
    is_below_bound = [
        has_eigenvalue_below(matrices[..., chunk, :, :], bounds[..., chunk])
        for chunk in get_matrix_chunks(matrices)
    ]
    is_indefinite = xp.concat(is_below_bound, axis=-1) & (weights > 0)
    is_logdet = ~xp.any(is_indefinite, axis=-1) | (criterion == "logdet")

    inverse_traces = xp.where(weights > 0, reciprocal_or_zero(traces), 0.0)
    positions = compute_canonical_positions(norms, inverse_traces)
    combination = compute_random_combination(matrices, inverse_traces, positions)
    needs_range = is_logdet & xp.any(weights > 0, axis=-1)
    combination = select_by_mask(needs_range, combination, cast(identity, combination.dtype))
    range_basis, in_range = select_lazily(
        is_singular(combination),
        lambda: compute_range_basis(combination),
        lambda: full_range,
        is_expensive=True,
    )
    return NormalizedProblem(
        matrices=matrices,
        norms=norms,
        scales=scales,
        weights=weights,
        target_ratios=target_ratios,
        is_indefinite=is_indefinite,
        is_logdet=is_logdet,
        range_basis=select_by_mask(xp.all(in_range, axis=-1), identity, range_basis),
        in_range=in_range,
    )


def _restrict_to_range(basis: Array, in_range: Array) -> Array:
    """Return the unitary matrix nearest to the columns of `basis` that best fit the joint range.

    `basis` is in the coordinates of the range basis. The result is the identity outside the range.
    """
    xp = get_namespace(basis)
    size = in_range.shape[-1]
    projections = xp.where(in_range[..., None], basis, 0).mT
    indices = xp.argsort(-compute_row_dots(projections, projections), axis=-1)[..., None, :size]
    range_mask = in_range[..., None] & in_range[..., None, :]
    identity = eye(size, basis)
    square = xp.where(range_mask, xp.take_along_axis(basis, indices, axis=-1), identity)
    left, _, right = get_backend(square).svd(square, False)
    return xp.where(range_mask, left @ right, identity)


def _build_criterion(
    problem: NormalizedProblem, mean_eigenvalues: Array, alpha: float
) -> tuple[Criterion, Array]:
    """Return the criterion, and the factor by which each matrix is multiplied in the loss."""
    xp = get_namespace(mean_eigenvalues)
    targets = mean_eigenvalues * problem.target_ratios
    max_norm = xp.max(problem.norms * problem.scales, axis=-1, keepdims=True)
    normalizers = select_by_mask(
        problem.is_logdet,
        reciprocal_or_zero(targets),
        problem.scales * reciprocal_or_zero(max_norm),
    )
    normalizers = xp.where(problem.weights > 0, normalizers, 0)
    scales = select_by_mask(problem.is_logdet, (1 - alpha) * normalizers, normalizers)
    alphas = xp.where(problem.is_logdet, xp.full_like(targets[..., 0], alpha), 1.0)
    in_range = problem.in_range[..., None]
    criterion = Criterion(
        weights=xp.where(in_range, problem.weights[..., None, :], 0.0),
        scales=xp.where(in_range, scales[..., None, :], 0.0),
        mean_eigenvalues=targets[..., None, :],
        alpha=alphas[..., None, None],
        n_active=count_active(problem.weights > 0, targets.dtype),
    )
    return criterion, normalizers * xp.sqrt(problem.weights)


def _is_singular_after_shrinkage(
    stack: MatrixStack, mean_eigenvalues: Array, alpha: float, in_range: Array
) -> Array:
    """Return whether each matrix, shrunk by `alpha`, is singular within the joint range."""
    xp = get_namespace(mean_eigenvalues)
    size = in_range.shape[-1]
    if isinstance(stack, DenseStack):
        null_projector = xp.where(in_range[..., None, None, :], 0, eye(size, stack.transposes))
        scales = (1 - alpha) * reciprocal_or_zero(mean_eigenvalues)
        scales = cast(scales, null_projector.dtype)[..., None, None]
        shifts = xp.full_like(mean_eigenvalues[..., :1], alpha)
        chunk_results = []
        for chunk in get_matrix_chunks(stack.transposes):
            scaled = stack.transposes[..., chunk, :, :] * scales[..., chunk, :, :]
            chunk_results.append(is_singular(shift_diagonals(scaled + null_projector, shifts)))
        return xp.concat(chunk_results, axis=-1)
    eigenvalues = to_double(stack.eigenvalues[..., 0, :, :])
    padding = zeros((*mean_eigenvalues.shape, size - eigenvalues.shape[-1]), eigenvalues)
    eigenvalues = xp.concat([eigenvalues, padding], axis=-1)
    shrunk = (1 - alpha) * eigenvalues + alpha * mean_eigenvalues[..., None]
    tolerance = RANK_EPS * get_eps(stack.eigenvalues) * xp.sqrt(compute_row_dots(shrunk, shrunk))
    return xp.any(~(shrunk > tolerance[..., None]) & in_range[..., None, :], axis=-1)


def _project_onto_range(
    problem: NormalizedProblem, basis: Array | None, range_size: int
) -> tuple[NormalizedProblem, Array | None]:
    """Return the problem's matrices and `basis` in the first `range_size` range coordinates."""
    xp = get_namespace(problem.matrices)
    range_basis = problem.range_basis[..., :range_size]
    in_range = problem.in_range[..., :range_size]
    columns = xp.where(in_range[..., None, :], range_basis, 0)
    matrices = adjoint(columns)[..., None, :, :] @ to_double(problem.matrices)
    matrices = matrices @ columns[..., None, :, :]
    matrices = (matrices + adjoint(matrices)) / 2
    if basis is not None:
        basis = _restrict_to_range(adjoint(range_basis) @ to_double(basis), in_range)
    return problem._replace(matrices=matrices, in_range=in_range), basis


def _compute_default_basis(
    problem: NormalizedProblem, working_matrices: Array, mean_eigenvalues: Array, alpha: float
) -> Array:
    """Return the default solver's initial basis, restricted to the joint range."""
    xp = get_namespace(mean_eigenvalues)
    _, weights = _build_criterion(problem, mean_eigenvalues, alpha)
    positions = compute_canonical_positions(problem.norms + mean_eigenvalues, weights)
    shifts = xp.where(problem.is_logdet[..., None], 0.0, mean_eigenvalues)
    basis = compute_initial_basis(
        problem.matrices, working_matrices, mean_eigenvalues, shifts, weights, positions
    )
    has_null_space = ~xp.all(problem.in_range, axis=-1)
    return select_lazily(
        has_null_space,
        lambda: _restrict_to_range(basis, problem.in_range),
        lambda: basis,
        is_expensive=True,
    )


@jit_compile
def reduce_problem(
    problem: NormalizedProblem,
    initial_basis: Array | None,
    active_indices: Array | None,
    *,
    alpha: float,
    rank: int | None,
    range_size: int | None,
    use_published: bool,
    use_float32: bool,
) -> ReducedProblem:
    """Return the solvers' input, with its initial rotation.

    Unless they are None, `active_indices` selects matrices, `range_size` selects leading columns of
    the range basis, and `rank` truncates each matrix. `use_float32` adds a float32 copy.
    """
    xp = get_namespace(problem.matrices)
    if active_indices is not None:
        active_fields = {
            name: xp.take(getattr(problem, name), active_indices, axis=problem.is_logdet.ndim)
            for name in _PER_MATRIX_FIELDS
        }
        problem = problem._replace(**active_fields)
    basis = None if initial_basis is None else orthonormalize(initial_basis)
    if range_size is not None:
        problem, basis = _project_onto_range(problem, basis, range_size)
    matrices = problem.matrices
    size = matrices.shape[-1]
    joint_rank = xp.sum(xp.astype(problem.in_range, problem.weights.dtype), axis=-1, keepdims=True)
    mean_eigenvalues = _compute_traces(matrices) / joint_rank
    working_matrices = to_single(matrices) if use_float32 else matrices

    if basis is None and use_published:
        basis = xp.broadcast_to(eye(size, matrices), (*matrices.shape[:-3], size, size))
    elif basis is None:
        basis = _compute_default_basis(problem, working_matrices, mean_eigenvalues, alpha)

    # `DenseStack` reads the matrices as transposes, which are their conjugates. So B is the
    # transpose of the basis, not its adjoint.
    stack: MatrixStack = DenseStack(matrices)
    if rank is not None:
        conjugates = conj(matrices if use_published else to_double(matrices))
        stack = truncate_matrices(conjugates, min(rank, size))
        if use_published:
            stack = stack._replace(eigenvalues=xp.abs(stack.eigenvalues))
        mean_eigenvalues = xp.sum(to_double(stack.eigenvalues[..., 0, :, :]), axis=-1) / joint_rank

    is_logdet = problem.is_logdet[..., None]
    singular_mask = (problem.weights > 0) & is_logdet
    if rank or alpha < MIN_WELL_CONDITIONED_ALPHA:
        singular_mask &= _is_singular_after_shrinkage(
            stack, mean_eigenvalues, alpha, problem.in_range
        )
    else:
        singular_mask &= False
    is_invalid = singular_mask | (problem.is_indefinite & is_logdet) | xp.isnan(problem.norms)
    rotation = xp.where(xp.any(is_invalid, axis=-1)[..., None, None], math.nan, basis.mT)
    float32_stack = DenseStack(working_matrices) if rank is None else map_leaves(to_single, stack)
    return ReducedProblem(
        stack=stack,
        float32_stack=float32_stack,
        criterion=_build_criterion(problem, mean_eigenvalues, alpha)[0],
        rounding_scales=compute_rounding_scales(working_matrices).mT,
        initial_rotation=rotation,
        is_singular=singular_mask,
    )


@jit_compile
def expand_basis(
    initial_rotation: Array,
    rotation: Array,
    n_iter: Array,
    problem: NormalizedProblem,
    *,
    range_size: int | None,
) -> Array:
    """Return the basis in the input coordinates. `range_size` is that of `reduce_problem`."""
    rotation = select_rotation(rotation, n_iter, initial_rotation)
    basis = orthonormalize(cast(rotation, initial_rotation.dtype)).mT
    if range_size is not None:
        range_columns = problem.range_basis[..., :range_size] @ basis
        null_columns = problem.range_basis[..., range_size:]
        basis = get_namespace(basis).concat([range_columns, null_columns], axis=-1)
    return cast(basis, problem.matrices.dtype)


def _compute_diagonals(matrices: Array, basis: Array) -> Array:
    """Return the (..., k, n) diagonals of the rotated `matrices`, from their upper triangles."""
    xp = get_namespace(basis)
    n_matrices, size, _ = matrices.shape[-3:]
    chunk_sums = []
    for start, stop in get_row_chunks(n_matrices, size):
        basis_rows = basis[..., start:stop, :]
        upper_rows = reshape_last_axes(matrices[..., start:stop, start:], 3, -1, size - start)
        # The factor 2 accounts for the lower triangle.
        weighted_basis = xp.concat([basis_rows, 2 * basis[..., stop:, :]], axis=-2)
        products = reshape_last_axes(upper_rows @ weighted_basis, 2, n_matrices, -1, size)
        chunk_sums.append(compute_row_dots(products.mT, basis_rows.mT[..., None, :, :]))
    return xp.sum(xp.stack(chunk_sums), axis=0)


def _compute_off_diagonal_squares(matrices: Array, basis: Array, diagonals: Array) -> Array:
    """Return the (..., k) off-diagonal sums of squares of the rotated `matrices`."""
    totals = get_namespace(basis).sum(to_double(compute_row_dots(matrices, matrices)), axis=-1)
    differences = totals - compute_row_dots(to_double(diagonals), to_double(diagonals))

    def sum_residuals() -> Array:
        residuals = matrices @ basis[..., None, :, :]
        residuals -= diagonals[..., None, :] * basis[..., None, :, :]
        return to_double(compute_inner_products(residuals, residuals))

    has_cancellation = differences < get_eps(basis) ** 0.5 * totals
    return select_lazily(has_cancellation, sum_residuals, lambda: differences, is_expensive=True)


@jit_compile
def build_result(
    basis: Array, problem: NormalizedProblem, scale_factors: Array, *, sort_columns: bool
) -> tuple[Array, Array, Array]:
    """Return the basis, the diagonals and the residual of the matrices times `scale_factors`.

    `sort_columns` orders the columns by decreasing squared diagonals, and fixes their signs.
    """
    xp = get_namespace(basis)
    n_matrices, size, _ = problem.matrices.shape[-3:]
    diagonals = _compute_diagonals(problem.matrices, basis)
    max_scale_factor = xp.max(to_double(scale_factors), axis=-1, keepdims=True)
    sum_of_squares = compute_row_dots(
        _compute_off_diagonal_squares(problem.matrices, basis, diagonals),
        (scale_factors / max_scale_factor) ** 2,
    )
    n_entries = n_matrices * size * (size - 1) or 1
    residual = max_scale_factor[..., 0] * xp.sqrt(sum_of_squares / n_entries)
    if sort_columns:
        scaled_diagonals = diagonals * normalize_max(problem.scales)[..., None]
        column_squares = problem.weights[..., None, :] @ scaled_diagonals**2
        order = xp.argsort(xp.where(problem.in_range[..., None, :], -column_squares, 1.0), axis=-1)
        diagonals = xp.take_along_axis(diagonals, order, axis=-1)
        basis = xp.take_along_axis(basis, order, axis=-1)
        basis = basis * compute_column_signs(basis)[..., None, :]
    return basis, diagonals * scale_factors[..., None], cast(residual, scale_factors.dtype)
