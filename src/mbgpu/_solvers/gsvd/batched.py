"""The GSVD of dense batches and traced arrays, with first derivatives at constant ranks.

Differentiating the factorizations would give NaN at every tie and rank deficiency. So the GSVD is
computed for constants, and first-order terms are added whose value is zero.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import adjoint, cast, get_real_diagonal, real, reciprocal_or_zero, zeros
from mbgpu._linalg.gsvd_tolerances import compute_error_limit, compute_rank_tolerances
from mbgpu._linalg.spectral import (
    compute_column_signs,
    compute_leading_right_subspace,
    compute_matrix_norms,
    divide_by_eigengaps,
)
from mbgpu._linalg.triangular import compute_smaller_gram
from mbgpu._solvers.gsvd.column_ranges import (
    append_placeholder_rows,
    apply_mask,
    compute_batch_column_norms,
    get_column_indices,
    is_statically_true,
    pad_columns,
)
from mbgpu._solvers.gsvd.cosine_sine import ReducedGSVD
from mbgpu._solvers.gsvd.factors import BlockFactor, solve_gsvd_batch
from mbgpu._solvers.gsvd.ties import canonicalize_gsvd
from mbgpu._types import Array


@jit_compile
def compute_dual_basis(v: Array) -> Array:
    """Return the pseudoinverse of v^H. The nonzero columns of `v` must be linearly independent."""
    xp = get_namespace(v)
    backend = get_backend(v)
    # The columns differ in scale as the blocks do, and each needs a small relative error.
    scales = xp.max(xp.abs(backend.stop_gradient(v)), axis=-2, keepdims=True)
    inverse_scales = reciprocal_or_zero(scales)
    basis, upper = backend.qr(append_placeholder_rows(v * inverse_scales, scales > 0))
    return basis[..., : v.shape[-2], :] @ xp.linalg.inv(adjoint(upper)) * inverse_scales


def _add_first_order_terms(result: ReducedGSVD, da: Array, db: Array) -> ReducedGSVD:
    """Return the GSVD of `a + da` and `b + db` to first order, from the `result` for `a` and `b`.

    With x the dual basis of v and M = dv^H x, da @ x = du1 C + u1 dC + u1 C M. The orthonormality
    of u1 and u2 determines M, except for the rotation among the components of a single block, which
    follows from keeping their columns of v orthogonal.
    """
    u1, u2, c, s, v, condition = result
    x = compute_dual_basis(v)
    columns = get_column_indices(v)
    da_x = da @ x
    db_x = db @ x
    e1 = adjoint(u1) @ da_x
    e2 = adjoint(u2) @ db_x
    d_angles = c * get_real_diagonal(e2)[..., None, :] - s * get_real_diagonal(e1)[..., None, :]
    dc = -s * d_angles
    ds = c * d_angles

    g1, g2 = (weighted + adjoint(weighted) for weighted in (c.mT * e1, s.mT * e2))
    is_pair = (c + s > 0) & (c + s > 0).mT & (columns != columns.mT)
    is_single_block_pair = is_pair & (((c == 0) & (c == 0).mT) | ((s == 0) & (s == 0).mT))
    eigengaps = (c.mT * s - s.mT * c) * (c.mT * s + s.mT * c)
    # A fused multiply-add may give a nonzero eigengap for equal values.
    eigengaps = apply_mask(eigengaps, (c != c.mT) | (s != s.mT))
    m = divide_by_eigengaps(s**2 * g1 - c**2 * g2, eigengaps, is_pair & ~is_single_block_pair)
    m = m + apply_mask(g1 + g2, is_single_block_pair | (columns == columns.mT)) / 2
    gram_change = m @ (adjoint(v) @ v)
    squared_norms = compute_batch_column_norms(v) ** 2
    m = m + divide_by_eigengaps(
        gram_change + adjoint(gram_change), squared_norms.mT - squared_norms, is_single_block_pair
    )

    projected_change = adjoint(u1 * c) @ da + adjoint(u2 * s) @ db
    dv = adjoint(projected_change + (m - projected_change @ x) @ adjoint(v))
    du1 = (da_x - u1 * dc - (u1 * c) @ m) * reciprocal_or_zero(c)
    du2 = (db_x - u2 * ds - (u2 * s) @ m) * reciprocal_or_zero(s)
    return ReducedGSVD(u1 + du1, u2 + du2, c + dc, s + ds, v + dv, condition)


def _replace_zeros_with_ones(x: Array) -> Array:
    return get_namespace(x).where(x == 0, 1.0, x)


class GSVDSpectrum(NamedTuple):
    """The fields of `GSVDResult` with one value per component, and the factors for v's columns."""

    c: Array
    s: Array
    values: Array
    angular_distances: Array
    v_scales: Array


