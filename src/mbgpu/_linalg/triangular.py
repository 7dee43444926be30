"""Gram matrices and triangular factors: inverses, products, and tests of condition and rank."""

import math

from mbgpu._backends import cholesky, get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    compute_frobenius_norm,
    eye,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    is_double,
    zeros,
)
from mbgpu._linalg.spectral import compute_matrix_norms, estimate_spectral_norm
from mbgpu._types import Array

_MIN_PANEL_ROWS = 120  # A product with fewer rows has a lower throughput.
_MAX_PANELS = 6
_MAX_DIRECT_INVERSE_SIZE = 80  # Larger triangular matrices are inverted recursively.


def compute_gram(x: Array) -> Array:
    """Return x^H x for each matrix in `x`."""
    return get_backend(x).compute_gram(x) if x.ndim == 2 else adjoint(x) @ x


def compute_smaller_gram(x: Array) -> Array:
    """Return whichever of x^H x and x x^H has the smaller shape."""
    return compute_gram(adjoint(x) if x.shape[-2] < x.shape[-1] else x)


@jit_compile
def invert_lower(lower: Array) -> Array:
    """Invert a nonsingular lower triangular matrix, in a quarter of the operations of `inv`."""
    xp = get_namespace(lower)
    size = lower.shape[-1]
    if size <= _MAX_DIRECT_INVERSE_SIZE:
        # The upper triangular transpose needs no pivoting, so this is back substitution.
        return xp.linalg.inv(lower.mT).mT
    half = size // 2
    top_left = invert_lower(lower[..., :half, :half])
    bottom_right = invert_lower(lower[..., half:, half:])
    bottom_left = -multiply_triangular(
        bottom_right, lower[..., half:, :half] @ top_left, lower=True
    )
    top = xp.concat([top_left, zeros(bottom_left.mT.shape, lower)], axis=-1)
    return xp.concat([top, xp.concat([bottom_left, bottom_right], axis=-1)], axis=-2)


def multiply_triangular(triangular: Array, x: Array, *, lower: bool) -> Array:
    """Return `triangular @ x`, computed in row panels that skip most of the zeros."""
    size = triangular.shape[-1]
    if size < 2 * _MIN_PANEL_ROWS:
        return triangular @ x
    rows_per_panel = math.ceil(size / min(size // _MIN_PANEL_ROWS, _MAX_PANELS))
    panels = []
    for start in range(0, size, rows_per_panel):
        rows = slice(start, min(start + rows_per_panel, size))
        nonzero_columns = slice(rows.stop) if lower else slice(start, size)
        panels.append(triangular[..., rows, nonzero_columns] @ x[..., nonzero_columns, :])
    return get_namespace(x).concat(panels, axis=-2)


def get_max_error_growth(prototype: Array) -> float:
    """Return the factor by which the use of a Gram matrix may amplify rounding errors."""
    return 2e4 if is_double(prototype) else 200.0


def try_cholesky(gram: Array, max_error_growth: float | None = None) -> tuple[Array, Array] | None:
    """Return the lower Cholesky factor of `gram` and its inverse, or None if ill-conditioned.

    After scaling to a unit diagonal, the inverse of `gram` may have a 2-norm of up to
    `max_error_growth`, which defaults to `get_max_error_growth(gram)`.
    """
    max_norm = (max_error_growth or get_max_error_growth(gram)) ** 0.5
    lower = cholesky(gram)
    if lower is None:
        return None
    inverse = invert_lower(lower)
    scaled_inverse = inverse * get_real_diagonal(gram) ** 0.5
    norm = float(compute_frobenius_norm(scaled_inverse))
    if norm > max_norm:  # The Frobenius norm is only an upper bound on the 2-norm.
        initial_vector = generate_gaussian_matrix((gram.shape[0],), gram)
        norm = float(estimate_spectral_norm(scaled_inverse, initial_vector))
    return (lower, inverse) if 0 < norm <= max_norm else None


def _compute_shifted_gram(x: Array, tol: Array | float, gram: Array | None) -> Array:
    """Return the smaller Gram matrix of `x`, shifted down by `tol**2` and its rounding error."""
    if gram is None or gram.shape[-1] > x.shape[-2]:
        gram = compute_smaller_gram(x)
    shift = RANK_EPS * get_eps(x) * compute_matrix_norms(gram) + tol**2
    return gram - shift * eye(gram.shape[-1], x)


def has_full_rank(x: Array, tol: Array | float, gram: Array | None = None) -> bool:
    """Return whether all singular values of `x` exceed `tol`; False if uncertain or traced."""
    if get_backend(x).is_traced(x):
        return False
    return cholesky(_compute_shifted_gram(x, tol, gram)) is not None


def compute_full_rank_mask(x: Array, tol: Array, gram: Array | None) -> Array:
    """Return `has_full_rank` for each matrix in the batch `x`, with shape (..., 1, 1)."""
    lower = get_backend(x).cholesky(_compute_shifted_gram(x, tol, gram))
    return get_namespace(x).isfinite(lower[..., -1:, -1:])
