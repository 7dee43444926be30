"""Operations on stacks of Hermitian matrices, and rank and definiteness tests up to rounding."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import (
    RANK_EPS,
    add_identity,
    adjoint,
    cast,
    clip_below,
    compute_row_dots,
    eye,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    is_double,
    reciprocal_or_zero,
    to_double,
)
from mbgpu._backends.loop import run_while_loop, select_by_mask, select_lazily
from mbgpu._linalg.spectral import estimate_spectral_norm
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array

FLOAT64_EPS = 2.0**-52
# In eps of a matrix's scale. The null eigenvalues of float32 covariances reach about 1.
NULL_EIGENVALUE_EPS = 4
ENTRY_ERROR_EPS = 2.0  # The assumed rounding error of an entry of D_k, in eps of its scale.

_MAX_ROW_CHUNKS = 8
_MIN_ROW_CHUNK_ENTRIES = 2**15
_MAX_MATRIX_CHUNK_ENTRIES = 2**20
# Relative to the 2-norm. It accepts matrices that were rounded to float32.
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-6
_MAX_NEWTON_SCHULZ_ITERATIONS = 8


class ScaledStack(NamedTuple):
    """Input matrix k is `matrices[k] * scale_factors[k]`."""

    matrices: Array  # (..., k, n, n), scaled to avoid overflow and underflow in float32.
    norms: Array  # (..., k): of the scaled matrices. NaN for one that is not finite and Hermitian.
    scale_factors: Array  # (..., k)


def get_row_chunks(n_matrices: int, size: int) -> list[tuple[int, int]]:
    """Return (start, stop) row ranges for processing the upper triangles of a stack.

    The blocks [start:stop, start:] cover little more than half of each matrix.
    """
    n_chunks = min(1 + n_matrices * size**2 // _MIN_ROW_CHUNK_ENTRIES, _MAX_ROW_CHUNKS, size)
    return list(pairwise(size * index // n_chunks for index in range(n_chunks + 1)))


def get_matrix_chunks(matrices: Array) -> list[slice]:
    """Return slices of the matrix axis that bound the memory used by a batched factorization."""
    n_matrices, size, _ = matrices.shape[-3:]
    chunk_size = max(_MAX_MATRIX_CHUNK_ENTRIES // size**2, 1)
    starts = range(0, n_matrices, chunk_size)
    return [slice(start, min(start + chunk_size, n_matrices)) for start in starts]


def reshape_last_axes(x: Array, n_axes: int, *shape: int) -> Array:
    """Reshape the last `n_axes` axes of `x` to `shape`."""
    return get_namespace(x).reshape(x, (*x.shape[:-n_axes], *shape))


def transpose_for_broadcast(x: Array) -> Array:
    """Return `x`, of shape (..., n, k), transposed to a contiguous (..., 1, k, n) array.

    Flattening forces the copy. Arithmetic between arrays with different memory layouts is slow.
    """
    size, n_matrices = x.shape[-2:]
    return reshape_last_axes(reshape_last_axes(x.mT, 2, -1), 1, 1, n_matrices, size)


def combine_matrices(matrices: Array, coefficients: Array) -> Array:
    """Return the (..., m, n, n) linear combinations of `matrices` for (..., m, k) coefficients."""
    sums = cast(coefficients, matrices.dtype) @ reshape_last_axes(matrices, 2, -1)
    return reshape_last_axes(sums, 1, *matrices.shape[-2:])


def multiply_stack(left: Array, transposes: Array) -> Array:
    """Return the (..., n, k, n) array whose [i, k] is row i of `left @ transposes[k].mT`."""
    size = left.shape[-1]
    return reshape_last_axes(left @ reshape_last_axes(transposes, 3, -1, size).mT, 1, -1, size)


def sum_weighted_rows(weights: Array, products: Array) -> Array:
    """Return the matrix whose entry (i, j) is sum_k weights[i, k] * products[i, k, j]."""
    return (cast(weights, products.dtype)[..., None, :] @ products)[..., 0, :]


def shift_diagonals(matrices: Array, shifts: Array) -> Array:
    """Return `matrices[k] + shifts[k] * I` for each k."""
    shifts = cast(shifts, matrices.dtype)[..., None, None]
    return matrices + shifts * eye(matrices.shape[-1], matrices)


def normalize_sum(values: Array) -> Array:
    """Divide nonnegative `values` by their sum over the last axis, unless it is zero."""
    return values * reciprocal_or_zero(get_namespace(values).sum(values, axis=-1, keepdims=True))


def normalize_max(values: Array) -> Array:
    """Divide nonnegative `values` by their maximum over the last axis, unless it is zero."""
    return values * reciprocal_or_zero(get_namespace(values).max(values, axis=-1, keepdims=True))


def count_active(is_active: Array, dtype: Any, *, keepdims: bool = False) -> Array:
    """Return the number of true entries along the last axis, as `dtype` and at least 1."""
    xp = get_namespace(is_active)
    return clip_below(xp.sum(xp.astype(is_active, dtype), axis=-1, keepdims=keepdims), 1.0)


def run_countdown_loop[Value](
    body: Callable[[tuple[Value, Array]], tuple[Value, Array]], value: Value, n_remaining: Array
) -> Value:
    """Apply `body` to (`value`, `n_remaining`) until no problem has iterations remaining."""
    xp = get_namespace(n_remaining)
    return run_while_loop(lambda carry: xp.any(carry[1] > 0), body, (value, n_remaining))[0]


def orthonormalize(matrix: Array) -> Array:
    """Return the unitary matrix nearest to a nearly unitary one, by Newton-Schulz iteration."""
    xp = get_namespace(matrix)

    def refine_matrix(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        current, n_remaining = carry
        error = add_identity(adjoint(current) @ current, -1.0)
        refined = current @ error
        refined *= -0.5
        refined += current
        tolerance = get_eps(current) * current.shape[-1]
        is_running = (n_remaining > 0) & (compute_inner_products(error, error) >= tolerance)
        refined = select_by_mask(n_remaining > 0, refined, current)
        return refined, xp.where(is_running, n_remaining - 1, 0)

    max_iter = xp.full_like(matrix[..., 0, 0], _MAX_NEWTON_SCHULZ_ITERATIONS, dtype=xp.int32)
    return run_countdown_loop(refine_matrix, *refine_matrix((matrix, max_iter)))


def compute_rounding_scales(matrices: Array) -> Array:
    """Return s, of shape (..., n): entry (a, b) has a rounding error of eps * sqrt(s[a] * s[b]).

    So do products with that entry. With one scale per variable, a variable of small magnitude keeps
    its precision when others are much larger.
    """
    xp = get_namespace(matrices)
    squared_row_norms = compute_row_dots(matrices, matrices)
    max_row_norm = xp.sqrt(xp.max(squared_row_norms, axis=-1, keepdims=True))
    diagonals = xp.abs(get_real_diagonal(matrices))
    return diagonals + squared_row_norms * reciprocal_or_zero(max_row_norm)


def fails_cholesky(matrices: Array) -> Array:
    """Return whether each matrix has no Cholesky factor, so is not positive definite."""
    xp = get_namespace(matrices)
    factors = get_backend(matrices).cholesky(matrices)
    return ~xp.all(xp.isfinite(get_real_diagonal(factors)), axis=-1)


def has_eigenvalue_below(matrices: Array, bounds: Array) -> Array:
    """Return whether each matrix has an eigenvalue below its bound, beyond float32 rounding."""
    is_below = fails_cholesky(shift_diagonals(matrices, -bounds))

    def retest_with_tolerance() -> Array:
        tolerance = (
            _NEGATIVE_EIGENVALUE_TOLERANCE if is_double(matrices) else RANK_EPS * get_eps(matrices)
        )
        start_vector = generate_gaussian_matrix(matrices.shape[-1:], matrices)
        norms = estimate_spectral_norm(matrices, start_vector)
        return fails_cholesky(shift_diagonals(matrices, tolerance * norms - bounds))

    return select_lazily(is_below, retest_with_tolerance, lambda: is_below, is_expensive=True)


def _scale_by_rounding_errors(matrices: Array) -> tuple[Array, Array]:
    """Return `matrices` scaled so that eigenvalues up to 1 are rounding errors, and the divisors.

    The divisors, of shape (..., n, 1), apply to both rows and columns.
    """
    xp = get_namespace(matrices)
    norms = xp.sqrt(compute_inner_products(matrices, matrices))[..., None]
    min_error = RANK_EPS * FLOAT64_EPS * norms
    errors = NULL_EIGENVALUE_EPS * get_eps(matrices) * compute_rounding_scales(matrices) + min_error
    divisors = xp.sqrt(errors)[..., None]
    return to_double(matrices) / divisors.mT / divisors, divisors


def is_singular(matrices: Array) -> Array:
    """Return whether each matrix has an eigenvalue that is not positive beyond rounding errors."""
    scaled_matrices, _ = _scale_by_rounding_errors(matrices)
    return fails_cholesky(add_identity(scaled_matrices, -1.0))


def compute_range_basis(matrix: Array) -> tuple[Array, Array]:
    """Return a unitary basis that starts with the range of `matrix`, and a mask of that range."""
    xp = get_namespace(matrix)
    backend = get_backend(matrix)
    scaled_matrix, divisors = _scale_by_rounding_errors(matrix)
    eigenvalues, eigenvectors = backend.eigh(-scaled_matrix)
    order = xp.argsort(xp.astype(xp.abs(eigenvalues) <= 1, xp.int8), axis=-1)
    basis = backend.qr(divisors * xp.take_along_axis(eigenvectors, order[..., None, :], axis=-1))[0]
    return basis, xp.take_along_axis(xp.abs(eigenvalues), order, axis=-1) > 1