def rescale_spectrum(c: Array, s: Array, block_scales: Sequence[Array]) -> GSVDSpectrum:
    """Return the spectrum after multiplying the two blocks by `block_scales`."""
    xp = get_namespace(c)
    a_scale, b_scale = block_scales
    cosines = c * a_scale
    sines = s * b_scale
    is_active = None
    # Dividing before scaling preserves the order of the values under rounding.
    if is_statically_true(sines > 0):
        values = c / s * a_scale / b_scale
    else:
        values = c / _replace_zeros_with_ones(s) * a_scale / _replace_zeros_with_ones(b_scale)
        values = xp.where(sines == 0, math.inf, values)
        is_active = cosines + sines != 0
        cosines = xp.where(is_active, cosines, 1.0)
    norms = xp.hypot(cosines, sines)
    c = cosines / norms
    s = sines / norms
    spectrum = GSVDSpectrum(c, s, values, xp.atan2(c, s) - math.pi / 4, norms)
    if is_active is None:
        return spectrum
    return GSVDSpectrum(*(apply_mask(field, is_active) for field in spectrum))


@jit_compile
def compute_dense_gsvd(
    a: Array, b: Array, *, rank: int | None, rcond: float | None, differentiable: bool
) -> list[Array]:
    """Return the fields of `GSVDResult`, for two arrays with the same dtype and batch axes."""
    xp = get_namespace(a)
    stop_gradient = get_backend(a).stop_gradient
    row_counts = (a.shape[-2], b.shape[-2])
    n_columns = a.shape[-1]
    n_components = min(sum(row_counts), n_columns, rank or n_columns)
    shapes = [(n_rows, n_columns) for n_rows in row_counts if n_rows]
    tolerances = compute_rank_tolerances(shapes, a, rcond)
    # A block without rows is replaced by one zero row.
    blocks = [x if x.shape[-2] else zeros((*x.shape[:-2], 1, n_columns), x) for x in (a, b)]
    max_entries = [xp.max(xp.abs(stop_gradient(x)), axis=(-2, -1), keepdims=True) for x in blocks]
    common_scale = _replace_zeros_with_ones(xp.maximum(*max_entries))
    subspace = None
    if rank is not None:
        stack = xp.concat(blocks, axis=-2) / common_scale
        subspace = compute_leading_right_subspace(stack, rank, differentiable=differentiable)

    factors = []
    changes = []
    block_scales = []
    for block, max_entry in zip(blocks, max_entries, strict=True):
        scaled = block / _replace_zeros_with_ones(max_entry)
        norm = _replace_zeros_with_ones(compute_matrix_norms(stop_gradient(scaled)))
        if subspace is not None:
            scaled = scaled @ subspace
        constant = stop_gradient(scaled)
        shape = scaled.shape[-2:]
        gram = compute_smaller_gram(constant)
        scaling = tolerances.compute_scaling(gram, norm, shape)
        factors.append(
            BlockFactor(
                matrix=constant / scaling.scale,
                gram=gram / scaling.scale**2 if shape[0] >= shape[1] else None,
                is_full_rank=False,
                scaling=scaling,
                error_limit=compute_error_limit(shape, a),
            )
        )
        if differentiable:
            changes.append((scaled - constant) / scaling.scale)
        block_scales.append(scaling.scale * (max_entry / common_scale))

    result = canonicalize_gsvd(solve_gsvd_batch(factors), tolerances)
    if differentiable:
        result = _add_first_order_terms(result, *(cast(x, result.v.dtype) for x in changes))
    c, s, values, angular_distances, v_scales = rescale_spectrum(result.c, result.s, block_scales)
    v = result.v if subspace is None else subspace @ result.v
    signs = compute_column_signs(v)[..., None, :]
    u1 = result.u1[..., : row_counts[0], :] * signs
    u2 = result.u2[..., : row_counts[1], :] * signs
    v = v * (signs * v_scales) * common_scale
    u1, u2, v = (pad_columns(cast(x, a.dtype), n_components) for x in (u1, u2, v))
    c, s, values, angular_distances = (
        pad_columns(cast(x, real(a).dtype), n_components)[..., 0, :]
        for x in (c, s, values, angular_distances)
    )
    return [u1, u2, c, s, v, values, angular_distances]
