"""The GSVD of a reduced pair, from the factors or the Gram matrices of the two blocks.

From factors: truncate each to its rank, orthonormalize their stack, and take its CS decomposition.
From Gram matrices: one Cholesky factorization and one `eigh`, which squares the condition number.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, is_traced, jit_compile
from mbgpu._backends.arrays import (
    abs_squared,
    adjoint,
    compute_frobenius_norm,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    subtract_product,
    to_double,
)
from mbgpu._linalg.gsvd_tolerances import (
    EIGH_ERROR,
    GRAM_ERROR,
    BlockScaling,
    compute_minimum,
    is_orthogonality_preserved,
)
from mbgpu._linalg.spectral import compute_matrix_norms, estimate_spectral_norm
from mbgpu._linalg.triangular import (
    compute_full_rank_mask,
    compute_gram,
    get_max_error_growth,
    has_full_rank,
    invert_lower,
    multiply_triangular,
    try_cholesky,
)
from mbgpu._solvers.gsvd.column_ranges import (
    apply_mask,
    compute_svd,
    count_true,
    get_column_indices,
    get_static_max,
    is_statically_true,
    solve_by_mask,
)
from mbgpu._solvers.gsvd.cosine_sine import OrthonormalStack, ReducedGSVD, compute_cs_decomposition
from mbgpu._types import Array

# Up to this many columns, running a step is faster than testing whether it is needed.
_MAX_CHEAP_COLUMNS = 100
# `rank_gap_tolerance` applies if the next singular value is at least this many times as large.
_MIN_RANK_GAP = 100
# The limit on the error growth in Cholesky QR of the stack, which a small sine amplifies again.
_MAX_BASIS_ERROR_GROWTH = 20
_SKETCH_OVERSAMPLES = 8  # Columns of a sketch beyond the estimated rank


class BlockFactor(NamedTuple):
    """A scaled block, or a smaller matrix with the same Gram matrix."""

    matrix: Array
    gram: Array | None
    is_full_rank: bool  # False if the rank is unknown
    scaling: BlockScaling
    error_limit: float  # The block's `compute_error_limit`

    def promote_precision(self) -> "BlockFactor":
        """Cast to double precision, without which a Tikhonov solution loses almost one digit."""
        matrix = to_double(self.matrix)
        if get_eps(matrix) == get_eps(self.matrix):
            return self
        return self._replace(matrix=matrix, gram=None, error_limit=get_max_error_growth(matrix))

    def remove_residual_means(self) -> "BlockFactor":
        """Subtract column means that are rounding errors, which raise a wide block's rank."""
        n_rows, n_columns = self.matrix.shape[-2:]
        if not 1 < n_rows <= n_columns:
            return self
        means = get_namespace(self.matrix).sum(self.matrix, axis=-2, keepdims=True) / n_rows
        is_residual = compute_matrix_norms(means) * n_rows**0.5 <= self.scaling.mean_tolerance
        if is_statically_true(~is_residual):
            return self
        centered = self.matrix - apply_mask(means, is_residual)
        return self._replace(matrix=centered, is_full_rank=False)


def _try_low_rank_sketch(x: Array, tol: float) -> tuple[Array, Array] | None:
    """Return `(basis, factor)` with `x = basis @ factor` to within `tol`, or None at a high rank.

    The orthonormal `basis` is from a randomized range finder (Halko, Martinsson and Tropp 2011).
    """
    xp = get_namespace(x)
    max_rank = min(x.shape) // 3
    # The squared norm of a scaled block is a lower bound on its rank.
    if min(x.shape) <= _MAX_CHEAP_COLUMNS or 2 * float(compute_frobenius_norm(x)) ** 2 > max_rank:
        return None
    basis, upper = get_backend(x).qr(x @ generate_gaussian_matrix((x.shape[1], max_rank), x))
    # Each diagonal entry estimates the residual of `x` after the preceding columns.
    estimated_rank = int(xp.count_nonzero(xp.abs(xp.linalg.diagonal(upper)) > tol / 2))
    n_columns = estimated_rank + _SKETCH_OVERSAMPLES
    if n_columns > max_rank:
        return None
    basis = basis[:, :n_columns]
    factor = adjoint(basis) @ x
    residual_norm = float(compute_frobenius_norm(subtract_product(x, basis, factor)))
    return (basis, factor) if residual_norm <= tol else None


