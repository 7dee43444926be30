"""Limits on the rounding errors of the GSVD, and the tolerances that determine its ranks.

LAPACK's tests allow a u with m rows an error of 20 m eps in the 1-norm of u^H u - I, and a block an
error of 20 max(m, n) eps times its 1-norm. The limits here grow with the block's shape likewise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import RANK_EPS, clip_below, compute_frobenius_norm, get_eps, is_double
from mbgpu._linalg.spectral import compute_matrix_norms
from mbgpu._linalg.triangular import get_max_error_growth
from mbgpu._types import Array

# Estimated errors, in eps, that `eigh` and the sums of a Gram matrix cause in an entry of size 1.
EIGH_ERROR = 4
GRAM_ERROR = 3
SVD_ERROR = 50  # The tolerance of LAPACK's QR iteration, which is visible within clusters.
# The estimated error allowed per row of u, in eps. Actual errors are about a tenth of that or less.
_MAX_ERROR_PER_ROW = 64
# Few errors do not average out, so the largest one is counted this many more times.
_LARGEST_ERROR_WEIGHT = 8

type Shape = Sequence[int]


def is_orthogonality_preserved(error_factors: Array, n_rows: int) -> Array:
    """Return whether each column of a u with `n_rows` rows is within the error limit.

    The outer product of `error_factors` with itself estimates the error of u^H u, in eps.
    """
    total = get_namespace(error_factors).sum(error_factors)
    column_errors = error_factors * (total + _LARGEST_ERROR_WEIGHT * error_factors)
    return column_errors <= _MAX_ERROR_PER_ROW * n_rows


def compute_error_limit(shape: Shape, prototype: Array) -> float:
    """Return the estimated error, in eps, allowed in all entries of a block's u^H u at once."""
    limit = _MAX_ERROR_PER_ROW * shape[0] / (min(shape) + _LARGEST_ERROR_WEIGHT)
    return min(limit, get_max_error_growth(prototype))


def compute_minimum(x: Any, y: Any) -> Any:
    """Return the minimum of two floats, or the elementwise minimum of two arrays."""
    return min(x, y) if isinstance(x, float) else get_namespace(x).minimum(x, y)


class BlockScaling(NamedTuple):
    """The divisor of a block, and tolerances for the divided block: floats or (..., 1, 1)."""

    scale: Any
    rank_tolerance: Any  # Singular values up to this are zero.
    rank_gap_tolerance: Any  # So are those up to this, if a wide gap separates them from the rest.
    mean_tolerance: Any  # Column means with a norm up to this are the rounding error of centring.
    rounding_tolerance: Any  # The limit on what a reduction discards; never above rounding error.


class RankTolerances(NamedTuple):
    """The tolerances of `BlockScaling` for a pair of blocks, relative to each Frobenius norm."""

    eps: float
    rank_tolerance: float
    rank_gap_tolerance: float
    mean_tolerance: float
    backward_error_limit: float  # The largest negligible change to a block
    rcond: float | None

    def compute_scaling(self, gram: Array, norm: Any, shape: Shape) -> BlockScaling:
        """Scale a block by its large singular values, to which rounding errors are proportional.

        `norm` is the block's norm before any truncation, so that rounding errors are not magnified
        if truncation removes nearly all of the block. If `norm` is a float, so are the results.
        """
        is_scalar = isinstance(norm, float)
        maximum: Any = max if is_scalar else clip_below
        gram_norm = float(compute_frobenius_norm(gram)) if is_scalar else compute_matrix_norms(gram)
        scale = maximum(gram_norm / norm, norm / min(shape) ** 0.5)
        scaled_norm = norm / scale
        if self.rcond is not None:
            max_eigenvalue = get_backend(gram).eigvalsh(gram)[..., -1:, None]
            if is_scalar:
                max_eigenvalue = float(max_eigenvalue[0, 0])
            rank_tolerance = self.rcond * maximum(max_eigenvalue, 0.0) ** 0.5 / scale
            rounding_tolerance = compute_minimum(rank_tolerance, self.rank_tolerance * scaled_norm)
            return BlockScaling(scale, rank_tolerance, rank_tolerance, 0.0, rounding_tolerance)
        # An SVD computes values of up to this size for singular values that are zero.
        min_tolerance = min(2 * max(shape), 12) * self.eps
        rank_tolerance = maximum(self.rank_tolerance * scaled_norm, min_tolerance)
        return BlockScaling(
            scale,
            rank_tolerance,
            rank_gap_tolerance=maximum(self.rank_gap_tolerance * scaled_norm, min_tolerance),
            mean_tolerance=self.mean_tolerance * scaled_norm,
            rounding_tolerance=rank_tolerance,
        )


def compute_rank_tolerances(
    shapes: Sequence[Shape], prototype: Array, rcond: float | None
) -> RankTolerances:
    """Return the tolerances for blocks with these `shapes` and the dtype of `prototype`.

    They are tighter in single precision, all of whose digits a nearly square block may need: the
    smallest singular value of a 500-point second difference is at 14 eps.
    """
    size = min(map(max, shapes))
    eps = get_eps(prototype)
    if is_double(prototype):
        multiple: float = size
        max_backward_error = 1000
    else:
        multiple = min(4 * max(shape) / min(shape) for shape in shapes)
        max_backward_error = 30
    return RankTolerances(
        eps,
        rank_tolerance=min(max(multiple, 4), RANK_EPS) * eps,
        rank_gap_tolerance=min(max(multiple, 4 * size), RANK_EPS) * eps,
        mean_tolerance=min(7 * size, 1000) * eps,
        backward_error_limit=min(4 * size**0.5, max_backward_error) * eps,
        rcond=None if rcond is None else max(rcond, eps),
    )
