"""The CS decomposition of a matrix [top; bottom] with orthonormal columns (Van Loan 1985).

The eigenvectors of top^H top make the columns of both parts orthogonal to within eps, which is
enough for columns with a large norm. Those with a small norm are orthogonalized against them, and
resolved by an SVD. If a part has few large columns, its SVD provides the eigenvectors too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, is_traced
from mbgpu._backends.arrays import (
    adjoint,
    compute_frobenius_norm,
    eye,
    get_eps,
    reciprocal_or_zero,
    subtract_product,
)
from mbgpu._linalg.gsvd_tolerances import EIGH_ERROR, SVD_ERROR
from mbgpu._linalg.triangular import compute_gram
from mbgpu._solvers.gsvd.column_ranges import (
    ColumnRange,
    append_placeholder_rows,
    apply_mask,
    compute_batch_column_norms,
    compute_positive_qr,
    compute_svd,
    count_true,
    create_column_range,
    get_column_indices,
    is_statically_true,
    pad_columns,
    reverse_columns,
)
from mbgpu._types import Array

_MAX_EIGH_ONLY_ROWS = 20  # For a u with up to this many rows, `SVD_ERROR` exceeds the error limit.


class ReducedGSVD(NamedTuple):
    """a = (u1 * c) @ v^H and b = (u2 * s) @ v^H, in reduced coordinates."""

    u1: Array
    u2: Array
    c: Array
    s: Array
    v: Array
    condition: Array  # The stack's approximate condition number, which scales errors in c and s


class OrthonormalStack(NamedTuple):
    """stack = [top; bottom] @ v^H. The first `rank` columns are orthonormal, and the rest zero."""

    top: Array
    bottom: Array
    v: Array
    rank: Array
    inverse_norm: Array  # The Frobenius norm of the pseudoinverse of v


class _SmallColumnSVD(NamedTuple):
    """The columns of one part in `column_range`, as `(left * values) @ rotation^H`."""

    column_range: ColumnRange
    left: Array
    values: Array
    rotation: Array


def _resolve_small_columns(
    part: Array, is_large: Array, small_range: ColumnRange, is_nonzero: Array
) -> _SmallColumnSVD:
    """Return the SVD of the columns in `small_range`, after projecting out those of `is_large`."""
    large_basis = part * reciprocal_or_zero(apply_mask(compute_batch_column_norms(part), is_large))

    def project_out(x: Array) -> Array:
        return x - large_basis @ (adjoint(large_basis) @ x)

    def orthonormalize_columns(x: Array) -> Array:
        basis = compute_positive_qr(append_placeholder_rows(x, is_retained))[0]
        return apply_mask(basis[..., : part.shape[-2], :], is_retained)

    left, values, rotation = small_range.compute_svd(project_out(small_range.take(part)))
    is_within_rank = small_range.take(get_namespace(part).astype(is_nonzero, values.dtype)) > 0
    is_retained = is_within_rank & (values > 0)
    left = project_out(apply_mask(left, is_retained))
    # A left singular vector overlaps the large columns by eps divided by its singular value.
    if not is_statically_true(~is_retained | (values > get_eps(part) ** 0.5)):
        left = orthonormalize_columns(project_out(orthonormalize_columns(left)))
    return _SmallColumnSVD(small_range, left, apply_mask(values, is_retained), rotation)


def _select_svd_side(parts: Sequence[Array]) -> int | None:
    """Return the index of a part whose SVD is cheaper than `eigh` and its small columns, if any."""
    n_columns = parts[0].shape[-1]
    if (
        min(part.shape[-2] for part in parts) > _MAX_EIGH_ONLY_ROWS
        and parts[0].ndim == 2
        and not is_traced(parts[0])
    ):
        for side, part in enumerate(parts):
            if (
                5 * part.shape[0] <= 3 * n_columns
                or 12 * float(compute_frobenius_norm(part)) ** 2 < n_columns
            ):
                return side
    return None


def _multiply_by_completed_basis(matrices: Sequence[Array], basis: Array) -> list[Array]:
    """Multiply `matrices` by a unitary matrix whose first columns are the orthonormal `basis`.

    Its other columns are those of a block Householder reflector, and are never formed.
    """
    xp = get_namespace(basis)
    dimension, n_vectors = basis.shape
    if n_vectors == dimension:
        return [matrix @ basis for matrix in matrices]
    left, values, right_adjoint = get_backend(basis).svd(basis[:n_vectors, :], False)
    bottom = basis[n_vectors:, :] @ adjoint(right_adjoint)
    reflector = xp.concat([left * (1 + values), bottom], axis=0)
    weights = adjoint(bottom / (1 + values))
    return [
        xp.concat(
            [matrix @ basis, subtract_product(matrix[:, n_vectors:], matrix @ reflector, weights)],
            axis=1,
        )
        for matrix in matrices
    ]


def _rotate_stack(stack: OrthonormalStack, is_active: Array, svd_side: int | None) -> list[Array]:
    """Return `[top, bottom, v, c**2]`, rotated so that both parts have nearly orthogonal columns.

    `is_active` marks the columns within the rank, and `svd_side` is from `_select_svd_side`.
    """
    n_columns = is_active.shape[-1]
    parts = [stack.top, stack.bottom]
    if svd_side is None:
        is_full_rank = is_statically_true(is_active)
        gram = compute_gram(stack.top)
        negated_values, rotation = get_backend(gram).compute_accurate_eigh(
            -gram if is_full_rank else apply_mask(eye(n_columns, gram), ~is_active) - gram
        )
        if not is_full_rank:
            rotation = apply_mask(rotation, is_active)
        return [*(x @ rotation for x in (*parts, stack.v)), -negated_values[..., None, :]]
    part = parts[svd_side]
    left, values, right_adjoint = compute_svd(part, full_right=4 * part.shape[0] > n_columns)
    other_part, v = _multiply_by_completed_basis(
        [parts[1 - svd_side], stack.v], adjoint(right_adjoint)
    )
    part = pad_columns(left * values, n_columns)
    squared_values = pad_columns(values[None, :] ** 2, n_columns)
    if svd_side == 0:
        return [part, other_part, v, squared_values]
    return list(map(reverse_columns, (other_part, part, v, 1 - squared_values)))


def compute_cs_decomposition(
    stack: OrthonormalStack, block_ranks: Sequence[Array], error_limits: Sequence[float]
) -> ReducedGSVD:
    """Return the GSVD of `stack`, in which c and s are exactly zero beyond `block_ranks`.

    `error_limits` holds each block's `compute_error_limit`.
    """
    xp = get_namespace(stack.v)
    rank = stack.rank
    columns = get_column_indices(stack.v)
    is_active = columns < rank
    svd_side = _select_svd_side([stack.top, stack.bottom])
    *parts, v, squared_cosines = _rotate_stack(stack, is_active, svd_side)

    error = EIGH_ERROR if svd_side is None else SVD_ERROR
    thresholds = [min(error / limit, 0.4) for limit in error_limits]
    is_large = [
        squared_cosines >= thresholds[0],
        is_active & (1 - squared_cosines >= thresholds[1]),
    ]
    is_nonzero = [
        is_active & (columns < block_ranks[0]),
        is_active & (rank - 1 - columns < block_ranks[1]),
    ]
    if svd_side is not None:
        is_large[svd_side] = is_nonzero[svd_side]

    small_svds = {}
    for side in (0, 1):
        if not is_statically_true(is_large[side] | ~is_nonzero[side]):
            n_large = count_true(is_large[side])
            bounds = (rank - rank, rank - n_large) if side else (n_large, rank)
            small_range = create_column_range(*bounds, v, reverse=side == 1)
            small_svds[side] = _resolve_small_columns(
                parts[side], is_large[side], small_range, is_nonzero[side]
            )
    for side, (small_range, _, _, rotation) in small_svds.items():
        # In the other part these columns have norms near 1, so they stay orthogonal.
        other_part = parts[1 - side]
        parts[1 - side] = small_range.put(other_part, small_range.take(other_part) @ rotation)
        v = small_range.put(v, small_range.take(v) @ rotation)

    values = [apply_mask(compute_batch_column_norms(parts[i]), is_large[i]) for i in (0, 1)]
    u = [parts[i] * reciprocal_or_zero(values[i]) for i in (0, 1)]
    for side, small_svd in small_svds.items():
        u[side] = small_svd.column_range.put(u[side], small_svd.left)
        values[side] = small_svd.column_range.put(values[side], small_svd.values)
    norms = xp.hypot(*values)
    divisors = xp.where(is_active, norms, 1.0)
    c = values[0] / divisors
    s = values[1] / divisors
    condition = stack.inverse_norm * reciprocal_or_zero(xp.astype(rank, c.dtype))
    return ReducedGSVD(u[0], u[1], c, s, v * norms, condition)