def _compute_truncated_svd(x: Array, scaling: BlockScaling) -> tuple[Array, Array, Array, Array]:
    """Return `(left, values, right_adjoint, rank)`, where `values` is zero beyond each `rank`."""
    sketch = None
    if isinstance(scaling.rounding_tolerance, float):
        sketch = _try_low_rank_sketch(x, scaling.rounding_tolerance / 4)
    left, values, right_adjoint = compute_svd(sketch[1] if sketch else x)
    values = values[..., None, :]
    gap_tolerance = scaling.rank_gap_tolerance
    is_nonzero = values > scaling.rank_tolerance
    borderline_values = apply_mask(values, is_nonzero & (values <= _MIN_RANK_GAP * gap_tolerance))
    has_no_gap = compute_matrix_norms(borderline_values) > gap_tolerance
    rank = count_true(is_nonzero & ((values > gap_tolerance) | has_no_gap))
    n_columns = max(get_static_max(rank, values.shape[-1]), 1)
    left = sketch[0] @ left[:, :n_columns] if sketch else left[..., :n_columns]
    values = apply_mask(values, get_column_indices(values) < rank)
    return left, values[..., :n_columns], right_adjoint[..., :n_columns, :], rank


def _try_cholesky_qr(
    stack: Array, factors: Sequence[BlockFactor]
) -> tuple[Array, Array, Array] | None:
    """Return `(basis, v, inverse_norm)` with `stack = basis @ v^H`, by Cholesky QR.

    Return None if `stack` is too ill-conditioned, or has a shape at which this is no faster.
    """
    if stack.ndim > 2 or not _MAX_CHEAP_COLUMNS < stack.shape[1] <= stack.shape[0] / 1.5:
        return None
    gram = sum(
        compute_gram(factor.matrix) if factor.gram is None else factor.gram for factor in factors
    )
    max_error_growth = min(
        _MAX_BASIS_ERROR_GROWTH, *(factor.error_limit / GRAM_ERROR for factor in factors)
    )
    if not (cholesky_factors := try_cholesky(gram, max_error_growth)):
        return None
    v, inverse = cholesky_factors
    basis = adjoint(multiply_triangular(inverse, adjoint(stack), lower=True))
    return basis, v, compute_matrix_norms(inverse)


def _try_householder_qr(stack: Array, tol: Array) -> tuple[Array, Array, Array] | None:
    """Return the same as `_try_cholesky_qr`, or None unless the diagonal of v exceeds `tol`."""
    xp = get_namespace(stack)
    basis, upper = get_backend(stack).qr(stack)
    if not is_statically_true(xp.abs(xp.linalg.diagonal(upper))[..., None, :] > tol):
        return None
    return basis, adjoint(upper), compute_matrix_norms(invert_lower(adjoint(upper)))


def _orthonormalize_stack(
    factors: Sequence[BlockFactor], *, is_padded: bool = False
) -> OrthonormalStack:
    """Orthonormalize the stacked `factors` by QR, or by an SVD if they may be rank-deficient.

    `is_padded` means that a factor may end in zero rows, beyond the rank of its problem.
    """
    xp = get_namespace(factors[0].matrix)
    n_top_rows = factors[0].matrix.shape[-2]
    stack = xp.concat([factor.matrix for factor in factors], axis=-2)
    if is_padded:
        # Zero rows go last. As pivot rows they would get errors of eps times the condition number.
        is_zero_row = xp.astype(xp.all(stack == 0, axis=-1, keepdims=True), xp.int32)
        row_order = xp.argsort(is_zero_row, axis=-2, stable=True)
        stack = xp.take_along_axis(stack, row_order, axis=-2)
    scaling = BlockScaling(*map(compute_minimum, factors[0].scaling, factors[1].scaling))
    tol = scaling.rank_gap_tolerance
    qr_result = None
    if stack.shape[-2] >= stack.shape[-1] and not is_traced(stack):
        qr_result = _try_cholesky_qr(stack, factors) or _try_householder_qr(stack, tol)
    if qr_result and is_statically_true(qr_result[2] * tol < 1):
        basis, v, inverse_norm = qr_result
        rank = xp.full_like(inverse_norm, v.shape[-1], dtype=get_column_indices(v).dtype)
    else:
        left, values, right_adjoint, rank = _compute_truncated_svd(stack, scaling)
        basis = apply_mask(left, values > 0)
        v = adjoint(right_adjoint) * values
        inverse_norm = compute_matrix_norms(reciprocal_or_zero(values))
    if is_padded:
        basis = xp.take_along_axis(basis, xp.argsort(row_order, axis=-2), axis=-2)
    top = basis[..., :n_top_rows, :]
    bottom = basis[..., n_top_rows:, :]
    return OrthonormalStack(top, bottom, v, rank, inverse_norm)


def _try_full_rank_gsvd(factors: Sequence[BlockFactor]) -> ReducedGSVD | None:
    """Return the untruncated GSVD if each c and s that the shapes allow exceeds rounding error."""
    stack = _orthonormalize_stack(factors)
    row_counts = [factor.matrix.shape[-2] for factor in factors]
    result = compute_cs_decomposition(stack, row_counts, [factor.error_limit for factor in factors])
    n_components = stack.v.shape[-1]
    min_cosine, min_sine = (
        4 * factor.scaling.rank_gap_tolerance * stack.inverse_norm for factor in factors
    )
    cosines = result.c[:, : min(row_counts[0], n_components)]
    sines = result.s[:, max(n_components - row_counts[1], 0) :]
    if is_statically_true(cosines > min_cosine) and is_statically_true(sines > min_sine):
        return result
    return None


def solve_gsvd_from_factors(pair: Sequence[BlockFactor]) -> ReducedGSVD:
    """Return the GSVD of `pair`. Truncating a factor to its rank gives exact zeros in c or s."""
    factors = [factor.promote_precision().remove_residual_means() for factor in pair]
    is_single = factors[0].matrix.ndim == 2 and not is_traced(factors[0].matrix)
    is_cheap = is_single and factors[0].matrix.shape[1] <= _MAX_CHEAP_COLUMNS
    is_full_rank = [
        factor.is_full_rank
        or (
            not is_cheap
            and has_full_rank(factor.matrix, factor.scaling.rank_gap_tolerance, factor.gram)
        )
        for factor in factors
    ]
    # If both rank tests fail, the usual cause is a common ill-conditioned factor, which v absorbs.
    skip_attempt = all(is_full_rank) if is_cheap else any(is_full_rank)
    if is_single and not skip_attempt and (result := _try_full_rank_gsvd(factors)):
        return result
    ranks = [factor.matrix.shape[-2] for factor in factors]
    left_vectors = {}
    for side, factor in enumerate(factors):
        if not is_full_rank[side]:
            left_vectors[side], values, right_adjoint, ranks[side] = _compute_truncated_svd(
                factor.matrix, factor.scaling
            )
            factors[side] = factor._replace(matrix=values.mT * right_adjoint, gram=None)
    stack = _orthonormalize_stack(factors, is_padded=bool(left_vectors) and not is_single)
    result = compute_cs_decomposition(stack, ranks, [factor.error_limit for factor in factors])
    u1, u2 = (
        left_vectors[side] @ u if side in left_vectors else u
        for side, u in enumerate((result.u1, result.u2))
    )
    return result._replace(u1=u1, u2=u2)


def solve_gsvd_batch(pair: Sequence[BlockFactor]) -> ReducedGSVD:
    """Return `solve_gsvd_from_factors(pair)`, skipping the SVDs for the problems of full rank."""
    if is_traced(pair[0].matrix):
        return solve_gsvd_from_factors(pair)
    masks = [
        compute_full_rank_mask(factor.matrix, factor.scaling.rank_gap_tolerance, factor.gram)
        for factor in pair
    ]
    return solve_by_mask(masks[0] & masks[1], solve_gsvd_from_factors, pair)


@jit_compile
def solve_gsvd_from_grams(
    grams: Sequence[Array],
    rank_tolerance: float,
    *,
    row_counts: tuple[int, ...],
    compute_vectors: bool,
) -> tuple[ReducedGSVD, Array]:
    """Return the GSVD of two tall blocks, and a mask of the components that are accurate enough.

    `grams` holds the Gram matrix of the first block, that of the stack, the Cholesky factor of the
    latter, and its inverse. Each returned u holds coefficients: the singular vectors are
    `block @ u`.
    """
    first_gram, stack_gram, lower, inverse = grams
    xp = get_namespace(first_gram)
    left_whitened = multiply_triangular(inverse, -first_gram, lower=True)
    whitened = multiply_triangular(inverse, adjoint(left_whitened), lower=True)
    # `error_growth` is the amplification of the Gram matrix's rounding errors in c**2 and s**2.
    if compute_vectors:
        negated_values, rotation = get_backend(first_gram).eigh(whitened)
        x = multiply_triangular(adjoint(inverse), rotation, lower=False)
        error_growth = get_real_diagonal(stack_gram) @ abs_squared(x)
    else:
        negated_values = xp.linalg.eigvalsh(whitened)
        scaled_inverse = inverse * get_real_diagonal(stack_gram) ** 0.5
        initial_vector = generate_gaussian_matrix(scaled_inverse.shape[:1], scaled_inverse)
        error_growth = estimate_spectral_norm(scaled_inverse, initial_vector) ** 2
    c = xp.sqrt(-negated_values)[None, :]
    s = xp.sqrt(1 + negated_values)[None, :]
    inverse_norm = compute_frobenius_norm(inverse)
    resolution = xp.sqrt((EIGH_ERROR + error_growth) / get_max_error_growth(stack_gram))
    is_accurate = xp.minimum(c, s) > xp.maximum(resolution, rank_tolerance * inverse_norm)
    condition = (inverse_norm / c.shape[-1])[None, None]
    if not compute_vectors:
        return ReducedGSVD(None, None, c, s, None, condition), is_accurate
    errors = xp.sqrt(EIGH_ERROR + GRAM_ERROR * error_growth)
    is_accurate = (
        is_accurate
        & is_orthogonality_preserved(errors / c, row_counts[0])
        & is_orthogonality_preserved(errors / s, row_counts[1])
    )
    v = multiply_triangular(lower, rotation, lower=True)
    return ReducedGSVD(x / c, x / s, c, s, v, condition), is_accurate
